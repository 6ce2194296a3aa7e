"""The reference evaluator: runs a graph op by op in PyTorch."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch

from mfusion_backend.errors import InvalidIR
from mfusion_backend.ir import reference, sizes
from mfusion_backend.ir.graph import (
    Coordinate,
    Graph,
    Op,
    Operand,
    SizeType,
    TensorType,
    Type,
    Value,
    map_leaves,
)
from mfusion_backend.ir.pointwise import POINTWISE
from mfusion_backend.ir.primitives import PRIMITIVES
from mfusion_backend.ir.sizes import Bindings, Size
from mfusion_backend.ir.symbols import determined_symbol
from mfusion_backend.ir.text import print_type


def evaluate(graph: Graph, inputs: Sequence[Any]) -> list[Any]:
    """The graph's outputs. Values in memory have their real strides and aliasing."""
    if len(inputs) != len(graph.inputs):
        raise ValueError(f"the graph takes {len(graph.inputs)} inputs, not {len(inputs)}")
    types = [x.type for x in graph.inputs]
    bindings = _bind(types, inputs, {})
    for position, (type, given) in enumerate(zip(types, inputs, strict=True)):
        if not (_has_type(given, type, bindings) and _has_strides(given, type, bindings)):
            raise ValueError(f"input {position} is {_describe(given)}, not {print_type(type)}")
    with torch.no_grad():
        return _run(graph, inputs, bindings)


def evaluate_op(op: Op, operands: Sequence[torch.Tensor], bindings: Bindings) -> Any:
    """The result of any op but `call` and `fused`."""
    if op.name in POINTWISE:
        return reference.pointwise(op.name, *operands)
    function = PRIMITIVES[op.name].evaluate
    assert function is not None, f"{op.name} needs the whole evaluator"
    return function(*operands, **_resolve(dict(op.attrs), bindings))


def _run(graph: Graph, inputs: Sequence[Any], bindings: dict[sympy.Symbol, int]) -> list[Any]:
    values = dict(zip(graph.inputs, inputs, strict=True))
    last_reader = {x: op for op in graph.ops for x in op.operands}
    returned = set(graph.output_values())
    for op in graph.ops:
        operands = [values[x] for x in op.operands]
        if op.name == "call":
            results = _call(op, operands, bindings)
        elif op.name == "fused":
            results = _run(op.attrs["body"], operands, bindings)
        else:
            result = evaluate_op(op, operands, bindings)
            results = [result] if op.results else []
        values.update(zip(op.results, results, strict=True))
        for x in set(op.operands) - returned:
            if last_reader[x] is op:
                del values[x]
    return [values[x] if isinstance(x, Value) else _resolve(x, bindings) for x in graph.outputs]


def _call(op: Op, operands: Sequence[Any], bindings: dict[sympy.Symbol, int]) -> list[Any]:
    args, kwargs = _resolve((op.attrs["args"], op.attrs["kwargs"]), bindings, operands)
    returned = op.attrs["target"](*args, **kwargs)
    results = list(returned) if op.attrs.get("unpack") else [returned]
    types = [x.type for x in op.results]
    _bind(types, results, bindings)  # a size that depends on data is first known here
    for position, (type, result) in enumerate(zip(types, results, strict=True)):
        if not _has_type(result, type, bindings):
            raise InvalidIR(
                f"{op.attrs['target']} gave {_describe(result)}, not {print_type(type)}"
            )
        # An op's real layout can differ from the one that tracing predicted.
        if isinstance(type, TensorType) and not _has_strides(result, type, bindings):
            strides = _resolve(type.strides, bindings)
            results[position] = reference.materialize(result, strides=strides)
    return results


def _resolve(tree: Any, bindings: Bindings, operands: Sequence[Any] = ()) -> Any:
    def resolve_leaf(leaf: Any) -> Any:
        if isinstance(leaf, sympy.Expr):
            return sizes.evaluate(leaf, bindings)
        if isinstance(leaf, Coordinate):
            return Coordinate(*_resolve((leaf.terms, leaf.offset), bindings))
        return operands[leaf.position] if isinstance(leaf, Operand) else leaf

    return map_leaves(tree, resolve_leaf)


def _bind(
    types: Sequence[Type], values: Sequence[Any], bindings: dict[sympy.Symbol, int]
) -> dict[sympy.Symbol, int]:
    """Adds to `bindings` the symbols that the sizes and strides of `values` determine."""
    extents: list[tuple[Size, int]] = []
    strides: list[tuple[Size, int]] = []
    for type, value in zip(types, values, strict=True):
        if isinstance(type, SizeType):
            extents.append((type.size, value))
        elif isinstance(type, TensorType) and isinstance(value, torch.Tensor):
            extents += zip(type.shape, value.shape, strict=False)
            strides += zip(type.strides or (), value.stride(), strict=False)
    # Extents go first, since the stride of a unit axis is arbitrary.
    equations = [(size, n) for size, n in extents + strides if isinstance(size, sympy.Expr)]
    while solved := next(filter(None, (_solve(*pair, bindings) for pair in equations)), None):
        bindings.update(solved)
    return bindings


def _solve(size: sympy.Expr, value: int, bindings: Bindings) -> Bindings:
    symbol = determined_symbol(size, bindings.keys())
    if symbol is None:
        return {}
    at_zero, at_one = (sizes.evaluate(size, {**bindings, symbol: n}) for n in (0, 1))
    return {symbol: (value - at_zero) // (at_one - at_zero)} if at_one != at_zero else {}


def _has_type(value: Any, type: Type, bindings: Bindings) -> bool:
    if isinstance(type, SizeType):
        return bool(value == sizes.evaluate(type.size, bindings))
    if not isinstance(type, TensorType):
        return True
    return (
        isinstance(value, torch.Tensor)
        and (value.dtype, value.dim()) == (type.dtype, len(type.shape))
        and value.shape == _resolve(type.shape, bindings)
        and (value.is_cpu or not type.on_host)
    )


def _has_strides(value: Any, type: Type, bindings: Bindings) -> bool:
    if not isinstance(type, TensorType) or type.strides is None or value.numel() == 0:
        return True
    axes = zip(value.shape, value.stride(), _resolve(type.strides, bindings), strict=True)
    return all(extent == 1 or real == declared for extent, real, declared in axes)


def _describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{value.dtype} of shape {tuple(value.shape)} and strides {value.stride()}"
    return repr(value)
