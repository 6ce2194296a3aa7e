"""Reductions and scans."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from mfusion_backend.frontend.array import Array, Operand, iota, kept_shape, positions
from mfusion_backend.frontend.lowerings.table import Site, Unsupported, lowers
from mfusion_backend.ir import sizes
from mfusion_backend.ir.graph import Coordinate
from mfusion_backend.ir.sizes import Size

Dims = int | Sequence[int] | None

_SPANS_JOINED = 8
_MAX_FLOAT32 = torch.finfo(torch.float32).max


def reduced_axes(x: Array, dims: Dims) -> list[int]:
    """No `dims`, or an empty list of them, means all."""
    dims = [dims] if isinstance(dims, int) else dims
    return sorted(x.axis(dim) for dim in dims) if dims and x.rank else list(range(x.rank))


def _on_bools(combine: str, x: Array) -> str:
    logical = {"add": "maximum", "mul": "minimum"}
    return logical.get(combine, combine) if x.dtype == torch.bool else combine


def _reduce(
    combine: str, site: Site, x: Array, dims: Dims = None, keep: bool = False, **_: Any
) -> Array:
    x = site.promote(x)
    if not x.rank:  # it still starts from zero, so that the sum of -0.0 is positive
        x, dims, keep = x.reshape((1,)), 0, False
    return x.reduce(_on_bools(combine, x), reduced_axes(x, dims), keep)


lowers("sum", "prims.sum")(partial(_reduce, "add"))
lowers("prod")(partial(_reduce, "mul"))
lowers("amax", "max.default")(partial(_reduce, "maximum"))
lowers("amin", "min.default")(partial(_reduce, "minimum"))


def _logical(combine: str, site: Site, x: Array, dims: Dims = None, keep: bool = False) -> Array:
    """Unlike other reductions, these take an empty list of dims to mean none."""
    axes = [] if isinstance(dims, Sequence) and not dims else reduced_axes(x, dims)
    return x.to(torch.bool).reduce(combine, axes, keep)


lowers("any", "_is_any_true")(partial(_logical, "maximum"))
lowers("all", "_is_all_true")(partial(_logical, "minimum"))


@lowers("aminmax")
def aminmax(site: Site, x: Array, *, dim: Dims = None, keepdim: bool = False) -> list[Array]:
    return [_reduce(combine, site, x, dim, keepdim) for combine in ("minimum", "maximum")]


@lowers("mean")
def mean(site: Site, x: Array, dims: Dims = None, keep: bool = False, **_: Any) -> Array:
    if not x.rank:
        return _reduce("add", site, x)
    return site.precise(x).mean(reduced_axes(x, dims), keep)


def moments(x: Array, axes: Sequence[int]) -> tuple[Array, Array, Array]:
    """The mean, the deviations from it, and the sum of their squares. Reduced axes are kept."""
    center = x.mean(axes, keep=True)
    deviations = x - center
    return center, deviations, (deviations * deviations).sum(axes, keep=True)


@lowers("var_mean.correction")
def var_mean(
    site: Site, x: Array, dims: Dims = None, *, correction: Operand = None, keepdim: bool = False
) -> tuple[Array, Array]:
    axes = reduced_axes(x, dims)
    # As in eager's CPU kernel, whose squares neither overflow nor underflow.
    uses_fp64 = x.dtype == torch.float32 and not site.symbols.avoids_fp64
    center, deviations, squares = moments(x.to(torch.float64) if uses_fp64 else x.widen(), axes)
    correction = 1 if correction is None else correction
    if isinstance(correction, float | Array):
        freedom = (squares.scalar(x.count(axes)) - correction).apply("maximum", 0)
    else:
        freedom = squares.scalar(sizes.maximum(sizes.sub(x.count(axes), correction), 0))
    variance = squares / freedom
    if x.dtype == torch.float32 and not uses_fp64:
        # The rounding error of `center` adds its square to the variance, which matters if the mean
        # is about 1e5 times the deviation.
        residual = deviations.sum(axes, keep=True)
        bias = residual / residual.scalar(x.count(axes)) * residual / freedom
        variance = variance - bias.apply("minimum", _MAX_FLOAT32).apply("minimum", variance)
    return variance.reshape(site.shape), center.reshape(site.shape)


@lowers("std_mean.correction")
def std_mean(site: Site, *args: Any, **kwargs: Any) -> tuple[Array, Array]:
    variance, center = var_mean(site, *args, **kwargs)
    return variance.apply("sqrt"), center


lowers("var.correction")(lambda *args, **kwargs: var_mean(*args, **kwargs)[0])
lowers("std.correction")(lambda *args, **kwargs: std_mean(*args, **kwargs)[0])


def position_dtype(count: Size) -> torch.dtype:
    """int32 where it fits, because it fills a vector as fp32 does."""
    return torch.int32 if isinstance(count, int) and count < 2**31 else torch.int64


def _extreme(
    combine: str, site: Site, x: Array, dim: int | None = None, keep: bool = False
) -> tuple[Array, Array]:
    """The extreme and its first position. A NaN is more extreme than any number."""
    x, axes = x.widen(), reduced_axes(x, dim)
    count = x.count(axes)
    extreme = x.reduce(combine, axes, keep=True)
    is_extreme = x.eq(extreme) | x.ne(x) if x.dtype.is_floating_point else x.eq(extreme)
    others = [axis for axis in range(x.rank) if axis not in axes]
    position = iota(site.builder, count).to(position_dtype(count))
    first = is_extreme.where(position.reshape(kept_shape(x.shape, others)), count)
    return extreme.reshape(site.shape), first.reduce("minimum", axes).reshape(site.shape)


lowers("max.dim")(partial(_extreme, "maximum"))
lowers("min.dim")(partial(_extreme, "minimum"))
lowers("argmax")(lambda *args: _extreme("maximum", *args)[1])
lowers("argmin")(lambda *args: _extreme("minimum", *args)[1])


@lowers("logsumexp")
def logsumexp(site: Site, x: Array, dims: Dims, keep: bool = False) -> Array:
    """Eager runs this as separate ops, so it rounds at each."""
    return _log_of_summed_exp(site.promote(x), reduced_axes(x, dims), site.dtype).reshape(
        site.shape
    )


def _log_of_summed_exp(x: Array, axes: Sequence[int], steps: torch.dtype) -> Array:
    """Each step is rounded to `steps`. Reduced axes are kept."""
    peak = x.reduce("maximum", axes, keep=True)
    peak = abs(peak).eq(math.inf).where(0, peak)
    total = (x - peak).round_as(steps).exp().round_as(steps).sum(axes, keep=True)
    return total.round_as(steps).log().round_as(steps) + peak


@lowers("linalg_vector_norm")
def vector_norm(
    site: Site, x: Array, order: Operand = 2, dims: Dims = None, keep: bool = False, **_: Any
) -> Array:
    if not isinstance(order, int | float):
        raise Unsupported("its order is known only as it runs")
    x, axes = site.promote(x), reduced_axes(x, dims)
    if order == 0:
        return x.ne(0).to(x.dtype).sum(axes, keep)
    if x.count(axes) == 1:
        return abs(x).reshape(site.shape)
    if order == 2:
        return (x * x).sum(axes, keep).apply("sqrt")
    if order == 1:
        return abs(x).sum(axes, keep)
    if math.isinf(order):
        return abs(x).reduce("maximum" if order > 0 else "minimum", axes, keep)
    return abs(x).apply("pow", order).sum(axes, keep).apply("pow", 1 / order)


lowers("norm.Scalar", "norm.ScalarOpt_dim", "norm.ScalarOpt_dtype", "norm.ScalarOpt_dim_dtype")(
    lambda site, x, order=2, *args, **_: vector_norm(site, x, 2 if order is None else order, *args)
)


@lowers("dist")
def distance(site: Site, a: Array, b: Array, order: Operand = 2) -> Array:
    return vector_norm(site, (site.promote(a) - site.promote(b)).narrow(site.dtype), order)


def _accumulate(combine: str, site: Site, x: Array, dim: int, **_: Any) -> Array:
    x = site.promote(x)
    if not x.rank:
        return x
    if site.dtype == torch.float32 and not site.symbols.avoids_fp64:
        x = x.to(torch.float64)  # as eager does; other devices keep fp32
    return x.emit("scan", combine=_on_bools(combine, x), axis=x.axis(dim))


lowers("cumsum")(partial(_accumulate, "add"))
lowers("cumprod")(partial(_accumulate, "mul"))


@lowers("logcumsumexp", "_logcumsumexp")
def logcumsumexp(site: Site, x: Array, dim: int) -> Array:
    """No one shift keeps every prefix in range, so this is no scan of exponentials. Each pass
    instead joins a few neighbouring spans, with a shift of their own."""
    x, axis, span = site.promote(x), x.axis(dim), 1
    length = x.shape[axis] if x.rank else 1
    if not isinstance(length, int):
        raise Unsupported("the number of its passes is known only as it runs")
    while span < length:
        count = min(_SPANS_JOINED, sizes.ceil_div(length, span))
        padded = x.pad(axis, (count - 1) * span, 0, -math.inf)
        # Fused passes would each compute the one before again, for every span.
        strides, is_apart = sizes.dense_strides(padded.shape), site.builder.origin.region is None
        padded = padded.emit("materialize", strides=strides, barrier=is_apart)
        spans = padded.remap((*x.shape, count), {axis: Coordinate(((axis, 1), (x.rank, span)))})
        x, span = _log_of_summed_exp(spans, [x.rank], x.dtype).reshape(x.shape), span * count
    return x


def _running_extreme(combine: str, site: Site, x: Array, dim: int) -> tuple[Array, Array]:
    """Unlike `argmax`, these give the last position of equal extremes."""
    if not x.rank:
        return x, site.convert(0, torch.int64)
    x, axis = x.widen(), x.axis(dim)
    extreme = x.emit("scan", combine=combine, axis=axis)
    latest = (x.eq(extreme) | x.ne(x)).where(positions(site.builder, x.shape, axis), 0)
    return extreme, latest.emit("scan", combine="maximum", axis=axis)


lowers("cummax")(partial(_running_extreme, "maximum"))
lowers("cummin")(partial(_running_extreme, "minimum"))
