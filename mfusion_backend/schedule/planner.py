"""From an outlined graph to a plan. Decides which updates of inputs happen in place."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from mfusion_backend.errors import blaming
from mfusion_backend.ir import sizes
from mfusion_backend.ir.builder import Builder
from mfusion_backend.ir.graph import Graph, Op, Operand, Origin, Value, map_leaves
from mfusion_backend.schedule.dry_run import with_dry_run
from mfusion_backend.schedule.kernel import Kernel
from mfusion_backend.schedule.overwrite import may_overwrite, without_self_copies
from mfusion_backend.schedule.plan import AnyCode, Call, Launch, Plan, Slot, UserKernel, View
from mfusion_backend.schedule.scheduler import Scheduler, schedule
from mfusion_backend.schedule.target import Target

_NAMED_OPS = 4  # in a kernel's name
_ALIGNMENT = 16  # bytes

Pairs = tuple[tuple[int, int], ...]  # positions of an output and an input


@dataclass(frozen=True, eq=False)
class Job:
    """A kernel to generate. Equal layers share one."""

    name: str
    group: Graph
    kernel: Kernel
    in_place: Pairs
    misaligned: frozenset[int]  # inputs that may start off a 16-byte boundary of their storage

    def scheduled_for(self, target: Target) -> Job:
        return replace(self, kernel=_updating(schedule(self.group, target), self.in_place))


def _updating(kernel: Kernel, in_place: Pairs) -> Kernel:
    for output, source in in_place:
        kernel = without_self_copies(kernel, kernel.outputs[output], kernel.inputs[source])
    return kernel


def _name(group: Graph) -> str:
    working = (op for op in group.ops if op.name not in ("index", "reshape", "scalar"))
    names = dict.fromkeys(op.origin.aten.rpartition(".")[2].strip("_") for op in working)
    return re.sub(r"\W", "_", "_".join(["fused", *list(names)[:_NAMED_OPS]]), flags=re.ASCII)


def origins_in(group: Graph) -> Iterator[Origin]:
    """Groups share their scalars, so a scalar's origin may lie in any other."""
    return (op.origin for op in group.ops if op.name != "scalar")


def _base(value: Value) -> Value:
    while value.op is not None and value.op.name == "view":
        value = value.op.operands[0]
    return value


def _with_input(group: Graph, value: Value) -> Graph:
    return replace(group, inputs=[*group.inputs, Value(value.type)])


