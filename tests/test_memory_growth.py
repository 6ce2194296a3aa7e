"""Memory grows as eager's does, whatever the first call's sizes were, and is released."""

import ctypes
import gc
import itertools
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from mfusion_backend.backend import Compiler
from mfusion_backend.frontend.symbols import Symbols
from mfusion_backend.ir import sizes
from mfusion_backend.options import Options
from mfusion_backend.schedule.plan import Code
from tests import machines

pytestmark = pytest.mark.usefixtures("without_matrix_units")
attend = F.scaled_dot_product_attention
SCALE = 100_000
MAX_BYTES_PER_ELEMENT = 100  # of eager's largest tensor; a further power of SCALE is far beyond it


def list_buffer_bytes(compiled):
    """Symbolic sizes of the tensors that kernels write, their workspaces and their scratch."""
    for op in compiled.graph.ops:
        for x in op.results if op.name == "fused" else ():
            yield sizes.span(x.shape, x.strides) * x.dtype.itemsize
    for _, built, _ in compiled.launches:
        yield from built.code.workspaces
        yield from (x.size * x.dtype.itemsize for x in built.kernel.workspaces)
        if isinstance(built.code, Code):
            yield built.code.scratch


def check_growth(function, *args):
    """Scales each dynamic size, and each pair of them, in the forward and the backward plan."""
    graphs = []
    compiler = Compiler(Options(**machines.current.options), graphs.append)
    result = torch.compile(function, backend=compiler, dynamic=True)(*args)
    torch.testing.assert_close(result, function(*args), rtol=1e-4, atol=1e-4)
    assert any(compiled.launches for compiled in graphs)
    for compiled in graphs:
        symbols = Symbols("cpu")
        values = (node.meta.get("val") for node in compiled.module.graph.nodes)
        types = [symbols.type_of(x) for x in values if torch.is_tensor(x)]
        eager_sizes = [sizes.span(x.shape, x.strides) for x in types]
        hints, buffers = symbols.hints | compiled.graph.hints, set(list_buffer_bytes(compiled))
        for scaled in itertools.combinations_with_replacement(hints, 2):
            bindings = hints | {symbol: hints[symbol] * SCALE for symbol in scaled}
            limit = MAX_BYTES_PER_ELEMENT * max(sizes.evaluate(n, bindings) for n in eager_sizes)
            assert not [n for n in buffers if sizes.evaluate(n, bindings) > limit], scaled


def make_leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def test_attention_stores_no_scores_after_short_sequences(machine):
    if machine.is_device:
        pytest.skip("a device's attention is its vendor's op")

    def function(q, k, v):
        return attend(q, k, v, is_causal=True, scale=0.3).sin()

    check_growth(function, *make_leaves((2, 3, 20, 32), (2, 3, 24, 32), (2, 3, 24, 32)))


@pytest.mark.parametrize(
    "function, query_shape, key_shape",
    [
        (attend, (1, 2, 20, 600), (1, 2, 24, 600)),
        (attend, (1, 1, 2, 32), (1, 1, 40_000, 32)),
        (lambda q, k, v: attend(q, k, v) + attend(q, k, v * 2), (2, 3, 20, 32), (2, 3, 24, 32)),
        (lambda q, k, v: attend(q, k, v).sum(), (2, 3, 5, 4), (2, 3, 6, 4)),
    ],
    ids=["wide heads", "few queries", "shared scores", "summed result"],
)
def test_forward_attention_is_tiled_whatever_it_costs(function, query_shape, key_shape):
    check_growth(function, *map(torch.randn, (query_shape, key_shape, key_shape)))


def test_attention_with_a_concatenated_mask():
    def function(q, k, mask):
        mask = torch.cat([mask[:1] * 0, mask[1:]])
        return attend(q, k, k, mask.expand(*q.shape[:2], -1, -1))

    check_growth(function, *make_leaves((2, 3, 20, 8), (2, 3, 24, 8)), torch.randn(20, 24))


@pytest.mark.parametrize("stride, taps", [(1, 3), (2, 7)])
def test_convolution_gradients_after_a_small_image(stride, taps):
    layer = torch.nn.Conv2d(5, 6, taps, stride, padding=1)
    check_growth(lambda x: layer(x).relu(), *make_leaves((2, 5, 9, 11)))


def test_convolution_patches_are_not_stored_after_a_small_image(machine):
    layer = torch.nn.Conv2d(4, 4, 7, padding=3).requires_grad_(False)
    check_growth(lambda x: layer(x).relu(), torch.randn(2, 4, 9, 11))


def test_a_dynamic_convolution_is_right_when_its_block_shrinks():
    layer = torch.nn.Conv1d(4, 6, 3)
    compiled = torch.compile(layer, backend="mfusion", dynamic=True)
    for shape in (5, 4, 12), (3, 4, 9000), (700, 4, 5):
        x = torch.randint(-3, 4, shape).float()
        actual, expected = (
            torch.autograd.grad(f(x).sum(), layer.weight) for f in (compiled, layer)
        )
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_reductions_of_short_rows_and_broadcasts(machine):
    def function(x, y):
        return x.sin().softmax(-1).amax(-1) + x[:, :1].expand(-1, y.shape[0]).var(1)

    check_growth(function, torch.randn(64, 50), torch.randn(12))


def get_resident_bytes():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_scratch_for_long_rows_is_freed_after_the_call():
    compiled = torch.compile(
        lambda x: x.sin().softmax(-1).amax(-1), backend="mfusion", dynamic=True
    )
    compiled(torch.randn(64, 50))
    baseline = get_resident_bytes()
    compiled(torch.ones(2, 10_000_000))
    assert get_resident_bytes() - baseline < 20 << 20
