"""The algebra of affine index maps. A map holds a coordinate for each axis that it reads."""

from collections.abc import Iterable

from mfusion_backend.ir import sizes
from mfusion_backend.ir.builder import follow
from mfusion_backend.ir.graph import Coordinate
from mfusion_backend.ir.sizes import Shape, Size

type IndexMap = tuple[Coordinate, ...]


def combine(weighted: Iterable[tuple[Size, Coordinate]], offset: Size = 0) -> Coordinate:
    """`offset` plus the weighted sum of the coordinates."""
    steps: dict[int, Size] = {}
    for weight, coordinate in weighted:
        offset = sizes.add(offset, weight * coordinate.offset)
        for axis, step in coordinate.terms:
            steps[axis] = sizes.add(steps.get(axis, 0), weight * step)
    return Coordinate(tuple(term for term in sorted(steps.items()) if term[1] != 0), offset)


def substitute(coordinate: Coordinate, map: IndexMap) -> Coordinate:
    return combine(((step, map[axis]) for axis, step in coordinate.terms), coordinate.offset)


def compose(first: IndexMap, then: IndexMap) -> IndexMap:
    """The map of `index(index(x, first), then)`."""
    return tuple(substitute(coordinate, then) for coordinate in first)


def normalize(map: IndexMap, shape: Shape) -> IndexMap:
    """Drops the terms that are always zero, so that equal maps over `shape` compare equal."""
    return tuple(
        Coordinate(tuple(t for t in c.terms if shape[t[0]] != 1 and t[1] != 0), c.offset)
        for c in map
    )


def long_axes(shape: Shape) -> list[int]:
    """The axes that are not unit axes."""
    return [axis for axis, extent in enumerate(shape) if extent != 1]


def unit_reshape(source: Shape, shape: Shape) -> IndexMap | None:
    """The map of a reshape from `source` to `shape`, if it only adds or drops unit axes."""
    axes = long_axes(shape)
    if [extent for extent in source if extent != 1] != [shape[axis] for axis in axes]:
        return None
    remaining = iter(axes)
    return tuple(Coordinate() if extent == 1 else follow(next(remaining)) for extent in source)


def followed_axes(map: IndexMap, source: Shape, shape: Shape) -> list[int] | None:
    """The result axes that a broadcast follows; None unless it reads all of `source`, in order."""
    axes: list[int] = []
    for coordinate, extent in zip(normalize(map, shape), source, strict=True):
        if extent == 1:
            continue
        axis = coordinate.terms[0][0] if coordinate.terms else -1
        if coordinate != follow(axis) or shape[axis] != extent or (axes and axes[-1] >= axis):
            return None
        axes.append(axis)
    return axes


def bounds(coordinate: Coordinate, shape: Shape) -> tuple[Size, Size] | None:
    """The least and greatest value over `shape`; None if the sign of a step is unknown."""
    least = greatest = coordinate.offset
    for axis, step in coordinate.terms:
        reach = sizes.mul(step, shape[axis] - 1)
        if sizes.at_most(0, step):
            greatest = sizes.add(greatest, reach)
        elif sizes.at_most(step, 0):
            least = sizes.add(least, reach)
        else:
            return None
    return least, greatest


def stays_within(coordinate: Coordinate, shape: Shape, extent: Size) -> bool:
    """Whether the coordinate is provably in `range(extent)` all over `shape`."""
    ends = bounds(coordinate, shape)
    return ends is not None and sizes.at_most(0, ends[0]) and sizes.at_most(ends[1] + 1, extent)
