"""A call sees every change to the Python state that its trace read."""

import collections
import contextvars
import dataclasses
import functools
import gc
import sys
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import mfusion_backend
from mfusion_backend import typing as mt
from tests.support import assert_same
from tests.typed.programs import Pair, assert_native, gradients, kernels_of, python_calls

GLOBAL_SCALE = 2.0
GLOBAL_ACTIVATION = torch.sin
GLOBAL_SHIFT = torch.ones(4)
CONTEXT_SCALE = contextvars.ContextVar("CONTEXT_SCALE", default=1.0)


@dataclasses.dataclass(slots=True)
class SlotConfig:
    scale: float = 2.0


def scale_by_global(x):
    return x * GLOBAL_SCALE


def apply_global_activation(x):
    return GLOBAL_ACTIVATION(x)


def create_model():
    class Model(nn.Module):
        class_scale = 2.0

        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(4, 4))
            self.activation = torch.sin
            self._scale, self.scales, self.flags = 2.0, [2.0], {"a"}
            self.config = types.SimpleNamespace(nested={"scale": 2.0}, scale_1=2.0)
            self.slots, self.array = SlotConfig(), np.array([2.0])
            self.user_dict = collections.UserDict(scale=2.0)
            self.partial = functools.partial(torch.mul, other=2.0)

        def get_scale(self, default=2.0):
            return default * getattr(self, "optional_scale", 1.0)

        def forward(self, x: Pair):
            scale = self._scale * self.scales[-1] * self.config.nested["scale"] * len(self.flags)
            scale *= self.class_scale * self.slots.scale * float(self.array[0]) * self.get_scale()
            scale *= getattr(self.config, f"scale_{len(self.scales)}", 1.0)
            scale *= self.user_dict["scale"] * CONTEXT_SCALE.get()
            return scale_by_global(self.partial(self.activation(self.layers(x)))) * (scale / 512)

    return Model().requires_grad_(False)


def replace_dict(model, patch):
    model.__dict__ = {**vars(model), "_scale": 3.0}


def set_context_variable(model, patch):
    patch.setattr(sys.modules[__name__], "CONTEXT_SCALE", contextvars.ContextVar("", default=3.0))


