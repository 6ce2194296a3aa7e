"""Recognizes the ops of `scaled_dot_product_attention`, whose scores eager never stores.

A kernel must not store them either, whatever the cost model finds at the size hints.
"""

from mfusion_backend.ir import sizes
from mfusion_backend.ir.graph import Graph, Op, Value
from mfusion_backend.schedule.inline import Unschedulable
from mfusion_backend.schedule.kernel import Kernel

ATTENTION_FORWARD = "aten._scaled_dot_product_flash_attention_for_cpu"
ATTENTION_BACKWARD = f"{ATTENTION_FORWARD}_backward"

_MAX_FEW_QUERIES = 128  # up to this static count, the scores are about as large as the keys
_LARGE_SCALE = 1 << 20


def find_score_sums(group: Graph, aten: str) -> list[Op]:
    """The matmuls of the op `aten` that sum over scores which `group` itself computes."""
    dependent: set[Value] = set()
    sums = []
    for op in group.ops:
        is_matmul = op.name == "contract" and op.origin.aten == aten
        is_dependent = not dependent.isdisjoint(op.operands)
        if is_matmul and is_dependent:
            sums.append(op)
        if is_matmul or is_dependent:
            dependent.update(op.results)
    return sums


def has_many_queries(matmul: Op) -> bool:
    """For either matmul of the forward op. Its axes end in rows, columns and depth."""
    return not sizes.at_most(matmul.operands[0].shape[-3], _MAX_FEW_QUERIES)


def check_scores_are_tiled(kernel: Kernel, group: Graph, matmul: Op) -> None:
    """Raises `Unschedulable` if a buffer of `kernel` grows with both the queries and the keys of
    `matmul`, which multiplies probabilities by values, or if a CPU's tiles hold all queries."""
    query_count, _, key_count = matmul.operands[0].shape[-3:]
    if isinstance(query_count, int):
        return
    for section in kernel.sections():
        axes = {axis for stage in section.stages if stage.dot for axis in stage.axes}
        axes -= {section.split.axis} if section.split else set()
        dynamic = (axis for axis in axes if not isinstance(axis.extent, int))
        query_axes = {axis for axis in dynamic if axis.extent.has(*query_count.free_symbols)}
        if query_axes and query_axes.isdisjoint(section.tiles):
            raise Unschedulable(matmul, "would hold attention scores for all queries at once")
    if isinstance(key_count, int):
        return
    score_count = query_count * key_count
    scaled = {
        symbol: max(group.hints[symbol], 1) * _LARGE_SCALE for symbol in score_count.free_symbols
    }
    bindings = group.hints | scaled
    on_chip = (x for own in kernel.sections() for x in own.buffers if x not in own.recomputed)
    largest = max(
        (sizes.evaluate(x.size, bindings) for x in (*kernel.workspaces, *on_chip)), default=0
    )
    if largest >= sizes.evaluate(score_count, bindings):
        raise Unschedulable(matmul, "would store a whole matrix of attention scores")
