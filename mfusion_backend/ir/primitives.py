"""The table of primitives: arity, attributes, type rule and reference evaluation.

A rule takes the operands and then the attributes by keyword. It raises `InvalidIR` for operands
that the primitive does not accept.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from mfusion_backend.errors import InvalidIR
from mfusion_backend.ir import reference, sizes
from mfusion_backend.ir.graph import (
    HALF_TYPES,
    Coordinate,
    Failure,
    Graph,
    TensorType,
    Type,
    Value,
)
from mfusion_backend.ir.pointwise import POINTWISE
from mfusion_backend.ir.sizes import Shape, Size

COMBINERS = ("add", "mul", "maximum", "minimum")  # of reductions, scans and scatters


@dataclass(frozen=True)
class Primitive:
    arity: int | None  # None: any number of operands
    infer: Callable[..., Type | tuple[Type, ...]]
    evaluate: Callable[..., Any] | None  # None: the evaluator handles it


def _expect(condition: bool, problem: str) -> None:
    if not condition:
        raise InvalidIR(problem)


def _common_shape(*operands: Value) -> Shape:
    shapes = {x.shape for x in operands} - {()}
    _expect(len(shapes) <= 1, "operands differ in shape")
    return shapes.pop() if shapes else ()


def _pointwise(name: str, *operands: Value) -> TensorType:
    row, dtype = POINTWISE[name], operands[-1].dtype
    expected = [torch.bool, dtype, dtype] if name == "where" else [dtype] * row.arity
    _expect([x.dtype for x in operands] == expected, "operands differ in dtype")
    if dtype not in row.dtypes:
        raise InvalidIR(f"{name} does not take {dtype}")
    return TensorType(torch.bool if row.gives_bool else dtype, _common_shape(*operands))


def _cast(x: Value, *, dtype: torch.dtype, implicit: bool = False) -> TensorType:
    """`implicit` marks the rounding of an op's fp32 result, which `precision="fast"` may skip."""
    return TensorType(dtype, x.shape)


def _bitcast(x: Value, *, dtype: torch.dtype) -> TensorType:
    _expect(x.dtype.itemsize == dtype.itemsize, "bitcast changes the width")
    _expect(torch.bool not in (x.dtype, dtype), "bitcast does not take bool")
    return TensorType(dtype, x.shape)


def _require(x: Value, condition: Value, *, failure: Failure) -> TensorType:
    """`x`, but raises wherever `condition` is false."""
    _expect(condition.dtype == torch.bool, "the condition is not bool")
    return TensorType(x.dtype, _common_shape(x, condition))


def _scalar(*, value: Any, dtype: torch.dtype) -> TensorType:
    """`value` is a Python number that `dtype` holds exactly, or a symbolic size in int64."""
    _expect(isinstance(value, int | float) or dtype == torch.int64, "a size is not int64")
    return TensorType(dtype, ())


def _iota(*, size: Size) -> TensorType:
    return TensorType(torch.int64, (size,))


def _index(x: Value, *, shape: Shape, map: tuple[Coordinate, ...]) -> TensorType:
    """Any affine view: broadcast, permute, slice, flip, diagonal, sliding window."""
    _expect(len(map) == x.rank, "the map needs a coordinate for each axis of the operand")
    _expect(all(0 <= a < len(shape) for c in map for a, _ in c.terms), "no such result axis")
    return TensorType(x.dtype, shape)


def _reshape(x: Value, *, shape: Shape) -> TensorType:
    before, after = sizes.product(x.shape), sizes.product(shape)
    # Symbolic counts may be equal only through a guard, which the IR does not see.
    symbolic = not (isinstance(before, int) and isinstance(after, int))
    _expect(symbolic or before == after, "reshape changes the number of elements")
    return TensorType(x.dtype, shape)


