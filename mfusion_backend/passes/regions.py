"""Makes each of the user's regions one kernel, or as few as it can be, and says why."""

import warnings
from collections import defaultdict
from collections.abc import Iterator

from mfusion_backend.errors import FusionError, FusionWarning
from mfusion_backend.ir.graph import Graph, Op, Origin, Region
from mfusion_backend.passes.nesting import check_growth
from mfusion_backend.passes.refusals import Refusal, Rule
from mfusion_backend.passes.units import Unit, Units
from mfusion_backend.schedule.expansion import check_inlining
from mfusion_backend.schedule.inline import MAX_NODES, TooLarge, Unschedulable
from mfusion_backend.schedule.scheduler import Scheduler

MAX_REGION_OPS = 5_000  # primitives in one kernel
_MAX_SPLIT_ELEMENTS = 1200  # after inlining, in each kernel of a region that expanded too far

Problem = tuple[Op, str]


def fuse_regions(graph: Graph, units: Units, scheduler: Scheduler) -> None:
    members: dict[Region, list[Unit]] = defaultdict(list)
    for unit in units:
        if (
            unit.region is not None
            and not unit.is_on_host
            and unit.ops[0].name in ("materialize", "call")
        ):
            members[unit.region].append(unit)
    for region, own in members.items():
        calls = [unit.ops[0] for unit in own if not unit.is_group]
        groups = [unit for unit in own if unit.is_group]
        problem = _merge_most(groups, units, scheduler)
        if calls:
            reason = calls[0].attrs.get("reason")
            problem = (
                calls[0],
                f"is not compiled, as {reason}" if reason else "runs in PyTorch's library",
            )
        if problem is not None and not region.backward:
            report_split(region, problem[0].origin, problem[1])


def _merge_most(groups: list[Unit], units: Units, scheduler: Scheduler) -> Problem | None:
    """Merges all of `groups`, or else each into the latest earlier one that can take it."""
    if len(groups) < 2:
        return None
    if (refusal := region_refusal(groups, units, scheduler)) is None:
        units.merge(groups)
        return None
    splitter = _Splitter(units, limits_growth=refusal.rule == "too_large")
    kernels: list[Unit] = []
    for group in splitter.merge_runs(groups):
        for kernel in reversed(kernels[-4:]):
            if splitter.can_merge([kernel, group]):
                kernels.remove(kernel)
                group = units.merge([kernel, group])
        kernels.append(group)
    return _problem(refusal) if len(kernels) > 1 else None


class _Splitter:
    """Finds the kernels of a region that cannot be one, without scheduling each candidate."""

    def __init__(self, units: Units, *, limits_growth: bool) -> None:
        self._units = units
        # Once inlining has passed its limit, kernels keep to the limits of automatic fusion.
        # Otherwise each would be almost as large, and take seconds to compile.
        self._limits_growth = limits_growth

    def can_merge(self, parts: list[Unit]) -> bool:
        if self._units.obstacle(parts):
            return False
        body = self._units.outline(parts)[0]
        try:
            if len(body.ops) > MAX_REGION_OPS:
                return False
            if self._limits_growth and check_growth(body, _MAX_SPLIT_ELEMENTS):
                return False
            check_inlining(body, MAX_NODES)
        except Unschedulable as error:
            self._limits_growth |= isinstance(error, TooLarge)
            return False
        return True

    def merge_runs(self, groups: list[Unit]) -> Iterator[Unit]:
        """Merges each longest run of consecutive `groups`, found by exponential search."""
        while groups:
            length, step, is_growing = 1, 1, True
            while step:
                if length + step <= len(groups) and self.can_merge(groups[: length + step]):
                    length += step
                else:
                    is_growing = False
                step = 2 * step if is_growing else step // 2
            yield self._units.merge(groups[:length]) if length > 1 else groups[0]
            groups = groups[length:]


def region_refusal(parts: list[Unit], units: Units, scheduler: Scheduler) -> Refusal | None:
    if op := units.obstacle(parts):
        return Refusal("obstacle", op)
    ops = (body := units.outline(parts)[0]).ops
    if len(ops) > MAX_REGION_OPS:
        return Refusal("most_ops", ops[MAX_REGION_OPS], len(ops), MAX_REGION_OPS)
    try:
        scheduler(body)
    except Unschedulable as error:
        rule: Rule = "too_large" if isinstance(error, TooLarge) else "unschedulable"
        return Refusal(rule, error.op, detail=error.reason)
    return None


def _problem(refusal: Refusal) -> Problem:
    op = refusal.op
    assert op is not None
    if refusal.rule == "most_ops":
        return op, f"takes it past the limit of {MAX_REGION_OPS:,} primitives"
    if op.attrs.get("barrier"):
        return op, "is followed by fuse.barrier"
    return op, refusal.detail or "needs its operand in memory"


def report_split(region: Region, origin: Origin, reason: str) -> None:
    location = origin.location
    place = f"\n  {location}  {location.code}" if location else ""
    message = (
        f'region "{region.name}" cannot be one kernel{place}\n'
        f"  {origin.aten} {reason}. Move it out of the region, or end the region there."
    )
    if region.strict:
        raise FusionError(message)
    warnings.warn(message, FusionWarning, stacklevel=2)
