"""Declarations that the tests share, and a comparison that also sees which route a call took."""

import contextlib
import sys

import torch

from mfusion_backend import typing as mt
from tests.support import assert_same

N, M = mt.DimVar("N"), mt.DimVar("M")
T = mt.DTypeVar("T", "float32", "bfloat16")
Rows = mt.Tensor([N, 4])
Pair = mt.Tensor([2, 4])


def kernels_of(fast, *args, **kwargs):
    """The names of the generated kernels that one call launches."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        fast(*args, **kwargs)
    return [event.name for event in profile.events() if "fused" in event.name]


@contextlib.contextmanager
def python_calls():
    """Yields the names of the Python functions that are called within the block."""
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        yield names
    finally:
        sys.setprofile(None)
        names[:] = [name for name in names if name not in ("__exit__", "python_calls")]


def assert_native(fast, function, *args, **tolerance):
    """Agrees with eager, and ran no Python code: it neither compiled nor fell back."""

    def watched(*copies):
        with python_calls() as names:
            result = fast(*copies)
        assert not names, names
        return result

    assert_same(watched, function, *args, **tolerance)


def gradients(function, *args, held=()):
    """The results, the arguments afterwards, and the gradients of a weighted sum of the results."""
    leaves = [x.detach().clone().requires_grad_(x.requires_grad) for x in args]
    copies = [x.clone() for x in leaves]
    torch.manual_seed(1)
    results = function(*copies)
    results = results if isinstance(results, tuple) else (results,)
    tracked = [x for x in (*results, *copies) if x.requires_grad]
    loss = sum((x * torch.linspace(1, 2, x.numel()).view(x.shape)).sum() for x in tracked)
    sources = [x for x in (*leaves, *held) if x.requires_grad]
    flags = [x.requires_grad for x in (*results, *copies)]
    return results, copies, flags, torch.autograd.grad(loss, sources, allow_unused=True)
