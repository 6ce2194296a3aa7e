"""Makes indexing affine: splits axes to remove divisions, and cuts them to remove guards.

A division that no split removes, or a guard that no cut settles, stays and is computed for each
element.
"""

from mfusion_backend.ir import sizes
from mfusion_backend.ir.pointwise import POINTWISE
from mfusion_backend.ir.sizes import Size
from mfusion_backend.schedule.algebra import Algebra, Rewrite, bounds, is_negative
from mfusion_backend.schedule.dots import factors
from mfusion_backend.schedule.lanes import short_axes
from mfusion_backend.schedule.nodes import Axis, Index, Node, Write, nodes_of

# Padding on k axes cuts a write into 3^k pieces, each with a copy of the code.
_SPARE_CUTS = 12
# Each cut rewrites a whole piece. Without a budget, the work would be guards times nodes.
_SPARE_REWRITES = 30_000
_REWRITES_PER_NODE = 12  # halving a cat of 4,096 parts
_MAX_PEELED_GUARDS = 16
_SHORT_ROW = 32  # its borders would be too much of it
SPANNED_ROWS = range(5, 16)  # the pieces of shorter ones are interleaved instead
_MOST_SPANNED_NODES = 60


def make_affine(write: Write, algebra: Algebra, *, spans_rows: bool = False) -> list[Write]:
    """Where a vector `spans_rows`, guards within short ones cost nothing, and are not cut."""
    nodes = nodes_of([write])
    cuts_left = _SPARE_CUTS + sum(node.op == "negative" for node in nodes)
    rewrite_budget = _SPARE_REWRITES + _REWRITES_PER_NODE * len(nodes)
    pending, done = [write], []
    while pending:
        write = pending.pop()
        nodes = nodes_of([write])
        fixed = scan_axes(nodes)
        if split := _find_split(nodes, fixed):
            pending.append(split_axis(write, *split, algebra))
            continue
        fixed |= _ordered_axes(write) | (_spanned_axes(write, nodes) if spans_rows else set())
        if cuts_left and rewrite_budget > 0 and (cut := _find_cut(write, nodes, fixed)):
            cuts_left -= 1
            rewrite_budget -= len(nodes)
            pending.extend(reversed(cut_axis(write, *cut, algebra)))
        else:
            done.append(lower_multiply_adds(write, nodes, algebra))
    return done


def lower_multiply_adds(write: Write, nodes: list[Node], algebra: Algebra) -> Write:
    """The terms of a written-out contraction need be told apart no longer."""

    def plain(node: Node) -> Node | None:
        if node.op != "product" or len(node.args) < 3:
            return None
        a, b, total = map(rewrite.node, node.args)
        if node.dtype.is_floating_point:
            return algebra.apply("fma", a, b, total)
        return algebra.apply("add", total, algebra.apply("mul", a, b))

    rewrite = Rewrite(algebra, nodes=plain)
    return rewrite.write(write) if any(node.op == "product" for node in nodes) else write


def scan_axes(nodes: list[Node]) -> set[Axis]:
    return {node.bound[0] for node in nodes if node.op == "scan"}


def _ordered_axes(write: Write) -> set[Axis]:
    return set(write.axes) if write.is_scatter else set()


def _spanned_axes(write: Write, nodes: list[Node]) -> set[Axis]:
    """Each lane computes both sides of a guard, so there must be little to compute."""
    short = short_axes(write.index)
    if not short or len(short) == len(write.axes) or short[-1].extent not in SPANNED_ROWS:
        return set()
    indices = (node.index for node in nodes if node.index)
    is_known = all(not x.nodes() and all(type(n) is int for _, n in x.terms) for x in indices)
    is_cheap = all(POINTWISE[x.op].cost < 3 for x in nodes if x.op in POINTWISE)
    is_plain = not write.value.depth and len(nodes) <= _MOST_SPANNED_NODES
    return set(short) if is_known and is_cheap and is_plain else set()


def split_axis(write: Write, axis: Axis, inner: Size, algebra: Algebra) -> Write:
    """Replaces `axis` by two, of which the second has `inner` elements."""
    high, low = Axis(sizes.exact_div(axis.extent, inner)), Axis(inner)
    return Rewrite(algebra, {axis: Index(((high, inner), (low, 1)))}).write(write)


