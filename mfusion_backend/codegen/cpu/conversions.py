"""Casts between dtypes, and between a value's forms in registers and in memory."""

import math

import torch

from mfusion_backend.codegen.cpu.emitter import Emitter, Vec, constant, like
from mfusion_backend.ir.graph import HALF_TYPES


def cast(e: Emitter, x: Vec, dtype: torch.dtype, quiet_payload: bool = False) -> Vec:
    if x.dtype == dtype:
        return x
    if x.dtype in HALF_TYPES:
        return cast(e, Vec(x.ref, torch.float32, x.lanes, x.literal), dtype)
    if dtype == torch.bool:
        return e.compare("une" if x.dtype.is_floating_point else "ne", x, 0)
    if x.dtype == torch.bool:
        return e.select(x, constant(1, dtype, x.lanes), 0)
    if dtype in HALF_TYPES:
        # Eager goes through fp32 too, and so rounds twice.
        single = cast(e, x, torch.float32)
        if dtype == torch.float16:
            return _from_fp16_bits(e, _to_fp16_bits(e, single))
        return _round_to_bf16(e, single, quiet_payload or not x.dtype.is_floating_point)
    if x.dtype.is_floating_point and dtype.is_floating_point:
        return e.convert("fpext" if dtype == torch.float64 else "fptrunc", x, dtype)
    if x.dtype.is_floating_point:
        return _to_integer(e, x, dtype)
    if dtype.is_floating_point:
        return e.convert("sitofp" if x.dtype.is_signed else "uitofp", x, dtype)
    if dtype.itemsize < x.dtype.itemsize:
        return e.convert("trunc", x, dtype)
    return e.convert("sext" if x.dtype.is_signed else "zext", x, dtype)


def bitcast(e: Emitter, x: Vec, dtype: torch.dtype) -> Vec:
    if x.dtype == dtype:
        return x
    if x.dtype in HALF_TYPES or dtype in HALF_TYPES:
        return from_memory(e, to_memory(e, x), dtype, x.lanes)
    return e.convert("bitcast", x, dtype)


