"""Gathers whose lanes turn out to lie close together, as an interpolation's do.

Two dense loads and a shuffle are several times as quick as the gather instruction.
"""

from collections.abc import Callable

import torch

from mfusion_backend.codegen.cpu.context import Routine
from mfusion_backend.codegen.cpu.vectors import Vec, memory_type
from mfusion_backend.schedule.nodes import Buffer


def suits_nearby(routine: Routine, buffer: Buffer, lanes: int) -> bool:
    isa, native = routine.module.isa, routine.native_lanes
    is_whole = lanes >= native and lanes.bit_count() == 1
    has_shuffle = isa.is_x86 and native == (16 if isa.has_avx512 else 8)
    return has_shuffle and is_whole and buffer.dtype in (torch.float32, torch.int32)


def gather_nearby(
    routine: Routine, buffer: Buffer, offsets: Vec, gather: Callable[[Vec], Vec]
) -> Vec:
    """`gather` serves the registers whose `offsets` lie far apart."""
    function, vectors, lanes = routine.function, routine.vectors, routine.native_lanes
    if offsets.lanes > lanes:
        half = offsets.lanes // 2
        parts = (vectors.shuffle(offsets, None, range(n, n + half)) for n in (0, half))
        low, high = (gather_nearby(routine, buffer, part, gather) for part in parts)
        return vectors.shuffle(low, high, range(offsets.lanes))
    first = function.value(f"extractelement {offsets.typed}, i32 0")
    start = routine.most(routine.integer("sub", first, lanes // 2), 0)
    places = vectors.apply("sub", offsets, vectors.splat(str(start), torch.int64, lanes))
    limit = vectors.constant(2 * lanes, torch.uint64, lanes)
    is_apart = vectors.any(vectors.apply("le", limit, vectors.bitcast(places, torch.uint64)))
    is_at_end = routine.is_less(routine.size(buffer.size), routine.integer("add", start, 2 * lanes))
    is_far = function.value(f"or i1 {is_apart}, {is_at_end}")
    result = Vec("", buffer.dtype, lanes)
    slot = function.variable(result.type)
    with function.when(is_far):
        function.do(f"store {gather(offsets).typed}, ptr {slot}")
    with function.when(function.value(f"xor i1 {is_far}, true")):
        element, halves = memory_type(buffer.dtype), []
        for offset in (start, routine.integer("add", start, lanes)):
            place = f"getelementptr {element}, ptr {routine.pointer(buffer)}, i64 {offset}"
            loaded = function.value(f"load <{lanes} x float>, ptr {function.value(place)}, align 1")
            halves.append(Vec(loaded, torch.float32, lanes))
        picked = _permuted(routine, halves, vectors.cast(places, torch.int32))
        function.do(f"store {vectors.bitcast(picked, buffer.dtype).typed}, ptr {slot}")
    return Vec(function.value(f"load {result.type}, ptr {slot}"), buffer.dtype, lanes)


def _permuted(routine: Routine, halves: list[Vec], places: Vec) -> Vec:
    def call(name: str, *operands: Vec) -> Vec:
        arguments = ((x.type, x.ref) for x in operands)
        ref = routine.function.call(halves[0].type, f"llvm.x86.{name}", *arguments)
        return Vec(ref, torch.float32, places.lanes)

    if routine.module.isa.has_avx512:
        return call("avx512.vpermi2var.ps.512", halves[0], places, halves[1])
    vectors = routine.vectors
    is_low = vectors.apply("lt", places, vectors.constant(places.lanes, torch.int32, places.lanes))
    return vectors.apply("where", is_low, *(call("avx2.permps", half, places) for half in halves))
