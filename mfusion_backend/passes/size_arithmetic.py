"""Pointwise ops on int64 scalars that hold symbolic sizes, done at compile time."""

from collections.abc import Callable, Sequence

import sympy

from mfusion_backend.ir import sizes
from mfusion_backend.ir.sizes import Size

# int64 wraps and a size does not, so only expressions that stay far from overflow are folded.
_MAX_COEFFICIENT = 2**31
_MAX_TERMS = 8
_MAX_EXPONENT = 2


def _divide(a: Size, b: Size) -> Size | None:
    # `div` truncates, which is floor division only for these signs.
    return sizes.floor_div(a, b) if sizes.at_most(0, a) and sizes.at_most(1, b) else None


def _remainder(a: Size, b: Size) -> Size | None:
    quotient = _divide(a, b)
    return None if quotient is None else sizes.sub(a, quotient * b)


def _at_most(a: Size, b: Size) -> bool | None:
    return True if sizes.at_most(a, b) else False if sizes.at_most(b + 1, a) else None


def _differ(a: Size, b: Size) -> bool | None:
    if a == b:
        return False
    return True if sizes.at_most(a + 1, b) or sizes.at_most(b + 1, a) else None


_RULES: dict[str, Callable[..., Size | None]] = {
    "neg": lambda a: sizes.sub(0, a),
    "abs": lambda a: sizes.maximum(a, sizes.sub(0, a)),
    "add": sizes.add,
    "sub": sizes.sub,
    "mul": sizes.mul,
    "div": _divide,
    "rem": _remainder,
    "maximum": sizes.maximum,
    "minimum": sizes.minimum,
    "le": _at_most,
    "lt": lambda a, b: _at_most(a + 1, b),
    "ne": _differ,
    "eq": lambda a, b: None if (differ := _differ(a, b)) is None else not differ,
}


def fold_sizes(name: str, operands: Sequence[Size]) -> Size | None:
    """The size or truth value that the op gives, or None if it is left for run time."""
    result = _RULES[name](*operands) if name in _RULES else None
    return result if result is not None and is_modest(result) else None


def is_modest(size: Size) -> bool:
    if isinstance(size, int):
        return abs(size) < _MAX_COEFFICIENT
    return (
        len(sympy.Add.make_args(size)) <= _MAX_TERMS
        and all(abs(number) < _MAX_COEFFICIENT for number in size.atoms(sympy.Integer))
        and all(power.exp <= _MAX_EXPONENT for power in size.atoms(sympy.Pow))
    )
