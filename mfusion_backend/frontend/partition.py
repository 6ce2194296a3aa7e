"""Decides what a forward graph saves, and what its backward graph computes again.

PyTorch's min-cut partitioner finds the fewest bytes to save, but knows as cheap only the small ops
that Inductor breaks norms into. Here the joint graph first has the cheap part of each dear op split
off, and is then told which nodes are dear.
"""

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.utils.checkpoint import CheckpointPolicy

from mfusion_backend.composed import add_embedding_gradient, normalize
from mfusion_backend.frontend import calls
from mfusion_backend.frontend.draws import count_draws, describe_replayed_draws, find_repeated_draws
from mfusion_backend.frontend.lowerings import find_lowering
from mfusion_backend.frontend.statistics import widen_statistics
from mfusion_backend.torch_internals import (
    OpOverload,
    functorch_config,
    is_recomputed,
    min_cut_rematerialization_partition,
    updated_inputs,
)

aten = torch.ops.aten
_POLICY = "recompute"  # in `node.meta`, where activation checkpointing puts its own choices
_BUDGET = "activation_memory_budget"  # in `functorch_config`
_REGION_BUDGET = "_region_activation_memory_budget"  # in `node.meta["custom"]`
_MIN_BUDGET = 1e-9  # above 0, so that the partitioner obeys MUST_SAVE
_SIZE_QUERIES = (aten.sym_size, aten.sym_stride, aten.sym_numel, aten.sym_storage_offset)
_NO_BANS = {"ban_recompute_not_in_allowlist": False, "ban_recompute_materialized_backward": False}
_RECOMPUTING = (CheckpointPolicy.PREFER_RECOMPUTE, CheckpointPolicy.MUST_RECOMPUTE)
# Besides pointwise ops and views. The partitioner never repeats a reduction that shrinks much.
_CHEAP = {
    *(aten._to_copy, aten._unsafe_view, aten.clone, aten.constant_pad_nd, aten.cat, aten.tril),
    *(aten.triu, aten.gelu, aten.silu, aten.hardtanh, aten.hardswish, aten.leaky_relu),
    *(aten.native_layer_norm, aten._fused_rms_norm, aten._native_batch_norm_legit_no_training),
    *(aten.native_dropout_backward, aten.arange, aten.scalar_tensor, aten.full, aten.full_like),
    *(aten.zeros, aten.zeros_like, aten.new_zeros, aten.ones, aten.ones_like, aten.new_ones),
}
_BATCH_NORMS = (
    aten._native_batch_norm_legit_functional.default,
    aten._native_batch_norm_legit.no_stats,
)


