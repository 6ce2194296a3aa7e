"""Tensors that share memory still share it after `save` and `load`."""

import pytest
import torch
from torch import nn

import mfusion_backend
from mfusion_backend import typing as mt
from tests.typed.programs import gradients, kernels_of

Row = mt.Tensor([4])


def save_and_load(function, path):
    function.save(path / "f.mfusion")
    return mfusion_backend.load(path / "f.mfusion")


class Cache(nn.Module):
    def __init__(self, create_view):
        super().__init__()
        self.register_buffer("cache", torch.arange(24.0).view(6, 4)[2:])
        self.register_buffer("view", create_view(self.cache))

    def forward(self, x: Row):
        self.view.add_(x.to(self.view.dtype))
        self.view[1] = 7
        return self.cache.sum(0) * 2


VIEWS = {
    "row": lambda cache: cache[1],
    "column": lambda cache: cache[:, 2],
    "transpose": lambda cache: cache.t(),
    "dtype": lambda cache: cache[1].view(torch.int32),
}


def assert_same_updates(loaded, reference):
    x = torch.tensor([1.0, 2.0, 3.0, 4.0])
    for _ in range(2):
        torch.testing.assert_close(loaded(x), reference(x))
    for name, expected in reference.state_dict().items():
        assert torch.equal(loaded.state_dict()[name], expected)


@pytest.mark.parametrize("create_view", VIEWS.values(), ids=VIEWS)
def test_an_update_of_a_view_reaches_its_base(create_view, tmp_path):
    loaded = save_and_load(mfusion_backend.compile(Cache(create_view)), tmp_path)
    reference = Cache(create_view)
    assert_same_updates(loaded, reference)
    assert_same_updates(save_and_load(loaded, tmp_path), reference)


def test_every_generator_updates_the_shared_storage(machine, tmp_path):
    compiled = mfusion_backend.compile(Cache(VIEWS["row"]), options=machine.options)
    loaded = save_and_load(compiled, tmp_path)
    assert_same_updates(loaded, Cache(VIEWS["row"]))
    assert kernels_of(loaded, torch.ones(4))


def test_an_exported_program_keeps_its_aliasing(tmp_path):
    program = torch.export.export(Cache(VIEWS["row"]), (torch.ones(4),))
    assert_same_updates(
        save_and_load(mfusion_backend.compile(program), tmp_path), Cache(VIEWS["row"])
    )


def test_tied_weights_train_together(tmp_path):
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.Parameter(torch.randn(4, 4))
            self.decoder = nn.Parameter(self.encoder.detach().t())

        def forward(self, x: Row):
            return (x @ self.encoder).tanh() @ self.decoder

    model, x = Tied(), torch.randn(4)
    loaded = save_and_load(mfusion_backend.compile(model, train=True), tmp_path)
    for function in (loaded, model):
        function(x).sum().backward()
        torch.optim.SGD(function.parameters(), lr=0.1).step()
    actual, expected = (gradients(f, x, held=list(f.parameters())) for f in (loaded, model))
    torch.testing.assert_close(actual, expected)


def test_a_small_view_does_not_save_its_whole_storage(tmp_path):
    shift = torch.arange(1e6)[-4:]

    def f(x: Row):
        return x + shift

    loaded = save_and_load(mfusion_backend.compile(f), tmp_path)
    assert torch.equal(loaded(torch.zeros(4)), shift)
    assert (tmp_path / "f.mfusion").stat().st_size < 100_000
