"""Which matmuls and convolutions a device's vendor library keeps.

The library is tuned for each shape and a generated kernel is not, so a product is generated only
where fusion has more to give:

- in a region, or where a region reads its result;
- in a chain of product, softmax and product, whose scores are then never stored;
- where it is so small that a launch takes about as long, and a pointwise op can join it.

On a device, `scaled_dot_product_attention` is the vendor's op. So outside a region, the op that CPU
tensors get in its place is a library call too, and a preview shows the device's plan.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from mfusion_backend.frontend.origins import op_name, origin_of
from mfusion_backend.torch_internals import OpOverload

# Multiplications times the square of their operands' bytes: 2^26 in fp32, and 2^28 in 16 bits.
MAX_SMALL_WORK = 1 << 30
_MAX_SMALL_DEPTH = 4096  # one core sums all of it
_MAX_HEAD_WIDTH = 256
_LEAST_QUERIES = 8
_LEAST_SIDE = 16  # of a block; a shorter side takes as long
_FEWEST_LINES = 3  # with fewer rows or columns, the scheduler sees an ordinary reduction
_MAX_STEPS = 16  # ops, views among them, between a softmax and each of its products

aten = torch.ops.aten
_MATMULS = {aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten._int_mm}
_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu
_ATTENTION_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward
_ATTENTIONS = {_ATTENTION, _ATTENTION_BACKWARD}
_PRODUCTS = {*_MATMULS, aten.mv, aten.convolution, _ATTENTION}
_SOFTMAXES = {aten._softmax, aten._safe_softmax}
_COPIES = {aten._unsafe_view, aten.clone}
_EPILOGUES = {aten._to_copy, aten._native_batch_norm_legit_no_training}  # besides pointwise ops


def left_to_vendor(graph: fx.Graph) -> set[fx.Node]:
    products = {node for node in graph.nodes if _packet(node) in _PRODUCTS}
    chained = {x for node in graph.nodes if _packet(node) in _SOFTMAXES for x in _chain(node)}
    return {node for node in products - chained if not _gains_from_fusion(node)} | {
        node for node in graph.nodes if _packet(node) in _ATTENTIONS and not origin_of(node).region
    }


def left_by_cubes(graph: fx.Graph, most_work: int = MAX_SMALL_WORK) -> set[fx.Node]:
    """For Ascend C, which has no attention. Only a region's own products may miss the cube, and
    the backward of attention always runs in the library, which stores no scores."""
    products = (node for node in graph.nodes if _packet(node) in _PRODUCTS)
    unbounded = {
        node
        for node in graph.nodes
        if _packet(node) is _ATTENTION_BACKWARD or _has_dynamic_patches(node)
    }
    return unbounded | {
        node
        for node in products
        if not origin_of(node).region
        and not (_suits_a_cube(node) and _gains_from_fusion(node, most_work))
    }


def _has_dynamic_patches(node: fx.Node) -> bool:
    """A cube reads a convolution's patches from a workspace. With dynamic sizes, a small first
    call does not bound that workspace, so only a region justifies it."""
    if _packet(node) not in (aten.convolution, aten.convolution_backward):
        return False
    if any(origin_of(x).region for x in (node, *_readers(node))):
        return False
    is_backward = _packet(node) is aten.convolution_backward
    operands: Any = node.args[1:3] if is_backward else node.args[:2]
    x_shape, (_, depth, *taps) = (x.meta["val"].shape for x in operands)
    if all(isinstance(n, int) for n in (*x_shape, *taps)):
        return False
    is_depthwise = isinstance(depth, int) and depth == 1  # the vector unit needs no patches
    is_pointwise = all(isinstance(n, int) and n == 1 for n in taps)
    return not is_pointwise and not (is_backward and is_depthwise)


def _suits_a_cube(product: fx.Node) -> bool:
    if _packet(product) in (aten.mv, _ATTENTION):
        return False
    batch, rows, columns, _ = _extents(product)
    if _packet(product) is aten.convolution:
        groups = product.args[-1]
        rows, columns = rows // groups if isinstance(groups, int) else 0, batch * columns
    is_real = product.meta["val"].dtype.is_floating_point
    return (is_real or _packet(product) is aten._int_mm) and min(rows, columns) >= _FEWEST_LINES


def _packet(node: fx.Node) -> object:
    return node.target.overloadpacket if isinstance(node.target, OpOverload) else None


def _only_moves(node: fx.Node) -> bool:
    return _packet(node) in _COPIES or (isinstance(node.target, OpOverload) and node.target.is_view)


def _is_pointwise(node: fx.Node) -> bool:
    tags = node.target.tags if isinstance(node.target, OpOverload) else ()
    return torch.Tag.pointwise in tags or _packet(node) in _EPILOGUES


def _readers(node: fx.Node) -> Iterator[fx.Node]:
    for user in node.users:
        if _only_moves(user) or op_name(user.target) == "getitem":
            yield from _readers(user)
        else:
            yield user


def _gains_from_fusion(product: fx.Node, most_work: int = MAX_SMALL_WORK) -> bool:
    readers = list(_readers(product))
    if any(origin_of(node).region for node in (product, *readers)):
        return True
    has_epilogue = _packet(product) is not _ATTENTION and any(map(_is_pointwise, readers))
    return has_epilogue and _is_small(product, most_work)


def _shape(node: object) -> list[int]:
    """At the first call's sizes. One that depends on data counts as large."""
    assert isinstance(node, fx.Node)
    hints = (n if isinstance(n, int) else n.node.hint for n in node.meta["val"].shape)
    return [MAX_SMALL_WORK if hint is None else hint for hint in hints]


