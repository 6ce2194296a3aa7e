"""Triton's `libdevice` in numpy, as the interpreter has none."""

import functools
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import interpreter_semantic

from mfusion_backend.runtime.triton.worker.tensors import to_array, to_tensor

_NAMED_ALIKE = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt"),
    *("sin", "cos", "tan", "sinh", "cosh", "tanh"),
    *("fmod", "rint", "trunc", "floor", "ceil", "copysign", "signbit", "isnan", "isinf"),
)
_INVERSES = ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")


def _power(base: Any, exponent: Any) -> Any:
    # For a lone exponent of 0.5 numpy takes a square root, which differs at -0.0 and -inf.
    is_exact = (exponent == 0.5) & ((base == 0) | np.isinf(base))
    return np.power(np.where(is_exact, np.abs(base), base), exponent)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _NAMED_ALIKE},
    **{f"a{name}": getattr(np, f"arc{name}") for name in _INVERSES},
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "erfc": np.vectorize(math.erfc, otypes=[np.float64]),
    "pow": _power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


def _apply(name: str, *operands: Any) -> Any:
    # As in the real one, a Python number counts as fp32 and nothing is promoted.
    tensors = [interpreter_semantic.to_tensor(operand) for operand in operands]
    dtype, dtypes = tensors[0].dtype, [str(tensor.dtype) for tensor in tensors]
    if set(dtypes) not in ({"fp32"}, {"fp64"}):
        raise TypeError(f"libdevice.{name} takes fp32 alone or fp64 alone, not {dtypes}")
    arrays = [to_array(tensor) for tensor in tensors]
    result = np.asarray(_FUNCTIONS[name](*(array.astype(np.float64) for array in arrays)))
    if result.dtype != np.bool_:
        return to_tensor(result.astype(arrays[0].dtype), dtype)
    if name == "signbit":
        return to_tensor(result.astype(np.int32), tl.int32)
    return to_tensor(result, tl.int1)


LIBDEVICE = SimpleNamespace(**{name: functools.partial(_apply, name) for name in _FUNCTIONS})
