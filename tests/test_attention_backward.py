"""The tiled backward of scaled_dot_product_attention on the CPU."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from mfusion_backend import fuse
from tests.support import assert_same, compile_with_report

pytestmark = pytest.mark.usefixtures("without_matrix_units")
attend = F.scaled_dot_product_attention


def make_inputs(query_count, key_count, *, batch=1, heads=2, groups=2, width=16, **settings):
    shapes = [(batch, heads, query_count, width), *[(batch, groups, key_count, width)] * 2]
    return [torch.randn(shape, requires_grad=True, **settings) for shape in shapes]


def with_gradients(function):
    def run(*args):
        result = function(*args)
        tangent = torch.arange(result.numel()).cos().reshape(result.shape).to(result.dtype)
        return torch.autograd.grad(result, [x for x in args if x.requires_grad], tangent)

    return run


def check_tiled(function, *calls, dynamic=False, tolerance=2e-5):
    """Returns the tile programs of the kernels that iterate over tiles of scores."""
    compiled, report = compile_with_report(function, dynamic=dynamic)
    for args in calls:
        runs = map(with_gradients, (compiled, function))
        assert_same(*runs, *args, rtol=tolerance, atol=tolerance)
    assert not report.library_calls and not report.fallbacks, report
    programs = [x.tile_program for x in report.kernels if "interleave" in x.tile_program]
    assert programs, report
    return programs


def attend_causally(q, k, v):
    return attend(q, k, v, is_causal=True, enable_gqa=q.shape[1] != k.shape[1])


@pytest.mark.parametrize(
    "query_count, key_count, settings",
    [
        (450, 301, {"heads": 1, "groups": 1}),
        (130, 500, {"batch": 2, "heads": 6, "groups": 2}),
        (300, 300, {"heads": 3, "groups": 1, "width": 8}),
    ],
)
def test_causal_gradients_take_one_kernel_that_skips_masked_tiles(query_count, key_count, settings):
    (program,) = check_tiled(attend_causally, make_inputs(query_count, key_count, **settings))
    assert ", up to " in program


def test_dynamic_sizes_far_from_the_first_call():
    calls = [
        make_inputs(12, 20, batch=2, heads=3, groups=3),
        make_inputs(700, 450, batch=3, heads=2, groups=2),
        make_inputs(2, 3, batch=2, heads=5, groups=5),
    ]
    assert len(check_tiled(attend_causally, *calls, dynamic=True)) == 1


def test_lengths_that_become_dynamic_on_the_second_call():
    """The keys and the values then have different symbols for their one length."""
    calls = (make_inputs(length, length) for length in (48, 64, 500))
    assert len(check_tiled(attend_causally, *calls, dynamic=None)) == 2


@pytest.mark.parametrize("query_count, key_count", [(1, 300), (300, 5)])
def test_few_queries_or_keys_need_no_tiles(query_count, key_count):
    compiled, report = compile_with_report(attend_causally)
    runs = map(with_gradients, (compiled, attend_causally))
    assert_same(*runs, *make_inputs(query_count, key_count), rtol=2e-5, atol=2e-5)
    assert report.kernels and not report.library_calls


def test_a_padded_mask_with_a_causal_part_skips_no_tile():
    def function(q, k, v):
        rows, columns = torch.arange(400)[:, None], torch.arange(290)
        bias = torch.where(columns <= rows, 0.0, -torch.inf)
        return attend(q, k, v, F.pad(torch.where(rows < 9, 0.0, bias), (0, 10)))

    (program,) = check_tiled(function, make_inputs(400, 300))
    assert ", up to " not in program


def test_half_gradients_accumulate_in_fp32():
    inputs = make_inputs(600, 200, dtype=torch.bfloat16)
    compiled, _ = compile_with_report(attend_causally)
    exact = with_gradients(attend_causally)(*(x.double() for x in inputs))
    results = (with_gradients(f)(*inputs) for f in (compiled, attend_causally))
    for actual, eager, expected in zip(*results, exact, strict=True):
        assert (actual - expected).norm() < 1.2 * (eager - expected).norm()


def attend_in_region(q, k, v):
    with fuse.by_register():
        return attend(q.sin(), k, v).cos()


PROGRAMS = {
    "one tensor, twice": lambda q, k, v: attend(*[attend(q, q, q)] * 3) + k * v,
    "shared values": lambda q, k, v: attend(q, k, v) + attend(k, q, v, is_causal=True),
    "repeated heads": lambda q, k, v: attend(q, *(x[:, :1].repeat(1, 2, 1, 1) for x in (k, v))),
    "constant queries": lambda q, k, v: attend(q.detach(), k, v) + q,
    "checkpoint": lambda *args: checkpoint(attend_in_region, *args, use_reentrant=False),
    "region": attend_in_region,
    "sum": lambda *args: attend(*args).sum(),
    "mean over tokens": lambda *args: attend(*args).mean(2),
    "one query repeated": lambda q, k, v: attend(q[:, :, :1].expand_as(q), k, v),
    "one head broadcast": lambda q, k, v: attend(q, *(x[:, :1].expand_as(q) for x in (k, v))),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_surrounding_ops_do_not_prevent_tiling(name):
    check_tiled(PROGRAMS[name], make_inputs(310, 310))
