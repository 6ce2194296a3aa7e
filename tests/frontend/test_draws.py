"""A draw is one library call, and a backward graph uses the numbers that its forward drew."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from mfusion_backend.torch_internals import functorch_config
from tests.support import assert_no_fallbacks, assert_same, check, compile_with_report
from tests.test_gradients import with_gradients

DRAWS = {
    "bernoulli_": lambda x: x.bernoulli_(0.3),
    "cauchy_": lambda x: x.cauchy_(1, 2),
    "exponential_": lambda x: x.exponential_(2),
    "geometric_": lambda x: x.geometric_(0.3),
    "log_normal_": lambda x: x.log_normal_(std=0.5),
    "normal_": lambda x: x.normal_(1, 2),
    "uniform_": lambda x: x.uniform_(-1, 1),
    "bernoulli_ with a tensor": lambda x: x.bernoulli_(x.sigmoid()),
    "alpha_dropout": lambda x: F.alpha_dropout(x, 0.3, training=True),
    "bernoulli": lambda x: torch.bernoulli(x, 0.3),
    "rand_like": lambda x: torch.rand_like(x, dtype=torch.float16),
    "randint_like": lambda x: torch.randint_like(x, 2, 9),
    "randn_like": torch.randn_like,
    "dropout in place": lambda x: F.dropout(x, 0.5, inplace=True),
}


@pytest.mark.parametrize("name", DRAWS)
@pytest.mark.parametrize(
    "view", [lambda x: x, torch.t, lambda x: x[:, ::2]], ids=["dense", "transposed", "strided"]
)
def test_a_draw_is_one_library_call_with_eagers_numbers(name, view):
    def function(x):
        y = x + 1
        return DRAWS[name](view(y)) * 2, y

    report = check(function, torch.randn(6, 10))
    assert len(report.library_calls) == 1


def test_an_in_place_draw_is_one_library_call_on_each_generator(machine):
    report = check(lambda x: x * torch.empty_like(x).exponential_(), torch.randn(4, 9), kernels=1)
    assert report.library_calls == ["aten.exponential"]


RANDOM_FUNCTIONS = {
    "dropout": lambda x: F.dropout(x, 0.5),
    "rand_like": lambda x: x * torch.rand_like(x),
    "exponential_": lambda x: x * torch.empty_like(x).exponential_(),
    "two equal draws": lambda x: x * torch.randn_like(x) * torch.randn_like(x),
}
PARTITIONER_SETTINGS = {
    "default": {},
    "no memory": {"activation_memory_budget": 0.0},
    "little memory": {"activation_memory_budget": 0.1},
    "aggressive": {"aggressive_recomputation": True},
}


def check_gradients(function, *args, **options):
    compiled, report = compile_with_report(function, **options)
    assert_same(with_gradients(compiled), with_gradients(function), *args, rtol=1e-4, atol=1e-4)
    assert_no_fallbacks(report)
    assert report.kernels


@pytest.mark.parametrize("name", RANDOM_FUNCTIONS)
@pytest.mark.parametrize("settings", PARTITIONER_SETTINGS)
def test_no_partitioner_setting_draws_other_numbers(name, settings):
    def function(x, weight):
        return (RANDOM_FUNCTIONS[name]((x @ weight).tanh()) @ weight).sin()

    with functorch_config.patch(PARTITIONER_SETTINGS[settings]):
        check_gradients(function, *(torch.randn(n, 8, requires_grad=True) for n in (60, 8)))


def test_dropout_with_no_memory_budget_on_each_generator(machine):
    with functorch_config.patch(activation_memory_budget=0.0):
        check_gradients(lambda x: F.dropout(x.tanh()).sin(), torch.randn(6, 8, requires_grad=True))


@pytest.mark.parametrize("settings", PARTITIONER_SETTINGS)
def test_no_partitioner_setting_recomputes_from_an_updated_input(settings):
    def function(x, counter):
        y = (F.dropout(x.tanh()) * counter.cos()).sin()
        counter.add_(1)
        return y

    with functorch_config.patch(PARTITIONER_SETTINGS[settings]):
        check_gradients(function, torch.randn(6, 8, requires_grad=True), torch.randn(6, 8))


@pytest.mark.parametrize("name", ["dropout", "rand_like"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_checkpointed_draw_is_replayed_between_kernels(name, dynamic, machine):
    def function(x):
        return checkpoint(lambda x: RANDOM_FUNCTIONS[name](x).sin(), x, use_reentrant=False)

    check_gradients(function, torch.randn(4, 6, requires_grad=True), dynamic=dynamic)
