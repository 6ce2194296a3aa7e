"""The stock library: common fused ops, in the spellings and shapes that models give them.

A binary serves all sizes, so shapes differ here only where that changes the generated source.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}

Shape = tuple[int, ...]
_EPSILON = 1e-6
_WIDTH, _HEADS, _HEAD_WIDTH = 4096, 32, 128
_ROWS = ((1, 1), (8, 1), (4, 1024))  # a batch and a length: decoding, and prefilling


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], weight, _EPSILON)


def llama_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.to(torch.float32)
    variance = wide.pow(2).mean(-1, keepdim=True)
    return weight * (wide * torch.rsqrt(variance + _EPSILON)).to(x.dtype)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_norm(total, weight), total


def add_llama_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return llama_rms_norm(total, weight), total


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], weight, bias)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def packed_swiglu(gate_and_up: Tensor) -> Tensor:
    return swiglu(*gate_and_up.chunk(2, dim=-1))


def gelu(x: Tensor) -> Tensor:
    return F.gelu(x)


def tanh_gelu(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return x * cos + torch.cat((-x[..., half:], x[..., :half]), dim=-1) * sin


def transposed_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """On a projection's result, whose heads lie within each position."""
    return rope(x.transpose(1, 2), cos, sin)


def llama_rope(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    query, key = query.transpose(1, 2), key.transpose(1, 2)
    return rope(query, cos, sin), rope(key, cos, sin)


def softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


def fp32_softmax(x: Tensor) -> Tensor:
    return x.softmax(-1, dtype=torch.float32).to(x.dtype)


@dataclass(frozen=True)
class Spelling:
    function: Callable[..., Any]
    cases: Sequence[Sequence[Shape]]  # the shapes of its arguments

    def examples(self, dtype: torch.dtype) -> Iterator[list[Tensor]]:
        for shapes in self.cases:
            tensors = (torch.empty(shape, dtype=dtype, device="meta") for shape in shapes)
            # Weights are parameters, whose sizes stay static when a module is traced as dynamic.
            yield [nn.Parameter(x, requires_grad=False) if x.dim() == 1 else x for x in tensors]


def _rows(activations: int) -> list[list[Shape]]:
    return [[(*rows, _WIDTH)] * activations for rows in _ROWS]


def _normed(activations: int, weights: int) -> list[list[Shape]]:
    """A mean over a power of two is a product, and any other a quotient."""
    return [
        [*[(*rows, width)] * activations, *[(width,)] * weights]
        for width in (_WIDTH, _WIDTH + 1024)
        for rows in _ROWS
    ]


def _rotated(*, heads_first: bool) -> list[list[Shape]]:
    return [
        [
            (batch, *((_HEADS, length) if heads_first else (length, _HEADS)), _HEAD_WIDTH),
            *[(1, 1, length, _HEAD_WIDTH)] * 2,
        ]
        for batch, length in (*_ROWS, (1, 512))
    ]


def _queries_and_keys() -> list[list[Shape]]:
    return [
        [query, (*query[:2], key_heads, _HEAD_WIDTH), cos, sin]
        for key_heads in (_HEADS, _HEADS // 4)
        for query, cos, sin in _rotated(heads_first=False)
    ]


STOCK = {
    "rms_norm": [Spelling(f, _normed(1, weights=1)) for f in (rms_norm, llama_rms_norm)],
    "add_rms_norm": [
        Spelling(f, _normed(2, weights=1)) for f in (add_rms_norm, add_llama_rms_norm)
    ],
    "layer_norm": [Spelling(layer_norm, _normed(1, weights=2))],
    "swiglu": [Spelling(swiglu, _rows(2)), Spelling(packed_swiglu, _rows(1))],
    "gelu": [Spelling(f, _rows(1)) for f in (gelu, tanh_gelu)],
    "rope": [
        Spelling(rope, _rotated(heads_first=True)),
        Spelling(transposed_rope, _rotated(heads_first=False)),
        Spelling(llama_rope, _queries_and_keys()),
    ],
    "softmax": [Spelling(f, _rows(1)) for f in (softmax, fp32_softmax)],
}
