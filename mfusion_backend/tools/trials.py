"""The trials of `mfusion doctor`, and what each needs."""

import importlib
import importlib.util
import warnings
from pathlib import Path

import torch
from torch import Tensor

from mfusion_backend.backend import Compiled, Compiler
from mfusion_backend.codegen.chips import DEFAULT_SOC, ascend_chip
from mfusion_backend.errors import GeneratorWarning, UserError
from mfusion_backend.options import Options
from mfusion_backend.runtime.ascendc import compilers, model
from mfusion_backend.runtime.triton import offline
from mfusion_backend.runtime.triton.errors import INSTALL_TRITON_ASCEND, has_triton
from mfusion_backend.schedule.plan import AnyCode, AscendCode, TritonCode
from mfusion_backend.torch_internals import compile_apart

_DEVICES = {"on an NPU": "npu", "on a GPU": "cuda"}
_OFFLINE = "compiled for Ascend"


def missing_for(generator: str, place: str) -> list[str]:
    """Each thing that is missing, and how to get it."""
    device, missing = _DEVICES.get(place, "cpu"), []
    if device == "npu":
        missing += _missing_for_npu()
    if device == "cuda":
        if torch.version.cuda is None:
            missing.append("a CUDA build of torch: see pytorch.org/get-started")
        elif not torch.cuda.is_available():
            missing.append("an NVIDIA GPU: check that nvidia-smi lists one")
        if not has_triton("cuda"):
            missing.append("Triton: pip install triton")
    elif generator == "triton" and not has_triton("npu"):
        missing.append(INSTALL_TRITON_ASCEND)
    elif generator == "ascendc" and place == "on the host model":
        try:
            model.compile_command(Path(), Path())
        except UserError:
            missing.append("a C++ compiler: install g++, or name one in CXX")
    elif generator == "ascendc" and not compilers.has_bisheng():
        missing.append(f"bisheng: {compilers.GET_BISHENG}; precompiled kernels do without it")
    return missing


def _missing_for_npu() -> list[str]:
    if importlib.util.find_spec("torch_npu") is None:
        return ["torch-npu: on a machine with an NPU and CANN, pip install torch-npu"]
    importlib.import_module("torch_npu")
    is_present = torch.get_device_module("npu").is_available()
    return [] if is_present else ["an NPU: check that npu-smi info lists one"]


def _sample(x: Tensor, bias: Tensor) -> Tensor:
    return (x + bias).softmax(-1)


def run(generator: str, place: str) -> None:
    """Raises unless a kernel is generated, and gives eager's result or passes the compiler."""
    codes: list[AnyCode] = []

    def note(compiled: Compiled) -> None:
        codes.extend(built.code for _, built, _ in compiled.launches)

    def survey(module: torch.fx.GraphModule, inputs: list[Tensor]) -> object:
        compiler.survey(module, inputs)
        return module.forward

    compiler = Compiler(Options.parse({"kernel_generator": generator}), note)
    inputs = torch.linspace(-4, 4, 8 * 96).view(8, 96), torch.linspace(1, 0, 96)
    with warnings.catch_warnings(action="error", category=GeneratorWarning):
        sample = compile_apart(_sample, survey if place == _OFFLINE else compiler)
        result = sample(*(x.to(_DEVICES.get(place, "cpu")) for x in inputs))
    if not codes:
        raise RuntimeError("no kernel was generated; is TORCHDYNAMO_DISABLE set?")
    torch.testing.assert_close(result.cpu(), _sample(*inputs))
    for code in codes if place == _OFFLINE else ():
        _compile_offline(code)


def _compile_offline(code: AnyCode) -> None:
    if isinstance(code, AscendCode):
        compilers.build_for_npu(code)
        return
    assert isinstance(code, TritonCode)
    for verdict in offline.check_all(code.programs, ascend_chip(DEFAULT_SOC)):
        if not verdict.accepted:
            raise RuntimeError(verdict.error)
