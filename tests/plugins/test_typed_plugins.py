"""Plugins where no Dynamo graph comes before the ATen graph."""

import pytest
import torch

import mfusion_backend
from mfusion_backend import PluginError, plugins
from mfusion_backend import typing as mt
from mfusion_backend.runtime.ascendc import model
from tests.plugins.compiling import assert_same_gradients
from tests.plugins.examples import axpy
from tests.plugins.test_facades import gated, ramps
from tests.plugins.test_user_kernels import EXAMPLES, by_block, by_decorator, by_facade, by_pattern

Rows = mt.Tensor([mt.DimVar("N"), 4], "float32")
ASCEND_C = {"kernel_generator": "ascendc"}


def typed(function, **settings):
    def declared(x: Rows, y: Rows):
        return function(x, y)

    return mfusion_backend.compile(declared, **settings)


def test_facade_ops_at_any_size_and_with_gradients():
    def function(x, y):
        return gated(x, y) + ramps(x.shape[0])[0][:, None]

    fast = typed(function, train=True)
    for rows in (0, 1, 5):
        assert_same_gradients(fast, function, *torch.randn(2, rows, 4, requires_grad=True).unbind())


@pytest.mark.parametrize("function", [by_pattern, by_facade, by_decorator])
def test_a_saved_artifact_holds_the_users_kernel(function, tmp_path):
    typed(function, plugins=EXAMPLES, options=ASCEND_C).save(tmp_path / "saved")
    loaded = mfusion_backend.load(tmp_path / "saved")
    for rows in (0, 1, 5):
        x, y = torch.randn(2, rows, 4).unbind()
        with model.counting() as launches:
            torch.testing.assert_close(loaded(x, y), function(x, y))
        # The example runs on every core, unlike a generated kernel for so few elements.
        assert [len(launch.cores) for launch in launches] == [40] * (rows > 0)


def test_a_kernel_that_declines_some_sizes():
    @plugins.kernel(axpy.axpy)
    def few_rows(x, y, scale, out):
        return axpy.in_ascendc(x, y, 9.0, out) if x.shape[0] < 4 else None

    fast = typed(by_pattern, plugins=few_rows, options=ASCEND_C)
    for rows, scale in ((3, 9.0), (4, 0.5), (1, 9.0)):
        x, y = torch.randn(2, rows, 4).unbind()
        torch.testing.assert_close(fast(x, y), x * scale + y)


def test_a_with_block_cannot_be_bound():
    with pytest.raises(PluginError, match="of a decorated function"):
        typed(by_block, plugins=plugins.kernel("triple")(lambda *tensors: None))
