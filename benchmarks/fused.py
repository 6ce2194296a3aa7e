"""Fused kernels, spelled as real models spell them. `@kernel` names what makes their inputs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.inputs import Inputs

type Tensors = tuple[Tensor, ...]
type Function = Callable[..., Any]


@dataclass(frozen=True)
class Kernel:
    function: Function
    make_inputs: Callable[[Inputs], Tensors]
    mutates: bool


KERNELS: dict[str, Kernel] = {}


def kernel(
    make_inputs: Callable[[Inputs], Tensors], *, mutates: bool = False
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        KERNELS[function.__name__] = Kernel(function, make_inputs, mutates)
        return function

    return register


def rows(width: int, matrices: int = 1, vectors: int = 0) -> Callable[[Inputs], Tensors]:
    """Activations of one shape, and then parameters as long as a row."""

    def make_inputs(make: Inputs) -> Tensors:
        n = make.size(width, multiple=2)
        activations = (make.normal(make.rows, n) for _ in range(matrices))
        return *activations, *(make.normal(n) for _ in range(vectors))

    return make_inputs


# Norms


@kernel(rows(4096, vectors=1))
def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.to(torch.float32)
    variance = wide.pow(2).mean(-1, keepdim=True)
    return weight * (wide * torch.rsqrt(variance + 1e-6)).to(x.dtype)


@kernel(rows(4096, matrices=2, vectors=1))
def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> Tensors:
    residual = residual + x
    return rms_norm(residual, weight), residual


@kernel(rows(768, vectors=2))
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], weight, bias)


@kernel(rows(768, matrices=2, vectors=2))
def add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return layer_norm(x + residual, weight, bias)


def _embedding_inputs(make: Inputs) -> Tensors:
    (batch, length), width = make.batched(512), make.size(768)
    ids = make.integers(8192, batch, length)
    tables = make.table(8192, width), make.normal(length, width)
    return ids, *tables, make.normal(width), make.normal(width)


@kernel(_embedding_inputs)
def embedding_norm(
    ids: Tensor, words: Tensor, positions: Tensor, weight: Tensor, bias: Tensor
) -> Tensor:
    places = torch.arange(ids.shape[1], device=ids.device)
    return layer_norm(F.embedding(ids, words) + F.embedding(places, positions), weight, bias)


def _modulation_inputs(make: Inputs) -> Tensors:
    (batch, length), width = make.batched(256), make.size(1152)
    return make.normal(batch, length, width), make.normal(batch, 2 * width)


@kernel(_modulation_inputs)
def adaln_modulation(x: Tensor, conditioning: Tensor) -> Tensor:
    shift, scale = conditioning.chunk(2, dim=1)
    return F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale.unsqueeze(1)) + shift.unsqueeze(1)


# Activations


@kernel(rows(11008, matrices=2))
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


@kernel(rows(5120))
def geglu(projected: Tensor) -> Tensor:
    x, gate = projected.chunk(2, dim=-1)
    return x * F.gelu(gate)


@kernel(rows(3072, vectors=1))
def bias_gelu_tanh(x: Tensor, bias: Tensor) -> Tensor:
    x = x + bias
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


@kernel(rows(3072, vectors=1))
def bias_gelu_erf(x: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(x + bias)


@kernel(rows(8192))
def soft_cap(logits: Tensor) -> Tensor:
    return torch.tanh(logits / 30.0) * 30.0


# Attention


def _rope_inputs(make: Inputs) -> Tensors:
    (batch, length), width = make.batched(512), make.size(128, multiple=2)
    q, k = (make.normal(batch, length, make.size(n), width).transpose(1, 2) for n in (32, 8))
    angles = make.normal(1, length, width)
    return q, k, angles.cos(), angles.sin()


def _rotate_half(x: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return torch.cat((-x[..., half:], x[..., :half]), dim=-1)


@kernel(_rope_inputs)
def rope_half(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Tensors:
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    return q * cos + _rotate_half(q) * sin, k * cos + _rotate_half(k) * sin


def _interleaved_inputs(make: Inputs) -> Tensors:
    (batch, length), pairs = make.batched(512), make.size(64)
    angles = make.normal(1, length, 1, pairs)
    return make.normal(batch, length, make.size(32), 2 * pairs), angles.cos(), angles.sin()


@kernel(_interleaved_inputs)
def rope_interleaved(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    even, odd = x[..., ::2], x[..., 1::2]
    return torch.stack((even * cos - odd * sin, odd * cos + even * sin), dim=-1).flatten(-2)


def _score_inputs(make: Inputs) -> Tensors:
    (batch, queries), keys = make.batched(512), make.size(512)
    visible = torch.ones(queries, keys, dtype=torch.bool).tril(max(0, keys - queries))
    return make.normal(batch, make.size(12), queries, keys), ~visible


@kernel(_score_inputs)
def masked_softmax(scores: Tensor, hidden: Tensor) -> Tensor:
    scores = (scores * 0.125).masked_fill(hidden, -math.inf)
    return F.softmax(scores, dim=-1, dtype=torch.float32).to(scores.dtype)


def _head_inputs(make: Inputs) -> Tensors:
    (batch, length), heads, width = make.batched(512), make.size(12), make.size(64)
    return make.normal(batch, length, 3, heads, width), make.normal(3, heads, width)


@kernel(_head_inputs)
def split_heads(qkv: Tensor, bias: Tensor) -> Tensors:
    return tuple(x.transpose(1, 2).contiguous() for x in (qkv + bias).unbind(2))


def _by_head(make: Inputs, heads: int) -> Tensor:
    batch, length = make.batched(512)
    return make.normal(batch, make.size(heads), length, make.size(128))


@kernel(lambda make: (_by_head(make, 32),))
def merge_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).contiguous().flatten(2)


def _cache_inputs(make: Inputs) -> Tensors:
    keys = _by_head(make, 8)
    step = (*keys.shape[:2], 1, keys.shape[3])
    return keys, make.normal(*keys.shape), make.normal(*step), make.normal(*step)


@kernel(_cache_inputs)
def kv_cat(keys: Tensor, values: Tensor, key: Tensor, value: Tensor) -> Tensors:
    return torch.cat([keys, key], dim=-2), torch.cat([values, value], dim=-2)


@kernel(lambda make: (_by_head(make, 8),))
def repeat_kv(x: Tensor) -> Tensor:
    batch, heads, length, width = x.shape
    repeated = x[:, :, None].expand(batch, heads, 4, length, width)
    return repeated.reshape(batch, heads * 4, length, width)


# Heads and losses


@kernel(rows(32000))
def log_softmax(logits: Tensor) -> Tensor:
    return F.log_softmax(logits / 0.7, dim=-1)


def _loss_inputs(make: Inputs) -> Tensors:
    classes = make.size(32000)
    return make.normal(make.rows, classes), make.integers(classes, make.rows)


@kernel(_loss_inputs)
def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), labels)


def _pooling_inputs(make: Inputs) -> Tensors:
    batch, length = make.batched(128)
    mask = torch.arange(length) <= make.integers(length, batch, 1)
    return make.normal(batch, length, make.size(384)), mask.long()


@kernel(_pooling_inputs)
def mean_pool_normalize(tokens: Tensor, mask: Tensor) -> Tensor:
    weights = mask.unsqueeze(-1).expand(tokens.size()).to(tokens.dtype)
    return F.normalize((tokens * weights).sum(1) / weights.sum(1).clamp(min=1e-9), dim=1)


@kernel(rows(4096))
def quantize_int8(x: Tensor) -> Tensors:
    scale = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-5) / 127
    return (x / scale).round().clamp(-128, 127).to(torch.int8), scale


@kernel(lambda make: (make.positive(make.rows, make.size(4096)),))
def cumsum(weights: Tensor) -> Tensor:
    return (weights / weights.sum(-1, keepdim=True)).cumsum(-1)


# Vision


def _image(make: Inputs, channels: int, side: int) -> Tensor:
    batch, height = make.batched(side)
    return make.normal(batch, make.size(channels, multiple=32), height, make.size(side))


def _batch_norm_inputs(make: Inputs) -> Tensors:
    x = _image(make, 256, 56)
    return x, make.normal(*x.shape), *(make.positive(x.shape[1]) for _ in range(4))


@kernel(_batch_norm_inputs)
def batch_norm_add_relu(
    x: Tensor, residual: Tensor, mean: Tensor, variance: Tensor, weight: Tensor, bias: Tensor
) -> Tensor:
    return F.relu(F.batch_norm(x, mean, variance, weight, bias) + residual)


def _group_norm_inputs(make: Inputs) -> Tensors:
    x = _image(make, 320, 64)
    return x, make.normal(x.shape[1]), make.normal(x.shape[1])


@kernel(_group_norm_inputs)
def group_norm_silu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.silu(F.group_norm(x, 32, weight, bias))


@kernel(lambda make: (_image(make, 64, 112),))
def relu_max_pool(x: Tensor) -> Tensor:
    return F.max_pool2d(F.relu(x), kernel_size=3, stride=2, padding=1)


def _patch_inputs(make: Inputs) -> Tensors:
    (batch, patches), width = make.batched(196), make.size(768)
    return make.normal(batch, width, patches), make.normal(width), make.normal(patches + 1, width)


@kernel(_patch_inputs)
def patch_embedding(features: Tensor, class_token: Tensor, positions: Tensor) -> Tensor:
    first = class_token.expand(features.shape[0], 1, -1)
    return torch.cat((first, features.transpose(1, 2)), dim=1) + positions


# Training


def _adamw_inputs(make: Inputs) -> Tensors:
    shape = make.rows, make.size(4096)
    return make.normal(*shape), make.normal(*shape), make.normal(*shape), make.positive(*shape)


@kernel(_adamw_inputs, mutates=True)
def adamw_step(parameter: Tensor, gradient: Tensor, mean: Tensor, square: Tensor) -> Tensors:
    rate, beta1, beta2, step = 1e-3, 0.9, 0.999, 100
    parameter.mul_(1 - rate * 0.01)
    mean.lerp_(gradient, 1 - beta1)
    square.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
    denominator = (square.sqrt() / math.sqrt(1 - beta2**step)).add_(1e-8)
    parameter.addcdiv_(mean, denominator, value=-rate / (1 - beta1**step))
    return parameter, mean, square


def _layer_norm_backward_inputs(make: Inputs) -> Tensors:
    gradient, x, weight, bias = (t.to(make.device) for t in rows(768, matrices=2, vectors=2)(make))
    _, mean, rstd = torch.native_layer_norm(x, x.shape[-1:], weight, bias, 1e-5)
    return gradient, x, mean, rstd, weight, bias


@kernel(_layer_norm_backward_inputs)
def layer_norm_backward(gradient: Tensor, x: Tensor, *saved: Tensor) -> Any:
    return torch.ops.aten.native_layer_norm_backward(gradient, x, x.shape[-1:], *saved, [True] * 3)


@kernel(rows(4096, matrices=2, vectors=1))
def rms_norm_backward(gradient: Tensor, x: Tensor, weight: Tensor) -> Tensors:
    wide, upstream = x.float(), gradient.float()
    rstd = torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
    normal, scaled = wide * rstd, upstream * weight
    of_x = (scaled - normal * (scaled * normal).mean(-1, keepdim=True)) * rstd
    return of_x.to(x.dtype), (upstream * normal).sum(0).to(weight.dtype)


def _softmax_backward_inputs(make: Inputs) -> Tensors:
    gradient, scores = rows(512, matrices=2)(make)
    return gradient, scores.softmax(-1)


@kernel(_softmax_backward_inputs)
def softmax_backward(gradient: Tensor, probabilities: Tensor) -> Tensor:
    product = gradient * probabilities
    return (product - probabilities * product.sum(-1, keepdim=True)) * 0.125
