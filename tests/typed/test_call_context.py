"""Programs that depend on what the signature does not fix match eager or raise TraceError."""

import itertools
import numbers
import random
import time
from typing import Literal

import numpy as np
import pytest
import torch
from torch import nn

import mfusion_backend
from mfusion_backend import ArgumentError, TraceError
from mfusion_backend import typing as mt
from tests.support import assert_same
from tests.typed.programs import Pair, assert_native, gradients, kernels_of

Rows = mt.Tensor([mt.DimVar("N", min=2), 4])


def test_isinstance_sees_python_numbers(machine):
    def f(x: Rows, scale: float, shift: mt.DimVar("shift", min=2)):
        x = x * scale if isinstance(scale, float) and not isinstance(scale, int) else x
        return x + shift if isinstance(shift + x.shape[0], numbers.Integral) else x

    compiled, x = mfusion_backend.compile(f, options=machine.options), torch.randn(3, 4)
    assert_same(compiled, f, x, 2.5, 7)
    assert kernels_of(compiled, x, 2.5, 7)[-1].endswith("mul_add")
    assert_same(compiled, f, x, 2, 7)


def test_an_int_for_a_float_keeps_an_integer_dtype():
    def f(x: mt.Tensor([4], "int64"), scale: float):
        return x * scale

    assert_same(mfusion_backend.compile(f), f, torch.arange(4), 3)


WEIGHT = torch.ones(2, 4)


def compare_with_is(q: Pair, k: Pair):
    return q * 2 if q is k else q + k * 3


def compare_with_set(q: Pair, k: Pair):
    return q * len({q, k})


def compare_with_held(q: Pair, k: Pair):
    return q * WEIGHT if q is WEIGHT else q + k + WEIGHT


@pytest.mark.parametrize("function", [compare_with_is, compare_with_set, compare_with_held])
def test_tensor_identity_selects_a_variant(function):
    compiled, x = mfusion_backend.compile(function), torch.randn(2, 4)
    for arguments in [(x, x), (WEIGHT, x), (x, x.clone())]:
        torch.testing.assert_close(compiled(*arguments), function(*arguments))
        assert kernels_of(compiled, *arguments)


def read_derived_contiguity(x: Pair):
    return x * 2 if (x + 1).is_contiguous() else x * 3


def read_derived_stride(x: Pair):
    return x * x.exp().stride(0)


def update_reshaped(x: Pair):
    y = x * 2
    y.reshape(-1).add_(1)
    return y


def update_source_of_reshaped(x: Pair):
    y = x * 2
    flat = y.t().flatten()
    y.add_(1)
    return flat * 2


def draw_in_memory_order(x: Pair):
    return nn.functional.dropout(x + 1, 0.5)


@pytest.mark.parametrize(
    "function",
    [
        read_derived_contiguity,
        read_derived_stride,
        update_reshaped,
        update_source_of_reshaped,
        draw_in_memory_order,
    ],
)
def test_a_result_that_depends_on_the_callers_strides(function):
    compiled = mfusion_backend.compile(function)
    assert_same(compiled, function, torch.randn(2, 4))
    assert kernels_of(compiled, torch.randn(2, 4))
    assert_same(compiled, function, torch.randn(4, 2).t())


def test_results_alias_each_other_only_if_they_do_in_eager():
    def f(x: Pair):
        y = x * 2
        return y, y.reshape(-1)

    y, flat = mfusion_backend.compile(f)(torch.ones(4, 2).t())
    y.zero_()
    assert flat.tolist() == [2.0] * 8


def test_reshape_and_contiguous_alone_keep_the_compiled_path():
    def f(x: Pair):
        return nn.functional.dropout((x * 2).t().contiguous().reshape(-1) + 1, training=False)

    assert_native(mfusion_backend.compile(f), f, torch.randn(4, 2).t())


def test_as_strided_counts_its_offset_from_the_storage():
    def f(x: Pair):
        return x.as_strided((2,), (1,), 1) * 2

    x = torch.randn(3, 4)[1:]
    torch.testing.assert_close(mfusion_backend.compile(f)(x), f(x))


def read_grad_mode(x: Pair):
    return x * 2 if torch.is_grad_enabled() else x * 3


