"""Ascend C for an NPU. With CPU tensors, its kernels run on the host model."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import fx

from mfusion_backend.codegen.ascendc import generator
from mfusion_backend.codegen.chips import Chip
from mfusion_backend.errors import OptionError
from mfusion_backend.frontend.importer import import_graph
from mfusion_backend.frontend.products import MAX_SMALL_WORK, left_by_cubes
from mfusion_backend.ir.graph import Graph
from mfusion_backend.ir.sizes import Size
from mfusion_backend.passes.cleanup import merge_duplicates
from mfusion_backend.passes.host_scalars import split_host_scalars
from mfusion_backend.passes.narrow import narrow_integers
from mfusion_backend.passes.rewriting import Pass
from mfusion_backend.runtime.ascendc.loading import load_all
from mfusion_backend.schedule.index_width import SIZE_LIMIT, narrow_sizes
from mfusion_backend.schedule.plan import AscendCode
from mfusion_backend.schedule.planner import Job
from mfusion_backend.schedule.target import Target
from mfusion_backend.toolchains import Built


def require_ascendc(chip: Chip) -> None:
    if not chip.is_910:
        name = chip.arch if chip.backend == "npu" else "a GPU"
        raise OptionError(
            f"the 'ascendc' generator serves Ascend 910B and 910_93, not {name}; "
            "use kernel_generator='triton'"
        )


@dataclass(frozen=True)
class AscendCToolchain:
    chip: Chip
    device: torch.device
    runs: bool = True  # otherwise it only generates, as for the chip itself
    is_wide: bool = False

    def __post_init__(self) -> None:
        require_ascendc(self.chip)

    @functools.cached_property
    def target(self) -> Target:
        return generator.ascendc_target(self.chip)

    def import_graph(self, module: fx.GraphModule, *, regions_only: bool) -> Graph:
        declines = generator.declined(self.chip)
        # What is only generated rounds as on the chip, so that its keys match those found there.
        return import_graph(
            module,
            self.device.type,
            declines=declines,
            regions_only=regions_only,
            numerics="npu",
            rounds_as=None if self.runs else "npu",
            left_out=left_by_cubes(module.graph, MAX_SMALL_WORK),
        )

    def legalization(self) -> Sequence[Pass]:
        return (
            functools.partial(
                narrow_integers, narrow_sizes=not self.is_wide, size_limit=SIZE_LIMIT
            ),
            merge_duplicates,
            split_host_scalars,
        )

    def widened(self) -> Self:
        return replace(self, is_wide=True)

    def generate(self, job: Job) -> AscendCode:
        return generator.generate(job, is_wide=self.is_wide)

    def build(self, jobs: Sequence[Job], *, uses_cache: bool) -> list[Built]:
        """It always uses the cache: the source is generated anew, and is the binary's key."""
        return self.load({job: self.generate(job) for job in jobs})

    def load(self, codes: dict[Job, AscendCode]) -> list[Built]:
        listed = list(codes.values())
        loaded = load_all(listed, self.chip, self.device) if self.runs else [None] * len(listed)
        return [
            Built(job.kernel, self.target, code, code, kernel, self._narrow_sizes(job))
            for (job, code), kernel in zip(codes.items(), loaded, strict=True)
        ]

    def _narrow_sizes(self, job: Job) -> Sequence[Size]:
        return () if self.is_wide else narrow_sizes(job.kernel, job.group.hints)
