"""Forward-mode tangents, batched gradients and saved-tensor hooks around a compiled function."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

from tests.support import assert_compiled, compile_with_report

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script`")


def apply_layer(x, weight):
    return F.layer_norm(x * weight, x.shape[-1:]).sin()


def update_input(x, weight):
    return x.mul_(weight).cos()


@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.parametrize("function", [apply_layer, update_input])
def test_a_later_call_keeps_its_tangent(function, needs_gradient, machine):
    compiled, report = compile_with_report(function, fullgraph=False)
    x, tangent = torch.randn(2, 4, 6)
    weight = torch.randn(6, requires_grad=needs_gradient)
    compiled(x.clone(), weight)
    assert_compiled(report)
    with forward_ad.dual_level():
        duals = [
            forward_ad.unpack_dual(run(forward_ad.make_dual(x.clone(), tangent.clone()), weight))
            for run in (compiled, function)
        ]
    torch.testing.assert_close(*duals)


def test_a_dual_gradient_keeps_its_tangent(machine):
    def scale(x):
        return x.sin() * 2

    compiled, report = compile_with_report(scale)
    x, seed = torch.randn(5, requires_grad=True), torch.randn(2, 5)
    tangents = []
    for result in (compiled(x), scale(x)):
        with forward_ad.dual_level():
            (gradient,) = torch.autograd.grad(result, x, forward_ad.make_dual(*seed.clone()))
            tangents.append(forward_ad.unpack_dual(gradient).tangent)
    torch.testing.assert_close(*tangents)
    assert_compiled(report)


def test_batched_gradients(machine):
    compiled, report = compile_with_report(apply_layer)
    inputs = torch.randn(4, 6, requires_grad=True), torch.randn(6, requires_grad=True)
    seeds = torch.randn(3, 4, 6)
    gradients = [
        torch.autograd.grad(run(*inputs), inputs, seeds, is_grads_batched=True)
        for run in (compiled, apply_layer)
    ]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
    assert_compiled(report)


@pytest.mark.parametrize(
    "make_weight",
    [
        lambda: torch.randn(6).expand(4, 6),
        lambda: torch.randn(12).unfold(0, 6, 2),
        lambda: torch.randn(6, 4).t(),
    ],
    ids=["expanded", "unfolded", "transposed"],
)
def test_a_hook_may_change_the_strides_of_a_saved_tensor(make_weight, machine):
    compiled, report = compile_with_report(apply_layer)
    x, weight = torch.randn(4, 6, requires_grad=True), make_weight()
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda saved: saved):
        losses = [run(x, weight).sum() for run in (compiled, apply_layer)]
    gradients = [torch.autograd.grad(loss, x) for loss in losses]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
    assert_compiled(report)


def test_the_gradient_of_an_output_whose_windows_overlap(machine):
    def make_windows(x):
        return (x * 2).unfold(0, 4, 3)

    compiled, report = compile_with_report(make_windows)
    x, seed = torch.ones(11, requires_grad=True), torch.arange(12.0).view(3, 4)
    torch.testing.assert_close(
        *(torch.autograd.grad(f(x), x, seed) for f in (compiled, make_windows))
    )
    assert_compiled(report)
