"""`precision="fast"`: values stay in fp32 between ops instead of rounding as eager does."""

from collections.abc import Sequence

import torch

from mfusion_backend.ir.builder import Builder
from mfusion_backend.ir.graph import HALF_TYPES, Graph, Op, Value
from mfusion_backend.passes import aliasing
from mfusion_backend.passes.cleanup import remove_dead
from mfusion_backend.passes.rewriting import rewrite_with_originals


def keep_fp32(graph: Graph) -> Graph:
    """Skips each implicit rounding for the readers that widen it again, also through views."""
    pinned = aliasing.pinned(graph)
    unrounded: dict[Value, Value] = {}

    def skip_rounding(builder: Builder, op: Op, original: Op) -> Sequence[Value] | None:
        if op.name not in ("cast", "index", "reshape") or original in pinned:
            return None
        (x,) = op.operands
        if op.name != "cast":
            if x in unrounded:
                unrounded[op.result] = builder(op.name, unrounded[x], **op.attrs)
        elif op.result.dtype == torch.float32 and x in unrounded:
            return [unrounded[x]]
        elif _is_implicit_rounding(op):
            unrounded[op.result] = x
        return None

    return remove_dead(rewrite_with_originals(graph, skip_rounding))


def _is_implicit_rounding(cast: Op) -> bool:
    narrows = cast.operands[0].dtype == torch.float32 and cast.result.dtype in HALF_TYPES
    return narrows and bool(cast.attrs.get("implicit"))
