"""Lets an artifact update held tensors that overlap, by tracing them as views of one input.

A typed function runs such a call in eager, which an artifact cannot do.
"""

import collections
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mfusion_backend._launcher import overlaps
from mfusion_backend.saving.archive import ArtifactError
from mfusion_backend.typed.state import Entry


class HeldInputs(NamedTuple):
    """In each overlapping group, the storage replaces the first tensor; the others are empty."""

    tensors: list[Tensor]
    base_indices: dict[int, int]  # for each replaced tensor, the index of its storage

    def create_views(self, inputs: Sequence[Tensor], originals: Sequence[Tensor]) -> list[Tensor]:
        """Return stand-ins for `originals`. `inputs` are the stand-ins for `tensors`."""
        views = list(inputs)
        for index, base_index in self.base_indices.items():
            original, base = originals[index], inputs[base_index]
            if base.dtype != original.dtype:
                base = base[: len(base) - len(base) % original.itemsize].view(original.dtype)
            views[index] = _create_view(base, original)
        return views


def merge_overlapping_tensors(
    held: Sequence[Entry], updated_indices: Iterable[int], train: bool
) -> HeldInputs:
    tensors = [entry.value for entry in held]
    groups = collections.defaultdict(list)
    for index, tensor in enumerate(tensors):
        if tensor.numel():
            groups[tensor.device, tensor.untyped_storage().data_ptr()].append(index)
    merged, updated_indices = HeldInputs(list(tensors), {}), set(updated_indices)
    for indices in groups.values():
        members = tuple(tensors[index] for index in indices)
        if not overlaps(members, tuple(n for n, x in enumerate(indices) if x in updated_indices)):
            continue
        if any(x.is_conj() or (train and x.requires_grad) for x in members):
            names = " and ".join(held[index].name for index in indices)
            raise ArtifactError(
                f"this function cannot be saved: {names} share memory that it updates, and one "
                "of them requires a gradient or is a conjugate view. Clone that tensor"
            )
        dtype = members[0].dtype if len({x.dtype for x in members}) == 1 else torch.uint8
        for index in indices:
            merged.tensors[index] = torch.empty(0, dtype=dtype, device=members[0].device)
            merged.base_indices[index] = indices[0]
        merged.tensors[indices[0]].set_(members[0].untyped_storage())
    return merged


def _create_view(base: Tensor, original: Tensor) -> Tensor:
    """Return the view of the flat `base` that has the geometry of `original`.

    Functionalization cannot update a view of the result of `as_strided`. So where each stride
    divides the next larger one, the view is built from `view`, slices and `permute`.
    """
    offset = int(original.storage_offset())
    axes = [axis for axis, size in enumerate(original.shape) if size > 1]
    axes.sort(key=original.stride, reverse=True)
    strides = [*map(original.stride, axes), 1]
    sizes = [*(original.shape[axis] for axis in axes), 1]
    outer_strides = [sizes[0] * strides[0], *strides[:-1]]
    begin = min(offset, len(base) - outer_strides[0])
    extents, slices, remainder = [], [], offset - begin
    for outer_stride, stride, size in zip(outer_strides, strides, sizes, strict=True):
        is_nested = begin >= 0 and stride > 0 and outer_stride % stride == 0
        if not is_nested or remainder // stride + size > outer_stride // stride:
            return base.as_strided(original.shape, original.stride(), offset)
        start, remainder = divmod(remainder, stride)
        extents.append(outer_stride // stride)
        slices.append(slice(start, start + size))
    window = base[begin : begin + outer_strides[0]].view(extents)[tuple(slices)].squeeze(-1)
    return window.permute([axes.index(axis) for axis in sorted(axes)]).view(original.shape)
