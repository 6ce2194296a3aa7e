"""The range in which each element of a right kernel's result must lie.

No fixed tolerance can judge a kernel. A sum may be taken in any order and a math function may be a
few units off, and what follows can magnify that without limit: a subtraction that cancels, a
rounding to bf16, a comparison. So the reference is evaluated on intervals. They start as points,
widen at each op that has such leeway, and stay points through exact ones.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from mfusion_backend.ir import reference
from mfusion_backend.ir.evaluate import evaluate_op
from mfusion_backend.ir.graph import Graph, Op, Value
from mfusion_backend.ir.pointwise import POINTWISE
from mfusion_backend.ir.sizes import Bindings

_EXACT = {
    *("neg", "abs", "floor", "ceil", "trunc", "round", "copysign", "maximum", "minimum", "rem"),
    "cast",
}
_ARITHMETIC_ULPS = 4  # where it need not be rounded correctly
_FUNCTION_ULPS = 16
_TF32_ERROR = 2**-9  # of a product
_CPU_SUM_DEPTH = 256  # a CPU adds longer runs in fp64
TINY = torch.finfo(torch.float32).tiny  # a machine may flush smaller numbers to zero


@dataclass(frozen=True)
class Leeway:
    is_fast: bool = False  # `precision="fast"`
    on_device: bool = False  # or in a model of one
    may_use_tf32: bool = False


class Bounds(NamedTuple):
    """Only floats have a range. Where the result is NaN, both ends are."""

    low: Tensor
    high: Tensor
    unsure: Tensor  # any value may be right here, as after comparing two ranges that overlap

    @property
    def spread(self) -> Tensor:
        return torch.zeros_like(self.unsure) if self.low is self.high else self.low < self.high

    @property
    def straddles_zero(self) -> Tensor:
        return self.spread & (self.low <= 0) & (self.high >= 0)

    @property
    def magnitude(self) -> Tensor:
        """Of the finite elements, in fp64."""
        return torch.maximum(self.low.abs(), self.high.abs()).double().nan_to_num(0, 0, 0)

    def ends(self) -> tuple[Tensor, ...]:
        return (self.low,) if self.low is self.high else (self.low, self.high)


def bounds_of(
    group: Graph, inputs: Sequence[Tensor], sizes: Bindings, leeway: Leeway
) -> list[Bounds]:
    known: dict[Value, Bounds] = dict(zip(group.inputs, map(_point, inputs), strict=True))
    last_reader = {x: op for op in group.ops for x in op.operands}
    for op in group.ops:
        known[op.result] = _Rule(op, sizes, leeway).apply([known[x] for x in op.operands])
        for x in {x for x in op.operands if last_reader[x] is op}.difference(group.outputs):
            del known[x]
    return [known[x] for x in group.outputs]


def _point(x: Tensor, unsure: Tensor | None = None) -> Bounds:
    return Bounds(x, x, (torch.tensor(False) if unsure is None else unsure).expand(x.shape))


def _any(masks: Sequence[Tensor]) -> Tensor:
    return functools.reduce(torch.logical_or, masks)


def _hull(samples: Sequence[Tensor], unsure: Tensor) -> Bounds:
    """Of a function that takes its extremes among `samples`."""
    first = samples[0]
    if not first.is_floating_point():
        return _point(
            first, _any([unsure, *(reference.pointwise("ne", first, x) for x in samples)])
        )
    low, high = (functools.reduce(pick, samples) for pick in (torch.minimum, torch.maximum))
    unsure = _any([unsure, *(x.isnan() != first.isnan() for x in samples[1:])])
    return Bounds(low, high, unsure.expand(low.shape))


class _Rule:
    def __init__(self, op: Op, sizes: Bindings, leeway: Leeway) -> None:
        self._op = op
        self._sizes = sizes
        self._leeway = leeway
        self._dtype = op.result.dtype

    def apply(self, operands: list[Bounds]) -> Bounds:
        match self._op.name:
            case "scalar" | "iota":
                return _point(self._evaluate())
            case "require":  # the reference has checked the condition
                return Bounds(
                    *(torch.broadcast_tensors(x, operands[1].low)[0] for x in operands[0])
                )
            case "index" | "reshape" | "cat" | "materialize":
                return self._move(operands)
            case "gather":
                return self._gather(operands[0], operands[1:])
            case "scatter":
                return self._scatter(operands[:2], operands[2:])
            case "reduce" | "scan":
                return self._combine(operands)
            case "contract":
                return self._contract(*operands)
            case "where":
                return self._choose(*operands)
        return self._pointwise(operands)

    def _evaluate(self, *operands: Tensor, combine: str | None = None) -> Tensor:
        op = self._op
        if combine is not None:
            op = Op(op.name, op.operands, {**op.attrs, "combine": combine}, (), op.origin)
        result: Tensor = evaluate_op(op, operands, self._sizes)
        return result

    def _widen(self, bounds: Bounds, slack: Tensor, *, keeps_sign: bool = False) -> Bounds:
        slack = slack.nan_to_num(0, torch.finfo(torch.float64).max)
        low, high = bounds.low - slack, bounds.high + slack
        if keeps_sign:
            low = torch.where(bounds.low >= 0, low.clamp(min=0), low)
            high = torch.where(bounds.high < 0, high.clamp(max=0), high)
        return Bounds(low.to(self._dtype), high.to(self._dtype), bounds.unsure)

    # Movement

    def _move(self, data: Sequence[Bounds], *indices: Tensor) -> Bounds:
        low = high = self._evaluate(*(x.low for x in data), *indices)
        if any(x.low is not x.high for x in data):
            high = self._evaluate(*(x.high for x in data), *indices)
        return Bounds(low, high, self._evaluate(*(x.unsure for x in data), *indices))

    def _gather(self, source: Bounds, indices: Sequence[Bounds]) -> Bounds:
        low, high, unsure = self._move([source], *(x.low.masked_fill(x.unsure, 0) for x in indices))
        return Bounds(low, high, _any([unsure, *(x.unsure for x in indices)]))

    def _scatter(self, data: Sequence[Bounds], indices: Sequence[Bounds]) -> Bounds:
        if any(x.unsure.any() for x in indices):
            return data[0]._replace(unsure=torch.ones_like(data[0].unsure))
        places = [x.low for x in indices]
        if self._op.attrs["combine"] is not None:
            return self._combine(data, *places)
        result = self._move(data, *places)
        if not self._leeway.on_device:
            return result
        # On a device, any of the writes to one place may be the last. It counts the base too.
        return result._replace(unsure=result.unsure | (self._terms(data, *places) > 2))

    # Combining

    def _terms(self, data: Sequence[Bounds], *indices: Tensor) -> Tensor:
        ones = (torch.ones((), dtype=torch.float64).expand(x.low.shape) for x in data)
        return self._evaluate(*ones, *indices, combine="add")

    def _combine(self, data: Sequence[Bounds], *indices: Tensor) -> Bounds:
        def fold(part: Callable[[Bounds], Tensor]) -> Tensor:
            return self._evaluate(*map(part, data), *indices)

        unsure = self._evaluate(*(x.unsure for x in data), *indices, combine="maximum")
        combine = self._op.attrs["combine"]
        if not self._dtype.is_floating_point:
            return _point(fold(lambda x: x.low), unsure)
        if combine in ("maximum", "minimum"):
            return _hull([fold(lambda x: x.low), fold(lambda x: x.high)], unsure)
        limits, terms = torch.finfo(self._dtype), self._terms(data, *indices)
        low, high = fold(lambda x: x.low.double()), fold(lambda x: x.high.double())
        magnitude = fold(lambda x: x.magnitude)
        if combine == "add":
            error = self._summing_error(terms) * magnitude
            return self._widen(_hull([low, high], unsure | (magnitude > limits.max)), error)
        # In some order, a partial product may overflow or underflow.
        largest = fold(lambda x: x.magnitude.clamp(min=1))
        least = fold(lambda x: x.magnitude.clamp(max=1).masked_fill(x.magnitude == 0, 1))
        unsure = unsure | (largest > limits.max) | (least < limits.tiny)
        reach = fold(lambda x: x.low.double().abs() + (x.high.double() - x.low).nan_to_num(0))
        error = reach * (1 + limits.eps) ** terms - low.abs()
        return self._widen(_hull([low, high], unsure), error)

    def _summing_error(self, terms: Tensor) -> Tensor:
        """As a share of the sum of magnitudes. A reduction adds in a tree, and others in a row."""
        depth = terms
        if self._op.name == "reduce":
            is_widened = self._dtype == torch.float32 and not self._leeway.on_device
            depth = terms.minimum(64 + 4 * terms.sqrt())
            depth = depth.clamp(max=_CPU_SUM_DEPTH) if is_widened else depth
        # A device's matrix unit may truncate.
        unit = torch.finfo(self._dtype).eps / (1 if self._leeway.on_device else 2)
        return (depth + 2 * _ARITHMETIC_ULPS) * unit

    def _contract(self, a: Bounds, b: Bounds) -> Bounds:
        shape = a.low.shape

        def product(x: Tensor, y: Tensor) -> Tensor:
            return self._evaluate(x.expand(shape), y.expand(shape))

        def ball(x: Bounds) -> tuple[Tensor, Tensor]:
            low, high, unsure = map(reference.unbroadcast, x)
            radius = (high.double() - low.double()) / 2
            return low.double() + radius, torch.where(unsure, torch.nan, radius)

        (centre_a, radius_a), (centre_b, radius_b) = ball(a), ball(b)
        reach_a, reach_b = centre_a.abs() + radius_a, centre_b.abs() + radius_b
        magnitude = product(reach_a, reach_b)
        if not self._dtype.is_floating_point:
            return _point(self._evaluate(a.low, b.low), magnitude.isnan())
        terms = torch.tensor(shape.numel() / max(magnitude.numel(), 1), dtype=torch.float64)
        share = self._summing_error(terms) + self._leeway.may_use_tf32 * _TF32_ERROR
        error = share * magnitude + product(radius_a, reach_b) + product(reach_a, radius_b)
        # A kernel may skip padding and masked keys, so zero times infinity need not count.
        unsure = ~(magnitude <= torch.finfo(self._dtype).max)
        return self._widen(_point(product(centre_a, centre_b), unsure), error)

    # Pointwise

    def _choose(self, condition: Bounds, a: Bounds, b: Bounds) -> Bounds:
        may_take_a, may_take_b = condition.low | condition.unsure, ~condition.low | condition.unsure
        ends = [(a.low, b.low), (a.high, b.high)]
        samples = [
            self._evaluate(pick, *pair) for pick in (may_take_a, ~may_take_b) for pair in ends
        ]
        return _hull(samples, (may_take_a & a.unsure) | (may_take_b & b.unsure))

    def _pointwise(self, operands: list[Bounds]) -> Bounds:
        name, first = self._op.name, operands[0]
        if name == "cast" and first.low.dtype == torch.bool and self._dtype.is_floating_point:
            ends = first.low & ~first.unsure, first.low | first.unsure
            return _hull([self._evaluate(x) for x in ends], torch.tensor(False))
        unsure = _any([x.unsure for x in operands])
        if not first.low.is_floating_point():
            return _point(self._evaluate(*(x.low for x in operands)), unsure)
        unsure = unsure | self._has_jump(operands)
        ends_of_each = [x.ends() for x in operands]
        if name in ("abs", "cosh", "pow"):  # these turn at zero
            ends_of_each[0] += (first.low.masked_fill(first.straddles_zero, 0),)
        corners = list(itertools.product(*ends_of_each))
        if ulps := self._ulps():
            exact = [self._evaluate(*(x.double() for x in corner)) for corner in corners]
            return self._approximate(_hull(exact, unsure), operands, ulps)
        if name == "rem":  # eager's is wrong where the quotient overflows
            corners = [tuple(x.double() for x in corner) for corner in corners]
        result = _hull([self._evaluate(*corner).to(self._dtype) for corner in corners], unsure)
        if name in ("maximum", "minimum"):  # of opposite zeros, either one
            a, b = (x.low for x in operands)
            is_tie = (a == 0) & (b == 0) & (a.signbit() != b.signbit())
            return self._widen(result, is_tie.to(self._dtype) * TINY) if is_tie.any() else result
        return result

    def _ulps(self) -> int:
        name, leeway = self._op.name, self._leeway
        if name in _EXACT or name == "bitcast" or POINTWISE[name].gives_bool:
            return 0
        if name in ("add", "sub", "mul"):
            return _ARITHMETIC_ULPS * leeway.is_fast
        if name == "div":
            return _ARITHMETIC_ULPS * (leeway.is_fast or leeway.on_device)
        # PyTorch's own `sqrt` is not always rounded correctly.
        return _ARITHMETIC_ULPS if name in ("fma", "sqrt") else _FUNCTION_ULPS

    def _approximate(self, exact: Bounds, operands: list[Bounds], ulps: int) -> Bounds:
        name, first, eps = self._op.name, operands[0], torch.finfo(self._dtype).eps
        if name in ("add", "sub"):  # they may be reassociated
            return self._widen(exact, ulps * eps * (first.magnitude + operands[1].magnitude))
        if name == "fma":  # its product may be rounded, and so overflow
            product = first.magnitude * operands[1].magnitude
            exact = exact._replace(unsure=exact.unsure | (product > torch.finfo(self._dtype).max))
            return self._widen(exact, ulps * eps * (product + operands[2].magnitude))
        if name in ("sin", "cos"):  # they turn anywhere, but are no steeper than 1
            return self._widen(exact, first.high - first.low + ulps * eps * exact.magnitude + eps)
        # An online softmax splits the argument of `exp` in two, and rounds both parts.
        allowed = ulps + 2 * first.magnitude.clamp(max=1000) if name == "exp" else ulps
        slack = allowed * eps * exact.magnitude + torch.finfo(self._dtype).tiny
        return self._widen(exact, slack, keeps_sign=True)

    def _has_jump(self, operands: list[Bounds]) -> Tensor:
        """Where the ends of the operands' ranges do not tell what lies between."""
        a, b = operands[0], operands[-1]
        match self._op.name:
            case "eq" | "ne":
                return (a.spread | b.spread) & (a.low <= b.high) & (b.low <= a.high)
            case "mul" | "fma":  # zero times infinity
                pairs = itertools.permutations(operands[:2])
                return _any([x.straddles_zero & end.isinf() for x, y in pairs for end in y.ends()])
            case "div":
                return b.straddles_zero
            case "atan2":
                return a.straddles_zero & (b.low <= 0)
            case "pow":
                return (a.straddles_zero & (b.low <= 0)) | ((a.low < 0) & b.spread)
            case "rem":
                ends = itertools.product(a.ends(), b.ends())
                quotients = _hull([(x.double() / y).trunc() for x, y in ends], b.straddles_zero)
                return quotients.spread | quotients.unsure
            case "tan":
                return (a.high - a.low > 1) | (a.low.double().tan() > a.high.double().tan())
            case "signbit" | "copysign":
                return b.low.isnan() | b.straddles_zero | a.straddles_zero
            case "bitcast":
                return a.spread | a.low.isnan()
            case "cast" if self._dtype == torch.bool:
                return a.straddles_zero
            case "cast" if not self._dtype.is_floating_point:  # undefined out of range
                limits = torch.iinfo(self._dtype)
                return ~((a.low.double() > limits.min - 1.0) & (a.high.double() < limits.max + 1.0))
        return torch.tensor(False)
