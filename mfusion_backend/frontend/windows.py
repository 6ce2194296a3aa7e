"""Finds an update through `unfold`, which AOTAutograd gets wrong: it zeroes what no window has."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from mfusion_backend.frontend.origins import op_name

_UPDATE = re.compile(
    r"(?!(and|or|not)_$).*[^_]_"  # `operator.and_` and the like update nothing
    r"|(__)?(setitem|i(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor|[lr]shift))(__)?"
)


class Windows:
    """Is shown each op of a program in turn."""

    def __init__(self) -> None:
        self._views: dict[int, torch.Tensor] = {}  # of windows that leave gaps, by id

    def are_updated_by(
        self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any
    ) -> bool:
        source = args[0] if args else None
        if id(source) in self._views:
            memory = self._views[id(source)].untyped_storage()
            parts = result if isinstance(result, tuple | list) else [result]
            strided = (x for x in parts if torch.is_tensor(x) and x.layout == torch.strided)
            self._views |= {id(x): x for x in strided if x.untyped_storage() is memory}
            if kwargs.get("inplace") or _UPDATE.fullmatch(name):
                return True
        elif (
            name.removeprefix("aten.") == "unfold"
            and isinstance(source, torch.Tensor)
            and not statically_known_true(result.numel() == source.numel())
        ):
            self._views[id(result)] = result
        return id(kwargs.get("out")) in self._views


def updates_windows_with_gaps(module: fx.GraphModule) -> bool:
    """On Dynamo's graph."""
    nodes = [node for node in module.graph.nodes if node.op.startswith("call_")]
    if not any(op_name(node.target).endswith("unfold") for node in nodes):
        return False

    def example(node: fx.Node) -> Any:
        return node.meta.get("example_value")

    windows = Windows()
    return any(
        windows.are_updated_by(
            op_name(node.target),
            fx.node.map_arg(node.args, example),
            fx.node.map_arg(node.kwargs, example),
            example(node),
        )
        for node in nodes
    )