def read_requires_grad(x: Pair):
    return x * 2 if x.requires_grad else x * 3


def read_derived_requires_grad(x: Pair):
    return x * 2 if x.sin().requires_grad else x * 3


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize(
    "function", [read_grad_mode, read_requires_grad, read_derived_requires_grad]
)
def test_grad_mode_and_requires_grad_select_a_variant(function, train):
    compiled = mfusion_backend.compile(function, train=train)
    for grad_enabled, requires_grad in itertools.product((False, True), repeat=2):
        x = torch.randn(2, 4, requires_grad=requires_grad)
        with torch.set_grad_enabled(grad_enabled):
            torch.testing.assert_close(compiled(x), function(x))
            runs_in_eager = grad_enabled and requires_grad and not train
            assert kernels_of(compiled, x) or (runs_in_eager and function is not read_grad_mode)


def test_an_artifact_keeps_the_conditions_on_its_call(tmp_path):
    def f(q: Pair, k: Pair):
        return read_grad_mode(compare_with_is(q, k))

    mfusion_backend.compile(f).save(tmp_path / "f.mfusion")
    loaded, (q, k) = mfusion_backend.load(tmp_path / "f.mfusion"), torch.randn(2, 2, 4)
    for grad_enabled in (False, True):
        with torch.set_grad_enabled(grad_enabled):
            assert_same(loaded, f, q, k)
    with pytest.raises(ArgumentError, match="the same tensor for argument 'q' and argument 'k'"):
        loaded(q, q)


def test_the_callers_autocast_selects_a_variant():
    def f(x: Pair, w: Pair):
        return (x @ w.t()).relu() * (2 if torch.is_autocast_enabled("cpu") else 3)

    compiled = mfusion_backend.compile(f, train=True)
    x, w = torch.randint(-4, 5, (2, 2, 4)).float()
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(compiled, f, x, w)
        assert_native(compiled, f, x, w)
        torch.testing.assert_close(gradients(compiled, x.requires_grad_(), w), gradients(f, x, w))
    assert_same(compiled, f, x.detach(), w)


def test_the_default_dtype_selects_a_variant():
    def f(x: Pair):
        return x + torch.ones(4)

    compiled = mfusion_backend.compile(f)
    torch.set_default_dtype(torch.float64)
    try:
        assert_same(compiled, f, torch.randn(2, 4, dtype=torch.float32))
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_type_and_the_key_order_of_a_container():
    def f(pair: tuple[Pair, Pair], parts: {"a": Pair, "b": Pair}):
        return torch.cat(list(parts.values())) * pair[isinstance(pair, list)].sum()

    compiled, (a, b) = mfusion_backend.compile(f), torch.randn(2, 2, 4)
    assert kernels_of(compiled, (a, b), {"a": a, "b": b})
    for arguments in [([a, b], {"a": a, "b": b}), ((a, b), {"b": b, "a": a})]:
        torch.testing.assert_close(compiled(*arguments), f(*arguments))


class Stateful(nn.Module):
    def __init__(self, action):
        super().__init__()
        self.action, self._step, self.history, self.cache = action, 0, [], None
        self.weight, self.counter = nn.Parameter(torch.ones(4)), itertools.count()
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, x: Pair, scale: float):
        result = self.action(self, x, scale)
        return x * (1 if result is None else result)


def increment_step(model, x, scale):
    model._step += 1


def assign_data(model, x, scale):
    model.mean.data = x[0] * 2


def cache_tensor(model, x, scale):
    if model.cache is None:
        model.cache = x * 2


def branch_on_first_call(model, x, scale):
    is_first, model.cache = model.cache is None, True
    return 2 if is_first else 3


def catch_trace_error(model, x, scale):
    try:
        return float(x.sum() > 0)
    except RuntimeError:
        return 2


