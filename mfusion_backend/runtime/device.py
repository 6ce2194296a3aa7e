"""Describes an accelerator to csrc/device.cpp."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from mfusion_backend.runtime import ascend
from mfusion_backend.torch_internals import cuda_builtins, npu_builtins

# torch_npu has no part in DLPack's exchange API. PyTorch reports its tensors as an extension's.
_DLPACK_TYPES = {"cuda": 2, "npu": 12}


def indexed(device: torch.device) -> torch.device:
    """`device` with an index: the current one, if it has none."""
    if device.type not in _DLPACK_TYPES:
        from mfusion_backend.errors import UserError  # it loads Dynamo

        raise UserError(f"mfusion launches kernels on cuda and npu devices, not on {device}")
    if device.type == "npu":
        ascend.require_torch_npu()
    if device.index is not None:
        return device
    return torch.device(device.type, torch.get_device_module(device).current_device())


def available(given: str | torch.device) -> torch.device:
    """The device that a user named, as tensors report it."""
    if str(given).startswith("npu"):
        ascend.require_torch_npu()  # or PyTorch does not know the name
    device = torch.device(given)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"PyTorch finds no {device} device on this machine")
    return torch.device("cpu") if device.type == "cpu" else indexed(device)


@contextlib.contextmanager
def using(device: torch.device) -> Iterator[None]:
    with torch.get_device_module(device).device(device.index):
        yield


def dlpack_place(device: torch.device) -> tuple[int, int]:
    return (1, 0) if device.type == "cpu" else (_DLPACK_TYPES[device.type], device.index)


def describe_device(device: torch.device) -> tuple[Any, ...]:
    device = indexed(device)
    identity = (str(device), *dlpack_place(device))
    if device.type == "cuda":
        return *identity, *cuda_builtins(), None, ()
    # Without a way to join the task queue, launches keep their order by waiting for it.
    builtins = npu_builtins(drains_queue=not ascend.task_queue())
    return *identity, *builtins, ascend.PLAIN_FORMATS
