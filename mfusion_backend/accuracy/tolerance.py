"""Bounds for a user's kernel, which may compute its result by any algorithm."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mfusion_backend.accuracy.bounds import Bounds

TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 4e-2}
_TRIALS = 4
_MARGIN = 16  # times the change that rounding the inputs makes


def tolerated(
    compute: Callable[..., Sequence[Tensor]], arguments: Sequence[Any], expected: Sequence[Tensor]
) -> list[Bounds]:
    """A share of each element and of a typical one, and more where the result is sensitive."""
    share = max((TOLERANCES[x.dtype] for x in (*arguments, *expected) if _is_real(x)), default=0)
    generator = torch.Generator().manual_seed(0)

    def nudged(x: Any) -> Any:
        if not _is_real(x):
            return x
        noise = torch.randn(x.shape, generator=generator, device="cpu").to(x)
        return x.addcmul(x.nan_to_num(0, 0, 0), noise, value=torch.finfo(x.dtype).eps)

    trials = [compute(*map(nudged, arguments)) for _ in range(_TRIALS)]
    bounds = []
    for result, *others in zip(expected, *trials, strict=True):
        if not _is_real(result):
            bounds.append(Bounds(result, result, (torch.stack(others) != result).any(0)))
            continue
        size = result.double().abs().nan_to_num(0, 0)
        change = (torch.stack(others).double() - result).abs().nan_to_num(0, 0).amax(0)
        slack = share * (size + size.mean()) + _MARGIN * (change + change.mean())
        bounds.append(Bounds(result - slack, result + slack, torch.tensor(False)))
    return bounds


def _is_real(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype in TOLERANCES
