"""Makes of a user's launch the code that a plan holds, and loads it."""

import hashlib
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mfusion_backend.codegen.chips import Chip
from mfusion_backend.frontend.symbols import Symbols
from mfusion_backend.ir import sizes
from mfusion_backend.ir.sizes import Size
from mfusion_backend.plugins import triton_source
from mfusion_backend.plugins.launches import AscendLaunch, TritonLaunch
from mfusion_backend.runtime.device_kernel import Argument, triton_type
from mfusion_backend.runtime.triton import binaries
from mfusion_backend.runtime.triton.errors import has_triton, require_triton
from mfusion_backend.runtime.triton.interpreter import interpreted
from mfusion_backend.schedule.plan import (
    AnyCode,
    AscendCode,
    HostScalar,
    Pointer,
    Program,
    TritonCode,
)

_TRITON_OPTIONS = ("num_warps", "num_stages", "enable_fp_fusion", "multibuffer", "debug")
_INT32 = range(-(2**31), 2**31)


@dataclass(frozen=True)
class Machine:
    """Where a graph's kernels run."""

    generator: str  # the option
    device: torch.device
    chip: Chip | None  # None for the CPU generator
    runs: bool = True

    def refusal(self, language: str) -> str | None:
        assert self.chip is not None
        if self.generator not in ("auto", language):
            return f"it is for kernel_generator={language!r}"
        if language == "ascendc" and not self.chip.is_910:
            return f"Ascend C kernels do not run on {self.chip.arch}"
        if language == "triton" and self.generator == "auto" and not has_triton(self.chip.backend):
            return "Triton is not installed"
        return None


@dataclass(frozen=True)
class Buffers:
    """The tensors that the plugin was given."""

    inputs: list[Tensor]
    results: list[Tensor]
    numbers: list[Tensor]  # 0-d inputs that are passed by value
    symbols: Symbols

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.inputs, *self.results, *self.numbers]

    def is_number(self, tensor: Tensor) -> bool:
        return any(tensor is x for x in self.numbers)

    def position(self, tensor: Tensor) -> int:
        for position, known in enumerate(self.tensors):
            if known is tensor:
                return position
        raise ValueError(
            "a tensor among the arguments is not one that the function was given. "
            "Pass those as they are, with no view or cast"
        )

    def spans(self) -> tuple[tuple[torch.dtype, Size], ...]:
        shape = self.symbols.shape
        return tuple((x.dtype, sizes.span(shape(x.shape), shape(x.stride()))) for x in self.tensors)


def triton_code(launch: TritonLaunch, buffers: Buffers) -> TritonCode:
    if isinstance(launch.kernel, str):
        file, colon, name = launch.kernel.rpartition(":")
        if not colon:
            raise ValueError(f'{launch.kernel!r} is not of the form "file.py:function"')
        function = triton_source.from_file(_beside(launch, file), name)
    else:
        function = triton_source.from_object(launch.kernel)
    parameters = function.signature.parameters
    kwargs = dict(launch.kwargs)
    options = {x: kwargs.pop(x) for x in _TRITON_OPTIONS if x in kwargs and x not in parameters}
    try:
        bound = function.signature.bind(*launch.args, **kwargs)
    except TypeError as error:
        raise TypeError(f"{function.name}({', '.join(parameters)}): {error}") from None
    bound.apply_defaults()

    signature, constants, arguments = {}, {}, []
    for name, value in bound.arguments.items():
        if parameters[name].annotation == "constexpr" or isinstance(value, float | None):
            signature[name], constants[name] = "constexpr", _constant(name, value)
        else:
            argument = _triton_argument(name, value, buffers)
            signature[name] = argument.type
            arguments.append(argument.value)
    for number, result in enumerate(buffers.results):
        if Pointer(buffers.position(result)) not in arguments:
            raise ValueError(f"result {number} is not passed to {function.name}")
    grid = _grid(launch.grid, buffers.symbols)
    definition = function.name, function.source, signature, constants, options
    program = Program(*definition, tuple(arguments), grid)
    return TritonCode(function.name, (program,), buffers.spans(), (), (), launch.location)


def _constant(name: str, value: Any) -> Any:
    if isinstance(value, torch.SymInt):
        return int(value)  # with a guard, so that another size compiles again
    if not isinstance(value, int | float | str | None):
        raise TypeError(f"the constant `{name}` is a {type(value).__name__}, not a number or text")
    return value


def _triton_argument(name: str, value: Any, buffers: Buffers) -> Argument:
    if isinstance(value, Tensor):
        position = buffers.position(value)
        if buffers.is_number(value):
            type = "fp32" if value.is_floating_point() else triton_type(value.dtype)
            return Argument(HostScalar(position), type)
        type = "i1" if value.dtype == torch.bool else triton_type(value.dtype)
        return Argument(Pointer(position), f"*{type}")
    if not isinstance(value, int | torch.SymInt):
        raise TypeError(f"`{name}` is a {value.__class__.__name__}, not a tensor or a number")
    size = buffers.symbols.size(value + 0)
    return Argument(size, "i32" if sizes.evaluate(size, buffers.symbols.hints) in _INT32 else "i64")


def _grid(grid: Any, symbols: Symbols) -> Size:
    extents = grid if isinstance(grid, list | tuple) else [grid]
    if len(extents) != 1 or not isinstance(extents[0], int | torch.SymInt):
        raise TypeError(
            f"the grid is {grid!r}, and must be one integer. For several axes, launch their "
            "product, and divide tl.program_id(0) in the kernel"
        )
    return symbols.size(extents[0])


def ascend_code(name: str, launch: AscendLaunch, buffers: Buffers) -> AscendCode:
    from mfusion_backend.codegen.ascendc.support import with_support

    path = _beside(launch, launch.file)
    binary = path.read_bytes() if path.suffix == ".so" else None
    source = "" if binary is not None else with_support(f"#line 1\n{path.read_text('utf-8-sig')}")
    key = hashlib.sha256(source.encode() if binary is None else binary).hexdigest()
    arguments = tuple(_tiling_argument(value, buffers) for value in launch.args)
    return AscendCode(name, source, key, (name,), arguments, buffers.spans(), (), binary)


def _tiling_argument(value: Any, buffers: Buffers) -> HostScalar | Size:
    if isinstance(value, float):
        return int.from_bytes(struct.pack("<f", value), "little")
    if isinstance(value, int | torch.SymInt):
        return buffers.symbols.size(value + 0)
    if isinstance(value, Tensor) and buffers.is_number(value):
        return HostScalar(buffers.position(value))
    raise TypeError(
        f"an argument is a {type(value).__name__}. Give numbers alone: "
        "the tensors reach mfusion_launch by themselves"
    )


def _beside(launch: TritonLaunch | AscendLaunch, file: str | Path) -> Path:
    return Path(launch.location.file).parent / file


def load(code: TritonCode | AscendCode, machine: Machine) -> tuple[AnyCode, Any]:
    """The code as the launcher takes it, and what was loaded for it."""
    chip, device = machine.chip, machine.device
    assert chip is not None
    if not machine.runs:
        return code, None
    if isinstance(code, AscendCode):
        from mfusion_backend.runtime.ascendc.loading import load_all

        (kernel,) = load_all([code], chip, device)
        kernel.entry_points()  # a missing one shows here, and not when the plan is linked
        return code, kernel
    if device.type == "cpu":
        require_triton()
        return interpreted(code)
    return code, binaries.build(code, chip, device, uses_cache=True)
