"""Matmul, convolution and attention in generated CPU kernels."""

import math
import os
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from mfusion_backend import fuse
from mfusion_backend.codegen.cpu import isa
from mfusion_backend.toolchains import cpu
from tests.properties.programs import random_program
from tests.support import (
    EXACT,
    assert_compiled,
    assert_same,
    compile_with_report,
    generated,
    whole_numbers,
)

randn = torch.randn
CLOSE = {"rtol": 1e-5, "atol": 1e-5}
pytestmark = pytest.mark.usefixtures("without_matrix_units")


@pytest.mark.parametrize("transposed", [(0, 0), (0, 1), (1, 0), (1, 1)])
@pytest.mark.parametrize(
    "sizes", [(1, 300, 70), (2, 33, 500), (7, 1000, 25), (131, 777, 403), (500, 10, 3), (9, 5, 9)]
)
def test_a_matmul_of_any_layout_and_size(sizes, transposed):
    rows, depth, columns = sizes
    shapes = zip(((rows, depth), (depth, columns)), transposed, strict=True)
    factors = [whole_numbers(*s[::-1]).t() if t else whole_numbers(*s) for s, t in shapes]
    generated(lambda a, b, bias: torch.addmm(bias, a, b).relu(), *factors, whole_numbers(columns))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("rows", [1, 37])
def test_a_product_rounds_once_and_then_its_epilogue_does(dtype, rows):
    args = (whole_numbers(*shape, dtype=dtype) for shape in ((rows, 600), (90, 600), (90,)))
    x, w, bias = args
    compiled, report = compile_with_report(lambda x, w, bias: F.linear(x, w, bias) * 3)
    assert torch.equal(
        compiled(x, w, bias), F.linear(x.double(), w.double(), bias.double()).to(dtype) * 3
    )
    assert len(report.kernels) == 1 and not report.library_calls


def test_one_compile_serves_every_size():
    def function(x, w):
        return F.linear(x[:, 2:], w[:, 2:]) + 1

    compiled, report = compile_with_report(function, dynamic=True)
    for rows, depth, columns in ((50, 70, 90), (2, 900, 5), (333, 5, 200), (150, 401, 17)):
        assert_same(
            compiled, function, whole_numbers(rows, depth), whole_numbers(columns, depth), **EXACT
        )
    assert len(report.kernels) == 1 and not report.library_calls


def test_a_zero_beta_hides_nan_but_a_zero_factor_does_not():
    a, b, bias = whole_numbers(2, 8, 20), whole_numbers(2, 20, 9), torch.full((9,), math.nan)
    a[0, 1, 2], b[0, 2] = math.inf, 0
    generated(lambda a, b, c: torch.baddbmm(c, a, b, beta=0, alpha=2), a, b, bias)


def test_a_nan_with_any_payload_stays_nan_in_a_bf16_epilogue():
    a = whole_numbers(9, 20)
    a.view(torch.int32)[3, 5] = 0x7FFFFFFF
    generated(lambda a, b: (a @ b).bfloat16(), a, whole_numbers(20, 30))


@pytest.mark.filterwarnings("ignore::mfusion_backend.FusionWarning")
@pytest.mark.parametrize("seed", range(20))
def test_a_random_program_with_products_equals_eager(seed):
    function, args = random_program(seed, in_region=seed % 3 == 1, with_products=True)
    compiled, report = compile_with_report(function, dynamic=(is_dynamic := seed % 5 == 4))
    torch.testing.assert_close(compiled(*args), function(*args), **EXACT)
    assert_compiled(report)
    assert is_dynamic or not report.library_calls  # which takes a varying number of groups


def test_empty_products():
    generated(lambda a, b, c: (a @ b + c, b @ c.t()), randn(5, 0), randn(0, 7), randn(5, 7))


