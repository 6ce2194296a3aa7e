"""A matrix product: blocks of packed columns stay in cache, and tiles of results in registers."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from mfusion_backend.codegen.cpu.context import Integer, Point, Routine
from mfusion_backend.codegen.cpu.elements import Elements
from mfusion_backend.codegen.cpu.loops import Extent, extents_of
from mfusion_backend.codegen.cpu.vectors import Vec
from mfusion_backend.ir import sizes
from mfusion_backend.schedule.kernel import UNROLLED, Dot, Stage
from mfusion_backend.schedule.nodes import Axis, Buffer
from mfusion_backend.schedule.target import CACHE_LINE

_SKEW = 64  # elements; rows 4 KiB apart would otherwise all compete for one set of the cache

WriteStages = Callable[[Routine, Sequence[Stage], Point, dict[Axis, Extent]], None]


class DotWriter:
    def __init__(
        self, routine: Routine, stage: Stage, extents: dict[Axis, Extent], write_stages: WriteStages
    ) -> None:
        assert stage.dot is not None
        self._routine = routine
        self._function = routine.function
        self._vectors = routine.vectors
        self._memory = Elements(routine, stage).memory  # which also notes where NaNs come from
        self._write_stages = write_stages
        self._dot: Dot = stage.dot
        (self._result,) = stage.reductions
        self._dtype = self._dot.packed.dtype
        self._lanes = routine.module.isa.vector_bytes // self._dtype.itemsize
        self._extents = extents_of(routine, stage, extents)

    def _count(self, axis: Axis) -> Integer:
        return self._extents[axis].count

    def _sum(self, *terms: Integer) -> Integer:
        total: Integer = 0
        for term in terms:
            total = self._routine.integer("add", total, term)
        return total

    def _times(self, a: Integer, b: Integer) -> Integer:
        return self._routine.integer("mul", a, b)

    def _block(self, axis: Axis, start: Integer, length: sizes.Size) -> Extent:
        routine, whole = self._routine, self._extents[axis]
        if not isinstance(length, int):
            remaining = routine.integer("sub", whole.count, start)
            return Extent(routine.least(routine.size(length), remaining), length, None)
        if isinstance(whole.tile, int) and whole.tile <= length:
            return whole
        if isinstance(whole.count, int) and whole.count % length == 0:
            return Extent(length, length, whole.count)
        count = routine.least(length, routine.integer("sub", whole.count, start))
        return Extent(count, length, whole.count if isinstance(whole.count, int) else None)

    def _each(self, axes: Sequence[Axis], point: Point, body: Callable[[Point], None]) -> None:
        if not axes:
            return body(point)
        if (count := self._count(axes[0])) == 1:
            return self._each(axes[1:], point.at(axes[0], 0), body)
        with self._function.loop(0, count) as position:
            self._each(axes[1:], point.at(axes[0], position), body)

    def write(self, point: Point) -> None:
        dot = self._dot
        ends = (self._routine.integer("sub", self._count(axis), 1) for axis in dot.columns)
        steps = (self._routine.size(self._result.index.step(axis)) for axis in dot.columns)
        self._width = self._routine.most(self._sum(1, *map(self._times, ends, steps)), 1)
        self._each((*dot.batch, *dot.leading), point, self._matrix)

    def _matrix(self, point: Point) -> None:
        dot, routine = self._dot, self._routine
        first, *inner = dot.depth
        # An empty product still runs once, to store its zeros.
        end = routine.most(self._count(first), 1)
        with self._function.loop(0, end, routine.size(dot.block)) as start:
            block = self._block(first, start, dot.block)
            depth = self._times(block.count, routine.size(sizes.product(a.extent for a in inner)))
            point, extents = replace(point, blocks={first: start}), self._extents | {first: block}
            if (source := dot.column_source) is None:
                self._clear_padding(depth)
                self._pack_columns(point, extents)
                self._columns = routine.pointer(dot.packed)
            else:
                self._columns = self._memory.address(source.attr, source.address, point)
            self._each(dot.rows[:-1], point, lambda at: self._rows(at, extents, start, depth))

    def _pack_columns(self, point: Point, extents: dict[Axis, Extent]) -> None:
        dot, axis = self._dot, self._dot.columns[-1]
        if dot.panel is None:
            return self._write_stages(self._routine, dot.pack_columns, point, extents)
        width = dot.vectors * self._lanes
        start = dot.panel[0]

        def each_panel(line: Point) -> None:
            with self._function.loop(0, self._count(axis), width) as first:
                at = replace(line, blocks=line.blocks | {axis: first}).at(start, first)
                block = {axis: self._block(axis, first, width)}
                self._write_stages(self._routine, dot.pack_columns, at, extents | block)

        if dot.depth[0] in dot.pack_columns[-1].axes:
            return each_panel(point)
        with self._function.loop(0, extents[dot.depth[0]].count) as k:
            each_panel(point.at(dot.depth[0], k))

    def _panel(self, column: Integer) -> Integer:
        """Where the packed columns of the register tile that starts at `column` lie."""
        panel = self._dot.panel
        return self._times(column, self._routine.size(panel[1]) if panel else 1)

    def _clear_padding(self, depth: Integer) -> None:
        """Stale bits there could be subnormal, which some processors multiply slowly."""
        dot, lanes, width = self._dot, self._lanes, self._width
        if isinstance(width, int) and width % lanes == 0:
            return
        routine, zero = self._routine, self._vectors.constant(0, self._dtype, lanes)
        last = self._times(routine.integer("udiv", routine.integer("sub", width, 1), lanes), lanes)
        within = routine.integer("urem", last, dot.vectors * lanes)
        last = self._sum(self._panel(routine.integer("sub", last, within)), within)
        with self._function.loop(0, depth) as k:
            offset = self._sum(self._times(k, routine.size(dot.pitch)), last)
            address = self._memory.advance(dot.packed, routine.pointer(dot.packed), offset)
            self._memory.write(dot.packed, address, zero.ref, lanes)

    def _rows(
        self, point: Point, extents: dict[Axis, Extent], start: Integer, depth: Integer
    ) -> None:
        dot, routine, function, memory = self._dot, self._routine, self._function, self._memory
        axis, source = dot.rows[-1], dot.row_source
        with function.loop(0, self._count(axis), dot.rows_each) as first:
            block = self._block(axis, first, dot.rows_each)
            at = replace(point, blocks=point.blocks | {axis: first})
            self._write_stages(routine, dot.pack_rows, at, extents | {axis: block})
            origin, step = (
                memory.address(source.attr, source.address, at),
                source.address.step(axis),
            )
            # Past the last row, that row is computed again, into the results' padding.
            last = routine.integer("sub", block.count, 1)
            rows = [
                memory.advance(
                    source.attr, origin, self._times(routine.least(n, last), routine.size(step))
                )
                for n in range(dot.rows_each)
            ]
            results = memory.address(self._result.buffer, self._result.index, at)

            passed = (point.positions[axis] for axis in dot.leading)
            earlier = self._sum(start, *passed, int(self._result.accumulates))

            def tile(column: Integer, vectors: int) -> None:
                self._fetch_next_columns(at, column, vectors * self._lanes, depth)
                self._register_tile(rows, results, column, vectors, earlier, depth)

            self._across(tile)

    def _across(self, tile: Callable[[Integer, int], None]) -> None:
        routine, lanes, most = self._routine, self._lanes, self._dot.vectors
        count = self._parts(self._width, lanes)
        left = routine.integer("urem", count, most)
        end = self._times(routine.integer("sub", count, left), lanes)
        if end != 0:
            with self._function.loop(0, end, most * lanes) as column:
                tile(column, most)
        for vectors in range(1, most):
            if isinstance(left, str):
                with self._function.when(self._function.value(f"icmp eq i64 {left}, {vectors}")):
                    tile(end, vectors)
            elif left == vectors:
                tile(end, vectors)

    def _fetch_next_rows(self, origin: str, k: Integer) -> None:
        """With few columns, the rows' arrival bounds the speed. Even steps ask for one each."""
        dot, source, routine = self._dot, self._dot.row_source, self._routine
        if dot.fetches_rows and source.address.step(dot.depth[-1]) == 1:
            turn = routine.integer("urem", routine.integer("udiv", k, 2), 8)
            row = routine.least(turn, dot.rows_each - 1)
            step = routine.size(source.address.step(dot.rows[-1]))
            offset = self._sum(self._times(self._sum(row, dot.rows_each), step), k, _SKEW)
            self._memory.prefetch(source.attr, origin, offset)

    def _fetch_next_columns(
        self, point: Point, column: Integer, count: int, depth: Integer
    ) -> None:
        """Each register tile asks for its share of the next block."""
        dot, routine, load = self._dot, self._routine, self._dot.column_origin
        if load is None:
            return
        row, across, first_axis = dot.rows[-1], dot.columns[-1], dot.depth[0]
        share = self._parts(depth, self._parts(self._count(row), dot.rows_each))
        first = self._times(routine.integer("udiv", point.blocks[row], dot.rows_each), share)
        # After the last block comes the first of the next tile.
        following = self._sum(point.blocks[first_axis], routine.size(dot.block))
        whole = routine.most(self._count(first_axis), 1)
        is_last = routine.least(routine.integer("udiv", following, whole), 1)
        following = self._times(following, routine.integer("sub", 1, is_last))
        column = self._sum(column, self._times(is_last, self._count(across)))
        ahead = replace(point, blocks={first_axis: following}).at(across, column)
        origin = self._memory.address(load.attr, load.address, ahead)
        line = CACHE_LINE // load.dtype.itemsize
        along, step = (routine.size(load.address.step(a)) for a in (dot.depth[-1], across))
        with self._function.loop(first, self._sum(first, share), line if along == 1 else 1) as k:
            for n in range(0, count, line if step == 1 else 1):
                offset = self._sum(self._times(k, along), self._times(n, step))
                self._memory.prefetch(load.attr, origin, offset)

    def _parts(self, whole: Integer, each: Integer) -> Integer:
        each = self._routine.most(each, 1)
        return self._routine.integer("udiv", self._sum(whole, each, -1), each)

    def _register_tile(
        self,
        rows: list[str],
        results: str,
        column: Integer,
        vectors: int,
        earlier: Integer,
        depth: Integer,
    ) -> None:
        """`earlier` is zero unless the results already hold part of the sums."""
        dot, routine, function, memory = self._dot, self._routine, self._function, self._memory
        lanes, dtype, source = self._lanes, self._dtype, dot.row_source
        zero = self._vectors.constant(0, dtype, lanes)
        slots = [[function.variable(zero.type) for _ in range(vectors)] for _ in rows]
        columns = memory.advance(dot.packed, self._columns, self._panel(column))
        step = routine.size(source.address.step(dot.depth[-1]))

        def add_term(k: Integer) -> None:
            line, along = self._times(k, routine.size(dot.pitch)), self._times(k, step)
            packed = [
                self._load(dot.packed, columns, self._sum(line, n * lanes), lanes)
                for n in range(vectors)
            ]
            for address, row in zip(rows, slots, strict=True):
                x = self._vectors.broadcast(self._load(source.attr, address, along, 1), lanes)
                for y, slot in zip(packed, row, strict=True):
                    total = self._multiply_add(x, y, self._read(slot))
                    function.do(f"store {total.typed}, ptr {slot}")

        with function.loop(0, routine.most(depth, 1), dot.run) as first:
            for slot in (slot for row in slots for slot in row):
                function.do(f"store {zero.typed}, ptr {slot}")
            end, rest = routine.least(self._sum(first, dot.run), depth), first
            if vectors == dot.vectors:
                rest = function.value(f"and i64 {end}, {-UNROLLED}")
                with function.loop(first, rest, UNROLLED) as k:
                    for n in range(UNROLLED):
                        if n % 2 == 0:
                            self._fetch_next_rows(rows[0], self._sum(k, n))
                        add_term(self._sum(k, n))
            if rest is first or not isinstance(depth, int) or depth % UNROLLED:
                with function.loop(rest, end) as k:
                    add_term(k)
            self._add_to_results(
                slots, results, column, routine.is_less(0, self._sum(earlier, first))
            )

    def _add_to_results(
        self, slots: list[list[str]], results: str, column: Integer, has_earlier: str
    ) -> None:
        buffer, lanes, vectors = self._result.buffer, self._lanes, self._vectors
        pitch = self._routine.size(self._result.index.step(self._dot.rows[-1]))
        places = {
            slot: self._sum(self._times(r, pitch), column, n * lanes)
            for r, row in enumerate(slots)
            for n, slot in enumerate(row)
        }

        def store(adds: bool) -> None:
            for slot, offset in places.items():
                total = vectors.cast(self._read(slot), buffer.dtype)
                if adds:
                    total = vectors.apply("add", self._load(buffer, results, offset, lanes), total)
                address = self._memory.advance(buffer, results, offset)
                self._memory.write(buffer, address, total.ref, lanes)

        with self._function.when(has_earlier):
            store(adds=True)
        with self._function.when(self._function.value(f"xor i1 {has_earlier}, true")):
            store(adds=False)

    def _multiply_add(self, x: Vec, y: Vec, total: Vec) -> Vec:
        apply = self._vectors.apply
        if self._dtype.is_floating_point and self._routine.module.isa.has_fma:
            return apply("fma", x, y, total)
        return apply("add", apply("mul", x, y), total)

    def _read(self, slot: str) -> Vec:
        type = Vec("", self._dtype, self._lanes).type
        return Vec(self._function.value(f"load {type}, ptr {slot}"), self._dtype, self._lanes)

    def _load(self, buffer: Buffer, base: str, offset: Integer, lanes: int) -> Vec:
        address = self._memory.advance(buffer, base, offset)
        return Vec(self._memory.read(buffer, address, lanes), buffer.dtype, lanes)
