"""The vocabulary that the printer and the parser share."""

import builtins
import re
from typing import Any

import torch

from mfusion_backend.ir import sizes

_SHORT_NAMES = {"bfloat": "bf", "float": "f", "uint": "u", "int": "i", "complex": "c"}


def dtype_name(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    kind = name.rstrip("0123456789")
    return _SHORT_NAMES[kind] + name.removeprefix(kind) if kind in _SHORT_NAMES else name


DTYPES_BY_NAME = {dtype_name(x): x for x in vars(torch).values() if isinstance(x, torch.dtype)}

# Such as `torch.float32`, `torch.strided` and `torch.channels_last`.
TORCH_CONSTANTS = {
    str(x): x
    for x in vars(torch).values()
    if isinstance(x, torch.dtype | torch.layout | torch.memory_format)
}

EXCEPTIONS = {
    name: x
    for name, x in vars(builtins).items()
    if isinstance(x, type) and issubclass(x, Exception)
}

SIZE_FUNCTIONS = {"floordiv": sizes.FloorDiv, "max": sizes.Max, "min": sizes.Min}

# Any other name is quoted, so that a symbol is never taken for an axis or a keyword.
PLAIN_SYMBOL = re.compile(r"(?!i\d)[a-z]\d*|(?!i\d)[a-z]+\d+")

# Attributes that the text leaves out because the result's type states them.
IMPLIED_BY_TYPE = {
    "cast": ("dtype",),
    "bitcast": ("dtype",),
    "scalar": ("dtype",),
    "iota": ("size",),
    "index": ("shape",),
    "reshape": ("shape",),
    "constant": ("on_host",),
    "materialize": ("strides", "on_host"),
    "view": ("shape", "strides"),
    "call": ("types",),
}

# Attributes that the text leaves out when they have these values.
DEFAULTS: dict[str, dict[str, Any]] = {
    "cast": {"implicit": False},
    "constant": {"on_host": False},
    "contract": {"skips_padding": False},
    "materialize": {"barrier": False, "on_host": False},
    "call": {"unpack": False, "reason": None, "effects": False},
}
