"""Facade ops: a shape rule and a reference implementation, which a compiler sees as one op."""

import functools
import hashlib
import inspect
import itertools
import marshal
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from mfusion_backend.fuse import is_traced_as_it_runs
from mfusion_backend.plugins.base import Plugin, has_same_strides
from mfusion_backend.torch_internals import DisableAutocast, pytree

Function = Callable[..., Any]


class Facade(Plugin):
    kind = "facade op"

    def __init__(self, reference: Function, shape: Function | None, backward: Function | None):
        super().__init__(reference)
        self.rule = Plugin(shape or reference, "shape rule")
        self.backward = None if backward is None else Plugin(backward, "backward")
        for part in filter(None, (self.rule, self.backward)):
            part.name = self.name
        with self.blamed("Annotate each parameter that is no tensor, as in `eps: float`."):
            self.signature = _annotated(self)
            self.op = self._define()
        self.rule.require_parameters(
            len(self.signature.parameters), "Give it the parameters of the reference."
        )
        self.op.mfusion_facade = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self.backward or is_traced_as_it_runs():
            results = self.op(*args, **kwargs)
        else:
            results = self._compute(*args, **kwargs)
        return results[0] if len(results) == 1 else tuple(results)

    def arguments(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return bound.args

    def _define(self) -> Any:
        """The name changes with the code, as PyTorch's caches know an op by its name alone."""
        parts = filter(None, (self, self.rule, self.backward))
        digest = hashlib.sha256(marshal.dumps([part.function.__code__ for part in parts], 2))
        stem = re.sub(r"\W|^(?=\d)", "_", self.name, flags=re.ASCII)
        names = (f"{stem}_{digest.hexdigest()[:6]}{n or ''}" for n in itertools.count())
        name = next(name for name in names if not hasattr(torch.ops.mfusion, name))

        def implementation(*args: Any, **kwargs: Any) -> list[Tensor]:
            return self._compute(*args, **kwargs)

        implementation.__signature__ = self.signature  # type: ignore[attr-defined]
        op = torch.library.custom_op(f"mfusion::{name}", implementation, mutates_args=())
        op.register_fake(self._predict)
        op.register_autograd(self._differentiate, setup_context=_save)
        return getattr(torch.ops.mfusion, name).default

    def _results(self, part: Plugin, arguments: tuple[Any, ...]) -> list[Tensor]:
        with DisableAutocast(), part.blamed("Correct that line."):
            return part.tensors_in(part.function(*arguments))

    def _compute(self, *args: Any, **kwargs: Any) -> list[Tensor]:
        """The results are fresh, and lie as the shape rule says."""
        arguments = self.arguments(*args, **kwargs)
        results = blanks = self._results(self, arguments)
        if self.rule.function is not self.function:
            blanks = self._results(self.rule, arguments)
            self.require_alike(results, blanks, "its shape rule")
        seen = [x for x in pytree.tree_leaves(arguments) if isinstance(x, Tensor)]
        for result, blank in zip(results, blanks, strict=True):
            storage = result.untyped_storage()
            is_shared = any(
                x.layout == torch.strided and x.untyped_storage() is storage for x in seen
            )
            fresh = torch.empty_like(blank)
            is_ready = has_same_strides(result, fresh) and not (
                is_shared or result.storage_offset()
            )
            seen.append(result if is_ready else fresh.copy_(result))
        return seen[-len(results) :]

    def _predict(self, *args: Any, **kwargs: Any) -> list[Tensor]:
        captured = inspect.getclosurevars(self.function)
        for name, value in (*captured.nonlocals.items(), *captured.globals.items()):
            if isinstance(value, Tensor | torch.nn.Module):  # it would get no gradient
                raise self.error(f"reads `{name}`", "Pass each tensor as an argument.")
        return list(
            map(torch.empty_like, self._results(self.rule, self.arguments(*args, **kwargs)))
        )

    def _differentiate(self, context: Any, grads: list[Tensor]) -> tuple[Any, ...]:
        def rebuilt(tensors: Any, *, keeps_others: bool) -> tuple[Any, ...]:
            given = dict(zip(context.positions, tensors, strict=True))
            leaves = (given.get(n, x if keeps_others else None) for n, x in enumerate(context.rest))
            return tuple(context.layout.unflatten(list(leaves)))

        saved = context.saved_tensors
        if self.backward is None:
            found = self._gradients(saved, grads, functools.partial(rebuilt, keeps_others=True))
        else:
            found = _given_gradients(self.backward, saved, grads, rebuilt(saved, keeps_others=True))
        whole = (
            item if any(x is not None for x in pytree.tree_leaves(item)) else None
            for item in rebuilt(found, keeps_others=False)
        )
        return tuple(whole)[: len(context.needs_input_grad)]

    def _gradients(self, saved: Any, grads: list[Tensor], arguments: Function) -> list[Any]:
        """By running the reference again."""
        advice = "Give facade(backward=...) if autograd cannot follow the reference."
        with torch.enable_grad(), DisableAutocast(), self.blamed(advice):
            inputs = [x.detach().requires_grad_(x.requires_grad) for x in saved]
            results = self.tensors_in(self.function(*arguments(inputs)))
            pairs = [(y, grad) for y, grad in zip(results, grads, strict=True) if y.requires_grad]
            if not pairs:
                return [None] * len(inputs)
            outputs, tangents = zip(*pairs, strict=True)
            wanted = [x for x in inputs if x.requires_grad]
            found = iter(torch.autograd.grad(outputs, wanted, tangents, allow_unused=True))
        return [next(found) if x.requires_grad else None for x in inputs]


def _given_gradients(backward: Plugin, saved: Any, grads: list[Tensor], arguments: Any) -> Any:
    with backward.blamed("It takes the gradient of each result, and then the op's arguments."):
        found = backward.function(*grads, *arguments)
    found = list(found) if isinstance(found, list | tuple) else [found]
    if len(found) != len(saved):
        raise backward.error(
            f"returns {len(found)} gradients for {len(saved)} tensors",
            "Return a gradient, or None, for each tensor among the arguments.",
        )
    return found


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    leaves, ctx.layout = pytree.tree_flatten(tuple(inputs))
    ctx.positions = [n for n, x in enumerate(leaves) if isinstance(x, Tensor)]
    ctx.rest = [None if isinstance(x, Tensor) else x for x in leaves]
    ctx.save_for_backward(*(leaves[n] for n in ctx.positions))


def _annotated(facade: Facade) -> inspect.Signature:
    """A parameter with no annotation is a tensor, or of the type of its default."""
    parameters = []
    for parameter in inspect.signature(facade.function, eval_str=True).parameters.values():
        default, annotation = parameter.default, parameter.annotation
        if parameter.kind is not parameter.POSITIONAL_OR_KEYWORD:
            raise facade.error(f"has the parameter `{parameter}`", "Make it a plain parameter.")
        if annotation is parameter.empty:
            annotation = Tensor if default is parameter.empty else type(default)
        parameters.append(
            parameter.replace(annotation=Tensor | None if annotation is type(None) else annotation)
        )
    return inspect.Signature(parameters, return_annotation=list[Tensor])


def facade(
    reference: Function | None = None,
    *,
    shape: Function | None = None,
    backward: Function | None = None,
) -> Any:
    """Decorates the reference implementation of a new op.

    `shape` takes the same arguments, whose sizes may be symbolic, and returns an empty tensor for
    each result. Without it, the reference runs on tensors that have no data. `backward` takes the
    gradient of each result and then the arguments, and returns a gradient for each tensor among
    them. Without it, autograd follows the reference.
    """
    make = functools.partial(Facade, shape=shape, backward=backward)
    return make if reference is None else make(reference)


def facade_of(node: fx.Node) -> Facade | None:
    return getattr(node.target, "mfusion_facade", None)
