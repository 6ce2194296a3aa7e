"""Keeps a region's inputs and results, in the user's order, through AOTAutograd.

ATen ops read their operands in another order than the user wrote them, and a forward graph returns
inner values too. So a region that has a kernel is followed by a *boundary* op, which lists both.
"""

import contextlib
import itertools
import operator
import os
import traceback
from collections.abc import Collection, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, fx

from mfusion_backend.frontend import editing, regions
from mfusion_backend.torch_internals import ComptimeContext, comptime, pytree, variable_of

_SIGNATURE = "mfusion_signature"  # in `meta` of Dynamo's last node in a decorated function
_ENTERING = ("compile_wrapper", "_wrapped_call_impl", "_call_impl")


@torch.library.custom_op("mfusion::region_boundary", mutates_args=())
def _boundary(name: str, inputs: list[Tensor], results: list[Tensor]) -> list[Tensor]:
    return [x.clone() for x in results]


def _count_inputs(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.count = len(inputs[1])


_boundary.register_fake(lambda name, inputs, results: list(map(torch.empty_like, results)))
_boundary.register_autograd(
    lambda ctx, grads: (None, [None] * ctx.count, list(grads)), setup_context=_count_inputs
)
BOUNDARY = torch.ops.mfusion.region_boundary.default


class Marks:
    """The regions of one capture."""

    current: ContextVar["Marks | None"] = ContextVar("marks", default=None)

    def __init__(self, bound: Collection[str]) -> None:
        self.bound = bound
        self.marked: set[str] = set()
        self.seen: set[str] = set()
        self.cut = {name for name in bound if name == regions.interrupted_region()}  # by a break

    @contextlib.contextmanager
    def marking(self, module: fx.GraphModule) -> Iterator[None]:
        """Marks the regions of Dynamo's graph, and those of functions that run in the block."""
        for body in module.modules() if self.bound else ():
            if isinstance(body, fx.GraphModule):
                self._mark_all(body)
        token = self.current.set(self)
        try:
            yield
        finally:
            self.current.reset(token)

    def _mark_all(self, module: fx.GraphModule) -> None:
        ops = [node for node in module.graph.nodes if node.op.startswith("call")]
        for region, group in itertools.groupby(ops, regions.region_of):
            if region is not None:
                self.seen.add(region.name)
                if region.name in self.bound:
                    self._mark(region.name, list(group))
        module.recompile()

    def _mark(self, name: str, nodes: list[fx.Node]) -> None:
        graph, inside = nodes[0].graph, set(nodes)
        if any(regions.GRAPH_BREAK in node.meta for node in nodes):
            self.cut.add(name)
        named = {node.name: node for node in graph.nodes}
        signatures = (node.meta.get(_SIGNATURE, {}).get(name) for node in reversed(nodes))
        declared = next(filter(None, signatures), ((), ()))
        arguments, returned = ([named[x] for x in names if x in named] for names in declared)
        used = [node for node in nodes if not inside.issuperset(node.users)]
        inputs = _tensors(arguments, editing.operands_of(nodes))
        results = _tensors([node for node in returned if node in inside], used)
        if not results:
            return
        self.marked.add(name)
        with graph.inserting_before(nodes[-1].next):
            boundary = graph.call_function(BOUNDARY, (name, inputs, results))
            boundary.meta["stack_trace"] = nodes[-1].meta.get("stack_trace")
            for position, result in enumerate(results):
                item = graph.call_function(operator.getitem, (boundary, position))
                item.meta["example_value"] = result.meta.get("example_value")
                if regions.BARRIER_AFTER in result.meta:
                    item.meta[regions.BARRIER_AFTER] = result.meta.pop(regions.BARRIER_AFTER)
                for user in [x for x in result.users if x not in inside and x is not boundary]:
                    user.replace_input_with(result, item)


def _tensors(declared: Sequence[fx.Node], others: Sequence[fx.Node]) -> list[fx.Node]:
    nodes = [*declared, *(node for node in others if node not in declared)]
    return [x for x in nodes if isinstance(x.meta.get("example_value", x.meta.get("val")), Tensor)]


def note_signature(name: str, function: Any, args: Any, kwargs: Any, result: Any) -> None:
    """Dynamo traces this at the end of a decorated function."""
    comptime(_note_signature)


def _note_signature(context: ComptimeContext) -> None:
    name, function, args, kwargs, result = (
        variable_of(context.get_local(x)) for x in ("name", "function", "args", "kwargs", "result")
    )
    last = next(iter(reversed(context.graph().nodes)), None)
    if last is None or not name.is_python_constant():
        return
    code = function.get_code() if hasattr(function, "get_code") else None
    keywords = {key.vt.as_python_constant(): value for key, value in kwargs.items.items()}
    arguments = [args, *_in_order(keywords, code)]
    signature = [x for item in arguments for x in _node_names(item)], list(_node_names(result))
    last.meta[_SIGNATURE] = {**last.meta.get(_SIGNATURE, {}), name.as_python_constant(): signature}


def _node_names(variable: Any) -> Iterator[str]:
    """A variable that nothing has read has no node, and making one would add a guard."""
    if variable.is_realized():
        items = getattr(variable := variable.realize(), "items", None)
        if isinstance(items, list | dict):
            for item in items.values() if isinstance(items, dict) else items:
                yield from _node_names(item)
        elif isinstance(proxy := getattr(variable, "proxy", None), fx.Proxy):
            yield proxy.node.name


def _in_order(keywords: dict[str, Any], code: Any) -> list[Any]:
    declared = [name for name in getattr(code, "co_varnames", ()) if name in keywords]
    return [keywords[name] for name in dict.fromkeys([*declared, *keywords])]


def with_boundary(name: str, function: Any, args: Any, kwargs: Any, result: Any) -> Any:
    """At the end of a decorated function that is traced as it runs."""
    if (marks := Marks.current.get()) is None or name not in marks.bound:
        return result
    arguments = pytree.tree_leaves((args, _in_order(kwargs, getattr(function, "__code__", None))))
    inputs = [x for x in arguments if isinstance(x, Tensor)]
    leaves, layout = pytree.tree_flatten(result)
    made = [n for n, x in enumerate(leaves) if isinstance(x, Tensor)]
    made = [n for n in made if not any(leaves[n] is x for x in inputs)]
    if not made:
        return result
    marks.marked.add(name)
    for position, marked in zip(
        made, BOUNDARY(name, inputs, [leaves[n] for n in made]), strict=True
    ):
        leaves[position] = marked
    return layout.unflatten(leaves)


def is_whole_program(module: fx.GraphModule) -> bool:
    """Whether no other graph comes before or after, in which a region might yet occur.

    After a graph break, frames of the user's lie between `torch.compile`'s entry and the compiler.
    """
    codes = [frame.f_code for frame, _ in traceback.walk_stack(None)]
    names = [code.co_name for code in codes]
    ending = getattr(module, "compile_subgraph_reason", None)
    if _ENTERING[0] not in names:
        return ending is None  # as in typed compile
    if ending is None or ending.graph_break:
        return False
    inside = reversed(codes[: names.index(_ENTERING[0])])
    first = next(code for code in inside if code.co_name not in _ENTERING)
    return os.path.basename(first.co_filename) == "convert_frame.py"