def match_number(model, x, scale):
    match scale:
        case float():
            return scale


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (increment_step, "assigns to the module's attribute _step"),
        (cache_tensor, "assigns to the module's attribute cache"),
        (branch_on_first_call, "assigns to the module's attribute cache"),
        (lambda m, x, _: m.history.append(1), "modifies history"),
        (assign_data, r"assignment to `\.data`"),
        (lambda m, x, _: m.weight.grad, r"`\.grad` of a tensor"),
        (lambda m, x, _: x.requires_grad_(), "`requires_grad_` modifies"),
        (lambda m, x, _: torch.manual_seed(7), "`manual_seed` accesses the state"),
        (lambda m, x, _: 1 + (random.random() < 0), "`random` uses a random generator"),
        (lambda m, x, _: np.random.rand(), "`rand` uses a random generator"),
        (lambda m, x, _: next(m.counter) // 10, "`next` advances an iterator"),
        (lambda m, x, _: time.perf_counter(), "different ops or constants in two runs"),
        (lambda m, x, _: torch.set_grad_enabled(True) and None, "changes PyTorch's grad mode"),
        (lambda m, x, _: torch.is_inference_mode_enabled(), "differs between calls"),
        (lambda m, x, scale: type(scale) is float, "`type` of a symbolic number"),
        (lambda m, x, _: type(x) is torch.Tensor, "`type` of a tensor"),
        (match_number, "class pattern"),
        (catch_trace_error, "needs the value of a tensor"),
    ],
)
def test_an_untraceable_action_raises_and_leaves_the_state_unchanged(action, message):
    model = Stateful(action)
    with pytest.raises(TraceError, match=message):
        mfusion_backend.compile(model)
    assert (model._step, model.history, model.cache, next(model.counter)) == (0, [], None, 0)
    assert type(model.weight) is nn.Parameter


def test_a_modified_argument_and_a_formatted_size_raise():
    def swap(items: [Pair, Pair]):
        items.reverse()
        return items[0] + 1

    def describe(x: Rows):
        return x + 1, f"{x.shape[0]} rows"

    with pytest.raises(TraceError, match="modifies a list argument"):
        mfusion_backend.compile(swap)
    with pytest.raises(TraceError, match="formatted from a symbolic number"):
        mfusion_backend.compile(describe)


@torch.no_grad()
def test_an_initialization_and_an_update_through_data_compile():
    def initialize(model, x, scale):
        model.cache = model.cache or 2.0
        model.mean.data.add_(x[0])
        return model.cache * model.mean * isinstance(model.weight, nn.Parameter)

    model, reference, x = Stateful(initialize), Stateful(initialize), torch.randn(2, 4)
    compiled = mfusion_backend.compile(model)
    for _ in range(2):
        assert_native(compiled, reference, x, 1.0)
    assert model.cache == 2.0


def test_an_assignment_that_differs_between_variants_raises():
    state = {}

    def f(x: Pair, mode: Literal["a", "b"]):
        state["mode"] = mode
        return x + 1

    with pytest.raises(TraceError, match=r"modifies state\['mode'\]"):
        mfusion_backend.compile(f)


TRANSFORMS = {
    "grad": lambda f, x: torch.func.grad(lambda x: f(x).sum())(x),
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x.cos(),)),
    "vmap": lambda f, x: torch.func.vmap(f)(torch.stack([x, x * 2])),
    "functionalize": lambda f, x: torch.func.functionalize(f)(x),
    "grad_of_another_tensor": lambda f, x: torch.func.grad(lambda y: (f(x) * y).sum())(x),
    "vmap_of_another_tensor": lambda f, x: torch.func.vmap(lambda y: f(x) * y)(x[:, 0]),
}


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_a_function_transform_matches_eager(transform):
    def f(x: Pair):
        return (x.sin() * x).sort().values * 2

    x = torch.randn(2, 4)
    torch.testing.assert_close(transform(mfusion_backend.compile(f), x), transform(f, x))


def test_a_transform_of_the_weights_matches_eager():
    class Caller(nn.Module):
        def forward(self, function, x):
            return function(x).sum()

    def f(x: Pair):
        return caller.linear(x).tanh()

    def compute_gradients(function):
        def compute_loss(weights):
            return torch.func.functional_call(caller, weights, (function, x))

        return torch.func.grad(compute_loss)(dict(caller.named_parameters()))

    caller, x = Caller(), torch.randn(2, 4)
    caller.linear = nn.Linear(4, 4)
    torch.testing.assert_close(compute_gradients(mfusion_backend.compile(f)), compute_gradients(f))
