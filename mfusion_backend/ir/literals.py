"""Reads the parts of IR text that name no values: sizes, index maps, types and constants."""

import functools
import math
import re
import struct
from typing import Any

import sympy
import torch

from mfusion_backend.ir import sizes, syntax, targets
from mfusion_backend.ir.graph import (
    Coordinate,
    Failure,
    ObjectType,
    Operand,
    SizeType,
    TensorType,
    Type,
)
from mfusion_backend.ir.sizes import Size
from mfusion_backend.ir.tokens import MAX_DIGITS, Token, Tokens

MAX_TERMS = 256  # of one size, once it is expanded
MAX_EXPONENT = 16
MAX_RANK = 64
MAX_SYMBOLS = 4096

_AXIS = re.compile(r"i(\d{1,2})")
_KEYWORDS = {"None": None, "True": True, "False": False, "...": Ellipsis}
_CONSTRUCTORS: dict[str, tuple[int, Any]] = {
    "complex": (2, complex),
    "slice": (3, slice),
    "device": (1, torch.device),
    "float_bits": (1, lambda digits: struct.unpack(">d", bytes.fromhex(digits))[0]),
}


class LiteralReader(Tokens):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.symbols: set[str] = set()

    def size(self, *, negated: bool = False) -> Size:
        start = self.next
        coordinate = self.coordinate(negated=negated)
        if coordinate.terms:
            self.fail("an axis such as i0 belongs in an index map", start)
        return coordinate.offset

    def coordinate(self, *, negated: bool = False) -> Coordinate:
        """A sum of products; each product holds at most one axis."""
        steps: dict[int | None, Size] = {}
        sign = -1 if negated or self.accept("-") else 1
        while True:
            axis, step = self._product(sign)
            steps[axis] = self._bounded(sizes.add(steps.get(axis, 0), step))
            if self.next.text not in ("+", "-"):
                terms = sorted((a, step) for a, step in steps.items() if a is not None)
                return Coordinate(tuple(terms), steps.get(None, 0))
            sign = -1 if self.advance().text == "-" else 1

    def _product(self, result: Size) -> tuple[int | None, Size]:
        axis = None
        while True:
            if match := _AXIS.fullmatch(self.next.text):
                if axis is not None:
                    self.fail("an index map is affine, so axes are not multiplied")
                axis = int(match[1])
                self.advance()
            else:
                factor = self._factor()
                if _count_terms(result) * _count_terms(factor) > MAX_TERMS:
                    self.fail(f"a size has more than {MAX_TERMS} terms")
                result = self._bounded(sizes.mul(result, factor))
            if not self.accept("*"):
                return axis, result

    def _factor(self) -> Size:
        if self.next.kind == "integer":
            return self.integer()
        if self.next.text == "(":
            return self.parenthesized(self.size)
        base = self._function() if self.next.text in syntax.SIZE_FUNCTIONS else self.symbol()
        if not self.accept("**"):
            return base
        start, exponent = self.next, self.integer()
        if not 1 <= exponent <= MAX_EXPONENT:
            self.fail(f"an exponent is between 1 and {MAX_EXPONENT}", start)
        return base**exponent

    def _function(self) -> Size:
        name = self.advance()
        arguments = self.enclosed("()", self.size)
        if len(arguments) != 2:
            self.fail(f"{name.text} takes two sizes", name)
        if name.text == "floordiv" and arguments[1] == 0:
            self.fail("a size is divided by zero", name)
        return syntax.SIZE_FUNCTIONS[name.text](*arguments)

    def _bounded(self, size: Size) -> Size:
        if _count_terms(size) > MAX_TERMS:
            self.fail(f"a size has more than {MAX_TERMS} terms")
        numbers = [size] if isinstance(size, int) else size.atoms(sympy.Integer)
        if any(abs(int(number)) >= 10**MAX_DIGITS for number in numbers):
            self.fail(f"an integer has more than {MAX_DIGITS} digits")
        if _degree(size) > MAX_EXPONENT:
            self.fail(f"a size multiplies more than {MAX_EXPONENT} symbols")
        return size

    def symbol(self) -> sympy.Symbol:
        if self.accept("$"):
            name = self.string()
        elif syntax.PLAIN_SYMBOL.fullmatch(self.next.text):
            name = self.advance().text
        else:
            self.fail(f"expected a size, found {self.next}")
        self.symbols.add(name)
        if len(self.symbols) > MAX_SYMBOLS:
            self.fail(f"the text has more than {MAX_SYMBOLS} symbols")
        return sizes.symbol(name, positive=not self.accept("?"))

    def type(self) -> Type:
        name = self.take("name", "a type")
        if name.text == "object":
            return ObjectType()
        if name.text == "size":
            return SizeType(self.parenthesized(self.size))
        if name.text == "host":
            type = self.parenthesized(self.type)
            if not isinstance(type, TensorType) or type.strides != ():
                self.fail("a host scalar is 0-d and in memory", name)
            return TensorType(type.dtype, (), (), on_host=True)
        if name.text not in syntax.DTYPES_BY_NAME:
            self.fail(f"unknown type {name}", name)
        shape = tuple(self.enclosed("[]", self.size))
        strides = tuple(self.enclosed("{}", self.size)) if self.next.text == "{" else None
        if len(shape) > MAX_RANK:
            self.fail(f"a tensor has more than {MAX_RANK} axes", name)
        if strides is not None and len(strides) != len(shape):
            self.fail("strides need an entry for each axis", name)
        if any(isinstance(n, int) and n < 0 for n in (*shape, *(strides or ()))):
            self.fail("a size or a stride is negative", name)
        count = math.prod(max(n, 1) for n in shape if isinstance(n, int))
        if any(isinstance(n, int) and n >= 2**63 for n in (count, *(strides or ()))):
            self.fail("a tensor's elements and strides are counted in 63 bits", name)
        return TensorType(syntax.DTYPES_BY_NAME[name.text], shape, strides)

    def literal(self) -> Any:
        token = self.next
        if token.text in _KEYWORDS:
            return _KEYWORDS[self.advance().text]
        if token.kind == "string":
            return self.string()
        if token.text == "[":
            return self.enclosed("[]", self.literal)
        if token.text == "(":
            return tuple(self.enclosed("()", self.literal))
        if token.text == "{":
            return dict(self.enclosed("{}", self._entry))
        if token.text == "$" and self.after_next.kind == "integer":
            self.advance()
            return Operand(self.integer())
        if token.text in syntax.TORCH_CONSTANTS:
            return syntax.TORCH_CONSTANTS[self.advance().text]
        if token.text in syntax.EXCEPTIONS:
            return Failure(syntax.EXCEPTIONS[self.advance().text], self.parenthesized(self.string))
        if token.text in _CONSTRUCTORS:
            return self._construct(self.advance())
        if token.kind == "name" and ("." in token.text or token.text == "opaque"):
            return self.target()
        negated = self.accept("-")
        if self.next.kind == "float" or self.next.text in ("inf", "nan"):
            return math.copysign(float(self.advance().text), -1 if negated else 1)
        return self.size(negated=negated)

    def _entry(self) -> tuple[str, Any]:
        key = self.string()
        self.expect(":")
        return key, self.literal()

    def _construct(self, name: Token) -> Any:
        count, constructor = _CONSTRUCTORS[name.text]
        arguments = self.enclosed("()", self.literal)
        if len(arguments) != count:
            self.fail(f"{name.text} takes {count} arguments, not {len(arguments)}", name)
        try:
            return constructor(*arguments)
        except (TypeError, ValueError, RuntimeError, struct.error):
            self.fail(f"bad arguments for {name.text}", name)

    def target(self) -> Any:
        name = self.take("name", "an operator")
        if name.text == "opaque":
            self.fail("an opaque Python object has no text form, so it cannot be read back", name)
        target = targets.find_target(name.text)
        if target is None:
            self.fail(f"{name} is neither a loaded operator nor a function that IR may call", name)
        return target


@functools.lru_cache(maxsize=1024)
def _degree(size: Size) -> int:
    """A function counts as a symbol at least, so that its powers are bounded too."""
    if isinstance(size, int) or size.is_Number:
        return 0
    if size.is_Pow:
        return _degree(size.base) * int(size.exp)
    degrees = list(map(_degree, size.args))
    return sum(degrees) if size.is_Mul else max([1, *degrees])


def _count_terms(size: Size) -> int:
    return len(size.args) if isinstance(size, sympy.Add) else 1
