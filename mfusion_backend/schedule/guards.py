"""The guards that Triton-Ascend turns into a shorter copy.

It does so for bounds on single axes of a block. Under any other mask it reads the whole block,
outside the tensor too, and then selects.
"""

from collections.abc import Collection, Iterable

from mfusion_backend.ir import sizes
from mfusion_backend.schedule.kernel import Stage
from mfusion_backend.schedule.nodes import Axis, Index, Node, walk


def bounded_axis(index: Index, blocked: Collection[Axis]) -> Axis | None:
    """The one blocked axis along which the sign of `index` changes, at most once."""
    along = [axis for axis in index.axes() if axis in blocked]
    if len(along) != 1 or not index.is_affine_in(along[0]):
        return None
    step = index.step(along[0])
    return along[0] if sizes.at_most(1, step) or sizes.at_most(step, -1) else None


def is_box(guard: Node, blocked: Collection[Axis]) -> bool:
    if guard.axes.isdisjoint(blocked):
        return True
    if guard.op == "and":
        return all(is_box(side, blocked) for side in guard.args)
    test = guard.args[0] if guard.op == "not" else guard
    return test.op == "negative" and bounded_axis(test.address, blocked) is not None


def rival_axes(stages: Iterable[Stage]) -> list[frozenset[Axis]]:
    """Of each set, at most one axis should have a block, as of a window's place and its tap."""
    loads = (x for stage in stages for x in stage.nodes if x.op == "load" and x.args)
    guards = walk(load.args[0] for load in loads if not load.address.nodes())
    return [*dict.fromkeys(x.axes for x in guards if x.op == "negative" and len(x.axes) > 1)]
