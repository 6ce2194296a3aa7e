"""Moves tiles between main memory and the unified buffer.

A copy takes rows that are dense in main memory. Long rows are transposed on chip. Whatever else an
access needs (a flip, a short stride, the words of an int64, the parts of a window) is a `Gather`.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import torch

from mfusion_backend.codegen.ascendc.access import MAX_INTERLEAVED, Access, Copies
from mfusion_backend.codegen.ascendc.arithmetic import Arithmetic
from mfusion_backend.codegen.ascendc.lookups import Lookups
from mfusion_backend.codegen.ascendc.machine import I32
from mfusion_backend.codegen.ascendc.parameters import Parameters, stored_type
from mfusion_backend.codegen.ascendc.program import (
    BLOCK_BYTES,
    Dim,
    Instruction,
    Shape,
    Tile,
    count,
    product,
    strides,
    total,
)
from mfusion_backend.codegen.ascendc.vectors import TURNED_ROWS, Vectors, on_scalar_unit
from mfusion_backend.ir import sizes

_MAX_WINDOW = 4096  # elements from a window's first to its last
_MAX_GAP = 16


def _are_long(access: Access, *dims: Dim) -> bool:
    """Whether transposing these fills the instruction's repeats."""
    return all(dim in access.steps and access.steps[dim].extent >= TURNED_ROWS for dim in dims)


