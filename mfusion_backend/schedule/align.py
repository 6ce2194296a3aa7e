"""Puts writes that touch the same memory on the same axes, so that they share loops and values.

Each write and each reduction starts with axes of its own. Giving two axes one name is always
right if they have the same extent and no loop nest holds both, so the choice is only about speed:
axes that walk one buffer with one stride are the ones to join. After that, expressions that were
computed twice are the same node.
"""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from mfusion_backend.ir import sizes
from mfusion_backend.ir.sizes import Size
from mfusion_backend.schedule.affine import can_split, cut_axis, scan_axes, split_axis
from mfusion_backend.schedule.algebra import Algebra, Rewrite
from mfusion_backend.schedule.dots import is_product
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

_MIN_SPLIT = 8  # a shorter inner axis would waste vector lanes
_MAX_MATCHING_CUTS = 8
_MAX_WRITES_IN_NEST = 32  # more streams at once than a core can keep up
_NEIGHBOURHOOD_BYTES = 32 << 10  # about a tile
_MINOR = 4  # an access this many times smaller than another does not decide the loops


class Access(NamedTuple):
    buffer: Buffer
    address: Index


def accesses(write: Write) -> list[Access]:
    """The store first, then the loads."""
    loads = [Access(node.attr, node.address) for node in nodes_of([write]) if node.op == "load"]
    return [Access(write.buffer, write.index), *loads]


def align(writes: list[Write], algebra: Algebra) -> list[list[Write]]:
    """Sorts `writes` into loop nests."""
    writes = _match_ranges(_match_splits(writes, algebra), algebra)
    return [merge_axes(_join_axes(nest, algebra), algebra) for nest in _nests(writes, algebra)]


class _Classes[Item: Hashable]:
    """Union-find, where the older item stands for a class."""

    def __init__(self) -> None:
        self._parent: dict[Item, Item] = {}

    def find(self, item: Item) -> Item:
        while item in self._parent:
            item = self._parent[item]
        return item

    def join(self, kept: Item, other: Item) -> None:
        self._parent[self.find(other)] = self.find(kept)


def _match_splits(writes: list[Write], algebra: Algebra) -> list[Write]:
    """Splits an axis wherever another access to its buffer has a stride inside its range."""
    strides: dict[Buffer, dict[Size, None]] = defaultdict(dict)
    for write in writes:
        for buffer, address in accesses(write):
            strides[buffer].update(dict.fromkeys(step for _, step in address.axis_terms()))

    def find(write: Write) -> tuple[Axis, Size] | None:
        fixed = scan_axes(nodes_of([write]))
        for buffer, address in accesses(write):
            for (axis, step), stride in itertools.product(address.axis_terms(), strides[buffer]):
                is_inside = _MIN_SPLIT * algebra.hint(step) <= algebra.hint(stride)
                if is_inside and axis not in fixed:
                    inner = sizes.exact_div(stride, step)
                    if can_split(axis, inner):
                        return axis, inner
        return None

    result = []
    for write in writes:
        while split := find(write):
            write = split_axis(write, *split, algebra)
        result.append(write)
    return result


def _match_ranges(writes: list[Write], algebra: Algebra) -> list[Write]:
    """Cuts a write where another output reads only a slice of what it reads."""
    for _ in range(_MAX_MATCHING_CUTS if len({write.buffer for write in writes}) > 1 else 0):
        readers: dict[Any, list[tuple[Write, Index]]] = defaultdict(list)
        for write in writes:
            for buffer, address in accesses(write)[1:]:
                steps = frozenset(step for _, step in address.terms)
                readers[buffer, steps].append((write, address))
        cuts = (
            (whole, cut)
            for group in readers.values()
            for (whole, wide), (part, narrow) in itertools.permutations(group[:8], 2)
            if whole.buffer is not part.buffer and not whole.is_scatter
            if (cut := _slice_edge(wide, narrow)) and cut[0] in whole.axes
        )
        if (found := next(cuts, None)) is None:
            break
        whole, cut = found
        position = writes.index(whole)
        writes = [*writes[:position], *cut_axis(whole, *cut, algebra), *writes[position + 1 :]]
    return writes


def _slice_edge(wide: Index, narrow: Index) -> tuple[Axis, int] | None:
    extents = {step: axis.extent for axis, step in narrow.axis_terms()}
    differing = [(a, step) for a, step in wide.axis_terms() if extents.get(step) != a.extent]
    if len(differing) != 1:
        return None
    ((axis, step),) = differing
    start, length = sizes.exact_div(sizes.sub(narrow.offset, wide.offset), step), extents.get(step)
    if not (isinstance(start, int) and isinstance(length, int) and isinstance(axis.extent, int)):
        return None
    if start < 0 or start + length > axis.extent or length * _MINOR < axis.extent:
        return None
    return axis, start or length