def from_memory(e: Emitter, ref: str, dtype: torch.dtype, lanes: int) -> Vec:
    if dtype == torch.bool:
        return e.compare("ne", Vec(ref, torch.uint8, lanes), 0)
    if dtype == torch.float16:
        return _from_fp16_bits(e, Vec(ref, torch.uint16, lanes))
    if dtype == torch.bfloat16 and e.isa.shuffles_words_quickly and lanes % 32 == 0:
        picks = [k // 2 if k % 2 else lanes for k in range(2 * lanes)]
        words = e.shuffle(Vec(ref, torch.uint16, lanes), None, picks)
        return e.emit(f"bitcast {words.typed} to <{lanes} x float>", dtype, lanes)
    if dtype == torch.bfloat16:
        bits = e.convert("zext", Vec(ref, torch.uint16, lanes), torch.int32)
        return e.convert("bitcast", e.binary("shl", bits, 16), dtype)
    return Vec(ref, dtype, lanes)


def to_memory(e: Emitter, x: Vec) -> str:
    if x.dtype == torch.bool:
        return e.convert("zext", x, torch.uint8).ref
    if x.dtype == torch.float16:
        return _to_fp16_bits(e, x.viewed(torch.float32)).ref
    if x.dtype == torch.bfloat16 and e.isa.has_avx512 and x.lanes % 32 == 0:
        # One shuffle takes the upper halves of two registers.
        words = e.emit(f"bitcast {x.typed} to <{2 * x.lanes} x i16>", torch.uint16, 2 * x.lanes)
        return e.shuffle(words, None, range(1, words.lanes, 2)).ref
    if x.dtype == torch.bfloat16:
        bits = e.convert("bitcast", x, torch.int32)
        return e.convert("trunc", e.binary("lshr", bits, 16), torch.uint16).ref
    return x.ref


def _to_integer(e: Emitter, x: Vec, dtype: torch.dtype) -> Vec:
    """C leaves a value out of range undefined; this follows the instructions that eager runs."""
    if dtype == torch.uint64:
        if not e.isa.is_x86:
            return _saturate(e, "fptoui", x, dtype)
        large = e.compare("oge", x, 2.0**63)
        low = _to_integer(e, e.select(large, e.binary("fsub", x, 2.0**63), x), torch.int64)
        return e.select(large, e.binary("xor", low, 1 << 63), low).viewed(dtype)
    # Eager takes uint8 through int64. The low byte of an fp32 beyond int32 is zero either way.
    as_int64 = dtype == torch.uint8 and (x.dtype == torch.float64 or not e.isa.is_x86)
    wide = torch.int64 if as_int64 or dtype in (torch.int64, torch.uint32) else torch.int32
    if not e.isa.is_x86:
        return cast(e, _saturate(e, "fptosi", x, wide), dtype)
    lowest = torch.iinfo(wide).min
    fits = e.compare("olt", e.intrinsic("fabs", x), -lowest)
    return cast(e, e.convert("fptosi", e.select(fits, x, lowest), wide), dtype)


def _saturate(e: Emitter, opcode: str, x: Vec, dtype: torch.dtype) -> Vec:
    result = Vec("", dtype, x.lanes)
    name = f"llvm.{opcode}.sat.{result.suffix}.{x.suffix}"
    return Vec(e.function.call(result.type, name, (x.type, x.ref)), dtype, x.lanes)


def _round_to_bf16(e: Emitter, x: Vec, quiet_payload: bool) -> Vec:
    if not quiet_payload:
        # Rounding could carry a NaN's payload into its sign, or clear it to an infinity.
        x = e.select(e.compare("ord", x, x), x, math.nan)
    bits = e.convert("bitcast", x, torch.int32)
    # The two differ only for a tie, and then the lower one's last bit picks the even neighbour.
    # This takes no shift, for which processors have fewer units, and AVX-512 merges the logic.
    ties_up, ties_down = e.binary("add", bits, 0x8000), e.binary("add", bits, 0x7FFF)
    rounded = e.binary("and", ties_up, e.binary("or", ties_down, ~0x10000))
    return e.convert("bitcast", e.binary("and", rounded, 0xFFFF0000), torch.bfloat16)


def _to_fp16_bits(e: Emitter, x: Vec) -> Vec:
    if e.isa.has_f16c:
        halves = f"<{x.lanes} x half>"
        narrow = e.function.value(f"fptrunc {x.typed} to {halves}")
        return e.emit(f"bitcast {halves} {narrow} to <{x.lanes} x i16>", torch.uint16, x.lanes)
    size = e.intrinsic("fabs", x)
    bits = e.convert("bitcast", size, torch.int32)
    odd = e.binary("and", e.binary("lshr", bits, 13), 1)
    rebiased = e.binary("add", bits, 0xFFF - ((127 - 15) << 23))
    normal = e.intrinsic(
        "smin", e.binary("lshr", e.binary("add", rebiased, odd), 13), like(bits, 0x7C00)
    )
    # The spacing of floats above one half is that of fp16's subnormals, so the sum rounds to them.
    subnormal = e.convert("bitcast", e.binary("fadd", size, 0.5), torch.int32)
    result = e.select(e.compare("olt", size, 2.0**-14), subnormal, normal)
    result = e.select(e.compare("ord", x, x), result, 0x7E00)
    sign = e.binary("and", e.binary("lshr", e.convert("bitcast", x, torch.int32), 16), 0x8000)
    return e.convert("trunc", e.binary("or", result, sign), torch.uint16)


def _from_fp16_bits(e: Emitter, bits: Vec) -> Vec:
    if e.isa.has_f16c:
        halves = f"<{bits.lanes} x half>"
        narrow = e.function.value(f"bitcast {bits.typed} to {halves}")
        widen = f"fpext {halves} {narrow} to <{bits.lanes} x float>"
        return e.emit(widen, torch.float16, bits.lanes)
    wide = e.convert("zext", bits, torch.int32)
    size = e.binary("and", wide, 0x7FFF)
    shifted = e.binary("shl", size, 13)
    normal = e.binary("add", shifted, (127 - 15) << 23)
    special = e.binary("or", shifted, 0x7F800000)
    subnormal = e.binary("fmul", e.convert("sitofp", size, torch.float32), 2.0**-24)
    result = e.select(e.compare("slt", size, 0x7C00), normal, special)
    small = e.compare("slt", size, 0x400)
    result = e.select(small, e.convert("bitcast", subnormal, torch.int32), result)
    sign = e.binary("shl", e.binary("and", wide, 0x8000), 16)
    return e.convert("bitcast", e.binary("or", result, sign), torch.float16)
