"""Passes for graphs that come from text, and so may have been fused already."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from mfusion_backend.ir.builder import Builder, rewrite
from mfusion_backend.ir.graph import Graph, Op, Value
from mfusion_backend.ir.primitives import LAUNCH_LEVEL
from mfusion_backend.ir.sizes import TYPICAL_SIZE
from mfusion_backend.ir.symbols import symbolic_sizes


def is_fused(graph: Graph) -> bool:
    """Whether every computation is in a kernel."""
    return all(op.name in LAUNCH_LEVEL for op in graph.ops)


def complete_hints(graph: Graph) -> Graph:
    """Costs need a typical value for each symbol, which text that people write may leave out."""
    values = (*graph.inputs, *(x for op in graph.ops for x in op.results))
    symbols = (s for size in symbolic_sizes([x.type for x in values]) for s in size.free_symbols)
    hints = dict.fromkeys(symbols, TYPICAL_SIZE) | graph.hints

    def pass_on(builder: Builder, op: Op) -> Sequence[Value] | None:
        if op.name != "fused":
            return None
        body = complete_hints(replace(op.attrs["body"], hints=hints))
        return builder.op("fused", *op.operands, body=body).results

    return replace(rewrite(graph, pass_on), hints=hints)


def outline_kernels(graph: Graph) -> Graph:
    numbers = itertools.count()

    def name(builder: Builder, op: Op) -> Sequence[Value] | None:
        if op.name != "fused":
            return None
        body = replace(op.attrs["body"], name=f"{graph.name or 'main'}_fused_{next(numbers)}")
        return builder.op("fused", *op.operands, body=body).results

    return rewrite(graph, name)


def inline_kernels(graph: Graph) -> Graph:
    def inline(builder: Builder, op: Op) -> Sequence[Value] | None:
        if op.name != "fused":
            return None
        body = op.attrs["body"]
        renamed = dict(zip(body.inputs, op.operands, strict=True))
        for inner in body.ops:
            builder.ops.append(inner.with_operands([renamed[x] for x in inner.operands]))
            renamed[inner.result] = builder.ops[-1].result
        return [renamed[x] for x in body.outputs]

    return rewrite(graph, inline)
