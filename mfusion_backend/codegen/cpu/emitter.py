"""Vector values, and single LLVM instructions on them."""

import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from mfusion_backend.codegen.cpu.function import Function
from mfusion_backend.codegen.cpu.isa import Isa
from mfusion_backend.ir.graph import DTYPES, HALF_TYPES

SIGNED_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

_REGISTER_TYPES = {
    **{dtype: f"i{8 * dtype.itemsize}" for dtype in DTYPES},
    **dict.fromkeys((*HALF_TYPES, torch.float32), "float"),
    torch.float64: "double",
    torch.bool: "i1",
}


def register_type(dtype: torch.dtype) -> str:
    """bf16 and fp16 are held as floats whose values the narrow type represents exactly."""
    return _REGISTER_TYPES[dtype]


def memory_type(dtype: torch.dtype) -> str:
    narrow = dtype == torch.bool or dtype in HALF_TYPES
    return f"i{8 * dtype.itemsize}" if narrow else _REGISTER_TYPES[dtype]


@dataclass(frozen=True, slots=True)
class Vec:
    ref: str
    dtype: torch.dtype
    lanes: int
    literal: float | None = field(default=None, compare=False)  # of every lane, if it is known

    @property
    def type(self) -> str:
        return f"<{self.lanes} x {_REGISTER_TYPES[self.dtype]}>"

    @property
    def typed(self) -> str:
        return f"{self.type} {self.ref}"

    @property
    def suffix(self) -> str:
        """The type as it appears in the name of an intrinsic."""
        element = _REGISTER_TYPES[self.dtype]
        return f"v{self.lanes}" + {"float": "f32", "double": "f64"}.get(element, element)

    def viewed(self, dtype: torch.dtype) -> "Vec":
        """The same register, as another dtype with the same LLVM type."""
        return Vec(self.ref, dtype, self.lanes)


def _packed(value: float, code: str) -> bytes:
    try:
        return struct.pack(code, value)
    except OverflowError:
        return struct.pack(code, math.copysign(math.inf, value))


