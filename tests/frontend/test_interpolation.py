"""`interpolate` reads the input elements that eager's kernels read."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import fx
from torch.utils.checkpoint import checkpoint

import mfusion_backend
from mfusion_backend import typing as mt
from mfusion_backend.frontend.importer import import_graph
from mfusion_backend.frontend.interpolation import OP_NAMES
from mfusion_backend.ir.evaluate import evaluate
from mfusion_backend.torch_internals import FakeTensorMode
from tests.support import EXACT, assert_same, check, compile_with_report, whole_numbers
from tests.test_gradients import with_gradients

SCALES = (1, 2, 3, 1.01, 1.15, 2.01, 2.1, 0.5, 0.7, 1.5, 1 / 3)


def evaluate_lowering(op, x, *args, rounds_as="cpu"):
    """Return the result of the op's IR, and eager's."""
    expected, graph, mode = op(x, *args), fx.Graph(), FakeTensorMode()
    placeholder = graph.placeholder("x")
    node = graph.call_function(op, (placeholder, *args))
    placeholder.meta["val"], node.meta["val"] = mode.from_tensor(x), mode.from_tensor(expected)
    graph.output([node])
    imported = import_graph(fx.GraphModule({}, graph), rounds_as=rounds_as)
    assert all(op.name != "call" for op in imported.ops)
    return evaluate(imported, [x])[0], expected


def generate_samples(rank, count):
    """Yield an input, an output size and scales. Height plus width falls on both sides of 128."""
    rng = random.Random(rank)
    while count:
        shape = [rng.randint(1, rng.choice((7, 7 if rank == 3 else 80))) for _ in range(rank)]
        scales = [rng.choice(SCALES) for _ in shape] if rng.random() < 0.6 else []
        scaled = [int(size * scale) for size, scale in zip(shape, scales, strict=False)]
        sizes = scaled or [rng.choice((size, 2 * size, 41, rng.randint(1, 20))) for size in shape]
        if 0 not in sizes:
            x = torch.rand(1, *shape, rng.choice((1, 4))).movedim(-1, 1)
            dtype = rng.choice((torch.float32, torch.float32, torch.float64, torch.bfloat16))
            yield (x if rng.random() < 0.4 else x.contiguous()).to(dtype), sizes, scales
            count -= 1


@pytest.mark.parametrize(("mode", "rank"), OP_NAMES)
def test_lowering_matches_eager_for_random_sizes_and_scales(mode, rank):
    name, is_nearest = OP_NAMES[mode, rank], mode.startswith("nearest")
    forward, backward = (getattr(torch.ops.aten, name + end).default for end in ("", "_backward"))
    for index, (x, sizes, scales) in enumerate(generate_samples(rank, 25)):
        settings = scales if is_nearest else [index % 3 == 0, *scales]
        actual, expected = evaluate_lowering(forward, x, sizes, *settings)
        tolerance = {"rtol": 0, "atol": 2**-7 if x.dtype == torch.bfloat16 else 2e-6}
        torch.testing.assert_close(actual, expected, **EXACT if is_nearest else tolerance)
        grad = torch.rand_like(expected)
        torch.testing.assert_close(
            *evaluate_lowering(backward, grad, sizes, list(x.shape), *settings),
            **{} if x.dtype == torch.bfloat16 else {"rtol": 1e-4, "atol": 1e-5},
        )


@pytest.mark.parametrize("is_exact", [False, True])
@pytest.mark.parametrize(("size", "scale"), [(6, 1.15), (4, 2.1), (7, 0.5), (9, 1.5)])
def test_cuda_nearest_backward_sums_the_ranges_of_its_kernel(size, scale, is_exact):
    """The expected ranges are those of `nearest_neighbor_bw_compute_source_index`."""
    grad = whole_numbers(1, 1, int(size * scale))
    op = getattr(
        torch.ops.aten, OP_NAMES["nearest-exact" if is_exact else "nearest", 1] + "_backward"
    )
    arguments = grad, [grad.shape[2]], [1, 1, size], scale
    actual, _ = evaluate_lowering(op.default, *arguments, rounds_as="cuda")
    bounds = [math.ceil(index * scale - 0.5 * is_exact) for index in range(size + 1)]
    expected = [grad[..., bounds[i] : bounds[i + 1]].sum().item() for i in range(size)]
    assert actual.flatten().tolist() == expected


NEAREST_CASES = {
    "a fractional scale keeps a size": ((1, 2, 6, 4), {"scale_factor": (1.15, 1.5)}),
    "a fractional scale doubles a size": ((1, 2, 4, 3), {"scale_factor": 2.2}),
    "the generic kernel has no special case": ((1, 1, 6, 90), {"scale_factor": (1.15, 1.5)}),
    "a tie": ((1, 3, 2), {"size": 41, "mode": "nearest-exact"}),
    "a factor whose reciprocal is inexact": ((1, 2, 3), {"scale_factor": 41}),
    "an integer factor": ((1, 2, 3, 2, 4), {"scale_factor": (2, 1, 3)}),
}


@pytest.mark.parametrize("name", NEAREST_CASES)
def test_nearest_modes_and_their_gradients(name, machine):
    shape, settings = NEAREST_CASES[name]
    x = torch.randn(shape, requires_grad=True)

    def resize(x):
        return F.interpolate(x, **settings)

    check(resize, x.detach(), kernels=1, **EXACT)
    assert_same(with_gradients(compile_with_report(resize)[0]), with_gradients(resize), x)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_a_fractional_scale_that_keeps_a_size_in_a_blending_mode(mode, machine):
    def resize(x):
        return F.interpolate(x, scale_factor=(1.15, 1.5), mode=mode)

    x = torch.randn(1, 2, 6, 4, requires_grad=True)
    compiled, report = compile_with_report(resize)
    assert_same(with_gradients(compiled), with_gradients(resize), x)
    assert not report.fallbacks


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_uint8_is_blended_by_eagers_fixed_point_kernel(mode):
    def resize(image):
        return F.interpolate(image, size=(9, 7), mode=mode) // 2

    compiled, report = compile_with_report(resize)
    assert_same(compiled, resize, torch.randint(0, 256, (1, 3, 6, 4), dtype=torch.uint8))
    assert [fallback.op for fallback in report.fallbacks] == [f"aten.upsample_{mode}2d"]
    assert len(report.kernels) == 1


@pytest.mark.parametrize(
    "settings",
    [
        {"scale_factor": 1.25},
        {"scale_factor": 1.25, "mode": "bilinear"},
        {"size": (41, 100), "mode": "nearest-exact"},
    ],
)
def test_one_compile_follows_eagers_special_cases_at_every_size(settings, machine):
    def resize(x):
        return F.interpolate(x, **settings)

    compiled, report = compile_with_report(resize, dynamic=True)
    for height, width in ((8, 12), (3, 6), (2, 110)):
        assert_same(compiled, resize, torch.randn(1, 1, height, width))
    assert len(report.kernels) == 1
    assert not report.fallbacks


def test_interpolation_under_vmap():
    check(torch.vmap(lambda x: F.interpolate(x[None], scale_factor=2) + 1), torch.randn(2, 3, 4))


def resize_at_tie(x: mt.Tensor([1, 3, 2], "float32")):
    return F.interpolate(x, size=41, mode="nearest-exact")


def test_a_typed_function_reads_eagers_elements():
    assert_same(mfusion_backend.compile(resize_at_tie), resize_at_tie, torch.randn(1, 3, 2))


def test_a_checkpointed_function_reads_eagers_elements():
    def function(x):
        return checkpoint(lambda x: resize_at_tie(x).sin(), x, use_reentrant=False)

    compiled, report = compile_with_report(function)
    x = torch.randn(1, 3, 2, requires_grad=True)
    assert_same(with_gradients(compiled), with_gradients(function), x)
    assert not report.fallbacks
