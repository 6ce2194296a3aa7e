"""Narrowing and legalizing change no bit, at the ends of each dtype too."""

import itertools
import random

import pytest
import torch

from mfusion_backend.codegen.chips import ascend_chip, cuda_chip
from mfusion_backend.ir import sizes
from mfusion_backend.ir.builder import Builder, follow
from mfusion_backend.ir.evaluate import evaluate
from mfusion_backend.ir.graph import Failure, Graph, SizeType, TensorType, Value
from mfusion_backend.ir.verify import verify
from mfusion_backend.passes.canonicalize import canonicalize
from mfusion_backend.passes.legalize import legalize
from mfusion_backend.passes.narrow import narrow_integers
from mfusion_backend.passes.rewriting import uniform_value

ASCEND_910 = ascend_chip("Ascend910B4")
COMPARISONS = ("eq", "ne", "lt", "le")
ARITHMETIC = ("add", "sub", "mul", "maximum", "minimum")
UNARY = ("neg", "abs", "not")
OTHERS = ("div", "rem", "and", "or", "xor", "shl", "shr")


def edges(dtype):
    limits = torch.iinfo(dtype)
    powers = (0, 1, 3, 5, 7, 15, 16, 24, 31, 32, 33, 47, 48, 62, 63)
    near = {sign * 2**n + step for n in powers for sign in (1, -1) for step in (-1, 0, 1)}
    near |= {0x123456789ABCDEF1, -0x0FEDCBA987654321, -100, limits.max}
    return torch.tensor(sorted(n for n in near if limits.min <= n <= limits.max), dtype=dtype)


def pairs(dtype):
    return [x.contiguous() for x in torch.meshgrid(edges(dtype), edges(dtype), indexing="ij")]


def build(function, inputs):
    emit = Builder()
    values = [
        Value(TensorType(x.dtype, tuple(x.shape), x.stride()))
        if isinstance(x, torch.Tensor)
        else Value(SizeType(x))
        for x in inputs
    ]
    results = function(emit, *values)
    outputs = [emit("materialize", x, strides=sizes.dense_strides(x.shape)) for x in results]
    return Graph(values, emit.ops, outputs)


def scalar(emit, number, dtype=torch.int64):
    return emit("scalar", value=number, dtype=dtype)


def wide_arithmetic(graph):
    """The ops that Ascend 910 would run as scalar loops."""
    names = (*COMPARISONS, *ARITHMETIC, "neg", "abs", "div", "rem", "shl", "shr", "reduce", "scan")
    return [
        op.name
        for op in graph.ops
        if op.name in names
        and op.operands[0].dtype == torch.int64
        and any(x.rank for x in op.operands)
        and not (op.name == "ne" and uniform_value(op.operands[1]) == 0)
    ]


def assert_same(graph, rewritten, inputs):
    verify(rewritten)
    torch.testing.assert_close(evaluate(rewritten, inputs), evaluate(graph, inputs), rtol=0, atol=0)


def legalized(function, *inputs):
    graph = build(function, inputs)
    result = legalize(graph, ASCEND_910)
    assert_same(graph, result, inputs)
    assert_same(graph, canonicalize(result), inputs)
    return result


def narrowed(function, *inputs):
    graph = build(function, inputs)
    result = narrow_integers(graph, narrow_sizes=False)
    assert_same(graph, result, inputs)
    return result


@pytest.mark.parametrize("name", [*COMPARISONS, *ARITHMETIC])
def test_binary_int64_ops_become_vector_code(name):
    def function(emit, a, b):
        constants = [scalar(emit, n) for n in (0, 1, -100, 2**32, -(2**63))]
        operands = [(a, b), *((a, c) for c in constants), *((c, b) for c in constants)]
        return [emit(name, *pair) for pair in operands]

    assert not wide_arithmetic(legalized(function, *pairs(torch.int64)))


def test_unary_int64_ops_and_constant_shifts_become_vector_code():
    def function(emit, x):
        shifts = itertools.product(("shl", "shr"), (1, 16, 31, 32, 33, 63))
        return [emit(name, x) for name in UNARY] + [emit(s, x, scalar(emit, n)) for s, n in shifts]

    assert not wide_arithmetic(legalized(function, edges(torch.int64)))


@pytest.mark.parametrize("axis", [0, 1])
def test_int64_reductions_and_running_sums_become_vector_code(axis):
    def function(emit, x):
        totals = [emit("reduce", x, combine=c, axes=(axis,)) for c in ("add", "maximum", "minimum")]
        return [*totals, emit("scan", x, combine="add", axis=axis)]

    a, b = pairs(torch.int64)
    for x in (a, a ^ b, a[:0]):
        assert not wide_arithmetic(legalized(function, x))


