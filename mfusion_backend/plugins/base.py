"""What all plugins share: a name and a place in the user's files, which their errors quote."""

import inspect
import linecache
import os
import sysconfig
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true, sym_eq

from mfusion_backend.errors import PluginError, UserError
from mfusion_backend.frontend.origins import LIBRARY_FOLDERS
from mfusion_backend.ir.graph import Location

_NOT_THE_USERS = (*LIBRARY_FOLDERS, sysconfig.get_path("stdlib") + os.sep, "<")


class Plugin:
    """One function of the user's."""

    kind = "plugin"

    def __init__(self, function: Callable[..., Any], kind: str | None = None) -> None:
        self.kind = kind or self.kind
        if not inspect.isfunction(function):
            raise PluginError(f"a {self.kind} is made from a Python function, not {function!r}")
        code = inspect.unwrap(function).__code__
        self.function = function
        self.name = function.__name__
        self.location = located(code.co_filename, code.co_firstlineno)

    def __repr__(self) -> str:
        return f'{self.kind} "{self.name}"'

    def is_same(self, other: "Plugin") -> bool:
        """A file makes its plugins twice if it is loaded from a folder and imported as well."""

        def place(plugin: Plugin) -> tuple[Any, ...]:
            return plugin.kind, os.path.realpath(plugin.location.file), plugin.function.__code__

        is_global = "<locals>" not in self.function.__qualname__
        is_twin = is_global and self.function.__globals__ is not other.function.__globals__
        return self is other or (is_twin and place(self) == place(other))

    def error(self, problem: str, advice: str, location: Location | None = None) -> PluginError:
        return mistake(f"{self} {problem}", advice, location or self.location)

    @contextmanager
    def blamed(self, advice: str = "Correct that line, or leave the plugin out.") -> Iterator[None]:
        try:
            yield
        except (UserError, MemoryError):
            raise
        except Exception as error:
            place = raised_at(error, self.location)
            raise self.error(f"raised {type(error).__name__}: {error}", advice, place) from error

    def require_parameters(self, count: int, advice: str) -> None:
        signature = inspect.signature(self.function)
        try:
            signature.bind(*range(count))
        except TypeError:
            raise self.error(f"takes {signature}, but is given {count} arguments", advice) from None

    def tensors_in(self, result: Any) -> list[Tensor]:
        """What the function returned, as a list."""
        items = list(result) if isinstance(result, list | tuple) else [result]
        if not items or not all(isinstance(item, Tensor) for item in items):
            found = ", ".join(type(item).__name__ for item in items) or "nothing"
            raise self.error(f"returns {found}", "Return a tensor, or a tuple of tensors.")
        return items

    def require_alike(self, given: Sequence[Tensor], wanted: Sequence[Tensor], whose: str) -> None:
        if len(given) != len(wanted) or not all(map(is_alike, given, wanted)):
            raise self.error(
                f"gives {describe(given)}, but {whose} gives {describe(wanted)}",
                "Make them agree in the number of results, and in each one's shape and dtype.",
            )


@dataclass(frozen=True)
class Outcome:
    """What became of a plugin at one place in a graph."""

    kind: str
    name: str
    location: str  # of the plugin
    subject: str  # what it was tried on
    reason: str | None = None  # why it did not apply

    @property
    def applied(self) -> bool:
        return self.reason is None

    def __str__(self) -> str:
        verdict = "applied to" if self.applied else "not applied to"
        reason = "" if self.applied else f": {self.reason}"
        return f'{self.kind} "{self.name}" ({self.location}) {verdict} {self.subject}{reason}'


def located(file: str, line: int) -> Location:
    return Location(file, line, linecache.getline(file, line).strip())


def mistake(problem: str, advice: str, location: Location) -> PluginError:
    return PluginError(f"{problem}\n  {location}  {location.code}\n  {advice}")


def raised_at(error: BaseException, plugin: Location) -> Location:
    """The innermost line of the plugin's file, or else of any file of the user's."""
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        return located(error.filename, error.lineno)
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if frame.filename == plugin.file]
    own = own or [frame for frame in frames if not frame.filename.startswith(_NOT_THE_USERS)]
    return located(own[-1].filename, own[-1].lineno or 0) if own else plugin


def is_alike(a: Tensor, b: Tensor) -> bool:
    """Sizes that agree only for some inputs, as `n // 2` and `(n + 1) // 2` do, get a guard."""
    is_same_kind = (a.dtype, a.device, a.dim()) == (b.dtype, b.device, b.dim())
    return is_same_kind and guard_or_false(sym_eq(a.shape, b.shape))


def has_same_strides(a: Tensor, b: Tensor) -> bool:
    """The stride of a unit axis means nothing."""
    axes = zip(a.shape, a.stride(), b.stride(), strict=True)
    return all(statically_known_true(n == 1) or statically_known_true(x == y) for n, x, y in axes)


def memory_order(x: Tensor) -> list[int] | None:
    """Its axes, from the outermost in memory. None if it may have gaps or overlaps."""
    order = [axis for axis, n in enumerate(x.shape) if statically_known_true(n == 1)]
    inner: list[int] = []
    step: Any = 1
    while rest := [axis for axis in range(x.dim()) if axis not in (*order, *inner)]:
        fitting = [axis for axis in rest if statically_known_true(x.stride(axis) == step)]
        if not fitting:
            return None
        inner.insert(0, fitting[-1])
        step = step * torch.sym_max(x.shape[fitting[-1]], 1)
    return order + inner


def is_dense(x: Tensor) -> bool:
    return memory_order(x) is not None


def describe(tensors: Sequence[Tensor]) -> str:
    return ", ".join(
        f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}"
        + ("" if x.is_cpu else f" on {x.device}")
        for x in tensors
    )
