"""What the importer has made of each FX node so far.

An FX node has up to two forms. Lowerings read its *operand* form: an `Array`, a size or a
constant. Calls and outputs need its *stored* form: a tensor in memory or a Python object. The
stored form is made on first demand, and joins the node's own block of ops.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx

from mfusion_backend.frontend import calls, regions
from mfusion_backend.frontend.array import Array, Number
from mfusion_backend.frontend.origins import origin_of
from mfusion_backend.frontend.symbols import Symbols
from mfusion_backend.ir.builder import Builder
from mfusion_backend.ir.graph import (
    Op,
    Operand,
    Origin,
    TensorType,
    Value,
    map_leaves,
)

aten = torch.ops.aten


def example_of(node: fx.Node) -> Any:
    return node.meta.get("val")


def source_of(node: fx.Node) -> fx.Node:
    source = node.args[0]
    assert isinstance(source, fx.Node)
    return source


class Forms:
    def __init__(self, symbols: Symbols) -> None:
        self.symbols = symbols
        self.builder = Builder()
        self.blocks: dict[fx.Node, tuple[list[Op], Origin]] = {}
        self.types: dict[fx.Node, Any] = {}  # in memory; a list for a node with several results
        self.operands: dict[fx.Node, Any] = {}  # no entry for what lowerings cannot read
        self.stored: dict[fx.Node, Any] = {}
        self.roots: dict[fx.Node, fx.Node] = {}  # for each view, the node that owns the memory

    @contextmanager
    def _block(self, node: fx.Node) -> Iterator[None]:
        if node not in self.blocks:
            self.blocks[node] = [], origin_of(node)
        builder = self.builder
        outer = builder.ops, builder.origin
        builder.ops, builder.origin = self.blocks[node]
        yield
        builder.ops, builder.origin = outer

    def _bind(self, node: fx.Node, value: Value) -> None:
        self.stored[node] = value
        if isinstance(value.type, TensorType):
            self.operands[node] = Array(self.builder, value)

    def _call(self, node: fx.Node, reason: str | None) -> None:
        types = self.types[node]
        unpack = isinstance(types, list)
        results = self._emit_call(node, tuple(types) if unpack else (types,), unpack, reason)
        if unpack:
            self.stored[node] = list(results)
        elif node in self.operands:
            self.stored[node] = results[0]
        else:
            self._bind(node, results[0])

    def _emit_call(
        self,
        node: fx.Node,
        types: tuple[Any, ...],
        unpack: bool,
        reason: str | None,
        target: Callable[..., Any] | None = None,
    ) -> tuple[Value, ...]:
        positions: dict[Value, int] = {}

        def refer(leaf: Any) -> Any:
            if isinstance(leaf, fx.Node):
                return map_leaves(self._store(leaf), refer)
            if isinstance(leaf, Value):
                return Operand(positions.setdefault(leaf, len(positions)))
            return leaf

        args, kwargs = map_leaves((node.args, node.kwargs), refer)
        attrs = {"target": target or node.target, "args": args, "kwargs": kwargs, "types": types}
        effects = calls.has_effects(node)
        op = self.builder.op(
            "call", *positions, **attrs, unpack=unpack, reason=reason, effects=effects
        )
        return op.results

    def _store(self, node: Any) -> Any:
        if not isinstance(node, fx.Node):
            return node
        if node not in self.stored:
            with self._block(node):
                self._store_anew(node)
        return self.stored[node]

    def _store_anew(self, node: fx.Node) -> None:
        operand = self.operands.get(node)
        if regions.is_barrier(node):
            self.stored[node] = self._store(source_of(node))
        elif node in self.roots:
            self.stored[node] = self._view(node, self._store(self.roots[node]))
        elif isinstance(operand, Number):
            reads_data = any(isinstance(example_of(x), torch.Tensor) for x in node.all_input_nodes)
            self._call(node, "a call needs the number in Python" if reads_data else None)
        elif node.target is aten.view.dtype:
            self._call(node, "it shares memory between two dtypes")
        else:
            assert isinstance(operand, Array)
            value = operand.value
            is_ready = value.type == self.types[node] and self._is_own(node, value)
            self.stored[node] = value if is_ready else self._materialize(node, value)

    def _is_own(self, node: fx.Node, value: Value) -> bool:
        """Whether the node's lowering made `value`, as with a draw, or just passed it on."""
        maker = source_of(node) if node.target is operator.getitem else node
        return value.op in self.blocks[maker][0]

    def _materialize(self, node: fx.Node, value: Value, **attrs: Any) -> Value:
        type = self.types[node]
        return self.builder(
            "materialize", value, strides=type.strides, on_host=type.on_host, **attrs
        )

    def _view(self, node: fx.Node, base: Value) -> Value:
        type = self.types[node]
        offset = self.symbols.offset(example_of(node), example_of(self.roots[node]))
        return self.builder("view", base, shape=type.shape, strides=type.strides, offset=offset)
