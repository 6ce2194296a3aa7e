"""Runs the programs of a launch in Triton's interpreter."""

import functools
import traceback
import warnings
from collections.abc import Sequence

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction

from mfusion_backend.runtime.triton.modules import MODULE_PREFIX, load_module
from mfusion_backend.runtime.triton.worker.language import FailedAssertion, Language, Subroutine
from mfusion_backend.runtime.triton.worker.libdevice import LIBDEVICE
from mfusion_backend.runtime.triton.worker.memory import Memory
from mfusion_backend.runtime.triton.worker.messages import Buffer, Outcome, Region, Run
from mfusion_backend.runtime.triton.worker.tensors import scalar

_LANGUAGE = Language()


def handle(regions: Sequence[Region], buffers: Sequence[Buffer], runs: Sequence[Run]) -> Outcome:
    memory = _LANGUAGE.memory = Memory(regions, buffers)
    try:
        for run in runs:
            try:
                _launch(run, memory)
            except Exception as error:
                return _describe(error)
        return Outcome(memory.changes())
    finally:
        _LANGUAGE.memory = Memory((), ())


def _launch(run: Run, memory: Memory) -> None:
    definition = run.definition
    kernel = _kernels(definition.source)[definition.name]
    types = {name: type for name, type in definition.signature.items() if type != "constexpr"}
    arguments = {}
    for (name, type), value in zip(types.items(), run.arguments, strict=True):
        dtype = tl.str_to_ty(type, None)
        arguments[name] = scalar(memory.addresses[int(value)] if dtype.is_ptr() else value, dtype)
    # Masked lanes overflow and divide by zero as a matter of course.
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        kernel[(run.grid,)](**arguments, **definition.constants)


@functools.cache
def _kernels(source: str) -> dict[str, InterpretedFunction]:
    names = vars(load_module(source))
    kernels = {name: v for name, v in names.items() if isinstance(v, InterpretedFunction)}
    names.update({name: Subroutine(kernel) for name, kernel in kernels.items()})
    names.update(tl=_LANGUAGE, range=_LANGUAGE.range, libdevice=LIBDEVICE)
    # At a launch the interpreter sets up those of Triton's modules that it finds among the globals.
    names.update(_triton_language=tl, _triton_core=tl.core)
    return kernels


def _describe(error: BaseException) -> Outcome:
    while error.__cause__ is not None:
        error = error.__cause__
    if isinstance(error, FailedAssertion):
        return Outcome(failed_assertion=str(error))
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if frame.filename.startswith(MODULE_PREFIX)]
    lines = [*traceback.format_list(own or frames), *traceback.format_exception_only(error)]
    return Outcome(error="".join(lines))
