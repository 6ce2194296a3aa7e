"""What can go wrong around Triton."""

import importlib.util
import re
from pathlib import Path
from typing import Literal

from mfusion_backend.errors import UserError
from mfusion_backend.runtime.triton.distribution import describe_repair

_OVERFLOW = re.compile(
    r"\b(ub|cbuf|cc|ca|cb) overflow"  # Ascend's unified buffer, L1 and L0
    r"|out of resource|too many resources requested|uses too much (shared|local) data"
    r"|insufficient registers|register allocation failed",
    re.IGNORECASE,
)
INSTALL_TRITON_ASCEND = (
    'triton-ascend: on Python 3.12 to 3.14, pip install "triton-ascend>=3.6,<3.7"'
)


class DoesNotFit(Exception):
    """A program needs more on-chip memory than the chip has. Smaller tiles may fit."""


class TritonMissing(UserError):
    """Triton, or its Ascend backend, is not installed."""


class WorkerError(RuntimeError):
    """A worker process failed. The message holds its own account."""


def is_overflow(error: BaseException | str) -> bool:
    """Whether a compiler's error says that the program does not fit on the chip."""
    return bool(_OVERFLOW.search(str(error)))


def has_triton(backend: Literal["npu", "cuda"] | None = None) -> bool:
    """Whether Triton is installed, and can compile for `backend`. It imports nothing."""
    spec = importlib.util.find_spec("triton")
    if spec is None or spec.origin is None or (backend != "cuda" and describe_repair()):
        return False
    folder = {"npu": "ascend", "cuda": "nvidia", None: ""}[backend]
    return (Path(spec.origin).parent / "backends" / folder).is_dir()


def require_triton(backend: Literal["npu", "cuda"] | None = None) -> None:
    if has_triton(backend):
        return
    if repair := describe_repair():
        raise TritonMissing(repair)
    if backend == "cuda":
        raise TritonMissing("Triton kernels for CUDA need Triton: pip install triton")
    raise TritonMissing(f"Triton kernels for Ascend need {INSTALL_TRITON_ASCEND}")
