"""Normalizations and softmax, forward and backward. Each rounds once, at its results."""

from collections.abc import Sequence
from typing import Any

import torch

from mfusion_backend.composed import normalize
from mfusion_backend.frontend.array import Array, Operand, kept_shape
from mfusion_backend.frontend.lowerings.reductions import moments, reduced_axes
from mfusion_backend.frontend.lowerings.table import Site, Unsupported, lowers
from mfusion_backend.ir import sizes
from mfusion_backend.ir.primitives import compute_type
from mfusion_backend.ir.sizes import Size

Results = tuple[Array | None, ...]


def exponentials(
    x: Array, dim: int, *, masked_rows_vanish: bool = False
) -> tuple[Array, Array, Array, Array]:
    """The largest logit, the logits less that, their exponentials, and the sum of those."""
    axes = reduced_axes(x, dim)
    peak = x.reduce("maximum", axes, keep=True)
    if masked_rows_vanish:
        peak = peak.eq(float("-inf")).where(0, peak)
    shifted = x - peak
    weights = shifted.exp()
    return peak, shifted, weights, weights.sum(axes, keep=True)


@lowers("_softmax")
def softmax(site: Site, x: Array, dim: int, half_to_float: bool = False) -> Array:
    _, _, weights, total = exponentials(site.promote(x), dim)
    # Eager multiplies by the reciprocal only on the CPU, and along the last axis.
    is_inverted = site.on_cpu and x.axis(dim) >= x.rank - 1
    return weights * (1 / total) if is_inverted else weights / total


@lowers("_safe_softmax")
def safe_softmax(site: Site, x: Array, dim: int, dtype: Any = None) -> Array:
    """Attention's softmax, which gives zeros for a row that is all masked."""
    peak, _, weights, total = exponentials(site.promote(x), dim)
    y = weights * (1 / total) if site.on_cpu else weights / total
    return peak.eq(float("-inf")).where(0, y)


@lowers("_log_softmax")
def log_softmax(site: Site, x: Array, dim: int, half_to_float: bool = False) -> Array:
    _, shifted, _, total = exponentials(site.promote(x), dim)
    if x.axis(dim) < x.rank - 1 or not site.on_cpu:
        return shifted - total.log()
    return shifted - total.round_as(site.dtype).log().round_as(site.dtype)


@lowers("_softmax_backward_data")
def softmax_backward(site: Site, grad: Array, y: Array, dim: int, dtype: Any) -> Array:
    grad, y = grad.widen(), y.widen()
    if site.device_type == "cuda":  # which stores the product first
        product = (grad * y).round_as(site.operand_type(0).dtype)
        return (-y).apply("fma", product.sum(reduced_axes(y, dim), keep=True), product)
    return y * (grad - (grad * y).sum(reduced_axes(y, dim), keep=True))


@lowers("_log_softmax_backward_data")
def log_softmax_backward(site: Site, grad: Array, y: Array, dim: int, dtype: Any) -> Array:
    grad, y = grad.widen(), y.widen()
    return grad - y.exp() * grad.sum(reduced_axes(y, dim), keep=True)


def _inverse_deviation(squares: Array, count: Size, eps: Operand) -> Array:
    return (squares / squares.scalar(count) + squares.scalar(eps)).apply("rsqrt")


def _mean_or_zero(mean: Array, count: Size) -> Array:
    return mean.scalar(0) if count == 0 else mean


def _affine(x: Array, weight: Array | None, bias: Array | None) -> Array:
    if weight is not None and bias is not None:
        return x.apply("fma", weight, bias)
    return x * weight if weight is not None else x + bias if bias is not None else x


def _input_gradient(grad: Array, normalized: Array, rstd: Array, axes: Sequence[int]) -> Array:
    """Of `(x - mean) * rstd`, given the gradient of that."""
    along_result = (grad * normalized).mean(axes, keep=True)
    return (grad - grad.mean(axes, keep=True) - normalized * along_result) * rstd


def _wanted(mask: Sequence[bool], *gradients: Array) -> Results:
    return tuple(x if wanted else None for wanted, x in zip(mask, gradients, strict=True))


