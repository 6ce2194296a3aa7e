"""Picks what lies along a CPU's vector lanes in each stage: one axis, or several short rows."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

import torch

from mfusion_backend.schedule.algebra import Algebra
from mfusion_backend.schedule.dots import Shape, is_dot
from mfusion_backend.schedule.lanes import Spread, spreads
from mfusion_backend.schedule.nodes import Axis, Node, Write, walk
from mfusion_backend.schedule.prices import Prices, instruction_count
from mfusion_backend.schedule.target import Target

MIN_REUSE = 8  # uses of a value that is worth hoisting
_MOST_SPREAD_NODES = 500  # in all the vectors of a group


@dataclass(eq=False)
class Draft:
    """A stage before it has buffers."""

    axes: tuple[Axis, ...]  # the last is the vector axis, once one is chosen
    sequential: frozenset[Axis] = frozenset()
    writes: list[Write] = field(default_factory=list)
    held: list[Node] = field(default_factory=list)  # computed here, and read by later stages
    is_transpose: bool = False
    dot: Shape | None = None  # if all that it holds is one matrix product, tiled for a CPU
    spread: Spread | None = None  # if its vectors span several short rows

    @property
    def is_product(self) -> bool:
        return bool(self.held) and is_dot(self.held[0])

    @property
    def is_scatter(self) -> bool:
        return bool(self.writes) and self.writes[0].is_scatter

    @property
    def roots(self) -> list[Node]:
        held = (node.args[0] if node.is_binder else node for node in self.held)
        return [*held, *(root for write in self.writes for root in write.roots)]


def share_vector_axis(*drafts: Draft) -> bool:
    is_plain = not any(draft.is_product or draft.is_scatter for draft in drafts)
    return is_plain and len({frozenset(draft.axes) for draft in drafts}) == 1


@dataclass(frozen=True)
class Chooser:
    prices: Prices
    algebra: Algebra
    target: Target
    cut: Collection[Axis]  # that a tile may not hold whole
    one_point: Collection[Axis]  # of which a tile holds no more

    def choose(self, peers: dict[Draft, list[Node]], rows: Mapping[Node, Draft]) -> None:
        """One axis for all `peers`, so that each reads the others' copies densely. Each comes with
        the nodes that it computes, and `rows` gives the earlier stage of each reduction or scan."""
        first = next(iter(peers))
        candidates = first.axes
        if first.is_scatter:
            # Colliding points keep their order, and a loop of single stores beats a scatter.
            index = first.writes[0].index
            candidates = tuple(
                a
                for a in candidates
                if (index.is_affine_in(a) and index.step(a)) or a is candidates[-1]
            )
        costs = dict.fromkeys(reversed(candidates), 0.0)
        moved: set[Node] = set()
        better: dict[tuple[Draft, Axis], Spread] = {}
        for draft, nodes in peers.items() if len(costs) > 1 else ():
            own = {axis: self._cost_per_element(draft, nodes, moved, rows, axis) for axis in costs}
            for spread, cost in self._spreads(draft, nodes, moved):
                if cost < own[axis := spread.inner[-1]]:
                    own[axis], better[draft, axis] = cost, spread
            costs = {axis: cost + own[axis] for axis, cost in costs.items()}
            moved.update(nodes)
        vector = min(costs, key=costs.__getitem__)
        for draft in peers:
            others = [axis for axis in draft.axes if axis is not vector]
            if vector in draft.sequential:  # accumulators then stay in registers
                others.sort(key=draft.sequential.__contains__)
            draft.axes = (*others, vector)
            if (draft, vector) in better:
                draft.spread = better[draft, vector]
                last = (draft.spread.along, *draft.spread.inner)
                draft.axes = (*(axis for axis in others if axis not in last), *last)

    def _spreads(
        self, draft: Draft, nodes: list[Node], earlier: set[Node]
    ) -> Iterator[tuple[Spread, float]]:
        """Each with its cost for an element."""
        if draft.held or draft.sequential or draft.is_scatter:
            return
        stored = [write.index for write in draft.writes]
        for spread in spreads(stored, draft.axes, self.target.lanes):
            vectors = len([*spread.vectors()])
            size = vectors * sum(node.dtype != torch.bool for node in nodes)
            if size > _MOST_SPREAD_NODES or any(axis in self.cut for axis in spread.inner):
                continue
            # What a row shares is hoisted, and then read from one place.
            fresh = (x for x in nodes if x not in earlier or x.op == "load")
            whole = [x for x in fresh if x.axes & {*spread.inner} and spread.along in x.axes]
            shared = {arg for x in whole for arg in x.args if spread.along in arg.axes} - {*whole}
            per_vector = 1 + (2 if spread.rows > 1 else 0.5) * len(shared) + 1.5 * len(stored)
            per_vector += sum(
                spread.price(x) if x.op == "load" else instruction_count(x) for x in whole
            )
            tail = (spread.count % spread.lanes).bit_count() * len(stored)
            yield spread, (vectors * per_vector + tail + 2) / spread.count

    def _cost_per_element(
        self,
        draft: Draft,
        nodes: list[Node],
        earlier: set[Node],
        rows: Mapping[Node, Draft],
        axis: Axis,
    ) -> float:
        """With `axis` along the lanes. What `earlier` stages computed is likely to be kept."""
        points, lanes = self.algebra.points, self.target.lanes
        is_across = axis in draft.sequential
        per_vector, per_row = 1.0, 4.0 + 10 * is_across
        for node in nodes:
            # What repeats often enough is hoisted, and then read densely.
            reuse = points(frozenset(draft.axes) - node.axes)
            if node.op == "load":
                price = self.prices.of_load(node, axis)
                if node in earlier:
                    price = min(price, 1)
                elif reuse >= 2 * MIN_REUSE:
                    price = min(price, 1 + price / min(reuse // 2, 4 * MIN_REUSE))
                per_vector += price
            elif node.op == "scan":
                per_vector += 10 * is_across
            elif node.axes and reuse < MIN_REUSE and node not in earlier:
                per_vector += instruction_count(node) * (axis in node.axes)
                per_row += instruction_count(node) * (axis not in node.axes)
        stores = (write for write in draft.writes if write.is_scatter or not write.combine)
        per_vector += 1.5 * sum(self.prices.of_store(write, axis) for write in stores)
        # Results that an earlier stage left in rows along its own vector axis.
        for result in walk(draft.roots, set(nodes).__contains__):
            if holder := rows.get(result):
                along = holder.axes[-1]
                if along is not axis and {along, axis} <= result.axes:
                    per_vector += 6 if holder.dot else 2 * lanes  # transposed, or gathered
        extent = 1 if axis in self.one_point else max(self.algebra.hint(axis.extent), 1)
        return (-(-extent // lanes) * per_vector + per_row) / extent
