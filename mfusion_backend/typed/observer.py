"""Derives a trace's read set and assumptions from the Python code that it runs."""

import gc
import operator
import random
import sys
from collections import ChainMap
from collections.abc import Iterator
from types import FrameType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from mfusion_backend.torch_internals import is_any_autocast_enabled
from mfusion_backend.typed.assumptions import Assumptions
from mfusion_backend.typed.bytecode import is_model_module, summarize_code
from mfusion_backend.typed.effects import EffectLog
from mfusion_backend.typed.monitoring import is_user_frame
from mfusion_backend.typed.reads import ReadSet
from mfusion_backend.typed.snapshot import PLAIN_TYPES
from mfusion_backend.typed.watcher import Watcher, format_frame

_PYTHON_TYPES: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
# `isinstance` also accepts the class that an object's `__class__` attribute names.
_PROXY_TYPES = {
    symbolic_type: type(
        symbolic_type.__name__, (symbolic_type,), {"__slots__": (), "__class__": python_type}
    )
    for symbolic_type, python_type in _PYTHON_TYPES.items()
}
_set_class = vars(object)["__class__"].__set__
_NON_REFLECTIVE_BUILTINS = frozenset(
    {
        "isinstance",
        "type",
        "super",
        "len",
        "id",
        "callable",
        "enumerate",
        "zip",
        "iter",
        "list",
        "tuple",
        "reversed",
    }
)
_ASSIGNING_BUILTINS = frozenset({"setattr", "delattr", "vars", "__setattr__", "__delattr__"})
_GENERATOR_STATE_FUNCTIONS = frozenset(
    {
        "Generator",
        "fork_rng",
        "get_rng_state",
        "get_state",
        "graphsafe_set_state",
        "initial_seed",
        "manual_seed",
        "manual_seed_all",
        "seed",
        "seed_all",
        "set_rng_state",
        "set_rng_state_all",
        "set_state",
    }
)
_INLINING_MODULES = ("torch._higher_order_ops", "torch.nn.attention.flex_attention")