def _extents(product: fx.Node) -> tuple[int, int, int, int]:
    """Its batch, rows, columns and depth."""
    inputs = [x for x in product.args if isinstance(x, fx.Node)]
    if _packet(product) is aten.convolution:
        (filters, *window), result = _shape(inputs[1]), _shape(product)
        return math.prod(result[:-1]) // max(filters, 1), filters, result[-1], math.prod(window)
    first = 1 if _packet(product) in (aten.addmm, aten.baddbmm) else 0
    *batch, rows, depth = _shape(inputs[first])
    return math.prod(batch), rows, 1 if _packet(product) is aten.mv else _shape(product)[-1], depth


def _is_small(product: fx.Node, most_work: int) -> bool:
    batch, *sides = _extents(product)
    itemsize = product.all_input_nodes[0].meta["val"].dtype.itemsize
    work = batch * math.prod(max(side, _LEAST_SIDE) for side in sides) * itemsize**2
    return bool(work <= most_work and sides[-1] <= _MAX_SMALL_DEPTH)


def _chain(softmax: fx.Node) -> list[fx.Node]:
    """The products on either side of a softmax along the last axis, if they make attention."""
    shape = _shape(softmax)
    if len(shape) < 2 or softmax.args[1] not in (-1, len(shape) - 1):
        return []

    def nearest(*, is_before: bool) -> fx.Node | None:
        frontier = [softmax]
        for _ in range(_MAX_STEPS):
            steps = (
                x for node in frontier for x in (node.all_input_nodes if is_before else node.users)
            )
            found = [x for x in dict.fromkeys(steps) if _packet(x) is not None]
            for node in (x for x in found if _packet(x) in _MATMULS):
                batch, rows, columns, depth = _extents(node)
                length, width = (columns, depth) if is_before else (depth, columns)
                is_same = (length, batch * rows * length) == (shape[-1], math.prod(shape))
                if is_same and width <= _MAX_HEAD_WIDTH:
                    return node
            frontier = [x for x in found if _only_moves(x) or _is_pointwise(x)]
        return None

    first, last = nearest(is_before=True), nearest(is_before=False)
    if first is None or last is None or softmax.meta["val"].dtype == torch.float64:
        return []
    # With few queries, as in decoding, the scores are small and the matrix unit idle.
    has_queries = _extents(first)[1] >= _LEAST_QUERIES
    return [first, last] if has_queries else []
