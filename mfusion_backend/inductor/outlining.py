"""Replaces each region of an ATen graph of Inductor's with calls of the region operator."""

import json
import operator
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols

from mfusion_backend.backend import Compiler, main_device
from mfusion_backend.errors import is_internal
from mfusion_backend.frontend import calls, editing, regions
from mfusion_backend.frontend.forms import example_of
from mfusion_backend.frontend.lowerings import find_lowering
from mfusion_backend.frontend.origins import origin_of
from mfusion_backend.frontend.symbols import Symbols
from mfusion_backend.inductor import region_op
from mfusion_backend.ir.graph import ObjectType, Region
from mfusion_backend.ir.text import print_graph
from mfusion_backend.options import Options
from mfusion_backend.passes.regions import report_split
from mfusion_backend.plugins.applying import apply_plugins
from mfusion_backend.plugins.building import Machine
from mfusion_backend.recovery import leave_to_inductor
from mfusion_backend.torch_internals import pytree, unset_fake_temporarily

aten = torch.ops.aten

Problem = tuple[fx.Node, str]


def outline_regions(graph: fx.Graph, options: str) -> None:
    module = graph.owning_module
    assert module is not None
    if not any(map(regions.region_of, graph.nodes)):
        return
    if any(x.name.startswith("tangents") for x in graph.find_nodes(op="placeholder")):
        regions.mark_backward(module)
    device = main_device(module)
    apply_plugins(module, [], "inference", Machine("cpu", device, None))  # opens facade ops
    members: dict[Region, list[fx.Node]] = defaultdict(list)
    for node in graph.nodes:
        if node.op == "call_function" and (region := regions.region_of(node)):
            members[region].append(node)
    for region, nodes in members.items():
        taken, problem = _taken(nodes, device)
        pieces = _pieces(taken)
        if problem is None and len(pieces) > 1:
            problem = pieces[1][0], "needs a value that Inductor computes from the region's own"
        if problem is not None and not region.backward:
            report_split(region, origin_of(problem[0]), problem[1])
        for piece in pieces:
            _outline(module, region, piece, options)


def _span(nodes: list[fx.Node]) -> Iterator[fx.Node]:
    node, end = min(nodes), max(nodes).next
    while node is not end:
        yield node
        node = node.next


def _taken(nodes: list[fx.Node], device: torch.device) -> tuple[list[fx.Node], Problem | None]:
    """Inductor keeps the others. An update of an input follows the kernel, and splits nothing."""
    symbols, problem = Symbols(device.type), None
    taken: dict[fx.Node, None] = {}
    for node in nodes:
        if node.target is operator.getitem:
            continue
        if editing.is_number(node):
            # A size of an inner tensor must not make that tensor leave the kernel.
            is_size = (
                isinstance(example_of(node), torch.SymInt) and example_of(node).node.has_hint()
            )
            if is_size and any(x in taken for x in node.all_input_nodes):
                taken[node] = None
        elif reason := _refusal(node, symbols):
            if problem is None and node.target is not aten.copy_.default:
                problem = node, f"is left to Inductor, as {reason}"
        else:
            items = (x for x in node.users if x.target is operator.getitem)
            taken |= dict.fromkeys([node, *items])
    return list(taken), problem


def _refusal(node: fx.Node, symbols: Symbols) -> str | None:
    if calls.has_effects(node):
        return "it has a side effect or draws random numbers"
    if find_lowering(node.target) is None:
        return "it has no lowering"
    for example in pytree.tree_leaves([example_of(x) for x in (node, *node.all_input_nodes)]):
        is_size = isinstance(example, torch.SymInt) and example.node.hint is not None
        if not (example is None or is_size) and isinstance(symbols.type_of(example), ObjectType):
            return f"it involves {symbols.obstacle(example)}"
    return None


def _pieces(nodes: list[fx.Node]) -> list[list[fx.Node]]:
    """As few as there can be, if no path may leave a piece and come back to it."""
    inside, pieces = set(nodes), defaultdict(list)
    levels: dict[fx.Node, int] = {}
    for node in _span(nodes) if nodes else ():
        is_outside = node not in inside
        reached = [
            levels[x] + (is_outside and x in inside) for x in node.all_input_nodes if x in levels
        ]
        if reached or not is_outside:
            levels[node] = max(reached, default=0)
        if not is_outside:
            pieces[levels[node]].append(node)
    return [pieces[level] for level in sorted(pieces)]


def _outline(module: fx.GraphModule, region: Region, piece: list[fx.Node], options: str) -> None:
    """An operator's results must be fresh, so Inductor takes the views that are read outside, and
    the sizes likewise."""
    piece = sorted(piece)
    hidden: set[fx.Node] = set()
    results: list[fx.Node] = []
    for node in reversed(piece):
        is_read_outside = not hidden.issuperset(node.users)
        if not (is_read_outside and (editing.is_view(node) or editing.is_number(node))):
            hidden.add(node)
            results[:0] = [node] * is_read_outside
    if not results:
        return
    # Inductor cannot pass a constant to an operator that it has no rule for.
    constants = [x for x in editing.operands_of(piece) if x.op == "get_attr"]
    piece = [*constants, *piece]
    operands = editing.operands_of(piece)
    tensors = list(filter(editing.is_tensor, operands))
    sizes = [*filter(editing.is_number, operands), *_symbols_in(module.graph, [*operands, *piece])]
    sizes = list(dict.fromkeys(sizes))
    body = editing.extract(module, [*tensors, *sizes], piece, results)
    for node in body.graph.nodes:
        regions.enter_region(node, replace(region, number=0))  # equal layers then share a program
    device = main_device(body)
    try:
        program = _program(body, options, device)
    except Exception as error:
        if not is_internal(error):
            raise
        leave_to_inductor(list(map(origin_of, piece)), error)
        return
    before = editing.make_room([*tensors, *sizes], results)
    assert before is not None, "a piece needs none of its own results"
    examples = editing.examples_in(results)
    region_op.note_results(program, examples)
    arguments = tensors, sizes, program, options, device
    call = editing.add_call(before, results[-1], region_op.REGION, *arguments, example=examples)
    call.meta["eager_input_vals"] = editing.examples_in(arguments), {}
    for result, item in zip(results, editing.items_of(call), strict=True):
        result.replace_all_uses_with(item)
    editing.erase_unused(piece)


def _symbols_in(graph: fx.Graph, nodes: list[fx.Node]) -> list[fx.Node]:
    """The graph's inputs that give their sizes, which the tensors alone may not."""
    examples: Any = pytree.tree_leaves(editing.examples_in(nodes))
    used = free_symbols([x for x in examples if x is not None])
    inputs = ((x, example_of(x)) for x in graph.find_nodes(op="placeholder"))
    return [x for x, size in inputs if isinstance(size, torch.SymInt) and size.node.expr in used]


@unset_fake_temporarily()
def _program(body: fx.GraphModule, options: str, device: torch.device) -> str:
    """It is compiled now, so that an error shows while Inductor can still take over."""
    toolchain = Compiler(Options.parse(json.loads(options))).toolchain(device)
    program = print_graph(toolchain.import_graph(body, regions_only=False))
    region_op.runner(program, options, device)
    return program
