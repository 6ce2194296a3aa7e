"""Bounds on the elements of integer values."""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from mfusion_backend.ir import sizes
from mfusion_backend.ir.graph import Op, Value
from mfusion_backend.ir.sizes import Size


class Range(NamedTuple):
    """Both ends are included."""

    low: int
    high: int

    @property
    def magnitude(self) -> int:
        return max(-self.low, self.high)

    def holds(self, other: "Range") -> bool:
        return self.low <= other.low and other.high <= self.high


@functools.cache
def range_of_dtype(dtype: torch.dtype) -> Range:
    if dtype == torch.bool:
        return Range(0, 1)
    return Range(torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def _hull(numbers: Iterable[int]) -> Range:
    ordered = sorted(numbers)
    return Range(ordered[0], ordered[-1])


def _union(*parts: Range) -> Range:
    return _hull(end for part in parts for end in part)


def _add(a: Range, b: Range) -> Range:
    return Range(a.low + b.low, a.high + b.high)


def _multiply(a: Range, b: Range) -> Range:
    return _hull(x * y for x in a for y in b)


def _maximum(a: Range, b: Range) -> Range:
    return Range(max(a.low, b.low), max(a.high, b.high))


def _minimum(a: Range, b: Range) -> Range:
    return Range(min(a.low, b.low), min(a.high, b.high))


def _floor_divide(a: Range, b: Range) -> Range:
    if b.low < 1:
        return Range(-a.magnitude, a.magnitude)
    return _hull(x // y for x in a for y in b)


def _divide(a: Range, b: Range) -> Range:
    floors = _floor_divide(a, b)
    return Range(floors.low, floors.high + (a.low < 0 < b.low and floors.high < 0))


def _remainder(a: Range, b: Range) -> Range:
    limit = max(b.magnitude - 1, 0)
    return Range(max(min(a.low, 0), -limit), min(max(a.high, 0), limit))


def _any_bits(a: Range, b: Range) -> Range:
    both = _union(a, b)
    top = 1 << max(~both.low, both.high, 0).bit_length()
    return Range(-top if both.low < 0 else 0, top - 1)


def _common_bits(a: Range, b: Range) -> Range:
    masks = [x.high for x in (a, b) if x.low >= 0]
    return Range(0, min(masks)) if masks else _any_bits(a, b)


def _shift_left(a: Range, b: Range) -> Range | None:
    return _hull(x << y for x in a for y in b) if Range(0, 63).holds(b) else None


def _shift_right(a: Range, b: Range) -> Range:
    return _hull(x >> y for x in a for y in (b if b.low >= 0 else (0, 64)))


# Each gives the range of the exact result, which is the op's unless it leaves the dtype.
_RULES: dict[str, Callable[..., Range | None]] = {
    "neg": lambda a: Range(-a.high, -a.low),
    "not": lambda a: Range(~a.high, ~a.low),
    "abs": lambda a: Range(max(a.low, -a.high, 0), a.magnitude),
    "add": _add,
    "sub": lambda a, b: Range(a.low - b.high, a.high - b.low),
    "mul": _multiply,
    "div": _divide,
    "rem": _remainder,
    "maximum": _maximum,
    "minimum": _minimum,
    "and": _common_bits,
    "or": _any_bits,
    "xor": _any_bits,
    "shl": _shift_left,
    "shr": _shift_right,
    "cat": _union,
    **dict.fromkeys(("cast", "index", "reshape", "gather", "require"), lambda x, *_: x),
}
_SIZE_RULES: dict[str, Callable[[Range, Range], Range]] = {
    "Add": _add,
    "Mul": _multiply,
    "FloorDiv": _floor_divide,
    "Max": _maximum,
    "Min": _minimum,
}


class Ranges:
    """Add the ops in their order. A value that was not added may be anything in its dtype."""

    def __init__(self, size_limit: int) -> None:
        """Every symbol's magnitude is taken to be below `size_limit`."""
        self._largest_symbol = size_limit - 1
        self._known: dict[Value, Range] = {}

    def __getitem__(self, x: Value) -> Range:
        return self._known.get(x) or range_of_dtype(x.dtype)

    def add(self, op: Op) -> None:
        if op.name in ("call", "fused", "update") or op.result.dtype == torch.bool:
            return
        if any(x.dtype.is_floating_point for x in (*op.operands, op.result)):
            return
        found = self._exact_range(op)
        if found is not None and range_of_dtype(op.result.dtype).holds(found):
            self._known[op.result] = found

    def _exact_range(self, op: Op) -> Range | None:
        match op.name:
            case "scalar":
                return self._of_size(op.attrs["value"])
            case "iota":
                return Range(0, max(self._of_size(op.attrs["size"]).high - 1, 0))
            case "constant":
                return _of_data(op.attrs["data"])
            case "where":
                return self._of_choice(*op.operands)
            case "reduce" | "scan":
                return self._of_combination(op)
        rule = _RULES.get(op.name)
        return rule(*(self[x] for x in op.operands)) if rule else None

    def _of_size(self, size: Size) -> Range:
        if isinstance(size, int | float) or size.is_Integer:
            return Range(int(size), int(size))
        if size.is_Symbol:
            return Range(0 if size.is_positive else -self._largest_symbol, self._largest_symbol)
        if size.is_Pow:
            return functools.reduce(_multiply, [self._of_size(size.base)] * int(size.exp))
        return functools.reduce(_SIZE_RULES[type(size).__name__], map(self._of_size, size.args))

    def _of_choice(self, condition: Value, if_true: Value, if_false: Value) -> Range:
        """A branch that is a side of the condition is bounded by the other side, as in a clamp."""
        taken, other, test = self[if_true], self[if_false], condition.op
        if test and test.name in ("lt", "le") and test.operands[0].dtype == if_true.dtype:
            left, right = test.operands
            if if_true in test.operands:
                taken = (_minimum if if_true is left else _maximum)(self[left], self[right])
            if if_false in test.operands:
                other = (_maximum if if_false is left else _minimum)(self[left], self[right])
        return _union(taken, other)

    def _of_combination(self, op: Op) -> Range | None:
        (x,), combine = op.operands, op.attrs["combine"]
        axes = op.attrs["axes"] if op.name == "reduce" else (op.attrs["axis"],)
        count = sizes.product(x.shape[axis] for axis in axes)
        if combine == "add":
            return _multiply(self[x], Range(0, self._of_size(count).high))
        # The extreme of no elements is the dtype's own.
        return self[x] if combine != "mul" and sizes.at_most(1, count) else None


def _of_data(data: torch.Tensor) -> Range | None:
    if not (data.is_cpu and data.dtype.is_signed and data.numel()):
        return None
    return Range(int(data.min()), int(data.max()))
