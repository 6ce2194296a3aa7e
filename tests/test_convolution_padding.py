"""Padding meets a non-finite weight as it does in eager: oneDNN skips it, and im2col gives NaN."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.support import assert_same, compile_with_report, generated, whole_numbers

pytestmark = [
    pytest.mark.usefixtures("without_matrix_units"),
    pytest.mark.skipif(
        torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"),
        reason="eager's results are those of oneDNN's x86 kernels",
    ),
]


def make_operands(x_shape, weight_shape):
    x, weight = whole_numbers(*x_shape).abs() + 1, whole_numbers(*weight_shape)
    weight.view(-1)[0], weight.view(-1)[-1] = math.inf, math.nan
    return x, weight


@pytest.mark.parametrize(
    "x_shape, weight_shape, settings",
    [
        ((2, 4, 9, 9), (4, 4, 3, 3), {}),
        ((1, 4, 9, 9), (4, 4, 3, 3), {}),
        ((2, 16, 21, 23), (32, 16, 3, 3), {"stride": 2}),
        ((2, 512, 5, 5), (8, 512, 3, 3), {}),
        ((2, 8, 9, 9), (2, 8, 3, 3), {}),
        ((2, 8, 9, 40), (8, 1, 3, 3), {"groups": 8}),
        ((2, 8, 9, 9), (8, 1, 5, 5), {"groups": 8}),
    ],
    ids=["tiled", "im2col", "strided", "split sum", "two filters", "depthwise", "depthwise rows"],
)
def test_non_finite_weights(x_shape, weight_shape, settings):
    def convolve(x, weight):
        return F.conv2d(x, weight, padding=1, **settings) + 1

    generated(convolve, *make_operands(x_shape, weight_shape))


def test_disabling_onednn_is_not_served_from_the_cache():
    def convolve(x, weight):
        return F.conv2d(x, weight, padding=1)

    operands = make_operands((2, 4, 9, 9), (4, 4, 3, 3))
    generated(convolve, *operands)
    torch.compiler.reset()
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        assert_same(torch.compile(convolve, backend="mfusion"), convolve, *operands)


def test_explicit_padding_is_multiplied():
    def convolve(x, weight):
        return F.conv2d(F.pad(x, (1, 1)), weight, padding=(1, 0))

    generated(convolve, *make_operands((2, 4, 9, 9), (4, 4, 3, 3)), kernels=None)


def test_the_input_gradient_with_dynamic_sizes():
    def convolve(x, weight):
        return F.conv2d(x, weight, padding=1)

    def with_gradient(function):
        def run(x, weight):
            result = function(x, weight)
            return result, torch.autograd.grad(result, x, torch.ones_like(result))

        return run

    compiled, report = compile_with_report(convolve, dynamic=True)
    x, weight = make_operands((2, 16, 9, 11), (16, 16, 3, 3))
    weight = torch.nn.Parameter(weight, requires_grad=False)
    runs = [with_gradient(lambda x, _, f=f: f(x, weight)) for f in (compiled, convolve)]
    assert_same(*runs, x.requires_grad_(), None, rtol=0, atol=0)
    assert not report.library_calls
