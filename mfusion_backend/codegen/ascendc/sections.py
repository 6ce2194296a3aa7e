"""Lowers a section to a program: the walk over its tiles, and its stages with their loops."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from mfusion_backend.codegen.ascendc.arithmetic import Number
from mfusion_backend.codegen.ascendc.caches import Cache
from mfusion_backend.codegen.ascendc.combining import Accumulator, Combining
from mfusion_backend.codegen.ascendc.elements import Elements, Position
from mfusion_backend.codegen.ascendc.parameters import Parameters
from mfusion_backend.codegen.ascendc.program import Program, Scope, Shape
from mfusion_backend.codegen.ascendc.vectors import Vectors
from mfusion_backend.ir import sizes
from mfusion_backend.schedule.kernel import Reduction, Section, Split, Stage
from mfusion_backend.schedule.nodes import Axis, Buffer, Node


class Axes:
    """The roles of a section's axes. `all` has them as `Tiles` in support/tiles.h does."""

    def __init__(self, section: Section, parameters: Parameters) -> None:
        stages = section.stages
        used = {axis for stage in stages for axis in stage.axes}
        self.order = [axis for axis in section.blocks if axis in used]  # in memory
        # A split with nothing to set up only keeps operands on chip, as every walk does.
        self.split: Split | None = section.split if section.split and section.split.setup else None
        self.single = {axis for stage in stages for axis in stage.colliding}
        loads = {index.axes() for s in stages for _, index, _ in s.accesses()}

        def kept_along(axis: Axis) -> int:
            """The elements that stay on chip while only this axis moves."""
            kept = (
                axes for axes in loads if axis not in axes and not axes.isdisjoint(section.tiles)
            )
            return sum(parameters.hint(sizes.product(a.extent for a in axes)) for axes in kept)

        outer = [a for a in self.order if a in section.tiles]
        self.rows = [a for a in self.order if a not in outer and a not in self.single]
        writes = (s for stage in stages for s in stage.statements if s.buffer.space != "output")
        held = {axis for statement in writes for axis in statement.index.axes()}
        self.kept = [axis for axis in self.rows if axis in held]  # of results for later stages
        self.outer = sorted(outer, key=kept_along)
        if self.split:
            self.outer = [*(a for a in self.outer if a is not self.split.axis), self.split.part]
            self.single.add(self.split.part)
        self.all = [*self.outer, *(axis for axis in self.order if axis not in self.outer)]


class Form(NamedTuple):
    whole: tuple[Axis, ...]  # one block holds all of each; the other inner axes get loops
    cached: tuple[Node, ...] = ()  # loads that only their first stage makes


