"""A norm with a half input and fp32 parameters saves fp32 statistics, as eager does."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import assert_compiled, assert_same, check, compile_with_report
from tests.test_gradients import with_gradients

EPS = 1e-12  # its reciprocal square root overflows fp16
NORMS = {
    "layer": lambda x, w: F.layer_norm(x, (4,), w, w, EPS),
    "group": lambda x, w: F.group_norm(x, 2, w, w, EPS),
    "batch": lambda x, w: F.batch_norm(x, None, None, w, w, True, eps=EPS),
    "batch with only running statistics": lambda x, w: F.batch_norm(
        x, torch.zeros(4), torch.ones(4), training=True, eps=EPS
    ),
    "instance": lambda x, w: F.instance_norm(x, weight=w, bias=w, eps=EPS),
    "rms": lambda x, w: F.rms_norm(x, (4,), w.to(x.dtype), EPS),
}


def check_gradients(name):
    """Half of the channels are constant, and the loss ignores them."""

    def function(x, weight):
        return NORMS[name](x, weight)[:, :2].float().sin()

    x = torch.randn(3, 4, 4).half()
    x[:, 2:] = 0
    compiled, report = compile_with_report(function)
    inputs = x.requires_grad_(), torch.randn(4, requires_grad="running" not in name)
    assert_same(with_gradients(compiled), with_gradients(function), *inputs, rtol=4e-3, atol=4e-3)
    assert_compiled(report)


@pytest.mark.parametrize("name", NORMS)
def test_constant_channels_give_finite_gradients(name):
    check_gradients(name)


def test_constant_rows_give_finite_gradients_on_each_generator(machine):
    if machine.is_device:
        pytest.skip("a device's layer norm refuses mixed dtypes")
    check_gradients("layer")


@pytest.mark.parametrize("auto_fuse", [True, False])
def test_returned_statistics_are_fp32(auto_fuse):
    def function(x, weight):
        _, mean, rstd = torch.native_layer_norm(x, (4,), weight, weight, EPS)
        return mean, rstd.t() * 2

    compiled, _ = compile_with_report(function, auto_fuse=auto_fuse)
    assert_same(compiled, function, torch.zeros(3, 4).half(), torch.randn(4))


@pytest.mark.parametrize("scale", [1e-25, 5e18, 1e37])
def test_the_range_of_a_deviation_is_eagers(scale):
    check(
        lambda x: (x.std(1), *torch.var_mean(x, 1)), torch.rand(3, 500) * scale, rtol=1e-5, atol=0
    )
