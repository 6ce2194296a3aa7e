"""Integer division, and conversions between floats and pairs of words.

The chip divides only floats. A quotient is estimated there, and corrected from its exact remainder.
"""

from mfusion_backend.codegen.ascendc.machine import F32, I32
from mfusion_backend.passes import words
from mfusion_backend.passes.words import Term, Words

_LOWEST = -(2**31)
_ESTIMATES = 3  # each is good to 21 bits


def wrapped(number: int) -> int:
    return (number - _LOWEST) % 2**32 + _LOWEST


def extend(x: Term) -> Words:
    return Words(x >> 31, x)


def nearest_quotient(a: Term, b: Term) -> Term:
    """Of two floats, as an int32."""
    return a.emit("div", b).emit("round").to(I32)


def divide(name: str, a: Term, b: Term) -> Term:
    """`div` or `rem` in int32. A zero divisor counts as 1."""
    number: int | None = b.value.number
    if number is not None and abs(number).bit_count() == 1:
        bits = abs(number).bit_length() - 1
        biased = a + (a >> 31).shift_in_zeros(32 - bits) if bits else a
        if name == "rem":
            return a - (biased & -(2**bits)) if bits else a.like(0)
        return (biased >> bits) * (1 if number > 0 else -1)
    b = b.emit("ne", 0).where(b, 1)
    dividend, divisor = a.to(F32), b.to(F32)
    ratio = dividend.emit("div", divisor)
    quotient = ratio.to(I32)
    quotient += nearest_quotient((a - quotient * b).to(F32), divisor)
    quotient += _towards_zero((a - quotient * b).to(F32), dividend, ratio)
    return quotient if name == "div" else a - quotient * b


def _towards_zero(rest: Term, dividend: Term, ratio: Term) -> Term:
    """The step from the nearest quotient, which leaves `rest`, to the truncated one."""
    one = rest.like(1).to(I32)
    return (rest * dividend < 0).where((ratio < 0).where(one, -1), 0)


def divide_short(name: str, a: Term, b: Term) -> Words:
    """`div` or `rem` in int64, of two int32 values."""
    result = divide(name, a, b)
    if name == "rem":
        return extend(result)
    overflows = a.emit("eq", _LOWEST) & b.emit("eq", -1)
    return Words((~overflows).where(result >> 31, 0), result)


def divide_long(name: str, a: Words, b: Words) -> Words:
    """`div` or `rem` in int64. A zero divisor counts as 1."""
    b = Words(b.high, (b.high | b.low).emit("ne", 0).where(b.low, 1))
    dividend, divisor = _estimate(a), _estimate(b)
    quotient, rest = extend(a.low.like(0)), a

    def advance(step: Words) -> None:
        nonlocal quotient, rest
        quotient, rest = words.add(step, quotient), words.subtract(rest, words.multiply(step, b))

    for _ in range(_ESTIMATES):
        advance(from_float(_estimate(rest).emit("div", divisor)))
    advance(extend(nearest_quotient(_estimate(rest), divisor)))
    advance(extend(_towards_zero(_estimate(rest), dividend, dividend.emit("div", divisor))))
    return quotient if name == "div" else rest


def divide_by_power(name: str, a: Words, bits: int) -> Words:
    """`div` or `rem` in int64, by `2**bits` for 1 to 62 bits."""
    sign, below = a.high >> 31, 2**bits - 1
    biased = words.add(a, Words(sign & (below >> 32), sign & below))
    if name == "div":
        return words.shift_right(biased, bits)
    return words.subtract(a, Words(biased.high & (~below >> 32), biased.low & ~below))


def _estimate(x: Words) -> Term:
    """Takes the low word as signed, so that a small negative number does not cancel."""
    return (x.high.to(F32) - (x.low >> 31).to(F32)) * 2.0**32 + x.low.to(F32)


def to_float(x: Words) -> Term:
    """Rounds once: 48 bits are the sum of two exact floats, and of lower ones any set bit tells."""
    is_short = (x.high >> 15).emit("eq", x.high >> 31)
    top = words.shift_right(x, 16)
    sticky = (x.low & 0xFFFF).emit("minimum", 1)
    x = words.choose(is_short, x, Words(top.high, top.low | sticky))
    total = words.shift_right(x, 24).low.to(F32) * 2.0**24 + (x.low & (2**24 - 1)).to(F32)
    return is_short.where(total, total * 2.0**16)


def from_float(x: Term) -> Words:
    """Truncates a float within the range of int64."""
    high = (x * 2.0**-32).emit("round").to(I32)
    rest = x - high.to(F32) * 2.0**32
    low = (rest < 2.0**31).where(rest.to(I32), _LOWEST)
    return Words(rest.emit("le", -1).where(high - 1, high), low)
