"""Logarithms. With x = 2^n (1 + f) and s = f / (2 + f), log(x) is n log(2) + 2 atanh(s)."""

import math
from fractions import Fraction

import torch

from mfusion_backend.codegen.functions import coefficients
from mfusion_backend.codegen.functions.floats import (
    FORMATS,
    LN2,
    LN10,
    cancelling_fma,
    exact_product,
    exact_sum,
    split,
)
from mfusion_backend.codegen.functions.terms import Term, copysign, fma, polynomial, where


def _decompose(x: Term, subnormals: bool = True) -> tuple[Term, Term]:
    """n and f, with 1 + f between sqrt(1/2) and sqrt(2)."""
    format = FORMATS[x.dtype]
    width = format.fraction_bits
    lowest = ((format.bias - 1) << width) + int((math.sqrt(2) - 1) * 2**width)
    bits = x.bits
    if subnormals:
        enlarged = (x * 2.0**width).bits - (width << width)
        bits = where(x < format.smallest_normal, enlarged, bits)
    excess = bits - lowest
    significand = ((excess & (2**width - 1)) + lowest).view(x.dtype)
    return (excess >> width).to(torch.int32).to(x.dtype), significand - 1


def _shortfall(f: Term) -> tuple[Term, Term]:
    """Two factors of f - log(1 + f). It is small, so their errors count for little."""
    s = f / (2 + f)
    square = s * s
    return s, fma(-square, polynomial(square, coefficients.LOG), f)


def _at_edges(x: Term, result: Term) -> Term:
    result = where(x < math.inf, result, x)
    return where(x < 0, math.nan, where(x.equals(0), -math.inf, result))


def log(x: Term) -> Term:
    n, f = _decompose(x)
    s, rest = _shortfall(f)
    return _at_edges(x, fma(n, float(LN2), fma(-s, rest, f)))


def _log_to_base(x: Term, log_of_base: Fraction) -> Term:
    """Keeps the error of each large term, so that powers of the base give exact integers."""
    step, step_low = split(LN2 / log_of_base, x.dtype, spare=FORMATS[x.dtype].exponent_bits)
    slope, slope_low = split(1 / log_of_base, x.dtype)
    n, f = _decompose(x)
    s, rest = _shortfall(f)
    linear, error = exact_product(f, slope)
    head, carry = exact_sum(n * step, linear)
    small = fma(n, step_low, fma(f, slope_low, error + carry))
    return _at_edges(x, head + fma(s * rest, -float(1 / log_of_base), small))


def log2(x: Term) -> Term:
    return _log_to_base(x, LN2)


def log10(x: Term) -> Term:
    return _log_to_base(x, LN10)


def scaled_log1p(x: Term, doublings: Term | None = None) -> Term:
    """log((1 + x) 2^doublings), but for the sign of a zero."""
    rounded = 1 + x
    n, f = _decompose(rounded, subnormals=False)
    s, rest = _shortfall(f)
    lost = (x - (rounded - 1)) / rounded
    n = n if doublings is None else n + doublings
    return _at_edges(rounded, fma(n, float(LN2), f + fma(-s, rest, lost)))


def log1p(x: Term) -> Term:
    return copysign(scaled_log1p(x), x)


def long_log(x: Term) -> tuple[Term, Term]:
    """log(x) as a sum of two floats, good to about ten more bits than one holds."""
    step, step_low = split(LN2, x.dtype, spare=FORMATS[x.dtype].exponent_bits)
    two_thirds, two_thirds_low = split(Fraction(2, 3), x.dtype)
    n, f = _decompose(x)
    divisor, divisor_low = exact_sum(f.like(2), f)
    inverse = 1 / divisor
    s = f * inverse
    s_low = fma(-s, divisor_low, cancelling_fma(-s, divisor, f)) * inverse

    square, square_low = exact_product(s, s)
    cube, cube_low = exact_product(square, s)
    cubic, small = exact_product(cube, two_thirds)
    small = fma(fma(square_low, s, cube_low), two_thirds, small)
    small = fma(s_low, fma(square, fma(square, 2, 2), 2), small)  # the derivative is 2 / (1 - s^2)

    head, first_carry = exact_sum(n * step, 2 * s)
    head, second_carry = exact_sum(head, cubic)
    small = fma(n, step_low, small + (first_carry + second_carry))
    higher = fma(square, polynomial(square, coefficients.LONG_LOG), two_thirds_low)
    head, low = exact_sum(head, fma(cube, higher, small))
    return _at_edges(x, head), low
