import pytest
import torch
import torch.nn.functional as F

from mfusion_backend.frontend.decompositions import decompositions
from mfusion_backend.frontend.lowerings import find_lowering
from tests.opinfo.operators import PAGE, current_page, lowered_examples
from tests.support import check

aten = torch.ops.aten

# Core ops of other kinds: sorts, transforms, draws, and questions about sizes or data.
OTHER_KINDS = {
    *(aten.sort, aten.topk, aten._fft_r2c, aten._fft_c2r, aten.rand, aten.randn, aten.randperm),
    *(aten.nonzero, aten._local_scalar_dense),
    *(aten.sym_size, aten.sym_stride, aten.sym_numel, aten.sym_storage_offset),
}
# Tracing rewrites these, or the importer handles them itself, so a whole program checks each.
WITHOUT_A_ROW = {
    "aten.adaptive_avg_pool1d.default": lambda x: F.adaptive_avg_pool1d(x[0], 3),
    "aten.avg_pool1d.default": lambda x: F.avg_pool1d(x[0], 2),
    "aten.as_strided.default": lambda x: x.as_strided((3, 2), (2, 1)) + 1,
    "aten._native_batch_norm_legit.default": lambda x: aten._native_batch_norm_legit(
        x, None, None, x.new_zeros(3), x.new_ones(3), True, 0.1, 1e-5
    ),
    "aten.resize_.default": lambda x: aten.resize_.default(x + 1, [4, 5]) * 2,
    "aten.upsample_nearest2d.vec": lambda x: aten.upsample_nearest2d.vec(x, [5, 7], None),
    "aten.upsample_bilinear2d.vec": lambda x: aten.upsample_bilinear2d.vec(x, [5, 7], False, None),
    "aten.var.dim": lambda x: aten.var.dim(x, [1]),
}


def core_ops():
    names = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
    parts = (name.partition(".") for namespace, _, name in names if namespace == "aten")
    ops = (getattr(getattr(aten, packet), overload or "default") for packet, _, overload in parts)
    return [op for op in ops if torch.Tag.core in op.tags and "sym_is_" not in str(op)]


def test_core_aten_is_generated():
    ops = [op for op in core_ops() if op.overloadpacket not in OTHER_KINDS]
    ops = [op for op in ops if str(op) not in WITHOUT_A_ROW]
    assert len(ops) > 150
    assert not [op for op in ops if not find_lowering(op) and op not in decompositions()]
    assert not [op for op in ops if not lowered_examples(str(op.overloadpacket))]


@pytest.mark.parametrize("name", WITHOUT_A_ROW)
def test_core_ops_without_a_row_are_generated(name):
    assert not check(WITHOUT_A_ROW[name], torch.randn(2, 3, 4, 5)).library_calls


@pytest.mark.skipif(not torch.__version__.startswith("2.16."), reason="the table is for torch 2.16")
def test_the_table_is_current():
    assert PAGE.read_text() == current_page(), "run `python -m tests.opinfo.operators`"
