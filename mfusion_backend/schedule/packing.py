"""Lays out a CPU's matrix product on chip: its results, and the packed copies of its factors.

Packing is an ordinary copy, so a factor may be any expression: a cast, a view, a padded window.
"""

from collections.abc import Callable, Sequence

import torch

from mfusion_backend.ir import sizes
from mfusion_backend.ir.sizes import Size
from mfusion_backend.schedule.algebra import Algebra
from mfusion_backend.schedule.dots import Shape, efficiency, loads_in, register_tile, run_of
from mfusion_backend.schedule.kernel import UNROLLED, Dot, Stage
from mfusion_backend.schedule.nodes import Axis, Buffer, Index, Node, Write
from mfusion_backend.schedule.phases import Nest
from mfusion_backend.schedule.target import Target

_PACKED_BYTES = 200 << 10  # of columns, which share the second-level cache with the results
_RUN = 384  # longer sums in registers would be less accurate than the library's
_EXACT_RUN = 256  # products of bytes, whose sum fp32 holds exactly
_FEW_COLUMNS = 64
_FEW_ROWS = 64
_IN_CACHE = 128 << 10  # elements
_MAX_DEPTH = 4096  # of a block
_LINE = 16  # elements

# Gives the stages of a nest with these tiles, and makes room for the buffer that it fills.
Copying = Callable[[Nest, dict[Axis, Size], Buffer], tuple[Stage, ...]]


def _padded(size: Size, unit: int) -> Size:
    return sizes.mul(sizes.ceil_div(size, unit), unit)


def _pitch(size: Size) -> Size:
    """An odd number of cache lines, so that rows fall in different sets."""
    pitch = _padded(size, _LINE)
    return pitch + _LINE * (pitch % (4 * _LINE) == 0) if isinstance(pitch, int) else pitch


def _index(axes: Sequence[Axis], strides: Sequence[Size]) -> Index:
    return Index.sum(zip(map(Index.of, axes), strides, strict=True))


