"""Spells each `_foreach_` op as the ops on single tensors that it stands for."""

import operator
from typing import Any

import torch
from torch import fx

from mfusion_backend.frontend.lowerings import find_lowering
from mfusion_backend.torch_internals import OpOverload, schema_of

aten = torch.ops.aten
_PREFIX = "aten::_foreach_"
_RENAMED = {"norm": "linalg_vector_norm", "zero": "zeros_like"}
_WITH_A_NUMBER = {"maximum": "clamp_min", "minimum": "clamp_max"}
_KEYWORDS = {"scalars": "value"}  # that the single op spells otherwise


def expand_foreach(module: fx.GraphModule) -> None:
    """One that has no such spelling stays, and runs in PyTorch."""
    graph = module.graph
    for node in list(graph.nodes):
        if not isinstance(node.target, OpOverload) or not node.target.name().startswith(_PREFIX):
            continue
        is_unpacked = all(user.target is operator.getitem for user in node.users)
        schema = schema_of(node.target)
        if not is_unpacked or not node.users or (single := _single_op(schema)) is None:
            continue
        for item in list(node.users):
            item.args, item.kwargs = _arguments(node, schema, single, item.args[1])
            item.target = single
            item.meta = {**node.meta, "val": item.meta["val"]}
        graph.erase_node(node)


def _arguments(
    node: fx.Node, schema: Any, single: OpOverload, position: Any
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    names = [argument.name for argument in schema.arguments]
    given = {**dict(zip(names, node.args, strict=False)), **node.kwargs}
    own = {
        _KEYWORDS.get(name, name): x[position] if isinstance(x, list | tuple) else x
        for name, x in given.items()
    }
    keywords = {argument.name for argument in schema_of(single).arguments if argument.kwarg_only}
    return (
        tuple(x for name, x in own.items() if name not in keywords),
        {name: x for name, x in own.items() if name in keywords},
    )


def _single_op(schema: Any) -> OpOverload | None:
    """The overload that takes tensors where the list op does, and numbers elsewhere."""
    name = schema.name.removeprefix(_PREFIX)
    wanted = _tensor_places(schema)
    name = (
        _RENAMED.get(name, name) if wanted != [0] else (_RENAMED | _WITH_A_NUMBER).get(name, name)
    )
    if schema.is_mutable or (packet := getattr(aten, name, None)) is None:
        return None
    for overload in map(packet.__getattr__, packet.overloads()):
        own = schema_of(overload)
        gives_a_tensor = [str(result.type) for result in own.returns] == ["Tensor"]
        needs_more = sum(not x.has_default_value() for x in own.arguments) > len(schema.arguments)
        if gives_a_tensor and not (own.is_mutable or needs_more) and _tensor_places(own) == wanted:
            return overload if find_lowering(overload) else None
    return None


def _tensor_places(schema: Any) -> list[int]:
    return [n for n, argument in enumerate(schema.arguments) if "Tensor" in str(argument.type)]
