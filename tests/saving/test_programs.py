"""A linked program as bytes."""

import math

import pytest
import torch

from mfusion_backend import backend
from mfusion_backend.saving.archive import ArtifactError
from mfusion_backend.saving.programs import dumps, loads


@pytest.fixture
def runners(monkeypatch):
    made = []

    def link(*args, original=backend.link, **kwargs):
        made.append(original(*args, **kwargs))
        return made[-1]

    monkeypatch.setattr(backend, "link", link)
    return made


def test_kernels_calls_constants_and_failures_come_back(runners):
    def f(x, index):
        scaled = x[index].masked_fill(x[index] > 1, -math.inf).exp() * torch.tensor([1.0, 2, 3])
        return torch.linalg.svdvals(scaled).cumsum(0), x.t()

    x, index = torch.randn(5, 3), torch.tensor([4, 0, 2, 2])
    expected = torch.compile(f, backend="mfusion", dynamic=False)(x, index)
    runner, _ = loads(dumps(runners[-1]))
    torch.testing.assert_close(runner(x, index), expected, rtol=0, atol=0)
    with pytest.raises(IndexError, match="out of bounds"):
        runner(x, index + 1)


def test_values_keep_their_types(runners):
    torch.compile(lambda x: x + 1, backend="mfusion")(torch.ones(2))
    numbers = (1, True, 1.0, -0.0, -math.inf, 2j, 1 << 70)
    others = ([(), None], {"a": slice(1, None)}, ..., torch.bfloat16, torch.device("cpu"), KeyError)
    assert repr(loads(dumps(runners[-1], (numbers, others)))[1]) == repr((numbers, others))
    with pytest.raises(ArtifactError, match="cannot be saved: it uses the Python object"):
        dumps(runners[-1], print)
