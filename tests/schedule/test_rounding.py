"""A rounding to a half type is skipped only where it would change nothing."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import EXACT, check


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_window_over_relu_rounds_only_its_result(dtype):
    x = torch.randn(2, 3, 20, 40).to(dtype)
    x[0, 0, 5, 5] = torch.nan
    report = check(lambda x: F.max_pool2d(x.relu(), 3, 2), x, kernels=1, **EXACT)
    assert report.kernels[0].tile_program.count(f", {str(dtype).removeprefix('torch.')})") == 1


def test_the_largest_of_halves_is_not_rounded_again():
    x = torch.randn(5, 300).bfloat16()
    x[0, 0] = torch.nan
    (kernel,) = check(lambda x: x.abs().amax(1), x, kernels=1, **EXACT).kernels
    assert "32767" not in kernel.source  # the bias that rounds to even


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.float().clamp(min=257).bfloat16().float(),
        lambda x: x.float().clamp(min=0.1).bfloat16().float(),
        lambda x: x.half().float().abs().bfloat16().float() + x.float().abs().half().float(),
        lambda x: torch.maximum(x.float(), x.float() * 1.1).bfloat16().float(),
    ],
)
def test_new_digits_are_rounded_away(function):
    check(lambda x: function(x) * 3, (torch.randn(100) * 1e-6).bfloat16(), **EXACT)
