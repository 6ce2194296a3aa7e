"""IR values with NumPy's manners, so that a lowering reads as its formula does.

Operators broadcast and accept Python numbers and sizes, but never promote: dtypes are explicit.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from mfusion_backend.errors import InvalidIR
from mfusion_backend.frontend import numbers
from mfusion_backend.ir import sizes
from mfusion_backend.ir.builder import Builder, follow
from mfusion_backend.ir.graph import HALF_TYPES, Coordinate, Failure, Value
from mfusion_backend.ir.primitives import compute_type
from mfusion_backend.ir.sizes import Shape, Size

type Operand = Any  # Array | bool | int | float | Size


class Array:
    __slots__ = ("builder", "dtype", "shape", "value")

    def __init__(self, builder: Builder, value: Value) -> None:
        self.builder = builder
        self.value = value
        self.dtype = value.dtype
        self.shape = value.shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    def emit(self, name: str, /, *others: Array, **attrs: Any) -> Array:
        """Applies a primitive to this array and `others`, just as they are."""
        operands = [x.value for x in others]
        return Array(self.builder, self.builder(name, self.value, *operands, **attrs))

    def scalar(self, number: Operand) -> Array:
        return as_array(self.builder, number, self.dtype)

    # Dtypes

    def to(self, dtype: torch.dtype) -> Array:
        return self if dtype == self.dtype else self.emit("cast", dtype=dtype)

    def widen(self) -> Array:
        """In the dtype that arithmetic takes."""
        return self.to(compute_type(self.dtype))

    def narrow(self, dtype: torch.dtype) -> Array:
        """An op's result, stored as `dtype`."""
        if dtype in HALF_TYPES and self.dtype == torch.float32:
            return self.emit("cast", dtype=dtype, implicit=True)
        return self.to(dtype)

    def round_as(self, dtype: torch.dtype) -> Array:
        """An intermediate result that eager keeps in `dtype`, ready for more arithmetic."""
        return self.narrow(dtype).widen()

    # Arithmetic

    def apply(self, name: str, *others: Operand) -> Array:
        """A pointwise primitive."""
        first, *rest = align(self, *map(self.scalar, others)) if others else (self,)
        return first.emit(name, *rest)

    def where(self, if_true: Operand, if_false: Operand) -> Array:
        model = if_true if isinstance(if_true, Array) else if_false
        condition, *choices = align(self, model.scalar(if_true), model.scalar(if_false))
        return condition.emit("where", *choices)

    def require(self, condition: Array, failure: Failure) -> Array:
        x, condition = align(self, condition)
        return x.emit("require", condition, failure=failure)

    def clamp(self, low: Operand, high: Operand) -> Array:
        return self.apply("maximum", low).apply("minimum", high)

    def eq(self, other: Operand) -> Array:
        return self.apply("eq", other)

    def ne(self, other: Operand) -> Array:
        return self.apply("ne", other)

    def exp(self) -> Array:
        return self.emit("exp")

    def log(self) -> Array:
        return self.emit("log")

    def __neg__(self) -> Array:
        return self.emit("neg")

    def __abs__(self) -> Array:
        return self.emit("abs")

    def __invert__(self) -> Array:
        return self.emit("not")

    def __add__(self, other: Operand) -> Array:
        return self.apply("add", other)

    def __sub__(self, other: Operand) -> Array:
        return self.apply("sub", other)

    def __rsub__(self, other: Operand) -> Array:
        return self.scalar(other) - self

    def __mul__(self, other: Operand) -> Array:
        return self.apply("mul", other)

    def __truediv__(self, other: Operand) -> Array:
        return self.apply("div", other)

    def __rtruediv__(self, other: Operand) -> Array:
        return self.scalar(other) / self

    def __and__(self, other: Operand) -> Array:
        return self.apply("and", other)

    def __or__(self, other: Operand) -> Array:
        return self.apply("or", other)

    def __lt__(self, other: Operand) -> Array:
        return self.apply("lt", other)

    def __le__(self, other: Operand) -> Array:
        return self.apply("le", other)

    def __gt__(self, other: Operand) -> Array:
        return self.scalar(other) < self

    def __ge__(self, other: Operand) -> Array:
        return self.scalar(other) <= self

    __radd__ = __add__
    __rmul__ = __mul__

    # Index maps

    def axis(self, dim: int) -> int:
        """ATen's `dim` may be negative, and treats a 0-d tensor as having one axis."""
        return dim % max(self.rank, 1)

    def index(self, shape: Sequence[Size], map: Iterable[Coordinate]) -> Array:
        shape, map = tuple(shape), tuple(map)
        if shape == self.shape and all(c == follow(axis) for axis, c in enumerate(map)):
            return self
        return self.emit("index", shape=shape, map=map)

    def remap(self, shape: Sequence[Size], changes: Mapping[int, Coordinate]) -> Array:
        """Like `index`, but an axis that is not in `changes` keeps its position."""
        return self.index(shape, (changes.get(a) or follow(a) for a in range(self.rank)))

    def place(self, shape: Sequence[Size], axes: Iterable[int]) -> Array:
        """Lays this array's axes along `axes` of `shape`, and repeats it along the others."""
        map = (
            Coordinate() if size == 1 and shape[axis] != 1 else follow(axis)
            for size, axis in zip(self.shape, axes, strict=True)
        )
        return self.index(shape, map)

    def expand(self, shape: Shape) -> Array:
        """Broadcasts, and also respells sizes that are equal only by one of Dynamo's guards."""
        if shape == self.shape:
            return self
        return self.place(shape, range(len(shape) - self.rank, len(shape)))

    def reshape(self, shape: Sequence[Size]) -> Array:
        shape = tuple(shape)
        if shape == self.shape:
            return self
        if [n for n in shape if n != 1] != [n for n in self.shape if n != 1]:
            return self.emit("reshape", shape=shape)
        long_axes = (axis for axis, n in enumerate(shape) if n != 1)
        map = [Coordinate() if n == 1 else follow(next(long_axes)) for n in self.shape]
        return self.index(shape, map)

    def permute(self, order: Sequence[int]) -> Array:
        return self.place([self.shape[a] for a in order], map(order.index, range(self.rank)))

    def slice(self, axis: int, start: Size, length: Size, step: Size = 1) -> Array:
        shape = with_size(self.shape, axis, length)
        return self.remap(shape, {axis: Coordinate(((axis, step),), sizes.simplify(start))})

    def select(self, axis: int, position: Size) -> Array:
        map = [follow(a) for a in range(self.rank - 1)]
        map.insert(axis, Coordinate((), sizes.simplify(position)))
        return self.index(self.shape[:axis] + self.shape[axis + 1 :], map)

    def unsqueeze(self, axis: int) -> Array:
        return self.reshape((*self.shape[:axis], 1, *self.shape[axis:]))

    def pad(self, axis: int, before: Size, after: Size, fill: Operand) -> Array:
        """Both amounts are at least zero."""
        if before == 0 and after == 0:
            return self
        filler = self.scalar(fill)
        left, right = (
            [filler.expand(with_size(self.shape, axis, n))] if n != 0 else []
            for n in (before, after)
        )
        return cat([*left, self, *right], axis)

    # Reductions

    def reduce(self, combine: str, axes: Iterable[int], keep: bool = False) -> Array:
        """With `keep`, the reduced axes stay with size 1."""
        axes = tuple(sorted(axes))
        if not axes:
            return self
        result = self.emit("reduce", combine=combine, axes=axes)
        return result.reshape(kept_shape(self.shape, axes)) if keep else result

    def count(self, axes: Iterable[int]) -> Size:
        return sizes.product(self.shape[axis] for axis in axes)

    def sum(self, axes: Iterable[int], keep: bool = False) -> Array:
        return self.reduce("add", axes, keep)

    def mean(self, axes: Sequence[int], keep: bool = False) -> Array:
        return self.sum(axes, keep) / self.scalar(self.count(axes))


