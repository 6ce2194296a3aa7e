"""Appends typed ops to a graph under construction, and rebuilds graphs op by op."""

from collections.abc import Callable, Sequence
from typing import Any

from mfusion_backend.errors import InvalidIR
from mfusion_backend.ir.graph import Coordinate, Graph, Op, Origin, Value
from mfusion_backend.ir.primitives import PRIMITIVES


class Builder:
    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.origin = Origin()  # given to each new op

    def op(self, name: str, /, *operands: Value, **attrs: Any) -> Op:
        primitive = PRIMITIVES[name]
        if primitive.arity not in (None, len(operands)):
            raise InvalidIR(f"{name} takes {primitive.arity} operands, not {len(operands)}")
        types = primitive.infer(*operands, **attrs)
        op = Op(name, operands, attrs, types if isinstance(types, tuple) else (types,), self.origin)
        self.ops.append(op)
        return op

    def __call__(self, name: str, /, *operands: Value, **attrs: Any) -> Value:
        return self.op(name, *operands, **attrs).result


def follow(axis: int) -> Coordinate:
    """The coordinate that equals the result's index along `axis`."""
    return Coordinate(((axis, 1),))


Rule = Callable[[Builder, Op], Sequence[Value] | None]


def rewrite(graph: Graph, rule: Rule) -> Graph:
    """Rebuilds `graph`. `rule` sees each op with its new operands, and returns the values that
    replace its results, or None to keep it."""
    builder = Builder()
    renamed: dict[Value, Value] = {}
    for old in graph.ops:
        operands = tuple(renamed.get(x, x) for x in old.operands)
        op = old if operands == old.operands else old.with_operands(operands)
        builder.origin = op.origin
        results = rule(builder, op)
        if results is None:
            builder.ops.append(op)
            results = op.results
        renamed.update(zip(old.results, results, strict=True))
    outputs = [renamed.get(x, x) if isinstance(x, Value) else x for x in graph.outputs]
    return Graph(graph.inputs, builder.ops, outputs, graph.hints)
