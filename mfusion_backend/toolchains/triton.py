"""Triton for an NPU or a GPU. With CPU tensors, its kernels run in Triton's interpreter."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import fx

from mfusion_backend.codegen.chips import Chip
from mfusion_backend.codegen.triton.generator import generate, triton_target
from mfusion_backend.frontend.importer import import_graph
from mfusion_backend.frontend.products import left_to_vendor
from mfusion_backend.global_state import get_global_state
from mfusion_backend.ir.graph import Graph
from mfusion_backend.passes.cleanup import merge_duplicates
from mfusion_backend.passes.host_scalars import split_host_scalars
from mfusion_backend.passes.legalize import declined_by, legalize
from mfusion_backend.passes.narrow import narrow_integers
from mfusion_backend.passes.rewriting import Pass
from mfusion_backend.runtime.triton import autotune, binaries, offline
from mfusion_backend.runtime.triton.errors import DoesNotFit
from mfusion_backend.runtime.triton.interpreter import interpreted
from mfusion_backend.schedule.cost import kernel_cost
from mfusion_backend.schedule.index_width import SIZE_LIMIT, narrow_sizes
from mfusion_backend.schedule.kernel import Kernel
from mfusion_backend.schedule.plan import TritonCode
from mfusion_backend.schedule.planner import Job
from mfusion_backend.schedule.target import Target
from mfusion_backend.toolchains import Built

# Shares of the room that the solved tiling has.
_SHRINKING = tuple(0.7**step for step in range(1, 20))
_TUNING = {"cuda": (0.5, 2.0, 8.0), "npu": (0.5,)}
_MIN_TUNED_BYTES = 8 << 20  # a smaller kernel takes about as long as its launch, however tiled

Tilings = dict[TritonCode, Kernel]


@dataclass(frozen=True)
class TritonToolchain:
    chip: Chip
    device: torch.device
    fast: bool = False
    asks_vendor: bool = False  # with CPU tensors: compile offline too, and shrink what overflows
    is_wide: bool = False

    @functools.cached_property
    def target(self) -> Target:
        return triton_target(self.chip)

    def import_graph(self, module: fx.GraphModule, *, regions_only: bool) -> Graph:
        return import_graph(
            module,
            self.device.type,
            declines=declined_by(self.chip),
            regions_only=regions_only,
            numerics=self.chip.backend,
            left_out=left_to_vendor(module.graph),
        )

    def legalization(self) -> Sequence[Pass]:
        return (
            functools.partial(
                narrow_integers, narrow_sizes=not self.is_wide, size_limit=SIZE_LIMIT
            ),
            functools.partial(legalize, chip=self.chip),
            merge_duplicates,
            split_host_scalars,
        )

    def widened(self) -> Self:
        return replace(self, is_wide=True)

    def build(self, jobs: Sequence[Job], *, uses_cache: bool) -> list[Built]:
        candidates = [dict(self._tilings(job, self._rooms(job))) for job in jobs]
        codes = [code for tilings in candidates for code in tilings]
        if self.device.type != "cpu":  # all at once, to keep every core of the host compiling
            binaries.build_all(codes, self.chip, self.device, uses_cache=uses_cache)
        elif self.asks_vendor:
            offline.check_all(
                [p for code in codes for p in code.programs], self.chip, uses_cache=True
            )
        return [self._first_that_fits(job, own) for job, own in zip(jobs, candidates, strict=True)]

    def _rooms(self, job: Job) -> Sequence[float]:
        moved = kernel_cost(job.kernel, self.target, job.group.hints).bytes_moved
        is_tuned = self.device.type != "cpu" and moved >= _MIN_TUNED_BYTES
        return (1, *_TUNING[self.chip.backend]) if is_tuned else (1,)

    def _tilings(self, job: Job, rooms: Sequence[float]) -> Iterator[tuple[TritonCode, Kernel]]:
        seen, allows_tf32 = set(), self._allows_tf32(job)
        for room in rooms:
            tiled = job if room == 1 else job.scheduled_for(triton_target(self.chip, room))
            code = generate(
                tiled, self.chip, fast=self.fast, is_wide=self.is_wide, allows_tf32=allows_tf32
            )
            if (key := repr(code.programs)) not in seen:
                seen.add(key)
                yield code, tiled.kernel

    def _allows_tf32(self, job: Job) -> bool:
        """Dynamo compiles again when this flag changes, but not for cuDNN's or for torch_npu's."""
        products = (op.origin.aten for op in job.group.ops if op.name == "contract")
        return (
            self.device.type == "cuda"
            and not any("convolution" in name for name in products)
            and get_global_state().allows_tf32_matmul
        )

    def _first_that_fits(self, job: Job, candidates: Tilings) -> Built:
        smaller = self._tilings(job, _SHRINKING)
        while True:
            try:
                return self._load(job, candidates)
            except DoesNotFit:
                if (tiling := next(smaller, None)) is None:
                    raise
                candidates = dict([tiling])

    def _load(self, job: Job, candidates: Tilings) -> Built:
        chip, device = self.chip, self.device
        if device.type == "cpu":
            (code,) = candidates
            verdicts = (
                offline.check_all(code.programs, chip, uses_cache=True) if self.asks_vendor else []
            )
            if overflow := next((v.error for v in verdicts if v.does_not_fit), None):
                raise DoesNotFit(overflow)
            built = Built(
                candidates[code], self.target, code, *interpreted(code), verdicts=verdicts
            )
        else:
            code = autotune.fastest(list(candidates), job.group.hints, chip, device)
            built = Built(
                candidates[code],
                self.target,
                code,
                code,
                binaries.build(code, chip, device, uses_cache=True),
            )
        varying = narrow_sizes(built.kernel, job.group.hints)
        return built if self.is_wide else replace(built, narrow_sizes=varying)
