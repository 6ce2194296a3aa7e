"""The words that formulas are written in. A term yields each way in which it fits an expression."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from mfusion_backend.ir import sizes
from mfusion_backend.ir.graph import Op
from mfusion_backend.ir.primitives import ELEMENTWISE
from mfusion_backend.patterns.expressions import Expression, expression, factorings, is_half

_PRODUCT_DEPTH = 4  # of the multiplications that are regrouped
_CHAIN_DEPTH = 12  # of the steps that `derived_from` looks through


@dataclass(frozen=True)
class Fit:
    variables: Mapping[str, Expression] = field(default_factory=dict)
    ops: tuple[Op, ...] = ()  # that the formula accounts for

    def covering(self, *found: Expression) -> Fit:
        return replace(self, ops=(*self.ops, *(x.op for x in found if x.op)))


Fits = Iterator[Fit]


@dataclass(frozen=True, eq=False)
class Term:
    """`number` times the product of `factors`, or else whatever `rule` accepts."""

    rule: Callable[[Expression, Fit], Fits] | None = None
    factors: tuple[tuple[Term, float], ...] = ()
    number: float = 1

    def fit(self, x: Expression, so_far: Fit) -> Fits:
        if self.rule:
            yield from self.rule(x, so_far)
            return
        exponents = sorted(power for _, power in self.factors)
        for number, factors, opened in factorings(x, _PRODUCT_DEPTH):
            if sorted(power for _, power in factors) == exponents and _equals(number, self.number):
                for order in itertools.permutations(factors):
                    if all(a[1] == b[1] for a, b in zip(order, self.factors, strict=True)):
                        terms, bases = [t for t, _ in self.factors], [b for b, _ in order]
                        yield from _fit_all(terms, bases, so_far.covering(*opened))

    @property
    def powers(self) -> tuple[tuple[Term, float], ...]:
        return ((self, 1),) if self.rule else self.factors

    def __mul__(self, other: Term | float) -> Term:
        other = _term(other)
        return Term(None, self.powers + other.powers, self.number * other.number)

    def __pow__(self, exponent: float) -> Term:
        powers = tuple((term, power * exponent) for term, power in self.powers)
        return Term(None, powers, self.number**exponent)

    def __add__(self, other: Term | float) -> Term:
        return apply("add", self, other) | apply("add", other, self)

    def __neg__(self) -> Term:
        return self * -1

    def __sub__(self, other: Term) -> Term:
        return self + -other

    def __truediv__(self, other: Term | float) -> Term:
        return self * _term(other) ** -1

    def __or__(self, other: Term) -> Term:
        """Either spelling."""
        return Term(lambda x, fit: itertools.chain(self.fit(x, fit), other.fit(x, fit)))

    __radd__ = __add__
    __rmul__ = __mul__

    def such_that(self, holds: Callable[[Expression], bool]) -> Term:
        return Term(lambda x, fit: self.fit(x, fit) if holds(x) else iter(()))


def _term(x: Term | float) -> Term:
    return x if isinstance(x, Term) else Term(number=x)


def _equals(found: Any, wanted: float) -> bool:
    """Models write an irrational constant with as few as four digits."""
    if not getattr(found, "is_number", True):  # it has a symbolic size
        return False
    return math.isclose(found, wanted, rel_tol=1e-9 if wanted == int(wanted) else 1e-3)


def _fit_all(terms: Sequence[Term], found: Sequence[Expression], so_far: Fit) -> Fits:
    if not terms:
        yield so_far
        return
    for fit in terms[0].fit(found[0], so_far):
        yield from _fit_all(terms[1:], found[1:], fit)


def variable(name: str) -> Term:
    def rule(x: Expression, fit: Fit) -> Fits:
        if name not in fit.variables:
            yield replace(fit, variables={**fit.variables, name: x})
        elif fit.variables[name] == x:
            yield fit

    return Term(rule)


def apply(name: str, *operands: Term | float, **attrs: Any) -> Term:
    terms = [_term(x) for x in operands]

    def rule(x: Expression, fit: Fit) -> Fits:
        has_attrs = all(x.op and x.op.attrs.get(key) == value for key, value in attrs.items())
        if x.name == name and has_attrs and len(x.operands) == len(terms):
            yield from _fit_all(terms, x.operands, fit.covering(x))

    return Term(rule)


ANYTHING = Term(lambda x, fit: iter([fit]))
ZERO = ANYTHING.such_that(lambda x: x.name == "number" and x.number == 0)


def scalar(term: Term) -> Term:
    return term.such_that(lambda x: not any(x.axes) and not x.parts)


def vector(term: Term) -> Term:
    return term.such_that(lambda x: sum(axis is not None for axis in x.axes) == 1)


def total(term: Term) -> Term:
    return apply("reduce", term, combine="add")


def mean(term: Term) -> Term:
    def rule(x: Expression, fit: Fit) -> Fits:
        for number, factors, opened in factorings(x, 2):
            if len(factors) == 1 and factors[0][1] == 1 and (op := factors[0][0].op):
                count = (
                    sizes.product(op.operands[0].shape[a] for a in op.attrs["axes"])
                    if op.name == "reduce"
                    else 0
                )
                # A reciprocal that was rounded to fp32 is a little off.
                if getattr(number * count, "is_number", True) and abs(number * count - 1) < 1e-7:
                    yield from total(term).fit(factors[0][0], fit.covering(*opened))

    return Term(rule)


def moved(term: Term) -> Term:
    """After any reshapes and views."""

    def rule(x: Expression, fit: Fit) -> Fits:
        while x.name in ("reshape", "index"):
            x = x.operands[0]
        return term.fit(expression(x.value) if x.value else x, fit)

    return Term(rule)


def derived_from(term: Term) -> Term:
    """By pointwise steps and moves."""

    def rule(x: Expression, fit: Fit) -> Fits:
        level = [x]
        for _ in range(_CHAIN_DEPTH):
            for found in level:
                yield from term.fit(found, fit)
            steps = (y for y in level if y.name in (*ELEMENTWISE, "power", "reshape", "index"))
            level = list(dict.fromkeys(z for y in steps for z in y.operands))

    return Term(rule)


def joined(first: Term, second: Term) -> Term:
    """Along the last axis."""

    def rule(x: Expression, fit: Fit) -> Fits:
        op = x.op
        if op and op.name == "cat" and len(op.operands) == 2 and x.axes[op.attrs["axis"]] == -1:
            parts = [
                expression(
                    y, tuple(None if n == 1 else a for a, n in zip(x.axes, y.shape, strict=True))
                )
                for y in op.operands
            ]
            yield from _fit_all([first, second], parts, fit.covering(x))

    return Term(rule)


def interleaved(first: Term, second: Term) -> Term:
    def has_pairs(x: Expression) -> bool:
        return x.value is not None and x.value.shape[-1:] == (2,)

    return moved(joined(first, second).such_that(has_pairs))


def half(whole: str, which: int) -> Term:
    """Of the variable of that name, which the formula has used before."""

    def rule(x: Expression, fit: Fit) -> Fits:
        if is_half(x, fit.variables[whole], which):
            yield fit

    return Term(rule)