@lowers("native_layer_norm")
def layer_norm(
    site: Site, x: Array, shape: Any, weight: Array | None, bias: Array | None, eps: Operand
) -> Results:
    axes = range(x.rank - len(shape), x.rank)
    mean, deviations, squares = moments(x.widen(), axes)
    rstd = _inverse_deviation(squares, x.count(axes), eps)
    return _affine(deviations * rstd, weight, bias), _mean_or_zero(mean, x.count(axes)), rstd


@lowers("native_layer_norm_backward")
def layer_norm_backward(
    site: Site,
    grad: Array,
    x: Array,
    shape: Any,
    mean: Array,
    rstd: Array,
    weight: Array | None,
    bias: Array | None,
    mask: Sequence[bool],
) -> Results:
    rows, axes = range(x.rank - len(shape)), range(x.rank - len(shape), x.rank)
    grad, x = grad.widen(), x.widen()
    mean, rstd = (s.to(grad.dtype).reshape(kept_shape(x.shape, axes)) for s in (mean, rstd))
    normalized = (x - mean) * rstd
    to_input = _input_gradient(_affine(grad, weight, None), normalized, rstd, axes)
    return _wanted(mask, to_input, (grad * normalized).sum(rows), grad.sum(rows))


@lowers("_fused_rms_norm")
def rms_norm(site: Site, x: Array, shape: Any, weight: Array | None, eps: Operand) -> Results:
    x, axes = x.widen(), range(x.rank - len(shape), x.rank)
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    rstd = _inverse_deviation((x * x).sum(axes, keep=True), x.count(axes), eps)
    return _affine(x * rstd, weight, None), rstd


@lowers("_fused_rms_norm_backward")
def rms_norm_backward(
    site: Site,
    grad: Array,
    x: Array,
    shape: Any,
    rstd: Array,
    weight: Array | None,
    mask: Sequence[bool],
) -> Results:
    rows, axes = range(x.rank - len(shape)), range(x.rank - len(shape), x.rank)
    grad, x = grad.widen(), x.widen()
    rstd = rstd.to(x.dtype).reshape(kept_shape(x.shape, axes))
    normalized, scaled = x * rstd, _affine(grad, weight, None)
    to_input = (scaled - normalized * (scaled * normalized).mean(axes, keep=True)) * rstd
    return _wanted(mask, to_input, (grad * normalized).sum(rows))


def _per_channel(x: Array, values: Array) -> Array:
    """One value for each channel of `x`, in a shape that broadcasts to it."""
    return values.to(x.dtype).reshape((1, x.shape[1], *[1] * (x.rank - 2)))


def _scale_and_shift(
    x: Array, mean: Array, rstd: Array, weight: Array | None, bias: Array | None
) -> Array:
    """Folds everything into one multiply-add for each element, as eager does."""
    scale = _affine(rstd, weight, None)
    return x.apply("fma", scale, _affine(-mean, scale, bias))


@lowers(normalize)
def _normalize(site: Site, x: Array, *by_channel: Any) -> Array:
    return _scale_and_shift(x, *(p and _per_channel(x, p) for p in by_channel))


def _batch_norm(
    site: Site,
    x: Array,
    weight: Array | None,
    bias: Array | None,
    running_mean: Array | None,
    running_var: Array | None,
    training: bool,
    momentum: Operand,
    eps: Operand,
) -> Results:
    """The result, the two saved statistics and the two new running ones."""
    saved_as = (weight or running_mean or x).dtype if site.on_cpu else compute_type(x.dtype)
    x, axes = x.widen(), [0, *range(2, x.rank)]
    weight, bias = (p and _per_channel(x, p) for p in (weight, bias))
    if training:
        count = x.count(axes)
        mean, _, squares = moments(x, axes)
        if saved_as == torch.bfloat16:  # eager stores this sum too; in fp16 that would overflow
            squares = squares.round_as(saved_as)
        rstd = _inverse_deviation(squares, count, eps)
        if running_mean and running_var:
            variance = squares / sizes.sub(count, 1)
            running_mean, running_var = (
                new.reshape(old.shape) * momentum + old.to(x.dtype) * (1 - momentum)
                for new, old in ((mean, running_mean), (variance, running_var))
            )
        # Eager normalizes with the statistics that it saves, on the CPU in the parameters' dtype.
        mean, rstd = mean.round_as(saved_as), rstd.round_as(saved_as)
    else:
        assert running_mean and running_var
        mean = _per_channel(x, running_mean)
        rstd = (_per_channel(x, running_var) + eps).apply("rsqrt")
    # Out of training, eager saves empty tensors on the CPU.
    is_saved = site.types[1].shape != (0,)
    saved = (s.reshape(x.shape[1:2]) if is_saved else x.scalar(0) for s in (mean, rstd))
    return _scale_and_shift(x, mean, rstd, weight, bias), *saved, running_mean, running_var


