"""The gradients of convolution and attention, as contractions. Each stores its results, as the
forward ops do."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from mfusion_backend.composed import add_embedding_gradient
from mfusion_backend.frontend.array import Array, Operand, cat, with_size
from mfusion_backend.frontend.lowerings.contractions import (
    attention_scores,
    contract,
    eager_skips_padding,
    find_view_source,
    kept,
    product,
    stored,
    widened,
)
from mfusion_backend.frontend.lowerings.indexing import scatter
from mfusion_backend.frontend.lowerings.pooling import Window, overlap_add, slide, windows_of
from mfusion_backend.frontend.lowerings.table import Site, Unsupported, lowers
from mfusion_backend.frontend.lowerings.views import spread
from mfusion_backend.frontend.products import MAX_SMALL_WORK
from mfusion_backend.ir import sizes
from mfusion_backend.ir.graph import Coordinate
from mfusion_backend.ir.sizes import Size

_MAX_TEMPORARY = 1 << 24  # elements of a strided convolution's windows
_MAX_WINDOW_OVERLAP = 4  # windows for each input element, where their number is dynamic
_MAX_UNTILED_WIDTH = 2
_MAX_SUMMED_TAPS = 9
_MAX_PHASES = 4


def _stays_with_library(site: Site, products: Size, temporary: Size) -> bool:
    """Given the multiplications of one gradient, and the elements stored on the way to it."""
    if site.builder.origin.region is not None:
        return False
    products, temporary = (sizes.evaluate(n, site.symbols.hints) for n in (products, temporary))
    if site.symbols.avoids_fp64:  # whose library is tuned for each shape
        return bool(products * site.operand_type(0).dtype.itemsize ** 2 > MAX_SMALL_WORK)
    return bool(temporary > _MAX_TEMPORARY)


@lowers("convolution_backward")
def convolution_backward(
    site: Site,
    grad: Array,
    x: Array,
    weight: Array,
    bias_shape: Any,
    stride: Sequence[Size],
    padding: Sequence[Size],
    dilation: Sequence[Size],
    transposed: bool,
    output_padding: Sequence[Size],
    groups: Size,
    mask: Sequence[bool],
) -> tuple[Array | None, ...]:
    (filters, depth, *taps), plane = weight.shape, grad.shape[2:]
    if transposed or not all(isinstance(n, int) for n in (groups, *taps, *stride, *dilation)):
        raise Unsupported("it is transposed, or its windows or groups vary")
    if x.rank != weight.rank or 0 in (*x.shape, *weight.shape):
        raise Unsupported("it has no batch axis, or is empty")
    is_strided = any(step != 1 for step in stride)
    products = sizes.product([*grad.shape, depth, *taps])
    columns = sizes.product([*x.shape[:2], *plane, *taps]) if is_strided and mask[0] else 0
    if _stays_with_library(site, products, 0 if filters == groups else columns):
        raise Unsupported("the library is quicker at this size")
    is_expanding = math.prod(taps) > _MAX_WINDOW_OVERLAP * math.prod(stride)
    is_unbounded = not isinstance(columns, int) and filters != groups
    if is_expanding and is_unbounded and site.builder.origin.region is None:
        raise Unsupported("its windows would take many times the memory of a dynamic input")
    widened(grad, x, weight)
    grad = grad.widen()
    windows = windows_of(len(taps), x.shape, grad.shape, taps, stride, padding, dilation)
    to_input = to_weight = to_bias = None
    if mask[1]:  # first, so that a recomputed `x` is freed before its gradient is made
        to_weight = stored(site, _weight_gradient(site, grad, x, windows, groups), 1)
    if mask[0]:
        way = _scattered_windows if is_strided else _gathered_windows
        to_input = stored(site, way(site, grad, weight, windows, groups).reshape(x.shape))
    if mask[2]:
        to_bias = grad.sum([0, *range(2, grad.rank)])
    return to_input, to_weight, to_bias


def _by_group(x: Array, axis: int, groups: int) -> Array:
    each = sizes.floor_div(x.shape[axis], groups)
    return x.reshape((*x.shape[:axis], groups, each, *x.shape[axis + 1 :]))


def _by_channel(site: Site, weight: Array, groups: int, *, is_gathered: bool) -> Array:
    """On a CPU, a copy that is dense along the sum, so that no tile has to pack it again."""
    weight = _by_group(weight.widen(), 0, groups)
    if site.symbols.avoids_fp64 or 1 in weight.shape[1:3]:
        return weight
    taps = range(3, weight.rank)
    return kept(weight, (0, 2, 1, *taps) if is_gathered else (0, 2, *taps, 1))


def _gathered_windows(
    site: Site, grad: Array, weight: Array, windows: Sequence[Window], groups: int
) -> Array:
    """Without strides, the input's gradient is a convolution whose windows run backwards."""
    plane, taps, changes = [w.size for w in windows], [w.length for w in windows], {}
    for inner, w in enumerate(windows, grad.rank):
        reach = (w.length - 1) * w.dilation
        margin = sizes.maximum(sizes.sub(reach, w.padding), 0)
        grad = grad.pad(w.axis, margin, margin, 0)
        changes[w.axis] = Coordinate(
            ((w.axis, 1), (inner, -w.dilation)), sizes.add(margin, w.padding)
        )
    patches = _by_group(grad.remap((*grad.shape[:2], *plane, *taps), changes), 1, groups)
    shape = (grad.shape[0], groups, weight.shape[1], *plane, patches.shape[2], *taps)
    inner_axes = filter_axis, *tap_axes = range(3 + len(plane), len(shape))
    patches = patches.place(shape, (0, 1, filter_axis, *range(3, filter_axis), *tap_axes))
    weight = _by_channel(site, weight, groups, is_gathered=True)
    kernels = weight.place(shape, (1, filter_axis, 2, *tap_axes))
    skips_padding = eager_skips_padding(site, site.operand_type(1).shape, taps, groups)
    return contract(site, patches, kernels, inner_axes, skips_padding=skips_padding)


