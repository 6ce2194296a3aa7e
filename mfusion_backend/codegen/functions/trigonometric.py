"""Circular functions and their inverses."""

import math

import torch

from mfusion_backend.codegen.functions import coefficients
from mfusion_backend.codegen.functions.floats import (
    PI,
    add_multiple,
    cancelling_fma,
    exact_product,
    exact_sum,
    nearest_integer,
    split,
)
from mfusion_backend.codegen.functions.terms import (
    Term,
    copysign,
    fma,
    patch,
    polynomial,
    signbit,
    sqrt,
    where,
)

# Up to here, three floats hold enough digits of pi.
_LARGEST_ANGLE = {torch.float32: 2.0**20, torch.float64: 2.0**40}
LARGEST_UNFUSED_ANGLE = 2.0**12


def _is_large(x: Term) -> Term:
    return abs(x) > (_LARGEST_ANGLE[x.dtype] if x.has_fma else LARGEST_UNFUSED_ANGLE)


def _is_odd(quadrant: Term) -> Term:
    return (quadrant << (8 * quadrant.dtype.itemsize - 1)) < 0


def _shifted_sine(x: Term, quarter_turns: int) -> Term:
    """The sine and the cosine of one angle differ in the last steps alone, and share the rest."""
    n, quadrant = nearest_integer(x, 2 / math.pi)
    high, middle, low = split(PI / 2, x.dtype, 3)
    r = fma(n, -low, add_multiple(n, -middle, add_multiple(n, -high, x)))
    return reduced_sine(r, quadrant, quarter_turns)


def reduced_sine(r: Term, quadrant: Term, quarter_turns: int) -> Term:
    """Of `r + (quadrant + quarter_turns) * pi / 2`."""
    square = r * r
    # Adding zero makes a zero factor positive, so that the sine of -0 is -0.
    sine = fma(r, fma(square, polynomial(square, coefficients.SIN), 0), r)
    cosine = fma(square, polynomial(square, coefficients.COS), 1)
    if quarter_turns:
        quadrant = quadrant + quarter_turns
    sign = (quadrant & 2) << (8 * r.dtype.itemsize - 2)
    return (where(_is_odd(quadrant), cosine, sine).bits ^ sign).view(r.dtype)


def sin(x: Term) -> Term:
    return patch(_shifted_sine(x, 0), _is_large(x), "sin", x)


def cos(x: Term) -> Term:
    return patch(_shifted_sine(x, 1), _is_large(x), "cos", x)


def tan(x: Term) -> Term:
    n, quadrant = nearest_integer(x, 2 / math.pi)
    high, middle, low = split(PI / 2, x.dtype, 3)
    product, error = exact_product(n, -middle)
    r, carry = exact_sum(add_multiple(n, -high, x), product)
    r, r_low = exact_sum(r, fma(n, -low, error + carry))
    result = reduced_tangent(r, r_low, quadrant)
    return patch(where(x.equals(0), x, result), _is_large(x), "tan", x)


def reduced_tangent(r: Term, r_low: Term, quadrant: Term) -> Term:
    """Of `r + r_low + quadrant * pi / 2`."""
    square = r * r
    tail = fma(r * square, polynomial(square, coefficients.TAN), fma(r_low, square, r_low))
    tangent, tangent_low = exact_sum(r, tail)
    # A Newton step takes the low part into the reciprocal.
    inverse = -1 / tangent
    inverse = fma(inverse, fma(inverse, tangent_low, cancelling_fma(inverse, tangent, 1)), inverse)
    return where(_is_odd(quadrant), inverse, tangent)


def _arcsine_parts(size: Term) -> tuple[Term, Term, Term]:
    """Whether `size` is above 1/2; and two terms of acos(size) / 2 if so, else of asin(size)."""
    steep = size > 0.5
    square = where(steep, fma(size, -0.5, 0.5), size * size)
    head = where(steep, sqrt(square), size)
    return steep, head, head * square * polynomial(square, coefficients.ASIN)


def _complement(quarter_turns: int, head: Term, tail: Term) -> Term:
    """`quarter_turns * pi / 2 - head - tail`."""
    high, low = split(quarter_turns * PI / 2, head.dtype)
    difference, error = exact_sum(head.like(high), -head)
    return difference + ((error + low) - tail)


def asin(x: Term) -> Term:
    steep, head, tail = _arcsine_parts(abs(x))
    return copysign(where(steep, _complement(1, 2 * head, 2 * tail), head + tail), x)


def acos(x: Term) -> Term:
    steep, head, tail = _arcsine_parts(abs(x))
    near_an_end = where(x < 0, _complement(2, 2 * head, 2 * tail), 2 * (head + tail))
    return where(steep, near_an_end, _complement(1, copysign(head, x), copysign(tail, x)))


def _arctangent(ratio: Term, inverted: Term) -> Term:
    """Of a `ratio` between 0 and 1, or where `inverted`, of its reciprocal."""
    square = ratio * ratio
    tail = ratio * square * polynomial(square, coefficients.ATAN)
    return where(inverted, _complement(1, ratio, tail), ratio + tail)


def atan(x: Term) -> Term:
    size = abs(x)
    steep = size > 1
    return copysign(_arctangent(where(steep, 1 / size, size), steep), x)


def atan2(y: Term, x: Term) -> Term:
    rise, run = abs(y), abs(x)
    steep = rise > run
    ratio = where(steep, run, rise) / where(steep, rise, run)
    # Two zeros lie on the axis, and two infinities on the diagonal.
    ratio = where(rise.equals(run), (rise > 0).to(x.dtype), ratio)
    angle = _arctangent(ratio, steep)
    return copysign(where(signbit(x), _complement(2, angle, x.like(0)), angle), y)
