"""Packs the updates of many tensors, as in an optimizer's step, into a few launches.

The tensors share nothing, so clustering would give each a launch, and after several trials. The
groups that update one tensor and its state are a *bundle*. Bundles that can run side by side are
merged in order until a kernel is full. Step counts, and the scalars that follow from them, come in
earlier launches: a count that the same launch reads could not be updated in place.
"""

from collections import defaultdict
from collections.abc import Iterator

from mfusion_backend.ir.graph import Graph, Value
from mfusion_backend.ir.primitives import ELEMENTWISE
from mfusion_backend.passes.units import Unit, Units
from mfusion_backend.schedule.scheduler import Scheduler

_FEWEST_UPDATES = 4
_PLAIN = {*ELEMENTWISE, "index", "scalar", "materialize"}


def pack_updates(graph: Graph, units: Units, scheduler: Scheduler) -> None:
    new_values = {op.operands[1] for op in graph.ops if op.name == "update"}
    if len(new_values) < _FEWEST_UPDATES:
        return
    depths = _depths(units, new_values)
    levels: dict[tuple[int, bool], list[list[Unit]]] = defaultdict(list)
    for bundle in _bundles(depths, units):
        levels[depths[bundle[0]], bundle[0].is_on_host].append(bundle)
    for bundles in levels.values():
        first = bundles[0][0].ops[0].result
        # Bias corrections are dear to compile, but all alike, so their packs share one kernel.
        is_correction = not first.rank and first not in new_values
        most_ops = scheduler.target.most_nodes // (3 if is_correction else 1)
        for pack in _packs(bundles, units, most_ops):
            if not units.obstacle(pack):
                units.merge(pack).is_final = True


def _is_plain(unit: Unit, units: Units, earlier: set[Unit]) -> bool:
    """Whether it is elementwise work on inputs, so that waiting for others keeps nothing alive."""
    if not unit.is_group or unit.region or any(op.attrs.get("barrier") for op in unit.ops):
        return False
    reads_inputs = all(x.op is None or not x.rank or units.maker[x] in earlier for x in unit.reads)
    return reads_inputs and all(op.name in _PLAIN for op in units.ops_of([unit]))


def _depths(units: Units, new_values: set[Value]) -> dict[Unit, int]:
    """For each group that serves updates alone, the number of launches that must follow it."""
    plain: set[Unit] = set()
    for unit in units:
        if _is_plain(unit, units, plain):
            plain.add(unit)
    depths: dict[Unit, int] = {}
    for unit in sorted(plain, key=lambda unit: -unit.position):
        (result,) = (op.result for op in unit.ops)
        readers = [x for x in units.readers[result] if x.ops[0].name != "update"]
        is_count = not result.rank and result in new_values
        if (readers or result in new_values) and all(x in depths for x in readers):
            depths[unit] = max(
                (depths[x] + (is_count or x.ops[0].result.shape != result.shape) for x in readers),
                default=0,
            )
    return depths


def _bundles(depths: dict[Unit, int], units: Units) -> Iterator[list[Unit]]:
    """Joins the groups of one depth that read or write the same tensor, element by element."""
    seen: set[Unit] = set()
    for first in reversed(depths):
        bundle = [] if first in seen else [first]
        seen.add(first)
        for unit in bundle:
            result = unit.ops[0].result
            tensors = (x for x in (result, *unit.reads) if x.shape == result.shape)
            # All parameters may share a scalar, such as the learning rate.
            own = (x for x in tensors if x.rank or units.maker.get(x) in depths)
            for other in (u for x in own for u in (units.maker.get(x), *units.readers[x])):
                is_alike = other in depths and other.is_on_host == unit.is_on_host
                if other and is_alike and other not in seen and depths[other] == depths[unit]:
                    seen.add(other)
                    bundle.append(other)
        if bundle:
            yield bundle


def _packs(bundles: list[list[Unit]], units: Units, most_ops: int) -> Iterator[list[Unit]]:
    """A bundle that is too large for one kernel is left to clustering."""
    pack: list[Unit] = []
    taken = 0
    for bundle in bundles:
        count = sum(op.name not in ("index", "scalar") for op in units.ops_of(bundle))
        count += sum(len(unit.reads) for unit in bundle)
        if count > most_ops:
            continue
        if taken + count > most_ops:
            yield pack
            pack, taken = [], 0
        pack += bundle
        taken += count
    if pack:
        yield pack
