"""Scripts that stand in for CANN's `bisheng`."""

import os
import shlex
from pathlib import Path

from mfusion_backend.runtime.ascendc import model

COPYING = 'cp "$source" "$library"'

_SCRIPT = """#!/bin/sh
set -eu
[ "$1 $2 $3 $4 $6" = "-shared -fPIC -O3 --npu-arch=dav-2201 -o" ]
source="$5" library="$7"
case "$source" in *.asc) ;; *) exit 1 ;; esac
echo >> "$0.runs"
"""


def install_bisheng(monkeypatch, folder, action):
    """Puts it on the PATH, and returns a function that counts its runs."""
    folder.mkdir(exist_ok=True)
    script, runs = folder / "bisheng", folder / "bisheng.runs"
    script.write_text(f"{_SCRIPT}{action}\n")
    script.chmod(0o755)
    runs.write_text("")
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
    return lambda: len(runs.read_text())


def compiling_with(shim):
    """Builds for the host model, with the `mfusion_launch` of `shim` around the kernel's own."""
    command = shlex.join(model.compile_command(Path("/SOURCE"), Path("/LIBRARY")))
    command = command.replace("/SOURCE", '"$source"').replace("/LIBRARY", '"$library"')
    return f"{command} -Dmfusion_launch=kernel_launch {shlex.quote(str(shim))}"
