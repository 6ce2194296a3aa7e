"""Generated kernels give eager's values in the interpreter, on each of the generator's paths."""

import ast
import importlib.util
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import mfusion_backend
from benchmarks.cases import DTYPES, Case, Settings
from benchmarks.checking import check_kernel
from benchmarks.fused import KERNELS
from benchmarks.models import MODELS
from benchmarks.workloads import kernel_workload
from mfusion_backend import fuse
from mfusion_backend.backend import Compiler
from mfusion_backend.runtime.triton import offline
from mfusion_backend.runtime.triton.errors import DoesNotFit
from mfusion_backend.toolchains import triton as toolchain
from tests import machines
from tests.codegen.triton.shaped_programs import ONCE_SCALAR, WINDOWS, crossing, five_points
from tests.support import (
    EXACT,
    assert_compiled,
    assert_same,
    check,
    compile_with_report,
    whole_numbers,
)


@pytest.fixture(autouse=True)
def interpreter():
    yield from machines.enter("interpreter")


def source_of(report):
    return "\n".join(kernel.source for kernel in report.kernels)


def explain(function, *args):
    options = {"kernel_generator": "triton", "soc": "Ascend910B4"}
    return mfusion_backend.explain(function, *args, options=options)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("name", KERNELS)
@torch.no_grad()
def test_benchmark_kernels(name, dtype):
    workload = kernel_workload(Case(name, "small", dtype, "static"), Settings("mfusion"))
    compiled, report = compile_with_report(workload.function)
    found, expected = workload.run_once(compiled), workload.run_once(workload.function)
    check_kernel(found, expected, DTYPES[dtype], "mfusion")
    assert report.kernels and not report.fallbacks


@torch.no_grad()
def test_a_small_llama():
    module = MODELS["llama"].build(tiny=True)
    inputs = MODELS["llama"].inputs(module)
    compiled, report = compile_with_report(lambda: module(**inputs)[0])
    torch.testing.assert_close(compiled(), module(**inputs)[0], rtol=1e-4, atol=1e-5)
    assert report.kernels and not report.fallbacks


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: x.cumsum(1).flip(1) + x, (50, 33)),
        (lambda x: x.cumsum(1).flip(1) + x, (2, 30_000)),
    ],
    ids=["short rows", "long rows"],
)
def test_a_block_that_is_read_in_another_order_is_spilled(function, shape):
    report = check(function, whole_numbers(*shape), kernels=1, **EXACT)
    assert "work0 + tl.program_id(0)" in source_of(report)


def test_one_kernel_serves_rows_that_fit_on_chip_and_rows_that_do_not():
    def centred(x):
        return x - x.amax(1, keepdim=True)

    compiled, report = compile_with_report(centred, dynamic=True)
    for length in (100, 2, 128, 129, 3001):
        assert_same(compiled, centred, torch.randn(43, length), **EXACT)
    assert_compiled(report, 1)
    assert source_of(report).count("for task") == 2


def test_a_split_reduction_too_wide_for_the_chip_accumulates_in_memory(monkeypatch):
    def sums(x):
        centred = x - x.amax(1, keepdim=True)
        return centred, centred.sum(0)

    solved = toolchain.triton_target
    monkeypatch.setattr(
        toolchain, "triton_target", lambda chip: replace(solved(chip), fusion_bias=9)
    )
    partial, _ = check(sums, whole_numbers(41, 12_000), kernels=1, **EXACT).kernels
    assert "tl.load(work0 + (part0" in partial.source, partial.source


def test_a_run_of_tiles_shares_an_operand():
    report = check(torch.mul, torch.randn(20, 47, 2000), torch.randn(20, 1, 2000), **EXACT)
    assert "for tile" in source_of(report)


@pytest.mark.parametrize("turn", [0, pytest.param(1, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("name", WINDOWS)
def test_overlapping_loads_come_from_one_patch(name, turn):
    function, shape = WINDOWS[name]
    setups = [("Ascend910B4", torch.float32), ("Ascend950PR_9589", torch.bfloat16)]
    soc, dtype = setups[(list(WINDOWS).index(name) + turn) % 2]
    x = whole_numbers(*shape, dtype=dtype)
    assert "patch0" in source_of(check(function, x, options={"soc": soc}, **EXACT))


@pytest.mark.parametrize("soc", ["Ascend910B4", "Ascend950PR_9589"])
def test_a_patch_may_serve_a_single_point(soc, monkeypatch):
    solved = toolchain.triton_target
    monkeypatch.setattr(toolchain, "triton_target", lambda chip, room=1: solved(chip, 1e-4))
    report = check(five_points, whole_numbers(9, 12), options={"soc": soc}, **EXACT)
    assert "patch0" in source_of(report) and not report.kernels[0].constants
    assert report.kernels[0].verdict.accepted


def test_a_patch_serves_any_number_of_rows():
    compiled, report = compile_with_report(five_points)
    for rows in (40, 5, 301):
        torch._dynamo.mark_dynamic(x := whole_numbers(rows, 50), 0)
        torch.testing.assert_close(compiled(x), five_points(x), **EXACT)
    assert_compiled(report, 1)
    assert "patch0" in source_of(report)


def test_a_patch_never_reaches_outside_its_tensor():
    def stencil(x):  # its first corner lies before the start of `x`
        return sum(x[start : start + 360].view(18, 20)[:, :18] for start in (0, 19, 20, 21, 40))

    check(stencil, whole_numbers(400), **EXACT)


@pytest.mark.parametrize("name", ONCE_SCALAR)
def test_forms_that_avoid_a_scalar_loop(name):
    function, make = ONCE_SCALAR[name]
    assert not check(function, make(), **EXACT).fallbacks


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_reshape_whose_axes_cross_is_stored_unless_in_a_region(dynamic):
    x = whole_numbers(40, 60)
    report = check(crossing, x, kernels=1, dynamic=dynamic, **EXACT)
    assert len(report.kernels) == 2 and "//" not in report.kernels[0].tile_program
    assert len(check(fuse.by_register(crossing), x, dynamic=dynamic, **EXACT).kernels) == 1


def test_axes_that_cross_into_a_dense_result_are_split_anew():
    (kernel,) = check(lambda x: x.t().reshape(40, 60) + 1, whole_numbers(40, 60), **EXACT).kernels
    assert "//" not in kernel.tile_program


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: (x.sum(0), x.sum(1)), (100, 1000)),
        (lambda x: (x - x.amax(0)).sum(1), (400, 5200)),
        (lambda x: (x - x.amax(1, keepdim=True)).sum(0), (100, 1000)),
    ],
    ids=["side by side", "columns first", "rows first"],
)
def test_a_region_with_row_and_column_reductions_is_spread_over_the_cores(function, shape):
    x = whole_numbers(*shape)
    first, combining = check(fuse.by_register(function), x, kernels=1, **EXACT).kernels
    assert first.grid >= 10
    assert combining.bytes_moved < x.nbytes / 7


