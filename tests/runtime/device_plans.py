"""Hand-written Triton kernels, and plans around them, for real and recorded devices."""

from dataclasses import replace
from typing import Any

import torch

from mfusion_backend.ir import sizes
from mfusion_backend.ir.graph import TensorType
from mfusion_backend.ir.sizes import Size
from mfusion_backend.schedule.plan import (
    HostScalar,
    Launch,
    Plan,
    Pointer,
    Program,
    Slot,
    TritonCode,
)

N = sizes.symbol("n")

SOURCE = """
import triton
import triton.language as tl

@triton.jit
def add(x, y, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)

@triton.jit
def keep(out, value):
    tl.store(out + tl.arange(0, 1), value)

@triton.jit
def square(x, out, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    tile = tl.load(x + i)
    tl.store(out + i, tl.dot(tile, tile))
"""


def dense(*shape: Size, dtype: torch.dtype = torch.float32) -> TensorType:
    return TensorType(dtype, shape, sizes.dense_strides(shape))


def host_scalar(dtype: torch.dtype) -> Slot:
    return Slot(TensorType(dtype, (), (), on_host=True))


def add_program(n: Size, positions: tuple[int, ...] = (0, 1, 2), block: int = 1024) -> Program:
    signature = {"x": "*fp32", "y": "*fp32", "out": "*fp32", "n": "i32", "BLOCK": "constexpr"}
    arguments = (*map(Pointer, positions), n)
    grid = sizes.ceil_div(n, block)
    aligned = ("x", "y", "out")
    return Program("add", SOURCE, signature, {"BLOCK": block}, {}, arguments, grid, aligned)


def add(n: Size, block: int = 1024, **changes: Any) -> TritonCode:
    program = replace(add_program(n, block=block), **changes)
    return TritonCode("add", (program,), ((torch.float32, n),) * 3, (), ())


def add_twice(n: Size) -> TritonCode:
    """`(x + y) + y`, in two phases around a workspace."""
    programs = (add_program(n, (0, 1, 3)), add_program(n, (3, 1, 2)))
    return TritonCode("add_twice", programs, ((torch.float32, n),) * 4, (sizes.mul(n, 4),), ())


def chain(code: TritonCode, n: Size, length: int = 1, **rest: Any) -> Plan:
    """`x = code(x, y)`, `length` times."""
    y, xs = Slot(dense(n)), [Slot(dense(n)) for _ in range(length + 1)]
    steps = [Launch(code, (xs[k], y), (xs[k + 1],)) for k in range(length)]
    return Plan([xs[0], y], steps, [xs[-1]], **rest)


def keeping(dtype: torch.dtype, type: str) -> Plan:
    """Passes a host scalar as `type`, and returns it as fp32 on the device."""
    signature = {"out": "*fp32", "value": type}
    program = Program("keep", SOURCE, signature, {}, {}, (Pointer(1), HostScalar(0)), 1)
    code = TritonCode("keep", (program,), ((dtype, 1), (torch.float32, 1)), (), ())
    value, out = host_scalar(dtype), Slot(dense(1))
    return Plan([value], [Launch(code, (value,), (out,))], [out])


def squaring(block: int) -> Plan:
    """A matrix times itself, in one program."""
    signature = {"x": "*fp32", "out": "*fp32", "BLOCK": "constexpr"}
    arguments, options = (Pointer(0), Pointer(1)), {"num_warps": 8}
    program = Program("square", SOURCE, signature, {"BLOCK": block}, options, arguments, 1)
    code = TritonCode("square", (program,), ((torch.float32, block * block),) * 2, (), ())
    x, out = (Slot(dense(block, block)) for _ in range(2))
    return Plan([x], [Launch(code, (x,), (out,))], [out])
