"""Matrix products and convolutions on the cube, in each of its forms."""

import pytest
import torch
import torch.nn.functional as F

from mfusion_backend import explain, fuse
from mfusion_backend.runtime.ascendc import model
from mfusion_backend.toolchains import auto
from mfusion_backend.toolchains.ascendc import AscendCToolchain
from tests.support import (
    EXACT,
    assert_compiled,
    assert_same,
    check,
    compile_with_report,
    whole_numbers,
)

pytestmark = pytest.mark.usefixtures("ascendc")
exhaustive = pytest.mark.exhaustive
CLOSE = {"rtol": 1e-4, "atol": 1e-4}
region = fuse.by_register()


def form_of(report):
    """Of the one launch: where the sums go, and how often all cores wait for each other."""
    (kernel,) = report.kernels
    entry = kernel.source[kernel.source.rindex("namespace mfusion {") :]
    assert "cube.Multiply<" in entry
    form = "output" if "__cube__" in entry else "handed" if "HandOver" in entry else "whole"
    return form, entry.count("SyncAll<false>")


def test_a_matmul_whose_readers_are_a_region_is_one_launch():
    def foo(x, w):
        y = x @ w
        with fuse.by_register():
            return y.sin(), y.cos()[256:]

    report = check(foo, whole_numbers(520, 40), whole_numbers(40, 70), **CLOSE)
    assert form_of(report) == ("handed", 0)


def layouts():
    for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.int8):
        for turned in ((False, False), (True, True), (False, True), (True, False)):
            is_quick = dtype != torch.bfloat16 and turned[0] == turned[1]
            is_quick &= turned[0] or dtype == torch.float32
            yield pytest.param(
                dtype, turned, marks=() if is_quick else exhaustive, id=f"{dtype}{turned}"
            )


@pytest.mark.parametrize(("dtype", "turned"), list(layouts()))
def test_one_compilation_serves_every_size(dtype, turned):
    @region
    def function(x, w):
        return (torch._int_mm(x, w) if dtype == torch.int8 else x @ w) * 2

    compiled, report = compile_with_report(function, dynamic=True)
    # Ragged in each way, deeper than L1 holds, and with more tiles than a core has slots.
    for rows, depth, columns in ((50, 70, 37), (129, 555, 17), (2, 3, 2), (1100, 12, 800)):
        operands = [
            whole_numbers(*shape[::-1], dtype=dtype).t()
            if is_turned
            else whole_numbers(*shape, dtype=dtype)
            for shape, is_turned in zip(
                ((rows, depth), (depth, columns)), (turned[0], not turned[1]), strict=True
            )
        ]
        assert_same(compiled, function, *operands, **EXACT)
    assert_compiled(report)
    assert form_of(report) == ("handed", 0)


@pytest.mark.parametrize(
    ("dtype", "form"),
    [
        (torch.float16, "output"),
        pytest.param(torch.float32, "output", marks=exhaustive),
        pytest.param(torch.bfloat16, "handed", marks=exhaustive),
    ],
)
def test_the_cube_adds_a_bias_and_applies_relu(dtype, form):
    operands = (whole_numbers(*shape, dtype=dtype) for shape in ((3, 43, 300), (176, 300), (176,)))
    report = check(region(lambda x, w, b: F.linear(x, w, b).relu()), *operands, **EXACT)
    assert form_of(report) == (form, 0)


def swiglu(x, gate, up):
    return F.silu(x @ gate) * (x @ up)


def heads(q, k):
    return q.transpose(1, 2) @ k.permute(0, 2, 3, 1) * 0.5


def update(x, w):
    return x.add_(x @ w)


def lookup(x, w, table, positions):
    return x.copy_(x @ w + table[positions.long().abs()])


SQUARE = (40, 40)
PROGRAMS = {
    "softmax": (lambda x, w: (x @ w / 64).softmax(-1), [(70, 33), (33, 50)], ("whole", 1)),
    "siblings": (swiglu, [(70, 33), (33, 50), (33, 50)], ("handed", 0)),
    "heads": (heads, [(2, 20, 3, 16), (2, 30, 3, 16)], ("handed", 0)),
    "two layers": (lambda x, v, w: (x @ v).relu() @ w + 1, [SQUARE] * 3, ("handed", 1)),
    "computed factor": (lambda x, w: (x + 1) @ w + 1, [SQUARE] * 2, ("handed", 1)),
    "strided factor": (lambda x, w: x[::2, ::2] @ w, [(80, 80), SQUARE], ("handed", 1)),
    "long pitch": (lambda x, w: x[:, :40] @ w, [(5, 70000), SQUARE], ("handed", 0)),
    "transposed result": (lambda x, w: (x @ w).t().contiguous() + 1, [SQUARE] * 2, ("handed", 0)),
    "one sum": (lambda x, w: (x @ w).sum(), [SQUARE] * 2, ("whole", 1)),
    "joined": (lambda x, w: torch.cat([x @ w, x], 1) * 2, [SQUARE] * 2, ("handed", 0)),
    "update": (update, [SQUARE] * 2, ("handed", 0)),
    "lookup": (lookup, [SQUARE, SQUARE, (9, 40), (40,)], ("handed", 0)),
}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=exhaustive) if n > 2 else x for n, x in enumerate(PROGRAMS)]
)
def test_epilogues_and_factors(name):
    function, shapes, form = PROGRAMS[name]
    report = check(region(function), *(whole_numbers(*shape) for shape in shapes), **CLOSE)
    if function in (update, lookup):  # other cores still read x, so a second launch writes it
        del report.kernels[1:]
    assert form_of(report) == form


