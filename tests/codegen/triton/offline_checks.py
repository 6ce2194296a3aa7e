"""Compiles a function for a chip with no device, and gives each program's verdict."""

import torch

from mfusion_backend.backend import Compiler
from mfusion_backend.codegen.chips import ascend_chip, cuda_chip
from mfusion_backend.options import Options
from mfusion_backend.runtime.triton import offline
from mfusion_backend.toolchains.triton import TritonToolchain

CHIPS = {
    "910B": ascend_chip("Ascend910B4"),
    "910_93": ascend_chip("Ascend910_9391"),
    "950": ascend_chip("Ascend950PR_9589"),
    "sm_90": cuda_chip(90, 132),
}


class _Collector(Compiler):
    """Generates for `chip` with no second try, so that a tiling which overflows shows."""

    def __init__(self, chip):
        self.compiled = []
        self._chip = chip
        super().__init__(Options(kernel_generator="triton"), self.compiled.append)

    def toolchain(self, device):
        return TritonToolchain(self._chip, device)

    def __call__(self, module, inputs):
        with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
            super().__call__(module, inputs)
        return module.forward


def graphs_for(chip, function, *args, dynamic=False):
    """The code of the forward graph's launches, and of the backward's if there is one."""
    collector = _Collector(chip)
    torch.compiler.reset()
    torch.compile(function, backend=collector, fullgraph=True, dynamic=dynamic)(*args)
    return [[built.code for _, built, _ in graph.launches] for graph in collector.compiled]


def codes_for(chip, function, *args, dynamic=False):
    return [code for graph in graphs_for(chip, function, *args, dynamic=dynamic) for code in graph]


def faults(chip, codes):
    """Each program that is rejected, or has a scalar loop or drops a load's mask although no index
    depends on data."""
    pairs = [(code, p) for code in codes for p in getattr(code, "programs", ())]
    assert pairs, "no Triton kernel was generated"
    verdicts = offline.check_all([program for _, program in pairs], chip, uses_cache=True)
    return [
        f"{program.name} {program.constants}: {verdict.error or verdict}\n{program.source}"
        for (code, program), verdict in zip(pairs, verdicts, strict=True)
        if not verdict.accepted
        or ((verdict.scalar_loops or verdict.drops_masks) and not code.failures)
    ]
