"""Common subexpression elimination and dead code removal."""

import struct
from collections.abc import Hashable, Sequence
from typing import Any

import sympy
import torch

from mfusion_backend.ir.builder import Builder
from mfusion_backend.ir.graph import Coordinate, Failure, Graph, Op, Operand, Type, Value
from mfusion_backend.ir.syntax import DEFAULTS
from mfusion_backend.ir.text import raw_bytes
from mfusion_backend.passes import aliasing
from mfusion_backend.passes.rewriting import rewrite_with_originals

_MAX_COMPARED_BYTES = 16 * 1024  # larger constants are equal only if they are the same tensor
_COMPARED_BY_VALUE = str | Coordinate | Failure | Operand | Type | sympy.Expr | torch.device


def remove_dead(graph: Graph) -> Graph:
    """Keeps the ops that an output, an update or a call with effects depends on."""
    live = set(graph.output_values())
    kept = []
    for op in reversed(graph.ops):
        if not live.isdisjoint(op.results) or aliasing.has_effects(op):
            live.update(op.operands)
            kept.append(op)
    return Graph(graph.inputs, kept[::-1], graph.outputs, graph.hints)


def merge_duplicates(graph: Graph) -> Graph:
    """Replaces an op by an earlier one of its region that computes the same."""
    escaping, pinned = aliasing.escaping(graph), aliasing.pinned(graph)
    first: dict[Hashable, Op] = {}
    taken: set[Op] = set()  # their results escape, so they cannot stand for others that do

    def merge(builder: Builder, op: Op, original: Op) -> Sequence[Value] | None:
        if original in pinned or aliasing.has_effects(op) or op.is_fallback:
            return None
        earlier = first.setdefault(_identity(op), op)
        if any(x in escaping and not x.is_computed for x in original.results):
            if earlier in taken:
                return None
            taken.add(earlier)
        return None if earlier is op else earlier.results

    return rewrite_with_originals(graph, merge)


def _identity(op: Op) -> Hashable:
    attrs = {**DEFAULTS.get(op.name, {}), **op.attrs}
    return op.name, op.operands, op.origin.region if op.operands else None, _freeze(attrs)


def _freeze(value: Any) -> Hashable:
    """A key that, unlike `==`, tells 0.0 from -0.0 and 1 from 1.0 and True."""
    if type(value) is int or isinstance(value, _COMPARED_BY_VALUE):
        return value
    if isinstance(value, tuple | list):
        return type(value), *map(_freeze, value)
    if isinstance(value, dict):
        return frozenset((key, _freeze(item)) for key, item in value.items())
    if isinstance(value, float | complex):
        return type(value).__name__, struct.pack("dd", value.real, value.imag)
    if isinstance(value, torch.Tensor) and value.is_cpu and value.nbytes <= _MAX_COMPARED_BYTES:
        return value.dtype, value.shape, value.stride(), raw_bytes(value)
    return object, id(value)
