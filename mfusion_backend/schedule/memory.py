"""Decides where each slot of a plan lives, and for how long."""

from __future__ import annotations

import enum
import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from mfusion_backend.ir import sizes
from mfusion_backend.ir.graph import TensorType, map_leaves
from mfusion_backend.ir.sizes import Size
from mfusion_backend.schedule.arena import pack
from mfusion_backend.schedule.plan import Call, Code, Launch, Plan, Slot, View

aten = torch.ops.aten

# Each of these gives the same bits when it writes to a contiguous `out`.
MATMULS: dict[Callable[..., Any], Callable[..., Any]] = {
    aten.mm.default: torch.mm,
    aten.addmm.default: torch.addmm,
    aten.bmm.default: torch.bmm,
    aten.baddbmm.default: torch.baddbmm,
}
HUGE_PAGE = 2 << 20
# From this size on malloc itself returns freed memory, so nobody is faster by keeping it.
LEAST_TRIM = 32 << 20
UNHINTED_SIZE = 64
# A device's arena is one allocation for the whole call. That saves time only beside short kernels,
# and memory that is held so long must stay small.
MOST_POOLED_ON_DEVICE = 1 << 20


class Home(enum.Enum):
    FOREIGN = enum.auto()  # an input, a constant or the result of an unknown call
    LIBRARY = enum.auto()  # the fresh result of a library call
    HEAP = enum.auto()  # a tensor that the launcher allocates
    ARENA = enum.auto()


@dataclass(eq=False)
class Buffer:
    """A piece of memory, or an object. Its slots follow one another at the same address."""

    home: Home
    slots: list[Slot]  # empty for a workspace
    bytes: Size
    first: int  # the step that creates it; -1 before all steps
    last: int  # the last step that uses it; the number of steps if it is returned
    escapes: bool = False  # its last slot is returned, or seen by an unknown call
    on_device: bool = False
    # In the arena: the buffers that lie right below this one at some step. Starting above all of
    # them is right for any sizes, and compact for the typical ones.
    below: list[Buffer] = field(default_factory=list)


@dataclass(frozen=True)
class Trim:
    """Before `step`, the arena gives back the pages of all but the `live` buffers."""

    step: int
    live: list[Buffer]  # from the lowest address to the highest


@dataclass
class MemoryPlan:
    updates: dict[Slot, Slot | View] = field(default_factory=dict)  # by an in-place output
    buffers: dict[Slot, Buffer] = field(default_factory=dict)  # for all other slots
    workspaces: dict[Launch, list[Buffer]] = field(default_factory=dict)
    arena: list[Buffer] = field(default_factory=list)  # each comes after all that are below it
    trim: Trim | None = None

    def resolve(self, operand: Slot | View) -> Slot | View:
        """The same tensor in terms of a slot that has a buffer."""
        if isinstance(operand, Slot):
            return self.updates.get(operand, operand)
        base = self.resolve(operand.base)
        if isinstance(base, Slot):
            return View(base, operand.type, operand.offset)
        return View(base.base, operand.type, sizes.add(base.offset, operand.offset))

    def root(self, operand: Slot | View) -> Slot:
        resolved = self.resolve(operand)
        return resolved.base if isinstance(resolved, View) else resolved

    def all_buffers(self) -> list[Buffer]:
        workspaces = itertools.chain.from_iterable(self.workspaces.values())
        return [*dict.fromkeys(self.buffers.values()), *workspaces]


def plan_memory(plan: Plan, *, has_device: bool = False) -> MemoryPlan:
    """In a plan that has a device, the arena is there, and only kernels see it."""
    return _Planner(plan, has_device).run()


def operands_in(tree: Any) -> Iterator[Slot | View]:
    leaves: list[Any] = []
    map_leaves(tree, leaves.append)
    return (leaf for leaf in leaves if isinstance(leaf, Slot | View))


def tensor_type(operand: Slot | View) -> TensorType:
    assert isinstance(operand.type, TensorType), f"expected a tensor, found {operand.type}"
    return operand.type


def offset_of(operand: Slot | View) -> Size:
    return operand.offset if isinstance(operand, View) else 0


