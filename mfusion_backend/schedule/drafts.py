"""Sorts a loop nest's work into stages, and decides what they keep on chip for each other."""

from collections.abc import Callable, Collection

import torch

from mfusion_backend.schedule.algebra import Algebra
from mfusion_backend.schedule.dots import is_dot, own_axes, shape_of
from mfusion_backend.schedule.nodes import Axis, Index, Node, Write, walk
from mfusion_backend.schedule.phases import Nest
from mfusion_backend.schedule.prices import Prices, instruction_count
from mfusion_backend.schedule.target import Target
from mfusion_backend.schedule.vector_axis import MIN_REUSE, Chooser, Draft, share_vector_axis

_KEEP_COST = 3  # a store and a load cost about this many instructions
_HOIST_COST = 6
_SHORT_ROW = 256  # up to here, what is computed once for a row is a large part of its work
_NEVER_HELD = ("checked", "quotient", "product")  # parts of an address or of a reduction


def is_own_position(scan: Node) -> bool:
    return scan.index == Index.of(scan.bound[0]) and len(scan.args) == 1


class Drafter:
    def __init__(
        self, nest: Nest, algebra: Algebra, target: Target, cut: Collection[Axis] = ()
    ) -> None:
        """Tiles that are already solved `cut` some axes."""
        self._nest = nest
        self._algebra = algebra
        self._target = target
        self._prices = Prices(nest, algebra, target)
        self.holder: dict[Node, Draft] = {}
        self.drafts: list[Draft] = []
        if target.blocks:  # it has no vector axis, and a block stays on chip while it is in use
            self.drafts = self._by_level()
            return
        computed_in: dict[Node, Draft] = {}
        by_level = self._by_level()
        first_dot = next((d.held[0] for d in by_level if d.is_product), None)
        # A tile takes part of one matrix of a batch.
        one_point = set(nest.outer).difference(*own_axes(first_dot)) if first_dot else set()
        chooser = Chooser(
            self._prices, algebra, target, nest.outer if first_dot else cut, one_point
        )
        chosen: set[Draft] = set()
        for draft in by_level:
            if draft.is_product:
                self._shape_product(draft)
                self._keep(draft, computed_in)
                self.drafts.append(draft)
                continue
            if draft.axes and draft not in chosen:
                later = by_level[by_level.index(draft) + 1 :]
                peers = [draft, *(x for x in later if share_vector_axis(draft, x))]
                rows = {x: done for done in self.drafts for x in done.held if x.is_binder}
                chooser.choose({peer: self.own_nodes(peer) for peer in peers}, rows)
                chosen.update(peers)
            self._keep(draft, computed_in)
            self._hoist_invariants(draft)
            self._add(draft)
            for node in self.own_nodes(draft):
                if node.axes == frozenset(draft.axes):
                    computed_in.setdefault(node, draft)

    def own_nodes(self, draft: Draft) -> list[Node]:
        def is_own(node: Node) -> bool:
            return self.holder.get(node, draft) is draft

        return [node for node in walk(draft.roots, is_own) if is_own(node)]

    def _ordered(self, axes: frozenset[Axis]) -> tuple[Axis, ...]:
        return tuple(axis for axis in self._nest.order if axis in axes)

    def _hold(self, node: Node, draft: Draft) -> None:
        self.holder[node] = draft
        draft.held.append(node)

    def _by_level(self) -> list[Draft]:
        """A stage's level is the number of reductions or scans that must finish before it."""
        writes = self._nest.writes
        drafts: dict[tuple[int, frozenset[Axis], frozenset[Axis], object], Draft] = {}

        def at(level: int, axes: frozenset[Axis], sequential: frozenset[Axis], op: object) -> Draft:
            return drafts.setdefault(
                (level, axes, sequential, op), Draft(self._ordered(axes), sequential)
            )

        for node in walk(root for write in writes for root in write.roots):
            if node.is_binder:
                bound = frozenset(node.bound)
                kind = node if is_dot(node) else node.op
                self._hold(node, at(node.depth - 1, node.batch_axes | bound, bound, kind))
            elif node in self._nest.shared_values:
                self._hold(node, at(node.depth, node.axes, frozenset(), "store"))
        for write in writes:
            level, axes = max(root.depth for root in write.roots), frozenset(write.axes)
            if write.is_scatter:
                drafts[level, axes, axes, "scatter"] = Draft(write.axes, writes=[write])
            elif write.combine:
                at(level, axes, axes - write.index.axes(), "reduce").writes.append(write)
            else:
                peers = (
                    d
                    for key, d in drafts.items()
                    if key[:2] == (level, axes) and isinstance(key[3], str)
                )
                home = self._scan_to_follow(write) or next(peers, None)
                (home or at(level, axes, frozenset(), "store")).writes.append(write)
        # A matrix product comes last in its level, so that it finds its factor already computed.
        return [
            drafts[key]
            for key in sorted(drafts, key=lambda key: (key[0], isinstance(key[3], Node)))
        ]

    def _scan_to_follow(self, write: Write) -> Draft | None:
        """The stage of the scans that `write` can use as they are produced."""
        nodes = walk(write.roots, lambda node: not node.is_binder)
        last = [node for node in nodes if node.is_binder and node.depth == write.value.depth]
        homes = {self.holder[node] for node in last}
        if len(homes) == 1 and all(node.op == "scan" and is_own_position(node) for node in last):
            (home,) = homes
            if set(home.axes) == set(write.axes):
                return home
        return None

    def _shape_product(self, draft: Draft) -> None:
        nest = self._nest
        stored = {a for write in nest.writes for a, step in write.index.axis_terms() if step == 1}
        held = {earlier.held[0]: earlier.axes[-1] for earlier in self.drafts if earlier.dot}
        draft.dot = shape_of(
            draft.held[0], nest.outer, stored, held, nest.shared_values, self._algebra, self._target
        )
        draft.axes = draft.dot.axes

    def _cost(self, root: Node, vector: Axis) -> float:
        """Of computing `root` again, without what is on chip or constant along `vector`."""

        def is_computed(node: Node) -> bool:
            return node not in self.holder and vector in node.axes

        return sum(
            1
            if node in self.holder
            else self._prices.of_load(node, vector)
            if node.op == "load"
            else instruction_count(node)
            for node in walk([root], is_computed)
            if vector in node.axes
        )

    def _frontier(self, draft: Draft, is_wanted: Callable[[Node], bool]) -> list[Node]:
        """The topmost nodes of `draft` that `is_wanted` accepts."""
        found: list[Node] = []

        def enter(node: Node) -> bool:
            if self.holder.get(node, draft) is not draft:
                return False
            if node not in self.holder and node.op not in _NEVER_HELD and is_wanted(node):
                found.append(node)
                return False
            return True

        for node in walk(draft.roots, enter):
            if not node.inputs:
                enter(node)
        return found

    def _keep(self, draft: Draft, computed_in: dict[Node, Draft]) -> None:
        """Takes values from the earlier stage that computed them, where that beats recomputing."""

        def least_cost(node: Node) -> int:
            """A copy crowds the cache, unless it takes the place of several operands."""
            sources = (x for x in walk([node], lambda x: x not in self.holder) if x.op == "load")
            return _KEEP_COST + (sum(x.axes == node.axes for x in sources) == 1)

        def is_worth_keeping(node: Node) -> bool:
            return (
                node in computed_in
                and not computed_in[node].spread
                and bool(node.axes)
                and self._prices.fits(node.axes, 2 * node.dtype.itemsize)
                and self._cost(node, computed_in[node].axes[-1]) >= least_cost(node)
            )

        for node in self._frontier(draft, is_worth_keeping):
            self._hold(node, computed_in[node])

    def _hoist_invariants(self, draft: Draft) -> None:
        """Gives a stage of their own to costly vectors that repeat along some axis."""
        if len(draft.axes) < 2:
            return
        axes, vector = frozenset(draft.axes), draft.axes[-1]

        # Going down columns, even a row's scalars are met again for each vector.
        innermost = {vector} if vector in draft.sequential else {vector, *draft.sequential}

        def is_worth_hoisting(node: Node) -> bool:
            reuse = self._algebra.points(axes - node.axes)
            # There guards are nearly free, and what groups share precedes their loop anyway.
            if draft.spread and (node.dtype == torch.bool or draft.spread.along not in node.axes):
                return False
            if node.axes.isdisjoint(innermost):  # the scalars of short rows, a vector at a time
                # A stage that packs an operand has no loop over the batch axes.
                if node.axes.isdisjoint(axes) or reuse > _SHORT_ROW or node.dtype == torch.bool:
                    return False
            elif reuse < MIN_REUSE:
                return False
            cost = self._cost(node, next(a for a in reversed(draft.axes) if a in node.axes))
            least = _KEEP_COST if node.axes.isdisjoint(self._nest.outer) else _HOIST_COST
            return cost >= least and self._prices.fits(node.axes, 2 * node.dtype.itemsize)

        earlier: dict[frozenset[Axis], Draft] = {}
        for node in self._frontier(draft, is_worth_hoisting):
            loops = tuple(axis for axis in draft.axes if axis in node.axes)
            self._hold(node, earlier.setdefault(node.axes, Draft(loops)))
        for stage in earlier.values():
            self._add(stage)

    def _add(self, draft: Draft) -> None:
        """Appends `draft`, between the stages that transpose what it reads and writes."""
        if len(draft.axes) < 2 or draft.spread:
            self.drafts.append(draft)
            return
        vector = draft.axes[-1]

        def transposing(axes: frozenset[Axis], across: Axis) -> Draft:
            others = (axis for axis in draft.axes if axis in axes - {across, vector})
            return Draft((*others, across, vector), is_transpose=True)

        is_copy = len(draft.writes) == 1 and not draft.held and not draft.writes[0].combine
        for node in self.own_nodes(draft):
            if node.op == "load" and not node.args and node not in self.holder:
                if (across := self._prices.axis_across(node.address, vector)) is None:
                    continue
                if is_copy and draft.roots == [node] and draft.writes[0].index.step(vector) == 1:
                    draft.axes = transposing(frozenset(draft.axes), across).axes
                    draft.is_transpose = True
                    break
                self.drafts.append(transposing(node.axes, across))
                self._hold(node, self.drafts[-1])
        self.drafts.append(draft)
        for write in [] if draft.is_transpose else list(draft.writes):
            value, across = (
                write.value,
                self._prices.axis_across(write.index, vector, is_store=True),
            )
            is_plain = not write.combine and value not in self.holder
            if across is not None and is_plain and value.axes == frozenset(draft.axes):
                draft.writes.remove(write)
                self._hold(value, draft)
                self.drafts.append(transposing(value.axes, across))
                self.drafts[-1].writes.append(write)
