"""Makes nodes: shares equal ones, and settles what the ranges of the axes already decide."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from mfusion_backend.ir import sizes
from mfusion_backend.ir.graph import HALF_TYPES, Failure
from mfusion_backend.ir.pointwise import POINTWISE
from mfusion_backend.ir.primitives import identity
from mfusion_backend.ir.sizes import Bindings, Size
from mfusion_backend.schedule.nodes import EXACT, Axis, Buffer, Index, Node, Write, in_order

_SELECTING = ("where", "maximum", "minimum", "neg", "abs")  # they make no new digits
_ENTER, _CHOOSE, _FINISH = range(3)  # the steps of a `Rewrite` at each node
_MAX_QUOTIENTS = 8  # among the terms of one index
_MAX_STEP = 1 << 30  # beside a quotient; a device's indices are int32
_HALF_WHOLE_NUMBERS = 256  # up to here, both half types hold every whole number


def bounds(index: Index) -> tuple[Size, Size] | None:
    """The least and greatest value of `index`, wherever its axes are not empty."""
    low = high = index.offset
    for atom, step in index.terms:
        if (limits := _atom_bounds(atom)) is None:
            return None
        if sizes.at_most(0, step):
            low, high = low + step * limits[0], high + step * limits[1]
        elif sizes.at_most(step, 0):
            low, high = low + step * limits[1], high + step * limits[0]
        else:
            return None
    return sizes.simplify(low), sizes.simplify(high)


def _atom_bounds(atom: Axis | Node) -> tuple[Size, Size] | None:
    return (0, atom.extent - 1) if isinstance(atom, Axis) else atom.bounds


def _compute_bounds(atom: Node) -> tuple[Size, Size] | None:
    """Runs once for each `checked` or `quotient` node: nested quotients share their atoms."""
    if atom.op == "checked":
        return 0, atom.attr[0] - 1
    limits = bounds(atom.address)
    if limits is None or not all(isinstance(n, int) for n in (*limits, atom.attr)):
        return None
    return limits[0] // atom.attr, limits[1] // atom.attr


def is_negative(index: Index) -> bool | None:
    """Whether `index` is below zero everywhere, nowhere, or (None) neither is known."""
    if (limits := bounds(index)) is None:
        return None
    return True if sizes.at_most(limits[1], -1) else False if sizes.at_most(0, limits[0]) else None


def stays_inside(buffer: Buffer, index: Index) -> bool:
    limits = bounds(index)
    return limits is not None and _lies_within(limits, 0, buffer.size)


def is_zero(node: Node) -> bool:
    """Whether `node` is the constant +0."""
    return node.op == "const" and node.attr == 0 and not repr(node.attr).startswith("-")


def _adds_zero(node: Node) -> bool:
    """Then `node` is never -0, which is the only value that adding +0 changes."""
    return node.op == "add" and any(map(is_zero, node.args))


class Algebra:
    def __init__(self, hints: Bindings) -> None:
        self._hints = hints
        self._nodes: dict[tuple[Any, ...], Node] = {}
        self._holders: dict[Node, frozenset[torch.dtype]] = {}  # see `_half_types_holding`
        self._quotient_depths: dict[Node, int] = {}

    def __len__(self) -> int:
        return len(self._nodes)

    def hint(self, size: Size) -> int:
        """A typical value. It may steer speed, never results."""
        return size if type(size) is int else sizes.evaluate(size, self._hints)

    def points(self, axes: Iterable[Axis]) -> int:
        return math.prod([self.hint(axis.extent) for axis in axes])

    def node(
        self, op: str, dtype: torch.dtype, *args: Node, attr: Any = None, index: Index | None = None
    ) -> Node:
        # repr tells 0.0 from -0.0, and finds one NaN equal to another.
        key = (op, dtype, args, repr(attr) if op == "const" else attr, index)
        if (node := self._nodes.get(key)) is None:
            node = self._nodes[key] = Node(op, dtype, args, attr, index)
            if dtype == torch.float32 and (holders := self._half_types_holding(node)):
                self._holders[node] = holders
            elif op in ("checked", "quotient"):
                node.bounds = _compute_bounds(node)
                if index is not None:
                    self._quotient_depths[node] = 1 + self.get_quotient_depth(index)
        return node

    def get_quotient_depth(self, index: Index) -> int:
        """The length of the longest chain of nested quotients in `index`."""
        return max((self._quotient_depths.get(atom, 0) for atom in index.nodes()), default=0)

    def _half_types_holding(self, node: Node) -> frozenset[torch.dtype]:
        """Those that every value of this fp32 node is known to be exact in."""
        if node.op == "cast" and node.args[0].dtype in HALF_TYPES:
            return frozenset([node.args[0].dtype])
        if node.op == "const":
            is_small = abs(node.attr) <= _HALF_WHOLE_NUMBERS and node.attr % 1 == 0
            return frozenset(HALF_TYPES if is_small or math.isinf(node.attr) else ())
        if node.op == "reduce" and node.attr[0] in _SELECTING:
            return self._holders.get(node.args[0], frozenset())
        if node.op not in _SELECTING and not _adds_zero(node):
            return frozenset()
        choices = node.args[node.op == "where" :]
        return frozenset.intersection(*(self._holders.get(x, frozenset()) for x in choices))

    def const(self, value: bool | int | float, dtype: torch.dtype) -> Node:
        return self.node("const", dtype, attr=value)

    def position(self, index: Index, dtype: torch.dtype = torch.int64) -> Node:
        if not index.terms and isinstance(index.offset, int):
            return self.cast(self.const(index.offset, torch.int64), dtype)
        return self.node("position", dtype, index=index)

    def negative(self, index: Index) -> Node:
        if (known := is_negative(index)) is not None:
            return self.const(known, torch.bool)
        return self.node("negative", torch.bool, index=index)

    def combine(self, point: Sequence[Index], strides: Sequence[Size]) -> Index:
        """`sum(index * stride)`, with few quotients as terms, and steps that fit in int32.

        Nested reshapes would otherwise add terms and multiply their steps without limit.
        """
        total = Index.sum(zip(point, strides, strict=True))
        count = _count_quotients(total)
        if count > _MAX_QUOTIENTS or (count and _has_large_step(total)):
            return Index.sum(zip(map(self.make_atom, point), strides, strict=True))
        return total

    def make_atom(self, index: Index) -> Index:
        """`index` as one term if it holds a quotient. The term is a quotient by 1, which a
        `Rewrite` expands again once the inner divisions are gone."""
        if not _count_quotients(index) or (len(index.terms) == 1 and index.terms[0][1] == 1):
            return index
        return Index.of(self.node("quotient", torch.int64, attr=1, index=index))

    def quotient(self, index: Index, divisor: Size) -> Index:
        """`index // divisor`. Whole multiples stay affine; only the rest needs a division."""
        whole, rest = [], []
        for atom, step in index.terms:
            if (multiple := sizes.exact_div(step, divisor)) is not None:
                whole.append((atom, multiple))
            else:
                rest.append((atom, step))
        remainder = Index(tuple(rest), index.offset)
        if (limits := bounds(remainder)) is not None and self.hint(divisor) > 0:
            lowest = sizes.exact_div(limits[0], divisor)
            for guess in (lowest, self.hint(limits[0]) // self.hint(divisor)):
                if guess is not None and _lies_within(limits, sizes.mul(guess, divisor), divisor):
                    return Index(tuple(whole), guess)
        if not rest:
            return Index(tuple(whole), sizes.floor_div(index.offset, divisor))
        for _, step in rest if not isinstance(divisor, int) else ():
            # No split removes such a division, but it may leave the inner axes: (n*i + j) // (n*m).
            if step != 1 and self.hint(step) > 0 and (left := sizes.exact_div(divisor, step)):
                finer = Index(tuple(t for t in rest if sizes.exact_div(t[1], step) is None))
                limits = bounds(finer.shifted(index.offset))
                if limits is not None and _lies_within(limits, 0, step):
                    coarse = self.quotient(self.quotient(remainder, step), left)
                    return Index.sum([(Index(tuple(whole)), 1), (coarse, 1)])
        node = self.node("quotient", torch.int64, attr=divisor, index=remainder)
        return Index.sum([(Index(tuple(whole)), 1), (Index.of(node), 1)])

    def load(self, buffer: Buffer, index: Index, guard: Node | None = None) -> Node:
        if buffer.size == 0 or (guard is not None and guard.op == "const" and not guard.attr):
            return self.const(0, buffer.dtype)
        return self.node("load", buffer.dtype, *_undecided(guard), attr=buffer, index=index)

    def checked(self, value: Node, bound: Size, failure: Failure, guard: Node | None) -> Index:
        node = self.node("checked", torch.int64, value, *_undecided(guard), attr=(bound, failure))
        return Index.of(node)

    def cast(self, value: Node, dtype: torch.dtype) -> Node:
        if value.op == "position" and value.address.terms and dtype == torch.int32:
            return self.position(value.address, dtype)
        if value.dtype == dtype:
            return value
        if is_zero(value) and value.dtype.is_floating_point and dtype.is_floating_point:
            return self.const(0.0, dtype)
        is_exact = dtype in self._holders.get(value, ())
        return self.node("cast", dtype, value, attr=EXACT if is_exact else None)

    def _unrounded(self, x: Node) -> Node:
        """Skips a trip through a half type that changes nothing. A product's factors keep theirs,
        which tells a matrix unit their type."""
        is_trip = x.op == "cast" and x.dtype == torch.float32 and x.args[0].attr is EXACT
        return x.args[0].args[0] if is_trip else x

    def apply(self, op: str, *args: Node) -> Node:
        args = tuple(map(self._unrounded, args))
        first, last = args[0], args[-1]
        if op == "where" and (first.op == "const" or args[1] is last):
            return args[1] if first.op != "const" or first.attr else last
        if op == "add":  # the gradients of n slices sum to n pieces, each with n - 1 zeros
            for zero, other in (args, args[::-1]):
                if is_zero(zero) and (is_zero(other) or _adds_zero(other)):
                    return other
        if op == "not" and first.op == "const" and first.dtype == torch.bool:
            return self.const(not first.attr, torch.bool)
        if op in ("and", "or") and first.dtype == torch.bool:
            for known, other in (args, args[::-1]):
                if known.op == "const":
                    return other if bool(known.attr) == (op == "and") else known
        return self.node(op, torch.bool if POINTWISE[op].gives_bool else last.dtype, *args)

    def reduce(self, combine: str, axes: Sequence[Axis], body: Node) -> Node:
        start = self.const(identity(combine, body.dtype), body.dtype)
        if any(axis.extent == 0 for axis in axes):
            return start
        if not (loops := in_order(axis for axis in axes if axis.extent != 1)):
            return self.apply(combine, start, self.plain(body))
        return self.node("reduce", body.dtype, self._unrounded(body), attr=(combine, loops))

    def plain(self, body: Node) -> Node:
        """A reduction's body, for a generator that is not to treat it as a matrix product."""
        return (
            self.apply("mul", *body.args) if body.op == "product" and len(body.args) == 2 else body
        )

    def scan(self, combine: str, axis: Axis, body: Node, at: Index, guard: Node | None) -> Node:
        attr = (combine, (axis,))
        return self.node("scan", body.dtype, body, *_undecided(guard), attr=attr, index=at)


