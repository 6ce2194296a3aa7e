"""Omits the terms of a convolution that fall on zero padding, as oneDNN does.

Multiplying them gives the same sum unless a weight is not finite. So a tiled matmul multiplies
them, and computes a tile again without them only if it finds a NaN result or such a weight.
"""

from mfusion_backend.ir import sizes
from mfusion_backend.ir.graph import Graph, Value
from mfusion_backend.schedule.algebra import Algebra, Rewrite
from mfusion_backend.schedule.dots import loads_in
from mfusion_backend.schedule.kernel import Reduction, Repair, Stage
from mfusion_backend.schedule.nodes import Axis, Buffer, Index, Node, Write

_SKIPS_PADDING = "skips padding"  # the `attr` of a `product` node


def mark_padded_products(
    writes: list[Write], group: Graph, inputs: dict[Value, Buffer], algebra: Algebra
) -> list[Write]:
    """Applies `skips_padding` of the contractions in `group`, which are told by their weights."""
    weights = set()
    for op in group.ops:
        if op.attrs.get("skips_padding"):
            source = op.operands[1]
            while source.op is not None and source.op.operands:
                source = source.op.operands[0]
            weights.add(inputs.get(source))

    def mark(node: Node) -> Node | None:
        if node.op != "product" or weights.isdisjoint(x.attr for x in loads_in(node.args[1])):
            return None
        x, weight, *total = map(rewrite.node, node.args)
        if total:  # a term of a sum that is written out
            return algebra.node("product", node.dtype, x, _mask_weight(x, weight, algebra), *total)
        attr = _SKIPS_PADDING if _find_guard(x) else None
        return algebra.node("product", node.dtype, x, weight, attr=attr)

    rewrite = Rewrite(algebra, nodes=mark)
    return [rewrite.write(write) for write in writes] if weights else writes


def lower_product(body: Node, algebra: Algebra) -> Node:
    """A reduction's `body`, for a stage that does not treat it as a matmul."""
    if body.attr is not _SKIPS_PADDING:
        return algebra.plain(body)
    x, weight = body.args
    return algebra.apply("mul", x, _mask_weight(x, weight, algebra))


def build_repair(stage: Stage, algebra: Algebra) -> Repair | None:
    """For the `stage` of a tiled matmul. None if it skips no padding."""
    (total,) = stage.reductions
    if total.value.attr is not _SKIPS_PADDING:
        return None
    result_axes = tuple(axis for axis in stage.axes if axis not in stage.sequential)
    summed_axes = tuple(axis for axis in stage.axes if axis in stage.sequential)
    checksum = Buffer("tile", total.buffer.dtype, 1)
    checksum_load = algebra.load(checksum, Index())
    # A sum is NaN if any term is. Of the weights and the results, the fewer are checked.
    checked, checked_axes = algebra.load(total.buffer, total.index), result_axes
    weight = total.value.args[1]
    if weight.op == "load" and sizes.at_most(weight.attr.size, total.buffer.size):
        checked_axes = (Axis(weight.attr.size),)
        element = algebra.load(weight.attr, Index.of(checked_axes[0]))
        checked = algebra.apply("mul", element, algebra.const(0.0, element.dtype))
    summing = Reduction(checksum, Index(), checked, "add", False)
    exact = Reduction(total.buffer, total.index, lower_product(total.value, algebra), "add", False)
    return Repair(
        Stage(checked_axes, (), (summing,), frozenset(checked_axes)),
        checksum_load,
        # `colliding` makes the loop scalar, which compiles soonest.
        Stage((*result_axes, *summed_axes), (), (exact,), stage.sequential, stage.sequential),
    )


def _find_guard(x: Node) -> Node | None:
    """The condition under which `x` is an element, not padding."""
    source = x.args[0] if x.op == "cast" else x
    return source.args[0] if source.op == "load" and source.args else None


def _mask_weight(x: Node, weight: Node, algebra: Algebra) -> Node:
    zero = algebra.const(0.0, weight.dtype)
    if x.op == "const" and x.attr == 0:
        return zero
    guard = _find_guard(x)
    return weight if guard is None else algebra.apply("where", guard, weight, zero)
