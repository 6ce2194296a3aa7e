"""What an expansion asks of a generator, and a wrapper that lets it read as mathematics."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from mfusion_backend.ir.pointwise import POINTWISE


class Generator[V](Protocol):
    """Emits code for values of one shape. It must neither contract nor reassociate."""

    def constant(self, value: float, dtype: torch.dtype) -> V:
        """`value` rounded to `dtype`."""

    def apply(self, name: str, *operands: V) -> V:
        """A primitive that has no expansion. `fma` must round once, unless it is `Unfused`."""

    def cast(self, x: V, dtype: torch.dtype) -> V: ...

    def bitcast(self, x: V, dtype: torch.dtype) -> V: ...

    def ldexp(self, x: V, exponent: V) -> V | None:
        """`x * 2**exponent` for a float that holds an integer; None if no instruction does it."""

    def patch(self, result: V, rare: V, name: str, *operands: V) -> V:
        """`result`, but where `rare` holds, the function `name` by any slow and accurate means."""


class Unfused:
    """Marks a generator whose `fma` rounds its product too. `floats.py` makes up for that."""


@dataclass(frozen=True, slots=True, eq=False)
class Term:
    generator: Generator[Any]
    value: Any
    dtype: torch.dtype

    def like(self, other: Operand) -> Term:
        if isinstance(other, Term):
            return other
        return Term(self.generator, self.generator.constant(other, self.dtype), self.dtype)

    def to(self, dtype: torch.dtype) -> Term:
        return Term(self.generator, self.generator.cast(self.value, dtype), dtype)

    def view(self, dtype: torch.dtype) -> Term:
        return Term(self.generator, self.generator.bitcast(self.value, dtype), dtype)

    @property
    def bits(self) -> Term:
        return self.view(torch.int32 if self.dtype == torch.float32 else torch.int64)

    @property
    def has_fma(self) -> bool:
        return not isinstance(self.generator, Unfused)

    def equals(self, other: Operand) -> Term:
        return apply("eq", self, other)

    def __neg__(self) -> Term:
        return apply("neg", self)

    def __abs__(self) -> Term:
        return apply("abs", self)

    def __invert__(self) -> Term:
        return apply("not", self)

    def __add__(self, other: Operand) -> Term:
        return apply("add", self, other)

    def __radd__(self, other: float) -> Term:
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> Term:
        return apply("sub", self, other)

    def __rsub__(self, other: float) -> Term:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Term:
        return apply("mul", self, other)

    def __rmul__(self, other: float) -> Term:
        return apply("mul", other, self)

    def __truediv__(self, other: Operand) -> Term:
        return apply("div", self, other)

    def __rtruediv__(self, other: float) -> Term:
        return apply("div", other, self)

    def __and__(self, other: Operand) -> Term:
        return apply("and", self, other)

    def __or__(self, other: Operand) -> Term:
        return apply("or", self, other)

    def __xor__(self, other: Operand) -> Term:
        return apply("xor", self, other)

    def __lshift__(self, count: int) -> Term:
        return apply("shl", self, count)

    def __rshift__(self, count: int) -> Term:
        return apply("shr", self, count)

    def __lt__(self, other: Operand) -> Term:
        return apply("lt", self, other)

    def __gt__(self, other: Operand) -> Term:
        return apply("lt", other, self)


type Operand = Term | float  # a number takes the dtype of the terms beside it


def apply(name: str, *operands: Operand) -> Term:
    model = next(x for x in reversed(operands) if isinstance(x, Term))
    value = model.generator.apply(name, *(model.like(x).value for x in operands))
    return Term(model.generator, value, torch.bool if POINTWISE[name].gives_bool else model.dtype)


def fma(a: Operand, b: Operand, c: Operand) -> Term:
    return apply("fma", a, b, c)


def where(condition: Term, a: Operand, b: Operand) -> Term:
    """One of `a` and `b` must be a term."""
    return apply("where", condition, a, b)


def minimum(a: Term, b: Operand) -> Term:
    return apply("minimum", a, b)


def maximum(a: Term, b: Operand) -> Term:
    return apply("maximum", a, b)


def clamp(x: Term, low: float, high: float) -> Term:
    return minimum(maximum(x, low), high)


def sqrt(x: Term) -> Term:
    return apply("sqrt", x)


def trunc(x: Term) -> Term:
    return apply("trunc", x)


def signbit(x: Term) -> Term:
    return apply("signbit", x)


def copysign(size: Term, sign: Term) -> Term:
    return apply("copysign", size, sign)


def patch(result: Term, rare: Term, name: str, *operands: Term) -> Term:
    value = result.generator.patch(result.value, rare.value, name, *(x.value for x in operands))
    return Term(result.generator, value, result.dtype)


def polynomial(x: Term, coefficients: Mapping[torch.dtype, Sequence[float]]) -> Term:
    *lower, highest = coefficients[x.dtype]
    result = x.like(highest)
    for coefficient in reversed(lower):
        result = fma(result, x, coefficient)
    return result
