"""Runs hand-written kernels on the host model, through its C API."""

import ctypes
import subprocess
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from mfusion_backend.runtime.ascendc import model


class Tiling(ctypes.Structure):
    _fields_ = (
        ("workspace_bytes", ctypes.c_int64),
        ("launches", ctypes.c_int32),
        ("key", ctypes.c_int32),
        ("blocks", ctypes.c_int64),
        ("option", ctypes.c_int64),
        ("count", ctypes.c_int64),
    )


class Refused(Exception):
    pass


@cache
def kernels(name):
    model.address("mfusion_model_run")
    with TemporaryDirectory() as folder:
        library = Path(folder, "kernels.so")
        subprocess.run(model.compile_command(Path(__file__).with_name(name), library), check=True)
        return ctypes.CDLL(str(library))


def run(launch, x, y, *, blocks=1, option=0, count=0, cores=4):
    """Returns the run's status, or raises the model's complaint."""
    pointer, int32 = ctypes.c_void_p, ctypes.c_int32
    signature = ctypes.CFUNCTYPE(int32, *[pointer] * 4, int32, int32, pointer, int32)
    workspace = torch.empty(256)
    status = signature(model.address("mfusion_model_run"))(
        ctypes.cast(launch, pointer),
        ctypes.byref(Tiling(workspace.nbytes, 1, 0, blocks, option, count)),
        (pointer * 2)(x.data_ptr(), y.data_ptr()),
        (ctypes.c_int64 * 2)(x.nbytes, y.nbytes),
        1,
        1,
        workspace.data_ptr(),
        cores,
    )
    if status < 0:
        error = ctypes.CFUNCTYPE(ctypes.c_char_p)(model.address("mfusion_model_error"))
        raise Refused(error().decode())
    return status
