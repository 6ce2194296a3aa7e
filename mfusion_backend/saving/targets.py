"""What an artifact needs of the machine that loads it."""

import platform
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from mfusion_backend.codegen.cpu.isa import Isa, host_isa
from mfusion_backend.saving.archive import ArtifactError
from mfusion_backend.saving.functions import find_operator

# What each level of x86-64 adds to the one before. LLVM lists these for real processors only.
_LEVELS = {
    "x86-64": "sse sse2",
    "x86-64-v2": "popcnt sse3 ssse3 sse4.1 sse4.2",
    "x86-64-v3": "avx avx2 bmi bmi2 f16c fma lzcnt movbe",
    "x86-64-v4": "avx512f avx512bw avx512cd avx512dq avx512vl",
}
# Only these can show in a kernel. The rest serve the system, cryptography or random numbers, and
# differ between virtual machines on one processor.
_X86_COMPUTING = (
    *("sse", "ssse", "avx", "fma", "f16c", "xop", "gfni", "bmi", "tbm", "adx", "lzcnt", "popcnt"),
    *("movbe", "egpr", "ndd", "ccmp", "cf", "nf", "push2pop2", "ppx", "zu"),
)


@dataclass
class Needs:
    machine: str | None = None  # if it holds code for the host
    features: set[str] = field(default_factory=set)
    chips: dict[str, str] = field(default_factory=dict)  # by device
    operators: set[str] = field(default_factory=set)

    def add_host_code(self, *, is_generated: bool) -> None:
        self.machine = _machine()
        if is_generated:
            self.features = _features(host_isa())

    def add_device(self, device: torch.device) -> None:
        if device.type in ("cuda", "npu"):
            self.chips[str(device)] = _chip(device)

    def describe(self) -> dict[str, Any]:
        sets = {"features": sorted(self.features), "operators": sorted(self.operators)}
        return {"machine": self.machine, "chips": self.chips, **sets}


def check_needs(needs: dict[str, Any], name: str, place: Callable[[str], torch.device]) -> None:
    """`place` gives the device that stands for a saved one."""
    again = "Compile and save it again on this kind of machine"
    if needs["machine"] not in (None, _machine()):
        raise ArtifactError(
            f"{name} holds code for {needs['machine']}, but this is {_machine()}. {again}"
        )
    if missing := sorted(set(needs["features"]) - _features(host_isa())):
        raise ArtifactError(
            f"{name} needs the processor features {', '.join(missing)}, which this machine lacks "
            f"or ATEN_CPU_CAPABILITY turns off. {again}, or with ATEN_CPU_CAPABILITY=avx2 for any "
            "x86-64 processor that has AVX2"
        )
    for saved, chip in needs["chips"].items():
        kind = saved.partition(":")[0]
        backend = getattr(torch, kind, None)
        if backend is None or not backend.is_available():
            advice = "Import torch_npu first, or compile" if kind == "npu" else "Compile"
            raise ArtifactError(
                f"{name} was compiled for {saved} ({chip}), but this process has no {kind} "
                f"device. {advice} and save it again for a device that is here"
            )
        device = place(saved)
        if device.index and device.index >= backend.device_count():
            raise ArtifactError(
                f'{name} would run on {device}, which is not here. Pass device="{kind}:0" to `load`'
            )
        if (found := _chip(device)) != chip:
            raise ArtifactError(f"{name} was compiled for {chip}, but {device} is {found}. {again}")
    if unknown := [op for op in needs["operators"] if find_operator(op) is None]:
        raise ArtifactError(
            f"{name} calls {', '.join(unknown)}, which torch.ops does not have here. Before "
            "loading it, import the package that defines each, or upgrade PyTorch"
        )


def _machine() -> str:
    return f"{platform.system()} on {platform.machine()}"


def _features(isa: Isa) -> set[str]:
    listed = {name[1:] for name in isa.features.split(",") if name.startswith("+")}
    if isa.cpu in _LEVELS:
        levels = list(_LEVELS.values())[: list(_LEVELS).index(isa.cpu) + 1]
        listed.update(" ".join(levels).split())
    return {name for name in listed if name.startswith(_X86_COMPUTING) or not isa.is_x86}


def _chip(device: torch.device) -> str:
    properties = torch.get_device_module(device).get_device_properties(device.index)
    if device.type == "cuda":
        return f"sm_{properties.major}{properties.minor}"
    return f"{properties.name} with {properties.vector_core_num} vector cores"
