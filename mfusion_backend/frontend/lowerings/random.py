"""Random ops. The draw is always a library call, so the generator moves as it does in eager."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from mfusion_backend.composed import draw_like, draw_mask
from mfusion_backend.frontend import numbers
from mfusion_backend.frontend.array import Array
from mfusion_backend.frontend.lowerings.table import Site, Unsupported, lowers
from mfusion_backend.ir.graph import TensorType, Value, map_leaves
from mfusion_backend.ir.primitives import compute_type


def _call(
    site: Site, target: Callable[..., Any], type: TensorType, *operands: Value, **attrs: Any
) -> Value:
    return site.builder("call", *operands, target=target, types=(type,), **attrs)


def _device(site: Site) -> torch.device:
    example = site.node.meta["val"]
    device: torch.device = (example[0] if isinstance(example, list | tuple) else example).device
    return device


def _refuse_computed(argument: Any) -> None:
    if isinstance(argument, Array):
        raise Unsupported("its distribution is known only as it runs")


def _draw(
    name: str, site: Site, x: Array, *args: Any, in_place: bool = False, **kwargs: Any
) -> Array:
    """These ops read only the layout of `x`, so `x` is not stored."""
    map_leaves((args, kwargs), _refuse_computed)
    layout = site.operand_type(0)
    shape, strides = list(layout.shape), list(layout.strides or ())
    args, kwargs = map_leaves((args, kwargs), lambda leaf: leaf)
    args = (name, shape, strides, layout.dtype, _device(site), *args)
    # The strides of an in-place draw, gaps included, select eager's algorithm and element order.
    type = layout if in_place else site.types[0]
    return Array(site.builder, _call(site, draw_like, type, args=args, kwargs=kwargs, effects=True))


for _name in ("rand_like", "randn_like", "randint_like"):
    lowers(_name)(partial(_draw, _name))
for _name in ("uniform", "exponential", "cauchy", "log_normal", "geometric", "random"):
    lowers(_name)(partial(_draw, f"{_name}_", in_place=True))
lowers("normal_functional")(partial(_draw, "normal_", in_place=True))
lowers("bernoulli.p")(partial(_draw, "bernoulli"))


def _apply_mask(site: Site, x: Array, mask: Array, scale: float) -> Array:
    """Eager scales the mask in the dtype of `x`. It then multiplies, so a dropped NaN stays."""
    return site.promote(x) * mask.where(site.promote(scale), 0)


@lowers("native_dropout")
def dropout(site: Site, x: Array, p: float, train: bool | None) -> tuple[Array, Array]:
    _refuse_computed(p)
    if train is False or p == 0:
        return x, site.convert(True, torch.bool)
    if p == 1:
        return site.promote(x) * 0, site.convert(False, torch.bool)
    if not site.on_cpu:
        raise Unsupported("eager draws and applies the mask in one kernel on this device")
    layout = site.types[0]
    type = TensorType(torch.bool, layout.shape, layout.strides)
    args = (list(layout.shape), list(layout.strides), 1 - p, _device(site))
    mask = Array(site.builder, _call(site, draw_mask, type, args=args, kwargs={}, effects=True))
    return _apply_mask(site, x, mask, 1 / numbers.convert(1 - p, compute_type(x.dtype))), mask


@lowers("native_dropout_backward")
def dropout_backward(site: Site, grad: Array, mask: Array, scale: float) -> Array:
    if not site.on_cpu:
        return site.precise(mask) * site.promote(grad) * site.precise(scale)
    if isinstance(scale, float) and scale != 0:
        scale = 1 / numbers.convert(1 / scale, compute_type(site.dtype))
    return _apply_mask(site, grad, mask.to(torch.bool), scale)
