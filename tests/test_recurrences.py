"""Unrolled loops whose index expressions nest. Work is counted in the scheduler's nodes."""

import functools

import pytest
import torch
import torch.nn.functional as F

from benchmarks import growth
from benchmarks.recurrences import STEPS
from mfusion_backend import fuse
from mfusion_backend.errors import FusionError, FusionWarning
from mfusion_backend.ir.sizes import symbol
from mfusion_backend.schedule import algebra
from mfusion_backend.schedule.nodes import Axis, Index, Node
from tests.support import assert_same, check, compile_with_report

TOLERANCE = {"rtol": 1e-4, "atol": 1e-4}
MAX_NODES_PER_STEP = 6000
REPRESENTATIVE = ("reshape_and_transpose", "append_column", "assign_column", "roll_both_axes")


def mark_others_exhaustive(*selected):
    return [
        name if name in selected else pytest.param(name, marks=pytest.mark.exhaustive)
        for name in STEPS
    ]


def build_program(name, step_count):
    torch.manual_seed(0)
    function, inputs = growth.RECURRENCES[name](step_count * growth.OPS_PER_STEP)
    return function, *inputs


@pytest.fixture
def created_nodes(monkeypatch):
    """The op of each node that the scheduler creates, in fusion's trials too."""
    ops, initialize = [], Node.__init__

    def record_node(node, op, *args):
        ops.append(op)
        initialize(node, op, *args)

    monkeypatch.setattr(Node, "__init__", record_node)
    return ops


@pytest.mark.parametrize(
    "name",
    mark_others_exhaustive(
        *REPRESENTATIVE,
        *("permute_without_arithmetic", "shift_window", "assign_block", "assign_strided"),
        *("pad_circular", "pad_reflect", "where_shifted", "shuffle_pixels", "assign_row_from_all"),
    ),
)
def test_scheduling_work_per_step_is_bounded(name, created_nodes):
    check(*build_program(name, 16), **TOLERANCE)
    assert 0 < len(created_nodes) < 16 * MAX_NODES_PER_STEP


@pytest.mark.parametrize("name", REPRESENTATIVE)
def test_every_generator_matches_eager(name, machine):
    report = check(*build_program(name, 8), **TOLERANCE)
    assert report.kernels and not report.fallbacks


@pytest.mark.parametrize("name", ["append_column", "shift_window"])
def test_dynamic_shapes_match_eager(name, created_nodes):
    check(*build_program(name, 8), dynamic=True, **TOLERANCE)
    assert len(created_nodes) < 8 * MAX_NODES_PER_STEP


@pytest.mark.parametrize("name", ["append_column", "assign_column"])
def test_gradients_match_eager(name):
    function, x, w = build_program(name, 8)
    compiled, report = compile_with_report(function)
    x.requires_grad_()
    found, expected = (torch.autograd.grad(f(x, w).square().sum(), x) for f in (compiled, function))
    torch.testing.assert_close(found, expected, **TOLERANCE)
    assert report.kernels


def test_chained_reshapes_share_their_kernels():
    few, many = (growth.measure("reshape_and_transpose", ops, "cpu", False) for ops in (72, 288))
    assert many.kernels == few.kernels < 5


def test_a_long_accumulating_cat_is_not_flattened(created_nodes):
    """Flattened, step n would read n parts."""
    check(*build_program("append_column", 40), **TOLERANCE)
    assert len(created_nodes) < 40 * 1000


def test_slice_assignments_become_one_flat_cat():
    function, inputs = growth.slice_assignments(20 * growth.OPS_PER_STEP)
    (kernel,) = check(function, *inputs, kernels=1).kernels
    assert "where" not in kernel.tile_program


@pytest.mark.parametrize("dynamic", [False, True])
def test_overlapping_slice_assignments(machine, dynamic):
    def function(x, y):
        x = x.clone()
        x[:, 2:9] = y[:, :7] + 1
        x[:, 5:6] = x[:, 8:9] * 2
        x[:, :3] = x[:, 4:7] - 1
        x[:, -4:] = y[:, 1:5]
        return torch.cat([x[:, 1:-2], x[:, ::2], x[:, 3:4], x.flip(1)], 1)

    check(function, torch.randn(5, 17), torch.randn(5, 11), dynamic=dynamic)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_sum_of_padded_columns_takes_linear_code(machine, dtype):
    """The backward graph of a loop over `x[:, index]` has this form."""

    def function(x):
        padded = (F.pad(x[:, n : n + 1], (n, 23 - n, 0, 0)) for n in range(24))
        return functools.reduce(torch.add, padded)

    x = torch.randn(3, 24, dtype=dtype)
    x[0] = -0.0
    compiled, report = compile_with_report(function)
    found, expected = compiled(x), function(x)
    assert torch.equal(found, expected) and torch.equal(found.signbit(), expected.signbit())
    (kernel,) = report.kernels
    assert kernel.tile_program.count("add(") <= 24


def run_in_region(name, step_count, *, strict):
    function, *inputs = build_program(name, step_count)

    def run(x, w):
        with fuse.by_register(strict=strict):
            return function(x, w)

    return run, *inputs


def test_chained_reshapes_in_a_region_are_one_kernel(machine, created_nodes):
    """Multiplied out, the steps of the last index would pass 2**64."""
    check(*run_in_region("reshape_and_transpose", 12, strict=True), kernels=1)
    assert created_nodes.count("quotient") < 2000


def test_chained_reshapes_of_a_large_tensor_in_a_region(machine):
    def function(x):
        with fuse.by_register(strict=True):
            for _ in range(6):
                x = x.T.reshape(101, 1009) + 1
            return x

    check(function, torch.randn(101, 1009), kernels=1)


def test_a_region_that_expands_too_far_is_split_into_small_kernels():
    function, *inputs = run_in_region("roll_both_axes", 24, strict=False)
    compiled, report = compile_with_report(function)
    with pytest.warns(FusionWarning, match="limit of"):
        assert_same(compiled, function, *inputs)
    assert 1 < len(report.kernels) <= 8


@pytest.mark.parametrize(
    ("name", "step_count", "limit"),
    [
        ("roll_both_axes", 24, "50,000 operations"),
        ("permute_without_arithmetic", 150, "128 nested"),
    ],
)
def test_a_strict_region_past_a_limit_raises(name, step_count, limit):
    function, *inputs = run_in_region(name, step_count, strict=True)
    with pytest.raises(FusionError, match=f"limit of {limit}"):
        compile_with_report(function)[0](*inputs)


@pytest.mark.parametrize("extent", [210, symbol("n")])
def test_nested_quotients_are_analysed_once_and_without_recursion(extent, monkeypatch):
    builder = algebra.Algebra({symbol("n"): 210})
    axis = Axis(extent)
    index = Index.of(axis)
    for _ in range(2000):  # the transpose of a 6 x 35 matrix
        row = builder.quotient(index, 35)
        index = builder.combine([Index.sum([(index, 1), (row, -35)]), row], [6, 1])
    assert len(index.terms) <= 9 and all(abs(step) < 2**31 for _, step in index.terms)

    calls = []
    bounds = algebra.bounds
    monkeypatch.setattr(algebra, "bounds", lambda index: calls.append(index) or bounds(index))
    renamed = Axis(extent)
    assert algebra.Rewrite(builder, {axis: Index.of(renamed)}).index(index).axes() == {renamed}
    assert len(calls) < 3 * 2000