def _cat(*parts: Value, axis: int) -> TensorType:
    _expect(bool(parts) and all(0 <= axis < x.rank for x in parts), "no such axis")
    others = {(x.dtype, x.shape[:axis], x.shape[axis + 1 :]) for x in parts}
    _expect(len(others) == 1, "parts differ in dtype or shape")
    dtype, before, after = others.pop()
    return TensorType(dtype, (*before, sizes.simplify(sum(x.shape[axis] for x in parts)), *after))


def _addressed_shape(x: Value, indices: tuple[Value, ...], axes: tuple[int | None, ...]) -> Shape:
    _expect(len(axes) == x.rank, "axes needs an entry for each axis of the operand")
    _expect(axes.count(None) == len(indices) > 0, "each None in axes needs an index")
    _expect(all(i.dtype == torch.int64 for i in indices), "an index is not int64")
    _expect(len({i.shape for i in indices}) == 1, "indices differ in shape")
    _expect(all(a is None or 0 <= a < indices[0].rank for a in axes), "no such axis")
    return indices[0].shape


def _gather(
    x: Value, *indices: Value, axes: tuple[int | None, ...], failure: Failure
) -> TensorType:
    """Axis k of `x` follows result axis `axes[k]`, or the next of `indices` where that is None.

    The indices have the result's shape. One that is negative or too large raises `failure`.
    """
    return TensorType(x.dtype, _addressed_shape(x, indices, axes))


def _scatter(
    base: Value,
    values: Value,
    *indices: Value,
    axes: tuple[int | None, ...],
    combine: str | None,
    failure: Failure,
) -> TensorType:
    """`base` with `values` written, in row-major order, where `gather` would read them."""
    _expect(values.shape == _addressed_shape(base, indices, axes), "values and indices differ")
    _expect(values.dtype == base.dtype, "operands differ in dtype")
    _expect(combine is None or combine in COMBINERS, "unknown combiner")
    return TensorType(base.dtype, base.shape)


def _expect_combinable(x: Value, combine: str, axes: tuple[int, ...]) -> None:
    _expect(combine in COMBINERS, "unknown combiner")
    _expect(x.dtype in POINTWISE[combine].dtypes, "the combiner does not take this dtype")
    _expect(list(axes) == sorted(set(axes) & set(range(x.rank))), "axes are not sorted axes")


def _reduce(x: Value, *, combine: str, axes: tuple[int, ...]) -> TensorType:
    _expect_combinable(x, combine, axes)
    return TensorType(x.dtype, tuple(n for axis, n in enumerate(x.shape) if axis not in axes))


def _contract(
    a: Value, b: Value, *, axes: tuple[int, ...], stored: torch.dtype, skips_padding: bool = False
) -> TensorType:
    """The sum over `axes` of `a * b`, in any order, and with no rounding of the products.

    `stored` is the dtype that eager multiplies, which the factors were widened from. With
    `skips_padding`, a CPU kernel omits the terms in which `a` is zero padding, which changes the
    sum only if `b` is not finite.
    """
    _expect(a.shape == b.shape and a.dtype == b.dtype, "operands differ in shape or dtype")
    return _reduce(a, combine="add", axes=axes)


def _scan(x: Value, *, combine: str, axis: int) -> TensorType:
    _expect_combinable(x, combine, (axis,))
    return TensorType(x.dtype, x.shape)


def _constant(*, data: torch.Tensor, on_host: bool = False) -> TensorType:
    """A stored tensor. It is never returned or updated: `materialize` makes the fresh copy."""
    _expect(not (on_host and data.dim()), "a host scalar has no axes")
    return TensorType(data.dtype, tuple(data.shape), data.stride(), on_host)


def _materialize(
    x: Value, *, strides: Shape, barrier: bool = False, on_host: bool = False
) -> TensorType:
    """A fresh tensor. With `barrier`, no kernel holds both this op and a reader of it."""
    _expect(len(strides) == x.rank, "strides need an entry for each axis")
    _expect(not (on_host and x.rank), "a host scalar has no axes")
    return TensorType(x.dtype, x.shape, strides, on_host)