class Observer:
    """Implements `monitoring.Listener`."""

    def __init__(
        self, reads: ReadSet, effects: EffectLog, assumptions: Assumptions, watcher: Watcher
    ) -> None:
        self._watcher = watcher
        self._reads = reads
        self._effects = effects
        self._assumptions = assumptions
        self._inspected_calls: set[tuple[int, int, type]] = set()
        self.is_function_running = False
        self.argument_containers: list[Any] = []
        self.formatted_symbols: set[str] = set()

    def handle_new_code(self, frame: FrameType) -> None:
        code = frame.f_code
        is_known = self._reads.has_code(code, frame.f_globals)  # or nested in known code
        self._effects.extend(self._reads.add_code(code, frame.f_globals))
        if not is_user_frame(frame):
            return
        has_cells = not set(code.co_freevars) <= {"__class__"}
        if has_cells and not is_known and not self._effects.has_function(code):
            referrers = gc.get_referrers(code)
            self._reads.hidden_closures += (x for x in referrers if type(x) is FunctionType)
            self._effects.extend(())
        summary = summarize_code(code)
        self._effects.assigned_attributes |= summary.assigned_attributes
        if "__dict__" in summary.attributes:
            self._add_reflected_type(
                object if summary.reads_foreign_dict else _get_defining_class(frame)
            )
        variables = frame.f_locals
        free_variables = {x: variables.get(x, ...) for x in code.co_freevars}
        free_variables |= dict.fromkeys(code.co_cellvars, ...)
        operands = summary.iterate_identity_operands(ChainMap(free_variables, frame.f_globals))
        if any(x is ... or isinstance(x, Tensor) for x in operands):
            self._assumptions.reads_tensor_identity = True
        if summary.matches_classes:
            self._assumptions.reads_container_type = True
            if any(type(x) in _PYTHON_TYPES for x in frame.f_locals.values()):
                raise self._assumptions.record_violation(
                    f"{code.co_name}() has a symbolic int or float argument and a `match` "
                    "statement with a class pattern, which would not match it. Use `isinstance`"
                )

    def handle_module_call(self, module: nn.Module) -> None:
        self._watcher.check_module_call(module, self._effects.is_external(module))

    def handle_implicit_call(self, method_name: str, instance: Any) -> None:
        if method_name == "__hash__":
            self._assumptions.reads_tensor_identity = True
        else:
            self.formatted_symbols.add(repr(instance))

    def handle_call(self, frame: FrameType, offset: int, function: Any, argument: Any) -> None:
        if function is isinstance or function is type:
            self._handle_type_query(frame, offset, function, argument)
        elif function is operator.is_ or function is operator.is_not or function is id:
            self._assumptions.reads_tensor_identity |= issubclass(type(argument), Tensor)
        elif function is next and isinstance(argument, Iterator):
            if self._effects.is_external(argument):
                raise self._refuse(frame, "`next` advances an iterator", "Pass its item")
        elif isinstance(name := _get_function_name(function), str):
            module_name = _get_module_name(function)
            if module_name.partition(".")[0] == "torch":
                self._handle_torch_call(frame, function, name, argument)
            elif _draws_python_random(function, module_name, argument):
                raise self._refuse(
                    frame,
                    f"`{name}` uses a random generator other than PyTorch's",
                    "Use torch.rand, or pass its result",
                )
            elif not is_model_module(module_name) and name not in _NON_REFLECTIVE_BUILTINS:
                self._handle_reflection(frame, offset, name, argument)

    def handle_builtin_return(self, argument: Any) -> None:
        if type(argument) in _PROXY_TYPES.values():
            _set_class(argument, type(argument).__base__)

    def _handle_type_query(
        self, frame: FrameType, offset: int, function: Any, argument: Any
    ) -> None:
        kind = type(argument)
        if kind in _PYTHON_TYPES:
            if function is type:
                raise self._assumptions.record_violation(
                    f"`type` of a symbolic number is {kind.__name__} in a trace\n"
                    f"{format_frame(frame, frame.f_lineno)}Use `isinstance`"
                )
            self._assumptions.reads_float_type |= kind is torch.SymFloat
            _set_class(argument, _PROXY_TYPES[kind])  # until `isinstance` returns
        elif any(argument is x for x in self.argument_containers):
            self._assumptions.reads_container_type = True
        elif (
            function is type
            and issubclass(kind, Tensor)
            and summarize_code(frame.f_code).is_compared_with_tensor_type(offset)
        ):
            raise self._assumptions.record_violation(
                "`type` of a tensor is a subclass of Tensor in a trace\n"
                f"{format_frame(frame, frame.f_lineno)}Use `isinstance`"
            )

    def _handle_torch_call(self, frame: FrameType, function: Any, name: str, argument: Any) -> None:
        if function is torch.is_grad_enabled:
            self._assumptions.reads_grad_mode = True
        elif function is torch.is_inference_mode_enabled:
            raise self._refuse(frame, f"`{name}` differs between calls", "Pass its result")
        elif "autocast" in name:
            self._reads.setting_getters[is_any_autocast_enabled] = None
        elif name in _GENERATOR_STATE_FUNCTIONS:
            raise self._assumptions.record_violation(
                f"`{name}` accesses the state of a random generator, which a compiled call would "
                f"not do\n{format_frame(frame, frame.f_lineno)}Move it out of the function"
            )
        elif getattr(function, "__globals__", {}).get("__name__", "").startswith(_INLINING_MODULES):
            self._reads.includes_unexecuted_code = True
            self._effects.revisit_attributes()
        elif (
            argument is sys.monitoring.MISSING
            and name.startswith(("get_", "is_", "are_"))
            and function is vars(torch).get(name)
            and callable(function)
            and type(function()) in PLAIN_TYPES
        ):
            self._reads.setting_getters[function] = None

    def _handle_reflection(self, frame: FrameType, offset: int, name: str, argument: Any) -> None:
        """Unmonitored code receives `argument`, and may access any of its attributes."""
        kind = argument if isinstance(argument, type) else type(argument)
        key = id(frame.f_code), offset, kind
        if key in self._inspected_calls or issubclass(kind, Tensor):
            return
        self._inspected_calls.add(key)
        if name in _ASSIGNING_BUILTINS:
            self._effects.assigned_types.add(kind)
        summary = summarize_code(frame.f_code)
        if name in ("getattr", "hasattr") and summary.has_constant_attribute_name(offset):
            return
        if kind.__dictoffset__:
            self._add_reflected_type(kind)

    def _add_reflected_type(self, kind: type) -> None:
        if kind not in self._reads.reflected_types:
            self._reads.reflected_types.add(kind)
            self._effects.revisit_attributes()

    def _refuse(self, frame: FrameType, problem: str, advice: str) -> Exception:
        return self._assumptions.record_violation(
            f"{problem}, but a compiled call would reuse the traced value\n"
            f"{format_frame(frame, frame.f_lineno)}{advice} as an argument"
        )


def _get_defining_class(frame: FrameType) -> type:
    """Return the class whose method runs in `frame`, or `object` if it is unknown."""
    scopes = frame.f_code.co_qualname.split(".")
    bases = type(frame.f_locals.get("self")).__mro__
    return next((base for base in bases if base.__name__ in scopes), object)


def _get_function_name(function: Any) -> str | None:
    """Return None for a callable instance of a model class, whose `__call__` is monitored."""
    kind = type(function)
    if type(kind.__call__) is FunctionType and is_model_module(kind.__module__):
        return None
    return getattr(function, "__name__", kind.__name__)


def _get_module_name(function: Any) -> str:
    owner = getattr(function, "__objclass__", function)
    module_name = getattr(owner, "__module__", None)
    return str(module_name or type(getattr(function, "__self__", function)).__module__)


def _draws_python_random(function: Any, module_name: str, argument: Any) -> bool:
    receivers = (argument, getattr(function, "__self__", None))
    return module_name.startswith(("numpy.random", "secrets", "uuid")) or any(
        issubclass(type(x), random.Random) or type(x).__module__.startswith("numpy.random")
        for x in receivers
    )
