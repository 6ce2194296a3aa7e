"""What a graph costs in eager: a launch for each op, which reads and writes its tensors once."""

from typing import Any

import torch
from torch import fx

from mfusion_backend.frontend.calls import UNMARKED_VIEWS
from mfusion_backend.frontend.forms import example_of
from mfusion_backend.frontend.origins import op_name
from mfusion_backend.ir.graph import map_leaves
from mfusion_backend.schedule.plan import UserKernel
from mfusion_backend.torch_internals import (
    HigherOrderOperator,
    OpOverload,
    is_recomputed,
    schema_of,
    traced_value,
)

aten = torch.ops.aten
_ALLOCATIONS = ("aten.empty", "aten.empty_like", "aten.empty_strided", "aten.new_empty")
_LOOKUPS = ("aten.embedding", "aten.index", "aten.index_select", "aten.gather")
_READS_NO_DATA = ("_like", "aten.new_")


def eager_cost(module: fx.GraphModule, *, is_backward: bool) -> tuple[int, int]:
    """Its launches and its bytes."""
    launches = moved = 0
    for node in module.graph.nodes:
        if is_backward and is_recomputed(node):
            continue
        if isinstance(own := node.target, UserKernel) and isinstance(own.reference, fx.GraphModule):
            replaced = eager_cost(own.reference, is_backward=is_backward)
            launches, moved = launches + replaced[0], moved + replaced[1]
        # Tracing turns an update in place into an op and a copy.
        if not is_launch(node.target) or node.target is aten.copy_.default:
            continue
        name, written = op_name(node.target), _bytes(example_of(node))
        read = [_bytes(example_of(operand)) for operand in node.all_input_nodes]
        if name in _LOOKUPS:
            read[0] = min(read[0], written)
        launches += 1
        moved += written + (0 if any(part in name for part in _READS_NO_DATA) else sum(read))
    return launches, moved


def is_launch(target: Any) -> bool:
    """Views, allocations, asserts and arithmetic on sizes are none."""
    if not isinstance(target, OpOverload):
        return isinstance(target, HigherOrderOperator)
    if target.is_view or op_name(target) in (*UNMARKED_VIEWS, *_ALLOCATIONS):
        return False
    return any("Tensor" in str(result.type) for result in schema_of(target).returns)


def _bytes(example: Any) -> int:
    """A broadcast axis counts once."""
    leaves: list[Any] = []
    map_leaves(example, leaves.append)
    total = 0
    for x in leaves:
        if isinstance(x, torch.Tensor) and x.layout == torch.strided:
            count = x.element_size()
            for size, stride in zip(x.shape, x.stride(), strict=True):
                count *= traced_value(size) if traced_value(stride) else min(traced_value(size), 1)
            total += count
    return total
