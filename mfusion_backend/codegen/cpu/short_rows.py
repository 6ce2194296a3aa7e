"""A stage whose vectors span several short rows. See `schedule/lanes.py`."""

from dataclasses import replace

import torch

from mfusion_backend.codegen.cpu.context import Integer, Point, Routine
from mfusion_backend.codegen.cpu.elements import Elements
from mfusion_backend.codegen.cpu.loops import StageWriter
from mfusion_backend.codegen.cpu.vectors import Vec, listed
from mfusion_backend.schedule.kernel import Stage
from mfusion_backend.schedule.lanes import Spread
from mfusion_backend.schedule.nodes import Node


class ShortRowWriter(StageWriter):
    def _write_loops(self, point: Point) -> None:
        routine, spread = self._routine, self._stage.spread
        assert spread is not None
        count = self.count(spread.along)
        is_even = self._extents[spread.along].tail(spread.rows) == 0
        left = 0 if is_even else routine.integer("urem", count, spread.rows)
        end = routine.integer("sub", count, left)
        with self.loops(self._stage.axes[: -1 - len(spread.inner)], point) as outer:
            self._groups(spread, outer, 0, end)
            if not is_even:
                self._groups(replace(spread, rows=1), outer, end, count)

    def _groups(self, spread: Spread, outer: Point, start: Integer, end: Integer) -> None:
        routine = self._routine
        vectors = [_Vector(routine, self._stage, spread, x, outer) for x in spread.vectors()]
        with self._function.loop(start, end, spread.rows) as row:
            for vector in vectors:
                point = vector.in_group(row)
                vector.compute(point)
                vector.store(point)


class _Vector(Elements):
    """One vector of a group. Lanes past the group's end repeat its last element."""

    def __init__(
        self, routine: Routine, stage: Stage, spread: Spread, elements: range, outer: Point
    ) -> None:
        super().__init__(routine, stage)
        lanes = 1 << (len(elements) - 1).bit_length()
        self._spread, self._count = spread, len(elements)
        self._elements = [elements[min(lane, len(elements) - 1)] for lane in range(lanes)]
        self._first = {axis: at[elements[0]] for axis, at in spread.positions.items()}
        apart = {
            axis: tuple(at[n] - self._first[axis] for n in self._elements)
            for axis, at in spread.positions.items()
        }
        self._start = replace(outer, spread=apart, lanes=lanes)
        for axis in spread.inner:
            self._start = self._start.at(axis, self._first[axis])
        self.compute(self._start)  # what all groups share

    def in_group(self, row: Integer) -> Point:
        along = self._spread.along
        return self._start.at(along, self._routine.integer("add", row, self._first.get(along, 0)))

    def _evaluate(self, node: Node, args: list[Vec], point: Point, lanes: int) -> Vec:
        spread = self._spread
        if lanes > 1 and node.dtype == torch.bool and (truths := spread.truths(node)):
            return listed([truths[n] for n in self._elements], torch.bool)
        if lanes == 1 or node.op != "load":
            return super()._evaluate(node, args, point, lanes)
        buffer, index, memory = node.attr, node.address, self.memory
        if (offsets := spread.offsets(index)) and (reads := spread.reads(node)):
            first = offsets[self._elements[0]]
            origin = memory.advance(buffer, memory.address(buffer, index, point), -first)
            return memory.pick(buffer, origin, [reads[n] for n in self._elements], reads)
        if not spread.is_dense(index):
            return memory.load(buffer, index, point, lanes, self._all(None, *args))
        present = listed([lane < self._count for lane in range(lanes)], torch.bool)
        raw = memory.read(
            buffer, memory.address(buffer, index, point), lanes, self._all(present, *args)
        )
        value = self._vectors.from_memory(raw, buffer.dtype, lanes)
        return self._vectors.shuffle(value, None, [n - self._elements[0] for n in self._elements])

    def _store_all(self, point: Point) -> None:
        for store in self._stage.stores:
            value = self.value(store.value, point, point.lanes)
            raw = self._vectors.to_memory(self._vectors.shuffle(value, None, range(self._count)))
            address = self.memory.address(store.buffer, store.index, point)
            self.memory.write(store.buffer, address, raw, self._count)
