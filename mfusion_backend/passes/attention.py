"""Makes one group of each chain of product, softmax and product, however it is spelled.

Its scores then stay on chip. No single merge along such a chain pays, so clustering would not
find it. The groups of `scaled_dot_product_attention` and of its backward are merged at any size.
"""

from mfusion_backend.errors import GroupFailure
from mfusion_backend.ir import sizes
from mfusion_backend.ir.graph import Graph, Op
from mfusion_backend.passes.units import Unit, Units
from mfusion_backend.schedule.inline import MAX_UNROLLED, Unschedulable
from mfusion_backend.schedule.scheduler import Scheduler
from mfusion_backend.schedule.scores import ATTENTION_BACKWARD, ATTENTION_FORWARD, has_many_queries

_MAX_GROUPS = 12  # in a chain
_MAX_WIDTH = 512  # of a head; a deeper product is better off with tiles of its own


def fuse_attention(graph: Graph, units: Units, scheduler: Scheduler) -> None:
    if scheduler.target.has_cubes:  # they would stay idle
        return
    for aten in (ATTENTION_FORWARD, ATTENTION_BACKWARD):
        _fuse_op(aten, units, scheduler)
    for last in list(units):
        if last.region is None and not last.is_final and units.contractions(last):
            chain = _chain(last, units, graph)
            if chain and not units.obstacle(chain):
                _merge(chain, units, scheduler)


def _fuse_op(aten: str, units: Units, scheduler: Scheduler) -> None:
    """Merges the groups of each use of the op `aten`, whatever that costs at the size hints."""
    for component in _find_components(aten, units):
        if len(component) < 2 or units.obstacle(component):
            continue
        matmuls = (op for unit in component for op in units.contractions(unit))
        if aten == ATTENTION_FORWARD and not any(map(has_many_queries, matmuls)):
            continue
        try:
            scheduled = scheduler(units.outline(component)[0])
        except Unschedulable as error:
            score_shape = component[0].ops[0].result.shape[-2:]
            if any(sizes.at_most(n, MAX_UNROLLED) for n in score_shape):
                continue  # the sums are unrolled, and the scores grow with one length only
            raise GroupFailure([error.op.origin]) from error  # the library stores no scores
        merged = units.merge(component)
        merged.scheduled, merged.is_final = scheduled, aten == ATTENTION_BACKWARD


def _find_components(aten: str, units: Units) -> list[list[Unit]]:
    """The sets of groups that pass scores to each other. Uses of `aten` may share their scores."""
    score_units: set[Unit] = set()  # each stores scores, or a statistic of their rows
    components: dict[Unit, list[Unit]] = {}
    for unit in units:
        if not unit.is_group or unit.region or unit.ops[0].origin.aten != aten:
            continue
        matmuls = units.contractions(unit)
        sources = [x for x in units.producers(unit) if x in score_units]
        if not matmuls and not sources:
            continue
        if not any(units.maker.get(x) in sources for x in units.reads_of(matmuls, unit)):
            score_units.add(unit)
        component = [*dict.fromkeys(x for source in sources for x in components[source]), unit]
        components.update(dict.fromkeys(component, component))
    return [component for unit, component in components.items() if unit is component[-1]]


def _merge(chain: list[Unit], units: Units, scheduler: Scheduler) -> None:
    body = units.outline(chain)[0]
    if not {"exp", "reduce"} <= {op.name for op in body.ops}:
        return
    try:
        scheduled = scheduler(body)
    except Unschedulable:
        return
    if scheduled.cost.products <= 2 and len(scheduled.kernel.phases) == 1:
        units.merge(chain).scheduled = scheduled


def _chain(last: Unit, units: Units, graph: Graph) -> list[Unit]:
    """The groups from the nearest earlier product whose results `last` sums over, up to `last`."""

    def extents(op: Op) -> tuple[int, int]:
        shape = [sizes.evaluate(size, graph.hints) for size in op.operands[0].shape]
        depth = int(sizes.product(shape[axis] for axis in op.attrs["axes"]))
        return depth, shape[len(shape) - len(op.attrs["axes"]) - 1]

    length, _ = extents(units.contractions(last)[0])
    found, pending = [last], [last]
    while pending and len(found) < _MAX_GROUPS:
        for producer in units.producers(pending.pop(0)):
            if producer in found or not producer.is_group or producer.region:
                continue
            products = units.contractions(producer)
            if not products:
                found.append(producer)
                pending.append(producer)
            elif (shape := extents(products[0]))[1] == length and shape[0] <= _MAX_WIDTH:
                chain = [producer]
                for unit in sorted(found, key=lambda unit: unit.position):
                    chain += [unit] * any(x in chain for x in units.producers(unit))
                if len(chain) > 2:
                    return chain
    return []
