"""Solves the tile size of each outer axis from the bytes that a tile keeps live."""

from mfusion_backend.ir import sizes
from mfusion_backend.ir.sizes import Size
from mfusion_backend.schedule.algebra import Algebra
from mfusion_backend.schedule.dot_tiles import dot_tiles
from mfusion_backend.schedule.drafts import Drafter
from mfusion_backend.schedule.lanes import MOST_ROWS
from mfusion_backend.schedule.nodes import Axis
from mfusion_backend.schedule.phases import Nest
from mfusion_backend.schedule.target import Target
from mfusion_backend.schedule.vector_axis import Draft

VECTOR_MULTIPLE = 64  # tiles along a vector axis are whole vectors of any width up to this
_MIN_REPEATS = 16  # uses of a hoisted value for each time that a tile computes it
_MIN_GATHERED_REPEATS = 256  # the same for one that is read an element at a time
_WHOLE_ROW = 160
_MIN_RUN = 8  # rows combined in registers before an accumulator in memory is updated
_MAX_STRIP = 2048
_LEAST_STREAM = 512  # elements side by side, where a tile need not stay on chip
_MINOR = 16  # times fewer points


def choose_tiles(
    nest: Nest, drafter: Drafter, algebra: Algebra, target: Target
) -> dict[Axis, Size]:
    if shapes := [draft.dot for draft in drafter.drafts if draft.dot]:
        return dot_tiles(shapes, nest, algebra, target)
    tiles: dict[Axis, Size] = dict(_least_tiles(nest, drafter, algebra, target))
    rows = ([a for a in draft.axes if a not in tiles] for draft in drafter.drafts)
    row = sizes.product(axis.extent for axis in max(rows, key=algebra.points))
    budget = target.tile_bytes // _live_bytes_per_point(nest, drafter, algebra)
    vector_axes = {draft.axes[-1] for draft in _major(drafter, algebra)}
    grouped = {draft.spread.along for draft in drafter.drafts if draft.spread}
    for axis in reversed(nest.outer):
        taken = sizes.product([row, *(tile for other, tile in tiles.items() if other is not axis)])
        multiple = VECTOR_MULTIPLE if axis in vector_axes else MOST_ROWS if axis in grouped else 1
        tiles[axis] = _grow(axis.extent, tiles[axis], budget, taken, multiple)
        # A known tile makes the strides on chip known. It leaves no room to an outer axis.
        is_last = all(tiles[a] == a.extent for a in nest.outer[: nest.outer.index(axis)])
        tile = algebra.hint(tiles[axis])
        if is_last and isinstance(taken, int) and tile < algebra.hint(axis.extent):
            tiles[axis] = tile
    return tiles


def _major(drafter: Drafter, algebra: Algebra) -> list[Draft]:
    """The stages that take the time. Those that work on each row's results make do."""
    largest = max(algebra.points(draft.axes) for draft in drafter.drafts)
    return [d for d in drafter.drafts if d.axes and algebra.points(d.axes) * _MINOR > largest]