@pytest.mark.parametrize("count", [2**16, 2**16 + 2])
def test_a_long_sum_keeps_every_carry(count):
    x = torch.full((count,), -1)
    result = legalized(lambda emit, x: [emit("reduce", x, combine="add", axes=(0,))], x)
    assert not wide_arithmetic(result)


def test_int32_remainder_goes_through_division():
    def function(emit, a, b):
        return [emit("rem", a, b), emit("rem", a, scalar(emit, -7, torch.int32))]

    assert "rem" not in [op.name for op in legalized(function, *pairs(torch.int32)).ops]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32])
def test_shifts_by_a_tensor_become_shifts_by_constants(dtype):
    result = legalized(lambda emit, a, b: [emit("shl", a, b), emit("shr", a, b)], *pairs(dtype))
    shifts = [op for op in result.ops if op.name in ("shl", "shr")]
    assert all(uniform_value(op.operands[1]) is not None for op in shifts)


def test_an_index_may_stay_scalar():
    def function(emit, table, index):
        index = emit("add", index, scalar(emit, 1))
        return [emit("gather", table, index, axes=(None,), failure=Failure(IndexError, ""))]

    assert wide_arithmetic(legalized(function, torch.randn(5), torch.arange(4))) == ["add"]


def test_other_chips_need_no_rewrite():
    graph = build(lambda emit, a, b: [emit("add", a, b)], pairs(torch.int64))
    for chip in (ascend_chip("Ascend950PR_9589"), cuda_chip(90, 132)):
        assert legalize(graph, chip) is graph


def test_a_clamp_bounds_its_result():
    def function(emit, x):
        low, high = scalar(emit, -5), scalar(emit, 9)
        x = emit("where", emit("lt", x, low), low, x)
        x = emit("where", emit("lt", high, x), high, x)
        return [emit("mul", x, x)]

    assert wide_arithmetic(narrowed(function, edges(torch.int64))) == ["lt", "lt"]


@pytest.mark.parametrize("name", COMPARISONS)
def test_a_label_is_saturated_before_it_meets_each_class(name):
    def function(emit, labels):
        shape = (*labels.shape, 9)
        classes = emit("index", emit("iota", size=9), shape=shape, map=(follow(1),))
        labels = emit("index", labels, shape=shape, map=(follow(0),))
        return [emit(name, classes, labels), emit(name, labels, classes)]

    assert name not in wide_arithmetic(narrowed(function, edges(torch.int64)))


def test_sizes_narrow_only_as_far_as_the_caller_guards_them():
    n, m = sizes.symbol("n"), sizes.symbol("m")

    def function(emit, *_):
        ramp = emit("iota", size=n)
        size = scalar(emit, m)
        return [emit(name, ramp, size) for name in ("lt", "sub", "add", "mul")]

    graph = build(function, [n, m])
    for options, left in [
        ({"narrow_sizes": False}, ["lt", "sub", "add", "mul"]),
        ({"narrow_sizes": True}, ["add", "mul"]),
        ({"narrow_sizes": True, "size_limit": 2**28}, ["mul"]),
    ]:
        result = narrow_integers(graph, **options)
        assert wide_arithmetic(result) == left
        assert_same(graph, result, [7, options.get("size_limit", 2**31) - 1])


@pytest.mark.parametrize("seed", range(150))
def test_random_integer_programs(seed):
    rng, count = random.Random(seed), 64
    dtypes = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
    inputs = [torch.tensor(rng.choices(edges(t).tolist(), k=count), dtype=t) for t in dtypes]
    numbers = [0, 1, -1, 2, 5, 31, 32, -100, 2**15, 2**31 - 1, -(2**31), 2**31, 2**40]

    def function(emit, *values):
        pool = [emit("cast", x, dtype=torch.int64) for x in values] + [emit("iota", size=count)]
        for _ in range(25):
            a = rng.choice(pool)
            b = rng.choice(pool) if rng.random() < 0.6 else scalar(emit, rng.choice(numbers))
            a, b = rng.sample([a, b], 2)
            x = a if a.rank else b
            name = rng.choice([*COMPARISONS, *ARITHMETIC, *UNARY, *OTHERS, "scan", "cast"])
            if name in COMPARISONS:
                branches = rng.choices([a, b, rng.choice(pool)], k=2)
                pool.append(emit("where", emit(name, a, b), *branches))
            elif name == "scan":
                pool.append(emit(name, x, combine=rng.choice(["add", "maximum"]), axis=0))
            elif name == "cast":
                detour = emit(name, x, dtype=rng.choice([torch.bool, *dtypes]))
                pool.append(emit(name, detour, dtype=torch.int64))
            else:
                pool.append(emit(name, x) if name in UNARY else emit(name, a, b))
        return pool

    graph = build(function, inputs)
    result = narrow_integers(graph, narrow_sizes=False)
    assert_same(graph, result, inputs)
    assert_same(graph, legalize(result, ASCEND_910), inputs)
