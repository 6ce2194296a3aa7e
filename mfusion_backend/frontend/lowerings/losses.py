"""Loss functions and their gradients."""

import torch

from mfusion_backend.frontend.array import Array, Operand, positions
from mfusion_backend.frontend.lowerings.activations import log_sigmoid
from mfusion_backend.frontend.lowerings.table import Site, lowers
from mfusion_backend.ir.graph import Failure

_NONE, _MEAN = 0, 1  # ATen's codes for `reduction`; the third is a sum
_BAD_TARGET = Failure(IndexError, "Target is out of bounds.")


def _reduced(site: Site, losses: Array, reduction: int) -> Array:
    if reduction == _NONE:
        return losses
    losses, axes = losses.round_as(site.dtype), range(losses.rank)
    return losses.mean(axes) if reduction == _MEAN else losses.sum(axes)


def _classes(target: Array, ignored: Operand) -> tuple[Array, Array]:
    """Which targets count, and the targets with a valid class in place of the others."""
    target = target.to(torch.int64)
    counts = target.ne(ignored)
    return counts, counts.where(target, 0)


def _class_weights(weight: Array, classes: Array) -> Array:
    return weight.emit("gather", classes, axes=(None,), failure=_BAD_TARGET).widen()


@lowers("nll_loss_forward", "nll_loss2d_forward")
def nll_loss(
    site: Site, x: Array, target: Array, weight: Array | None, reduction: int, ignored: Operand
) -> tuple[Array, Array]:
    counts, classes = _classes(target.reshape(()) if x.rank == 1 else target, ignored)
    axes: list[int | None] = list(range(classes.rank))
    axes.insert(min(x.rank - 1, 1), None)
    losses = -x.emit("gather", classes, axes=tuple(axes), failure=_BAD_TARGET).widen()
    weights = counts.to(losses.dtype)
    if weight is not None:
        weights = counts.where(_class_weights(weight, classes), 0)
        losses = (losses * weights).round_as(site.dtype)
    losses = counts.where(losses, 0)
    if reduction == _NONE and x.rank > 1:
        return losses, site.convert(0)
    total, total_weight = losses.sum(range(losses.rank)), weights.sum(range(weights.rank))
    if reduction == _MEAN:
        steps = site.dtype if site.on_cpu else total.dtype
        total = total.round_as(steps) / total_weight.round_as(steps)
    return total, total_weight


@lowers("nll_loss_backward", "nll_loss2d_backward")
def nll_loss_backward(
    site: Site,
    grad: Array,
    x: Array,
    target: Array,
    weight: Array | None,
    reduction: int,
    ignored: Operand,
    total_weight: Array,
) -> Array:
    """Compares each class with the target, which fuses where a scatter would not."""
    counts, classes = _classes(target.reshape(()) if x.rank == 1 else target, ignored)
    grad = -grad.widen()
    if reduction == _MEAN:
        grad = (grad / total_weight).round_as(site.dtype)
    if weight is not None:
        grad = grad * _class_weights(weight, classes)
    axis = min(x.rank - 1, 1)
    is_target = positions(site.builder, x.shape, axis).eq(classes.unsqueeze(axis))
    return is_target.where(counts.where(grad, 0).unsqueeze(axis), 0)


def _error(site: Site, x: Array, target: Array) -> Array:
    return site.promote(x) - site.promote(target)


@lowers("mse_loss")
def mse_loss(site: Site, x: Array, target: Array, reduction: int = _MEAN) -> Array:
    error = _error(site, x, target).round_as(site.dtype)
    return _reduced(site, error * error, reduction)


@lowers("mse_loss_backward")
def mse_loss_backward(site: Site, grad: Array, x: Array, target: Array, reduction: int) -> Array:
    error = _error(site, x, target)
    count = x.count(range(x.rank)) if reduction == _MEAN else 1
    return 2 / error.scalar(count) * error * grad


@lowers("smooth_l1_loss")
def smooth_l1_loss(
    site: Site, x: Array, target: Array, reduction: int = _MEAN, beta: Operand = 1.0
) -> Array:
    error = abs(_error(site, x, target))
    losses = (error < beta).where(0.5 * error * error / beta, error - 0.5 * beta)
    return _reduced(site, losses, reduction)


@lowers("huber_loss")
def huber_loss(
    site: Site, x: Array, target: Array, reduction: int = _MEAN, delta: Operand = 1.0
) -> Array:
    error = abs(_error(site, x, target))
    losses = (error < delta).where(0.5 * error * error, (error - 0.5 * delta) * delta)
    return _reduced(site, losses, reduction)


@lowers("binary_cross_entropy")
def binary_cross_entropy(
    site: Site, x: Array, target: Array, weight: Array | None = None, reduction: int = _MEAN
) -> Array:
    """Eager rounds to a half type after each step."""

    def require_probability(values: Array, name: str) -> Array:
        failure = Failure(RuntimeError, f"all elements of {name} should be between 0 and 1")
        return values.require((values >= 0) & (values <= 1), failure)

    def multiply_by_log(factor: Array, log: Array) -> Array:
        return (factor * log.round_as(site.dtype).apply("maximum", -100)).round_as(site.dtype)

    x = require_probability(site.promote(x), "input")
    target = require_probability(site.promote(target), "target")
    losses = multiply_by_log((target - 1).round_as(site.dtype), (-x).apply("log1p"))
    losses = (losses - multiply_by_log(target, x.log())).round_as(site.dtype)
    return _reduced(site, losses if weight is None else losses * weight, reduction)


@lowers("binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(
    site: Site,
    x: Array,
    target: Array,
    weight: Array | None = None,
    positive_weight: Array | None = None,
    reduction: int = _MEAN,
) -> Array:
    """Eager runs this as separate ops, so it rounds at each."""

    def stored(step: Array) -> Array:
        return step.round_as(site.dtype)

    x, target = site.promote(x), site.promote(target)
    log_chance = stored(log_sigmoid(x)[0])
    if positive_weight is not None:
        extra = stored(stored(site.promote(positive_weight) - 1) * target)
        log_chance = stored(log_chance * stored(extra + 1))
    losses = stored(stored(1 - target) * x) - log_chance
    return _reduced(site, losses if weight is None else stored(losses) * weight, reduction)
