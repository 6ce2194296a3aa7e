"""What a kernel plugin returns: which kernel to launch, and how."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mfusion_backend.ir.graph import Location
from mfusion_backend.plugins.base import located


@dataclass(frozen=True)
class TritonLaunch:
    location: Location
    kernel: Any
    grid: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    language = "triton"


@dataclass(frozen=True)
class AscendLaunch:
    location: Location
    file: str | Path
    args: tuple[Any, ...]
    language = "ascendc"


def triton(kernel: Any, grid: Any, /, *args: Any, **kwargs: Any) -> TritonLaunch:
    """Stands for `kernel[(grid,)](*args, **kwargs)`.

    `kernel` is a `@triton.jit` function, or "file.py:function" beside the caller's file.
    """
    return TritonLaunch(_caller(), kernel, grid, args, kwargs)


def ascendc(file: str | Path, /, *args: Any) -> AscendLaunch:
    """Launches a source, or a precompiled `.so`, that lies beside the caller's file.

    Its tiling function gets the numbers in `args`; its launch gets all inputs and then all results.
    """
    return AscendLaunch(_caller(), file, args)


def cdiv(a: Any, b: Any) -> Any:
    """`a / b`, rounded up. Either may be a symbolic size."""
    return (a + b - 1) // b


def _caller() -> Location:
    frame = sys._getframe(2)
    return located(frame.f_code.co_filename, frame.f_lineno)
