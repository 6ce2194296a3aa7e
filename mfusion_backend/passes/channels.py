"""Lays out the convolutions of a depthwise network with their channels last.

A depthwise convolution then fills every vector whatever its plane's size and its stride, and the
pointwise ones between read and write that layout as they are. Other networks are quicker with
their channels first, where a kernel reads each weight where it lies.
"""

from collections.abc import Sequence

from mfusion_backend.ir import sizes
from mfusion_backend.ir.builder import Builder
from mfusion_backend.ir.graph import Graph, Op, Value
from mfusion_backend.passes.rewriting import rewrite_with_originals

_FEWEST_CHANNELS = 16


def choose_channel_order(graph: Graph) -> Graph:
    """Only for results that nothing but kernels can see."""
    convolving = [op for op in graph.ops if op.origin.aten == "aten.convolution"]
    if not any(op.name == "contract" and _is_depthwise(op, graph) for op in convolving):
        return graph
    seen = {x for op in graph.ops if op.name in ("call", "view", "update") for x in op.operands}
    seen.update(graph.output_values())
    stores = [op for op in convolving if op.name == "materialize"]
    free = {op for op in stores[:-1] if op.result not in seen}  # the last feeds no convolution

    def rule(builder: Builder, op: Op, original: Op) -> Sequence[Value] | None:
        if original not in free:
            return None
        strides = sizes.dense_strides(op.result.shape, (0, *range(2, op.result.rank), 1))
        return [builder("materialize", *op.operands, **{**op.attrs, "strides": strides})]

    return rewrite_with_originals(graph, rule)


def _is_depthwise(contraction: Op, graph: Graph) -> bool:
    _, groups, filters, *_ = shape = contraction.operands[0].shape
    is_single = filters == shape[contraction.attrs["axes"][0]] == 1
    return is_single and sizes.evaluate(groups, graph.hints) >= _FEWEST_CHANNELS
