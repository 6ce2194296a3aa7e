"""The exact primitives and the casts against the IR's reference, and what the common ones cost."""

import math

import pytest
import torch

from mfusion_backend.codegen.functions import EXPANSIONS
from mfusion_backend.ir import reference
from mfusion_backend.ir.pointwise import POINTWISE
from tests.codegen.ascendc.numpy_machine import instructions, run
from tests.codegen.vector_harness import assert_same, combinations, random_bits, special_values

BOOL, I32, I64, F32 = torch.bool, torch.int32, torch.int64, torch.float32
F16, BF16 = torch.float16, torch.bfloat16
INTEGERS = (torch.int8, torch.uint8, torch.int16, I32, I64)
DTYPES = (BOOL, *INTEGERS, F16, BF16, F32)

CASES = [
    (name, dtype)
    for name, primitive in POINTWISE.items()
    for dtype in DTYPES
    if dtype in primitive.dtypes
    and name not in ("pow", "fma", "sqrt", "rsqrt")
    and not (dtype == F32 and name in EXPANSIONS)
]


def edges(dtype):
    values = special_values(dtype)
    if dtype == I64:
        middle = torch.tensor([2**31 - 1, 2**31, 2**32 - 1, 2**32, 2**32 + 1, 2**63 - 2**31])
        return torch.cat([values, middle, -middle])
    return values


def scattered(dtype, seed, count=20_000):
    """Integers of every length."""
    x = random_bits(dtype, count, seed)
    if dtype not in INTEGERS:
        return x
    return x >> (random_bits(torch.uint8, count, seed + 100) % (8 * dtype.itemsize)).to(dtype)


def operands_for(name, dtype):
    columns = combinations(edges(dtype), POINTWISE[name].arity - (name == "where"))
    columns = [torch.cat([x, scattered(dtype, seed)]) for seed, x in enumerate(columns)]
    return [random_bits(BOOL, len(columns[0])), *columns] if name == "where" else columns


def applying(name):
    return lambda arithmetic, *operands: arithmetic.apply(name, *operands)


def casting(*dtypes):
    def cast(arithmetic, x):
        for dtype in dtypes:
            x = arithmetic.cast(x, dtype)
        return x

    return cast


def check(name, actual, operands):
    expected = reference.pointwise(name, *operands)
    if name in ("maximum", "minimum") and actual.dtype == F32:  # eager's zeros vary in sign
        actual, expected = actual + 0.0, expected + 0.0
    assert_same(actual, expected, name)


@pytest.mark.parametrize(("name", "dtype"), CASES, ids=str)
def test_primitive(name, dtype):
    operands = operands_for(name, dtype)
    check(name, run(applying(name), *operands), operands)


@pytest.mark.parametrize(("name", "dtype"), CASES, ids=str)
def test_primitive_with_a_constant(name, dtype):
    tensors = [x[: len(edges(dtype)) ** 2 + 200] for x in operands_for(name, dtype)]
    for position, tensor in enumerate(tensors):
        for value in edges(tensor.dtype):
            given, operands = list(tensors), list(tensors)
            given[position] = value.item(), value.dtype
            operands[position] = value.expand(len(tensor) if len(tensors) > 1 else 1)
            check(name, run(applying(name), *given), operands)


@pytest.mark.parametrize("name", [name for name, dtype in CASES if dtype == I64])
def test_int64_that_came_from_int32(name):
    def widened(arithmetic, *operands):
        wide = (x if x.dtype == BOOL else arithmetic.cast(x, I64) for x in operands)
        return arithmetic.apply(name, *wide)

    operands = operands_for(name, I32)
    check(name, run(widened, *operands), [x if x.dtype == BOOL else x.long() for x in operands])
    assert "patch" not in instructions(widened, *operands)


