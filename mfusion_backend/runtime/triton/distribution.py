"""Detects a triton-ascend whose files a later install of `triton` has replaced.

Both distributions own the `triton` package, and a CUDA build of torch requires another `triton`
than triton-ascend does, so any `pip install` that involves torch may cause this. As a script, this
prints the requirements to reinstall, one on a line. It imports neither torch nor Triton.
"""

import functools
import shlex
import sys
from importlib import metadata
from pathlib import Path

_COMPILER_LIBRARY = "triton/_C/libtriton.so"


@functools.cache
def find_overwritten_requirements() -> tuple[str, ...]:
    """Returns the requirements to reinstall, in order, or none if triton-ascend is intact."""
    ascend = next(iter(metadata.distributions(name="triton-ascend")), None)
    if ascend is None:
        return ()
    # `Distribution.files` omits deleted files, as after `pip uninstall triton`.
    library = next((x for x in ascend.files or () if str(x) == _COMPILER_LIBRARY), None)
    if library is not None and Path(str(library.locate())).stat().st_size == library.size:
        return ()
    pinned = [x.partition(";")[0] for x in ascend.requires or () if x.startswith("triton==")]
    return (*pinned, f"triton-ascend=={ascend.version}")


def describe_repair() -> str | None:
    """Returns the problem and the commands that repair it, or None if there is no problem."""
    if not (requirements := find_overwritten_requirements()):
        return None
    pip = [sys.executable, "-m", "pip", "install", "--force-reinstall", "--no-deps"]
    commands = "".join(f"\n  {shlex.join([*pip, requirement])}" for requirement in requirements)
    return f"pip has replaced or removed triton-ascend's files. To repair it, run:{commands}"


if __name__ == "__main__":
    print(*find_overwritten_requirements(), sep="\n")
