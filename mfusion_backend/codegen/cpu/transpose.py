"""Copies that change the dense axis, as blocks transposed in registers."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from mfusion_backend.codegen.cpu.context import Integer, Point, Routine
from mfusion_backend.codegen.cpu.loops import Extent, StageWriter
from mfusion_backend.codegen.cpu.vectors import memory_type
from mfusion_backend.schedule.kernel import Stage
from mfusion_backend.schedule.nodes import Axis
from mfusion_backend.schedule.prices import MAX_SHUFFLED_STEP
from mfusion_backend.schedule.target import CACHE_LINE

_SHUFFLE_BYTES = 16  # shuffles within this many bytes are the cheap ones


def write_transpose(
    routine: Routine, stage: Stage, extents: dict[Axis, Extent], point: Point
) -> None:
    _Transposer(routine, stage, extents).write(point)


class _Transposer:
    def __init__(self, routine: Routine, stage: Stage, extents: dict[Axis, Extent]) -> None:
        self._routine = routine
        self._outer, pair = stage.axes[:-2], stage.axes[-2:]
        (self._store,) = stage.stores
        self._fetches = stage.fetches
        self._source = self._store.value
        self._singly = StageWriter(
            routine, replace(stage, colliding=frozenset(stage.axes), fetches=()), extents
        )
        self._memory = self._singly.elements.memory
        self._read_along, self._write_along = (
            pair if self._source.address.step(pair[0]) == 1 else pair[::-1]
        )
        self._itemsize = self._store.buffer.dtype.itemsize
        self._element = memory_type(self._source.dtype)
        lanes = routine.module.isa.vector_bytes // self._itemsize
        self._side = min(lanes, max(routine.native_lanes, 8))
        # The shortest axis of known length takes narrower blocks where those waste less.
        known = (axis for axis in pair if isinstance(self._singly.count(axis), int))
        self._exact = min(known, key=self._singly.count, default=None)

    def write(self, point: Point) -> None:
        routine, side = self._routine, self._side
        others = [a for a in (self._read_along, self._write_along) if a is not self._exact]
        shortest = routine.least(self._singly.count(others[0]), self._singly.count(others[-1]))
        if isinstance(shortest, int):
            return self._blocks(point) if shortest >= side else self._singly.write(point)
        with routine.function.when(routine.is_less(side - 1, shortest)):
            self._blocks(point)
        with routine.function.when(routine.is_less(shortest, side)):
            self._singly.write(point)

    def _blocks(self, point: Point) -> None:
        along, across = self._read_along, self._write_along
        with self._singly.loops(self._outer, point) as outer:
            for first, width in self._runs(along):
                if self._fills_whole_vectors():
                    height = int(self._singly.count(across))
                    self._fetch(outer.at(along, first).at(across, 0), width, height)
                    self._interleave(outer.at(along, first), width)
                    continue
                for second, height in self._runs(across):
                    corner = outer.at(along, first).at(across, second)
                    self._fetch(corner, width, height)
                    self._block(corner, width, height)

    def _fetch(self, corner: Point, width: int, height: int) -> None:
        routine, memory = self._routine, self._memory
        for buffer, index in self._fetches:
            is_read = buffer is self._source.attr
            axis, rows = (self._write_along, height) if is_read else (self._read_along, width)
            origin, step = memory.address(buffer, index, corner), routine.size(index.step(axis))
            in_a_line = CACHE_LINE // (abs(step) * self._itemsize) if isinstance(step, int) else 1
            for row in range(0, rows, max(in_a_line, 1)):
                memory.prefetch(buffer, origin, routine.integer("mul", row, step))

    def _runs(self, axis: Axis) -> Iterator[tuple[Integer, int]]:
        """Where each block starts, from within its loop, and its length. One at an edge moves back
        to fit, and copies some elements twice."""
        routine, count, side = self._routine, self._singly.count(axis), self._side
        if axis is not self._exact or not isinstance(count, int):
            last = routine.integer("sub", count, side)
            with routine.function.loop(0, count, side) as start:
                yield routine.least(start, last), side
            return
        if not count:
            return
        side = min(side, 1 << (count.bit_length() - 1))
        if rest := count % side:
            length = 1 << (rest - 1).bit_length()
            if length < side:
                yield count - length, length
                count -= rest
        with routine.function.loop(0, count, side) as start:
            yield routine.least(start, count - side), side

    def _fills_whole_vectors(self) -> bool:
        """Whether the rows written are so short that a few shuffles join them."""
        count = self._singly.count(self._write_along)
        return (
            self._write_along is self._exact
            and self._store.index.step(self._read_along) == count
            and int(count) <= MAX_SHUFFLED_STEP
        )

    def _interleave(self, point: Point, lanes: int) -> None:
        source, store = self._source, self._store
        at = replace(point, vector=self._read_along, lanes=lanes)
        rows = [
            self._memory.load(source.attr, source.address, at.at(self._write_along, n), lanes, None)
            for n in range(int(self._singly.count(self._write_along)))
        ]
        self._memory.store_interleaved(store.buffer, store.index, at.at(self._write_along, 0), rows)

    def _block(self, point: Point, width: int, height: int) -> None:
        """Reads `height` rows of `width` elements."""
        routine, memory, source, store = self._routine, self._memory, self._source, self._store

        def offset(row: int, step: object) -> Integer:
            return routine.integer("mul", row, routine.size(step))

        origin = memory.address(source.attr, source.address, point)
        steps = (offset(row, source.address.step(self._write_along)) for row in range(height))
        rows = [
            memory.read(source.attr, memory.advance(source.attr, origin, n), width) for n in steps
        ]
        side, lanes = sorted((width, height))
        squares = self._transposed([self._joined(rows[n::side], width) for n in range(side)], lanes)
        target = memory.address(store.buffer, store.index, point)
        for column in range(width):
            raw, start = squares[column % side], column // side * side
            if height < lanes:
                raw = self._shuffle(raw, "poison", lanes, range(start, start + height))
            step = offset(column, store.index.step(self._read_along))
            memory.write(store.buffer, memory.advance(store.buffer, target, step), raw, height)

    def _shuffle(self, a: str, b: str, lanes: int, picks: Sequence[int]) -> str:
        vector = f"<{lanes} x {self._element}>"
        mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"
        return self._routine.function.value(f"shufflevector {vector} {a}, {vector} {b}, {mask}")

    def _joined(self, parts: list[str], lanes: int) -> str:
        while len(parts) > 1:
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts, lanes = (
                [self._shuffle(a, b, lanes, range(2 * lanes)) for a, b in pairs],
                2 * lanes,
            )
        return parts[0]

    def _transposed(self, rows: list[str], lanes: int) -> dict[int, str]:
        """The columns, by number, of square blocks that lie side by side. Each round interleaves
        runs of twice the length."""
        side = len(rows)
        cheap = min(_SHUFFLE_BYTES // self._itemsize, side)
        columns = [list(range(lanes)) for _ in rows]  # that each lane of each row came from
        run = 1
        while run < side:
            segment = cheap if run < cheap else side
            for low in (k for k in range(side) if not k & run):
                pair, both = (rows[low], rows[low + run]), columns[low] + columns[low + run]
                for place, half in ((low, 0), (low + run, segment // 2)):
                    picks = [
                        which + start + half + offset + lane
                        for start in range(0, lanes, segment)
                        for offset in range(0, segment // 2, run)
                        for which in (0, lanes)
                        for lane in range(run)
                    ]
                    rows[place] = self._shuffle(*pair, lanes, picks)
                    columns[place] = [both[pick] for pick in picks]
            run *= 2
        return {own[0]: raw for own, raw in zip(columns, rows, strict=True)}