@pytest.mark.parametrize("length", [7, 5000])
def test_a_single_row_of_integers_is_scanned(length):
    x = whole_numbers(length, dtype=torch.int32)
    check(lambda x: (x.cumsum(0, dtype=torch.int32), (x > 0).cumsum(0)), x, **EXACT)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16])
def test_narrow_integers_wrap_over_rows_of_several_blocks(dtype):
    def totals(x):
        return x.sum(1, dtype=dtype), x.cumsum(1, dtype=dtype), x - x.amax(1, keepdim=True)

    check(totals, torch.randint(-99, 99, (2, 20_000)).to(dtype), **EXACT)


def test_64_bit_indices(monkeypatch):
    def mixed(x, rows):
        return x[rows].cumsum(1), x.t().contiguous(), x.sum(), x.argmax(1), x[:, ::2] * x[:, 1::2]

    narrow = Compiler.toolchain
    monkeypatch.setattr(Compiler, "toolchain", lambda *args: narrow(*args).widened())
    args = whole_numbers(300, 334), torch.randint(300, (7,))
    for dynamic in (False, True):
        report = check(mixed, *args, dynamic=dynamic, **EXACT)
        assert "tl.arange(0, I1).to(tl.int64)" in source_of(report)


def test_an_integer_argument_beyond_int32_widens_the_kernel():
    def offset(x, n):
        return x + torch.arange(x.shape[0]) * 3 + n

    compiled, _ = compile_with_report(offset, dynamic=True)
    for n in (5, 2**31 - 2, -(2**40), 7):
        assert_same(compiled, offset, torch.arange(9), n)


def test_tiles_shrink_until_the_vendors_compiler_takes_them(monkeypatch):
    solved, ask, verdicts = toolchain.triton_target, offline.check_all, []

    def too_roomy(chip, room=1):
        return solved(replace(chip, on_chip_bytes=8 * chip.on_chip_bytes), room)

    def recording(*args, **settings):
        verdicts.extend(found := ask(*args, **settings))
        return found

    monkeypatch.setattr(toolchain, "triton_target", too_roomy)
    monkeypatch.setattr(offline, "check_all", recording)
    x = torch.empty(1 << 26, device="meta")
    (kernel,) = explain(torch.add, x, x.clone()).kernels
    assert verdicts[0].does_not_fit
    assert kernel.verdict.accepted


def test_shrinking_ends_if_nothing_fits(monkeypatch):
    overflow = offline.Verdict(error="ub overflow, requires 2 bits while 1 bits available")
    monkeypatch.setattr(offline, "check_all", lambda *args, **settings: [overflow])
    with pytest.raises(Exception, match=f"{DoesNotFit.__name__}|ub overflow"):
        explain(torch.neg, torch.ones(100_000))


def test_explain_gives_what_triton_compile_takes_and_the_verdict():
    (kernel,) = explain(lambda x: x.softmax(1), torch.randn(5000, 333)).kernels
    (function,) = (
        n for n in ast.parse(kernel.source).body if getattr(n, "name", "") == kernel.name
    )
    assert [argument.arg for argument in function.args.args] == list(kernel.signature)
    assert kernel.signature == {"in0": "*fp32", "out0": "*fp32"} | dict.fromkeys(
        kernel.constants, "constexpr"
    )
    assert kernel.options == {"enable_fp_fusion": False}
    assert 36 <= kernel.grid <= 40
    assert kernel.bytes_moved == 2 * 5000 * 333 * 4
    assert kernel.verdict.accepted and not kernel.verdict.scalar_loops
    assert 0 < kernel.verdict.ub_bytes <= 192 << 10


def test_the_users_source_lines_stay_comments(tmp_path):
    path = tmp_path / "odd.py"
    path.write_text('def f(x):\n    return F.relu(x) + len("""\'\x0c\u2028""")  # é \\\n', "utf-8")
    module = importlib.util.module_from_spec(importlib.util.spec_from_file_location("odd", path))
    module.__spec__.loader.exec_module(module)
    module.F = F
    source = source_of(check(module.f, torch.randn(5), kernels=1))
    mentions = [line for line in source.splitlines() if "F.relu" in line or "é" in line]
    assert mentions and all(line.startswith("# ") for line in mentions)
