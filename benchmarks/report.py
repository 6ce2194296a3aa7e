"""Results as a Markdown table with a summary, and as JSON."""

import json
import os
import platform
import re
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import torch

from benchmarks.cases import BASELINES, OWN_DRAWS, Result, Settings


def describe_machine(device: str) -> dict[str, str | int]:
    cpuinfo = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    name = "none" if device == "cpu" else torch.get_device_module(device).get_device_name()
    return {
        "accelerator": name,
        "cpu": names[0] if names else platform.machine(),
        "isa": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        # Well above the number of threads, it means that other work disturbed the timings.
        "load average": f"{os.getloadavg()[0]:.1f}",
        "torch": str(torch.__version__),
        "python": platform.python_version(),
    }


def format_value(result: Result, contender: str) -> str:
    value = result.values.get(contender)
    if contender in result.failures or value is None:
        return "FAILED" if contender in result.failures else ""
    if result.unit == "bytes":
        return f"{value / 2**20:.0f} MiB"
    if result.unit == "relative":
        return f"{value:.2e}"
    return format_seconds(value)


def format_seconds(value: float) -> str:
    if value < 1e-3:
        return f"{value * 1e6:.1f} us"
    return f"{value * 1e3:.2f} ms" if value < 1 else f"{value:.2f} s"


def format_gain(gain: float | None) -> str:
    return "" if gain is None else f"{gain:.2f}x"


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    cells = (map(str.ljust, line, widths) for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def _details(results: Sequence[Result], backend: str) -> str:
    present = {name for result in results for name in (*result.values, *result.failures)}
    contenders = [name for name in (*BASELINES, OWN_DRAWS, backend, "copy") if name in present]
    rivals = [name for name in contenders if name != backend]
    rows = [
        [str(result.case), result.metric]
        + [format_value(result, name) for name in contenders]
        + [format_gain(result.gain(backend, rival)) for rival in rivals]
        for result in results
    ]
    return table(["case", "metric", *contenders, *(f"vs {rival}" for rival in rivals)], rows)


def _throughput(results: Sequence[Result], settings: Settings) -> str:
    contenders, peak = (*BASELINES, settings.backend), settings.peak_gflops

    def rate(gflop: float, seconds: float | None) -> str:
        if not seconds:
            return ""
        return f"{gflop / seconds:.0f}" + (f" ({gflop / seconds / peak:.0%})" if peak else "")

    rows = [
        [str(result.case), f"{result.flops / 1e9:.2f}"]
        + [rate(result.flops / 1e9, result.values.get(name)) for name in contenders]
        for result in results
        if result.flops
    ]
    share = f", and the share of an fp32 peak of {peak:g}" if peak else ""
    return f"GFLOP/s{share}:\n\n{table(['case', 'GFLOP', *contenders], rows)}"


def summarize(results: Sequence[Result], backend: str) -> list[dict[str, str | int | float]]:
    """The gain over Inductor, for the groups of cases that have a goal of their own."""
    groups: dict[str, list[tuple[float, str]]] = defaultdict(list)
    for result in results:
        if (gain := result.gain(backend, "inductor")) is None:
            continue
        case, group = result.case, f"{result.metric}, {result.case.shapes}"
        if result.bytes_moved is not None:
            group += ", few rows" if case.size == "small" else ", two larger sizes"
        for name in (group, f"{group}, {case.dtype}"):
            groups[name].append((gain, str(case)))
    has_one_dtype = len({result.case.dtype for result in results}) == 1
    return [
        {
            "group": name,
            "cases": len(gains),
            "geometric mean": statistics.geometric_mean(gain for gain, _ in gains),
            "worst": min(gains)[0],
            "worst case": min(gains)[1],
        }
        for name, gains in sorted(groups.items())
        if not (has_one_dtype and name.endswith(results[0].case.dtype))
    ]


def markdown(results: Sequence[Result], settings: Settings) -> str:
    backend = settings.backend
    sections = [
        ", ".join(f"{key}: {value}" for key, value in describe_machine(settings.device).items())
    ]
    if settings.freeze:
        sections.append("Weights are frozen, for Inductor too.")
    sections.append(_details(results, backend))
    if any(result.flops for result in results):
        sections.append(_throughput(results, settings))
    if summary := summarize(results, backend):
        rows = [
            [format_gain(cell) if isinstance(cell, float) else str(cell) for cell in row.values()]
            for row in summary
        ]
        sections += [
            f"{backend} against Inductor (above 1x is better):",
            table([*summary[0]], rows),
        ]
    sections += (
        f"FAILED, and left out of the means: {contender} on {result.case}\n```\n{failure}\n```"
        for result in results
        for contender, failure in result.failures.items()
    )
    return "\n\n".join(sections) + "\n"


def as_json(results: Sequence[Result], settings: Settings) -> str:
    document = {
        "machine": describe_machine(settings.device),
        "settings": asdict(settings),
        "summary": summarize(results, settings.backend),
        "results": list(map(asdict, results)),
    }
    return json.dumps(document, indent=1) + "\n"
