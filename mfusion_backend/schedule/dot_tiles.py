"""Solves a CPU's tiles for a section with matrix products."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from mfusion_backend.ir.sizes import Size
from mfusion_backend.schedule.algebra import Algebra
from mfusion_backend.schedule.dots import DEPTH, RESULTS, Shape, register_tile, tile_columns
from mfusion_backend.schedule.nodes import Axis
from mfusion_backend.schedule.phases import Nest
from mfusion_backend.schedule.target import Target

_LEAST_VARYING = 48  # a tile of an axis whose length may grow far beyond its hint


def dot_tiles(
    shapes: Sequence[Shape], nest: Nest, algebra: Algebra, target: Target
) -> dict[Axis, Size]:
    """Tiles that reuse each packed column for many rows, and give the cores equal shares."""
    fixed = _split_depth(shapes, nest, algebra)
    if fixed and nest.split:
        target = replace(target, cores=-(-target.cores // nest.split[1].extent))
    solver = _Solver(shapes[0], [a for a in nest.outer if a not in fixed], fixed, algebra, target)
    width = solver.fill(shapes[0].columns, tile_columns(shapes[0], algebra, target), slack=1.5)
    # The results of several products are read together, and should then still be in cache.
    results = RESULTS if len(shapes) == 1 else RESULTS // (2 * len(shapes))
    solver.fill(shapes[0].rows, results // width, slack=1.25)
    solver.even_out()
    return dict(solver.tiles | fixed)


def _split_depth(shapes: Sequence[Shape], nest: Nest, algebra: Algebra) -> dict[Axis, int]:
    """The tile of a split axis that some product sums over: about one block."""
    for shape in shapes:
        summed = (*shape.leading, *shape.depth)
        if nest.split and (axis := nest.split[0]) in summed:
            tile = max(DEPTH // max(algebra.points(summed[summed.index(axis) + 1 :]), 1), 1)
            if not isinstance(axis.extent, int):
                return {axis: tile}
            parts = nest.split[1].extent
            even = -(-axis.extent // (parts * -(-axis.extent // (parts * tile))))
            return {axis: min(even + -even % 16 * (tile >= 64), axis.extent)}
    return {}


class _Solver:
    def __init__(
        self,
        shape: Shape,
        outer: Sequence[Axis],
        fixed: Mapping[Axis, int],
        algebra: Algebra,
        target: Target,
    ) -> None:
        self._fixed = fixed
        self._shape = shape
        self._algebra = algebra
        self._cores = target.cores
        # A core takes consecutive tiles. With the columns last, all share their ragged ends.
        self.tiles = dict.fromkeys(sorted(outer, key=lambda axis: axis in shape.columns), 1)
        rows_each, vectors = register_tile(shape, algebra.hint, target)
        self._units = {shape.rows[-1]: rows_each, shape.columns[-1]: vectors * target.lanes}

    def _extent(self, axis: Axis) -> int:
        return self._fixed.get(axis) or max(self._algebra.hint(axis.extent), 1)

    def _cut(self, axis: Axis, parts: int) -> int:
        unit = self._units.get(axis, 1)
        return min(-(-self._extent(axis) // (parts * unit)) * unit, self._extent(axis))

    def fill(self, axes: Sequence[Axis], budget: int, slack: float) -> int:
        """Grows these axes from the innermost on, and returns the points that they then take."""
        taken = math.prod(self._extent(axis) for axis in axes if axis not in self.tiles)
        free = [axis for axis in axes if axis in self.tiles]
        for axis in reversed(free):
            room, extent = max(budget // taken, 1), self._extent(axis)
            tile = self._cut(axis, 1 if extent <= slack * room else -(-extent // room))
            if axis is free[0] and not isinstance(axis.extent, int) and extent < room:
                unit = self._units.get(axis, 1)
                tile = max(room // unit, 1) * unit
            self.tiles[axis] = tile
            taken *= tile
            if tile < extent:
                break
        return taken

    def _time(self) -> int:
        """Of the busiest core. Packing costs each tile as much as some more rows would."""
        tasks = math.prod(-(-self._extent(axis) // tile) for axis, tile in self.tiles.items())
        rows, columns = (
            math.prod(min(self.tiles.get(a, self._extent(a)), self._extent(a)) for a in axes)
            for axes in (self._shape.rows, self._shape.columns)
        )
        return -(-tasks // self._cores) * (rows + 8) * (columns + 4)

    def even_out(self) -> None:
        tiles = self.tiles
        for axis in filter(tiles.__contains__, (*self._shape.rows, *self._shape.columns)):
            least = 1 if isinstance(axis.extent, int) else min(_LEAST_VARYING, tiles[axis])
            fewest = -(-self._extent(axis) // tiles[axis])
            options: dict[int, float] = {tiles[axis]: self._time()}
            for more in range(1, self._cores + 1):
                tiles[axis] = max(self._cut(axis, fewest + more), least)
                options.setdefault(tiles[axis], self._time() * (1 + 0.002 * more))
            tiles[axis] = min(options, key=options.__getitem__)
