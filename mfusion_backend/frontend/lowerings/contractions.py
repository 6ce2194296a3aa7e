"""Matmul, convolution and attention. Each stores its result; clustering may then fuse it away."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from mfusion_backend.frontend.array import Array, Operand, positions
from mfusion_backend.frontend.calls import is_view
from mfusion_backend.frontend.lowerings.norms import exponentials
from mfusion_backend.frontend.lowerings.pooling import slide, windows_of
from mfusion_backend.frontend.lowerings.table import Site, Unsupported, lowers
from mfusion_backend.frontend.origins import op_name
from mfusion_backend.global_state import get_global_state
from mfusion_backend.ir import sizes
from mfusion_backend.ir.graph import FLOAT_TYPES, Value
from mfusion_backend.ir.sizes import Shape, Size

_LEAST_TURNED = 256  # rows and columns; with fewer, a factor is packed only about once
_MAX_IM2COL_ELEMENTS = 20480  # as in `use_mkldnn`, in ATen's Convolution.cpp


def contract(
    site: Site, a: Array, b: Array, axes: Sequence[int], *, skips_padding: bool = False
) -> Array:
    flags = {"skips_padding": True} if skips_padding else {}
    return a.emit("contract", b, axes=tuple(axes), stored=site.operand_type(1).dtype, **flags)


def eager_skips_padding(site: Site, x_shape: Shape, taps: Sequence[Size], groups: int) -> bool:
    """Whether eager runs this convolution in oneDNN, whose kernels omit the taps that fall on
    padding. Its im2col path multiplies them by zero, which gives NaN for a non-finite weight."""
    if site.symbols.avoids_fp64 or site.operand_type(1).dtype != torch.float32:
        return False
    is_small = x_shape[0] == 1 and sizes.at_most(sizes.product(x_shape[:4]), _MAX_IM2COL_ELEMENTS)
    is_narrow = len(taps) == 1 or any(sizes.at_most(n, 3) for n in taps[-2:])
    return get_global_state().uses_onednn and not (groups == 1 and is_small and is_narrow)


def find_view_source(site: Site, position: int) -> str:
    """The name of the op whose result the argument at `position` is, or is a view of."""
    node: Any = site.node.args[position]
    while is_view(node.target):
        node = node.args[0]
    return op_name(node.target)


def product(site: Site, a: Array, b: Array) -> Array:
    """Of the matrices in the last two axes."""
    *batch, rows, depth = a.shape
    shape, shared = (*batch, rows, b.shape[-1], depth), range(len(batch))
    row, column, inner = range(len(batch), len(shape))
    left, right = a.place(shape, (*shared, row, inner)), b.place(shape, (*shared, inner, column))
    return contract(site, left, right, [inner])


def stored(site: Site, x: Array, position: int = 0) -> Array:
    """In memory, as one of the op's results."""
    type = site.types[position]
    return x.narrow(type.dtype).expand(type.shape).emit("materialize", strides=type.strides)


def kept(x: Array, order: Sequence[int] | None = None) -> Array:
    """In memory, with its axes in this order."""
    return x.emit("materialize", strides=sizes.dense_strides(x.shape, order))


def widened(*operands: Array) -> list[Array]:
    if len({x.dtype for x in operands}) > 1:
        raise Unsupported("its operands differ in dtype")
    if operands[0].dtype not in (*FLOAT_TYPES, torch.int32):
        raise Unsupported(f"kernels multiply no matrices of {operands[0].dtype}")
    return [x.widen() for x in operands]


@lowers("mm.default", "bmm.default")
def matmul(site: Site, a: Array, b: Array) -> Array:
    return stored(site, product(site, *_one_dense_along_sum(site, *widened(a, b))))


def _one_dense_along_sum(site: Site, a: Array, b: Array) -> tuple[Array, Array]:
    """In a weight's gradient, neither factor is. A CPU's tiles would each pack their rows again,
    from a few elements of each cache line, so the smaller factor is transposed once instead."""
    left, right = (site.operand_type(position).strides or () for position in (0, 1))
    rows, columns = (sizes.evaluate(n, site.symbols.hints) for n in site.shape[-2:])
    is_dense = left[-1] == 1 or right[-2] == 1
    is_on_cpu = not site.symbols.avoids_fp64
    if (
        is_dense
        or 0 in (*left, *right)  # a copy would materialize a broadcast
        or min(rows, columns) < _LEAST_TURNED
        or not is_on_cpu
        or site.builder.origin.region
    ):
        return a, b
    if rows < columns:  # at a tie the right one, which Q, K and V share
        return kept(a), b
    order = (*range(b.rank - 2), b.rank - 1, b.rank - 2)
    return a, kept(b, order)


@lowers("_int_mm")
def int8_matmul(site: Site, a: Array, b: Array) -> Array:
    return stored(site, product(site, a.to(torch.int32), b.to(torch.int32)))


@lowers("mv")
def matrix_times_vector(site: Site, a: Array, b: Array) -> Array:
    return stored(site, product(site, *widened(a, b.unsqueeze(1))).reshape(site.shape))


