"""Tells mfusion what to fuse. It has no effect in eager, or in a compile that lacks mfusion."""

import functools
from collections.abc import Callable
from typing import Any, overload

import torch
from torch.fx import traceback

__all__ = ["barrier", "by_register"]


def _tracing() -> Any:
    """Imported late, because it loads Dynamo."""
    from mfusion_backend.frontend import tracing

    return tracing


def _named_regions() -> Any:
    from mfusion_backend.frontend import named_regions

    return named_regions


def is_traced_as_it_runs() -> bool:
    """As by typed compile and `torch.export`, which call the function on fake tensors."""
    if torch.compiler.is_dynamo_compiling():
        return False
    return traceback.has_preserved_node_meta() or torch.compiler.is_exporting()


class _Region:
    """A region outside Dynamo. In eager mode, entering it does nothing."""

    def __init__(self, name: str | None, strict: bool) -> None:
        self.name = name
        self.strict = strict
        self._entries: list[Any] = []

    def __enter__(self) -> None:
        if is_traced_as_it_runs():
            self._entries.append(_tracing().annotated_region(self.name, self.strict))
            self._entries[-1].__enter__()

    def __exit__(self, *exception: object) -> None:
        if self._entries:
            self._entries.pop().__exit__(None, None, None)

    def __call__[**P, R](self, function: Callable[P, R]) -> Callable[P, R]:
        if not callable(function) or isinstance(function, type | torch.nn.Module):
            raise TypeError(
                f"by_register decorates a function, such as a module's forward, not {function!r}"
            )
        own_name = getattr(function, "__name__", type(function).__name__)
        name, strict = own_name if self.name is None else self.name, self.strict

        # Naming `R` here would put it in the closure, which Dynamo cannot trace in torch 2.11.
        def in_region(*args: Any, **kwargs: Any) -> Any:
            with by_register(name, strict):
                result = function(*args, **kwargs)
            # For a user's kernel, which takes the tensors in the function's own order.
            if torch.compiler.is_dynamo_compiling():
                _named_regions().note_signature(name, function, args, kwargs, result)
            elif traceback.has_preserved_node_meta():
                result = _named_regions().with_boundary(name, function, args, kwargs, result)
            return result

        if torch.compiler.is_dynamo_compiling():
            return in_region
        # Dynamo keeps compiled code, and limits recompiles, for each code object.
        in_region.__code__ = in_region.__code__.replace(co_name=own_name)
        return functools.wraps(function)(in_region)


@overload
def by_register(name: str | None = None, strict: bool = False) -> _Region: ...
@overload
def by_register[**Parameters, Result](
    name: Callable[Parameters, Result], strict: bool = False
) -> Callable[Parameters, Result]: ...
def by_register(name: Any = None, strict: bool = False) -> Any:
    """Compiles a `with` block, or a decorated function, to one kernel.

    `name` shows in reports and messages. It defaults to the function's name, or to the file and
    line of the block. If the region cannot be one kernel it is split, with a warning; with
    `strict`, `FusionError` is raised instead. A nested region belongs to the outermost.
    """
    if not isinstance(strict, bool):
        raise TypeError(f"strict must be True or False, not {type(strict).__name__}")
    if callable(name):
        return _Region(None, strict)(name)
    if name is not None and not isinstance(name, str):
        raise TypeError(f"a region's name must be a string, not {type(name).__name__}")
    if torch.compiler.is_dynamo_compiling():
        return _tracing().region(name, strict)
    return _Region(name, strict)


def barrier(x: torch.Tensor) -> torch.Tensor:
    """Returns `x`. A compiled graph stores it in memory, and fuses nothing across it."""
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"barrier takes a tensor, not {type(x).__name__}")
    if torch.compiler.is_dynamo_compiling():
        _tracing().barrier(x)
    elif is_traced_as_it_runs():
        x = _tracing().annotated_barrier(x)
    return x
