"""Gradients of typed functions."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import mfusion_backend
from tests.typed.programs import Pair, Rows, gradients, kernels_of


def random(*shape):
    return torch.randn(shape, requires_grad=True)


def test_every_size():
    def f(x: Rows, w: Pair):
        return (x @ w.t()).tanh().softmax(-1)

    fast = mfusion_backend.compile(f, train=True)
    for rows in (0, 1, 5):
        args = random(rows, 4), random(2, 4)
        torch.testing.assert_close(gradients(fast, *args), gradients(f, *args))
    assert kernels_of(fast(*args).sum().backward)


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x + 0)
    backward = staticmethod(lambda context, gradient: gradient * 2)


def apart(x: Pair, y: Pair):
    return x.sin(), y.cos(), x.argmax()


def aliasing(x: Pair, y: Pair):
    z = x * y
    return x.t(), y, z[0], z[:, 1], x.detach()


def viewing(x: Pair, y: Pair):
    return x[1:].t()


def updating(x: Pair, y: Pair):
    return y.add_(x.exp())[1]


def custom(x: Pair, y: Pair):
    return checkpoint(lambda x: nn.functional.dropout(Doubled.apply(x)) * y, x, use_reentrant=False)


@pytest.mark.parametrize("function", [apart, aliasing, viewing, updating, custom])
def test_results_and_gradients_are_eagers(function):
    fast = mfusion_backend.compile(function, train=True)
    for y in (random(2, 4), torch.randn(2, 4)):
        args = random(2, 4), y
        torch.testing.assert_close(gradients(fast, *args), gradients(function, *args))


def test_an_unused_result_gives_no_gradient_and_a_second_derivative_is_refused():
    fast, x, y = mfusion_backend.compile(apart, train=True), random(2, 4), random(2, 4)
    fast(x, y)[0].sum().backward()
    assert y.grad is None
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(fast(x, y)[0].sum(), x, create_graph=True)


def test_no_gradient_is_dropped_without_train():
    fast, x, y = mfusion_backend.compile(apart), random(2, 4), torch.randn(2, 4)
    results = fast(x, y)
    torch.testing.assert_close(results, apart(x, y))
    with pytest.raises(RuntimeError, match=r"argument 'x' requires one.*train=True"):
        (results[0] + x).sum().backward()
    with pytest.raises(RuntimeError, match="train=True"):
        mfusion_backend.compile(updating)(x, y)
    with torch.autograd.forward_ad.dual_level():
        dual = fast(torch.autograd.forward_ad.make_dual(y, torch.ones(2, 4)), y)[0]
        torch.testing.assert_close(torch.autograd.forward_ad.unpack_dual(dual).tangent, y.cos())
