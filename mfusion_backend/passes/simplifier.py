"""Applies rewrite rules to each op, and again to each op that a rule creates."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from mfusion_backend.ir import maps
from mfusion_backend.ir.builder import Builder, follow
from mfusion_backend.ir.graph import Coordinate, Op, Value
from mfusion_backend.ir.symbols import leaves
from mfusion_backend.passes.size_arithmetic import is_modest

# Stopping early is always right, and keeps the pass linear on long chains of nested cats.
_MAX_DEPTH = 24

# Returns a value equal to the op's result, or None if the rule does not apply.
Rule = Callable[["Simplifier", Op], Value | None]


class Simplifier:
    def __init__(self, builder: Builder, rules: Mapping[str, Sequence[Rule]]) -> None:
        self.builder = builder
        self.rules = rules
        self.pinned: set[Op] = set()
        self.affine: dict[Value, Coordinate] = {}  # int64 values, as functions of their own index
        self.depth = 0

    def simplify(self, op: Op) -> Value | None:
        result = None
        self.depth += 1
        for rule in self.rules.get(op.name, ()) if self.depth < _MAX_DEPTH else ():
            if (result := rule(self, op)) is not None:
                break
        self.depth -= 1
        if result is None and op.result.dtype == torch.int64:
            form = self._affine_form(op)
            if form is not None and all(map(is_modest, leaves(form))):
                self.affine[op.result] = form
        return result

    def __call__(self, name: str, /, *operands: Value, **attrs: Any) -> Value:
        op = self.builder.op(name, *operands, **attrs)
        return self.simplify(op) or op.result

    def producer(self, x: Value, name: str) -> Op | None:
        """The op that defines `x`, if it has this name and a rule may look through it."""
        op = x.op
        if op is None or op.name != name or op in self.pinned:
            return None
        return op if op.origin.region == self.builder.origin.region else None

    def spread(self, x: Value, op: Op) -> Value:
        """`x`, which has rank 0 or the shape of `op`, with the shape of `op`."""
        shape = op.result.shape
        return x if x.shape == shape else self("index", x, shape=shape, map=())

    def fill(self, value: Any, op: Op) -> Value:
        return self.spread(self("scalar", value=value, dtype=op.result.dtype), op)

    def _affine_form(self, op: Op) -> Coordinate | None:
        forms = [self.affine[x] for x in op.operands if x in self.affine]
        if len(forms) < len(op.operands):
            return None
        match op.name, forms:
            case "iota", []:
                return follow(0)
            case "scalar", []:
                return Coordinate((), op.attrs["value"])
            case "index", [a]:
                return maps.substitute(a, op.attrs["map"])
            case "neg", [a]:
                return maps.combine([(-1, a)])
            case "add" | "sub", [a, b]:
                return maps.combine([(1, a), (1 if op.name == "add" else -1, b)])
            case "mul", [a, b] if not (a.terms and b.terms):
                return maps.combine([(b.offset, a) if a.terms else (a.offset, b)])
        return None
