"""Arguments for ATen ops, recorded while OpInfo's samples run in eager."""

import functools
import itertools
import warnings
from collections import defaultdict
from contextlib import suppress

import torch
from torch.testing._internal import common_methods_invocations as database
from torch.testing._internal.common_utils import set_rng_seed
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from mfusion_backend.frontend.interpolation import OP_NAMES

aten = torch.ops.aten
_DTYPES = (torch.float32, torch.int64, torch.bool)
_SAMPLES = 8  # of each OpInfo
_KEPT = 8  # of each ATen op, on floats and on integers


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = defaultdict(list)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        call = args, kwargs or {}
        result = op(*args, **call[1])
        tensors = [x for x in tree_leaves((call, result)) if torch.is_tensor(x)]
        if tensors and all(x.dtype in _DTYPES and x.layout == torch.strided for x in tensors):
            kept = self.calls[str(op.overloadpacket), any(x.is_floating_point() for x in tensors)]
            if len(kept) < _KEPT and tensors[0].numel():
                kept.append((op, *tree_map_only(torch.Tensor, torch.Tensor.detach, call)))
        return result


def _run_samples(op, dtype):
    has_gradient = dtype.is_floating_point and op.supports_autograd
    samples = op.sample_inputs_func(op, "cpu", dtype, has_gradient)
    for sample in itertools.islice(samples, _SAMPLES):
        results = tree_leaves(op.op(sample.input, *sample.args, **sample.kwargs))
        if roots := [y for y in results if torch.is_tensor(y) and y.requires_grad]:
            torch.autograd.backward(roots, [y.detach() for y in roots])


def _others():
    """Ops that eager's CPU does not reach in those samples."""
    x, row, ids = torch.rand(2, 4, 4, 4), torch.rand(4), torch.arange(4)
    small, ones, edges = torch.ones(32, 32, dtype=torch.int8), [1, 1], [1] * 6
    for op in (aten.__and__, aten.__or__, aten.__xor__, aten.__lshift__, aten.__rshift__):
        yield op.Tensor, ids, ids
    for op in (aten.cauchy, aten.exponential, aten.log_normal, aten.normal_functional, aten.random):
        yield op.default, x
    for op in (aten.uniform, aten.zero, aten.detach_copy, aten.lift_fresh_copy):
        yield op.default, x
    for kind in ("reflection", "replication"):
        yield getattr(aten, f"{kind}_pad3d").default, x, edges
        yield getattr(aten, f"{kind}_pad3d_backward").default, torch.rand(2, 6, 6, 6), x, edges
    yield aten._embedding_bag_forward_only.default, x[0, 0], ids, ids
    yield aten._fused_rms_norm.default, x, [4], row, 1e-5
    yield aten._fused_rms_norm_backward.default, x, x, [4], x[..., :1], row, [True, True]
    yield aten._int_mm.default, small, small
    yield aten._is_all_true.default, x > 0
    yield aten._is_any_true.default, x > 0
    yield aten._logcumsumexp.default, x, 1
    yield aten._native_batch_norm_legit_functional.default, x, row, row, row, row, True, 0.1, 1e-5
    yield aten._native_batch_norm_legit_no_training.default, x, row, row, row, row, 0.1, 1e-5
    yield aten._native_batch_norm_legit.no_stats, x, row, row, True, 0.1, 1e-5
    yield aten._reshape_copy.default, x, [-1]
    yield aten._scaled_dot_product_flash_attention_for_cpu.default, x, x, x
    attention_backward = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    yield attention_backward, x, x, x, x, x, x[..., 0], 0.0, False
    yield aten._unsafe_index.Tensor, row, [ids]
    yield aten._unsafe_index_put.default, row, [ids], row
    yield aten._upsample_bilinear2d_aa.default, x, [2, 2], False
    yield aten._upsample_bicubic2d_aa.default, x, [2, 2], False
    for (mode, rank), name in OP_NAMES.items():
        image, flags = torch.rand(1, 2, *[4] * rank), [] if "nearest" in mode else [False]
        yield getattr(aten, name).default, image, [6] * rank, *flags
        yield (
            getattr(aten, f"{name}_backward").default,
            image,
            [4] * rank,
            [1, 2, *[3] * rank],
            *flags,
        )
    yield aten._weight_norm_interface.default, x[0, 0], row[:, None]
    yield aten.affine_grid_generator.default, torch.rand(2, 2, 3), [2, 4, 4, 4], False
    yield aten.col2im.default, x[0], [2, 2], ones, ones, [0, 0], ones
    settings, filters = (ones, [0, 0], ones, False, [0, 0], 1), torch.rand(4, 4, 1, 1)
    yield aten.convolution.default, x, filters, None, *settings
    yield aten.convolution_backward.default, x, x, filters, [4], *settings, [True] * 3
    yield aten.copy.default, x, row
    yield aten.geometric.default, x, 0.5
    yield aten.hamming_window.default, 8
    yield aten.hann_window.default, 8
    yield aten.im2col.default, x, ones, ones, ones, ones
    yield aten.native_dropout.default, x, 0.5, True
    yield aten.resize.default, x, [3]
    yield aten.resize_as.default, x, row
    yield aten.searchsorted.Tensor, row, x
    yield aten.select_copy.int, x, 0, 1
    yield aten.slice_copy.Tensor, x
    yield aten.split_copy.Tensor, x, 1
    yield aten.true_divide.Tensor, x, row
    yield aten.unsafe_split_with_sizes.default, x, ones


@functools.cache
def examples():
    """Lists of (overload, args, kwargs), by the op's name and whether it is on floats."""
    set_rng_seed(0)
    with _Recorder() as recorder, warnings.catch_warnings(action="ignore"):
        for op, dtype in itertools.product(database.op_db, _DTYPES[:2]):
            if op.supports_dtype(dtype, "cpu"):
                with suppress(RuntimeError, AssertionError):  # no gradient, or no CPU kernel
                    _run_samples(op, dtype)
    for op, *args in _others():
        recorder.calls[str(op.overloadpacket), True].append((op, args, {}))
    sized = aten.repeat_interleave.Tensor, [torch.arange(3)], {"output_size": 3}
    recorder.calls["aten.repeat_interleave", False].append(sized)
    return dict(recorder.calls)
