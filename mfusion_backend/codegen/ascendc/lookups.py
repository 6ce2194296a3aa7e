"""Loads at addresses that the vector unit computes along a row: gathers, reshapes, reflections.

The vector unit finds the span that holds each row's elements. A span of up to a block for each
element takes one copy, and a wider one a copy for each element. A `Gather` then picks them out.
"""

import functools

from mfusion_backend.codegen.ascendc.access import Access, Copies
from mfusion_backend.codegen.ascendc.arithmetic import Arithmetic
from mfusion_backend.codegen.ascendc.machine import F32, I32, MASK
from mfusion_backend.codegen.ascendc.parameters import stored_type
from mfusion_backend.codegen.ascendc.program import (
    BLOCK_BYTES,
    Dim,
    Instruction,
    Shape,
    Tile,
    product,
    strides,
)
from mfusion_backend.codegen.ascendc.vectors import Vectors, on_scalar_unit


class Lookups:
    def __init__(self, vectors: Vectors, arithmetic: Arithmetic) -> None:
        self._vectors = vectors
        self._arithmetic = arithmetic

    def load(self, access: Access, shape: Shape, start: list[str], size: str) -> list[Tile]:
        """The words of an access with no guard, which looks up along the last of `shape`."""
        vectors, last, dtype = self._vectors, shape[-1], stored_type(access.dtype)
        slot = BLOCK_BYTES // dtype.itemsize
        room = vectors.program.derived_dim(product(last.size, slot))
        room.alignment = max(room.alignment, slot)
        others = sorted(shape[:-1], key=lambda dim: dim not in access.looked_up)
        raw = (*others, room)

        offsets = self._offsets(access, last)
        low, length = self._span(offsets, access.words, room)
        copies = Copies(access, raw)
        at = copies.element(low.shape)
        found = "$0", copies.element(offsets.shape), f"$1.GetValue({at})", f"$2.GetValue({at})"
        call = copies.call("CopyLookedUp($out", start, last.size, size, str(access.words), *found)
        text = on_scalar_unit(copies.around(call))
        source = vectors.program.add(
            Instruction(text, Tile(dtype, raw), (offsets, low, length), "load")
        )

        in_span = vectors.emit("Sub", I32, offsets, low)
        in_slot = vectors.emit("Mul", I32, vectors.iota(last), vectors.constant(slot, I32))
        is_wide = vectors.emit("EQ", MASK, length, vectors.constant(0, I32))
        picked = vectors.emit("Select", I32, is_wide, in_slot, in_span)
        along = vectors.bytes_along(vectors.without_padding(picked), "1")
        places = vectors.offsets(shape, {dim: strides(raw)[dim] for dim in others}, along)
        return self._gather(access, source, places)

    def _offsets(self, access: Access, last: Dim) -> Tile:
        vectors = self._vectors
        terms = [(word, step) for (word,), step in access.lookups]
        if last in access.steps:
            terms.append((vectors.iota(last), access.steps[last].text))
        scaled = (
            x if step == "1" else vectors.emit("Mul", I32, x, vectors.integer(step))
            for x, step in terms
        )
        return functools.reduce(functools.partial(vectors.emit, "Add", I32), scaled)

    def _span(self, offsets: Tile, words: int, room: Dim) -> tuple[Tile, Tile]:
        """Each row's first offset and its length, or 0 for a length that has no room."""
        vectors, last = self._vectors, offsets.shape[-1]
        # Only floats reduce along a row. Rounding outwards keeps every offset inside.
        low = vectors.reduce("Min", vectors.emit("CAST_FLOOR", F32, offsets), last)
        high = vectors.reduce("Max", vectors.emit("CAST_CEIL", F32, offsets), last)
        reach = vectors.emit("Sub", F32, high, low)
        length = vectors.emit("Add", F32, reach, vectors.constant(words, F32))
        fits = vectors.emit("LE", MASK, length, vectors.scalar(f"float({room.size})", F32))
        length = vectors.emit("Select", F32, fits, length, vectors.constant(0, F32))
        return vectors.emit("CAST_RINT", I32, low), vectors.emit("CAST_RINT", I32, length)

    def _gather(self, access: Access, source: Tile, places: Tile) -> list[Tile]:
        vectors, widen = self._vectors, self._arithmetic.widen
        if access.dtype.itemsize == 2:  # most of the source is not wanted, so it is not widened
            halved = vectors.emit("ShiftRight", I32, places, vectors.constant(1, I32))
            return [widen(vectors.gather(source, halved), access.dtype)]
        if access.dtype.itemsize == 1:  # Gather takes no bytes
            source = widen(source, access.dtype)
        return [vectors.gather(source, places, str(word)) for word in range(access.words)]