class Transfers:
    def __init__(self, vectors: Vectors, arithmetic: Arithmetic, parameters: Parameters) -> None:
        self._vectors = vectors
        self._program = vectors.program
        self._arithmetic = arithmetic
        self._parameters = parameters
        self._runs: list[tuple[int, Dim | None]] = []  # each copy's rank and dense dimension

    @property
    def dense(self) -> set[Dim | None]:
        """The dimensions that the largest copies run along."""
        most = max((rank for rank, _ in self._runs), default=0)
        return {dim for rank, dim in self._runs if rank == most}

    def _shape(self, access: Access) -> Shape:
        return self._vectors.shape_of([*access.steps, *access.looked_up])

    def _by_step(self, access: Access) -> list[Dim]:
        free = (dim for dim in access.steps if dim not in access.looked_up)
        return sorted(free, key=lambda dim: abs(self._parameters.hint(access.steps[dim].size)))

    def _start(self, access: Access, shift: int) -> list[str]:
        return [*access.terms, self._parameters.size(sizes.add(access.offset, shift), "offset")]

    def _size(self, access: Access) -> str:
        return self._parameters.size(access.size, "size", access.memory)

    def _copy(self, head: str, access: Access, raw: Shape, start: Sequence[str]) -> str:
        """`head` has the function and the tile. The last dimension of `raw` is a dense run."""
        copies, tiles, run = Copies(access, raw), access.tiles, raw[-1]
        run.alignment = max(run.alignment, BLOCK_BYTES // stored_type(access.dtype).itemsize)

        def value(x: Tile) -> str:
            return x.text or f"${tiles.index(x)}.GetValue({copies.element(x.shape)})"

        address = [*start]
        for (low, *high), step in access.lookups:
            words = [f"int64_t({value(x)}) * 4294967296 + uint32_t({value(low)})" for x in high]
            address.append(product(f"({words[0]})" if words else f"int64_t({value(low)})", step))
        limit = [self._size(access)] if access.is_clipped else []
        text = copies.call(head, address, run.size, *limit)
        if access.guard is not None:
            text = f"if ({value(access.guard)} != 0) {text}"
        return on_scalar_unit(copies.around(text)) if tiles else copies.around(text)

    def _fetch(self, access: Access, raw: Shape, start: Sequence[str]) -> Tile:
        head = "CopyClipped($out" if access.is_clipped else "CopyIn($out"
        text = self._copy(head, access, raw, start)
        result = Tile(stored_type(access.dtype), raw)
        load = Instruction(text, result, tuple(access.tiles), "load", is_ordered=access.is_ordered)
        tile: Tile = self._program.add(load, is_pinned=access.is_ordered)
        return tile if access.dtype == torch.int64 else self._arithmetic.widen(tile, access.dtype)

    def _span(self, access: Access, near: Sequence[int]) -> tuple[list[Dim], int, int]:
        """The dimensions that one dense run covers, and the first and last offset it serves."""
        words, dims = access.words, []
        steps = []
        for dim in self._by_step(access)[:2]:
            if not isinstance(size := access.steps[dim].size, int):
                break
            dims.append(dim)
            steps.append(abs(size))
        if not dims or steps[0] > (words if access.is_updated else MAX_INTERLEAVED):
            return [], 0, words - 1
        line = steps[0] * access.steps[dims[0]].extent
        offsets = sorted({offset + word for offset in (0, *near) for word in range(words)})
        gaps = [b - a for a, b in itertools.pairwise(offsets)]
        reach = offsets[-1] - offsets[0]
        is_window = len(dims) == 2 and max(gaps, default=0) <= steps[1] <= min(reach, 5 * line)
        if is_window and reach <= _MAX_WINDOW:  # its rows overlap those of the next
            return dims, offsets[0], offsets[-1]
        first = last = offsets.index(0)
        longest = max(min(_MAX_GAP, line // 2), 1)
        while first > 0 and gaps[first - 1] <= longest:
            first -= 1
        while last < len(gaps) and gaps[last] <= longest:
            last += 1
        return dims[:1], offsets[first], offsets[last]

    def _unguarded(self, access: Access) -> Access:
        """A guard stays only if it skips whole rows, or if other cores write what it excludes."""
        if access.guard is None or access.is_updated:
            return access
        clipped = replace(access, guard=None, is_clipped=True)
        dense = self._span(clipped, ())[0]
        return access if dense and dense == self._span(access, ())[0] else clipped

    def _looks_up_rows(self, access: Access, last: Dim) -> bool:
        """Whether the computed addresses along `last` may well lie close together."""
        step = access.steps.get(last)
        is_narrow = all(len(words) == 1 for words, _ in access.lookups)
        is_near = last in access.looked_up and (step is None or step.is_short)
        return is_near and is_narrow and not access.is_updated

    def load(self, access: Access, near: Sequence[int] = ()) -> list[Tile]:
        """Its words. `near` are the offsets of other loads with these steps, which share a copy."""
        access = self._unguarded(access)
        vectors, shape = self._vectors, self._shape(access)
        covered, first, last = self._span(access, near if access.guard is None else ())
        if shape and not covered and self._looks_up_rows(access, shape[-1]):
            self._runs.append((len(shape), shape[-1]))
            lookups = Lookups(vectors, self._arithmetic)
            return lookups.load(access, shape, self._start(access, 0), self._size(access))
        self._runs.append((len(shape), next(iter(covered), None)))
        steps = {dim: int(access.steps[dim].size) for dim in covered}
        others = tuple(dim for dim in shape if dim not in steps)
        is_dense = list(steps.values()) == [1] and first == last
        if is_dense:
            run = covered[0]
        else:
            reaches = (product(f"({dim.size} - 1)", abs(step)) for dim, step in steps.items())
            run = self._program.derived_dim(total(*reaches, last - first + 1))
        back = total(*(product(f"({dim.size} - 1)", -s) for dim, s in steps.items() if s < 0))
        start = [*self._start(access, first), *[f"-({back})"] * (back != "0")]
        source = self._fetch(access, (*others, run), start)
        if source.shape == shape:
            return [source]
        if is_dense and _are_long(access, run, shape[-1]):
            return [vectors.transpose(source, shape)]
        own = {dim: str(steps.get(dim) or strides(source.shape)[dim]) for dim in shape}
        turn = [vectors.bytes_along(vectors.integer(back), "1")] if back != "0" else []
        offsets = vectors.offsets(shape, own, *turn)
        return [vectors.gather(source, offsets, str(word - first)) for word in range(access.words)]

    def stride_of(self, access: Access) -> int:
        """The words that, side by side at each point, would make dense rows; or else 0."""
        size = next((access.steps[dim].size for dim in self._by_step(access)), 0)
        return size if isinstance(size, int) and 0 < size <= MAX_INTERLEAVED else 0

    def store(self, access: Access, words: Sequence[Tile]) -> None:
        """At each point, `words` go side by side."""
        vectors, shape = self._vectors, self._shape(access)
        along = self._by_step(access)[0] if self.stride_of(access) == len(words) else None
        self._runs.append((len(shape), along))
        tiles = [vectors.expand(word, shape) for word in words]
        if len(tiles) == 1 and along is (shape[-1] if shape else None):
            tile = tiles[0]
        elif len(tiles) == 1 and along and _are_long(access, along, shape[-1]):
            tile = vectors.transpose(tiles[0], (*(dim for dim in shape if dim is not along), along))
        else:
            tile = self._interleaved(tiles, along)
        raw = tile if access.dtype == torch.int64 else self._arithmetic.narrow(tile, access.dtype)
        layout = raw.shape or (self._program.derived_dim("1"),)
        operands = (*access.tiles, raw)
        text = self._copy(f"CopyOut(${len(operands) - 1}", access, layout, self._start(access, 0))
        store = Instruction(text, None, operands, "store", is_ordered=access.is_ordered)
        self._program.add(store, is_pinned=True)

    def _interleaved(self, tiles: list[Tile], along: Dim | None) -> Tile:
        """Laid out as in main memory, where `along`, if any, is the dense dimension."""
        vectors, shape, ways = self._vectors, tiles[0].shape, len(tiles)
        own = strides(shape)
        others = {dim: own[dim] for dim in shape if dim is not along}
        if ways == 1 and along:
            return vectors.gather(tiles[0], vectors.offsets((*others, along), own))
        run = self._program.derived_dim(product(along.size if along else 1, ways))
        if ways == 1:
            return vectors.gather(tiles[0], vectors.offsets((*others, run), others))
        copies = (
            f"Adds($out:i32[{product(n, count(shape))}], ${n}:i32, 0, {count(shape)});"
            for n in range(ways)
        )
        layers = (
            self._program.derived_dim(str(ways)),
            *(shape or [self._program.derived_dim("1")]),
        )
        stack = vectors.instruction(
            "\n".join(copies), tiles[0].dtype, layers, *tiles, is_in_place=False
        )
        # A product divides exactly here: there are at most 8 ways, and under 2^14 positions.
        scaled = vectors.emit(
            "Mul", I32, vectors.iota(run), vectors.constant(-(-(2**17) // ways), I32)
        )
        point = vectors.emit("ShiftRight", I32, scaled, vectors.constant(17, I32))
        # Position e is in layer e - ways * point.
        step = f"({own[along] if along else 0} - {product(ways, count(shape))})"
        offsets = vectors.offsets(
            (*others, run), others | {run: count(shape)}, vectors.bytes_along(point, step)
        )
        return vectors.gather(stack, offsets)
