"""The IR's data: values, ops and graphs.

A value is either *computed*, with no layout and no identity, or *in memory*, with strides. Only
values in memory are passed to calls, returned or updated, so rewrites of computed values never
need to think about aliasing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch

from mfusion_backend.ir.sizes import Shape, Size

HALF_TYPES = (torch.bfloat16, torch.float16)
FLOAT_TYPES = (*HALF_TYPES, torch.float32, torch.float64)
SIGNED_TYPES = (torch.int8, torch.int16, torch.int32, torch.int64)
UNSIGNED_TYPES = (torch.uint8, torch.uint16, torch.uint32, torch.uint64)
DTYPES = (torch.bool, *SIGNED_TYPES, *UNSIGNED_TYPES, *FLOAT_TYPES)


@dataclass(frozen=True, slots=True)
class TensorType:
    dtype: torch.dtype
    shape: Shape
    strides: Shape | None = None  # None for a computed value
    on_host: bool = False  # a 0-d CPU tensor in a graph for a device; kernels take it by value


@dataclass(frozen=True, slots=True)
class SizeType:
    """An integer input, which gives a symbol its value."""

    size: Size


@dataclass(frozen=True, slots=True)
class ObjectType:
    """Anything that only calls can use: a Python object, or a tensor that kernels cannot read."""


Type = TensorType | SizeType | ObjectType  # not a `type` statement, which isinstance rejects


@dataclass(frozen=True, slots=True)
class Location:
    file: str
    line: int
    code: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True, slots=True)
class Region:
    """One entry into `fuse.by_register()`."""

    number: int  # tells apart regions of one name
    name: str
    strict: bool = False
    backward: bool = False  # holds the gradients of the region's ops, or their recomputation


@dataclass(frozen=True, slots=True)
class Origin:
    aten: str = ""  # such as "aten.add"
    location: Location | None = None
    region: Region | None = None


@dataclass(frozen=True, slots=True)
class Coordinate:
    """One coordinate of an index map: `offset + sum(step * index[axis])` over `terms`."""

    terms: tuple[tuple[int, Size], ...] = ()  # (result axis, step), sorted by axis
    offset: Size = 0


@dataclass(frozen=True, slots=True)
class Failure:
    """The exception to raise when a check inside a kernel fails."""

    exception: type[Exception]
    message: str


# Of an index that a lowering has itself kept within bounds.
IN_RANGE = Failure(AssertionError, "mfusion computed an index that is out of range")


@dataclass(frozen=True, slots=True)
class Operand:
    """Stands for a call's operand inside its `args` and `kwargs`."""

    position: int


class Value:
    __slots__ = ("op", "type")

    def __init__(self, type: Type, op: Op | None = None) -> None:
        self.type = type
        self.op = op  # None for a graph's input

    @property
    def tensor(self) -> TensorType:
        assert isinstance(self.type, TensorType), f"expected a tensor, found {self.type}"
        return self.type

    @property
    def dtype(self) -> torch.dtype:
        return self.tensor.dtype

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def strides(self) -> Shape:
        strides = self.tensor.strides
        assert strides is not None, "a computed value has no strides"
        return strides

    @property
    def rank(self) -> int:
        return len(self.tensor.shape)

    @property
    def is_computed(self) -> bool:
        return isinstance(self.type, TensorType) and self.type.strides is None

    def is_laid_out_like(self, other: Value) -> bool:
        """For two values of one shape in memory. The stride of a unit axis means nothing."""
        axes = zip(self.shape, self.strides, other.strides, strict=True)
        return all(extent == 1 or ours == theirs for extent, ours, theirs in axes)


class Op:
    """An application of a primitive. `primitives.py` lists the names and their attributes."""

    __slots__ = ("attrs", "name", "operands", "origin", "results")

    def __init__(
        self,
        name: str,
        operands: Sequence[Value],
        attrs: Mapping[str, Any],
        types: Sequence[Type],
        origin: Origin,
    ) -> None:
        self.name = name
        self.operands = tuple(operands)
        self.attrs = attrs
        self.results = tuple(Value(type, self) for type in types)
        self.origin = origin

    @property
    def result(self) -> Value:
        (result,) = self.results
        return result

    @property
    def is_fallback(self) -> bool:
        return self.name == "call" and self.attrs.get("reason") is not None

    def with_operands(self, operands: Sequence[Value]) -> Op:
        return Op(self.name, operands, self.attrs, [r.type for r in self.results], self.origin)


@dataclass
class Graph:
    inputs: list[Value]
    ops: list[Op]  # in the order of execution
    outputs: list[Any]  # each a Value in memory, an object Value, a Size or a Python constant
    hints: dict[sympy.Symbol, int] = field(default_factory=dict)  # typical values, for costs alone
    name: str = ""  # a kernel's body that has one prints apart from its launch

    def output_values(self) -> Iterator[Value]:
        return (output for output in self.outputs if isinstance(output, Value))


def map_leaves(tree: Any, function: Callable[[Any], Any]) -> Any:
    """Applies `function` inside the lists, tuples and dicts of a call's arguments."""
    if isinstance(tree, list):
        return [map_leaves(item, function) for item in tree]
    if isinstance(tree, tuple):
        return tuple(map_leaves(item, function) for item in tree)
    if isinstance(tree, dict):
        return {key: map_leaves(item, function) for key, item in tree.items()}
    return function(tree)
