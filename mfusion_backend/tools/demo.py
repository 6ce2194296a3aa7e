"""`mfusion demo`: compiles a small Llama-style model and a region, and times them against eager."""

import statistics
import textwrap
import time
from collections import Counter
from collections.abc import Callable
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from mfusion_backend import fuse
from mfusion_backend.tools.explain import explain
from mfusion_backend.tools.report import KernelReport, Report

_ROUNDS = 15
_LISTED_KERNEL_COUNT = 8


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-second, first], dim=-1) * sin


class _Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.feed_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.gate_and_up = nn.Linear(width, 6 * width, bias=False)
        self.down = nn.Linear(3 * width, width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        q, k = _rotate(q, cos, sin), _rotate(k, cos, sin)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        gate, up = self.gate_and_up(self.feed_norm(x)).chunk(2, dim=-1)
        result: Tensor = x + self.down(functional.silu(gate) * up)
        return result


class _Llama(nn.Module):
    def __init__(self, words: int, width: int, heads: int, layers: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        self.blocks = nn.ModuleList(_Block(width, heads) for _ in range(layers))
        self.norm = nn.RMSNorm(width)
        self.head = nn.Linear(width, words, bias=False)
        self.frequencies = nn.Buffer(10_000 ** -torch.linspace(0, 1, width // heads // 2))

    def forward(self, tokens: Tensor) -> Tensor:
        angles = (torch.arange(tokens.shape[1])[:, None] * self.frequencies).repeat(1, 2)
        x, cos, sin = self.embedding(tokens), angles.cos(), angles.sin()
        for block in self.blocks:
            x = block(x, cos, sin)
        logits: Tensor = self.head(self.norm(x))
        return logits


def _capped_softmax(scores: Tensor, mask: Tensor) -> Tensor:
    with fuse.by_register(name="capped_softmax", strict=True):
        capped = torch.tanh(scores / 30) * 30
        return capped.masked_fill(mask, -torch.inf).softmax(-1)


def _seconds(function: Callable[..., Any], *args: Tensor) -> float:
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def _summarize_fusion(report: Report) -> list[str]:
    """Returns the totals of `report`, and a line for each of its kernels with the most ops."""
    lines = [
        f"Eager launches: {report.eager_launches}. Kernel launches: {len(report.kernels)}. "
        f"Library calls: {len(report.library_calls)}. Fallbacks: {len(report.fallbacks)}."
    ]
    counts = Counter(map(_describe_kernel, sorted(report.kernels, key=lambda x: -len(x.ops))))
    for description, count in islice(counts.items(), _LISTED_KERNEL_COUNT):
        lines.append(f"{count:>4} x {textwrap.shorten(description, 72, placeholder=' ...')}")
    if unlisted_count := sum(islice(counts.values(), _LISTED_KERNEL_COUNT, None)):
        lines.append(f"{unlisted_count:>4} more")
    return lines


def _describe_kernel(kernel: KernelReport) -> str:
    ops = ", ".join(dict.fromkeys(op.removeprefix("aten.") for op in kernel.ops))
    region = "" if kernel.region is None else f"region {kernel.region!r}: "
    patterns = f"[{', '.join(dict.fromkeys(kernel.patterns))}] " if kernel.patterns else ""
    return region + patterns + ops


def _show(title: str, function: Callable[..., Tensor], *args: Tensor) -> None:
    print(f"== {title}", flush=True)
    print(*_summarize_fusion(explain(function, *args)), sep="\n", flush=True)
    compiled = torch.compile(function, backend="mfusion")
    result, expected = compiled(*args), function(*args)
    torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4)
    print(f"Matches eager: the largest difference is {(result - expected).abs().max():.1e}")
    rounds = [(_seconds(function, *args), _seconds(compiled, *args)) for _ in range(_ROUNDS)]
    eager, fused = (1000 * statistics.median(times) for times in zip(*rounds, strict=True))
    print(f"Speed-up: {eager / fused:.2f}x (eager {eager:.2f} ms, mfusion {fused:.2f} ms)\n")


def run() -> None:
    torch.manual_seed(0)
    with torch.no_grad():
        model = _Llama(words=512, width=128, heads=4, layers=4).eval()
        _show("A 4-layer Llama-style model, on 8 x 128 tokens", model, torch.randint(512, (8, 128)))
        future = torch.ones(512, 512, dtype=torch.bool).triu(1)
        scores = torch.randn(8, 512, 512)
        _show("A region: soft cap, causal mask and softmax", _capped_softmax, scores, future)
    print("mfusion_backend.explain(model, *inputs) also says why other ops did not fuse.")