def _count_quotients(index: Index) -> int:
    return sum(node.op == "quotient" for node in index.nodes())


def _has_large_step(index: Index) -> bool:
    return any(type(step) is int and abs(step) > _MAX_STEP for _, step in index.terms)


def _lies_within(limits: tuple[Size, Size], start: Size, length: Size) -> bool:
    return sizes.at_most(start, limits[0]) and sizes.at_most(limits[1], start + length - 1)


def _undecided(guard: Node | None) -> tuple[Node, ...]:
    return () if guard is None or (guard.op == "const" and guard.attr) else (guard,)


class Rewrite:
    """Rebuilds expressions with some axes, or some nodes, replaced.

    `axes` gives each old axis in terms of new ones, which take its place in lists of loops.
    `nodes` may give a replacement for a node, which is then not looked into.
    """

    def __init__(
        self,
        algebra: Algebra,
        axes: Mapping[Axis, Index] | None = None,
        nodes: Callable[[Node], Node | None] | None = None,
    ) -> None:
        self._algebra = algebra
        self._axes = axes or {}
        self._replacement = nodes
        self._done: dict[Node, Node] = {}
        self._quotients: dict[Node, Index] = {}  # a rebuilt quotient need not be one node

    def write(self, write: Write) -> Write:
        index, value = self.index(write.index), self.node(write.value)
        return replace(write, index=index, value=value, axes=self._loops(write.axes))

    def index(self, index: Index) -> Index:
        parts = [(self._atom(atom), step) for atom, step in index.terms]
        return Index.sum(parts, index.offset)

    def node(self, root: Node) -> Node:
        if root not in self._done:
            self._rebuild_from(root)
        return self._done[root]

    def _rebuild_from(self, root: Node) -> None:
        """Rebuilds inputs first, on an explicit stack, and skips the dead operand of a `where`."""
        done, quotients = self._done, self._quotients
        stack = [(root, _ENTER)]
        while stack:
            node, step = stack.pop()
            if node in done or node in quotients:
                continue
            if step == _ENTER and not self._needs_rebuilding(node):
                continue
            if step == _ENTER and node.op == "where":
                stack += [(node, _CHOOSE), (node.args[0], _ENTER)]
            elif step != _FINISH:
                stack.append((node, _FINISH))
                stack += [(x, _ENTER) for x in reversed(self._get_live_inputs(node))]
            elif node.op == "quotient":
                quotients[node] = self._rebuild_quotient(node)
            else:
                done[node] = self._rebuild(node)

    def _rebuild_quotient(self, node: Node) -> Index:
        algebra, dividend = self._algebra, self.index(node.address)
        if node.attr == 1:
            return algebra.make_atom(dividend)
        return algebra.quotient(dividend, node.attr)

    def _get_live_inputs(self, node: Node) -> tuple[Node, ...]:
        """For a `where`, the condition must have been rebuilt."""
        if node.op == "where" and (condition := self._done[node.args[0]]).op == "const":
            return (node.args[1] if condition.attr else node.args[2],)
        return node.inputs

    def _needs_rebuilding(self, node: Node) -> bool:
        if self._replacement is None:
            if node.depth == 0 and node.axes.isdisjoint(self._axes):
                self._done[node] = node
        elif (replacement := self._replacement(node)) is not None:
            self._done[node] = replacement
        return node not in self._done

    def _atom(self, atom: Axis | Node) -> Index:
        if isinstance(atom, Axis):
            return self._axes.get(atom, Index.of(atom))
        if atom not in self._done and atom not in self._quotients:
            self._rebuild_from(atom)
        return self._quotients[atom] if atom in self._quotients else Index.of(self._done[atom])

    def _loops(self, axes: Sequence[Axis]) -> tuple[Axis, ...]:
        return tuple(new for old in axes for new, _ in self._atom(old).axis_terms())

    def _rebuild(self, node: Node) -> Node:
        algebra = self._algebra
        if node.op == "where" and len(live := self._get_live_inputs(node)) == 1:
            return algebra.apply("where", self._done[node.args[0]], *[self._done[live[0]]] * 2)
        args = [self._done[arg] for arg in node.args]
        match node.op:
            case "const":
                return node
            case "position":
                return algebra.position(self.index(node.address), node.dtype)
            case "negative":
                return algebra.negative(self.index(node.address))
            case "load":
                return algebra.load(node.attr, self.index(node.address), *args)
            case "cast" if is_zero(args[0]) or _adds_zero(args[0]):
                return algebra.cast(args[0], node.dtype)
            case "checked":
                return algebra.node("checked", node.dtype, args[0], *_guards(args), attr=node.attr)
            case "reduce":
                return algebra.reduce(node.attr[0], self._loops(node.bound), args[0])
            case "scan":
                (axis,), at = self._loops(node.bound), self.index(node.address)
                return algebra.scan(node.attr[0], axis, args[0], at, next(iter(args[1:]), None))
            case op if op in POINTWISE:
                return algebra.apply(op, *args)
        return algebra.node(node.op, node.dtype, *args, attr=node.attr, index=node.index)


def _guards(args: list[Node]) -> tuple[Node, ...]:
    return _undecided(args[1]) if len(args) > 1 else ()
