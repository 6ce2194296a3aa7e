"""Stand-ins for values whose declared type is all that is known of them."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import DimDynamic

from mfusion_backend.ir.sizes import TYPICAL_SIZE
from mfusion_backend.ir.symbols import determined_symbol
from mfusion_backend.mlir import dialect
from mfusion_backend.mlir.assumptions import GuardlessShapeEnv
from mfusion_backend.mlir.dialect import Operation, Value, ir
from mfusion_backend.torch_internals import ConstantSource, FakeTensorMode

_HINT_STEP = 24  # named symbols get different typical values, so that none is taken for another
_AFFINE = {
    "AffineAddExpr": operator.add,
    "AffineMulExpr": operator.mul,
    "AffineModExpr": operator.mod,
    "AffineFloorDivExpr": operator.floordiv,
    "AffineCeilDivExpr": lambda a, b: (a + b - 1) // b,
}


class Unknown:
    """A value that no kernel can use, such as a mutable tensor or a number read from data."""


class Examples:
    def __init__(self) -> None:
        self._sizes = GuardlessShapeEnv(
            allow_dynamic_output_shape_ops=False, allow_scalar_outputs=False
        )
        self.mode = FakeTensorMode(shape_env=self._sizes, allow_fallback_kernels=False)
        self._numbers = itertools.count()
        self._named: dict[str, Any] = {}
        self._given: set[Any] = set()  # symbols that some size determines

    def of(self, value: Value, binding: Operation | None) -> Any:
        type = dialect.declared(value)
        if type is None or type.dtype is None or type.shape is None:
            return Unknown()
        try:
            if binding is None:
                shape = [self._size() if n is None else n for n in type.shape]
            else:
                symbols = [self.symbol(dialect.maker(x)) for x in list(binding.operands)[1:]]
                sizes = dialect.bound_sizes(binding)
                shape = [self._solvable(_evaluate(size, symbols)) for size in sizes]
            with self.mode:
                return torch.empty(shape, dtype=type.dtype, device="cpu")
        except (RuntimeError, ArithmeticError, TypeError):  # no tensor can have such sizes
            return Unknown()

    def integer(self) -> Any:
        """For an argument. It is often a size, but need not be."""
        source = ConstantSource(f"integer{next(self._numbers)}")
        symbol = self._sizes.create_unspecified_symbol(TYPICAL_SIZE, source, DimDynamic.DYNAMIC)
        return self._sizes.create_symintnode(symbol, hint=TYPICAL_SIZE, source=source)

    def symbol(self, op: Operation) -> Any:
        name, low, high = (op.attributes[x].value for x in ("symbol_name", "min_val", "max_val"))
        if name not in self._named:
            hint = TYPICAL_SIZE + _HINT_STEP * len(self._named)
            is_fixed = high <= max(low, 1)
            self._named[name] = high if is_fixed else self._size(hint, max(low, 2), high)
        return self._named[name]

    def _solvable(self, size: Any) -> Any:
        """The IR takes symbols from sizes, and one such as `n // 2` would not tell it `n`."""
        if isinstance(size, int):
            return size
        expression = size.node.expr
        if (symbol := determined_symbol(expression, self._given)) is not None:
            self._given.add(symbol)
        return size if expression.free_symbols <= self._given else self._size(size.node.hint)

    def _size(self, hint: int = TYPICAL_SIZE, low: int = 2, high: int = 2**63 - 1) -> Any:
        """Unnamed sizes share one typical value, so ops that need two to be equal make them so."""
        source, hint = ConstantSource(f"size{next(self._numbers)}"), min(max(hint, low), high)
        symbol = self._sizes.create_symbol(hint, source, DimDynamic.DYNAMIC)
        self._sizes.constrain_symbol_range(symbol, low, min(high, 2**63 - 2))
        return self._sizes.create_symintnode(symbol, hint=hint, source=source)


def _evaluate(size: Any, symbols: Sequence[Any]) -> Any:
    if isinstance(size, ir.AffineConstantExpr):
        return size.value
    if isinstance(size, ir.AffineSymbolExpr):
        return symbols[size.position]
    return _AFFINE[type(size).__name__](_evaluate(size.lhs, symbols), _evaluate(size.rhs, symbols))
