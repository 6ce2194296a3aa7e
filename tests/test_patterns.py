"""`explain` names a pattern however it is spelled, and does not name a near miss."""

import math

import pytest
import torch
import torch.nn.functional as F

from mfusion_backend import explain, fuse


def rms(x, w):
    wide = x.float()
    return w * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def layer_norm(x, w):
    variance, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
    return (x - mean) / (variance + 1e-5).sqrt() * w + w


def rope(x, w, order=(1, 0)):
    halves = x.chunk(2, -1)
    return x * w.cos() + torch.cat([-halves[order[0]], halves[order[1]]], -1) * w.sin()


def rope_in_pairs(x, w):
    a, b, cos, sin = x[..., ::2], x[..., 1::2], w[:8], w[8:]
    return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2)


def conv(x, bias=None):
    return F.conv2d(x, x[0, :, :, :4].permute(2, 0, 1)[..., :3, None], bias)


def fused(function):
    return fuse.by_register()(function)


CASES = [
    ("rms_norm", rms),
    ("rms_norm", lambda x, w: F.rms_norm(x, (16,), w)),
    ("rms_norm", lambda x, w: x / (1e-6 + (x * x).sum(-1, keepdim=True) / 16).sqrt()),
    ("add_rms_norm", lambda x, w: rms(x + x.flip(0), w)),
    ("layer_norm", layer_norm),
    ("layer_norm", lambda x, w: F.layer_norm(x, (16,), w, w)),
    ("mean_variance", lambda x, w: torch.var_mean(x, -1)),
    ("gelu", lambda x, w: F.gelu(x * w)),
    ("gelu", lambda x, w: (1 + torch.erf(x / 1.41421)) * x / 2),
    ("gelu_tanh", lambda x, w: F.gelu(x, approximate="tanh")),
    (
        "gelu_tanh",
        lambda x, w: 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    ),
    ("swiglu", lambda x, w: F.silu(x[..., :8]) * x[..., 8:]),
    ("swiglu", lambda x, w: x.cos() * x.sigmoid() * x),
    ("rope", lambda x, w: rope(x.transpose(1, 2), w)),
    ("rope_interleaved", rope_in_pairs),
    ("softmax", lambda x, w: x.softmax(-1)),
    ("softmax", lambda x, w: x.exp() / x.exp().sum(1, keepdim=True)),
    ("safe_softmax", lambda x, w: torch.ops.aten._safe_softmax(x, -1)),
    ("attention", fused(lambda x, w: F.scaled_dot_product_attention(x, x, x, is_causal=True))),
    ("attention", fused(lambda x, w: ((x @ x.mT / 4).tanh() * 30).softmax(-1) @ x)),
    ("conv_bias", fused(lambda x, w: conv(x, w[:4]))),
    ("conv_batch_norm", fused(lambda x, w: F.batch_norm(conv(x), *w.chunk(4)))),
    ("matmul_bias", fused(lambda x, w: x @ x[0, 0] + w)),
    ("matmul_cast", fused(lambda x, w: (x @ x[0, 0]).half())),
    ("matmul_permute", fused(lambda x, w: (x @ x[0, 0]).transpose(1, 2).contiguous())),
    (None, lambda x, w: x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) + 1e-6)),
    (None, lambda x, w: x[0, 0] * torch.rsqrt(x[0, 0].pow(2).mean(-1) + 1e-6)),
    (None, lambda x, w: 0.5 * x * (1 + torch.erf(x))),
    (None, lambda x, w: rope(x, w, (0, 1))),
    (None, lambda x, w: F.silu(x)),
]


def names(report):
    return [name for kernel in report.kernels for name in kernel.patterns]


@pytest.mark.parametrize(("name", "function"), CASES)
def test_a_pattern_is_named(name, function):
    x, w = torch.empty(2, 4, 16, 16, device="meta"), torch.empty(16, device="meta")
    report = explain(function, x, w, options={"kernel_generator": "cpu"})
    assert names(report) == ([name] if name else []), report


@pytest.mark.parametrize("generator", ["triton", "ascendc"])
def test_names_are_printed_for_each_generator(generator):
    x = torch.empty(8, 16, device="meta", dtype=torch.bfloat16)
    report = explain(lambda x: F.gelu(rms(x, x[0])), x, options={"kernel_generator": generator})
    assert "(rms_norm, gelu)" in str(report)
