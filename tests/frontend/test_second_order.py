import pytest
import torch

from tests.support import assert_compiled, compile_with_report


def project(x, weight):
    return (x @ weight.tanh()).exp()


def test_a_gradient_penalty_raises_for_a_weight_that_is_not_saved():
    x, weight = (torch.randn(4, 4, requires_grad=True) for _ in range(2))
    compiled, report = compile_with_report(project)
    y = compiled(x, weight)
    (gradient,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    (expected,) = torch.autograd.grad(project(x, weight).sum(), x)
    torch.testing.assert_close(gradient, expected)
    with pytest.raises(RuntimeError, match="double backward"):
        torch.autograd.grad(gradient.square().sum() + y.sum(), weight, retain_graph=True)
    assert not torch.autograd.grad(y.sum(), weight)[0].requires_grad
    assert_compiled(report)
