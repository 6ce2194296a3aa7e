"""torch-mlir spells a variance in fp64, which an NPU lacks. This computes it in fp32, and
subtracts the mean twice: the second mean is the rounding error of the first, which would otherwise
dominate the variance of values far from zero. Any other arithmetic in fp64 stays."""

import math
from collections import Counter
from typing import Any

import torch

from mfusion_backend.mlir import dialect
from mfusion_backend.mlir.dialect import Operation, Value, declared, ir, maker

_CAST = "torch.aten.to.dtype"
_SUBTRACT = "torch.aten.sub.Tensor"
_SUMS = ("torch.aten.sum.dim_IntList", "torch.aten.sum", "torch.aten.mean.dim", "torch.aten.mean")
_NARROW = (torch.float16, torch.bfloat16, torch.float32)
_FLOAT32 = next(code for code, x in dialect.ENUMS["ScalarType"].items() if x == torch.float32)


def narrow_variance(cast: Operation) -> None:
    """Acts if `cast` narrows `average((w - average(w)) ** 2)`, and `w` widens a value to fp64."""
    steps = _variance(cast.operands[0]) if _dtype(cast.result) in _NARROW else None
    if steps is None:
        return
    narrowed: dict[Value, Value] = {}
    for op in steps:  # these are copied, because other ops may still need them in fp64
        operands = [narrowed.get(x, x) for x in op.operands]
        type = ir.Type.parse(str(op.result.type).removesuffix("f64>") + "f32>")
        if op.name == _CAST:
            operands[1] = dialect.insert_integer(_FLOAT32, cast)
        is_as_given = op.name == _CAST and operands[0].type == type
        narrowed[op.result] = (
            operands[0] if is_as_given else dialect.insert(op.name, operands, [type], cast).result
        )
        if op.name == _SUBTRACT:  # a second centering reads these deviations as its input
            narrowed[op.operands[0]] = narrowed[op.result]
    cast.operands[0] = result = narrowed[cast.operands[0]]
    if result.type == cast.result.type:
        cast.result.replace_all_uses_with(result)


def _variance(x: Value) -> list[Operation] | None:
    """The ops to copy, in order. Those that subtract the mean come twice."""
    outer = _average(x)
    square = outer and _made_by(outer[0].operands[0], "torch.aten.mul.Tensor", "torch.aten.square")
    if not outer or not square or len(set(square.operands)) != 1:
        return None
    deviation = _made_by(square.operands[0], _SUBTRACT)
    if deviation is None:
        return None
    wide, inner = _made_by(deviation.operands[0], _CAST), _average(deviation.operands[1])
    if not wide or not inner or inner[0].operands[0] != wide.result:
        return None
    alpha = maker(deviation.operands[2])
    is_plain = alpha is not None and dialect.is_constant(alpha) and dialect.constant_of(alpha) == 1
    if _dtype(wide.operands[0]) not in _NARROW or not is_plain or not _is_mean(wide, inner):
        return None
    return [wide, *inner, deviation, *inner, deviation, square, *outer]


def _is_mean(wide: Operation, average: list[Operation]) -> bool:
    """Whether `average` divides each sum of `wide` by its element count, and broadcasts back."""
    total, *division = average
    shape, reduced = _get_shape(wide.result), _get_shape(total.result)
    if shape is None or reduced is None:
        return False
    reduced = (1,) * (len(shape) - len(reduced)) + reduced
    axes = [axis for axis, size in enumerate(reduced) if size == 1 and shape[axis] != 1]
    if any(size not in (1, shape[axis]) for axis, size in enumerate(reduced)):
        return False
    factors = [f for op in division for f in _get_factors(op.operands[1], wide, len(shape))]
    if "mean" in total.name:
        return not division
    if None in factors:
        return False
    expected = [shape[axis] or (axis,) for axis in axes]
    return _multiply_factors(factors) == _multiply_factors(expected)


def _get_factors(count: Value, wide: Operation, rank: int) -> list[int | tuple[int] | None]:
    """Each is a constant, `(axis,)` for a dynamic size of `wide`, or None for anything else."""
    op, shape = maker(count), _get_shape(wide.result) or ()
    if op is None or dialect.is_constant(op):
        return [op and dialect.constant_of(op)]
    if op.name == "torch.aten.mul.int":
        return [factor for x in op.operands for factor in _get_factors(x, wide, rank)]
    if op.name == "torch.aten.size.int" and op.operands[0] in (wide.result, wide.operands[0]):
        axis = dialect.integer_of(op.operands[1])
        if axis is not None and -rank <= axis < rank:
            return [shape[axis] or (axis % rank,)]
    return [None]


def _multiply_factors(factors: list[Any]) -> tuple[int, Counter[Any]]:
    constants = [factor for factor in factors if not isinstance(factor, tuple)]
    return math.prod(constants), Counter(x for x in factors if isinstance(x, tuple))


def _get_shape(x: Value) -> tuple[int | None, ...] | None:
    type = declared(x)
    return type.shape if type else None


def _average(x: Value) -> list[Operation]:
    """A sum, and the division that follows it unless that was by one."""
    division = _made_by(x, "torch.aten.div.Scalar")
    total = _made_by(division.operands[0] if division else x, *_SUMS)
    if total is None or str(list(total.operands)[-1].type) != "!torch.none":  # its `dtype`
        return []
    return [total, division] if division else [total]


def _made_by(x: Value, *names: str) -> Operation | None:
    op = maker(x)
    return op if op is not None and op.name in names and _dtype(x) == torch.float64 else None


def _dtype(x: Value) -> torch.dtype | None:
    type = declared(x)
    return type.dtype if type else None
