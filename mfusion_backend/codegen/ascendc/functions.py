"""Math functions in fp32: the shared expansions, but for those that Exp and Ln make far shorter."""

from collections.abc import Callable

from mfusion_backend.codegen.ascendc import large_arguments
from mfusion_backend.codegen.functions import EXPANSIONS, coefficients
from mfusion_backend.codegen.functions.terms import (
    Term,
    apply,
    clamp,
    copysign,
    maximum,
    minimum,
    polynomial,
    where,
)

_EPSILON = 2.0**-23
_SATURATED = 20  # exp(-20) vanishes beside 1
_MINUS_ERF_EXPONENT = {
    dtype: [-c for c in terms] for dtype, terms in coefficients.ERF_EXPONENT.items()
}


def _bounded_expm1(x: Term) -> Term:
    """The logarithm tells what rounding took from exp(x). Its own error grows with a positive x."""
    rounded = apply("exp", x)
    return where(abs(x) < _EPSILON, x, (rounded - 1) + rounded * (x - apply("log", rounded)))


def _expm1(x: Term) -> Term:
    x = maximum(x, -_SATURATED)
    return where(x < 0.75, _bounded_expm1(x), apply("exp", x) - 1)


def _tanh(x: Term) -> Term:
    excess = _bounded_expm1(clamp(2 * x, -_SATURATED, _SATURATED))
    return excess / (excess + 2)


def _erf(x: Term) -> Term:
    size = minimum(abs(x), 4)
    return copysign(_bounded_expm1(size * polynomial(size, _MINUS_ERF_EXPONENT) - size), x)


def _log1p(x: Term) -> Term:
    rounded = 1 + x
    lost = (rounded - 1 - x) / rounded
    # That is NaN at -1 and at infinity, where the logarithm needs no correction.
    return where(x.equals(0), x, apply("log", rounded) - where(lost.equals(lost), lost, 0))


FUNCTIONS: dict[str, Callable[..., Term]] = {
    **{name: expansion for name, expansion in EXPANSIONS.items() if name not in ("exp", "log")},
    "expm1": _expm1,
    "tanh": _tanh,
    "erf": _erf,
    "log1p": _log1p,
}

SLOW_PATHS: dict[str, Callable[..., Term]] = {
    name: getattr(large_arguments, name) for name in ("sin", "cos", "tan", "rem")
}
