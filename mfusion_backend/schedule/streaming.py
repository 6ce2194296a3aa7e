"""Lets a CPU's attention take its keys a tile at a time, with an online softmax.

The keys become a split axis of one part, so a task carries each row's maximum and sums from tile
to tile, and its scores never outgrow the cache.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from mfusion_backend.ir import sizes
from mfusion_backend.ir.sizes import Size
from mfusion_backend.schedule.algebra import Algebra, Rewrite
from mfusion_backend.schedule.dots import is_dot
from mfusion_backend.schedule.kernel import Section, Stage, Store
from mfusion_backend.schedule.nodes import Axis, Buffer, Index, Node, nodes_of, walk
from mfusion_backend.schedule.online import Weighting, weighting_of
from mfusion_backend.schedule.phases import Nest

_MOST_WHOLE_KEYS = 512
_MOST_WHOLE_CAUSAL_KEYS = 64


@dataclass(frozen=True)
class Streamed:
    nest: Nest
    reach: tuple[Axis, Size] | None  # see `Split`


def stream_keys(nest: Nest, algebra: Algebra) -> Streamed | None:
    """None unless the nest is attention over keys that are many, or that can be skipped."""
    binders = [node for node in nodes_of(nest.writes) if node.is_binder]
    peak = next((x for x in binders if x.op == "reduce" and x.attr[0] == "maximum"), None)
    if nest.split or peak is None or len(peak.bound) != 1 or any(x.op == "scan" for x in binders):
        return None
    (keys,) = peak.bound
    weightings = {}
    for node in binders:
        if keys in node.bound and node is not peak:
            if (weighting := _weighting(node, peak)) is None:
                return None
            weightings[node] = weighting
    if not any(map(is_dot, weightings)) or any(keys in write.axes for write in nest.writes):
        return None
    finite = _finite(peak, algebra)
    # Where a masked row gives NaN, the user wrote the products, and zero times infinity counts.
    is_vanishing = all(x.shift is finite for x in weightings.values())
    reach = find_causal_reach(peak.args[0], keys, nest.outer) if is_vanishing else None
    if sizes.at_most(keys.extent, _MOST_WHOLE_CAUSAL_KEYS if reach else _MOST_WHOLE_KEYS):
        return None
    weight = algebra.apply("exp", algebra.apply("sub", peak.args[0], finite))

    def carried(node: Node) -> Node | None:
        if (own := weightings.get(node)) is None:
            return None
        key_count = algebra.cast(algebra.position(Index((), keys.extent)), node.dtype)
        body = weight
        if own.needs_headroom:
            reciprocal = algebra.apply("div", algebra.const(1.0, node.dtype), key_count)
            body = algebra.apply("mul", body, reciprocal)
        body = algebra.node("product", node.dtype, body, own.other) if own.other else body
        total = algebra.reduce("add", [keys], body)
        if own.shift is not finite:  # 1, except that a fully masked row becomes NaN
            factor = algebra.apply("exp", algebra.apply("sub", finite, own.shift))
            total = algebra.apply("mul", total, factor)
        if own.scaling:
            total = algebra.apply(own.scaling[0], total, rewrite.node(own.scaling[1]))
        return algebra.apply("mul", total, key_count) if own.needs_headroom else total

    rewrite = Rewrite(algebra, nodes=carried)
    writes = [rewrite.write(write) for write in nest.writes]
    return Streamed(Nest(writes, nest.order, (*nest.outer, keys), (keys, Axis(1))), reach)


def _weighting(total: Node, peak: Node) -> Weighting | None:
    if total.attr != ("add", peak.bound):
        return None
    found = weighting_of(total.args[0], peak.args[0], peak.axes, lambda node: node is peak)
    return None if found and found.other and peak in walk([found.other]) else found


def _finite(peak: Node, algebra: Algebra) -> Node:
    """A row may begin with tiles that are all masked."""
    is_masked = algebra.apply("eq", peak, algebra.const(-math.inf, peak.dtype))
    return algebra.apply("where", is_masked, algebra.const(0.0, peak.dtype), peak)


def find_causal_reach(score: Node, keys: Axis, outer: Sequence[Axis]) -> tuple[Axis, Size] | None:
    """The `Split.reach` of a `score` that is -inf beyond a diagonal."""
    if score.op != "where" or score.args[2].op != "const" or score.args[2].attr != -math.inf:
        return None
    condition = score.args[0]
    if condition.op != "le" or any(side.op != "position" for side in condition.args):
        return None
    key, query = (side.address for side in condition.args)
    rows = (axis for axis in outer if query.terms == Index.of(axis).terms)
    row = next(rows, None) if key == Index.of(keys) else None
    return None if row is None else (row, query.offset)


def with_rescaling(section: Section, streamed: Streamed, algebra: Algebra) -> Section:
    """Adds the stages that scale the sums down when a tile raises their row's maximum."""
    assert section.split is not None
    keys = section.split.axis
    carried = [(x, r) for x in section.stages if keys in x.sequential for r in x.reductions]
    ((home, peak),) = (pair for pair in carried if pair[1].combine == "maximum")

    def rows(stage: Stage) -> tuple[Axis, ...]:
        return tuple(axis for axis in stage.axes if axis not in stage.sequential)

    spare = Buffer("tile", peak.buffer.dtype, peak.buffer.size)
    highest, held = (algebra.load(buffer, peak.index) for buffer in (peak.buffer, spare))
    decay = algebra.apply("exp", algebra.apply("sub", held, _finite(highest, algebra)))
    added = [
        Stage(rows(home), (Store(spare, peak.index, highest),)),
        home,
        Stage(rows(home), (Store(spare, peak.index, decay),)),
    ]
    for stage, total in carried:
        if total is not peak:
            old = algebra.load(total.buffer, total.index)
            scaled = algebra.apply("mul", old, algebra.cast(held, old.dtype))
            added.append(Stage(rows(stage), (Store(total.buffer, total.index, scaled),)))
    return replace(
        section,
        stages=tuple(x for stage in section.stages for x in (added if stage is home else [stage])),
        buffers=(*section.buffers, spare),
        split=replace(section.split, reach=streamed.reach),
    )
