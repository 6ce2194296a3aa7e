"""Links a plan into a program for the launcher in csrc/.

A program is nested tuples. Its *steps* (csrc/steps.cpp) work on a table of sizes and on *cells*,
one for each buffer outside the arena. *Expressions* (csrc/expression.h) build objects from both.
"""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from mfusion_backend._launcher import Runner
from mfusion_backend.errors import InvalidIR
from mfusion_backend.ir import sizes
from mfusion_backend.ir.graph import TensorType
from mfusion_backend.runtime import expressions
from mfusion_backend.runtime.arena_layout import ArenaLayout
from mfusion_backend.runtime.device import describe_device
from mfusion_backend.runtime.expressions import apply, constant, template
from mfusion_backend.runtime.kernel_table import KernelTable, Library, Loaded
from mfusion_backend.runtime.linked import Linked, Program, Record, refuse_wide_sizes
from mfusion_backend.runtime.size_program import Entry, SizeProgram
from mfusion_backend.schedule.memory import (
    LEAST_TRIM,
    MATMULS,
    Buffer,
    Home,
    Trim,
    offset_of,
    operands_in,
    plan_memory,
    tensor_type,
)
from mfusion_backend.schedule.plan import (
    AscendCode,
    Call,
    Code,
    HostScalar,
    Launch,
    Plan,
    Pointer,
    Slot,
    TritonCode,
    View,
)
from mfusion_backend.torch_internals import OpOverload, builtin_of, reinterpret_tensor

__all__ = ["Library", "link"]

ARENA_CELL = -1
NO_ARENA = -1
PROMISED_ALIGNMENT = 16  # of the pointers in `Program.aligned`
_LAUNCH_STEPS = {Code: "launch", TritonCode: "launch_on_device", AscendCode: "launch_ascendc"}


def link(
    plan: Plan,
    load: Callable[[Any], Loaded],
    *,
    device: torch.device | None = None,
    otherwise: Callable[[], Runner] | None = None,
) -> Runner:
    """Calls `load` once for each kernel, and keeps alive what it returns.

    That is a `Library` for a `Code`, a `Binary` on `device` for a `TritonCode`, and an
    `AscendCKernel` for an `AscendCode`. The first call in which one of `plan.narrow_sizes` exceeds
    32 bits gets its runner from `otherwise`.
    """
    accelerator = None if device is None or device.type == "cpu" else device
    return _Linker(plan, load, accelerator).run(functools.cache(otherwise or refuse_wide_sizes))


