"""Which contractions a CPU leaves to PyTorch's library. A region keeps its own regardless.

Where the library may have the better instructions, one product is timed both ways, once for each
processor and dtype.
"""

import timeit
from collections.abc import Callable, Sequence

import torch

from mfusion_backend.codegen.cpu.isa import Isa
from mfusion_backend.ir import sizes
from mfusion_backend.ir.builder import Builder, follow
from mfusion_backend.ir.graph import Graph, Op, TensorType, Value
from mfusion_backend.ir.primitives import compute_type
from mfusion_backend.passes.cluster import cluster
from mfusion_backend.runtime import cache, jit
from mfusion_backend.runtime.launcher import link
from mfusion_backend.schedule.dots import FEWEST_ROWS
from mfusion_backend.schedule.planner import Planner
from mfusion_backend.schedule.scheduler import Scheduler
from mfusion_backend.toolchains import Toolchain

# Instructions for narrow types, which kernels do not use: they multiply in fp32.
_MATRIX_UNITS = {
    torch.bfloat16: ("amx-bf16", "avx512bf16"),
    torch.float16: ("amx-fp16", "avx512fp16"),
    torch.int8: ("amx-int8", "avx512vnni", "avxvnni"),
}
_SAMPLE = 192, 576, 512  # rows, columns and depth
_SHALLOW = 32  # terms of a sum
_TIMINGS = 7
_WORTH_OF_FUSION = 1.2  # the library must win by this much, since it takes no epilogue


def left_to_library(
    ops: Sequence[Op], isa: Isa, is_quicker: Callable[[torch.dtype], bool]
) -> str | None:
    """For `import_graph`. `is_quicker` says whether the library is."""
    layouts = (op.attrs["strides"] for op in ops if op.name == "materialize")
    has_channels_last = any(len(strides) > 2 and strides[-1] != 1 for strides in layouts)
    for op in ops:
        if op.name == "contract" and op.origin.region is None:
            dtype = op.attrs["stored"]
            if dtype == torch.float64:
                return "kernels are not tuned for fp64 products"
            has_rival = not (isa.is_x86 and isa.has_fma) or any(
                map(isa.has, _MATRIX_UNITS.get(dtype, ()))
            )
            is_thin = _is_thin(op, has_channels_last)
            if has_rival and dtype != torch.int32 and not is_thin and is_quicker(dtype):
                return "the library is quicker on this processor"
    return None


def _is_thin(contraction: Op, has_channels_last: bool) -> bool:
    """As in decoding, or a convolution of few channels. Memory bounds it on any processor."""
    shape = contraction.operands[0].shape
    depth = sizes.product(shape[axis] for axis in contraction.attrs["axes"])
    if sizes.at_most(depth, _SHALLOW) and not has_channels_last:  # where the library is quick
        return True
    for factor in contraction.operands:
        if factor.op is None or factor.op.name != "index":
            return True
        followed = {axis for place in factor.op.attrs["map"] for axis, _ in place.terms}
        uses = sizes.product(n for axis, n in enumerate(shape) if axis not in followed)
        if sizes.at_most(uses, FEWEST_ROWS - 1):
            return True
    return False


def library_is_quicker(toolchain: Toolchain, isa: Isa, dtype: torch.dtype) -> bool:
    def measure() -> bytes:
        generated, library = _sample_seconds(toolchain, dtype)
        return b"%d" % (generated > _WORTH_OF_FUSION * library)

    key = "library", jit.toolchain_version(), torch.__version__, repr(isa), str(dtype)
    return cache.cached(key, measure) == b"1"


def _sample_seconds(toolchain: Toolchain, dtype: torch.dtype) -> tuple[float, float]:
    """They take turns, and the least time counts, so that other load affects them alike."""
    rows, columns, depth = _SAMPLE
    x, weight = (torch.ones(n, depth, dtype=dtype, device="cpu") for n in (rows, columns))
    generated, library = (
        _generated_sample(toolchain, dtype),
        torch.ops.aten._int_mm.default if dtype == torch.int8 else torch.mm,
    )
    calls = lambda: generated(x, weight), lambda: library(x, weight.t())
    with torch.autocast("cpu", enabled=False):
        rounds = [[timeit.timeit(call, number=1) for call in calls] for _ in range(_TIMINGS)]
    ours, theirs = map(min, zip(*rounds, strict=True))
    return ours, theirs


def _generated_sample(toolchain: Toolchain, dtype: torch.dtype) -> Callable[..., object]:
    rows, columns, depth = _SAMPLE
    build, wide = Builder(), compute_type(dtype) if dtype.is_floating_point else torch.int32
    inputs = [Value(TensorType(dtype, (n, depth), (depth, 1))) for n in (rows, columns)]
    factors = (
        build("index", build("cast", x, dtype=wide), shape=_SAMPLE, map=(follow(axis), follow(2)))
        for axis, x in enumerate(inputs)
    )
    product = build("contract", *factors, axes=(2,), stored=dtype)
    result = build("materialize", product, strides=(columns, 1))
    scheduler = Scheduler(toolchain.target, toolchain.target)
    planner = Planner(cluster(Graph(inputs, build.ops, [result], {}), scheduler), scheduler)
    (built,) = toolchain.build(planner.jobs, uses_cache=True)
    plan = planner.plan({planner.jobs[0]: built.runnable}, toolchain.device)
    return link(plan, lambda _: built.library, device=toolchain.device)
