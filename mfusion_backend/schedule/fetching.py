"""Has a CPU's stages ask for the next tile's memory while they work on this one's.

The processor fetches ahead by itself only along a steady stream. A tile that is passed over
several times, transposed, or cut from many rows would wait for memory.
"""

import math
from dataclasses import replace

from mfusion_backend.ir import sizes
from mfusion_backend.schedule.algebra import Algebra
from mfusion_backend.schedule.kernel import Section, Stage
from mfusion_backend.schedule.nodes import Buffer, Index
from mfusion_backend.schedule.prices import instruction_count

_BEYOND_CACHE = 12 << 20  # bytes that a section moves; with fewer, asking costs more than it saves
_BUSY = 20  # instructions for each vector, beside which it costs nothing
_STREAM = 2048  # bytes
_LARGEST_TILE = 64 << 10  # elements; two larger ones would not stay in cache together
_MINOR = 16  # times fewer points


def with_fetches(section: Section, algebra: Algebra) -> Section:
    cut = [axis for axis, tile in section.tiles.items() if tile != axis.extent]
    if not cut or any(stage.dot or stage.colliding for stage in section.stages):
        return section
    axis, stages = cut[-1], list(section.stages)
    largest = max((stage.axes for stage in stages), key=algebra.points)
    points = algebra.points(largest)
    if math.prod(algebra.hint(section.tiles.get(a, a.extent)) for a in largest) > _LARGEST_TILE:
        return section
    first_use: dict[tuple[Buffer, Index], int] = {}
    lines: dict[object, tuple[Buffer, Index]] = {}
    for number, stage in enumerate(stages):
        for buffer, index, _ in stage.accesses():
            is_major = algebra.points(index.axes()) * _MINOR > points
            if buffer.space != "tile" and is_major and not index.nodes() and index.step(axis):
                # Neighbouring accesses, as a pool's, share their lines.
                line = buffer, index.terms, algebra.hint(index.offset) // _STREAM
                first_use.setdefault(lines.setdefault(line, (buffer, index)), number)
    moved = sum(algebra.points(i.axes()) * b.dtype.itemsize for b, i in first_use)
    has_passes = len(set(first_use.values())) > 1

    for (buffer, index), number in first_use.items():
        own = stages[number]
        later = (n for n in range(number + 1, len(stages)) if _streams(stages[n], index))
        host = max(later, key=lambda n: _work(stages[n]), default=number)
        if moved < _BEYOND_CACHE and (host == number or _work(stages[host]) < _BUSY):
            continue
        if host == number and not own.is_transpose:
            is_steady = _run(own, index, section, algebra) * buffer.dtype.itemsize >= _STREAM
            if not _streams(own, index) or (is_steady and not has_passes):
                continue
        ahead = index.shifted(sizes.mul(index.step(axis), section.tiles[axis]))
        stages[host] = replace(stages[host], fetches=(*stages[host].fetches, (buffer, ahead)))
    return replace(section, stages=tuple(stages))


def _streams(stage: Stage, index: Index) -> bool:
    """Whether the stage's vectors would cover `index`, each place once."""
    is_alike = not stage.is_transpose and index.axes() == {*stage.axes}
    return is_alike and index.step(stage.axes[-1]) in (1, 2)


def _run(stage: Stage, index: Index, section: Section, algebra: Algebra) -> int:
    """The elements that it takes one after the other."""
    if stage.sequential and stage.axes[-1] not in stage.sequential:  # it goes down columns
        return 0
    run = 1
    for axis in reversed(stage.axes):
        if algebra.hint(index.step(axis)) > 2 * run:
            break
        run *= algebra.hint(section.tiles.get(axis, axis.extent))
    return run


def _work(stage: Stage) -> int:
    return sum(instruction_count(node) for node in stage.nodes if stage.axes[-1] in node.axes)
