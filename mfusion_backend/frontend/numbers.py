"""Python numbers as eager converts them to a dtype."""

import math
import struct

import torch

Constant = bool | int | float


def convert(number: Constant, dtype: torch.dtype) -> Constant:
    """What a C cast gives: floats round to nearest, integers wrap."""
    if dtype == torch.bool:
        return bool(number)
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        return (int(number) - limits.min) % (1 << limits.bits) + limits.min
    if dtype == torch.float64 or not math.isfinite(number):
        return float(number)
    single = _round_to("f", number)  # the half types are rounded twice, by way of fp32
    if dtype == torch.float16:
        return _round_to("e", single)
    if dtype == torch.bfloat16:
        (bits,) = struct.unpack("<I", struct.pack("<f", single))
        bits = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000
        return float(struct.unpack("<f", struct.pack("<I", bits))[0])
    return single


def _round_to(code: str, number: Constant) -> float:
    try:
        return float(struct.unpack(f"<{code}", struct.pack(f"<{code}", float(number)))[0])
    except OverflowError:
        return math.copysign(math.inf, number)


def overflows(number: Constant, dtype: torch.dtype) -> bool:
    """Whether ops that check their scalar, such as `fill` and `clamp`, may refuse `number`."""
    if dtype == torch.bool:
        return False
    if dtype.is_floating_point:
        return math.isfinite(number) and abs(number) > torch.finfo(dtype).max
    limits = torch.iinfo(dtype)
    return not limits.min <= number <= limits.max
