"""Stands in for the `torch_npu` package: two devices whose memory is the host's.

Importing it registers `npu` for the whole process.
"""

import contextlib
import ctypes
import sys
import types
import weakref
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from mfusion_backend.ir import sizes

runtime = ctypes.CDLL(str(Path(__file__).parent / "lib" / "libtorch_npu.so"))


@dataclass
class State:
    device: int = 0
    streams: list[int] = field(default_factory=lambda: [0x100, 0x200])
    formats: dict[int, int] = field(default_factory=dict)  # by address; others are ND
    allocations: list[int] = field(default_factory=list)  # their bytes
    live_bytes: int = 0
    peak_bytes: int = 0


@dataclass(frozen=True)
class Record:
    stream: int
    blocks: int
    was_queued: bool
    name: str
    arguments: bytes


state = State()
_idle_blocks = defaultdict(list)
_queued_ops = []


def launches():
    """Drains the queue, and returns the launches since the last call."""
    runtime.drain()
    records = []
    parameters = (ctypes.c_void_p, ctypes.c_uint32, ctypes.c_bool, ctypes.c_char_p)

    @ctypes.CFUNCTYPE(None, *parameters, ctypes.c_void_p, ctypes.c_size_t)
    def read(stream, blocks, was_queued, name, address, size):
        packed = ctypes.string_at(address, size)
        records.append(Record(stream, blocks, was_queued, name.decode(), packed))

    runtime.take_records(read)
    return records


def on_host(tensor):
    """The same memory as a CPU tensor, which does not keep it alive."""
    size = sizes.span(tuple(tensor.shape), tensor.stride()) * tensor.itemsize
    memory = (ctypes.c_char * size).from_address(tensor.data_ptr())
    return torch.frombuffer(memory, dtype=tensor.dtype).as_strided(tensor.shape, tensor.stride())


def _allocate(shape, strides, dtype):
    """Like PyTorch's allocator, it hands out a freed block at once, whatever is still queued."""
    size = sizes.span(tuple(shape), tuple(strides)) * dtype.itemsize
    idle, owner = _idle_blocks[state.device, size], state
    block = idle.pop() if idle else torch.full((size + 8,), 255, dtype=torch.uint8).numpy()
    owner.allocations.append(size)
    owner.live_bytes += size
    owner.peak_bytes = max(owner.peak_bytes, owner.live_bytes)

    def free():
        owner.live_bytes -= size
        idle.append(block)

    lease = np.frombuffer(memoryview(block), np.uint8, size + 8 - size % 8)
    weakref.finalize(lease, free)
    capsule = torch.from_numpy(lease).view(dtype).as_strided(shape, strides).__dlpack__()
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    description = get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    (ctypes.c_int32 * 2).from_address(description + 8)[:] = (12, state.device)
    return torch.from_dlpack(capsule)


def _exchange_device(index):
    previous, state.device = state.device, index
    return previous


def _drained_stream(index):
    runtime.drain()
    return state.streams[index]


def _copy(target, source, non_blocking=False):
    destination, origin = on_host(target), source if source.is_cpu else on_host(source)

    @ctypes.CFUNCTYPE(ctypes.c_int)
    def op():
        destination.numpy()[...] = origin.numpy()
        return 0

    _queued_ops.append(op)
    runtime.enqueue_eager_op(op)
    return target


def _empty_strided(shape, strides, dtype=None, **placement):
    with device(placement["device"].index):
        return _allocate(shape, strides, dtype or torch.float32)


def _as_strided(tensor, shape, strides, offset):
    reinterpret = torch._C._dynamo.guards._reinterpret_tensor
    return reinterpret(tensor, tuple(shape), tuple(strides), offset - tensor.storage_offset())


@contextlib.contextmanager
def device(index):
    previous = _exchange_device(index)
    try:
        yield
    finally:
        _exchange_device(previous)


def current_device():
    return state.device


def get_device_properties(index):
    return types.SimpleNamespace(name=("Ascend910B3", "Ascend910_9399")[index], vector_core_num=36)


def init():
    pass


def is_available():
    return True


_C = types.SimpleNamespace(
    _empty_strided_npu=_allocate,
    _npu_maybeExchangeDevice=_exchange_device,
    _npu_getCurrentRawStream=_drained_stream,
    _npu_getCurrentRawStreamNoWait=lambda index: state.streams[index],
)

_setup_privateuseone_for_python_backend("npu", sys.modules[__name__])
_aten = torch.library.Library("aten", "IMPL")
_aten.impl("copy_", _copy, "PrivateUse1")
_aten.impl("empty_strided", _empty_strided, "PrivateUse1")
_aten.impl("as_strided", _as_strided, "PrivateUse1")
_ops = torch.library.Library("npu", "DEF")
_ops.define("get_npu_format(Tensor input) -> int")
_ops.impl("get_npu_format", lambda tensor: state.formats.get(tensor.data_ptr(), 2), "PrivateUse1")
