"""Traces a user's function to ATen ops, and splices those into a graph."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.overrides import TorchFunctionMode

from mfusion_backend.frontend import calls, editing
from mfusion_backend.frontend.decompositions import decompositions
from mfusion_backend.frontend.forms import example_of
from mfusion_backend.plugins.base import Plugin, has_same_strides, memory_order
from mfusion_backend.torch_internals import (
    DisableAutocast,
    FakeTensor,
    FunctionalTensor,
    FunctionalTensorMode,
    dispatch_functionalize,
    enable_python_dispatcher,
    pytree,
    version_of,
)

aten = torch.ops.aten
_TRACED = (Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)


@contextlib.contextmanager
def without_data(fake_mode: Any) -> Iterator[None]:
    """Ops then act on examples, as they did when the graph was traced."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        DisableAutocast(),
        enable_python_dispatcher(),
        fake_mode,
    ):
        yield


class _NoOutsideTensors(TorchFunctionMode):
    """The trace would keep such a tensor's present values for ever."""

    def __init__(self, plugin: Plugin) -> None:
        self._plugin = plugin

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = (x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor))
        if not all(isinstance(x, FakeTensor | FunctionalTensor) for x in tensors):
            raise self._plugin.error(
                "reads a tensor from outside", "Pass it as an argument, or make it in the function."
            )
        return func(*args, **(kwargs or {}))


def trace(
    plugin: Plugin, arguments: Any, fake_mode: Any, function: Callable[..., Any] | None = None
) -> fx.GraphModule:
    """The plugin's function, or `function` on its behalf. The graph has an input for each tensor
    and symbolic number in `arguments`, and no output if the function returns None."""
    leaves, layout = pytree.tree_flatten(tuple(arguments))
    positions = [n for n, leaf in enumerate(leaves) if isinstance(leaf, _TRACED)]

    def flat(*inputs: Any) -> list[Tensor]:
        given = dict(zip(positions, inputs, strict=True))
        tensors = [x for x in inputs if isinstance(x, Tensor)]
        versions = list(map(version_of, tensors))
        with _NoOutsideTensors(plugin):
            result = (function or plugin.function)(
                *layout.unflatten([given.get(n, leaf) for n, leaf in enumerate(leaves)])
            )
        if versions != list(map(version_of, tensors)):
            raise plugin.error("updates an argument in place", "Compute a new tensor instead.")
        return [] if result is None else plugin.tensors_in(result)

    with without_data(fake_mode):
        inputs = [x.detach() if isinstance(x := leaves[n], Tensor) else x for n in positions]
        functional = dispatch_functionalize(flat, FunctionalTensorMode())
        module: fx.GraphModule = make_fx(functional, decompositions())(*inputs)
    module.graph.eliminate_dead_code()
    for node in module.graph.nodes:
        if calls.is_random(node.target) and calls.has_effects(node):
            raise plugin.error(
                f"draws random numbers in {node.target}", "Draw them outside, and pass them in."
            )
    return module


def results_of(module: fx.GraphModule) -> list[fx.Node]:
    return list(pytree.tree_leaves(module.graph.output_node().args))


def inline(traced: fx.GraphModule, arguments: Any, before: fx.Node, like: fx.Node) -> list[fx.Node]:
    """Copies the ops of `traced`, with the line and region of `like`. Returns its results."""
    graph, owner = before.graph, before.graph.owning_module
    inputs = (
        leaf if isinstance(example_of(leaf), _TRACED) else None
        for leaf in pytree.tree_leaves(tuple(arguments))
        if isinstance(leaf, fx.Node)
    )
    copies = dict(zip(traced.graph.find_nodes(op="placeholder"), filter(None, inputs), strict=True))
    with graph.inserting_before(before):
        for node in traced.graph.nodes:
            if node.op in ("placeholder", "output"):
                continue
            copy = copies[node] = graph.node_copy(node, copies.__getitem__)
            copy.meta = {**editing.provenance(like), "val": example_of(node)}
            if node.op == "get_attr":
                copy.target = f"plugin_constant_{id(copy)}"
                setattr(owner, copy.target, getattr(traced, str(node.target)))
    return [copies[node] for node in results_of(traced)]


def copied(node: fx.Node, example: Tensor, before: fx.Node) -> fx.Node:
    """A copy of `node` that lies as the dense `example` does."""

    def permuted(x: fx.Node, axes: list[int], result: Tensor) -> fx.Node:
        return editing.add_call(before, node, aten.permute.default, x, axes, example=result)

    def contiguous(x: fx.Node, result: Tensor) -> fx.Node:
        copy = editing.add_call(before, node, aten.clone.default, x, example=result)
        copy.kwargs = {"memory_format": torch.contiguous_format}
        return copy

    order = memory_order(example)
    if order is None or has_same_strides(example, example.new_empty(example.shape)):
        return contiguous(node, example)
    copy = contiguous(
        permuted(node, order, example_of(node).permute(order)), example.permute(order)
    )
    return permuted(copy, [order.index(axis) for axis in range(len(order))], example)


def is_laid_out_like(a: Tensor, b: Tensor) -> bool:
    offsets: Any = a.storage_offset() == b.storage_offset()
    return has_same_strides(a, b) and statically_known_true(offsets)


def substitute(
    old: Sequence[fx.Node], new: Sequence[fx.Node], inputs: Sequence[fx.Node], before: fx.Node
) -> None:
    """Readers of `old` get tensors of the same strides, which share memory with no other."""
    taken = set(map(editing.root_of, inputs))
    for former, node in zip(old, new, strict=True):
        root = editing.root_of(node)
        if root in taken or not is_laid_out_like(example_of(node), example_of(former)):
            node = copied(node, example_of(former), before)
        taken.add(root)
        former.replace_all_uses_with(node)