class SectionWriter:
    def __init__(
        self,
        section: Section,
        axes: Axes,
        form: Form,
        parameters: Parameters,
        handed: Sequence[Buffer] = (),
    ) -> None:
        """`handed` are the sums that a cube core hands over, whose tiles the section then cuts."""
        self._handed = handed
        self._section = section
        self._axes = axes
        self._parameters = parameters
        self._whole, self._cached = form
        self._caches: dict[Node, Cache] = {}
        self.program = Program()
        self._vectors = Vectors(self.program)
        self.elements = Elements(self._vectors, parameters)
        self._arithmetic = self.elements.arithmetic
        self._combining = Combining(self._vectors, self._arithmetic)
        self._carried: dict[Reduction, Accumulator] = {}
        self.dims = {
            axis: self.program.new_dim(f"tiles.block[{axes.all.index(axis)}]")
            for axis in axes.order
            if axis not in axes.single
        }
        self._vectors.order = list(self.dims.values())
        self._looped = [a for a in axes.order if a not in section.tiles and a not in self._whole]
        self.spills = [x for x in section.buffers if section.must_spill(x, self._looped)]
        self.elements.ordered.update(self.spills)
        # Cores that would write the same elements of a spill each get a copy.
        writes = (
            s for stage in section.stages for s in stage.statements if s.buffer in self.spills
        )
        self.private = {s.buffer for s in writes if not s.index.axes() >= section.tiles.keys()}
        self._write()

    def _extent(self, axis: Axis) -> str:
        return f"tiles.extent[{self._axes.all.index(axis)}]"

    def _block(self, axis: Axis) -> str:
        return f"tiles.block[{self._axes.all.index(axis)}]"

    def _shape(self, axes: Sequence[Axis] | frozenset[Axis]) -> Shape:
        return self._vectors.shape_of(self.dims[axis] for axis in axes if axis in self.dims)

    @contextmanager
    def _along(self, axis: Axis, start: str, end: str, scope: Scope) -> Iterator[None]:
        elements, dim = self.elements, self.dims.get(axis)
        with self.program.inside(scope, start):
            if dim is not None:
                self.program.define(dim, f"Least({self._block(axis)}, {end} - {start})")
            elements.positions[axis] = Position(start, dim)
            elements.values = elements.values.new_child()
            yield
            elements.values = elements.values.parents

    @contextmanager
    def _loop(self, axis: Axis, begin: str = "0", end: str | None = None) -> Iterator[None]:
        at, end = self.program.fresh("at"), end or self._extent(axis)
        step = f"{at} += {self._block(axis)}" if axis in self.dims else f"++{at}"
        with self._along(
            axis, at, end, Scope(f"for (int64_t {at} = {begin}; {at} < {end}; {step})")
        ):
            yield

    def _write(self) -> None:
        outer = self._axes.outer
        walk = f"{'HandedWalk' if self._handed else 'Walk'}<{len(outer)}>"
        for axis in self._whole:
            self.program.define(self.dims[axis], self._block(axis))
            self.elements.positions[axis] = Position("0", self.dims[axis])
        with ExitStack() as levels:
            for level, axis in enumerate(outer):
                at = self.program.fresh("at")
                scope = Scope(
                    "" if level else f"for ({walk} walk(tiles); walk.More(); walk.Next())",
                    condition="" if axis is outer[-1] else f"walk.Moved({level})",
                    integers={at: f"walk.Start({level})"},
                )
                end = f"walk.End({level})" if self._handed else self._extent(axis)
                levels.enter_context(self._along(axis, at, end, scope))
            for buffer in self._handed:
                self.elements.handed[buffer] = self.program.name("walk.Place()", "place")
            if self._axes.split:
                self._write_part(self._axes.split)
            else:
                self._write_stages()

    def _write_stages(self) -> None:
        for load in self._cached:
            own = [axis for axis in self._axes.order if axis in load.axes]
            along = [axis for axis in own if axis in self._looped]
            numbers = ([self._axes.all.index(axis) for axis in axes] for axes in (own, along))
            self._caches[load] = Cache(self.program, load.dtype, *numbers)
        for stage in self._section.stages:
            self._write_stage(stage)

    def _write_part(self, split: Split) -> None:
        """One part of the split axis. Its reductions are accumulated over that, and then stored."""
        partial = [r for stage in self._section.stages for r in stage.reductions if r.accumulates]
        for reduction in partial:
            if reduction.index.axes().isdisjoint(self._looped):
                self._carried[reduction] = self._accumulator(reduction)
            else:
                self.elements.ordered.add(reduction.buffer)
        for stage in split.setup:
            if stage.stores[0].buffer in self.elements.ordered:
                self._write_stage(stage)
        # In `Tiles`, the extent of the split axis is that of one part.
        begin = f"{self.elements.positions[split.part].start} * {self._extent(split.axis)}"
        extent = self._parameters.size(split.axis.extent, "size", split.axis)
        end = self.program.name(f"Earlier({begin} + {self._extent(split.axis)}, {extent})", "end")
        with self._loop(split.axis, begin, end):
            self._write_stages()
        for reduction, accumulator in self._carried.items():
            self.elements.put(reduction.buffer, reduction.index, accumulator.read())

    def _accumulator(self, reduction: Reduction) -> Accumulator:
        shape = self._shape(reduction.index.axes())
        return self._combining.accumulator(reduction.combine, reduction.value.dtype, shape)

    def _write_stage(self, stage: Stage) -> None:
        looped = [axis for axis in stage.axes if axis in self._looped]
        along = [axis for axis in looped if axis in stage.sequential]
        with ExitStack() as loops:
            for axis in looped:
                if axis not in along:
                    loops.enter_context(self._loop(axis))
            for reduction, result in self._write_rows(stage, along).items():
                if (
                    reduction.buffer in self._section.buffers
                    and reduction.buffer not in self.spills
                ):
                    self.elements.held[reduction.buffer] = result
                else:
                    combine = reduction.combine if reduction.accumulates else None
                    self.elements.put(reduction.buffer, reduction.index, result, combine)

    def _write_rows(self, stage: Stage, along: list[Axis]) -> dict[Reduction, Number]:
        """Returns the results of the reductions that are finished by then."""
        own = [reduction for reduction in stage.reductions if reduction not in self._carried]
        totals = self._carried | {r: self._accumulator(r) for r in own if along}
        kept = self._shape([axis for axis in stage.axes if axis not in stage.sequential])
        carries = {
            node: self._combining.accumulator(node.attr[0], node.dtype, kept)
            for node in stage.nodes
            if node.op == "running" and along
        }
        results = {}
        with ExitStack() as loops:
            for axis in along:
                loops.enter_context(self._loop(axis))
            self._write_points(stage, carries)
            for reduction in stage.reductions:
                value, combine = self.elements.values[reduction.value], reduction.combine
                value = self._combining.reduce(combine, value, self._shape(stage.sequential))
                if (total := totals.get(reduction)) is not None:
                    total.assign(self._arithmetic.apply(combine, total.read(), value))
                else:
                    results[reduction] = self._from_zero(combine, value)
        return results | {r: totals[r].read() for r in own if along}

    def _from_zero(self, combine: str, value: Number) -> Number:
        """Eager's sums start from +0, so none is -0."""
        if combine != "add" or not value.dtype.is_floating_point:
            return value
        return self._arithmetic.apply("add", value, self._arithmetic.constant(0.0, value.dtype))

    def _write_points(self, stage: Stage, carries: dict[Node, Accumulator]) -> None:
        elements = self.elements
        for node in stage.nodes:
            if node.op == "running":
                elements.values[node] = self._running(node, stage, carries.get(node))
            elif node in self._caches:
                elements.values[node] = self._through_cache(node, stage)
            elif node not in elements.values:
                elements.values[node] = elements.evaluate(node, stage)
        in_memory = []
        for store in stage.stores:
            if store.buffer.space == "tile" and store.buffer not in self.spills:
                elements.held[store.buffer] = elements.values[store.value]
            else:
                in_memory.append(store)
            if store.combine or stage.colliding:
                elements.ordered.add(store.buffer)
        elements.store_all(in_memory)

    def _through_cache(self, load: Node, stage: Stage) -> Number:
        arithmetic, cache, dtype = self._arithmetic, self._caches[load], load.dtype
        starts = [self.elements.positions[a].start for a in self._looped if a in load.axes]
        if cache.is_filled:
            return arithmetic.from_words([arithmetic.widen(cache.read(starts), dtype)], dtype)
        value = self.elements.evaluate(load, stage)
        cache.write(starts, arithmetic.narrow(value.low, dtype))
        return value

    def _running(self, node: Node, stage: Stage, carry: Accumulator | None) -> Number:
        combine, dims = node.attr[0], self._shape(stage.sequential)
        result = self.elements.values[node.args[0]]
        for dim in dims:
            result = self._combining.scan(combine, result, dim)
        if carry is None:
            return self._from_zero(combine, result)
        result = self._arithmetic.apply(combine, carry.read(), result)
        carry.assign(self._combining.last(result, dims[0]) if dims else result)
        return result