def can_split(axis: Axis, inner: Size | None) -> bool:
    if inner is None or inner == 1 or not sizes.at_most(1, inner):
        return False
    return sizes.exact_div(axis.extent, inner) not in (None, 1)


def cut_axis(write: Write, axis: Axis, at: Size, algebra: Algebra) -> list[Write]:
    """Runs `axis` up to `at` and from there on apart: in two writes, or in two reductions."""
    sides = [{axis: side} for side in _sides(axis, at)]
    if axis in write.axes:
        return [Rewrite(algebra, side).write(write) for side in sides]

    def halve(node: Node) -> Node | None:
        if node.op != "reduce" or axis not in node.bound:
            return None
        return algebra.apply(node.attr[0], *(Rewrite(algebra, side).node(node) for side in sides))

    return [Rewrite(algebra, nodes=halve).write(write)]


def _sides(axis: Axis, at: Size) -> tuple[Index, Index]:
    return Index.along(Axis(at)), Index.along(Axis(sizes.sub(axis.extent, at))).shifted(at)


def _find_split(nodes: list[Node], fixed: set[Axis]) -> tuple[Axis, Size] | None:
    for node in nodes:
        if node.op == "quotient":
            for axis, step in node.address.axis_terms():
                inner = sizes.exact_div(node.attr, -step if sizes.at_most(step, 0) else step)
                if axis not in fixed and can_split(axis, inner):
                    return axis, inner
    return None


def _find_cut(write: Write, nodes: list[Node], fixed: set[Axis]) -> tuple[Axis, Size] | None:
    # The newest choice is the outermost, so a long cat is halved rather than peeled.
    # A convolution's guards would cut it to pieces. Only those that vary along a vector are dear.
    packed = set(factors(node for node in nodes if len(node.args) == 2))
    windows = set(factors(node for node in nodes if len(node.args) == 3))
    dense = {axis for axis, step in write.index.axis_terms() if step == 1}
    dense = {axis for axis in dense if not sizes.at_most(axis.extent, _SHORT_ROW)}
    nodes = [x for x in nodes if x not in packed and (x not in windows or x.axes & dense)]
    choices = [node.args[0] for node in reversed(nodes) if node.op == "where"]
    for guard in (*choices, *nodes):
        if guard.op == "negative":
            for axis, _ in guard.address.axis_terms():
                if axis not in fixed and (at := _turning_point(guard.address, axis)) is not None:
                    return axis, _prefer_median(nodes, axis, at)
    return None


def _prefer_median(nodes: list[Node], axis: Axis, at: Size) -> Size:
    """The median turning point if many guards depend on `axis`, and otherwise `at`.

    A sum of n padded terms has no outermost guard, and peeling it would take n * n rewrites.
    """
    guards = [node for node in nodes if node.op == "negative" and axis in node.axes]
    if len(guards) <= _MAX_PEELED_GUARDS or not isinstance(at, int):
        return at
    found = (_turning_point(guard.address, axis) for guard in guards)
    points = sorted({at, *(point for point in found if isinstance(point, int))})
    return points[len(points) // 2]


def _turning_point(index: Index, axis: Axis) -> Size | None:
    """Where along `axis` the sign of `index` changes, give or take one step."""
    step = index.step(axis)
    if sizes.at_most(step, 0):
        index, step = Index.sum([(index, -1)], -1), -step
    rest = Index.sum([(index, 1), (Index.of(axis), -step)])
    if (limits := bounds(rest)) is None or not sizes.at_most(1, step):
        return None
    first, last = (sizes.ceil_div(sizes.simplify(-limit), step) for limit in reversed(limits))
    if all(isinstance(size, int) for size in (first, last, axis.extent)):
        inside = [at for at in (first, last) if 0 < at < axis.extent]
        return inside[0] if inside and last - first <= 1 else None
    if first != last or not (sizes.at_most(0, first) and sizes.at_most(first, axis.extent)):
        return None
    signs = [is_negative(Index.sum([(rest, 1), (side, step)])) for side in _sides(axis, first)]
    return first if signs == [True, False] and first not in (0, axis.extent) else None
