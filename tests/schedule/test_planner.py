"""Updates of inputs."""

import pytest
import torch

from tests.support import EXACT, check, compile_with_report, whole_numbers

pytestmark = pytest.mark.usefixtures("machine")


def test_an_elementwise_update_is_one_launch_in_place(machine):
    x = whole_numbers(100, 30)
    (kernel,) = check(lambda x, y: x.mul_(2).add_(y), x, whole_numbers(30), kernels=1).kernels
    most = 3 if machine.name == "cuda" else 2.05  # each of a GPU's programs reads all of y
    assert kernel.bytes_moved <= most * x.nbytes


def write_slice(cache, new, position):
    cache[:, 500:502] = new * 2


def write_at_index(cache, new, position):
    cache.index_copy_(1, position, new * 2)


@pytest.mark.parametrize("write", [write_slice, write_at_index])
def test_a_cache_update_moves_only_the_new_rows(write, machine):
    new, position = whole_numbers(4, 2, 64), torch.tensor([500, 501])
    cache = whole_numbers(4, 1000, 64)
    compiled, report = compile_with_report(write)
    expected = cache.clone()
    compiled(cache, new, position), write(expected, new, position)
    assert torch.equal(cache, expected)
    most = 4.1 if machine.name == "cuda" else 2.1
    assert sum(kernel.bytes_moved for kernel in report.kernels) < most * new.nbytes


def shift(x, y):
    x[1:] = x[:-1].clone()


def transpose(x, y):
    x.copy_(x.t().clone())


def swap(x, y):
    old = x.clone()
    x.copy_(y)
    y.copy_(old)


def read_old_value_later(x, y):
    old = x * 2
    x.add_(1)
    return (x @ y) + old


def subtract_column_sums(x, y):
    x.sub_(x.sum(0))


def return_a_copy(x, y):
    x.add_(1)
    return x.clone()


def normalise_rows(x, y):
    x.sub_(x.amax(1, keepdim=True))


def scatter_own_values(x, y):
    x.scatter_add_(0, y.abs().long(), x.flip(0))


@pytest.mark.parametrize(
    "function",
    [
        shift,
        transpose,
        swap,
        read_old_value_later,
        subtract_column_sums,
        return_a_copy,
        normalise_rows,
        scatter_own_values,
    ],
)
def test_an_update_never_overwrites_what_is_still_to_be_read(function):
    check(function, whole_numbers(300, 300), whole_numbers(300, 300), **EXACT)


def test_an_update_of_a_strided_input_leaves_the_gaps_alone():
    base = whole_numbers(20, 40)
    expected = base.clone()
    compiled, report = compile_with_report(lambda x: x.add_(100))
    compiled(base[1:, ::2]), expected[1:, ::2].add_(100)
    assert torch.equal(base, expected)
    assert len(report.kernels) == 1
