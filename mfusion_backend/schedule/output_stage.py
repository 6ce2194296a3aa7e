"""The epilogues that a cube does by itself: a bias for each column, ReLU and narrowing."""

from dataclasses import replace

import torch

from mfusion_backend.ir import sizes
from mfusion_backend.ir.graph import HALF_TYPES
from mfusion_backend.schedule.kernel import Cube, Matmul
from mfusion_backend.schedule.nodes import Node, Write

STRIP = 16  # the cube writes this many columns at a time
_MAX_PITCH = 2**32 - 1


def output_stage(write: Write, cube: Cube) -> Matmul | None:
    """The cube's one product, if it can make `write` of it."""
    (matmul, *others), index, width = cube.products, write.index, cube.columns.extent
    pitch = index.step(cube.rows)
    if others or index.nodes() or index.step(cube.columns) != 1:
        return None
    if not (isinstance(pitch, int) and isinstance(width, int)) or width % STRIP:
        return None
    if not sizes.at_most(width, pitch) or pitch > _MAX_PITCH:
        return None

    # ReLU commutes with rounding, and rounding twice to one dtype is rounding once.
    node, has_relu = write.value, False
    while True:
        if node.op == "cast" and write.buffer.dtype in HALF_TYPES:
            if {node.dtype, node.args[0].dtype} != {write.buffer.dtype, torch.float32}:
                return None
            node = node.args[0]
        elif _is_relu(node):
            node, has_relu = node.args[2], True
        else:
            break
    pairs = (node.args, node.args[::-1]) if node.op == "add" else ((node, None),)
    for sums, term in pairs:
        bias = term and _bias(term, cube)
        if sums.op == "load" and sums.attr is matmul.buffer and (bias or not term):
            return replace(matmul, buffer=write.buffer, index=index, bias=bias, has_relu=has_relu)
    return None


def _is_relu(node: Node) -> bool:
    if node.op != "where" or node.args[0].op != "lt":
        return False
    (x, limit), below, above = node.args[0].args, *node.args[1:]
    return x is above and _is_zero(limit) and _is_zero(below)


def _is_zero(node: Node) -> bool:
    return node.op == "const" and repr(node.attr) in ("0", "0.0")


def _bias(term: Node, cube: Cube) -> Node | None:
    """The bias table is not filled from bf16."""
    load = term.args[0] if term.op == "cast" else term
    if load.op != "load" or load.inputs or term.dtype != torch.float32:
        return None
    is_row = load.address.step(cube.columns) == 1 and cube.rows not in load.axes
    return load if is_row and load.dtype in (torch.float16, torch.float32) else None
