"""Every release must run version_1.mfusion, so that file is never written again.

It is `Sample`, compiled with `train=True` under ATEN_CPU_CAPABILITY=avx2.
"""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import mfusion_backend
from mfusion_backend import ArgumentError, ArtifactError
from mfusion_backend import typing as mt
from mfusion_backend.codegen.cpu.isa import NEON, SSE2, host_isa
from mfusion_backend.saving import targets
from tests.support import assert_same
from tests.typed.programs import gradients, kernels_of

SAMPLE = Path(__file__).with_name("version_1.mfusion")
needs_avx2 = pytest.mark.skipif(not host_isa().has("avx2"), reason="the sample needs AVX2")


class Sample(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("calls", torch.zeros(()))

    def forward(
        self, x: mt.Tensor([mt.DimVar("N", min=2), 4]), index: mt.Tensor([2], "int64"), gain: float
    ):
        self.calls.add_(1)
        y = nn.functional.dropout(self.linear(x).tanh() * torch.tensor([1.0, 2, 3, 4]))
        return (y[index] * gain).sort().values, x[0] if x.shape[0] % 2 else x[1]


@needs_avx2
def test_it_computes_what_it_did():
    loaded, model, index = mfusion_backend.load(SAMPLE), Sample(), torch.tensor([1, 0])
    model.load_state_dict(loaded.state_dict())
    for rows in (2, 33):
        x = torch.randn(rows, 4)
        with torch.no_grad():
            assert_same(loaded, model, x, index, 0.5)
        ours, theirs = (
            gradients(lambda x, f=f: f(x, index, 2.0), x.requires_grad_(), held=[*f.parameters()])
            for f in (loaded, model)
        )
        torch.testing.assert_close(ours, theirs)
    assert loaded.state_dict()["calls"] == 4
    assert kernels_of(loaded, x, index, 1.0)
    with pytest.raises(IndexError, match="out of bounds"):
        loaded(x, index + 40, 1.0)
    with pytest.raises(ArgumentError, match="N is 1 here, but must be at least 2"):
        loaded(x[:1], index, 1.0)


@needs_avx2
def test_a_new_process_needs_no_compiler():
    script = f"""
import sys, torch, mfusion_backend
loaded = mfusion_backend.load({str(SAMPLE)!r})
loaded(torch.ones(3, 4), torch.tensor([1, 0]), 1.0)[0].sum().backward()
assert loaded.state_dict()["linear.bias"].grad is not None
heavy = ("torch._dynamo", "sympy", "mfusion_backend.frontend", "mfusion_backend.ir")
assert not set(heavy) & set(sys.modules), set(heavy) & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("isa", [SSE2, NEON])
def test_another_processor_is_refused(monkeypatch, isa):
    monkeypatch.setattr(targets, "host_isa", lambda: isa)
    with pytest.raises(ArtifactError, match=r"processor features avx, avx2|code for Linux on x86"):
        mfusion_backend.load(SAMPLE)