def _nearest(value: float, dtype: torch.dtype) -> float:
    if math.isnan(value):
        return math.nan
    if dtype == torch.float64:
        return value
    single = _packed(value, "<f")
    if dtype == torch.bfloat16:
        (bits,) = struct.unpack("<I", single)
        single = struct.pack("<I", (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000)
    (value,) = struct.unpack("<f", single)
    if dtype == torch.float16:
        (value,) = struct.unpack("<e", _packed(value, "<e"))
    return float(value)


def constant(value: float, dtype: torch.dtype, lanes: int) -> Vec:
    """Floats round to `dtype`, and integers wrap."""
    if dtype.is_floating_point:
        value = _nearest(float(value), dtype)
        text = f"0x{struct.pack('>d', value).hex()}"
    elif dtype == torch.bool:
        value = bool(value)
        text = str(int(value))
    else:
        span = 1 << 8 * dtype.itemsize
        lowest = -span // 2 if dtype.is_signed else 0
        value = (int(value) - lowest) % span + lowest
        text = str(value)
    return Vec(f"splat ({_REGISTER_TYPES[dtype]} {text})", dtype, lanes, value)


def listed(values: Sequence[int], dtype: torch.dtype) -> Vec:
    """A constant of an integer or bool dtype, with a value for each lane."""
    items = (f"{_REGISTER_TYPES[dtype]} {constant(value, dtype, 1).literal:d}" for value in values)
    return Vec(f"<{', '.join(items)}>", dtype, len(values))


class Emitter:
    """A number in the place of an operand stands for a constant like the other operand."""

    def __init__(self, function: Function, isa: Isa) -> None:
        self.function = function
        self.isa = isa
        self._wide_masks: set[str] = set()  # those that LLVM keeps in more than one register

    def emit(self, instruction: str, dtype: torch.dtype, lanes: int) -> Vec:
        return Vec(self.function.value(instruction), dtype, lanes)

    def unary(self, opcode: str, a: Vec) -> Vec:
        return self.emit(f"{opcode} {a.typed}", a.dtype, a.lanes)

    def binary(self, opcode: str, a: Vec, b: Vec | float) -> Vec:
        return self.emit(f"{opcode} {a.typed}, {like(a, b).ref}", a.dtype, a.lanes)

    def compare(self, predicate: str, a: Vec, b: Vec | float) -> Vec:
        opcode = "fcmp" if a.dtype.is_floating_point else "icmp"
        mask = self.emit(f"{opcode} {predicate} {a.typed}, {like(a, b).ref}", torch.bool, a.lanes)
        in_vectors = self.isa.is_x86 and not self.isa.has_avx512
        if in_vectors and a.dtype.itemsize >= 4 and 4 * a.lanes > self.isa.vector_bytes:
            self._wide_masks.add(mask.ref)
        return mask

    def invert(self, mask: Vec) -> Vec:
        inverse = self.binary("xor", mask, True)
        if mask.ref in self._wide_masks:
            self._wide_masks.add(inverse.ref)
        return inverse

    def logic(self, opcode: str, a: Vec, b: Vec) -> Vec:
        """`and`, `or` or `xor` of two masks."""
        if self._wide_masks.isdisjoint((a.ref, b.ref)):
            return self.binary(opcode, a, b)
        # LLVM packs wide masks into bytes for logic, and unpacks them for the next select. Written
        # as a select, the logic becomes one instruction a register.
        wide = self.convert("sext", b, torch.int32)
        if opcode == "and":
            combined = self.select(a, wide, 0)
        else:
            chosen = like(wide, -1) if opcode == "or" else self.binary("xor", wide, -1)
            combined = self.select(a, chosen, wide)
        return self.compare("slt", combined, 0)

    def select(self, mask: Vec, a: Vec, b: Vec | float) -> Vec:
        return self.emit(f"select {mask.typed}, {a.typed}, {like(a, b).typed}", a.dtype, a.lanes)

    def convert(self, opcode: str, a: Vec, dtype: torch.dtype) -> Vec:
        target = f"<{a.lanes} x {_REGISTER_TYPES[dtype]}>"
        if target == a.type:
            return a.viewed(dtype)
        return self.emit(f"{opcode} {a.typed} to {target}", dtype, a.lanes)

    def intrinsic(self, name: str, *operands: Vec) -> Vec:
        a = operands[0]
        arguments = [(x.type, x.ref) for x in operands]
        ref = self.function.call(a.type, f"llvm.{name}.{a.suffix}", *arguments)
        return Vec(ref, a.dtype, a.lanes)

    def shuffle(self, a: Vec, b: Vec | None, indices: Sequence[int]) -> Vec:
        second = "zeroinitializer" if b is None else b.ref
        order = f"<{len(indices)} x i32> <{', '.join(f'i32 {i}' for i in indices)}>"
        instruction = f"shufflevector {a.typed}, {a.type} {second}, {order}"
        return self.emit(instruction, a.dtype, len(indices))

    def fills_registers(self, a: Vec) -> bool:
        """Whether `a`, of a dtype held at its own size, is exactly 1, 2, 4 or more registers."""
        return a.lanes.bit_count() == 1 and a.lanes * a.dtype.itemsize >= self.isa.vector_bytes

    def by_register(self, instruction: Callable[..., Vec], *operands: Vec) -> Vec:
        """Applies a target's own intrinsic, which LLVM cannot split, to a register at a time."""
        lanes = operands[0].lanes
        if lanes * operands[0].dtype.itemsize == self.isa.vector_bytes:
            return instruction(*operands)
        low, high = (
            self.by_register(instruction, *(self.shuffle(x, None, half) for x in operands))
            for half in (range(lanes // 2), range(lanes // 2, lanes))
        )
        return self.shuffle(low, high, range(lanes))

    def any(self, mask: Vec) -> str:
        return self.function.call(
            "i1", f"llvm.vector.reduce.or.{mask.suffix}", (mask.type, mask.ref)
        )


def like(model: Vec, value: Vec | float) -> Vec:
    return value if isinstance(value, Vec) else constant(value, model.dtype, model.lanes)
