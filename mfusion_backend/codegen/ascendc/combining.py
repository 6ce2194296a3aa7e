"""Reductions and scans within a tile, and the accumulators that carry them from tile to tile."""

from collections.abc import Callable, Iterable

import torch

from mfusion_backend.codegen.ascendc.arithmetic import Arithmetic, Number
from mfusion_backend.codegen.ascendc.machine import F32, I32, MASK
from mfusion_backend.codegen.ascendc.program import LANES, Dim, Scope, Shape, Tile, product, strides
from mfusion_backend.codegen.ascendc.vectors import Vectors
from mfusion_backend.ir.primitives import identity

_INSTRUCTIONS = {"add": "Add", "mul": "Mul", "maximum": "Max", "minimum": "Min"}


class Accumulator:
    def __init__(
        self, vectors: Vectors, arithmetic: Arithmetic, start: Number, shape: Shape
    ) -> None:
        self._vectors = vectors
        self._arithmetic = arithmetic
        self._dtype = start.dtype
        self._variables = [vectors.variable(word, shape) for word in arithmetic.words(start)]

    def read(self) -> Number:
        words = list(map(self._vectors.program.read, self._variables))
        return self._arithmetic.from_words(words, self._dtype)

    def assign(self, value: Number) -> None:
        """Takes effect at the end of the current scope."""
        for variable, word in zip(self._variables, self._arithmetic.words(value), strict=True):
            self._vectors.program.assign(variable, self._vectors.expand(word, variable.shape))


class Combining:
    def __init__(self, vectors: Vectors, arithmetic: Arithmetic) -> None:
        self._vectors = vectors
        self._arithmetic = arithmetic

    def accumulator(self, combine: str, dtype: torch.dtype, shape: Shape) -> Accumulator:
        start = self._arithmetic.constant(identity(combine, dtype), dtype)
        return Accumulator(self._vectors, self._arithmetic, start, shape)

    def _mapped(self, x: Number, function: Callable[[Tile], Tile]) -> Number:
        return self._arithmetic.from_words(list(map(function, self._arithmetic.words(x))), x.dtype)

    def _shape(self, x: Number) -> Shape:
        shape: Shape = self._arithmetic.words(x)[0].shape
        return shape

    def _spanning(self, x: Number, dims: Iterable[Dim]) -> Number:
        own = (dim for word in self._arithmetic.words(x) for dim in word.shape)
        shape = self._vectors.shape_of([*own, *dims])
        return self._mapped(x, lambda word: self._vectors.expand(word, shape))

    def _widened(self, x: Number) -> Number:
        return self._arithmetic.cast(x, F32 if x.dtype == torch.bool else I32)

    def reduce(self, combine: str, x: Number, dims: Shape) -> Number:
        """Outer dimensions go first, because whole rows combine at full speed."""
        arithmetic, dtype = self._arithmetic, x.dtype
        if dtype.itemsize < 4:
            return arithmetic.cast(self.reduce(combine, self._widened(x), dims), dtype)
        x = self._spanning(x, dims)
        for dim in dims:
            rank = len(self._shape(x))
            if dtype != torch.int64:
                (word,) = arithmetic.words(x)
                word = self._vectors.reduce(_INSTRUCTIONS[combine], word, dim)
                x, dim = arithmetic.from_words([word], dtype), (word.shape or (dim,))[-1]
            if len(self._shape(x)) == rank:  # no instruction finishes this one
                x = self._last(self._scan(combine, x, dim, dim.size), dim)
        return x

    def last(self, x: Number, dim: Dim) -> Number:
        return self._last(self._spanning(x, [dim]), dim)

    def _last(self, x: Number, dim: Dim) -> Number:
        own = strides(self._shape(x))
        start = product(f"({dim.size} - 1)", own.pop(dim))
        offsets = self._vectors.offsets(tuple(own), own)
        return self._mapped(x, lambda word: self._vectors.gather(word, offsets, start))

    def scan(self, combine: str, x: Number, dim: Dim) -> Number:
        arithmetic, dtype = self._arithmetic, x.dtype
        if dtype.itemsize < 4:
            return arithmetic.cast(self.scan(combine, self._widened(x), dim), dtype)
        x = self._spanning(x, [dim])
        if dtype == torch.int64:
            return self._scan(combine, x, dim, dim.size)
        if dim is self._shape(x)[-1]:
            x = self._scan(combine, x, dim, f"Least({dim.size}, {LANES})")
        name = _INSTRUCTIONS[combine]
        return self._mapped(x, lambda word: self._vectors.scan_blocks(name, word, dim))

    def _scan(self, combine: str, x: Number, dim: Dim, limit: str) -> Number:
        """Each round doubles the reach of every element, up to `limit` (Hillis and Steele)."""
        vectors, arithmetic, shape = self._vectors, self._arithmetic, self._shape(x)
        scanned = Accumulator(vectors, arithmetic, x, shape)
        own, reach = strides(shape), vectors.program.fresh("reach")
        header = f"for (int32_t {reach} = 1; {reach} < {limit}; {reach} *= 2)"
        with vectors.program.inside(Scope(header), reach):
            back = vectors.emit("Add", I32, vectors.iota(dim), vectors.integer(f"-{reach}"))
            source = vectors.emit("Max", I32, back, vectors.constant(0, I32))
            along = vectors.bytes_along(source, own.pop(dim))
            offsets, current = vectors.offsets(shape, own, along), scanned.read()
            earlier = self._mapped(current, lambda word: vectors.gather(word, offsets))
            has_earlier = arithmetic.from_mask(vectors.emit("EQ", MASK, source, back))
            combined = arithmetic.apply(combine, earlier, current)
            scanned.assign(arithmetic.apply("where", has_earlier, combined, current))
        return scanned.read()
