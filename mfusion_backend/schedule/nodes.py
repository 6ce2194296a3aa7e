"""The expressions of a tile program: axes, affine indices, and nodes that give one element."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from mfusion_backend.ir import sizes
from mfusion_backend.ir.sizes import Size

# Orders atoms by creation, so that generated code does not depend on their addresses.
_serials = itertools.count()
EXACT = "exact"  # the `attr` of a cast to a half type that is known to round nothing


class Axis:
    """A loop variable that runs from 0 to `extent`."""

    __slots__ = ("extent", "serial")

    def __init__(self, extent: Size) -> None:
        self.extent = extent
        self.serial = next(_serials)


def in_order(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    return tuple(sorted(axes, key=lambda axis: axis.serial))


@dataclass(eq=False)
class Buffer:
    """Flat memory. In a `tile` buffer, an outer axis counts from the start of the current tile.
    In a `block` buffer, which holds a packed factor, axes count from the start of its block."""

    space: Literal["input", "output", "workspace", "tile", "block"]
    dtype: torch.dtype
    size: Size  # in elements


class Index(NamedTuple):
    """`offset + sum(step * atom)`. An atom is an axis, or an integer node for a gather."""

    terms: tuple[tuple[Axis | Node, Size], ...] = ()
    offset: Size = 0

    @staticmethod
    def of(atom: Axis | Node) -> Index:
        return Index(((atom, 1),))

    @staticmethod
    def along(axis: Axis) -> Index:
        """An axis of one element is no loop at all."""
        return Index() if axis.extent == 1 else Index.of(axis)

    @staticmethod
    def dense(axes: tuple[Axis, ...]) -> Index:
        """Row-major."""
        strides = sizes.dense_strides(tuple(axis.extent for axis in axes))
        return Index.sum(zip(map(Index.of, axes), strides, strict=True))

    @staticmethod
    def sum(parts: Iterable[tuple[Index, Size]], offset: Size = 0) -> Index:
        """`offset + sum(scale * index)`."""
        steps: dict[Axis | Node, Size] = {}
        for index, scale in parts:
            if index.offset != 0:
                offset = offset + index.offset * scale
            for atom, step in index.terms:
                steps[atom] = sizes.simplify(steps.get(atom, 0) + step * scale)
        terms = sorted((term for term in steps.items() if term[1] != 0), key=lambda t: t[0].serial)
        return Index(tuple(terms), sizes.simplify(offset))

    def shifted(self, offset: Size) -> Index:
        return Index(self.terms, sizes.add(self.offset, offset))

    def step(self, axis: Axis) -> Size:
        return next((step for atom, step in self.terms if atom is axis), 0)

    def axis_terms(self) -> list[tuple[Axis, Size]]:
        return [(atom, step) for atom, step in self.terms if isinstance(atom, Axis)]

    def nodes(self) -> list[Node]:
        return [atom for atom, _ in self.terms if isinstance(atom, Node)]

    def axes(self) -> frozenset[Axis]:
        direct = frozenset(axis for axis, _ in self.axis_terms())
        return direct.union(*(node.axes for node in self.nodes()))

    def is_affine_in(self, axis: Axis) -> bool:
        return not any(axis in node.axes for node in self.nodes())


class Node:
    """One element, as a function of `axes`. `Algebra` makes nodes, and equal ones are identical.

    | op        | args            | attr                    | index          |
    |-----------|-----------------|-------------------------|----------------|
    | const     |                 | the number              |                |
    | position  |                 |                         | its value      |
    | negative  |                 |                         | tested for < 0 |
    | quotient  |                 | the divisor (floor)     | the dividend   |
    | load      | guard, if any   | the buffer              | the address    |
    | checked   | integer, guard? | (bound, failure)        |                |
    | require   | x, condition    | the failure             |                |
    | after     | x, a check      |                         |                |
    | reduce    | body            | (combiner, bound axes)  |                |
    | product   | factors, sum?   |                         |                |
    | scan      | body, guard?    | (combiner, (axis,))     | where to read  |
    | running   | body            | (combiner, carry, at)   | names its axes |

    The rest are the IR's pointwise primitives, `cast` and `bitcast`. Where a guard is false, a
    load touches nothing and `checked` passes. A `product` is a contraction's multiplication: the
    body of its sum, or a term added to those before it if the sum is written out.
    Staging removes `reduce`, and turns `scan` into
    `running`: the scan's value at the current point of its own stage. Unless the scan runs along
    the vector axis, it carries its last values in the tile buffer `carry`, at the index `at`.
    """

    __slots__ = (
        "args",
        "attr",
        "axes",
        "bounds",
        "depth",
        "dtype",
        "index",
        "inputs",
        "op",
        "serial",
    )

    def __init__(
        self, op: str, dtype: torch.dtype, args: tuple[Node, ...], attr: Any, index: Index | None
    ) -> None:
        self.op = op
        self.dtype = dtype
        self.args = args
        self.attr = attr
        self.index = index
        self.serial = next(_serials)
        self.bounds: tuple[Size, Size] | None = None  # of an index's atom; `Algebra` sets them
        self.inputs: tuple[Node, ...] = args if index is None else (*args, *index.nodes())
        axes: frozenset[Axis] = frozenset()
        depth = 0
        for arg in args:
            axes |= arg.axes
        if self.is_binder:
            axes -= frozenset(self.bound)
        for node in self.inputs:
            depth = max(depth, node.depth)
        self.axes: frozenset[Axis] = axes if index is None else axes | index.axes()
        self.depth: int = depth + self.is_binder  # the longest chain of reductions and scans below

    @property
    def is_binder(self) -> bool:
        """Whether it runs loops of its own."""
        return self.op in ("reduce", "scan")

    @property
    def bound(self) -> tuple[Axis, ...]:
        return self.attr[1]  # type: ignore[no-any-return]

    @property
    def address(self) -> Index:
        assert self.index is not None
        return self.index

    @property
    def batch_axes(self) -> frozenset[Axis]:
        """The axes along which a binder's loops are independent of each other."""
        return self.args[0].axes - frozenset(self.bound)


def walk(roots: Iterable[Node], enter: Callable[[Node], bool] | None = None) -> Iterator[Node]:
    """Each node once, after its inputs. The inputs of a node that `enter` refuses are skipped."""
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            yield node
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if node.inputs and (enter is None or enter(node)):
                stack.extend([(item, False) for item in reversed(node.inputs)])


@dataclass(frozen=True, eq=False)
class Write:
    """`buffer[index] = value` at every point of `axes`, or `combine`d with what is there."""

    buffer: Buffer
    index: Index
    value: Node
    axes: tuple[Axis, ...]
    combine: str | None = None
    is_scatter: bool = False  # points may collide, so they are written in row-major order

    @property
    def roots(self) -> list[Node]:
        return [self.value, *self.index.nodes()]


def nodes_of(writes: Iterable[Write]) -> list[Node]:
    return list(walk(root for write in writes for root in write.roots))
