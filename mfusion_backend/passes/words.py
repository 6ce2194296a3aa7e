"""int64 arithmetic on pairs of int32 words, in operations that Ascend 910 has vector code for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from mfusion_backend.ir.builder import follow
from mfusion_backend.ir.primitives import identity

_SIGN_BIT = -(2**31)
_LOW_16 = 0xFFFF
_HIGH_16 = ~_LOW_16


@dataclass(frozen=True)
class Term:
    """A value with operators. They take Python numbers as scalars of the value's dtype."""

    builder: Callable[..., Any]  # a `Builder`, or a generator that takes the same calls
    value: Any

    def emit(self, name: str, *others: Term | float, **attrs: object) -> Term:
        operands = [self.like(x).value for x in others]
        return Term(self.builder, self.builder(name, self.value, *operands, **attrs))

    def like(self, x: Term | float) -> Term:
        if isinstance(x, Term):
            return x
        return Term(self.builder, self.builder("scalar", value=x, dtype=self.value.dtype))

    def to(self, dtype: torch.dtype) -> Term:
        return self.emit("cast", dtype=dtype)

    def where(self, if_true: Term, if_false: Term | float) -> Term:
        return self.emit("where", if_true, if_true.like(if_false))

    def is_below_unsigned(self, other: Term) -> Term:
        return (self ^ _SIGN_BIT).emit("lt", other ^ _SIGN_BIT)

    def shift_in_zeros(self, amount: int) -> Term:
        """A logical right shift, by 1 to 31."""
        return (self >> amount) & ((1 << (32 - amount)) - 1)

    def __add__(self, other: Term | float) -> Term:
        return self.emit("add", other)

    def __sub__(self, other: Term | float) -> Term:
        return self.emit("sub", other)

    def __mul__(self, other: Term | float) -> Term:
        return self.emit("mul", other)

    def __and__(self, other: Term | int) -> Term:
        return self.emit("and", other)

    def __or__(self, other: Term | int) -> Term:
        return self.emit("or", other)

    def __xor__(self, other: Term | int) -> Term:
        return self.emit("xor", other)

    def __invert__(self) -> Term:
        return self.emit("not")

    def __lshift__(self, amount: int) -> Term:
        return self.emit("shl", amount)

    def __rshift__(self, amount: int) -> Term:
        return self.emit("shr", amount)

    def __lt__(self, other: Term | float) -> Term:
        return self.emit("lt", other)


class Words(NamedTuple):
    high: Term
    low: Term  # stands for an unsigned number


def split(x: Term) -> Words:
    """There is no int64 shift, so the high word moves down in fp32, which holds 16 bits exactly."""
    top, rest = (
        ((x & (mask << 32)).to(torch.float32) * 2.0**-32).to(torch.int32)
        for mask in (_HIGH_16, _LOW_16)
    )
    return Words(top | rest, x.to(torch.int32))


def join(x: Words) -> Term:
    top, rest = (
        ((x.high & mask).to(torch.float32) * 2.0**32).to(torch.int64)
        for mask in (_HIGH_16, _LOW_16)
    )
    return top | rest | (x.low.to(torch.int64) & (2**32 - 1))


def choose(condition: Term, a: Words, b: Words) -> Words:
    return Words(condition.where(a.high, b.high), condition.where(a.low, b.low))


def is_less(a: Words, b: Words) -> Term:
    return (a.high < b.high) | (a.high.emit("eq", b.high) & a.low.is_below_unsigned(b.low))


def add(a: Words, b: Words) -> Words:
    low = a.low + b.low
    return Words(a.high + b.high + low.is_below_unsigned(a.low).to(torch.int32), low)


def subtract(a: Words, b: Words) -> Words:
    return Words(a.high - b.high - a.low.is_below_unsigned(b.low).to(torch.int32), a.low - b.low)


def negate(x: Words) -> Words:
    return Words(~x.high + x.low.emit("eq", 0).to(torch.int32), x.low.emit("neg"))


def multiply(a: Words, b: Words) -> Words:
    """The carry out of the low words' product comes from their 16-bit digits."""
    (a0, a1), (b0, b1) = ((x.low & _LOW_16, x.low.shift_in_zeros(16)) for x in (a, b))
    first = a1 * b0 + (a0 * b0).shift_in_zeros(16)
    second = a0 * b1 + (first & _LOW_16)
    carry = a1 * b1 + first.shift_in_zeros(16) + second.shift_in_zeros(16)
    return Words(a.high * b.low + a.low * b.high + carry, a.low * b.low)


OPERATIONS: dict[str, Callable[..., Words]] = {
    "add": add,
    "sub": subtract,
    "mul": multiply,
    "neg": negate,
    "abs": lambda x: choose(x.high < 0, negate(x), x),
    "maximum": lambda a, b: choose(is_less(a, b), b, a),
    "minimum": lambda a, b: choose(is_less(a, b), a, b),
}


def shift_left(x: Words, amount: int) -> Words:
    """By 1 to 63."""
    if amount >= 32:
        return Words(x.low << (amount - 32), x.low & 0)
    return Words((x.high << amount) | x.low.shift_in_zeros(32 - amount), x.low << amount)


def shift_right(x: Words, amount: int) -> Words:
    """By 1 to 63."""
    if amount >= 32:
        return Words(x.high >> 31, x.high >> (amount - 32))
    return Words(x.high >> amount, x.low.shift_in_zeros(amount) | (x.high << (32 - amount)))


def shift_by_tensor(name: str, x: Term, amount: Term) -> Term:
    """A shift by a constant for each bit of the amount. One out of range shifts all bits out."""
    width: int = 8 * x.value.dtype.itemsize
    keeps_sign = name == "shr" and x.value.dtype.is_signed
    emptied = x >> (width - 1) if keeps_sign else x.like(0)
    for bit in range(width.bit_length() - 1):
        x = (amount & (1 << bit)).emit("ne", 0).where(x.emit(name, 1 << bit), x)
    return (amount & (width - 1)).emit("eq", amount).where(x, emptied)


def running_sum(x: Words, axis: int) -> Words:
    """A step carries where the running low word ends up below what was added to it."""
    low = x.low.emit("scan", combine="add", axis=axis)
    steps = x.high + low.is_below_unsigned(x.low).to(torch.int32)
    return Words(steps.emit("scan", combine="add", axis=axis), low)


def total(x: Words, axes: tuple[int, ...], digit_bits: int) -> Words:
    """Sums the low word by digits. At most `2 ** (32 - digit_bits)` of them cannot overflow."""
    carry = None
    for start in range(0, 32, digit_bits):
        digit = (x.low >> start if start else x.low) & (2**digit_bits - 1)
        column = digit.emit("reduce", combine="add", axes=axes)
        carry = (column if carry is None else column + carry).shift_in_zeros(digit_bits)
    assert carry is not None
    high, low = (word.emit("reduce", combine="add", axes=axes) for word in x)
    return Words(high + carry, low)


def extreme(x: Words, combine: str, axes: tuple[int, ...]) -> Words:
    """The extreme high word, and the extreme among the low words that come with it."""
    shape = x.high.value.shape
    high = x.high.emit("reduce", combine=combine, axes=axes)
    kept = tuple(follow(axis) for axis in range(len(shape)) if axis not in axes)
    is_candidate = x.high.emit("eq", high.emit("index", shape=shape, map=kept))
    lows = is_candidate.where(x.low ^ _SIGN_BIT, identity(combine, torch.int32))
    return Words(high, lows.emit("reduce", combine=combine, axes=axes) ^ _SIGN_BIT)
