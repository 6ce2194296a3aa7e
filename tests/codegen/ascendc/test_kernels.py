"""The sizes, layouts and updates that each take another path through the generator."""

import pytest
import torch
import torch.nn.functional as F

from mfusion_backend import fuse
from tests.support import (
    EXACT,
    assert_compiled,
    assert_same,
    check,
    compile_with_report,
    whole_numbers,
)

pytestmark = pytest.mark.usefixtures("ascendc")
exhaustive = pytest.mark.exhaustive
CLOSE = {"rtol": 1e-4, "atol": 1e-4}
# Short and unaligned rows, more rows than a 16-bit count holds, and rows for each tiling key.
SHAPES = ((50, 70), (3, 7), (66000, 2), (5, 9001), (3, 20011), (2, 70001))


def check_shapes(function, shapes, dtype=torch.float32, **tolerance):
    compiled, report = compile_with_report(function, dynamic=True)
    for shape in shapes:
        assert_same(compiled, function, whole_numbers(*shape, dtype=dtype), **(tolerance or EXACT))
    assert_compiled(report)
    return report


def test_one_compilation_serves_every_size():
    report = check_shapes(lambda x: F.layer_norm(x, x.shape[-1:]), SHAPES, **CLOSE)
    assert len(report.kernels) == 1


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x: (x.sum(0), x - x.amax(1, True)), id="rows and columns"),
        pytest.param(lambda x: x.cumsum(1).flip(1) + x, id="a scan read elsewhere"),
        pytest.param(lambda x: (x - x.amax(0)).sum(1), id="columns first", marks=exhaustive),
        pytest.param(lambda x: x.cumsum(0), id="a scan of columns", marks=exhaustive),
        pytest.param(lambda x: (x.argmax(1), x.argmin()), id="positions", marks=exhaustive),
    ],
)
def test_a_region_at_every_size(function):
    check_shapes(fuse.by_register()(function), SHAPES)


def test_a_split_reduction_with_more_parts_than_rows():
    check_shapes(lambda x: x[4:].sum(), [(1000, 300), (5, 300), (41, 3)], torch.int32)


def test_sizes_that_are_0_or_1_only_at_run_time():
    def function(x):
        return x[4:] * 2, x[4:].sum(0), x[:, 4:].cumsum(1)

    check_shapes(function, [(7, 9), (4, 9), (5, 5)])


LOOKUPS = {
    "pad": lambda x: F.pad(x, (11, 1, 1, 2)).cumsum(-1),
    "roll": lambda x: x.roll(3, -1),
    "gather": lambda x: x.gather(-1, x.long().abs() * 4),
    "far gather": lambda x: x.flatten()[x[:, :2].long().abs() * 25],
    "reshape": lambda x: x[:, 1:].reshape(-1)[3:].clone(),
    "transposed reshape": lambda x: x.t().reshape(-1)[1:].clone(),
}
_DTYPES = (torch.bfloat16, torch.bool, torch.int64, torch.float32, torch.int8)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        pytest.param(name, dtype, marks=() if row % len(_DTYPES) == column else exhaustive)
        for row, name in enumerate(LOOKUPS)
        for column, dtype in enumerate(_DTYPES)
    ],
    ids=str,
)
def test_guards_and_computed_addresses(name, dtype):
    check_shapes(LOOKUPS[name], [(7, 37), (3, 2501)], dtype)


def test_transposed_loads_and_stores():
    def function(x):
        return x.transpose(0, 2).contiguous() + 1, x.sum(1) + x[:, 0].t().contiguous().t()

    report = check_shapes(function, [(37, 3, 70), (3, 2, 5), (300, 2, 2501)], torch.bfloat16)
    assert "TransDataTo5HD" in report.kernels[0].source


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8])
def test_a_copy_of_an_odd_number_of_bytes(dtype):
    check(lambda x: x[:, :3].clone(), whole_numbers(5, 37, dtype=dtype), kernels=1)


def test_updates_in_place():
    def function(x, cache, positions):
        x[:, 1::2] *= 2
        cache.index_copy_(1, positions, cache.new_ones(2, 3, 24) + x[0, :24])

    cache = whole_numbers(2, 50, 24)
    check(function, whole_numbers(9, 50), cache, torch.tensor([7, 3, 49]), **EXACT)


def test_a_cached_row_is_updated_in_place():
    check(lambda x: x.copy_(x.softmax(1)), torch.randn(40, 19001), kernels=1)


def test_host_scalars_and_wide_positions():
    def function(x, scale, count):
        return x * scale, x.long() + torch.arange(x.shape[1]) + count, F.pad(x, (1, 2)).cumsum(1)

    compiled, report = compile_with_report(function, dynamic=True)
    for scale, count in ((0.5, 3), (0.25, -7), (2.5, 2**40)):
        assert_same(compiled, function, whole_numbers(5, 90), scale, count, **EXACT)
    assert_compiled(report)


@exhaustive
def test_many_inputs():
    inputs = [whole_numbers(300, 70).t() if n % 2 else whole_numbers(70, 300) for n in range(40)]
    check(lambda *x: sum(x), *inputs, kernels=1, **EXACT)
    parts = [whole_numbers(7, n % 13 + 1) for n in range(100)]
    check(lambda *x: torch.cat(x, 1) * 2, *parts, kernels=1, **EXACT)


def test_what_is_declined():
    def function(x, *parts):
        return x.prod(1), x.cumprod(0), x.long() ** x.long().abs(), torch.cat(parts)

    report = check(function, whole_numbers(9, 70).sign(), *whole_numbers(129, 2), **EXACT)
    assert {fallback.reason for fallback in report.fallbacks} == {
        "Ascend C has no power of integers",
        "Ascend C kernels join at most 128 tensors",
    }


def test_an_index_out_of_range_raises(ascendc):
    if ascendc.is_device:
        pytest.skip("a trap leaves the device unusable")
    compiled, _ = compile_with_report(lambda x, index: x.gather(1, index))
    with pytest.raises(RuntimeError, match="out of"):
        compiled(whole_numbers(3, 9), torch.tensor([[0, 9]] * 3))


@pytest.mark.parametrize("ending", ["\\", "??/", "\\ \t", "*/ \f #error"])
def test_a_source_line_stays_a_comment(ending, tmp_path):
    path, names = tmp_path / "model.py", {}
    path.write_text(f"def function(x):\n    return x + 1  # remark {ending}\n")
    exec(compile(path.read_text(), path, "exec"), names)
    (kernel,) = check(names["function"], whole_numbers(9)).kernels
    (line,) = (line for line in kernel.source.splitlines() if "remark" in line)
    assert line.startswith("//") and line.isprintable()
    assert not line.rstrip().endswith(("\\", "??/"))
