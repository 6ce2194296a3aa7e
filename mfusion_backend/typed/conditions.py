"""Turns the guards of a trace into the conditions that the launcher checks on each call."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from traceback import FrameSummary, StackSummary
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from mfusion_backend.frontend.tracing import is_users
from mfusion_backend.runtime.expressions import apply, constant
from mfusion_backend.runtime.linked import Record
from mfusion_backend.torch_internals import ConstantSource, ValueRanges
from mfusion_backend.typed.signature import Size
from mfusion_backend.typed.variant import Domain, Point

# By the name of the sympy function, which PyTorch defines in a private module.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
    "And": operator.and_,
    "Or": operator.or_,
    "Not": operator.not_,
    "Add": operator.add,
    "Mul": operator.mul,
    "Max": max,
    "Min": min,
    "Abs": operator.abs,
    "Identity": operator.pos,
    "ToFloat": float,
    "TruncToInt": math.trunc,
    "FloorToInt": math.floor,
    "CeilToInt": math.ceil,
    "RoundToInt": round,
    "OpaqueUnaryFn_sqrt": math.sqrt,
    "OpaqueUnaryFn_log2": math.log2,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), operator.pow),
}


class Untranslatable(Exception):
    pass


class SymbolicSizes:
    """The sizes of one trace. PyTorch treats 0 and 1 apart, so each is traced as a constant."""

    def __init__(self, declared: Sequence[Size], point: Point, in_use: set[int]) -> None:
        self.shape_env = ShapeEnv(duck_shape=False)
        self._point = point
        self._positions: dict[sympy.Symbol, int] = {}
        self._ranges: list[tuple[int, int]] = []
        self.values: list[int | torch.SymInt] = []
        for position, (size, value) in enumerate(zip(declared, point.sizes, strict=True)):
            least, most = (max(size.least, 2), size.most) if value > 1 else (size.least, -1)
            if value in (0, 1) or position not in in_use or least == most:
                self._ranges.append((value, value))
                self.values.append(value)
            else:
                self._ranges.append((least, most))
                self.values.append(self._symbol(position, value, least, most))
        self._declared_guards = len(self.shape_env.guards)

    def _symbol(self, position: int, value: int, least: int, most: int) -> Any:
        source = ConstantSource(f"size{position}")
        symbol = self.shape_env.create_symbol(
            value, source, positive=value > 0 or None, do_not_specialize_zero_one=value < 0
        )
        self._positions[symbol] = position
        size = self.shape_env.create_symintnode(symbol, hint=value, source=source)
        if least > 2:
            bool(size >= least)  # a guard narrows what tracing knows of it
        if most < 2**62:
            bool(size <= most)
        return size

    def translate(self, size: int | torch.SymInt) -> Record:
        return constant(size) if isinstance(size, int) else self._translate(size.node.expr)

    def domain(self) -> Domain:
        """All calls that would be traced alike. Ask after the last op that can add a guard."""
        ranges, conditions = list(self._ranges), []
        for guard in dict.fromkeys(self._guards()):
            symbols = guard.free_symbols & self._positions.keys()
            try:
                conditions.append(self._translate(guard))
            except Untranslatable:
                for position in map(self._positions.__getitem__, symbols):
                    ranges[position] = (self._point.sizes[position],) * 2
        for symbol, position in self._positions.items():
            known = self.shape_env.var_to_range[symbol] & ValueRanges(*ranges[position])
            fixed = self.shape_env.replace(symbol)
            least, most = (fixed, fixed) if fixed.is_Integer else (known.lower, known.upper)
            ranges[position] = int(least), int(most)
        least, most = (tuple(bounds[side] for bounds in ranges) for side in range(2))
        domain = Domain(
            self._point.choices, least, most, tuple(conditions), self._point.differentiable
        )
        assert domain.covers(self._point), f"the guards of a trace do not hold for it: {domain}"
        return domain

    def where_fixed(self, position: int) -> str:
        """The line that made a constant of a size, if it is known."""
        symbols = (x for x, n in self._positions.items() if n == position)
        place = self.shape_env.replacements_slocs.get(next(symbols, None))
        frame = getattr(place, "framework_loc", None)
        if not isinstance(frame, FrameSummary) or not is_users(frame.filename):
            return ""
        return StackSummary.from_list([frame]).format()[0]

    def _guards(self) -> Iterator[Any]:
        """An assert on a size that depends on data is the graph's own to check."""
        shape_env = self.shape_env
        yield from (guard.expr for guard in shape_env.guards[self._declared_guards :])
        asserted = (x.expr for xs in shape_env.deferred_runtime_asserts.values() for x in xs)
        equal = (sympy.Eq(a, b, evaluate=False) for a, b in shape_env.replacements.items())
        yield from (x for x in (*asserted, *equal) if x.free_symbols <= self._positions.keys())

    def _translate(self, expr: Any) -> Record:
        if expr in self._positions:
            return "size", self._positions[expr]
        if expr in (sympy.true, sympy.false) and not expr.is_Number:
            return constant(bool(expr))
        if expr.is_Number:
            return constant(int(expr) if expr.is_Integer else float(expr))
        if (function := _FUNCTIONS.get(type(expr).__name__)) is None:
            raise Untranslatable(expr)
        operands = [self._translate(x) for x in expr.args]
        if len(operands) == 1:
            return apply(function, operands)
        return functools.reduce(lambda a, b: apply(function, (a, b)), operands)


def constants_in(expression: Record) -> Iterator[int]:
    kind, first, *rest = expression
    if kind == "apply":
        for operand in rest[0]:
            yield from constants_in(operand)
    elif kind == "constant" and math.isfinite(first):
        yield int(first)
