"""The error function and its complement."""

import math

import torch

from mfusion_backend.codegen.functions import coefficients
from mfusion_backend.codegen.functions.exponential import LOG2_E, long_exp_factors, small_expm1
from mfusion_backend.codegen.functions.floats import (
    FORMATS,
    exact_product,
    exact_sum,
    from_exponent,
    nearest_integer,
)
from mfusion_backend.codegen.functions.terms import Term, copysign, fma, minimum, polynomial, where

_ERFC_VANISHES = {torch.float32: 10.1, torch.float64: 27.3}


def _upper_tail(size: Term) -> Term:
    """erfc of an argument that is not negative."""
    size = minimum(size, _ERFC_VANISHES[size.dtype])
    u = size / (size + 3)
    correction = u * polynomial(u - 0.5, coefficients.ERFC)
    square, square_low = exact_product(size, size)
    divisor, divisor_low = exact_sum(size.like(1), 2 * size)
    # The divisor's small relative error is the same as an addition to the exponent.
    scale, significand = long_exp_factors(-square, -(square_low + divisor_low / divisor))
    leading = significand / divisor
    return scale.times(fma(leading, correction, leading))


def erfc(x: Term) -> Term:
    tail = _upper_tail(abs(x))
    return where(x < 0, 2 - tail, tail)


def _short_erf(size: Term) -> Term:
    """One formula for the whole range, which takes too many terms beyond fp32's precision."""
    size = minimum(size, 4)
    exponent = fma(-size, polynomial(size, coefficients.ERF_EXPONENT), -size)
    n, biased = nearest_integer(exponent, LOG2_E, FORMATS[size.dtype].bias)
    scale = from_exponent(biased, size.dtype)
    return fma(-scale, small_expm1(fma(n, -math.log(2), exponent)), 1 - scale)


def erf(x: Term) -> Term:
    size = abs(x)
    if x.dtype == torch.float32:
        return copysign(_short_erf(size), x)
    near_zero = fma(size, polynomial(x * x, coefficients.ERF), size)
    return copysign(where(size < 1, near_zero, 1 - _upper_tail(size)), x)