CHANGES = {
    "submodule_list": lambda m, _: m.layers.append(nn.Tanh()),
    "function_attribute": lambda m, _: setattr(m, "activation", torch.cos),
    "private_attribute": lambda m, _: setattr(m, "_scale", 3.0),
    "list_item": lambda m, _: m.scales.__setitem__(0, 3.0),
    "set_item": lambda m, _: m.flags.add("b"),
    "nested_dict_item": lambda m, _: m.config.nested.update(scale=3.0),
    "computed_attribute_name": lambda m, _: setattr(m.config, "scale_1", 3.0),
    "new_attribute": lambda m, _: setattr(m, "optional_scale", 3.0),
    "class_attribute": lambda m, _: setattr(type(m), "class_scale", 3.0),
    "shadowed_method": lambda m, _: setattr(m, "get_scale", lambda: 3.0),
    "default_argument": lambda m, _: setattr(type(m).get_scale, "__defaults__", (3.0,)),
    "slot": lambda m, _: setattr(m.slots, "scale", 3.0),
    "array_element": lambda m, _: m.array.fill(3.0),
    "user_dict_item": lambda m, _: m.user_dict.update(scale=3.0),
    "partial_keyword": lambda m, _: m.partial.keywords.update(other=3.0),
    "forward_hook": lambda m, _: m.layers[0].register_forward_hook(lambda _, x, y: y * 3),
    "parametrization": lambda m, _: parametrize.register_parametrization(
        m.layers[0], "weight", nn.Tanh()
    ),
    "instance_dict": replace_dict,
    "context_variable": set_context_variable,
    "helper_global": lambda _, patch: patch.setitem(globals(), "GLOBAL_SCALE", 3.0),
    "library_function": lambda _, patch: patch.setattr(
        nn.functional, "linear", lambda x, *_: x * 3
    ),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_compiles_again(change, monkeypatch):
    model, x = create_model(), torch.randn(2, 4)
    compiled = mfusion_backend.compile(model)
    assert_native(compiled, model, x)
    original_result = model(x)
    change(model, monkeypatch)
    assert not torch.allclose(model(x), original_result)
    assert_same(compiled, model, x)
    assert_native(compiled, model, x)


def test_every_generator_follows_eval_and_a_rebound_closure_cell(machine):
    class Encoder(nn.Module):
        def __init__(self, scale):
            super().__init__()
            self.scale, self.weight = scale, nn.Parameter(torch.randn(4), requires_grad=False)

        def encode(self, x):
            return x * self.weight + (self.scale if self.training else 0)

    def encode(x: Pair):
        return model.encode(x)

    model, x = Encoder(2.0), torch.randn(2, 4)
    compiled = mfusion_backend.compile(encode, options=machine.options)
    model.eval()
    assert_same(compiled, encode, x)
    model = Encoder(3.0)
    assert_same(compiled, encode, x)
    assert len(kernels_of(compiled, x)) == 1
    assert list(compiled.state_dict()) == ["model.weight"]


def test_a_specialized_attribute_store_is_seen():
    """After many runs CPython writes inline attribute values without the generic dict code."""

    class Config:
        def __init__(self):
            self.scale = 2.0

    def set_scale(config, scale):
        config.scale = scale

    def f(x: Pair):
        return x * config.scale

    for index in range(1000):
        set_scale(Config(), index)
    config, x = Config(), torch.randn(2, 4)
    compiled = mfusion_backend.compile(f)
    for scale in (3.0, 2.0) * 50:
        set_scale(config, scale)
        assert torch.equal(compiled(x), x * scale)


def test_unread_state_and_replaced_tensors_keep_the_fast_path(monkeypatch):
    settings, holder = {"scale": 2.0, "step": 0}, types.SimpleNamespace(bias=1.0, step_count=0)

    def f(x: Pair):
        return x * settings["scale"] + holder.bias + GLOBAL_SHIFT

    compiled = mfusion_backend.compile(f)
    settings["step"] = holder.step_count = 1
    monkeypatch.setitem(globals(), "GLOBAL_SHIFT", torch.randn(4))
    assert_native(compiled, f, torch.randn(2, 4))


def test_an_earlier_state_and_an_equal_module_reuse_their_variants():
    def f(x: Pair):
        return model(x)

    def create_layers():
        return nn.Sequential(nn.Linear(4, 4), nn.Dropout()).requires_grad_(False)

    model, x, graphs = create_layers(), torch.randn(2, 4), []
    compiled = mfusion_backend.compile(f)
    compiled._source.compiler._observer = graphs.append
    for is_training in (False, True, False):
        model.train(is_training)
        assert_same(compiled, f, x)
    replaced_weight, model = weakref.ref(model[0].weight), create_layers()
    assert_same(compiled, f, x)
    assert len(graphs) == 1
    graphs.clear()
    gc.collect()
    assert replaced_weight() is None


def test_a_closure_behind_a_dispatch_table_and_a_tensor_attribute():
    scales, weight = [2.0], torch.ones(4)

    @functools.singledispatch
    def get_scale(value):
        return scales[0]

    def f(x: Pair):
        return x * weight * get_scale(0) * getattr(weight, "gain", 1.0)

    compiled, x = mfusion_backend.compile(f), torch.randn(2, 4)
    scales[0] = 3.0
    assert_same(compiled, f, x)
    weight.gain = 5.0
    assert_same(compiled, f, x)
    assert_native(compiled, f, x)


@torch.no_grad()
def test_frozen_weights_are_folded_again_only_after_a_write():
    linear, scale, total = nn.Linear(4, 4), nn.Parameter(torch.randn(4)), torch.zeros(4)

    def f(x: Pair):
        total.add_(x[0])
        return linear(x) * scale.exp()

    def is_folded_by_call():
        with python_calls() as names:
            result = compiled(x)
        torch.testing.assert_close(result, f(x))
        return "track_writes" in names

    compiled, x = mfusion_backend.compile(f, options={"freeze": True}), torch.randn(2, 4)
    assert is_folded_by_call()
    assert not is_folded_by_call()
    scale.data.add_(1)
    assert is_folded_by_call()
    assert not is_folded_by_call()


def test_a_global_module_hook_is_seen():
    model, x = create_model(), torch.randn(2, 4)
    compiled = mfusion_backend.compile(model)
    with nn.modules.module.register_module_forward_hook(lambda _, x, y: y * 2):
        assert_same(compiled, model, x)
    assert_same(compiled, model, x)


def test_state_that_only_the_backward_reads():
    scale = 2.0

    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x + 0)
        backward = staticmethod(lambda context, gradient: gradient * -scale)

    def f(x: Pair):
        return Reverse.apply(x)

    compiled, x = mfusion_backend.compile(f, train=True), torch.randn(2, 4, requires_grad=True)
    scale = 3.0
    torch.testing.assert_close(gradients(compiled, x), gradients(f, x))


def test_state_that_a_branch_of_cond_reads(monkeypatch):
    def f(x: Pair):
        return torch.cond(x.sum() > 0, apply_global_activation, torch.cos, (x,))

    compiled = mfusion_backend.compile(f)
    monkeypatch.setitem(globals(), "GLOBAL_ACTIVATION", torch.exp)
    assert_same(compiled, torch.exp, torch.ones(2, 4))


@pytest.mark.filterwarnings("ignore:`torch.nn.utils.weight_norm` is deprecated")
@torch.no_grad()
def test_attributes_that_pytorch_recomputes_are_restored():
    linear, recurrent = nn.utils.weight_norm(nn.Linear(4, 4)), nn.RNN(4, 4)

    def f(x: Pair):
        return recurrent(linear(x))[0]

    compiled = mfusion_backend.compile(f)
    assert type(linear.weight) is torch.Tensor
    linear.weight_g.mul_(2)
    assert_same(compiled, f, torch.randn(2, 4))


def test_a_garbage_collector_callback_is_no_side_effect(request):
    phases = []

    def allocate_cycles(x: mt.Tensor([3])):
        garbage = [[] for _ in range(50_000)]
        return x * len(garbage)

    gc.callbacks.append(lambda phase, _: phases.append(phase))
    request.addfinalizer(gc.callbacks.pop)
    assert mfusion_backend.compile(allocate_cycles)(torch.ones(3)).eq(50_000).all()
