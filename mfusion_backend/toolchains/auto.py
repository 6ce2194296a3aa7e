"""What `kernel_generator="auto"` means on an NPU. Each kernel is the first of:

1. a precompiled Ascend C kernel;
2. a Triton kernel, if triton-ascend is installed;
3. an Ascend C kernel from the cache, or built with bisheng.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from mfusion_backend.codegen.ascendc import generator
from mfusion_backend.codegen.chips import Chip
from mfusion_backend.runtime.ascendc import precompiled
from mfusion_backend.runtime.triton.errors import has_triton, require_triton
from mfusion_backend.schedule.overwrite import may_overwrite
from mfusion_backend.schedule.plan import AscendCode
from mfusion_backend.schedule.planner import Job
from mfusion_backend.toolchains import Built, Toolchain
from mfusion_backend.toolchains.ascendc import AscendCToolchain
from mfusion_backend.toolchains.triton import TritonToolchain


def npu_toolchain(chip: Chip, device: torch.device, *, fast: bool) -> Toolchain:
    if chip.is_910 and not has_triton("npu"):
        return AscendCToolchain(chip, device)
    require_triton("npu")
    is_mixed = chip.is_910 and precompiled.searched_folders()
    return (MixedToolchain if is_mixed else TritonToolchain)(chip, device, fast)


@dataclass(frozen=True)
class MixedToolchain(TritonToolchain):
    """Fuses as for Triton, and then takes the groups that are precompiled from Ascend C."""

    def build(self, jobs: Sequence[Job], *, uses_cache: bool) -> list[Built]:
        ascendc = AscendCToolchain(self.chip, self.device, is_wide=self.is_wide)
        found = {job: twin for job in jobs if (twin := _precompiled(job, ascendc))}
        built = dict(zip(found, ascendc.load(dict(found.values())), strict=True))
        rest = [job for job in jobs if job not in found]
        built.update(zip(rest, super().build(rest, uses_cache=uses_cache), strict=True))
        return [built[job] for job in jobs]


def _precompiled(job: Job, ascendc: AscendCToolchain) -> tuple[Job, AscendCode] | None:
    if generator.declined(ascendc.chip)(job.group.ops):
        return None
    twin = job.scheduled_for(ascendc.target)
    kernel = twin.kernel
    if not all(kernel.products):  # the vector unit would multiply matrices
        return None
    # The plan's updates in place were shown to be safe for the other schedule only.
    if not all(may_overwrite(kernel, kernel.outputs[o], kernel.inputs[i]) for o, i in job.in_place):
        return None
    code = ascendc.generate(twin)
    return (twin, code) if precompiled.find(code) else None
