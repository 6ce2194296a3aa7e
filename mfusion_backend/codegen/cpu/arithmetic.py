"""The pointwise primitives that take a few instructions, by the kind of their operands."""

import math
from collections.abc import Callable
from functools import partial

import torch

from mfusion_backend.codegen.cpu.conversions import cast
from mfusion_backend.codegen.cpu.emitter import SIGNED_OF_SIZE, Emitter, Vec, like

Rule = Callable[..., Vec]  # takes the emitter, and then the operands


def _instruction(opcode: str) -> Rule:
    return lambda e, a, b: e.binary(opcode, a, b)


def _intrinsic(name: str) -> Rule:
    return lambda e, *operands: e.intrinsic(name, *operands)


def _comparison(predicate: str) -> Rule:
    return lambda e, a, b: e.compare(predicate, a, b)


def _by_sign(signed: Rule, unsigned: Rule) -> Rule:
    return lambda e, a, *rest: (signed if a.dtype.is_signed else unsigned)(e, a, *rest)


def _signbit(e: Emitter, a: Vec) -> Vec:
    return e.compare("slt", e.convert("bitcast", a, SIGNED_OF_SIZE[a.dtype.itemsize]), 0)


def _extremum(name: str, e: Emitter, a: Vec, b: Vec) -> Vec:
    """Eager itself varies in which of two zeros it returns; `clamp` keeps the variable one."""
    if a.literal is not None:
        a, b = b, a
    if e.isa.is_arm and b.literal != 0:
        return e.intrinsic(name, a, b)
    # One x86 instruction, which gives `a` if either is NaN.
    best = e.select(e.compare("ogt" if name == "maximum" else "olt", b, a), b, a)
    if b.literal is not None and not math.isnan(b.literal):
        return best
    return e.select(e.compare("uno", b, b), b, best)


def _fused_multiply_add(e: Emitter, a: Vec, b: Vec, c: Vec) -> Vec:
    if e.isa.has_fma or a.dtype == torch.float64:
        return e.intrinsic("fma", a, b, c)
    # The product is exact in fp64, which is far quicker than libm's emulation.
    a, b, c = (cast(e, x, torch.float64) for x in (a, b, c))
    return cast(e, e.binary("fadd", e.binary("fmul", a, b), c), torch.float32)


def _negate(e: Emitter, a: Vec) -> Vec:
    return e.binary("sub", like(a, 0), a)


def _magnitude(e: Emitter, a: Vec) -> Vec:
    ref = e.function.call(a.type, f"llvm.abs.{a.suffix}", (a.type, a.ref), ("i1", "false"))
    return Vec(ref, a.dtype, a.lanes)


def _shift(opcode: str, e: Emitter, a: Vec, count: Vec) -> Vec:
    """A count that is negative or too large shifts every bit out."""
    last = 8 * a.dtype.itemsize - 1
    if count.literal is not None and 0 <= count.literal <= last:
        return e.binary(opcode, a, count)
    if opcode == "ashr":
        return e.binary(opcode, a, e.intrinsic("umin", count, like(a, last)))
    return e.select(e.compare("ule", count, last), e.binary(opcode, a, count), 0)


def _safe_divisor(e: Emitter, b: Vec) -> Vec:
    """One in the place of 0 and -1, which can trap."""
    if b.literal is not None:
        return like(b, 1) if b.literal in (0, -1) else b
    b = e.unary("freeze", b)
    if not b.dtype.is_signed:
        return e.intrinsic("umax", b, like(b, 1))
    return e.select(e.compare("ugt", e.binary("add", b, 1), 1), b, 1)


def _quotient(e: Emitter, a: Vec, divisor: Vec) -> Vec:
    if divisor.literal is not None or a.dtype.itemsize == 8:
        return e.binary("sdiv" if a.dtype.is_signed else "udiv", a, divisor)
    # No vector unit divides integers. These floats have too many digits to round up to an integer.
    real = torch.float64 if a.dtype.itemsize == 4 else torch.float32
    ratio = e.binary("fdiv", cast(e, a, real), cast(e, divisor, real))
    if a.dtype == torch.uint32:
        return e.convert("fptoui", ratio, a.dtype)
    return cast(e, e.convert("fptosi", ratio, torch.int32), a.dtype)


def _divide(e: Emitter, a: Vec, b: Vec) -> Vec:
    quotient = _quotient(e, a, _safe_divisor(e, b))
    if not a.dtype.is_signed or b.literal not in (None, -1):
        return quotient
    return e.select(e.compare("eq", b, -1), _negate(e, a), quotient)


def _remainder(e: Emitter, a: Vec, b: Vec) -> Vec:
    divisor = _safe_divisor(e, b)
    if divisor.literal is not None or a.dtype.itemsize == 8:
        return e.binary("srem" if a.dtype.is_signed else "urem", a, divisor)
    return e.binary("sub", a, e.binary("mul", _quotient(e, a, divisor), divisor))


