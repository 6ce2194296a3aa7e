"""Sizes: plain ints where static, expanded sympy polynomials where symbolic.

Every symbolic size is kept expanded, so that `==` compares values. Use `mul` rather than `*`;
`+` and `-` keep the form but may yield a sympy integer, which `simplify` turns back into an int.
"""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import sympy

type Size = Any  # int | sympy.Expr; sympy has no annotations to check against
type Shape = tuple[Size, ...]
type Bindings = Mapping[sympy.Symbol, int]

TYPICAL_SIZE = 96  # the hint for a symbol that has none; many numbers divide it


class FloorDiv(sympy.Function):
    is_integer = True


class Max(sympy.Function):
    """Unlike `sympy.Max`, costs nothing to construct."""

    is_integer = True


class Min(sympy.Function):
    is_integer = True


def symbol(name: str, *, positive: bool = True) -> sympy.Symbol:
    """A run-time integer: a tensor's size (at least 1), or else any integer argument."""
    return sympy.Symbol(name, integer=True, positive=positive or None)


def simplify(size: Size) -> Size:
    return size if type(size) is int else _expand(size)


@functools.lru_cache(maxsize=8192)
def _expand(size: sympy.Expr) -> Size:
    expanded = sympy.expand(size)
    return int(expanded) if expanded.is_Integer else expanded


def add(a: Size, b: Size) -> Size:
    return simplify(a + b)


def sub(a: Size, b: Size) -> Size:
    return simplify(a - b)


def mul(a: Size, b: Size) -> Size:
    return simplify(a * b)


def product(sizes: Iterable[Size]) -> Size:
    return simplify(math.prod(sizes))


def exact_div(a: Size, b: Size) -> Size | None:
    """`a / b` if that is a whole number for all values of the symbols."""
    if type(a) is int and type(b) is int:
        return a // b if b and a % b == 0 else None
    return _polynomial_div(a, b) if b != 0 else None


@functools.lru_cache(maxsize=8192)
def _polynomial_div(a: Size, b: Size) -> Size | None:
    if sympy.sympify(b).atoms(Max, Min) - sympy.sympify(a).atoms(Max, Min):
        return 0 if a == 0 else None  # a tile's size, which takes long to expand and never divides
    ratio = sympy.sympify(a) / b
    top, bottom = sympy.fraction(sympy.together(sympy.cancel(ratio)))
    return simplify(top) if bottom == 1 else None


def floor_div(a: Size, b: Size) -> Size:
    if type(a) is int and type(b) is int:
        return a // b
    exact = exact_div(a, b)
    return FloorDiv(a, b) if exact is None else exact


def ceil_div(a: Size, b: Size) -> Size:
    exact = exact_div(a, b)
    return floor_div(simplify(a + b - 1), b) if exact is None else exact


def maximum(a: Size, b: Size) -> Size:
    return a if at_most(b, a) else b if at_most(a, b) else Max(a, b)


def minimum(a: Size, b: Size) -> Size:
    return a if at_most(a, b) else b if at_most(b, a) else Min(a, b)


def at_most(a: Size, b: Size) -> bool:
    """Whether `a <= b` for all values of the symbols. False also means "unknown"."""
    gap = sub(b, a)
    return gap >= 0 if type(gap) is int else _is_nonnegative(gap)


@functools.lru_cache(maxsize=8192)
def _is_nonnegative(size: sympy.Expr) -> bool:
    """Bounds `size` from below term by term; sound, but not complete."""
    for term in size.as_ordered_terms():
        weight, factor = term.as_coeff_Mul()
        rest = size - term
        if isinstance(factor, Max | Min):
            cases = (_is_nonnegative(sympy.expand(rest + weight * arg)) for arg in factor.args)
            return any(cases) if isinstance(factor, Max) == bool(weight > 0) else all(cases)
        if isinstance(factor, FloorDiv) and factor.args[1].is_Integer and factor.args[1] > 0:
            top, bottom = factor.args
            bound = (top - (bottom - 1 if weight > 0 else 0)) / bottom
            # A whole number above -1 is not negative.
            slack = 1 - sympy.Rational(1, bottom) if _is_whole(size) else 0
            return _is_nonnegative(sympy.expand(rest + weight * bound + slack))
    calls = {
        call: sympy.Dummy(nonnegative=True)
        for call in size.atoms(FloorDiv, Max, Min)
        if all(_is_nonnegative(arg) for arg in call.args)
    }
    shifts = {s: sympy.Dummy(nonnegative=True) + 1 for s in size.free_symbols if s.is_positive}
    return bool(sympy.expand(size.xreplace(calls | shifts)).is_nonnegative)


def _is_whole(size: sympy.Expr) -> bool:
    return all(term.as_coeff_Mul()[0].is_Integer for term in sympy.Add.make_args(size))


def evaluate(size: Size, bindings: Bindings) -> int:
    if type(size) is int:
        return size
    if size.is_Integer:
        return int(size)
    if size.is_Symbol:
        return bindings[size]
    args = [evaluate(arg, bindings) for arg in size.args]
    if size.is_Add:
        return sum(args)
    if size.is_Mul:
        return int(product(args))
    if size.is_Pow:
        return int(args[0] ** args[1])
    if isinstance(size, FloorDiv):
        return args[0] // args[1]
    return {Max: max, Min: min}[type(size)](args)


def substitute(size: Size, bindings: Bindings) -> Size:
    """Like `evaluate`, for bindings that may leave some symbols."""
    if type(size) is int or size.free_symbols.isdisjoint(bindings):
        return simplify(size)
    if size.is_Symbol:
        return bindings[size]
    args = [substitute(arg, bindings) for arg in size.args]
    function = {FloorDiv: floor_div, Max: maximum, Min: minimum}.get(type(size), size.func)
    return simplify(function(*args))


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """Strides with no gaps; `order` lists the axes from outermost to innermost."""
    strides: list[Size] = [1] * len(shape)
    step: Size = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step = mul(step, shape[axis] if shape[axis] != 0 else 1)
    return tuple(strides)


def span(shape: Shape, strides: Shape) -> Size:
    """The number of elements from a tensor's first to its last, both included."""
    if 0 in shape:
        return 0
    return simplify(
        1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    )
