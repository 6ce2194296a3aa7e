"""Identifies the installed code, for the keys of the cache."""

import functools
from pathlib import Path

import torch


@functools.cache
def describe_installation() -> str:
    """Covers each of the package's files, since an editable install changes within a version."""
    package = Path(__file__).parent
    files = ((path, path.stat()) for kind in ("py", "so") for path in package.rglob(f"*.{kind}"))
    sources = sorted((str(path), status.st_size, status.st_mtime_ns) for path, status in files)
    return repr((sources, torch.__version__, torch.version.git_version))