def _view(base: Value, *, shape: Shape, strides: Shape, offset: Size) -> TensorType:
    """Shares the memory of `base`; `offset` counts elements from the first of `base`."""
    _expect(not base.is_computed, "the base is not in memory")
    _expect(len(strides) == len(shape), "strides need an entry for each axis")
    _expect(not (base.tensor.on_host and shape), "a host scalar has no axes")
    return TensorType(base.dtype, shape, strides, base.tensor.on_host)


def _update(target: Value, source: Value) -> tuple[()]:
    """Overwrites an input. Ops that come later and read `target` see the new values."""
    _expect(target.op is None, "the target is not an input")
    _expect(not source.is_computed, "the source is not in memory")
    _expect((target.dtype, target.shape) == (source.dtype, source.shape), "types differ")
    _expect(source.tensor.on_host or not target.tensor.on_host, "the source is not on the host")
    return ()


def _call(
    *operands: Value,
    target: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    types: tuple[Type, ...],
    unpack: bool = False,
    reason: str | None = None,
    effects: bool = False,
) -> tuple[Type, ...]:
    """Runs `target` in PyTorch. `args` and `kwargs` hold `Operand`s, sizes and constants.

    With `unpack` it returns a sequence, a result each; otherwise there is one result. `reason`
    says why a fallback was not compiled, and is None for a library call made on purpose. Calls
    with `effects` (random draws, prints, collectives) keep their order and are never dropped.
    """
    _expect(not any(x.is_computed for x in operands), "an operand is not in memory")
    _expect(unpack or len(types) == 1, "several results need unpack")
    return types


def _fused(*operands: Value, body: Graph) -> tuple[Type, ...]:
    """One kernel launch."""
    _expect([x.type for x in operands] == [x.type for x in body.inputs], "operand types differ")
    _expect(all(isinstance(x, Value) for x in body.outputs), "a kernel returns only tensors")
    return tuple(x.type for x in body.outputs)


PRIMITIVES: dict[str, Primitive] = {
    **{
        name: Primitive(row.arity, partial(_pointwise, name), row.reference)
        for name, row in POINTWISE.items()
    },
    "cast": Primitive(1, _cast, reference.cast),
    "bitcast": Primitive(1, _bitcast, reference.bitcast),
    "require": Primitive(2, _require, reference.require),
    "scalar": Primitive(0, _scalar, reference.scalar),
    "iota": Primitive(0, _iota, reference.iota),
    "index": Primitive(1, _index, reference.index),
    "reshape": Primitive(1, _reshape, reference.reshape),
    "cat": Primitive(None, _cat, reference.cat),
    "gather": Primitive(None, _gather, reference.gather),
    "scatter": Primitive(None, _scatter, reference.scatter),
    "reduce": Primitive(1, _reduce, reference.reduce),
    "contract": Primitive(2, _contract, reference.contract),
    "scan": Primitive(1, _scan, reference.scan),
    "constant": Primitive(0, _constant, reference.constant),
    "materialize": Primitive(1, _materialize, reference.materialize),
    "view": Primitive(1, _view, reference.view),
    "update": Primitive(2, _update, reference.update),
    "call": Primitive(None, _call, None),
    "fused": Primitive(None, _fused, None),
}

ELEMENTWISE = frozenset((*POINTWISE, "cast", "bitcast", "require"))
LAUNCH_LEVEL = frozenset(("fused", "call", "view", "update", "constant"))  # never in a kernel


def compute_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALF_TYPES else dtype


def identity(combine: str, dtype: torch.dtype) -> bool | int | float:
    """The value that `combine` leaves every other value unchanged by."""
    if dtype == torch.bool:
        return combine in ("minimum", "mul")
    if dtype.is_floating_point:
        return {"add": 0.0, "mul": 1.0, "maximum": -torch.inf, "minimum": torch.inf}[combine]
    limits = torch.iinfo(dtype)
    return {"add": 0, "mul": 1, "maximum": limits.min, "minimum": limits.max}[combine]
