"""Runs a user's graph pass, and then repairs the examples on which the compiler relies."""

from typing import Any

import torch
from torch import Tensor, fx

from mfusion_backend.frontend import editing
from mfusion_backend.frontend.forms import example_of
from mfusion_backend.plugins import splicing
from mfusion_backend.plugins.base import is_dense
from mfusion_backend.plugins.kinds import GraphPass
from mfusion_backend.torch_internals import pytree


def run_pass(plugin: GraphPass, module: fx.GraphModule, fake_mode: Any) -> bool:
    """Returns whether it changed the graph."""
    graph = module.graph
    inputs, outputs = graph.find_nodes(op="placeholder"), splicing.results_of(module)
    examples = editing.examples_in(outputs)
    were_views = [editing.is_tensor(x) and editing.root_of(x) in inputs for x in outputs]
    before = {node: (_spelling(node), _operand_layouts(node)) for node in graph.nodes}
    with plugin.blamed():
        returned = plugin.function(graph)
    if isinstance(returned, fx.Graph | fx.GraphModule) and returned not in (graph, module):
        raise plugin.error("returns another graph", "Edit the graph that it is given, in place.")
    with plugin.blamed("It left the graph broken. Insert each node after all that it reads."):
        graph.lint()
    if graph.find_nodes(op="placeholder") != inputs:
        raise plugin.error("changes the graph's inputs", "Leave the placeholders as they are.")
    if [(x, _spelling(x)) for x in graph.nodes] == [(x, old) for x, (old, _) in before.items()]:
        return False
    for node in list(graph.nodes):
        spelling, layouts = before.get(node, (None, None))
        if node.op.startswith("call") and (spelling, layouts) != (
            _spelling(node),
            _operand_layouts(node),
        ):
            with plugin.blamed(f"Correct the arguments that it leaves to {node.format_node()}"):
                _renew(
                    plugin,
                    node,
                    fake_mode,
                    is_edited=spelling is None or spelling[0] != node.target,
                )
        elif node.op == "get_attr" and "val" not in node.meta:
            node.meta["val"] = fake_mode.from_tensor(getattr(module, str(node.target)))
    _restore_outputs(plugin, module, examples, were_views, fake_mode)
    return True


def _spelling(node: fx.Node) -> tuple[Any, ...]:
    return node.target, repr((node.args, node.kwargs))


def _operand_layouts(node: fx.Node) -> str:
    examples = pytree.tree_leaves([example_of(x) for x in node.all_input_nodes])
    tensors = (x for x in examples if isinstance(x, Tensor) and x.layout == torch.strided)
    return repr([(x.dtype, x.device, x.shape, x.stride(), x.storage_offset()) for x in tensors])


def _renew(plugin: GraphPass, node: fx.Node, fake_mode: Any, *, is_edited: bool) -> None:
    """A call that the pass wrote may be of any PyTorch function, and becomes ATen ops."""

    def call(args: Any, kwargs: Any) -> Any:
        interpreter = fx.Interpreter(torch.nn.Module(), graph=fx.Graph())
        return getattr(interpreter, node.op)(node.target, args, kwargs)

    arguments = (tuple(node.args), dict(node.kwargs))
    examples = editing.examples_in(arguments)
    with splicing.without_data(fake_mode):
        node.meta["val"] = call(*examples)
    if not is_edited or editing.is_number(node):
        return
    node.meta.pop("original_aten", None)
    like = next(
        (x for x in (node, *node.users, *node.all_input_nodes) if "stack_trace" in x.meta), node
    )
    traced = splicing.trace(plugin, examples, fake_mode, call)
    results = splicing.inline(traced, arguments, node, like)
    old = [node] if editing.is_tensor(node) else editing.items_of(node)
    for former, result in zip(old, results, strict=True):
        former.replace_all_uses_with(result)
    editing.erase_unused([node, *old])


def _restore_outputs(
    plugin: GraphPass, module: fx.GraphModule, examples: Any, were_views: list[bool], fake_mode: Any
) -> None:
    """Their strides stay eager's, and one that was fresh does not become an input's alias."""
    output, results = module.graph.output_node(), splicing.results_of(module)
    now, then = (
        [x for x in items if isinstance(x, Tensor)]
        for items in (editing.examples_in(results), examples)
    )
    plugin.require_alike(now, then, "the graph before it")
    if len(results) != len(examples):
        raise plugin.error("changes the number of outputs", "Replace outputs, and remove none.")
    for position, (node, example) in enumerate(zip(results, examples, strict=True)):
        if isinstance(example, Tensor) and is_dense(example) and not were_views[position]:
            is_alias = editing.root_of(node).op == "placeholder"
            is_repeated = any(
                other is node and examples[n] is not example
                for n, other in enumerate(results[:position])
            )
            if is_alias or is_repeated or not splicing.is_laid_out_like(example_of(node), example):
                with splicing.without_data(fake_mode):
                    results[position] = splicing.copied(node, example, output)
    output.args = (tuple(results),)
