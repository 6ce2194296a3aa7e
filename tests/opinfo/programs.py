"""A batch of calls as one program, in which an op's source line names its sample."""

import operator

import torch
from torch import fx
from torch._guards import TracingContext, tracing
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_leaves, tree_map_only

_FILE, _FIRST_LINE = "<samples>", 3


def sample_at(location):
    is_known = location is not None and location.file == _FILE
    return location.line - _FIRST_LINE if is_known else None


def as_function(op, count):
    """It takes a list of (args, kwargs), and returns a list of results."""
    lines = [f"        op(*calls[{n}][0], **calls[{n}][1])," for n in range(count)]
    scope = {"op": op, "__name__": __name__}
    exec(compile("\n".join(["def run(calls):", "    return [", *lines, "]"]), _FILE, "exec"), scope)
    return scope["run"]


def run_without_dynamo(backend, op, structures, calls):
    """Hands `backend` a graph of the calls, which takes half as long as Dynamo's tracing them.

    `structures` has the tree of each call's results.
    """
    graph, placeholders, outputs = fx.Graph(), {}, []
    mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True, allow_non_fake_inputs=True)
    for x in dict.fromkeys(filter(torch.is_tensor, tree_leaves(calls))):
        placeholders[x] = graph.placeholder(f"x{len(placeholders)}")
        placeholders[x].meta["example_value"] = mode.from_tensor(x)
    for n, (call, structure) in enumerate(zip(calls, structures, strict=True)):
        node = graph.call_function(op, *tree_map_only(torch.Tensor, placeholders.get, call))
        node.stack_trace = f'File "{_FILE}", line {n + _FIRST_LINE}, in run'
        leaves = graph.call_function(tree_leaves, (node,))
        count = structure.num_leaves
        outputs += [graph.call_function(operator.getitem, (leaves, k)) for k in range(count)]
    graph.output(outputs)
    with tracing(TracingContext(mode)):
        compiled = backend(fx.GraphModule({}, graph), list(placeholders))
    results = iter(compiled(*placeholders))
    return [tree.unflatten([next(results) for _ in range(tree.num_leaves)]) for tree in structures]
