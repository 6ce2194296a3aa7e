"""Compiles sizes into the straight-line program that csrc/sizes.cpp runs once a call."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NewType

import sympy

from mfusion_backend.errors import InvalidIR
from mfusion_backend.ir import sizes
from mfusion_backend.ir.graph import SizeType, TensorType, Type
from mfusion_backend.ir.sizes import Size

Entry = NewType("Entry", int)  # a position in the table of sizes

_FOLDS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "mul": operator.mul,
    "floor_div": operator.floordiv,
    "max": max,
    "min": min,
}
_OPERATIONS = {
    sympy.Add: "add",
    sympy.Mul: "mul",
    sizes.FloorDiv: "floor_div",
    sizes.Max: "max",
    sizes.Min: "min",
}


@dataclass(frozen=True)
class _Source:
    """An integer that a call brings: an input's value, or one of its sizes or strides."""

    kind: str
    input: int
    axis: int = 0


@dataclass(frozen=True)
class _Solution:
    """The unknown is `(source - rest) / factor`."""

    source: _Source
    factor: Size = 1
    rest: Size = 0


class SizeProgram:
    """Folds constants, shares subexpressions, and reads only the inputs that it needs."""

    def __init__(self, inputs: Sequence[Type]) -> None:
        self._solutions = _solve(inputs)
        self._wholes = [size for size in self._solutions if not size.is_Symbol]
        self._table: list[int | None] = []  # None where the value depends on the call
        self._entries: dict[Any, Entry] = {}
        self._sources: list[tuple[Any, ...]] = []
        self._operations: list[tuple[Any, ...]] = []

    def describe(self) -> tuple[Any, ...]:
        table = tuple(value or 0 for value in self._table)
        return table, tuple(self._sources), tuple(self._operations)

    def entry(self, size: Size) -> Entry:
        if size not in self._entries:
            is_constant = isinstance(size, int | sympy.Integer)
            self._entries[size] = self._append(int(size)) if is_constant else self._compile(size)
        return self._entries[size]

    def entries(self, shape: Sequence[Size]) -> tuple[Entry, ...]:
        return tuple(map(self.entry, shape))

    def constant(self, entry: Entry) -> int | None:
        return self._table[entry]

    def apply(self, operation: str, left: Entry, right: Entry) -> Entry:
        a, b = self._table[left], self._table[right]
        if a is not None and b is not None:
            return self.entry(_FOLDS[operation](a, b))
        if (operation, b) in (("add", 0), ("mul", 1), ("floor_div", 1)):
            return left
        if (operation, a) in (("add", 0), ("mul", 1)):
            return right
        if left == right and operation in ("max", "min"):
            return left
        key = (operation, left, right)
        if key not in self._entries:
            self._entries[key] = self._append(None)
            self._operations.append((self._entries[key], *key))
        return self._entries[key]

    def fold(self, operation: str, entries: Sequence[Entry]) -> Entry:
        return functools.reduce(functools.partial(self.apply, operation), entries)

    def _append(self, value: int | None) -> Entry:
        self._table.append(value)
        return Entry(len(self._table) - 1)

    def _compile(self, size: sympy.Expr) -> Entry:
        if size in self._solutions:
            return self._compile_solution(size, self._solutions[size])
        for whole in self._wholes:
            if (factor := sizes.exact_div(size, whole)) is not None:
                return self.apply("mul", self.entry(whole), self.entry(factor))
        if size.is_Pow and size.exp.is_Integer and size.exp > 0:
            return self.fold("mul", [self.entry(size.base)] * int(size.exp))
        if type(size) in _OPERATIONS:
            return self.fold(_OPERATIONS[type(size)], self.entries(size.args))
        raise InvalidIR(f"the size {size} cannot be computed from the graph's inputs")

    def _compile_solution(self, unknown: sympy.Expr, solution: _Solution) -> Entry:
        source = solution.source
        entry = self._append(None)
        self._sources.append((entry, source.kind, source.input, source.axis))
        entry = self.apply("add", entry, self.entry(sizes.mul(solution.rest, -1)))
        entry = self.apply("floor_div", entry, self.entry(solution.factor))
        # Kernels were simplified on the promise that such a size is positive.
        if unknown.is_positive and source.kind != "stride":
            entry = self.apply("at_least", entry, self.entry(1))
        return entry


def _solve(inputs: Sequence[Type]) -> dict[sympy.Expr, _Solution]:
    """Finds a source for each symbol; or, failing that, for the whole size that holds it."""
    solutions: dict[sympy.Expr, _Solution] = {}
    pending = [(size, source) for size, source in _sources(inputs) if isinstance(size, sympy.Expr)]
    # The sort is stable. Strides come last because a tangent may bring other strides than planned.
    pending.sort(key=lambda pair: (pair[1].kind == "stride", not pair[0].is_Symbol))
    for size, source in pending:  # most are found in this one sweep
        if size.is_Symbol and source.kind != "stride":
            solutions.setdefault(size, _Solution(source))
    while pending := [pair for pair in pending if pair[0].free_symbols - solutions.keys()]:
        for size, source in pending:
            unknown, *others = size.free_symbols - solutions.keys()
            if not others and (line := _as_line(size, unknown)):
                solutions[unknown] = _Solution(source, *line)
                break
        else:
            return {size: _Solution(source) for size, source in reversed(pending)} | solutions
    return solutions


def _sources(inputs: Sequence[Type]) -> Iterator[tuple[Size, _Source]]:
    for position, type in enumerate(inputs):
        if isinstance(type, SizeType):
            yield type.size, _Source("value", position)
        elif isinstance(type, TensorType):
            for kind, values in (("size", type.shape), ("stride", type.strides or ())):
                for axis, value in enumerate(values):
                    yield value, _Source(kind, position, axis)


def _as_line(size: sympy.Expr, unknown: sympy.Symbol) -> tuple[Size, Size] | None:
    """The factor and the rest, if `size` is `factor * unknown + rest`."""
    rest, term = size.as_independent(unknown, as_Add=True)
    factor = sympy.expand(term / unknown)
    return None if factor.has(unknown) else (sizes.simplify(factor), sizes.simplify(rest))
