"""Translates what Dynamo knows of a value into the IR's types and sizes, and adds no guard."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import is_nested_int, statically_known_true

from mfusion_backend.ir import sizes
from mfusion_backend.ir.graph import DTYPES, ObjectType, TensorType
from mfusion_backend.ir.sizes import Shape, Size
from mfusion_backend.torch_internals import FakeTensor, backed_hint

_PLAIN_TYPES = (FakeTensor, torch.Tensor, torch.nn.Parameter)


class UnknownSize(Exception):
    """A size that depends on data, or that the IR's arithmetic cannot express."""


def _modulo(a: Size, b: Size) -> Size:
    return sizes.sub(a, sizes.mul(b, sizes.floor_div(a, b)))


def _absolute(a: Size) -> Size:
    return sizes.maximum(a, sizes.sub(0, a))


# By the name of the sympy function, which PyTorch defines in a private module.
_FUNCTIONS: dict[str, Callable[..., Size]] = {
    "Add": lambda *terms: sizes.simplify(sum(terms)),
    "Mul": lambda *factors: sizes.product(factors),
    "FloorDiv": sizes.floor_div,
    "CleanDiv": sizes.floor_div,
    "CeilDiv": sizes.ceil_div,
    "Mod": _modulo,
    "PythonMod": _modulo,
    "Max": lambda *args: functools.reduce(sizes.maximum, args),
    "Min": lambda *args: functools.reduce(sizes.minimum, args),
    "Abs": _absolute,
    "Identity": sizes.simplify,
}
_ROUNDINGS = {"FloorToInt": "FloorDiv", "TruncToInt": "FloorDiv", "CeilToInt": "CeilDiv"}


class Symbols:
    def __init__(
        self, device_type: str, numerics: str | None = None, rounds_as: str | None = None
    ) -> None:
        self.device_type = device_type
        self.rounds_as = rounds_as or device_type
        self.avoids_fp64 = device_type != "cpu" or numerics == "npu"
        self.hints: dict[sympy.Symbol, int] = {}
        self._translated: dict[sympy.Expr, Size] = {}

    def size(self, size: int | torch.SymInt) -> Size:
        if isinstance(size, int):
            return size
        if is_nested_int(size):  # it stands for the ragged axis of a nested tensor
            raise UnknownSize(size)
        expr = size.node.expr
        if expr not in self._translated:
            # A guard may pin a size such as `n // 2` to 1, and then that size broadcasts.
            is_one = size.node.hint == 1 and statically_known_true(size == 1)
            self._translated[expr] = 1 if is_one else self._translate(expr, size.node.shape_env)
        return self._translated[expr]

    def shape(self, shape: Iterable[int | torch.SymInt]) -> Shape:
        return tuple([n if type(n) is int else self.size(n) for n in shape])

    def offset(self, view: torch.Tensor, base: torch.Tensor) -> Size:
        return self.size(view.storage_offset() - base.storage_offset())

    def type_of(self, example: Any) -> TensorType | ObjectType:
        """The type of `example` when it is in memory."""
        if not isinstance(example, torch.Tensor) or self._unreadable(example):
            return ObjectType()
        try:
            shape, strides = self.shape(example.shape), self.shape(example.stride())
        except UnknownSize:
            return ObjectType()
        return TensorType(example.dtype, shape, strides, self._is_host_scalar(example))

    def _is_host_scalar(self, tensor: torch.Tensor) -> bool:
        if not self.avoids_fp64 or tensor.dim() or tensor.device.type != "cpu":
            return False
        # Where CPU tensors stand in for an NPU's, only the dtype tells the host's from the rest.
        return self.device_type != "cpu" or tensor.dtype == torch.float64

    def obstacle(self, example: Any) -> str:
        """Why kernels cannot use `example`, which has `ObjectType`."""
        if isinstance(example, torch.Tensor):
            return self._unreadable(example) or "a tensor whose size is known only as it runs"
        if isinstance(example, torch.SymInt | torch.SymFloat | torch.SymBool):
            return "a number that is known only as it runs"
        return "a Python object"

    def _unreadable(self, tensor: torch.Tensor) -> str | None:
        if type(tensor) not in _PLAIN_TYPES:
            return f"a tensor of the subclass {type(tensor).__name__}"
        if tensor.dtype not in DTYPES:
            return f"a tensor of dtype {tensor.dtype}"
        if tensor.layout != torch.strided or tensor.is_nested:
            return f"a tensor of layout {tensor.layout}"
        if tensor.device.type != self.device_type and not self._is_host_scalar(tensor):
            return f"a tensor on {tensor.device.type}"
        if tensor.is_neg():
            return "a lazily negated tensor"
        return None

    def _translate(self, expr: sympy.Expr, shape_env: Any) -> Size:
        if expr.is_Integer:
            return int(expr)
        if expr.is_Symbol and expr.is_integer and not shape_env.is_unbacked_symint(expr):
            positive = bool(shape_env.var_to_range[expr].lower >= 1)
            symbol = sizes.symbol(expr.name, positive=positive)
            self.hints[symbol] = backed_hint(shape_env, expr)
            return symbol
        name, args = type(expr).__name__, expr.args
        if name in ("Pow", "PowByNatural") and args[1].is_Integer and args[1] >= 0:
            name, args = "Mul", (args[0],) * int(args[1])
        elif name in _ROUNDINGS and (ratio := _as_ratio(args[0])):
            if name == "TruncToInt" and not all(part.is_nonnegative for part in ratio):
                raise UnknownSize(expr)
            name, args = _ROUNDINGS[name], ratio
        if name not in _FUNCTIONS:
            raise UnknownSize(expr)
        return _FUNCTIONS[name](*(self._translate(arg, shape_env) for arg in args))


def _as_ratio(expr: sympy.Expr) -> tuple[sympy.Expr, sympy.Expr] | None:
    """Two integers whose quotient a float holds well enough: `a / b`, or the `1.5 * float(n)` of
    `interpolate`. A factor such as 0.1 is not exact, so its product may round otherwise."""
    if type(expr).__name__ == "IntTrueDiv":
        return expr.args[0], expr.args[1]
    factor, rest = expr.as_coeff_Mul()
    top, bottom = float(factor).as_integer_ratio()
    if type(rest).__name__ == "ToFloat" and bottom <= 1024:
        return top * rest.args[0], sympy.Integer(bottom)
    return None
