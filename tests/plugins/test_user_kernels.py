"""Triton kernels run in the interpreter here, and Ascend C kernels on the host model."""

import importlib
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import mfusion_backend
from mfusion_backend import fuse, plugins
from mfusion_backend.backend import Compiler
from mfusion_backend.errors import PluginError
from mfusion_backend.options import Options
from mfusion_backend.runtime.ascendc import model
from mfusion_backend.runtime.triton.errors import has_triton
from mfusion_backend.tools.precompile import Collector
from tests.plugins.compiling import assert_same_gradients, compiled
from tests.plugins.examples import axpy
from tests.support import assert_same

EXAMPLES = Path(axpy.__file__).parent
AXPY = f"{EXAMPLES}/_triton_kernels.py:axpy"
needs_triton = pytest.mark.skipif(not has_triton(), reason="needs Triton")
each_language = pytest.mark.parametrize(
    "language", ["ascendc", pytest.param("triton", marks=needs_triton)]
)


def by_pattern(x, y):
    return y + x * 0.5


def by_facade(x, y):
    return axpy.axpy_op(x, y)


@fuse.by_register(name="triple", strict=True)
def triple(x, y):
    return y.neg().neg() + (x + x + x)  # reads y first


def by_decorator(x, y):
    return triple(y=y, x=x)


def by_block(x, y):
    with fuse.by_register("triple"):
        return x + x + x + y


def applied(outcomes):
    return [x.name for x in outcomes if x.kind == "kernel" and x.applied]


@each_language
@pytest.mark.parametrize("function", [by_pattern, by_facade, by_decorator, by_block])
def test_a_kernel_from_a_folder_takes_any_size(function, language):
    fast, outcomes = compiled(function, EXAMPLES, dynamic=True, kernel_generator=language)
    with model.counting() as launches:
        for shape in ((3, 700), (5, 9)):
            x, y = torch.randn(2, *shape).unbind()
            torch.testing.assert_close(fast(x, y), function(x, y))
    (name,) = applied(outcomes)
    assert name.endswith(language) and len(launches) == 2 * (language == "ascendc")


@each_language
def test_strides_gradients_and_a_float_that_varies(language):
    def function(x, y, scale):
        return triple(x, y) * scale + y

    fast, outcomes = compiled(function, EXAMPLES, dynamic=True, kernel_generator=language)
    x, y = (torch.randn(6, 5).t().requires_grad_() for _ in range(2))
    for scale in (0.5, 0.25):
        assert_same_gradients(fast, function, x, y, scale)
    assert fast(x, y, 0.5).stride() == x.stride()
    assert set(applied(outcomes)) == {f"region_in_{language}", f"in_{language}"}


@pytest.mark.parametrize("auto_fuse", [True, False])
def test_strides_stay_eagers(auto_fuse):
    fast, outcomes = compiled(by_pattern, EXAMPLES, kernel_generator="ascendc", auto_fuse=auto_fuse)
    assert_same(fast, by_pattern, *torch.randn(2, 3, 4, 5).permute(0, 2, 3, 1).unbind())
    assert applied(outcomes) == ["in_ascendc"]


def test_a_region_under_checkpointing():
    def function(x, y):
        return checkpoint(lambda x, y: triple(x, y).square(), x, y, use_reentrant=False)

    fast, outcomes = compiled(function, EXAMPLES, kernel_generator="ascendc")
    assert_same_gradients(fast, function, *(torch.randn(9, requires_grad=True) for _ in range(2)))
    assert applied(outcomes) == ["region_in_ascendc"]


@pytest.mark.parametrize("function", [by_pattern, by_facade, by_decorator])
def test_the_cpu_generator_compiles_as_usual(function):
    fast, outcomes = compiled(function, EXAMPLES)
    assert_same_gradients(fast, function, *(torch.randn(9, requires_grad=True) for _ in range(2)))
    assert not applied(outcomes) and any("cpu generator" in (x.reason or "") for x in outcomes)


def test_a_test_of_a_symbolic_size_holds_on_later_calls():
    @plugins.kernel("triple")
    def even_only(x, y, out):
        return axpy.in_ascendc(x, y, 3.0, out) if x.numel() % 2 == 0 else None

    fast, outcomes = compiled(by_block, even_only, dynamic=True, kernel_generator="ascendc")
    for n in (4, 6, 7):
        x, y = torch.randn(2, n).unbind()
        torch.testing.assert_close(fast(x, y), by_block(x, y))
    assert [x.applied for x in outcomes] == [True, False]


def test_a_block_gives_its_tensors_in_the_order_that_they_are_written():
    seen = []

    def function(x, weight, bias):
        with fuse.by_register("layer"):
            y = F.linear(x, weight, bias)
            total = y.sum()
        return total, y

    record = plugins.kernel("layer")(lambda *tensors: seen.extend(x.shape for x in tensors))
    with torch.device("meta"):
        inputs = torch.empty(2, 3), torch.empty(4, 3), torch.empty(4)
    mfusion_backend.explain(
        function, *inputs, options={"plugins": record, "kernel_generator": "ascendc"}
    )
    assert seen == [(2, 3), (4, 3), (4,), (2, 4), ()]


