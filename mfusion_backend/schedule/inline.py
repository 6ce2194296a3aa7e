"""Turns a fused group into writes, by inlining each op into the loops of its consumers.

An element of a result is pulled through the group: views change the index, and arithmetic makes
nodes. A `cat` becomes a guarded choice, and a reshape a division. Both are always right, and
`affine.py` removes nearly all of them afterwards.
"""

import itertools
from collections.abc import Generator, Sequence

import torch

from mfusion_backend.ir import sizes
from mfusion_backend.ir.graph import Graph, Op, Value
from mfusion_backend.ir.pointwise import POINTWISE
from mfusion_backend.ir.primitives import identity
from mfusion_backend.ir.sizes import Shape, Size
from mfusion_backend.schedule.algebra import Algebra, is_zero
from mfusion_backend.schedule.nodes import Axis, Buffer, Index, Node, Write, walk

MAX_NODES = 50_000  # nested windows and shifted reads multiply the elements to compute
_MAX_QUOTIENT_DEPTH = 128  # LLVM takes a second for these, and minutes for five times as many
MAX_UNROLLED = 9  # elements of a reduction that is written out: a 3 x 3 window

Point = tuple[Index, ...]
Request = tuple[Value, Point, Node | None]  # this element, needed only where the guard holds
Pull = Generator[Request, Node, Node]


class Unschedulable(Exception):
    """These ops cannot be one kernel."""

    def __init__(self, op: Op, reason: str) -> None:
        super().__init__(reason)
        self.op = op
        self.reason = reason


class TooLarge(Unschedulable):
    """Inlining these ops would give too many nodes."""


def inline(
    group: Graph, buffers: dict[Value, Buffer], algebra: Algebra, max_elements: int = MAX_NODES
) -> list[list[Write]]:
    """`buffers` holds the group's inputs and outputs, and any reshapes that are to be read from
    memory. Each of those gets a list of writes of its own, ahead of the outputs'."""
    inliner = _Inliner(buffers, algebra, max_elements)
    stored = (op for op in group.ops if op.name == "reshape" and op.result in buffers)
    return [
        *([inliner.operand_of(reshape)] for reshape in stored),
        [write for output in group.outputs for write in inliner.writes(output)],
    ]


def _loops(shape: Shape) -> tuple[tuple[Axis, ...], Point]:
    axes = [Axis(size) for size in shape]
    return tuple(a for a in axes if a.extent != 1), tuple(Index.along(a) for a in axes)


def _address(point: Sequence[Index], strides: Shape) -> Index:
    return Index.sum(zip(point, strides, strict=True))


def _is_short(count: Size) -> bool:
    return isinstance(count, int) and count <= MAX_UNROLLED


