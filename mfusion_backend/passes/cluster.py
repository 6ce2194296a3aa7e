"""Decides which ops share a kernel, and outlines each group as a `fused` op.

Every stored value starts as a group of its own. The groups of a region are merged first, whatever
it costs. Then each group in turn tries to absorb its producers, and its siblings that read the
same tensor. A trial schedules the union for real, and is kept if that tile program is cheaper
than the two apart, so the cost model judges the very kernel that would run. A merge is never
tried if a path between the two groups leaves them, which would make a cycle.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import suppress

from mfusion_backend.errors import GroupFailure
from mfusion_backend.ir import sizes
from mfusion_backend.ir.graph import Graph, Op, Value
from mfusion_backend.passes.attention import fuse_attention
from mfusion_backend.passes.nesting import check_growth
from mfusion_backend.passes.refusals import Refusal, Refusals
from mfusion_backend.passes.regions import fuse_regions, region_refusal
from mfusion_backend.passes.units import Unit, Units
from mfusion_backend.passes.updates import pack_updates
from mfusion_backend.schedule.inline import Unschedulable
from mfusion_backend.schedule.scheduler import Scheduled, Scheduler

# These bound the work for each group, which keeps clustering linear in the size of the graph.
_MAX_OPS = 600
_MAX_CHAINED_LOOPS = 8  # each computes the earlier ones' operands again, so the work multiplies
_MAX_DISTANCE = 256  # launches and calls between a producer and its consumer
_MAX_SIBLING_DISTANCE = 32
_MAX_SIBLINGS = 2
# A group that grew by one store at a time would be scheduled anew for each, so long ones are joined
# from shorter ones: each round allows this many times more stores.
_GROWTH = 8


def cluster(
    graph: Graph, scheduler: Scheduler, *, auto_fuse: bool = True, refusals: Refusals | None = None
) -> Graph:
    """Afterwards, `refusals` can say why two groups are apart."""
    units = Units(graph)
    fuse_regions(graph, units, scheduler)
    if auto_fuse:
        pack_updates(graph, units, scheduler)
        fuse_attention(graph, units, scheduler)
        absorb = functools.partial(_absorb, units=units, scheduler=scheduler, refusals=refusals)
        pending, most_stores = list(units), _GROWTH
        while pending:
            pending = _round(pending, most_stores, units, absorb, graph)
            most_stores *= _GROWTH
        _pack(units, scheduler)
    outlined = _outline(graph, units)
    if refusals is not None:
        judge = functools.partial(_judge, units=units, scheduler=scheduler, auto_fuse=auto_fuse)
        refusals.close(units, dict(zip(outlined.ops, units, strict=True)), judge)
    return outlined


def _pack(units: Units, scheduler: Scheduler) -> None:
    """Joins independent groups that take less time than their launch. Each gets its own cores."""

    def is_small(unit: Unit) -> bool:
        if not unit.is_group or unit.region or unit.is_on_host or len(unit.ops) > _GROWTH:
            return False
        return _scheduled(unit, units, scheduler).cost.nanoseconds < 2 * scheduler.target.launch_ns

    for unit in filter(is_small, list(units) if scheduler.target.packs_groups else ()):
        others = [other for other in _nearby(unit, units) if is_small(other)]
        _absorb(unit, others[:_MAX_SIBLINGS], units, scheduler, None)


def _round(
    pending: list[Unit],
    most_stores: int,
    units: Units,
    absorb: Callable[[Unit, list[Unit]], Unit | None],
    graph: Graph,
) -> list[Unit]:
    """Merges groups up to `most_stores`, and returns those that might have grown beyond it."""
    held_back: list[Value] = []
    for unit in pending:
        grown = unit if unit.is_group and units.order[unit.position] is unit else None
        while grown:
            others = dict.fromkeys(_candidates(grown, units, graph))
            room = most_stores - len(grown.ops)
            small = [other for other in others if len(other.ops) <= room]
            if len(small) < len(others):
                held_back.append(unit.ops[0].result)
            grown = absorb(grown, small)
    return sorted({units.maker[x] for x in held_back}, key=lambda unit: unit.position)


def _scheduled(unit: Unit, units: Units, scheduler: Scheduler) -> Scheduled:
    unit.scheduled = unit.scheduled or scheduler(units.outline([unit])[0])
    return unit.scheduled


def _absorb(
    unit: Unit, others: list[Unit], units: Units, scheduler: Scheduler, refusals: Refusals | None
) -> Unit | None:
    for other in others:
        outcome = _forbids(other, unit, units) or _trial(other, unit, units, scheduler)
        if isinstance(outcome, Scheduled):
            merged = units.merge((other, unit))
            merged.scheduled = outcome
            return merged
        if refusals is not None:
            refusals.note((other, unit), outcome)
    return None


def _forbids(other: Unit, unit: Unit, units: Units) -> Refusal | None:
    if unit.region and other.region:
        return Refusal("regions")
    if unit.is_on_host != other.is_on_host:
        return Refusal("host")
    if unit.is_final or other.is_final:
        return Refusal("packed")
    if _feeds_a_product(other, unit, units):
        return Refusal("factor")
    if obstacle := units.obstacle((other, unit)):
        return Refusal("obstacle", obstacle)
    return None


def _trial(other: Unit, unit: Unit, units: Units, scheduler: Scheduler) -> Scheduled | Refusal:
    parts = (other, unit)
    body = units.outline(parts)[0]
    if len(body.ops) > _MAX_OPS:
        return Refusal("most_ops", found=len(body.ops), limit=_MAX_OPS)
    if (loops := _chained_loops(body)) > _MAX_CHAINED_LOOPS:
        return Refusal("most_loops", found=loops, limit=_MAX_CHAINED_LOOPS)
    try:
        if refusal := check_growth(body):
            return refusal
        together = scheduler(body)
    except Unschedulable as error:
        return Refusal("unschedulable", error.op, detail=error.reason)
    cost, apart = together.cost, [_scheduled(part, units, scheduler).cost for part in parts]
    target = scheduler.target_of(body)
    # A merge may multiply the code.
    if cost.nodes > (most_nodes := max(target.most_nodes, *(1.1 * x.nodes for x in apart))):
        return Refusal("most_nodes", found=cost.nodes, limit=most_nodes)
    if cost.hampered > sum(x.hampered for x in apart):
        return Refusal("hampered")
    allowed = target.fusion_bias * sum(x.nanoseconds for x in apart)
    if cost.nanoseconds < allowed or (
        _is_epilogue(unit, other, units, scheduler)
        and cost.products == sum(x.products for x in apart)
        and (len(together.kernel.phases) == 1 or together.kernel.uses_cubes)
    ):
        return together
    return Refusal("cost", costs=(cost, *apart))


def _judge(
    producer: Unit, unit: Unit, units: Units, scheduler: Scheduler, auto_fuse: bool
) -> Refusal | None:
    """What keeps two finished groups apart, if any rule does."""
    if unit.region and unit.region == producer.region:
        return region_refusal([producer, unit], units, scheduler)
    if not auto_fuse:
        return Refusal("regions" if unit.region and producer.region else "switched_off")
    if refusal := _forbids(producer, unit, units):
        return refusal
    if (distance := unit.position - producer.position) > _MAX_DISTANCE:
        return Refusal("distance", found=distance, limit=_MAX_DISTANCE)
    with suppress(GroupFailure):  # compiling did not need this trial
        outcome = _trial(producer, unit, units, scheduler)
        return outcome if isinstance(outcome, Refusal) else None
    return None


def _chained_loops(body: Graph) -> int:
    """The most reductions, scans and products on one path."""
    depths = dict.fromkeys(body.inputs, 0)
    for op in body.ops:
        is_loop = op.name in ("reduce", "scan", "contract")
        depths[op.result] = is_loop + max(map(depths.__getitem__, op.operands), default=0)
    return max(depths.values())


def _is_epilogue(unit: Unit, producer: Unit, units: Units, scheduler: Scheduler) -> bool:
    """A device's product was taken from the library only so that it could join this region."""
    target = scheduler.target
    multiplies = target.has_cubes or (target.blocks and target.blocks.matrix_unit)
    is_wanted = multiplies and unit.region and units.contractions(producer)
    return bool(is_wanted) and producer in units.producers(unit)


