"""What a section costs on a machine that computes whole blocks, for any choice of block sizes."""

import copy
import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch

from mfusion_backend.ir.sizes import Size
from mfusion_backend.schedule.kernel import Section, Stage
from mfusion_backend.schedule.nodes import Axis, Buffer, Index, Node
from mfusion_backend.schedule.prices import instruction_count
from mfusion_backend.schedule.target import Blocks, Target
from mfusion_backend.schedule.windows import Window, find_windows

BlockSizes = dict[Axis, int]

# Temporary blocks that a buffered machine's library takes for an op, as its compiler reports them.
_SCRATCH = {"sin": 14, "cos": 14, "tan": 16, "pow": 10, "atan2": 12, "rem": 16, "running": 4}
_INTEGER_DIVISION_SCRATCH = 18
_NARROW_DIVISION_SCRATCH = 44  # with the conversions to int32 and back
_INTEGER_SCAN_SCRATCH = 28  # a lone row is scanned as a column, with each element padded
_FUNCTION_SCRATCH = 6
_GATHER_SCRATCH = 3
_NARROWING_SCRATCH = 10  # on the 910, for a cast of several rows to bytes
_PADDED_COPIES = 6
# On the 910, bytes for each element that is chosen by a mask of three axes, with rows under 16.
_SHORT_MASK_SCRATCH, _SHORT_MASK_ROW = 160, 16
_NEARLY_EVEN = 1.02
_MINOR_SHARE = 1 / 32  # of the largest transfer, such as one statistic for each row


@dataclass(frozen=True)
class _Transfer:
    buffer: Buffer
    axes: tuple[Axis, ...]  # in the section's order
    run: tuple[tuple[Axis, int], ...]  # its axes and their strides, by rising stride
    is_store: bool
    stage: Stage
    key: object  # equal for transfers that stages outside any loop make only once
    window: Window | None = None

    def shape(self, blocks: BlockSizes) -> BlockSizes:
        return self.window.lengths(blocks) if self.window else blocks

    def kind(self) -> object:
        """Transfers of one kind cost the same, as a convolution's taps do."""
        buffer = self.buffer.dtype, self.buffer.space
        return buffer, self.axes, self.run, self.is_store, id(self.stage), self.window


