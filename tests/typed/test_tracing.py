"""All that a trace assumes either holds for a call, or that call does not use the trace."""

import collections
import dataclasses

import pytest
import torch
from torch import nn

import mfusion_backend
from mfusion_backend import FusionError, TraceError, fuse, plugins
from mfusion_backend import typing as mt
from tests.support import assert_same
from tests.typed.programs import M, N, Pair, Rows, assert_native, kernels_of


def sliced(x: Rows):
    return x[:3].sum(0) + x[1:].sum(0)


def squeezed(x: Rows):
    return x.squeeze(0) + 1


def branching(x: Rows):
    return x.view(-1, 8) + 1 if x.shape[0] % 2 == 0 and x.shape[0] > 4 else x - 1


@pytest.mark.parametrize("function", [sliced, squeezed, branching])
def test_guards_on_a_size_become_variants(function):
    fast = mfusion_backend.compile(function)
    for rows in (*range(8), 100, 101):
        assert_native(fast, function, torch.randn(rows, 4))


def test_broadcasting_and_eagers_errors():
    def f(x: mt.Tensor([N]), y: mt.Tensor([M])):
        return (x + y).amax()

    fast = mfusion_backend.compile(f)
    for n, m in [(5, 5), (1, 5), (5, 1), (1, 1)]:
        assert_native(fast, f, torch.randn(n), torch.randn(m))
    with pytest.raises(RuntimeError, match=r"tensor a \(3\) must match the size of tensor b \(4\)"):
        fast(torch.ones(3), torch.ones(4))
    with pytest.raises(RuntimeError, match="numel"):
        fast(torch.ones(0), torch.ones(0))


def test_a_size_that_the_search_misses_is_compiled_by_its_first_call():
    def f(x: mt.Tensor([mt.DimVar("N", min=2)])):
        return x + 1 if x.shape[0] * x.shape[0] % 1000 == 900 else x - 1

    fast = mfusion_backend.compile(f)
    assert_same(fast, f, torch.randn(30))
    assert_native(fast, f, torch.randn(70))


def looping(x: Rows):
    return x.sum() * len(x)


def deciding(x: Rows):
    return x if x.sum() > 0 else -x


def reshaping(x: Pair):
    return x.unsqueeze_(0)


def mismatched(x: Rows):
    return x @ x.new_ones(5, 5)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (looping, TraceError, r"needs N as a Python number.*\n.*line.*\n.*len\(x\)"),
        (deciding, TraceError, r"needs the value of a tensor.*\n.*line.*\n.*x.sum\(\) > 0"),
        (reshaping, TraceError, "changes the shape"),
        (mismatched, RuntimeError, r"(?s)must have same reduction dim.*tracing mismatched\(N=64\)"),
    ],
)
def test_what_cannot_be_compiled_fails_at_once(function, error, message):
    with pytest.raises(error, match=message):
        mfusion_backend.compile(function)


def test_sizes_that_depend_on_data_and_ops_with_effects():
    def f(x: Pair):
        return x[x > 0].exp(), torch.linalg.inv(x[:, :2]) + torch.rand(2)

    fast = mfusion_backend.compile(f)
    assert_same(fast, f, torch.randn(2, 4))
    with pytest.raises(torch.linalg.LinAlgError):
        fast(torch.zeros(2, 4))


def test_a_check_on_data_is_kept():
    def f(x: Pair, count: mt.Tensor([], "int64")):
        torch._check((n := count.item()) >= 0)
        return x[:, :n] * 2

    fast = mfusion_backend.compile(f)
    assert_same(fast, f, torch.randn(2, 4), torch.tensor(3))
    with pytest.raises(RuntimeError, match=">= 0"):
        fast(torch.randn(2, 4), torch.tensor(-1))


def test_the_search_ends_and_is_quiet(caplog):
    def f(x: mt.Tensor([N])):
        return len(x.split(32)) + x.amax(0)

    fast = mfusion_backend.compile(f)
    assert not [record for record in caplog.records if record.exc_info]
    assert_same(fast, f, torch.randn(1000))


def test_updates_reach_the_argument_and_autograd():
    def f(x: Pair, y: Pair):
        x.add_(y)
        return x, (x * y).sum()

    fast, y = mfusion_backend.compile(f), torch.randn(2, 4)
    for x in (torch.randn(2, 4), torch.randn(4, 2).t()):
        assert_native(fast, f, x, y)
        assert fast(x, y)[0] is x
    product = x * torch.ones(4, requires_grad=True)
    fast(x, y)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()
    assert_same(lambda x: fast(x, x), lambda x: f(x, x), y)
    with pytest.raises(RuntimeError, match="more than one element"):
        fast(torch.ones(4).expand(2, 4), y)


