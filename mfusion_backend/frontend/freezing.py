"""`freeze=True`: takes what depends on weights alone out of an inference graph.

The results become further inputs of the graph, not constants in it. Dynamo runs one graph for all
instances of a module's class, and so they share its kernels, but each has results of its own.
"""

import operator
import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from mfusion_backend.frontend import calls, regions
from mfusion_backend.frontend.weights import fold_batch_norm, pack_factors
from mfusion_backend.frontend.write_tracking import (
    find_movable,
    get_content_key,
    is_trackable,
    move_to_own_memory,
    track_writes,
)
from mfusion_backend.torch_internals import OpOverload, is_weight

_IS_UNTRACKABLE = "mfusion_is_untrackable"  # in the `meta` of an input of Dynamo's graph
_UNTRACKABLE = (
    "freeze=True cannot detect updates of a weight that is on an NPU or that shares memory with "
    "NumPy, with other tensors in a mapped file or with another process, so such weights are {}. "
    "On a CPU, give each its own memory: `parameter.data = parameter.data.clone()`"
)


class _Entry(NamedTuple):
    content_keys: list[Hashable]  # of the weights, when `results` were computed
    aliases: list[Tensor]  # of the weights, for the graph to read
    results: Sequence[Tensor]
    finalizers: object


class Folded:
    """The further inputs, for each set of weights that is alive."""

    def __init__(self, compute: Callable[..., Sequence[Tensor]], indices: list[int]) -> None:
        self._compute = compute
        self._indices = indices
        self._entries: dict[tuple[int, ...], _Entry] = {}

    def __call__(self, inputs: Sequence[Any]) -> Sequence[Tensor]:
        return self._get_entry(inputs).results

    def get_arguments(self, inputs: Sequence[Any]) -> list[Any]:
        """Returns all the inputs of the frozen graph, for the `inputs` of the original one."""
        entry = self._get_entry(inputs)
        arguments = [*inputs, *entry.results]
        for index, alias in zip(self._indices, entry.aliases, strict=True):
            arguments[index] = alias
        return arguments

    def _get_entry(self, inputs: Sequence[Any]) -> _Entry:
        weights = [inputs[index] for index in self._indices]
        key, entries = tuple(map(id, weights)), self._entries
        entry = entries.get(key)
        if entry is not None and entry.content_keys == list(map(get_content_key, weights)):
            return entry
        for index in find_movable(weights):
            move_to_own_memory(weights[index])
        if not all(map(is_trackable, weights)):
            entries.pop(key, None)
            warnings.warn(_UNTRACKABLE.format("folded again on every call"), stacklevel=1)
            with torch.no_grad():
                return _Entry([], weights, self._compute(*weights), None)
        aliases = list(map(track_writes, weights))
        content_keys = list(map(get_content_key, weights))
        finalizers = [weakref.ref(x, lambda _: entries.pop(key, None)) for x in weights]
        with torch.no_grad():
            entry = _Entry(content_keys, aliases, self._compute(*aliases), finalizers)
        entries[key] = entry
        return entry


class FrozenRunner:
    def __init__(self, runner: Callable[..., Any], folded: Folded) -> None:
        self.runner = runner
        self.folded = folded

    def __call__(self, *inputs: Any) -> Any:
        return self.runner(*self.folded.get_arguments(inputs))

    def boxed(self, inputs: list[Any]) -> Any:
        return self(*inputs)


def mark_untrackable_weights(traced: fx.GraphModule, inputs: Sequence[Any]) -> None:
    """Keeps `freeze` off the weights among `inputs` whose updates could not be detected."""
    weights = {
        node: value
        for node, value in zip(traced.graph.find_nodes(op="placeholder"), inputs, strict=True)
        if is_weight(node) and type(value) in (Tensor, torch.nn.Parameter)
    }
    movable = find_movable(list(weights.values()))
    for index, (node, weight) in enumerate(weights.items()):
        node.meta[_IS_UNTRACKABLE] = not (index in movable or is_trackable(weight))


