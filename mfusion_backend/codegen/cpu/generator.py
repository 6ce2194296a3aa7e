"""Prints a tile program as LLVM IR: a function for each section, to run a range of its tasks."""

import os
from collections.abc import Sequence
from dataclasses import replace

import torch

from mfusion_backend.codegen.cpu.context import Integer, Module, Point, Routine
from mfusion_backend.codegen.cpu.dot import DotWriter
from mfusion_backend.codegen.cpu.elements import Elements
from mfusion_backend.codegen.cpu.isa import Isa
from mfusion_backend.codegen.cpu.loops import Extent, StageWriter
from mfusion_backend.codegen.cpu.short_rows import ShortRowWriter
from mfusion_backend.codegen.cpu.transpose import write_transpose
from mfusion_backend.ir import sizes
from mfusion_backend.ir.sizes import Bindings, Size
from mfusion_backend.schedule import plan
from mfusion_backend.schedule.cost import SectionCost
from mfusion_backend.schedule.kernel import Kernel, Repair, Section, Stage
from mfusion_backend.schedule.nodes import Axis, Buffer
from mfusion_backend.schedule.target import CACHE_LINE, Target


def cpu_target(isa: Isa) -> Target:
    # The machine's cores, not PyTorch's threads: results must not change with that setting.
    cores = os.cpu_count() or 1
    return Target(
        cores=cores,
        vector_bytes=isa.vector_bytes,
        tile_bytes=32 << 10,
        on_chip_bytes=512 << 10,
        sum_type=torch.float64,
        strip=1024,
        parts=4 * cores,
        launch_ns=500,
        phase_ns=250,
        bytes_per_ns=16,
        vector_ops_per_ns=6,
        registers=32 if isa.has_avx512 or isa.is_arm else 16,
    )


def generate(
    name: str, kernel: Kernel, target: Target, hints: Bindings, isa: Isa, fast: bool
) -> plan.Code:
    arguments = (*kernel.inputs, *kernel.outputs, *kernel.workspaces)
    module = Module(isa, fast, {buffer: n for n, buffer in enumerate(arguments)})
    module.foreign.update(kernel.inputs)
    functions: list[str] = []
    phases = []
    scratch: Size = 0
    for phase in kernel.phases:
        routines = []
        for section in phase:
            symbol = f"{name}_{len(functions)}"
            offsets, end = _scratch_layout(section)
            routine = Routine(symbol, module, offsets)
            _write_tasks(routine, section)
            functions.append(routine.function.text())
            routines.append(plan.Routine(symbol, section.tasks(), _work(section, target, hints)))
            scratch = _larger(scratch, end)
        phases.append(tuple(routines))
    return plan.Code(
        name,
        "\n\n".join([*functions, "\n".join(module.declarations.values())]) + "\n",
        tuple(phases),
        tuple(module.sizes),
        tuple(sizes.mul(buffer.size, buffer.dtype.itemsize) for buffer in kernel.workspaces),
        scratch,
        tuple(module.failures),
    )


def _larger(a: Size, b: Size) -> Size:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else sizes.Max(a, b)


def _scratch_layout(section: Section) -> tuple[dict[Buffer, Size], Size]:
    offsets, end = {}, 0
    for buffer in section.buffers:
        offsets[buffer] = end
        padded = sizes.add(sizes.mul(buffer.size, buffer.dtype.itemsize), CACHE_LINE - 1)
        lines = (
            padded // CACHE_LINE if isinstance(padded, int) else sizes.FloorDiv(padded, CACHE_LINE)
        )
        end = sizes.add(end, lines * CACHE_LINE)
    return offsets, end


def _work(section: Section, target: Target, hints: Bindings) -> Size:
    """The estimate at the typical sizes, scaled by the section's largest loop nest."""
    nanoseconds = SectionCost(section, target, hints).one_core_ns
    nests = (sizes.product(axis.extent for axis in stage.axes) for stage in section.stages)
    points = max(nests, key=lambda size: sizes.evaluate(size, hints))
    if isinstance(points, int):
        return int(nanoseconds)
    rate = 1 + int(256 * nanoseconds / max(sizes.evaluate(points, hints), 1))
    return sizes.FloorDiv(sizes.mul(points, rate), 256)


def _write_stages(
    routine: Routine, stages: Sequence[Stage], point: Point, extents: dict[Axis, Extent]
) -> None:
    for stage in stages:
        start = replace(point, values={})
        if stage.dot:
            DotWriter(routine, stage, extents, _write_stages).write(start)
            if stage.repair and not stage.reductions[0].accumulates:
                _write_repair(routine, stage.repair, point, extents)
        elif stage.is_transpose:
            write_transpose(routine, stage, extents, start)
        else:
            writer = ShortRowWriter if stage.spread else StageWriter
            writer(routine, stage, extents).write(start)


