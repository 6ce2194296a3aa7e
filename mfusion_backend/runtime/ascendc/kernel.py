"""A loaded Ascend C kernel, and its description for csrc/ascendc_kernel.cpp."""

import ctypes
from dataclasses import dataclass, field
from typing import Any

import torch

from mfusion_backend.ir.sizes import Size, maximum, mul
from mfusion_backend.runtime import ascend
from mfusion_backend.runtime.ascendc import model
from mfusion_backend.runtime.device_kernel import Argument
from mfusion_backend.runtime.size_program import SizeProgram
from mfusion_backend.schedule.plan import AscendCode, HostScalar

_ENTRY_POINTS = ("mfusion_tiling_bytes", "mfusion_tile", "mfusion_launch")
_UNSIGNED = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32, 8: torch.uint64}


@dataclass(frozen=True)
class AscendCKernel:
    code: AscendCode
    library: ctypes.CDLL  # never unloaded, as a queued launch may still run it
    device: torch.device  # the CPU stands for the host model
    cores: int
    binary: bytes = field(default=b"", repr=False)  # what `library` was loaded from

    def describe(self, sizes: SizeProgram, inputs: int) -> tuple[Any, ...]:
        """`inputs` is how many of the buffers come before the outputs."""
        return (
            self.code.name,
            tuple(self._argument(value).describe(sizes) for value in self.code.arguments),
            *self.entry_points(),
            self.cores,
            self._destination(sizes, inputs),
        )

    def entry_points(self) -> list[int]:
        return [ascend.address_in(self.library, symbol) for symbol in _ENTRY_POINTS]

    def _argument(self, value: HostScalar | Size) -> Argument:
        if isinstance(value, HostScalar):
            dtype, _ = self.code.buffers[value.position]
            return Argument(value, "u64", _UNSIGNED[dtype.itemsize])
        return Argument(value, "i64")

    def _destination(self, sizes: SizeProgram, inputs: int) -> tuple[Any, ...]:
        if self.device.type == "npu":
            return "npu", ascend.last_error(), ascend.task_queue()
        spans = [mul(maximum(span, 0), dtype.itemsize) for dtype, span in self.code.buffers]
        failures = tuple((failure.exception, failure.message) for failure in self.code.failures)
        entry_points = map(model.address, ("mfusion_model_run", "mfusion_model_error"))
        return "host_model", *entry_points, sizes.entries(spans), inputs, failures
