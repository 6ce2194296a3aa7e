"""Typed functions beside the rest of the package."""

import pytest
import torch

import mfusion_backend
from mfusion_backend import typing as mt


def gate(x: mt.Tensor([4, 8])):
    return x.sigmoid() * x


def test_explain_takes_a_typed_function_but_no_artifact(tmp_path):
    fast = mfusion_backend.compile(gate)
    (kernel,) = mfusion_backend.explain(fast, torch.ones(4, 8)).kernels
    assert kernel.ops == ["aten.sigmoid", "aten.mul"]
    fast.save(tmp_path / "gate")
    with pytest.raises(RuntimeError, match="pass the original function"):
        mfusion_backend.explain(mfusion_backend.load(tmp_path / "gate"), torch.ones(4, 8))


def test_an_update_of_windows_with_gaps_is_refused():
    def double(x: mt.Tensor([12])):
        y = x + 1
        y.unfold(0, 2, 3).t()[0] *= 2
        return y

    with pytest.raises(mfusion_backend.TraceError, match="windows that leave gaps"):
        mfusion_backend.compile(double)


def test_inductors_options_are_told_from_mfusions():
    options = mfusion_backend.inductor_options()
    with pytest.raises(mfusion_backend.OptionError, match="are for Inductor"):
        torch.compile(gate, backend="mfusion", options=options)(torch.ones(4, 8))
