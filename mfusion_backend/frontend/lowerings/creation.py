"""Tensors made from numbers, and arithmetic on the Python numbers that derive from sizes."""

import math
import operator
from functools import partial
from typing import Any

import torch

from mfusion_backend.frontend.array import Array, Number, Operand, iota, positions
from mfusion_backend.frontend.lowerings.table import Site, Unsupported, lowers
from mfusion_backend.ir import sizes
from mfusion_backend.ir.primitives import compute_type
from mfusion_backend.torch_internals import sym_sqrt


def _filled(site: Site, value: Operand, pin_memory: bool | None = None, **_: Any) -> Array:
    if pin_memory:
        raise Unsupported("it gives pinned memory")
    return site.checked(value)


def _filled_with(value: int, site: Site, *_: Any, **options: Any) -> Array:
    return _filled(site, value, **options)


lowers("ones", "ones_like", "new_ones")(partial(_filled_with, 1))
lowers(
    *("zeros", "zeros_like", "new_zeros", "zero", "_efficientzerotensor"),
    *("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided", "empty_permuted"),
)(partial(_filled_with, 0))


@lowers("full", "full_like", "new_full", "fill", "scalar_tensor")
def full(site: Site, *args: Any, **options: Any) -> Array:
    return _filled(site, args[-1], **options)


def _ramp(site: Site, start: Operand, step: Operand, dtype: torch.dtype) -> Array:
    ramp = iota(site.builder, site.shape[0]).to(dtype)
    if isinstance(step, Array) or step != 1:
        ramp = ramp * step
    return ramp + start if isinstance(start, Array) or start != 0 else ramp


@lowers("arange")
def arange(site: Site, *args: Operand, **_: Any) -> Array:
    start = args[0] if len(args) > 1 else 0
    step = args[2] if len(args) > 2 else 1
    start, step = (int(x) if isinstance(x, float) and x.is_integer() else x for x in (start, step))
    if not any(isinstance(x, float | Number) for x in (start, step)):
        return _ramp(site, start, step, torch.int64).to(site.dtype)
    if not site.dtype.is_floating_point:
        return _ramp(site, start, step, torch.int64)
    is_widened = site.dtype == torch.float32 and not site.symbols.avoids_fp64  # as on eager's CPU
    return _ramp(site, start, step, torch.float64 if is_widened else compute_type(site.dtype))


@lowers("prims.iota")
def prims_iota(site: Site, length: Operand, *, start: Operand, step: Operand, **_: Any) -> Array:
    return _ramp(site, start, step, torch.int64)


@lowers("linspace.default")
def evenly_spaced(site: Site, start: Operand, end: Operand, steps: Operand, **_: Any) -> Array:
    """Each half counts from its own end, so that both ends are exact."""
    if not site.dtype.is_floating_point:
        raise Unsupported("it spaces integers")
    first, last = site.promote(start), site.promote(end)
    if steps in (0, 1):
        return first
    step = ((last - first).round_as(site.dtype) / sizes.sub(steps, 1)).round_as(site.dtype)
    position = iota(site.builder, steps)
    rising = step.apply("fma", position, first)
    falling = step.apply("fma", position - sizes.sub(steps, 1), last)
    return (position < position.scalar(sizes.floor_div(steps, 2))).where(rising, falling)


def _cosine_window(
    site: Site,
    length: Operand,
    is_periodic: bool = True,
    level: float = 0.54,
    swing: float = 0.46,
    **_: Any,
) -> Array:
    if length in (0, 1):
        return site.convert(1)
    period = site.convert(length if is_periodic else sizes.sub(length, 1), torch.float64)
    angle = site.precise(iota(site.builder, length)) * site.precise(2 * math.pi / period)
    return angle.apply("cos") * -swing + level


lowers("hamming_window")(_cosine_window)
lowers("hann_window")(partial(_cosine_window, level=0.5, swing=0.5))


@lowers("eye")
def eye(site: Site, *_: Any, **__: Any) -> Array:
    return positions(site.builder, site.shape, 0).eq(positions(site.builder, site.shape, 1))


def _number(x: Array) -> Number:
    return Number(x.builder, x.value)


@lowers("_local_scalar_dense")
def item(site: Site, x: Array) -> Number:
    return _number(x.reshape(()).to(torch.float64 if x.dtype.is_floating_point else x.dtype))


def _on_numbers(name: str, site: Site, *operands: Operand) -> Number:
    """Python's floats are fp64, and a size converts to that exactly."""
    dtype = torch.bool if name in ("and", "or", "not") else torch.float64
    first, *rest = (site.convert(x, dtype) for x in operands)
    return _number(first.apply(name, *rest))


for _name, _functions in {
    "add": (operator.add,),
    "sub": (operator.sub,),
    "mul": (operator.mul,),
    "div": (operator.truediv,),
    "pow": (operator.pow, math.pow),
    "neg": (operator.neg,),
    "abs": (operator.abs,),
    "sqrt": (math.sqrt, sym_sqrt),
    "maximum": (torch.sym_max,),
    "minimum": (torch.sym_min,),
    "eq": (operator.eq,),
    "ne": (operator.ne,),
    "lt": (operator.lt,),
    "le": (operator.le,),
    "and": (operator.and_,),
    "or": (operator.or_,),
    "not": (torch.sym_not,),
}.items():
    lowers(*_functions)(partial(_on_numbers, _name))

lowers(operator.gt)(lambda site, a, b: _on_numbers("lt", site, b, a))
lowers(operator.ge)(lambda site, a, b: _on_numbers("le", site, b, a))
lowers(torch.sym_float)(lambda site, x: _number(site.convert(x, torch.float64)))
