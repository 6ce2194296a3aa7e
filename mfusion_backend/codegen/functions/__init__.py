"""Math functions in fp32 and fp64, expanded into simpler primitives for any generator.

An expansion has no branches, and uses only its operands' float type and integers. A NaN that it
returns is an operand's or the default one, so a bf16 rounding after it needs no care for payloads.
"""

from collections.abc import Callable

import torch

from mfusion_backend.codegen.functions import (
    exponential,
    gaussian,
    hyperbolic,
    logarithmic,
    power,
    trigonometric,
)
from mfusion_backend.codegen.functions.terms import Generator, Term

__all__ = ["EXPANSIONS", "Generator", "expand"]

_FAMILIES = {
    exponential: ("exp", "exp2", "expm1"),
    logarithmic: ("log", "log2", "log10", "log1p"),
    gaussian: ("erf", "erfc"),
    trigonometric: ("sin", "cos", "tan", "asin", "acos", "atan", "atan2"),
    hyperbolic: ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    power: ("pow", "rem"),
}

EXPANSIONS: dict[str, Callable[..., Term]] = {
    name: getattr(family, name) for family, names in _FAMILIES.items() for name in names
}


def expand[V](generator: Generator[V], name: str, dtype: torch.dtype, *operands: V) -> V:
    result: V = EXPANSIONS[name](*(Term(generator, x, dtype) for x in operands)).value
    return result