class Packer:
    def __init__(
        self,
        shape: Shape,
        tiles: dict[Axis, Size],
        algebra: Algebra,
        target: Target,
        copying: Copying,
    ) -> None:
        self._shape = shape
        self._algebra = algebra
        self._target = target
        self._copying = copying
        self._tiles = {axis: tiles.get(axis, axis.extent) for axis in shape.axes}
        self._rows_each, self._vectors = register_tile(shape, algebra.hint, target)
        widths = self._lengths(shape.columns)
        self._columns = _index(shape.columns, sizes.dense_strides(widths))
        self._pitch = _pitch(sizes.product(widths))

    def _lengths(self, axes: Sequence[Axis]) -> tuple[Size, ...]:
        return tuple(self._tiles[axis] for axis in axes)

    def _matrix(self, axes: Sequence[Axis], lengths: Sequence[Size]) -> tuple[Size, Index]:
        """The size and the index of rows of columns."""
        rows = _index(axes, sizes.dense_strides(tuple(lengths)))
        size = sizes.product([*lengths, self._pitch])
        return size, Index.sum([(rows, self._pitch), (self._columns, 1)])

    def results(self, dtype: torch.dtype) -> tuple[Buffer, Index]:
        axes = (*self._shape.batch, *self._shape.rows)
        *outer, last = self._lengths(axes)
        size, index = self._matrix(axes, (*outer, _padded(last, self._rows_each)))
        return Buffer("tile", dtype, size), index

    def _block(self) -> Size:
        hint, (first, *inner) = self._algebra.hint, self._shape.depth
        most = _PACKED_BYTES // (max(hint(self._pitch), 1) * self._shape.dtype.itemsize)
        inner_size, length = sizes.product(axis.extent for axis in inner), self._tiles[first]
        if not isinstance(inner_size, int):  # solved for each call, to keep the buffer bounded
            count = sizes.FloorDiv(min(most, _MAX_DEPTH), sizes.Max(inner_size, 1))
            return sizes.Max(sizes.Min(count, length), 1)
        block = max(min(most, _MAX_DEPTH) // max(inner_size, 1), 1)
        if not isinstance(length, int):
            return max(min(block, _RUN) // _LINE * _LINE, 1)
        even = -(-length // -(-length * 7 // (8 * block)))
        return int(min(even if inner else _padded(even, _LINE), length))

    def _pack(
        self, factor: Node, buffer: Buffer, index: Index, axes: tuple[Axis, ...]
    ) -> tuple[Stage, ...]:
        write = Write(buffer, index, self._algebra.cast(factor, buffer.dtype), axes)
        return self._copying(Nest([write], axes, self._shape.axes), self._tiles, buffer)

    def _pack_rows(self, factor: Node) -> tuple[tuple[Stage, ...], Node]:
        """The stages, and the load that reads their copy. It keeps the factor's dense axis."""
        shape, row = self._shape, self._shape.rows[-1]
        depths = self._lengths(shape.depth)
        if shape.packs_across_rows:
            axes = (*shape.depth, row)
            strides, size = sizes.dense_strides(self._lengths(axes)), sizes.product(depths)
        else:
            axes, size = (row, *shape.depth), _pitch(sizes.product(depths))
            strides = (size, *sizes.dense_strides(depths))
        rows = Buffer("block", shape.dtype, sizes.mul(size, self._rows_each))
        index = _index(axes, strides)
        return self._pack(factor, rows, index, axes), self._algebra.load(rows, index)

    def _origin(self, factor: Node) -> Node | None:
        """With few rows, there is too little arithmetic to hide a block's fetching behind."""
        (*others, row), across = self._shape.rows, self._shape.columns[-1]
        if others or self._algebra.hint(row.extent) <= 2 * self._rows_each:
            return None
        while factor.op == "cast":
            factor = factor.args[0]
        if factor.op != "load" or factor.args or factor.attr.space != "input":
            return None
        along = run_of(factor, self._shape.depth)
        return factor if along is not None and 1 in (along, factor.address.step(across)) else None

    def _reads_columns_in_place(self, factor: Node) -> bool:
        """Few rows would not repay the packing of a matrix that stays in cache anyway."""
        shape, points, (column, *others) = self._shape, self._algebra.points, self._shape.columns
        lanes = self._target.vector_bytes // shape.dtype.itemsize
        return (
            factor.op == "load"
            and not (factor.args or factor.address.nodes() or others or shape.depth[1:])
            and (factor.attr.space, factor.dtype) == ("input", shape.dtype)
            and factor.address.step(column) == 1
            and sizes.exact_div(column.extent, lanes) is not None
            and sizes.exact_div(self._tiles[column], lanes) is not None
            and points(shape.rows) <= _FEW_ROWS
            and points((*shape.depth, column)) <= _IN_CACHE
        )

    def dot(self, product: Node) -> Dot:
        shape, block = self._shape, self._block()
        x, y = product.args[shape.row_factor], product.args[1 - shape.row_factor]
        self._tiles |= {shape.depth[0]: block, shape.rows[-1]: self._rows_each}
        depths = self._lengths(shape.depth)
        size, index = self._matrix(shape.depth, depths)
        pitch, panel, (*others, width) = self._pitch, None, self._lengths(shape.columns)
        looped = shape.depth
        if all(length == 1 for length in others):  # then it is read as one stream
            pitch = self._vectors * self._target.vector_bytes // shape.dtype.itemsize
            panel = Axis(1), sizes.product(depths)
            steps = (sizes.mul(n, pitch) for n in sizes.dense_strides(depths))
            index = _index((panel[0], *shape.depth, shape.columns[-1]), (panel[1], *steps, 1))
            size = sizes.mul(_padded(width, pitch), panel[1])
            self._tiles[shape.columns[-1]] = pitch
            if any(load.address.step(shape.columns[-1]) in (1, 2) for load in loads_in(y)):
                looped = looped[1:]  # each line of the factor is then read in one go
        packed = Buffer("block", shape.dtype, size)
        pack_columns: tuple[Stage, ...] = ()
        if in_place := self._reads_columns_in_place(y):
            pitch, panel = y.address.step(shape.depth[0]), None
        else:
            pack_columns = self._pack(y, packed, index, (*looped, *shape.columns))
        pack_rows: tuple[Stage, ...] = ()
        is_load = x.op == "load" and (x.attr.space == "input" or not shape.depth[1:])
        if not (shape.reads_rows_in_place and is_load):
            pack_rows, x = self._pack_rows(x)
        depth, run = sizes.product(depths), _RUN if shape.dtype == product.dtype else _EXACT_RUN
        return Dot(
            *(shape.batch, shape.rows, shape.columns, shape.leading, shape.depth),
            block=block,
            run=int(_padded(-(-depth // -(-depth // run)), UNROLLED))
            if isinstance(depth, int)
            else run,
            rows_each=self._rows_each,
            vectors=self._vectors,
            pack_columns=pack_columns,
            packed=packed,
            pitch=pitch,
            panel=panel,
            pack_rows=pack_rows,
            row_source=x,
            column_source=y if in_place else None,
            fetches_rows=x.attr.space == "input"
            and self._algebra.points(shape.columns) <= _FEW_COLUMNS,
            column_origin=None if in_place else self._origin(y),
            efficiency=efficiency(shape, self._algebra.hint, self._target),
        )
