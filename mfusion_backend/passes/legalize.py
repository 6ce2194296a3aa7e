"""Rewrites, exactly, the integer ops that Ascend 910 would run one element at a time."""

from collections.abc import Sequence

import torch

from mfusion_backend.codegen.chips import Chip
from mfusion_backend.ir import sizes
from mfusion_backend.ir.builder import Builder
from mfusion_backend.ir.graph import Graph, Op, Region, Value
from mfusion_backend.ir.primitives import ELEMENTWISE
from mfusion_backend.passes import aliasing, words
from mfusion_backend.passes.cleanup import remove_dead
from mfusion_backend.passes.declining import declined_by, has_scalar_integers
from mfusion_backend.passes.rewriting import rewrite_with_originals, uniform_value
from mfusion_backend.passes.words import Term, Words

__all__ = ["declined_by", "legalize"]

_MOVES = ("index", "reshape")
_MAX_DIVISOR = 2**15  # a remainder and the next 16-bit digit then fit int32


def legalize(graph: Graph, chip: Chip) -> Graph:
    """Run `narrow_integers` first: what stays in int64 takes several operations for each one."""
    if not has_scalar_integers(chip):
        return graph
    return remove_dead(rewrite_with_originals(graph, _Legalizer(graph).replace))


def _addresses(graph: Graph) -> set[Value]:
    """What a gather or a scatter does to its own index, which is scalar code anyway. An index
    that earlier ops compute may get a kernel to itself."""
    data: set[Value] = set()
    found: set[Value] = set()
    for op in reversed(graph.ops):
        if op.name in ("gather", "scatter"):
            first_index = 1 if op.name == "gather" else 2
            data.update(op.operands[:first_index])
            operands = op.operands[first_index:]
        elif (op.name in ELEMENTWISE or op.name in _MOVES) and op.result not in data:
            operands = op.operands
        else:
            data.update(op.operands)
            continue
        for x in operands:
            (found if x.op and x.op.origin is op.origin else data).add(x)
    return found - data


