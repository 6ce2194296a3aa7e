"""Joins a forward and a backward program into a node of autograd.

AOTAutograd has its own wrapper for this, but that is generated Python code and cannot be saved.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mfusion_backend._launcher import Runner


class Training(NamedTuple):
    forward: Runner  # gives the results, then the saved tensors, then the saved numbers
    backward: Runner  # takes those numbers, those tensors and the tangents; gives a gradient each
    results: int
    numbers: int
    tangents: tuple[tuple[int, tuple[int, ...]], ...]  # a result, and the inputs that it reaches
    written: tuple[tuple[int, int], ...]  # an input, and the result that is its new value

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        results: Sequence[Any] = Compiled.apply(self, *inputs)
        for target, result in self.written:
            inputs[target].copy_(results[result])
        return results


class Compiled(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, training: Training, *inputs: Any) -> tuple[Any, ...]:
        values = training.forward(*inputs)
        end = len(values) - training.numbers
        # Autograd would refuse an update in place of a result that it sees as a view.
        results = [x.detach() if isinstance(x, Tensor) else x for x in values[: training.results]]
        context.save_for_backward(*values[training.results : end])
        context.training, context.numbers = training, values[end:]
        context.blanks = [_blank(results[result]) for result, _ in training.tangents]
        context.set_materialize_grads(False)
        needed = context.needs_input_grad[1:]
        live = {result for result, reached in training.tangents if any(needed[n] for n in reached)}
        dead = (x for n, x in enumerate(results) if isinstance(x, Tensor) and n not in live)
        context.mark_non_differentiable(*dead)
        return tuple(results)

    @staticmethod
    def backward(context: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "a typed function has no second derivative, so it cannot run backward with "
                "create_graph=True. Call the original function for that"
            )
        inputs = [*context.numbers, *context.saved_tensors]
        reached: set[int] = set()
        for (result, sources), blank in zip(context.training.tangents, context.blanks, strict=True):
            tangent = given[result]
            inputs.append(torch.zeros(**blank) if tangent is None else tangent)
            reached.update(() if tangent is None else sources)
        gradients = context.training.backward.boxed(inputs)
        return None, *(x if n in reached else None for n, x in enumerate(gradients))


def _blank(x: Tensor) -> dict[str, Any]:
    return {"size": x.shape, "dtype": x.dtype, "device": x.device}


class NotCompiledForTraining(torch.autograd.Function):
    """Stands where a gradient would flow, so that none is dropped in silence."""

    @staticmethod
    def forward(context: Any, message: str, result: Tensor, *inputs: Tensor) -> Tensor:
        context.message = message
        return result.detach()

    @staticmethod
    def backward(context: Any, *given: Tensor) -> Any:
        raise RuntimeError(context.message)
