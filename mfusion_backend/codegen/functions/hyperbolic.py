"""Hyperbolic functions and their inverses."""

import math

from mfusion_backend.codegen.functions import coefficients
from mfusion_backend.codegen.functions.exponential import LOG2_E, exp_factors
from mfusion_backend.codegen.functions.floats import FORMATS, from_exponent, nearest_integer
from mfusion_backend.codegen.functions.logarithmic import scaled_log1p
from mfusion_backend.codegen.functions.terms import (
    Term,
    clamp,
    copysign,
    fma,
    polynomial,
    sqrt,
    where,
)

_HUGE = 2.0**28  # from here on, sqrt(x^2 + 1) rounds to x


def _half_exp(x: Term) -> Term:
    """Finite for a little longer than exp(x)."""
    scale, significand = exp_factors(x)
    return scale.halved().times(significand)


def sinh(x: Term) -> Term:
    size, square = abs(x), x * x
    half = _half_exp(size)
    near_zero = fma(size * square, polynomial(square, coefficients.SINH), size)
    return copysign(where(size < 1, near_zero, half - 0.25 / half), x)


def cosh(x: Term) -> Term:
    half = _half_exp(abs(x))
    return half + 0.25 / half


def tanh(x: Term) -> Term:
    """The addition theorem for x = a + r, with exp(2a) = 2^n and so tanh(a) = (2^n-1) / (2^n+1).

    It needs no case for small arguments or for the sign, and gives exactly 1 for large ones.
    """
    x = clamp(x, -20, 20)
    n, biased = nearest_integer(x, 2 * LOG2_E, FORMATS[x.dtype].bias)
    scale = from_exponent(biased, x.dtype)
    # The error of a one-part log(2) grows with n more slowly than the slope of tanh falls.
    r = fma(n, -math.log(2) / 2, x)
    square = r * r
    # Adding zero here, and negating `gap` below, keep the sign of a zero argument.
    t = fma(r, fma(square, polynomial(square, coefficients.TANH), 0), r)
    total, gap = 1 + scale, 1 - scale
    return fma(total, t, -gap) / fma(-gap, t, total)


def asinh(x: Term) -> Term:
    size = abs(x)
    huge = size > _HUGE
    excess = fma(size, size / (1 + sqrt(fma(size, size, 1))), size)
    return copysign(scaled_log1p(where(huge, size - 1, excess), huge.to(x.dtype)), x)


def acosh(x: Term) -> Term:
    huge, above = x > _HUGE, x - 1
    excess = above + sqrt(fma(above, above, 2 * above))
    return where(x < 1, math.nan, scaled_log1p(where(huge, above, excess), huge.to(x.dtype)))


def atanh(x: Term) -> Term:
    size = abs(x)
    twice = 2 * size
    # Of 2x / (1 - x), the part 2x is exact.
    result = 0.5 * scaled_log1p(fma(twice, size / (1 - size), twice))
    return copysign(where(size > 1, math.nan, result), x)