def _scattered_windows(
    site: Site, grad: Array, weight: Array, windows: Sequence[Window], groups: int
) -> Array:
    """With strides, most taps of such a convolution would meet zeros. So this computes the
    gradient of each window, and adds the windows up where they overlap."""
    grad, rank = _by_group(grad, 1, groups), len(windows)
    weight = _by_channel(site, weight, groups, is_gathered=False)
    (batch, _, each, *plane), (_, _, depth, *taps) = grad.shape, weight.shape
    shape = (batch, groups, depth, *taps, *plane, each)
    tap_axes, plane_axes, last = range(3, 3 + rank), range(3 + rank, 3 + 2 * rank), len(shape) - 1
    factors = (
        grad.place(shape, (0, 1, last, *plane_axes)),
        weight.place(shape, (1, last, 2, *tap_axes)),
    )
    if each == 1:
        parts = (factors[0] * factors[1]).reshape(shape[:-1])
    else:
        parts = kept(contract(site, *factors, [last]))
    parts = parts.permute([0, 1, 2, *itertools.chain(*zip(plane_axes, tap_axes, strict=True))])
    for w in windows:
        axis, reach = w.axis + 1, (w.length - 1) * w.dilation + 1
        if w.stride < reach and w.stride <= _MAX_PHASES and isinstance(w.padding, int):
            parts = _add_by_phase(parts, replace(w, axis=axis))
        else:
            parts = spread(parts, axis + 1, w.dilation, 0).slice(axis + 1, 0, reach)
            parts = overlap_add(parts, replace(w, axis=axis, length=reach))
    return parts


def _add_by_phase(parts: Array, w: Window) -> Array:
    """Elements a stride apart get the same taps, so each such phase is a sum of shifted rows."""
    axis, count, phases = w.axis, sizes.ceil_div(w.size, w.stride), []
    for phase in range(w.stride):
        terms = []
        for tap in range(w.length):
            shift, remainder = divmod(phase + w.padding - tap * w.dilation, w.stride)
            if not remainder:
                beyond = sizes.maximum(sizes.simplify(shift + count - w.count), 0)
                row = parts.select(axis + 1, tap).pad(axis, max(-shift, 0), beyond, 0)
                terms.append(row.slice(axis, max(shift, 0), count))
        shape = (*parts.shape[:axis], count, *parts.shape[axis + 2 :])
        total = sum(terms[1:], terms[0]) if terms else parts.scalar(0).expand(shape)
        phases.append(total.unsqueeze(axis + 1))
    woven = cat(phases, axis + 1).reshape(with_size(shape, axis, sizes.mul(count, w.stride)))
    return woven.slice(axis, 0, w.size)


def _weight_gradient(
    site: Site, grad: Array, x: Array, windows: Sequence[Window], groups: int
) -> Array:
    rank, taps = len(windows), [w.length for w in windows]
    (batch, filters, *plane), depth = grad.shape, sizes.floor_div(x.shape[1], groups)
    is_depthwise = depth == 1 and filters == groups
    if is_depthwise and math.prod(taps) <= _MAX_SUMMED_TAPS:
        return _sums_by_tap(grad, slide(windows, x.widen(), 0)).reshape((filters, 1, *taps))
    if math.prod(taps) > 1 and not is_depthwise and not site.symbols.avoids_fp64:
        # A window is too short for a vector, but a row of it with all its channels is one run.
        for w in windows:
            x = x.pad(w.axis, w.padding, w.overhang, 0)
        x = kept(x, (0, *range(2, x.rank), 1))
        windows = [replace(w, size=x.shape[w.axis], padding=0) for w in windows]
    grad, patches = _by_group(grad, 1, groups), _by_group(slide(windows, x.widen(), 0), 1, groups)
    shape = (groups, grad.shape[2], *taps, depth, batch, *plane)
    inner_axes = batch_axis, *plane_axes = range(3 + rank, len(shape))
    patches = patches.place(shape, (batch_axis, 0, 2 + rank, *plane_axes, *range(2, 2 + rank)))
    total = contract(site, grad.place(shape, (batch_axis, 0, 1, *plane_axes)), patches, inner_axes)
    if math.prod(taps) > 1 and depth != 1:
        total = kept(total)
    return total.permute([0, 1, 2 + rank, *range(2, 2 + rank)]).reshape((filters, depth, *taps))


