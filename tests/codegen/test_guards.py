"""Every generator gives zero for a load whose guard is false, and raises each check's own type."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import EXACT, assert_compiled, check, compile_with_report, whole_numbers

pytestmark = pytest.mark.usefixtures("machine")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("token_count", [1, 2])
def test_padded_depthwise_convolution_of_transposed_tokens(token_count, dtype):
    def program(x, weight, bias):
        return F.conv1d(x.transpose(1, 2), weight, bias, padding=3, groups=6).relu().contiguous()

    shapes = (2, token_count, 6), (6, 1, 4), (6,)
    check(program, *(whole_numbers(*shape, dtype=dtype) for shape in shapes), **EXACT)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int8, torch.bool])
def test_zero_padding_of_a_broadcast_axis(dtype):
    """The address is valid at every index of the padded axis, so only the guard gives the zeros."""

    def program(x):
        padded = F.pad(x.expand(5, 12), (2, 3))
        return padded.unfold(1, 11, 2).sum(2), padded.cumsum(1)

    check(program, whole_numbers(5, 1, dtype=dtype), **EXACT)


def gather_beside_index(x, rows, columns):
    return x.gather(0, rows[:, None].expand(-1, 5)) + x[columns]


def index_beside_gather(x, rows, columns):
    return x[columns] + x.gather(0, rows[:, None].expand(-1, 5))


def division_beside_index(x, divisors, columns):
    return x[columns] + (7 // divisors)[:, None]


def division_as_index(x, divisors, columns):
    return x[(columns + 1) // divisors - 1]


def gather_as_index(x, rows, columns):
    return x[torch.cat([columns, columns]).gather(0, rows)]


@pytest.mark.parametrize(
    "program, invalid_value",
    [
        (gather_beside_index, 9),
        (index_beside_gather, 9),
        (division_beside_index, 0),
        (division_as_index, 0),
        (gather_as_index, 9),
    ],
)
def test_each_check_in_a_kernel_raises_its_own_exception_type(program, invalid_value):
    x, valid = whole_numbers(4, 5), torch.tensor([1, 2, 1])
    compiled, report = compile_with_report(program)
    assert compiled(x, valid, valid).equal(program(x, valid, valid))
    assert_compiled(report, kernels=1)
    if not x.is_cpu:
        return  # a failed check on a device ends its context
    for function in (program, compiled):
        with pytest.raises(RuntimeError):
            function(x, torch.tensor([1, invalid_value, 1]), valid)
        with pytest.raises(IndexError):
            function(x, valid, torch.tensor([1, 40, 1]))
