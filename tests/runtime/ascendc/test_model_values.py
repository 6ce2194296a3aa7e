"""What the host model computes, the chip's quirks included, and what it counts."""

import math
import operator
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from mfusion_backend.runtime.ascendc import model
from tests.runtime.ascendc.model_runs import kernels, run

NONE, RINT, FLOOR, CEIL, ROUND, TRUNC, ODD = range(7)
SPECIAL = [0.0, -0.0, 1.0, -2.5, 1e-40, math.inf, -math.inf, math.nan]


def compute(name, x, *shape, dtype=None, option=0):
    y = torch.empty(shape or x.shape, dtype=dtype or x.dtype)
    assert run(kernels("model_values.cpp")[name], x, y, option=option, count=x.nbytes) == 0
    return y


def name_of(dtype):
    return str(dtype).removeprefix("torch.")


def cast(x, dtype, mode):
    name = f"{name_of(x.dtype)}_to_{name_of(dtype)}"
    return torch.cat([compute(name, part, dtype=dtype, option=mode) for part in x.split(4096)])


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def every_value(dtype):
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)


def special_pairs():
    return torch.cartesian_prod(*[torch.tensor(SPECIAL)] * 2).T.contiguous()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_floats_convert_as_in_torch(dtype):
    values = every_value(dtype)
    assert_same(cast(values, torch.float32, NONE), values.float())
    ties = ((values[1:].double() + values[:-1].double()) / 2).float()
    beside = [ties.nextafter(torch.tensor(way)) for way in (math.inf, -math.inf)]
    x = torch.cat([values.float(), ties, *beside, torch.tensor([65519.9, 65520, 3.4028235e38])])
    assert_same(cast(x, dtype, RINT), x.to(dtype))


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        (NONE, [2048, -2048, 2052, math.inf]),
        (FLOOR, [2048, -2050, 2050, 65504]),
        (CEIL, [2050, -2048, 2052, math.inf]),
        (ROUND, [2050, -2050, 2052, math.inf]),
        (TRUNC, [2048, -2048, 2050, 65504]),
        (ODD, [2050, -2050, 2050, 65504]),
    ],
)
def test_narrowing_follows_the_mode(mode, expected):
    x = torch.tensor([2049, -2049, 2051.5, 1e6])
    assert cast(x, torch.float16, mode).tolist() == expected


def test_int64_is_rounded_once():
    x = torch.tensor([2**60 + 2**36 + 1, -1 - 2**60])
    assert cast(x, torch.float32, RINT).tolist() == [2**60 + 2**37, -(2**60)]
    assert cast(x, torch.float32, CEIL).tolist() == [2**60 + 2**37, -(2**60)]
    assert cast(x, torch.float32, FLOOR).tolist() == [2**60, -(2**60) - 2**37]


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        (RINT, [2, -2, 2]),
        (FLOOR, [2, -3, 1]),
        (CEIL, [3, -2, 2]),
        (ROUND, [3, -3, 2]),
        (TRUNC, [2, -2, 1]),
    ],
)
def test_rounding_to_integers(mode, expected):
    x = torch.tensor([2.5, -2.5, 1.75])
    assert cast(x, torch.int32, mode).tolist() == expected
    assert cast(x, torch.float32, mode).tolist() == expected


def test_rounding_loses_the_sign_of_zero():
    assert not cast(torch.tensor([-0.0]), torch.float32, TRUNC).signbit()


@pytest.mark.parametrize(
    ("source", "dtype", "mode"),
    [
        (torch.float32, torch.int32, TRUNC),
        (torch.float32, torch.int64, TRUNC),
        (torch.float16, torch.uint8, NONE),
        (torch.int32, torch.int16, NONE),
        (torch.int64, torch.int32, NONE),
    ],
)
def test_casts_to_integers_saturate(source, dtype, mode):
    wide = torch.finfo(source) if source.is_floating_point else torch.iinfo(source)
    x = torch.tensor([wide.min, wide.max, 7], dtype=source)
    assert cast(x, dtype, mode).tolist() == [torch.iinfo(dtype).min, torch.iinfo(dtype).max, 7]
    if source.is_floating_point:
        assert cast(torch.tensor([math.nan], dtype=source), dtype, mode) == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int32, torch.int16])
def test_arithmetic_wraps_and_keeps_nan(dtype):
    if dtype.is_floating_point:
        x = torch.cat([special_pairs(), torch.randn(2, 80)], 1).to(dtype)
    else:
        x = torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max, (2, 144), dtype=dtype)
    a, b = x
    expected = [a + b, a - b, a * b, a.maximum(b), a.minimum(b), a + 3, a * 3, a.clamp(min=3)]
    assert_same(compute(f"arithmetic_{name_of(dtype)}", x, 8, 144), torch.stack(expected))


