"""Builds an ATen graph from the ops that run on fake tensors, with composites expanded."""

from collections.abc import Callable, Mapping, Sequence
from operator import getitem
from typing import Any

import torch
from torch import fx

from mfusion_backend.frontend.decompositions import decompositions
from mfusion_backend.ir.graph import map_leaves
from mfusion_backend.mlir.examples import Unknown
from mfusion_backend.torch_internals import OpOverload, TorchDispatchMode, schema_of

_NUMBERS = (torch.SymFloat, torch.SymBool)


class Untraceable(Exception):
    """The message is the reason that is reported."""


class Recorder(TorchDispatchMode):
    """Unlike `make_fx`, it can undo an op that fails, and take one that PyTorch does not have."""

    def __init__(self) -> None:
        super().__init__()
        # The module is never recompiled, so no Python source is made from the user's text.
        self.module = fx.GraphModule(torch.nn.Module(), fx.Graph())
        self.graph = self.module.graph
        self.meta: dict[str, Any] = {}  # for each new node
        self.nodes: list[fx.Node] = []
        self._makers: dict[int, list[fx.Node]] = {}  # each node keeps its example, and so its id

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if schema_of(func).is_mutable:
            raise Untraceable("PyTorch computes it in place")
        if func in decompositions():
            with self:
                return decompositions()[func](*args, **kwargs)
        result = func(*args, **kwargs)
        if not isinstance(result, torch.device):
            self.call(func, args, kwargs, result)
        return result

    def call(
        self,
        target: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        result: Any,
    ) -> fx.Node:
        args, kwargs = map_leaves((tuple(args), dict(kwargs)), self.refer)
        node = self.add("call_function", target, result, tuple(args), dict(kwargs))
        for position, item in enumerate(result if isinstance(result, list | tuple) else ()):
            self.add("call_function", getitem, item, (node, position))
        return node

    def add(self, kind: str, target: Any, example: Any, *arguments: Any) -> fx.Node:
        node = self.graph.create_node(kind, target, *arguments)
        node.meta.update(self.meta, val=example)
        self.nodes.append(node)
        self._makers.setdefault(_identity(example), []).append(node)
        return node

    def refer(self, example: Any) -> Any:
        if isinstance(example, torch.SymInt):  # the importer needs only its expression
            return self.add("call_function", torch.ops.aten.sym_size.int, example)
        if not isinstance(example, (torch.Tensor, Unknown, *_NUMBERS)):
            return example
        if not self._makers.get(_identity(example)):
            raise Untraceable("PyTorch computes a part of it outside any operator")
        return self._makers[_identity(example)][-1]

    def undo(self, count: int) -> None:
        """Keeps the first `count` nodes."""
        while len(self.nodes) > count:
            node = self.nodes.pop()
            self._makers[_identity(node.meta["val"])].pop()
            self.graph.erase_node(node)


def _identity(example: Any) -> int:
    return id(example.node if isinstance(example, _NUMBERS) else example)
