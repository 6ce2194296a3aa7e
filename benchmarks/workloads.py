"""Turns a case into a function and its inputs, and compiles the function for a contender."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.cases import DTYPES, Case, Settings
from benchmarks.checking import Mismatch, as_tensors, check_kernel
from benchmarks.fused import KERNELS
from benchmarks.inputs import Inputs
from mfusion_backend.torch_internals import inductor_config

FEW_ROWS = 4
KERNEL_BYTES = {"medium": 4 * 2**20, "large": 192 * 2**20}  # read and written by one call
TEXT_SHAPES = {"small": (1, 8), "medium": (1, 128), "large": (4, 256)}  # batch and length
IMAGE_BATCHES = {"small": 1, "medium": 2, "large": 8}


@dataclass
class Workload:
    function: Callable[..., Any]
    inputs: tuple[Tensor, ...]
    mutates: bool = False
    unread_bytes: int = 0
    reread_bytes: int = 0  # table rows that are looked up again, which only a cache can save
    freeze: bool = False

    def flops(self) -> int:
        # The counter does not know every fused attention, so it is shown the two products.
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            self.run_once(self.function)
        return counter.get_total_flops()

    def bytes_moved(self, result: Any) -> int:
        """The least that any kernel must read and write."""
        return sum(x.nbytes for x in (*self.inputs, *as_tensors(result))) - self.unread_bytes

    def run_once(self, function: Callable[..., Any]) -> Any:
        """Leaves the inputs as they were, so that each contender is checked on the same."""
        return function(*(x.clone() if self.mutates else x for x in self.inputs))

    def run_in_fp64(self, like: Any) -> list[Tensor]:
        """The results with one rounding, to the dtypes of `like`."""
        wide = (x.to(torch.float64, copy=True) if x.is_floating_point() else x for x in self.inputs)
        results = as_tensors(self.function(*wide))
        return [x.to(y.dtype) for x, y in zip(results, as_tensors(like), strict=True)]

    def check(self, found: Any, expected: Any, dtype: torch.dtype, contender: str) -> None:
        try:
            check_kernel(found, expected, dtype, contender)
        except Mismatch:
            # Eager may be the one that is off: layer norm's backward sums its columns in bf16.
            check_kernel(found, self.run_in_fp64(expected), dtype, contender)

    def compiled(self, contender: str, case: Case) -> Callable[..., Any]:
        if contender == "eager":
            return self.function
        own, dynamic = with_own_code(self.function), case.shapes == "dynamic"
        options: Any = {"freeze": True} if self.freeze and contender == "mfusion" else None
        function = torch.compile(own, backend=contender, dynamic=dynamic, options=options)
        if self.freeze and contender == "inductor":
            with inductor_config.patch(freezing=True):  # Dynamo reads it too, so it is no option
                self.run_once(function)
        return function


def with_own_code(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo keeps its cache on the code object: with one each, no contender pays for skipping
    the other's entry."""
    code = function.__code__.replace()
    return FunctionType(code, function.__globals__, closure=function.__closure__)


def kernel_workload(case: Case, settings: Settings) -> Workload:
    kernel = KERNELS[case.name]
    jitter = None if settings.seed is None else f"{settings.seed} {case.name}"

    def with_rows(rows: int) -> Workload:
        make = Inputs(rows, DTYPES[case.dtype], jitter, settings.device)
        inputs = tuple(x.to(settings.device) for x in kernel.make_inputs(make))
        return Workload(
            kernel.function, inputs, kernel.mutates, make.unread_bytes, make.reread_bytes
        )

    def bytes_at(rows: int) -> int:
        probe = with_rows(rows)
        return probe.bytes_moved(probe.run_once(probe.function))

    scale = scale_of(case, settings)
    if case.size == "small":
        return with_rows(round(FEW_ROWS * scale))
    wanted = KERNEL_BYTES[case.size] * scale
    # Parameters do not grow with the rows, so a second probe, near the medium size, corrects them.
    rows = max(8, round(8 * KERNEL_BYTES["medium"] * 4 / bytes_at(8)))
    return with_rows(max(FEW_ROWS, round(rows * wanted / bytes_at(rows))))


def model_workload(case: Case, settings: Settings, *, in_fp64: bool = False) -> Workload:
    """`in_fp64` widens the case's own weights and inputs, for a reference."""
    from benchmarks.models import ALL_MODELS  # importing transformers takes seconds

    model, module = ALL_MODELS[case.name], _module(case.name, case.dtype, settings)
    batch, length = TEXT_SHAPES[case.size]
    scale = scale_of(case, settings)
    if model.reads == "sound":
        batch = 1
    elif model.reads == "images":
        batch = round(IMAGE_BATCHES[case.size] * scale)
    length = min(round(length * scale), getattr(module.config, "max_position_embeddings", 512))
    keywords = model.inputs(module, batch=batch, length=length)
    tensors = {name: x for name, x in keywords.items() if isinstance(x, Tensor)}
    names, flags = list(tensors), {name: x for name, x in keywords.items() if name not in tensors}
    if in_fp64:
        module = copy.deepcopy(module).double()
        tensors = {name: x.double() if x.is_floating_point() else x for name, x in tensors.items()}

    def forward(*inputs: Tensor) -> Any:
        return model.run(module, {**dict(zip(names, inputs, strict=True)), **flags})

    inputs = tuple(x.to(settings.device) for x in tensors.values())
    return Workload(forward, inputs, freeze=settings.freeze)


@functools.lru_cache(maxsize=1)
def _module(name: str, dtype: str, settings: Settings) -> Any:
    from benchmarks.models import ALL_MODELS

    module = ALL_MODELS[name].build(
        tiny=settings.tiny, pretrained=settings.pretrained, dtype=DTYPES[dtype]
    )
    return module.to(settings.device).requires_grad_(False)


def scale_of(case: Case, settings: Settings) -> float:
    if settings.seed is None:
        return 1
    return Random(f"{settings.seed} {case.name} {case.size}").uniform(0.7, 1.4)