def _feeds_a_product(producer: Unit, unit: Unit, units: Units) -> bool:
    """Then each tile of the product would compute its factor again."""
    products = units.contractions(unit)
    return bool(products) and any(
        units.maker.get(x) is producer for x in units.reads_of(products, unit)
    )


def _candidates(unit: Unit, units: Units, graph: Graph) -> Iterator[Unit]:
    for producer in units.producers(unit):
        if producer.is_group and unit.position - producer.position <= _MAX_DISTANCE:
            yield producer
    shared = {x for x in unit.reads if sizes.evaluate(sizes.product(x.shape), graph.hints) > 1}
    siblings = (other for other in _nearby(unit, units) if not shared.isdisjoint(other.reads))
    yield from (sibling for sibling, _ in zip(siblings, range(_MAX_SIBLINGS), strict=False))


def _nearby(unit: Unit, units: Units) -> Iterator[Unit]:
    """The groups shortly before `unit`, nearest first."""
    earlier = units.order[max(unit.position - _MAX_SIBLING_DISTANCE, 0) : unit.position]
    return (other for other in reversed(earlier) if other and other.is_group)


def _outline(graph: Graph, units: Units) -> Graph:
    renamed: dict[Value, Value] = {}
    ops = []
    for unit in units:
        if unit.is_group:
            body, reads, writes = units.outline([unit])
            origin = next(
                (op.origin for op in body.ops if op.origin.region == unit.region),
                unit.ops[0].origin,
            )
            operands = [renamed.get(x, x) for x in reads]
            op = Op("fused", operands, {"body": body}, [x.type for x in writes], origin)
        else:
            (op,) = unit.ops
            writes = list(op.results)
            op = op.with_operands([renamed.get(x, x) for x in op.operands])
        ops.append(op)
        renamed.update(zip(writes, op.results, strict=True))
    outputs = [renamed.get(x, x) if isinstance(x, Value) else x for x in graph.outputs]
    return Graph(graph.inputs, ops, outputs, graph.hints)
