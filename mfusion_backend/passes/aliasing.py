"""What a rewrite must know about memory: where it is shared, and where it changes."""

from collections.abc import Iterable

from mfusion_backend.ir.graph import Graph, Op, Value


def has_effects(op: Op) -> bool:
    if op.name == "fused":
        return any(map(has_effects, op.attrs["body"].ops))
    return op.name == "update" or bool(op.attrs.get("effects"))


def escaping(graph: Graph) -> set[Value]:
    """Values whose identity matters: they, or views of them, are returned, or are passed to an
    update or to a fallback call, which may keep them."""
    found = set(graph.output_values())
    for op in reversed(graph.ops):
        if op.name == "update" or op.is_fallback or (op.name == "view" and op.result in found):
            found.update(op.operands)
    return found


def overwritten(graph: Graph) -> set[Value]:
    """Values whose memory may change during a call."""
    return _with_aliases(graph, (x for op in graph.ops for x in _targets(op)))


def pinned(graph: Graph) -> set[Op]:
    """Ops that read or define memory which changes before the graph's last read. What they see
    depends on their place in the order, so a rewrite neither replaces nor looks through them."""
    ops = list(graph.ops)
    while ops and ops[-1].name in ("update", "view"):
        ops.pop()
    changing = _with_aliases(graph, (x for op in ops for x in _targets(op)))
    if not changing:
        return set()
    return {op for op in graph.ops if not changing.isdisjoint(op.operands + op.results)}


def _targets(op: Op) -> tuple[Value, ...]:
    if op.name == "update":
        return op.operands[:1]
    return op.operands if (op.is_fallback or op.name == "fused") and has_effects(op) else ()


def _with_aliases(graph: Graph, values: Iterable[Value]) -> set[Value]:
    found = set(values)
    if not found:
        return found
    sharing = [op for op in graph.ops if op.name == "view" or op.is_fallback]
    for op in reversed(sharing):
        if not found.isdisjoint(op.results):
            found.update(op.operands)
    for op in sharing:
        if not found.isdisjoint(op.operands):
            found.update(op.results)
    return found
