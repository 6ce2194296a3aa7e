"""Kernels that are loaded on an accelerator, and their description for csrc/device_kernel.cpp."""

from dataclasses import dataclass
from typing import Any

import torch

from mfusion_backend.errors import InvalidIR
from mfusion_backend.ir.sizes import Size
from mfusion_backend.runtime.linked import Route
from mfusion_backend.runtime.size_program import SizeProgram
from mfusion_backend.schedule.plan import HostScalar, Pointer

__all__ = ["Argument", "Binary", "Phase", "Route"]

_TYPES = {
    torch.bool: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.uint8: "u8",
    torch.uint16: "u16",
    torch.uint32: "u32",
    torch.uint64: "u64",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}
_HALVES = ("fp16", "bf16")
_REALS = (*_HALVES, "fp32", "fp64")


def triton_type(dtype: torch.dtype) -> str:
    return _TYPES[dtype]


@dataclass(frozen=True)
class Argument:
    value: Pointer | HostScalar | Size
    type: str  # as in a Triton signature
    stored: torch.dtype = torch.int64  # the dtype of a host scalar's tensor

    def describe(self, sizes: SizeProgram) -> tuple[Any, ...]:
        if isinstance(self.value, Pointer):
            return "address", self.value.position, "u64", "u64"
        stored = _TYPES.get(self.stored)
        passed = "i32" if self.type in ("i1", "u1") else self.type
        needs_rounding = passed in _HALVES or (stored in _REALS and passed not in _REALS)
        if stored is None or passed not in _TYPES.values() or (needs_rounding and stored != passed):
            raise InvalidIR(f"a scalar of {self.stored} cannot be passed as {self.type}")
        if isinstance(self.value, HostScalar):
            return "host_scalar", self.value.position, stored, passed
        return "size", sizes.entry(self.value), stored, passed


@dataclass(frozen=True)
class Phase:
    name: str
    route: Route
    arguments: tuple[Argument, ...]  # hidden ones included
    blocks: Size


@dataclass(frozen=True)
class Binary:
    """A kernel on one device. Its code is never unloaded, as a captured graph may still run it."""

    phases: tuple[Phase, ...]  # launched in order

    def describe(self, sizes: SizeProgram) -> tuple[Any, ...]:
        return tuple(
            (
                phase.route.kind,
                phase.name,
                tuple(argument.describe(sizes) for argument in phase.arguments),
                sizes.entry(phase.blocks),
                *phase.route.fields,
            )
            for phase in self.phases
        )
