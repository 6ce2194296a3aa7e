"""Runs Triton kernels on CPU tensors, in Triton's interpreter.

The launcher takes them for CPU kernels, whose routine is a callback that asks a worker process.
"""

import ctypes
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from mfusion_backend.errors import PluginError
from mfusion_backend.ir.graph import Failure
from mfusion_backend.runtime.launcher import Library
from mfusion_backend.runtime.triton import workers
from mfusion_backend.runtime.triton.errors import WorkerError
from mfusion_backend.runtime.triton.modules import Definition
from mfusion_backend.runtime.triton.worker.messages import Buffer, Change, Outcome, Region, Run
from mfusion_backend.schedule.plan import (
    Code,
    HostScalar,
    Pointer,
    Routine,
    TritonCode,
    format_assertion_message,
)

# The first two parameters of a `Routine`: a single task has no use for the rest.
_ROUTINE = ctypes.CFUNCTYPE(
    ctypes.c_int32, ctypes.POINTER(ctypes.c_size_t), ctypes.POINTER(ctypes.c_int64)
)
_DEFERRED_STATUS = 1


class _Call(threading.local):
    """How this thread's latest launch went."""

    is_complete = False
    error: BaseException | None = None


_call = _Call()


class _Deferred(Exception):
    """A routine can only return a status. The launcher raises this, and gets the real error."""

    def __new__(cls, message: str) -> Any:
        error, _call.error = _call.error, None
        return error or WorkerError(message)


def interpreted(code: TritonCode) -> tuple[Code, Library]:
    """A stand-in for `code` that `link` takes, and the library of its routines."""
    library = Callbacks(code)
    phases = ((Routine("run", tasks=1, work=0),), (Routine("confirm", tasks=1, work=0),))
    source = "\n\n".join(dict.fromkeys(program.source for program in code.programs))
    failure = Failure(_Deferred, f"kernel {code.name} was interrupted")
    return Code(code.name, source, phases, library.sizes, code.workspaces, 0, (failure,)), library


class Callbacks:
    def __init__(self, code: TritonCode) -> None:
        self.code = code
        sizes = [span for _, span in code.buffers]
        for program in code.programs:
            sizes += [a for a in program.arguments if not isinstance(a, Pointer | HostScalar)]
            sizes.append(program.grid)
        self.sizes = tuple(dict.fromkeys(sizes))
        self._routines = {"run": _ROUTINE(self._run), "confirm": _ROUTINE(_confirm)}

    def address(self, symbol: str) -> int:
        return ctypes.cast(self._routines[symbol], ctypes.c_void_p).value or 0

    def _run(self, addresses: Any, sizes: Any) -> int:
        try:
            _call.is_complete, _call.error = False, None
            values = dict(zip(self.sizes, sizes[: len(self.sizes)], strict=True))
            _launch(self.code, addresses[: len(self.code.buffers)], values)
            _call.is_complete = True
        except BaseException as error:
            _call.error = error
            return _DEFERRED_STATUS
        return 0


def _confirm(addresses: Any, sizes: Any) -> int:
    """A Ctrl-C can end `_run` before its `try`, and ctypes then drops it and returns any status."""
    is_complete, _call.is_complete = _call.is_complete, False
    return 0 if is_complete else _DEFERRED_STATUS


def _launch(code: TritonCode, addresses: Sequence[int], values: dict[Any, int]) -> None:
    def argument(value: Any) -> int | float:
        if isinstance(value, HostScalar):
            return _element(addresses[value.position], code.buffers[value.position][0])
        return value.position if isinstance(value, Pointer) else values[value]

    runs = [
        Run(Definition.of(program), tuple(map(argument, program.arguments)), values[program.grid])
        for program in code.programs
        if values[program.grid] > 0
    ]
    if not runs:
        return
    lengths = [max(values[span], 0) * dtype.itemsize for dtype, span in code.buffers]
    tensors = len(lengths) - len(code.workspaces)
    extents, buffers = _merge_overlaps(addresses[:tensors], lengths[:tensors])
    regions = [Region(len(extent), _read(extent.start, len(extent))) for extent in extents]
    for length in lengths[tensors:]:
        buffers.append(Buffer(len(regions), 0, length))
        regions.append(Region(length, None))

    outcome: Outcome = workers.ask("interpreter", regions, buffers, runs)
    for failure in code.failures:
        # Kernels in older artifacts assert with the bare message.
        if outcome.failed_assertion in (format_assertion_message(failure), failure.message):
            raise failure.exception(failure.message)
    if outcome.error is not None or outcome.failed_assertion is not None:
        account = outcome.error or f"assertion failed: {outcome.failed_assertion}"
        problem = f"kernel {code.name} failed in Triton's interpreter"
        if place := code.written_at:
            raise PluginError(
                f"{problem}\n  {place}  {place.code}\n"
                f"  Correct the kernel, or the arguments of this launch.\n{account}"
            )
        raise WorkerError(f"{problem}:\n{account}")
    for change in outcome.changes:
        _write(extents[change.region].start, change)


def _merge_overlaps(
    addresses: Sequence[int], lengths: Sequence[int]
) -> tuple[list[range], list[Buffer]]:
    """Disjoint extents of memory, and where in them each buffer lies."""
    extents: list[range] = []
    buffers = {}
    for position in sorted(range(len(addresses)), key=addresses.__getitem__):
        start, end = addresses[position], addresses[position] + lengths[position]
        if extents and (start < extents[-1].stop or start == extents[-1].start):
            extents[-1] = range(extents[-1].start, max(extents[-1].stop, end))
        else:
            extents.append(range(start, end))
        buffers[position] = Buffer(len(extents) - 1, start - extents[-1].start, end - start)
    return extents, [buffers[position] for position in sorted(buffers)]


def _read(address: int, length: int) -> bytes:
    return bytes((ctypes.c_uint8 * length).from_address(address)) if length else b""


def _write(address: int, change: Change) -> None:
    memory = np.ctypeslib.as_array((ctypes.c_uint8 * len(change.contents)).from_address(address))
    selected = np.frombuffer(change.selected, np.bool_)
    np.copyto(memory, np.frombuffer(change.contents, np.uint8), where=selected)


def _element(address: int, dtype: torch.dtype) -> int | float:
    return torch.frombuffer(bytearray(_read(address, dtype.itemsize)), dtype=dtype).item()