lowers("_native_batch_norm_legit_functional")(_batch_norm)


@lowers("_native_batch_norm_legit_no_training")
def batch_norm_in_inference(
    site: Site,
    x: Array,
    weight: Array | None,
    bias: Array | None,
    mean: Array,
    variance: Array,
    momentum: Operand,
    eps: Operand,
) -> Results:
    return _batch_norm(site, x, weight, bias, mean, variance, False, momentum, eps)[:3]


@lowers("_native_batch_norm_legit.no_stats")
def batch_norm_without_statistics(
    site: Site, x: Array, weight: Array | None, bias: Array | None, training: bool, *rates: Operand
) -> Results:
    if not training:
        raise Unsupported("it has neither batch statistics nor running ones")
    return _batch_norm(site, x, weight, bias, None, None, True, *rates)[:3]


@lowers("native_batch_norm_backward")
def batch_norm_backward(
    site: Site,
    grad: Array,
    x: Array,
    weight: Array | None,
    running_mean: Array,
    running_var: Array,
    mean: Array,
    rstd: Array,
    training: bool,
    eps: Operand,
    mask: Sequence[bool],
) -> Results:
    grad, x, axes = grad.widen(), x.widen(), [0, *range(2, x.rank)]
    if not training:
        mean, rstd = running_mean, (running_var.to(x.dtype) + eps).apply("rsqrt")
    deviations, rstd = x - _per_channel(x, mean), _per_channel(x, rstd)
    total, moment = grad.sum(axes, keep=True), (grad * deviations).sum(axes, keep=True)
    if training:
        count = x.count(axes)
        grad = grad - total / count - deviations * (moment * rstd * rstd / count)
    to_input = grad * _affine(rstd, weight and _per_channel(x, weight), None)
    channels = x.shape[1:2]
    return _wanted(mask, to_input, (moment * rstd).reshape(channels), total.reshape(channels))


def _grouped(x: Array, batch: Size, channels: Size, area: Size, groups: Size) -> Array:
    return x.widen().reshape((batch, groups, sizes.floor_div(channels, groups), area))


@lowers("native_group_norm")
def group_norm(
    site: Site, x: Array, weight: Array | None, bias: Array | None, *args: Any
) -> Results:
    *extents, eps = args
    x = _grouped(x, *extents)
    weight, bias = (p and p.reshape((*x.shape[1:3], 1)) for p in (weight, bias))
    mean, _, squares = moments(x, (2, 3))
    rstd = _inverse_deviation(squares, x.count((2, 3)), eps)
    y = _scale_and_shift(x, mean, rstd, weight, bias)
    return y.reshape(site.shape), mean.reshape(x.shape[:2]), rstd.reshape(x.shape[:2])


@lowers("native_group_norm_backward")
def group_norm_backward(
    site: Site, grad: Array, x: Array, mean: Array, rstd: Array, weight: Array | None, *args: Any
) -> Results:
    *extents, mask = args
    shape, grad, x = x.shape, _grouped(grad, *extents), _grouped(x, *extents)
    mean, rstd = (s.to(x.dtype).reshape((*x.shape[:2], 1, 1)) for s in (mean, rstd))
    normalized = (x - mean) * rstd
    scaled = _affine(grad, weight and weight.reshape((*x.shape[1:3], 1)), None)
    to_input = _input_gradient(scaled, normalized, rstd, (2, 3)).reshape(shape)
    to_parameters = (g.sum((0, 3)).reshape(shape[1:2]) for g in (grad * normalized, grad))
    return _wanted(mask, to_input, *to_parameters)