def _sums_by_tap(grad: Array, slid: Array) -> Array:
    """A sum for each tap, so that all of them share one pass over the gradient."""
    sums = []
    for tap in itertools.product(*map(range, slid.shape[grad.rank :])):
        shifted = slid
        for position in tap:
            shifted = shifted.select(grad.rank, position)
        sums.append((grad * shifted).sum([0, *range(2, grad.rank)]).unsqueeze(1))
    return cat(sums, 1)


@lowers(add_embedding_gradient)
def _add_embedding_gradient(
    site: Site, total: Array, grad: Array, index: Array, padding: int
) -> Array:
    """Adds the rows that were looked up to `total`, instead of to a table of zeros."""
    index = index.to(torch.int64).place(grad.shape, range(index.rank))
    rows = grad if padding == -1 else index.eq(padding).where(0, grad)
    return scatter(total, rows, [index], (None, grad.rank - 1), "add")


@lowers("_scaled_dot_product_flash_attention_for_cpu_backward")
def attention_backward(
    site: Site,
    grad: Array,
    query: Array,
    key: Array,
    value: Array,
    result: Array,
    log_total: Array,
    dropout_p: Any,
    is_causal: bool,
    *,
    attn_mask: Array | None = None,
    scale: Operand = None,
) -> tuple[Array, ...]:
    """Recomputes the probabilities from `log_total`, each row's log-sum-exp. They are materialized
    only to delimit the matmuls, which `passes/attention.py` merges into one tiled kernel."""
    (batch, heads, length, width), (_, groups, keys, _) = query.shape, key.shape
    sharing = sizes.exact_div(heads, groups)
    if dropout_p != 0 or sharing is None or 0 in (*query.shape, *key.shape):
        raise Unsupported("it has dropout, is empty, or its heads do not divide")
    if sizes.at_most(width, _MAX_UNTILED_WIDTH):
        raise Unsupported(f"its head width of {width} is too small for a tiled matmul")
    # Nothing else may join the tiled kernel, not even the rest of a region.
    site.builder.origin = replace(site.builder.origin, region=None)
    operands = (_make_tileable(site, *x) for x in enumerate((grad, query, key, value, result)))
    grad, query, key, value, result = widened(*operands)

    def split_heads(x: Array) -> Array:
        return x.reshape((batch, groups, sharing, *x.shape[2:]))

    def broadcast_to_heads(x: Array) -> Array:
        return x.unsqueeze(2).expand((batch, groups, sharing, *x.shape[2:]))

    def sum_over_queries(by_key: Array, by_feature: Array) -> Array:
        """Sums over the heads that share a key, too."""
        shape = (batch, groups, keys, by_feature.shape[4], sharing, length)
        left, right = (x.place(shape, (0, 1, 4, 5, n)) for x, n in ((by_key, 2), (by_feature, 3)))
        return contract(site, left, right, [4, 5])

    row_dots = split_heads(kept((grad * result).sum([3], keep=True)))
    grad, query, log_total = map(split_heads, (grad, query, log_total))
    key, value = broadcast_to_heads(key), broadcast_to_heads(value)
    mask = attn_mask and split_heads(attn_mask.expand((batch, heads, length, keys)))
    scores, scale = attention_scores(site, query, key, is_causal, mask, scale)
    weights = kept((scores - log_total.unsqueeze(4)).exp())
    to_weights = product(site, grad, value.permute((0, 1, 2, 4, 3)))
    to_scores = kept(weights * (to_weights - row_dots) * scale)
    to_query = product(site, to_scores, key)
    if sharing == 1:
        to_query = stored(site, to_query.reshape(site.shape))
    else:  # with the axes of the scores, so that no index divides the heads
        to_query = kept(to_query.narrow(site.dtype), (0, 3, 1, 2, 4)).reshape(site.shape)
    return (
        to_query,
        stored(site, sum_over_queries(to_scores, query), 1),
        stored(site, sum_over_queries(weights, grad), 2),
    )


def _make_tileable(site: Site, position: int, x: Array) -> Array:
    """Materializes the operand `x` unless each of its matrices is a strided view of memory. A copy
    could need a division or a guard for each element, and a broadcast is no matrix."""
    source = x.value
    while source.op is not None and source.op.name in ("index", "reshape"):
        source = source.op.operands[0]
    is_broadcast = 0 in (site.operand_type(position).strides or ())[-2:]
    may_be_broadcast = position == 0 and source.is_computed  # as the gradient of a mean is
    is_copy = find_view_source(site, position) in ("aten.clone", "aten.constant_pad_nd")
    return kept(x) if is_broadcast or may_be_broadcast or is_copy else x
