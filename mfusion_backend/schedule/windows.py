"""Finds the loads of a stage that overlap, as those of a pooling window or a stencil do.

A machine without a cache loads the patch that holds them all once, and takes each from it on chip.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from mfusion_backend.ir import sizes
from mfusion_backend.ir.sizes import Size
from mfusion_backend.schedule.algebra import stays_inside
from mfusion_backend.schedule.kernel import Stage
from mfusion_backend.schedule.nodes import Axis, Buffer, Index, Node

_MAX_STRIDE = 4
_MAX_HALO = 16  # rows
_MAX_HALO_ALONG_ROW = 1024  # elements
_MAX_TRAFFIC = 0.8  # of the separate loads'


@dataclass(frozen=True)
class Side:
    """One dimension of a patch."""

    axis: Axis
    pitch: Size  # in memory
    stride: int  # elements of the patch for each step of the axis
    halo: int  # the greatest shift of a load

    def length(self, steps: Size) -> Size:
        return sizes.add(sizes.mul(sizes.sub(steps, 1), self.stride), self.halo + 1)


@dataclass(frozen=True)
class Window:
    buffer: Buffer
    offset: Size  # of the patch's first element
    sides: tuple[Side, ...]  # the last is dense
    shifts: tuple[tuple[Node, tuple[int, ...]], ...]  # each load, and where in the patch it starts

    def lengths(self, blocks: Mapping[Axis, int]) -> dict[Axis, int]:
        return {side.axis: int(side.length(blocks[side.axis])) for side in self.sides}

    def elements_moved(self, extents: Mapping[Axis, int], blocks: Mapping[Axis, int]) -> int:
        """Neighbouring blocks each load the halo between them."""
        return math.prod(
            extents[s.axis] * s.stride + -(-extents[s.axis] // blocks[s.axis]) * int(s.length(0))
            for s in self.sides
        )


def find_windows(stage: Stage) -> dict[Node, Window]:
    """The window of each load that has one."""
    alike: dict[Hashable, list[Node]] = defaultdict(list)
    for node in () if stage.colliding else stage.nodes:  # a scatter goes a point at a time
        is_plain = node.op == "load" and not node.inputs and node.attr.space != "tile"
        if is_plain and node.axes and node.dtype.is_floating_point:
            alike[node.attr, node.address.terms].append(node)
    windows = (window for loads in alike.values() for window in _windows_of(loads, stage))
    return {load: window for window in windows for load, _ in window.shifts}


def _windows_of(loads: list[Node], stage: Stage) -> list[Window]:
    """One for all of `loads`, or else those on each side of the widest gap between them."""
    if len(loads) < 2:
        return []
    places = {load: sizes.sub(load.address.offset, loads[0].address.offset) for load in loads}
    if not all(isinstance(place, int) for place in places.values()):
        return []
    loads = sorted(loads, key=places.__getitem__)
    if window := _best_window(loads, stage):
        return [window]
    gap = max(range(1, len(loads)), key=lambda n: places[loads[n]] - places[loads[n - 1]])
    return _windows_of(loads[:gap], stage) + _windows_of(loads[gap:], stage)


def _best_window(loads: list[Node], stage: Stage) -> Window | None:
    first = loads[0].address
    steps = {axis: first.step(axis) for axis in stage.axes if axis in first.axes()}
    *outer, last = steps.values()
    if not _is_pitch(last) or last > _MAX_STRIDE:
        return None
    choices = [
        [n for n in range(1, _MAX_STRIDE + 1) if step % n == 0]
        if _is_pitch(step) and place >= len(outer) - 2  # a window has at most three dimensions
        else [1]
        for place, step in enumerate(outer)
    ]
    found = (_window(loads, steps, (*strides, last)) for strides in itertools.product(*choices))
    best = min(filter(None, found), key=_traffic, default=None)
    return best if best and _traffic(best) <= _MAX_TRAFFIC * len(loads) else None


def _is_pitch(step: Size) -> bool:
    return isinstance(step, int) and step > 0


def _traffic(window: Window) -> float:
    """Over that of one load."""
    return math.prod(
        side.length(n) / n if isinstance(n := side.axis.extent, int) else side.stride
        for side in window.sides
    )


def _window(loads: list[Node], steps: dict[Axis, Size], strides: tuple[int, ...]) -> Window | None:
    buffer, offset = loads[0].attr, loads[0].address.offset
    left = [sizes.sub(load.address.offset, offset) for load in loads]
    sides, columns = [], []
    for (axis, step), stride in zip(steps.items(), strides, strict=True):
        pitch = step if stride == 1 else step // stride
        shifts = [0] * len(loads)
        if _is_pitch(pitch):
            shifts = [(n + pitch // 2) // pitch for n in left]
            left = [n - shift * pitch for n, shift in zip(left, shifts, strict=True)]
        offset = sizes.add(offset, sizes.mul(min(shifts), pitch))
        sides.append(Side(axis, pitch, stride, max(shifts) - min(shifts)))
        columns.append([shift - min(shifts) for shift in shifts])
    if sides[-1].halo > _MAX_HALO_ALONG_ROW or any(side.halo > _MAX_HALO for side in sides[:-1]):
        return None
    # A stencil may not read the corners of its patch, which then need not be in the tensor.
    patch = Index(tuple((Axis(s.length(s.axis.extent)), s.pitch) for s in sides), offset)
    if not stays_inside(buffer, patch):
        return None
    shifted = zip(loads, zip(*columns, strict=True), strict=True)
    return Window(buffer, offset, tuple(sides), tuple(shifted))
