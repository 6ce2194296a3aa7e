"""Cuts parts out of an ATen graph, and puts others in their place."""

import operator
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from torch import Tensor, fx

from mfusion_backend.frontend import calls
from mfusion_backend.frontend.forms import example_of, source_of

_PROVENANCE = ("stack_trace", "custom")


def is_tensor(item: Any) -> bool:
    return isinstance(item, fx.Node) and isinstance(example_of(item), Tensor)


def is_number(node: fx.Node) -> bool:
    return not isinstance(example_of(node), Tensor | list | tuple)


def examples_in(tree: Any) -> Any:
    return fx.node.map_arg(tree, example_of)


def is_view(node: fx.Node) -> bool:
    """Or one of the views that an op such as `split` gives."""
    return calls.is_view(source_of(node).target if node.target is operator.getitem else node.target)


def root_of(node: fx.Node) -> fx.Node:
    """The node that owns its memory."""
    while is_view(node):
        node = source_of(node)
    return node


def add_call(before: fx.Node, like: fx.Node, target: Any, *args: Any, example: Any) -> fx.Node:
    """The new node has the source line and the region of `like`."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args)
    node.meta = {**provenance(like), "val": example}
    return node


def provenance(node: fx.Node) -> dict[str, Any]:
    return {key: node.meta[key] for key in _PROVENANCE if key in node.meta}


def items_of(call: fx.Node) -> list[fx.Node]:
    """A new node for each of its results, which takes over from any that was there."""
    old, after = list(call.users), call.next
    items = [
        add_call(after, call, operator.getitem, call, position, example=example)
        for position, example in enumerate(example_of(call))
    ]
    for item in old:
        item.replace_all_uses_with(items[item.args[1]])  # type: ignore[index]
        call.graph.erase_node(item)
    return items


def between(inputs: Collection[fx.Node], outputs: Iterable[fx.Node]) -> list[fx.Node]:
    """The ops that compute `outputs` from `inputs` and from numbers, in the graph's order."""
    found: set[fx.Node] = set()
    pending = list(outputs)
    while pending:
        node = pending.pop()
        if not (node in found or node in inputs or node.op == "placeholder" or is_number(node)):
            found.add(node)
            pending += node.all_input_nodes
    return sorted(found)


def operands_of(nodes: Sequence[fx.Node]) -> list[fx.Node]:
    """What they read from other nodes, in the order of first use."""
    inside = set(nodes)
    return list(dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in inside))


def extract(
    owner: Any, inputs: Sequence[fx.Node], nodes: Sequence[fx.Node], outputs: Sequence[fx.Node]
) -> fx.GraphModule:
    """A copy of `nodes` as a module of its own. `owner` holds their constants."""
    graph, copies = fx.Graph(), {}
    for position, node in enumerate(inputs):
        copies[node] = graph.placeholder(f"input_{position}")
        copies[node].meta["val"] = example_of(node)
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in outputs])
    return fx.GraphModule(owner, graph)


def make_room(inputs: Sequence[fx.Node], outputs: Sequence[fx.Node]) -> fx.Node | None:
    """A node that follows all `inputs` and precedes all readers of `outputs`, some of which may be
    moved for that. None if an input needs an output."""
    first = min(outputs)
    last = max(inputs, default=first)
    if last <= first:
        return None if last in inputs and last is first else first
    late: dict[fx.Node, None] = {}
    node, delays_effects, place = first, False, last.next
    while node is not place:
        has_effects = node.op == "call_function" and calls.has_effects(node)
        is_reader = any(x in late for x in node.all_input_nodes)
        if node in outputs or is_reader or (has_effects and delays_effects):
            late[node] = None
            delays_effects |= has_effects
        node = node.next
    if any(node in late for node in inputs):
        return None
    for node in late:
        place.prepend(node)
    return first


def erase_unused(nodes: Iterable[fx.Node]) -> None:
    for node in sorted(set(nodes), reverse=True):
        if not node.users and node.op != "placeholder":
            node.graph.erase_node(node)
