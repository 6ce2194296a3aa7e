"""Finds the matrix products among reductions, and shapes them for a CPU's registers and caches."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from mfusion_backend.ir import sizes
from mfusion_backend.ir.sizes import Size
from mfusion_backend.schedule.algebra import Algebra
from mfusion_backend.schedule.nodes import Axis, Node, in_order, walk
from mfusion_backend.schedule.target import Target

FEWEST_ROWS = 3  # with fewer, a product is as quick as an ordinary reduction: memory bounds both
COLUMNS = 144  # in a tile, which are packed together
DEPTH = 256  # of a block of those
RESULTS = 96 << 10  # elements of a tile
_SMALL = 64 << 10  # elements of a matrix that stays in cache however it is walked
_NEAR = 256  # elements between the terms of a row, below which a block of rows stays in cache
_WAIT = 0.1  # cycles for each element that comes from beyond the second-level cache


def is_product(node: Node) -> bool:
    return node.op == "reduce" and node.args[0].op == "product" and len(node.args[0].args) == 2


def own_axes(product: Node) -> tuple[frozenset[Axis], frozenset[Axis]]:
    """For each factor, the axes of the result along which the other is constant."""
    a, b = product.args[0].args
    return (a.axes - b.axes) & product.axes, (b.axes - a.axes) & product.axes


def is_dot(node: Node) -> bool:
    """Whether it is a product that reuses both factors enough to be worth tiling."""
    if not is_product(node):
        return False
    counts = (sizes.product(axis.extent for axis in axes) for axes in own_axes(node))
    return all(not isinstance(count, int) or count >= FEWEST_ROWS for count in counts)


def factors(nodes: Iterable[Node]) -> Iterator[Node]:
    """All that the products among `nodes` are computed from."""
    return walk(arg for node in nodes if node.op == "product" for arg in node.args[:2])


def loads_in(factor: Node) -> list[Node]:
    return [node for node in walk([factor], lambda x: not x.is_binder) if node.op == "load"]


def run_of(load: Node, axes: Sequence[Axis]) -> Size | None:
    """The step along the last of `axes`, if the load walks them all as one."""
    step = load.address.step(axes[-1])
    strides = sizes.dense_strides(tuple(axis.extent for axis in axes))
    walks = (load.address.step(a) == sizes.mul(step, n) for a, n in zip(axes, strides, strict=True))
    return step if all(walks) and not load.address.nodes() else None


def integer_bits(factor: Node) -> int:
    is_widened = factor.op == "cast" and not factor.args[0].dtype.is_floating_point
    return 8 * (factor.args[0] if is_widened else factor).dtype.itemsize


@dataclass(frozen=True)
class Shape:
    """One factor's elements are broadcast, a few `rows` at a time. The other's are packed so that
    its `columns` lie along the vector lanes. Each group of axes has its outermost first."""

    row_factor: int  # its position in the product
    batch: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    columns: tuple[Axis, ...]
    leading: tuple[Axis, ...]  # the outer axes of a sum whose other axes already fill a block
    depth: tuple[Axis, ...]
    dtype: torch.dtype  # in which it multiplies
    reads_rows_in_place: bool
    packs_across_rows: bool  # otherwise along each

    @property
    def axes(self) -> tuple[Axis, ...]:
        return (*self.batch, *self.leading, *self.rows, *self.depth, *self.columns)


def shape_of(
    dot: Node,
    outer: Sequence[Axis],
    stored_along: set[Axis],
    held_along: Mapping[Node, Axis],
    on_chip: Collection[Node],
    algebra: Algebra,
    target: Target,
) -> Shape:
    """Takes the cheaper way round. The results are stored densely along `stored_along`, and those
    of earlier products lie along `held_along`. Factors among `on_chip` need no packing as rows."""
    pair, own, hint = dot.args[0].args, own_axes(dot), algebra.hint
    # fp32 sums of a run of such products are exact, and have the quicker instructions.
    is_small = dot.dtype == torch.int32 and max(map(integer_bits, pair)) == 8
    dtype = torch.float32 if is_small else dot.dtype

    def by_stride(axes: Iterable[Axis], *sources: Node) -> tuple[Axis, ...]:
        loads = [load for source in sources for load in loads_in(source)]
        steps = {a: abs(hint(n)) for x in reversed(loads) for a, n in x.address.axis_terms()}
        steps |= dict.fromkeys(held_along.values(), 0)
        return tuple(sorted(in_order(axes), key=lambda axis: -steps.get(axis, 1)))

    def copy_cycles(factor: Node, along: Axis) -> float:
        """For each element, where the copy is dense along this axis."""
        each = 1.5
        if earlier := [held_along[x] for x in walk([factor]) if x in held_along]:
            each = 1.5 if along in earlier else 5
        for load in loads_in(factor) if not earlier else ():
            step, is_guarded = abs(hint(load.address.step(along))), bool(load.args)
            dense = [hint(axis.extent) for axis, n in load.address.axis_terms() if n == 1]
            turning = 32 if dense and dense[0] < 8 else 5 if dense and not is_guarded else 16
            shuffling = (4 if is_guarded and step > 2 else 2) * step
            price = 1.5 if step < 2 else shuffling if step < 5 else turning
            each = max(each, price + 1.5 * is_guarded)
        length = max(hint(along.extent), 1)
        return (-(-length // target.lanes) * each + 2) / length

    def fits_a_block(axes: Sequence[Axis]) -> bool:
        """Blocks never cut these axes, so a second dynamic one would square a block's growth."""
        dynamic_count = sum(not isinstance(axis.extent, int) for axis in axes)
        is_tiled = any(axis in outer for axis in axes)
        return algebra.points(axes) <= DEPTH and dynamic_count < 2 and not is_tiled

    def candidate(side: int) -> tuple[float, Shape]:
        x, y = pair[side], pair[1 - side]
        summed, columns = by_stride(dot.bound, x, y), by_stride(own[1 - side], y)
        depth = next(summed[n:] for n in range(len(summed)) if fits_a_block(summed[n + 1 :]))
        leading = summed[: -len(depth)]
        height, width = (max(algebra.points(axes), 1) for axes in (own[side], columns))
        length = algebra.points(summed)
        step = run_of(x, depth) if x.op == "load" and not x.args and x.dtype == dtype else None
        in_place = step is not None and (abs(hint(step)) < _NEAR or height * length <= _SMALL)
        in_place |= x in on_chip and len(depth) == 1
        # Columns that no tile cuts are packed again for every few rows.
        packs = -(-height * COLUMNS // RESULTS) * (1 if columns[0] in outer else 4)
        sweeps = 1 if width <= 1.5 * COLUMNS else -(-width // COLUMNS)
        cycles = width * length * packs * (copy_cycles(y, columns[-1]) + _WAIT)
        rows = by_stride(own[side], x)
        # A few rows fill only part of each cache line.
        along, across = copy_cycles(x, depth[-1]), 3 * copy_cycles(x, rows[-1])
        if len(depth) > 2 and all(run_of(load, depth[-2:]) == 1 for load in loads_in(x)):
            spanned = min(algebra.points(depth[-2:]), target.lanes)  # channels of several taps
            along *= min(hint(depth[-1].extent) / max(spanned, 1), 1)
        packing = 0 if in_place else min(2 * along if along > 0.5 else along, across)
        cycles += height * length * sweeps * (_WAIT + packing)
        cycles += height * length * (-width % target.lanes) / (2 * target.lanes)
        cycles += height * width * (0 if columns[-1] in stored_along else 0.6)
        batch = in_order(dot.axes - own[0] - own[1])
        is_across = packing == across
        return cycles, Shape(side, batch, rows, columns, leading, depth, dtype, in_place, is_across)

    return min(candidate(0), candidate(1), key=lambda option: option[0])[1]


def register_tile(shape: Shape, hint: Callable[[Size], int], target: Target) -> tuple[int, int]:
    """The rows and the vectors of results that stay in registers."""
    if target.registers < 32:
        return 6, 2
    if target.lanes < 16:
        return 8, 3
    rows = max(hint(shape.rows[-1].extent), 1)
    tiles = [(8, 3), (6, 4)] if shape.reads_rows_in_place else [(6, 4), (8, 3)]
    if rows <= DEPTH and len(shape.depth) == 1 and shape.reads_rows_in_place:
        tiles.insert(0, (12, 2))  # packing the columns then counts, and narrow panels pack soonest
    padded = [rows + -rows % each for each, _ in tiles]
    return next(tile for tile, n in zip(tiles, padded, strict=True) if n <= 1.04 * min(padded))


def tile_columns(shape: Shape, algebra: Algebra, target: Target) -> int:
    """Whole register tiles. A shallow product takes twice as many, for the same packed bytes."""
    unit = register_tile(shape, algebra.hint, target)[1] * target.lanes
    is_shallow = algebra.points((*shape.leading, *shape.depth)) <= 3 * DEPTH // 4
    return COLUMNS // unit * unit * (2 if is_shallow else 1)


def efficiency(shape: Shape, hint: Callable[[Size], int], target: Target) -> float:
    """The share of the multiplications that are not on padding."""
    rows = max(hint(shape.rows[-1].extent), 1)
    columns = max(hint(sizes.product(axis.extent for axis in shape.columns)), 1)
    rows_each = register_tile(shape, hint, target)[0]
    return rows / (rows + -rows % rows_each) * columns / (columns + -columns % target.lanes)
