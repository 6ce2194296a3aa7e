"""Restores a layout whose elements share addresses, as that of an expanded or unfolded tensor.

The launcher needs this when a saved-tensor hook returns a dense copy of such a tensor.
"""

import torch
from torch import Tensor


def try_copy(destination: Tensor, source: Tensor) -> bool:
    """Copies `source`, and returns False if it has different values for one address."""
    first_slices = tuple(slice(0, 1 if stride == 0 else None) for stride in destination.stride())
    destination[first_slices].copy_(source[first_slices])
    both_nan = destination.isnan() & source.isnan()
    return bool(torch.all((destination == source) | both_nan))
