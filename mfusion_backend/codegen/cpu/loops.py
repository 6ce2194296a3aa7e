"""A stage's loop nest: plain, combining along the vector lanes, or combining across vectors."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace

import torch

from mfusion_backend.codegen.cpu.context import Integer, Point, Routine
from mfusion_backend.codegen.cpu.elements import Elements
from mfusion_backend.codegen.cpu.vectors import Vec, listed
from mfusion_backend.ir import sizes
from mfusion_backend.ir.primitives import identity
from mfusion_backend.schedule.kernel import Reduction, Stage
from mfusion_backend.schedule.nodes import Axis, Buffer, Index, Node

# Additions to one narrow accumulator before it is emptied into the wide one. Eager's cascade sum
# uses the same length.
_RUN = 16


@dataclass(frozen=True)
class Extent:
    """The number of points that the current tile has along an axis."""

    count: Integer
    tile: sizes.Size
    whole: sizes.Size | None  # that the tiles are cut from, if that is always the same

    def tail(self, width: int) -> int | None:
        """The points after the last whole vector, in a tile that has any; None if that varies."""
        if isinstance(self.count, int):
            return self.count % width
        if isinstance(self.whole, int) and sizes.exact_div(self.tile, width) is not None:
            return self.whole % width
        return 0 if width == 1 else None


def extents_of(routine: Routine, stage: Stage, tiled: dict[Axis, Extent]) -> dict[Axis, Extent]:
    """An axis that is not tiled is taken whole."""
    return {
        axis: tiled.get(axis) or Extent(routine.size(axis.extent), axis.extent, axis.extent)
        for axis in stage.axes
    }


class _Accumulator:
    """A vector in registers that values are combined into."""

    def __init__(self, routine: Routine, combine: str, dtype: torch.dtype, lanes: int) -> None:
        self._routine = routine
        self._combine = combine
        self.start = routine.vectors.constant(identity(combine, dtype), dtype, lanes)
        self._slot = routine.function.variable(self.start.type)
        self.set(self.start)

    def get(self) -> Vec:
        start = self.start
        ref = self._routine.function.value(f"load {start.type}, ptr {self._slot}")
        return Vec(ref, start.dtype, start.lanes)

    def set(self, value: Vec) -> None:
        self._routine.function.do(f"store {value.type} {value.ref}, ptr {self._slot}")

    def add(self, value: Vec, mask: Vec | None = None) -> Vec:
        vectors, lanes = self._routine.vectors, self.start.lanes
        nothing = vectors.broadcast(self.start, value.lanes)
        if mask is not None:
            value = vectors.apply("where", mask, value, nothing)
        if value.lanes < lanes:
            value = vectors.shuffle(value, nothing, [min(k, value.lanes) for k in range(lanes)])
        total = vectors.apply(self._combine, self.get(), value)
        self.set(total)
        return total


class StageWriter:
    def __init__(self, routine: Routine, stage: Stage, extents: dict[Axis, Extent]) -> None:
        self._routine = routine
        self._function = routine.function
        self._vectors = routine.vectors
        self._stage = stage
        self._extents = extents_of(routine, stage, extents)
        self.elements = Elements(routine, stage)
        self._scans = [node for node in self.elements.nodes if node.op == "running"]
        self._width = self._choose_width() if stage.axes else 1

    def count(self, axis: Axis) -> Integer:
        return self._extents[axis].count

    def _choose_width(self) -> int:
        """Lanes for each step of the vector loop. Several registers at once hide latencies."""
        stage, nodes, lanes = self._stage, self.elements.nodes, self._routine.native_lanes
        vector = stage.axes[-1]
        body = [node for node in nodes if vector in node.axes]
        is_scanned_across = bool(self._scans) and vector in stage.sequential
        # A product taken out of order may overflow where eager's does not.
        if vector in stage.colliding or (
            is_scanned_across and any(n.attr[0] == "mul" for n in self._scans)
        ):
            return 1
        count = self.count(vector)
        if not is_scanned_across and all(node.dtype.itemsize < 8 for node in body):
            # Accumulators take registers, and a tail of unknown length goes a register at a time.
            is_crowded = len(stage.reductions) > 1 or self._extents[vector].tail(lanes) is None
            lanes *= 2 if is_crowded else 4
        return (
            _pieces(min(lanes, count), self._routine.native_lanes)[0]
            if isinstance(count, int)
            else lanes
        )

    def write(self, point: Point) -> None:
        stage = self._stage
        with ExitStack() as scopes:
            for axis in stage.axes:  # loads move out of loops, so an empty one is skipped whole
                if axis not in stage.sequential and not sizes.at_most(1, axis.extent):
                    is_present = self._routine.is_less(0, self.count(axis))
                    scopes.enter_context(self._function.when(is_present))
            self.elements.compute(point)
            self._write_loops(point)

    def _write_loops(self, point: Point) -> None:
        stage = self._stage
        if not stage.axes:
            self.elements.store(point)
        elif not stage.sequential:
            with self.loops(stage.axes[:-1], point) as row:
                self._each_vector(row, self._plain)
        elif stage.axes[-1] not in stage.sequential:
            self._by_column(point)
        elif self._scans:
            self._scan_rows(point)
        else:
            self._reduce_rows(point)

    @contextmanager
    def loops(self, axes: tuple[Axis, ...], point: Point) -> Iterator[Point]:
        with ExitStack() as scopes:
            for axis in axes:
                count = self.count(axis)
                position = 0 if count == 1 else scopes.enter_context(self._function.loop(0, count))
                point = point.at(axis, position)
                self.elements.compute(point)
            yield point

    def _plain(self, point: Point) -> None:
        self.elements.compute(point)
        self.elements.store(point)

    def _each_vector(
        self, row: Point, body: Callable[[Point], None], after_run: Callable[[], None] | None = None
    ) -> None:
        """Calls `body` for whole vectors and for the tail, and `after_run` after each `_RUN`."""
        routine, function, width = self._routine, self._function, self._width
        axis = self._stage.axes[-1]
        count, tail = self.count(axis), self._extents[axis].tail(width)

        def run(position: Integer, lanes: int, mask: Vec | None = None) -> None:
            body(replace(row.at(axis, position), vector=axis, lanes=lanes, mask=mask))

        left = 0 if tail == 0 else routine.integer("urem", count, width)
        end = routine.integer("sub", count, left)
        if end == width:
            run(0, width)
        elif after_run is None or (isinstance(end, int) and end <= 2 * _RUN * width):
            with function.loop(0, end, width) as position:
                run(position, width)
        else:
            with function.loop(0, end, _RUN * width) as start:
                stop = routine.least(routine.integer("add", start, _RUN * width), end)
                with function.loop(start, stop, width) as position:
                    run(position, width)
                after_run()
        if tail is None:
            lanes = min(width, routine.native_lanes)
            with function.loop(end, count, lanes) as position:
                remaining = function.value(
                    f"trunc i64 {routine.integer('sub', count, position)} to i32"
                )
                limit = self._vectors.splat(remaining, torch.int32, lanes)
                run(
                    position,
                    lanes,
                    self._vectors.apply("lt", listed(range(lanes), torch.int32), limit),
                )
        elif tail:
            with (
                function.when(routine.is_less(0, left)) if isinstance(left, str) else nullcontext()
            ):
                for lanes in _pieces(tail, routine.native_lanes):
                    run(end, lanes)
                    end = routine.integer("add", end, lanes)

    def _finish(self, reduction: Reduction, total: Vec, point: Point) -> None:
        memory, buffer, index = self.elements.memory, reduction.buffer, reduction.index
        total = self._vectors.cast(total, buffer.dtype)
        if reduction.accumulates:
            old = memory.load(buffer, index, point, total.lanes, point.mask)
            total = self._vectors.apply(reduction.combine, old, total)
        memory.store(buffer, index, point, total)

    def _reduce_rows(self, point: Point) -> None:
        stage, routine, vectors = self._stage, self._routine, self._vectors
        parallel = tuple(axis for axis in stage.axes if axis not in stage.sequential)
        counts = [self.count(axis) for axis in stage.sequential]
        is_short = all(isinstance(n, int) for n in counts) and (
            sizes.product(counts) <= 2 * _RUN * self._width
        )
        with self.loops(parallel, point) as row:
            narrow = [
                _Accumulator(routine, r.combine, r.value.dtype, self._width)
                for r in stage.reductions
            ]
            wide = {
                part: _Accumulator(
                    routine, "add", r.buffer.dtype, min(self._width, routine.native_lanes)
                )
                for r, part in zip(stage.reductions, narrow, strict=True)
                if r.combine == "add" and r.value.dtype.is_floating_point and not is_short
            }

            def body(at: Point) -> None:
                self._plain(at)
                for reduction, part in zip(stage.reductions, narrow, strict=True):
                    part.add(self.elements.value(reduction.value, at, at.lanes), at.mask)

            def carry_over() -> None:
                for part, total in wide.items():
                    value, lanes = part.get(), total.start.lanes
                    while value.lanes > lanes and value.lanes % 2 == 0:
                        half = value.lanes // 2
                        halves = (
                            vectors.shuffle(value, None, range(k, k + half)) for k in (0, half)
                        )
                        value = vectors.apply("add", *halves)
                    value = vectors.fold("add", value) if value.lanes > lanes else value
                    total.add(vectors.cast(value, total.start.dtype))
                    part.set(part.start)

            with self.loops(stage.axes[len(parallel) : -1], row) as line:
                self._each_vector(line, body, carry_over if wide else None)
                carry_over()
            for reduction, part in zip(stage.reductions, narrow, strict=True):
                self._finish(
                    reduction, vectors.fold(reduction.combine, wide.get(part, part).get()), row
                )

    def _scan_rows(self, point: Point) -> None:
        vectors = self._vectors
        with self.loops(self._stage.axes[:-1], point) as row:
            carries = {n: _Accumulator(self._routine, n.attr[0], n.dtype, 1) for n in self._scans}

            def scan(node: Node, value: Vec) -> Vec:
                combine, carry, lanes = node.attr[0], carries[node], value.lanes
                nothing, distance = vectors.broadcast(carry.start, lanes), 1
                if combine == "add" and node.dtype.is_floating_point:
                    # To shift zero bits in, LLVM takes an instruction that waits for its target.
                    nothing = vectors.constant(-0.0, node.dtype, lanes)
                while distance < lanes:
                    shift = [k - distance if k >= distance else lanes for k in range(lanes)]
                    value = vectors.apply(combine, vectors.shuffle(value, nothing, shift), value)
                    distance *= 2
                before = vectors.broadcast(carry.get(), lanes)
                carry.add(vectors.shuffle(value, None, [lanes - 1]))
                return vectors.apply(combine, before, value)

            def body(at: Point) -> None:
                self.elements.compute(at, scan)
                self.elements.store(at)

            self._each_vector(row, body)

    def _by_column(self, point: Point) -> None:
        """Takes the rows a run at a time: each vector goes down a run in registers, so that memory
        is read in a few streams and the accumulators there are touched rarely."""
        stage, routine, elements = self._stage, self._routine, self.elements
        place = max(k for k, axis in enumerate(stage.axes) if axis in stage.sequential)
        down, count = stage.axes[place], self.count(stage.axes[place])

        def body(column: Point) -> None:
            elements.compute(column)
            lanes, mask = column.lanes, column.mask
            parts = [
                _Accumulator(routine, r.combine, r.value.dtype, lanes) for r in stage.reductions
            ]
            carries = {n: _Accumulator(routine, n.attr[0], n.dtype, lanes) for n in self._scans}
            for node, carry in carries.items():
                carry.set(elements.memory.load(*_carry(node), column, lanes, mask))
            with self._function.loop(start, stop) as position:
                at = column.at(down, position)
                elements.compute(at, lambda node, value: carries[node].add(value))
                elements.store(at)
                for reduction, part in zip(stage.reductions, parts, strict=True):
                    part.add(elements.value(reduction.value, at, lanes))
            for reduction, part in zip(stage.reductions, parts, strict=True):
                self._finish(reduction, part.get(), column)
            for node, carry in carries.items():
                elements.memory.store(*_carry(node), column, carry.get())

        with (
            self.loops(stage.axes[:place], point) as outer,
            self._function.loop(0, count, _RUN) as start,
        ):
            stop = routine.least(routine.integer("add", start, _RUN), count)
            with self.loops(stage.axes[place + 1 : -1], outer) as row:
                self._each_vector(row, body)


def _pieces(count: int, native: int) -> list[int]:
    """`count` as powers of two down to a register, and a rest. LLVM is poor at other widths."""
    powers = [1 << bit for bit in reversed(range(count.bit_length())) if count >> bit & 1]
    return [*(n for n in powers if n >= native), *filter(None, [count % native])]


def _carry(running: Node) -> tuple[Buffer, Index]:
    return running.attr[1], running.attr[2]
