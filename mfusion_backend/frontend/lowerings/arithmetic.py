"""Sums, products, quotients and powers, rounded as eager's kernels round them."""

import torch

from mfusion_backend.frontend import numbers
from mfusion_backend.frontend.array import Array, Operand
from mfusion_backend.frontend.lowerings.table import Site, Unsupported, formula, lowers
from mfusion_backend.ir import sizes
from mfusion_backend.ir.graph import Failure
from mfusion_backend.ir.primitives import compute_type

_ZERO_DIVISION = Failure(RuntimeError, "ZeroDivisionError")


def _is_one(x: Operand) -> bool:
    return isinstance(x, int | float) and x == 1


def _is_single(x: Operand) -> bool:
    return not isinstance(x, Array) or all(size == 1 for size in x.shape)


def _stays_precise(site: Site, x: Operand) -> bool:
    """Whether the right operand of `*` or `/` stays in fp32 beside a half type."""
    return _is_single(x) if site.on_cpu else site.is_by_value(x)


def _factor(site: Site, x: Operand) -> Array:
    return site.precise(x) if _stays_precise(site, x) else site.promote(x)


def _term(site: Site, x: Operand) -> Array:
    """The CPU rounds a scalar term to the half type; a device keeps it in fp32."""
    return site.promote(x) if site.on_cpu else _factor(site, x)


def _alpha(site: Site, alpha: Operand) -> Array:
    return site.checked(alpha, None if site.on_cpu else compute_type(site.dtype)).widen()


def _reciprocal(site: Site, x: Operand) -> Array:
    """Of a scalar, taken in fp64 on the host."""
    return site.precise(1 / site.convert(x, torch.float64))


def multiply_add(a: Array, b: Operand, c: Operand) -> Array:
    return a.apply("fma", b, c) if a.dtype.is_floating_point else a * b + c


@lowers("add", "prims.add")
def add(site: Site, a: Operand, b: Operand, alpha: Operand = 1) -> Array:
    x, y = _term(site, a), _term(site, b)
    if site.dtype == torch.bool:
        return x | (y if _is_one(alpha) else y & y.scalar(alpha))
    return x + y if _is_one(alpha) else multiply_add(y, _alpha(site, alpha), x)


@lowers("sub", "prims.sub")
def sub(site: Site, a: Operand, b: Operand, alpha: Operand = 1) -> Array:
    a, b = _term(site, a), _term(site, b)
    return a - b if _is_one(alpha) else multiply_add(b, -_alpha(site, alpha), a)


@lowers("rsub")
def rsub(site: Site, a: Operand, b: Operand, alpha: Operand = 1) -> Array:
    return sub(site, b, a, alpha)


@lowers("mul", "prims.mul")
def mul(site: Site, a: Operand, b: Operand) -> Array:
    return _term(site, a).apply("and" if site.dtype == torch.bool else "mul", _factor(site, b))


def _divisor(site: Site, b: Operand) -> Array:
    """An integer divisor. On the CPU it raises where it is zero."""
    divisor = site.promote(b)
    if isinstance(b, int):
        is_safe = numbers.convert(b, site.dtype) != 0
    else:
        is_safe = not isinstance(b, Array) and site.dtype == torch.int64 and sizes.at_most(1, b)
    if is_safe or 0 in site.shape or not site.on_cpu:
        return divisor
    return divisor.require(divisor.ne(0), _ZERO_DIVISION)


def _has_wrong_sign(remainder: Array, divisor: Array) -> Array:
    """Where C's remainder differs from Python's."""
    return remainder.ne(0) & (remainder < 0).ne(divisor < 0)


@lowers("div", "true_divide")
def div(site: Site, a: Operand, b: Operand, *, rounding_mode: str | None = None) -> Array:
    if rounding_mode == "floor":
        return floor_divide(site, a, b)
    if not site.dtype.is_floating_point:
        return site.promote(a) / _divisor(site, b)
    if site.device_type == "cuda" and site.is_by_value(b):
        quotient = site.promote(a) * _reciprocal(site, b)
    else:
        quotient = site.promote(a) / _factor(site, b)
    if rounding_mode is None:
        return quotient
    return (quotient if _stays_precise(site, b) else quotient.round_as(site.dtype)).apply("trunc")


