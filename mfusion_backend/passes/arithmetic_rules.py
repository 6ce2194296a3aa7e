"""Algebraic rules that change no bit of any result, signed zeros and infinities included."""

import math
from typing import Any

import torch

from mfusion_backend.ir import maps, sizes
from mfusion_backend.ir.graph import Op, Value
from mfusion_backend.ir.primitives import identity
from mfusion_backend.passes.rewriting import uniform_value
from mfusion_backend.passes.simplifier import Rule, Simplifier

# The right operand that leaves the left one as it is. -1 stands for "every bit set".
# Adding +0.0 is not neutral: it turns -0.0 into +0.0.
_NEUTRAL = {"add": -0.0, "sub": 0, "mul": 1, "div": 1, "and": -1, "or": 0, "xor": 0}
_NEUTRAL |= {"shl": 0, "shr": 0}
_ABSORBING = {"and": 0, "or": -1}
_COMMUTATIVE = ("add", "mul", "and", "or", "xor")


def _holds(x: Value, number: float) -> bool:
    value: Any = uniform_value(x)
    if not isinstance(value, int | float):
        return False
    if x.dtype.is_floating_point:
        return value == number and math.copysign(1, value) == math.copysign(1, number)
    if number == -1 and not x.dtype.is_signed:
        return bool(value == identity("minimum", x.dtype))
    return value == number


def _drop_neutral(emit: Simplifier, op: Op) -> Value | None:
    a, b = op.operands
    if _holds(b, _NEUTRAL[op.name]):
        return emit.spread(a, op)
    return emit.spread(b, op) if op.name in _COMMUTATIVE and _holds(a, _NEUTRAL[op.name]) else None


def _absorb(emit: Simplifier, op: Op) -> Value | None:
    return next((emit.spread(x, op) for x in op.operands if _holds(x, _ABSORBING[op.name])), None)


def _divide_by_power_of_two(emit: Simplifier, op: Op) -> Value | None:
    x, divisor = op.operands[0], uniform_value(op.operands[1])
    if not x.dtype.is_floating_point or divisor is None or abs(math.frexp(divisor)[0]) != 0.5:
        return None
    smallest = torch.finfo(x.dtype).smallest_normal
    if not smallest <= abs(divisor) <= 1 / smallest:
        return None
    return emit.spread(emit("mul", x, emit("scalar", value=1 / divisor, dtype=x.dtype)), op)


def _cancel_involution(emit: Simplifier, op: Op) -> Value | None:
    inner = emit.producer(op.operands[0], op.name)
    return inner.operands[0] if inner else None


def _choose_branch(emit: Simplifier, op: Op) -> Value | None:
    condition, if_true, if_false = op.operands
    choice = True if if_true is if_false else uniform_value(condition)
    return None if choice is None else emit.spread(if_true if choice else if_false, op)


def _drop_met_requirement(emit: Simplifier, op: Op) -> Value | None:
    x, condition = op.operands
    return emit.spread(x, op) if uniform_value(condition) else None


def _decide_comparison(emit: Simplifier, op: Op) -> Value | None:
    """Settles checks such as `arange(n) < 0`, which guard the indices of a gather."""
    a, b = (emit.affine.get(x) for x in op.operands)
    if a is None or b is None:
        return None
    margin = maps.combine([(1, b), (-1, a)], offset=-1 if op.name == "lt" else 0)
    ends = maps.bounds(margin, op.result.shape)
    if ends is not None and sizes.at_most(0, ends[0]):
        return emit.fill(True, op)
    return emit.fill(False, op) if ends is not None and sizes.at_most(ends[1], -1) else None


def _survives(dtype: torch.dtype, detour: torch.dtype) -> bool:
    """Whether every value of `dtype` comes back from a cast to `detour`."""
    if torch.bool in (dtype, detour):
        return dtype == torch.bool
    if dtype.is_floating_point:
        return detour.is_floating_point and detour.itemsize > dtype.itemsize
    if detour.is_floating_point:
        return torch.iinfo(dtype).max * torch.finfo(detour).eps <= 2
    return detour.itemsize >= dtype.itemsize


def _drop_conversion(emit: Simplifier, op: Op) -> Value | None:
    (x,) = op.operands
    if x.dtype == op.result.dtype:
        return x
    inner = emit.producer(x, op.name)
    if inner is None or inner.operands[0].dtype != op.result.dtype:
        return None
    is_lossless = op.name == "bitcast" or _survives(op.result.dtype, x.dtype)
    return inner.operands[0] if is_lossless else None


def _drop_trivial_reduction(emit: Simplifier, op: Op) -> Value | None:
    (x,), combine = op.operands, op.attrs["combine"]
    extents = [x.shape[axis] for axis in op.attrs["axes"]]
    if 0 in extents:
        return emit.fill(identity(combine, x.dtype), op)
    if any(extent != 1 for extent in extents):
        return None
    element = emit("reshape", x, shape=op.result.shape)
    if combine == "add" and x.dtype.is_floating_point:
        # A sum starts from +0.0, so the sum of one -0.0 is +0.0.
        return emit("add", element, emit("scalar", value=0.0, dtype=x.dtype))
    return element


RULES: list[tuple[tuple[str, ...], Rule]] = [
    (tuple(_NEUTRAL), _drop_neutral),
    (tuple(_ABSORBING), _absorb),
    (("div",), _divide_by_power_of_two),
    (("neg", "not"), _cancel_involution),
    (("where",), _choose_branch),
    (("require",), _drop_met_requirement),
    (("lt", "le"), _decide_comparison),
    (("cast", "bitcast"), _drop_conversion),
    (("reduce",), _drop_trivial_reduction),
]
