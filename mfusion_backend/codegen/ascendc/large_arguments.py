"""Slow paths for the arguments that the shared expansions leave to their generator.

Both reduce a float's significand in integers, where the bits that do not matter simply wrap away.
"""

import math
from typing import Any

from mfusion_backend.codegen.ascendc.machine import F32, I32
from mfusion_backend.codegen.functions import trigonometric
from mfusion_backend.codegen.functions.floats import (
    PI,
    exact_product,
    exact_sum,
    from_exponent,
    split,
)
from mfusion_backend.codegen.functions.terms import Term, apply, copysign, maximum, where
from mfusion_backend.passes import words
from mfusion_backend.passes.words import Words

_UNIT = 150  # a float is its significand times 2^(exponent field - 150)
_FIRST_FIELD = _UNIT - 23 + int(math.log2(trigonometric.LARGEST_UNFUSED_ANGLE))


def _decompose(size: Term) -> tuple[Term, Term]:
    """The significand and the exponent field, which counts as 1 for a subnormal."""
    field = maximum(size.bits >> 23, 1)
    return size.bits - ((field - 1) << 23), field


def _power_of_two(exponent: Term) -> Term:
    return from_exponent(exponent + 127, F32).to(I32)


def _quarter_turns(size: Term) -> tuple[Term, Term]:
    """The words of `size * 2 / pi` modulo 4, with 62 bits of fraction (Payne and Hanek).

    Each eight exponents share 96 bits of 2 / pi. Higher bits give whole turns.
    """
    significand, field = _decompose(size)
    significand *= _power_of_two((field - _FIRST_FIELD) & 7)
    window: list[Term] = []
    for first in range(_FIRST_FIELD, 255, 8):
        bits = int(2 ** (first - _UNIT + 94) * 2 / PI)
        digits = [field.like((bits >> shift) % 2**32) for shift in (64, 32, 0)]
        is_lower = size < 2.0 ** (first - 127)
        window = [where(is_lower, *pair) for pair in zip(window or digits, digits, strict=True)]
    builder: Any = size.generator
    top, middle, bottom, factor = (words.Term(builder, x.value) for x in (*window, significand))
    zero = factor.like(0)
    carry = words.multiply(Words(zero, bottom), Words(zero, factor)).high
    total = words.add(words.multiply(Words(top, middle), Words(zero, factor)), Words(zero, carry))
    return Term(builder, total.high.value, I32), Term(builder, total.low.value, I32)


def _reduce(x: Term) -> tuple[Term, Term, Term]:
    """r as a sum of two floats, and the quadrant, for `abs(x) = r + quadrant * pi / 2`."""
    high, low = _quarter_turns(abs(x))
    high -= low >> 31  # from here on the low word is signed
    quadrant = (high + 2**29) >> 30
    high -= quadrant << 30
    head = high.to(F32)
    head, tail = exact_sum(head, (high - head.to(I32)).to(F32) + low.to(F32) * 2.0**-32)
    step, step_low = split(PI / 2**31, F32)
    r, error = exact_product(head, step)
    # `x - x` makes NaN of an infinity.
    return *exact_sum(r + (x - x), error + (head * step_low + tail * step)), quadrant


def sin(x: Term) -> Term:
    r, _, quadrant = _reduce(x)
    result = trigonometric.reduced_sine(r, quadrant, 0)
    return where(x < 0, -result, result)


def cos(x: Term) -> Term:
    r, _, quadrant = _reduce(x)
    return trigonometric.reduced_sine(r, quadrant, 1)


def tan(x: Term) -> Term:
    result = trigonometric.reduced_tangent(*_reduce(x))
    return where(x < 0, -result, result)


def rem(x: Term, y: Term) -> Term:
    """With significands a and m, and exponents d apart, it is `a * 2^d` modulo m, by squaring."""
    dividend, divisor = abs(x), abs(y)
    (significand, field), (modulus, divisor_field) = _decompose(dividend), _decompose(divisor)
    gap = field - divisor_field

    def multiples(estimate: Term) -> Term:
        return apply("round", estimate / modulus.to(F32)).to(I32) * modulus

    def residue(n: Term) -> Term:
        return n - multiples(n.to(F32))

    def product(a: Term, b: Term) -> Term:
        """It wraps on the way, and ends within a few times the modulus."""
        return a * b - multiples(a.to(F32) * b.to(F32))

    power = residue(_power_of_two(gap >> 4))
    for bit in (3, 2, 1, 0):
        power = residue(product(power, power) * (((gap >> bit) & 1) + 1))
    rest = residue(product(residue(significand), power))
    rest += modulus & (rest >> 31)
    result = rest.to(F32) * 2.0**-23 * from_exponent(divisor_field, F32)
    result = copysign(where(dividend < divisor, dividend, result), x)
    return where((dividend < math.inf) & (divisor > 0), result, math.nan)
