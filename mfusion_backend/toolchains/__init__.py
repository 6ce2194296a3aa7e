"""A toolchain is all that is particular to one generator on one machine."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import fx

from mfusion_backend.ir.graph import Graph
from mfusion_backend.passes.rewriting import Pass
from mfusion_backend.schedule.kernel import Kernel
from mfusion_backend.schedule.plan import AnyCode
from mfusion_backend.schedule.planner import Job
from mfusion_backend.schedule.target import Target


@dataclass(frozen=True)
class Built:
    kernel: Kernel  # it may have been tiled anew
    target: Target  # that it was scheduled for
    code: AnyCode  # as generated
    runnable: AnyCode  # as the launcher takes it
    library: Any  # what was loaded for `runnable`, unless nothing is to run
    narrow_sizes: Sequence[Any] = ()  # see `Plan.narrow_sizes`
    verdicts: Sequence[Any] = ()  # of the vendor's compiler on each program, if it was asked


class Toolchain(Protocol):
    @property
    def device(self) -> torch.device:
        """Of the tensors."""

    @property
    def target(self) -> Target: ...

    def import_graph(self, module: fx.GraphModule, *, regions_only: bool) -> Graph: ...

    def legalization(self) -> Sequence[Pass]:
        """Rewrites what the machine lacks, or does slowly."""

    def build(self, jobs: Sequence[Job], *, uses_cache: bool) -> list[Built]: ...

    def widened(self) -> "Toolchain":
        """The same for sizes that need 64-bit indices."""
