"""Values in generated Triton code, and the lines that compute them."""

import math
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from mfusion_backend.schedule.nodes import Axis

# Each dtype's name in `triton.language`, and in a signature.
TYPES = {
    torch.bool: ("int1", "i1"),
    torch.int8: ("int8", "i8"),
    torch.int16: ("int16", "i16"),
    torch.int32: ("int32", "i32"),
    torch.int64: ("int64", "i64"),
    torch.uint8: ("uint8", "u8"),
    torch.uint16: ("uint16", "u16"),
    torch.uint32: ("uint32", "u32"),
    torch.uint64: ("uint64", "u64"),
    torch.bfloat16: ("bfloat16", "bf16"),
    torch.float16: ("float16", "fp16"),
    torch.float32: ("float32", "fp32"),
    torch.float64: ("float64", "fp64"),
}


def tl_type(dtype: torch.dtype) -> str:
    return f"tl.{TYPES[dtype][0]}"


@dataclass(frozen=True)
class Tile:
    """A block with a dimension for each of `axes`; a scalar if there are none."""

    text: str  # a name, or an expression that needs no brackets
    dtype: torch.dtype
    axes: tuple[Axis, ...] = ()
    number: bool | int | float | None = None  # for a constant
    narrow: "Tile | None" = None  # the same value in int32, for an int64 known to fit

    def over(self, axes: tuple[Axis, ...]) -> str:
        """Spelled so that it broadcasts against a block of `axes`."""
        if not self.axes or self.axes == axes:
            return self.text
        return f"{self.text}[{', '.join(':' if axis in self.axes else 'None' for axis in axes)}]"


def constant(value: bool | int | float, dtype: torch.dtype) -> Tile:
    """Not for bf16, which the interpreter can only make by rounding."""
    if dtype.is_floating_point and value == 0 and math.copysign(1, value) < 0:
        # Triton turns a literal that equals zero into +0.
        bits = 8 * dtype.itemsize
        text = f"tl.full((), {-(1 << bits - 1)}, tl.int{bits}).to({tl_type(dtype)}, bitcast=True)"
    else:
        text = f"tl.full((), {spell(value, dtype)}, {tl_type(dtype)})"
    is_narrow = dtype == torch.int64 and abs(value) < 2**31
    return Tile(
        text, dtype, number=value, narrow=constant(value, torch.int32) if is_narrow else None
    )


def spell(value: bool | int | float, dtype: torch.dtype) -> str:
    if not dtype.is_floating_point:
        return str(int(value))
    if not math.isfinite(value):
        return f'float("{value}")'
    if dtype == torch.float32:  # the fewest digits that still give this value
        exact = struct.pack("f", value)
        shorter = (float(f"{value:.{digits}g}") for digits in range(1, 9))
        value = next(
            (x for x in shorter if abs(x) < 3.4e38 and struct.pack("f", x) == exact), value
        )
    return repr(float(value))


def as_literal(tile: Tile) -> str | None:
    """A bare number, where Triton would give it the constant's own type and value."""
    value = tile.number
    if value is None:
        return None
    is_plain_float = 2.0**-126 <= abs(value) < 3.4e38 or math.isinf(value) or repr(value) == "0.0"
    if tile.dtype == torch.int32 or (tile.dtype == torch.float32 and is_plain_float):
        return spell(value, tile.dtype)
    return None


class Lines:
    """The body of a function."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._depth = 1
        self._counts: dict[str, int] = {}

    def fresh(self, prefix: str) -> str:
        self._counts[prefix] = self._counts.get(prefix, -1) + 1
        return f"{prefix}{self._counts[prefix]}"

    def add(self, line: str) -> None:
        self.lines.append("    " * self._depth + line if line else "")

    def assign(self, expression: str, prefix: str = "v") -> str:
        name = self.fresh(prefix)
        self.add(f"{name} = {expression}")
        return name

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.add(header)
        self._depth += 1
        yield
        self._depth -= 1


def call(function: str, arguments: Iterable[str]) -> str:
    return f"{function}({', '.join(arguments)})"
