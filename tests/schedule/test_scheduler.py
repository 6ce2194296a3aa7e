"""The shape of the tile programs. Every test also runs its kernel against eager."""

import pytest
import torch
import torch.nn.functional as F

from mfusion_backend import fuse
from tests.support import EXACT, assert_same, check, compile_with_report, whole_numbers

randn = torch.randn


def program(function, *args, **settings):
    return check(function, *args, kernels=1, **settings).kernels[0].tile_program


def test_axes_that_all_operands_walk_alike_merge():
    text = program(lambda x, bias: x + bias, randn(3, 4, 5, 64), randn(64))
    assert "(i0 < 60 by 60, i1 < 64 by 64)" in text
    assert "i2" not in text


def test_a_reshape_splits_an_axis_rather_than_divide():
    text = program(lambda x: x.t().reshape(-1) * 2, randn(12, 40))
    assert "//" not in text


def test_a_reshape_whose_axes_cross_divides():
    text = program(lambda x: x.t().reshape(4, 6).t().contiguous(), randn(4, 6), **EXACT)
    assert "//" in text


@pytest.mark.parametrize("dynamic", [False, True])
def test_cat_becomes_slices_of_an_axis(dynamic):
    parts = [randn(5, n) for n in (17, 3, 40)]
    text = program(lambda *xs: torch.cat(xs, 1) * 2, *parts, dynamic=dynamic, **EXACT)
    assert " if " not in text


def test_cat_under_a_reduction_becomes_two_reductions():
    text = program(lambda a, b: torch.cat([a, b], 1).amax(1), randn(5, 30), randn(5, 20), **EXACT)
    assert text.count("maximum of") == 2
    assert " if " not in text


def test_a_guard_that_no_cut_settles_masks_its_loads():
    def function(x, index):
        return F.pad(x, (3, 3), value=7.0)[index]

    text = program(function, randn(30), torch.randint(36, (50,)), **EXACT)
    assert " if " in text


def test_a_cat_of_hundreds_of_parts():
    parts = [whole_numbers(3, 1 + n % 5) for n in range(300)]
    check(lambda *xs: torch.cat(xs, 1) + 1, *parts, kernels=1, **EXACT)


def test_an_output_over_a_slice_shares_its_reads():
    x = randn(1024, 256)
    (kernel,) = check(lambda x: (x.sin(), x[256:].cos()), x, kernels=1).kernels
    assert kernel.bytes_moved == 2.75 * x.nbytes


def test_softmax_keeps_its_exponentials_on_chip():
    assert program(lambda x: x.softmax(1), randn(50, 500)).count("exp(") == 1


def test_a_row_beyond_the_chip_is_counted_once_for_each_pass():
    x = randn(64, 300_000)
    (kernel,) = check(lambda x: x - x.amax(1, keepdim=True), x, kernels=1).kernels
    assert kernel.bytes_moved == 3 * x.nbytes


def test_a_costly_broadcast_vector_is_computed_once_a_tile():
    text = program(lambda x, w: x * w.exp(), randn(500, 64), randn(64))
    assert text.index("exp(") < text.rindex("for (")


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(64, 64), (9, 200), (131, 77)])
def test_transposes_move_blocks(dtype, shape):
    x, y = whole_numbers(*shape, dtype=dtype), whole_numbers(*shape[::-1], dtype=dtype)

    def function(x, y):
        return x.t().contiguous(), y + x.t(), (x * 2).t().contiguous(), x * 2

    report = check(function, x, y, **EXACT)
    assert any("transpose (" in kernel.tile_program for kernel in report.kernels)


def test_a_long_reduction_is_split_and_gives_the_same_bits_on_any_number_of_threads():
    x, threads = randn(1_500_001), torch.get_num_threads()
    compiled, report = compile_with_report(lambda x: (x * 2).sum())
    try:
        results = []
        for count in (1, 2, 3):
            torch.set_num_threads(count)
            results.append(compiled(x).item())
    finally:
        torch.set_num_threads(threads)
    assert len(set(results)) == 1
    assert results[0] == pytest.approx(2 * x.double().sum().item(), abs=1e-3)
    assert "split" in report.kernels[0].tile_program


def test_row_and_column_sums_share_one_pass():
    x = whole_numbers(2000, 512)
    function = fuse.by_register(lambda x: (x - x.sum(1, keepdim=True), x.sum(0)))
    (kernel,) = check(function, x, kernels=1, **EXACT).kernels
    assert kernel.bytes_moved < 2.05 * x.nbytes


@pytest.mark.parametrize(
    ("shape", "axis"), [((3, 1_000_000), 1), ((200_000, 20), 0), ((9, 4000), 1)]
)
def test_sums_are_as_accurate_as_eagers(shape, axis):
    x = torch.rand(shape) + 1000
    exact = x.double().sum(axis)
    compiled, report = compile_with_report(lambda x: x.sum(axis))
    errors = [((total - exact) / exact).abs().max() for total in (compiled(x), x.sum(axis))]
    assert errors[0] <= max(errors[1], 2**-23)
    assert len(report.kernels) == 1


def test_a_dynamic_kernel_serves_sizes_far_from_the_first():
    def function(x):
        return x - x.amax(1, keepdim=True), x.sum(0), x.t().contiguous(), x.cumsum(1), x.sum()

    compiled, report = compile_with_report(function, dynamic=True)
    assert_same(compiled, function, whole_numbers(300, 400), **EXACT)
    count = len(report.kernels)
    for shape in [(2, 3), (2, 70_001), (70_001, 2), (65, 129), (7, 9), (64, 128)]:
        assert_same(compiled, function, whole_numbers(*shape), **EXACT)
    assert len(report.kernels) == count > 0


def test_short_rows_of_varying_length_get_a_variant_for_the_first_length():
    def update(x, y):
        x.sub_(y.amax(1, keepdim=True))
        return x.roll(2, 1) + y.sum(0)

    compiled, report = compile_with_report(update, dynamic=True)
    for shape in [(20_000, 5), (31, 5), (300, 4), (300, 6), (9, 700)]:
        assert_same(compiled, update, whole_numbers(*shape), whole_numbers(*shape), **EXACT)
    programs = [kernel.tile_program for kernel in report.kernels]
    assert not report.fallbacks and any("vectors span" in x and "  if " in x for x in programs)


def test_a_small_or_long_rowed_kernel_has_one_variant():
    for shape in [(200, 5), (2000, 50)]:
        report = check(lambda x: x * x[0], whole_numbers(*shape), dynamic=True, kernels=1)
        assert "  if " not in report.kernels[0].tile_program
