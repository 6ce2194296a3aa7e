"""Math functions, comparisons, logic, selection and conversions."""

import math
from functools import partial
from typing import Any

import torch

from mfusion_backend.frontend.array import Array, Number, Operand
from mfusion_backend.frontend.lowerings.table import Site, Unsupported, formula, lowers
from mfusion_backend.global_state import get_global_state


def _primitive(name: str, site: Site, *operands: Operand) -> Array:
    first, *rest = map(site.promote, operands)
    return first.apply(name, *rest)


for _name in (
    *("neg", "sqrt", "rsqrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh"),
    *("atanh", "erf", "erfc", "atan2", "copysign", "maximum", "minimum"),
):
    lowers(_name, f"prims.{_name}")(partial(_primitive, _name))

for _name, _ops in {
    "not": ("bitwise_not",),
    "and": ("bitwise_and", "__and__"),
    "or": ("bitwise_or", "__or__"),
    "xor": ("bitwise_xor", "__xor__"),
    "shl": ("bitwise_left_shift", "__lshift__"),
    "shr": ("bitwise_right_shift", "__rshift__"),
    "maximum": ("max.other",),
    "minimum": ("min.other",),
}.items():
    lowers(*_ops)(partial(_primitive, _name))


def _to_whole(name: str, x: Array) -> Array:
    return x.apply(name) if x.dtype.is_floating_point else x


for _name in ("floor", "ceil", "trunc", "round"):
    formula(_name)(partial(_to_whole, _name))


@formula("round.decimals")
def round_decimals(x: Array, *, decimals: int) -> Array:
    scale = 10.0 ** abs(decimals)
    if decimals < 0:
        return (x / scale).apply("round") * scale
    return (x * scale).apply("round") / scale


formula("abs")(lambda x: abs(x) if x.dtype.is_signed else x)
formula("reciprocal")(lambda x: 1 / x)
formula("frac")(lambda x: x - x.apply("trunc"))
formula("deg2rad")(lambda x: x * (math.pi / 180))
formula("rad2deg")(lambda x: x * (180 / math.pi))
formula("angle")(lambda x: x.ne(x).where(x, (x < 0).where(math.pi, x.scalar(0))))
formula("fmax")(lambda a, b: ((a < b) | a.ne(a)).where(b, a))
formula("fmin")(lambda a, b: ((b < a) | a.ne(a)).where(b, a))


@formula("sign", "sgn")
def sign(x: Array) -> Array:
    return x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0)


@formula("hypot")
def hypot(a: Array, b: Array) -> Array:
    """Scales by the larger operand, so that no square overflows."""
    a, b = abs(a), abs(b)
    large = a.apply("maximum", b)
    ratio = a.apply("minimum", b) / large
    length = large.eq(0).where(0, large * ratio.apply("fma", ratio, 1).apply("sqrt"))
    return (a.eq(math.inf) | b.eq(math.inf)).where(math.inf, length)


@formula("logaddexp")
def logaddexp(a: Array, b: Array) -> Array:
    total = a.apply("maximum", b) + (-abs(a - b)).exp().apply("log1p")
    return (a.eq(b) & abs(a).eq(math.inf)).where(a, total)


@lowers("xlogy")
def xlogy(site: Site, x: Operand, y: Operand) -> Array:
    a, b = site.promote(x), site.promote(y)
    return (a.eq(0) & b.eq(b)).where(0, a * b.log().round_as(site.dtype))


@formula("logit")
def logit(x: Array, eps: float | None = None) -> Array:
    if eps is not None and eps >= 0:
        x = (x < eps).where(eps, x.apply("minimum", 1 - x.scalar(eps)))
    return (x / (1 - x)).log()


