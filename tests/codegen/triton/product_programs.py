"""Programs around matrix products. Each is one launch, and is given with its inputs' shapes."""

import torch
import torch.nn.functional as F

from mfusion_backend import fuse


def before_a_region(x, w):
    y = x @ w
    with fuse.by_register():
        return y.sin(), y.cos()[256:]


def linear_gelu(x, w, bias):
    return F.gelu(F.linear(x, w, bias))


def batched(a, b):
    return (a.mT @ b).relu()


def swiglu(x, gate, up):
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


def convolution(x, w, bias, residual):
    return F.conv2d(x, w, bias, padding=1).relu() + residual


def strided_convolution(x, w):
    return F.conv2d(x, w, stride=2, groups=2).relu()


def channels_last(x, w):
    return F.conv2d(x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2), padding=1).relu()


@fuse.by_register()
def normalized(x, w):
    return F.layer_norm(x @ w, w.shape[-1:])


@fuse.by_register()
def two_layers(x, first, second):
    return (x @ first).sigmoid() @ second


def attention(q, k, v):
    return (q @ k.mT * 0.125).softmax(-1) @ v


def capped_attention(q, k, v, bias):
    scores = 30 * torch.tanh(q @ k.mT / 30) + bias
    rows, columns = (torch.arange(n, device=q.device) for n in scores.shape[-2:])
    scores = scores.masked_fill(columns > rows[:, None] + 280, -torch.inf)
    return scores.softmax(-1, dtype=torch.float32).to(q.dtype) @ v


def causal_attention(q, k, v):
    with fuse.by_register():
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def grouped_attention(q, k, v):
    k, v = (x.repeat_interleave(2, 1) for x in (k, v))
    return attention(q, k, v).transpose(1, 2).flatten(2)


@fuse.by_register()
def column_sums(x, w):
    return (x @ w).sum(0)


def dequantized(a, b, scale):
    return torch._int_mm(a, b) * scale


def alternating(x, w, pairs):
    with fuse.by_register():
        y = x @ w
        return torch.stack([y * pairs[:, ::2], y + pairs[:, 1::2]], -1)


PRODUCTS = {
    "before_a_region": (before_a_region, [(300, 40), (40, 72)]),
    "linear_gelu": (linear_gelu, [(2, 35, 300), (50, 300), (50,)]),
    "batched": (batched, [(3, 40, 17), (3, 40, 33)]),
    "swiglu": (swiglu, [(20, 64), (96, 64), (96, 64)]),
    "convolution": (convolution, [(1, 16, 4, 20), (24, 16, 3, 3), (24,), (1, 24, 4, 20)]),
    "strided_convolution": (strided_convolution, [(1, 16, 5, 21), (12, 8, 3, 3)]),
    "channels_last": (channels_last, [(1, 4, 20, 16), (24, 3, 3, 16)]),
    "normalized": (normalized, [(20, 600), (600, 300)]),
    "two_layers": (two_layers, [(20, 32), (32, 300), (300, 48)]),
    "short_attention": (attention, [(2, 2, 24, 32)] * 3),
    "long_attention": (attention, [(2, 40, 32), (2, 600, 32), (2, 600, 24)]),
    "capped_attention": (capped_attention, [(2, 40, 32), (2, 300, 32), (2, 300, 32), (40, 300)]),
    "grouped_attention": (grouped_attention, [(1, 4, 20, 32), (1, 2, 300, 32), (1, 2, 300, 32)]),
    "column_sums": (column_sums, [(100, 32), (32, 40)]),
    "causal_attention": (causal_attention, [(1, 4, 20, 32), (1, 2, 300, 32), (1, 2, 300, 32)]),
    "alternating": (alternating, [(20, 32), (32, 40), (20, 80)]),
}


def program(name, dtype):
    function, shapes = PRODUCTS[name]
    return function, [(torch.randn(shape) / 2).to(dtype) for shape in shapes]


def quantized_inputs(rows, depth, columns):
    shapes = (rows, depth), (depth, columns)
    return *(torch.randint(-128, 128, s, dtype=torch.int8) for s in shapes), torch.rand(columns)
