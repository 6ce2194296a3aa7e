"""Detects writes to a tensor's memory, including those that its version counter misses.

A fused optimizer, batch norm's statistics, `.data` and inference mode all write without counting.
But each asks the storage for a mutable pointer, and that ends PyTorch's copy-on-write state. A
tracked storage is in that state with no other owner, so a write copies nothing.
"""

import threading
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils.dlpack import from_dlpack

from mfusion_backend.torch_internals import (
    is_copy_on_write,
    is_only_user_of_storage,
    lazy_clone,
    version_of,
)

# Other backends' kernels may write through a const pointer.
_TRACKABLE_DEVICE_TYPES = ("cpu", "cuda")

# For each tracked storage, an object that is replaced after each write.
_GENERATIONS: WeakKeyDictionary[torch.UntypedStorage, object] = WeakKeyDictionary()
_LOCK = threading.Lock()


def is_trackable(tensor: Tensor) -> bool:
    """Whether PyTorch alone can write to `tensor`: not NumPy, a mapped file or another process."""
    if tensor.device.type not in _TRACKABLE_DEVICE_TYPES or tensor.layout != torch.strided:
        return False
    storage = tensor.untyped_storage()
    return storage.resizable() and not (tensor.is_cpu and storage.is_shared())


def find_movable(tensors: Sequence[Tensor]) -> set[int]:
    """Returns the indices of the `tensors` that `move_to_own_memory` can make trackable.

    Those lie in a private mapping of a file, as the weights of a loaded checkpoint often do, and
    share their storage with no other tensor or array.
    """
    addresses = {
        index: tensor.data_ptr()
        for index, tensor in enumerate(tensors)
        if tensor.is_cpu and tensor.layout == torch.strided
        if not is_trackable(tensor) and is_only_user_of_storage(tensor)
    }
    mappings = _read_private_file_mappings() if addresses else []
    return {i for i, address in addresses.items() if any(address in x for x in mappings)}


def _read_private_file_mappings() -> list[range]:
    rows = map(bytes.split, Path("/proc/self/maps").read_bytes().splitlines())
    spans = (span for span, mode, _, _, inode, *_ in rows if mode == b"rw-p" and int(inode))
    return [range(*(int(bound, 16) for bound in span.split(b"-"))) for span in spans]


def move_to_own_memory(tensor: Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()):
        storage = tensor.untyped_storage().clone()
        geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
        tensor.data = tensor.detach().new_empty(0).set_(storage, *geometry)


def is_tracked(value: Any) -> bool:
    """Whether `value` is a tensor that nothing has written to since `track_writes`."""
    is_plain = type(value) in (Tensor, Parameter) and value.layout == torch.strided
    return is_plain and is_copy_on_write(value)


def get_content_key(tensor: Tensor) -> Hashable:
    """Returns a key that changes when the elements of `tensor` do. `track_writes` must follow a
    change."""
    generation = _GENERATIONS.get(tensor.untyped_storage()) if is_copy_on_write(tensor) else None
    return generation or object(), tensor.storage_offset(), version_of(tensor)


def track_writes(tensor: Tensor) -> Tensor:
    """Starts tracking `tensor`, and returns an alias whose use does not count as a write.

    The launcher asks for a mutable pointer even to read, so it must be given the alias.
    """
    with _LOCK:
        storage = tensor.untyped_storage()
        generation = _GENERATIONS.get(storage) if is_copy_on_write(tensor) else None
        alias = from_dlpack(tensor.detach())
        lazy_clone(tensor.detach())
        _GENERATIONS[storage] = generation or object()
    # The launcher frees its arena when a parameter that it has seen is freed.
    return Parameter(alias, requires_grad=False) if isinstance(tensor, Parameter) else alias