CONVOLUTIONS = {
    "3x3": ((3, 3), {"padding": 1}, torch.float32, torch.contiguous_format, 1),
    "1x1": ((1, 1), {}, torch.float16, torch.contiguous_format, 0),
    "strided": (
        (3, 2),
        {"stride": 2, "padding": (1, 0)},
        torch.float16,
        torch.contiguous_format,
        1,
    ),
    "dilated": ((3, 3), {"dilation": 2}, torch.bfloat16, torch.contiguous_format, 1),
    "grouped": ((3, 3), {"padding": 1, "groups": 2}, torch.float32, torch.contiguous_format, 1),
    "channels last": ((3, 3), {"padding": 1}, torch.float16, torch.channels_last, 1),
    "1x1, channels last": ((1, 1), {}, torch.float32, torch.channels_last, 0),
}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=exhaustive) if n else x for n, x in enumerate(CONVOLUTIONS)]
)
def test_a_convolution_with_bias_activation_and_residual_is_one_launch(name):
    taps, options, dtype, layout, waits = CONVOLUTIONS[name]

    def block(x, weight, bias, residual):
        return F.conv2d(x, weight, bias, **options).relu() + residual

    x, weight = (
        whole_numbers(*shape, dtype=dtype).contiguous(memory_format=layout)
        for shape in ((2, 12, 13, 18), (20, 12 // options.get("groups", 1), *taps))
    )
    bias, residual = whole_numbers(20, dtype=dtype), F.conv2d(x, weight, **options)
    report = check(block, x, weight, bias, residual, **EXACT)
    assert form_of(report) == ("handed", waits)
    assert (
        f"Factor<{ {torch.float32: 'float', torch.float16: 'half'}.get(dtype, 'bf') }"
        in report.kernels[0].source
    )


def test_each_product_is_computed_once_on_all_cubes(host_model):
    compiled, _ = compile_with_report(region(lambda x, w: (x @ w) * 2), dynamic=True)
    with model.counting() as launches:
        compiled(whole_numbers(640, 32), whole_numbers(32, 512))
    (launch,) = launches
    work = [core.cube_multiplications for core in launch.cores if core.cube_multiplications]
    assert work == [640 * 32 * 512 // 20] * 20
    assert launch.double_buffered_bytes == launch.bytes_moved


@exhaustive
def test_attention_in_a_region_stays_on_the_vector_unit():
    function = region(lambda q, k, v: (q @ k.t() / 64).softmax(-1) @ v)
    report = check(function, *(whole_numbers(24, 16) for _ in range(3)), **CLOSE)
    assert "Mmad" not in report.kernels[0].source


def in_region(x, w):
    y = x @ w
    with fuse.by_register():
        return y.sin()


def biased(x, w):
    return x @ w + 1


def attention(x, w):
    return F.scaled_dot_product_attention(x, w, w) + 1


@pytest.mark.parametrize(
    ("function", "shapes", "is_generated"),
    [
        (in_region, [(4096, 4096)] * 2, True),
        (biased, [(256, 256)] * 2, True),
        (biased, [(4096, 4096)] * 2, False),
        (torch.mm, [(256, 256)] * 2, False),
        (biased, [(1, 256), (256, 256)], False),
        (lambda x, w: F.conv2d(x, w, groups=8) + 1, [(1, 8, 20, 20), (8, 1, 5, 5)], False),
        (attention, [(1, 2, 32, 16)] * 2, False),
    ],
)
def test_which_products_an_npu_leaves_to_the_library(function, shapes, is_generated, host_model):
    operands = (torch.empty(shape, device="meta") for shape in shapes)
    report = explain(function, *operands, options={"kernel_generator": "ascendc"})
    assert any("Mmad" in kernel.source for kernel in report.kernels) == is_generated
    assert bool(report.library_calls) != is_generated


@pytest.mark.parametrize(("function", "is_taken"), [(biased, True), (attention, False)])
def test_auto_takes_no_binary_that_multiplies_on_the_vector_unit(
    function, is_taken, host_model, monkeypatch
):
    twins, generate = [], AscendCToolchain.generate

    def offer(toolchain, job):
        monkeypatch.setattr(AscendCToolchain, "generate", generate)
        twins.append(auto._precompiled(job, toolchain))
        return generate(toolchain, job)

    monkeypatch.setattr(AscendCToolchain, "generate", offer)
    monkeypatch.setattr(auto.precompiled, "find", lambda code: b"a binary")
    operands = (torch.empty(1, 2, 32, 32, device="meta") for _ in range(2))
    explain(region(function), *operands, options={"kernel_generator": "ascendc"})
    assert [twin is not None for twin in twins] == [is_taken]
