"""The compiler's stages for one generator, for tools that look at a program and never run it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from mfusion_backend.backend import Compiler, listings
from mfusion_backend.codegen.generators import GENERATORS
from mfusion_backend.errors import GroupFailure, InvalidIR, OptionError
from mfusion_backend.ir.graph import Graph
from mfusion_backend.ir.host import HostValues, is_on_host
from mfusion_backend.ir.primitives import LAUNCH_LEVEL
from mfusion_backend.options import Options
from mfusion_backend.passes.declining import describe_unsupported
from mfusion_backend.passes.dump import Dumper
from mfusion_backend.passes.kernels import inline_kernels
from mfusion_backend.schedule.planner import Planner

_UNCHECKED = {*LAUNCH_LEVEL, "scatter"}  # a large scatter is only slow


class Pipeline:
    def __init__(self, generator: str, soc: str | None = None, precision: str = "eager") -> None:
        self.generator = str(generator).lower()
        if self.generator not in GENERATORS:
            valid = ", ".join(map(repr, GENERATORS))
            raise OptionError(f"kernel_generator={generator!r} is not valid; use one of {valid}")
        ours = GENERATORS[self.generator]
        options: dict[str, Any] = {"kernel_generator": ours, "soc": soc, "precision": precision}
        self._compiler = Compiler(Options.parse(options))
        self.toolchain = self._compiler.toolchain(torch.device("cpu"), runs=False)
        self.scheduler = self._compiler.scheduler(self.toolchain)

    def import_graph(self, module: fx.GraphModule) -> Graph:
        return self.toolchain.import_graph(module, regions_only=False)

    def check(self, graph: Graph) -> Graph:
        """Refuses an op that the chip cannot compute. IR text has not been through the importer."""
        if (chip := getattr(self.toolchain, "chip", None)) is None:
            return graph
        host = HostValues()
        for op in inline_kernels(graph).ops:
            if host.add(op) or op.name in _UNCHECKED or any(map(is_on_host, op.results)):
                continue
            if reason := describe_unsupported(chip, self.generator, op):
                problem = f"{op.name}: {reason}; use --kernel-generator cpu"
                raise GroupFailure([op.origin]) from InvalidIR(problem)
        return graph

    def run(self, graph: Graph) -> Graph:
        """All that `torch.compile` does up to fusion."""
        stages = self._compiler.stages(self.toolchain, self.scheduler)
        return Dumper.from_environment(graph.name or "graph").run(graph, stages)

    def listings(self, fused: Graph) -> Iterator[tuple[str, str, str]]:
        """The name, text and file suffix of each distinct kernel's tile program and sources."""
        planner = Planner(fused, self.scheduler)
        for built in self._compiler.build(planner, Dumper(""), self.toolchain).values():
            yield from listings(built)
