"""Writes the table of docs/operators.md: `python -m tests.opinfo.operators`.

Each op that has a lowering or a decomposition is traced on an example, and given to each
generator's importer.
"""

import functools
import inspect
import re
from collections import defaultdict
from pathlib import Path

import torch
from torch import fx
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.passes.fake_tensor_prop import FakeTensorProp
from torch.utils._pytree import tree_leaves, tree_map_only

from mfusion_backend.codegen.chips import ascend_chip, cuda_chip
from mfusion_backend.frontend.calls import is_random
from mfusion_backend.frontend.decompositions import decompositions
from mfusion_backend.frontend.importer import import_graph
from mfusion_backend.frontend.lowerings.table import LOWERINGS
from mfusion_backend.toolchains.ascendc import AscendCToolchain
from mfusion_backend.toolchains.cpu import CpuToolchain
from mfusion_backend.toolchains.triton import TritonToolchain
from tests.opinfo.examples import examples

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
_TABLE = re.compile(r"(?<=<!-- table -->\n).*(?=<!-- end of table -->)", re.DOTALL)
_CPU = torch.device("cpu")


@functools.cache
def toolchains():
    ascend = ascend_chip("Ascend910B4")
    return {
        "CPU": CpuToolchain(fast=False),
        "Triton, CUDA": TritonToolchain(cuda_chip(90, 132), _CPU, asks_vendor=True),
        "Triton, 910B": TritonToolchain(ascend, _CPU, asks_vendor=True),
        "Ascend C": AscendCToolchain(ascend, _CPU, runs=False),
    }


def _family(lowering):
    """The module that holds it."""
    lowering = inspect.unwrap(lowering)
    return getattr(lowering, "func", lowering).__module__.rpartition(".")[2]


def families():
    """The family of each ATen op that mfusion knows, by its name without the overload."""
    named = {str(op): "decomposed" for op in decompositions()}
    named |= {str(op): _family(lowering) for op, lowering in LOWERINGS.items()}
    return {
        ".".join(op.split(".")[:2]): x
        for op, x in named.items()
        if op.startswith("aten.") and "_local_scalar_dense" not in op
    }


def traced(op, args, kwargs):
    graph = fx.Graph()
    tensors = dict.fromkeys(filter(torch.is_tensor, tree_leaves((args, kwargs))))
    inputs = {x: graph.placeholder(f"x{n}") for n, x in enumerate(tensors)}
    node = graph.call_function(op, *tree_map_only(torch.Tensor, inputs.get, (tuple(args), kwargs)))
    graph.output([node] if op in decompositions() else [])
    module = fx.GraphModule({}, graph)
    if op in decompositions():
        return make_fx(module, decompositions(), "fake")(*inputs)
    FakeTensorProp(module, FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)).propagate(
        *inputs
    )
    return module


def _calls(graph):
    return any(op.name == "call" for op in graph.ops)


@functools.cache
def lowered_examples(name):
    """One on floats and one on integers, where there are such: the graphs, and their primitives."""
    found = []
    for is_float in (True, False):
        for op, args, kwargs in examples().get((name, is_float), ()):
            module = traced(op, args, kwargs)
            graph = import_graph(module)
            if is_random(op) or not _calls(graph):
                found.append((module, {x.name for x in graph.ops}))
                break
    return found


def cells(name):
    found = lowered_examples(name)
    assert found, f"{name} needs an example that it lowers, in tests/opinfo/examples.py"
    primitives = set().union(*(names for _, names in found))

    def cell(toolchain):
        if "contract" in primitives:
            return "products"
        if "call" in primitives:
            return "draws"
        if "scatter" in primitives and not isinstance(toolchain, CpuToolchain):
            on_device = (import_graph(x, rounds_as="cuda") for x, _ in found)
            return "no" if all(map(_calls, on_device)) else "short"
        declined = [_calls(toolchain.import_graph(x, regions_only=False)) for x, _ in found]
        return "no" if all(declined) else "floats" if any(declined) else "yes"

    return tuple(map(cell, toolchains().values()))


def table():
    rows = defaultdict(list)
    for name, family in sorted(families().items()):
        rows[family, cells(name)].append(f"`{name.removeprefix('aten.')}`")
    lines = [("family", "ATen ops", *toolchains()), ("---",) * (len(toolchains()) + 2)]
    order = sorted(rows, key=lambda row: (row[0], -len(rows[row]), row[1]))
    lines += [(family, " ".join(rows[family, row]), *row) for family, row in order]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def current_page():
    return _TABLE.sub(lambda _: table(), PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(current_page())
