"""Runs a function of `Vec`s over tensors, in a loop of whole vectors."""

import ctypes
import dataclasses
import math
from collections.abc import Callable, Sequence

import pytest
import torch

from mfusion_backend.codegen.cpu.function import Function
from mfusion_backend.codegen.cpu.isa import Isa, host_isa
from mfusion_backend.codegen.cpu.vectors import Vec, Vectors, memory_type
from mfusion_backend.runtime import jit

Body = Callable[..., Vec | Sequence[Vec]]  # takes the `Vectors`, and then a `Vec` for each input


def write(
    body: Body, dtypes: Sequence[torch.dtype], lanes: int, isa: Isa, fast: bool = False
) -> tuple[str, list[Vec]]:
    """The source of `kernel(tensors, vector_count)`, and the vectors that it stores."""
    declarations: dict[str, str] = {}
    header = f"define void @kernel(ptr noalias %tensors, i64 %count) {isa.function_attributes}"
    function = Function(header, declarations)
    vectors = Vectors(function, isa, fast)

    def place(position: int, dtype: torch.dtype, width: int, step: str) -> str:
        entry = function.value(f"getelementptr ptr, ptr %tensors, i64 {position}")
        base = function.value(f"load ptr, ptr {entry}")
        return function.value(
            f"getelementptr [{width} x {memory_type(dtype)}], ptr {base}, i64 {step}"
        )

    with function.loop(0, "%count") as step:
        inputs = []
        for position, dtype in enumerate(dtypes):
            address = place(position, dtype, lanes, step)
            ref = function.value(f"load <{lanes} x {memory_type(dtype)}>, ptr {address}, align 1")
            inputs.append(vectors.from_memory(ref, dtype, lanes))
        result = body(vectors, *inputs)
        outputs = [result] if isinstance(result, Vec) else list(result)
        for position, vec in enumerate(outputs, len(dtypes)):
            stored = f"<{vec.lanes} x {memory_type(vec.dtype)}> {vectors.to_memory(vec)}"
            function.do(
                f"store {stored}, ptr {place(position, vec.dtype, vec.lanes, step)}, align 1"
            )
    function.do("ret void")
    return "\n".join([function.text(), *declarations.values()]), outputs


class Kernel:
    def __init__(
        self,
        body: Body,
        dtypes: Sequence[torch.dtype],
        lanes: int = 8,
        isa: Isa | None = None,
        fast: bool = False,
    ) -> None:
        isa = isa or host_isa()
        source, self._outputs = write(body, dtypes, lanes, isa, fast)
        self._lanes = lanes
        self._library = jit.load_object(jit.compile_object(source, isa))
        signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
        self._entry = signature(self._library.address("kernel"))

    def __call__(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        length = len(inputs[0])
        count = -(-length // self._lanes)
        padding = count * self._lanes - length
        padded = [
            torch.cat([x, x.new_zeros(padding)]) if padding else x.contiguous() for x in inputs
        ]
        outputs = [torch.empty(count * vec.lanes, dtype=vec.dtype) for vec in self._outputs]
        pointers = [x.data_ptr() for x in (*padded, *outputs)]
        self._entry((ctypes.c_void_p * len(pointers))(*pointers), count)
        return [x[:length] for x in outputs]


def run(
    body: Body, *inputs: torch.Tensor, lanes: int = 8, isa: Isa | None = None, fast: bool = False
) -> list[torch.Tensor]:
    return Kernel(body, [x.dtype for x in inputs], lanes, isa, fast)(*inputs)


def assembly(
    body: Body, dtypes: Sequence[torch.dtype], lanes: int, isa: Isa, fast: bool = False
) -> str:
    return jit.assembly(write(body, dtypes, lanes, isa, fast)[0], isa)


def runnable(isa: Isa) -> Isa:
    """`isa` for this process, or a skip if the host cannot execute it."""
    host = host_isa()
    if not (host.is_x86 and isa.is_x86 and isa.vector_bytes <= host.vector_bytes):
        pytest.skip(f"the host cannot run {isa.cpu}")
    return dataclasses.replace(isa, triple=host.triple)


def random_bits(dtype: torch.dtype, count: int, seed: int = 0) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    data = torch.randint(0, 256, (count * dtype.itemsize,), dtype=torch.uint8, generator=generator)
    return data > 127 if dtype == torch.bool else data.view(dtype)


def special_values(dtype: torch.dtype) -> torch.Tensor:
    if dtype == torch.bool:
        return torch.tensor([False, True])
    if dtype.is_floating_point:
        info = torch.finfo(dtype)
        sizes = [0, info.tiny * info.eps, info.tiny, info.eps, 0.3, 0.5, 1 - info.eps / 2, 1, 1.5]
        sizes += [2, 2.5, 3, 7, 200, 1e4, 1 / info.eps + 1, 3e9, 1e19, info.max, math.inf]
        values = [*sizes, *(-float(size) for size in sizes), math.nan]
        return torch.tensor(values, dtype=torch.float64).to(dtype)
    limits, width = torch.iinfo(dtype), 8 * dtype.itemsize
    values = [0, 1, 2, 3, 7, width - 1, width, width + 1, 100, limits.max // 2 + 1, limits.max]
    values += [-1, -2, -3, -width, limits.min + 1, limits.min] if dtype.is_signed else []
    return torch.tensor(values, dtype=dtype)


def combinations(values: torch.Tensor, arity: int) -> list[torch.Tensor]:
    """The columns of all tuples of `values`."""
    grids = torch.meshgrid(*[torch.arange(len(values))] * arity, indexing="ij")
    return [values[grid.flatten()] for grid in grids]


def assert_same(actual: torch.Tensor, expected: torch.Tensor, label: object = "") -> None:
    """Equal values and signs of zeros; any NaN matches any other."""
    assert actual.dtype == expected.dtype, label
    same = actual == expected
    if actual.is_floating_point():
        same = same & (actual.signbit() == expected.signbit()) | actual.isnan() & expected.isnan()
    wrong = (~same).nonzero().flatten()[:5]
    assert same.all(), f"{label} at {wrong.tolist()}: {actual[wrong]}, not {expected[wrong]}"
