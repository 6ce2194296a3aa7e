"""Compiled optimizer steps, and the `_foreach_` ops that they are made of."""

import functools

import pytest
import torch

from tests.support import assert_compiled, check, compile_with_report

OPTIMIZERS = {
    "sgd": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.01),
    "adamw": functools.partial(torch.optim.AdamW, lr=0.01),
}


def check_steps(make_optimizer, shapes, launches, *, before_step=lambda parameters: None):
    """Three steps follow eager's, and leave each parameter in its own memory."""
    initial = [torch.randn(shape) for shape in shapes]
    gradients = [[torch.randn(shape) for shape in shapes] for _ in range(4)]
    outcomes = []
    for is_compiled in (False, True):
        parameters = [torch.nn.Parameter(x.clone()) for x in initial]
        addresses, optimizer = [x.data_ptr() for x in parameters], make_optimizer(parameters)

        def update(optimizer=optimizer, parameters=parameters):
            before_step(parameters)
            optimizer.step()

        compiled, report = compile_with_report(update, fullgraph=False)
        for number, fresh in enumerate(gradients):
            for parameter, gradient in zip(parameters, fresh, strict=True):
                parameter.grad = gradient.clone()
            (compiled if is_compiled and number else update)()  # the first makes the state
        assert addresses == [x.data_ptr() for x in parameters]
        outcomes.append((parameters, optimizer.state_dict()["state"]))
    torch.testing.assert_close(*outcomes, check_device=False)
    assert_compiled(report)
    assert not report.library_calls
    assert len(report.kernels) <= launches, report


def shapes_of(count):
    return [(3 + n % 5, 7) if n % 3 else (5 + n,) for n in range(count)]


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize(("name", "launches"), [("sgd", 1), ("adamw", 3)])
def test_a_step_is_a_few_launches(name, launches, foreach):
    check_steps(functools.partial(OPTIMIZERS[name], foreach=foreach), shapes_of(12), launches)


def test_a_step_on_each_generator(machine):
    check_steps(functools.partial(OPTIMIZERS["adamw"], foreach=True), shapes_of(3), 3)


@pytest.mark.exhaustive
@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize(("name", "launches"), [("sgd", 2), ("adamw", 11)])
def test_160_parameters(name, launches, foreach):
    check_steps(functools.partial(OPTIMIZERS[name], foreach=foreach), shapes_of(160), launches)


def test_clipping_joins_the_step():
    clip = functools.partial(torch.nn.utils.clip_grad_norm_, max_norm=1.0, foreach=True)
    check_steps(OPTIMIZERS["sgd"], shapes_of(6), 3, before_step=clip)


def test_each_form_of_foreach_op():
    def spelled(a, b, scale):
        both, other = [a, b], [a.exp(), b.exp()]
        return (
            torch._foreach_add(both, other, alpha=2),
            torch._foreach_sub(both, [1, 2.5]),
            torch._foreach_mul(both, scale),
            torch._foreach_maximum(both, 0.5),
            torch._foreach_minimum(both, other),
            torch._foreach_clamp_max(both, [0.1, 0.2]),
            torch._foreach_addcdiv(both, both, other, [0.5, 3]),
            torch._foreach_addcmul(both, both, other, 2),
            torch._foreach_lerp(both, other, [0.25, 0.75]),
            torch._foreach_pow(2, both),
            torch._foreach_pow(other, 1.5),
            torch._foreach_sigmoid(both),
            torch._foreach_norm(both, 1),
            torch._foreach_norm(both),
        )

    check(spelled, torch.randn(6), torch.randn(4, 3), torch.tensor(3.0))