def test_negative_zero_is_the_smaller():
    x = torch.tensor([[0.0, -0.0] * 4, [-0.0, 0.0] * 4])
    larger, smaller = compute("arithmetic_float32", x, 8, 8)[3:5]
    assert not larger.signbit().any()
    assert smaller.signbit().all()


@pytest.mark.parametrize("bits", [0, 5, 32])
def test_signed_shifts_keep_the_sign_both_ways(bits):
    x = torch.tensor([1, -1, 2**31 - 1, -(2**31)] * 2, dtype=torch.int32)
    signed, unsigned = x.long(), x.long() % 2**32
    expected = torch.stack([unsigned << bits, unsigned >> bits]).int()
    assert_same(compute("shift_unsigned", x, 2, 8, option=bits), expected)
    expected = torch.stack([(signed << bits) % 2**31 - (x < 0) * 2**31, signed >> bits]).int()
    assert_same(compute("shift_signed", x, 2, 8, option=bits), expected)


def test_functions_have_ieee_special_values():
    x = torch.cat([torch.tensor(SPECIAL), torch.randn(64)])
    expected = torch.stack([x.exp(), x.log(), x.sqrt(), x.abs()])
    actual = compute("functions", x, 4, 72)
    torch.testing.assert_close(actual, expected, rtol=3e-7, atol=0, equal_nan=True)


def test_reciprocals_are_coarse():
    x = torch.rand(256) + 0.5
    errors = (compute("reciprocals", x, 2, 256) * torch.stack([x, x.sqrt()]) - 1).abs()
    assert all(1e-4 < worst < 4e-3 for worst in errors.amax(1))


@pytest.mark.parametrize(("mode", "name"), list(enumerate(["lt", "gt", "eq", "le", "ge", "ne"])))
def test_nan_compares_false_in_every_mode(mode, name):
    x = special_pairs()
    expected = getattr(operator, name)(*x) & ~x.isnan().any(0)
    assert_same(compute("choose", x, 64, option=mode), expected.float())


@pytest.mark.parametrize("lanes", [1, 37])
def test_reductions_take_the_masked_lanes(lanes):
    x = torch.randint(-9, 9, (8, 40)).float()
    x[2, 5] = x[3, 38] = math.nan
    sums, minima, pairs = compute("reduce_rows", x, 32, option=lanes).split([8, 8, 16])
    rows = x[:, :lanes]
    assert_same(sums, rows.sum(1))
    assert_same(minima, rows.amin(1))
    assert_same(pairs[::2], rows.amax(1))
    assert_same(pairs.view(torch.int32)[1::2], rows.argmax(1).int())


def test_sums_are_pairwise():
    x = torch.tensor([2.0**24, 0, 1, 1] * 80)
    assert compute("reduce_rows", x, 32, option=4)[0].item() == 2**24 + 2


def test_a_zero_stride_broadcasts():
    x = torch.randn(8, 40)
    assert_same(compute("scale_rows", x), x / x[0, :8, None])


def test_gather():
    x = torch.randn(200)
    assert_same(compute("reverse", x), x.flip(0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("blocks", [1, 3])
def test_transpose(dtype, blocks):
    x = torch.randn(16, blocks * 32 // dtype.itemsize).to(dtype)
    assert_same(compute(f"transpose_{name_of(dtype)}", x, *x.T.shape, option=blocks), x.T)


def accumulate(count, buffers):
    x, y = torch.randn(count), torch.ones(count)
    with model.counting() as launches:
        run(kernels("model_values.cpp").accumulate, x, y, blocks=2, option=buffers, count=count)
    assert_same(y, 1 + 2 * x)
    return launches


@pytest.mark.parametrize("buffers", [1, 2])
def test_counters(buffers):
    (launch,) = accumulate(4100, buffers)
    assert [core.bytes_read for core in launch.cores] == [8400, 8000]
    assert launch.bytes_written == 16400
    assert launch.double_buffered_bytes == (launch.bytes_moved if buffers == 2 else 0)
    assert (launch.copies, launch.vector_instructions, launch.vector_repeats) == (10, 5, 66)
    assert (launch.scalar_ub_accesses, launch.scalar_gm_accesses) == (0, 0)
    assert launch.peak_ub_bytes == 8000 * buffers


def test_scalar_accesses_are_counted():
    with model.counting() as launches:
        for name in "scalar_after_vector", "stale_line":
            run(kernels("model_rules.cpp")[name], torch.ones(256), torch.ones(256))
    assert [(c.scalar_ub_accesses, c.scalar_gm_accesses) for c in launches] == [(1, 0), (0, 2)]


def test_counting_nests_and_keeps_to_its_thread():
    sizes = range(100_000, 100_008)
    with model.counting() as outer, ThreadPoolExecutor(4) as pool:
        inner = accumulate(10, 2)
        others = list(pool.map(accumulate, sizes, [2] * len(sizes)))
    assert outer == inner
    assert [launch.bytes_read for (launch,) in others] == [4 * size for size in sizes]
