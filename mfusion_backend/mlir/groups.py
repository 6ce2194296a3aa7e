"""Carries the compiler's kernels back to the ops of the function that it compiled.

The result is made of the user's own ops, so it computes the same whatever is decided here. An op
that several kernels recompute is copied into each. One that the compiler cuts in two goes whole to
the kernel that finishes it, and one that is partly a library call stays in the caller.
"""

import graphlib
import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from mfusion_backend.ir.graph import Graph, Op, Origin
from mfusion_backend.ir.graph import Value as IRValue
from mfusion_backend.mlir import dialect
from mfusion_backend.mlir.dialect import Operation, Value, maker
from mfusion_backend.mlir.reader import Program
from mfusion_backend.schedule.scheduler import is_on_host

_MOVES = ("index", "reshape", "cast", "materialize", "view")


@dataclass(eq=False)
class Group:
    members: set[Operation]  # whose results the kernel computes
    loads: set[Operation]  # whose results it reads from memory
    ops: list[Operation] = field(default_factory=list)
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)


type Step = Group | Operation


class Marks:
    """Gives the primitives that make an op's results an origin of their own. Passes keep it."""

    def __init__(self, imported: Graph, program: Program) -> None:
        self._marks: dict[int, tuple[Origin, Operation]] = {}
        self.calls: set[Operation] = set()
        final = set(imported.output_values())
        for op in reversed(imported.ops):
            source = program.ops.get(op.origin.location)
            is_final = not final.isdisjoint(op.results)
            for x in op.operands:
                is_inner = x.op is not None and x.op.origin.location == op.origin.location
                if not is_inner or (is_final and op.name in _MOVES):
                    final.add(x)
            if op.name == "call" and source in program.computing:
                self.calls.add(source)
            if is_final and source is not None and op.name != "scalar":
                op.origin = replace(op.origin)
                self._marks[id(op.origin)] = op.origin, source

    def of(self, ops: Iterable[Op | None]) -> set[Operation]:
        keys = (id(op.origin) for op in ops if op is not None and op.name != "scalar")
        return {self._marks[key][1] for key in keys if key in self._marks}


def arrange(function: Operation, program: Program, marks: Marks, fused: Graph) -> list[Step]:
    """What the function will hold, in order, besides its bindings of shapes."""
    grouping = _Grouping(function, program, marks, fused)
    while True:
        waits = grouping.connect()
        try:
            return grouping.ordered(waits)
        except graphlib.CycleError as error:
            grouping.split(error.args[1])


class _Grouping:
    def __init__(self, function: Operation, program: Program, marks: Marks, fused: Graph) -> None:
        ops = dialect.operations(function)
        self.places = {op: place for place, op in enumerate(ops)}
        values = (*dialect.arguments(function), *(x for op in ops for x in op.results))
        self.ranks = {x: rank for rank, x in enumerate(values)}
        self.fixed = [*program.fixed, ops[-1]]
        self.symbols = [op for op in ops if op.name == dialect.SYMBOL]
        folded = marks.of(op for op in fused.ops if op.name == "constant")
        sizes = (x for x in ops if x.name == "torch.aten.size.int" and not maker(x.operands[0]))
        self.outer = {*self.fixed, *self.symbols, *program.weights, *marks.calls, *folded, *sizes}
        self.storing: dict[Operation, Group] = {}
        holding: dict[Operation, Group] = {}
        for op in fused.ops:
            if op.name == "fused" and not is_on_host(body := op.attrs["body"]):
                loads = (_store_of(x) for x in op.operands)
                group = Group(marks.of(body.ops), marks.of(loads))
                for source in marks.of(x.op for x in body.outputs) - self.outer:
                    self.storing.setdefault(source, group)
                for source in group.members - self.outer:
                    if source in program.computing:
                        holding.setdefault(source, group)
        self.providers = holding | self.storing

    def is_inside(self, op: Operation | None, group: Group) -> bool:
        if op is None or op in self.outer:
            return False
        is_recomputed = op in group.members and op not in group.loads
        return self.storing.get(op, group) is group or is_recomputed

    def connect(self) -> dict[Step, set[Step]]:
        """Fills in the groups, from the results backwards. Gives what each step waits for."""
        waits: dict[Step, set[Step]] = {op: set() for op in (*self.symbols, *self.fixed)}
        for before, after in itertools.pairwise(self.fixed):
            waits[after].add(before)
        bodies: dict[Step, set[Operation]] = defaultdict(set, {op: {op} for op in self.fixed})
        outputs: dict[Group, set[Value]] = {}
        pending: list[tuple[Step, Value]] = [
            (op, x) for op in self.fixed for x in dialect.needs(op)
        ]
        while pending:
            user, value = pending.pop()
            if (op := maker(value)) is None:
                continue
            if isinstance(user, Group) and self.is_inside(op, user):
                step: Step = user
            else:
                step = self.providers.get(op, op)
                waits[user].add(step)
                if isinstance(step, Group):
                    outputs.setdefault(step, set()).add(value)
            waits.setdefault(step, set())
            if op not in bodies[step]:
                bodies[step].add(op)
                pending += [(step, x) for x in dialect.needs(op)]
        for group in outputs:
            body = bodies[group]
            group.ops = sorted(body, key=self.places.__getitem__)
            operands = (x for op in group.ops for x in op.operands if maker(x) not in body)
            group.inputs = sorted(set(operands), key=self.ranks.__getitem__)
            group.outputs = [x for op in group.ops for x in op.results if x in outputs[group]]
        return waits

    def ordered(self, waits: dict[Step, set[Step]]) -> list[Step]:
        """As near to the function's own order as can be. A group stands where its last op stood."""
        sorter = graphlib.TopologicalSorter(waits)
        sorter.prepare()
        ready: list[tuple[int, Step]] = []
        steps = []
        while sorter.is_active():
            for step in sorter.get_ready():
                op = step.ops[-1] if isinstance(step, Group) else step
                heapq.heappush(ready, (self.places[op], step))
            steps.append(heapq.heappop(ready)[1])
            sorter.done(steps[-1])
        return steps

    def split(self, cycle: list[Step]) -> None:
        """An op such as `ones_like` needs an operand that no kernel reads, and so may wait for its
        own group. Groups with one result cannot form a cycle."""
        groups = (x for x in cycle if isinstance(x, Group) and len(set(map(maker, x.outputs))) > 1)
        group = next(groups)
        first = maker(group.outputs[0])
        self.providers[first] = self.storing[first] = Group(group.members, set(group.loads))
        group.loads.add(first)


def _store_of(x: IRValue) -> Op | None:
    """The op that writes the memory of `x`, also inside a kernel."""
    while x.op is not None and x.op.name == "view":
        x = x.op.operands[0]
    if x.op is not None and x.op.name == "fused":
        x = x.op.attrs["body"].outputs[x.op.results.index(x)]
    return x.op
