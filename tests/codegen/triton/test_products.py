"""Matrix products and attention with `tl.dot`: their values and their launches."""

import pytest
import torch
import torch.nn.functional as F

import mfusion_backend
from mfusion_backend import fuse
from tests import machines
from tests.codegen.triton.product_programs import (
    PRODUCTS,
    attention,
    before_a_region,
    convolution,
    dequantized,
    linear_gelu,
    program,
    quantized_inputs,
)
from tests.support import EXACT, assert_same, check, compile_with_report, whole_numbers

CLOSE = {"rtol": 1e-4, "atol": 2e-5}
TOLERANCES = {
    torch.float32: CLOSE,
    torch.bfloat16: {"rtol": 2e-2, "atol": 2e-2},
    torch.float16: {"rtol": 3e-3, "atol": 3e-3},
}


@pytest.fixture(params=machines.TRITON_MACHINES)
def triton(request):
    yield from machines.enter(request.param)


def only_kernel(report):
    assert not report.library_calls and not report.fallbacks, report
    (kernel,) = report.kernels
    assert "tl.dot(" in kernel.source
    return kernel


def dots_in(kernel):
    body = kernel.source.rpartition("@triton.jit")[2]
    return body.count("tl.dot(") + body.count("dot_bf16(")


def survey(function, *shapes, dtype=torch.float32, **options):
    args = [torch.empty(shape, dtype=dtype, device="meta") for shape in shapes]
    return mfusion_backend.explain(
        function, *args, options={"kernel_generator": "triton"} | options
    )


def in_turn(names, dtypes):
    """By default each program gets one dtype."""
    return [
        pytest.param(name, dtype, marks=() if turn == number % 2 else pytest.mark.exhaustive)
        for number, name in enumerate(names)
        for turn, dtype in enumerate(dtypes)
    ]


@pytest.mark.parametrize("name, dtype", in_turn(PRODUCTS, TOLERANCES), ids=str)
def test_one_launch_gives_eagers_values(name, dtype, triton):
    function, args = program(name, dtype)
    if triton.is_device and name == "causal_attention":  # which the library takes otherwise
        function = fuse.by_register(function)
    kernel = only_kernel(check(function, *args, **TOLERANCES[dtype]))
    assert ("dot_bf16" in kernel.source) == (dtype == torch.bfloat16) or triton.is_device


def test_int8_sums_are_exact(triton):
    kernel = only_kernel(check(dequantized, *quantized_inputs(20, 1500, 24), **EXACT))
    assert "out_dtype=tl.int32" in kernel.source


def test_tails_add_nothing_although_a_factor_is_infinite_there(triton):
    @fuse.by_register()
    def inverses(a, b):
        return a.reciprocal() @ b.reciprocal()

    only_kernel(check(inverses, torch.full((5, 21), 0.5), torch.full((21, 7), 4.0), **EXACT))


@pytest.mark.parametrize(
    "function, shapes",
    [
        (linear_gelu, lambda n: [(n, 2 * n + 1), (n + 3, 2 * n + 1), (n + 3,)]),
        (attention, lambda n: [(2, n, n + 9), (2, 3 * n, n + 9), (2, 3 * n, n + 9)]),
    ],
)
def test_one_kernel_serves_every_size(function, shapes, triton):
    compiled, report = compile_with_report(function, dynamic=True)
    for size in (20, 3, 60):
        assert_same(compiled, function, *(torch.randn(s) / 2 for s in shapes(size)), **CLOSE)
    assert "work0" not in only_kernel(report).signature


def masked_attention(q, k, v, mask):
    return (q @ k.mT + mask).softmax(-1) @ v


def attend_in_region(q, k, v, mask):
    with fuse.by_register():
        return F.scaled_dot_product_attention(q, k, v, mask)


@pytest.mark.parametrize("function", [masked_attention, attend_in_region])
def test_masked_rows_and_blocks(function, triton):
    q, k, v = (torch.randn(1, 1, n, 16) for n in (9, 700, 700))
    mask = torch.zeros(9, 700)
    mask[0], mask[1, :600], mask[2, 100:] = -torch.inf, -torch.inf, -torch.inf
    mask[3] = torch.arange(700) / 2  # the maximum grows in every block
    kernel = only_kernel(check(lambda *args: function(*args), q, k, v, mask, **CLOSE))
    assert dots_in(kernel) == 2


@pytest.mark.parametrize("dtype, dots", [(torch.float32, 2), (torch.bfloat16, 3)])
def test_long_attention_stores_no_scores(dtype, dots):
    """In bf16, eager rounds the probabilities, which takes a second pass."""
    kernel = only_kernel(survey(attention, *[(8, 8192, 64)] * 3, dtype=dtype))
    assert dots_in(kernel) == dots
    assert [name for name in kernel.signature if name.startswith(("work", "out"))] == ["out0"]


def test_gradients_of_attention(triton):
    args = [torch.randn(2, 20, 16, requires_grad=True) for _ in range(3)]
    compiled, report = compile_with_report(attention)
    grads = (torch.autograd.grad(f(*args).square().sum(), args) for f in (compiled, attention))
    torch.testing.assert_close(*grads, **CLOSE)
    assert dots_in(report.kernels[0]) == 2


def test_a_product_may_be_updated_into_its_own_factor(triton):
    def update(x, w):
        x.copy_((x @ w).relu())

    report = check(update, whole_numbers(40, 300), whole_numbers(300, 300), **EXACT)
    assert not report.library_calls


def test_fp32_is_shortened_only_on_request():
    shapes = (32, 32), (32, 32), (32,)
    assert '"ieee"' in only_kernel(survey(linear_gelu, *shapes)).source
    assert '"tf32"' in only_kernel(survey(linear_gelu, *shapes, precision="fast")).source


def test_a_region_takes_a_product_of_any_size():
    kernel = only_kernel(survey(before_a_region, (4096, 1024), (1024, 4096)))
    assert kernel.grid == 20 and "int64" not in kernel.source


def test_the_library_keeps_what_is_large_or_plain():
    def library(function, *shapes):
        return survey(function, *shapes).library_calls

    assert library(lambda a, b: a @ b, (32, 32), (32, 32)) == ["aten.mm"]
    assert library(linear_gelu, (2048, 1024), (1024, 1024), (1024,)) == ["aten.addmm"]
    image = (8, 64, 56, 56)
    assert library(convolution, image, (64, 64, 3, 3), (64,), image) == ["aten.convolution"]
    assert library(lambda *x: F.scaled_dot_product_attention(*x), *[(1, 2, 32, 16)] * 3)
    decoding = (256, 1, 128), (256, 8192, 128), (256, 8192, 128)
    assert library(attention, *decoding) == ["aten.bmm", "aten.bmm"]