def partition(
    joint: fx.GraphModule, inputs: Any, *, auto_fuse: bool, is_device_preview: bool, **settings: Any
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """AOTAutograd's `partition_fn`. Without `auto_fuse`, no more is recomputed than by default."""
    graph = joint.graph
    graph.eliminate_dead_code()
    widen_statistics(graph)
    for node in _calls(graph, aten.native_batch_norm_backward.default):
        # In training it reads no running statistics. Saved, they could not be updated in place.
        if node.args[7]:
            node.args = (*node.args[:3], None, None, *node.args[5:])
    examples = (node.meta.get("val") for node in graph.nodes)
    is_on_cpu = not is_device_preview and all(x.is_cpu for x in examples if isinstance(x, Tensor))
    # On a CPU, another pass over a tensor costs less than fresh pages to save it in. On a device
    # it costs more. A memory budget is the user's own rule.
    is_thrifty = auto_fuse and is_on_cpu and functorch_config.activation_memory_budget == 1
    if is_thrifty:
        _split_off_what_is_cheap(graph)
    # A node keeps the first policy that it is given.
    # By the time of the backward, the old value of an updated input is gone.
    readers = [reader for updated in updated_inputs(graph) for reader in _readers(updated)]
    _set_policy(readers, CheckpointPolicy.MUST_SAVE)
    if auto_fuse:
        log_softmaxes = _calls(graph, aten._log_softmax.default)
        _set_policy(filter(_is_cross_entropy, log_softmaxes), CheckpointPolicy.MUST_RECOMPUTE)
    if is_thrifty:
        _set_policy(filter(_is_dear, graph.nodes), CheckpointPolicy.MUST_SAVE)
    with functorch_config.patch(_NO_BANS if is_thrifty else {}):
        forward, backward = _cut_graph(joint, inputs, settings, readers)
    for module in (forward, backward):
        describe_replayed_draws(module.graph)
    return forward, backward


def _cut_graph(
    joint: fx.GraphModule, inputs: Any, settings: dict[str, Any], readers: Iterable[fx.Node]
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """Run the partitioner until its backward recomputes the values that the forward computed.

    `aggressive_recomputation` and a memory budget below 1 let it recompute a draw, but it restores
    the generator's state only for a tagged one. With a budget of 0 it also ignores MUST_SAVE, which
    the `readers` of updated inputs have. In torch 2.11, its CSE merges draws with equal arguments.
    """
    # A batch norm in training computes nothing that is saved from the statistics that it updates.
    reader_names = {node.name for node in readers if node.target not in _BATCH_NORMS}
    overrides: dict[str, Any] = {}
    while True:
        graph = joint.graph
        with functorch_config.patch(overrides):
            forward, backward = min_cut_rematerialization_partition(joint, inputs, **settings)
        recomputed = {node.name for node in backward.graph.nodes if _is_recomputed_op(node)}
        if count_draws(joint.graph) < count_draws(graph) and "cse" not in overrides:
            joint.graph, overrides["cse"] = graph, False
        elif not reader_names.isdisjoint(recomputed) and _BUDGET not in overrides:
            overrides[_BUDGET] = max(functorch_config.activation_memory_budget, _MIN_BUDGET)
            _raise_annotated_budgets(joint)
        elif repeated := find_repeated_draws(forward.graph, backward.graph):
            for node in joint.graph.nodes:
                if node.name in repeated:
                    assert node.meta.get(_POLICY) not in _RECOMPUTING, f"{node} is not replayed"
                    node.meta[_POLICY] = CheckpointPolicy.MUST_RECOMPUTE
        else:
            return forward, backward


def _is_recomputed_op(node: fx.Node) -> bool:
    return node.op == "call_function" and is_recomputed(node)


def _raise_annotated_budgets(joint: fx.GraphModule) -> None:
    """A budget in a node's `meta` overrides the configured one."""
    modules = (module for module in joint.modules() if isinstance(module, fx.GraphModule))
    for node in (node for module in modules for node in module.graph.nodes):
        if node.meta.get("memory_budget") == 0:
            node.meta["memory_budget"] = _MIN_BUDGET
        if node.meta.get("custom", {}).get(_REGION_BUDGET) == 0:
            node.meta["custom"] = {**node.meta["custom"], _REGION_BUDGET: _MIN_BUDGET}


def _calls(graph: fx.Graph, target: Any) -> list[fx.Node]:
    return list(graph.find_nodes(op="call_function", target=target))


def _readers(node: fx.Node) -> Iterator[fx.Node]:
    """The ops that read the elements of a tensor, or of its views."""
    for user in node.users:
        packet = getattr(user.target, "overloadpacket", None)
        if user.target is operator.getitem or getattr(user.target, "is_view", False):
            yield from _readers(user)
        elif packet not in _SIZE_QUERIES:
            yield user


def _split_off_what_is_cheap(graph: fx.Graph) -> None:
    for node in _calls(graph, aten.embedding_dense_backward.default):
        _accumulate_in_place(node)
    for node in list(graph.nodes):
        if node.target in _BATCH_NORMS and _POLICY not in node.meta:
            _split_batch_norm(node)
        elif node.target is aten.native_dropout.default:
            _split_dropout(node)


def _set_policy(nodes: Iterable[fx.Node], policy: CheckpointPolicy) -> None:
    for node in nodes:
        node.meta.setdefault(_POLICY, policy)


def _is_cross_entropy(log_softmax: fx.Node) -> bool:
    """Then the forward graph needs one element of each row, and the logits are stored anyway."""
    packets = {getattr(x.target, "overloadpacket", None) for x in _readers(log_softmax)}
    losses = {aten.nll_loss_forward, aten.nll_loss2d_forward}
    gradients = {aten.nll_loss_backward, aten.nll_loss2d_backward, aten._log_softmax_backward_data}
    return not packets.isdisjoint(losses) and packets <= losses | gradients


def _accumulate_in_place(table_gradient: fx.Node) -> None:
    """A tied table's gradient is a sum of two tensors, of which one is nearly all zeros."""
    grad, index, _, padding, by_frequency = table_gradient.args
    total, *others = table_gradient.users
    if others or by_frequency or total.target is not aten.add.Tensor or total.kwargs:
        return
    terms = [x for x in total.all_input_nodes if x is not table_gradient]
    table, other = (x.meta["val"] for x in (table_gradient, *terms, table_gradient)[:2])
    is_alike = isinstance(other, Tensor) and other.dtype == table.dtype and other.dim() == 2
    # Eager rounds a half's rows before it adds them.
    is_wide = table.dtype.itemsize >= 4
    if terms and is_alike and is_wide and statically_known_true(sym_eq(other.shape, table.shape)):
        total.target, total.args = add_embedding_gradient, (terms[0], grad, index, padding)
        total.graph.erase_node(table_gradient)


def _is_dear(node: fx.Node) -> bool:
    target, example = node.target, node.meta.get("val")
    is_number = isinstance(example, torch.SymInt | torch.SymFloat | torch.SymBool)
    if node.op != "call_function" or target in (operator.getitem, normalize):
        return False
    if not isinstance(target, OpOverload):
        return not is_number
    if target.is_view or target.overloadpacket in _SIZE_QUERIES:
        return False
    is_cheap = torch.Tag.pointwise in target.tags or target.overloadpacket in _CHEAP
    return not is_cheap or calls.has_effects(node) or find_lowering(target) is None


def _split_batch_norm(node: fx.Node) -> None:
    x, weight, bias, *_, is_training, _, _ = node.args
    # `normalize` has a lowering for fp32 and fp64 only.
    if is_training and node.meta["val"][0].dtype.itemsize >= 4:
        _replace_item(node, 0, normalize, x, _item(node, 1), _item(node, 2), weight, bias)


def _split_dropout(node: fx.Node) -> None:
    """A dropout is its mask, and then the same product as its gradient."""
    (x, p, is_training), (result, mask) = node.args, node.meta["val"]
    # In fp64, the last bit of the scale would show.
    if not (isinstance(p, float) and 0 < p < 1 and is_training and result.dtype.itemsize <= 4):
        return
    if _POLICY not in node.meta:
        _replace_item(node, 0, aten.native_dropout_backward.default, x, _item(node, 1), 1 / (1 - p))
    elif node.meta[_POLICY] in _RECOMPUTING and _is_contiguous(result):
        # Under checkpointing PyTorch replays the op that draws, so that op should do nothing else.
        _replace_item(node, 0, aten.native_dropout_backward.default, x, _item(node, 1), 1 / (1 - p))
        with node.graph.inserting_before(node):
            blank = node.graph.call_function(aten.empty_like.default, (x,), {"dtype": torch.bool})
        blank.meta = {**node.meta, "val": mask}
        _replace_item(node, 1, aten.bernoulli.p, blank, 1 - p)
        node.graph.erase_node(node)


def _is_contiguous(x: Tensor) -> bool:
    return statically_known_true(sym_eq(x.stride(), x.new_empty(x.shape).stride()))


def _item(node: fx.Node, position: int) -> fx.Node:
    for user in node.users:
        if user.target is operator.getitem and user.args[1] == position:
            return user
    with node.graph.inserting_after(node):
        item = node.graph.call_function(operator.getitem, (node, position))
    item.meta = {**node.meta, "val": node.meta["val"][position]}
    return item


def _replace_item(node: fx.Node, position: int, target: Callable[..., Any], *args: Any) -> None:
    item = _item(node, position)
    for user in list(node.users):  # some may have been unpacked only where they are read
        node.append(user)
    with node.graph.inserting_after(max(node.users)):
        replacement = node.graph.call_function(target, args)
    replacement.meta = {**node.meta, **item.meta}
    item.replace_all_uses_with(replacement)
    node.graph.erase_node(item)
