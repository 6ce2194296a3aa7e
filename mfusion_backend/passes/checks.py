"""Keeps eager's errors for elements that no result needs.

A kernel computes only what its results depend on, so `table[ids][:1]` would check one index where
eager checks them all. Such an op gets a reduction that checks the rest.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch

from mfusion_backend.ir.builder import Builder
from mfusion_backend.ir.graph import IN_RANGE, Coordinate, Failure, Graph, Op, Value
from mfusion_backend.ir.primitives import ELEMENTWISE
from mfusion_backend.ir.sizes import Size
from mfusion_backend.passes.rewriting import rewrite_with_originals
from mfusion_backend.schedule.inline import reshape_runs

# How a reader uses a value: it may skip positions along these axes, and takes all along the rest.
Gaps = frozenset[int]
_NONE: Gaps = frozenset()


def check_unread_elements(graph: Graph) -> Graph:
    if not any(map(_may_fail, graph.ops)):
        return graph
    uses, from_data = _uses(graph), _from_data(graph)

    def is_checked(op: Op, x: Value) -> bool:
        _, varying = _unbroadcast(x)
        return x not in from_data or any(gaps.isdisjoint(varying) for gaps in uses[op.result])

    def rule(builder: Builder, op: Op, original: Op) -> Sequence[Value] | None:
        if not _may_fail(op) or 0 in op.result.shape:
            return None
        source, *checked = op.operands
        limits: list[Size | None] = [None]
        if op.name == "gather":
            limits = [n for n, a in zip(source.shape, op.attrs["axes"], strict=True) if a is None]
        for n, (x, limit) in enumerate(zip(original.operands[1:], limits, strict=True)):
            if not is_checked(original, x):
                checked[n] = _wholly_checked(builder, checked[n], limit, op.attrs["failure"])
        is_same = checked == list(op.operands[1:])
        return None if is_same else [builder(op.name, source, *checked, **op.attrs)]

    return rewrite_with_originals(graph, rule)


def _may_fail(op: Op) -> bool:
    return op.name in ("gather", "require") and op.attrs["failure"] != IN_RANGE


def _from_data(graph: Graph) -> set[Value]:
    """What derives from sizes alone is a lowering's own index, which needs no second check."""
    found = set(graph.inputs)
    for op in graph.ops:
        if op.name in ("call", "constant") or not found.isdisjoint(op.operands):
            found.update(op.results)
    return found


def _is_whole(coordinate: Coordinate, size: Size, shape: Sequence[Size]) -> bool:
    """Whether it reaches every position below `size`, by following one axis of `shape`."""
    return len(coordinate.terms) == 1 and shape[coordinate.terms[0][0]] == size


def _unbroadcast(x: Value) -> tuple[Value, set[int]]:
    """What `x` repeats, and the axes along which it varies."""
    if x.op is not None and x.op.name == "index":
        (source,), map = x.op.operands, x.op.attrs["map"]
        if not _index_gaps(x.op, _NONE):
            return source, {axis for coordinate in map for axis, _ in coordinate.terms}
    return x, {axis for axis, size in enumerate(x.shape) if size != 1}


def _wholly_checked(builder: Builder, x: Value, limit: Size | None, failure: Failure) -> Value:
    """`x` is an index below `limit`, or else a condition."""
    is_valid, _ = _unbroadcast(x)
    if limit is not None:
        low, high = (builder("scalar", value=n, dtype=torch.int64) for n in (0, limit))
        is_valid = builder("and", builder("le", low, is_valid), builder("lt", is_valid, high))
    if is_valid.rank:
        is_valid = builder("reduce", is_valid, combine="minimum", axes=tuple(range(is_valid.rank)))
    return builder("require", x, is_valid, failure=failure)


def _uses(graph: Graph) -> dict[Value, set[Gaps]]:
    uses: dict[Value, set[Gaps]] = defaultdict(set)
    for x in graph.output_values():
        uses[x].add(_NONE)
    for op in reversed(graph.ops):
        if op.name in ("call", "view", "update", "scatter"):
            for x in op.operands:
                uses[x].add(_NONE)
            continue
        own = uses[op.result]
        for gaps in (gaps for gaps in own if not any(other < gaps for other in own)):
            for x, passed_on in zip(op.operands, _operand_gaps(op, gaps), strict=True):
                uses[x].add(frozenset(axis for axis in passed_on if x.shape[axis] != 1))
    return uses


def _index_gaps(op: Op, gaps: Gaps) -> Gaps:
    (x,), map = op.operands, op.attrs["map"]
    followed = [axis for coordinate in map for axis, step in coordinate.terms if step != 0]
    return frozenset(
        axis
        for axis, (coordinate, size) in enumerate(zip(map, x.shape, strict=True))
        if size != 1
        and not (
            _is_whole(coordinate, size, op.result.shape)
            and followed.count(coordinate.terms[0][0]) == 1  # a diagonal follows one axis twice
            and coordinate.terms[0][0] not in gaps
        )
    )


def _operand_gaps(op: Op, gaps: Gaps) -> Iterator[Gaps]:
    for position, x in enumerate(op.operands):
        axes = range(x.rank)
        if not x.rank:
            yield _NONE
        elif op.name == "index":
            yield _index_gaps(op, gaps)
        elif op.name == "reshape":
            runs = reshape_runs(op.result.shape, x.shape)
            cut = (theirs for ours, theirs in runs if gaps & set(range(op.result.rank)[ours]))
            yield frozenset(axis for run in cut for axis in axes[run])
        elif op.name in ("reduce", "contract"):
            kept = [axis for axis in axes if axis not in op.attrs["axes"]]
            yield frozenset(kept[axis] for axis in gaps)
        elif op.name == "gather" and position == 0:
            yield frozenset(
                axis
                for axis, to in enumerate(op.attrs["axes"])
                if to is None or to in gaps or op.result.shape[to] != x.shape[axis]
            )
        else:
            assert op.name in (*ELEMENTWISE, "gather", "cat", "scan", "materialize"), op.name
            yield gaps
