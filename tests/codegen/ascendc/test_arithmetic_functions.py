"""The math functions on a machine without FMA: their error and their special values."""

import math

import pytest
import torch

from mfusion_backend.codegen.functions import EXPANSIONS
from tests.codegen.ascendc.numpy_machine import instructions, run
from tests.codegen.test_functions import check_special_values, errors_in_ulps, samples
from tests.codegen.vector_harness import assert_same

F32 = torch.float32
NAMES = [*EXPANSIONS, "sqrt", "rsqrt"]
ULPS = {"rem": 0, "sqrt": 0.5, "erf": 3.5, "tanh": 4.5}  # with Exp and Ln off by up to 1 ulp


def applying(name):
    return lambda arithmetic, *operands: arithmetic.apply(name, *operands)


@pytest.mark.parametrize("name", NAMES)
def test_error_over_the_whole_range(name):
    operands = samples(name, F32, 10_000)
    errors = errors_in_ulps(name, operands, run(applying(name), *operands, coarse=True))
    bound = ULPS.get(name, 2.5)
    assert errors.max() <= bound, [x[errors.argmax()].item() for x in operands]


@pytest.mark.parametrize("name", NAMES)
def test_special_values(name):
    check_special_values(name, F32, lambda *operands: run(applying(name), *operands))


@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_angles_nearest_a_multiple_of_a_quarter_turn(name):
    multiples = torch.arange(1, 20_000, dtype=torch.float64) * (math.pi / 2)
    x = torch.cat([multiples.float(), torch.tensor([16367173 * 2.0**72, 2.0**12])])
    assert errors_in_ulps(name, [x], run(applying(name), x)).max() <= 2.5


@pytest.mark.parametrize("name", ["sin", "cos", "tanh", "erf"])
def test_bounded_functions_stay_within_one(name):
    assert run(applying(name), torch.linspace(-21, 21, 100_000), coarse=True).abs().max() <= 1


@pytest.mark.parametrize("name", ["pow", "rem", "atan2"])
@pytest.mark.parametrize("number", [0.0, 1.0, -2.5, 3.0, 1e-40, math.inf, math.nan])
def test_a_constant_operand_changes_no_result(name, number):
    x = samples(name, F32, 50)[0]
    full = torch.full_like(x, number)
    assert_same(run(applying(name), x, (number, F32)), run(applying(name), x, full))
    assert_same(run(applying(name), (number, F32), x), run(applying(name), full, x))


def test_exact_cases():
    def check(name, operands, results):
        tensors = [torch.tensor(x, dtype=F32) for x in operands]
        assert_same(run(applying(name), *tensors), torch.tensor(results, dtype=F32), name)

    twos = list(range(-149, 128))
    check("exp2", [twos], [2.0**n for n in twos])
    check("log2", [[2.0**n for n in twos]], twos)
    check("log10", [[10.0**n for n in range(11)]], list(range(11)))
    powers = [(x, n) for x in range(-300, 300) for n in range(25) if abs(x**n) < 2**24]
    check("pow", zip(*powers, strict=True), [float(x**n) for x, n in powers])
    for name in ("tanh", "erf"):
        check(name, [[20, -20, 1e30, -math.inf]], [1, -1, 1, -1])


def test_sine_and_cosine_of_one_angle_share_their_work():
    def both(arithmetic, x):
        return arithmetic.apply("add", arithmetic.apply("sin", x), arithmetic.apply("cos", x))

    x = torch.ones(2)
    assert len(instructions(both, x)) < 1.4 * len(instructions(applying("sin"), x))