def freeze(module: fx.GraphModule, traced: fx.GraphModule, *, packs: bool) -> Folded | None:
    """Rewrites `module`, which AOTAutograd made of Dynamo's graph `traced`."""
    graph = module.graph
    inputs = graph.find_nodes(op="placeholder")
    originals = traced.graph.find_nodes(op="placeholder")
    if any(node.meta.get(_IS_UNTRACKABLE) for node in originals):
        warnings.warn(_UNTRACKABLE.format("not frozen"), stacklevel=1)
    weights = [is_weight(node) and not node.meta.get(_IS_UNTRACKABLE) for node in originals]
    if len(weights) != len(inputs):  # AOTAutograd regrouped them, as for a tensor subclass
        return None
    updated = {x.args[0] for x in graph.nodes if x.target is torch.ops.aten.copy_.default}
    frozen = {x for n, x in enumerate(inputs) if weights[n] and _is_static(x)} - updated
    known = _known(graph, frozen)
    for node in list(graph.nodes):
        fold_batch_norm(node, known)
    for node in list(graph.nodes) if packs else ():
        pack_factors(node, known)

    results = _results(graph, frozen, known)
    if not results:
        return None
    needed = _ancestors(results)
    folded = Folded(
        _extract(module, needed, results), [n for n, x in enumerate(inputs) if x in needed]
    )
    with graph.inserting_before(inputs[-1].next):
        added = [graph.placeholder(f"folded_{node.name}") for node in results]
    for node, placeholder in zip(results, added, strict=True):
        placeholder.meta["val"] = node.meta["val"]
        node.replace_all_uses_with(placeholder)
    for node in reversed(graph.nodes):
        if node in known and node.op != "placeholder" and not node.users:
            graph.erase_node(node)
    module.recompile()
    return folded


def _is_static(node: fx.Node) -> bool:
    example = node.meta.get("val")
    return all(
        isinstance(x, Tensor)
        and x.layout == torch.strided
        and all(type(n) is int for n in (*x.shape, *x.stride()))
        for x in (example if isinstance(example, list | tuple) else [example])
    )


def _known(graph: fx.Graph, frozen: set[fx.Node]) -> set[fx.Node]:
    """The nodes that give the same on each call."""
    known = set(frozen)
    for node in graph.nodes:
        target = node.target
        is_builtin = isinstance(target, OpOverload) and target.namespace in ("aten", "prims")
        if (
            (is_builtin or target is operator.getitem or node.op == "get_attr")
            and known.issuperset(node.all_input_nodes)
            and _is_static(node)
            and not (calls.has_effects(node) or regions.is_barrier(node))
        ):
            known.add(node)
    return known


def _results(graph: fx.Graph, frozen: set[fx.Node], known: set[fx.Node]) -> list[fx.Node]:
    """What to compute ahead. Views cost nothing, and what is returned must be fresh: both stay."""
    weighted = set(frozen)
    for node in graph.nodes:
        if node in known and not weighted.isdisjoint(node.all_input_nodes):
            weighted.add(node)
    derived = weighted - frozen
    results: list[fx.Node] = []
    staying: set[fx.Node] = set()
    escaping: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        is_item = node.target is operator.getitem
        is_view = _may_alias(node.all_input_nodes[0] if is_item else node)
        is_tensor = isinstance(node.meta.get("val"), Tensor)
        if node in known and staying.isdisjoint(node.users):
            continue
        if node in derived and is_tensor and not is_view and node not in escaping:
            results.append(node)
            continue
        staying.add(node)
        if node.op == "output" or (node in escaping and is_view):
            escaping.update(node.all_input_nodes)
    return results[::-1]


def _may_alias(node: fx.Node) -> bool:
    target = node.target
    return isinstance(target, OpOverload) and (
        not calls.gives_fresh_tensors(target) or target is torch.ops.aten._unsafe_view.default
    )


def _ancestors(nodes: Sequence[fx.Node]) -> set[fx.Node]:
    found = set(nodes)
    for node in reversed(nodes[0].graph.nodes):
        if node in found:
            found.update(node.all_input_nodes)
    return found


def _extract(
    module: fx.GraphModule, needed: set[fx.Node], results: list[fx.Node]
) -> fx.GraphModule:
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in module.graph.nodes:
        if node in needed:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].meta = {}  # its fake tensors would keep the whole trace alive
    graph.output([copies[node] for node in results])
    return fx.GraphModule(module, graph)
