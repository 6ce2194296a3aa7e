"""The shared expansions of math functions, on LLVM vectors, with the C library behind them."""

from dataclasses import dataclass

import torch

from mfusion_backend.codegen.cpu import arithmetic, conversions
from mfusion_backend.codegen.cpu.emitter import Emitter, Vec, constant, register_type
from mfusion_backend.codegen.functions import expand

_CURRENT_ROUNDING = "4"  # _MM_FROUND_CUR_DIRECTION


def evaluate(e: Emitter, name: str, *operands: Vec) -> Vec:
    if not e.isa.has_fma:  # the expansions rely on it
        return _call_libm(e, name, *operands)
    first = operands[0]
    return expand(VectorGenerator(e, first.lanes), name, first.dtype, *operands)


@dataclass(frozen=True)
class VectorGenerator:
    emitter: Emitter
    lanes: int

    def constant(self, value: float, dtype: torch.dtype) -> Vec:
        return constant(value, dtype, self.lanes)

    def apply(self, name: str, *operands: Vec) -> Vec:
        rule = arithmetic.rule(name, operands[-1].dtype)
        assert rule is not None, f"an expansion uses {name}"
        return rule(self.emitter, *operands)

    def cast(self, x: Vec, dtype: torch.dtype) -> Vec:
        return conversions.cast(self.emitter, x, dtype)

    def bitcast(self, x: Vec, dtype: torch.dtype) -> Vec:
        return conversions.bitcast(self.emitter, x, dtype)

    def ldexp(self, x: Vec, exponent: Vec) -> Vec | None:
        e = self.emitter
        if not e.isa.has_avx512 or not e.fills_registers(x):
            return None
        name = f"llvm.x86.avx512.mask.scalef.{'ps' if x.dtype == torch.float32 else 'pd'}.512"

        def scale(a: Vec, b: Vec) -> Vec:
            arguments = [(v.type, v.ref) for v in (a, b, a)]
            every_lane, rounding = (f"i{a.lanes}", "-1"), ("i32", _CURRENT_ROUNDING)
            ref = e.function.call(a.type, name, *arguments, every_lane, rounding)
            return Vec(ref, a.dtype, a.lanes)

        return e.by_register(scale, x, exponent)

    def patch(self, result: Vec, rare: Vec, name: str, *operands: Vec) -> Vec:
        e, function = self.emitter, self.emitter.function
        slot = function.variable(result.type)
        function.do(f"store {result.typed}, ptr {slot}")
        with function.when(e.any(rare), rarely=True):
            # Other lanes keep their result, so that no element depends on its neighbours.
            patched = e.select(rare, _call_libm(e, name, *operands), result)
            function.do(f"store {patched.typed}, ptr {slot}")
        return e.emit(f"load {result.type}, ptr {slot}", result.dtype, result.lanes)


def _call_libm(e: Emitter, name: str, *operands: Vec) -> Vec:
    """A loop over the stack compiles much faster than a call for each lane."""
    function, first = e.function, operands[0]
    element = register_type(first.dtype)
    symbol = ("fmod" if name == "rem" else name) + ("f" if first.dtype == torch.float32 else "")
    slots = [function.variable(first.type) for _ in operands]
    for slot, operand in zip(slots, operands, strict=True):
        function.do(f"store {operand.typed}, ptr {slot}")
    with function.loop(0, first.lanes) as lane:
        places = [function.value(f"getelementptr {element}, ptr {s}, i64 {lane}") for s in slots]
        arguments = [(element, function.value(f"load {element}, ptr {p}")) for p in places]
        function.do(
            f"store {element} {function.call(element, symbol, *arguments)}, ptr {places[0]}"
        )
    return e.emit(f"load {first.type}, ptr {slots[0]}", first.dtype, first.lanes)
