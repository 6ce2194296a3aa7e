"""A typed function on a few rows against eager, and loading a saved 12-layer model.

python -m benchmarks.typed
"""

import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import mfusion_backend
from mfusion_backend import typing as mt

N, T = mt.DimVar("N"), mt.DTypeVar("T", "float32", "bfloat16")
BATCH, LENGTH = mt.DimVar("batch", typical=2), mt.DimVar("length", typical=128)
WIDTH, HEADS, LAYERS = 768, 12, 12
CALLS, ROUNDS, PROCESSES = 5000, 15, 5

# Reading the weights is timed apart, as `torch.load` of the same tensors.
LOADING = """
import sys, time, torch
start = time.perf_counter()
weights = torch.load(sys.argv[2])
read = time.perf_counter()
import mfusion_backend
fast = mfusion_backend.load(sys.argv[1])
loaded = time.perf_counter()
fast(torch.ones(2, 8, {width}))
assert not {{"torch._dynamo", "sympy"}} & set(sys.modules)
print(loaded - read, read - start)
"""


def gate(x: mt.Tensor([N, 256], T), y: mt.Tensor([N, 256], T)):
    return (x * y + x).relu()


def linear(x: mt.Tensor([N, 256], T), w: mt.Tensor([256, 256], T)):
    return (x @ w + 1).relu()


def normalize(x: mt.Tensor([N, 256], T), y: mt.Tensor([256], T)):
    return (x + y).softmax(-1) * 2


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        heads = self.qkv(self.first(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.second(x))))


def transformer(width):
    class Transformer(nn.Sequential):
        def forward(self, x: mt.Tensor([BATCH, LENGTH, width])):
            return super().forward(x)

    return Transformer(*(Layer(width) for _ in range(LAYERS))).eval()


def time_calls():
    print("| function | rows | eager, us | typed, us | speed-up |\n|---|---|---|---|---|")
    for function, shape in ((gate, None), (linear, (256, 256)), (normalize, (256,))):
        fast = mfusion_backend.compile(function)
        for rows in (1, 4, 16):
            x, y = torch.randn(rows, 256), torch.randn(shape or (rows, 256))
            torch.testing.assert_close(fast(x, y), function(x, y), atol=1e-3, rtol=1e-3)
            timers = [
                timeit.Timer("f(x, y)", globals={"f": f, "x": x, "y": y}) for f in (function, fast)
            ]
            rounds = [[timer.timeit(CALLS) for timer in timers] for _ in range(ROUNDS)]
            eager, typed = (statistics.median(x) / CALLS * 1e6 for x in zip(*rounds, strict=True))
            times = f"{eager:.2f} | {typed:.2f} | {eager / typed:.1f}"
            print(f"| {function.__name__} | {rows} | {times} |")


def time_loading():
    print("\n| width | file, MB | compile, s | import and load, s | torch.load of the weights, s |")
    print("|---|---|---|---|---|")
    for width in (HEADS * 4, WIDTH):
        model, start = transformer(width), time.perf_counter()
        fast = mfusion_backend.compile(model)
        compiling = time.perf_counter() - start
        with tempfile.TemporaryDirectory() as folder:
            artifact, weights = Path(folder, "model.mfusion"), Path(folder, "weights.pt")
            fast.save(artifact)
            torch.save(model.state_dict(), weights)
            command = [sys.executable, "-c", LOADING.format(width=width), artifact, weights]
            runs = [subprocess.check_output(command).split() for _ in range(PROCESSES)]
            megabytes = artifact.stat().st_size / 1e6
        loading, reading = (statistics.median(map(float, x)) for x in zip(*runs, strict=True))
        print(f"| {width} | {megabytes:.0f} | {compiling:.1f} | {loading:.3f} | {reading:.3f} |")


if __name__ == "__main__":
    time_calls()
    time_loading()
