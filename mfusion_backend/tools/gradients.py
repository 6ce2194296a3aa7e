"""Runs one compiled graph's backward for `explain`, and leaves no trace of it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd.graph import get_gradient_edge

from mfusion_backend.torch_internals import version_of

Entry = Callable[..., Sequence[Any]]


def with_backward(entry: Entry, module: fx.GraphModule) -> Entry:
    """`entry` runs Dynamo's graph `module`. The gradients stop at stand-ins for its inputs, so no
    `.grad` changes and no hook runs."""
    examples = [
        node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")
    ]
    was_updated = [isinstance(x, Tensor) and version_of(x) > 0 for x in examples]

    def call(*inputs: Any) -> Sequence[Any]:
        stand_ins, copied = list(inputs), []
        for position, x in enumerate(inputs):
            if _needs_gradient(x) and was_updated[position] and not x.is_leaf:
                stand_ins[position] = x.clone()  # autograd cannot stop at a view that is updated
                copied.append(position)
            elif _needs_gradient(x):
                stand_ins[position] = x.view_as(x)
        edges = [get_gradient_edge(x) for x in stand_ins if _needs_gradient(x)]
        results = entry(*stand_ins)
        roots = [x for x in (*results, *(stand_ins[n] for n in copied)) if _needs_gradient(x)]
        if roots and edges:
            generator = torch.Generator().manual_seed(0)
            seeds = [_seed(x, generator) for x in roots]
            torch.autograd.grad(roots, edges, seeds, retain_graph=True, allow_unused=True)
        for position in copied:
            if version_of(stand_ins[position]):
                inputs[position].copy_(stand_ins[position])
        return results

    return call


def _needs_gradient(x: Any) -> bool:
    return isinstance(x, Tensor) and x.requires_grad and x.layout == torch.strided


def _seed(x: Tensor, generator: torch.Generator) -> Tensor:
    """Equal elements would hide faults: a softmax would turn them into zeros."""
    if x.dim() == 0:
        return torch.ones_like(x)
    return torch.empty_like(x).copy_(torch.randn(x.shape, generator=generator, device="cpu"))
