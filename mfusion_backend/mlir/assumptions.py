"""Keeps tracing from deciding a question about a dynamic size by that size's hint.

Dynamo checks its guards on each call. A graph that is read from MLIR has no guards, so it must hold
at every size. PyTorch asks each question about a symbol through `ShapeEnv.evaluate_expr`.
"""

from typing import Any

import sympy
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from mfusion_backend.compatibility import require_feature
from mfusion_backend.torch_internals import evaluate_without_guard

_MIN_DYNAMIC_SIZE = 2


class SizeDependent(Exception):
    """The trace of an op would hold for some values of a dynamic size only."""


class GuardlessShapeEnv(ShapeEnv):
    """Raises `SizeDependent` in place of any guard but the two documented assumptions: that a
    dynamic size is at least 2, and that dynamic sizes which an op combines are equal."""

    def __init__(self, **settings: Any) -> None:
        require_feature("MLIR import")
        super().__init__(**settings)

    def evaluate_expr(self, orig_expr: Any, hint: Any = None, *args: Any, **kwargs: Any) -> Any:
        expression = self.replace(orig_expr)
        if evaluate_without_guard(self, expression) is None:
            if (fallback_value := kwargs.get("fallback_value")) is not None:
                return sympy.true if fallback_value else sympy.false  # the general case
            is_condition = isinstance(hint, bool)  # or else a size is converted to a number
            if not is_condition or not _is_assumed(expression if hint else ~expression):
                raise SizeDependent(f"it depends on the value of {expression}")
        return super().evaluate_expr(orig_expr, hint, *args, **kwargs)


def _is_assumed(guard: Any) -> bool:
    """Whether the assumptions imply `guard`, a condition that is true for the hints."""
    if isinstance(guard, sympy.And):
        return all(map(_is_assumed, guard.args))
    if isinstance(guard, sympy.Eq):
        one_size = dict.fromkeys(guard.free_symbols, next(iter(guard.free_symbols)))
        return bool(guard.xreplace(one_size) is sympy.true)
    if isinstance(guard, sympy.Ne):
        return any(side in (0, 1) for side in guard.args)
    if isinstance(guard, sympy.Ge | sympy.Le | sympy.Gt | sympy.Lt):
        is_strict = isinstance(guard, sympy.Gt | sympy.Lt)
        return bool(guard.lts.is_Integer and guard.lts + int(is_strict) <= _MIN_DYNAMIC_SIZE)
    return False