@pytest.mark.parametrize("extreme", [-128, 127])
def test_int8_sums_are_exact_and_dequantise_in_the_same_kernel(extreme):
    def function(a, b, zero_point, scale):
        exact = torch._int_mm(a, b) - zero_point
        return exact, exact * scale

    a, b = (torch.randint(-128, 128, shape, dtype=torch.int8) for shape in ((40, 5000), (5000, 24)))
    a[0], b[:, 0], a[0, 0] = extreme, extreme, 1
    generated(function, a, b, torch.randint(-999, 999, (24,), dtype=torch.int32), torch.rand(40, 1))


def test_sums_of_unsigned_bytes_are_exact():
    a, b = (
        torch.full((20, 3001), 255, dtype=torch.uint8),
        torch.full((3001, 20), 255, dtype=torch.uint8),
    )
    generated(lambda a, b: a.int() @ b.int(), a, b)


def test_siblings_run_as_one_kernel():
    def function(x, q, k, gate, up):
        return F.linear(x, q), F.linear(x, k), F.linear(x, gate).relu() * F.linear(x, up)

    weights = (whole_numbers(width, 64) for width in (64, 16, 96, 96))
    generated(function, whole_numbers(2, 20, 64), *weights)


def test_a_factor_is_computed_once_and_a_norm_keeps_its_own_kernel():
    def function(x, w):
        return F.layer_norm(F.linear(x.sin(), w), (300,))

    report = generated(function, randn(200, 100), randn(300, 100), kernels=3, **CLOSE)
    assert ["aten.mm" in kernel.ops for kernel in report.kernels] == [False, True, False]


def test_a_barrier_keeps_the_epilogue_apart():
    args = whole_numbers(20, 30), whole_numbers(30, 40)
    generated(lambda a, b: fuse.barrier(a @ b) + 1, *args, kernels=2)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_region_holds_two_products_and_a_reduction(dynamic):
    @fuse.by_register(strict=True)
    def function(x, first, second):
        y = (x - x.amax(1, keepdim=True)) @ first
        return (y.clamp(-4, 4) @ second).amin(1)

    args = whole_numbers(70, 30), whole_numbers(30, 500), whole_numbers(500, 21)
    generated(function, *args, dynamic=dynamic, **EXACT)


CONVOLUTIONS = {
    "3x3": ((2, 20, 15, 13), (22, 20, 3, 3), {"padding": 1}),
    "1x1": ((3, 40, 7, 7), (50, 40, 1, 1), {}),
    "stem": ((1, 3, 61, 330), (16, 3, 7, 7), {"stride": 2, "padding": 3}),
    "patches": ((2, 3, 32, 32), (24, 3, 8, 8), {"stride": 8}),
    "dilated groups": (
        (2, 12, 19, 9),
        (18, 4, 3, 2),
        {"dilation": 2, "padding": (3, 0), "groups": 3},
    ),
    "depthwise": ((2, 24, 14, 15), (24, 1, 3, 3), {"padding": 1, "groups": 24}),
    "depthwise 7x7": ((1, 20, 9, 30), (20, 1, 7, 7), {"stride": 2, "padding": 3, "groups": 20}),
    "one filter": ((2, 9, 12, 12), (1, 9, 3, 3), {"padding": 1}),
}


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution_takes_its_bias_activation_and_residual(name, layout):
    shape, filters, settings = CONVOLUTIONS[name]

    def function(x, w, bias, residual):
        return F.conv2d(x, w, bias, **settings).relu() + residual

    x, w = whole_numbers(*shape).contiguous(memory_format=layout), whole_numbers(*filters)
    generated(function, x, w, whole_numbers(filters[0]), F.conv2d(x, w, **settings))


def test_convolutions_of_other_ranks_and_sizes_that_vary():
    def function(line, w1, volume, w3):
        return F.conv1d(line, w1, padding=2), F.conv3d(volume, w3, stride=(1, 2, 1), padding=1)

    shapes = (2, 8, 100), (12, 8, 5), (2, 4, 5, 9, 6), (7, 4, 3, 3, 3)
    generated(function, *(whole_numbers(*s) for s in shapes), kernels=2, dynamic=True, **EXACT)


