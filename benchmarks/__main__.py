"""Compares mfusion with eager PyTorch and Inductor. Results are checked before they are timed."""

import argparse
import itertools
import os
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path

import torch
from tqdm import tqdm

from benchmarks import accuracy, awkward, processes, report, speed, training
from benchmarks.cases import BASELINES, DTYPES, SIZES, Case, Result, Settings
from benchmarks.fused import KERNELS
from benchmarks.plot import plot

SUITES: dict[str, Callable[[Case, Settings], list[Result]]] = {
    "kernels": speed.time_kernel,
    "awkward": speed.time_awkward,
    "models": speed.time_model,
    "training": training.measure_step,
    "errors": accuracy.measure_errors,
    "compile": processes.time_compile,
    "memory": processes.measure_memory,
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("suite", nargs="?", default="kernels", choices=SUITES, help="default: kernels")
    add("--name", nargs="+", help="cases with one of these names, or else containing it")
    add(
        "--size",
        nargs="+",
        choices=SIZES,
        help="for kernels: a few rows, 4 MiB moved, 192 MiB moved (default: all; others: medium)",
    )
    add(
        "--dtype",
        nargs="+",
        choices=DTYPES,
        help="default: fp32, bf16; training, compile, memory: fp32",
    )
    add("--shapes", nargs="+", choices=("static", "dynamic"), default=["static"])
    add(
        "--quick",
        action="store_true",
        help="fewer rounds, and no peak of a training step; by default fp32 and medium alone",
    )
    add("--seed", type=int, help="jitter the shapes, to time sizes that nobody tuned on")
    add("--crossed", action="store_true", help="for awkward: every shape in every layout")
    add("--pretrained", action="store_true", help="load the checkpoints of models that have one")
    add("--tiny", action="store_true", help="use the tiny variant of each model")
    add("--no-dropout", action="store_true", help="for training: set every dropout rate to zero")
    add("--freeze", action="store_true", help="mfusion's freeze=True against Inductor's freezing")
    add("--peak-gflops", type=float, help="the threads' fp32 peak, to report each model's share")
    add("--threads", type=int, help="default: PyTorch's")
    add("--device", default="cpu", choices=("cpu", "cuda", "npu"), help="not for compile or memory")
    add("--backend", default="mfusion", help="the torch.compile backend to compare")
    add("--inductor-cache", type=Path, help="keep Inductor's kernels here, not in its temp folder")
    add("--output", type=Path, default=Path(__file__).parent / "results", help="a folder")
    add("--list", action="store_true", help="print the cases, and run nothing")
    return parser


def _select(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> list[Case]:
    if arguments.suite == "kernels":
        known = list(KERNELS)
    elif arguments.suite == "awkward":
        known = awkward.case_names(arguments.seed, crossed=arguments.crossed)
    elif arguments.suite == "training":
        known = training.case_names()
    else:
        from benchmarks.models import ALL_MODELS  # importing transformers takes seconds

        known = list(ALL_MODELS)
    names = [] if arguments.name else known
    for word in arguments.name or ():
        matches = [word] if word in known else [name for name in known if word in name]
        if not matches:
            parser.error(f"no case matches {word!r}; there are {', '.join(known)}")
        names += [name for name in matches if name not in names]
    is_full = not arguments.quick
    sizes = SIZES if is_full and arguments.suite == "kernels" else ["medium"]
    has_halves = is_full and arguments.suite in ("kernels", "awkward", "models", "errors")
    dtypes = ["fp32", "bf16"] if has_halves else ["fp32"]
    grid = itertools.product(names, arguments.dtype or dtypes, arguments.size or sizes)
    return [
        Case(name, size, dtype, mode) for name, dtype, size in grid for mode in arguments.shapes
    ]


def _run(suite: str, cases: Sequence[Case], settings: Settings) -> list[Result]:
    results: list[Result] = []
    try:
        for case in tqdm(cases, unit="case", leave=False, disable=None):
            for result in SUITES[suite](case, settings):
                results.append(result)
                names = dict.fromkeys([*result.values, *result.failures])
                figures = ", ".join(f"{name} {report.format_value(result, name)}" for name in names)
                tqdm.write(f"{case}: {result.metric}: {figures}", file=sys.stderr)
    except KeyboardInterrupt:
        print("interrupted: reporting the cases that finished", file=sys.stderr)
    return results


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    cases = _select(parser, arguments)
    if arguments.list:
        print(*cases, sep="\n")
        return 0
    backends = sorted(set(torch.compiler.list_backends(exclude_tags=())) - set(BASELINES))
    if arguments.backend not in backends:
        parser.error(f"--backend {arguments.backend} is not one of {', '.join(backends)}")
    if arguments.suite == "memory" and sys.platform != "linux":
        parser.error("peak memory is read from /proc, so it needs Linux")
    if arguments.threads is not None:
        if arguments.threads < 1:
            parser.error("--threads must be at least 1")
        torch.set_num_threads(arguments.threads)
    if arguments.peak_gflops is not None and not arguments.peak_gflops > 0:
        parser.error("--peak-gflops must be above 0")
    if arguments.inductor_cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(arguments.inductor_cache.absolute())
    arguments.output.mkdir(parents=True, exist_ok=True)

    settings = Settings(
        **{field.name: getattr(arguments, field.name) for field in fields(Settings)}
    )
    results = _run(arguments.suite, cases, settings)
    if not results:
        return 1
    text = report.markdown(results, settings)
    stem = arguments.output / f"{arguments.suite}-{time.strftime('%Y%m%d-%H%M%S')}"
    stem.with_suffix(".md").write_text(text, encoding="utf-8")
    stem.with_suffix(".json").write_text(report.as_json(results, settings), encoding="utf-8")
    if arguments.suite != "errors":  # which leaves out Inductor, the plot's yardstick
        plot(results, settings.backend, stem.with_suffix(".png"))
    print(f"\n{text}\nWrote {stem}.*")
    is_complete = {result.case for result in results} == set(cases)
    return 0 if is_complete and not any(result.failures for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())
