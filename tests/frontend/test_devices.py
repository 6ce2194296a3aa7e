"""Graphs for a device, traced on fake tensors and evaluated on the CPU, and what gets declined."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.passes.fake_tensor_prop import FakeTensorProp

from mfusion_backend import explain, fuse
from mfusion_backend.codegen.chips import ascend_chip, cuda_chip
from mfusion_backend.frontend.capture import capture
from mfusion_backend.frontend.importer import import_graph
from mfusion_backend.ir.evaluate import evaluate
from mfusion_backend.ir.graph import TensorType
from mfusion_backend.ir.host import is_on_host
from mfusion_backend.ir.parse import parse_graph
from mfusion_backend.ir.text import print_graph
from mfusion_backend.ir.verify import verify
from mfusion_backend.passes.canonicalize import canonicalize
from mfusion_backend.passes.cleanup import merge_duplicates, remove_dead
from mfusion_backend.passes.fold import fold_constants
from mfusion_backend.passes.host_scalars import split_host_scalars
from mfusion_backend.passes.legalize import declined_by
from mfusion_backend.torch_internals import unset_fake_temporarily

aten = torch.ops.aten
ASCEND, CUDA = ascend_chip("Ascend910B4"), cuda_chip(90, 132)


def simplified(graph):
    verify(graph)
    with unset_fake_temporarily():
        graph = remove_dead(merge_duplicates(canonicalize(fold_constants(graph))))
    graph = split_host_scalars(graph)
    verify(graph)
    return graph


def trace_aten(function, fakes):
    return make_fx(function)(*fakes)


def trace_as_written(function, fakes):
    """Keeps the ops that a build without CUDA would decompose."""
    module = torch.fx.symbolic_trace(function)
    FakeTensorProp(module, fakes[0].fake_mode).propagate_dont_convert_inputs(*fakes)
    return module


def on_cuda(function, *inputs, host=(), trace=trace_aten):
    """The graph for `inputs` moved to CUDA, but for those at the positions in `host`."""
    with torch._subclasses.FakeTensorMode():
        fakes = [
            torch.empty(x.shape, dtype=x.dtype, device="cpu" if position in host else "cuda")
            for position, x in enumerate(inputs)
        ]
        module = trace(function, fakes)
    return simplified(import_graph(module, "cuda"))


def run_for_npu(function, *inputs, chip=ASCEND, dynamic=False):
    """Compares with eager, mutated inputs included, and returns the graph."""
    graphs = []

    def compile_graph(module, role):
        declines = declined_by(chip)
        graphs.append(simplified(import_graph(module, declines=declines, numerics="npu")))
        return lambda values: evaluate(graphs[-1], values)

    def backend(module, examples):
        return capture(module, examples, compile_graph).function

    outcomes = []
    for run in (function, torch.compile(function, backend=backend, dynamic=dynamic)):
        copies = [x.clone() if isinstance(x, torch.Tensor) else x for x in inputs]
        outcomes.append((run(*copies), copies))
    torch.testing.assert_close(outcomes[1], outcomes[0])
    return graphs[-1]


def calls(graph):
    return {op.origin.aten: op.attrs["reason"] for op in graph.ops if op.name == "call"}


def device_dtypes(graph):
    """Of all that the device's kernels compute or take."""
    stores = [op for op in graph.ops if op.name in ("materialize", "update")]
    stack = [op.operands[-1] for op in stores if not is_on_host((*op.results, *op.operands)[0])]
    seen = set(stack)
    while stack:
        x = stack.pop()
        fresh = set(x.op.operands) - seen if x.is_computed else set()
        seen |= fresh
        stack += fresh
    return {x.dtype for x in seen}


def assert_bits(graph, inputs, *expected):
    assert not calls(graph)
    torch.testing.assert_close(evaluate(graph, inputs), list(expected), rtol=0, atol=0)


def test_cuda_keeps_scalars_in_fp32_beside_a_half_type():
    x, factor = torch.randn(500).bfloat16(), torch.tensor(0.3)

    def function(x, host, device):
        return x + 0.3, host * x, x * device, x > 0.3

    graph = on_cuda(function, x, factor, factor, host=[1])
    precise = ((x.float() + 0.3).bfloat16(), (x.float() * 0.3).bfloat16())
    assert_bits(graph, [x, factor, factor], *precise, x * factor.bfloat16(), x > 0.3)


def test_cuda_multiplies_by_the_reciprocal_of_a_host_scalar():
    x, divisor = torch.randn(500), torch.tensor(0.7, dtype=torch.float64)
    graph = on_cuda(lambda x, host: (x / 3, x / host, x / x.amax()), x, divisor, host=[1])
    assert_bits(graph, [x, divisor], x * (1 / 3), x * (1 / 0.7), x / x.amax())
    assert device_dtypes(graph) == {torch.float32}


def test_an_fp32_graph_for_a_device_has_no_fp64():
    def function(x):
        return x.cumsum(0).softmax(0) + torch.arange(0, 4, 0.5, device=x.device)

    x = torch.randn(8)
    graph = on_cuda(function, x)
    torch.testing.assert_close(evaluate(graph, [x]), [function(x)])
    assert device_dtypes(graph) == {torch.float32}
    assert torch.float64 not in device_dtypes(run_for_npu(function, x))


def test_dropout_on_a_device_is_the_library_s_draw():
    graph = on_cuda(lambda x: aten.native_dropout(x.sin(), 0.1, True), torch.randn(8))
    assert calls(graph) == {"aten.native_dropout": None}
    assert next(op for op in graph.ops if op.name == "call").attrs["effects"]


