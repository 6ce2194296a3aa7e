"""Slower equivalents, in PyTorch's public API, of the private functions that the launcher calls."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def make_allocator(device: str) -> Callable[[Sequence[int], Sequence[int], torch.dtype], Tensor]:
    def allocate(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    return allocate


def reinterpret_tensor(
    base: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int
) -> Tensor:
    """Returns a tensor on the storage of `base` that autograd does not track as a view."""
    start = base.storage_offset() + offset
    return base.detach().new_empty(0).set_(base.untyped_storage(), start, shape, strides)


def is_any_autocast_enabled() -> bool:
    accelerator = torch.accelerator.current_accelerator()
    is_enabled_on_accelerator = accelerator and torch.is_autocast_enabled(accelerator.type)
    return bool(is_enabled_on_accelerator) or torch.is_autocast_enabled("cpu")


def exchange_cuda_device(index: int) -> int:
    """Makes the device `index` current, and returns the index of the previous one."""
    previous_index = torch.cuda.current_device()
    torch.cuda.set_device(index)
    return previous_index


def get_cuda_stream(index: int) -> int:
    """Returns the handle of the current stream of the device `index`."""
    return int(torch.cuda.current_stream(index).cuda_stream)
