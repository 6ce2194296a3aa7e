"""What stored text may call: arithmetic, and operators that are loaded already.

Nothing here imports a module, opens a file or reaches an attribute of an object that it is given.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import fx

from mfusion_backend import composed
from mfusion_backend.torch_internals import OpOverload, sym_sqrt

_HIGHER_ORDER = (  # these only call an operator, which the text must name too
    "auto_functionalized",
    "auto_functionalized_v2",
    "graphsafe_run_with_rng_state",
    "run_and_save_rng_state",
    "run_with_rng_state",
    "with_effects",
)
# Among their operators are some that read files, unpickle, or run Python.
_CLOSED_NAMESPACES = ("prim", "debugprims", "export", "higher_order")
_FILE_OPERATORS = ("save", "from_file")


@fx.node.has_side_effect
def foreign(name: str, *operands: Any) -> NoReturn:
    """Stands for an op of another compiler's program that PyTorch cannot run."""
    raise NotImplementedError(f"PyTorch cannot run {name}")


def _public(module: Any, prefix: str = "") -> dict[str, Callable[..., Any]]:
    return {
        f"{module.__name__}.{name}": x
        for name, x in vars(module).items()
        if name.startswith(prefix) and name[0] != "_" and callable(x) and not isinstance(x, type)
    }


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: x for name, x in _public(operator).items() if x is not operator.call},
    **_public(math),
    **_public(torch, "sym_"),
    "torch.sym_sqrt": sym_sqrt,
    **{f"mfusion.{name}": getattr(composed, name) for name in composed.__all__},
    "mlir.foreign": foreign,
}
_FUNCTION_NAMES = {id(x): name for name, x in _FUNCTIONS.items()}


def find_target(name: str) -> Callable[..., Any] | None:
    """The operator (`aten.mm.default`) or function (`math.sqrt`, `torch.mm`) of that name."""
    if name in _FUNCTIONS:
        return _FUNCTIONS[name]
    match name.split("."):
        case ["higher_order", short] if short in _HIGHER_ORDER:
            return getattr(torch.ops.higher_order, short, None)
        case ["torch", short] if not short.startswith("_") and find_target(f"aten.{short}"):
            function = vars(torch).get(short)
            return function if callable(function) else None
        case [space, short, *overload] if len(overload) <= 1:
            if space in _CLOSED_NAMESPACES or (space == "aten" and short in _FILE_OPERATORS):
                return None
            found: Any = torch.ops
            for part in (space, short, *overload):
                found = getattr(found, part, None)
            is_operator = isinstance(found, OpOverload) or hasattr(found, "overloads")
            return found if is_operator and str(found) == name else None
    return None


def target_name(target: Any) -> str | None:
    """The name that `find_target` knows it by."""
    if not callable(target):
        return None
    short = getattr(target, "__name__", "")
    names = (
        _FUNCTION_NAMES.get(id(target), str(target)),
        f"torch.{short}",
        f"higher_order.{short}",
    )
    return next((name for name in names if find_target(name) is target), None)
