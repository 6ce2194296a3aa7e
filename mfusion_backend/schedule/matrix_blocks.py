"""Solves the block sizes of a section whose products run on a matrix unit, and gives its cost."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from mfusion_backend.ir.sizes import Size
from mfusion_backend.schedule.block_model import BlockModel, BlockSizes
from mfusion_backend.schedule.guards import rival_axes
from mfusion_backend.schedule.kernel import Section, Stage, Store
from mfusion_backend.schedule.matrices import as_load, loop_nests, matrices_of
from mfusion_backend.schedule.nodes import Axis, Index, walk
from mfusion_backend.schedule.prices import instruction_count
from mfusion_backend.schedule.target import Target

_LEAST_BLOCK = 16
_LEAST_DEPTH_BYTES = 32
_LARGEST_BLOCK = 256
_TYPICAL_BLOCK = 64
_SHORT_AXIS = 128
_DENSE_WORTH = 8  # times the length of an axis that no factor is dense along


class MatrixModel:
    def __init__(self, section: Section, target: Target, hint: Callable[[Size], int]) -> None:
        assert target.blocks is not None and target.blocks.matrix_unit is not None
        self._section = section
        self._target = target
        self._rules = target.blocks
        self._unit = target.blocks.matrix_unit
        self._hint = hint
        self._products = {x: found for x in section.stages if (found := matrices_of(x))}
        self._extents = {a: max(hint(a.extent), 1) for x in section.stages for a in x.axes}
        self._least = self._least_blocks()
        self._vector_stages = {x: list(self._vector_work(x)) for x in section.stages}

    def _vector_work(self, stage: Stage) -> Iterator[Stage]:
        """A factor that is read as it lies goes straight to the matrix unit."""
        if (product := self._products.get(stage)) is None:
            yield stage
            return
        spanned = [axis for axis, block in (self._least or {}).items() if block > 1]
        for factor in product.factors:
            if as_load(factor) is not factor or 1 not in map(factor.address.step, spanned):
                axes = tuple(axis for axis in stage.axes if axis in factor.axes)
                yield Stage(axes, (Store(product.result, Index(), factor),))

    def solve(self) -> BlockSizes | None:
        """None if the matrix unit cannot take the products, or its least blocks do not fit."""
        if (blocks := self._least) is None:
            return None
        stages = tuple(x for own in self._vector_stages.values() for x in own)
        vectors = BlockModel(replace(self._section, stages=stages), self._target, self._hint)
        vectors = vectors.with_extents(self._extents)

        def fits(trial: BlockSizes) -> bool:
            return self._fits(trial) and vectors.footprint(trial) <= self._unit.vector_bytes

        def cost(trial: BlockSizes) -> float:
            """Of two tilings that are about as quick, the one that wakes fewer cores wins."""
            awake = min(self._steps(self._section.tiles, trial), self._unit.count)
            return (self._target.launch_ns + self.nanoseconds(trial)) * math.pow(awake, 0.1)

        def grown(trial: BlockSizes) -> BlockSizes:
            larger = (
                trial | {axis: 2 * block}
                for axis, block in trial.items()
                if 1 < block < min(self._extents[axis], _LARGEST_BLOCK)
            )
            best = min([trial, *filter(fits, larger)], key=cost)
            return trial if best is trial else grown(best)

        if not fits(blocks):
            return None
        for axis, block in blocks.items():  # the hint says little of later calls
            if block > 1 and not isinstance(axis.extent, int):
                self._extents[axis] = max(self._extents[axis], _TYPICAL_BLOCK)
        # The first steps may use up the room that a short axis needs to be whole, as a head's is.
        short = {
            axis: max(block, 1 << (extent - 1).bit_length())
            for axis, block in blocks.items()
            if block > 1
            and axis not in self._section.tiles
            and (extent := self._extents[axis]) <= _SHORT_AXIS
        }
        square = {
            axis: _TYPICAL_BLOCK for axis, n in blocks.items() if 1 < n < self._extents[axis] // 8
        }
        starts = (blocks, blocks | short, blocks | square | short)
        return min(map(grown, filter(fits, starts)), key=cost)

    def applied_to(self, section: Section, blocks: BlockSizes) -> Section:
        """`section` is the modelled one, built again for these blocks."""
        _, recomputed = loop_nests(section, self._looped(blocks), self._hint)
        whole = self._whole(blocks)
        blocks = {axis: blocks[axis] for axis in self._as_in_memory(blocks)}
        return replace(
            section, blocks=blocks, whole=whole, multiplies_blocks=True, recomputed=recomputed
        )

    def _as_in_memory(self, blocks: BlockSizes) -> list[Axis]:
        """Moves each depth axis ahead of the axes along which its factors are dense."""
        order = list(blocks)
        for product in self._products.values():
            (depth,) = (axis for axis in product.depth if blocks[axis] > 1)
            loads = (x for x in walk(product.factors) if x.op == "load" and x.attr.space != "tile")
            dense = (a for x in loads for a, n in x.address.axis_terms() if n == 1 and a in order)
            place = min(map(order.index, (depth, *dense)))
            order.insert(place, order.pop(order.index(depth)))
        return order

    def _least_blocks(self) -> BlockSizes | None:
        if not self._products or any(stage.colliding for stage in self._section.stages):
            return None
        blocks: BlockSizes = {}
        rivals = rival_axes(self._section.stages) if self._rules.needs_box_guards else []
        for stage, product in self._products.items():
            if product.dtype not in self._unit.dtypes:
                return None
            loads = [node for node in walk(product.factors) if node.op == "load"]
            steps = (x.address.axis_terms() for x in loads if x.attr.space != "tile")
            dense = {axis for terms in steps for axis, step in terms if step in (1, 2)}
            dense -= {axis for axis in product.depth if self._extents[axis] < _LEAST_BLOCK}
            worth = {
                axis: min(self._extents[axis], _TYPICAL_BLOCK) * _DENSE_WORTH ** (axis in dense)
                for axis in stage.axes
            }
            chosen: list[Axis] = []
            for group in product.groups:
                free = [a for a in reversed(stage.axes) if a in group and blocks.get(a) != 1]
                free = [a for a in free if not any({a, b} <= x for b in chosen for x in rivals)]
                if not free:
                    return None
                chosen.append(max([a for a in free if a in blocks] or free, key=worth.__getitem__))
            for axis in stage.axes:
                if axis not in chosen and blocks.setdefault(axis, 1) > 1:
                    return None
            least_depth = max(_LEAST_BLOCK, _LEAST_DEPTH_BYTES // product.dtype.itemsize)
            for axis, least in zip(chosen, (_LEAST_BLOCK, _LEAST_BLOCK, least_depth), strict=True):
                blocks[axis] = max(blocks.get(axis, 1), least)
        return dict.fromkeys(self._extents, 1) | blocks

    def _fits(self, blocks: BlockSizes) -> bool:
        results = factors = 0
        for product in self._products.values():
            rows, columns, depth = (_points(group, blocks) for group in product.groups)
            results += rows * columns * product.result.dtype.itemsize
            factors += (rows + columns) * depth * product.dtype.itemsize
        return results <= self._unit.result_bytes and factors <= self._unit.factor_bytes

    def _whole(self, blocks: BlockSizes) -> frozenset[Axis]:
        return frozenset(
            a for a, n in blocks.items() if isinstance(a.extent, int) and a.extent <= n
        )

    def _looped(self, blocks: BlockSizes) -> frozenset[Axis]:
        return frozenset(blocks.keys() - self._whole(blocks) - self._section.tiles.keys())

    def _steps(self, axes: Iterable[Axis], blocks: BlockSizes) -> int:
        return math.prod(-(-self._extents[axis] // blocks[axis]) for axis in axes)

    def _runs(self, blocks: BlockSizes) -> Iterator[tuple[Stage, frozenset[Axis]]]:
        """Each stage with all the axes around it, once for each place where it runs."""
        nests, _ = loop_nests(self._section, self._looped(blocks), self._hint)
        outer = frozenset(self._section.tiles)
        return ((stage, nest | outer) for stage, own in nests.items() for nest in own)

    def _transfers(self, blocks: BlockSizes) -> Iterator[tuple[int, int]]:
        """The bytes that each access moves in all, and those of one of its dense runs."""
        looped, section = self._looped(blocks), self._section
        _, recomputed = loop_nests(section, looped, self._hint)
        for stage, nest in self._runs(blocks):
            for buffer, index, _ in stage.accesses():
                axes, size = index.axes() & nest, buffer.dtype.itemsize
                is_looped = not axes.isdisjoint(looped)
                if buffer.space == "tile" and (buffer in recomputed or not is_looped):
                    continue
                repeats = self._steps((nest if is_looped else section.tiles.keys()) - axes, blocks)
                dense = (blocks[a] for a in axes if index.step(a) == 1)
                yield _points(axes, self._extents) * size * repeats, max(dense, default=1) * size

    def bytes_moved(self, blocks: BlockSizes) -> int:
        return sum(total for total, _ in self._transfers(blocks))

    def balance(self, blocks: BlockSizes) -> float:
        """The busiest unit's tiles over an equal share."""
        tiles, units = self._steps(self._section.tiles, blocks), self._unit.count
        return -(-tiles // units) * units / tiles

    def nanoseconds(self, blocks: BlockSizes) -> float:
        target, rules, unit = self._target, self._rules, self._unit
        moved = sum(total * (1 + rules.burst / run) for total, run in self._transfers(blocks))
        vector_ops = multiplying = 0.0
        for stage, nest in self._runs(blocks):
            steps = self._steps(nest, blocks)
            moved += steps * rules.step_bytes
            if product := self._products.get(stage):
                size = _points(stage.axes, blocks) * product.dtype.itemsize**2
                multiplying += steps * size / unit.byte_products_per_ns
            for node in (node for x in self._vector_stages[stage] for node in x.nodes):
                vectors = -(-_points(node.axes & nest, blocks) // target.lanes)
                vector_ops += steps * vectors * min(instruction_count(node), 8)
        shared = moved / target.bytes_per_ns + vector_ops / target.vector_ops_per_ns
        return (shared / target.cores + multiplying / unit.count) * self.balance(blocks)


def _points(axes: Iterable[Axis], lengths: BlockSizes) -> int:
    return math.prod(lengths[axis] for axis in axes)
