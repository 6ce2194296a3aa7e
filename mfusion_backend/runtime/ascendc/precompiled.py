"""Folders of kernels that were built ahead of time. Nothing is evicted from them.

sources/NAME.asc
build.sh                             builds the sources that have no binary yet
dav-2201-MACHINE/NAME.so             MACHINE is the host's, as `uname -m` prints it
dav-2201-MACHINE/NAME.so.sha256      as `sha256sum` prints it
"""

import contextlib
import hashlib
import os
import platform
import shlex
import stat
import uuid
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from mfusion_backend.runtime import cache
from mfusion_backend.runtime.ascendc.compilers import ARCHITECTURE, BISHENG, binary_name
from mfusion_backend.schedule.plan import AscendCode

VARIABLE = "MFUSION_PRECOMPILED"

_SCRIPT = f"""\
#!/bin/sh
# Usage: sh build.sh [JOBS]. Builds the kernels beside it with CANN's bisheng, and needs no NPU.
set -eu
cd "$(dirname "$0")"
command -v {BISHENG[0]} > /dev/null || {{ echo "{BISHENG[0]} is not on the PATH" >&2; exit 1; }}
binaries="{ARCHITECTURE}-$(uname -m)"
mkdir -p "$binaries"
cd "$binaries"
find ../sources -name '*.asc' -print0 | xargs -0 -r -n 1 -P "${{1:-$(nproc)}}" sh -euc '
  library="$(basename "$0" .asc).so"
  sha256sum --check --status "$library.sha256" 2> /dev/null && exit
  {shlex.join(BISHENG)} "$0" -o "$library"
  sha256sum "$library" > "$library.sha256"
'
"""


@dataclass(frozen=True)
class Folder:
    path: Path

    @property
    def script(self) -> Path:
        return self.path / "build.sh"

    @property
    def binaries(self) -> Path:
        return self.path / f"{ARCHITECTURE}-{platform.machine()}"

    def write_sources(self, codes: Iterable[AscendCode]) -> None:
        for code in codes:
            _write(self.path / "sources" / f"{binary_name(code)}.asc", code.source.encode())
        _write(self.script, _SCRIPT.encode())

    def write_binary(self, code: AscendCode, binary: bytes) -> None:
        library, checksum = self._files(code)
        _write(library, binary)
        _write(checksum, _checksum(library, binary))

    def read_binary(self, code: AscendCode) -> bytes | None:
        library, checksum = self._files(code)
        try:
            expected, binary = checksum.read_bytes(), library.read_bytes()
        except FileNotFoundError:
            return None
        except OSError as error:
            _ignore(library, f"it cannot be read: {error}")
            return None
        if any(x.stat().st_mode & stat.S_IWOTH for x in (self.path, self.binaries, library)):
            _ignore(library, "any user can replace it. Run `chmod -R o-w` on its folder")
        elif expected != _checksum(library, binary):
            _ignore(library, "it is damaged. Precompile it again")
        else:
            return binary
        return None

    def _files(self, code: AscendCode) -> tuple[Path, Path]:
        name = f"{binary_name(code)}.so"
        return self.binaries / name, self.binaries / f"{name}.sha256"


def default_folder() -> Folder:
    return Folder(cache.lasting_folder("precompiled"))


def searched_folders() -> list[Folder]:
    named = filter(None, os.environ.get(VARIABLE, "").split(os.pathsep))
    folders = [Folder(Path(name).expanduser()) for name in named]
    for folder in folders:
        if not folder.binaries.is_dir():
            _ignore(folder.path, f"it has no {folder.binaries.name}. Check {VARIABLE}")
    with contextlib.suppress(OSError):
        folders.append(default_folder())
    return [folder for folder in folders if folder.binaries.is_dir()]


def find(code: AscendCode) -> bytes | None:
    return next(filter(None, (folder.read_binary(code) for folder in searched_folders())), None)


def _checksum(library: Path, binary: bytes) -> bytes:
    return f"{hashlib.sha256(binary).hexdigest()}  {library.name}\n".encode()


def _ignore(path: Path, reason: str) -> None:
    warnings.warn(f"mfusion is ignoring the precompiled {path}: {reason}.", stacklevel=1)


def _write(path: Path, data: bytes) -> None:
    """Atomically, as other processes may be loading from the folder."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{uuid.uuid4().hex}.draft")
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
