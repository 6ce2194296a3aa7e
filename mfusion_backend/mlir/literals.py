"""The data of `torch.vtensor.literal`."""

import math
import re

import numpy as np
import torch

from mfusion_backend.mlir.dialect import Operation, ir

_ALIGNMENT_BYTES = 4  # a resource starts with its alignment


def repeated_number(literal: Operation) -> bool | int | float | None:
    data = literal.attributes["value"]
    if not (isinstance(data, ir.DenseElementsAttr) and data.is_splat):
        return None
    number = getattr(data.get_splat_value(), "value", None)
    return number if isinstance(number, int | float) else None


def data_of(literal: Operation, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor | None:
    """None if the text leaves it out, or holds it in a form that the bindings cannot read."""
    data = literal.attributes["value"]
    if 0 in shape:
        return torch.empty(shape, dtype=dtype)
    is_dense = isinstance(data, ir.DenseElementsAttr)
    if is_dense and dtype != torch.bfloat16 and not dtype.is_complex:
        return torch.from_numpy(np.array(data)).to(dtype).reshape(shape)
    # The bindings give these as text alone. An op with no parent prints with its resource.
    text = literal.clone(False).get_asm(assume_verified=True)
    if found := re.search(r'"0x([0-9A-F]*)"', text):
        content = bytearray.fromhex(found[1])[0 if is_dense else _ALIGNMENT_BYTES :]
        fits = len(content) == math.prod(shape) * dtype.itemsize
        return torch.frombuffer(content, dtype=dtype).reshape(shape) if fits else None
    if not is_dense or dtype.is_complex:
        return None
    numbers = re.findall(r"[^\s,\[\]]+", str(data).removeprefix("dense<").partition(">")[0])
    return torch.tensor(list(map(_bfloat16, numbers)), dtype=dtype).reshape(shape)


def _bfloat16(text: str) -> float:
    """MLIR prints the bits of a number that has no decimal form."""
    if not text.startswith("0x"):
        return float(text)
    return float(np.uint32(int(text, 16) << 16).view(np.float32))
