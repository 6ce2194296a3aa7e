"""Follows a function's calls of PyTorch while it is traced, for what no graph shows."""

import contextlib
import linecache
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from traceback import walk_tb
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import traceback
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.overrides import TorchFunctionMode

from mfusion_backend.frontend.tracing import is_users, users_frame
from mfusion_backend.frontend.windows import Windows
from mfusion_backend.torch_internals import DataDependentOutputException, base_of, pytree
from mfusion_backend.typed.assumptions import Assumptions
from mfusion_backend.typed.autocast import is_affected_by_cpu_autocast
from mfusion_backend.typed.errors import TraceError
from mfusion_backend.typed.monitoring import is_user_frame
from mfusion_backend.typed.state import State, is_plain_tensor
from mfusion_backend.typed.stride_dependence import StrideDependence
from mfusion_backend.typed.variant import Point

DATA_DEPENDENT_ERRORS = (GuardOnDataDependentSymNode, DataDependentOutputException)
_CONSTANT_TYPES = (bool, int, float, complex, str)
_READS_ADDRESS = frozenset({"storage_offset", "data_ptr", "untyped_storage", "is_set_to"})
# A trace does not have the values that these attributes have in a call.
_AUTOGRAD_ATTRIBUTES = frozenset({"grad", "grad_fn", "is_leaf", "retains_grad", "_version"})
# On an input, these change an object that outlives the call.
_INPUT_METHODS = frozenset(
    {
        "register_hook",
        "register_post_accumulate_grad_hook",
        "requires_grad_",
        "retain_grad",
        "detach_",
        "set_",
    }
)


class NotHeld(BaseException):
    """The function reads modules or tensors that are no inputs yet. Its own handlers miss this."""

    def __init__(self, found: Sequence[nn.Module | Tensor]) -> None:
        super().__init__()
        self.found = found


