"""The primitives that need no expansion, against their references."""

import math
import operator

import pytest
import torch

from mfusion_backend.codegen.cpu.isa import SSE2
from mfusion_backend.codegen.functions import EXPANSIONS
from mfusion_backend.ir.graph import DTYPES, SIGNED_TYPES
from mfusion_backend.ir.pointwise import ORDERED, POINTWISE, REAL
from mfusion_backend.ir.primitives import COMBINERS
from tests.codegen.vector_harness import (
    assert_same,
    combinations,
    random_bits,
    run,
    runnable,
    special_values,
)

WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)

# Eager has few kernels for the wide unsigned types, so Python's integers stand in.
UNSIGNED_REFERENCES = {
    **{name: getattr(operator, name) for name in ("neg", "abs", "add", "sub", "mul", "xor")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le")},
    "not": operator.invert,
    "and": operator.and_,
    "or": operator.or_,
    "div": lambda a, b: a // (b or 1),
    "rem": lambda a, b: a % (b or 1),
    "pow": lambda a, b: pow(a, b, 2**64),
    "shl": lambda a, b: a << min(b, 64),
    "shr": lambda a, b: a >> min(b, 64),
    "maximum": max,
    "minimum": min,
}


def reference(name, *operands):
    row, dtype = POINTWISE[name], operands[-1].dtype
    if dtype not in WIDE_UNSIGNED:
        return row.reference(*operands)
    results = map(UNSIGNED_REFERENCES[name], *(x.tolist() for x in operands))
    span = 256**dtype.itemsize
    return torch.tensor([x % span for x in results], dtype=torch.bool if row.gives_bool else dtype)


def check_primitives(dtype, lanes, isa=None):
    names = [
        name
        for name, row in POINTWISE.items()
        if dtype in row.dtypes and row.arity <= 2 and not (dtype in REAL and name in EXPANSIONS)
    ]
    operands = [
        torch.cat([special, random_bits(dtype, 300, seed)])
        for seed, special in enumerate(combinations(special_values(dtype), 2))
    ]

    def body(vectors, *xs):
        return [vectors.apply(name, *xs[: POINTWISE[name].arity]) for name in names]

    for name, actual in zip(names, run(body, *operands, lanes=lanes, isa=isa), strict=True):
        expected = reference(name, *operands[: POINTWISE[name].arity])
        if name in ("maximum", "minimum") and dtype in REAL:
            # Eager's choice between two zeros depends on the position in the tensor.
            actual, expected = actual + 0.0, expected + 0.0
        if name in ("sqrt", "rsqrt"):
            # Eager's root is not always the nearest float; Python's is.
            torch.testing.assert_close(actual, expected, equal_nan=True)
            roots = [math.sqrt(x) if x >= 0 else math.nan for x in operands[0].tolist()]
            root = torch.tensor(roots, dtype=dtype)
            expected = root if name == "sqrt" else 1 / root
        assert_same(actual, expected, name)


@pytest.mark.parametrize("lanes", [1, 5, 8, 16, 32])
@pytest.mark.parametrize("dtype", ORDERED, ids=str)
def test_primitives_match_their_references(dtype, lanes):
    check_primitives(dtype, lanes)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int32, *REAL], ids=str)
def test_primitives_without_avx(dtype):
    check_primitives(dtype, 8, runnable(SSE2))


@pytest.mark.parametrize("dtype", [*SIGNED_TYPES, torch.uint8, torch.uint64], ids=str)
def test_integer_primitives_with_a_constant_operand(dtype):
    x = torch.cat([special_values(dtype), random_bits(dtype, 100)])
    numbers = [0, 1, 7, 64, torch.iinfo(dtype).max, *([-1, -3] if dtype.is_signed else [])]
    cases = [(name, n) for name in ("div", "rem", "pow", "shl", "shr") for n in numbers]

    def body(vectors, a):
        return [vectors.apply(name, a, vectors.constant(n, dtype, a.lanes)) for name, n in cases]

    for (name, n), actual in zip(cases, run(body, x, lanes=2), strict=True):
        constant = torch.tensor([n] * len(x), dtype=dtype)
        assert_same(actual, reference(name, x, constant), (name, n))


