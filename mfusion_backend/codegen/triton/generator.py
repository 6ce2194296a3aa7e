"""Prints a tile program as Triton: a standalone module, and a launch, for each phase."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from mfusion_backend.codegen.ascend import ascend_target
from mfusion_backend.codegen.chips import Chip
from mfusion_backend.codegen.triton.cuda import cuda_target, warp_count
from mfusion_backend.codegen.triton.dot_sections import DotSectionWriter
from mfusion_backend.codegen.triton.dots import matrix_unit
from mfusion_backend.codegen.triton.function import Context, Function
from mfusion_backend.codegen.triton.sections import SectionWriter
from mfusion_backend.ir import sizes
from mfusion_backend.ir.sizes import Size
from mfusion_backend.schedule.index_width import needs_wide_indices
from mfusion_backend.schedule.kernel import Section
from mfusion_backend.schedule.plan import TritonCode
from mfusion_backend.schedule.planner import Job
from mfusion_backend.schedule.target import Target


def triton_target(chip: Chip, room: float = 1) -> Target:
    """`room` scales the tiles: for tuning, or after the compiler reports an overflow."""
    target = ascend_target(chip, room) if chip.backend == "npu" else cuda_target(chip, room)
    assert target.blocks is not None
    blocks = replace(
        target.blocks, matrix_unit=matrix_unit(chip, room), needs_box_guards=chip.backend == "npu"
    )
    target = replace(target, blocks=blocks)
    if chip.backend == "npu":  # the vendor's compiler takes minutes over a much larger kernel
        target = replace(target, most_nodes=400)
    if chip.backend != "npu" or chip.is_910:
        return target
    # The 950's compiler keeps most temporaries in registers, which leaves room for longer rows.
    return replace(target, on_chip_bytes=int(1.35 * target.on_chip_bytes))


def generate(
    job: Job, chip: Chip, *, fast: bool, is_wide: bool, allows_tf32: bool = False
) -> TritonCode:
    """`is_wide` asks for 64-bit indices even if no static size needs them."""
    name, group, kernel = job.name, job.group, job.kernel
    inputs = zip(kernel.inputs, group.inputs, strict=True)
    context = Context(
        chip,
        fast,
        is_wide or needs_wide_indices(kernel),
        buffers=[*kernel.inputs, *kernel.outputs, *kernel.workspaces],
        on_host=frozenset(buffer for buffer, value in inputs if value.tensor.on_host),
        misaligned=frozenset(kernel.inputs[position] for position in job.misaligned),
        overwriting=frozenset(kernel.outputs[position] for position, _ in job.in_place),
        failures={},
        shortens_factors=fast or allows_tf32,
    )
    locations = dict.fromkeys(
        op.origin.location for op in group.ops if op.origin.location and op.operands
    )
    programs = []
    for number, phase in enumerate(kernel.phases):
        function = Function(context)
        grid = _write_phase(function, phase)
        options = _options(function, phase)
        programs.append(
            function.program(f"{name}_{number}" if number else name, locations, grid, options)
        )
    workspaces = (buffer for buffer in context.buffers if buffer.space == "workspace")
    return TritonCode(
        name,
        tuple(programs),
        tuple((buffer.dtype, buffer.size) for buffer in context.buffers),
        tuple(sizes.mul(buffer.size, buffer.dtype.itemsize) for buffer in workspaces),
        tuple(context.failures),
    )


def _write_phase(function: Function, sections: Sequence[Section]) -> Size:
    """Numbers the sections' tasks in one sequence, and returns the size of the grid."""
    chip, lines, size = function.context.chip, function.lines, function.size
    is_persistent = chip.backend == "npu"
    total = sizes.simplify(sum(section.tasks() for section in sections))
    grid = total
    if is_persistent:
        has_dots = any(section.multiplies_blocks for section in sections)
        cores = matrix_unit(chip).count if has_dots else chip.cores
        grid = min(total, cores) if isinstance(total, int) else sizes.Min(total, cores)
    lines.add(
        "program = tl.program_id(0)"
        + ".to(tl.int64)" * (function.context.is_wide and not is_persistent)
    )
    before: Size = 0
    for section in sections:
        first, tasks = "program", section.tasks()
        if before != 0 and is_persistent:  # starts on the core after the last section's last
            programs = "tl.num_programs(0)"
            first = lines.assign(
                f"(program + {programs} - {size(before)} % {programs}) % {programs}", "first"
            )
        elif before != 0:
            first = lines.assign(f"program - {size(before)}", "first")
        condition = f"{first} < {size(tasks)}"
        if before != 0 and not is_persistent:
            condition = f"({first} >= 0) & ({condition})"
        with lines.block(f"if {condition}:") if len(sections) > 1 else nullcontext():
            writer = DotSectionWriter if section.multiplies_blocks else SectionWriter
            writer(function, section, grid, is_persistent).write(first)
        before = sizes.add(before, tasks)
    return grid


def _options(function: Function, sections: Sequence[Section]) -> dict[str, Any]:
    context = function.context
    options: dict[str, Any] = {"enable_fp_fusion": context.fast}
    if function.has_checks:  # Triton drops asserts otherwise
        options |= {"debug": True, "sanitize_overflow": False}
    if context.chip.backend == "cuda":
        options["num_warps"] = warp_count(sections)
    return options
