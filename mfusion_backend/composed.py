"""Ops that ATen lacks, which a plan may call. Artifacts name them, so each must stay as it is.

Loading an artifact imports this, so it imports nothing of the compiler.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

__all__ = [
    "add_embedding_gradient",
    "copy_into",
    "draw_like",
    "draw_mask",
    "normalize",
    "view_at",
    "view_like",
]

# Not `getattr`: the name comes from an artifact.
_DRAWS: dict[str, Callable[..., Tensor]] = {
    "bernoulli": torch.bernoulli,
    "bernoulli_": Tensor.bernoulli_,
    "cauchy_": Tensor.cauchy_,
    "exponential_": Tensor.exponential_,
    "geometric_": Tensor.geometric_,
    "log_normal_": Tensor.log_normal_,
    "normal_": Tensor.normal_,
    "rand_like": torch.rand_like,
    "randint_like": torch.randint_like,
    "randn_like": torch.randn_like,
    "random_": Tensor.random_,
    "uniform_": Tensor.uniform_,
}


def copy_into(target: Tensor, source: Tensor) -> None:
    """Unlike `copy_`, does not return its target, and so may be a library call."""
    target.copy_(source)


def draw_like(
    name: str,
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    /,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """Apply the random op `name` to a new tensor with the given layout, and return its result."""
    blank = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    return _DRAWS[name](blank, *args, **kwargs)


def draw_mask(
    shape: Sequence[int], strides: Sequence[int], keep: float, device: torch.device
) -> Tensor:
    """The draw of eager's dropout, whose order may depend on the layout, but not on the dtype."""
    return torch.empty_strided(shape, strides, dtype=torch.bool, device=device).bernoulli_(keep)


def normalize(
    x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    """A batch norm's result, given its statistics. ATen has no such op for the CPU."""
    shape = (-1, *[1] * (x.dim() - 2))
    scale = rstd if weight is None else rstd * weight
    shift = -mean * scale if bias is None else torch.addcmul(bias, -mean, scale)
    return torch.addcmul(shift.view(shape), x, scale.view(shape))


def add_embedding_gradient(total: Tensor, grad: Tensor, index: Tensor, padding: int) -> Tensor:
    """`total` plus the gradient of a table, as a tied output layer has it."""
    rows = torch.ops.aten.embedding_dense_backward(grad, index, len(total), padding, False)
    return torch.add(total, rows)


def view_at(
    base: Tensor, is_tracked: bool, shape: Sequence[int], strides: Sequence[int], offset: int
) -> Tensor:
    """`offset` counts from the first element of `base`."""
    source = base if is_tracked else base.detach()
    return source.as_strided(shape, strides, base.storage_offset() + offset)


def view_like(base: Tensor, is_tracked: bool, alias: Tensor) -> Tensor:
    """`alias` shares the memory of `base`, but autograd does not know it."""
    offset = int(alias.storage_offset() - base.storage_offset())
    return view_at(base, is_tracked, alias.shape, alias.stride(), offset)
