"""The pointwise primitives, a row each.

Operands have one dtype (but for the condition of `where`) and one shape, or rank 0. No arithmetic
takes bf16 or fp16: the frontend casts to fp32 and back, so every rounding is visible in the IR.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from mfusion_backend.ir.graph import DTYPES, SIGNED_TYPES, UNSIGNED_TYPES

REAL = (torch.float32, torch.float64)
INTEGER = (*SIGNED_TYPES, *UNSIGNED_TYPES)
NUMBER = (*INTEGER, *REAL)
BITS = (torch.bool, *INTEGER)
ORDERED = (torch.bool, *NUMBER)


@dataclass(frozen=True)
class Pointwise:
    arity: int
    dtypes: tuple[torch.dtype, ...]  # of the last operand
    reference: Callable[..., torch.Tensor]
    cost: int = 1  # about the number of vector instructions
    gives_bool: bool = False


def _divide(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Integers truncate, and never trap: `require` raises for a zero divisor."""
    if a.is_floating_point():
        return a / b
    quotient = torch.div(a, torch.where((b == 0) | _is_minus_one(b), 1, b), rounding_mode="trunc")
    return torch.where(_is_minus_one(b), -a, quotient)


def _is_minus_one(b: torch.Tensor) -> torch.Tensor:
    return (b < 0) & (b == -1)


def _remainder(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    if a.is_floating_point():
        return torch.fmod(a, b)
    return torch.fmod(a, torch.where((b == 0) | _is_minus_one(b), 1, b))


def _fused_multiply_add(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> torch.Tensor:
    return (a.double() * b.double() + c.double()).to(a.dtype)


_TRANSCENDENTAL = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf", "erfc"),
    *("sin", "cos", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)

POINTWISE: dict[str, Pointwise] = {
    "neg": Pointwise(1, NUMBER, torch.neg),
    "abs": Pointwise(1, NUMBER, torch.abs),
    "not": Pointwise(1, BITS, torch.bitwise_not),
    "floor": Pointwise(1, REAL, torch.floor),
    "ceil": Pointwise(1, REAL, torch.ceil),
    "trunc": Pointwise(1, REAL, torch.trunc),
    "round": Pointwise(1, REAL, torch.round),  # ties go to even
    "signbit": Pointwise(1, REAL, torch.signbit, gives_bool=True),
    "sqrt": Pointwise(1, REAL, torch.sqrt, cost=12),
    "rsqrt": Pointwise(1, REAL, torch.rsqrt, cost=20),
    **{name: Pointwise(1, REAL, getattr(torch, name), cost=20) for name in _TRANSCENDENTAL},
    "add": Pointwise(2, NUMBER, torch.add),
    "sub": Pointwise(2, NUMBER, torch.sub),
    "mul": Pointwise(2, NUMBER, torch.mul),
    "div": Pointwise(2, NUMBER, _divide, cost=8),
    "rem": Pointwise(2, NUMBER, _remainder, cost=30),  # has the dividend's sign, as in C
    "pow": Pointwise(2, NUMBER, torch.pow, cost=60),
    "atan2": Pointwise(2, REAL, torch.atan2, cost=30),
    "copysign": Pointwise(2, REAL, torch.copysign, cost=2),
    "maximum": Pointwise(2, ORDERED, torch.maximum, cost=2),  # NaN wins
    "minimum": Pointwise(2, ORDERED, torch.minimum, cost=2),
    "and": Pointwise(2, BITS, torch.bitwise_and),
    "or": Pointwise(2, BITS, torch.bitwise_or),
    "xor": Pointwise(2, BITS, torch.bitwise_xor),
    "shl": Pointwise(2, INTEGER, torch.bitwise_left_shift),
    "shr": Pointwise(2, INTEGER, torch.bitwise_right_shift),
    "eq": Pointwise(2, ORDERED, torch.eq, gives_bool=True),
    "ne": Pointwise(2, ORDERED, torch.ne, gives_bool=True),
    "lt": Pointwise(2, ORDERED, torch.lt, gives_bool=True),
    "le": Pointwise(2, ORDERED, torch.le, gives_bool=True),
    "fma": Pointwise(3, REAL, _fused_multiply_add),
    "where": Pointwise(3, DTYPES, torch.where),
}
