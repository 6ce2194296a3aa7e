"""The pointwise primitives on the machine's own types: float32, int32 and masks."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from mfusion_backend.codegen.ascendc import functions, integers
from mfusion_backend.codegen.ascendc.machine import F32, I32, MASK, Machine, Vector
from mfusion_backend.codegen.functions.terms import Term, Unfused, maximum, minimum, sqrt
from mfusion_backend.ir import reference
from mfusion_backend.ir.primitives import identity
from mfusion_backend.passes import words

_SIGN_BIT = -(2**31)
_ROUNDINGS = {
    "floor": "CAST_FLOOR",
    "ceil": "CAST_CEIL",
    "trunc": "CAST_TRUNC",
    "round": "CAST_RINT",
}
_SHARED = {"add": "Add", "sub": "Sub", "mul": "Mul", "maximum": "Max", "minimum": "Min", "eq": "EQ"}
_LOGIC = {"and": "And", "or": "Or", "not": "Not"}
_INSTRUCTIONS = {
    F32: _SHARED
    | {"div": "Div", "abs": "Abs", "exp": "Exp", "log": "Ln", "sqrt": "Sqrt"}
    | {"lt": "LT", "le": "LE"},
    I32: _SHARED | _LOGIC | {"shl": "ShiftLeft", "shr": "ShiftRight"},
    MASK: _LOGIC,
}
_FORMULAS: dict[torch.dtype, dict[str, Callable[..., Term]]] = {
    F32: {
        "ne": lambda a, b: ~a.equals(b),
        "neg": lambda x: x * -1,
        "rsqrt": lambda x: 1 / sqrt(x),  # the instruction is only good to 1e-4
        "fma": lambda a, b, c: a * b + c,
        "signbit": lambda x: x.bits < 0,
        "copysign": lambda size, sign: (abs(size).bits | sign.bits & _SIGN_BIT).view(F32),
        **functions.FUNCTIONS,
    },
    I32: {
        "ne": lambda a, b: ~a.equals(b),
        "neg": lambda x: x * -1,
        "abs": lambda x: maximum(x, -x),
        "xor": lambda a, b: (a | b) - (a & b),
        "le": lambda a, b: minimum(a, b).equals(a),
        "lt": lambda a, b: ~maximum(a, b).equals(a),
    },
    MASK: {
        "maximum": lambda a, b: a | b,
        "minimum": lambda a, b: a & b,
        "xor": lambda a, b: (a | b) & ~(a & b),
        "ne": lambda a, b: a ^ b,
        "eq": lambda a, b: ~(a ^ b),
        "lt": lambda a, b: ~a & b,
        "le": lambda a, b: ~a | b,
        "where": lambda c, a, b: c & a | ~c & b,
    },
}
_COMMUTATIVE = ("add", "mul", "maximum", "minimum", "and", "or", "xor", "eq", "ne")


class _Origin(NamedTuple):
    value: Vector  # held, so that no other value takes its id
    name: str
    operands: tuple[Vector, ...]


class Primitives(Unfused):
    """A generator for the shared expansions and a builder for `words`. It folds constants."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self._origins: dict[tuple[int, str], _Origin] = {}

    def note(self, value: Vector, name: str, *operands: Vector) -> Vector:
        """Records that `value` is `name` of `operands`."""
        self._origins[id(value), name] = _Origin(value, name, operands)
        return value

    def operands_of(self, value: Vector, name: str) -> tuple[Vector, ...]:
        """Empty unless `value` is known to be a result of `name`."""
        origin = self._origins.get((id(value), name))
        return origin.operands if origin else ()

    def emit(self, name: str, dtype: torch.dtype, *operands: Vector) -> Vector:
        return self.note(self.machine.emit(name, dtype, *operands), name, *operands)

    def constant(self, value: float, dtype: torch.dtype) -> Vector:
        number = integers.wrapped(int(value)) if dtype == I32 else _tensor(value, dtype).item()
        result: Vector = self.machine.constant(number, dtype)
        return result

    def __call__(self, name: str, /, *operands: Vector, **attrs: Any) -> Vector:
        if name == "scalar":
            return self.constant(**attrs)
        return self.cast(operands[0], **attrs) if name == "cast" else self.apply(name, *operands)

    def apply(self, name: str, *operands: Vector) -> Vector:
        dtype = operands[-1].dtype
        if all(x.number is not None for x in operands):
            folded = reference.pointwise(name, *(_tensor(x.number, x.dtype) for x in operands))
            return self.constant(folded.item(), folded.dtype)
        if name in _COMMUTATIVE and operands[0].number is not None:
            operands = operands[::-1]
        if (simpler := self._simplify(name, *operands)) is not None:
            return simpler
        if name in _FORMULAS[dtype]:
            result: Vector = _FORMULAS[dtype][name](*map(self.term, operands)).value
        elif name == "where":
            result = self._select(*operands)
        elif name in _ROUNDINGS:  # the instruction loses the sign of a zero
            rounded = self.term(self.emit(_ROUNDINGS[name], F32, *operands))
            sign = self.term(operands[0]).bits & _SIGN_BIT
            result = self.note((rounded.bits | sign).view(F32).value, name, *operands)
        elif dtype == I32 and name in ("div", "rem"):
            result = integers.divide(name, *(words.Term(self, x) for x in operands)).value
        else:
            kind = MASK if name in ("eq", "lt", "le") else dtype
            result = self.emit(_INSTRUCTIONS[dtype][name], kind, *operands)
        return result

    def term(self, x: Vector) -> Term:
        return Term(self, x, x.dtype)

    def _simplify(self, name: str, x: Vector, *others: Vector) -> Vector | None:
        if name == "not":
            return next(iter(self.operands_of(x, "Not")), None)
        if name == "where":
            if x.number is not None or others[0] is others[1]:
                return others[0] if x.number else others[1]
            return None
        if len(others) != 1 or (number := others[0].number) is None:
            return None
        if name in ("maximum", "minimum", "mul") and number == identity(name, x.dtype):
            return x
        if x.dtype == F32:
            # Only a power of two has an exact reciprocal.
            if name == "div" and abs(math.frexp(number)[0]) == 0.5 and abs(number) >= 2.0**-126:
                return self.apply("mul", x, self.constant(1 / number, F32))
            return None
        return self._simplify_bits(name, x, -1 if number is True else int(number))

    def _simplify_bits(self, name: str, x: Vector, number: int) -> Vector | None:
        match name, number:
            case ("add" | "sub" | "or" | "xor" | "shl" | "shr", 0) | ("and", -1):
                return x
            case ("mul" | "and", 0) | ("or", -1):
                return self.constant(number, x.dtype)
            case "xor", -1:
                return self.apply("not", x)
            case "xor", _ if number == _SIGN_BIT:
                return self.apply("add", x, self.constant(number, I32))
            case "shr", _ if self.sign_source(x) is not None:
                return x
            case "and", _ if shift := self.operands_of(x, "ShiftRight"):
                if number == (2**32 - 1) >> int(shift[1].number or 0):
                    return self.emit("ShiftRightLogical", I32, *shift)
        return None

    def sign_source(self, x: Vector) -> Vector | None:
        """The value whose sign bit is known to fill `x`."""
        shift = self.operands_of(x, "ShiftRight")
        return shift[0] if shift and shift[1].number == 31 else None

    def _select(self, mask: Vector, a: Vector, b: Vector) -> Vector:
        """Only the second choice can be a scalar, and inverting a mask costs next to nothing."""
        if (a.number is None) == (b.number is None):
            swaps = bool(self.operands_of(mask, "Not"))
        else:
            swaps = b.number is None
        if swaps:
            mask, a, b = self.apply("not", mask), b, a
        return self.emit("Select", a.dtype, mask, a, b)

    def cast(self, x: Vector, dtype: torch.dtype) -> Vector:
        if x.dtype == dtype:
            return x
        if dtype == MASK:
            return self.apply("ne", x, self.constant(0, x.dtype))
        if dtype == F32 and (same := self.operands_of(x, "equal float")):
            return same[0]
        if x.dtype == MASK:
            return self.apply("where", x, self.constant(1, dtype), self.constant(0, dtype))
        if x.number is not None and (dtype == F32 or abs(x.number) < 2**31):
            return self.constant(x.number, dtype)
        if dtype == F32:
            return self.emit("CAST_RINT", F32, x)
        for name, mode in _ROUNDINGS.items():
            if unrounded := self.operands_of(x, name):
                return self.emit(mode, I32, *unrounded)
        return self.emit("CAST_TRUNC", I32, x)

    def bitcast(self, x: Vector, dtype: torch.dtype) -> Vector:
        if x.dtype == dtype:
            return x
        if x.number is not None:
            number = _tensor(x.number, x.dtype).view(dtype).item()
            if not math.isnan(number):  # a constant would lose the payload
                return self.constant(number, dtype)
        source = self.operands_of(x, "Reinterpret")
        if source and source[0].dtype == dtype:
            return source[0]
        return self.emit("Reinterpret", dtype, x)

    def ldexp(self, x: Vector, exponent: Vector) -> None:
        return None

    def patch(self, result: Vector, rare: Vector, name: str, *operands: Vector) -> Vector:
        terms = [self.term(x) for x in operands]
        return self.patch_with(result, rare, lambda: functions.SLOW_PATHS[name](*terms).value)

    def patch_with(self, result: Vector, rare: Vector, compute: Callable[[], Vector]) -> Vector:
        if rare.number is not None:
            return compute() if rare.number else result
        patched: Vector = self.machine.patch(result, rare, compute)
        return patched


def _tensor(number: Any, dtype: torch.dtype) -> torch.Tensor:
    return reference.scalar(value=number, dtype=dtype)
