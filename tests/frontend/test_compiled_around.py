"""What kernels cannot compute runs in PyTorch, and the ops on either side are still generated."""

import pytest
import torch
from torch._higher_order_ops import while_loop
from torch.testing._internal.two_tensor import TwoTensor

from tests import machines
from tests.support import assert_same, compile_with_report


@torch.library.custom_op("mfusion_tests::sorted_pair", mutates_args=())
def sorted_pair(x: torch.Tensor, scale: float) -> tuple[torch.Tensor, torch.Tensor]:
    values, order = x.sort()
    return values * scale, order


@sorted_pair.register_fake
def _(x, scale):
    return torch.empty_like(x), torch.empty_like(x, dtype=torch.int64)


def _save(ctx, inputs, output):
    ctx.scale = inputs[1]
    ctx.save_for_backward(output[1])


def _unsort(ctx, grad, _):
    return grad.scatter(-1, ctx.saved_tensors[0], grad * ctx.scale), None


sorted_pair.register_autograd(_unsort, setup_context=_save)


@torch.library.custom_op("mfusion_tests::add_into", mutates_args=["target"])
def add_into(target: torch.Tensor, x: torch.Tensor) -> None:
    target.add_(x)


def between_kernels(middle):
    return lambda x, *others: middle(x.sin() * 2, *others).tanh() + 1


def assert_neighbours_generated(report, *left_to_pytorch):
    generated = {op for kernel in report.kernels for op in kernel.ops}
    called = {fallback.op for fallback in report.fallbacks}
    assert {"aten.sin", "aten.tanh"} <= generated - called, report
    assert set(left_to_pytorch) <= called, report


def mutates_a_view(y):
    earlier = y * 3
    add_into(y[1:3], earlier[:2])
    return y + earlier


def reads_a_count(y):
    count = (y > 0).sum().item()
    return y * y.new_ones(count).sum() + y[0, 0].item()


def complex_update(y):
    z = torch.complex(y, y.flip(0))
    torch.view_as_real(z).mul_(2)
    return z.conj().imag + z.real


def halves_until_small(y):
    steps, y = while_loop(
        lambda n, y: y.abs().max() > 0.1, lambda n, y: (n + 1, y / 2), (y[0, 0] * 0, y)
    )
    return y + steps


