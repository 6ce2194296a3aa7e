"""Chooses the computed values that get memory of their own. The rest are recomputed by each reader.

This is only the starting point of clustering: a stored value whose readers all end up in its
kernel is not written after all.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from mfusion_backend.ir import sizes
from mfusion_backend.ir.builder import Builder, rewrite
from mfusion_backend.ir.graph import Graph, Op, Value
from mfusion_backend.ir.pointwise import POINTWISE
from mfusion_backend.ir.primitives import ELEMENTWISE
from mfusion_backend.ir.sizes import Bindings, Shape
from mfusion_backend.passes.nesting import (
    FLAT,
    Nesting,
    compute_nesting,
    count_elements,
    find_accumulating_cats,
    needs_division,
)
from mfusion_backend.passes.rewriting import uniform_value
from mfusion_backend.passes.waits import crossing_waits

_MAX_RECOMPUTED_COST = 10  # instructions
_MAX_DEPTH = 150  # of an inlined chain, which bounds the size of a kernel
_LOOPS = ("reduce", "scan", "contract")


@dataclass(frozen=True)
class _Recipe:
    """What it takes to compute one element of a value from memory."""

    reads: frozenset[Value] = frozenset()  # tensors that are not broadcast
    cost: int = 0
    depth: int = 0
    has_loop: bool = False
    strides: tuple[int, ...] = ()  # a typical layout of what it reads; 0 along a broadcast
    nesting: Nesting = FLAT


def insert_stores(graph: Graph) -> Graph:
    """Afterwards, kernels read each stored value through its first `materialize`."""
    layouts = _choose(graph)
    existing: dict[Value, Op] = {}
    for op in graph.ops:
        if op.name == "materialize" and op.operands[0] in layouts:
            existing.setdefault(op.operands[0], op)
    old_ops = iter(graph.ops)
    moved: dict[Op, Value] = {}

    def rule(builder: Builder, op: Op) -> Sequence[Value] | None:
        old = next(old_ops)
        if old in moved:
            return [moved[old]]
        if len(old.results) != 1 or old.result not in layouts:
            return None
        builder.ops.append(op)
        first = existing.get(old.result)
        if first is None or first.attrs.get("barrier"):
            return [builder("materialize", op.result, strides=layouts[old.result])]
        moved[first] = builder("materialize", op.result, **first.attrs)
        return [moved[first]]

    return rewrite(graph, rule)


def _is_free(op: Op) -> bool:
    """A view or a widening cast. It is always better to store its operand."""
    if op.name == "cast":
        return op.result.dtype.itemsize > op.operands[0].dtype.itemsize
    return op.name in ("index", "reshape")


def _behind_views(x: Value) -> Value:
    """Padding counts as a view here."""
    while x.is_computed and x.op is not None:
        parts = [part for part in x.op.operands if uniform_value(part) is None]
        if len(parts) != 1 or not (_is_free(x.op) or x.op.name == "cat"):
            break
        x = parts[0]
    return x


def _shared(graph: Graph) -> set[Value]:
    """The values whose elements would be computed more than once if they were inlined."""
    readers: dict[Value, set[Hashable]] = defaultdict(set)  # each evaluates the value once
    for op in reversed(graph.ops):
        if not op.operands or op.name in ("call", "view", "update"):
            continue
        own = readers[op.result]
        for position, x in enumerate(op.operands):
            if count_elements(x.shape, graph.hints) < count_elements(
                op.result.shape, graph.hints
            ) and (op.name not in ("cat", "scatter")):
                readers[x] |= {(op, "once"), (op, "again")}
            elif op.name in ELEMENTWISE and (len(own) == 1 or _is_free(op)):
                readers[x] |= own
            elif _is_free(op):
                readers[x] |= {(op, number) for number in range(min(len(own), 2))}
            else:
                readers[x].add(op if op.name in ELEMENTWISE else (op, position))
    return {value for value, own in readers.items() if len(own) > 1}


def _needed_apart(graph: Graph) -> tuple[set[Value], set[Value]]:
    """The values that must be stored, and those to store if they hold a loop."""
    always, if_looping = {cat.result for cat in find_accumulating_cats(graph)}, set()
    for op in graph.ops:
        if op.name == "scatter":
            always.add(op.result)
        elif op.name == "update":
            # A step count is updated in place only if no later kernel needs its old value.
            store = op.operands[1].op
            if store and store.name == "materialize" and not store.result.rank:
                always.update(x for x in store.operands if x.is_computed)
        elif op.name == "contract":  # it reads each element many times
            sources = (_behind_views(x) for x in op.operands)
            always.update(x for x in sources if x.is_computed and x.op and x.op.operands)
            continue
        for x in op.operands:
            if x.is_computed and x.op is not None and op.name != "materialize":
                if x.op.origin.region not in (None, op.origin.region) and x.op.operands:
                    always.add(x)
                elif (
                    op.name == "reshape" and needs_division(op.result.shape, x.shape)
                ) or op.name in (*_LOOPS, "gather", "scatter"):
                    if_looping.add(x)
    crossing = map(_behind_views, crossing_waits(graph))
    always.update(x for x in crossing if x.is_computed and x.op and x.op.operands)
    return always, if_looping


def _choose(graph: Graph) -> dict[Value, Shape]:
    """The values to store, with their strides."""
    shared, (always, if_looping) = _shared(graph), _needed_apart(graph)
    recipes: dict[Value, _Recipe] = {}
    layouts: dict[Value, Shape] = {}

    def recipe(x: Value) -> _Recipe:
        if x.is_computed and x not in layouts:
            return recipes[x]
        strides = layouts[x] if x.is_computed else x.strides
        return _Recipe(
            frozenset([x]), strides=tuple(sizes.evaluate(s, graph.hints) for s in strides)
        )

    def store(x: Value) -> None:
        strides = recipes[x].strides
        order = sorted(range(x.rank), key=lambda axis: -strides[axis])
        layouts[x] = sizes.dense_strides(x.shape, order if all(strides) else None)

    def store_nested_operands(op: Op) -> None:
        for x in op.operands:
            if not compute_nesting(op, [recipe(x).nesting]).is_too_deep:
                continue
            if op.name == "reshape":  # of a row-major operand, it needs no division
                layouts[x] = sizes.dense_strides(x.shape)
            elif x.op and x.op.name == "index":  # slices of one value share its store
                (base,) = x.op.operands
                if base not in layouts:
                    store(base)
                recipes[x] = _combine(x.op, [recipe(base)], graph.hints)
            else:
                store(x)

    for op in graph.ops:
        if len(op.results) != 1 or not op.result.is_computed:
            continue
        if op.name in ("cat", "reshape"):
            store_nested_operands(op)
        value = op.result
        own = recipes[value] = _combine(op, [recipe(x) for x in op.operands], graph.hints)
        is_dear = (
            own.has_loop
            or own.cost > _MAX_RECOMPUTED_COST
            or sum(x.dtype.itemsize for x in own.reads) > value.dtype.itemsize
        )
        if (
            value in always
            or (value in if_looping and own.has_loop)
            or (value in shared and is_dear and not _is_free(op))
            or (own.depth > _MAX_DEPTH and not _is_free(op))
        ):
            store(value)
    return layouts


def _combine(op: Op, parts: list[_Recipe], hints: Bindings) -> _Recipe:
    shape = op.result.shape
    if op.name == "cat":  # an element reads one part, but the code for each part is there
        widest = max(parts, key=lambda part: (part.has_loop, len(part.reads)))
        total = replace(widest, cost=1 + sum(part.cost for part in parts))
    else:
        count = count_elements(shape, hints)
        dense = (
            p
            for p, x in zip(parts, op.operands, strict=True)
            if count_elements(x.shape, hints) >= count
        )
        total = _Recipe(
            frozenset().union(*(part.reads for part in dense)),
            min(sum(part.cost for part in parts), 1000),
            has_loop=op.name in _LOOPS or any(part.has_loop for part in parts),
        )
    return replace(
        total,
        cost=total.cost
        + (POINTWISE[op.name].cost if op.name in POINTWISE else op.name == "gather"),
        nesting=compute_nesting(op, (part.nesting for part in parts)),
        depth=1 + max((part.depth for part in parts), default=0),
        strides=_typical_strides(op, parts, hints),
    )


def _typical_strides(op: Op, parts: list[_Recipe], hints: Bindings) -> tuple[int, ...]:
    """Follows the operands' layout, so that a channels-last network stays channels-last."""
    shape = op.result.shape
    strides: Sequence[int] = [0] * len(shape)
    if op.name in (*ELEMENTWISE, "cat", "scan", "scatter"):
        layouts = (part.strides for part in parts if len(part.strides) == len(shape))
        strides = min(layouts, key=lambda layout: layout.count(0), default=strides)
    elif op.name == "reduce":
        strides = [s for axis, s in enumerate(parts[0].strides) if axis not in op.attrs["axes"]]
    elif op.name == "index":
        strides = list(strides)
        for coordinate, stride in zip(op.attrs["map"], parts[0].strides, strict=True):
            for axis, step in coordinate.terms:
                strides[axis] += abs(sizes.evaluate(step, hints)) * stride
    return tuple(1 if size == 1 else stride for size, stride in zip(shape, strides, strict=True))
