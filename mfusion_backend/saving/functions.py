"""The Python functions that a saved program may call. A file can name these, and no others."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from mfusion_backend import composed
from mfusion_backend.torch_internals import (
    HigherOrderOperator,
    OpOverload,
    reinterpret_tensor,
)

_OPERATOR = """
    abs add and_ eq floordiv ge getitem gt le lshift lt mod mul ne neg not_ or_ pos pow rshift sub
    truediv xor
"""
_MATH = "acos asin atan ceil cos cosh floor log2 sin sinh sqrt tan tanh trunc"
_TORCH = """
    Size addmm baddbmm bmm mm sym_float sym_int sym_ite sym_max sym_min sym_not sym_sqrt sym_sum
"""
# Files hold these names, so none may be dropped.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"operator.{name}": getattr(operator, name) for name in _OPERATOR.split()},
    **{f"math.{name}": getattr(math, name) for name in _MATH.split()},
    **{f"torch.{name}": getattr(torch, name) for name in _TORCH.split()},
    **{x.__name__: x for x in (bool, dict, float, int, max, min, round)},
    **{name: getattr(composed, name) for name in composed.__all__},
    "reinterpret_tensor": reinterpret_tensor,
}
_NAMES = {id(function): name for name, function in _FUNCTIONS.items()}


def name_of(function: Any) -> str | None:
    return _NAMES.get(id(function))


def find_function(name: str) -> Any:
    return _FUNCTIONS[name]


def operator_name(op: OpOverload | HigherOrderOperator) -> str:
    return str(op) if isinstance(op, OpOverload) else f"higher_order.{op.name()}"


def find_operator(name: str) -> Any:
    """The operator that is registered under `name` in `torch.ops`, or None."""
    try:
        op = functools.reduce(getattr, name.split(".", 2), torch.ops)
    except AttributeError:
        return None
    return op if isinstance(op, OpOverload | HigherOrderOperator) else None
