"""Writes and reads tensors. Those that share memory share an entry of the archive."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from mfusion_backend.saving.archive import ArtifactError, Reader, Writer


@dataclass
class _Region:
    """A range of addresses on one device, and the indices of the tensors in it."""

    begin: int
    end: int
    indices: list[int] = field(default_factory=list)


def write_tensors(
    tensors: Sequence[Tensor], archive: Writer, encode: Callable[[Any], Any]
) -> list[dict[str, Any]]:
    """Return the manifest's description of each tensor."""
    if any(x.layout != torch.strided or x.is_quantized or x.is_meta for x in tensors):
        raise ArtifactError("a sparse, quantized or meta tensor cannot be saved")
    tensors = [x.detach().resolve_neg() for x in tensors]
    descriptions: dict[int, dict[str, Any]] = {}
    for region in _find_regions(tensors):
        members = [tensors[index] for index in region.indices]
        entry = archive.add_tensor(_read_bytes(region, members))
        for index, tensor in zip(region.indices, members, strict=True):
            offset, remainder = divmod(tensor.data_ptr() - region.begin, tensor.itemsize)
            if remainder and tensor.numel():
                raise ArtifactError(
                    f"a {tensor.dtype} tensor shares memory with another at an offset that is "
                    f"not a multiple of {tensor.itemsize} bytes. Clone one of them"
                )
            descriptions[index] = {
                "entry": entry,
                "dtype": encode(tensor.dtype),
                "device": encode(tensor.device),
                "shape": list(tensor.shape),
                "strides": list(tensor.stride()),
                "offset": offset if tensor.numel() else 0,
                "is_conjugate": tensor.is_conj(),
            }
    return [descriptions[index] for index in range(len(tensors))]


def read_tensors(archive: Reader, decode: Callable[[Any], Any]) -> list[Tensor]:
    """Version 1 has no `offset` or `is_conjugate`, and one entry for each tensor."""
    storages: dict[str, torch.UntypedStorage] = {}
    tensors = []
    for fields in archive.manifest["tensors"]:
        entry, dtype, device = fields["entry"], decode(fields["dtype"]), decode(fields["device"])
        if entry not in storages:
            storages[entry] = archive.take_tensor(entry).to(device).untyped_storage()
        # Unlike `set_`, `as_strided` checks the bounds. `data` has a version counter of its own.
        flat = torch.empty(0, dtype=dtype, device=device).set_(storages[entry])
        tensor = flat.as_strided(fields["shape"], fields["strides"], fields.get("offset", 0)).data
        tensors.append(tensor.conj().detach() if fields.get("is_conjugate") else tensor)
    return tensors


def _get_end_address(tensor: Tensor) -> int:
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return (
        tensor.data_ptr()
        + (1 + sum((size - 1) * stride for size, stride in axes)) * tensor.itemsize
    )


def _find_regions(tensors: Sequence[Tensor]) -> Iterator[_Region]:
    """Group the tensors of one storage, and then the storages that overlap."""
    regions_by_device: dict[torch.device, dict[int, _Region]] = {}
    for index, tensor in enumerate(tensors):
        if not tensor.numel():
            yield _Region(0, 0, [index])
            continue
        begin, end = tensor.data_ptr(), _get_end_address(tensor)
        regions = regions_by_device.setdefault(tensor.device, {})
        region = regions.setdefault(tensor.untyped_storage().data_ptr(), _Region(begin, end))
        region.begin, region.end = min(region.begin, begin), max(region.end, end)
        region.indices.append(index)
    for regions in regions_by_device.values():
        merged: list[_Region] = []
        for region in sorted(regions.values(), key=lambda x: x.begin):
            if merged and region.begin < merged[-1].end:
                merged[-1].end = max(merged[-1].end, region.end)
                merged[-1].indices += region.indices
            else:
                merged.append(region)
        for region in sorted(merged, key=lambda x: min(x.indices)):  # independent of addresses
            widest = max((tensors[index] for index in region.indices), key=lambda x: x.itemsize)
            region.begin -= (region.begin - widest.data_ptr()) % widest.itemsize
            yield region


def _read_bytes(region: _Region, members: Sequence[Tensor]) -> Tensor:
    """Return the region's bytes on the host. Those outside every member's span are 0."""
    byte_count = region.end - region.begin
    spans = [(x.data_ptr() - region.begin, _view_bytes(x)) for x in members if x.numel()]
    if whole := [span for _, span in spans if span.numel() == byte_count]:
        return whole[0].cpu()
    data = torch.zeros(byte_count, dtype=torch.uint8, device="cpu")
    for offset, span in spans:
        data[offset : offset + span.numel()] = span
    return data


def _view_bytes(tensor: Tensor) -> Tensor:
    storage_bytes = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
    offset = int(tensor.storage_offset()) * tensor.itemsize
    return storage_bytes[offset : offset + _get_end_address(tensor) - tensor.data_ptr()]
