"""The callable that `compile` and `load` return."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mfusion_backend._launcher import Dispatcher
from mfusion_backend.torch_internals import (
    TRACED_TENSORS,
    are_transforms_active,
    forward_ad_level,
    increment_version,
    is_wrapper,
    pytree,
)
from mfusion_backend.typed.signature import Signature
from mfusion_backend.typed.state import State
from mfusion_backend.typed.training import NotCompiledForTraining
from mfusion_backend.typed.variant import Point, Variant

_NOT_RUN = object()


class Call(NamedTuple):
    point: Point
    inputs: Sequence[Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]


class TypedFunction:
    # Python finds the dispatcher in this slot, so a call that it can answer runs no Python code.
    __slots__ = ("__call__", "__dict__", "__weakref__")
    __call__: Callable[..., Any]
    _is_write_tracked: Callable[[Any], bool] | None = None  # selects frozen weights

    def __init__(self, signature: Signature, train: bool, state: State) -> None:
        self._signature = signature
        self._train = train
        self._state = state
        self._variants: list[Variant] = []
        self._gradient_free_dispatchers: dict[int, Dispatcher] = {}  # by the id of a variant

    def __repr__(self) -> str:
        listed = (f"{x.name}: {x.declaration.text}" for x in self._signature.parameters)
        return f"<typed function {self._signature.name}({', '.join(listed)})>"

    def __reduce__(self) -> Any:
        raise TypeError("a typed function cannot be pickled or copied. Use `save` and `load`")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the kernels and the weights to a file for `mfusion_backend.load`."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Tensor]:
        """The tensors that it holds, not copies. The next call sees an update in place."""
        return {entry.name: entry.value for entry in self._state.held}

    def parameters(self) -> Iterator[Tensor]:
        """Those that an optimizer should update."""
        return (x for x in self.state_dict().values() if x.requires_grad)

    def _follow_state(self) -> None:
        """Called when a held tensor or the guarded Python state has changed."""
        raise NotImplementedError

    def _add_variant(self, point: Point) -> bool:
        """False if the function raises there."""
        raise NotImplementedError

    def _run_eagerly(self, call: Call, obstacle: str) -> Any:
        raise NotImplementedError

    def _install(self, wrap: Callable[[Any], Any] = lambda function: function) -> None:
        self._gradient_free_dispatchers = {}
        self.__call__ = self._create_dispatcher(self._variants, wrap(self._answer))

    def _create_dispatcher(
        self, variants: Sequence[Variant], fallback: Callable[..., Any]
    ) -> Dispatcher:
        signature = self._signature
        records = tuple(
            x.for_launcher(len(signature.sizes) + len(signature.leaves(x.domain.choices)))
            for x in variants
            if x.body is not None
        )
        return Dispatcher(
            signature.for_launcher(),
            *self._state.for_launcher(),
            records,
            fallback,
            increment_version,
            self._is_write_tracked,
            _is_traced_tensor,
        )

    def _answer(
        self,
        obstacle: str,
        choices: tuple[int, ...],
        inputs: tuple[Any, ...],
        differentiable: tuple[int, ...],
        values: tuple[Any, ...],
        keywords: tuple[str, ...],
    ) -> Any:
        """Takes over a call that the dispatcher has no variant for."""
        count = len(values) - len(keywords)
        tensors = {index: x for index, x in enumerate(inputs) if isinstance(x, Tensor)}
        argument_count = len(self._signature.sizes) + len(self._signature.leaves(choices))
        last_indices = {id(x): index for index, x in tensors.items()}
        aliases = (
            (index, last_indices[id(x)]) for index, x in tensors.items() if index < argument_count
        )
        point = Point(
            choices,
            inputs[: len(self._signature.sizes)],
            differentiable,
            torch.is_grad_enabled(),
            tuple(index for index, x in tensors.items() if x.requires_grad),
            tuple((index, last_index) for index, last_index in aliases if index != last_index),
        )
        call = Call(point, inputs, values[:count], dict(zip(keywords, values[count:], strict=True)))
        table, level = forward_ad_level()
        if table[level] >= 0:
            return self._run_eagerly(call, "tangents")
        if are_transforms_active():
            return self._run_eagerly(call, "traced")
        if obstacle == "state":
            self._follow_state()
            return self(*call.args, **call.kwargs)
        if obstacle != "variant":
            return self._run_eagerly(call, obstacle)
        if differentiable and not self._train:
            return self._run_without_gradients(call)
        return self._run_with_new_variant(call)

    def _run_with_new_variant(self, call: Call) -> Any:
        if not self._add_variant(call.point):
            return self._run_eagerly(call, "error")
        return self(*call.args, **call.kwargs)

    def _name_of(self, position: int, choices: Sequence[int]) -> str:
        leaves = self._signature.leaves(choices)
        if position in leaves:
            return f"argument {leaves[position].label!r}"
        return self._state.held[position - len(self._signature.sizes) - len(leaves)].name

    def _run_without_gradients(self, call: Call) -> Any:
        choices, needing = call.point.choices, call.point.differentiable
        message = (
            f"{self._signature.name}() was compiled without gradients, but "
            f"{self._name_of(needing[0], choices)} requires one. Compile it with train=True, "
            "or call it under torch.no_grad()"
        )
        # Nothing can be put between an updated tensor and its later readers.
        exposed = {*self._signature.leaves(choices), *needing}
        point = call.point._replace(differentiable=())
        variant = next((x for x in self._variants if x.domain.covers(point)), None)
        if variant is None or variant.body is None:
            return self._run_with_new_variant(call._replace(point=point))
        if variant.domain.requires_grad:  # no tensor in its trace required a gradient
            return self._run_eagerly(call, "gradients")
        if exposed.intersection(variant.updated):
            raise RuntimeError(message)
        with torch.no_grad():
            results = self._get_gradient_free_dispatcher(variant)(*call.args, **call.kwargs)
        if results is _NOT_RUN:
            return self._run_eagerly(call._replace(point=point), "memory")
        sources = [call.inputs[position] for position in needing]
        marked = {id(x): x for x in call.inputs}

        def mark(x: Tensor) -> Any:
            if id(x) not in marked and (x.is_floating_point() or x.is_complex()):
                marked[id(x)] = NotCompiledForTraining.apply(message, x, *sources)
            return marked.get(id(x), x)

        return pytree.tree_map_only(Tensor, mark, results)

    def _get_gradient_free_dispatcher(self, variant: Variant) -> Dispatcher:
        """Return one that runs `variant` under `no_grad`, whichever grad mode its trace read."""
        dispatchers = self._gradient_free_dispatchers
        if id(variant) not in dispatchers:
            relaxed = dataclasses.replace(
                variant, domain=variant.domain._replace(grad_enabled=None)
            )
            dispatchers[id(variant)] = self._create_dispatcher([relaxed], lambda *_: _NOT_RUN)
        return dispatchers[id(variant)]


def _is_traced_tensor(value: Any) -> bool:
    """Return whether a trace or a `torch.func` transform of the caller created `value`."""
    return isinstance(value, TRACED_TENSORS) or (isinstance(value, Tensor) and is_wrapper(value))