def _transfers(stage: Stage, rules: Blocks, hint: Callable[[Size], int]) -> Iterator[_Transfer]:
    # A patch is cut up at places that are known only if the block sizes are.
    has_patches = rules.is_persistent and not rules.is_tiled_at_run_time
    windows = find_windows(stage) if has_patches else {}
    for window in dict.fromkeys(windows.values()):
        axes = tuple(side.axis for side in window.sides)
        steps = (hint(s.pitch) * s.stride // window.sides[-1].stride for s in window.sides)
        run = tuple(zip(axes, steps, strict=True))[::-1]
        yield _Transfer(window.buffer, axes, run, False, stage, window, window)
    in_patches = {(load.attr, load.index, False) for load in windows}
    for access in stage.accesses():
        buffer, index, is_store = access
        if buffer.space != "tile" and access not in in_patches:
            axes = tuple(axis for axis in stage.axes if axis in index.axes())
            run = _by_stride(index, stage, hint)
            if run and run[0][1] == 2 and pair_partner(stage, buffer, index, rules.io_copies > 1):
                run = tuple((axis, stride // 2) for axis, stride in run)
            yield _Transfer(buffer, axes, run, is_store, stage, access)


class BlockModel:
    def __init__(self, section: Section, target: Target, hint: Callable[[Size], int]) -> None:
        assert target.blocks is not None
        self.section = section
        self.target = target
        self.rules = target.blocks
        self.run_axis = section.split.axis if section.split else None
        self.extents = {
            axis: max(hint(axis.extent), 1) for stage in section.stages for axis in stage.axes
        }
        self._transfers = [t for s in section.stages for t in _transfers(s, self.rules, hint)]
        self._work = [(stage, _instructions(stage)) for stage in section.stages]
        self._narrowed = {
            stage.axes
            for stage in section.stages
            if any(n.op == "cast" and n.dtype in (torch.int8, torch.uint8) for n in stage.nodes)
        }
        self._masked = {
            (tuple(a for a in stage.axes if a in node.axes), node.args[0].axes)
            for stage in section.stages
            for node in stage.nodes
            if node.op == "where" and len(node.args[0].axes) > 2
        }
        self._live = _peak_live(section, self.extents, with_scratch=self.rules.io_copies > 1)
        self._inner_axes = self._inner(self.extents)
        self._kinds: dict[tuple[bool, ...], list[tuple[_Transfer, int]]] = {}

    def itemsizes_along(self, axis: Axis) -> list[int]:
        """Of the transfers that are dense along `axis`, and large enough to be worth aligning."""
        least = max(map(self._bytes, self._transfers), default=0) * _MINOR_SHARE
        dense = (t for t in self._transfers if t.run[:1] == ((axis, 1),))
        return [t.buffer.dtype.itemsize for t in dense if self._bytes(t) >= least]

    def _steps(self, axes: Iterable[Axis], blocks: BlockSizes) -> int:
        return math.prod(-(-self.extents[axis] // blocks[axis]) for axis in axes)

    def _inner(self, axes: Iterable[Axis]) -> list[Axis]:
        return [axis for axis in axes if axis not in self.section.tiles]

    def _padded_bytes(self, axes: Iterable[Axis], itemsize: int, blocks: BlockSizes) -> int:
        *rows, last = [blocks[axis] for axis in axes if blocks[axis] > 1] or [1]
        alignment = self.rules.alignment
        return math.prod(rows) * -(-last * itemsize // alignment) * alignment

    def footprint(self, blocks: BlockSizes) -> int:
        """On-chip bytes."""
        total = sum(
            n * self._padded_bytes(axes, size, blocks) for (axes, size), n in self._live.items()
        )
        if self.rules.drops_io_copies:
            total += self._scratch_of_the_910(blocks)
        if self.rules.io_copies > 1:
            total += sum(n * self._buffer_bytes(t, blocks) for t, n in self._distinct(blocks))
        return total

    def _scratch_of_the_910(self, blocks: BlockSizes) -> int:
        total = 0
        for axes in self._narrowed:
            if sum(blocks[axis] > 1 for axis in axes) > 1:
                total += _NARROWING_SCRATCH * self._padded_bytes(axes, 4, blocks)
        for axes, of_mask in self._masked:
            sides = [blocks[axis] for axis in axes if axis in of_mask and blocks[axis] > 1]
            if len(sides) > 2 and sides[-1] < _SHORT_MASK_ROW:
                return total + _SHORT_MASK_SCRATCH * self._padded_bytes(axes, 4, blocks) // 4
        return total

    def _buffer_bytes(self, transfer: _Transfer, blocks: BlockSizes) -> int:
        itemsize = transfer.buffer.dtype.itemsize
        size = self._padded_bytes(transfer.axes, itemsize, transfer.shape(blocks))
        total = size * self.rules.io_copies
        if transfer.window:  # it is gathered from in fp32, with a table for each column
            tables = len({shift[-1] for _, shift in transfer.window.shifts}) + _GATHER_SCRATCH
            total += tables * self._padded_bytes(transfer.axes, 4, blocks)
            return total + size * (4 if itemsize < 4 else 1)
        spread = [axis for axis in transfer.axes if blocks[axis] > 1]
        dense = next((a for a, stride in transfer.run if stride == 1 and blocks[a] > 1), None)
        if spread and dense is None:  # each element arrives padded, and is then packed
            total += (self.rules.io_copies + 2) * size * self.rules.alignment // itemsize
            total += self._padding_passed_on(transfer, spread, blocks)
        elif dense and dense is not spread[-1]:  # transposed on chip
            total += self.rules.io_copies * self._padded_bytes(
                [*set(spread) - {dense}, dense], itemsize, blocks
            )
        return total

    def least_footprint(self, blocks: BlockSizes) -> int:
        """Without the buffers that the compiler gives up sooner than overflow."""
        spare = self.rules.io_copies - 1 if self.rules.drops_io_copies else 0
        return self.footprint(blocks) - spare * sum(
            n * self._padded_bytes(t.axes, t.buffer.dtype.itemsize, t.shape(blocks))
            for t, n in self._distinct(blocks)
        )

    def _padding_passed_on(
        self, transfer: _Transfer, spread: list[Axis], blocks: BlockSizes
    ) -> int:
        """What is computed from a strided operand, broadcast across rows, keeps its padding."""
        whole = [axis for axis in transfer.stage.axes if blocks[axis] > 1]
        if transfer.is_store or whole == spread or whole[-1] is not spread[-1]:
            return 0
        return _PADDED_COPIES * self.rules.alignment * math.prod(blocks[axis] for axis in whole)

    def _distinct(self, blocks: BlockSizes) -> list[tuple[_Transfer, int]]:
        """A transfer of each kind that a tile makes, with how many there are."""

        def scope(transfer: _Transfer) -> int:
            return id(transfer.stage) if self._steps(self._inner(transfer.axes), blocks) > 1 else 0

        loops = tuple(blocks[axis] < self.extents[axis] for axis in self._inner_axes)
        if loops not in self._kinds:
            made = {(t.key, scope(t)): t for t in self._transfers}.values()
            counts = Counter(transfer.kind() for transfer in made)
            self._kinds[loops] = [(t, counts[k]) for k, t in {t.kind(): t for t in made}.items()]
        return self._kinds[loops]

    def repeated_along(self) -> list[Axis]:
        """The outer axes along which tiles read the same block of some operand."""
        outer = self.section.tiles
        loads = [t for t in self._transfers if not t.is_store and t.axes]
        return [axis for axis in outer if any(axis not in load.axes for load in loads)]

    def running_along(self, axis: Axis) -> "BlockModel":
        """The same section, where each task takes a run of tiles along `axis`."""
        model = self._copy()
        model.run_axis = axis
        return model

    def with_extents(self, extents: dict[Axis, int]) -> "BlockModel":
        """The same section, where some dynamic axes have other lengths than their hints."""
        model = self._copy()
        model.extents = self.extents | extents
        return model

    def _copy(self) -> "BlockModel":
        model = copy.copy(self)
        vars(model).pop("_share_of_a_run", None)
        return model

    def parts(self, blocks: BlockSizes) -> int:
        """The tasks along `run_axis`: enough to load the programs evenly."""
        if self.section.split:
            return int(self.section.split.part.extent)
        if self.run_axis is None:
            return 1
        run = self._steps([self.run_axis], blocks)
        runs = self._other_tasks(blocks)
        return _best_parts(run, runs, self.rules.programs, self._rotates, self._share_of_a_run)

    @functools.cached_property
    def _share_of_a_run(self) -> float:
        """Of the traffic, in operands that the tiles of a run share."""
        shared = (t for t in self._transfers if self.run_axis not in t.axes)
        total = sum(map(self._bytes, self._transfers))
        return round(sum(map(self._bytes, shared)) / max(total, 1), 4)

    @property
    def _rotates(self) -> bool:
        """Whether a program's successive tasks go through the parts in turn."""
        return self.rules.is_persistent and self.run_axis is next(reversed(self.section.tiles))

    def _other_tasks(self, blocks: BlockSizes) -> int:
        return self._steps((a for a in self.section.tiles if a is not self.run_axis), blocks)

    def tasks(self, blocks: BlockSizes) -> int:
        return self._other_tasks(blocks) * self.parts(blocks)

    def waves(self, blocks: BlockSizes) -> int:
        """The tiles that the busiest program takes."""
        runs, programs = self._other_tasks(blocks), self.rules.programs
        if self.run_axis is None:
            return -(-runs // programs)
        tiles = self._steps([self.run_axis], blocks)
        return _most_tiles(tiles, runs, programs, self.parts(blocks), self._rotates)

    def balance(self, blocks: BlockSizes) -> float:
        """The busiest program's work over an equal share."""
        outer = self.section.tiles
        tile = math.prod(min(blocks[axis], self.extents[axis]) for axis in outer)
        share = math.prod(self.extents[axis] for axis in outer) / self.rules.programs
        return self.waves(blocks) * tile / share

    def _count(self, transfer: _Transfer, blocks: BlockSizes) -> int:
        """How many times each of its elements is moved."""
        section, stage = self.section, transfer.stage
        if transfer.is_store:
            return (
                section.split.part.extent
                if section.split and transfer.buffer.space == "workspace"
                else 1
            )
        if self._steps(transfer.axes, blocks) == 1 and self.rules.is_persistent:
            return min(self.tasks(blocks), self.rules.programs)
        loops = [*section.tiles, *self._inner(stage.axes)]
        looped = [a for a in self._inner(transfer.axes) if self._steps([a], blocks) > 1]
        depth = max(map(loops.index, looped), default=len(section.tiles))
        lacking = [axis for axis in loops[:depth] if axis not in transfer.axes]
        if self.run_axis in lacking and not looped:
            lacking.remove(self.run_axis)
            return self._steps(lacking, blocks) * self.parts(blocks)
        return self._steps(lacking, blocks)

    def _bytes(self, transfer: _Transfer, blocks: BlockSizes | None = None) -> int:
        if transfer.window:
            elements = transfer.window.elements_moved(self.extents, blocks or self.extents)
            return elements * transfer.buffer.dtype.itemsize
        return math.prod(self.extents[a] for a in transfer.axes) * transfer.buffer.dtype.itemsize

    def bytes_moved(self, blocks: BlockSizes) -> int:
        kinds = self._distinct(blocks)
        return sum(n * self._bytes(t, blocks) * self._count(t, blocks) for t, n in kinds)

    def rereading(self, blocks: BlockSizes) -> float:
        """The traffic over that of making each transfer once."""
        once = {transfer.key: self._bytes(transfer) for transfer in self._transfers}
        return self.bytes_moved(blocks) / max(sum(once.values()), 1)

    def cost(self, blocks: BlockSizes) -> float:
        """What the solver lowers. Persistent cores compute while they copy, and share the memory's
        bandwidth, so traffic counts for more than its part of the time. Of two tilings that are
        about as quick, the one that wakes fewer cores wins."""
        time = self.nanoseconds(blocks)
        if not self.rules.is_persistent:
            return time
        awake = min(self.tasks(blocks), self.rules.programs)
        traffic = max(self.bytes_moved(blocks), 1)
        return (self.target.launch_ns + time) * traffic * math.pow(awake, 0.05)

    def _slowdown(self, transfer: _Transfer, blocks: BlockSizes) -> float:
        """From copies shorter than a burst."""
        length = 1
        for axis, stride in transfer.run:
            if stride != length:
                break
            length *= min(blocks[axis], self.extents[axis])
        return 1 + self.rules.burst / (length * transfer.buffer.dtype.itemsize)

    def nanoseconds(self, blocks: BlockSizes) -> float:
        target, rules, outer = self.target, self.rules, self.section.tiles
        moving = 0.0
        for transfer, alike in self._distinct(blocks):
            count = self._count(transfer, blocks)
            # A program that is not persistent finds what the others have read in a cache.
            weight = count if rules.is_persistent or transfer.is_store else 1 + (count - 1) / 8
            moved = alike * self._bytes(transfer, blocks)
            moving += moved * weight * self._slowdown(transfer, blocks)
        tiles, steps, computing = self._steps(outer, blocks), 0, 0.0
        for stage, instructions in self._work:
            loops = self._steps(self._inner(stage.axes), blocks)
            steps += loops
            for axes, count in instructions.items():
                computing += tiles * loops * count * self._padded_bytes(axes, 4, blocks)
        busy = (
            moving / target.bytes_per_ns
            + computing / target.vector_bytes / target.vector_ops_per_ns
        )
        sharing = min(rules.programs // target.cores, -(-tiles // target.cores))  # one core
        each = busy * sharing / tiles + steps * rules.step_bytes / target.bytes_per_ns
        if rules.is_persistent:
            return self.waves(blocks) * each
        return each * max(self.waves(blocks) - 1 + 0.5, tiles / rules.programs, 1)


def _most_tiles(tiles: int, runs: int, programs: int, parts: int, rotates: bool) -> int:
    """The first parts of a run may have one tile more than the rest."""
    tasks, (least, longer) = -(-runs * parts // programs), divmod(tiles, parts)
    apart = math.gcd(parts, programs) if rotates else parts  # the parts that one program meets
    return tasks * least + min(tasks, -(-tasks * apart // parts) * -(-longer // apart))


@functools.lru_cache(maxsize=1024)
def _best_parts(tiles: int, runs: int, programs: int, rotates: bool, share: float) -> int:
    """Into which to cut each of `runs` runs of `tiles` tiles. Each part loads `share` of the
    traffic again, which counts as it does in `BlockModel.cost`."""
    busiest = {
        parts: _most_tiles(tiles, runs, programs, parts, rotates) * (1 + share * parts) ** 2
        for parts in range(1, min(tiles, programs) + 1)
    }
    enough = _NEARLY_EVEN * min(busiest.values())
    return next(parts for parts, taken in busiest.items() if taken <= enough)


def _by_stride(
    index: Index, stage: Stage, hint: Callable[[Size], int]
) -> tuple[tuple[Axis, int], ...]:
    terms = [(a, abs(hint(step))) for a, step in index.axis_terms() if index.is_affine_in(a)]
    return tuple(sorted((t for t in terms if t[0] in stage.axes), key=lambda term: term[1]))


def pair_partner(stage: Stage, buffer: Buffer, index: Index, is_npu: bool) -> int:
    """+1 or -1 if `stage` also moves the neighbouring elements, so both make one dense copy."""
    if is_npu and buffer.dtype.itemsize == 8:  # it would part them one at a time
        return 0
    present = {address for other, address, _ in stage.accesses() if other is buffer}
    if is_npu:  # guarded loads go alone
        present -= {n.index for n in stage.nodes if n.op == "load" and n.attr is buffer and n.args}
        present = present if index in present else set()
    return next((side for side in (1, -1) if index.shifted(side) in present), 0)


def _instructions(stage: Stage) -> Counter[tuple[Axis, ...]]:
    counts: Counter[tuple[Axis, ...]] = Counter()
    for node in stage.nodes:
        counts[tuple(a for a in stage.axes if a in node.axes)] += min(instruction_count(node), 8)
    return counts


def _scratch(node: Node) -> int:
    if node.op in ("div", "quotient") and not node.dtype.is_floating_point:
        return _INTEGER_DIVISION_SCRATCH if node.dtype.itemsize >= 4 else _NARROW_DIVISION_SCRATCH
    if node.op == "running" and not node.dtype.is_floating_point:
        return _INTEGER_SCAN_SCRATCH
    is_function = instruction_count(node) >= 20 and node.op not in ("exp", "log", "rsqrt")
    return _SCRATCH.get(node.op, _FUNCTION_SCRATCH if is_function else 2)


def _peak_live(
    section: Section, extents: dict[Axis, int], *, with_scratch: bool
) -> Counter[tuple[tuple[Axis, ...], int]]:
    """The shapes and item sizes of the values that are live when the most bytes are."""
    steps: list[tuple[Node | None, Iterable[Node], Stage]] = []
    seen: set[Node] = set()
    for stage in section.stages:
        steps += [(node, node.inputs, stage) for node in stage.nodes if node not in seen]
        steps += [(None, [statement.value], stage) for statement in stage.statements]
        seen.update(stage.nodes)
    last_use = {node: time for time, (_, inputs, _) in enumerate(steps) for node in inputs}
    shared = {node for node in seen if not node.axes >= section.tiles.keys()}
    if with_scratch:  # the steps that lead to a shared value need not stay with it
        readers = ((inputs, node.axes if node else stage.axes) for node, inputs, stage in steps)
        shared &= {x for inputs, axes in readers for x in inputs if x.axes != frozenset(axes)}
    live: Counter[tuple[tuple[Axis, ...], int]] = Counter()
    shapes: dict[Node, tuple[tuple[Axis, ...], int]] = {}
    peak, most = live.copy(), -1
    for time, (node, inputs, stage) in enumerate(steps):
        extra: Counter[tuple[tuple[Axis, ...], int]] = Counter()
        if node is None:
            # An accumulator and its new value, and on a buffered machine a select for each mask.
            selects = min(len(stage.sequential) - 1, 2) if with_scratch else 0
            extra[stage.axes, 4] = 2 + selects if stage.sequential else 0
        elif node.op != "const":
            itemsize = 8 if node.dtype in (torch.int64, torch.float64) else 4
            shapes[node] = tuple(axis for axis in stage.axes if axis in node.axes), itemsize
            live[shapes[node]] += 1
            extra[shapes[node]] = _scratch(node) if with_scratch else 0
        now = live + extra
        size = sum(
            n * size * math.prod(extents[a] for a in axes) for (axes, size), n in now.items()
        )
        if size > most:
            peak, most = now, size
        for used in set(inputs):
            if last_use[used] == time and used in shapes and used not in shared:
                live[shapes[used]] -= 1  # what tiles share is computed once, and stays
    return peak
