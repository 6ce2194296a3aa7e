"""Indices out of range, division by zero, memory that runs out, and inputs that overlap."""

import pytest
import torch
import torch.nn.functional as F

from mfusion_backend import fuse
from tests.support import EXACT, assert_compiled, assert_same, compile_with_report, whole_numbers

N = 37
INDEXED = {
    "index_select": lambda x, i: x.index_select(0, i) + 1,
    "take": lambda x, i: x.take(i) + 1,
    "two_indices": lambda x, i: x.expand(N, N)[i.flip(0), i] + 1,
    "reduced": lambda x, i: x[i].sum(),
    "partly_read": lambda x, i: x[i][1:5] + 1,
    "masked": lambda x, i: torch.where(i == 1, x[i], 0),
    "scatter": lambda x, i: (x + 1).scatter(0, i, 2.0),
    "scatter_add": lambda x, i: (x + 1).scatter_add(0, i, x),
    "index_add": lambda x, i: (x + 1).index_add(0, i, x),
    "index_fill": lambda x, i: (x + 1).index_fill(0, i, 2.0),
    "nll_loss": lambda x, i: F.nll_loss(x.expand(N, N) + 1, i, reduction="sum"),
}
DIVISIONS = {
    "floor": lambda x, i: x // i,
    "trunc": lambda x, i: x.div(i, rounding_mode="trunc"),
    "remainder": lambda x, i: x % i,
    "fmod": lambda x, i: x.fmod(i),
    "masked": lambda x, i: torch.where(i != 0, x // i, 0),
    "partly_read": lambda x, i: (x // i)[1:5] + 1,
}


def assert_raises_as_eager(compiled, function, *args):
    with pytest.raises((IndexError, RuntimeError)) as eager:
        function(*(x.clone() for x in args))
    with pytest.raises(eager.type):
        compiled(*args)


def spoiled(value, dtype=torch.int64):
    operand = torch.ones(N, dtype=dtype)
    operand[3] = value
    return operand


@pytest.mark.parametrize("function", INDEXED.values(), ids=INDEXED)
def test_an_index_out_of_range(function):
    compiled, report = compile_with_report(function)
    x = whole_numbers(N)
    # The last two are in range in their low 32 bits.
    for bad in (N, -N - 1, 2**63 - 1, 2**32 + 1, -(2**63)):
        assert_raises_as_eager(compiled, function, x, spoiled(bad))
    assert_same(compiled, function, x, spoiled(N - 1), **EXACT)
    assert report.kernels


def test_an_index_out_of_range_in_a_backward():
    table, indices = torch.randn(N, 4, requires_grad=True), spoiled(0)
    compiled, report = compile_with_report(lambda table, i: table[i].sum())
    loss = compiled(table, indices)
    indices.data[3] = 1 << 20  # autograd does not notice this
    with pytest.raises(IndexError):
        loss.backward()
    assert report.kernels


@pytest.mark.parametrize("function", DIVISIONS.values(), ids=DIVISIONS)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64], ids=str)
def test_an_integer_division_by_zero(function, dtype):
    compiled, report = compile_with_report(function)
    x = torch.arange(N, dtype=dtype)
    assert_raises_as_eager(compiled, function, x, spoiled(0, dtype))
    assert_same(compiled, function, x, spoiled(3, dtype), **EXACT)
    assert_compiled(report)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_division_by_a_python_zero(dynamic):
    compiled, report = compile_with_report(lambda x, n: x // n + x % n, dynamic=dynamic)
    x = torch.arange(N)
    assert torch.equal(compiled(x, 5), x // 5 + x % 5) and report.kernels
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compiled(x, 0)


def test_a_failed_update_leaves_its_target_alone():
    compiled, report = compile_with_report(lambda x, i: x.floor_divide_(i + 1))
    x = torch.arange(N)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compiled(x, spoiled(-1))
    assert torch.equal(x, torch.arange(N)) and report.kernels


@pytest.mark.parametrize(
    "function",
    [lambda x: x + 1, lambda x: fuse.barrier(x + 1).amax(), lambda x: (x + 1).sort().values[0]],
    ids=["output", "intermediate", "operand_of_a_call"],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_failed_allocation_raises_as_in_eager(function, dynamic):
    compiled, report = compile_with_report(function, dynamic=dynamic)
    small, huge = (torch.ones(1).expand(size) for size in (N, 1 << 50))
    assert_same(compiled, function, small)
    for run in (function, compiled):
        with pytest.raises(RuntimeError, match="allocate"):
            run(huge)
    assert_same(compiled, function, small)
    assert report.kernels


def shift(x, y):
    x.add_(y.flip(0))
    z = fuse.barrier(x - y) * 2
    return z[:N], z[:N].flip(0).cumsum(0).clamp(-9, 9)


def overlapping_windows(x, y):
    z = torch.cat([x - y.flip(0), y[:3]]).clamp(-9, 9)
    return z[:N], z[3:]


def update_then_windows(x, y):
    x.mul_(-1)
    return overlapping_windows(x, y)


def same_twice(x, y):
    x.sub_(1)
    return (x + y).clamp(-9, 9), x


def aliases(x, y):
    y.neg_()
    z = x + y + 1
    return z, z


@pytest.mark.parametrize(
    "function", [shift, overlapping_windows, update_then_windows, same_twice, aliases]
)
def test_outputs_fed_back(function):
    compiled, report = compile_with_report(function, dynamic=False)
    first, histories = (whole_numbers(N), whole_numbers(N)), []
    for run in (compiled, function):
        history = [tuple(x.clone() for x in first)]
        for _ in range(4):
            history.append(run(*history[-1]))
        histories.append(history)  # a later call must change earlier outputs just as eager does
    torch.testing.assert_close(*histories, **EXACT)
    assert report.kernels
