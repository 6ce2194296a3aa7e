"""Corrects the PyTorch functions whose trace differs from eager in values, strides or aliasing.

Python decompositions replace these functions before a backend sees them, so they are intercepted
by a `TorchFunctionMode` while AOTAutograd runs the graph. The mode is active only in the nodes that
may need it: calls of the corrected functions, and of Python functions from outside PyTorch. A typed
function's graph is one node of the second kind.
"""

import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from mfusion_backend.frontend.draws import draw_in_memory_order
from mfusion_backend.frontend.interpolation import INTERPOLATION_CORRECTIONS
from mfusion_backend.frontend.layouts import LAYOUT_CORRECTIONS
from mfusion_backend.torch_internals import TRACED_TENSORS, TracingContext, is_transformed

type Function = Callable[..., Any]


def _trace_dropout(function: Function, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """A dropout that drops nothing returns `input`. Up to torch 2.13, tracing returns a clone."""
    settings = dict(zip(("p", "train"), args, strict=False)) | kwargs
    is_training = settings.get("train", settings.get("training"))
    p = settings["p"]
    if isinstance(p, int | float) and not 0 <= p <= 1:
        return function(input, *args, **kwargs)  # raises eager's error
    if not is_training or p == 0:
        return input
    if settings.get("inplace"):
        return draw_in_memory_order(function, input, *args, **kwargs)
    return function(input, *args, **kwargs)


def _trace_native_dropout(function: Function, input: Tensor, p: Any, train: bool | None) -> Any:
    """If it drops nothing, tracing returns `input` itself, and eager a copy."""
    result, mask = function(input, p, train)
    return result.clone() if train is False or p == 0 else result, mask


_DRAW_CORRECTIONS: dict[str, Function] = {}
_DRAW_CORRECTIONS["dropout"] = _trace_dropout
_DRAW_CORRECTIONS["native_dropout"] = _trace_native_dropout
for _name in ("bernoulli_", "dropout_", "alpha_dropout", "alpha_dropout_"):
    _DRAW_CORRECTIONS[_name] = draw_in_memory_order
# By function name, which `torch.f`, `torch.nn.functional.f`, `Tensor.f` and `aten.f` share. A
# correction takes the function and its arguments.
_CORRECTIONS = LAYOUT_CORRECTIONS | INTERPOLATION_CORRECTIONS | _DRAW_CORRECTIONS
# These have no `__torch_function__` hook, and call a corrected function.
_CALLERS = ("upsample", "upsample_nearest", "upsample_bilinear")


def install_corrections(module: fx.GraphModule) -> None:
    """Make each node that may call a corrected function run under the mode, in subgraphs too."""
    for graph_module in module.modules():
        if not isinstance(graph_module, fx.GraphModule):
            continue
        nodes = [node for node in graph_module.graph.nodes if _may_need_correction(node)]
        for node in nodes:
            node.op, node.target = "call_function", _wrap_target(node.target)
        if nodes:
            graph_module.recompile()


def get_corrected_target(node: fx.Node) -> Any:
    """Return the target that `install_corrections` gives `node`."""
    return _wrap_target(node.target) if _may_need_correction(node) else node.target


def _get_name(function: Any) -> str:
    """Return "" for a Python function from outside PyTorch, or an operator from outside ATen."""
    if isinstance(function, str):
        return function
    if _is_foreign_function(function):
        return ""
    if (getattr(function, "__module__", None) or "").startswith("torch._ops."):
        namespace, _, name = str(function).partition(".")
        return name.partition(".")[0] if namespace == "aten" else ""
    return getattr(function, "__name__", "")


def _is_foreign_function(function: Any) -> bool:
    return inspect.isfunction(function) and (function.__module__ or "").partition(".")[0] != "torch"


def _may_need_correction(node: fx.Node) -> bool:
    if node.op not in ("call_function", "call_method"):
        return False
    target = node.target
    if target is operator.getitem and len(node.all_input_nodes) < 2:
        return False
    if _is_foreign_function(target):
        return not (target.__module__ or "").startswith(f"{__package__}.")
    return _get_name(target) in _CORRECTIONS or _get_name(target) in _CALLERS


def _wrap_target(target: Function | str) -> Function:
    def call_corrected(*args: Any, **kwargs: Any) -> Any:
        function = target
        if isinstance(function, str):
            function, args = getattr(args[0], function), args[1:]
        if TracingContext.try_get() is None:  # the graph runs in eager
            return function(*args, **kwargs)
        with _CorrectionMode():
            return function(*args, **kwargs)

    return call_corrected


def _is_plain_traced_tensor(x: Any) -> bool:
    """Subclasses and the wrappers of `torch.func` have their own rules."""
    return type(x) in TRACED_TENSORS and x.layout == torch.strided and not is_transformed(x)


class _CorrectionMode(TorchFunctionMode):
    def __torch_function__(
        self, function: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # `torch.cond` traces its branches with Dynamo
            return function(*args, **kwargs)
        correction = _CORRECTIONS.get(_get_name(function))
        if correction is None or kwargs.get("out") is not None:
            return function(*args, **kwargs)
        if not args and "input" in kwargs:
            kwargs = dict(kwargs)
            args = (kwargs.pop("input"),)
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        if not tensors or not all(map(_is_plain_traced_tensor, tensors)):
            return function(*args, **kwargs)
        return correction(function, *args, **kwargs)
