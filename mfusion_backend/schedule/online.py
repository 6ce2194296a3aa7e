"""Finds the sums of a softmax that can be taken in the same pass as its maximum.

They are kept relative to the largest value so far, and scaled down whenever that grows.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from mfusion_backend.schedule.kernel import Section, Stage
from mfusion_backend.schedule.nodes import Axis, Node, walk


@dataclass(frozen=True)
class Weighting:
    """The body of a sum of exp(score - shift), or of its product with `other`."""

    shift: Node  # the row's maximum, or zero in its stead
    scaling: tuple[str, Node] | None  # of the weights: `mul` or `div` by a value for each row
    other: Node | None

    @property
    def needs_headroom(self) -> bool:
        """Whether the sum could overflow because `scaling` is applied after it, not before. Each
        weight is then divided by the number of terms, and the scaled sum multiplied by it."""
        return self.scaling is not None and self.other is not None


@dataclass(frozen=True)
class Follower(Weighting):
    stage: Stage


def weighting_of(
    body: Node, score: Node, rows: frozenset[Axis], is_peak: Callable[[Node], bool]
) -> Weighting | None:
    power, other = body.args[:2] if body.op == "product" else (body, None)
    scaling = None
    if power.op in ("mul", "div") and power.args[1].axes <= rows:
        power, scaling = power.args[0], (power.op, power.args[1])
    if power.op != "exp" or power.args[0].op != "sub" or power.args[0].args[0] is not score:
        return None
    peak = shift = power.args[0].args[1]
    if shift.op == "where" and shift.args[1].op == "const" and shift.args[1].attr == 0:
        peak = shift.args[2]
    return Weighting(shift, scaling, other) if is_peak(peak) else None


def find_online(section: Section, looped: Collection[Axis]) -> dict[Stage, list[Follower]]:
    """By the stage that takes the maximum of a row of several blocks."""
    passes = [stage for stage in section.stages if _is_one_pass(stage, looped)]
    found = {
        peak: [x for stage in passes if (x := _follower(stage, peak))]
        for peak in passes
        if peak.reductions[0].combine == "maximum"
    }
    return {peak: followers for peak, followers in found.items() if followers}


def _is_one_pass(stage: Stage, looped: Collection[Axis]) -> bool:
    return (
        not stage.stores
        and [x.accumulates for x in stage.reductions] == [False]
        and len(stage.sequential) == 1
        and stage.sequential == {axis for axis in stage.axes if axis in looped}
    )


def _follower(stage: Stage, peak: Stage) -> Follower | None:
    (total,), (maximum,) = stage.reductions, peak.reductions
    if total.combine != "add" or stage.sequential != peak.sequential:
        return None

    def is_peak(node: Node) -> bool:
        return node.op == "load" and (node.attr, node.index) == (maximum.buffer, maximum.index)

    found = weighting_of(total.value, maximum.value, maximum.index.axes(), is_peak)
    others = walk([found.other] if found and found.other else [])
    if found is None or any(x.op == "load" and x.attr.space == "tile" for x in others):
        return None
    return Follower(found.shift, found.scaling, found.other, stage)
