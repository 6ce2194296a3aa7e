"""The math functions: their error over the whole range, special values and exact cases."""

import math
from functools import cache

import mpmath
import pytest
import torch

from mfusion_backend.codegen.cpu.isa import SSE2
from mfusion_backend.codegen.cpu.math_functions import VectorGenerator
from mfusion_backend.codegen.functions import EXPANSIONS
from mfusion_backend.ir.pointwise import POINTWISE, REAL
from tests.codegen.vector_harness import (
    Kernel,
    assert_same,
    combinations,
    random_bits,
    run,
    runnable,
    special_values,
)

F32, F64 = REAL

ULPS = {
    **dict.fromkeys(("exp", "exp2", "pow"), 1.0),
    **dict.fromkeys(("log", "log1p", "log2", "log10"), 1.25),
    **dict.fromkeys(("tan", "asin", "acos", "atan", "cosh"), 1.5),
    **dict.fromkeys(("expm1", "erf", "atan2", "sinh", "asinh", "atanh"), 2.0),
    **dict.fromkeys(("sin", "cos", "tanh", "acosh", "erfc"), 2.6),
    "rem": 0.0,
}

PRECISE = {
    "exp2": lambda x: mpmath.power(2, x),
    "log2": lambda x: mpmath.log(x, 2),
    "pow": mpmath.power,
    "rem": math.fmod,
}


@cache
def function(name, dtype, lanes=16):
    kernel = Kernel(lambda v, *xs: v.apply(name, *xs), [dtype] * POINTWISE[name].arity, lanes)
    return lambda *operands: kernel(*operands)[0]


def reference(name, *operands):
    """Eager in fp64, but for two flaws of its vector routines."""
    if name == "log1p":  # they give zero for the smallest subnormal
        x = operands[0].double()
        return torch.where(x.abs() < 1e-300, x, x.log1p())
    if name == "rem":  # they give NaN where the quotient overflows
        pairs = zip(*(x.tolist() for x in operands), strict=True)
        results = [math.fmod(a, b) if b and not math.isinf(a) else math.nan for a, b in pairs]
        return torch.tensor(results, dtype=F64)
    return POINTWISE[name].reference(*(x.double() for x in operands))


def samples(name, dtype, count):
    """Any bit pattern, and as many again from each range where results are not trivial."""
    generator = torch.Generator().manual_seed(0)
    underflow = -math.log(torch.finfo(dtype).tiny * torch.finfo(dtype).eps)

    def uniform(end):
        return (2 * torch.rand(count, dtype=F64, generator=generator) - 1) * end

    def operand(seed):
        ranges = [
            uniform(1),
            1 + uniform(1) ** 5,
            uniform(6),
            uniform(30),
            uniform(1.5 * underflow),
        ]
        ranges += [uniform(3e6), (uniform(1000) ** 2).round() * (math.pi / 2)]
        return torch.cat([random_bits(dtype, count, seed), *(x.to(dtype) for x in ranges)])

    operands = [operand(seed) for seed in range(POINTWISE[name].arity)]
    if name == "pow":  # the error of the logarithm counts most where the result is extreme
        base = (1.25 + uniform(0.75)).to(dtype)
        extremes = base, (uniform(underflow) / base.log()).to(dtype)
        operands = [torch.cat(pair) for pair in zip(operands, extremes, strict=True)]
    return operands


def errors_in_ulps(name, operands, actual):
    dtype, info = actual.dtype, torch.finfo(actual.dtype)
    expected = reference(name, *operands)
    distance = actual.double() - expected
    smallest = info.tiny * info.eps
    # Eager's sinh and cosh overflow a little early.
    exponent = torch.frexp(expected.where(expected.isfinite(), actual)).exponent.double()
    spacing = (torch.exp2(exponent - 1) * info.eps).clamp_min(smallest)
    errors = distance.abs() / torch.where(expected == 0, smallest, spacing)
    if dtype == F64:
        precise = PRECISE.get(name) or getattr(mpmath, name)
        ordinary = actual.isfinite() & (actual != 0) & ~expected.isnan()
        if name in ("erf", "erfc", "expm1", "tanh"):  # mpmath is slow where these have saturated
            ordinary &= operands[0].abs() < 1000
        rows = torch.stack([actual, spacing, *operands], 1)[ordinary].tolist()
        with mpmath.workprec(100):
            exact = [float(abs(mpmath.mpf(y) - precise(*xs)) / ulp) for y, ulp, *xs in rows]
        errors[ordinary] = torch.tensor(exact, dtype=F64)
    agreed = actual.isnan() & expected.isnan() | actual.isinf() & (actual == expected.to(dtype))
    return errors.masked_fill(agreed, 0).nan_to_num(math.inf)


def test_every_function_has_a_bound():
    assert set(ULPS) == set(EXPANSIONS)


