"""Constant folding.

A *known* value depends on no input and no symbol. It is replaced by a scalar, a broadcast scalar or
a stored constant, unless that would store much; then it stays an expression, and is evaluated only
if something small, such as its sum, is computed from it.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from mfusion_backend.ir import sizes
from mfusion_backend.ir.builder import Builder
from mfusion_backend.ir.evaluate import evaluate_op
from mfusion_backend.ir.graph import Graph, Op, Value
from mfusion_backend.ir.pointwise import INTEGER
from mfusion_backend.ir.primitives import ELEMENTWISE
from mfusion_backend.ir.symbols import is_static
from mfusion_backend.passes import aliasing
from mfusion_backend.passes.cleanup import remove_dead
from mfusion_backend.passes.rewriting import rewrite_with_originals, uniform_value
from mfusion_backend.passes.size_arithmetic import fold_sizes

MAX_STORED_BYTES = 16 * 1024  # of a new constant, unless it replaces constants at least as large
MAX_EVALUATED_ELEMENTS = 2**22  # of an expression that is evaluated on the way to a small result

_BITS_TYPES = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def fold_constants(graph: Graph) -> Graph:
    return remove_dead(rewrite_with_originals(graph, _Folder(graph).fold))


class _Folder:
    def __init__(self, graph: Graph) -> None:
        self.escaping = aliasing.escaping(graph)
        self.pinned = aliasing.pinned(graph)
        self.readers = Counter(x for op in graph.ops for x in set(op.operands))
        self.known: set[Value] = set()
        self.affine: set[Value] = set()  # integer affine functions of an iota
        self.tensors: dict[Value, torch.Tensor | None] = {}  # None: evaluating it raises

    def fold(self, builder: Builder, op: Op, original: Op) -> Sequence[Value] | None:
        if op.name in ("call", "fused", "update") or op.attrs.get("barrier"):
            return None
        if original in self.pinned:
            return None
        if (value := _uniform_result(op)) is not None:
            return [self.fill(builder, value, op.result)]
        if not (self.known.issuperset(op.operands) and is_static([op.result.type, op.attrs])):
            return None
        if op.name == "constant" and not op.attrs["data"].is_cpu:
            return None
        fits = _stored_bytes(op.result) <= max(MAX_STORED_BYTES, self.freed_bytes(op, original))
        # A view with a stride of zero may be far larger than what it views.
        is_stored = op.name == "constant" or (
            op.name == "view" and _count(op.result) <= _count(op.operands[0])
        )
        if is_stored or (fits and op.name != "view") or _count(op.result) <= MAX_EVALUATED_ELEMENTS:
            self.known.add(op.result)
        if self.is_affine(op):
            self.affine.add(op.result)
            return None
        if not fits or self.stays(op, original):
            return None
        data = self.tensor(op.result)
        return None if data is None else [self.store(builder, data, op.result)]

    def stays(self, op: Op, original: Op) -> bool:
        """Whether `op` is as simple as it gets, or must give a fresh tensor on each call."""
        if op.name in ("scalar", "constant", "view") or uniform_value(op.result) is not None:
            return True
        return op.name == "materialize" and original.result in self.escaping

    def freed_bytes(self, op: Op, original: Op) -> int:
        """The stored data that nothing needs once `op` is folded."""
        dying = {
            x
            for x, old in zip(op.operands, original.operands, strict=True)
            if self.readers[old] == 1 and x.op is not None and x.op.name == "constant"
        }
        return sum(map(_stored_bytes, dying))

    def is_affine(self, op: Op) -> bool:
        if op.name == "iota":
            return True
        if op.result.dtype not in INTEGER or op.result.rank == 0:
            return False
        varying = [x for x in op.operands if uniform_value(x) is None]
        if not varying or not self.affine.issuperset(varying):
            return False
        if op.name == "mul":
            return len(varying) == 1
        # `where` and `require` get here with uniform conditions, which `canonicalize` removes.
        return op.name in ("add", "sub", "neg", "cast", "index", "reshape", "where", "require")

    def tensor(self, wanted: Value) -> torch.Tensor | None:
        """Evaluates a known value, with a stack because expressions can be deep."""
        stack = [wanted]
        while stack:
            x = stack[-1]
            assert x.op is not None
            if x in self.tensors:
                stack.pop()
            elif missing := [y for y in x.op.operands if y not in self.tensors]:
                stack += missing
            else:
                self.tensors[x] = _try(x.op, [self.tensors[y] for y in x.op.operands])
        return self.tensors[wanted]

    def store(self, builder: Builder, data: torch.Tensor, replaced: Value) -> Value:
        if replaced.is_computed:
            if (value := _repeated_element(data)) is not None:
                return self.fill(builder, value, replaced)
            data = data.new_empty(data.shape).copy_(data)
        result = builder("constant", data=data, on_host=replaced.tensor.on_host)
        self.known.add(result)
        return result

    def fill(self, builder: Builder, value: Any, replaced: Value) -> Value:
        scalar = result = builder("scalar", value=value, dtype=replaced.dtype)
        if replaced.rank:
            result = builder("index", scalar, shape=replaced.shape, map=())
        if is_static(value):
            self.known.add(scalar)
            if is_static(replaced.shape) and _count(replaced) <= MAX_EVALUATED_ELEMENTS:
                self.known.add(result)
        return result


def _uniform_result(op: Op) -> Any:
    """The value of every element of a result whose operands are uniform, at any shape."""
    if op.name not in ELEMENTWISE and op.name not in ("index", "reshape", "cat"):
        return None
    values = [uniform_value(x) for x in op.operands]
    if any(value is None for value in values) or uniform_value(op.result) is not None:
        return None
    if op.name not in ELEMENTWISE:
        return values[0] if len(set(map(repr, values))) == 1 else None
    if not is_static(values):
        return fold_sizes(op.name, values)
    scalars = [torch.tensor(v, dtype=x.dtype) for v, x in zip(values, op.operands, strict=True)]
    result = _try(op, scalars)
    return None if result is None else _repeated_element(result)


def _try(op: Op, operands: Sequence[torch.Tensor | None]) -> torch.Tensor | None:
    """The op's result, or None if it raises: the error belongs to the call, not the compile."""
    tensors = [x for x in operands if x is not None]
    if len(tensors) < len(operands):
        return None
    failure = op.attrs.get("failure")
    expected = (RuntimeError, failure.exception) if failure else (RuntimeError,)
    try:
        result: torch.Tensor = evaluate_op(op, tensors, {})
    except expected:
        return None
    return result.detach()


def _repeated_element(data: torch.Tensor) -> bool | int | float | None:
    """The number whose bits all the elements have, if there is one."""
    value = data[(0,) * data.dim()].item() if data.numel() else data.new_zeros(()).item()
    bits = _BITS_TYPES[data.itemsize]
    return value if (data.view(bits) == data.new_tensor(value).view(bits)).all() else None


def _count(x: Value) -> int:
    return int(sizes.product(x.shape))


def _stored_bytes(x: Value) -> int:
    elements = _count(x) if x.is_computed else sizes.span(x.shape, x.strides)
    return int(elements * x.dtype.itemsize)