@lowers("addmm.default", "baddbmm.default")
def biased_matmul(
    site: Site, bias: Array, a: Array, b: Array, *, beta: Operand = 1, alpha: Operand = 1
) -> Array:
    bias, a, b = widened(bias, a, b)
    if not all(isinstance(x, int | float) for x in (alpha, beta)) or alpha == 0:
        raise Unsupported("its factors decide which operands are read")
    result = product(site, a, b) if alpha == 1 else product(site, a, b) * alpha
    if beta != 0:  # otherwise not even a NaN in the bias counts
        result = result + (bias if beta == 1 else bias * beta)
    return stored(site, result)


@lowers("convolution")
def convolution(
    site: Site,
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Sequence[Size],
    padding: Sequence[Size],
    dilation: Sequence[Size],
    transposed: bool,
    output_padding: Sequence[Size],
    groups: Size,
) -> Array:
    if transposed or not isinstance(groups, int):
        raise Unsupported("it is transposed" if transposed else "its number of groups varies")
    x, weight, *biases = widened(x, weight, *filter(None, [bias]))
    (batch, _, *plane), (filters, depth, *taps) = site.shape, weight.shape
    if x.rank != weight.rank or 0 in (*x.shape, *weight.shape):
        raise Unsupported("it has no batch axis, or is empty")
    each = sizes.floor_div(filters, groups)
    skips_padding = any(n != 0 for n in padding) and eager_skips_padding(
        site, x.shape, taps, groups
    )
    if skips_padding and find_view_source(site, 0) == "aten.constant_pad_nd":
        x = kept(x)  # explicit padding is data, and is not skipped
    slid = slide(windows_of(len(taps), x.shape, site.shape, taps, stride, padding, dilation), x, 0)
    shape = (batch, groups, each, *plane, depth, *taps)
    inner = range(3 + len(plane), len(shape))
    patches = slid.reshape((batch, groups, depth, *plane, *taps))
    patches = patches.place(shape, (0, 1, inner[0], *range(3, inner[0]), *inner[1:]))
    kernels = weight.reshape((groups, each, depth, *taps)).place(shape, (1, 2, *inner))
    result = contract(site, patches, kernels, inner, skips_padding=skips_padding).reshape(
        site.shape
    )
    for term in biases:
        result = result + term.place(site.shape, [1])
    return stored(site, result)


def for_each_head(x: Array, query: Array) -> Array:
    """Repeats keys or values for the heads that share them."""
    batch, heads = query.shape[:2]
    sharing = sizes.exact_div(heads, x.shape[1])
    repeated = x.unsqueeze(2).expand((batch, x.shape[1], sharing, *x.shape[2:]))
    return repeated.reshape((batch, heads, *x.shape[2:]))


def attention_scores(
    site: Site, query: Array, key: Array, is_causal: bool, mask: Array | None, scale: Operand
) -> tuple[Array, Operand]:
    """The masked scores, and their scale. `query` and `key` have the same batch axes."""
    if scale is None:
        width = query.shape[-1]
        scale = (
            1 / math.sqrt(width) if isinstance(width, int) else query.scalar(width).emit("rsqrt")
        )
    row_axis, column_axis = query.rank - 2, query.rank - 1
    scores = product(site, query, key.permute((*range(row_axis), column_axis, row_axis))) * scale
    if is_causal:
        row, column = (
            positions(site.builder, scores.shape, axis) for axis in (row_axis, column_axis)
        )
        scores = (column <= row).where(scores, -math.inf)
    return scores if mask is None else scores + mask.widen(), scale


def _reads_cat(x: Value) -> bool:
    """Whether computing `x` from stored tensors involves a `cat` or padding."""
    pending, visited = [x], {x}
    while pending:
        value = pending.pop()
        if value.is_computed and value.op is not None:
            if value.op.name == "cat":
                return True
            pending += set(value.op.operands) - visited
            visited.update(value.op.operands)
    return False


def _store_mask(site: Site, mask: Array) -> Array:
    """Materializes `mask`, except along the axes that eager broadcasts."""
    node: Any = site.node.kwargs["attn_mask"]
    shape = mask.shape
    for axis, stride in enumerate(node.meta["val"].stride()):
        if isinstance(stride, int) and stride == 0:
            mask = mask.slice(axis, 0, 1)
    return kept(mask).expand(shape)


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def attention(
    site: Site,
    query: Array,
    key: Array,
    value: Array,
    dropout_p: Any = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Array | None = None,
    scale: Operand = None,
) -> tuple[Array, Array]:
    query, key, value = widened(query, key, value)
    batch, heads, length, _ = query.shape
    sharing = sizes.exact_div(heads, key.shape[1])
    if dropout_p != 0 or sharing is None or 0 in (*query.shape, *key.shape):
        raise Unsupported("it has dropout, is empty, or its heads do not divide")
    if attn_mask is not None and _reads_cat(attn_mask.value) and not site.builder.origin.region:
        # Its guards would cut the queries into pieces, which could no longer be tiled together.
        attn_mask = _store_mask(site, attn_mask)
    scores, _ = attention_scores(
        site, query, for_each_head(key, query), is_causal, attn_mask, scale
    )
    peak, _, weights, total = exponentials(scores, -1, masked_rows_vanish=True)
    total = total.eq(0).where(1, total)
    result = product(site, weights, for_each_head(value, query)) * (1 / total)
    return stored(site, result), (peak + total.log()).reshape((batch, heads, length))
