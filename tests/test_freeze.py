"""`freeze=True`."""

import gc
import weakref

import pytest
import torch
from torch import nn

from mfusion_backend import explain
from mfusion_backend.frontend import freezing
from tests.support import assert_compiled, assert_same, compile_with_report


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


@pytest.fixture
def folded(monkeypatch):
    """Weak references to the further inputs of the latest call."""
    found, original = [], freezing.Folded.get_arguments

    def spy(self, inputs):
        arguments = original(self, inputs)
        found[:] = map(weakref.ref, arguments[len(inputs) :])
        return arguments

    monkeypatch.setattr(freezing.Folded, "get_arguments", spy)
    return found


class Layer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.weight = nn.Parameter(torch.randn(96, 80))
        self.register_buffer("count", torch.zeros(80))

    def forward(self, x):
        return self.function(self, x)


def scaled(self, x):
    return x * self.weight.softmax(0).sqrt()


def ops_of(report):
    return " ".join([op for kernel in report.kernels for op in kernel.ops] + report.library_calls)


def test_arithmetic_on_weights_is_done_once(machine, folded):
    layer = Layer(scaled)
    compiled, report = compile_with_report(layer, freeze=True)
    assert_same(compiled, layer, torch.randn(96, 80))
    first = folded[0]()
    assert_same(compiled, layer, torch.randn(96, 80))
    assert folded[0]() is first
    assert ops_of(report) == "aten.mul"


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("is_linear", [False, True])
def test_batch_norm_is_folded(is_linear, bias):
    layer = nn.Linear(4, 6, bias) if is_linear else nn.Conv2d(4, 6, 3, groups=2, bias=bias)
    norm = (nn.BatchNorm1d if is_linear else nn.BatchNorm2d)(6, affine=bias)
    for tensor in (*norm.parameters(), norm.running_mean, norm.running_var):
        tensor.uniform_(0.5, 2)
    model = nn.Sequential(layer, norm, nn.ReLU()).eval()
    compiled, report = compile_with_report(model, freeze=True, dynamic=bias)
    assert_same(compiled, model, torch.randn((5, 4) if is_linear else (2, 4, 7, 7)))
    assert_compiled(report)
    assert "batch_norm" not in ops_of(report)


def test_only_a_weight_that_lies_otherwise_is_copied(folded):
    layer = Layer(lambda self, x: (x @ self.weight + 2 * x @ self.weight) @ self.weight.t())
    compiled, _ = compile_with_report(layer, freeze=True)
    assert_same(compiled, layer, torch.randn(3, 96), rtol=1e-4, atol=1e-2)
    assert [x().stride() for x in folded] == [(1, 96)]


def test_instances_share_kernels_but_not_weights(folded):
    compiled, report = compile_with_report(lambda layer, x: layer(x), freeze=True)
    layers, x = [Layer(scaled) for _ in range(12)], torch.randn(96, 80)
    for layer in layers * 2:
        torch.testing.assert_close(compiled(layer, x), layer(x))
    assert_compiled(report, 1)
    del layers, layer
    gc.collect()
    assert folded[0]() is None


@pytest.mark.parametrize("freeze", [False, True])
def test_a_loaded_state_takes_effect(freeze):
    layer, x = Layer(scaled), torch.randn(96, 80)
    compiled, _ = compile_with_report(layer, freeze=freeze)
    compiled(x)
    layer.load_state_dict(Layer(scaled).state_dict())
    assert_same(compiled, layer, x)


def step_fused_optimizer(model, x):
    with torch.enable_grad():
        model(x).square().sum().backward()
    torch.optim.AdamW(model.parameters(), lr=0.1, fused=True).step()


def load_shifted_state(model, x):
    model.load_state_dict({name: value + 1 for name, value in model.state_dict().items()})


def update_in_a_compiled_graph(model, x):
    torch.compile(lambda weight: weight.mul_(2), backend="mfusion")(model[0].weight.data)


