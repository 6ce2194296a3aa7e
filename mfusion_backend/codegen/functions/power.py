"""`pow` and the remainder, with the special cases of C."""

import math

from mfusion_backend.codegen.functions.exponential import exponent_range, long_exp_factors
from mfusion_backend.codegen.functions.floats import FORMATS, cancelling_fma, exact_product
from mfusion_backend.codegen.functions.logarithmic import long_log
from mfusion_backend.codegen.functions.terms import (
    Term,
    clamp,
    copysign,
    fma,
    patch,
    signbit,
    trunc,
    where,
)


def pow(x: Term, y: Term) -> Term:
    size = abs(x)
    log, log_low = long_log(size)
    exponent, error = exact_product(y, log)
    bounded = clamp(exponent, *exponent_range(x.dtype))
    low = where(bounded.equals(exponent), fma(y, log_low, error), 0)
    scale, significand = long_exp_factors(bounded, low)
    result = scale.times(significand)

    whole = trunc(y).equals(y)
    odd = whole & ~(2 * trunc(0.5 * y)).equals(y)
    result = where(signbit(x) & odd, -result, result)
    result = where((x < 0) & (x > -math.inf) & ~whole, math.nan, result)
    return where(y.equals(0) | x.equals(1) | (size.equals(1) & abs(y).equals(math.inf)), 1, result)


def rem(x: Term, y: Term) -> Term:
    """Exact. While a float can hold the quotient, rounding makes it at most one too large."""
    dividend, divisor = abs(x), abs(y)
    quotient = trunc(dividend / divisor)
    rest = cancelling_fma(-quotient, divisor, dividend)
    rest = where(rest < 0, rest + divisor, rest)
    rare = (quotient > 1 / FORMATS[x.dtype].epsilon) | divisor.equals(math.inf)
    if not x.has_fma:  # the rounded product could overflow
        rare |= dividend > 2.0 ** FORMATS[x.dtype].bias
    return patch(copysign(rest, x), rare, "rem", x, y)