@pytest.mark.parametrize("dtype", [I32, I64], ids=str)
@pytest.mark.parametrize("name", ["div", "rem"])
def test_division_next_to_a_multiple(name, dtype):
    divisor = scattered(dtype, 1).repeat(3)
    multiple = reference.pointwise("div", random_bits(dtype, len(divisor)), divisor) * divisor
    dividend = multiple + torch.tensor([-1, 0, 1], dtype=dtype).repeat_interleave(len(divisor) // 3)
    check(name, run(applying(name), dividend, divisor), [dividend, divisor])


def castable(source, dtype):
    x = torch.cat([edges(source), scattered(source, 0)])
    if source in (I32, I64):  # ties, and their neighbours, show a second rounding
        ties = torch.tensor([2**24 + 1, 2**24 + 3, 2**25 - 1])[:, None]
        ties = (ties << torch.arange(8 * source.itemsize - 25)).flatten().to(source)
        x = torch.cat([x, *(sign * ties + step for sign in (1, -1) for step in (-1, 0, 1))])
    if source.is_floating_point and dtype in INTEGERS:  # beyond this, C leaves the result open
        x = torch.cat([x, (torch.arange(-8, 8) * 2.0**31).to(source)])
        limit = 2.0**63 if dtype == I64 else 2.0**31
        x = x[(x.double() >= -limit) & (x.double() < limit)]
    return x


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_cast(source, dtype):
    x = castable(source, dtype)
    assert_same(run(casting(dtype), x), x.to(dtype))
    for onward in (F32, BOOL):  # the word must be right too, not just what memory gets
        assert_same(run(casting(dtype, onward), x), x.to(dtype).to(onward))
    for value in x[:20].split(1):
        assert_same(run(casting(dtype), (value.item(), source)), value.to(dtype))


@pytest.mark.parametrize("name", ["floor", "ceil", "trunc", "round"])
def test_rounding_to_an_integer_is_one_cast(name):
    def rounded(arithmetic, x):
        return arithmetic.cast(arithmetic.apply(name, x), I32)

    x = torch.arange(-20, 20) / 4
    assert_same(run(rounded, x), getattr(x, name)().int())
    assert len(instructions(rounded, x)) == 1


@pytest.mark.parametrize(
    ("source", "dtype"),
    [(a, b) for a in DTYPES[1:] for b in DTYPES[1:] if a.itemsize == b.itemsize],
    ids=str,
)
def test_bitcast_keeps_every_bit(source, dtype):
    def bitcast(arithmetic, x):
        return arithmetic.bitcast(x, dtype)

    x = torch.cat([edges(source), random_bits(source, 20_000)])
    assert torch.equal(run(bitcast, x).view(torch.uint8), x.view(torch.uint8))
    assert instructions(bitcast, x) == []
    for value in edges(source).split(1):
        if not value.isnan():
            assert_same(run(bitcast, (value.item(), source)), value.view(dtype))


def test_fma_rounds_its_product():
    a, b, c = (random_bits(F32, 1000, seed) for seed in range(3))
    assert_same(run(applying("fma"), a, b, c), a * b + c)


def ones(dtype):
    return torch.ones(2, dtype=dtype)


@pytest.mark.parametrize(
    ("function", "operands", "count"),
    [
        (casting(BF16, F32), [ones(F32)], 2),
        (casting(F32, F16), [ones(F16)], 0),
        (casting(F32), [ones(BOOL)], 2),
        (casting(F32), [ones(torch.int8)], 2),
        (casting(I64, F32), [ones(I32)], 1),
        (casting(I32), [ones(I64)], 0),
        (applying("neg"), [ones(F32)], 1),
        (applying("maximum"), [(-math.inf, F32), ones(F32)], 0),
        (applying("where"), [(True, BOOL), ones(F32), ones(F32)], 0),
        (applying("where"), [ones(BOOL), ones(F32), (0, F32)], 4),
        (applying("div"), [ones(I32), (8, I32)], 4),
        (applying("add"), [ones(I64), ones(I64)], 8),
        (applying("exp"), [ones(F32)], 1),
        (applying("rsqrt"), [ones(F32)], 2),
        (applying("tanh"), [ones(F32)], 14),
        (applying("erf"), [ones(F32)], 32),
    ],
)
def test_instruction_count(function, operands, count):
    assert len(instructions(function, *operands)) == count
