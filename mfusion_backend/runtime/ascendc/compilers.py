"""Turns Ascend C into shared libraries: with CANN's compiler, or against the host model."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from mfusion_backend.errors import UserError
from mfusion_backend.runtime import cache
from mfusion_backend.runtime.ascendc import model
from mfusion_backend.schedule.plan import AscendCode

ARCHITECTURE = "dav-2201"
BISHENG = ("bisheng", "-shared", "-fPIC", "-O3", f"--npu-arch={ARCHITECTURE}")
GET_BISHENG = "install the CANN toolkit and source its set_env.sh"


class CompilerMissing(UserError):
    """A kernel has no binary, and there is nothing to build one with."""


class BuildError(RuntimeError):
    """A compiler failed. The message holds its own account."""


def has_bisheng() -> bool:
    return shutil.which(BISHENG[0]) is not None


def binary_name(code: AscendCode) -> str:
    """It leaves out the compiler's version, which a machine with no compiler could not ask for."""
    return cache.digest([code.key, *BISHENG])[:32]


def build_for_npu(code: AscendCode) -> bytes:
    if not has_bisheng():
        raise CompilerMissing(
            f"kernel {code.name} is not precompiled, and bisheng is not on the PATH. To build "
            f"Ascend C here, {GET_BISHENG}. Or run `mfusion precompile` on a machine that has "
            "it, or let Triton generate the kernel: pip install triton-ascend"
        )
    return _build(code, ".asc", lambda source, library: [*BISHENG, source, "-o", library])


def build_for_model(code: AscendCode) -> bytes:
    return _build(code, ".cpp", model.compile_command)


def thread_pool(jobs: int | None = None) -> ThreadPoolExecutor:
    """Each thread waits for one compiler."""
    return ThreadPoolExecutor(jobs or os.cpu_count(), thread_name_prefix="mfusion-ascendc")


def _build(
    code: AscendCode, suffix: str, command: Callable[[Path, Path], Sequence[str | Path]]
) -> bytes:
    with tempfile.TemporaryDirectory(prefix="mfusion-") as folder:
        source, library = Path(folder, f"kernel{suffix}"), Path(folder, "kernel.so")
        source.write_text(code.source, encoding="utf-8")
        arguments = command(source, library)
        run = subprocess.run(arguments, cwd=folder, capture_output=True, errors="replace")
        if run.returncode != 0:
            account = run.stdout + run.stderr
            raise BuildError(f"{arguments[0]} could not build kernel {code.name}:\n{account}")
        return library.read_bytes()
