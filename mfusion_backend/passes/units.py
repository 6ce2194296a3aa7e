"""The graph as clustering sees it: an ordered list of launches and calls."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from mfusion_backend.ir.graph import Graph, Op, Region, Value
from mfusion_backend.passes.waits import is_wait
from mfusion_backend.schedule.scheduler import Scheduled


@dataclass(eq=False)
class Unit:
    """A group of `materialize` ops with all that they inline, or else one other op."""

    ops: list[Op]
    reads: dict[Value, None]  # values in memory, in a fixed order
    region: Region | None = None
    position: int = 0
    is_final: bool = False  # nothing more may join it
    scheduled: Scheduled | None = field(default=None, repr=False)
    contractions: list[Op] | None = field(default=None, repr=False)  # once they have been found

    @property
    def is_group(self) -> bool:
        return self.ops[0].name == "materialize"

    @property
    def is_on_host(self) -> bool:
        return bool(self.ops[0].attrs.get("on_host"))

    @property
    def is_effect(self) -> bool:
        return bool(self.ops[0].attrs.get("effects"))


class Units:
    """Keeps its order valid for execution through every merge."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._places = {op: place for place, op in enumerate(graph.ops)}
        self._returned = set(graph.output_values())
        self.order: list[Unit | None] = []  # a merge leaves a hole
        self.maker: dict[Value, Unit] = {}
        self.readers: dict[Value, dict[Unit, None]] = defaultdict(dict)
        for op in graph.ops:
            if not any(result.is_computed for result in op.results):
                is_group = op.name == "materialize"
                reads = self._closure([op], ())[1] if is_group else dict.fromkeys(op.operands)
                source = op.operands[0] if is_group and op.operands[0].is_computed else None
                region = (
                    source.op if source and source.op and source.op.operands else op
                ).origin.region
                self.order.append(None)
                self._enter(Unit([op], reads, region), len(self.order) - 1)

    def __iter__(self) -> Iterator[Unit]:
        return (unit for unit in self.order if unit is not None)

    def _enter(self, unit: Unit, position: int) -> None:
        self._place(unit, position)
        self.maker.update((result, unit) for op in unit.ops for result in op.results)
        for value in unit.reads:
            self.readers[value][unit] = None

    def _place(self, unit: Unit, position: int) -> None:
        self.order[position], unit.position = unit, position

    def producers(self, unit: Unit) -> list[Unit]:
        """Nearest first."""
        makers = {self.maker[value] for value in unit.reads if value in self.maker}
        return sorted(makers, key=lambda maker: -maker.position)

    def contractions(self, unit: Unit) -> list[Op]:
        if unit.contractions is None:
            ops = self.ops_of([unit]) if unit.is_group else []
            unit.contractions = [op for op in ops if op.name == "contract"]
        return unit.contractions

    def ops_of(self, groups: Sequence[Unit]) -> list[Op]:
        """Their stores, and all that those inline."""
        stores = [op for group in groups for op in group.ops]
        return self._closure(stores, stores)[0]

    def reads_of(self, ops: Sequence[Op], unit: Unit) -> Iterable[Value]:
        """The values in memory that some of the ops in `unit` need."""
        return self._closure(ops, unit.ops)[1]

    def _closure(
        self, stores: Sequence[Op], inside: Iterable[Op]
    ) -> tuple[list[Op], dict[Value, None]]:
        """The ops that `stores` need, in order, and the values in memory that those read."""
        members, found, stack = set(inside), set(stores), list(stores)
        while stack:
            for x in stack.pop().operands:
                if x.op is not None and x.op not in found and (x.is_computed or x.op in members):
                    found.add(x.op)
                    stack.append(x.op)
        ops = sorted(found, key=self._places.__getitem__)
        return ops, {x: None for op in ops for x in op.operands if x.op not in found}

    def outline(self, parts: Sequence[Unit]) -> tuple[Graph, list[Value], list[Value]]:
        """The body of one kernel for `parts`, and the values that it reads and writes."""
        stores = sorted((op for part in parts for op in part.ops), key=self._places.__getitem__)
        needed = [
            op
            for op in stores
            if op.result in self._returned or any(x not in parts for x in self.readers[op.result])
        ]
        ops, reads = self._closure(needed, stores)
        inputs = [Value(x.type) for x in reads]
        renamed, body = dict(zip(reads, inputs, strict=True)), []
        # Layers share their scalars. Placed at their first use, they leave equal layers equal.
        for user in (op for op in ops if op.operands):
            for op in (*(x.op for x in user.operands if x.op and x not in renamed), user):
                body.append(op.with_operands([renamed[x] for x in op.operands]))
                renamed[op.results[0]] = body[-1].results[0]
        writes = [op.result for op in needed]
        return (
            Graph(inputs, body, [renamed[x] for x in writes], self._graph.hints),
            list(reads),
            writes,
        )

    def obstacle(self, parts: Sequence[Unit]) -> Op | None:
        """An op that keeps `parts` from being one launch."""
        for store in (op for part in parts for op in part.ops if op.attrs.get("barrier")):
            if any(store.result in part.reads for part in parts):
                return store
        positions = [part.position for part in parts]
        for unit in filter(None, self.order[min(positions) : max(positions)]):
            if is_wait(unit.ops[0]):
                return unit.ops[0]
        delayed = self._delayed(parts)
        for unit in delayed:
            if unit.ops[0].name == "update" or any(
                part in parts for op in unit.ops for x in op.results for part in self.readers[x]
            ):
                return unit.ops[0]
        return None

    def _delayed(self, parts: Sequence[Unit]) -> list[Unit]:
        """The units between the first and the last of `parts` that must run after one of them."""
        positions = [part.position for part in parts]
        waiting, delayed, has_delayed_effect = set(parts), [], False
        for unit in self.order[min(positions) + 1 : max(positions)]:
            if (
                unit is not None
                and unit not in parts
                and (
                    unit.ops[0].name == "update"
                    or (has_delayed_effect and unit.is_effect)
                    or any(self.maker.get(value) in waiting for value in unit.reads)
                )
            ):
                waiting.add(unit)
                delayed.append(unit)
                has_delayed_effect |= unit.is_effect
        return delayed

    def merge(self, parts: Sequence[Unit]) -> Unit:
        """The merged unit runs in the place of the last part. There must be no `obstacle`."""
        delayed = self._delayed(parts)
        first, last = min(part.position for part in parts), max(part.position for part in parts)
        ops = [op for part in parts for op in part.ops]
        made = {op.result for op in ops}
        reads = {value: None for part in parts for value in part.reads if value not in made}
        merged = Unit(ops, reads, next((part.region for part in parts if part.region), None))
        for part in parts:
            self.order[part.position] = None
            for value in part.reads:
                del self.readers[value][part]
        if delayed:
            moved = set(delayed)
            early = [unit for unit in self.order[first:last] if unit and unit not in moved]
            self.order[first:last] = [None] * (last - first)
            for position, unit in enumerate(early, first):
                self._place(unit, position)
            for position, unit in enumerate(delayed, last + 1 - len(delayed)):
                self._place(unit, position)
        self._enter(merged, last - len(delayed))
        return merged
