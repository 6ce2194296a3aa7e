"""Tells cheaply whether inlining would expand a group past a limit, without scheduling it."""

from collections import defaultdict

from mfusion_backend.ir import sizes
from mfusion_backend.ir.graph import Graph, Value
from mfusion_backend.ir.primitives import ELEMENTWISE
from mfusion_backend.schedule.algebra import Algebra
from mfusion_backend.schedule.inline import MAX_UNROLLED, TooLarge, inline
from mfusion_backend.schedule.nodes import Buffer


def expands_beyond(group: Graph, max_elements: int) -> bool:
    """Whether inlining `group` visits over `max_elements` pairs of a value and an index.

    Raises `Unschedulable` if it meets another obstacle first.
    """
    if not _may_expand_beyond(group, max_elements):
        return False
    try:
        check_inlining(group, max_elements)
    except TooLarge:
        return True
    return False


def check_inlining(group: Graph, max_elements: int) -> None:
    """Raises what `inline` raises for `group`."""
    buffers = {
        x: Buffer("output" if x.op else "input", x.dtype, sizes.span(x.shape, x.strides))
        for x in (*group.inputs, *group.outputs)
    }
    inline(group, buffers, Algebra(group.hints), max_elements)


def _may_expand_beyond(group: Graph, max_elements: int) -> bool:
    """An upper bound in one pass. Each index at which a value is read is a bit of its mask."""
    masks: dict[Value, int] = defaultdict(int, {x: 1 << n for n, x in enumerate(group.outputs)})
    next_bit, total = len(masks), 0
    for op in reversed(group.ops):
        mask = masks[op.result]
        count = mask.bit_count()
        if op.name in ("reduce", "contract"):
            extents = (op.operands[0].shape[axis] for axis in op.attrs["axes"])
            unrolled = sizes.product(n for n in extents if isinstance(n, int) and n <= MAX_UNROLLED)
            count *= min(unrolled, MAX_UNROLLED)
        if (total := total + count) > max_elements:
            return True
        for x in op.operands:
            if op.name in ELEMENTWISE or op.name == "materialize":
                masks[x] |= mask if x.rank else 1
            else:
                masks[x] |= ((1 << count) - 1) << next_bit
                next_bit += count
    return total + sum(masks[x].bit_count() for x in group.inputs) > max_elements
