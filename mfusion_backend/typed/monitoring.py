"""Reports the Python code that runs during a trace, through `sys.monitoring`."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, Protocol

import torch

from mfusion_backend.collector import collector_paused
from mfusion_backend.typed.bytecode import is_model_module, is_user_module
from mfusion_backend.typed.errors import TraceError

_TOOL_IDS = (3, 4, 5, 2, 1, 0)  # CPython reserves none of the first two for a kind of tool
_EVENTS = sys.monitoring.events
# Code that these modules call is not part of the traced computation.
_UNRELATED_CALLERS = (
    "importlib.",
    "_frozen_importlib.",
    "logging.",
    "warnings.",
    "_py_warnings.",
    "torch._dynamo.convert_frame.",
    "torch._subclasses.fake_tensor.",
)
_MODULE_CALL_CODE = torch.nn.Module.__call__.__code__
# The interpreter calls these for a set, a dict key or an f-string, without a CALL event.
_IMPLICIT_METHODS = {
    id(method.__code__)
    for method in (torch.Tensor.__hash__, torch.SymInt.__repr__, torch.SymFloat.__repr__)
}


class Listener(Protocol):
    is_function_running: bool  # otherwise, code in torch.nn runs for AOTAutograd's own modules

    def handle_new_code(self, frame: FrameType) -> None:
        """Model code starts for the first time."""

    def handle_module_call(self, module: torch.nn.Module) -> None:
        """A module is called, on any thread."""

    def handle_implicit_call(self, method_name: str, instance: Any) -> None:
        """User code hashes a tensor or formats a symbolic number."""

    def handle_call(self, frame: FrameType, offset: int, function: Any, argument: Any) -> None:
        """User code calls `function`. `argument` is the first argument."""

    def handle_builtin_return(self, argument: Any) -> None:
        """A call that `handle_call` reported, of anything but a Python function, has ended."""


def is_user_frame(frame: FrameType | None) -> bool:
    return frame is not None and is_user_module(frame.f_globals.get("__name__"))


@contextlib.contextmanager
def monitor_execution(listener: Listener, entry_frame: FrameType) -> Iterator[None]:
    """Report to `listener` what the current thread runs below `entry_frame`."""
    tool_id = next((x for x in _TOOL_IDS if sys.monitoring.get_tool(x) is None), None)
    if tool_id is None:
        raise TraceError("tracing needs a sys.monitoring tool ID, but all 6 are in use")
    thread_id = threading.get_ident()
    started_codes: dict[tuple[int, int], CodeType] = {}

    def handle_start(code: CodeType, offset: int) -> Any:
        frame = sys._getframe(1)
        if code is _MODULE_CALL_CODE:
            listener.handle_module_call(frame.f_locals["self"])
        key = id(code), id(frame.f_globals)
        if key in started_codes or threading.get_ident() != thread_id:
            return None
        if id(code) in _IMPLICIT_METHODS:
            if is_user_frame(frame.f_back):
                listener.handle_implicit_call(code.co_name, frame.f_locals["self"])
        elif not is_model_module(frame.f_globals.get("__name__")):
            return sys.monitoring.DISABLE
        elif not listener.is_function_running and not is_user_frame(frame):
            return None
        elif _is_part_of_trace(frame, entry_frame, listener.is_function_running):
            started_codes[key] = code
            if is_user_frame(frame):
                sys.monitoring.set_local_events(tool_id, code, _EVENTS.CALL)
            listener.handle_new_code(frame)
        return None

    def handle_call(code: CodeType, offset: int, function: Any, argument: Any) -> None:
        if threading.get_ident() == thread_id:
            listener.handle_call(sys._getframe(1), offset, function, argument)

    def handle_builtin_return(code: CodeType, offset: int, function: Any, argument: Any) -> None:
        listener.handle_builtin_return(argument)

    callbacks: dict[int, Any] = {
        _EVENTS.PY_START: handle_start,
        _EVENTS.CALL: handle_call,
        _EVENTS.C_RETURN: handle_builtin_return,
        _EVENTS.C_RAISE: handle_builtin_return,
    }
    sys.monitoring.use_tool_id(tool_id, "mfusion")
    try:
        for event, callback in callbacks.items():
            sys.monitoring.register_callback(tool_id, event, callback)
        sys.monitoring.set_events(tool_id, _EVENTS.PY_START)
        with collector_paused():  # its callbacks and finalizers would count as the function's code
            yield
    finally:
        sys.monitoring.set_events(tool_id, _EVENTS.NO_EVENTS)
        for code in started_codes.values():
            sys.monitoring.set_local_events(tool_id, code, _EVENTS.NO_EVENTS)
        for event in callbacks:
            sys.monitoring.register_callback(tool_id, event, None)
        sys.monitoring.free_tool_id(tool_id)


def _is_part_of_trace(
    frame: FrameType | None, entry_frame: FrameType, is_function_running: bool
) -> bool:
    """Return whether the function or its backward called `frame`."""
    is_in_backward = False
    while frame is not None and frame is not entry_frame:
        prefix = f"{frame.f_globals.get('__name__')}."
        if prefix.startswith(_UNRELATED_CALLERS) or frame.f_code.co_name == "__del__":
            return False
        is_in_backward |= prefix.startswith("torch.autograd.")
        frame = frame.f_back
    return is_function_running or is_in_backward
