"""Makes a gradient of a compiled gradient raise, instead of omitting a term.

Under `create_graph=True`, AOTAutograd gives the gradients a node that raises when it runs. But that
node has edges only to saved tensors that require a gradient, so `torch.autograd.grad` skips it for
any other tensor, and a gradient penalty silently adds nothing.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mfusion_backend.torch_internals import get_running_autograd_node, is_forward_ad_enabled


class _RaiseInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *leaves: Tensor) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise RuntimeError(
            "mfusion does not support double backward: a gradient that was computed with "
            "create_graph=True cannot be differentiated. Call the uncompiled function for that"
        )


def guard_second_order(
    backward: Callable[[list[Any]], Sequence[Any]],
) -> Callable[[list[Any]], Sequence[Any]]:
    """Return `backward` as a boxed function that guards its results under `create_graph=True`."""

    def run_backward(inputs: list[Any]) -> Sequence[Any]:
        # AOTAutograd may call this in an autograd.Function's forward, which turns both modes off.
        if torch.is_grad_enabled() or not is_forward_ad_enabled():
            _connect_gradients_to_leaves(get_running_autograd_node())
        return backward(inputs)

    run_backward._boxed_call = True  # type: ignore[attr-defined]
    return run_backward


def _connect_gradients_to_leaves(node: Any) -> None:
    def replace_gradients(gradients: Sequence[Tensor | None], _: Any) -> Any:
        handle.remove()
        if not torch.is_grad_enabled():
            return None
        leaves = _find_leaves(node)
        return tuple(x if x is None else _RaiseInBackward.apply(x, *leaves) for x in gradients)

    if node is not None:
        handle = node.register_hook(replace_gradients)


def _find_leaves(root: Any) -> list[Tensor]:
    """Return the leaf tensors that the autograd node `root` depends on."""
    visited, pending = {root}, [root]
    while pending:
        for node, _ in pending.pop().next_functions:
            if node is not None and node not in visited:
                visited.add(node)
                pending.append(node)
    return [node.variable for node in visited if node.name() == "torch::autograd::AccumulateGrad"]