def _power(e: Emitter, base: Vec, exponent: Vec) -> Vec:
    if exponent.literal is not None and exponent.literal >= 0:
        result = like(base, 1)
        for digit in f"{int(exponent.literal):b}":
            result = e.binary("mul", result, result)
            if digit == "1":
                result = e.binary("mul", result, base)
        return result
    if not base.dtype.is_signed:
        return _square_and_multiply(e, base, exponent)
    # A negative power truncates to zero, but for bases 1 and -1, where its parity decides.
    negative = e.compare("slt", exponent, 0)
    power = _square_and_multiply(
        e, base, e.select(negative, e.binary("and", exponent, 1), exponent)
    )
    vanishes = e.logic("and", negative, e.compare("ne", _magnitude(e, base), 1))
    return e.select(vanishes, like(base, 0), power)


def _square_and_multiply(e: Emitter, base: Vec, exponent: Vec) -> Vec:
    function = e.function
    exponent = e.unary("freeze", exponent)
    wide = e.convert("zext", exponent, torch.uint64)
    digits = function.call("i64", f"llvm.vector.reduce.or.{wide.suffix}", (wide.type, wide.ref))
    unused = function.call("i64", "llvm.ctlz.i64", ("i64", digits), ("i1", "false"))
    slots = [function.variable(base.type) for _ in range(3)]

    def store(*values: Vec) -> None:
        for slot, value in zip(slots, values, strict=True):
            function.do(f"store {value.typed}, ptr {slot}")

    def load(slot: str) -> Vec:
        return e.emit(f"load {base.type}, ptr {slot}", base.dtype, base.lanes)

    store(like(base, 1), base, exponent)
    with function.loop(unused, 64):
        product, square, rest = map(load, slots)
        odd = e.compare("ne", e.binary("and", rest, 1), 0)
        product = e.select(odd, e.binary("mul", product, square), product)
        store(product, e.binary("mul", square, square), e.binary("lshr", rest, 1))
    return load(slots[0])


REAL_OPCODES = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}

_REAL: dict[str, Rule] = {
    **{name: _instruction(opcode) for name, opcode in REAL_OPCODES.items()},
    **{name: _intrinsic(name) for name in ("floor", "ceil", "trunc", "sqrt", "copysign")},
    "neg": lambda e, a: e.unary("fneg", a),
    "abs": _intrinsic("fabs"),
    "round": _intrinsic("rint"),
    "signbit": _signbit,
    "rsqrt": lambda e, a: e.binary("fdiv", like(a, 1), e.intrinsic("sqrt", a)),
    "maximum": partial(_extremum, "maximum"),
    "minimum": partial(_extremum, "minimum"),
    "eq": _comparison("oeq"),
    "ne": _comparison("une"),
    "lt": _comparison("olt"),
    "le": _comparison("ole"),
    "fma": _fused_multiply_add,
}

_INTEGER: dict[str, Rule] = {
    **{name: _instruction(name) for name in ("add", "sub", "mul", "and", "or", "xor")},
    "neg": _negate,
    "abs": _by_sign(_magnitude, lambda e, a: a),
    "not": lambda e, a: e.binary("xor", a, -1),
    "div": _divide,
    "rem": _remainder,
    "pow": _power,
    "maximum": _by_sign(_intrinsic("smax"), _intrinsic("umax")),
    "minimum": _by_sign(_intrinsic("smin"), _intrinsic("umin")),
    "shl": partial(_shift, "shl"),
    "shr": _by_sign(partial(_shift, "ashr"), partial(_shift, "lshr")),
    "eq": _comparison("eq"),
    "ne": _comparison("ne"),
    "lt": _by_sign(_comparison("slt"), _comparison("ult")),
    "le": _by_sign(_comparison("sle"), _comparison("ule")),
}


def _logic(opcode: str) -> Rule:
    return lambda e, a, b: e.logic(opcode, a, b)


_BOOL: dict[str, Rule] = {
    **{name: _logic(name) for name in ("and", "or", "xor")},
    "not": Emitter.invert,
    "maximum": _logic("or"),
    "minimum": _logic("and"),
    "ne": _logic("xor"),
    "eq": lambda e, a, b: e.invert(e.logic("xor", a, b)),
    "lt": lambda e, a, b: e.logic("and", e.invert(a), b),
    "le": lambda e, a, b: e.logic("or", e.invert(a), b),
}


def rule(name: str, dtype: torch.dtype) -> Rule | None:
    """None for a function that needs an expansion."""
    if name == "where":
        return Emitter.select
    table = _REAL if dtype.is_floating_point else _BOOL if dtype == torch.bool else _INTEGER
    return table.get(name)