MIDDLES = {
    "custom op": (lambda y: torch.mul(*sorted_pair(y, 1.5)), "mfusion_tests.sorted_pair"),
    "mutating custom op": (mutates_a_view, "auto_functionalized_v2"),
    "complex": (lambda y: torch.fft.irfft(torch.fft.rfft(y) * 1j), "aten._fft_r2c"),
    "complex views": (complex_update, "aten.complex"),
    "nonzero": (lambda y: y + (y > 0).nonzero().sum(0)[1] / 50, "aten.nonzero"),
    "masked_select": (lambda y: y * y.masked_select(y > 0).exp().mean(), "aten.masked_select"),
    "item": (reads_a_count, "aten.new_ones"),
    "cond": (lambda y: torch.cond(y.sum() > 0, lambda a: a.cos(), lambda a: a * a, (y,)), "cond"),
    "while_loop": (halves_until_small, "while_loop"),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", MIDDLES)
def test_one_graph_holds_the_call_and_its_neighbours(name, dynamic):
    middle, called = MIDDLES[name]
    function = between_kernels(middle)
    compiled, report = compile_with_report(function, dynamic=dynamic)
    for shift in (1, -1):  # other counts, and the other branch
        assert_same(compiled, function, torch.randn(4, 6) + shift)
    assert_neighbours_generated(report, called)


def test_a_custom_op_updates_an_input_that_kernels_read_before_and_after():
    def function(x, state):
        before = state.sin()
        add_into(state, before * x)
        return state.tanh() + before

    compiled, report = compile_with_report(function)
    assert_same(compiled, function, torch.randn(4, 6), torch.randn(4, 6))
    assert_neighbours_generated(report, "auto_functionalized_v2")


@pytest.mark.parametrize("name", ["custom op", "complex", "masked_select", "cond"])
def test_gradients_pass_through_the_call(name):
    function = between_kernels(MIDDLES[name][0])
    compiled, report = compile_with_report(function)
    x = torch.randn(4, 6, requires_grad=True)
    torch.testing.assert_close(*(torch.autograd.grad(f(x).sum(), x) for f in (compiled, function)))
    assert "aten.tanh_backward" in {op for kernel in report.kernels for op in kernel.ops}


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
def test_a_sparse_operand(layout):
    """Dynamo leaves a function that holds one to eager, and compiles the functions it calls."""
    sparse = torch.randn(5, 4).relu().to_sparse(layout=layout)
    before, after = (lambda x: x.sin() * 2), (lambda x: x.tanh() + 1)

    def function(x):
        return after(torch.sparse.mm(sparse, before(x)))

    compiled, report = compile_with_report(function, fullgraph=False)
    x = torch.randn(4, 6)
    torch.testing.assert_close(compiled(x), function(x))
    assert_neighbours_generated(report)


def test_a_sparse_gradient():
    function = between_kernels(lambda y, table, ids: y * table(ids))
    compiled, report = compile_with_report(function)
    x, table, ids = torch.randn(4, 6), torch.nn.Embedding(9, 6, sparse=True), torch.arange(4) * 2
    got, want = (
        torch.autograd.grad(f(x, table, ids).sum(), table.weight) for f in (compiled, function)
    )
    torch.testing.assert_close(got, want)
    assert_neighbours_generated(report)


def test_a_wrapper_subclass_is_compiled_for_the_tensors_inside():
    function = between_kernels(lambda y: y.cumsum(1))
    compiled, report = compile_with_report(function)
    outcomes = []
    for run in (compiled, function):
        torch.manual_seed(0)
        x = TwoTensor(torch.randn(4, 6), torch.randn(4, 6)).requires_grad_()
        y = run(x)
        (grad,) = torch.autograd.grad(y.sum(), x)
        outcomes.append((y.a, y.b, grad.a, grad.b))
    torch.testing.assert_close(*outcomes)
    assert_neighbours_generated(report)
    assert not report.fallbacks


class ProductsAreSums(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        function = torch.Tensor.add if function is torch.Tensor.mul else function
        return super().__torch_function__(function, types, args, kwargs)


def test_a_subclass_keeps_its_type_and_its_overrides():
    function = between_kernels(lambda y: y.mul(y))
    compiled, report = compile_with_report(function)
    x = torch.randn(4, 6).as_subclass(ProductsAreSums)
    got, want = compiled(x), function(x)
    assert type(got) is ProductsAreSums
    torch.testing.assert_close(got.as_subclass(torch.Tensor), want.as_subclass(torch.Tensor))
    assert_neighbours_generated(report)


def test_a_jagged_tensor():
    function = between_kernels(lambda y: y)
    compiled, report = compile_with_report(function)
    x = torch.nested.nested_tensor([torch.randn(2, 6), torch.randn(5, 6)], layout=torch.jagged)
    torch.testing.assert_close(compiled(x).unbind(), function(x).unbind())
    assert_neighbours_generated(report)


def test_lazily_conjugated_and_negated_inputs():
    def function(z, negated):
        return z.real.sin() + (z.imag + negated).tanh()

    compiled, report = compile_with_report(function)
    z = torch.randn(4, 6, dtype=torch.complex64)
    for inputs in ((z, z.imag), (z.conj(), z.conj().imag)):
        torch.testing.assert_close(compiled(*inputs), function(*inputs))
    assert_neighbours_generated(report)


def test_ops_on_the_meta_device_beside_the_cpu():
    def function(x):
        y = x.sin()
        return y.to("meta").cos(), y.tanh()

    compiled, report = compile_with_report(function)
    assert_same(compiled, function, torch.randn(4, 6))
    assert_neighbours_generated(report, "aten.cos")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("cuda", "npu")]
)
def test_a_round_trip_from_a_device_to_the_cpu(name):
    device = machines.require_device(name)
    function = between_kernels(lambda y, on_cpu: (y.cpu().cos() * on_cpu).to(device) * on_cpu[0, 0])
    compiled, report = compile_with_report(function)
    x = torch.randn(4, 6)
    assert_same(compiled, function, x.to(device), x)
    assert_neighbours_generated(report, "aten.cos")
