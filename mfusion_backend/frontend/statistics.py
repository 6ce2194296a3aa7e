"""Gives the statistics of a norm the dtype that they have in eager.

With a half input and fp32 parameters, as under autocast, eager's CPU kernels return fp32
statistics, but tracing predicts the input's dtype. In fp16, `rsqrt(eps)` overflows for
`eps < 2.3e-10`.
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from mfusion_backend.ir.graph import HALF_TYPES

aten = torch.ops.aten
# Results 1 and 2 of each are the mean and the reciprocal standard deviation.
_NORMS = (
    aten.native_layer_norm.default,
    aten.native_group_norm.default,
    aten._native_batch_norm_legit.no_stats,
    aten._native_batch_norm_legit_functional.default,
    aten._native_batch_norm_legit_no_training.default,
)


def widen_statistics(graph: fx.Graph) -> None:
    """Correct `meta["val"]` of each norm with mixed dtypes, and of the nodes that depend on it."""
    changed: set[fx.Node] = set()
    for node in graph.nodes:
        old = node.meta.get("val")
        if node.target in _NORMS and _has_mixed_dtypes(node):
            with old[0].fake_mode:
                node.meta["val"] = (old[0], old[1].float(), old[2].float(), *old[3:])
        elif changed and node.op == "call_function" and _needs_new_example(node, changed):
            node.meta["val"] = _compute_example(node)
        if _get_dtypes(old) != _get_dtypes(node.meta.get("val")):
            changed.add(node)


def _has_mixed_dtypes(norm: fx.Node) -> bool:
    x, *others = (node.meta.get("val") for node in norm.all_input_nodes)
    parameters = (other for other in others if isinstance(other, Tensor))
    return (
        isinstance(x, Tensor)
        and x.dtype in HALF_TYPES
        and any(parameter.dtype == torch.float32 for parameter in parameters)
    )


def _needs_new_example(node: fx.Node, changed: set[fx.Node]) -> bool:
    """The dtypes of a norm's gradients do not depend on those of its statistics."""
    tags = getattr(node.target, "tags", ())
    is_view = node.target is operator.getitem or getattr(node.target, "is_view", False)
    return (is_view or torch.Tag.pointwise in tags) and not changed.isdisjoint(node.all_input_nodes)


def _compute_example(node: fx.Node) -> Any:
    target: Any = node.target
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda x: x.meta["val"])
    return target(*args, **kwargs)


def _get_dtypes(example: Any) -> list[torch.dtype | None]:
    items = example if isinstance(example, list | tuple) else [example]
    return [getattr(item, "dtype", None) for item in items]
