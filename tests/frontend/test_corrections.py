"""Results have eager's strides and aliasing where tracing predicts others."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import mfusion_backend
from mfusion_backend import typing as mt
from tests.support import assert_same, check, compile_with_report
from tests.test_gradients import with_gradients


def make_channels_last(*shape):
    return torch.rand(shape[0], *shape[2:], shape[1]).movedim(-1, 1) + 0.01


LAYOUT_CASES = {
    "batch_norm": lambda x, y: F.batch_norm(x[..., 0], None, None, training=True),
    "binary_cross_entropy": lambda x, y: F.binary_cross_entropy(x / 2, y, reduction="none"),
    "channel_shuffle": lambda x, y: F.channel_shuffle(x, 2) + 1,
    "channel_shuffle of a slice": lambda x, y: torch.channel_shuffle(x[:, :2], 2),
    "copysign": lambda x, y: x.copysign(y),
    "cross_entropy": lambda x, y: F.cross_entropy(
        y, x[:, 0].mT.contiguous().mT.long(), reduction="none"
    ),
    "div with floor": lambda x, y: torch.div(x, y, rounding_mode="floor"),
    "floor division": lambda x, y: x // y,
    "interpolate": lambda x, y: F.interpolate(x[:, :, None], scale_factor=2),
    "index_fill": lambda x, y: x[:, :3].index_fill(1, torch.tensor([0]), 1),
    "isin": lambda x, y: torch.isin(x, y[0, 0, 0]),
    "pow of a number": lambda x, y: (2**x, torch.pow(3, x), x**2),
    "roll by 0": lambda x, y: x.roll(shifts=3, dims=2),
    "slice_scatter": lambda x, y: x[:1].expand(2, -1, -1, -1).slice_scatter(y[:, :2], 1, 0, 2),
    "logsigmoid": lambda x, y: F.logsigmoid(input=x),
    "max_pool1d": lambda x, y: F.max_pool1d(x[:, :, 0], 2),
    "pad": lambda x, y: F.pad(x, (1, 1, 1, 1), mode="reflect"),
    "pad of three axes": lambda x, y: F.pad(x, (1,) * 6, mode="replicate"),
    "roll": lambda x, y: x.roll(1, 2),
    "xlogy": lambda x, y: torch.xlogy(x, y),
}


@pytest.mark.parametrize("name", LAYOUT_CASES)
def test_a_result_has_eagers_strides(name):
    check(LAYOUT_CASES[name], make_channels_last(2, 4, 3, 6), torch.rand(2, 4, 3, 6))


def test_one_hot_is_contiguous():
    def function(x):
        return F.one_hot(x, 3)

    compiled, report = compile_with_report(function)
    assert_same(compiled, function, torch.randint(0, 3, (4, 5)).t())
    assert len(report.kernels) == 1


def test_channel_shuffle_is_one_kernel_with_channels_last(machine):
    check(LAYOUT_CASES["channel_shuffle"], make_channels_last(2, 4, 3, 6), None, kernels=1)


def test_strides_are_corrected_inside_a_checkpoint():
    def function(x):
        return checkpoint(lambda x: F.channel_shuffle(x, 2).sin(), x, use_reentrant=False)

    compiled, report = compile_with_report(function)
    x = make_channels_last(2, 4, 3, 6).requires_grad_()
    assert_same(with_gradients(compiled), with_gradients(function), x)
    assert not report.fallbacks


IDENTITY_DROPOUTS = {
    "eval": lambda x: F.dropout(x, 0.2, training=False),
    "p=0": lambda x: F.dropout(x, 0.0),
    "module": torch.nn.Dropout(0.2).eval(),
    "torch.dropout": lambda x: torch.dropout(x, 0.2, False),
    "dropout1d": lambda x: F.dropout1d(x, 0.2, training=False),
    "alpha_dropout": lambda x: F.alpha_dropout(x, 0.2),
}


@pytest.mark.parametrize("name", IDENTITY_DROPOUTS)
def test_an_update_of_an_identity_dropouts_result_reaches_its_input(name, machine):
    def function(x):
        IDENTITY_DROPOUTS[name](x).mul_(3)
        return x + 1

    check(function, torch.randn(3, 7))


COPIES = {
    "channel_shuffle of 1 group": lambda x: F.channel_shuffle(x, 1),
    "channel_shuffle of 1 channel a group": lambda x: F.channel_shuffle(x, 4),
    "native_dropout": lambda x: torch.native_dropout(x, 0.5, False)[0],
}


@pytest.mark.parametrize("name", COPIES)
def test_an_op_that_changes_no_element_returns_a_copy(name):
    compiled, report = compile_with_report(COPIES[name])
    x = torch.randn(2, 4, 3)
    result = compiled(x)
    assert torch.equal(result, x)
    assert result.data_ptr() != x.data_ptr()
    assert len(report.kernels) == 1


def test_a_typed_function_has_eagers_strides_and_aliasing():
    def function(x: mt.Tensor([2, 3, 6, 4], "float32")):
        F.dropout(x, 0.2, training=False).mul_(3)
        return F.channel_shuffle(x.movedim(-1, 1), 2), F.logsigmoid(x.mT)

    assert_same(mfusion_backend.compile(function), function, torch.randn(2, 3, 6, 4))
