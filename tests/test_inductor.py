"""Inductor's C++ compiles are slow, so most of these leave it only library calls and views."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from mfusion_backend import FusionError, FusionWarning, OptionError, fuse, inductor_options, plugins
from tests.support import assert_same


@pytest.fixture(autouse=True, scope="module")
def inductor_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("inductor")))
        yield


def compiled(function, dynamic=None, **options):
    return torch.compile(function, options=inductor_options(**options), dynamic=dynamic)


def kernels_in(call):
    with torch.profiler.profile() as profile:
        call()
    return [event.name for event in profile.events() if event.name.startswith("fused_")]


def test_any_size_and_strides_with_one_compile():
    def function(x, w):
        y = x @ w
        with fuse.by_register(strict=True):
            return y.sin(), y.cos()[2:], x.t().exp(), y.flatten().sum() / y.shape[0]

    fast, w = compiled(function, dynamic=True), torch.randn(8, 7)
    assert_same(fast, function, torch.randn(5, 8), w)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(fast, function, x := torch.randn(11, 8), w)
        assert len(kernels_in(lambda: fast(x, w))) == 1


def test_training():
    @fuse.by_register(strict=True)
    def function(x, w, b):
        return F.gelu(F.layer_norm(F.linear(x, w, b), (7,))).softmax(-1)

    def step(run):
        y = run(*inputs)
        return y, torch.autograd.grad(y.square().sum(), inputs)

    inputs = [torch.randn(shape, requires_grad=True) for shape in ((3, 5, 8), (7, 8), (7,))]
    fast = compiled(function, dynamic=True)
    torch.testing.assert_close(step(fast), step(function))
    forward, *backward = kernels_in(lambda: step(fast))
    assert "addmm" in forward and "backward" in backward[0]


@plugins.facade
def cube(x):
    return x * x * x


@pytest.mark.parametrize(
    "body",
    [
        lambda x: F.max_pool2d(x.relu(), 2),
        lambda x: (x @ x.transpose(-1, -2) / 4).softmax(-1) @ x,  # Inductor has a pattern for it
        lambda x: cube(x) * torch.tensor([1.0, 2, 3, 4, 5, 6, 7, 8, 9]),
    ],
)
def test_what_inductor_rewrites_stays_one_kernel(body):
    function = fuse.by_register(strict=True)(body)
    fast, x = compiled(function), torch.randn(2, 2, 8, 9)
    assert_same(fast, function, x)
    assert len(kernels_in(lambda: fast(x))) == 1


def test_a_region_that_cannot_be_one_kernel():
    def sorting(strict):
        return fuse.by_register("ranks", strict)(lambda x: x.sin().sort().values.cos())

    x = torch.randn(4, 8)
    with pytest.warns(FusionWarning, match="aten.sort is left to Inductor"):
        assert_same(fast := compiled(sorting(False)), sorting(False), x)
    assert kernels_in(lambda: fast(x)) == ["fused_sin", "fused_cos"]
    with pytest.raises(FusionError, match='region "ranks"'):  # although the ops are in the cache
        compiled(sorting(True))(x)


def test_a_graph_break_in_a_strict_region():
    def function(x):
        with fuse.by_register(strict=True):
            y = x.sin()
            torch._dynamo.graph_break()
            return y.cos()

    with pytest.raises(FusionError, match="Dynamo breaks the graph"):
        compiled(function)(torch.randn(4))


def test_the_caches_tell_regions_apart():
    def narrow(x):
        y = x @ x
        with fuse.by_register("same"):
            return y.sin()

    def wide(x):
        with fuse.by_register("same"):
            y = x @ x
            return y.sin()

    x = torch.randn(8, 8)
    for function, name in ((narrow, "fused_sin"), (wide, "fused_mm_sin")):
        (fast := compiled(function))(x)
        assert kernels_in(lambda: fast(x)) == [name]


def test_a_facade_op_whose_reference_changes_is_not_taken_from_the_cache():
    factors = []
    scaled = plugins.facade(lambda x: x * factors[-1])
    for factor in (2.0, 3.0):
        factors.append(factor)
        torch.compiler.reset()
        result = compiled(fuse.by_register(lambda x: scaled(x)))(torch.ones(3))
        assert result.tolist() == [factor] * 3


_SCRIPT = """
import torch
from torch._dynamo.utils import counters
from mfusion_backend import fuse, inductor_options

def function(x):
    with fuse.by_register():
        return x.sin().sum(-1)

x = torch.randn(3, 5)
torch.testing.assert_close(torch.compile(function, options=inductor_options())(x), function(x))
print(counters["inductor"]["fxgraph_cache_hit"])
"""


def test_a_new_process_runs_what_inductor_has_cached():
    for hits in ("0", "1"):
        run = subprocess.run([sys.executable, "-c", _SCRIPT], capture_output=True, text=True)
        assert run.stdout.split() == [hits], run.stderr


def test_options():
    with pytest.raises(OptionError, match="but not 'freeze'"):
        inductor_options(freeze=True)
    with pytest.raises(OptionError, match="precision='quick' is not valid"):
        inductor_options(precision="quick")
