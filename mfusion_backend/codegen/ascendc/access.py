"""Where a tile lies in main memory, and the loops of the scalar unit that copy it row by row."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from mfusion_backend.codegen.ascendc.program import Dim, Shape, Tile, product, strides, total
from mfusion_backend.codegen.ascendc.vectors import looped
from mfusion_backend.ir.sizes import Size

MAX_INTERLEAVED = 8  # elements; up to this stride, reading the gaps beats a block for each element


@dataclass(frozen=True)
class Step:
    size: Size
    text: str
    extent: int  # a typical one

    @property
    def is_short(self) -> bool:
        return isinstance(self.size, int) and abs(self.size) <= MAX_INTERLEAVED


@dataclass
class Access:
    """It counts in stored elements, of which an int64 takes two."""

    memory: str  # the name of a `GlobalTensor`
    dtype: torch.dtype
    offset: Size
    terms: list[str]  # that lead from there to the tile
    steps: dict[Dim, Step]
    size: Size  # of the tensor
    # Terms that the vector unit computes: the words of a value, and its step.
    lookups: list[tuple[tuple[Tile, ...], str]] = field(default_factory=list)
    guard: Tile | None = None  # where it is 0, nothing is copied
    is_clipped: bool = False  # in place of a guard, what lies outside the tensor is not copied
    is_ordered: bool = False
    is_updated: bool = False  # other cores may be writing between its elements

    @property
    def words(self) -> int:
        return words_in(self.dtype)

    @property
    def tiles(self) -> list[Tile]:
        """Those that the scalar unit reads."""
        words = [word for words, _ in self.lookups for word in words]
        return [x for x in (*words, self.guard) if x is not None and x.text is None]

    @property
    def looked_up(self) -> set[Dim]:
        return {dim for tile in self.tiles for dim in tile.shape}


def words_in(dtype: torch.dtype) -> int:
    return 2 if dtype == torch.int64 else 1


class Copies:
    """One copy takes the last two dimensions of `raw`, or just the last. The others are loops."""

    def __init__(self, access: Access, raw: Shape) -> None:
        *outer, self._run = self._raw = raw
        self._row = outer.pop() if outer and outer[-1] not in access.looked_up else None
        self._counters = {dim: f"k{n}" for n, dim in enumerate(outer)}
        self._access = access

    def element(self, shape: Shape) -> str:
        """Where the loops are, in a tile of this shape."""
        own = strides(shape)
        return total(*(product(k, own.get(dim, 0)) for dim, k in self._counters.items()))

    def call(self, head: str, address: Sequence[str], columns: str, *rest: str) -> str:
        """`head` has the function and the tile. `address` lacks the terms of these loops."""
        steps, row = self._access.steps, self._row
        terms = (product(k, steps[dim].text) for dim, k in self._counters.items() if dim in steps)
        rows, stride = (row.size, steps[row].text) if row else ("1", "0")
        place = f"[{self.element(self._raw)}]" if self._counters else ""
        arguments = total(*address, *terms), rows, columns, self._run.pitch, stride, *rest
        return f"{head}{place}, {self._access.memory}, {', '.join(arguments)});"

    def around(self, statement: str) -> str:
        return looped([(k, dim.size) for dim, k in self._counters.items()], statement)
