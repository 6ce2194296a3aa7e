"""Results have eager's strides where the stride of an axis of size 1 decides their layout."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import EXACT, assert_same, check, compile_with_report, whole_numbers


def make_strided(shape, strides, dtype=torch.float32):
    return whole_numbers(200, dtype=dtype).as_strided(shape, strides)


CASES = {
    "convolution_after_pointwise": lambda: (
        lambda x, weight: F.conv2d(x.round(), weight, padding=1).relu(),
        (make_strided((1, 1, 6, 3), (18, 1, 3, 1)), whole_numbers(8, 1, 3, 2)),
    ),
    "depthwise_convolution_of_one_token": lambda: (
        lambda x, weight: F.conv1d(x.transpose(1, 2), weight, padding=3, groups=6).relu(),
        (
            whole_numbers(2, 1, 6, dtype=torch.bfloat16),
            whole_numbers(6, 1, 4, dtype=torch.bfloat16),
        ),
    ),
    "pad_after_pointwise": lambda: (
        lambda x: F.pad(x.abs(), (1, 0, 2, 2)),
        (make_strided((1, 8, 1, 1), (8, 1, 8, 8)),),
    ),
    "broadcast_after_pointwise": lambda: (
        lambda x, y: torch.minimum(x.nan_to_num(), y) + 0,
        (make_strided((1, 1, 2), (1, 1, 1)), whole_numbers(2, 2)),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_result_has_the_axis_order_of_eager(name, machine):
    function, args = CASES[name]()
    check(function, *args, **EXACT)


def test_the_axis_order_holds_for_dynamic_sizes_and_keeps_the_gradient():
    function, (x, weight) = CASES["convolution_after_pointwise"]()
    compiled, report = compile_with_report(function, dynamic=True)
    weight.requires_grad_()
    for image in (x, make_strided((1, 1, 9, 5), (45, 1, 5, 1))):
        assert_same(compiled, function, image, weight, **EXACT)
        gradients = [
            torch.autograd.grad(f(image, weight).sum(), weight) for f in (compiled, function)
        ]
        torch.testing.assert_close(*gradients, **EXACT)
    assert report.kernels and not report.fallbacks


def test_finding_the_axis_order_draws_no_random_numbers():
    check(lambda x: torch.rand_like(x) + x, make_strided((1, 1, 6, 3), (18, 1, 3, 1)), **EXACT)