class _Linker:
    def __init__(
        self, plan: Plan, load: Callable[[Any], Loaded], device: torch.device | None
    ) -> None:
        self._plan = plan
        self._device = device
        self._memory = plan_memory(plan, has_device=device is not None)
        self._sizes = SizeProgram([slot.type for slot in plan.inputs])
        self._steps: list[Record] = []
        self._kernels = KernelTable(load, self._sizes)
        self._operators: dict[int, OpOverload] = {}

        # The inputs' buffers come first, as the launcher expects.
        outside_arena = (b for b in self._memory.all_buffers() if b.home is not Home.ARENA)
        self._cells = {buffer: cell for cell, buffer in enumerate(outside_arena)}
        self._cell_count = len(self._cells)
        self._arena_cell = ARENA_CELL
        if device is not None:  # PyTorch's allocator must see each call, to follow its stream
            self._arena_cell = self._cell_count
            self._cell_count += 1
        self._arena = ArenaLayout(self._memory.arena, self._sizes)

        self._holders: dict[Buffer, Slot] = {}  # the slot that a cell's object stands for
        self._labels: dict[Buffer, str] = {}
        # An unknown call may resize any tensor that it can reach, so an address lasts until then.
        self._unknown_calls = 0
        self._located_after: dict[Buffer, int] = {}
        self._exposed: set[Buffer] = set()
        self._aligned = {
            self._buffer(operand)
            for step in plan.steps
            if isinstance(step, Launch) and isinstance(step.code, TritonCode)
            for operand in _at(step.code.aligned_buffers(), step.buffers)
        }

    def run(self, wide_runner: Callable[[], Runner]) -> Runner:
        dying = defaultdict(list)
        for buffer, cell in self._cells.items():
            dying[buffer.last].append(cell)
        arena_bytes = self._arena.top if self._memory.arena else NO_ARENA
        first_use_on_device = None
        if self._device is not None and self._memory.arena:
            first_use_on_device = min(buffer.first for buffer in self._memory.arena)
            dying[max(buffer.last for buffer in self._memory.arena)].append(self._arena_cell)

        for position, slot in enumerate(self._plan.inputs):
            self._receive(slot, f"input {position}")
        for slot, tensor in self._plan.constants.items():
            self._steps.append(("assign", self._receive(slot, "a constant"), constant(tensor)))
        self._release(dying[-1])
        if self._plan.precedes_backward and self._memory.arena and self._device is None:
            own = ((self._sizes.entry(0), self._arena.top),)
            self._steps.append(("trim_arena", own, self._arena.top, LEAST_TRIM // 2))
        for index, step in enumerate(self._plan.steps):
            if index == first_use_on_device:
                self._allocate_bytes(self._arena_cell, self._arena.top, on_device=True)
            if self._memory.trim and self._memory.trim.step == index:
                self._trim(self._memory.trim)
            if isinstance(step, Launch):
                self._launch(step)
            else:
                self._call(step)
            self._release(dying[index])
        outputs = self._outputs()

        narrow = self._sizes.entries(self._plan.narrow_sizes)
        program = Program(
            len(self._plan.inputs),
            self._cell_count,
            self._sizes.describe(),
            narrow,
            wide_runner,
            None if self._device is None else describe_device(self._device),
            arena_bytes if self._device is None else NO_ARENA,
            tuple(self._steps),
            outputs,
        )
        linked = Linked(program, self._kernels.kernels(), self._operators)
        runner = Runner(program, (linked,))
        runner.linked = linked
        return runner

    # Buffers

    def _buffer(self, operand: Slot | View) -> Buffer:
        root = self._memory.root(operand)
        if isinstance(operand.type, TensorType) and operand.type.dtype != tensor_type(root).dtype:
            raise InvalidIR(f"a view must keep its base's dtype: {operand.type} of {root.type}")
        return self._memory.buffers[root]

    def _receive(self, slot: Slot, label: str) -> int:
        """Notes that the slot's object comes from elsewhere, and returns its cell."""
        buffer = self._memory.buffers[slot]
        self._holders[buffer] = slot
        self._labels[buffer] = label
        if buffer.home is Home.FOREIGN:
            self._exposed.add(buffer)
        return self._cells[buffer]

    def _allocate(self, slot: Slot) -> None:
        buffer = self._buffer(slot)
        if buffer.home is Home.HEAP and slot is buffer.slots[0]:
            # Only the last slot of a buffer can escape, so the tensor is made to its measure.
            holder = self._holders[buffer] = buffer.slots[-1]
            type, size = tensor_type(holder), self._sizes.entry(buffer.bytes)
            tensor = (*self._geometry(type), type.dtype, size, buffer.on_device)
            self._steps.append(("allocate", self._cells[buffer], *tensor))
            self._located_after[buffer] = self._unknown_calls
        elif buffer.home is Home.LIBRARY and buffer.escapes and slot is buffer.slots[-1]:
            self._steps.append(("assign", self._cells[buffer], self._alias(slot)))
            self._holders[buffer] = slot

    def _allocate_bytes(self, cell: int, size: Entry, *, on_device: bool) -> None:
        shape, strides = ("tuple", (expressions.size(size, self._sizes),)), constant((1,))
        self._steps.append(("allocate", cell, shape, strides, torch.uint8, size, on_device))

    def _locate(self, buffer: Buffer) -> None:
        """Makes sure that the cell has the address of a tensor in the planned layout."""
        located_after = self._located_after.get(buffer)
        is_stale = buffer in self._exposed and located_after != self._unknown_calls
        if buffer.home is Home.ARENA or (located_after is not None and not is_stale):
            return
        type = tensor_type(self._holders[buffer])
        shape, strides = map(self._sizes.entries, (type.shape, type.strides or ()))
        label = self._labels.get(buffer, "an intermediate tensor")
        alignment = PROMISED_ALIGNMENT if buffer in self._aligned else 1
        place = (buffer.on_device, alignment, buffer.home is Home.FOREIGN)
        layout = (label, type.dtype, shape, strides, *place)
        self._steps.append(("check", self._cells[buffer], layout))
        self._located_after[buffer] = self._unknown_calls

    def _release(self, cells: Sequence[int]) -> None:
        if cells:
            self._steps.append(("release", tuple(cells)))

    def _trim(self, trim: Trim) -> None:
        live = tuple((self._arena.starts[buffer], self._arena.ends[buffer]) for buffer in trim.live)
        self._steps.append(("trim_arena", live, self._arena.top, LEAST_TRIM))

    # Launches

    def _launch(self, launch: Launch) -> None:
        for operand in launch.inputs:
            self._locate(self._buffer(operand))
        updates = [launch.outputs[position] for position, _ in launch.in_place]
        for slot in launch.outputs:
            if slot not in updates:
                self._allocate(slot)
        addresses = [self._address(operand) for operand in launch.buffers]
        addresses += map(self._workspace, self._memory.workspaces[launch])
        self._check_sides(launch)
        kernel = self._kernels.describe(launch.code, inputs=len(launch.inputs) - launch.trailing)
        self._steps.append((_LAUNCH_STEPS[type(launch.code)], kernel, tuple(addresses)))
        for buffer in dict.fromkeys(map(self._buffer, updates)):
            if buffer.home is not Home.ARENA:
                self._steps.append(("write_back", self._cells[buffer]))

    def _check_sides(self, launch: Launch) -> None:
        """Neither the host nor the device can follow the other's addresses."""
        code, operands = launch.code, launch.buffers
        is_modelled = isinstance(code, AscendCode) and self._device is None
        if isinstance(code, Code) or is_modelled:
            on_host, on_device = list(operands), []
        elif self._device is None:
            raise InvalidIR(f"kernel {code.name} needs a device")
        else:
            on_host = _at(code.buffers_passed_as(HostScalar), operands)
            on_device = _at(code.buffers_passed_as(Pointer), operands)
        if any(self._buffer(operand).on_device for operand in on_host):
            raise InvalidIR(f"kernel {code.name} reads a device's buffer on the host")
        if not all(self._buffer(operand).on_device for operand in on_device):
            raise InvalidIR(f"kernel {code.name} reads a host's buffer on the device")

    def _workspace(self, buffer: Buffer) -> tuple[int, Entry]:
        if buffer.home is Home.ARENA:
            return self._arena_cell, self._arena.starts[buffer]
        size = self._sizes.entry(sizes.maximum(buffer.bytes, 0))
        self._allocate_bytes(self._cells[buffer], size, on_device=buffer.on_device)
        return self._cells[buffer], self._sizes.entry(0)

    def _address(self, operand: Slot | View) -> tuple[int, Entry]:
        buffer = self._buffer(operand)
        offset = self._sizes.entry(offset_of(self._memory.resolve(operand)))
        itemsize = self._sizes.entry(tensor_type(operand).dtype.itemsize)
        offset = self._sizes.apply("mul", offset, itemsize)
        if buffer.home is Home.ARENA:
            return self._arena_cell, self._sizes.apply("add", self._arena.starts[buffer], offset)
        return self._cells[buffer], offset

    # Calls

    def _call(self, call: Call) -> None:
        name = str(getattr(call.target, "__qualname__", call.target)).replace("::", ".")
        operands = list(operands_in((call.args, call.kwargs)))
        target, kwargs, results = call.target, call.kwargs, call.results
        if results and self._buffer(results[0]).home in (Home.ARENA, Home.HEAP):
            # Given operands of other shapes, PyTorch would resize `out`, and the arena with it.
            for operand in operands:
                self._locate(self._buffer(operand))
            self._allocate(results[0])
            target, kwargs, results = MATMULS[target], {**kwargs, "out": results[0]}, ()
        elif type(target) is OpOverload:
            self._operators[id(builtin_of(target))] = target
            target = MATMULS.get(target, builtin_of(target))

        tensor = self._alias_or_object if call.is_library else self._view_or_object
        arguments = [
            template(item, self._sizes, tensor, share_lists=call.is_library)
            for item in (*call.args, *kwargs.values())
        ]
        cells = tuple(self._receive(slot, f"the result of {name}") for slot in results)
        self._steps.append(("call", name, apply(target, arguments, kwargs), cells, call.unpack))
        if not call.is_library:
            self._unknown_calls += 1
            self._exposed.update(map(self._buffer, operands))

    def _outputs(self) -> Record:
        outputs = tuple(self._plan.outputs)
        returned = dict.fromkeys(operands_in(outputs))
        sharers = Counter(map(self._buffer, returned))

        def view(operand: Slot | View) -> Record:
            """If nothing else can reach its memory, it need not be known as a view."""
            buffer = self._buffer(operand)
            is_alone = sharers[buffer] == 1 and buffer not in self._exposed
            return self._alias(operand) if is_alone else self._view_or_object(operand)

        views = {
            operand: view(operand)
            for operand in returned
            if isinstance(self._memory.resolve(operand), View)
        }
        if views:
            self._steps.append(("restore_modes",))
        # Each view gets a cell, so that returning it twice returns one object.
        cells = {operand: self._cell_count + number for number, operand in enumerate(views)}
        self._cell_count += len(cells)
        self._steps += [("assign", cells[operand], made) for operand, made in views.items()]

        def tensor(operand: Slot | View) -> Record:
            return ("object", cells[operand]) if operand in cells else self._view_or_object(operand)

        return template(outputs, self._sizes, tensor, share_lists=False)

    # Expressions

    def _geometry(self, type: TensorType) -> tuple[Record, Record]:
        shape, strides = (template(t, self._sizes, self._alias) for t in (type.shape, type.strides))
        return shape, strides

    def _view_or_object(self, operand: Slot | View) -> Record:
        """For code that may keep or update the tensor."""
        resolved, buffer = self._memory.resolve(operand), self._buffer(operand)
        if isinstance(resolved, Slot):
            return "object", self._cells[buffer]
        self._locate(buffer)
        parts = (("planned_tensor", self._cells[buffer]), *self._geometry(resolved.type))
        return "view", parts, self._sizes.entry(resolved.offset)

    def _alias_or_object(self, operand: Slot | View) -> Record:
        """For a library call."""
        buffer = self._buffer(operand)
        if self._holders.get(buffer) is self._memory.resolve(operand):
            return "object", self._cells[buffer]
        return self._alias(operand)

    def _alias(self, operand: Slot | View) -> Record:
        """A tensor over the same memory. It skips the dispatcher, and is not known as a view."""
        buffer, type = self._buffer(operand), tensor_type(operand)
        self._locate(buffer)
        offset = self._sizes.entry(offset_of(self._memory.resolve(operand)))
        base: Record
        if buffer.home is Home.ARENA:
            itemsize = self._sizes.entry(type.dtype.itemsize)
            start = self._sizes.apply("floor_div", self._arena.starts[buffer], itemsize)
            base, offset = ("arena", type.dtype), self._sizes.apply("add", start, offset)
        else:
            base = ("planned_tensor", self._cells[buffer])
        return apply(
            reinterpret_tensor, [base, *self._geometry(type), expressions.size(offset, self._sizes)]
        )


def _at(positions: set[int], operands: Sequence[Slot | View]) -> list[Slot | View]:
    return [operand for position, operand in enumerate(operands) if position in positions]
