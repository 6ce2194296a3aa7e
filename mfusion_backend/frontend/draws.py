"""Keeps eager's random numbers: in a backward graph that repeats a draw, and in any layout."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from mfusion_backend.frontend import calls
from mfusion_backend.frontend.eager import run_in_eager
from mfusion_backend.frontend.layouts import get_hints, is_row_major
from mfusion_backend.torch_internals import traced_value


def is_draw(node: fx.Node) -> bool:
    return calls.is_random(node.target) and calls.has_effects(node)


def count_draws(graph: fx.Graph) -> int:
    return sum(map(is_draw, graph.nodes))


def find_repeated_draws(forward: fx.Graph, backward: fx.Graph) -> set[str]:
    """Return the names of the draws that both graphs make, with no generator state restored."""
    forward_names = {node.name for node in forward.nodes if is_draw(node)}
    return {node.name for node in backward.nodes if node.name in forward_names and is_draw(node)}


def is_item_of_saved_draw(node: fx.Node) -> bool:
    """Whether `node` unpacks the results of a draw that also returns the generator's state."""
    source: Any = node
    while source.target is operator.getitem:
        source = source.args[0]
    return source.target is torch.ops.higher_order.run_and_save_rng_state


def describe_replayed_draws(graph: fx.Graph) -> None:
    """Set `meta["val"]` of the nodes that save and restore a generator's state.

    The partitioner gives their results no example, so kernels could not read them.
    """
    operators = torch.ops.higher_order
    for node in graph.find_nodes(op="call_function", target=operators.run_and_save_rng_state):
        items = {user.args[1]: user for user in node.users if user.target is operator.getitem}
        state, result = _make_size_static(items[0]), items[1]
        node.meta = {**result.meta, "val": (state, result.meta["val"])}
    for node in graph.find_nodes(op="call_function", target=operators.run_with_rng_state):
        _make_size_static(node.args[0])
        examples: Any = fx.node.map_arg((node.args, node.kwargs), lambda x: x.meta["val"])
        (state, draw, *args), kwargs = examples
        with state.fake_mode:
            node.meta["val"] = draw(*args, **kwargs)


def _make_size_static(state: Any) -> Any:
    """Return the node's new example. The partitioner's has a symbolic size that no input binds."""
    example = state.meta["val"]
    with example.fake_mode:
        state.meta["val"] = example.new_empty([traced_value(size) for size in example.shape])
    return state.meta["val"]


@functools.cache
def _probe_bernoulli_order() -> bool:
    """Whether `bernoulli_` fills a CPU tensor in memory order. With MKL it may be row-major."""

    def draw(blank: Tensor) -> Tensor:
        return blank.bernoulli_(0.5, generator=torch.Generator().manual_seed(0))

    return run_in_eager(lambda: draw(torch.empty(8, 8).t()).t().equal(draw(torch.empty(8, 8))))


def draw_in_memory_order(function: Callable[..., Any], x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Call a function that applies `bernoulli_` to `x`, or to a tensor with its strides.

    Functionalization makes that an `aten.bernoulli.p`, which draws in row-major order. So the
    function is given a row-major view of `x`.
    """
    has_tensor_argument = any(isinstance(value, Tensor) for value in (*args, *kwargs.values()))
    dense = torch.empty_like(x)  # an expanded axis of `x` has no position in the order
    if has_tensor_argument or is_row_major(dense) or (x.is_cpu and not _probe_bernoulli_order()):
        return function(x, *args, **kwargs)
    order = sorted(range(x.dim()), key=get_hints(dense.stride()).__getitem__, reverse=True)
    view = x.permute(order)
    result = function(view, *args, **kwargs)
    return x if result is view else result.permute([order.index(a) for a in range(x.dim())])