def _write_repair(
    routine: Routine, repair: Repair, point: Point, extents: dict[Axis, Extent]
) -> None:
    _write_stages(routine, [repair.check], point, extents)
    memory = Elements(routine, repair.check).memory
    checksum = memory.load(repair.checksum.attr, repair.checksum.address, point, 1, None)
    is_nan = routine.vectors.apply("ne", checksum, checksum)
    condition = routine.function.value(f"extractelement {is_nan.typed}, i32 0")
    with routine.function.when(condition, rarely=True):
        _write_stages(routine, [repair.recompute], point, extents)


def _write_tasks(routine: Routine, section: Section) -> None:
    function, split, outer = routine.function, section.split, section.outer_split
    parts = {x.axis: x.part for x in (outer, split) if x}
    shared = section.shared_stages()
    stages = [stage for stage in section.stages if stage not in shared]
    _write_stages(routine, shared, Point({}), {})
    with function.loop("%first_task", "%end_task") as task:
        starts: dict[Axis, Integer] = {}
        extents: dict[Axis, Extent] = {}
        rest: Integer = task
        for place, (axis, tasks) in reversed(list(enumerate(section.task_counts().items()))):
            count = routine.size(tasks)
            number = 0 if count == 1 else routine.integer("urem", rest, count) if place else rest
            rest = routine.integer("udiv", rest, count) if place else 0
            if axis in parts:
                starts[parts[axis]] = number
            else:
                starts[axis], extents[axis] = _tile(routine, section, axis, number)
        if split is None:
            _write_stages(routine, stages, Point(starts), extents)
        elif outer is None:
            _write_part(routine, section, stages, starts, extents)
        else:
            end, step = map(routine.size, (section.tile_count(outer.axis), outer.part.extent))
            with function.loop(starts[outer.part], end, step) as number:
                starts[outer.axis], extents[outer.axis] = _tile(
                    routine, section, outer.axis, number
                )
                _write_part(routine, section, stages, starts, extents)
    function.do("ret i32 0")


def _tile(
    routine: Routine, section: Section, axis: Axis, number: Integer, end: Integer | None = None
) -> tuple[Integer, Extent]:
    """Its start and its length. `end` cuts the axis short."""
    tile = routine.size(section.tiles[axis])
    whole = routine.size(axis.extent) if end is None else end
    start = routine.integer("mul", number, tile)
    is_even = tile == 1 or (isinstance(tile, int) and isinstance(whole, int) and whole % tile == 0)
    count = tile if is_even else routine.least(tile, routine.integer("sub", whole, start))
    return start, Extent(count, section.tiles[axis], axis.extent if end is None else None)


def _write_part(
    routine: Routine,
    section: Section,
    stages: Sequence[Stage],
    starts: dict[Axis, Integer],
    extents: dict[Axis, Extent],
) -> None:
    """A task's share of the tiles of the split axis."""
    split, integer = section.split, routine.integer
    assert split is not None
    tiles, end = routine.size(section.tile_count(split.axis)), None
    if split.reach:
        row, offset = split.reach
        end = integer("add", integer("add", starts[row], extents[row].count), routine.size(offset))
        end = routine.most(routine.least(end, routine.size(split.axis.extent)), 0)
        tile = routine.size(section.tiles[split.axis])
        tiles = integer("udiv", integer("add", end, integer("sub", tile, 1)), tile)
    part = starts[split.part]
    bounds = (integer("mul", k, tiles) for k in (part, integer("add", part, 1)))
    first, last = (integer("udiv", bound, split.part.extent) for bound in bounds)
    _write_stages(routine, split.setup, Point(starts), extents)
    with routine.function.loop(first, last) as number:
        start, extent = _tile(routine, section, split.axis, number, end)
        repeated = [stage for stage in stages if not stage.is_final]
        point = Point(starts | {split.axis: start})
        if section.outer_split:  # its part indexes loads, although no stage loops over it
            point = point.at(section.outer_split.part, 0)
        _write_stages(routine, repeated, point, extents | {split.axis: extent})
    for stage in stages:
        if stage.repair and stage.reductions[0].accumulates:  # over all of the task's tiles
            tile = routine.size(section.tiles[split.axis])
            start, stop = integer("mul", first, tile), integer("mul", last, tile)
            count = integer("sub", routine.least(stop, routine.size(split.axis.extent)), start)
            share = {split.axis: Extent(routine.most(count, 0), split.axis.extent, None)}
            _write_repair(
                routine, stage.repair, Point(starts | {split.axis: start}), extents | share
            )
    _write_stages(routine, [x for x in stages if x.is_final], Point(starts), extents)
