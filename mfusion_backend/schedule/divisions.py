"""Removes the divisions that `affine.py` leaves, for machines that copy rows into buffers.

There a division along a row means a copy for each element. The operand of the reshape that causes
it goes to a workspace instead, where eager would have copied it too, and both sides are affine.
"""

from mfusion_backend.ir import sizes
from mfusion_backend.ir.graph import Graph, Value
from mfusion_backend.schedule.affine import make_affine
from mfusion_backend.schedule.algebra import Algebra
from mfusion_backend.schedule.align import accesses, merge_axes
from mfusion_backend.schedule.inline import inline
from mfusion_backend.schedule.nodes import Axis, Buffer, Write, nodes_of, walk

Rounds = list[list[Write]]  # each must finish before the next


def without_divisions(
    group: Graph, buffers: dict[Value, Buffer], algebra: Algebra, *, may_store: bool
) -> Rounds:
    def attempt(stored: list[Value]) -> Rounds:
        workspaces = {x: Buffer("workspace", x.dtype, sizes.product(x.shape)) for x in stored}
        return [
            [piece for write in writes for piece in _pieces(write, algebra)]
            for writes in inline(group, buffers | workspaces, algebra)
        ]

    def divides(rounds: Rounds) -> bool:
        return any(_divides_rows(write, algebra) for writes in rounds for write in writes)

    rounds = attempt([])
    if not may_store or not divides(rounds):
        return rounds
    stored = [op.result for op in group.ops if op.name == "reshape" and 0 not in op.result.shape]
    for value in sorted(stored, key=lambda x: -algebra.hint(sizes.product(x.shape))):
        fewer = [x for x in stored if x is not value]
        if not divides(attempt(fewer)):
            stored = fewer
    return attempt(stored)


def _pieces(write: Write, algebra: Algebra) -> list[Write]:
    """Where a reshape's axes cross but its result is dense, they can be merged and split anew."""
    pieces = []
    for piece in make_affine(write, algebra):
        if _divides_rows(piece, algebra):
            (merged,) = merge_axes([piece], algebra)
            pieces += make_affine(merged, algebra)
        else:
            pieces.append(piece)
    return pieces


def _divides_rows(write: Write, algebra: Algebra) -> bool:
    """Gathers and scatters aside, which go by elements in any case."""
    divided: set[Axis] = set()
    for node in nodes_of([write]):
        if node.op == "quotient" and not any(x.op == "checked" for x in walk([node])):
            divided |= node.axes
    if write.is_scatter or not divided:
        return False
    for _, address in accesses(write):
        steps = {axis: abs(algebra.hint(step)) for axis, step in address.axis_terms()}
        row = min(steps, key=steps.__getitem__, default=None)
        if row in divided or (row is None and not divided.isdisjoint(address.axes())):
            return True
    return False
