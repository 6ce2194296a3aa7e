"""A `Machine` that computes at once in NumPy, with the hardware's quirks, and counts its work."""

from dataclasses import dataclass

import numpy as np
import torch

from mfusion_backend.codegen.ascendc.arithmetic import Arithmetic
from mfusion_backend.codegen.ascendc.machine import F32, I32, INSTRUCTIONS, MASK

_EXACT = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Max": np.maximum,
    "Min": np.minimum,
    "Abs": np.abs,
    "Sqrt": np.sqrt,
    "And": np.bitwise_and,
    "Or": np.bitwise_or,
    "Not": np.invert,
    "ShiftLeft": np.left_shift,
    "ShiftRight": np.right_shift,
    "ShiftRightLogical": lambda x, n: (x.view(np.uint32) >> n.view(np.uint32)).view(np.int32),
    "LT": np.less,
    "LE": np.less_equal,
    "EQ": np.equal,
    "Select": np.where,
}
_INEXACT = {"Exp": np.exp, "Ln": np.log}
_ROUNDINGS = {
    "CAST_NONE": torch.round,
    "CAST_RINT": torch.round,
    "CAST_FLOOR": torch.floor,
    "CAST_CEIL": torch.ceil,
    "CAST_TRUNC": torch.trunc,
}


@dataclass(frozen=True, eq=False)
class Value:
    data: torch.Tensor
    name: str = ""
    operands: tuple = ()
    number: float | None = None

    @property
    def dtype(self):
        return self.data.dtype


def _cast(mode, x, dtype):
    if x.dtype == dtype:
        return _ROUNDINGS[mode](x) + 0.0
    if dtype.is_floating_point:
        assert mode in ("CAST_NONE", "CAST_RINT")
        return x.to(dtype)
    limits = torch.iinfo(dtype)
    return _ROUNDINGS[mode](x.double()).nan_to_num(0).clamp(limits.min, limits.max).to(dtype)


class NumpyMachine:
    """With `coarse`, Exp and Ln give either neighbour of the true result: an error up to 1 ulp."""

    def __init__(self, coarse=False):
        self.coarse = coarse
        self.known = {}

    def constant(self, value, dtype):
        assert dtype in (F32, I32, MASK)
        data = torch.tensor([value], dtype=dtype)
        return self.known.setdefault((repr(value), dtype), Value(data, number=value))

    def emit(self, name, dtype, *operands):
        assert (*(x.dtype for x in operands), dtype) in INSTRUCTIONS[name], name
        assert not name.startswith("Shift") or operands[1].number in range(32)
        key = name, dtype, operands
        if key not in self.known:
            with np.errstate(all="ignore"):
                data = self.compute(name, dtype, *(x.data for x in operands))
            assert data.dtype == dtype
            self.known[key] = Value(data, name, operands)
        return self.known[key]

    def compute(self, name, dtype, *operands):
        if name == "Reinterpret":
            return operands[0].view(dtype)
        if name in _ROUNDINGS:
            return _cast(name, *operands, dtype)
        arrays = [x.numpy() for x in operands]
        if name in _EXACT:
            return torch.from_numpy(_EXACT[name](*arrays))
        precise = _INEXACT[name](arrays[0].astype(np.float64))
        if self.coarse:
            noise = np.random.default_rng(0).uniform(-0.49, 0.49, precise.shape)
            spacing = np.spacing(np.nextafter(abs(precise).astype(np.float32), np.float32(0)))
            precise += np.where((abs(precise) < 1e38) & (precise != 0), noise * spacing, 0)
        return torch.from_numpy(precise.astype(np.float32))

    def patch(self, result, rare, compute):
        assert rare.dtype == MASK
        if not rare.data.any():
            return Value(result.data, "patch", (result, rare))
        slow = compute()
        return Value(torch.where(rare.data, slow.data, result.data), "patch", (result, rare, slow))


def load(arithmetic, x):
    """A Python number with its dtype, as a pair, becomes a constant."""
    if isinstance(x, tuple):
        return arithmetic.constant(*x)
    if x.dtype == torch.int64:
        return arithmetic.from_words((Value(x.to(I32)), Value((x >> 32).to(I32))), x.dtype)
    raw = Value(x.view(torch.uint8) if x.dtype == torch.bool else x)
    return arithmetic.from_words((arithmetic.widen(raw, x.dtype),), x.dtype)


def _trace(function, operands, coarse=False):
    arithmetic = Arithmetic(NumpyMachine(coarse))
    result = function(arithmetic, *(load(arithmetic, x) for x in operands))
    words = arithmetic.words(result)
    if result.dtype == torch.int64:
        return result.dtype, words
    return result.dtype, [arithmetic.narrow(*words, result.dtype)]


def run(function, *operands, coarse=False):
    """`function` takes an `Arithmetic` and a number for each operand."""
    dtype, values = _trace(function, operands, coarse)
    parts = [x.data for x in values]
    if dtype == torch.int64:
        parts = [(parts[1].long() << 32) | (parts[0].long() & 0xFFFFFFFF)]
    size = max(1 if isinstance(x, tuple) else len(x) for x in operands)
    return parts[0].view(dtype).expand(size)


def instructions(function, *operands):
    """The names of those that lead from memory to memory. Reinterpreting is free."""
    pending, used = list(_trace(function, operands)[1]), set()
    while pending:
        value = pending.pop()
        if value not in used:
            used.add(value)
            pending += value.operands
    return sorted(x.name for x in used if x.name not in ("", "Reinterpret"))