def storage_bytes(slot: Slot) -> Size:
    return _storage_bytes(slot.type) if isinstance(slot.type, TensorType) else 0


@functools.lru_cache(maxsize=4096)
def _storage_bytes(type: TensorType) -> Size:
    assert type.strides is not None
    return sizes.mul(sizes.span(type.shape, type.strides), type.dtype.itemsize)


class _Planner:
    def __init__(self, plan: Plan, has_device: bool) -> None:
        self._plan = plan
        self._has_device = has_device
        self._temporary_home = Home.HEAP if has_device else Home.ARENA
        self._memory = MemoryPlan()
        self._hints = defaultdict(lambda: UNHINTED_SIZE, plan.hints)
        self._last_use: dict[Slot, int] = {}
        self._escaping: set[Slot] = set()
        self._seen_by_library: set[Slot] = set()

    def run(self) -> MemoryPlan:
        self._find_uses()
        for slot in (*self._plan.inputs, *self._plan.constants):
            self._create(slot, Home.FOREIGN, -1)
        for index, step in enumerate(self._plan.steps):
            if isinstance(step, Launch):
                self._place_outputs(step, index)
            else:
                for slot in step.results:
                    self._create(slot, self._home_of_result(step, slot), index)
        buffers = self._memory.all_buffers()
        for buffer in filter(self._is_worth_pooling, buffers):
            buffer.home = Home.ARENA
        typical = {buffer: self._typical(buffer.bytes) for buffer in buffers}
        for buffer, below in pack({b: typical[b] for b in buffers if b.home is Home.ARENA}).items():
            buffer.below = below
            self._memory.arena.append(buffer)
        self._memory.trim = None if self._has_device else self._find_trim(typical)
        return self._memory

    def _is_worth_pooling(self, buffer: Buffer) -> bool:
        return (
            buffer.on_device
            and buffer.home is Home.HEAP
            and not buffer.escapes
            and self._seen_by_library.isdisjoint(buffer.slots)
            and isinstance(buffer.bytes, int)
            and buffer.bytes <= MOST_POOLED_ON_DEVICE
        )

    def _is_on_device(self, slot: Slot) -> bool:
        return self._has_device and isinstance(slot.type, TensorType) and not slot.type.on_host

    def _typical(self, size: Size) -> int:
        return max(1, sizes.evaluate(size, self._hints))

    def _find_uses(self) -> None:
        for index, step in enumerate(self._plan.steps):
            if isinstance(step, Launch):
                self._use(step.inputs, index)
                for output, source in step.in_place:
                    self._record_update(step.outputs[output], step.inputs[source])
            else:
                roots = self._use(operands_in((step.args, step.kwargs)), index)
                (self._seen_by_library if step.is_library else self._escaping).update(roots)
        self._escaping.update(self._use(operands_in(self._plan.outputs), len(self._plan.steps)))

    def _use(self, operands: Iterable[Slot | View], index: int) -> list[Slot]:
        roots = [self._memory.root(operand) for operand in operands]
        self._last_use.update(dict.fromkeys(roots, index))
        return roots

    def _record_update(self, output: Slot, source: Slot | View) -> None:
        root, offset = self._memory.root(source), offset_of(self._memory.resolve(source))
        is_whole = offset == 0 and output.type == root.type
        self._memory.updates[output] = root if is_whole else View(root, tensor_type(output), offset)

    def _create(self, slot: Slot, home: Home, index: int) -> None:
        last = self._last_use.get(slot, index)
        escapes, on_device = slot in self._escaping, self._is_on_device(slot)
        buffer = Buffer(home, [slot], storage_bytes(slot), index, last, escapes, on_device)
        self._memory.buffers[slot] = buffer

    def _home_of_result(self, call: Call, result: Slot) -> Home:
        if not call.is_library:
            return Home.FOREIGN
        if self._has_device or not _can_write_to(call, result):
            return Home.LIBRARY
        if result not in self._escaping:
            return Home.ARENA
        # Huge pages can be asked for only before the first write.
        return Home.HEAP if self._typical(storage_bytes(result)) > HUGE_PAGE else Home.LIBRARY

    def _place_outputs(self, launch: Launch, index: int) -> None:
        donors = self._donors(launch, index)
        for position, slot in enumerate(launch.outputs):
            if slot in self._memory.updates:
                continue
            allowed = (source for output, source in launch.may_overwrite if output == position)
            source = next((s for s in allowed if s in donors and self._fits(slot, donors[s])), None)
            if source is None:
                home = Home.HEAP if slot in self._escaping else self._temporary_home
                self._create(slot, home, index)
                continue
            buffer = self._memory.buffers[slot] = donors.pop(source)
            buffer.slots.append(slot)
            buffer.last = self._last_use.get(slot, index)
            buffer.escapes = slot in self._escaping
            if buffer.escapes and buffer.home is Home.ARENA:
                buffer.home = Home.HEAP
        on_device = self._has_device and not isinstance(launch.code, Code)
        self._memory.workspaces[launch] = [
            Buffer(self._temporary_home, [], size, index, index, on_device=on_device)
            for size in launch.code.workspaces
        ]

    def _donors(self, launch: Launch, index: int) -> dict[int, Buffer]:
        """The buffers that nothing needs after this launch, by the position of their input."""
        roots = [self._memory.root(operand) for operand in launch.inputs]
        readers = Counter(roots)
        updated = {source for _, source in launch.in_place}
        return {
            position: self._memory.buffers[root]
            for position, root in enumerate(roots)
            if self._last_use[root] == index
            and readers[root] == 1
            and position not in updated
            and root not in self._escaping
            and self._memory.buffers[root].home is not Home.FOREIGN
            and offset_of(self._memory.resolve(launch.inputs[position])) == 0
        }

    def _fits(self, slot: Slot, buffer: Buffer) -> bool:
        size = storage_bytes(slot)
        if self._has_device:  # any buffer may become a tensor, made to the measure of its last slot
            return (
                bool(size == buffer.bytes)
                and tensor_type(slot).dtype == tensor_type(buffer.slots[0]).dtype
                and self._is_on_device(slot) == buffer.on_device
            )
        if slot in self._escaping:
            return bool(size == buffer.bytes) and self._has_one_dtype(buffer, slot)
        return sizes.at_most(size, buffer.bytes) and (
            buffer.home is Home.ARENA or self._has_one_dtype(buffer, slot)
        )

    def _has_one_dtype(self, buffer: Buffer, newcomer: Slot) -> bool:
        """Outside the arena, all that PyTorch sees of a buffer is cut from a single tensor."""
        seen = [
            slot
            for slot in (*buffer.slots, newcomer)
            if slot in self._escaping or slot in self._seen_by_library
        ]
        if buffer.home is Home.LIBRARY:
            seen.append(buffer.slots[0])
        return len({tensor_type(slot).dtype for slot in seen}) <= 1

    def _find_trim(self, typical: dict[Buffer, int]) -> Trim | None:
        """An idle arena must not add to the peak, as it would under a language model's logits."""
        steps = len(self._plan.steps)
        arena = self._memory.arena
        if not arena:
            return None
        tensors = [b for b in typical if b.home is not Home.ARENA and b.first >= 0]
        inside, outside = (_bytes_in_use(group, typical, steps) for group in (arena, tensors))
        least_peak = max(map(sum, zip(inside, outside, strict=True)))
        step = max(range(steps), key=outside.__getitem__)
        if max(inside) + outside[step] < least_peak + LEAST_TRIM // 2:
            return None
        return Trim(step, [buffer for buffer in arena if buffer.first <= step <= buffer.last])


def _can_write_to(call: Call, result: Slot) -> bool:
    return (
        call.target in MATMULS
        and isinstance(result.type, TensorType)
        and result.type.strides == sizes.dense_strides(result.type.shape)
        and all(
            isinstance(operand, Slot | View) and isinstance(operand.type, TensorType)
            for operand in call.args
        )
    )


def _bytes_in_use(buffers: list[Buffer], typical: dict[Buffer, int], steps: int) -> list[int]:
    changes = [0] * (steps + 2)
    for buffer in buffers:
        changes[buffer.first] += typical[buffer]
        changes[buffer.last + 1] -= typical[buffer]
    return list(itertools.accumulate(changes[:steps]))