@pytest.mark.parametrize("name", ["maximum", "minimum"])
@pytest.mark.parametrize("bound", [0.0, 2.5, math.nan])
def test_a_constant_bound_acts_as_clamp(name, bound):
    x = special_values(torch.float32)

    def body(vectors, a):
        constant = vectors.constant(bound, a.dtype, a.lanes)
        return vectors.apply(name, a, constant), vectors.apply(name, constant, a)

    for actual in run(body, x):
        assert_same(actual, x.clamp_min(bound) if name == "maximum" else x.clamp_max(bound))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_where(dtype):
    mask, a, b = random_bits(torch.bool, 99), random_bits(dtype, 99, 1), random_bits(dtype, 99, 2)
    (actual,) = run(lambda vectors, *xs: vectors.apply("where", *xs), mask, a, b, lanes=16)
    assert_same(actual, torch.cat([b, a])[torch.arange(99) + 99 * mask])


@pytest.mark.parametrize("name", ["and", "or", "xor", "eq", "ne", "lt", "le", "maximum", "minimum"])
def test_logic_on_wide_comparisons(name):
    a, b, c = combinations(torch.tensor([0.0, 1.0, math.nan]), 3)

    def body(vectors, a, b, c):
        return vectors.apply(name, vectors.apply("lt", a, b), vectors.apply("ne", b, c))

    assert_same(run(body, a, b, c, lanes=32)[0], reference(name, a < b, b != c))


@pytest.mark.parametrize("old_host", [False, True])
@pytest.mark.parametrize("dtype", REAL, ids=str)
def test_only_fma_skips_the_rounding_of_a_product(dtype, old_host):
    step = torch.finfo(dtype).eps
    operands = [torch.tensor([x], dtype=dtype) for x in (1 + step, 1 - step, -1)]

    def body(vectors, a, b, c):
        return vectors.apply("fma", a, b, c), vectors.apply("add", vectors.apply("mul", a, b), c)

    fused, separate = run(body, *operands, isa=runnable(SSE2) if old_host else None)
    assert (fused.item(), separate.item()) == (-step * step, 0)


def test_division_by_a_constant_is_not_a_multiplication():
    x = random_bits(torch.float32, 1000)
    (actual,) = run(lambda v, a: v.apply("div", a, v.constant(3, a.dtype, a.lanes)), x)
    assert_same(actual, x / torch.full_like(x, 3))


def test_fast_arithmetic_keeps_special_values():
    a, b = combinations(torch.tensor([0.0, 1.0, 4.0, -1.0, math.inf, math.nan]), 2)

    def body(vectors, a, b):
        return vectors.apply("div", a, vectors.apply("sqrt", b)), vectors.apply("sub", a, a)

    ratio, difference = run(body, a, b, fast=True)
    assert_same(ratio, a / b.sqrt())
    assert_same(difference, a - a)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_constants(dtype):
    values = special_values(dtype)

    def body(vectors, _):
        return [vectors.broadcast(vectors.constant(x, dtype, 1), 2) for x in values.tolist()]

    assert_same(torch.cat(run(body, values[:1], lanes=2)), values)


def test_splat_shuffle_and_any():
    x = torch.arange(10, dtype=torch.int32)

    def body(vectors, a):
        seen = vectors.any(vectors.apply("eq", a, vectors.constant(7, a.dtype, 5)))
        mixed = vectors.shuffle(a, vectors.splat("-1", a.dtype, 5), [4, 5, 0, 9, 1])
        return vectors.splat(seen, torch.bool, 5), mixed

    seen, mixed = run(body, x, lanes=5)
    assert seen.tolist() == [False] * 5 + [True] * 5
    assert mixed.tolist() == [4, -1, 0, -1, 1, 9, -1, 5, -1, 6]


@pytest.mark.parametrize("lanes", [1, 5, 7, 16, 64])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int8, torch.int64], ids=str)
def test_fold(dtype, lanes):
    rows = torch.tensor([1, -1, 2, 1, 1])[random_bits(torch.uint8, 20 * lanes).long() % 5]
    rows = rows.to(dtype).view(20, lanes)
    if dtype in REAL:
        rows[0, 0] = rows[1, -1] = math.nan
    results = run(lambda v, a: [v.fold(c, a) for c in COMBINERS], rows.flatten(), lanes=lanes)
    expected = rows.sum(1, dtype=dtype), rows.prod(1, dtype=dtype), rows.amax(1), rows.amin(1)
    for combine, actual, wanted in zip(COMBINERS, results, expected, strict=True):
        assert_same(actual, wanted, combine)
