"""Finds each loop nest's outer axes, and adds phases where they would leave cores idle.

An axis is outer if every write and every reduction of the nest is independent along it. With too
few such points, one more axis is freed: the reductions in its way move to an earlier phase and
hand their results on through a workspace. Those that run along the freed axis are split into a
fixed number of parts, so that the result does not depend on the number of threads.
"""

import itertools
import math
from dataclasses import dataclass

from mfusion_backend.ir import sizes
from mfusion_backend.schedule.affine import scan_axes
from mfusion_backend.schedule.algebra import Algebra, Rewrite
from mfusion_backend.schedule.align import Access, accesses
from mfusion_backend.schedule.dots import COLUMNS, DEPTH, is_dot, is_product, own_axes
from mfusion_backend.schedule.nodes import Axis, Buffer, Index, Node, Write, in_order, nodes_of
from mfusion_backend.schedule.padding import lower_product
from mfusion_backend.schedule.target import CACHE_LINE, Target

_MIN_SPLIT_POINTS = 1 << 16  # for one task; below this, a phase costs more than other cores give
_MIN_SPLIT_EXTENT = 16
_MIN_BUSY = 0.8  # the share of the cores' time
_BURST = 256  # bytes


@dataclass(frozen=True)
class Nest:
    writes: list[Write]
    order: tuple[Axis, ...]  # all axes, by falling stride
    outer: tuple[Axis, ...]
    split: tuple[Axis, Axis] | None = None  # an outer axis that some writes reduce, and its parts
    shared_values: tuple[Node, ...] = ()  # computed once on chip, as operands of several matmuls


Phases = list[list[Nest]]


def side_by_side[Work](*independent: list[list[Work]]) -> list[list[Work]]:
    phases = itertools.zip_longest(*independent, fillvalue=[])
    return [[nest for nests in phase for nest in nests] for phase in phases]


