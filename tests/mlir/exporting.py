"""Exports modules with torch-mlir, and runs MLIR text by way of the IR's reference evaluator."""

import re

import torch
from torch.utils._pytree import tree_leaves
from torch_mlir import fx

from mfusion_backend.ir.evaluate import evaluate
from mfusion_backend.ir.parse import parse_graph
from mfusion_backend.ir.text import print_graph
from mfusion_backend.mlir import fuse_and_optimize
from mfusion_backend.mlir.modules import import_graphs
from mfusion_backend.pipeline import Pipeline


class Calling(torch.nn.Module):
    """Calls `function` with `parts`, whose weights it owns, and then its inputs."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, torch.nn.ModuleList(parts)

    def forward(self, *inputs):
        return self.function(*self.parts, *inputs)


@torch.no_grad()
def export(module, *inputs, form="torch", dynamic=None, names_sizes=True):
    """The "raw" form is PyTorch's graph as it is; "torch" has been through torch-mlir's passes."""
    return str(
        fx.export_and_import(
            module,
            *inputs,
            output_type=form,
            dynamic_shapes=dynamic and (dynamic,),
            import_symbolic_shape_expressions=bool(dynamic) and names_sizes,
        )
    )


def graph_of(text):
    (graph,) = import_graphs(text, "test.mlir", Pipeline("cpu"))
    return parse_graph(print_graph(graph))


def run(text, *inputs):
    return evaluate(graph_of(text), inputs)


@torch.no_grad()
def fused_like_eager(text, module, *inputs, generator="dvm", **tolerance):
    fused = fuse_and_optimize(text, generator)
    torch.testing.assert_close(run(fused, *inputs), tree_leaves(module(*inputs)), **tolerance)
    return fused


def functions(text):
    """The ATen ops and the calls of each function."""
    bodies = re.split(r"func\.func (?:private )?@(\w+)", text)[1:]
    return {
        name: re.findall(r"(?:torch\.aten\.|call @)(\w+)", body)
        for name, body in zip(bodies[::2], bodies[1::2], strict=True)
    }
