"""Finds or builds the binaries of Ascend C kernels, and loads them into this process."""

import ctypes
import functools
import platform
import tempfile
import threading
from collections.abc import Sequence

import torch

from mfusion_backend.codegen.chips import Chip
from mfusion_backend.errors import UserError
from mfusion_backend.runtime import cache
from mfusion_backend.runtime.ascendc import compilers, model, precompiled
from mfusion_backend.runtime.ascendc.kernel import AscendCKernel
from mfusion_backend.runtime.device import indexed, using
from mfusion_backend.schedule.plan import AscendCode

# ACL ties a binary to one device, so each device gets a copy of its own.
_libraries: dict[tuple[str, torch.device], tuple[ctypes.CDLL, bytes]] = {}
_lock = threading.Lock()


def load_all(codes: Sequence[AscendCode], chip: Chip, device: torch.device) -> list[AscendCKernel]:
    """Builds in parallel what has no binary yet. On the CPU, kernels run on the host model."""
    is_modelled = device.type == "cpu"
    device = device if is_modelled else indexed(device)
    with _lock:
        missing = {code.key: code for code in codes if (code.key, device) not in _libraries}
        if missing and is_modelled:
            model.address("mfusion_model_run")  # loads the model, which the kernels call
        with compilers.thread_pool() as pool:
            binaries = pool.map(_model_binary if is_modelled else _npu_binary, missing.values())
            for code, binary in zip(missing.values(), binaries, strict=True):
                load = _load if is_modelled else functools.partial(_load_on, device)
                _libraries[code.key, device] = load(code, binary), binary
    loaded = ((code, *_libraries[code.key, device]) for code in codes)
    return [
        AscendCKernel(code, library, device, chip.cores, data) for code, library, data in loaded
    ]


def _model_binary(code: AscendCode) -> bytes:
    key = ("ascendc model", model.version(), platform.machine(), code.key)
    build = functools.partial(compilers.build_for_model, code)
    return cache.cached(key, build) if code.binary is None else code.binary


def _npu_binary(code: AscendCode) -> bytes:
    if code.binary is not None:
        return code.binary
    key = ("ascendc", platform.machine(), compilers.binary_name(code))
    build = functools.partial(compilers.build_for_npu, code)
    return precompiled.find(code) or cache.cached(key, build)


def _load_on(device: torch.device, code: AscendCode, binary: bytes) -> ctypes.CDLL:
    try:
        with using(device):
            return _load(code, binary)
    except OSError as error:
        if code.binary is not None:
            raise
        raise UserError(
            f"kernel {code.name} could not be loaded: {error}. If another release of CANN built "
            f"it, empty {cache.cache_folder()} and the folders in {precompiled.VARIABLE}"
        ) from None


def _load(code: AscendCode, binary: bytes) -> ctypes.CDLL:
    """From a private copy: the bytes that were checked are those that run."""
    with tempfile.NamedTemporaryFile(prefix=f"mfusion-{code.key[:16]}-", suffix=".so") as file:
        file.write(binary)
        file.flush()
        return ctypes.CDLL(file.name)