def test_a_depthwise_network_keeps_its_channels_last_inside():
    def function(x, expand, depthwise, project):
        y = F.conv2d(F.conv2d(x, expand).clamp(0, 6), depthwise, padding=1, groups=32)
        return F.conv2d(y.clamp(0, 6), project)

    shapes = (2, 8, 10, 10), (32, 8, 1, 1), (32, 1, 3, 3), (8, 32, 1, 1)
    report = generated(function, *(whole_numbers(*s) for s in shapes), kernels=3)
    assert "< 32 by 32):" in report.kernels[1].tile_program


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_cores_share_a_deep_sum_with_few_results(dtype, dynamic):
    def function(a, b):
        return (a.t() @ b).relu()

    depth = 300 * cpu.cpu_target(isa.host_isa()).parts + 1
    args = (whole_numbers(depth, width, dtype=dtype).sign() for width in (30, 50))
    (kernel,) = generated(function, *args, dynamic=dynamic, **EXACT).kernels
    assert ("split" in kernel.tile_program) == (os.cpu_count() > 1)


def test_a_sum_over_several_long_axes_is_packed_a_block_at_a_time():
    args = whole_numbers(40, 3, 70, 70), whole_numbers(200, 3, 68, 68)
    assert " < 3" in generated(F.conv2d, *args).kernels[0].tile_program


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (F.linear, [(64, 4096), (96, 4096)]),
        (F.linear, [(8, 4096), (96, 4096)]),
        (torch.mm, [(1, 4096), (4096, 960)]),
        (lambda x, w: F.conv2d(x, w, padding=1), [(1, 256, 14, 14), (32, 256, 3, 3)]),
        (F.scaled_dot_product_attention, [(1, 2, 300, 64)] * 3),
    ],
)
def test_errors_are_within_twice_eagers(function, shapes):
    args = [randn(shape) for shape in shapes]
    compiled, report = compile_with_report(lambda *args: function(*args))
    exact = function(*(x.double() for x in args))
    ours, eagers = ((run(*args) - exact).norm() for run in (compiled, function))
    assert ours <= 2 * eagers
    assert report.kernels and not report.library_calls


def test_the_tiles_of_avx512_give_the_same_results(monkeypatch):
    """Its 16 lanes and 32 registers, in this host's instructions."""
    target = cpu.cpu_target
    wide = replace(isa.host_isa(), vector_bytes=64)
    monkeypatch.setattr(isa.Isa, "has_avx512", isa.host_isa().has_avx512)
    monkeypatch.setattr(cpu, "host_isa", lambda: wide)
    monkeypatch.setattr(cpu, "cpu_target", lambda isa: replace(target(isa), registers=32))
    for columns in (16, 30, 100, 200):
        torch.compiler.reset()
        generated(
            F.linear,
            whole_numbers(columns, 500),
            whole_numbers(301, 500),
            dynamic=columns == 30,
            **EXACT,
        )


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("rows, depth, columns", [(4, 256, 256), (13, 700, 176), (40, 33, 16)])
def test_few_rows_times_a_small_matrix_that_is_read_where_it_lies(rows, depth, columns, dynamic):
    x, w = whole_numbers(rows, depth), whole_numbers(depth, columns + 5)[:, 2:-3]
    generated(lambda x, w: (x @ w).relu(), x, w, dynamic=dynamic, **EXACT)


@pytest.mark.parametrize("side, channels", [(2, 384), (3, 300), (8, 272), (16, 260)])
def test_filters_whose_dense_axis_is_summed_a_point_at_a_time(side, channels):
    x = whole_numbers(2, 7 * side, 7 * side, channels).permute(0, 3, 1, 2)
    w = whole_numbers(144, channels, side, side).sign()
    generated(lambda x, w: F.conv2d(x, w, stride=side), x, w)
