"""Finds the named patterns in a graph."""

from collections.abc import Iterator
from dataclasses import dataclass

from mfusion_backend.ir import maps
from mfusion_backend.ir.graph import Graph, Op
from mfusion_backend.patterns.expressions import expression, keeps_values
from mfusion_backend.patterns.formulas import PATTERNS, matmul, matmul_bias
from mfusion_backend.patterns.terms import ANYTHING, Fit, moved

_LINEAR = matmul() | moved(matmul_bias(ANYTHING))
_LAST_OPS = ("add", "sub", "mul", "div", "fma", "where", "cat", "reduce", "contract")


@dataclass(frozen=True)
class Match:
    name: str
    root: Op  # gives its result
    fit: Fit


def find_patterns(graph: Graph) -> list[Match]:
    """In the graph's order. One that is part of a larger one is left out."""
    matches = []
    covered: set[Op] = set()
    for op in reversed(graph.ops):
        if op not in covered and (match := next(_matches_at(op), None)):
            matches.append(match)
            if match.root.name in _LAST_OPS:
                covered.update(match.fit.ops)
    return matches[::-1]


def _matches_at(op: Op) -> Iterator[Match]:
    if op.name in _LAST_OPS:
        x = expression(op.result)
        for name, term in reversed(PATTERNS.items()):
            yield from (Match(name, op, fit) for fit in term.fit(x, Fit()))
    elif move := _move(op):
        fits = _LINEAR.fit(expression(op.operands[0]), Fit())
        yield from (Match(f"matmul_{move}", op, fit) for fit in fits)


def _move(op: Op) -> str | None:
    """Formulas look through these, so they cannot name them."""
    if op.name == "cast" and op.origin.aten == "aten._to_copy":
        return "cast" if keeps_values(op) else None
    if op.name != "index" or op.origin.aten not in ("aten.permute", "aten.transpose", "aten.t"):
        return None
    axes = [axis for c in maps.normalize(op.attrs["map"], op.result.shape) for axis, _ in c.terms]
    return "permute" if axes != sorted(axes) else None