class Planner:
    """Lists the `jobs` of a graph; `plan` then takes their code."""

    def __init__(self, graph: Graph, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._graph = graph
        self._places: dict[Value, Slot | View] = {x: Slot(x.type) for x in graph.inputs}
        self._readers: dict[Value, list[Op]] = defaultdict(list)  # by base, in order
        for op in graph.ops:
            for x in op.operands if op.name != "view" else ():
                self._readers[_base(x)].append(op)
        self._positions = {op: position for position, op in enumerate(graph.ops)}
        self._returned = {_base(x) for x in graph.output_values()}
        self._done_in_place: set[Op] = set()
        self._jobs: dict[Hashable, tuple[Job, Pairs]] = {}
        self._steps: list[Call | Launch | tuple[Job, Callable[[AnyCode], Launch]]] = []
        self.launches: list[tuple[Graph, Job]] = []  # of generated kernels
        self.user_kernels: list[UserKernel] = []
        for op in graph.ops:
            with blaming(origins_in(op.attrs["body"]) if op.name == "fused" else [op.origin]):
                getattr(self, f"_{op.name}")(op)
        self.jobs = [job for job, _ in self._jobs.values()]

    def plan(self, codes: Mapping[Job, AnyCode], device: torch.device) -> Plan:
        graph = self._graph
        return Plan(
            [self._slot(x) for x in graph.inputs],
            [step[1](codes[step[0]]) if isinstance(step, tuple) else step for step in self._steps],
            [self._places[x] if isinstance(x, Value) else x for x in graph.outputs],
            {
                self._slot(op.result): op.attrs["data"].to(
                    "cpu" if op.result.tensor.on_host else device
                )
                for op in graph.ops
                if op.name == "constant"
            },
            graph.hints,
        )

    def _slot(self, value: Value) -> Slot:
        slot = self._places.setdefault(value, Slot(value.type))
        assert isinstance(slot, Slot)
        return slot

    def _constant(self, op: Op) -> None:
        self._slot(op.result)

    def _view(self, op: Op) -> None:
        base, offset = self._places[op.operands[0]], op.attrs["offset"]
        if isinstance(base, View):
            offset, base = sizes.add(base.offset, offset), base.base
        self._places[op.result] = View(base, op.result.tensor, offset)

    def _call(self, op: Op) -> None:
        def resolve(leaf: Any) -> Any:
            return self._places[op.operands[leaf.position]] if isinstance(leaf, Operand) else leaf

        attrs = op.attrs
        args, kwargs = map_leaves((attrs["args"], attrs["kwargs"]), resolve)
        results = tuple(map(self._slot, op.results))
        unpack, is_library = attrs.get("unpack", False), not op.is_fallback
        call = Call(attrs["target"], args, kwargs, results, unpack, is_library)
        if isinstance(kernel := call.target, UserKernel):
            self.user_kernels.append(kernel)
            inputs = args[: kernel.inputs]
            self._steps.append(
                Launch(kernel.runnable, inputs, results, reference=call, trailing=kernel.trailing)
            )
        else:
            self._steps.append(call)

    def _fused(self, op: Op) -> None:
        group, operands, in_place = op.attrs["body"], list(op.operands), []
        for position, result in enumerate(op.results):
            if (update := self._update_to_absorb(op, result)) is None:
                continue
            target = update.operands[0]
            if target not in operands:
                operands.append(target)
                group = _with_input(group, target)
            kernel, source = self._scheduler(group).kernel, operands.index(target)
            if may_overwrite(kernel, kernel.outputs[position], kernel.inputs[source]):
                in_place.append((position, source))
                self._done_in_place.add(update)
        self._launch(group, operands, tuple(map(self._slot, op.results)), tuple(in_place))

    def _update_to_absorb(self, op: Op, result: Value) -> Op | None:
        """The update that `op` can do by writing `result` straight into the updated input."""
        readers = self._readers[result]
        updates = [reader for reader in readers if reader.name == "update"]
        may_escape = any(reader.is_fallback for reader in readers)
        if len(updates) != 1 or may_escape or result in self._returned:
            return None
        target, source = updates[0].operands
        if source is not result or not target.is_laid_out_like(source):
            return None
        for reader in self._readers[target]:
            is_later = self._positions[reader] > self._positions[op] and reader is not updates[0]
            # A fallback's result may be a view of its operand.
            if is_later or reader.is_fallback:
                return None
        is_viewed = any(x is not target and _base(x) is target for x in op.operands)
        return None if is_viewed or target.tensor.on_host != source.tensor.on_host else updates[0]

    def _update(self, op: Op) -> None:
        if op in self._done_in_place:
            return
        target, source = op.operands
        builder, inner = Builder(), Value(source.type)
        builder.origin = op.origin
        host = {"on_host": True} if target.tensor.on_host else {}
        copy = builder("materialize", inner, strides=target.strides, **host)
        group = _with_input(Graph([inner], builder.ops, [copy], self._graph.hints), target)
        self._launch(group, [source, target], (Slot(target.type),), ((0, 1),))

    def _launch(
        self, group: Graph, operands: list[Value], outputs: tuple[Slot, ...], in_place: Pairs
    ) -> None:
        inputs = tuple(self._places[x] for x in operands)
        misaligned = frozenset(
            position
            for position, place in enumerate(inputs)
            if isinstance(place, View)
            and sizes.exact_div(sizes.mul(place.offset, place.type.dtype.itemsize), _ALIGNMENT)
            is None
        )
        name, kernel = _name(group), self._scheduler(group).kernel
        # A device's sources quote the user's lines, and Triton's loads depend on alignment.
        is_device = self._scheduler.target_of(group).blocks is not None
        quoted = (frozenset(op.origin.location for op in group.ops if op.operands), misaligned)
        key = (name, kernel, in_place, is_device and quoted)
        if key not in self._jobs:
            kernel = _updating(kernel, in_place)
            # A device's threads load and store at their own pace, so only updates overwrite there.
            pairs = () if is_device else _overwritable(kernel, in_place)
            if in_place and not is_device:  # a device reports a failure only later
                kernel = with_dry_run(kernel)
            self._jobs[key] = Job(name, group, kernel, in_place, misaligned), pairs
        job, pairs = self._jobs[key]
        self.launches.append((group, job))
        launch = functools.partial(
            Launch, inputs=inputs, outputs=outputs, in_place=in_place, may_overwrite=pairs
        )
        self._steps.append((job, launch))


def _overwritable(kernel: Kernel, in_place: Pairs) -> Pairs:
    placed, updated = ({pair[side] for pair in in_place} for side in range(2))
    return tuple(
        (written, read)
        for written, output in enumerate(kernel.outputs)
        if written not in placed
        for read, source in enumerate(kernel.inputs)
        if read not in updated
        and output.size == source.size
        and may_overwrite(kernel, output, source)
    )
