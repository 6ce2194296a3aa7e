"""Draws the edges of a graph whose nodes are rows: each step's results run down a lane."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

ROW = 44  # pixels; `page.css` has the same
_PITCH = 9
_MOST_WIDTH = 110
_MARGIN = 14
_CORNER = 6


@dataclass(frozen=True)
class Rails:
    width: int
    paths: list[tuple[int, int, str]]  # a producer, a consumer, and an SVG path at x <= 0


def draw_rails(edges: Sequence[tuple[int, int]]) -> Rails:
    """An edge between adjacent rows goes straight down."""
    last: dict[int, int] = defaultdict(int)
    for producer, consumer in edges:
        if consumer > producer + 1:
            last[producer] = max(last[producer], consumer)
    lanes: dict[int, int] = {}
    busy: list[tuple[int, int]] = []  # the row at which each lane becomes free
    free: list[int] = []
    for producer in sorted(last):
        while busy and busy[0][0] <= producer:
            heapq.heappush(free, heapq.heappop(busy)[1])
        lanes[producer] = heapq.heappop(free) if free else len(busy) + 1
        heapq.heappush(busy, (last[producer], lanes[producer]))
    count = max(lanes.values(), default=0)
    pitch = min(_PITCH, _MOST_WIDTH / max(count, 1))

    def path(producer: int, consumer: int) -> str:
        top, bottom = (ROW * row + ROW // 2 for row in (producer, consumer))
        if consumer == producer + 1:
            return f"M0 {top}V{bottom}"
        x = -round(_CORNER + lanes[producer] * pitch, 1)
        return (
            f"M0 {top}Q{x} {top} {x} {top + 2 * _CORNER}"
            f"V{bottom - 2 * _CORNER}Q{x} {bottom} 0 {bottom}"
        )

    return Rails(round(count * pitch) + _MARGIN, [(*edge, path(*edge)) for edge in edges])
