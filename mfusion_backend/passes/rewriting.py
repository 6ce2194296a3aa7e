"""Small tools that the rewriting passes share."""

from collections.abc import Callable, Sequence
from typing import Any

from mfusion_backend.ir.builder import Builder, rewrite
from mfusion_backend.ir.graph import Graph, Op, Value

Pass = Callable[[Graph], Graph]


def rewrite_with_originals(
    graph: Graph, rule: Callable[[Builder, Op, Op], Sequence[Value] | None]
) -> Graph:
    """Like `rewrite`, but `rule` also gets the op as it was in `graph`, which analyses know."""
    originals = iter(graph.ops)
    return rewrite(graph, lambda builder, op: rule(builder, op, next(originals)))


def uniform_value(x: Value) -> Any:
    """The number or size in every element of a scalar or a broadcast scalar; otherwise None."""
    op = x.op
    if op is not None and op.name == "index":
        op = op.operands[0].op
    return op.attrs["value"] if op is not None and op.name == "scalar" else None
