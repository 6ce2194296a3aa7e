"""Computes int64 values in int32 wherever their range allows.

An int64 vector has half the lanes, and some NPUs have no vector arithmetic for it at all. A
narrowed value is replaced by the widening of its int32 twin, which narrowed readers look through.
"""

from collections.abc import Sequence

import torch

from mfusion_backend.ir.builder import Builder
from mfusion_backend.ir.graph import Graph, Op, Region, Value
from mfusion_backend.passes import aliasing
from mfusion_backend.passes.cleanup import remove_dead
from mfusion_backend.passes.ranges import Range, Ranges, range_of_dtype
from mfusion_backend.passes.rewriting import rewrite_with_originals, uniform_value

_INT32 = range_of_dtype(torch.int32)
_INSIDE_INT32 = Range(_INT32.low + 1, _INT32.high - 1)
_COMPARISONS = ("eq", "ne", "lt", "le")
_MOVES = ("index", "reshape")
# The low half of these results depends on the low halves of the operands alone.
_MODULAR = ("add", "sub", "mul", "neg", "not", "and", "or", "xor", "where", "cat", "require")
_NEEDING_WHOLE_OPERANDS = ("abs", "div", "rem", "maximum", "minimum")


def narrow_integers(graph: Graph, *, narrow_sizes: bool, size_limit: int = 2**31) -> Graph:
    """With `narrow_sizes`, the result is right only while the magnitude of every symbol is below
    `size_limit`, which the caller must check. A lower limit lets sums of sizes narrow as well."""
    narrower = _Narrower(graph, size_limit if narrow_sizes else 2**63)
    return remove_dead(rewrite_with_originals(graph, narrower.replace))


class _Narrower:
    def __init__(self, graph: Graph, size_limit: int) -> None:
        self.builder = Builder()
        self.pinned = aliasing.pinned(graph)
        self.ranges = Ranges(size_limit)  # of the original values
        self.twins: dict[Value, Value] = {}
        self.low_halves: dict[tuple[Value, Region | None], Value] = {}

    def replace(self, builder: Builder, op: Op, original: Op) -> Sequence[Value] | None:
        if original in self.pinned or op.name in ("call", "fused", "update"):
            return None
        self.builder = builder
        self.ranges.add(original)
        # Arithmetic on one number gains nothing, and may belong to the host.
        if not any(x.rank for x in (*op.operands, op.result)):
            return None
        if op.name in _COMPARISONS and op.operands[0].dtype == torch.int64:
            return self.compare(op, original)
        if op.name == "cast" and op.operands[0].dtype == torch.int64:
            return self.convert(op, original)
        if op.result.dtype != torch.int64 or not self.fits(original.result):
            return None
        twin = self.twin(op, original)
        if twin is None:
            return None
        wide = builder("cast", twin, dtype=torch.int64)
        self.twins[wide] = twin
        return [wide]

    def fits(self, *originals: Value) -> bool:
        return all(_INT32.holds(self.ranges[x]) for x in originals)

    def low_half(self, x: Value) -> Value:
        if x.dtype != torch.int64:
            return x
        if x in self.twins:
            return self.twins[x]
        key = x, self.builder.origin.region  # a value that two regions share would be stored
        if key not in self.low_halves:
            if not x.rank and isinstance(number := uniform_value(x), int):
                wrapped = (number - _INT32.low) % 2**32 + _INT32.low
                self.low_halves[key] = self.builder("scalar", value=wrapped, dtype=torch.int32)
            else:
                self.low_halves[key] = self.builder("cast", x, dtype=torch.int32)
        return self.low_halves[key]

    def narrowed(self, op: Op) -> Value:
        return self.builder(op.name, *map(self.low_half, op.operands), **op.attrs)

    def twin(self, op: Op, original: Op) -> Value | None:
        """The result in int32, which holds it."""
        if op.name == "cast":
            (x,) = op.operands
            return x if x.dtype == torch.int32 else self.builder("cast", x, dtype=torch.int32)
        if op.name in _MOVES:
            is_stored = not op.operands[0].is_computed  # then a cast first would only add work
            return None if is_stored else self.narrowed(op)
        if op.name in ("shl", "shr"):
            shifted, amount = original.operands
            is_exact = self.fits(shifted) and Range(0, 31).holds(self.ranges[amount])
        elif op.name in _NEEDING_WHOLE_OPERANDS:
            is_exact = self.fits(*original.operands)
        else:
            is_exact = op.name in (*_MODULAR, "reduce", "scan")
        return self.narrowed(op) if is_exact else None

    def convert(self, op: Op, original: Op) -> Sequence[Value] | None:
        (x,), dtype = op.operands, op.result.dtype
        if dtype == torch.int32:
            return [self.low_half(x)]
        if dtype != torch.int64 and x.is_computed and self.fits(*original.operands):
            return [self.narrowed(op)]
        return None

    def compare(self, op: Op, original: Op) -> Sequence[Value] | None:
        if self.fits(*original.operands):
            return [self.narrowed(op)]
        for side in (0, 1):
            wide, other = op.operands[side], op.operands[1 - side]
            is_inside = _INSIDE_INT32.holds(self.ranges[original.operands[1 - side]])
            # As with each class against a row's label: few elements are wide, and many are not.
            if is_inside and other.rank and (saturated := self.saturate_broadcast(wide)):
                operands = [self.low_half(other)]
                operands.insert(side, saturated)
                return [self.builder(op.name, *operands)]
        return None

    def saturate_broadcast(self, x: Value) -> Value | None:
        """`x` clamped to int32, if that can be done before `x` is broadcast."""
        index, emit = x.op, self.builder
        if x.rank == 0:
            return self.saturate(x)
        if index is None or index.name != "index" or self.pinned:
            return None
        followed = {axis for coordinate in index.attrs["map"] for axis, _ in coordinate.terms}
        is_repeated = any(n != 1 and axis not in followed for axis, n in enumerate(x.shape))
        if not is_repeated or index.origin.region != emit.origin.region:
            return None
        return emit("index", self.saturate(index.operands[0]), **index.attrs)

    def saturate(self, x: Value) -> Value:
        for name, bound in zip(("maximum", "minimum"), _INT32, strict=True):
            x = self.builder(name, x, self.builder("scalar", value=bound, dtype=torch.int64))
        return self.builder("cast", x, dtype=torch.int32)