@lowers("floor_divide")
def floor_divide(site: Site, a: Operand, b: Operand) -> Array:
    x = site.promote(a)
    if site.dtype.is_floating_point:
        steps = x.dtype if _stays_precise(site, b) else site.dtype
        return floor_divide_floats(x, _factor(site, b), steps)
    if isinstance(b, int) and 0 < b <= torch.iinfo(site.dtype).max and b.bit_count() == 1:
        return x.apply("shr", b.bit_length() - 1)
    divisor = _divisor(site, b)
    quotient = x / divisor
    if not site.dtype.is_signed:
        return quotient
    return quotient - _has_wrong_sign(x - quotient * divisor, divisor)


def floor_divide_floats(a: Array, b: Array, steps: torch.dtype) -> Array:
    """Python's algorithm, which agrees with its `%`. Each step is rounded to `steps`."""
    remainder, ratio = a.apply("rem", b), a / b
    quotient = ((a - remainder).round_as(steps) / b).round_as(steps)
    quotient = _has_wrong_sign(remainder, b).where((quotient - 1).round_as(steps), quotient)
    floor = quotient.apply("floor")
    nearest = (quotient - floor > 0.5).where(floor + 1, floor)
    signed = quotient.eq(0).where(a.scalar(0).apply("copysign", ratio), nearest)
    return b.eq(0).where(ratio, signed)


@lowers("fmod")
def fmod(site: Site, a: Operand, b: Operand) -> Array:
    divisor = site.promote(b) if site.dtype.is_floating_point else _divisor(site, b)
    return site.promote(a).apply("rem", divisor)


@lowers("remainder")
def remainder(site: Site, a: Operand, b: Operand) -> Array:
    divisor = site.promote(b) if site.dtype.is_floating_point else _divisor(site, b)
    rest = site.promote(a).apply("rem", divisor)
    if not site.dtype.is_signed:
        return rest
    return _has_wrong_sign(rest, divisor).where(rest + divisor, rest)


def _by_squaring(x: Array, exponent: int) -> Array:
    if exponent == 1:
        return x
    even = _by_squaring(x * x, exponent // 2)
    return even * x if exponent % 2 else even


@lowers("pow")
def power(site: Site, base: Operand, exponent: Operand) -> Array:
    x, dtype = site.promote(base), site.dtype
    if not isinstance(exponent, int | float):
        return x.apply("pow", site.promote(exponent))
    if exponent in (0, 1):
        return x if exponent else x.scalar(1)
    if exponent < 0 and not dtype.is_floating_point:
        raise Unsupported("it raises integers to a negative power")
    if isinstance(exponent, int) and not dtype.is_floating_point and dtype != torch.bool:
        site.checked(exponent)
        return _by_squaring(x, exponent)
    is_general = dtype == torch.float16 and site.on_cpu  # that path of eager's rounds once
    if exponent in (2, 3, -2):
        square = x * x
        if exponent == 2:
            return square
        if not is_general:
            square = square.round_as(dtype)
        return square * x if exponent == 3 else 1 / square
    if exponent in (0.5, -0.5) and not is_general:
        return x.apply("sqrt" if exponent > 0 else "rsqrt")
    return 1 / x if exponent == -1 else x.apply("pow", site.checked(exponent).widen())


@formula("lerp")
def lerp(start: Array, end: Array, weight: Operand) -> Array:
    """Measures from the nearer end, so that weights 0 and 1 are exact."""
    if isinstance(weight, int | float):
        weight = numbers.convert(weight, start.dtype)
        if abs(weight) < 0.5:
            return multiply_add(end - start, weight, start)
        return multiply_add(end - start, weight - 1, end)
    weight = start.scalar(weight)
    is_small = abs(weight) < 0.5
    return multiply_add(end - start, is_small.where(weight, weight - 1), is_small.where(start, end))


@formula("addcmul")
def addcmul(x: Array, a: Array, b: Array, *, value: Operand = 1) -> Array:
    return multiply_add(a if _is_one(value) else a * value, b, x)


@formula("prims.fma")
def fma(a: Array, b: Operand, c: Array) -> Array:
    return multiply_add(a, b, c)


@formula("addcdiv")
def addcdiv(x: Array, a: Array, b: Array, *, value: Operand = 1) -> Array:
    return x + (a if _is_one(value) else a * value) / b
