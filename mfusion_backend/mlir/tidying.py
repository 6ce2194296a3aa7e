"""Rewrites a function so that no accident of its spelling stands in the way of fusion."""

from collections.abc import Hashable
from typing import Any

import torch

from mfusion_backend.frontend.calls import is_random
from mfusion_backend.mlir import dialect
from mfusion_backend.mlir.dialect import Operation, Value, declared, ir, maker
from mfusion_backend.mlir.variance import narrow_variance
from mfusion_backend.torch_internals import schema_of

_CASTS = ("torch.aten.to.dtype", "torch.prims.convert_element_type", "torch.aten._to_copy")


def tidy(function: Operation) -> None:
    for op in dialect.operations(function):  # first, while each size is read from its own tensor
        if op.name in _CASTS:
            narrow_variance(op)
    sizes = _Sizes(function)
    for op in dialect.operations(function):
        if op.name == "torch.aten.size.int":
            sizes.redirect(op)
        elif op.name == "torch.aten.numel":
            while len(sources := _pointwise_sources(op.operands[0])) == 1:
                op.operands[0] = sources[0]
        elif dialect.torch_name(op) == "aten._assert_tensor_metadata":  # the types say as much
            op.erase()
    changing = dialect.changing(function)
    _merge_duplicates(function, changing)
    _remove_dead(function, changing)


class _Sizes:
    """A value whose size is asked for must exist outside its kernel, so another one is asked."""

    def __init__(self, function: Operation) -> None:
        self.bindings = dialect.bindings(function)
        self.sources: dict[Value | None, tuple[Value, int]] = {}
        for x in dialect.arguments(function):
            for axis in range(len(_shape(x))):
                self.sources.setdefault(self.symbol(x, axis), (x, axis))
        self.sources.pop(None, None)

    def symbol(self, x: Value, axis: int) -> Value | None:
        if x not in self.bindings:
            return None
        size = dialect.bound_sizes(self.bindings[x])[axis]
        is_plain = isinstance(size, ir.AffineSymbolExpr)
        return self.bindings[x].operands[1 + size.position] if is_plain else None

    def redirect(self, query: Operation) -> None:
        x, axis = query.operands[0], dialect.integer_of(query.operands[1])
        if axis is None or not -len(_shape(x)) <= axis < len(_shape(x)):
            return
        if (size := _shape(x)[axis]) is not None:
            query.result.replace_all_uses_with(dialect.insert_integer(size, query))
            return
        axis -= len(_shape(x)) if axis >= 0 else 0  # counted from the end, as broadcasting does
        while (symbol := self.symbol(x, axis)) not in self.sources:
            long = [y for y in _pointwise_sources(x) if _extent(y, axis) != 1]
            if len(long) != 1 or not _shape(long[0]):
                break
            x = long[0]
        x, axis = self.sources.get(symbol, (x, axis + len(_shape(x))))
        query.operands[0], query.operands[1] = x, dialect.insert_integer(axis, query)


def _shape(x: Value) -> tuple[int | None, ...]:
    type = declared(x)
    return (type and type.shape) or ()


def _extent(x: Value, axis: int) -> int | None:
    type = declared(x)
    if type is None or type.shape is None:
        return None
    return type.shape[axis] if -axis <= len(type.shape) else 1


def _pointwise_sources(x: Value) -> list[Value]:
    """The tensors that were broadcast to give `x`."""
    op = maker(x)
    target = None if op is None else dialect.operator_of(op)
    if (
        op is None
        or target is None
        or not (op.name in _CASTS or torch.Tag.pointwise in target.tags)
    ):
        return []
    sources = [y for y in dict.fromkeys(op.operands) if "tensor" in str(y.type)]
    return sources if all(map(declared, sources)) else []


def _is_pure(op: Operation, changing: set[Value]) -> bool:
    if dialect.is_constant(op) or op.name == dialect.LITERAL:
        return True
    if op.name != dialect.LIST:
        target = dialect.operator_of(op)
        if target is None or target.namespace not in ("aten", "prims") or is_random(target):
            return False
        # TorchScript's own operators, which torch-mlir wraps, may read the clock or a file.
        takes_tensor = any("Tensor" in str(x.type) for x in schema_of(target).arguments)
        if not len(op.results) or (op.name == "torch.operator" and not takes_tensor):
            return False
    return changing.isdisjoint((*op.operands, *op.results))


def _merge_duplicates(function: Operation, changing: set[Value]) -> None:
    first: dict[Hashable, Operation] = {}
    bound = set()
    for op in dialect.operations(function):
        if op.name == dialect.BIND:
            if op.operands[0] in bound:
                op.erase()
            else:
                bound.add(op.operands[0])
        elif _is_pure(op, changing):
            earlier: Operation = first.setdefault(_identity(op), op)
            if earlier is not op:
                for old, new in zip(op.results, earlier.results, strict=True):
                    old.replace_all_uses_with(new)
                op.erase()


def _identity(op: Operation) -> tuple[Any, ...]:
    attributes = ((name, op.attributes[name]) for name in op.attributes)
    return op.name, *op.operands, *attributes, *(x.type for x in op.results)


def _remove_dead(function: Operation, changing: set[Value]) -> None:
    for op in reversed([op for op in dialect.operations(function) if op.name != dialect.BIND]):
        users = [user for x in op.results for user in dialect.users(x)]
        if all(user.name == dialect.BIND for user in users) and _is_pure(op, changing):
            for dead in (*dict.fromkeys(users), op):
                dead.erase()
