"""Rules that simplify how elements are moved: index maps, reshapes, cats and gathers."""

from collections.abc import Sequence

from mfusion_backend.ir import maps, sizes
from mfusion_backend.ir.builder import follow
from mfusion_backend.ir.graph import Coordinate, Op, Value
from mfusion_backend.ir.primitives import ELEMENTWISE
from mfusion_backend.ir.sizes import Size
from mfusion_backend.passes.rewriting import uniform_value
from mfusion_backend.passes.simplifier import Rule, Simplifier

_MAX_PARTS = 64  # flattening a chain of n cats without a limit takes n * n steps

# Moved before a broadcast to an empty shape, a `require` would check elements that nothing reads.
_NEVER_FAILING = tuple(ELEMENTWISE - {"require"})


def _changes_only_unit_axes(index: Op) -> bool:
    (x,), shape = index.operands, index.result.shape
    return maps.followed_axes(index.attrs["map"], x.shape, shape) == maps.long_axes(shape)


def _simplify_index(emit: Simplifier, op: Op) -> Value | None:
    (x,), shape, map = op.operands, op.result.shape, op.attrs["map"]
    if inner := emit.producer(x, "index"):
        return emit(
            "index", *inner.operands, shape=shape, map=maps.compose(inner.attrs["map"], map)
        )
    if _changes_only_unit_axes(op):
        if shape == x.shape:
            return x
        if inner := emit.producer(x, "reshape"):
            return emit("reshape", *inner.operands, shape=shape)
    normal = maps.normalize(map, shape)
    return None if normal == map else emit("index", x, shape=shape, map=normal)


def _read_one_part(emit: Simplifier, op: Op) -> Value | None:
    cat = emit.producer(op.operands[0], "cat")
    if cat is None:
        return None
    axis, shape, map = cat.attrs["axis"], op.result.shape, op.attrs["map"]
    position = map[axis]
    for part in cat.operands:
        if maps.stays_within(position, shape, part.shape[axis]):
            return emit("index", part, shape=shape, map=(*map[:axis], position, *map[axis + 1 :]))
        position = Coordinate(position.terms, sizes.sub(position.offset, part.shape[axis]))
    return None


def _simplify_reshape(emit: Simplifier, op: Op) -> Value | None:
    (x,), shape = op.operands, op.result.shape
    if shape == x.shape:
        return x
    if inner := emit.producer(x, "reshape"):
        return emit("reshape", *inner.operands, shape=shape)
    if inner := emit.producer(x, "index"):
        if inner.operands[0].rank == 0:
            return emit.spread(inner.operands[0], op)
        if _changes_only_unit_axes(inner):
            return emit("reshape", *inner.operands, shape=shape)
    map = maps.unit_reshape(x.shape, shape)
    return None if map is None else emit("index", x, shape=shape, map=map)


def _simplify_cat(emit: Simplifier, op: Op) -> Value | None:
    axis = op.attrs["axis"]
    parts: list[Value] = []
    for operand in op.operands:
        for piece in _flatten_operand(emit, operand, axis, _MAX_PARTS - len(op.operands)):
            if piece.shape[axis] == 0:
                continue
            if parts and (joined := _join_slices(emit, parts[-1], piece, axis)):
                parts[-1] = joined
            else:
                parts.append(piece)
    if len(parts) <= 1:
        return (parts or op.operands)[0]
    return None if tuple(parts) == op.operands else emit("cat", *parts, axis=axis)


def _flatten_operand(emit: Simplifier, x: Value, axis: int, max_parts: int) -> Sequence[Value]:
    """The parts of `x` if it is a cat along `axis`, or a slice of one, and otherwise `x` itself.

    An assignment to a slice is a cat of two slices of the old value and the new part.
    """
    index = emit.producer(x, "index")
    cat = emit.producer(index.operands[0] if index else x, "cat")
    if cat is None or cat.attrs["axis"] != axis or len(cat.operands) > max_parts:
        return (x,)
    if index is None:
        return cat.operands
    shape, start = cat.result.shape, index.attrs["map"][axis].offset
    length = x.shape[axis]
    if x.shape != _replace_item(shape, axis, length):
        return (x,)
    if index.attrs["map"] != maps.normalize(_build_slice_map(x.rank, axis, start), x.shape):
        return (x,)
    ranges = []
    for part in cat.operands:
        end, extent = sizes.add(start, length), part.shape[axis]
        if not (sizes.at_most(end, 0) or sizes.at_most(extent, start)):
            if not (_are_ordered(start, 0) and _are_ordered(end, extent)):
                return (x,)
            first, last = sizes.maximum(start, 0), sizes.minimum(end, extent)
            if not sizes.at_most(first, last):
                return (x,)
            ranges.append((part, first, sizes.sub(last, first)))
        start = sizes.sub(start, extent)
    if sizes.simplify(sum(count for _, _, count in ranges)) != length:
        return (x,)
    return [
        part
        if count == part.shape[axis]
        else emit(
            "index",
            part,
            shape=_replace_item(shape, axis, count),
            map=_build_slice_map(x.rank, axis, first),
        )
        for part, first, count in ranges
    ]