def test_an_update_through_an_op_that_may_copy():
    def f(x: Pair):
        return x.contiguous().add_(1) * 2

    fast = mfusion_backend.compile(f)
    assert_native(fast, f, torch.randn(2, 4))
    assert_same(fast, f, torch.randn(4, 2).t())


@pytest.mark.parametrize("updates", [False, True])
def test_results_alias_arguments(updates):
    def f(x: mt.Tensor([mt.DimVar("N", min=3), 4])):
        return (x.mul_(2) if updates else x)[1:, 1::2]

    fast = mfusion_backend.compile(f)
    for x in (torch.randn(9, 4)[2:], torch.randn(4, 5).t()):
        assert_same(fast, f, x)
        view = fast(x)
        assert (view.data_ptr(), view.stride()) == (f(x).data_ptr(), f(x).stride())


Named = collections.namedtuple("Named", "first second")


@dataclasses.dataclass
class Record:
    value: torch.Tensor


def test_nested_results():
    def f(x: mt.Tensor([mt.DimVar("N", min=2), 4])):
        y = x + 1
        return {"a": [y, None], 2: Named(y, x.shape), "b": x.max(1), "c": Record(x.shape[0] / 2)}

    x = torch.randn(3, 4)
    result = mfusion_backend.compile(f)(x)
    assert repr(result) == repr(f(x))
    assert result["a"][0] is result[2].first


def test_regions_and_barriers():
    def f(x: Pair):
        with fuse.by_register("gate", strict=True):
            y = x.sin() * x
        return fuse.barrier(y).cos()

    def unfusable(x: Pair):
        with fuse.by_register("sorted", strict=True):
            return x.exp().sort().values + 1

    x = torch.randn(2, 4)
    assert len(kernels_of(mfusion_backend.compile(f), x)) == 2
    assert len(kernels_of(mfusion_backend.compile(f, options={"auto_fuse": False}), x)) == 1
    with pytest.raises(FusionError, match=r'(?s)"sorted".*test_tracing.py:\d+.*sort\(\)'):
        mfusion_backend.compile(unfusable)


def test_plugins():
    @plugins.pattern
    def doubled(x):
        return x + x

    doubled.replacement(lambda x: x.exp())  # visibly another function

    def f(x: Rows):
        return (x + x).sin()

    fast = mfusion_backend.compile(f, plugins=[doubled])
    for rows in (0, 1, 5):
        assert_native(fast, lambda x: x.exp().sin(), torch.randn(rows, 4))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.scale = 2.0

    def forward(self, x: Pair):
        return self.norm(self.linear(x)) * self.scale


@torch.no_grad()
def test_a_module_is_followed_as_it_changes():
    model, x = Model().eval(), torch.randn(2, 4)
    fast = mfusion_backend.compile(model)
    model.linear.weight.mul_(2)
    model.linear.bias = nn.Parameter(torch.ones(4))
    assert_native(fast, model, x)
    model.scale = 3.0
    assert_same(fast, model, x)
    model.train()
    twin = Model()
    twin.load_state_dict(model.state_dict())
    twin.scale = 3.0
    torch.testing.assert_close((fast(x), model.state_dict()), (twin(x), twin.state_dict()))


@torch.no_grad()
def test_tensors_modules_and_typed_functions_from_outside():
    layer, shift, dropout = nn.Linear(4, 4), torch.ones(4), nn.Dropout().eval()

    @mfusion_backend.compile
    def inner(x: Pair):
        return x + shift

    def f(x: Pair):
        return nn.ReLU()(dropout(layer(inner(x))))

    fast, x = mfusion_backend.compile(f), torch.randn(2, 4)
    shift.add_(1)
    layer.weight.neg_()
    assert_native(fast, f, x)
    dropout.train()
    assert_same(fast, f, x)


def test_a_module_that_assigns_is_refused_and_left_as_it_was():
    class Counting(Model):
        def forward(self, x: Pair):
            self.norm.running_mean = self.norm.running_mean + x[0]
            return x + 1

    model = Counting()
    before = model.norm.running_mean
    with pytest.raises(TraceError, match=r"assigns to the module's attribute norm\.running_mean"):
        mfusion_backend.compile(model)
    assert model.norm.running_mean is before
    assert type(model.linear.weight) is nn.Parameter