def _nests(writes: list[Write], algebra: Algebra) -> list[list[Write]]:
    classes: _Classes[Write] = _Classes()
    first_at: dict[Hashable, Write] = {}
    for write in writes:
        if write.is_scatter:
            continue
        store, *loads = accesses(write)
        counts = [algebra.points(load.address.axes()) for load in loads]
        major = [x for x, n in zip(loads, counts, strict=True) if n * _MINOR >= max(counts)]
        places = [_neighbourhood(x, algebra) for x in (store, *major) if x.address.terms]
        # A product needs its own tiles, which it shares only with other uses of itself.
        products = [_identity(node) for node in nodes_of([write]) if is_product(node)]
        for key in products or places:
            other = first_at.setdefault(key, write)
            if classes.find(other) is not classes.find(write):
                classes.join(other, write)
    nests: dict[Write, list[Write]] = defaultdict(list)
    for write in writes:
        nests[classes.find(write)].append(write)
    return [
        list(batch)
        for nest in nests.values()
        for batch in itertools.batched(nest, _MAX_WRITES_IN_NEST)
    ]


def _identity(product: Node) -> Hashable:
    """Equal for products of the same elements, whatever their axes are called."""
    loads = (node for node in walk([product]) if node.op == "load")
    return frozenset(
        (
            x.attr,
            x.address.offset,
            frozenset((a.extent, step) for a, step in x.address.axis_terms()),
        )
        for x in loads
    )


def _neighbourhood(access: Access, algebra: Algebra) -> Hashable:
    """Equal for accesses whose outer loops step through the same tile-sized blocks of memory."""
    buffer, address = access
    if address.nodes():
        return buffer, algebra.points(address.axes())
    outer, stride = [], 1
    for axis, step in sorted(address.axis_terms(), key=lambda term: -abs(algebra.hint(term[1]))):
        outer.append((axis.extent, step))
        stride = max(abs(algebra.hint(step)), 1)
        if stride * buffer.dtype.itemsize <= _NEIGHBOURHOOD_BYTES:
            break
    return buffer, tuple(outer), algebra.hint(address.offset) // stride


def _loop_nests(writes: list[Write], nodes: list[Node]) -> Iterator[frozenset[Axis]]:
    yield from (frozenset(write.axes) for write in writes)
    for node in nodes:
        if node.is_binder:
            yield node.batch_axes | frozenset(node.bound)


def _join_axes(writes: list[Write], algebra: Algebra) -> list[Write]:
    nodes = nodes_of(writes)
    rivals: dict[Axis, set[Axis]] = defaultdict(set)
    for nest in _loop_nests(writes, nodes):
        for axis in nest:
            rivals[axis] |= nest
    classes: _Classes[Axis] = _Classes()

    def join_each(candidates: Iterable[tuple[Hashable, Axis]]) -> None:
        seen: dict[Hashable, list[Axis]] = defaultdict(list)
        for key, member in candidates:
            axis, earlier = classes.find(member), seen[key, member.extent]
            for other in map(classes.find, earlier):
                if other is axis:
                    break
                if not any(classes.find(rival) is other for rival in rivals[axis]):
                    classes.join(other, axis)
                    rivals[other] |= rivals[axis]
                    break
            else:
                earlier.append(axis)

    join_each(
        (node, axis)
        for node in nodes
        if node.op == "scan"
        for axis in (*node.bound, *(axis for axis, _ in node.address.axis_terms()))
    )
    every = [access for write in writes for access in accesses(write)]
    every.sort(key=lambda access: -algebra.points(access.address.axes()))
    join_each(((b, step), axis) for b, address in every for axis, step in address.axis_terms())
    join_each((None, axis) for axis in in_order(rivals))
    renamed = {
        axis: Index.of(classes.find(axis)) for axis in rivals if classes.find(axis) is not axis
    }
    rewrite = Rewrite(algebra, renamed)
    return [rewrite.write(write) for write in writes] if renamed else writes


def merge_axes(writes: list[Write], algebra: Algebra) -> list[Write]:
    """Makes one axis of each run of axes that every index walks as one."""
    nodes = nodes_of(writes)
    indices = [*(w.index for w in writes), *(n.index for n in nodes if n.index is not None)]
    steps = [dict(index.terms) for index in dict.fromkeys(indices)]
    loops = [*(w.axes for w in writes), *(node.bound for node in nodes if node.is_binder)]
    ordered = [write.axes for write in writes if write.is_scatter]

    def walk_as_one(outer: Axis, inner: Axis) -> bool:
        return (
            all((outer in axes) == (inner in axes) for axes in loops)
            and all(s.get(outer, 0) == sizes.mul(s.get(inner, 0), inner.extent) for s in steps)
            and all((outer, inner) in itertools.pairwise(axes) for axes in ordered if outer in axes)
        )

    runs = [[axis] for axis in in_order({a for axes in loops for a in axes} - scan_axes(nodes))]
    for run in runs:
        while run and (
            following := next(
                (r for r in runs if r and r is not run and walk_as_one(run[-1], r[0])), None
            )
        ):
            run.extend(following)
            following.clear()
    merged: dict[Axis, Index] = {}
    for run in runs:
        if len(run) > 1:
            merged |= dict.fromkeys(run, Index())
            merged[run[-1]] = Index.of(Axis(sizes.product(axis.extent for axis in run)))
    rewrite = Rewrite(algebra, merged)
    return [rewrite.write(write) for write in writes] if merged else writes