UPDATES = {
    "fused optimizer": step_fused_optimizer,
    "statistics": lambda model, x: (model.train()(x * 5 + 3), model.eval()),
    "vector": lambda model, x: nn.utils.vector_to_parameters(torch.randn(120), model.parameters()),
    "one element of data": lambda model, x: model[0].weight.data[1, 2, 0, 1].add_(9),
    "compiled": update_in_a_compiled_graph,
    "inference mode": load_shifted_state,
}


@pytest.mark.parametrize("name", UPDATES)
def test_each_kind_of_update_reaches_all_frozen_graphs(name, machine):
    with torch.inference_mode(name == "inference mode"), torch.no_grad():
        model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU()).eval()
        compiled, report = compile_with_report(model, freeze=True, dynamic=False)
        inputs = [torch.randn(batch_size, 3, 5, 5) for batch_size in (2, 3)]
        for _ in range(2):
            for x in inputs:
                torch.testing.assert_close(compiled(x), model(x), rtol=1e-4, atol=1e-4)
            UPDATES[name](model, inputs[0])
    assert_compiled(report)
    assert machine.name.startswith("npu") or "batch_norm" not in ops_of(report)


def test_reading_a_weight_is_no_update(folded):
    def step(self, x):
        self.count += 1
        return x * self.weight.exp() + x.sin() * self.weight

    layer = Layer(step)
    compiled, _ = compile_with_report(layer, freeze=True, dynamic=False)
    inputs = [torch.randn(batch_size, 96, 80) for batch_size in (2, 3)]
    for x in (*inputs, inputs[0]):  # compiling may ask for a mutable pointer
        compiled(x)
    first = folded[0]()
    for x in (*inputs, inputs[0]):
        torch.testing.assert_close(compiled(x), layer(x))
    assert folded[0]() is first


@pytest.mark.parametrize("is_shared_at_first", [False, True])
def test_a_weight_that_numpy_can_write_stays_current(is_shared_at_first):
    layer, x = Layer(scaled), torch.randn(96, 80)
    compiled, _ = compile_with_report(layer, freeze=True)
    if not is_shared_at_first:
        compiled(x)
    array = layer.weight.detach().numpy()
    with pytest.warns(UserWarning, match="cannot detect updates"):
        compiled(x)
        array[0] += 1
        assert_same(compiled, layer, x)


@pytest.mark.filterwarnings("error:freeze=True")
def test_weights_in_a_mapped_checkpoint_are_frozen_and_tracked(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    layer, x, path = Layer(scaled), torch.randn(96, 80), tmp_path / "weights.safetensors"
    safetensors.save_file(layer.state_dict(), path)
    layer.load_state_dict(safetensors.load_file(path), assign=True)
    assert not layer.weight.untyped_storage().resizable()
    compiled, report = compile_with_report(layer, freeze=True)
    for _ in range(2):
        assert_same(compiled, layer, x)
        layer.weight.data[0].add_(1)
    assert ops_of(report) == "aten.mul"


def test_what_is_returned_updated_or_drawn_is_not_frozen():
    def step(self, x):
        self.count += 1
        return x + self.count * 2, self.weight.exp().sin().t(), torch.rand_like(self.weight)

    layer = Layer(step)
    compiled, report = compile_with_report(layer, freeze=True)
    first = compiled(torch.zeros(80))
    first[1].zero_()
    second = compiled(torch.zeros(80))
    assert second[0].eq(4).all() and not torch.equal(first[2], second[2])
    torch.testing.assert_close(second[1], layer.weight.exp().sin().t())
    assert "exp" not in ops_of(report)


def test_training_is_left_alone():
    layer, x = Layer(scaled), torch.randn(96, 80)
    compiled, _ = compile_with_report(layer, freeze=True)
    with torch.enable_grad():
        gradients = [torch.autograd.grad(f(x).sum(), layer.weight) for f in (compiled, layer)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("generator", ["cpu", "triton", "ascendc"])
def test_each_generator_freezes(generator):
    with torch.device("meta"):
        layer, x = Layer(scaled), torch.randn(96, 80)
    report = explain(layer, x, options={"freeze": True, "kernel_generator": generator})
    assert ops_of(report) == "aten.mul"
