"""Prints a section: its loop over tiles, and its stages with their loops over long rows."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from mfusion_backend.codegen.triton.elements import Elements, Loop, Scope, Spill
from mfusion_backend.codegen.triton.function import Function
from mfusion_backend.codegen.triton.tiles import Tile, spell, tl_type
from mfusion_backend.ir import sizes
from mfusion_backend.ir.primitives import compute_type, identity
from mfusion_backend.ir.sizes import Size
from mfusion_backend.schedule.kernel import Reduction, Section, Stage, Store
from mfusion_backend.schedule.nodes import Axis, Buffer, Node


class SectionWriter:
    def __init__(
        self, function: Function, section: Section, programs: Size, is_persistent: bool
    ) -> None:
        self._function = function
        self._lines = function.lines
        self._math = function.arithmetic
        self._section = section
        self._is_persistent = is_persistent
        self._elements = Elements(function, section)
        self._names = {axis: self._lines.fresh("i") for axis in section.blocks}
        self._math.order = [axis for axis, block in section.blocks.items() if block > 1]
        self._math.block_name = lambda axis: self._names[axis].upper()
        function.constants.update(
            {self._math.block_name(a): section.blocks[a] for a in self._math.order}
        )
        self._carried: dict[Reduction, Tile] = {}
        for buffer in filter(self._must_spill, section.buffers):
            workspace = Buffer("workspace", buffer.dtype, sizes.mul(buffer.size, programs))
            function.context.buffers.append(workspace)
            self._elements.spills[buffer] = Spill(workspace, frozenset(section.tiles))

    def _looped(self, axes: frozenset[Axis] | tuple[Axis, ...]) -> list[Axis]:
        """The inner axes that take several blocks."""
        section = self._section
        return [axis for axis in axes if axis not in section.whole and axis not in section.tiles]

    def _must_spill(self, buffer: Buffer) -> bool:
        return self._section.must_spill(buffer, self._looped(tuple(self._section.blocks)))

    def write(self, first_task: str) -> None:
        """`first_task` is this program's first, and may be past the last."""
        section, lines, size = self._section, self._lines, self._function.size
        scope = Scope()
        for axis in section.blocks:
            if axis in section.whole:
                self._define(axis, "0", scope)
        self._compute_shared(scope)
        with ExitStack() as loops:
            task = first_task
            if self._is_persistent:
                task = lines.fresh("task")
                tasks = f"range({first_task}, {size(section.tasks())}, tl.num_programs(0))"
                loops.enter_context(lines.block(f"for {task} in {tasks}:"))
            scope = scope.nested()
            counts = {axis: count for axis, count in section.task_counts().items() if count != 1}
            for place, (axis, count) in enumerate(counts.items()):
                below = sizes.product(list(counts.values())[place + 1 :])
                number = task if below == 1 else f"{task} // {size(below)}"
                number += f" % {size(count)}" if place else ""
                if section.split and axis is section.split.axis:
                    self._define(section.split.part, number, scope, block=1)
                else:
                    self._enter_tile(axis, number, scope)
            for axis in section.tiles:
                if section.split and axis is section.split.axis:
                    if axis not in counts:
                        self._define(section.split.part, "0", scope, block=1)
                elif axis not in scope.loops:
                    self._define(axis, "0", scope)
            if section.split is None:
                self._write_stages(scope)
            else:
                self._write_part(scope)

    def _enter_tile(self, axis: Axis, number: str, scope: Scope) -> None:
        is_blocked = self._section.blocks[axis] > 1
        self._define(
            axis, f"{number} * {self._math.block_name(axis)}" if is_blocked else number, scope
        )

    def _define(self, axis: Axis, start: str, scope: Scope, block: int | None = None) -> None:
        function, lines, dtype = self._function, self._lines, self._function.context.index_type
        block = block or self._section.blocks[axis]
        name, extent = self._names.get(axis) or lines.fresh("part"), function.size(axis.extent)
        if block == 1:
            lines.add(
                f"{name} = {start}"
                if start != "0"
                else f"{name} = tl.full((), 0, {tl_type(dtype)})"
            )
            if dtype == torch.int64:
                lines.add(f"{name} = tl.cast({name}, tl.int64)")
            scope.loops[axis] = Loop(name, Tile(name, dtype), None, extent)
            return
        if not start.isidentifier() and start != "0":
            lines.add(f"{name}_start = {start}")
            start = f"{name}_start"
        steps = f"tl.arange(0, {name.upper()})" + ".to(tl.int64)" * (dtype == torch.int64)
        lines.add(f"{name} = {steps}" if start == "0" else f"{name} = {start} + {steps}")
        mask = None
        if sizes.exact_div(axis.extent, block) is None or (
            axis in self._section.whole and axis.extent != block
        ):
            lines.add(f"{name}_inside = {name} < {extent}")
            mask = Tile(f"{name}_inside", torch.bool, (axis,))
        scope.loops[axis] = Loop(start, Tile(name, dtype, (axis,)), mask, extent)

    def _compute_shared(self, scope: Scope) -> None:
        """What is the same for every tile is computed once, before the loop over them."""
        section = self._section
        if self._is_persistent and not section.whole.issuperset(section.tiles):
            for stage in section.stages:
                self._compute(stage, scope, before_stages=True)

    def _compute(
        self,
        stage: Stage,
        scope: Scope,
        *,
        before_stages: bool = False,
        carries: dict[Node, Tile] | None = None,
    ) -> None:
        """Evaluates each node whose axes are all defined by now."""
        for node in self._nodes(stage, scope, before_stages=before_stages):
            if node in scope.values or not scope.loops.keys() >= node.axes:
                continue
            is_staged = node.op == "running" or (node.op == "load" and node.attr.space == "tile")
            if (is_staged and before_stages) or not all(x in scope.values for x in node.inputs):
                continue
            if node.op == "running":
                scope.values[node] = self._running(node, stage, scope, (carries or {}).get(node))
            else:
                scope.values[node] = self._elements.evaluate(node, stage, scope)

    def _nodes(self, stage: Stage, scope: Scope, *, before_stages: bool) -> Iterator[Node]:
        return iter(stage.nodes)

    def _write_stages(self, scope: Scope) -> None:
        for stage in self._section.stages:
            self._write_stage(stage, scope)

    def _write_part(self, scope: Scope) -> None:
        """A task's share of the tiles. A split reduction is accumulated over them, then stored."""
        section, size = self._section, self._function.size
        assert section.split is not None
        axis, parts = section.split.axis, section.split.part
        partial = [
            (stage, r) for stage in section.stages for r in stage.reductions if r.accumulates
        ]
        for stage, reduction in partial:
            if not self._looped(stage.axes):
                self._carried[reduction] = self._accumulator(reduction, stage.axes)
            elif not self._looped(reduction.index.axes() - {parts}):
                self._carried[reduction] = self._accumulator(reduction, reduction.index.axes())
        in_memory = {r.buffer for _, r in partial if r not in self._carried}
        for stage in section.split.setup:
            if stage.stores[0].buffer in in_memory:
                self._write_stage(stage, scope)
        self._compute_shared(scope)
        tile, part = self._lines.fresh("tile"), scope.loops[parts].start
        with self._lines.block(
            f"for {tile} in range({part}, {size(section.tile_count(axis))}, {parts.extent}):"
        ):
            inner = scope.nested()
            if axis not in section.whole:
                self._enter_tile(axis, tile, inner)
            self._write_stages(inner)
        for stage, reduction in partial:
            if reduction in self._carried:
                total = self._math.reduce(
                    reduction.combine, self._carried[reduction], stage.sequential
                )
                self._elements.store(reduction.buffer, reduction.index, total, scope)

    def _blocked(self, axes: frozenset[Axis] | tuple[Axis, ...]) -> tuple[Axis, ...]:
        return tuple(axis for axis in self._math.order if axis in axes)

    def _filled(
        self, combine: str, dtype: torch.dtype, axes: frozenset[Axis] | tuple[Axis, ...]
    ) -> Tile:
        blocked, start = self._blocked(axes), spell(identity(combine, dtype), dtype)
        if dtype in (torch.int8, torch.uint8, torch.int16):  # the NPU pads these a thousandfold
            dtype = torch.int32
        name = self._lines.assign(
            f"tl.full({self._math.shape(blocked)}, {start}, {tl_type(dtype)})", "acc"
        )
        return Tile(name, dtype, blocked)

    def _accumulator(self, reduction: Reduction, axes: frozenset[Axis] | tuple[Axis, ...]) -> Tile:
        return self._filled(reduction.combine, reduction.value.dtype, axes)

    def _accumulate(self, combine: str, accumulator: Tile, value: Tile) -> None:
        total = self._math.apply(combine, accumulator, self._math.cast(value, accumulator.dtype))
        self._lines.add(f"{accumulator.text} = {total.text}")

    @contextmanager
    def _loops(
        self, stage: Stage, axes: list[Axis], scope: Scope, carries: dict[Node, Tile] | None = None
    ) -> Iterator[Scope]:
        with ExitStack() as stack:
            for axis in axes:
                start, block = self._lines.fresh("at"), self._section.blocks[axis]
                step = f", {self._math.block_name(axis)}" if block > 1 else ""
                stack.enter_context(
                    self._lines.block(
                        f"for {start} in range(0, {self._function.size(axis.extent)}{step}):"
                    )
                )
                scope = scope.nested()
                self._define(axis, start, scope)
                self._compute(stage, scope, carries=carries)
            yield scope

    def _write_stage(self, stage: Stage, scope: Scope) -> None:
        math, looped = self._math, self._looped(stage.axes)
        along = [axis for axis in looped if axis in stage.sequential]
        self._compute(stage, scope)
        with self._loops(stage, [axis for axis in looped if axis not in along], scope) as row:
            scans = [node for node in stage.nodes if node.op == "running" and along]
            carries = {
                n: self._filled(n.attr[0], n.dtype, n.axes - stage.sequential) for n in scans
            }
            totals = {r: self._accumulator(r, stage.axes) for r in stage.reductions if along}
            with self._loops(stage, along, row, carries) as point:
                self._write_stores(stage, point)
                for reduction in stage.reductions:
                    value = self._neutral_outside(reduction.combine, reduction.value, stage, point)
                    if along:
                        self._accumulate(reduction.combine, totals[reduction], value)
                    else:
                        totals[reduction] = value
            for reduction, total in totals.items():
                carried = self._carried.get(reduction)
                if carried is None or carried.axes != total.axes:
                    total = math.reduce(reduction.combine, total, stage.sequential)
                if carried is not None:
                    self._accumulate(reduction.combine, carried, total)
                else:
                    combine = reduction.combine if reduction.accumulates else None
                    self._put(
                        Store(reduction.buffer, reduction.index, reduction.value, combine),
                        math.cast(total, reduction.value.dtype),
                        row,
                    )
        if any(s.buffer in self._elements.spills for s in stage.statements) or (
            self._section.split and stage in self._section.split.setup
        ):
            self._barrier()

    def _barrier(self) -> None:
        """Lets a program's threads see each other's stores. An NPU core has but one."""
        if self._function.context.chip.backend == "cuda":
            self._lines.add("tl.debug_barrier()")

    def _neutral_outside(self, combine: str, node: Node, stage: Stage, scope: Scope) -> Tile:
        """The value over all of the stage's axes, with the identity past the end of a row."""
        math, value = self._math, scope.values[node]
        for mask in self._elements.masks(stage.sequential, scope):
            value = math.apply(
                "where", mask, value, math.constant(identity(combine, node.dtype), node.dtype)
            )
        return math.broadcast(value, self._blocked(stage.axes))

    def _running(self, node: Node, stage: Stage, scope: Scope, carry: Tile | None) -> Tile:
        math, combine, (axis,) = self._math, node.attr[0], stage.sequential
        value = math.broadcast(scope.values[node.args[0]], self._blocked(stage.axes))
        indices = (index for other in self._section.stages for _, index, _ in other.accesses())
        is_padded = any(index.step(axis) not in (0, 1) for index in indices)
        result = math.scan(combine, value, axis, is_padded=is_padded)
        if carry is not None:
            result = math.apply(combine, math.cast(carry, node.dtype), result)
            last = math.cast(self._last(combine, result, axis), carry.dtype)
            self._lines.add(f"{carry.text} = {last.text}")
        elif combine == "add" and node.dtype.is_floating_point:  # eager starts from +0
            result = math.apply(combine, result, math.constant(0.0, node.dtype))
        return result

    def _last(self, combine: str, scanned: Tile, axis: Axis) -> Tile:
        """The end of a scanned block. Adding the block's sum to the carry instead would crash the
        pass of Triton's CUDA compiler that moves reductions out of loops."""
        math, dtype = self._math, scanned.dtype
        if axis not in scanned.axes:
            return scanned
        block = math.block_name(axis)
        is_last = Tile(
            self._lines.assign(f"tl.arange(0, {block}) == {block} - 1"), torch.bool, (axis,)
        )
        alone = math.apply(
            "where", is_last, scanned, math.constant(identity(combine, dtype), dtype)
        )
        return math.reduce(combine, alone, frozenset([axis]))

    def _write_stores(self, stage: Stage, scope: Scope) -> None:
        elements = self._elements
        left = {(store.buffer, store.index): store for store in stage.stores}
        if any(store.buffer in self._function.context.overwriting for store in stage.stores):
            self._barrier()
        for store in stage.stores:
            axis = elements.pair_axis(stage, store.buffer, store.index, scope)
            places = [(store.buffer, store.index.shifted(side)) for side in (0, 1)]
            if axis is not None and all(place in left for place in places):
                values = [scope.values[left.pop(place).value] for place in places]
                elements.store_pair(store.buffer, store.index, axis, values, scope)
        for store in left.values():
            self._put(store, scope.values[store.value], scope)
        if stage.colliding:
            self._barrier()

    def _put(self, store: Store, value: Tile, scope: Scope) -> None:
        elements, math, buffer = self._elements, self._math, store.buffer
        if buffer.space == "tile" and buffer not in elements.spills:
            elements.held[buffer] = value
            return
        if store.combine is not None:
            old = elements.load(buffer, store.index, scope)
            combine = store.combine
            if buffer.dtype == torch.bool:
                combine = "or" if combine in ("add", "maximum") else "and"
            wide = (math.cast(x, compute_type(x.dtype)) for x in (old, value))
            value = math.apply(combine, *wide)
            self._barrier()
        elements.store(buffer, store.index, value, scope)
        if store.combine is not None and buffer.space == "workspace":
            self._barrier()
