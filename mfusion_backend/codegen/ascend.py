"""What the scheduler is told about an Ascend NPU."""

import torch

from mfusion_backend.codegen.chips import Chip
from mfusion_backend.schedule.target import Blocks, Target


def ascend_target(chip: Chip, room: float) -> Target:
    # The rest is a margin for the temporaries that the vendor's compiler adds.
    budget = int(0.85 * chip.on_chip_bytes * min(room, 1.15))
    # The 910's compiler gives up double buffering where it does not fit, which is a better deal
    # than reading a row twice, and then reuses buffers more tightly. The 950's reports an overflow.
    for_whole_rows = int(1.3 * budget) if chip.is_910 else budget
    return Target(
        cores=chip.cores,
        vector_bytes=256,
        tile_bytes=budget,
        on_chip_bytes=for_whole_rows,
        sum_type=torch.float32,
        strip=128,
        parts=chip.cores,
        launch_ns=5000,
        phase_ns=5000,
        bytes_per_ns=25,
        vector_ops_per_ns=1.5,
        fusion_bias=1.25,
        blocks=Blocks(
            powers_of_two=False,
            alignment=32,
            burst=64,
            step_bytes=8192,
            programs=chip.cores,
            is_persistent=True,
            io_copies=2,
            drops_io_copies=chip.is_910,
        ),
    )