class _Legalizer:
    def __init__(self, graph: Graph) -> None:
        self.builder = Builder()
        self.addresses = _addresses(graph)
        self.may_look_back = not aliasing.pinned(graph)  # memory reads the same at any point
        self.known: dict[tuple[Value, Region | None], Words] = {}

    def replace(self, builder: Builder, op: Op, original: Op) -> Sequence[Value] | None:
        if op.name in ("call", "fused", "update") or not any(x.rank for x in op.operands):
            return None
        dtype = op.operands[0].dtype
        if dtype.is_floating_point or original.result in self.addresses:
            return None
        self.builder = builder
        operands = [Term(builder, x) for x in op.operands]
        if dtype == torch.int64:
            result = self.replace_wide(op, operands)
        elif op.name == "rem":
            result = _remainder(*operands)
        elif op.name in ("shl", "shr") and uniform_value(op.operands[1]) is None:
            result = words.shift_by_tensor(op.name, *operands)
        else:
            result = None
        return None if result is None else [result.value]

    def replace_wide(self, op: Op, operands: list[Term]) -> Term | None:
        if op.name in ("eq", "ne", "lt", "le"):
            return self.compare(op.name, *operands)
        if op.name == "cast" and op.result.dtype == torch.int32:
            pair = self.known.get((op.operands[0], op.origin.region))
            return pair.low if pair else None
        pair = self.on_words(op)
        if pair is None:
            return None
        result = words.join(pair)
        self.known[result.value, op.origin.region] = pair
        return result

    def compare(self, name: str, a: Term, b: Term) -> Term | None:
        if name == "le":
            return ~self.is_less(b, a)
        if name == "lt":
            return self.is_less(a, b)
        if uniform_value(a.value) == 0 and b.value.rank:
            a, b = b, a
        is_zero_test = uniform_value(b.value) == 0 and bool(a.value.rank)
        differ = (a if is_zero_test else a ^ b).emit("ne", 0)
        return differ if name == "ne" else ~differ

    def is_less(self, a: Term, b: Term) -> Term:
        if uniform_value(b.value) == 0 and a.value.rank:
            return (a & -(2**63)).emit("ne", 0)
        return words.is_less(self.words_of(a.value), self.words_of(b.value))

    def on_words(self, op: Op) -> Words | None:
        x, combine = op.operands[0], op.attrs.get("combine")
        if op.name in words.OPERATIONS:
            return words.OPERATIONS[op.name](*map(self.words_of, op.operands))
        if op.name in ("shl", "shr"):
            amount = uniform_value(op.operands[1])
            if isinstance(amount, int) and 0 < amount < 64 and x.rank:
                shift = words.shift_left if op.name == "shl" else words.shift_right
                return shift(self.words_of(x), amount)
        elif op.name in ("div", "rem"):
            divisor = uniform_value(op.operands[1])
            if isinstance(divisor, int) and 0 < abs(divisor) <= _MAX_DIVISOR and x.rank:
                return _long_division(self.words_of(x), divisor)[op.name == "rem"]
        elif op.name == "scan" and combine == "add":
            return words.running_sum(self.words_of(x), op.attrs["axis"])
        elif op.name == "reduce" and combine in ("maximum", "minimum"):
            return words.extreme(self.words_of(x), combine, op.attrs["axes"])
        elif op.name == "reduce" and combine == "add":
            count = sizes.product(x.shape[axis] for axis in op.attrs["axes"])
            for digit_bits in (16, 8):
                if sizes.at_most(count, 2 ** (32 - digit_bits)):
                    return words.total(self.words_of(x), op.attrs["axes"], digit_bits)
        return None

    def words_of(self, x: Value) -> Words:
        if not self.may_look_back:
            return words.split(Term(self.builder, x))
        key = x, self.builder.origin.region  # a value that two regions share would be stored
        if key not in self.known:
            self.known[key] = self.find_words(x)
        return self.known[key]

    def find_words(self, x: Value) -> Words:
        op, emit = x.op, self.builder
        if not x.rank and isinstance(number := uniform_value(x), int):
            halves = (number >> 32, (number + 2**31) % 2**32 - 2**31)
            return Words(*(Term(emit, emit("scalar", value=n, dtype=torch.int32)) for n in halves))
        if op is not None and op.origin.region == emit.origin.region:
            if op.name == "cast" and op.operands[0].dtype == torch.int32:
                low = Term(emit, op.operands[0])
                return Words(low >> 31, low)
            if op.name in _MOVES and (op.operands[0], emit.origin.region) in self.known:
                return Words(*(w.emit(op.name, **op.attrs) for w in self.words_of(op.operands[0])))
        return words.split(Term(emit, x))


def _remainder(a: Term, b: Term) -> Term:
    rest = a - a.emit("div", b) * b
    divisor = uniform_value(b.value)
    return rest if isinstance(divisor, int) and divisor else b.emit("ne", 0).where(rest, 0)


def _long_division(x: Words, divisor: int) -> tuple[Words, Words]:
    """The quotient, truncated, and the remainder."""
    is_negative = x.high < 0
    rest, quotient = None, []
    for word in words.choose(is_negative, words.negate(x), x):
        digits = []
        for digit in (word.shift_in_zeros(16), word & 0xFFFF):
            dividend = digit if rest is None else (rest << 16) | digit
            digits.append(dividend.emit("div", abs(divisor)))
            rest = dividend - digits[-1] * abs(divisor)
        quotient.append((digits[0] << 16) | digits[1])
    assert rest is not None
    magnitude, rest = Words(*quotient), is_negative.where(rest.emit("neg"), rest)
    changes_sign = is_negative if divisor > 0 else ~is_negative
    return words.choose(changes_sign, words.negate(magnitude), magnitude), Words(rest >> 31, rest)
