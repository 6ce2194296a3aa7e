"""The pointwise primitives and casts for each dtype, with eager's results, on 32-bit words.

A bool is a mask, a half is a float32, a narrow integer is an extended int32, and an int64 is two
int32. Integer `pow` is left out.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from mfusion_backend.codegen.ascendc import integers
from mfusion_backend.codegen.ascendc.machine import F32, I32, MASK, Machine, Vector
from mfusion_backend.codegen.ascendc.primitives import Primitives
from mfusion_backend.ir import reference
from mfusion_backend.ir.graph import HALF_TYPES
from mfusion_backend.ir.pointwise import POINTWISE
from mfusion_backend.passes import words as pairs
from mfusion_backend.passes.words import Term, Words

_I64, _F16 = torch.int64, torch.float16
_BYTES = (torch.bool, torch.int8, torch.uint8)
# Their results need no more bits than their operands have.
_CONTAINED = ("and", "or", "xor", "shr", "rem", "maximum", "minimum", "where")
_BITWISE = ("and", "or", "xor", "not")


def word_type(dtype: torch.dtype) -> torch.dtype:
    return F32 if dtype == torch.bool or dtype.is_floating_point else I32


@dataclass(frozen=True)
class Number:
    dtype: torch.dtype
    low: Any  # the only machine value of any dtype but int64
    high: Any = None

    @property
    def number(self) -> Any:
        """For a constant whose value is known while compiling."""
        if self.high is None or self.low.number is None:
            return self.low.number
        high = self.high.number
        return None if high is None else (high << 32) + self.low.number % 2**32


class Arithmetic:
    def __init__(self, machine: Machine) -> None:
        self._unit = Primitives(machine)

    def __call__(self, name: str, /, *operands: Number, **attrs: Any) -> Number:
        """As a builder for `words`."""
        return self.constant(**attrs) if name == "scalar" else self.apply(name, *operands)

    def constant(self, value: bool | int | float, dtype: torch.dtype) -> Number:
        make = self._unit.constant
        if dtype == _I64:
            return Number(dtype, make(value, I32), make(int(value) >> 32, I32))
        if dtype in HALF_TYPES:
            value = reference.scalar(value=value, dtype=dtype).item()
        return Number(dtype, make(value, MASK if dtype == torch.bool else word_type(dtype)))

    def apply(self, name: str, *operands: Number) -> Number:
        dtype = operands[-1].dtype
        if name in ("shl", "shr") and not 0 <= _or(operands[1].number, -1) < _width(dtype):
            x, amount = operands
            if dtype.itemsize < 4:  # wrapping once is enough
                return self.cast(self.apply(name, self.cast(x, I32), self.cast(amount, I32)), dtype)
            shifted: Number = pairs.shift_by_tensor(name, Term(self, x), Term(self, amount)).value
            return shifted
        if dtype == _I64:
            return self._apply_long(name, *operands)
        result = self._unit.apply(name, *(x.low for x in operands))
        if POINTWISE[name].gives_bool:
            return Number(torch.bool, result)
        return Number(dtype, result if name in _CONTAINED else self._wrap(result, dtype))

    def _wrap(self, word: Vector, dtype: torch.dtype) -> Any:
        if word.dtype != I32 or dtype.itemsize >= 4:
            return word
        x, spare = self._unit.term(word), 32 - _width(dtype)
        return (x << spare >> spare if dtype.is_signed else x & 0xFF).value

    def _pair(self, x: Number) -> Words:
        return Words(Term(self._unit, x.high), Term(self._unit, x.low))

    def _fits_one_word(self, x: Number) -> bool:
        if x.high is None:
            return True
        if x.number is not None:
            return bool(integers.wrapped(x.number) == x.number)
        return self._unit.sign_source(x.high) is x.low

    def _apply_long(self, name: str, *operands: Number) -> Number:
        gives_bool = POINTWISE[name].gives_bool
        if all(map(self._fits_one_word, operands)) and (gives_bool or name in (*_CONTAINED, "not")):
            short = (self.cast(x, I32) if x.dtype == _I64 else x for x in operands)
            result = self.apply(name, *short)
            return result if gives_bool else self.cast(result, _I64)
        if name == "where":
            condition = Term(self._unit, operands[0].low)
            return _long(pairs.choose(condition, *map(self._pair, operands[1:])))
        if gives_bool:
            return self.from_mask(_compare(name, *map(self._pair, operands)).value)
        if name in ("div", "rem"):
            return self._divide_long(name, *operands)
        x, *others = map(self._pair, operands)
        if name in ("shl", "shr"):
            shift = pairs.shift_left if name == "shl" else pairs.shift_right
            return _long(shift(x, operands[1].number) if operands[1].number else x)
        if name in _BITWISE:
            return _long(Words(*(a.emit(name, *b) for a, *b in zip(x, *others, strict=True))))
        return _long(pairs.OPERATIONS[name](x, *others))

    def _divide_long(self, name: str, a: Number, b: Number) -> Number:
        """Most int64 values are small, and those divide in a tenth of the instructions."""
        x, y, divisor = self._pair(a), self._pair(b), _or(b.number, 0)
        if divisor > 1 and divisor.bit_count() == 1 and not self._fits_one_word(a):
            return _long(integers.divide_by_power(name, x, divisor.bit_length() - 1))
        rare = Term(self._unit, self._unit.constant(False, MASK))
        for operand, pair in ((a, x), (b, y)):
            if not self._fits_one_word(operand):
                rare |= pair.high.emit("ne", pair.low >> 31)
        short = _long(integers.divide_short(name, x.low, y.low))
        patch = self._unit.patch_with
        low = patch(short.low, rare.value, lambda: integers.divide_long(name, x, y).low.value)
        high = patch(short.high, rare.value, lambda: integers.divide_long(name, x, y).high.value)
        return Number(_I64, low, high)

    def cast(self, x: Number, dtype: torch.dtype) -> Number:
        unit = self._unit
        if x.dtype == dtype:
            return x
        if x.number is not None:
            constant = reference.scalar(value=x.number, dtype=x.dtype)
            return self.constant(reference.cast(constant, dtype=dtype).item(), dtype)
        if dtype in HALF_TYPES:  # eager too rounds an integer to fp32 first
            word = self.cast(x, F32).low
            is_exact = x.dtype in _BYTES
            return Number(dtype, word if is_exact else self.widen(self.narrow(word, dtype), dtype))
        if dtype == _I64:
            if x.dtype.is_floating_point:
                return _long(integers.from_float(Term(unit, x.low)))
            return _long(integers.extend(Term(unit, unit.cast(x.low, I32))))
        if dtype == torch.bool:
            word = x.low if self._fits_one_word(x) else unit.apply("or", x.low, x.high)
            return self.from_mask(unit.cast(word, MASK))
        if dtype == F32:
            if self._fits_one_word(x):
                return Number(F32, unit.cast(x.low, F32))
            return Number(F32, integers.to_float(self._pair(x)).value)
        word = unit.cast(x.low, I32)
        return Number(dtype, word if _holds(dtype, x.dtype) else self._wrap(word, dtype))

    def bitcast(self, x: Number, dtype: torch.dtype) -> Number:
        unit = self._unit
        if x.dtype == dtype:
            return x
        if dtype.itemsize == 4:
            return Number(dtype, unit.bitcast(x.low, dtype))
        if x.number is not None:
            number = reference.scalar(value=x.number, dtype=x.dtype).view(dtype).item()
            if not math.isnan(number):
                return self.constant(number, dtype)
        raw = self.narrow(x.low, x.dtype)
        if x.dtype in HALF_TYPES:
            raw = unit.bitcast(raw, torch.int16)
        return Number(dtype, self.widen(unit.bitcast(raw, dtype), dtype))

    def words(self, x: Number) -> tuple[Any, ...]:
        if x.dtype == _I64:
            return x.low, x.high
        return (self._unit.cast(x.low, word_type(x.dtype)),)

    def from_words(self, words: Sequence[Any], dtype: torch.dtype) -> Number:
        if dtype != torch.bool:
            return Number(dtype, *words)
        (word,) = words
        mask = self._unit.apply("lt", self._unit.constant(0, F32), word)
        return self.from_mask(self._unit.note(mask, "equal float", word))

    def mask(self, x: Number) -> Any:
        return x.low

    def from_mask(self, mask: Any) -> Number:
        return Number(torch.bool, mask)

    def widen(self, raw: Any, dtype: torch.dtype) -> Any:
        """The word for a value as memory holds it."""
        unit = self._unit
        if dtype.itemsize == 4:
            return raw
        source = unit.emit("CAST_NONE", _F16, raw) if dtype in _BYTES else raw
        word = real = unit.emit("CAST_NONE", F32, source)
        if word_type(dtype) == I32:
            word = unit.emit("CAST_RINT", I32, source if dtype in _BYTES else real)
            unit.note(word, "equal float", real)
        return unit.note(word, f"widened {dtype}", raw)

    def narrow(self, word: Any, dtype: torch.dtype) -> Any:
        """The inverse of `widen`. A float32 that a half cannot hold is rounded."""
        unit = self._unit
        if dtype.itemsize == 4:
            return word
        if raw := unit.operands_of(word, f"widened {dtype}"):
            return raw[0]
        if dtype in HALF_TYPES:
            return unit.emit("CAST_RINT", dtype, word)
        if dtype in _BYTES:
            word = unit.emit("CAST_RINT", _F16, unit.cast(word, F32))
        return unit.emit("CAST_NONE", torch.uint8 if dtype == torch.bool else dtype, word)


def _or(number: int | None, default: int) -> int:
    return default if number is None else number


def _width(dtype: torch.dtype) -> int:
    return 8 * dtype.itemsize


def _holds(dtype: torch.dtype, source: torch.dtype) -> bool:
    """Whether the integer type `dtype` has every value of `source`."""
    return source == torch.bool or (source in _BYTES and dtype not in _BYTES)


def _long(x: Words) -> Number:
    return Number(_I64, x.low.value, x.high.value)


def _compare(name: str, a: Words, b: Words) -> Term:
    if name == "le":
        return ~_compare("lt", b, a)
    if name == "lt":
        return a.high < b.high if b.low.value.number == 0 else pairs.is_less(a, b)
    equal = a.high.emit("eq", b.high) & a.low.emit("eq", b.low)
    return equal if name == "eq" else ~equal
