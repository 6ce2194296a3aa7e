"""What the name `tl` means to an interpreted kernel: Triton's language, with checks added.

Triton itself is left as it is. The names are rebound in the generated module alone.
"""

import ast
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import triton.language as tl
from numpy.typing import NDArray
from triton.runtime.interpreter import InterpretedFunction, interpreter_semantic

from mfusion_backend.runtime.triton.worker import combining
from mfusion_backend.runtime.triton.worker.memory import Memory
from mfusion_backend.runtime.triton.worker.tensors import plain, scalar, to_array


class FailedAssertion(Exception):
    """Carries the message of a `tl.device_assert`."""


class Subroutine:
    """A `triton.jit` function, less the milliseconds that the interpreter spends on each call to
    set up the language again."""

    def __init__(self, function: Any) -> None:
        self.fn = function.fn  # what the interpreter calls a combiner by
        self._rewrite = function.rewrite

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._rewrite()(*args, **kwargs)

    @functools.cached_property
    def has_branches(self) -> bool:
        nodes = ast.walk(ast.parse(inspect.getsource(self.fn)))
        return any(isinstance(node, ast.If | ast.IfExp | ast.BoolOp) for node in nodes)


class Language:
    def __init__(self) -> None:
        self.memory = Memory((), ())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)  # or the interpreter would take this for one of its modules
        value = getattr(tl, name)
        if name.startswith("atomic_"):
            return functools.partial(self._atomic, value)
        return Subroutine(value) if isinstance(value, InterpretedFunction) else value

    def load(self, pointer: Any, mask: Any = None, *args: Any, **kwargs: Any) -> Any:
        _access(self.memory.load, pointer, mask)
        return tl.load(pointer, mask, *args, **kwargs)

    def store(self, pointer: Any, value: Any, mask: Any = None, **kwargs: Any) -> Any:
        _access(self.memory.store, pointer, mask)
        return tl.store(pointer, value, mask, **kwargs)

    def _atomic(self, update: Callable[..., Any], pointer: Any, *args: Any, **kwargs: Any) -> Any:
        has_mask = len(args) > 1 and update is not tl.atomic_cas
        for note in (self.memory.load, self.memory.store):
            _access(note, pointer, args[1] if has_mask else kwargs.get("mask"))
        return update(pointer, *args, **kwargs)

    def device_assert(self, cond: Any, msg: str = "", mask: Any = None) -> None:
        """The interpreter's own does nothing, whatever the `debug` option."""
        if not _where(to_array(cond), mask).all():
            raise FailedAssertion(plain(msg))

    def range(self, *bounds: Any, **options: Any) -> Iterator[Any]:
        """Counts in tensors, as compiled code does. The interpreter's own loops count in Python
        integers, and fail on a run-time bound from numpy 2.4 on."""
        values = [int(to_array(bound)) for bound in bounds]
        if "step" in options:
            return self.range(*(0, *bounds)[-2:], options["step"])
        is_wide = any(interpreter_semantic.to_tensor(b).dtype.int_bitwidth > 32 for b in bounds)
        return (scalar(value, tl.int64 if is_wide else tl.int32) for value in range(*values))

    def reduce(self, input: Any, axis: Any, combine_fn: Any, keep_dims: bool = False) -> Any:
        return _apply(combining.reduce, tl.reduce, input, axis, combine_fn, keep_dims)

    def associative_scan(
        self, input: Any, axis: Any, combine_fn: Any, reverse: bool = False
    ) -> Any:
        return _apply(combining.scan, tl.associative_scan, input, axis, combine_fn, reverse)


def _apply(
    by_tile: Callable[..., list[Any]],
    by_element: Callable[..., Any],
    input: Any,
    axis: Any,
    combine: Any,
    flag: bool,
) -> Any:
    if not isinstance(combine, Subroutine) or combine.has_branches:
        return by_element(input, axis, combine, flag)
    if isinstance(input, tuple):
        return tuple(by_tile(input, plain(axis), combine, flag))
    return by_tile([input], plain(axis), combine, flag)[0]


def _access(note: Callable[[NDArray[Any], int], None], pointer: Any, mask: Any) -> None:
    addresses = _where(to_array(pointer), mask)
    if addresses.size:
        note(addresses, max(pointer.dtype.element_ty.primitive_bitwidth // 8, 1))


def _where(array: NDArray[Any], mask: Any) -> NDArray[Any]:
    if plain(mask) is None:
        return array.ravel()
    array, selected = np.broadcast_arrays(array, to_array(mask).astype(bool))
    return np.asarray(array[selected])
