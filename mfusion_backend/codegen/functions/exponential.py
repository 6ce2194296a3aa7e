"""Exponentials. Each writes its result as 2^n times a polynomial of a small remainder."""

import math
from dataclasses import dataclass

import torch

from mfusion_backend.codegen.functions import coefficients
from mfusion_backend.codegen.functions.floats import (
    FORMATS,
    LN2,
    add_multiple,
    exact_sum,
    from_exponent,
    nearest_integer,
    split,
)
from mfusion_backend.codegen.functions.terms import Term, clamp, fma, polynomial, where

LOG2_E = 1 / math.log(2)


@dataclass(frozen=True)
class PowerOfTwo:
    """2^n, for an n that may be up to twice as large as a float's exponent can be."""

    n: Term
    twice_biased: Term

    @staticmethod
    def nearest(x: Term, factor: float) -> "PowerOfTwo":
        return PowerOfTwo(*nearest_integer(x, factor, 2 * FORMATS[x.dtype].bias))

    def halved(self) -> "PowerOfTwo":
        return PowerOfTwo(self.n - 1, self.twice_biased - 1)

    def times(self, x: Term) -> Term:
        """Rounds once, also to a subnormal or to infinity.

        At the lowest n the result is zero without an underflow, which some processors handle in
        slow microcode. Masked attention scores all end up there.
        """
        scaled = x.generator.ldexp(x.value, self.n.value)
        if scaled is not None:
            lowest = -FORMATS[x.dtype].bias - FORMATS[x.dtype].fraction_bits - 1
            return where(self.n < lowest, 0, Term(x.generator, scaled, x.dtype))
        half = self.twice_biased >> 1
        return x * from_exponent(half, x.dtype) * from_exponent(self.twice_biased - half, x.dtype)


def exponent_range(dtype: torch.dtype, unit: float = math.log(2)) -> tuple[float, float]:
    """The arguments that `PowerOfTwo` can take. Beyond them every result is zero or infinite."""
    bias = FORMATS[dtype].bias
    return -2 * bias * unit, (bias + 8) * unit


def _remainder(x: Term, n: Term) -> Term:
    high, low = split(LN2, x.dtype)
    return fma(n, -low, add_multiple(n, -high, x))


def exp_factors(x: Term) -> tuple[PowerOfTwo, Term]:
    x = clamp(x, *exponent_range(x.dtype))
    scale = PowerOfTwo.nearest(x, LOG2_E)
    r = _remainder(x, scale.n)
    return scale, fma(fma(polynomial(r, coefficients.EXP), r, 1), r, 1)


def long_exp_factors(x: Term, x_low: Term) -> tuple[PowerOfTwo, Term]:
    """For `x + x_low` within `exponent_range`. The last addition is the only rounding of note."""
    high, low = split(LN2, x.dtype)
    scale = PowerOfTwo.nearest(x, LOG2_E)
    r, r_low = add_multiple(scale.n, -high, x), fma(scale.n, -low, x_low)
    head, error = exact_sum(r.like(1), r)
    tail = fma(r * r, polynomial(r, coefficients.EXP), error)
    return scale, head + fma(r_low, head + tail, tail)


def small_expm1(r: Term) -> Term:
    return fma(r * r, polynomial(r, coefficients.EXP), r)


def exp(x: Term) -> Term:
    scale, significand = exp_factors(x)
    return scale.times(significand)


def exp2(x: Term) -> Term:
    x = clamp(x, *exponent_range(x.dtype, unit=1))
    scale = PowerOfTwo.nearest(x, 1)
    r = x - scale.n
    return scale.times(fma(polynomial(r, coefficients.EXP2), r, 1))


def expm1(x: Term) -> Term:
    format = FORMATS[x.dtype]
    bounded = clamp(x, -50, (format.bias + 1.25) * math.log(2))
    # 2^n itself overflows just before the result does.
    n, biased = nearest_integer(bounded, LOG2_E, format.bias - 1)
    half_scale = from_exponent(biased, x.dtype)
    result = 2 * fma(half_scale, small_expm1(_remainder(bounded, n)), half_scale - 0.5)
    return where(abs(x) < format.epsilon / 4, x, result)
