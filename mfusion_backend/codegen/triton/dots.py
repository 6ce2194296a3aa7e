"""Multiplies two blocks with `tl.dot`."""

import torch

from mfusion_backend.codegen.chips import Chip
from mfusion_backend.codegen.triton.elements import Scope
from mfusion_backend.codegen.triton.function import Function
from mfusion_backend.codegen.triton.tiles import Tile
from mfusion_backend.schedule.matrices import Matrices, as_load
from mfusion_backend.schedule.nodes import Axis, Node
from mfusion_backend.schedule.target import MatrixUnit

_FACTOR_TYPES = (torch.float32, torch.float16, torch.bfloat16, torch.int8)


def matrix_unit(chip: Chip, room: float = 1) -> MatrixUnit:
    room = min(room, 1)
    if chip.backend == "npu":
        # The results fill the 910's L0C, or half of the 950's, whose compiler double-buffers them.
        # L1 has 512 KiB, where each factor may be double-buffered too.
        count, rate = chip.cores // 2, 16_000
        budgets = 128 << 10, 192 << 10, int(0.85 * chip.on_chip_bytes)
    else:
        # The results take a quarter of the registers. Shared memory holds three blocks of each
        # factor, and has at least 99 KiB on a GPU with bf16.
        count, rate = chip.cores, 8_000
        budgets = chip.on_chip_bytes // 4, (64 if chip.arch == 90 else 32) << 10, 128 << 10
    results, factors, vectors = (int(size * room) for size in budgets)
    return MatrixUnit(count, _FACTOR_TYPES, results, factors, vectors, rate)


def add_product(function: Function, matrices: Matrices, total: Tile, scope: Scope) -> None:
    """Adds the product of the factors' current blocks to `total`."""
    (row, column), context = total.axes, function.context
    (depth,) = (axis for axis in function.arithmetic.order if axis in matrices.depth)
    left, right = matrices.factors[:: 1 if row in matrices.own[0] else -1]
    a = _operand(function, left, (row, depth), depth, scope)
    b = _operand(function, right, (depth, column), depth, scope)
    name, options = "tl.dot", ""
    if matrices.dtype == torch.bfloat16:
        name = "dot_bf16"
    elif matrices.dtype == torch.int8:
        options = ", out_dtype=tl.int32"
    elif matrices.dtype == torch.float32:
        options = f', input_precision="{"tf32" if context.shortens_factors else "ieee"}"'
    function.lines.add(f"{total.text} = {name}({a}, {b}, {total.text}{options})")


def _operand(
    function: Function, factor: Node, axes: tuple[Axis, Axis], depth: Axis, scope: Scope
) -> str:
    """Both are zero past the end of the depth, since zero times a stray infinity would be NaN."""
    math, value, inside = function.arithmetic, scope.values[factor], scope.loops[depth].mask
    load = as_load(factor)
    if inside and not (load and depth in load.address.axes()):
        wide = torch.float32 if value.dtype.is_floating_point else torch.int32
        masked = math.apply("where", inside, math.cast(value, wide), math.constant(0, wide))
        value = math.cast(masked, value.dtype)
    value = math.broadcast(value, tuple(axis for axis in math.order if axis in axes))
    return value.text if value.axes == axes else f"tl.trans({value.text})"
