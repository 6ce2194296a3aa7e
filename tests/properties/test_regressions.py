"""A small case of each kind of fault that random programs have found."""

import operator

import pytest
import torch
import torch.nn.functional as F

from mfusion_backend import fuse
from tests.support import EXACT, assert_same, check, compile_with_report, whole_numbers


def test_a_product_that_repeats_along_an_axis_is_not_hoisted():
    def program(x):
        with fuse.by_register():
            v = (x // 2) @ x[0, 0, 0]
            return v.mT @ v[..., -2:]

    check(program, whole_numbers(1, 1, 8, 1).expand(130, 17, 8, 6), **EXACT)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_binary_op_takes_its_layout_from_the_operand_that_is_not_broadcast(dynamic):
    def program(a, b):
        logic = a.logical_and(b), torch.logical_or(a, b), a[0, 0].logical_xor(b)
        return (
            *logic,
            a.logaddexp(b),
            a.logaddexp2(b),
            a.heaviside(b),
            a.ldexp(b),
            b[..., :1].ldexp(b),
        )

    args = whole_numbers(1, 5, 3), whole_numbers(5, 4, 3).transpose(0, 1)
    compiled, report = compile_with_report(program, dynamic=dynamic)
    assert_same(compiled, program, *args)
    assert report.kernels and {x.op for x in report.fallbacks} == {"aten.ldexp"}


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_axis_of_size_one_does_not_order_the_result_of_indexing(dynamic):
    def program(x, places):
        return x[:, places], x[:, :, places]

    x = whole_numbers(48).as_strided((1, 4, 4, 3), (1, 12, 3, 1))
    check(program, x, torch.tensor([3, 0, 1, 1, 2]), dynamic=dynamic, **EXACT)


def test_the_sum_of_a_lone_negative_zero_is_positive():
    def program(x):
        sums = x.sum(), x.sum([], keepdim=True), x.mean(), x.nansum(), x.cumsum(0), x.prod()
        return [1 / total for total in sums]

    check(program, torch.tensor(-0.0), **EXACT)


@pytest.mark.parametrize("shape", [(), (6,)])
def test_an_update_of_an_unfolded_mask(shape):
    def program(x):
        mask = x > 0
        mask.unfold(0, 1, 1).logical_not_()
        return mask

    check(program, whole_numbers(*shape), **EXACT)


def _assign(windows):
    windows[..., 0] = 7


UPDATES = {
    "method": lambda windows: windows.mul_(3),
    "operator": lambda windows: operator.iadd(windows.t(), 1),
    "item": _assign,
    "part": lambda windows: F.relu(windows.chunk(2)[1], inplace=True),
    "out": lambda windows: torch.neg(windows[0].clone(), out=windows[1]),
}


@pytest.mark.parametrize("update", UPDATES)
def test_an_update_of_windows_keeps_what_lies_between_them(update):
    def program(x):
        y = x + 1
        UPDATES[update](y.unfold(0, 2, 3))
        return y

    compiled, report = compile_with_report(program)
    assert_same(compiled, program, whole_numbers(12))
    assert "leaves gaps" in report.fallbacks[0].reason


def test_reading_windows_with_gaps_is_compiled():
    check(lambda x: x.sin().relu_().unfold(0, 2, 3).exp().mul_(2), torch.randn(12), kernels=1)


def test_a_bitwise_operator_on_windows_with_gaps_is_not_an_update():
    def program(x):
        windows = x.unfold(0, 2, 3)
        return (windows | 1) + (windows & 6)

    check(program, whole_numbers(12, dtype=torch.int32), kernels=1)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_scatter_into_an_updated_slice_keeps_its_gaps(dynamic):
    def program(x):
        return x.mul_(2).slice_scatter(x[1:] * 3, 0, 1), x.select_scatter(x[0] + 1, 0, 2)

    check(program, whole_numbers(5, 12)[1:, 1::2], dynamic=dynamic, **EXACT)


def test_attention_whose_operand_has_a_scalar_for_each_batch():
    def program(scale, x):
        y = (x.round() % scale.clamp(-9, 9).round()).nan_to_num()
        return F.scaled_dot_product_attention(y[:, :, :150], y, y, is_causal=True)

    scale = torch.arange(1.0, 9).view(8, 1, 1, 1).expand(8, 70, 4, 17)
    x = torch.randn(70, 8, 4, 17).transpose(0, 1)
    check(fuse.by_register(program), scale, x, dynamic=True, rtol=1e-4, atol=1e-4)
