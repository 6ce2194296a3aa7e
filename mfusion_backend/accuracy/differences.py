"""Judges a kernel's outputs, and says where and by how much they differ from the reference's."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mfusion_backend.accuracy.bounds import TINY, Bounds
from mfusion_backend.ir import reference


def find_difference(
    outputs: Sequence[Tensor], expected: Sequence[Tensor], bounds: Callable[[], Sequence[Bounds]]
) -> list[str] | None:
    """`bounds` are dear, and are asked for only if some element is not the reference's."""
    outputs = [x.cpu() for x in outputs]
    unequal = [_unequal(ours, theirs) for ours, theirs in zip(outputs, expected, strict=True)]
    if not any(mask.any() for mask in unequal):
        return None
    for position, allowed in enumerate(bounds()):
        ours, wrong = outputs[position], unequal[position] & ~allowed.unsure
        if ours.is_floating_point():
            low, high = allowed.low.double() - TINY, allowed.high.double() + TINY
            wrong &= ~((low <= ours) & (ours <= high))
        if wrong.any():
            return _describe(position, ours, expected[position], allowed, wrong)
    return None


def _unequal(ours: Tensor, theirs: Tensor) -> Tensor:
    return reference.pointwise("ne", ours, theirs) & ~(ours.isnan() & theirs.isnan())


def _describe(
    position: int, ours: Tensor, theirs: Tensor, allowed: Bounds, wrong: Tensor
) -> list[str]:
    def element(flat_index: Tensor) -> str:
        index = tuple(map(int, torch.unravel_index(flat_index, ours.shape)))
        given, wanted, low, high = (x[index].item() for x in (ours, theirs, *allowed[:2]))
        leeway = f" (rounding explains {low:.9g} to {high:.9g})" if low < high else ""
        return (
            f"at {list(index)}: {_number(given)}, where the reference has {_number(wanted)}{leeway}"
        )

    errors = (ours.double() - theirs.double()).abs().nan_to_num(torch.inf, torch.inf)
    errors = errors.masked_fill(~wrong, -1).flatten()
    first, worst = wrong.flatten().byte().argmax(), errors.argmax()
    dtype = str(ours.dtype).removeprefix("torch.")
    lines = [
        f"output {position}, {dtype}{list(ours.shape)}, is wrong in {int(wrong.sum()):,} of "
        f"{ours.numel():,} elements, by up to {errors[worst].item():.3g}",
        f"the first is {element(first)}",
    ]
    return lines if worst == first else [*lines, f"the worst is {element(worst)}"]


def _number(value: float) -> str:
    return f"{value:.9g}" if isinstance(value, float) else str(value)
