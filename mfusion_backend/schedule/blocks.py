"""Solves block sizes: grows one axis at a time while that is quicker and still fits on chip."""

import functools
import math
from dataclasses import dataclass

from mfusion_backend.ir import sizes
from mfusion_backend.ir.sizes import Size
from mfusion_backend.schedule.block_model import BlockModel, BlockSizes
from mfusion_backend.schedule.guards import rival_axes
from mfusion_backend.schedule.nodes import Axis

_MIN_DYNAMIC_ROW = 64  # a row whose length varies gets at least this much room
_TYPICAL_LONG_ROW = 1024
_TOLERATED_REREADING = 1.01
_REREADING_WORTH_OVERLAP = 1.04  # up to this, double buffering is kept rather than whole rows
_TOLERATED_IMBALANCE = 1.05


@dataclass(frozen=True)
class Variant:
    blocks: BlockSizes
    whole: frozenset[Axis]
    enabled: Size
    run: tuple[Axis, int] | None  # a task takes a run of tiles along this axis, one of so many
    cost: float


def choose_blocks(model: BlockModel) -> list[Variant]:
    """Also tries keeping an operand on chip through a run of the tiles that share it."""
    best = _variants(model)
    if model.rules.is_persistent and model.run_axis is None and len(model.section.tiles) > 1:
        for axis in model.repeated_along():
            if model.rereading(best[0].blocks) > _TOLERATED_REREADING:
                running = _variants(model.running_along(axis))
                best = running if running[0].cost < 0.99 * best[0].cost else best
    return best


def _variants(model: BlockModel) -> list[Variant]:
    """Rows that fit on chip are read once. If their length varies, longer ones get a variant that
    loops over them, so that no size compiles anything."""
    solver = _Solver(model)
    rows = [axis for axis in solver.free if axis not in model.section.tiles]
    ones = dict.fromkeys(model.extents, 1)
    looping = solver.solve(ones, solver.free)
    resident = ones | {axis: solver.covering(axis) for axis in rows}
    if not rows or model.least_footprint(resident) > model.target.on_chip_bytes:
        return [solver.variant(looping)]
    if (
        model.rules.drops_io_copies
        and model.footprint(resident) > model.target.tile_bytes
        and model.rereading(looping) <= _REREADING_WORTH_OVERLAP
    ):
        return [solver.variant(looping)]
    resident = solver.solve(resident, [axis for axis in solver.free if axis not in rows])
    if model.cost(looping) < 0.9 * model.cost(resident):
        return [solver.variant(looping)]
    varying = [axis for axis in rows if not isinstance(axis.extent, int)]
    if not varying or model.rules.is_tiled_at_run_time:
        return [solver.variant(resident)]
    fits: Size = 1
    for axis in varying:
        fits = sizes.Min(fits, sizes.Max(sizes.sub(resident[axis] + 1, axis.extent), 0))
    if model.rules.is_persistent:  # the hints say nothing of the rows that this variant gets
        longer = {axis: max(4 * resident[axis], _TYPICAL_LONG_ROW) for axis in varying}
        looping = _Solver(model.with_extents(longer)).solve(ones, solver.free)
    return [solver.variant(resident, varying, fits), solver.variant(looping, [], 1 - fits)]


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class _Solver:
    def __init__(self, model: BlockModel) -> None:
        self._model = model
        stages = model.section.stages
        single = {axis for stage in stages for axis in stage.colliding}
        for rivals in rival_axes(stages) if model.rules.needs_box_guards else ():
            left = [axis for axis in reversed(model.extents) if axis in rivals - single]
            single.update(sorted(left, key=model.extents.__getitem__, reverse=True)[1:])
        self.free = [axis for axis in model.extents if axis not in single]
        self._itemsizes_along = functools.cache(model.itemsizes_along)
        self._trials: dict[tuple[int, ...], float | None] = {}

    def variant(
        self, blocks: BlockSizes, bounded: list[Axis] | None = None, enabled: Size = 1
    ) -> Variant:
        whole = (
            a for a, block in blocks.items() if isinstance(a.extent, int) and a.extent <= block
        )
        model = self._model
        run = (
            (model.run_axis, model.parts(blocks))
            if model.run_axis and not model.section.split
            else None
        )
        return Variant(
            blocks, frozenset([*whole, *(bounded or [])]), enabled, run, model.cost(blocks)
        )

    def _rounded(self, axis: Axis, size: int) -> int:
        if self._model.rules.powers_of_two:
            return _power_of_two(size)
        itemsizes = self._itemsizes_along(axis)
        multiple = self._model.rules.alignment // min(itemsizes) if itemsizes else 1
        return -(-size // multiple) * multiple

    def covering(self, axis: Axis) -> int:
        extent = self._model.extents[axis]
        if not isinstance(axis.extent, int):
            extent = _power_of_two(max(extent, _MIN_DYNAMIC_ROW))
        return self._rounded(axis, extent)

    def _larger(self, axis: Axis, block: int) -> set[int]:
        extent, sizes = self._model.extents[axis], {2 * block, 8 * block}
        if not self._model.rules.powers_of_two:  # also sizes that leave no ragged last tile
            steps = -(-extent // block)
            sizes |= {
                -(-extent // n) for n in (steps * 7 // 8, steps * 2 // 3, -(-steps // 2)) if n
            }
        limit = self._rounded(axis, extent)
        return {n for size in sizes if (n := min(self._rounded(axis, size), limit)) > block}

    def solve(self, start: BlockSizes, axes: list[Axis]) -> BlockSizes:
        """The first steps may use up the room that a better axis needs. So if the result wastes
        traffic or cores, each axis in turn is made to wait until the others have grown."""
        model, best = self._model, self._grow(start, axes)
        if not model.rules.is_persistent or model.tasks(best) < model.rules.programs:
            return best

        def waste(blocks: BlockSizes) -> float:  # with all cores busy, bandwidth is the limit
            return model.cost(blocks) * model.rereading(blocks)

        for late in axes if len(axes) > 1 else ():
            is_even = model.balance(best) <= _TOLERATED_IMBALANCE
            if is_even and model.rereading(best) <= _TOLERATED_REREADING:
                break
            others = self._grow(start, [axis for axis in axes if axis is not late])
            best = min(best, self._grow(others, axes), key=waste)
        return best

    def _grow(self, blocks: BlockSizes, axes: list[Axis]) -> BlockSizes:
        """Takes the step that gains the most time for the room that it needs."""
        model = self._model
        budget = max(model.target.tile_bytes, model.footprint(blocks))
        time = model.cost(blocks)
        while True:
            best = None
            for axis in axes:
                for size in sorted(self._larger(axis, blocks[axis])):
                    trial = blocks | {axis: size}
                    if (taken := self._cost_within(budget, trial)) is None:
                        continue
                    gain = math.log(time / taken) / math.log(size / blocks[axis] + 0.1)
                    if gain > 0 and (best is None or gain > best[0]):
                        best = gain, trial, taken
            if best is None:
                return blocks
            _, blocks, time = best

    def _cost_within(self, budget: int, blocks: BlockSizes) -> float | None:
        """The searches of `solve` cross each other's paths."""
        key = budget, *(blocks[axis] for axis in self._model.extents)
        if key not in self._trials:
            fits = self._model.footprint(blocks) <= budget
            self._trials[key] = self._model.cost(blocks) if fits else None
        return self._trials[key]
