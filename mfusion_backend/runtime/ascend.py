"""The entry points of ACL and torch_npu through which the launcher reaches an NPU."""

import contextlib
import ctypes
import functools
import importlib
import os
import tempfile
from pathlib import Path
from types import ModuleType

import torch

from mfusion_backend.runtime.linked import Route

PLAIN_FORMATS = (0, 1, 2, 30)  # NCHW, NHWC, ND and NCDHW: those that strides describe

# at_npu::native::OpCommand::RunOpApiV2(const std::string&, const std::function<int()>&, bool)
_ENQUEUE = (
    "_ZN6at_npu6native9OpCommand10RunOpApiV2ERKNSt7__cxx1112basic_stringIcSt11char_traitsIcE"
    "SaIcEEERKSt8functionIFivEEb"
)


def require_torch_npu() -> ModuleType:
    try:
        return importlib.import_module("torch_npu")
    except ModuleNotFoundError as error:
        if error.name != "torch_npu":
            raise
        from mfusion_backend.errors import UserError  # it loads Dynamo

        raise UserError("tensors on an npu need torch-npu: pip install torch-npu") from None


def task_queue() -> int:
    """The address of the function that adds a task to torch_npu's queue, or 0 if it has none."""
    path = Path(require_torch_npu().__path__[0]) / "lib" / "libtorch_npu.so"
    try:
        return address_in(ctypes.CDLL(str(path), os.RTLD_NOLOAD | os.RTLD_LAZY), _ENQUEUE)
    except (OSError, AttributeError):
        return 0


def route_to(function: int) -> Route:
    """`function` is a handle from `aclrtBinaryGetFunction`."""
    launch = address_in(_acl(), "aclrtLaunchKernelWithHostArgs")
    return Route("ascend", (launch, task_queue(), function))


def last_error() -> int:
    """The address of the function that reports how a `<<<>>>` launch went."""
    return address_in(_acl(), "aclrtGetLastError")


def sync_address() -> int:
    """Where the cores of the current device signal to one another."""
    address = ctypes.c_void_p()
    if status := _acl().aclrtGetHardwareSyncAddr(ctypes.byref(address)):
        raise RuntimeError(f"aclrtGetHardwareSyncAddr failed with ACL error {status}")
    return ctypes.c_int64(address.value or 0).value  # signed, as the launcher's integers are


@functools.cache
def _acl() -> ctypes.CDLL:
    require_torch_npu()  # which loads it
    return ctypes.CDLL("libascendcl.so")


def address_in(library: ctypes.CDLL, symbol: str) -> int:
    return ctypes.cast(library[symbol], ctypes.c_void_p).value or 0


def load_library(binary: bytes, device: torch.device | None) -> ctypes.CDLL:
    """From a private copy: the bytes that were checked are those that run."""
    with (
        tempfile.NamedTemporaryFile(prefix="mfusion-", suffix=".so") as file,
        contextlib.nullcontext()
        if device is None
        else torch.get_device_module(device).device(device.index),
    ):
        file.write(binary)
        file.flush()
        return ctypes.CDLL(file.name)
