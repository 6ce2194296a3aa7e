"""The value of an index in the first lane, or in each."""

import torch

from mfusion_backend.codegen.cpu.context import Integer, Point, Routine
from mfusion_backend.codegen.cpu.vectors import Vec, listed
from mfusion_backend.schedule.algebra import bounds
from mfusion_backend.schedule.nodes import Axis, Index

_SMALL_STEP = 1 << 16
_FAR = 1 << 30  # beyond the distance between any two lanes


class Positions:
    def __init__(self, routine: Routine) -> None:
        self._routine = routine
        self._function = routine.function
        self._vectors = routine.vectors

    def first_lane(self, index: Index, point: Point, *, space: str = "") -> Integer:
        """The value of `index` in the first lane, without the atoms that differ between lanes."""
        routine = self._routine
        total = routine.size(index.offset)
        # The vector axis goes last, so that the rest of the sum is constant in its loop.
        for atom, step in sorted(index.terms, key=lambda term: term[0] is point.vector):
            if isinstance(atom, Axis):
                start = 0 if space in ("tile", "block") else point.starts.get(atom, 0)
                start = routine.integer(
                    "add", start, 0 if space == "block" else point.blocks.get(atom, 0)
                )
                value = routine.integer("add", start, point.positions.get(atom, 0))
            elif point.varies(atom):
                continue
            else:
                value = self._function.value(
                    f"extractelement <1 x i64> {point.values[atom].ref}, i32 0"
                )
            total = routine.integer("add", total, routine.integer("mul", value, routine.size(step)))
        return total

    def each_lane(
        self,
        index: Index,
        point: Point,
        lanes: int,
        dtype: torch.dtype = torch.int64,
        *,
        space: str = "",
    ) -> Vec:
        vectors = self._vectors

        def uniform(value: Integer) -> Vec:
            return vectors.broadcast(vectors.cast(self.splat(value, 1), dtype), lanes)

        total = uniform(self.first_lane(index, point, space=space))
        for atom, step in index.terms:
            if atom is point.vector:
                value = listed(range(lanes), dtype)
            elif isinstance(atom, Axis) and atom in point.spread:
                value = listed(point.spread[atom], dtype)
            elif not isinstance(atom, Axis) and point.varies(atom):
                value = vectors.cast(point.values[atom], dtype)
            else:
                continue
            scaled = vectors.apply("mul", value, uniform(self._routine.size(step)))
            total = vectors.apply("add", total, scaled)
        return total

    def is_negative(self, index: Index, point: Point, lanes: int) -> Vec:
        """Where the lanes' distances are known and small, they are compared in 32 bits."""
        routine, vectors = self._routine, self._vectors
        terms = [
            (point.spread.get(axis) or range(lanes), step)
            for axis, step in index.axis_terms()
            if axis is point.vector or axis in point.spread
        ]
        is_small = all(isinstance(step, int) and abs(step) < _SMALL_STEP for _, step in terms)
        if lanes == 1 or not is_small or any(map(point.varies, index.nodes())):
            return vectors.apply("lt", self.each_lane(index, point, lanes), self.splat(0, lanes))
        limits = [-sum(at[lane] * step for at, step in terms) for lane in range(lanes)]
        first = self.first_lane(index, point)
        if not all(isinstance(n, int) and abs(n) < _FAR for n in bounds(index) or [None]):
            first = routine.most(routine.least(first, _FAR), -_FAR)
        narrow = vectors.broadcast(vectors.cast(self.splat(first, 1), torch.int32), lanes)
        return vectors.apply("lt", narrow, listed(limits, torch.int32))

    def splat(self, value: Integer, lanes: int) -> Vec:
        if isinstance(value, int):
            return self._vectors.constant(value, torch.int64, lanes)
        return self._vectors.splat(value, torch.int64, lanes)