class Number(Array):
    """A Python float or bool that is known only at run time. It promotes as a number does."""

    __slots__ = ()


def as_array(builder: Builder, x: Operand, dtype: torch.dtype) -> Array:
    if isinstance(x, Array):
        return x.to(dtype)
    if isinstance(x, complex):
        raise InvalidIR("it takes a complex number")
    if isinstance(x, bool | int | float):
        return Array(builder, builder("scalar", value=numbers.convert(x, dtype), dtype=dtype))
    return Array(builder, builder("scalar", value=x, dtype=torch.int64)).to(dtype)


def iota(builder: Builder, size: Size) -> Array:
    return Array(builder, builder("iota", size=size))


def positions(builder: Builder, shape: Shape, axis: int) -> Array:
    """Each element's position along `axis`, in a shape that broadcasts to `shape`."""
    return iota(builder, shape[axis]).reshape(with_size((1,) * len(shape), axis, shape[axis]))


def with_size(shape: Shape, axis: int, size: Size) -> Shape:
    return (*shape[:axis], sizes.simplify(size), *shape[axis + 1 :])


def kept_shape(shape: Shape, reduced: Sequence[int]) -> Shape:
    return tuple(1 if axis in reduced else size for axis, size in enumerate(shape))


def broadcast_shape(shapes: Iterable[Shape]) -> Shape:
    result: Shape = ()
    for shape in shapes:
        if shape != result:
            rank = max(len(shape), len(result))
            old, new = ((1,) * (rank - len(s)) + s for s in (result, shape))
            result = tuple(b if a == 1 else a for a, b in zip(old, new, strict=True))
    return result


def align(*arrays: Array) -> list[Array]:
    """Broadcasts to one shape, but for rank-0 arrays: pointwise primitives take those."""
    shape = broadcast_shape([x.shape for x in arrays])
    return [x.expand(shape) if x.shape else x for x in arrays]


def cat(parts: Sequence[Array], axis: int) -> Array:
    first, *rest = [x for x in parts if x.shape[axis] != 0] or parts[:1]
    if not rest:
        return first
    rest = [x.expand(with_size(first.shape, axis, x.shape[axis])) for x in rest]
    return first.emit("cat", *rest, axis=axis)
