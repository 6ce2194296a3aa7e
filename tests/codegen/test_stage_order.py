"""What a kernel computes once, ahead of its tiles or ahead of its stores."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import (
    EXACT,
    assert_compiled,
    assert_same,
    check,
    compile_with_report,
    whole_numbers,
)


@pytest.mark.parametrize(
    "function",
    [lambda x: (x > 0, x.argmax()), lambda x: (x * 2, (x * 2 - (x * 2).amax()).sum())],
)
def test_a_reduction_waits_for_one_that_shares_a_loop_with_a_store(function):
    check(function, whole_numbers(4, 4) + 100, kernels=1, **EXACT)


def test_a_loop_in_one_part_of_a_cat_is_not_repeated_along_the_cat():
    def function(x):
        return torch.cat([x[3:].sum(0, keepdim=True), x[2:], x[:-2].cumsum(0)]).softmax(0)

    compiled, report = compile_with_report(function, dynamic=True)
    for rows in (6, 3, 700):
        assert_same(compiled, function, whole_numbers(rows, 10))
    assert_compiled(report)
    assert not any("**2" in kernel.tile_program for kernel in report.kernels)


def add_rows(x, index, table):
    x.add_(table[index])


def divide(x, index, table):
    x //= (index - 7)[:, None]


def write_to_cache(x, index, table):
    x[1:] = F.embedding(index[1:], table)


def scatter_rows(x, index, table):
    x.index_add_(0, torch.arange(3), table[index])


@pytest.mark.parametrize("function", [add_rows, divide, write_to_cache, scatter_rows])
def test_a_failed_check_leaves_an_updated_input_alone(function):
    compiled, report = compile_with_report(function)
    x, table = (whole_numbers(rows, 40, dtype=torch.int64) for rows in (3, 5))
    assert_same(compiled, function, x, torch.tensor([0, 1, 2]), table)
    assert_compiled(report, 1)
    updated = x.clone()
    with pytest.raises((IndexError, RuntimeError)):
        compiled(updated, torch.tensor([0, 1, 7]), table)
    assert torch.equal(updated, x)