def _category(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else int(dtype != torch.bool)


def _strength(x: Operand) -> tuple[int, torch.dtype]:
    """Tensors outrank 0-d tensors, which outrank Python numbers."""
    if isinstance(x, Array) and not isinstance(x, Number):
        return 1 + bool(x.shape), x.dtype
    if isinstance(x, bool) or (isinstance(x, Number) and x.dtype == torch.bool):
        return 0, torch.bool
    return 0, get_global_state().default_dtype if isinstance(x, float | Number) else torch.int64


def common_dtype(a: Operand, b: Operand) -> torch.dtype:
    (weak_rank, weak), (strong_rank, strong) = sorted(map(_strength, (a, b)), key=lambda s: s[0])
    if weak_rank < strong_rank and _category(weak) <= _category(strong):
        return strong
    return torch.promote_types(weak, strong)


def _compare(name: str, swap: bool, site: Site, a: Operand, b: Operand) -> Array:
    dtype = common_dtype(a, b)
    left, right = site.promote(a, dtype), site.promote(b, dtype)
    return right.apply(name, left) if swap else left.apply(name, right)


for _name in ("eq", "ne", "lt", "le"):
    lowers(_name)(partial(_compare, _name, False))
lowers("gt")(partial(_compare, "lt", True))
lowers("ge")(partial(_compare, "le", True))

for _name in ("not", "and", "or", "xor"):  # the result is bool, so promotion tests for nonzero
    lowers(f"logical_{_name}")(partial(_primitive, _name))


@lowers("isnan")
def isnan(site: Site, x: Array) -> Array:
    x = x.widen()
    return x.ne(x)


@lowers("isinf")
def isinf(site: Site, x: Array) -> Array:
    return abs(x.widen()).eq(math.inf) if x.dtype.is_floating_point else site.convert(False)


def _equals_infinity(infinity: float, site: Site, x: Array) -> Array:
    return x.widen().eq(infinity) if x.dtype.is_floating_point else site.convert(False)


lowers("isposinf")(partial(_equals_infinity, math.inf))
lowers("isneginf")(partial(_equals_infinity, -math.inf))


@lowers("signbit")
def signbit(site: Site, x: Array) -> Array:
    return x.widen().apply("signbit") if x.dtype.is_floating_point else x < 0


@lowers("nan_to_num")
def nan_to_num(
    site: Site, x: Array, nan: Operand = None, posinf: Operand = None, neginf: Operand = None
) -> Array:
    if not x.dtype.is_floating_point:
        return x
    wide, limits = x.widen(), torch.finfo(x.dtype)
    x = wide.eq(math.inf).where(limits.max if posinf is None else posinf, x)
    x = wide.eq(-math.inf).where(limits.min if neginf is None else neginf, x)
    return wide.ne(wide).where(0 if nan is None else nan, x)


@lowers("where.self", "prims.where")
def where(site: Site, condition: Array, a: Operand, b: Operand) -> Array:
    return condition.to(torch.bool).where(site.convert(a), site.convert(b))


@lowers("masked_fill")
def masked_fill(site: Site, x: Array, mask: Array, value: Operand) -> Array:
    return mask.where(site.checked(value), x)


@lowers("clamp", "clamp_min")
def clamp(site: Site, x: Array, low: Operand = None, high: Operand = None) -> Array:
    x = site.promote(x)
    for name, bound in (("maximum", low), ("minimum", high)):
        if isinstance(bound, int | float) and not math.isnan(bound):
            # Unlike `maximum`, this keeps the sign of a zero that equals the bound.
            bound = site.checked(bound).widen()
            x = (x < bound if name == "maximum" else x > bound).where(bound, x)
        elif bound is not None:
            x = x.apply(name, site.promote(bound))
    return x


@lowers("clamp_max")
def clamp_max(site: Site, x: Array, high: Operand) -> Array:
    return clamp(site, x, None, high)


@lowers("clone", "_to_copy", "lift_fresh_copy", "prims.convert_element_type", "alias_copy")
def convert(site: Site, x: Operand, *_: Any, pin_memory: bool | None = None, **__: Any) -> Array:
    if pin_memory:
        raise Unsupported("it gives pinned memory")
    return site.convert(x)


@lowers("copy")
def copy(site: Site, x: Array, source: Operand, non_blocking: bool = False) -> Array:
    return site.convert(source)
