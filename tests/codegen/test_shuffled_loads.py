"""Vectors that span short rows, strided loads and nearby gathers. All read whole vectors, so their
operands lie against pages that may not be read."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from mfusion_backend.codegen.cpu import isa
from mfusion_backend.toolchains import cpu
from tests.support import EXACT, compile_with_report, fenced, whole_numbers

pytestmark = pytest.mark.skipif(isa.host_isa().vector_bytes < 32, reason="needs AVX2")
DTYPES = (torch.float32, torch.bfloat16, torch.int8, torch.float64, torch.int32, torch.float16)


@pytest.fixture(params=["host", "avx2"])
def instructions(request, monkeypatch):
    if request.param == "avx2":
        monkeypatch.setattr(cpu, "host_isa", lambda: isa.AVX2)


def kernels_between_fences(function, *args, dynamic=False):
    compiled, report = compile_with_report(function, dynamic=dynamic)
    for at_end in (False, True):
        found = compiled(*(fenced(x, at_end=at_end) for x in args))
        torch.testing.assert_close(found, function(*args), **EXACT)
    assert report.kernels and not report.fallbacks and not report.library_calls
    return report.kernels


def planes(x):
    return x.view(1, -1, 5, 5)


SHORT_ROWS = {
    "bias": (5, lambda x, y: x * y[0]),
    "row scale": (3, lambda x, y: x - y[:, :1]),
    "slice": (7, lambda x, y: x[:, 1:6] + y[:, 2:]),
    "flip": (6, lambda x, y: x.flip(1) + y),
    "roll": (5, lambda x, y: x.roll(2, 1) - y),
    "pad": (6, lambda x, y: F.pad(x, (1, 2), value=3)),
    "cat": (3, lambda x, y: torch.cat([x, -y, x[:, :1]], 1)),
    "row maximum": (5, lambda x, y: y - x.amax(1, keepdim=True)),
    "padding, added": (7, lambda x, y: F.pad(x[:, 2:], (1, 1)) + y),
    "repeat": (3, lambda x, y: x.repeat_interleave(3, 1)),
    "shifted rows": (5, lambda x, y: x[:-1] * y[0] + x[1:]),
    "padded planes": (25, lambda x, y: F.pad(planes(x), (1, 0, 0, 1))),
}


@pytest.mark.parametrize("name, dtype", [*zip(SHORT_ROWS, itertools.cycle(DTYPES))], ids=str)
def test_vectors_span_short_rows(name, dtype, instructions):
    length, function = SHORT_ROWS[name]
    args = (whole_numbers(1003, length, dtype=dtype) for _ in range(2))
    (kernel,) = kernels_between_fences(function, *args)
    assert "vectors span" in kernel.tile_program


@pytest.mark.parametrize("shape, order", [((9, 11, 6, 3), "first"), ((1, 3, 9, 203), "last")])
def test_a_window_over_small_planes_or_few_channels(shape, order, instructions):
    layout = torch.channels_last if order == "last" else torch.contiguous_format
    x = whole_numbers(*shape).contiguous(memory_format=layout)

    def depthwise(x, weight):
        return F.conv2d(x, weight, padding=1, groups=shape[1])

    (kernel,) = kernels_between_fences(depthwise, x, whole_numbers(shape[1], 1, 3, 3))
    assert "vectors span" in kernel.tile_program


def test_any_number_of_short_rows():
    compiled, report = compile_with_report(lambda x, weight: x * weight)
    weight = whole_numbers(5)
    for rows in (500, 2, 15, 16, 17, 4099):
        x = fenced(whole_numbers(rows, 5), at_end=True)
        torch._dynamo.mark_dynamic(x, 0)
        assert torch.equal(compiled(x, weight), x * weight)
    (kernel,) = report.kernels
    assert "vectors span" in kernel.tile_program


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool], ids=str)
def test_strided_loads(dtype, dynamic, instructions):
    def every_few(x):
        return [x[::step].clone() for step in (2, 3, 5, 8)], x.flip(0)[::2].clone()

    kernels_between_fences(every_few, whole_numbers(841, dtype=dtype), dynamic=dynamic)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32], ids=str)
@pytest.mark.parametrize("length", [5, 40, 700])
def test_gathers_near_and_far(length, dtype, instructions):
    rising = torch.arange(3 * length) // 3
    index = torch.cat(
        [rising, rising.flip(0), torch.randint(length, (100,)), rising[-1].repeat(40)]
    )
    x = torch.arange(3 * length).view(3, length).to(dtype)
    (kernel,) = kernels_between_fences(lambda x, index: x[:, index], x, index)
    assert "llvm.x86.avx" in kernel.source


def test_the_next_tile_is_fetched_only_where_that_pays():
    def fetches(function, *shape):
        (kernel,) = kernels_between_fences(function, whole_numbers(*shape))
        return kernel.tile_program.count("fetch")

    assert fetches(lambda x: x - x.amax(1, keepdim=True), 2000, 1000) == 2
    assert fetches(lambda x: x.t().contiguous() + 1, 2000, 1000) == 2
    assert fetches(lambda x: x - x.amax(1, keepdim=True), 200, 1000) == 0
    assert fetches(lambda x: x + 1, 2000, 1000) == 0
