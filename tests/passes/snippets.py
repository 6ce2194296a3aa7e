"""Runs a pass on a few lines of IR, for tests that show the text before and after."""

import textwrap

from mfusion_backend.ir.graph import Graph
from mfusion_backend.ir.parse import parse_graph
from mfusion_backend.ir.text import print_graph
from mfusion_backend.ir.verify import verify


def after(apply, inputs: str, body: str, *, origins: bool = False) -> str:
    """The body that `apply` gives. Unlike a whole graph, a snippet may return computed values."""
    graph = apply(parse_graph(f"graph({inputs}) {{\n{body}\n}}"))
    verify(Graph(graph.inputs, graph.ops, []))
    lines = print_graph(graph, origins=origins, max_elements=16).splitlines()[1:-1]
    return textwrap.dedent("\n".join(lines))
