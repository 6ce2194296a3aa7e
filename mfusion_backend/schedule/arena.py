"""Packs blocks of memory whose lives are known, in about n log n steps.

A training graph keeps thousands of them alive at once, so they are never compared in pairs.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Protocol


class Life(Protocol):
    first: int  # a step, from 0
    last: int


def pack[Block: Life](sizes: Mapping[Block, int]) -> dict[Block, list[Block]]:
    """The blocks from the lowest up, each with those that it rests on: right below it at some step.

    Each gets, largest first, the lowest offset that is free throughout its life. A block that
    starts where the highest of its supports ends meets no other, whatever the sizes turn out to be.
    """
    offsets = _first_fit(sizes)
    steps: list[int] = [0]  # from each of these on, the highest block so far is that in `tops`
    tops: list[Block | None] = [None]
    supports = {}
    for block in sorted(offsets, key=offsets.__getitem__):
        begin, end = bisect_right(steps, block.first), bisect_right(steps, block.last)
        supports[block] = list(dict.fromkeys(filter(None, tops[begin - 1 : end])))
        begin, end = bisect_left(steps, block.first), bisect_right(steps, block.last + 1)
        tops[begin:end] = block, tops[end - 1]
        steps[begin:end] = block.first, block.last + 1
    return supports


def _first_fit[Block: Life](sizes: Mapping[Block, int]) -> dict[Block, int]:
    """A life meets another if that is under way at its first step, or begins during it. A binary
    tree over the steps holds the addresses of either kind."""
    leaves = 1 << max((block.last for block in sizes), default=0).bit_length()
    under_way: dict[int, _Ranges] = defaultdict(_Ranges)
    beginning: dict[int, _Ranges] = defaultdict(_Ranges)
    offsets = {}
    for block in sorted(sizes, key=lambda block: (-sizes[block], block.first)):
        first, size = leaves + block.first, sizes[block]
        above = [first >> level for level in range(first.bit_length())]
        cover = list(_cover(first, leaves + block.last + 1))
        taken = [under_way[node] for node in above if node in under_way]
        taken += [beginning[node] for node in cover if node in beginning]
        offset, before = 0, None
        while offset != before:
            before = offset
            for ranges in taken:
                offset = ranges.gap_from(offset, size)
        for ranges in (*(under_way[n] for n in cover), *(beginning[n] for n in above)):
            ranges.add(offset, offset + size)
        offsets[block] = offset
    return offsets


def _cover(begin: int, end: int) -> Iterator[int]:
    """The fewest nodes whose leaves are `range(begin, end)`. Node n is above 2n and 2n + 1."""
    while begin < end:
        if begin % 2:
            yield begin
        if end % 2:
            yield end - 1
        begin, end = (begin + 1) // 2, end // 2


class _Ranges:
    """A set of addresses."""

    def __init__(self) -> None:
        self._edges: list[int] = []  # a start, an end, the next start, ...

    def add(self, start: int, end: int) -> None:
        low, high = bisect_left(self._edges, start), bisect_right(self._edges, end)
        self._edges[low:high] = [edge for edge, at in ((start, low), (end, high)) if at % 2 == 0]

    def gap_from(self, offset: int, size: int) -> int:
        edges = self._edges
        at = bisect_right(edges, offset) // 2 * 2
        while at < len(edges) and edges[at] < offset + size:
            offset, at = edges[at + 1], at + 2
        return offset
