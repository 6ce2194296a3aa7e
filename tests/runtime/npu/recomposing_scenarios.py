"""Patterns outside regions become torch_npu's fused ops. test_recorded_npu.py runs these."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from mfusion_backend.options import Options
from mfusion_backend.patterns.recompose import recompose
from mfusion_backend.tools.explain import Recorder
from tests.runtime.npu.scenarios import download, state, upload  # noqa: F401


def rms_norm(x, gamma, epsilon):
    rstd = (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (x * rstd * gamma).to(x.dtype).contiguous(), rstd


def add_rms_norm(a, b, gamma, epsilon):
    return *rms_norm(a + b, gamma, epsilon), a + b


def swiglu(x, dim=-1):
    gate, up = x.chunk(2, dim)
    return F.silu(gate) * up


def rotary_mul(x, cos, sin):
    a, b = x.chunk(2, -1)
    return x * cos + torch.cat([-b, a], -1) * sin


def on_device(function):
    def run(*args):
        results = function(*(download(x) if torch.is_tensor(x) else x for x in args))
        return upload(results) if torch.is_tensor(results) else tuple(map(upload, results))

    return run


_ops = torch.library.Library("npu", "FRAGMENT")
for _function, _schema in {
    rms_norm: "(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)",
    add_rms_norm: "(Tensor x1, Tensor x2, Tensor gamma, float epsilon) -> (Tensor, Tensor, Tensor)",
    swiglu: "(Tensor self, int dim=-1) -> Tensor",
    rotary_mul: "(Tensor self, Tensor r1, Tensor r2) -> Tensor",
}.items():
    _ops.define(f"npu_{_function.__name__}{_schema}")
    _ops.impl(f"npu_{_function.__name__}", on_device(_function), "PrivateUse1")
    _ops.impl(f"npu_{_function.__name__}", _function, "CPU")


def norm(x, w, axis=-1):
    wide = x.float()
    return w * (wide * torch.rsqrt(wide.pow(2).mean(axis, keepdim=True) + 1e-5)).to(x.dtype)


def add_norm(x, y, w):
    total = x + y
    return norm(total, w), total


def heads_first(x, cos, sin):
    return rotary_mul(x.transpose(1, 2), cos, sin)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("name", "function", "shapes"),
    [
        ("rms_norm", norm, [(3, 5, 16), (16,)]),
        ("add_rms_norm", add_norm, [(5, 16), (5, 16), (16,)]),
        ("swiglu", swiglu, [(5, 32)]),
        ("rotary_mul", heads_first, [(2, 5, 3, 16), (5, 16), (5, 16)]),
    ],
)
def test_a_pattern_is_one_call(name, function, shapes, dtype):
    torch.compiler.reset()
    inputs = [torch.rand(shape).to(dtype) for shape in shapes]
    recorder = Recorder(Options(auto_fuse=False))
    found = torch.compile(function, backend=recorder)(*map(upload, inputs))
    found = download(found) if torch.is_tensor(found) else tuple(map(download, found))
    torch.testing.assert_close(found, function(*inputs), check_stride=True)
    report = recorder.report
    assert (report.library_calls, report.kernels, report.fallbacks) == ([f"npu.npu_{name}"], [], [])


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (norm, [(16,), (16,)]),
        (norm, [(16, 16), (16, 1)]),
        (lambda x, w: norm(x, w, 0), [(16, 16), (16,)]),
        (lambda x, w: norm(x.t(), w), [(16, 16), (16,)]),
        (
            lambda x, w: (x * 1.001) * torch.rsqrt(x.pow(2).mean(-1, True) + 1e-5) * w,
            [(4, 16), (16,)],
        ),
        (lambda x, y: F.silu(x) * y, [(5, 16), (5, 16)]),
        (lambda x: F.silu(x[:, 16:]) * x[:, :16], [(5, 32)]),
        (rotary_mul, [(1, 2, 3, 896), (3, 896), (3, 896)]),
        (rotary_mul, [(2, 3, 5, 16), (16,), (16,)]),
    ],
)
def test_what_the_vendors_op_does_not_take_is_left(function, shapes):
    module = make_fx(lambda xs: function(*xs), tracing_mode="fake")([*map(torch.rand, shapes)])
    recompose(module, "cpu")
    assert "npu" not in module.code
