"""The cost model: what a tile program moves, and about how long it takes."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from mfusion_backend.ir import sizes
from mfusion_backend.ir.sizes import Bindings, Size
from mfusion_backend.schedule.block_model import BlockModel
from mfusion_backend.schedule.cube_cost import cube_cost
from mfusion_backend.schedule.kernel import Kernel, Section, Stage
from mfusion_backend.schedule.matrix_blocks import MatrixModel
from mfusion_backend.schedule.nodes import Axis, Buffer, Index, Node
from mfusion_backend.schedule.prices import instruction_count
from mfusion_backend.schedule.target import Target

_MIN_TASK_NS = 8_000  # for less, the launcher wakes no other core: see csrc/cpu_kernel.cpp


@dataclass(frozen=True)
class Cost:
    bytes_moved: int
    nanoseconds: float
    nodes: int  # a measure of the code's size
    balance: float = 1.0  # the busiest core's work over an equal share
    products: int = 0  # sums of a contraction
    hampered: int = 0  # those whose tiles are not free to cut each axis of their results


def kernel_cost(kernel: Kernel, target: Target, hints: Bindings) -> Cost:
    costs = [section_cost(section, target, hints) for section in kernel.sections()]
    overhead = target.launch_ns + target.phase_ns * (len(kernel.phases) - 1)
    return Cost(
        sum(cost.bytes_moved for cost in costs),
        sum(cost.nanoseconds for cost in costs) + overhead,
        sum(cost.nodes for cost in costs),
        max(costs, key=lambda cost: cost.bytes_moved).balance if costs else 1.0,
        len(kernel.products),
        sum(not is_free for is_free in kernel.products),
    )


def section_cost(section: Section, target: Target, hints: Bindings) -> Cost:
    nodes = sum(len(stage.nodes) for stage in section.stages)
    if not sizes.evaluate(section.enabled, hints):
        return Cost(0, 0, nodes)
    if section.cube:
        moved, nanoseconds = cube_cost(section.cube, target, hints)
        rest = section.vector_part()
        cost = section_cost(rest, target, hints) if rest else Cost(0, 0, nodes)
        return Cost(moved + cost.bytes_moved, max(nanoseconds, cost.nanoseconds), nodes)
    if target.blocks is None:
        estimate = SectionCost(section, target, hints)
        return Cost(
            estimate.bytes_moved,
            estimate.one_core_ns / estimate.cores,
            nodes,
            target.cores / estimate.cores,
        )
    modelling = MatrixModel if section.multiplies_blocks else BlockModel
    model = modelling(section, target, lambda size: sizes.evaluate(size, hints))
    blocks = section.blocks
    return Cost(model.bytes_moved(blocks), model.nanoseconds(blocks), nodes, model.balance(blocks))


class SectionCost:
    def __init__(self, section: Section, target: Target, hints: Bindings) -> None:
        self._section = section
        self._target = target
        self._hint: Callable[[Size], int] = lambda size: sizes.evaluate(size, hints)
        self._tasks = {axis: self._hint(n) for axis, n in section.task_counts().items()}
        self._has_dots = any(stage.dot for stage in section.stages)
        computing = sum(map(self._instructions, section.stages)) / target.vector_ops_per_ns
        useful = int(computing + self._bytes(1) / target.bytes_per_ns) // _MIN_TASK_NS
        self.cores = max(min(target.cores, sizes.product(self._tasks.values()), useful), 1)
        self.bytes_moved = self._bytes(self.cores)
        # A matrix product reads its factors while it multiplies, so their tiles cost no time.
        waited_for = (
            self._bytes(self.cores, with_dots=False) if self._has_dots else self.bytes_moved
        )
        self.one_core_ns = computing + waited_for / target.bytes_per_ns

    def _points(self, axes: frozenset[Axis] | tuple[Axis, ...]) -> int:
        return int(sizes.product(self._hint(axis.extent) for axis in axes))

    def _tile_points(self, axes: frozenset[Axis]) -> int:
        return int(sizes.product(self._hint(self._section.tiles.get(a, a.extent)) for a in axes))

    def _instructions(self, stage: Stage) -> float:
        if not stage.axes:
            return len(stage.nodes)
        if stage.dot:
            return self._points(stage.axes) / self._target.lanes / stage.dot.efficiency
        if spread := stage.spread:
            each = (
                spread.price(x) if x.op == "load" else instruction_count(x) for x in stage.nodes
            )
            groups = self._points(stage.axes) / spread.count
            return groups * len([*spread.vectors()]) * (sum(each) + len(stage.stores))
        vector, extent = stage.axes[-1], max(self._hint(stage.axes[-1].extent), 1)
        vectors = extent if vector in stage.colliding else -(-extent // self._target.lanes)

        def count(node: Node) -> int:
            is_dense = (
                node.op != "load" or stage.is_transpose or self._is_dense(node.address, vector)
            )
            return instruction_count(node) if is_dense else self._target.lanes

        per_row = sum(count(node) * (vectors if vector in node.axes else 1) for node in stage.nodes)
        per_row += len(stage.statements) * vectors
        tiles = self._section.tiles
        runs = self._tasks.__getitem__ if stage.is_final else self._section.tile_count
        repeats = [runs(axis) for axis in tiles if axis not in stage.axes]
        if len(repeats) == len(tiles):  # each core runs it once
            repeats = []
        return float(per_row * self._points(stage.axes[:-1]) * self._hint(sizes.product(repeats)))

    def _is_dense(self, index: Index, vector: Axis) -> bool:
        return index.is_affine_in(vector) and abs(self._hint(index.step(vector))) <= 2

    def _bytes(self, cores: int, *, with_dots: bool = True) -> int:
        """A tile that fits on chip is fetched once; otherwise each stage fetches it again."""
        on_chip = self._target.on_chip_bytes
        stages = (stage for stage in self._section.stages if with_dots or not stage.dot)
        uses = Counter(x for stage in stages for x in set(stage.accesses()))
        footprints = {
            access: self._tile_points(access[1].axes() & self._loops()) * access[0].dtype.itemsize
            for access in uses
        }
        fits = sum(size for access, size in footprints.items() if not access[2]) <= on_chip
        totals: Counter[tuple[Buffer, bool, bool]] = Counter()
        repeated: Counter[Buffer] = Counter()
        for access, passes in uses.items():
            buffer, index, is_store = access
            if buffer.space == "tile" and (self._has_dots or footprints[access] <= on_chip):
                continue
            axes = index.axes()
            once = self._points(axes) * buffer.dtype.itemsize
            sharing = int(sizes.product(n for a, n in self._tasks.items() if a not in axes))
            if is_store or (once <= on_chip and buffer.space != "tile"):
                reads = 1 if is_store else min(sharing, cores)  # each core keeps its own copy
            else:
                reads = self._rereads(axes)
            totals[buffer, is_store, bool(index.nodes())] += once
            repeated[buffer] += once * (reads * (1 if fits or is_store else passes) - 1)
        # Overlapping windows share what they read, up to the size of the buffer.
        return sum(repeated.values()) + sum(
            total
            if is_store or is_gather or buffer.space == "tile"
            else min(total, self._hint(buffer.size) * buffer.dtype.itemsize)
            for (buffer, is_store, is_gather), total in totals.items()
        )

    def _loops(self) -> frozenset[Axis]:
        return frozenset(axis for stage in self._section.stages for axis in stage.axes)

    def _rereads(self, axes: frozenset[Axis]) -> int:
        """How often the tiles sweep an operand that lacks some outer axis."""
        outer = list(self._section.tiles)
        last = max((outer.index(axis) for axis in axes if axis in outer), default=len(outer))
        lacking = (axis for axis in outer[:last] if axis not in axes)
        return self._hint(sizes.product(map(self._section.tile_count, lacking)))
