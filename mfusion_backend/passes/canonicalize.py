"""Exact algebraic and view simplification, and the removal of copies that nothing can observe."""

from collections.abc import Sequence

from mfusion_backend.ir.builder import Builder
from mfusion_backend.ir.graph import Graph, Op, Value
from mfusion_backend.passes import aliasing, arithmetic_rules, view_rules
from mfusion_backend.passes.cleanup import remove_dead
from mfusion_backend.passes.nesting import find_accumulating_cats
from mfusion_backend.passes.rewriting import rewrite_with_originals
from mfusion_backend.passes.simplifier import Rule, Simplifier

_RULES: dict[str, list[Rule]] = {}
for _names, _rule in (*arithmetic_rules.RULES, *view_rules.RULES):
    for _name in _names:
        _RULES.setdefault(_name, []).append(_rule)


def canonicalize(graph: Graph) -> Graph:
    return remove_dead(rewrite_with_originals(graph, _Canonicalizer(graph).replace))


class _Canonicalizer:
    def __init__(self, graph: Graph) -> None:
        self.simplifier = Simplifier(Builder(), _RULES)
        self.pinned = aliasing.pinned(graph)
        self.accumulating_cats = find_accumulating_cats(graph)
        self.overwritten = aliasing.overwritten(graph)
        self.escaping = aliasing.escaping(graph)
        self.returned = set(graph.output_values())
        self.typed_exactly = {x for op in graph.ops if op.name == "fused" for x in op.operands}

    def replace(self, builder: Builder, op: Op, original: Op) -> Sequence[Value] | None:
        self.simplifier.builder = builder
        if not self.overwritten.isdisjoint(original.results):
            self.overwritten.update(op.results)
        if original in self.pinned or original in self.accumulating_cats:
            self.simplifier.pinned.add(op)
            return None
        if op.name in ("call", "fused", "update"):
            return None
        if op.name == "materialize":
            return op.operands if self.is_needless_copy(op, original) else None
        if op.name == "view":
            is_whole = op.attrs["offset"] == 0 and self.keeps_layout(op, original)
            # The caller can tell a tensor from a view of it with `is`.
            return op.operands if is_whole and original.result not in self.returned else None
        result = self.simplifier.simplify(op)
        return None if result is None else [result]

    def is_needless_copy(self, op: Op, original: Op) -> bool:
        (x,) = op.operands
        if x.is_computed or op.attrs.get("barrier") or original.result in self.escaping:
            return False
        return x not in self.overwritten and self.keeps_layout(op, original)

    def keeps_layout(self, op: Op, original: Op) -> bool:
        (x,), result = op.operands, op.result
        if x.tensor.on_host != result.tensor.on_host:
            return False
        if original.result in self.typed_exactly or x.shape != result.shape:
            return x.type == result.type
        return x.is_laid_out_like(result)
