"""Undoes what Inductor's earlier steps do to a region: they drop tags, and use ops of their own."""

import contextlib
import operator
from collections.abc import Iterator

import torch
from torch import fx

from mfusion_backend.frontend import editing, regions
from mfusion_backend.frontend.forms import example_of
from mfusion_backend.frontend.origins import op_name
from mfusion_backend.torch_internals import pytree

aten = torch.ops.aten
_OPERANDS = "mfusion_operands"  # in `meta`: the source line and region of each operand


def _operands(node: fx.Node) -> list[fx.Node]:
    return [x for x in pytree.tree_leaves((node.args, node.kwargs)) if isinstance(x, fx.Node)]


def remember_tags(graph: fx.Graph) -> None:
    """Before Inductor's patterns, whose replacements have no tags."""
    if any(map(regions.region_of, graph.nodes)):
        _restore_max_pools(graph)
        for node in graph.nodes:
            node.meta[_OPERANDS] = [editing.provenance(x) for x in _operands(node)]


def restore_tags(graph: fx.Graph) -> None:
    """A new node joins the region of the one in whose place it is read."""
    for node in reversed(graph.nodes) if _OPERANDS in graph.output_node().meta else ():
        operands = _operands(node)
        former = node.meta.pop(_OPERANDS, [editing.provenance(node)] * len(operands))
        for operand, provenance in zip(operands, former, strict=False):
            if _OPERANDS not in operand.meta and not regions.region_of(operand):
                operand.meta.update(provenance)


def _restore_max_pools(graph: fx.Graph) -> None:
    """Inductor's own gives small offsets, and has another op turn those into indices."""
    for node in list(graph.nodes):
        if op_name(node.target) != "prims._low_memory_max_pool_with_offsets":
            continue
        values, _ = example_of(node)
        offsets = [x for x in node.users if x.target is operator.getitem and x.args[1] == 1]
        readers = [reader for item in offsets for reader in item.users]
        window = pytree.tree_leaves(node.args[1])
        is_plain = all(op_name(x.target).endswith("offsets_to_indices") for x in readers)
        if regions.region_of(node) and len(window) == 2 and is_plain:
            with values.fake_mode:
                indices = torch.empty_like(values, dtype=torch.int64)
            node.target, node.meta["val"] = aten.max_pool2d_with_indices.default, (values, indices)
            for item in offsets:
                item.meta["val"] = indices
            for reader in readers:
                reader.replace_all_uses_with(offsets[0])
                graph.erase_node(reader)


@contextlib.contextmanager
def with_views(graph: fx.Graph) -> Iterator[None]:
    """Inductor spells each view as a reshape, since it may yet change the strides."""
    nodes = graph.find_nodes(op="call_function", target=aten.reshape.default)
    for node in nodes:
        node.target = aten.view.default
    try:
        yield
    finally:
        for node in nodes:
            node.target = aten.reshape.default
