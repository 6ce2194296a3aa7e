"""The table of lowerings.

A lowering takes a `Site` and then the op's arguments, with tensors as `Array`s and symbolic
integers as sizes. The importer rounds each result to eager's dtype and broadcasts it to eager's
shape, so a lowering may return fp32 for a half type, and leave out a final broadcast.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from mfusion_backend.frontend import numbers
from mfusion_backend.frontend.array import Array, Number, Operand, as_array
from mfusion_backend.frontend.symbols import Symbols
from mfusion_backend.ir.builder import Builder
from mfusion_backend.ir.graph import TensorType
from mfusion_backend.ir.primitives import compute_type
from mfusion_backend.ir.sizes import Shape


class Unsupported(Exception):
    """This use of an op runs in PyTorch instead. The message is the reason that is reported."""


@dataclass(slots=True)
class Site:
    """The node being lowered. `dtype` and `shape` are those of its first result."""

    builder: Builder
    node: torch.fx.Node
    types: Sequence[Any]  # a TensorType for each result, or an ObjectType where that is None
    symbols: Symbols
    host_scalars: Sequence[Array]  # the operands that are 0-d CPU tensors in a device's graph

    @property
    def device_type(self) -> str:
        """Where eager runs the op, and so whose rounding it follows."""
        first = self.types[0]
        is_on_host = isinstance(first, TensorType) and first.on_host
        return "cpu" if is_on_host else self.symbols.rounds_as

    @property
    def on_cpu(self) -> bool:
        return self.device_type == "cpu"

    def is_by_value(self, x: Operand) -> bool:
        """Whether a device's kernel takes `x` as an argument, instead of loading it."""
        return not isinstance(x, Array) or isinstance(x, Number) or x in self.host_scalars

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = self.types[0].dtype
        return dtype

    @property
    def shape(self) -> Shape:
        shape: Shape = self.types[0].shape
        return shape

    def operand_type(self, position: int) -> TensorType:
        """The type of an argument, with the strides that it has in eager."""
        operand = self.node.args[position]
        assert isinstance(operand, torch.fx.Node)
        type = self.symbols.type_of(operand.meta["val"])
        assert isinstance(type, TensorType)
        return type

    def convert(self, x: Operand, dtype: torch.dtype | None = None) -> Array:
        """`x` in `dtype`, by default the result's."""
        return as_array(self.builder, x, dtype or self.dtype)

    def checked(self, x: Operand, dtype: torch.dtype | None = None) -> Array:
        """Like `convert`, for the ops that raise an error if a number is out of range."""
        dtype = dtype or self.dtype
        if isinstance(x, int | float) and numbers.overflows(x, dtype):
            raise Unsupported(f"{x} does not fit {dtype}")
        return self.convert(x, dtype)

    def promote(self, x: Operand, dtype: torch.dtype | None = None) -> Array:
        """`x` rounded to the op's dtype, and then widened for arithmetic."""
        dtype = dtype or self.dtype
        if isinstance(x, int | float):
            return self.convert(numbers.convert(x, dtype), compute_type(dtype))
        return self.convert(x, dtype).widen()

    def precise(self, x: Operand) -> Array:
        """`x` ready for arithmetic, without being rounded to a half type on the way."""
        return self.convert(x, compute_type(self.dtype))


LOWERINGS: dict[Any, Callable[..., Any]] = {}


def lowers[F: Callable[..., Any]](*ops: str | Callable[..., Any]) -> Callable[[F], F]:
    """Adds a row for each of `ops`: "max.dim" is one ATen overload, "max" all the others, and
    "prims.iota" is in another namespace. A Python function stands for itself."""

    def register(lowering: F) -> F:
        for op in ops:
            key = f"aten.{op}" if isinstance(op, str) and not op.startswith("prims.") else op
            assert key not in LOWERINGS, f"{key} has two lowerings"
            LOWERINGS[key] = lowering
        return lowering

    return register


def formula[F: Callable[..., Any]](*ops: str) -> Callable[[F], F]:
    """Like `lowers`, for a function with no `Site` whose tensors are all promoted."""

    def register(function: F) -> F:
        @lowers(*ops)
        @functools.wraps(function)
        def lowering(site: Site, *args: Any, **kwargs: Any) -> Any:
            promoted = (site.promote(x) if isinstance(x, Array) else x for x in args)
            return function(*promoted, **kwargs)

        return function

    return register


@functools.lru_cache(maxsize=1024)
def find_lowering(target: Any) -> Callable[..., Any] | None:
    if not hasattr(target, "overloadpacket"):
        return LOWERINGS.get(target)
    return LOWERINGS.get(str(target)) or LOWERINGS.get(str(target.overloadpacket))