class Phaser:
    def __init__(self, algebra: Algebra, target: Target, choice: int | None) -> None:
        """`choice` counts the axes to pass over before one is freed; with None, none is."""
        self._choice = choice
        self._algebra = algebra
        self._target = target
        self._parts = Axis(target.parts)
        self._each_part = Axis(target.parts)  # read back by a task that may itself be a part
        self.workspaces: list[Buffer] = []

    def arrange(self, writes: list[Write]) -> Phases:
        if not writes:
            return []
        nest = self._nest(writes)
        if self._choice is None:
            return [[nest]]
        axis = self._depth_to_split(nest) or self._axis_to_free(nest, self._choice)
        return [[nest]] if axis is None else self._free(nest, axis)

    def products(self, writes: list[Write]) -> list[bool]:
        """See `Kernel.products`."""
        products = [node for node in nodes_of(writes) if is_product(node)]
        outer = frozenset(self._nest(writes).outer if products else ())
        return [node.axes == outer for node in products]

    def _nest(self, writes: list[Write], freed: Axis | None = None) -> Nest:
        binders = [node for node in nodes_of(writes) if node.is_binder]
        order = self._order(writes, binders)
        shared = frozenset.intersection(
            *(frozenset(axis for axis, _ in write.index.axis_terms()) for write in writes),
            *(frozenset(write.axes) for write in writes),
            *(node.batch_axes for node in binders if not self._is_repeatable(node, order)),
        ) - scan_axes(binders)
        outer = tuple(axis for axis in order if axis in shared or axis is freed)
        return Nest(writes, order, outer, None if freed is None else (freed, self._parts))

    def _is_repeatable(self, node: Node, order: tuple[Axis, ...]) -> bool:
        """Each tile can combine its own rows' parts again, which saves a phase."""
        return node.bound == (self._each_part,) and order[-1] not in node.batch_axes

    def _order(self, writes: list[Write], binders: list[Node]) -> tuple[Axis, ...]:
        """The largest access that an axis appears in gives it its place."""
        algebra = self._algebra

        def precedence(access: Access) -> tuple[int, bool]:
            """Stores decide, unless the loads would then be too short to be prefetched."""
            buffer, address = access
            dense = (a for a, step in address.axis_terms() if step == 1 and a in stored_densely)
            is_short = any(algebra.hint(a.extent) * buffer.dtype.itemsize < _BURST for a in dense)
            return -algebra.points(address.axes()), (buffer.space == "input") != is_short

        stored_densely = {
            a for write in writes for a, step in write.index.axis_terms() if step == 1
        }
        found = (access for write in writes for access in accesses(write))
        every = [access.address for access in sorted(found, key=precedence)]
        stride: dict[Axis, int] = {}
        for address in every:
            for axis, step in address.axis_terms():
                stride.setdefault(axis, abs(algebra.hint(step)))
        for address in every:  # an axis that picks rows of a table is outside those rows
            for atom, step in address.terms:
                for axis in atom.axes if isinstance(atom, Node) else ():
                    if address.step(axis) == 0 and stride.get(axis, 0) <= 1:
                        stride[axis] = abs(algebra.hint(step))
        stride[self._each_part] = 1 << 62
        axes = {a for write in writes for a in write.axes} | {a for n in binders for a in n.bound}
        return tuple(sorted(in_order(axes), key=lambda axis: -stride.get(axis, 1 << 62)))

    def _depth_to_split(self, nest: Nest) -> Axis | None:
        """For a CPU's products whose results are too few to give each core a tile."""
        algebra, target = self._algebra, self._target
        binders = [node for node in nodes_of(nest.writes) if node.is_binder]
        if target.blocks or not binders or nest.writes[0].is_scatter:
            return None
        first, outer = binders[0], frozenset(nest.outer)
        if not all(
            is_dot(x) and (x.bound, x.axes, x.depth) == (first.bound, outer, 1) for x in binders
        ):
            return None
        own = own_axes(first)
        tiles = (-(-algebra.points(axes) // (2 * COLUMNS)) for axes in own)
        tasks = algebra.points(outer - own[0] - own[1]) * math.prod(tiles)
        if tasks >= target.cores or algebra.points(first.bound) < DEPTH * target.parts:
            return None
        long = (
            a for a in nest.order if a in first.bound and algebra.hint(a.extent) >= target.parts
        )
        return next(long, None)

    def _axis_to_free(self, nest: Nest, choice: int) -> Axis | None:
        algebra = self._algebra
        nodes = nodes_of(nest.writes)
        loops = [*(write.axes for write in nest.writes), *(node.axes for node in nodes)]
        tasks, cores = algebra.points(nest.outer), self._target.cores
        if nest.outer and nest.order[-1] in nest.outer:
            tasks //= min(self._target.strip, max(algebra.hint(nest.order[-1].extent), 1))
        tasks = max(tasks, 1)
        least = _MIN_SPLIT_POINTS * (1 if self._target.blocks else max(self._target.lanes // 8, 1))
        if (
            nest.writes[0].is_scatter
            or max(map(algebra.points, loops)) < least * tasks
            or tasks >= _MIN_BUSY * cores * sizes.ceil_div(tasks, cores)
        ):
            return None
        depths = (axis for node in nodes if is_dot(node) for axis in node.bound)
        fixed = {*nest.outer, *scan_axes(nodes), *depths, self._each_part}
        free = (axis for axis in nest.order if axis not in fixed)
        long = [axis for axis in free if algebra.hint(axis.extent) >= _MIN_SPLIT_EXTENT]
        return long[min(choice, len(long) - 1)] if long else None

    def _free(self, nest: Nest, axis: Axis) -> Phases:
        obstacles, blocked = [], set()
        for node in nodes_of(nest.writes):
            if any(item in blocked for item in node.inputs):
                blocked.add(node)
            elif node.is_binder and not (
                axis in node.batch_axes or self._is_repeatable(node, nest.order)
            ):
                blocked.add(node)
                obstacles.append(node)
        waiting = [w for w in nest.writes if w.value in blocked]
        along = [w for w in nest.writes if w not in waiting and axis in w.axes]
        others = [w for w in nest.writes if w not in waiting and w not in along]
        partial, whole, results = [], [], {}
        for node in obstacles:
            write, results[node] = self._move_out(node, axis, nest.order)
            if axis in node.bound:
                partial.append(write)
            else:
                whole.append(write)
        first = side_by_side(
            [[self._nest([*along, *partial], axis)]] if partial else self.arrange(along),
            self.arrange(others),
            *(self.arrange([write]) for write in whole),
        )
        rewrite = Rewrite(self._algebra, nodes=results.get)
        return first + self.arrange([rewrite.write(write) for write in waiting])

    def _move_out(self, node: Node, freed: Axis, order: tuple[Axis, ...]) -> tuple[Write, Node]:
        """The write that puts a binder's result in a workspace, and the node that reads it."""
        algebra, (combine, bound), body = self._algebra, node.attr, node.args[0]
        kept = node.batch_axes | set(bound if node.op == "scan" else ())
        axes = tuple(axis for axis in order if axis in kept)
        shape = tuple(axis.extent for axis in axes)
        index = Index.sum(zip(map(Index.of, axes), sizes.dense_strides(shape), strict=True))
        if freed in bound:
            dtype = node.dtype if is_dot(node) else self._target.accumulator(combine, node.dtype)
            pitch = sizes.add(sizes.product(shape), CACHE_LINE // dtype.itemsize)
            buffer = Buffer("workspace", dtype, sizes.mul(pitch, self._parts.extent))
            written, read = (
                Index.sum([(index, 1), (Index.of(part), pitch)])
                for part in (self._parts, self._each_part)
            )
            if is_dot(node):  # a task keeps its part of the sums on chip
                write = Write(buffer, written, node, axes)
            else:
                write = Write(
                    buffer, written, lower_product(body, algebra), (*axes, *bound), combine
                )
            total = algebra.reduce(combine, [self._each_part], algebra.load(buffer, read))
            result = algebra.cast(total, node.dtype)
        else:
            buffer = Buffer("workspace", node.dtype, sizes.product(shape))
            if node.op == "scan":
                everywhere = algebra.scan(combine, bound[0], body, Index.of(bound[0]), None)
                write = Write(buffer, index, everywhere, axes)
                at = Rewrite(algebra, {bound[0]: node.address}).index(index)
                result = algebra.load(buffer, at, *node.args[1:])
            else:
                write, result = Write(buffer, index, node, axes), algebra.load(buffer, index)
        self.workspaces.append(buffer)
        return write, result
