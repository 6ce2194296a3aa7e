"""The tags that carry regions and barriers from Dynamo's graph to the ATen graphs.

Tags live in `node.meta["custom"]`, which AOTAutograd copies to the forward and backward nodes that
it derives from a node, and which other backends ignore. `tracing.py` sets them.
"""

import os
import warnings
from contextvars import ContextVar
from dataclasses import astuple
from typing import Any

import torch
from torch import fx

from mfusion_backend.errors import FusionError, FusionWarning
from mfusion_backend.ir.graph import Region

REGION = "mfusion_region"  # the fields of a Region; plain data, which torch.export can save
BARRIER = "mfusion_barrier"
# These two are in `node.meta` itself, on Dynamo's graph only.
BARRIER_AFTER = "mfusion_barrier_after"  # for each barrier on the node, the graph's last node then
GRAPH_BREAK = "mfusion_graph_break"  # the name and strictness of a region that is cut short

_INTERRUPTED: ContextVar[tuple[str, bool] | None] = ContextVar("interrupted", default=None)


def _tag(node: fx.Node, key: str) -> Any:
    custom = node.meta.get("custom")
    return custom.get(key) if custom else None


def _set_tag(node: fx.Node, key: str, value: Any) -> None:
    node.meta["custom"] = {**node.meta.get("custom", {}), key: value}  # nodes may share the dict


def region_of(node: fx.Node) -> Region | None:
    fields = _tag(node, REGION)
    return Region(*fields) if fields else None


def enter_region(node: fx.Node, region: Region) -> None:
    _set_tag(node, REGION, astuple(region))


def leave_region(node: fx.Node) -> None:
    _set_tag(node, REGION, None)


def is_barrier(node: fx.Node) -> bool:
    return node.target is torch.ops.aten.alias.default and bool(_tag(node, BARRIER))


def insert_barriers(module: fx.GraphModule) -> None:
    """Gives each barrier in Dynamo's graph a node: an alias, so that mutation works as in eager."""
    for body in module.children():
        if isinstance(body, fx.GraphModule):
            insert_barriers(body)
    graph = module.graph
    marked = [node for node in graph.nodes if BARRIER_AFTER in node.meta]
    if not marked:
        return
    named = {node.name: node for node in graph.nodes}
    first_op = next(node for node in graph.nodes if node.op != "placeholder")
    for node in marked:
        value = node
        for name in node.meta.pop(BARRIER_AFTER):
            with graph.inserting_after(max(named.get(name, value), value, first_op.prev)):
                alias = graph.call_function(torch.ops.aten.alias.default, (value,))
            alias.meta = {k: v for k, v in node.meta.items() if k != GRAPH_BREAK}
            _set_tag(alias, BARRIER, True)
            for user in [user for user in value.users if user > alias]:
                user.replace_input_with(value, alias)
            value = alias
    module.recompile()


class Interrupted:
    """A region while the call that broke its graph runs. Dynamo compiles the frames of that call on
    their own, and would not know that they are inside a region."""

    def __init__(self, name: str, strict: bool) -> None:
        self.settings = name, strict

    def __enter__(self) -> None:
        self.token = _INTERRUPTED.set(_INTERRUPTED.get() or self.settings)

    def __exit__(self, *exception: object) -> None:
        _INTERRUPTED.reset(self.token)


def interrupted_region() -> str | None:
    """The name of the region within whose graph break this graph is compiled."""
    interrupted = _INTERRUPTED.get()
    return interrupted[0] if interrupted else None


def is_cut(module: fx.GraphModule) -> bool:
    """Whether a graph break may lie in a region of Dynamo's graph."""
    return bool(_INTERRUPTED.get()) or any(GRAPH_BREAK in n.meta for n in module.graph.nodes)


def follow_graph_breaks(module: fx.GraphModule) -> None:
    """Extends an interrupted region over Dynamo's graph, and reports a break that cuts a region."""
    nodes = module.graph.nodes
    if interrupted := _INTERRUPTED.get():
        for node in nodes:
            _set_tag(node, REGION, (0, *interrupted))
    cut = interrupted or next((n.meta[GRAPH_BREAK] for n in nodes if GRAPH_BREAK in n.meta), None)
    ending = getattr(module, "compile_subgraph_reason", None)
    if not (cut and ending and ending.graph_break):
        return
    name, strict = cut
    frames = [
        f"\n  {os.path.basename(frame.filename)}:{frame.lineno}  {frame.line}"
        for frame in ending.user_stack[-1:]
    ]
    message = (
        f'region "{name}" cannot be one kernel{"".join(frames)}\n'
        "  Dynamo breaks the graph here. Move this line out of the region."
    )
    if strict:
        raise FusionError(message)
    warnings.warn(message, FusionWarning, stacklevel=2)


def mark_backward(module: fx.GraphModule) -> None:
    """The user asked for one forward kernel, so a region's backward is never strict."""
    for node in module.graph.nodes:
        if fields := _tag(node, REGION):
            _set_tag(node, REGION, (*fields[:2], False, True))
        elif node.meta.get("is_gradient_acc"):
            # Autograd tags no sum of gradients. Left out, it would cut the region in two.
            tags = [_tag(operand, REGION) for operand in node.all_input_nodes]
            if tags and all(tags) and len(set(tags)) == 1:
                _set_tag(node, REGION, tags[0])
