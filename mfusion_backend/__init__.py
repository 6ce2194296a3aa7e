"""mfusion: a fusion compiler for PyTorch. Use it as `torch.compile(model, backend="mfusion")`."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mfusion_backend import fuse
    from mfusion_backend.errors import (
        AccuracyError,
        AccuracyWarning,
        FusionError,
        FusionWarning,
        GeneratorWarning,
        OptionError,
        PluginError,
    )
    from mfusion_backend.inductor import inductor_options
    from mfusion_backend.saving.archive import ArtifactError
    from mfusion_backend.tools.explain import explain
    from mfusion_backend.tools.report import Report
    from mfusion_backend.torch_version import UnsupportedTorchError
    from mfusion_backend.typed.artifact import load
    from mfusion_backend.typed.compiling import compile
    from mfusion_backend.typed.errors import ArgumentError, TraceError

__all__ = [
    "AccuracyError",
    "AccuracyWarning",
    "ArgumentError",
    "ArtifactError",
    "FusionError",
    "FusionWarning",
    "GeneratorWarning",
    "OptionError",
    "PluginError",
    "Report",
    "TraceError",
    "UnsupportedTorchError",
    "compile",
    "explain",
    "fuse",
    "inductor_options",
    "load",
]

# Most of these load Dynamo, and all load torch. Each user pays for what it uses alone.
_SUBMODULES = ("fuse", "mlir", "plugins", "typing")
_LAZY = {
    "AccuracyError": "errors",
    "AccuracyWarning": "errors",
    "ArgumentError": "typed.errors",
    "ArtifactError": "saving.archive",
    "FusionError": "errors",
    "FusionWarning": "errors",
    "GeneratorWarning": "errors",
    "OptionError": "errors",
    "PluginError": "errors",
    "Report": "tools.report",
    "TraceError": "typed.errors",
    "UnsupportedTorchError": "torch_version",
    "compile": "typed.compiling",
    "explain": "tools.explain",
    "inductor_options": "inductor",
    "load": "typed.artifact",
}


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