def _grow(extent: Size, least: int, budget: int, taken: Size, multiple: int) -> Size:
    if isinstance(extent, int) and extent <= least:
        return max(extent, 1)
    if not isinstance(taken, int):  # solved by the launcher, for each call's sizes
        room = sizes.FloorDiv(budget // multiple, sizes.Max(taken, 1)) * multiple
        return sizes.Min(sizes.Max(extent, 1), sizes.Max(room, least))
    tile = max(budget // max(taken, 1) // multiple * multiple, least)
    if not isinstance(extent, int):
        return tile if tile == 1 else sizes.Min(sizes.Max(extent, 1), tile)
    even = sizes.ceil_div(extent, sizes.ceil_div(extent, tile))
    return min(sizes.ceil_div(even, multiple) * multiple, extent)


def _least_tiles(nest: Nest, drafter: Drafter, algebra: Algebra, target: Target) -> dict[Axis, int]:
    least = dict.fromkeys(nest.outer, 1)

    def demand(axis: Axis, size: int) -> None:
        if axis in least:
            least[axis] = max(least[axis], min(size, axis.extent) if is_static(axis) else size)

    def is_static(axis: Axis) -> bool:
        return isinstance(axis.extent, int)

    def has_other_tasks(axis: Axis) -> bool:
        return algebra.points(frozenset(nest.outer) - {axis}) >= 4 * target.cores

    for spread in filter(None, (draft.spread for draft in drafter.drafts)):
        demand(spread.along, MOST_ROWS)
        for axis in spread.inner:
            demand(axis, axis.extent)
    is_one_pass = not any(draft.held for draft in _major(drafter, algebra))
    passes = sum(bool(draft.sequential) for draft in drafter.drafts)
    for draft in _major(drafter, algebra):
        vector = draft.axes[-1]
        demand(vector, VECTOR_MULTIPLE)
        if draft.is_transpose:
            for axis in draft.axes[-2:]:  # a ragged piece of a short row would cost a whole one
                is_short = is_static(axis) and axis.extent <= _WHOLE_ROW
                demand(axis, _WHOLE_ROW if is_short else VECTOR_MULTIPLE)
        elif draft.sequential and vector not in draft.sequential:
            for axis in draft.sequential:
                demand(axis, _MIN_RUN)
            if not any(
                node.op == "load" and vector in node.axes for node in drafter.own_nodes(draft)
            ):
                continue
            # Wide strips keep memory streaming, but a strip that is read again must stay on chip.
            sharing = 1 if nest.split or has_other_tasks(vector) else target.cores
            strip = min(algebra.hint(vector.extent) // sharing, _MAX_STRIP)
            if passes > 1 or any(not d.sequential and len(d.axes) > 1 for d in drafter.drafts):
                rows = algebra.points(draft.sequential - frozenset(nest.outer))
                strip = min(strip, target.on_chip_bytes // (8 * max(rows, 1)))
            demand(vector, sizes.ceil_div(strip, VECTOR_MULTIPLE) * VECTOR_MULTIPLE)
    for draft in _major(drafter, algebra):
        loads = (node.address for node in drafter.own_nodes(draft) if node.op == "load")
        for index in (*loads, *(write.index for write in draft.writes)):
            for axis, step in index.axis_terms():  # tiles should not share cache lines
                if step == 1 and index.axes() >= {*draft.axes} and has_other_tasks(axis):
                    demand(axis, _LEAST_STREAM if is_one_pass else target.lanes)
    for draft in drafter.drafts:
        repeats = [axis for axis in nest.outer if axis not in draft.axes]
        is_hoisted = (
            not draft.sequential and not draft.writes and 0 < len(repeats) < len(nest.outer)
        )
        if is_hoisted and algebra.points(frozenset(nest.order) - {*nest.outer, *draft.axes}) < 8:
            demand(repeats[-1], _MIN_REPEATS)
            loads = (node.address for node in drafter.own_nodes(draft) if node.op == "load")
            if draft.axes and any(index.step(draft.axes[-1]) not in (0, 1) for index in loads):
                wanted = _MIN_GATHERED_REPEATS
                for axis in reversed(repeats):
                    demand(axis, wanted)
                    wanted = -(-wanted // max(algebra.hint(axis.extent), 1))
    return least


def _live_bytes_per_point(nest: Nest, drafter: Drafter, algebra: Algebra) -> int:
    """Counts each buffer that is as large as the loops, once."""
    largest = max(algebra.points(draft.axes) for draft in drafter.drafts)
    live: dict[object, int] = {write.buffer: write.buffer.dtype.itemsize for write in nest.writes}
    for draft in drafter.drafts:
        for node in drafter.own_nodes(draft):
            if algebra.points(node.axes) == largest:
                if node.op == "load":
                    live[node.attr] = node.dtype.itemsize
                elif node in draft.held:
                    live[node] = node.dtype.itemsize
    return min(sum(live.values()), 64)
