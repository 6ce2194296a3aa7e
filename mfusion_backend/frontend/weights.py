"""Rewrites of an ATen graph that pay only if weights are frozen.

Each takes the `known` nodes, which give the same on each call, and adds its own to them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from mfusion_backend.frontend import regions

aten = torch.ops.aten
_BATCH_NORMS = (
    aten._native_batch_norm_legit_no_training.default,
    aten._batch_norm_no_update.default,
    aten.cudnn_batch_norm.default,
)
# The positions of the weight and the bias, and the weight's axis of output channels.
_LAYERS: dict[Any, tuple[int, int | None, int]] = {
    aten.convolution.default: (1, 2, 0),
    aten.addmm.default: (2, 0, 1),
    aten.mm.default: (1, None, 1),
}


def fold_batch_norm(norm: fx.Node, known: set[fx.Node]) -> None:
    """`norm(x @ w + b)` is `x @ (w * scale) + (b - mean) * scale + shift`."""
    if norm.target not in _BATCH_NORMS or not _is_foldable(norm, known):
        return
    layer, *norms = norm.all_input_nodes[0], *norm.args[1:5], norm.args[-1]
    weight_at, bias_at, axis = _LAYERS[layer.target]
    weight: Any = layer.args[weight_at]
    bias: Any = None if bias_at is None else layer.args[bias_at]
    if weight not in known or not (bias is None or (bias in known and bias.meta["val"].dim() == 1)):
        return
    norm.prepend(layer)  # the statistics may have been computed after it
    example = weight.meta["val"]
    scaled = _add(layer, known, torch.empty_like(example), _scaled, weight, axis, *norms)
    shift = example.new_empty(example.shape[axis])
    shifted = _add(layer, known, shift, _shifted, bias, example.dtype, *norms)
    layer.update_arg(weight_at, scaled)
    if bias_at is None:
        layer.target, layer.args = aten.addmm.default, (shifted, *layer.args)
    else:
        layer.update_arg(bias_at, shifted)
    for item in list(norm.users):
        item.replace_all_uses_with(layer)
        norm.graph.erase_node(item)
    norm.graph.erase_node(norm)


def _is_foldable(norm: fx.Node, known: set[fx.Node]) -> bool:
    layer, *statistics = norm.all_input_nodes
    if layer.target not in _LAYERS or len(layer.users) > 1 or layer.kwargs or layer in known:
        return False
    is_transposed = layer.target is aten.convolution.default and layer.args[6]
    is_training = norm.target is aten.cudnn_batch_norm.default and norm.args[5]
    strides = [str(x.stride()) for x in (layer.meta["val"], norm.meta["val"][0])]
    return (
        not (is_transposed or is_training)
        and known.issuperset(statistics)
        and all(item.args[1] == 0 or not item.users for item in norm.users)
        and strides[0] == strides[1]  # as text, since comparing symbolic ones adds a guard
        and regions.region_of(layer) == regions.region_of(norm)
    )


def _scale(gain: Tensor | None, variance: Tensor, eps: float) -> Tensor:
    scale = (variance.float() if variance.itemsize < 4 else variance).add(eps).rsqrt()
    return scale if gain is None else scale * gain


def _scaled(weight: Tensor, axis: int, *norm: Any) -> Tensor:
    gain, _, _, variance, eps = norm
    scale = _scale(gain, variance, eps).reshape(-1, *[1] * (weight.dim() - axis - 1))
    return torch.empty_like(weight).copy_(weight * scale)


def _shifted(bias: Tensor | None, dtype: torch.dtype, *norm: Any) -> Tensor:
    gain, shift, mean, variance, eps = norm
    scale = _scale(gain, variance, eps)
    result: Tensor = ((0 if bias is None else bias) - mean.to(scale.dtype)) * scale
    return (result if shift is None else result + shift).to(dtype)


def pack_factors(product: fx.Node, known: set[fx.Node]) -> None:
    """The CPU's kernels read a factor fastest with the summed axis innermost."""
    if product.target not in (aten.mm.default, aten.addmm.default, aten._int_mm.default):
        return
    for position, summed in ((len(product.args) - 2, 1), (len(product.args) - 1, 0)):
        factor: Any = product.args[position]
        if factor not in known or product in known or not _reads_an_input(factor):
            continue
        example = factor.meta["val"]
        if example.stride(summed) > 1 and 1 not in example.shape:
            # A weight that several products read is packed once.
            twins = (x for x in factor.users if x.target is _packed and x.args[1] == summed)
            packed = next(twins, None) or _add(
                product, known, _packed(example, summed), _packed, factor, summed
            )
            product.update_arg(position, packed)


def _reads_an_input(node: fx.Node) -> bool:
    """Follows first operands alone. What reads no weight is left to constant folding."""
    while node.all_input_nodes:
        node = node.all_input_nodes[0]
    return node.op == "placeholder"


def _packed(factor: Tensor, summed: int) -> Tensor:
    return factor.contiguous() if summed else factor.t().contiguous().t()


def _add(
    reader: fx.Node,
    known: set[fx.Node],
    example: Tensor,
    function: Callable[..., Tensor],
    *args: Any,
) -> fx.Node:
    with reader.graph.inserting_before(reader):
        node = reader.graph.call_function(function, args)
    node.meta["val"] = example
    known.add(node)
    return node
