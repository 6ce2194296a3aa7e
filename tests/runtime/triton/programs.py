"""Small hand-written Triton programs, and a way to run them through the launcher."""

import textwrap

import pytest
import torch

from mfusion_backend.ir import sizes
from mfusion_backend.ir.graph import TensorType
from mfusion_backend.runtime.launcher import link
from mfusion_backend.runtime.triton.errors import has_triton
from mfusion_backend.runtime.triton.interpreter import interpreted
from mfusion_backend.schedule.plan import Launch, Plan, Pointer, Program, Slot, TritonCode

needs_triton = pytest.mark.skipif(not has_triton(), reason="needs Triton")
needs_ascend = pytest.mark.skipif(not has_triton("npu"), reason="needs triton-ascend")

HEADER = (
    "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n"
)
TYPES = {
    torch.bool: "i1",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}


def program(body, signature, arguments=None, *, block=8, grid=1, prelude="", options=None):
    """A kernel whose body may use `i = tl.arange(0, BLOCK)`. By default it takes each buffer."""
    body = textwrap.indent("i = tl.arange(0, BLOCK)\n" + textwrap.dedent(body), "    ")
    head = f"@triton.jit\ndef kernel({', '.join(signature)}, BLOCK: tl.constexpr):"
    return Program(
        name="kernel",
        source=f"{HEADER}{textwrap.dedent(prelude)}\n{head}\n{body}\n",
        signature=signature | {"BLOCK": "constexpr"},
        constants={"BLOCK": block},
        options=options or {},
        arguments=tuple(arguments or map(Pointer, range(len(signature)))),
        grid=grid,
    )


def slot(tensor):
    return Slot(TensorType(shape=tuple(tensor.shape), dtype=tensor.dtype, strides=tensor.stride()))


def runner(programs, inputs, operands, outputs, *, in_place=(), workspaces=(), failures=()):
    """Links one launch. `workspaces` counts fp32 elements."""
    types = [operand.type for operand in (*operands, *outputs)]
    buffers = [(type.dtype, sizes.span(type.shape, type.strides)) for type in types]
    buffers += [(torch.float32, count) for count in workspaces]
    code, library = interpreted(
        TritonCode(
            name="kernel",
            programs=tuple(programs),
            buffers=tuple(buffers),
            workspaces=tuple(4 * count for count in workspaces),
            failures=failures,
        )
    )
    launch = Launch(code, tuple(operands), tuple(outputs), in_place)
    return link(Plan(list(inputs), [launch], list(outputs)), lambda _: library)


def run(body, *tensors, like=None, failures=(), **keywords):
    """Runs a kernel over the tensors `x`, `y` and `z`, and returns its fresh `out`."""
    like = tensors[0] if like is None else like
    named = dict(zip("xyz", tensors, strict=False)) | {"out": like}
    signature = {name: f"*{TYPES[tensor.dtype]}" for name, tensor in named.items()}
    inputs = [slot(tensor) for tensor in tensors]
    programs = [program(body, signature, **keywords)]
    return runner(programs, inputs, inputs, [slot(like)], failures=failures)(*tensors)[0]
