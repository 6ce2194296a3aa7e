"""The vector unit, as the arithmetic sees it: instructions on values, with no shapes or memory.

A value is float32, int32, or bool (a mask, with a bit for each element). The narrower dtypes exist
only as operands and results of casts. Any operand may be a constant.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch

F32, I32, MASK = torch.float32, torch.int32, torch.bool
_F16, _BF16 = torch.float16, torch.bfloat16
_ROUNDINGS = ("CAST_RINT", "CAST_FLOOR", "CAST_CEIL", "CAST_TRUNC")

Signature = tuple[torch.dtype, ...]  # of the operands, and then the result


def _closed(arity: int, *dtypes: torch.dtype) -> set[Signature]:
    return {(dtype,) * (arity + 1) for dtype in dtypes}


INSTRUCTIONS: dict[str, set[Signature]] = {
    **{name: _closed(2, F32, I32) for name in ("Add", "Sub", "Mul", "Max", "Min")},
    "Div": _closed(2, F32),
    **{name: _closed(1, F32) for name in ("Abs", "Exp", "Ln", "Sqrt")},
    **{name: _closed(2, I32, MASK) for name in ("And", "Or")},
    "Not": _closed(1, I32, MASK),
    # The count is a constant from 0 to 31. ShiftLeft is that of uint32: int32's keeps the sign bit.
    **{name: _closed(2, I32) for name in ("ShiftLeft", "ShiftRight", "ShiftRightLogical")},
    # All are false where an operand is NaN.
    **{name: {(F32, F32, MASK)} for name in ("LT", "LE")},
    "EQ": {(F32, F32, MASK), (I32, I32, MASK)},
    "Select": {(MASK, F32, F32, F32), (MASK, I32, I32, I32)},
    "Reinterpret": {(F32, I32), (I32, F32), (torch.int8, torch.uint8), (torch.uint8, torch.int8)}
    | {(x, y) for half in (_F16, _BF16) for x, y in ((half, torch.int16), (torch.int16, half))},
    # Casts to integers saturate, and make 0 of NaN. From float32 to itself, -0 becomes +0.
    **{
        mode: {(F32, x) for x in (F32, _F16, _BF16, torch.int16, I32)} | {(I32, F32), (_F16, I32)}
        for mode in _ROUNDINGS
    },
    "CAST_NONE": {(x, F32) for x in (_F16, _BF16, torch.int16)}
    | {(x, y) for byte in (torch.int8, torch.uint8) for x, y in ((byte, _F16), (_F16, byte))}
    | {(I32, torch.int16)},
}


class Vector(Protocol):
    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def number(self) -> bool | int | float | None:
        """For a constant whose value is known while compiling."""


class Machine(Protocol):
    """Shares equal instructions, drops unused ones, and folds none."""

    def constant(self, value: bool | int | float, dtype: torch.dtype) -> Any: ...

    def emit(self, name: str, dtype: torch.dtype, *operands: Any) -> Any:
        """One of `INSTRUCTIONS`, with a result of `dtype`."""

    def patch(self, result: Any, rare: Any, compute: Callable[[], Any]) -> Any:
        """`result`, but `compute()` where `rare` holds. Tiles with no such element skip it."""
