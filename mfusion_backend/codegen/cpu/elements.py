"""Evaluates a stage's nodes and stores at one point of its loops."""

from collections.abc import Callable, Sequence

import torch

from mfusion_backend.codegen.cpu.context import Point, Routine
from mfusion_backend.codegen.cpu.memory import Memory
from mfusion_backend.codegen.cpu.vectors import Vec
from mfusion_backend.ir.primitives import compute_type
from mfusion_backend.schedule.kernel import Stage, Store
from mfusion_backend.schedule.nodes import EXACT, Axis, Node
from mfusion_backend.schedule.prices import MAX_SHUFFLED_STEP
from mfusion_backend.schedule.target import CACHE_LINE

Scan = Callable[[Node, Vec], Vec]  # gives a `running` node's value from that of its body


class Elements:
    def __init__(self, routine: Routine, stage: Stage) -> None:
        self._routine = routine
        self._vectors = routine.vectors
        self._stage = stage
        self.memory = Memory(routine)
        self.nodes = stage.nodes
        foreign = routine.module.foreign
        self._foreign: set[Node] = set()
        for node in self.nodes:
            if node.dtype.is_floating_point and node.dtype != torch.bfloat16:
                is_source = node.op == "bitcast" or (node.op == "load" and node.attr in foreign)
                if is_source or not self._foreign.isdisjoint(node.args):
                    self._foreign.add(node)
        foreign.update(s.buffer for s in stage.statements if s.value in self._foreign)

    def compute(self, point: Point, scan: Scan | None = None) -> None:
        """Adds to `point` every node whose axes it fixes, so each lands in its outermost loop."""
        fixed = frozenset(point.positions)
        for node in self.nodes:
            if node not in point.values and node.axes <= fixed:
                lanes = point.lanes if point.varies(node) else 1
                args = [self.value(arg, point, lanes) for arg in node.args]
                if node.op == "running":
                    assert scan is not None
                    point.values[node] = scan(node, args[0])
                else:
                    point.values[node] = self._evaluate(node, args, point, lanes)

    def value(self, node: Node, point: Point, lanes: int) -> Vec:
        known = point.values[node]
        return known if known.lanes == lanes else self._vectors.broadcast(known, lanes)

    def _evaluate(self, node: Node, args: list[Vec], point: Point, lanes: int) -> Vec:
        vectors, memory = self._vectors, self.memory
        tail = point.mask if point.vector in node.axes else None
        match node.op:
            case "const":
                return vectors.constant(node.attr, node.dtype, lanes)
            case "position":
                return memory.each_lane(node.address, point, lanes, node.dtype)
            case "negative":
                return memory.is_negative(node.address, point, lanes)
            case "quotient":
                return self._floor_quotient(node, point, lanes)
            case "load" if lanes > 1 and node.args and point.vector not in node.args[0].axes:
                guard = point.values[node.args[0]]
                return memory.load_if(guard, node.attr, node.address, point, lanes, tail)
            case "load":
                return memory.load(node.attr, node.address, point, lanes, self._all(tail, *args))
            case "checked":
                bound, failure = node.attr
                limit = memory.splat(self._routine.size(bound), lanes)
                unsigned = [vectors.bitcast(x, torch.uint64) for x in (limit, args[0])]
                is_outside = vectors.apply("le", *unsigned)
                self._routine.fail_if_any(
                    self._all(tail, is_outside, *args[1:]) or is_outside, failure
                )
                return args[0]
            case "require":
                is_wrong = vectors.apply("not", args[1])
                self._routine.fail_if_any(self._all(tail, is_wrong) or is_wrong, node.attr)
                return args[0]
            case "after":
                return args[0]
            case "cast" if node.attr is EXACT:
                return args[0].viewed(node.dtype)
            case "cast":
                is_quiet = node.args[0] not in self._foreign
                return vectors.cast(args[0], node.dtype, quiet_payload=is_quiet)
            case "bitcast":
                return vectors.bitcast(args[0], node.dtype)
        return vectors.apply(node.op, *args)

    def _all(self, first: Vec | None, *others: Vec) -> Vec | None:
        for other in others:
            first = other if first is None else self._vectors.apply("and", first, other)
        return first

    def _floor_quotient(self, node: Node, point: Point, lanes: int) -> Vec:
        vectors, memory = self._vectors, self.memory
        dividend = memory.each_lane(node.address, point, lanes)
        sign = vectors.apply("shr", dividend, memory.splat(63, lanes))
        divisor = memory.splat(self._routine.size(node.attr), lanes)
        # For a negative n, n // d is the complement of (~n) // d.
        return vectors.apply(
            "xor", vectors.apply("div", vectors.apply("xor", dividend, sign), divisor), sign
        )

    def store(self, point: Point) -> None:
        for buffer, index in self._stage.fetches:
            origin = self.memory.address(buffer, index, point)
            length = point.lanes * int(index.step(self._stage.axes[-1]))
            for offset in range(0, length, CACHE_LINE // buffer.dtype.itemsize):
                self.memory.prefetch(buffer, origin, offset)
        self._store_all(point)

    def _store_all(self, point: Point) -> None:
        for group in _interleaved(self._stage.stores, point.vector):
            values = [self.value(store.value, point, point.lanes) for store in group]
            buffer, index, combine = group[0].buffer, group[0].index, group[0].combine
            if len(group) > 1:
                self.memory.store_interleaved(buffer, index, point, values)
            elif combine is None:
                self.memory.store(buffer, index, point, values[0])
            else:
                old = self.memory.load(buffer, index, point, point.lanes, point.mask)
                self.memory.store(buffer, index, point, self._combined(combine, old, values[0]))

    def _combined(self, combine: str, old: Vec, new: Vec) -> Vec:
        vectors = self._vectors
        if old.dtype == torch.bool:
            return vectors.apply("or" if combine in ("add", "maximum") else "and", old, new)
        wide = [vectors.cast(x, compute_type(x.dtype)) for x in (old, new)]
        return vectors.cast(vectors.apply(combine, *wide), old.dtype)


def _interleaved(stores: Sequence[Store], vector: Axis | None) -> list[list[Store]]:
    """Groups the strided stores that together fill a dense range, in the order of addresses."""
    left = {(store.buffer, store.index): store for store in stores}
    groups = []
    for store in stores:
        step = store.index.step(vector) if vector and not store.index.nodes() else 1
        if isinstance(step, int) and 1 < step <= MAX_SHUFFLED_STEP:
            places = [(store.buffer, store.index.shifted(k)) for k in range(step)]
            if all(place in left for place in places):
                groups.append([left.pop(place) for place in places])
    return [*groups, *([store] for store in left.values())]
