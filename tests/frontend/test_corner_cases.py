"""Ops whose traced form differs from what eager does."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import EXACT, assert_same, check, compile_with_report, whole_numbers


@pytest.mark.parametrize("value", [2.5, torch.tensor(-3.0)])
def test_index_fill_counts_negative_indices_from_the_end(value):
    def function(x, index, value):
        return x.index_fill(1, index, value), x[0, 0].index_fill(0, index[:1], value)

    check(function, whole_numbers(3, 20), torch.tensor([-1, 4, -20]), value, **EXACT)


def test_as_strided_offset_counts_from_the_storage_on_every_call():
    def function(x):
        return x.as_strided((2, 2), (1, 2), 1) + 1

    compiled, report = compile_with_report(function)
    for start in (10, 0, 5):
        assert_same(compiled, function, torch.arange(40.0)[start : start + 20])
    assert len(report.kernels) == 1


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 3, 1, 2), (3, 2, 1, 0)])
@pytest.mark.parametrize("dynamic", [False, True])
def test_strides_are_eagers_where_tracing_predicts_others(order, dynamic):
    def function(x):
        normed = (F.batch_norm(y, None, None, training=True) for y in (x, x[0]))
        return x.roll(1, 1), torch.roll(x, (1, 2), dims=(2, 3)), x.roll(3), F.logsigmoid(x), *normed

    check(function, torch.randn(3, 4, 6, 5).permute(order), dynamic=dynamic)


def test_unpooling_keeps_channels_last():
    x = torch.randn(2, 3, 4, 4).contiguous(memory_format=torch.channels_last)
    check(F.max_unpool2d, *F.max_pool2d(x, 2, return_indices=True), 2, **EXACT)


@pytest.mark.parametrize("aligns_corners", [False, True])
def test_affine_grid(aligns_corners):
    def function(flat, solid):
        sizes = ((flat, (2, 3, 5, 19)), (solid, (2, 1, 4, 2, 3)))
        return [F.affine_grid(theta, size, aligns_corners) for theta, size in sizes]

    check(function, torch.randn(2, 2, 3), torch.randn(2, 3, 4))


def test_a_bag_s_maximum_is_nan_only_if_its_first_row_is():
    table = torch.tensor([[1.0, torch.nan], [torch.nan, 2.0], [3.0, -torch.inf]])
    bags = torch.tensor([0, 1, 2, 1, 2]), torch.tensor([0, 3, 3])
    check(lambda x, ids, starts: F.embedding_bag(ids, x, starts, mode="max"), table, *bags, **EXACT)


def test_half_precision_alpha_rounds_as_eager_s_vector_loop_does():
    """Eager rounds the last few elements of a tensor twice, so there it disagrees with itself."""
    a, b = torch.randn(2, 4096).bfloat16()
    check(lambda a, b: (a.add(b, alpha=0.3), a.sub(b, alpha=1.7)), a, b, **EXACT)


def test_unsafe_splits_are_views():
    x = torch.randn(6, 4)
    compiled, _ = compile_with_report(lambda x: x.unsafe_chunk(3))
    assert [part.data_ptr() for part in compiled(x)] == [part.data_ptr() for part in x.chunk(3)]


def test_a_library_batch_norm_keeps_half_running_statistics():
    def function(x, *per_channel):
        return torch.ops.aten._batch_norm_with_update(x, *per_channel, 0.1, 1e-5)[0]

    check(function, torch.randn(5, 3, 4).bfloat16(), *(torch.rand(3).bfloat16() for _ in range(4)))
