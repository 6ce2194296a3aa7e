"""The layout of fp32 and fp64, and exact operations that build on it."""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cache

import torch

from mfusion_backend.codegen.functions.terms import Term, fma

PI = Fraction("3.14159265358979323846264338327950288419716939937510582097494459")
LN2 = Fraction("0.69314718055994530941723212145817656807550013436025525412068001")
LN10 = Fraction("2.30258509299404568401799145468436420760110148862877297603332790")


@dataclass(frozen=True)
class Format:
    fraction_bits: int
    exponent_bits: int

    @property
    def bias(self) -> int:
        return (1 << self.exponent_bits - 1) - 1

    @property
    def epsilon(self) -> float:
        return 2.0**-self.fraction_bits

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.bias)


FORMATS = {torch.float32: Format(23, 8), torch.float64: Format(52, 11)}


@cache
def split(value: Fraction, dtype: torch.dtype, parts: int = 2, spare: int = 0) -> tuple[float, ...]:
    """Floats of one sign that add up to `value`; the first leaves `spare` low bits zero."""
    digits = FORMATS[dtype].fraction_bits + 1 - spare
    unit = Fraction(2) ** (math.frexp(value)[1] - digits)
    if parts == 1:
        return (float(round(value / unit) * unit),)
    head = math.trunc(value / unit) * unit
    return (float(head), *split(value - head, dtype, parts - 1))


def nearest_integer(x: Term, factor: float, offset: int = 0) -> tuple[Term, Term]:
    """The integer n nearest `x * factor`, as a float; and an integer whose low bits are n + offset.

    Floats as large as the shifter have no fraction, so adding it both rounds and converts.
    """
    shifter = 1.5 / FORMATS[x.dtype].epsilon + offset
    shifted = x + shifter if factor == 1 else fma(x, factor, shifter)
    return shifted - shifter, shifted.bits


def from_exponent(biased: Term, dtype: torch.dtype) -> Term:
    """The power of two whose exponent field is the low bits of `biased`."""
    return (biased << FORMATS[dtype].fraction_bits).view(dtype)


def _halves(x: Term) -> tuple[Term, Term]:
    """For fp32, two terms of 12 digits. A product of two such terms is exact."""
    head = (x.bits & -(2**12)).view(x.dtype)
    return head, x - head


def exact_product(a: Term, b: Term | float) -> tuple[Term, Term]:
    """The rounded product and its error."""
    product = a * b
    if a.has_fma:
        return product, fma(a, b, -product)
    (a_head, a_tail), (b_head, b_tail) = _halves(a), _halves(a.like(b))
    return product, a_head * b_head - product + a_head * b_tail + a_tail * b_head + a_tail * b_tail


def cancelling_fma(a: Term, b: Term, c: Term | float) -> Term:
    """Rounds once on any generator, given that the product is about `-c`."""
    if a.has_fma:
        return fma(a, b, c)
    product, error = exact_product(a, b)
    return product + c + error


def add_multiple(n: Term, step: float, x: Term) -> Term:
    """`n * step + x` with an exact product, for an integer n. Without FMA, |n| <= 2^12."""
    if n.has_fma:
        return fma(n, step, x)
    head, tail = _halves(n.like(step))
    return fma(n, tail, fma(n, head, x))


def exact_sum(large: Term, small: Term) -> tuple[Term, Term]:
    """The rounded sum and its error, if `large` is a multiple of the last place of `small`."""
    total = large + small
    return total, (large - total) + small
