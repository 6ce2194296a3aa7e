"""A graph's values as plain mathematics, which is what patterns are matched on.

Casts between floats, copies, broadcasts and permutations vanish. Subtraction, division, roots and
multiply-adds are spelled with `add`, `mul` and `power` alone.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from mfusion_backend.ir import maps
from mfusion_backend.ir.builder import follow
from mfusion_backend.ir.graph import Op, Value
from mfusion_backend.ir.primitives import ELEMENTWISE
from mfusion_backend.passes.rewriting import uniform_value

# For each axis of a value, the axis of the whole formula that it lies along, counted from the end.
# None for a unit axis.
Axes = tuple[int | None, ...]
Factors = tuple[tuple["Expression", float], ...]  # with their exponents

_MAX_FACTORS = 4
_EXPONENTS = {"sqrt": 0.5, "rsqrt": -0.5}


@dataclass(frozen=True)
class Expression:
    name: str  # a primitive's, or "power", "number" or "input"
    value: Value | None = None  # None for what only the spelling here has
    axes: Axes = ()
    parts: tuple["Expression", ...] = ()  # if there is no `value`
    number: Any = None  # of a "number", or the exponent of a "power"

    @property
    def op(self) -> Op | None:
        return self.value.op if self.value else None

    @functools.cached_property
    def operands(self) -> tuple["Expression", ...]:
        op = self.op
        if op is None:
            return self.parts
        if op.name in ("reduce", "contract"):
            own, kept = own_axes(op.operands[0]), iter(self.axes)
            axes = tuple(own[a] if a in op.attrs["axes"] else next(kept) for a in range(len(own)))
            return tuple(expression(x, axes) for x in op.operands)
        if op.name not in ELEMENTWISE:
            return tuple(map(expression, op.operands))
        a, *rest = (expression(x, self.axes if x.rank else ()) for x in op.operands)
        match op.name:
            case "neg":
                return _MINUS_ONE, a
            case "sub":
                return a, Expression("mul", parts=(_MINUS_ONE, *rest))
            case "div":
                return a, Expression("power", parts=tuple(rest), number=-1)
            case "fma":
                return Expression("mul", parts=(a, rest[0])), rest[1]
        return a, *rest


_MINUS_ONE = Expression("number", number=-1)
_SPELLINGS = {"neg": "mul", "div": "mul", "sub": "add", "fma": "add"}


def own_axes(x: Value) -> Axes:
    return tuple(None if n == 1 else axis - x.rank for axis, n in enumerate(x.shape))


def keeps_values(op: Op) -> bool:
    """But for rounding."""
    if op.name == "cast":
        return op.result.dtype.is_floating_point and op.operands[0].dtype.is_floating_point
    return op.name == "materialize" and not op.attrs.get("barrier")


def expression(x: Value, axes: Axes | None = None) -> Expression:
    axes = own_axes(x) if axes is None else axes
    while (op := x.op) is not None:
        if op.name == "index" and (followed := _followed(op)) is not None:
            axes = tuple(None if axis is None else axes[axis] for axis in followed)
        elif not (keeps_values(op) or _converts_a_size(op)):
            break
        x = op.operands[0]
    if op is None or op.name in ("call", "view", "constant", "materialize"):
        return Expression("input", x, axes)
    if op.name == "scalar":
        return Expression("number", number=op.attrs["value"])
    if op.name == "index":  # a slice, which may be broadcast too
        read = {axis for coordinate in op.attrs["map"] for axis, _ in coordinate.terms}
        axes = tuple(axis if n in read else None for n, axis in enumerate(axes))
    if op.name in _EXPONENTS:
        return Expression("power", x, axes, number=_EXPONENTS[op.name])
    if op.name == "pow" and isinstance(exponent := uniform_value(op.operands[1]), float):
        return Expression("power", x, axes, number=exponent)
    return Expression(_SPELLINGS.get(op.name, op.name), x, axes)


def _converts_a_size(op: Op) -> bool:
    source = op.operands[0].op if op.name == "cast" else None
    return source is not None and source.name == "scalar" and op.result.dtype.is_floating_point


def _followed(index: Op) -> list[int | None] | None:
    """The result axis of each axis of the operand, if all of that is read, and in its order."""
    shape, axes = index.result.shape, list[int | None]()
    map = maps.normalize(index.attrs["map"], shape)
    for coordinate, extent in zip(map, index.operands[0].shape, strict=True):
        axis = coordinate.terms[0][0] if coordinate.terms and extent != 1 else None
        if extent != 1 and (axis is None or coordinate != follow(axis) or shape[axis] != extent):
            return None
        axes.append(axis)
    return axes


def factorings(
    x: Expression, depth: int, exponent: float = 1
) -> Iterator[tuple[Any, Factors, tuple[Expression, ...]]]:
    """Each way to read `x ** exponent` as a number times factors, and the products it opens."""
    if x.name == "number":
        if _has_power(x.number, exponent):
            yield x.number**exponent, (), ()
        return
    yield 1, ((x, exponent),), ()
    if depth and x.name == "power":
        for number, factors, opened in factorings(x.operands[0], depth - 1, exponent * x.number):
            yield number, factors, (x, *opened)
    elif depth and x.name == "mul":
        a, b = x.operands
        if a == b:
            for number, factors, opened in factorings(a, depth - 1, 2 * exponent):
                yield number, factors, (x, *opened)
            return
        rights = list(factorings(b, depth - 1, exponent))
        for number, factors, opened in factorings(a, depth - 1, exponent):
            for other, more, also in rights:
                powers = dict(factors)
                for base, power in more:
                    powers[base] = powers.get(base, 0) + power
                if len(powers) <= _MAX_FACTORS:
                    yield number * other, tuple(powers.items()), (x, *opened, *also)


def _has_power(number: Any, exponent: float) -> bool:
    """One that is real, and far from overflowing."""
    if not isinstance(number, int | float):  # a size
        return exponent in (1, -1)
    return 1e-30 < abs(number) < 1e30 and abs(exponent) <= 4 and (number > 0 or exponent % 1 == 0)


def is_half(part: Expression, whole: Expression, which: int) -> bool:
    """Whether `part` is the first (0) or second (1) half of `whole`, along the last axis."""
    if part.value is None or whole.value is None or -1 not in whole.axes:
        return False
    length = whole.value.shape[whole.axes.index(-1)]
    if -1 not in part.axes or 2 * part.value.shape[part.axes.index(-1)] != length:
        return False
    extents = [_extents(x.value, x.axes) for x in (part, whole) if x.value]
    start = part.value.shape[part.axes.index(-1)] * which
    return extents[0] == extents[1] and _read(part.value, part.axes, 0) == _read(
        whole.value, whole.axes, start
    )


def _extents(x: Value, axes: Axes) -> dict[int | None, Any]:
    return {axis: n for axis, n in zip(axes, x.shape, strict=True) if axis not in (None, -1)}


def _read(x: Value, axes: Axes, start: Any) -> tuple[Value, maps.IndexMap]:
    """What `x` is a view of, and where it is read if the last axis begins at `start`."""
    map = tuple(
        maps.combine([] if axis is None else [(1, follow(axis))], start if axis == -1 else 0)
        for axis in axes
    )
    while (op := x.op) is not None and (op.name == "index" or keeps_values(op)):
        map = maps.compose(op.attrs["map"], map) if op.name == "index" else map
        x = op.operands[0]
    return x, map