class Watcher(TorchFunctionMode):
    """For one trace, in which AOTAutograd runs the function more than once."""

    def __init__(
        self, state: State, point: Point, assumptions: Assumptions, *, names_lines: bool
    ) -> None:
        super().__init__()
        self._held_modules = {entry.module for entry, _ in state.entries}
        self._point = point
        self._assumptions = assumptions
        self._names_lines = names_lines
        self._thread_id: int | None = None  # set during a run
        self._stand_ins: dict[int, Tensor] = {}
        self._input_indices: dict[int, int] = {}  # by the id of a tensor
        self._not_held: list[Tensor] = []
        self._called_modules: set[nn.Module] = set()
        self._earlier_modules: set[nn.Module] = set()
        self._windows = Windows()
        self.strides = StrideDependence({})
        self.op_log: list[
            tuple[Any, ...]
        ] = []  # the latest run's ops, with their constant operands
        self.zero_offset_inputs: set[int] = set()
        self.reads_default_dtype = False
        self.reads_autocast_state = False
        self.data_dependent_error: Exception | None = None  # the function may have caught it

    @contextlib.contextmanager
    def watching(
        self,
        arguments: Mapping[int, Tensor],
        held: Mapping[int, Tensor],
        stand_ins: Mapping[int, Tensor],
    ) -> Iterator[None]:
        """`arguments` and `held` are by index, and `stand_ins` by the id of the real tensor."""
        self._input_indices = {id(x): index for index, x in (*arguments.items(), *held.items())}
        self._stand_ins = dict(stand_ins)
        self._earlier_modules, self._called_modules = self._called_modules, set()
        self.strides, self.op_log = StrideDependence(arguments), []
        self._thread_id = threading.get_ident()
        try:
            with self:
                yield
        finally:
            self._thread_id = None
        if self._not_held:
            raise NotHeld(self._not_held)

    def check_module_call(self, module: nn.Module, is_reachable: bool) -> None:
        if threading.get_ident() != self._thread_id or module in self._held_modules:
            return
        # One that is made anew in each run, as in `nn.ReLU()(x)`, has no state to guard.
        is_unguarded = module in self._earlier_modules and not is_reachable
        if is_unguarded or any(map(is_plain_tensor, (*module.parameters(), *module.buffers()))):
            raise NotHeld([module])
        self._called_modules.add(module)

    def stand_in(self, x: Tensor) -> Tensor:
        if not is_plain_tensor(x):
            return x
        if id(x) not in self._stand_ins:  # the run goes on, to find all such tensors at once
            self._not_held.append(x)
            placement: dict[str, Any] = {"dtype": x.dtype, "device": x.device}
            self._stand_ins[id(x)] = torch.empty_strided(x.shape, x.stride(), **placement)
        return self._stand_ins[id(x)]

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # as torch.cond does with its branches
            return function(*args, **kwargs)
        name = getattr(function, "__name__", "").partition(".")[0]
        is_user_call = _is_called_by_user(sys._getframe(1))
        operands = pytree.arg_tree_leaves(*args, **kwargs)
        if any(map(is_plain_tensor, operands)):
            args, kwargs = pytree.tree_map_only(Tensor, self._read_from_outside, (args, kwargs))
            operands = pytree.arg_tree_leaves(*args, **kwargs)
        if name in ("__get__", "__set__", "__delete__"):
            descriptor = function.__self__  # type: ignore[attr-defined]
            attribute = getattr(descriptor, "__name__", "")
            if name != "__get__":
                self._check_assignment(attribute, args[0])
            elif is_user_call and attribute == "requires_grad":
                return self._read_requires_grad(args[0])
            elif is_user_call and attribute in _AUTOGRAD_ATTRIBUTES:
                raise self._refuse(f"`.{attribute}` of a tensor differs from call to call")
        elif args and isinstance(args[0], Tensor):
            self._check_method(name, args, kwargs, is_user_call)
        if self._names_lines and name != "__get__":
            traceback.set_stack_trace([_describe_line()])
        try:
            result = function(*args, **kwargs)
        except DATA_DEPENDENT_ERRORS as error:
            self.data_dependent_error = error
            raise
        self.reads_autocast_state |= is_affected_by_cpu_autocast(name)
        self.strides.record_op(name, operands, kwargs, result, is_user_call)
        if isinstance(result, Tensor):
            self._record_tensor_op(name, operands, kwargs, result)
        if self._windows.are_updated_by(name, args, kwargs, result):
            raise TraceError(
                "an update of windows that leave gaps cannot be traced\n"
                f"{_describe_line()}Update a slice instead of the result of `unfold`"
            )
        return result

    def _read_from_outside(self, x: Tensor) -> Tensor:
        stand_in = self.stand_in(x)
        if stand_in is not x and stand_in.requires_grad and not torch.is_grad_enabled():
            # An autograd.Function's `apply` passes by this mode, and would leave the input out.
            raise TraceError(
                f"a tensor that requires a gradient is read from outside the function while "
                f"autograd is off, as in an autograd.Function\n{_describe_line()}"
                "Make it an argument, or a parameter of a module"
            )
        return stand_in

    def _get_input_index(self, x: Tensor) -> int | None:
        """Return the index of the input that `x` is, or is a view of."""
        return self._input_indices.get(id(x), self._input_indices.get(id(base_of(x))))

    def _read_requires_grad(self, x: Tensor) -> bool:
        assumptions = self._assumptions
        index = self._get_input_index(x)
        if index is not None and (id(x) in self._input_indices or not self._point.differentiable):
            assumptions.requires_grad_reads.add(index)
            return index in self._point.requiring_grad
        assumptions.requires_grad_reads.update(self._input_indices.values())
        assumptions.reads_grad_mode = True
        return x.requires_grad

    def _check_assignment(self, attribute: str, x: Tensor) -> None:
        is_input = id(x) in self._input_indices
        if attribute == "data" or (is_input and attribute not in ("real", "imag")):
            raise self._assumptions.record_violation(
                f"an assignment to `.{attribute}` of a tensor cannot be compiled\n"
                f"{_describe_line()}Update the tensor in place with `copy_`, or move the "
                "assignment out of the function"
            )

    def _check_method(
        self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], is_user_call: bool
    ) -> None:
        if name == "backward" or (name in _INPUT_METHODS and id(args[0]) in self._input_indices):
            raise self._refuse(f"`{name}` modifies the autograd state or the storage of an input")
        if name in _READS_ADDRESS and is_user_call and self._get_input_index(args[0]) is not None:
            raise self._refuse(f"`{name}` of an input differs from call to call")
        if name.startswith("as_strided"):
            offset_index = 4 if name == "as_strided_scatter" else 3
            offset = (
                args[offset_index] if len(args) > offset_index else kwargs.get("storage_offset")
            )
            if offset is not None and (index := self._get_input_index(args[0])) is not None:
                self.zero_offset_inputs.add(index)  # `offset` counts from the start of the storage

    def _record_tensor_op(
        self, name: str, operands: Sequence[Any], kwargs: Mapping[str, Any], result: Tensor
    ) -> None:
        self.op_log.append((name, *(repr(x) for x in operands if type(x) in _CONSTANT_TYPES)))
        if _is_inexact(result) and "dtype" not in kwargs and not any(map(_is_inexact, operands)):
            self.reads_default_dtype |= result.dtype.to_real() == torch.get_default_dtype()
            has_float = any(isinstance(x, torch.SymFloat) for x in operands)
            self._assumptions.promotes_by_float |= has_float

    def _refuse(self, problem: str) -> TraceError:
        return self._assumptions.record_violation(
            f"{problem}, and cannot be compiled\n{_describe_line()}Move it out of the function"
        )


def _is_inexact(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.dtype.is_floating_point or value.dtype.is_complex)


def _is_called_by_user(frame: FrameType) -> bool:
    """`frame` called `__torch_function__`. A mode that the user entered may be in between."""
    while frame.f_back is not None and frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    return is_user_frame(frame)


def users_line_in(error: BaseException) -> str:
    frames = [x for x in walk_tb(error.__traceback__) if is_users(x[0].f_code.co_filename)]
    return format_frame(*frames[-1]) if frames else ""


def _describe_line() -> str:
    frame = users_frame()
    return format_frame(frame, frame.f_lineno)


def format_frame(frame: FrameType, line: int) -> str:
    file = frame.f_code.co_filename
    text = linecache.getline(file, line, frame.f_globals).strip()
    return f'  File "{file}", line {line}, in {frame.f_code.co_name}\n    {text}\n'
