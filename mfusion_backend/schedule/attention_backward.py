"""Schedules attention's gradients in tiles of scores, which are recomputed and never stored.

Each gradient is a matmul whose left operand is computed from the scores. The query gradient sums
over keys, and the key and value gradients sum over queries.

A CPU computes each tile of scores once for all three. A task iterates over tiles of queries, and
for each over tiles of keys. It accumulates the query gradient on chip, and the others in memory.
A target whose tasks cannot accumulate in memory gives each gradient a loop nest of its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from mfusion_backend.ir import sizes
from mfusion_backend.ir.sizes import Size
from mfusion_backend.schedule.affine import lower_multiply_adds
from mfusion_backend.schedule.algebra import Algebra, Rewrite
from mfusion_backend.schedule.dots import is_dot, is_product
from mfusion_backend.schedule.kernel import Section, Split
from mfusion_backend.schedule.nodes import (
    Axis,
    Buffer,
    Index,
    Node,
    Write,
    in_order,
    nodes_of,
    walk,
)
from mfusion_backend.schedule.phases import Nest
from mfusion_backend.schedule.sections import build_tiled_section
from mfusion_backend.schedule.streaming import find_causal_reach
from mfusion_backend.schedule.target import Target

# Multiples of every register tile's rows and columns. Four tiles of scores fit a 512 KiB cache.
_QUERY_TILE = 192
_KEY_TILE = 96
_MIN_QUERY_TILE = 48


@dataclass(frozen=True)
class _Gradient:
    write: Write
    matmul: Node
    exponent: Node  # of the probabilities: the scores minus each query's log-sum-exp

    @property
    def weights(self) -> Node:
        """The probabilities or the gradient of the scores."""
        return self.matmul.args[0].args[0]

    @property
    def sums_over_keys(self) -> bool:
        return self.matmul.bound[-1] not in self.exponent.args[1].axes

    @property
    def score_axes(self) -> tuple[Axis, ...]:
        """Batch axes, then the heads that share a key if there are several, queries and keys."""
        kept, summed = in_order(self.weights.axes & self.matmul.axes), self.matmul.bound
        return (*kept, *summed) if self.sums_over_keys else (*kept[:-1], *summed, kept[-1])


@dataclass(frozen=True)
class TiledBackward:
    initial_writes: list[Write]  # zero the accumulators, in an earlier phase
    section: Section
    final_writes: list[Write]  # sum and round the accumulators, in a later phase
    workspaces: list[Buffer]


def tile_backward(
    writes: Sequence[Write], algebra: Algebra, target: Target
) -> TiledBackward | None:
    """None unless each of `writes` is one gradient of the same attention."""
    gradients = _unify_axes(writes, algebra)
    if gradients is None:
        return None
    *batch, queries, keys = gradients[0].score_axes
    by_key = [x for x in gradients if not x.sums_over_keys]
    # Heads that share a key add to the same gradient, so one task takes them all.
    sharing = [a for a in batch if any(a in x.matmul.bound for x in by_key)]
    batch = [axis for axis in batch if axis not in sharing]
    outer = (*batch, queries, keys)
    reaches = {find_causal_reach(x.exponent.args[0], keys, outer) for x in gradients}
    reach = reaches.pop() if len(reaches) == 1 else None

    queries_per_core = algebra.points([*batch, queries]) // target.cores
    query_tile = min(_QUERY_TILE // algebra.points(sharing), queries_per_core + _MIN_QUERY_TILE - 1)
    query_tile = max(query_tile // _MIN_QUERY_TILE, 1) * _MIN_QUERY_TILE
    tiles: dict[Axis, Size] = dict.fromkeys(batch, 1)
    tiles[queries] = _choose_tile(queries.extent, query_tile)
    tiles[keys] = _choose_tile(keys.extent, _KEY_TILE)
    tile_count = sizes.ceil_div(queries.extent, tiles[queries])
    parts = Axis(_count_parts(sizes.product(a.extent for a in batch), tile_count, target))

    tiled = [x.write for x in gradients if x.sums_over_keys]
    initial, final, workspaces = [], [], []
    for gradient in by_key:
        write, dtype = gradient.write, gradient.matmul.dtype
        if tile_count == 1 and reach is None:
            tiled.append(write)
            continue
        accumulator, index, axes = write.buffer, write.index, write.axes
        if parts.extent != 1 or write.buffer.dtype != dtype:
            axes = write.axes if parts.extent == 1 else (parts, *write.axes)
            accumulator = Buffer("workspace", dtype, sizes.product(a.extent for a in axes))
            index = Index.dense(axes)
            workspaces.append(accumulator)
            total = algebra.load(accumulator, index)
            total = total if parts.extent == 1 else algebra.reduce("add", [parts], total)
            final.append(Rewrite(algebra, nodes={gradient.matmul: total}.get).write(write))
        initial.append(Write(accumulator, index, algebra.const(0.0, dtype), axes))
        updated = algebra.apply("add", algebra.load(accumulator, index), gradient.matmul)
        tiled.append(Write(accumulator, index, updated, write.axes))

    features = (a for x in gradients for node in walk([x.matmul]) for a in in_order(node.axes))
    order = tuple(dict.fromkeys((*batch, *sharing, queries, keys, *features)))
    weights = tuple(dict.fromkeys(x.weights for x in gradients))
    nest = Nest(tiled, order, outer, (keys, Axis(1)), shared_values=weights)
    section = build_tiled_section(nest, tiles, algebra, target)
    assert section.split is not None
    section = replace(
        section,
        split=replace(section.split, reach=reach),
        outer_split=Split(queries, parts, ()) if by_key else None,
    )
    return TiledBackward(initial, section, final, workspaces)


def _choose_tile(extent: Size, preferred: int) -> int:
    """Equal tiles of a static axis, in whole vectors."""
    if not isinstance(extent, int):
        return preferred
    tile_count = max(round(extent / preferred), 1)
    return int(min(sizes.ceil_div(extent, 16 * tile_count) * 16, extent))


def _count_parts(matrix_count: Size, tile_count: Size, target: Target) -> Size:
    """The tasks for each matrix of scores, each with its own accumulators. It is solved from each
    call's sizes, so those exceed the gradients by at most two matrices' for each core."""
    if isinstance(matrix_count, int):
        is_balanced = matrix_count % target.cores == 0
        parts = 1 if is_balanced else sizes.ceil_div(2 * target.cores, matrix_count)
    else:
        parts = sizes.FloorDiv(matrix_count + target.cores - 1, sizes.Max(matrix_count, 1))
    return 1 if 1 in (parts, tile_count) else sizes.minimum(parts, tile_count)


def _unify_axes(writes: Sequence[Write], algebra: Algebra) -> list[_Gradient] | None:
    """Renames the axes of `writes`, so that all of them have the same node for the scores."""
    found = [_match_gradient(lower_multiply_adds(x, nodes_of([x]), algebra)) for x in writes]
    gradients = [x for x in found if x is not None]
    if not gradients or len(gradients) != len(writes):
        return None
    reference, result = gradients[0].score_axes, []
    depths: dict[Size, Axis] = {}
    for gradient in gradients:
        # Corresponding extents are equal, but may be different symbols that a guard equates.
        if len(gradient.score_axes) != len(reference):
            return None
        renamed = dict(zip(gradient.score_axes, reference, strict=True))
        for axis in (a for x in walk([gradient.weights]) if is_product(x) for a in x.bound):
            renamed[axis] = depths.setdefault(axis.extent, axis)
        rewrite = Rewrite(algebra, {old: Index.of(new) for old, new in renamed.items()})
        nodes = map(rewrite.node, (gradient.matmul, gradient.exponent))
        result.append(_Gradient(rewrite.write(gradient.write), *nodes))
    return result


def _match_gradient(write: Write) -> _Gradient | None:
    matmul = write.value.args[0] if write.value.op == "cast" else write.value
    if write.combine or not is_dot(matmul) or matmul.axes != frozenset(write.axes):
        return None
    weights = matmul.args[0].args[0]
    factors = walk([weights], lambda node: node.op == "mul")
    exponent = next((x.args[0] for x in factors if x.op == "exp" and x.axes == weights.axes), None)
    if exponent is None or exponent.op != "sub" or not weights.axes.issuperset(matmul.bound):
        return None
    return _Gradient(write, matmul, exponent)
