"""What a kernel is told at run time. Its source holds no size, so that one binary serves all."""

import re
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import torch

from mfusion_backend.ir import sizes
from mfusion_backend.ir.graph import Failure
from mfusion_backend.ir.sizes import Bindings, Size
from mfusion_backend.schedule.nodes import Axis, Buffer, Node
from mfusion_backend.schedule.plan import HostScalar
from mfusion_backend.schedule.planner import Job

# Each dtype's name in C++, and in the name of a view. Memory holds a bool as a byte.
TYPES = {
    torch.float32: ("float", "f32"),
    torch.float16: ("half", "f16"),
    torch.bfloat16: ("bfloat16_t", "bf16"),
    torch.int8: ("int8_t", "i8"),
    torch.int16: ("int16_t", "i16"),
    torch.int32: ("int32_t", "i32"),
    torch.uint8: ("uint8_t", "u8"),
    torch.uint16: ("uint16_t", "u16"),
    torch.uint32: ("uint32_t", "u32"),
    torch.bool: ("uint8_t", "mask"),
}
_PREFIXES = {"input": "x", "output": "y", "workspace": "work", "tile": "spill"}


def stored_type(dtype: torch.dtype) -> torch.dtype:
    """The vector unit has no int64, so one is moved as two words."""
    return {torch.bool: torch.uint8, torch.int64: torch.int32}.get(dtype, dtype)


@dataclass(frozen=True)
class Field:
    name: str
    type: str
    value: HostScalar | Size
    form: str  # makes the field's value of the argument
    note: str


class Parameters:
    def __init__(self, job: Job, *, is_wide: bool) -> None:
        kernel = job.kernel
        self.is_wide = is_wide  # positions need 64 bits
        self.hints: Bindings = job.group.hints
        self.tensors = (*kernel.inputs, *kernel.outputs)
        self.on_host = {
            buffer: position
            for position, (buffer, x) in enumerate(
                zip(kernel.inputs, job.group.inputs, strict=True)
            )
            if x.tensor.on_host
        }
        self.updated = {kernel.inputs[source] for _, source in job.in_place}
        self.arguments: list[HostScalar | Size] = []
        self.fields: dict[Hashable, Field] = {}
        self.failures: list[Failure] = []
        self._names: dict[Buffer, str] = {}
        for buffer in (*self.tensors, *kernel.workspaces):
            self.name_of(buffer)

    def hint(self, size: Size) -> int:
        return sizes.evaluate(size, self.hints)

    def name_of(self, buffer: Buffer) -> str:
        peers = sum(other.space == buffer.space for other in self._names)
        return self._names.setdefault(buffer, f"{_PREFIXES[buffer.space]}{peers}")

    def argument(self, value: HostScalar | Size) -> str:
        """For the tiling function alone."""
        self.arguments.append(value)
        return f"arguments[{len(self.arguments) - 1}]"

    def _field(
        self, key: Hashable, prefix: str, type: str, value: HostScalar | Size, form: str, note: str
    ) -> str:
        if (prefix, key) not in self.fields:
            name = f"{prefix}{sum(f.name.startswith(prefix) for f in self.fields.values())}"
            self.fields[prefix, key] = Field(name, type, value, form, note)
        return f"t.{self.fields[prefix, key].name}"

    def used_in(self, code: str) -> list[Field]:
        names = set(re.findall(r"\bt\.(\w+)", code))
        return [field for field in self.fields.values() if field.name in names]

    def value_of(self, field: Field) -> str:
        return field.form.format(self.argument(field.value))

    def size(self, size: Size, role: str, owner: Hashable = None) -> str:
        """Sizes that merely happen to be equal stay apart, by their `role` and `owner`."""
        if size in (0, 1, -1):
            return str(size)
        return self._field((owner, size), role, "int64_t", size, "{}", str(size))

    def step(self, size: Size, along: Axis | Node) -> str:
        return self.size(size, "step", along)

    def real(self, value: float) -> str:
        single = np.float32(value)
        bits = int(single.view(np.int32))
        return self._field(bits, "real", "float", bits, "AsFloat({})", str(single))

    def host_scalar(self, buffer: Buffer) -> str:
        """A bool as a float, and a half as its bits."""
        type, form = {
            torch.float32: ("float", "AsFloat({})"),
            torch.bool: ("float", "{} != 0"),
            torch.int64: ("int64_t", "{}"),
            torch.float16: ("int16_t", "{}"),
            torch.bfloat16: ("int16_t", "{}"),
        }.get(buffer.dtype) or ("int32_t", f"{TYPES[buffer.dtype][0]}({{}})")
        source = HostScalar(self.on_host[buffer])
        return self._field(buffer, "scalar", type, source, form, f"input {source.position}")

    def failure(self, failure: Failure) -> int:
        if failure not in self.failures:
            self.failures.append(failure)
        return self.failures.index(failure)
