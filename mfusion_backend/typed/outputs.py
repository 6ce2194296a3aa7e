"""Takes a traced function's outputs apart, and writes the expression that puts them together."""

import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mfusion_backend.runtime.expressions import apply, constant
from mfusion_backend.runtime.linked import Record
from mfusion_backend.torch_internals import pytree
from mfusion_backend.typed.containers import Container
from mfusion_backend.typed.errors import TraceError

MAX_NESTING = 64
_COMPUTED = (Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
_CONSTANT = (
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    type(None),
    enum.Enum,
    torch.dtype,
    torch.device,
)

Build = Callable[[Sequence[Record]], Record]


class Outputs:
    def __init__(self, tree: Any) -> None:
        self.leaves: list[Any] = []  # what the graph returns, each once
        self.constants: list[Any] = []
        self._positions: dict[int, int] = {}
        self.expression = self._split(tree, 0)  # takes an expression for each leaf

    def _split(self, tree: Any, depth: int) -> Build:
        if isinstance(tree, _COMPUTED):
            position = self._positions.setdefault(id(tree), len(self.leaves))
            self.leaves[position : position + 1] = [tree]
            return lambda leaves: leaves[position]
        if isinstance(tree, _CONSTANT):
            self.constants.append(tree)
            return lambda _: constant(tree)
        if depth == MAX_NESTING:
            raise TraceError(f"the result nests deeper than {MAX_NESTING} levels")
        children, join = _open(tree)
        parts = [self._split(child, depth + 1) for child in children]
        return lambda leaves: join(tuple(part(leaves) for part in parts))


def _open(tree: Any) -> tuple[Sequence[Any], Callable[[tuple[Record, ...]], Record]]:
    """The children of a container, and how to build it from their expressions."""
    kind = type(tree)
    if kind in (tuple, list):
        return tree, lambda items: (kind.__name__, items)
    if kind is torch.Size:
        return tree, lambda items: apply(torch.Size, [("tuple", items)])
    if kind is dict:
        return list(tree.items()), lambda items: apply(dict, [("tuple", items)])
    children, spec = pytree.tree_flatten(tree, is_leaf=lambda x: x is not tree)
    if not spec.is_leaf():
        return children, lambda items: apply(Container(spec.type, spec.context), items)
    if dataclasses.is_dataclass(tree) and all(x.init for x in dataclasses.fields(tree)):
        names = [field.name for field in dataclasses.fields(tree)]
        if not hasattr(tree, "__post_init__"):  # which would run twice
            return [getattr(tree, x) for x in names], lambda items: apply(kind, items, names)
    raise TraceError(
        f"the result holds a {kind.__name__}. A typed function returns tensors, numbers and "
        "strings, in tuples, lists, dicts, plain dataclasses and classes that pytrees know"
    )
