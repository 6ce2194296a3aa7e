"""What the scheduler is told about a CUDA GPU, and how many warps run a program."""

import math
from collections.abc import Sequence

import torch

from mfusion_backend.codegen.chips import Chip
from mfusion_backend.schedule.kernel import Section
from mfusion_backend.schedule.target import Blocks, Target

_PROGRAMS_PER_MULTIPROCESSOR = 8
_ELEMENTS_PER_WARP = 256
_MAX_WARPS = 32
_RESULTS_FOR_TWO_WARP_GROUPS = 128 * 64


def cuda_target(chip: Chip, room: float) -> Target:
    return Target(
        cores=chip.cores,
        vector_bytes=512,
        tile_bytes=int((16 << 10) * room),
        # Half of the registers. Values are counted as fp32, so tuning also tries more than all.
        on_chip_bytes=int(chip.on_chip_bytes * (1.5 if room > 4 else min(2 * room, 0.5))),
        sum_type=torch.float32,
        strip=128,
        parts=2 * chip.cores,
        launch_ns=3000,
        phase_ns=3000,
        bytes_per_ns=20,
        vector_ops_per_ns=1.5,
        fusion_bias=1.05,
        blocks=Blocks(
            powers_of_two=True,
            alignment=1,
            burst=64,
            step_bytes=12288,
            programs=_PROGRAMS_PER_MULTIPROCESSOR * chip.cores,
            is_persistent=False,
            io_copies=1,
        ),
    )


def warp_count(sections: Sequence[Section]) -> int:
    if multiplying := [section for section in sections if section.multiplies_blocks]:
        results = max(
            math.prod(section.blocks[axis] for axis in statement.index.axes() & set(stage.axes))
            for section in multiplying
            for stage in section.stages
            for statement in stage.statements
        )
        return 8 if results >= _RESULTS_FOR_TWO_WARP_GROUPS else 4
    largest = max(
        math.prod(section.blocks[axis] for axis in stage.axes)
        for section in sections
        for stage in section.stages
    )
    most = _MAX_WARPS if largest > _MAX_WARPS * 2 * _ELEMENTS_PER_WARP else _MAX_WARPS // 2
    return min(max(largest // _ELEMENTS_PER_WARP, 1), most)
