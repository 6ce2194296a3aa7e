"""Compares a contender's results with eager's, before anything is timed."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_GRADIENT_FLOOR = 0.1
_CHUNK = 2**18  # keeps the temporaries of a comparison in cache


class Mismatch(Exception):
    """A contender's result is not eager's."""


def as_tensors(result: Any) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else list(result)


def check_kernel(found: Any, expected: Any, dtype: torch.dtype, contender: str) -> None:
    # Inductor keeps fp32 between bf16 ops, so it differs from eager by all of eager's roundings.
    half_tolerance = 0.15 if contender == "inductor" else 0.04
    _check(found, expected, _worst_error, 1e-4 if dtype == torch.float32 else half_tolerance)


def check_model(found: Any, expected: Any, dtype: torch.dtype, contender: str) -> None:
    """A deep model amplifies the last bit of every sum, so only the whole output is compared."""
    half_tolerance = 0.1 if contender == "inductor" else 0.05
    _check(found, expected, overall_error, 1e-4 if dtype == torch.float32 else half_tolerance)


def _check(
    found: Any, expected: Any, measure: Callable[[Tensor, Tensor], float], tolerance: float
) -> None:
    for position, (a, b) in enumerate(zip(as_tensors(found), as_tensors(expected), strict=True)):
        if (a.dtype, a.shape) != (b.dtype, b.shape):
            raise Mismatch(f"output {position} is {a.dtype} {a.shape}, not {b.dtype} {b.shape}")
        error = measure(a, b)
        # A quantised value next to a tie may round either way.
        if not error <= (tolerance if b.is_floating_point() else 1):
            raise Mismatch(f"output {position} is off by {error:.2g}")


def _worst_error(found: Tensor, expected: Tensor) -> float:
    """The largest error of an element, relative to its own size plus the typical size."""
    if found.stride() == expected.stride():
        order = sorted(range(found.dim()), key=found.stride, reverse=True)
        found, expected = found.permute(order), expected.permute(order)  # saves two copies
    errors = []
    for a, b in zip(found.flatten().split(_CHUNK), expected.flatten().split(_CHUNK), strict=True):
        exact = b.float()
        error = (a - exact).abs_()
        if b.is_floating_point():
            error /= exact.abs().add_(exact.norm() / math.sqrt(len(exact)) + 1e-30)
        errors.append(error.max())
    return float(torch.stack(errors).max())


def overall_error(found: Tensor, expected: Tensor) -> float:
    return float((found.double() - expected.double()).norm() / expected.double().norm())


def gradient_error(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Returns the largest relative error of one parameter's gradient.

    A gradient that is zero but for rounding, as that of a bias before a norm, has no relative
    error. So each counts as at least `_GRADIENT_FLOOR` of the median gradient's magnitude.
    """
    if [x.shape for x in found] != [x.shape for x in expected]:
        raise Mismatch("the gradients differ in number or in shape")
    pairs = zip(found, expected, strict=True)
    errors = torch.stack([_compute_rms(a.detach().double() - b.detach()) for a, b in pairs])
    magnitudes = torch.stack([_compute_rms(x.detach().double()) for x in expected])
    floor = _GRADIENT_FLOOR * magnitudes[magnitudes > 0].median()
    return float((errors / magnitudes.clamp(min=floor)).max())


def _compute_rms(x: Tensor) -> Tensor:
    return x.square().mean().sqrt()
