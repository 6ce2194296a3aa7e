"""LLVM for the host's processor."""

import functools
from collections.abc import Iterator, Sequence
from typing import Self

import torch
from torch import fx

from mfusion_backend.codegen.cpu.generator import cpu_target, generate
from mfusion_backend.codegen.cpu.isa import host_isa
from mfusion_backend.frontend.importer import import_graph
from mfusion_backend.global_state import get_global_state
from mfusion_backend.ir.graph import Graph
from mfusion_backend.passes.channels import choose_channel_order
from mfusion_backend.passes.narrow import narrow_integers
from mfusion_backend.passes.rewriting import Pass
from mfusion_backend.runtime import cache, jit
from mfusion_backend.runtime.objects import compile_objects
from mfusion_backend.schedule.plan import Code
from mfusion_backend.schedule.planner import Job
from mfusion_backend.toolchains import Built
from mfusion_backend.toolchains.library import left_to_library, library_is_quicker


class CpuToolchain:
    def __init__(self, *, fast: bool) -> None:
        self._isa = host_isa()
        self._fast = fast
        self.device = torch.device("cpu")
        self.target = cpu_target(self._isa)

    def import_graph(self, module: fx.GraphModule, *, regions_only: bool) -> Graph:
        is_quicker = functools.cache(functools.partial(library_is_quicker, self, self._isa))
        declines = functools.partial(left_to_library, isa=self._isa, is_quicker=is_quicker)
        return import_graph(module, declines=declines, regions_only=regions_only)

    def legalization(self) -> Sequence[Pass]:
        return (functools.partial(narrow_integers, narrow_sizes=False), choose_channel_order)

    def build(self, jobs: Sequence[Job], *, uses_cache: bool) -> list[Built]:
        target, isa = self.target, self._isa
        codes: list[Code] = []
        objects: dict[str, bytes] = {}

        def key(source: str) -> str:
            return cache.digest((jit.toolchain_version(), repr(isa), source))

        def missing() -> Iterator[str]:
            for job in jobs:
                code = generate(job.name, job.kernel, target, job.group.hints, isa, self._fast)
                codes.append(code)
                if uses_cache and (data := cache.find(key(code.source))) is not None:
                    objects[code.source] = data
                else:
                    yield code.source

        for source, data in compile_objects(
            missing(), isa, get_global_state().thread_count
        ).items():
            objects[source] = data
            if uses_cache:
                cache.keep(key(source), data)
        return [
            Built(job.kernel, target, code, code, jit.load_object(objects[code.source]))
            for job, code in zip(jobs, codes, strict=True)
        ]

    def widened(self) -> Self:
        return self