def test_a_device_normalizes_with_fp32_statistics():
    x, weight = torch.randn(64, 4).bfloat16(), torch.randn(4).bfloat16()

    def function(x, weight):
        return aten._native_batch_norm_legit.no_stats(x, weight, None, True, 0.1, 1e-5)

    _, *statistics = evaluate(on_cuda(function, x, weight), [x, weight])
    torch.testing.assert_close(statistics, list(function(x.float(), weight.float())[1:]))


def test_fused_rms_norm_and_its_gradient_are_lowered():
    x, weight, grad = torch.randn(3, 8), torch.randn(8), torch.randn(3, 8)
    rstd = (x.square().mean(-1, keepdim=True) + 1e-3).rsqrt()

    def function(x, weight, grad, rstd):
        y = aten._fused_rms_norm.default(x, [8], weight, 1e-3)[0]
        gradients = aten._fused_rms_norm_backward.default(grad, x, [8], rstd, weight, [True, True])
        return y, gradients[0], gradients[1]

    graph = on_cuda(function, x, weight, grad, rstd, trace=trace_as_written)
    y, pull_back = torch.func.vjp(lambda x, w: F.rms_norm(x, [8], w, 1e-3), x, weight)
    assert not calls(graph)
    torch.testing.assert_close(evaluate(graph, [x, weight, grad, rstd]), [y, *pull_back(grad)])


def test_a_step_count_is_updated_on_the_host():
    def function(x, step):
        later = step + 1
        return x * (1 - 0.9**later), aten.copy_(step, later)

    x, step = torch.randn(8), torch.tensor(2.0)
    graph = on_cuda(function, x, step, host=[1])
    scaled, _ = evaluate(graph, [x, step])
    torch.testing.assert_close((scaled, step), (x * (1 - 0.9**3), torch.tensor(3.0)))
    assert not calls(graph)
    (product,) = (op for op in graph.ops if op.name == "mul")
    assert product.operands[1].type == TensorType(torch.float32, (), (), on_host=True)
    assert product.operands[1].op.attrs["barrier"]
    text = print_graph(graph)
    assert "host(f32[]{})" in text
    assert print_graph(parse_graph(text)) == text


def test_a_copy_to_the_host_is_not_compiled():
    graph = on_cuda(lambda x: x.sum().cpu() + 1, torch.randn(8))
    assert calls(graph) == {"aten._to_copy": "it copies from the device to the host"}
    assert is_on_host(graph.outputs[0])


def test_a_dynamic_float_leaves_no_fp64_on_the_device():
    def function(x, eps):
        with fuse.by_register():
            return x * (x.square().mean(-1, keepdim=True) + eps * 2).rsqrt() / x.shape[0] ** 0.5

    graph = run_for_npu(function, torch.randn(3, 8), 1e-3, dynamic=True)
    assert not calls(graph)
    assert any(map(is_on_host, graph.inputs))
    assert torch.float64 not in device_dtypes(graph)
    assert all(op.origin.region is None for op in graph.ops if op.attrs.get("on_host"))


def test_fp64_tensors_stay_out_of_the_npu_s_kernels():
    def function(x, total):
        total.add_(x.sin())
        with fuse.by_register():
            copy = fuse.barrier(total.t()).clone()
        return copy.float().cos(), total[0], torch.tensor([1.0, 2.0], dtype=torch.float64)

    graph = run_for_npu(function, torch.randn(3, 3), torch.randn(3, 3).double())
    assert device_dtypes(graph) == {torch.float32}
    assert calls(graph)["aten.clone"] == "Ascend910B4 does not compute in torch.float64"
    assert not {"aten.sin", "aten.cos", "aten.t", "aten.select"} & set(calls(graph))


def add_rows(table, index, rows):
    return table.index_add(0, index, rows)


@pytest.mark.parametrize(
    ("function", "points", "options", "is_declined"),
    [
        (add_rows, 256, {}, False),
        (add_rows, 200, {"dynamic": True}, False),
        (add_rows, 257, {"chip": CUDA}, True),
        (add_rows, 257, {"dynamic": True}, True),
        (fuse.by_register()(add_rows), 257, {}, False),
    ],
)
def test_a_long_scatter_is_left_to_the_library(function, points, options, is_declined):
    inputs = torch.randn(5, 300), torch.randint(5, (points,)), torch.randn(points, 300)
    assert bool(calls(run_for_npu(function, *inputs, **options))) == is_declined


def test_integer_powers_compile_if_the_exponent_is_constant():
    x = torch.arange(-5, 5) * 10**6
    assert not calls(run_for_npu(lambda x: x**5, x))
    assert "aten.pow" in calls(run_for_npu(lambda x: 2 ** x.clamp(0, 9), x))


def test_without_auto_fuse_nothing_outside_a_region_needs_a_kernel():
    def function(x, count):
        count.add_(1)
        first, second = x.t().clone().unsafe_split(2)
        with fuse.by_register():
            y = first.sin() * second
        return y.t().exp(), first

    x, count, options = torch.randn(3, 4), torch.zeros(2), {"auto_fuse": False}
    report = explain(function, x, count.clone(), options=options)
    assert [kernel.ops[-2:] for kernel in report.kernels] == [["aten.sin", "aten.mul"]]
    assert not report.fallbacks
    compiled = torch.compile(function, backend="mfusion", options=options)
    torch.testing.assert_close(compiled(x, count), function(x, torch.zeros(2)))
    assert count.tolist() == [1, 1]
