"""Vectors that span several short rows, so that no lane is idle and memory is written densely.

Where each lane lies is then known when compiling. An operand is read as a few whole vectors and
shuffled into place, and a guard along the rows is a constant.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from mfusion_backend.schedule.nodes import Axis, Index, Node

LONGEST_ROW = 128
MOST_ROWS = 16  # in a group
_MOST_VECTORS = 8  # in a group, each of which is a copy of the code

Offsets = Sequence[int | None]  # of each lane; None where it reads nothing


@dataclass(frozen=True)
class Spread:
    """A group of `rows` points of `along`, each with all of `inner`, cut into vectors."""

    along: Axis
    inner: tuple[Axis, ...]
    rows: int
    lanes: int

    @cached_property
    def positions(self) -> dict[Axis, tuple[int, ...]]:
        """Of each element of the group, on the axes along which they differ."""
        ranges = {self.along: range(self.rows)} if self.rows > 1 else {}
        ranges |= {axis: range(axis.extent) for axis in self.inner}
        return dict(
            zip(ranges, zip(*itertools.product(*ranges.values()), strict=True), strict=True)
        )

    @cached_property
    def count(self) -> int:
        return self.rows * math.prod(axis.extent for axis in self.inner)

    def vectors(self) -> Iterator[range]:
        return (range(n, min(n + self.lanes, self.count)) for n in range(0, self.count, self.lanes))

    def offsets(self, index: Index) -> list[int] | None:
        """From the group's first element. None if they are known only at run time."""
        totals = [0] * self.count
        for axis, positions in self.positions.items():
            if not isinstance(step := index.step(axis), int) or not index.is_affine_in(axis):
                return None
            totals = [total + step * at for total, at in zip(totals, positions, strict=True)]
        return totals

    def is_dense(self, index: Index) -> bool:
        return self.offsets(index) == list(range(self.count))

    def truths(self, guard: Node) -> list[bool] | None:
        """For each element, if the guard depends on nothing but the place in a row."""
        if guard.op == "negative":
            index = guard.address
            is_local = guard.axes <= {*self.inner} and isinstance(index.offset, int)
            offsets = self.offsets(index) if is_local and not index.nodes() else None
            return [index.offset + offset < 0 for offset in offsets] if offsets else None
        if guard.op not in ("not", "and", "or"):
            return None
        sides = [side for side in map(self.truths, guard.args) if side]
        if len(sides) < len(guard.args):
            return None
        combine = {"not": lambda one: not one[0], "and": all, "or": any}[guard.op]
        return [combine(values) for values in zip(*sides, strict=True)]

    def reads(self, load: Node) -> Offsets | None:
        offsets = self.offsets(load.address)
        if offsets is None or not load.args:
            return offsets
        truths = self.truths(load.args[0])
        return truths and [n if holds else None for n, holds in zip(offsets, truths, strict=True)]

    def price(self, load: Node) -> float:
        """About the instructions for each vector."""
        if (reads := self.reads(load)) is None:
            if self.is_dense(load.address):
                return 3
            is_near = any(n == 1 and not isinstance(x, Axis) for x, n in load.address.terms)
            return self.lanes if is_near else 3 * self.lanes
        if self.along not in load.axes or load.axes.isdisjoint(self.positions):
            return 0.5
        if reads == list(range(self.count)):
            return 1
        wanted = ([reads[n] for n in vector] for vector in self.vectors())
        counts = [len(windows(part, reads, self.lanes)[1]) for part in wanted]
        return 1.5 * sum(counts) / len(counts) + 0.5


def windows(wanted: Offsets, readable: Offsets, most: int) -> tuple[int, list[int]]:
    """The length and the starts of dense reads that cover `wanted`, and stay among `readable`."""
    inside = [offset for offset in readable if offset is not None] or [0]
    end = max(inside) + 1
    length = min(most, 1 << (end - min(inside)).bit_length() - 1)
    starts: list[int] = []
    for offset in sorted(offset for offset in wanted if offset is not None):
        if not starts or offset >= starts[-1] + length:
            starts.append(min(offset, end - length))
    return length, starts


def short_axes(index: Index) -> tuple[Axis, ...]:
    """The innermost axes that `index` walks densely, as far as they make up a short row."""
    found: tuple[Axis, ...] = ()
    length = 1
    while axis := next((axis for axis, step in index.axis_terms() if step == length), None):
        if not isinstance(axis.extent, int) or not 1 < axis.extent <= LONGEST_ROW // length:
            break
        found, length = (axis, *found), length * axis.extent
    return found


def spreads(stored: Sequence[Index], axes: Iterable[Axis], lanes: int) -> Iterator[Spread]:
    """The ways to spread vectors so that each of these indices is dense."""
    short, others = short_axes(stored[0]), list(axes)
    for inner in (short[first:] for first in range(len(short))):
        length = math.prod(axis.extent for axis in inner)
        rest = [axis for axis in others if axis not in inner]
        if not rest or inner[-1].extent % lanes == 0:
            continue
        along = next((axis for axis in rest if stored[0].step(axis) == length), rest[-1])
        powers = (1 << n for n in range(MOST_ROWS.bit_length()))
        counts = (n for n in powers if n == 1 or n * length <= _MOST_VECTORS * lanes)
        for rows in counts:
            spread = Spread(along, inner, rows, lanes)
            left_over = along.extent % rows if isinstance(along.extent, int) else 0
            is_even = not left_over or left_over * _MOST_VECTORS <= along.extent
            if is_even and len(spread.positions) > 1 and all(map(spread.is_dense, stored)):
                yield spread
