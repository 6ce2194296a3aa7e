"""How compile time and memory grow with a graph: `python -m benchmarks.growth`.

Each graph is compiled in a process of its own, with an empty cache, and checked against eager.
Times are CPU seconds. PyTorch's share, which is tracing, is listed apart from mfusion's.
"""

import argparse
import functools
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from tqdm import tqdm

from benchmarks.recurrences import SHAPE, STEPS, Step
from benchmarks.report import table
from mfusion_backend.backend import Compiled, Compiler
from mfusion_backend.options import Options

ROWS, WIDTH = 24, 64
CAT_PARTS = 100
OPS_PER_STEP = 6  # typical for a loop's body

Program = tuple[Callable[..., Any], list[Any]]  # a function of about so many ops, and its inputs


def chain(ops: int) -> Program:
    def function(x: Tensor) -> Tensor:
        for step in range(ops // 3):
            x = (x * 0.5 + step / ops).tanh()
        return x

    return function, [torch.randn(ROWS, WIDTH)]


def siblings(ops: int) -> Program:
    def function(x: Tensor) -> list[Tensor]:
        return [(x + step).abs() for step in range(ops // 2)]

    return function, [torch.randn(ROWS, WIDTH)]


def _layers(widths: Sequence[int]) -> Program:
    def function(x: Tensor, weights: list[Tensor]) -> Tensor:
        for w in weights:
            x = F.layer_norm(x + F.gelu(x @ w.t()) @ w, (WIDTH,))
        return x

    return function, [torch.randn(ROWS, WIDTH), [torch.randn(n, WIDTH) / 100 for n in widths]]


def identical_layers(ops: int) -> Program:
    return _layers([WIDTH] * (ops // 6))


def distinct_layers(ops: int) -> Program:
    return _layers(range(2, 2 + ops // 6))


def reductions(ops: int) -> Program:
    def function(x: Tensor) -> Tensor:
        for step in range(ops // 3):
            x = (x - x.amax(step // 4 % 2, keepdim=True)).abs()
        return x

    return function, [torch.randn(ROWS, WIDTH)]


def cats(ops: int) -> Program:
    def function(x: Tensor) -> Tensor:
        for _ in range(ops // (2 * CAT_PARTS)):
            x = torch.cat([part + n for n, part in enumerate(x.chunk(CAT_PARTS, 1))][::-1], 1)
        return x

    return function, [torch.randn(ROWS, 4 * CAT_PARTS)]


def skips(ops: int) -> Program:
    """Half-way through, every layer's result is alive, as at the end of a training forward."""

    def function(x: Tensor, w: Tensor) -> Tensor:
        kept = []
        for _ in range(ops // 4):
            kept.append(x := (x @ w).sigmoid())
        for earlier in reversed(kept):
            x = x @ w + earlier
        return x

    return function, [torch.randn(ROWS, WIDTH), torch.randn(WIDTH, WIDTH) / WIDTH]


def updates(ops: int) -> Program:
    def function(x: Tensor, states: list[Tensor]) -> None:
        for state in states:
            state.mul_(0.5).add_(x)

    return function, [torch.randn(WIDTH), [torch.randn(WIDTH) for _ in range(ops // 3)]]


def slice_assignments(ops: int) -> Program:
    def function(x: Tensor) -> Tensor:
        y = torch.zeros_like(x)
        for column in range(1, x.shape[1]):
            y[:, column] = y[:, column - 1] * 0.9 + x[:, column]
        return y

    return function, [torch.randn(ROWS, ops // OPS_PER_STEP)]


def unroll_steps(step: Step, ops: int) -> Program:
    def function(x: Tensor, w: Tensor) -> Tensor:
        for index in range(ops // OPS_PER_STEP):
            x = step(x, w, index)
        return x

    return function, [torch.randn(SHAPE), torch.randn(SHAPE)]


SHAPES: dict[str, Callable[[int], Program]] = {
    shape.__name__: shape
    for shape in (
        *(chain, siblings, identical_layers, distinct_layers),
        *(reductions, cats, skips, updates, slice_assignments),
    )
}
RECURRENCES = {name: functools.partial(unroll_steps, step) for name, step in STEPS.items()}
ALL_SHAPES = {**SHAPES, **RECURRENCES}


@dataclass
class Growth:
    ops: int = 0  # in the ATen graph
    launches: int = 0
    kernels: int = 0  # distinct ones
    seconds: float = 0
    tracing_seconds: float = 0
    added_bytes: int = 0  # to the process's peak, by mfusion and tracing together


class _MeasuredCompiler(Compiler):
    def __init__(self, options: Options) -> None:
        super().__init__(options, self._count)
        self.growth = Growth()

    def _count(self, compiled: Compiled) -> None:
        self.growth.launches += len(compiled.launches)
        self.growth.kernels += len({id(built) for _, built, _ in compiled.launches})

    def _compile(self, module: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        self.growth.ops += sum(node.op == "call_function" for node in module.graph.nodes)
        start = time.process_time()
        runner = super()._compile(module, *args, **kwargs)
        self.growth.seconds += time.process_time() - start
        return runner


def _peak_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def measure(shape: str, ops: int, generator: str, dynamic: bool) -> Growth:
    (function, inputs), (_, twins) = (_seeded(shape, ops) for _ in range(2))
    expected = function(*twins), twins
    compiler = _MeasuredCompiler(Options.parse({"kernel_generator": generator}))
    compiled = torch.compile(function, backend=compiler, fullgraph=True, dynamic=dynamic)
    peak, start = _peak_bytes(), time.process_time()
    result = compiled(*inputs)
    growth = compiler.growth
    growth.tracing_seconds = time.process_time() - start - growth.seconds
    growth.added_bytes = _peak_bytes() - peak
    torch.testing.assert_close((result, inputs), expected, rtol=1e-2, atol=1e-2)
    return growth


def _seeded(shape: str, ops: int) -> Program:
    torch.manual_seed(0)
    return ALL_SHAPES[shape](ops)


def _row(shape: str, growth: Growth) -> list[str]:
    return [
        shape,
        *(f"{count:,}" for count in (growth.ops, growth.launches, growth.kernels)),
        f"{growth.seconds:.2f}",
        f"{1e6 * growth.seconds / growth.ops:.0f}",
        f"{growth.tracing_seconds:.1f}",
        f"{growth.added_bytes / 2**20:.0f}",
    ]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.growth", description=__doc__)
    parser.add_argument("--shape", nargs="+", choices=ALL_SHAPES, default=SHAPES)
    parser.add_argument(
        "--recurrences",
        action="store_const",
        const=RECURRENCES,
        dest="shape",
        help="every unrolled loop of benchmarks.recurrences",
    )
    parser.add_argument("--ops", nargs="+", type=int, default=[1250, 5000, 20_000])
    parser.add_argument("--generator", choices=("cpu", "triton", "ascendc"), default="cpu")
    parser.add_argument("--dynamic", action="store_true")
    arguments = parser.parse_args(argv)
    if min(arguments.ops) < 2 * CAT_PARTS:
        parser.error(f"--ops must be at least {2 * CAT_PARTS}")
    cases = [(shape, ops) for shape in arguments.shape for ops in arguments.ops]
    settings, rows = (arguments.generator, arguments.dynamic), []
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    measure("identical_layers", 12, "cpu", arguments.dynamic)  # the children inherit its imports
    for shape, ops in tqdm(cases, leave=False, disable=None):
        with (
            tempfile.TemporaryDirectory(prefix="mfusion-benchmark-") as cache,
            ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool,
        ):
            os.environ["MFUSION_CACHE_DIR"] = cache
            rows.append(_row(shape, pool.submit(measure, shape, ops, *settings).result()))
    counts = ["graph", "ATen ops", "launches", "distinct kernels"]
    print(table([*counts, "mfusion s", "µs an op", "tracing s", "added MiB"], rows))


if __name__ == "__main__":
    main()