def _are_ordered(a: Size, b: Size) -> bool:
    return sizes.at_most(a, b) or sizes.at_most(b, a)


def _replace_item[T](items: tuple[T, ...], index: int, item: T) -> tuple[T, ...]:
    return (*items[:index], item, *items[index + 1 :])


def _build_slice_map(rank: int, axis: int, start: Size) -> maps.IndexMap:
    return _replace_item(tuple(map(follow, range(rank))), axis, Coordinate(((axis, 1),), start))


def _join_slices(emit: Simplifier, a: Value, b: Value, axis: int) -> Value | None:
    """One `index` for `cat(a, b)`, if the map of `b` carries on where that of `a` stops."""
    first, second = emit.producer(a, "index"), emit.producer(b, "index")
    if first is None or second is None or first.operands != second.operands:
        return None
    joined = []
    for p, q in zip(first.attrs["map"], second.attrs["map"], strict=True):
        steps, later_steps = dict(p.terms), dict(q.terms)
        gap = sizes.sub(q.offset, p.offset)
        # A slice of one element has no step of its own.
        step: Size = gap if a.shape[axis] == 1 else steps.get(axis, 0)
        if gap != sizes.mul(step, a.shape[axis]):
            return None
        steps[axis] = step
        later_steps[axis] = step if b.shape[axis] == 1 else later_steps.get(axis, 0)
        if steps != later_steps:
            return None
        joined.append(Coordinate(tuple(sorted(steps.items())), p.offset))
    shape = (*a.shape[:axis], sizes.add(a.shape[axis], b.shape[axis]), *a.shape[axis + 1 :])
    return emit("index", *first.operands, shape=shape, map=tuple(joined))


def _unbroadcast_scalars(emit: Simplifier, op: Op) -> Value | None:
    """Pointwise ops take rank 0 operands as they are."""
    operands = tuple(_scalar_behind(emit, x) for x in op.operands)
    if operands == op.operands:
        return None
    return emit.spread(emit(op.name, *operands, **op.attrs), op)


def _scalar_behind(emit: Simplifier, x: Value) -> Value:
    index = x.op if uniform_value(x) is not None else emit.producer(x, "index")
    return index.operands[0] if index and x.rank and index.operands[0].rank == 0 else x


def _compute_before_broadcast(emit: Simplifier, op: Op) -> Value | None:
    indices = [emit.producer(x, "index") for x in op.operands if x.rank]
    layouts = {(index.operands[0].shape, index.attrs["map"]) for index in indices if index}
    if None in indices or len(layouts) != 1:
        return None
    (source, map), shape = layouts.pop(), op.result.shape
    if maps.followed_axes(map, source, shape) in (None, maps.long_axes(shape)):
        return None
    operands = [x.op.operands[0] if x.rank and x.op else x for x in op.operands]
    return emit("index", emit(op.name, *operands, **op.attrs), shape=shape, map=map)


def _gather_affine(emit: Simplifier, op: Op) -> Value | None:
    (x, *indices), shape = op.operands, op.result.shape
    if not all(index in emit.affine for index in indices):
        return None
    forms = (emit.affine[index] for index in indices)
    map = tuple(next(forms) if axis is None else follow(axis) for axis in op.attrs["axes"])
    if not all(maps.stays_within(c, shape, n) for c, n in zip(map, x.shape, strict=True)):
        return None
    return emit("index", x, shape=shape, map=map)


RULES: list[tuple[tuple[str, ...], Rule]] = [
    (("index",), _simplify_index),
    (("index",), _read_one_part),
    (("reshape",), _simplify_reshape),
    (("cat",), _simplify_cat),
    (("gather",), _gather_affine),
    (_NEVER_FAILING, _unbroadcast_scalars),
    (_NEVER_FAILING, _compute_before_broadcast),
]
