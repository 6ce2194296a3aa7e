"""Converts between numpy arrays and the tensors of Triton's interpreter."""

from typing import Any

import numpy as np
import triton.language as tl
from numpy.typing import NDArray
from triton.runtime.interpreter import TensorHandle


def plain(value: Any) -> Any:
    return value.value if isinstance(value, tl.constexpr) else value


def to_array(value: Any) -> NDArray[Any]:
    if not isinstance(value, tl.tensor):
        return np.asarray(plain(value))
    return np.asarray(value.handle.data).reshape([plain(size) for size in value.shape])


def to_tensor(array: Any, dtype: Any) -> Any:
    """The interpreter holds a scalar as an array of one element."""
    type = tl.block_type(dtype, list(array.shape)) if array.shape else dtype
    return tl.tensor(TensorHandle(np.ascontiguousarray(array), dtype), type)


def scalar(value: int | float, dtype: Any) -> Any:
    if dtype.is_ptr():
        return to_tensor(np.array(value, np.uint64), dtype)
    name = "bool" if dtype == tl.int1 else dtype.name.replace("fp", "float")
    return to_tensor(np.array(value, name), dtype)
