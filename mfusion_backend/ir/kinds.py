"""The fusion kind of a group of ops, derived from how its results index its operands.

Index maps are composed backwards, from each result and from each reduction's operand, until they
reach a *source*: a value from outside the group, or the result of another reduction. What the
composed maps look like decides the kind, so a matmul is recognised however it is spelled.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum

from mfusion_backend.ir import maps
from mfusion_backend.ir.builder import follow
from mfusion_backend.ir.graph import Coordinate, Op, Value
from mfusion_backend.ir.maps import IndexMap
from mfusion_backend.ir.primitives import ELEMENTWISE
from mfusion_backend.ir.sizes import Shape

_MAX_READS = 16  # of one value; a chain of stencils would double them at every step


class Kind(IntEnum):
    """From the easiest to fuse to the hardest. A group has the kind of its hardest part."""

    ELEMENTWISE = 0
    BROADCAST = 1
    INJECTIVE = 2
    REDUCE = 3
    OUT_FUSABLE = 4
    OPAQUE = 5

    def __str__(self) -> str:
        return self.name.lower().replace("_", "-")


@dataclass(frozen=True)
class _Read:
    """Where each iteration of a loop nest reads a value."""

    map: IndexMap | None  # None if it is not affine
    axes: frozenset[int]  # the loops that the place depends on


def kind_of(ops: Sequence[Op], results: Sequence[Value]) -> Kind:
    """The kind of computing `results` with `ops`, which are in the order of execution."""
    kinds = [_kind_of_result(ops, result) for result in results if _is_traceable(result.op)]
    for op in ops:
        if op.name == "reduce":
            kinds.append(_kind_of_reduction(ops, op))
        elif op.name == "contract":
            kinds.append(Kind.OUT_FUSABLE)
        elif op.name == "fused":
            body = op.attrs["body"]
            kinds.append(kind_of(body.ops, list(body.output_values())))
        elif not _is_traceable(op):
            return Kind.OPAQUE
    return max(kinds, default=Kind.ELEMENTWISE)


def _is_traceable(op: Op | None) -> bool:
    """False where an index map cannot say which elements a result's element depends on."""
    return op is None or op.name not in ("scan", "scatter", "update", "call", "fused")


def _kind_of_result(ops: Sequence[Op], result: Value) -> Kind:
    reads = list(_trace(ops, result))
    if _broadcasts_a_reduction(ops, reads, result.shape):
        return Kind.OUT_FUSABLE
    followed = [
        None if read.map is None else maps.followed_axes(read.map, source.shape, result.shape)
        for source, read in reads
        if source.op is None or source.op.name not in ("scalar", "iota") or source.op not in ops
    ]
    if None in followed:
        return Kind.INJECTIVE
    is_elementwise = not followed or maps.long_axes(result.shape) in followed
    return Kind.ELEMENTWISE if is_elementwise else Kind.BROADCAST


def _kind_of_reduction(ops: Sequence[Op], reduction: Op) -> Kind:
    (operand,) = reduction.operands
    loops = set(maps.long_axes(operand.shape))
    reduced = loops & set(reduction.attrs["axes"])
    kept = loops - reduced
    on_the_way: list[IndexMap] = []
    reads = list(_trace(ops, operand, on_the_way))
    # A contraction reads its operands again along result axes, and none of them spans the nest.
    rereads = any(read.axes & reduced and kept - read.axes for _, read in reads)
    contracts = rereads and not any(read.axes >= loops for _, read in reads)
    mixed = ({axis for axis, _ in coordinate.terms} for map in on_the_way for coordinate in map)
    slides = any(axes & reduced and axes & kept for axes in mixed)
    is_heavy = contracts or slides or _broadcasts_a_reduction(ops, reads, operand.shape)
    return Kind.OUT_FUSABLE if is_heavy else Kind.REDUCE


def _broadcasts_a_reduction(
    ops: Sequence[Op], reads: Sequence[tuple[Value, _Read]], shape: Shape
) -> bool:
    loops = set(maps.long_axes(shape))
    return any(
        source.op is not None and source.op.name == "reduce" and source.op in ops
        for source, read in reads
        if loops - read.axes
    )


def _trace(
    ops: Sequence[Op], start: Value, seen: list[IndexMap] | None = None
) -> Iterator[tuple[Value, _Read]]:
    """Each source of `start`, and how it is read. `seen` collects the affine maps on the way."""
    own = maps.normalize(tuple(map(follow, range(start.rank))), start.shape)
    pending: dict[Value, set[_Read]] = defaultdict(set, {start: {_affine(own)}})
    for op in reversed(ops):
        is_source = op.name in ("reduce", "contract") or not op.operands or not _is_traceable(op)
        if is_source or op.result not in pending:
            continue
        reads = pending.pop(op.result)
        if len(reads) > _MAX_READS:
            reads = {_Read(None, frozenset().union(*(read.axes for read in reads)))}
        for position, operand in enumerate(op.operands):
            step = _operand_map(op, position)
            through = {_follow(step, read) for read in reads}
            pending[operand] |= through
            if seen is not None:
                seen += (read.map for read in through if read.map)
    return ((source, read) for source, reads in pending.items() for read in reads)


def _affine(map: IndexMap) -> _Read:
    return _Read(map, frozenset(axis for coordinate in map for axis, _ in coordinate.terms))


def _follow(step: IndexMap | None, read: _Read) -> _Read:
    if step is not None and not any(coordinate.terms for coordinate in step):
        return _affine(step)
    if step is None or read.map is None:
        return _Read(None, read.axes)
    return _affine(maps.compose(step, read.map))


def _operand_map(op: Op, position: int) -> IndexMap | None:
    """The map from the result's index to an operand's; None if it is not affine."""
    operand, result = op.operands[position], op.result
    if op.name == "index":
        return maps.normalize(op.attrs["map"], result.shape)
    if op.name == "view":
        return _view_map(op)
    if op.name in ELEMENTWISE and operand.rank == 0:
        return ()
    if op.name == "gather" and position == 0:
        return None
    return maps.unit_reshape(operand.shape, result.shape)


def _view_map(op: Op) -> IndexMap | None:
    """The map of a view that only permutes and expands its base."""
    base, view = op.operands[0], op.result
    walks = {(view.shape[a], view.strides[a]): a for a in maps.long_axes(view.shape)}
    walks = {walk: axis for walk, axis in walks.items() if walk[1] != 0}
    wanted = [(base.shape[a], base.strides[a]) for a in maps.long_axes(base.shape)]
    if op.attrs["offset"] != 0 or set(wanted) != set(walks):
        return None
    return tuple(
        Coordinate() if extent == 1 else follow(walks[extent, stride])
        for extent, stride in zip(base.shape, base.strides, strict=True)
    )