@pytest.mark.parametrize("dtype", REAL, ids=str)
@pytest.mark.parametrize("name", ULPS)
def test_error_over_the_whole_range(name, dtype):
    operands = samples(name, dtype, 20_000 if dtype == F32 else 300)
    errors = errors_in_ulps(name, operands, function(name, dtype)(*operands))
    assert errors.max() <= ULPS[name], [x[errors.argmax()].item() for x in operands]


def check_special_values(name, dtype, evaluate):
    operands = combinations(special_values(dtype), POINTWISE[name].arity)
    actual, expected = evaluate(*operands), reference(name, *operands).to(dtype)
    exact = ~expected.isfinite() | (expected == 0)
    assert_same(actual[exact], expected[exact], name)
    info = torch.finfo(dtype)
    tolerance = {"rtol": 4 * info.eps, "atol": info.tiny * info.eps}
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerance)


@pytest.mark.parametrize("dtype", REAL, ids=str)
@pytest.mark.parametrize("name", ULPS)
def test_special_values(name, dtype):
    check_special_values(name, dtype, function(name, dtype))


@pytest.mark.parametrize("name", ULPS)
def test_special_values_without_fma(name):
    isa = runnable(SSE2)
    check_special_values(
        name, F32, lambda *xs: run(lambda v, *ys: v.apply(name, *ys), *xs, lanes=4, isa=isa)[0]
    )


@pytest.mark.parametrize("name", ULPS)
def test_an_element_depends_on_neither_the_width_nor_its_neighbours(name):
    operands = samples(name, F32, 500)
    order = torch.randperm(len(operands[0]), generator=torch.Generator().manual_seed(0))
    operands = [x[order] for x in operands]
    for lanes in (1, 5, 8, 32):
        assert_same(function(name, F32, lanes)(*operands), function(name, F32)(*operands), lanes)


@pytest.mark.parametrize("name", ULPS)
def test_a_nan_from_bf16_operands_has_no_low_bits(name):
    x = torch.arange(2**16).to(torch.int16).view(torch.bfloat16).float()
    operands = [x, random_bits(torch.bfloat16, len(x)).float()][: POINTWISE[name].arity]
    result = function(name, F32)(*operands)
    assert not (result[result.isnan()].view(torch.int32) & 0xFFFF).any()


@pytest.mark.parametrize("dtype", REAL, ids=str)
def test_exact_cases(dtype):
    def check(name, operands, results):
        tensors = [torch.tensor(x, dtype=dtype) for x in operands]
        assert_same(function(name, dtype)(*tensors), torch.tensor(results, dtype=dtype), name)

    check("exp", [[0, -math.inf, -3e38, -1e4]], [1, 0, 0, 0])
    check("log", [[1]], [0])
    check("cos", [[0]], [1])
    check("cosh", [[0]], [1])
    check("erfc", [[0, -7]], [1, 2])
    for name in ("tanh", "erf"):
        check(name, [[20, -20, 1e30, -math.inf]], [1, -1, 1, -1])
    twos = list(range(-149, 128) if dtype == F32 else range(-1074, 1024))
    check("exp2", [twos], [2.0**n for n in twos])
    check("log2", [[2.0**n for n in twos]], twos)
    check("pow", [[2] * len(twos), twos], [2.0**n for n in twos])
    check("log10", [[10.0**n for n in range(11)]], list(range(11)))

    limit = 2 / torch.finfo(dtype).eps
    powers = [(x, n) for x in range(-300, 300) for n in range(34) if abs(x**n) < limit]
    check("pow", zip(*powers, strict=True), [float(x**n) for x, n in powers])
    check("pow", [[x * x for x in range(4096)], [0.5] * 4096], list(range(4096)))
    x = random_bits(dtype, 10_000).tolist()
    check("pow", [x, [1] * len(x)], x)


@pytest.mark.parametrize("dtype", REAL, ids=str)
@pytest.mark.parametrize("name", ["sin", "cos", "tanh", "erf"])
def test_bounded_functions_stay_within_one(name, dtype):
    x = torch.linspace(-21, 21, 500_000, dtype=dtype)
    assert function(name, dtype)(x).abs().max() <= 1


@pytest.mark.parametrize("name", ["exp", "exp2", "erfc", "sinh", "cosh", "pow"])
def test_an_ldexp_instruction_changes_no_result(name, monkeypatch):
    """Runs the formulas that AVX-512 takes, with its instruction imitated in fp64."""
    operands = samples(name, F32, 5000)
    expected = function(name, F32)(*operands)

    def ldexp(g, x, exponent):
        biased = g.apply("add", g.cast(exponent, torch.int64), g.constant(1023, torch.int64))
        scale = g.bitcast(g.apply("shl", biased, g.constant(52, torch.int64)), F64)
        return g.cast(g.apply("mul", g.cast(x, F64), scale), F32)

    monkeypatch.setattr(VectorGenerator, "ldexp", ldexp)
    assert_same(run(lambda v, *xs: v.apply(name, *xs), *operands)[0], expected)
