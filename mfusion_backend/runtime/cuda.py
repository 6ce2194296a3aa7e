"""Loads kernels through the CUDA driver, for csrc/cuda_kernel.cpp to launch."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_void_p
from typing import Any

from mfusion_backend.runtime.linked import Route

# Attributes of a function, and then of a device.
_MAX_THREADS = 0
_STATIC_SHARED_BYTES = 1
_MAX_DYNAMIC_SHARED_BYTES = 8
_OPT_IN_SHARED_BYTES = 97

_DEFAULT_SHARED_BYTES = 48 << 10
_USED_BY_LAUNCHER = ("cuLaunchKernel", "cuCtxGetCurrent", "cuCtxSetCurrent", "cuGetErrorString")


def load(cubin: bytes, name: str, index: int, *, threads: int, shared_bytes: int) -> Route:
    """Loads function `name` on device `index`, which takes blocks of these dimensions."""
    context = _primary_context(index)
    with _current(context):
        module = _ask(c_void_p, "cuModuleLoadData", cubin)
        function = c_void_p(_ask(c_void_p, "cuModuleGetFunction", c_void_p(module), name.encode()))
        most_threads = _ask(c_int, "cuFuncGetAttribute", _MAX_THREADS, function)
        most_shared = _ask(c_int, "cuDeviceGetAttribute", _OPT_IN_SHARED_BYTES, _device(index))
        most_shared -= _ask(c_int, "cuFuncGetAttribute", _STATIC_SHARED_BYTES, function)
        if threads > most_threads or shared_bytes > most_shared:
            from mfusion_backend.runtime.triton.errors import DoesNotFit  # it loads Dynamo

            _call("cuModuleUnload", c_void_p(module))
            raise DoesNotFit(
                f"kernel {name} needs {threads} threads and {shared_bytes} bytes of shared memory, "
                f"but can have {most_threads} and {most_shared}"
            )
        if shared_bytes > _DEFAULT_SHARED_BYTES:
            _call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, shared_bytes)
    entry_points = (ctypes.cast(_driver()[symbol], c_void_p).value for symbol in _USED_BY_LAUNCHER)
    fields = (*entry_points, context, function.value, threads, shared_bytes)
    return Route("cuda", fields, origin=(cubin, name, threads, shared_bytes))


@functools.cache
def _driver() -> ctypes.CDLL:
    driver = ctypes.CDLL("libcuda.so.1")
    driver.cuInit(0)  # if this fails, so does the next call, which reports it
    return driver


def _device(index: int) -> int:
    return _ask(c_int, "cuDeviceGet", index)


@functools.cache
def _primary_context(index: int) -> int:
    """The context that PyTorch uses."""
    return _ask(c_void_p, "cuDevicePrimaryCtxRetain", _device(index))


@contextlib.contextmanager
def _current(context: int) -> Iterator[None]:
    _call("cuCtxPushCurrent_v2", c_void_p(context))
    try:
        yield
    finally:
        _ask(c_void_p, "cuCtxPopCurrent_v2")


def _ask(result_type: type[c_int | c_void_p], symbol: str, *arguments: Any) -> int:
    """Calls a function whose first parameter receives its result."""
    result = result_type()
    _call(symbol, byref(result), *arguments)
    return result.value or 0


def _call(symbol: str, *arguments: Any) -> None:
    if status := _driver()[symbol](*arguments):
        text = c_char_p()
        _driver().cuGetErrorString(status, byref(text))
        reason = (text.value or b"unknown").decode()
        raise RuntimeError(f"{symbol} failed with CUDA error {status}: {reason}")
