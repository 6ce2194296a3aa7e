"""Keeps an input's rows on chip between the passes over them, as narrow as memory holds them."""

import itertools
from collections.abc import Collection, Sequence

import torch

from mfusion_backend.codegen.ascendc.program import (
    Instruction,
    Program,
    Tile,
    bit_copy,
    product,
    total,
)
from mfusion_backend.schedule.kernel import Section, Stage
from mfusion_backend.schedule.nodes import Axis, Node

_ALIGNED = 32  # elements; the most that a tile's rows are padded to


def reloaded(section: Section, looped: Collection[Axis]) -> list[Node]:
    """The plain loads of floats that several stages make along the `looped` axes."""
    readers: dict[Node, list[Stage]] = {}
    for stage in section.stages:
        for node in stage.nodes:
            if node.op == "load" and node.attr.space != "tile" and not node.inputs:
                readers.setdefault(node, []).append(stage)
    return [
        load
        for load, (first, *others) in readers.items()
        if others
        and load.dtype.is_floating_point
        and not load.axes.isdisjoint(looped)
        and load.axes.issuperset(first.axes)  # any other axis may be empty, and nothing be loaded
    ]


class Cache:
    """It has a slot for each block of the looped axes. An axis is given by its place in `Tiles`."""

    def __init__(
        self, program: Program, dtype: torch.dtype, axes: Sequence[int], looped: Sequence[int]
    ) -> None:
        self._program = program
        self._looped = looped
        *outer, last = (f"tiles.block[{axis}]" for axis in axes)
        self._slot = program.derived_dim(
            product(*outer, f"(({last} + {_ALIGNED - 1}) / {_ALIGNED} * {_ALIGNED})")
        )
        self._counts = [
            program.derived_dim(f"(tiles.extent[{n}] + tiles.block[{n}] - 1) / tiles.block[{n}]")
            for n in looped
        ]
        self._tile = Tile(dtype, (*self._counts, self._slot))
        note = Instruction("// $out holds rows between the passes over them.", self._tile, ())
        program.add(note, is_pinned=True)
        self._first: Tile | None = None

    @property
    def is_filled(self) -> bool:
        return self._first is not None

    def _place(self, starts: Sequence[str]) -> str:
        lengths = [*(dim.size for dim in self._counts[1:]), self._slot.size]
        steps = [*itertools.accumulate(reversed(lengths), product)][::-1]
        terms = zip(starts, self._looped, steps, strict=True)
        return total(*(f"{at} / tiles.block[{axis}] * {step}" for at, axis, step in terms))

    def write(self, starts: Sequence[str], raw: Tile) -> None:
        self._first, place = raw, self._place(starts)
        text = bit_copy(f"$0{{}}[{place}]", "$1{}", raw)
        self._program.add(Instruction(text, None, (self._tile, raw), updates=True), is_pinned=True)

    def read(self, starts: Sequence[str]) -> Tile:
        assert self._first is not None
        raw = Tile(self._first.dtype, self._first.shape)
        text = bit_copy("$out{}", f"$0{{}}[{self._place(starts)}]", raw)
        result: Tile = self._program.add(Instruction(text, raw, (self._tile,)), is_pinned=True)
        return result