class _Inliner:
    def __init__(self, buffers: dict[Value, Buffer], algebra: Algebra, max_elements: int) -> None:
        self._max_elements = max_elements
        self._buffers = buffers
        self._algebra = algebra
        self._known: dict[Request, Node] = {}

    def writes(self, output: Value) -> list[Write]:
        assert output.op is not None
        (source,) = output.op.operands
        scatter = source.op if source.op is not None and source.op.name == "scatter" else None
        buffer, writes = self._buffers[output], []
        if 0 not in output.shape:
            axes, point = _loops(output.shape)
            value = self._element((scatter.operands[0] if scatter else source, point, None))
            writes.append(Write(buffer, _address(point, output.strides), value, axes))
        if scatter is not None and 0 not in scatter.operands[1].shape:
            axes, point = _loops(scatter.operands[1].shape)
            value, *indices = (self._element((x, point, None)) for x in scatter.operands[1:])
            index = _address(self._addressed(scatter, point, indices, None), output.strides)
            writes.append(Write(buffer, index, value, axes, scatter.attrs["combine"], True))
        return writes

    def operand_of(self, reshape: Op) -> Write:
        (x,) = reshape.operands
        axes, point = _loops(x.shape)
        index = _address(point, sizes.dense_strides(x.shape))
        return Write(self._buffers[reshape.result], index, self._element((x, point, None)), axes)

    def _element(self, root: Request) -> Node:
        """Runs `_pull` on a stack of its own: a chain of ops may outgrow Python's."""
        stack: list[tuple[Request, Pull]] = [(root, self._pull(*root))]
        answer: Node | None = None
        while stack:
            request, pull = stack[-1]
            try:
                needed = next(pull) if answer is None else pull.send(answer)
            except StopIteration as finished:
                answer = self._known[request] = finished.value
                stack.pop()
                continue
            if (answer := self._known.get(needed)) is None:
                if len(self._known) > self._max_elements and request[0].op is not None:
                    reason = f"takes the kernel past its limit of {self._max_elements:,} operations"
                    raise TooLarge(request[0].op, reason)
                stack.append((needed, self._pull(*needed)))
        return self._known[root]

    def _pull(self, value: Value, point: Point, guard: Node | None) -> Pull:
        algebra, op = self._algebra, value.op
        if op is None:
            return algebra.load(self._buffers[value], algebra.combine(point, value.strides), guard)
        if 0 in value.shape:  # reached only through a gather, whose check fails first
            return algebra.const(0, value.dtype)
        attrs = op.attrs
        match op.name:
            case "scalar" if isinstance(attrs["value"], int | float):
                return algebra.const(attrs["value"], value.dtype)
            case "scalar":
                return algebra.position(Index((), attrs["value"]))
            case "iota":
                return algebra.position(point[0])
            case "materialize":
                return (yield op.operands[0], point, guard)
            case "index":
                parts = (
                    ([(point[a], step) for a, step in c.terms], c.offset) for c in attrs["map"]
                )
                return (yield op.operands[0], tuple(Index.sum(*part) for part in parts), guard)
            case "reshape" if value in self._buffers:
                address = algebra.combine(point, sizes.dense_strides(value.shape))
                return algebra.load(self._buffers[value], address, guard)
            case "reshape":
                (x,) = op.operands
                if max(map(algebra.get_quotient_depth, point), default=0) > _MAX_QUOTIENT_DEPTH:
                    limit = f"{_MAX_QUOTIENT_DEPTH} nested index divisions"
                    raise TooLarge(op, f"takes the kernel past its limit of {limit}")
                return (yield x, self._reshaped(point, value.shape, x.shape), guard)
            case "cat":
                parts_present = [x for x in op.operands if 0 not in x.shape]
                return (yield from self._cat(parts_present, attrs["axis"], point, guard))
            case "reduce" | "contract":
                return (yield from self._reduce(op, point, guard))
            case "scan":
                return (yield from self._scan(op, point, guard))
            case "scatter":
                raise Unschedulable(op, "must finish writing before its result is read")
        args = []
        for x in op.operands[op.name == "gather" :]:
            args.append((yield x, point if x.rank else (), guard if x.rank else None))
        match op.name:
            case "gather":
                source = self._addressed(op, point, args, guard)
                element = yield op.operands[0], source, guard
                # An index is checked even where the element turns out not to depend on it.
                for axis, index in zip(attrs["axes"], source, strict=True):
                    if axis is None and (check := index.nodes()[0]) not in element.inputs:
                        element = algebra.node("after", element.dtype, element, check)
                return element
            case "require":
                if guard is not None:
                    args[1] = algebra.apply("or", args[1], algebra.apply("not", guard))
                return algebra.node("require", value.dtype, *args, attr=attrs["failure"])
            case "cast":
                return algebra.cast(args[0], value.dtype)
            case name if name in POINTWISE:
                return algebra.apply(name, *args)
        return algebra.node(op.name, value.dtype, *args)

    def _addressed(self, op: Op, point: Point, indices: list[Node], guard: Node | None) -> Point:
        """The point of its first operand that a gather reads or a scatter writes."""
        remaining = iter(indices)
        return tuple(
            self._algebra.checked(next(remaining), size, op.attrs["failure"], guard)
            if axis is None
            else point[axis]
            for axis, size in zip(op.attrs["axes"], op.operands[0].shape, strict=True)
        )

    def _reshaped(self, point: Point, shape: Shape, source: Shape) -> Point:
        """Divides only within each run of axes that holds the same elements in both shapes."""
        result: list[Index] = []
        for ours, theirs in reshape_runs(shape, source):
            flat = self._algebra.combine(point[ours], sizes.dense_strides(shape[ours]))
            above = Index()
            for size, stride in zip(
                source[theirs], sizes.dense_strides(source[theirs]), strict=True
            ):
                # Spelled with quotients alone, the remainders cancel in a dense address.
                upto = flat if stride == 1 else self._algebra.quotient(flat, stride)
                result.append(Index() if size == 1 else Index.sum([(upto, 1), (above, -size)]))
                above = above if size == 1 else upto
        return tuple(result)

    def _cat(self, parts: list[Value], axis: int, point: Point, guard: Node | None) -> Pull:
        if len(parts) == 1:
            (part,) = parts
            if part.shape[axis] == 1 and part.op is not None and part.op.name != "index":
                # The guard implies this index, which decides the guards of any cats below.
                point = (*point[:axis], Index(), *point[axis + 1 :])
            return (yield part, point, guard)
        algebra, middle = self._algebra, len(parts) // 2
        boundary: Size = sum(part.shape[axis] for part in parts[:middle])
        beyond = (*point[:axis], point[axis].shifted(-boundary), *point[axis + 1 :])
        is_first = algebra.negative(beyond[axis])
        if is_first.op == "const":
            half, at = (parts[:middle], point) if is_first.attr else (parts[middle:], beyond)
            return (yield from self._cat(half, axis, at, guard))
        guards = [is_first, algebra.apply("not", is_first)]
        if guard is not None:
            guards = [algebra.apply("and", guard, side) for side in guards]
        first = yield from self._cat(parts[:middle], axis, point, guards[0])
        second = yield from self._cat(parts[middle:], axis, beyond, guards[1])
        for padding, rest in ((first, second), (second, first)):
            source = rest.args[0] if rest.op == "cast" else rest
            if is_zero(padding) and source.op == "load" and source.args:
                return rest  # a guarded load gives zero by itself
        return algebra.apply("where", is_first, first, second)

    def _reduce(self, op: Op, point: Point, guard: Node | None) -> Pull:
        algebra, (x, *others) = self._algebra, op.operands
        combine, reduced = op.attrs.get("combine", "add"), op.attrs["axes"]
        extents = tuple(x.shape[axis] for axis in reduced)

        def source(inner: Sequence[Index]) -> Point:
            kept, taken = iter(point), iter(inner)
            return tuple(next(taken if axis in reduced else kept) for axis in range(x.rank))

        def term(at: Point, *earlier: Node) -> Pull:
            element = yield x, at, guard
            for other in others:
                factor = yield other, at, guard
                element = algebra.node("product", x.dtype, element, factor, *earlier)
            return element

        def written_out(fixed: Point, lengths: Shape) -> Pull:
            total = algebra.const(identity(combine, x.dtype), x.dtype)
            for number, offsets in enumerate(itertools.product(*map(range, lengths))):
                item = yield from term(source([*fixed, *(Index((), n) for n in offsets)]), total)
                # A sum starts from its zero, so that one of negative zeros is positive.
                is_whole = others or (number == 0 and combine != "add")
                total = item if is_whole else algebra.apply(combine, total, item)
            return total

        if _is_short(count := sizes.product(extents)):
            return (yield from written_out((), extents if count else (0,)))
        batch_guard = self._batch_guard(point, op.result.shape, guard)
        if batch_guard is None and guard is not None:  # one loop serves readers with any guard
            return (yield op.result, point, None)
        guard = batch_guard
        if others and len(extents) > 2 and extents[0] == 1 and _is_short(extents[-1]):
            axes, inner = _loops(extents[:-1])  # the rows of one channel's window
            return algebra.reduce(combine, axes, (yield from written_out(inner, extents[-1:])))
        axes, inner = _loops(extents)
        return algebra.reduce(combine, axes, (yield from term(source(inner))))

    def _scan(self, op: Op, point: Point, guard: Node | None) -> Pull:
        (x,), position = op.operands, op.attrs["axis"]
        axis = Axis(x.shape[position])
        line = (*point[:position], Index.along(axis), *point[position + 1 :])
        body = yield x, line, self._batch_guard(line, x.shape, guard)
        if axis.extent == 1:
            return self._algebra.reduce(op.attrs["combine"], (), body)
        return self._algebra.scan(op.attrs["combine"], axis, body, point[position], guard)

    def _batch_guard(self, point: Point, shape: Shape, guard: Node | None) -> Node | None:
        """The guard for a loop's body. One that varied along axes which `point` lacks would repeat
        the whole loop along them, and it is enough that `point` lies within `shape`."""
        axes = frozenset().union(*(index.axes() for index in point))
        atoms = walk(node for index in point for node in index.nodes())
        # Where its own guard is false, a checked index may have any value.
        if (
            guard is None
            or guard.axes <= axes
            or any(x.op == "checked" and x.args[1:] for x in atoms)
        ):
            return guard
        algebra = self._algebra
        inside = algebra.const(True, torch.bool)
        for index, size in zip(point, shape, strict=True):
            inside = algebra.apply("and", inside, algebra.apply("not", algebra.negative(index)))
            inside = algebra.apply("and", inside, algebra.negative(index.shifted(-size)))
        return None if inside.op == "const" and inside.attr else inside


def reshape_runs(first: Shape, second: Shape) -> list[tuple[slice, slice]]:
    """Pairs the shortest runs of axes that hold the same elements in two shapes of one size."""
    ends = {sizes.product(second[:end]): end for end in range(len(second) + 1)}
    runs, ours, theirs = [], 0, 0
    for end in range(1, len(first)):
        other_end = ends.get(sizes.product(first[:end]), 0)
        if theirs < other_end < len(second):
            runs.append((slice(ours, end), slice(theirs, other_end)))
            ours, theirs = end, other_end
    return [*runs, (slice(ours, None), slice(theirs, None))]
