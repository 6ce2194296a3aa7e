"""Work is counted in function calls, which do not depend on the machine's load."""

import cProfile
import gc
import sys
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn

from benchmarks import growth
from mfusion_backend import _launcher, backend, fuse
from mfusion_backend.errors import GraphTooLarge
from mfusion_backend.options import Options
from tests.support import compile_with_report


class CountingCompiler(backend.Compiler):
    calls = 0

    def _compile(self, *args, **kwargs):
        with cProfile.Profile() as profile:
            runner = super()._compile(*args, **kwargs)
        self.calls += sum(entry.callcount for entry in profile.getstats())
        return runner


def calls_an_op(shape, ops):
    function, inputs = growth.SHAPES[shape](ops)
    compiler = CountingCompiler(Options())
    torch.compiler.reset()
    torch.compile(function, backend=compiler, fullgraph=True, dynamic=False)(*inputs)
    return compiler.calls / ops


def test_work_is_linear():
    assert calls_an_op("skips", 240) < 1.1 * calls_an_op("skips", 60)


@pytest.mark.exhaustive
@pytest.mark.parametrize("shape", growth.SHAPES)
def test_work_is_linear_in_thousands_of_ops(shape):
    assert calls_an_op(shape, 4800) < 1.3 * calls_an_op(shape, 1200)


def test_a_chain_deeper_than_pythons_stack():
    measured = growth.measure("chain", sys.getrecursionlimit() + 50, "cpu", False)
    assert 0 < measured.launches < measured.ops / 100


def test_the_benchmark_finds_that_identical_layers_compile_once():
    few, many = (growth.measure("identical_layers", ops, "cpu", False) for ops in (18, 72))
    assert many.kernels == few.kernels and many.launches > 3 * few.launches


def test_a_graph_past_the_limit_is_refused_before_it_is_lowered(monkeypatch):
    monkeypatch.setattr(backend, "MAX_GRAPH_NODES", 20)
    monkeypatch.delattr(backend, "capture")
    function, inputs = growth.chain(30)
    with pytest.raises(GraphTooLarge, match=r"has 32 nodes.* at most 20.* each layer"):
        torch.compile(function, backend="mfusion")(*inputs)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("trains", "calls"),
    [(False, 100_000), pytest.param(True, 100_000, marks=pytest.mark.exhaustive)],
)
def test_memory_is_flat_over_many_calls(trains, calls):
    def function(x, w, count):
        count.add_(1)
        return (fuse.barrier(x + 1) @ w).relu().t()

    compiled, report = compile_with_report(function, dynamic=True)
    inputs, w = [torch.randn(n, 4) for n in range(6, 16)], torch.randn(4, 5, requires_grad=trains)
    count = torch.zeros(())

    def usage_after(calls):
        for call in range(calls):
            result = compiled(inputs[call % len(inputs)], w, count)
            if trains:
                result.sum().backward()
        gc.collect()
        return sys.getallocatedblocks(), resident_bytes()

    before, after = usage_after(500), usage_after(calls)
    assert after[0] - before[0] < 200 and after[1] - before[1] < 1 << 20
    assert count == 500 + calls and report.kernels


class Wide(nn.Module):
    """Its intermediate takes 16 MB."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(2048))

    def forward(self, x):
        return (fuse.barrier(x * self.scale.exp()) + 1).sum(1)


@pytest.mark.parametrize("mode", ["inference", "training", "frozen"])
def test_dropping_a_model_returns_its_memory(mode):
    """Dynamo keeps the compiled graph, and runs it again for the second model."""
    x = torch.randn(2048, 1)
    for stance in ("default", "fail_on_recompile"):
        model = torch.compile(Wide(), backend="mfusion", options={"freeze": mode == "frozen"})
        with torch.set_grad_enabled(mode == "training"), torch.compiler.set_stance(stance):
            result = model(x)
        if mode == "training":
            result.sum().backward()
        assert _launcher.idle_arena_bytes() >= 16 << 20
        weight = weakref.ref(model.scale.untyped_storage())
        del model, result
        gc.collect()
        assert weight() is None and _launcher.idle_arena_bytes() == 0
