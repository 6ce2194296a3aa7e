"""The CPU generator's element layer: every primitive on LLVM vectors, with eager's semantics."""

from collections.abc import Sequence

import torch

from mfusion_backend.codegen.cpu import arithmetic, conversions, math_functions
from mfusion_backend.codegen.cpu.emitter import (
    Emitter,
    Vec,
    constant,
    listed,
    memory_type,
    register_type,
)
from mfusion_backend.codegen.cpu.function import Function
from mfusion_backend.codegen.cpu.isa import Isa

__all__ = ["Vec", "Vectors", "listed", "memory_type", "register_type"]


class Vectors:
    """A method may start new basic blocks, so read `function.block` after calling it."""

    def __init__(self, function: Function, isa: Isa, fast: bool) -> None:
        self._emitter = Emitter(function, isa)
        self._fast = fast

    def constant(self, value: float, dtype: torch.dtype, lanes: int) -> Vec:
        return constant(value, dtype, lanes)

    def splat(self, scalar: str, dtype: torch.dtype, lanes: int) -> Vec:
        """`scalar` has the LLVM type `register_type(dtype)`."""
        element = register_type(dtype)
        insert = f"insertelement <1 x {element}> poison, {element} {scalar}, i32 0"
        return self.broadcast(self._emitter.emit(insert, dtype, 1), lanes)

    def broadcast(self, vec: Vec, lanes: int) -> Vec:
        """The first lane of `vec`, in each of `lanes`."""
        if vec.literal is not None:
            return constant(vec.literal, vec.dtype, lanes)
        if vec.dtype == torch.bool and lanes > 1 and self._emitter.isa.has_avx512:
            # For a shuffle, LLVM would fill the mask register a few bits at a time.
            function = self._emitter.function
            first = function.value(f"extractelement {vec.typed}, i32 0")
            bits = function.value(f"sext i1 {first} to i{lanes}")
            return self._emitter.emit(
                f"bitcast i{lanes} {bits} to <{lanes} x i1>", vec.dtype, lanes
            )
        return vec if vec.lanes == lanes == 1 else self.shuffle(vec, None, [0] * lanes)

    def shuffle(self, a: Vec, b: Vec | None, indices: Sequence[int]) -> Vec:
        """Picks from the lanes of `a` followed by those of `b`, which None fills with zeros."""
        return self._emitter.shuffle(a, b, indices)

    def any(self, mask: Vec) -> str:
        return self._emitter.any(mask)

    def apply(self, name: str, *operands: Vec) -> Vec:
        dtype = operands[-1].dtype
        if self._fast and dtype.is_floating_point and name in arithmetic.REAL_OPCODES:
            opcode = f"{arithmetic.REAL_OPCODES[name]} contract reassoc arcp"
            return self._emitter.binary(opcode, *operands)
        if rule := arithmetic.rule(name, dtype):
            return rule(self._emitter, *operands)
        return math_functions.evaluate(self._emitter, name, *operands)

    def cast(self, vec: Vec, dtype: torch.dtype, *, quiet_payload: bool = False) -> Vec:
        """`quiet_payload` promises that the low 16 bits of any NaN in `vec` are zero."""
        return conversions.cast(self._emitter, vec, dtype, quiet_payload)

    def bitcast(self, vec: Vec, dtype: torch.dtype) -> Vec:
        return conversions.bitcast(self._emitter, vec, dtype)

    def from_memory(self, ref: str, dtype: torch.dtype, lanes: int) -> Vec:
        """`ref` is a `<lanes x memory_type(dtype)>`."""
        return conversions.from_memory(self._emitter, ref, dtype, lanes)

    def to_memory(self, vec: Vec) -> str:
        return conversions.to_memory(self._emitter, vec)

    def fold(self, combine: str, vec: Vec) -> Vec:
        """Combines the upper half of the lanes with the lower half until one lane is left."""
        rule = arithmetic.rule(combine, vec.dtype)
        assert rule is not None, f"{combine} does not take {vec.dtype}"
        left_over = []
        while vec.lanes > 1:
            half = vec.lanes // 2
            if vec.lanes % 2:
                left_over.append(self.shuffle(vec, None, [vec.lanes - 1]))
            low, high = (self.shuffle(vec, None, range(at, at + half)) for at in (0, half))
            vec = rule(self._emitter, low, high)
        for lane in left_over:
            vec = rule(self._emitter, vec, lane)
        return vec