def test_a_precompiled_binary(tmp_path):
    (tmp_path / "axpy.so").write_bytes(built_for_the_model())
    binary = plugins.kernel("triple")(
        lambda x, y, out: plugins.ascendc(tmp_path / "axpy.so", out.numel(), 5.0)
    )
    x, y = torch.randn(2, 9).unbind()
    fast, _ = compiled(by_block, binary, kernel_generator="ascendc")
    torch.testing.assert_close(fast(x, y), 5 * x + y)


def test_precompile_collects_the_users_source():
    collector = Collector(Options(plugins=EXAMPLES, kernel_generator="ascendc"))
    torch.compile(by_facade, backend=collector)(torch.ones(3), torch.ones(3))
    assert [code.name for code in collector.codes.values()] == ["in_ascendc"]


def built_for_the_model():
    graphs = []
    compiler = Compiler(Options(plugins=EXAMPLES, kernel_generator="ascendc"), graphs.append)
    torch.compile(by_facade, backend=compiler)(torch.ones(3), torch.ones(3))
    (kernel,) = graphs[0].user_kernels
    return kernel.library.binary


@needs_triton
def test_a_jit_function_brings_what_it_refers_to():
    kernels = importlib.import_module("tests.plugins.examples._triton_kernels")
    launch = plugins.kernel("triple")(
        lambda x, y, out: plugins.triton(kernels.axpy, (2,), x, y, out, 9, 5, BLOCK=8)
    )
    x, y = torch.randn(2, 9).unbind()
    fast, _ = compiled(by_block, launch, kernel_generator="triton")
    torch.testing.assert_close(fast(x, y), 5 * x + y)


@pytest.mark.parametrize(
    ("launch", "message"),
    [
        (lambda x, out: None, r"is given 3 arguments"),
        (lambda x, y, out: x.size(5), "raised IndexError"),
        (lambda x, y, out: x + y, "returns a FakeTensor"),
        (lambda x, y, out: plugins.triton(AXPY, 1, x, y, out), "missing .* 'count'"),
        (lambda x, y, out: plugins.triton(AXPY, 1, x, y, x, 4, 1.0), "result 0 is not passed"),
        (lambda x, y, out: plugins.triton(AXPY, 1, x[1:], y, out, 4, 1.0), "no view or cast"),
        (lambda x, y, out: plugins.triton(AXPY, (1, 2), x, y, out, 4, 1.0), "one integer"),
        (lambda x, y, out: plugins.triton(AXPY, 1, x, y, out, [4], 1.0), "`count` is a list"),
        (lambda x, y, out: plugins.triton(AXPY + "z", 1), "it has scaled, axpy"),
        (lambda x, y, out: plugins.triton("absent.py:f", 1), "No such file"),
        (lambda x, y, out: plugins.triton(by_block, 1), "neither a plain @triton.jit"),
        (lambda x, y, out: plugins.ascendc("examples/axpy.asc", x), "numbers alone"),
        (lambda x, y, out: plugins.ascendc("compiling.py"), "could not build"),
        pytest.param(
            lambda x, y, out: plugins.triton(AXPY, 1, x, y, out, 99, 1.0),
            "OutOfBounds",
            marks=needs_triton,
        ),
    ],
)
def test_a_wrong_launch_is_named_with_its_line(launch, message):
    language = "ascendc" if "ascendc" in launch.__code__.co_names else "triton"
    fast, _ = compiled(by_block, plugins.kernel("triple")(launch), kernel_generator=language)
    with pytest.raises(PluginError, match=message) as caught:
        fast(torch.randn(4), torch.randn(4))
    assert f"{__file__}:{launch.__code__.co_firstlineno}" in str(caught.value)


def bound_to(name):
    return plugins.kernel(name)(lambda *tensors: None)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x: x.mul_(2).sin(), "updates an input in place"),
        (lambda x: (x.sin(), x[1:]), "gives a view of an input"),
        (lambda x: F.dropout(x), "has a side effect"),
        (lambda x: (x.sin(), torch._dynamo.graph_break(), x.cos()), "breaks the graph"),
    ],
)
def test_a_region_that_no_kernel_could_replace(body, message):
    region = fuse.by_register("odd")(body)
    with pytest.raises(PluginError, match=message):
        compiled(lambda x: region(x), bound_to("odd"), fullgraph=False)[0](torch.randn(4))


def test_a_region_that_never_occurs():
    class Model(torch.nn.Module):
        def forward(self, x):
            return by_block(x, x)

    fast = torch.compile(Model(), backend="mfusion", options={"plugins": bound_to("tripel")})
    with pytest.raises(PluginError, match='"tripel", which never occurs; the program has "triple"'):
        fast(torch.randn(4))


def test_a_region_may_occur_in_one_of_several_graphs():
    def function(x):
        x = x.sin()
        torch._dynamo.graph_break()
        x = by_block(x, x)
        torch._dynamo.graph_break()
        return x.cos()

    fast, outcomes = compiled(function, bound_to("triple"), fullgraph=False)
    torch.testing.assert_close(fast(x := torch.randn(4)), function(x))
    assert len(outcomes) == 1
