"""The host model of Ascend C: how to compile a kernel for it, and what it counted."""

import ctypes
import hashlib
import os
import shlex
import shutil
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import cache
from importlib.resources import files
from pathlib import Path

_SOURCES = Path(str(files("mfusion_backend.ascendc_sources")))
_LIBRARY = Path(__file__).parents[2] / f"_ascendc_model{sysconfig.get_config_var('EXT_SUFFIX')}"

_FLAGS = (
    "-std=c++17",
    "-O0",
    "-pipe",
    "-shared",
    "-fPIC",
    "-ffp-contract=off",
    "-fvisibility-inlines-hidden",
    # A broken rule unwinds the kernel, and must not run the checks in its destructors.
    "-fno-exceptions",
    "-funwind-tables",
    "-Werror=double-promotion",  # the chip has no double
    # Every kernel library exports the same names.
    "-Wl,-Bsymbolic",
    # The model brings the C and C++ libraries with it, and reading them is most of a link's time.
    "-nodefaultlibs",
)

_Observer = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_int64), ctypes.c_int32)


@dataclass(frozen=True)
class CoreCounters:
    """What one core did in one launch. The fields mirror `MfusionCoreCounters` in run.h."""

    bytes_read: int
    bytes_written: int
    double_buffered_bytes: int
    copies: int
    vector_instructions: int
    vector_repeats: int
    scalar_ub_accesses: int
    scalar_gm_accesses: int
    cube_multiplications: int
    peak_ub_bytes: int

    @property
    def bytes_moved(self) -> int:
        return self.bytes_read + self.bytes_written


@dataclass(frozen=True)
class Counters(CoreCounters):
    """One launch: the sums over its `cores`, but the largest of their `peak_ub_bytes`."""

    cores: tuple[CoreCounters, ...]


def compile_command(source: Path, library: Path) -> list[str]:
    """Builds `source` for the model. Call `address` before loading the library."""
    compiler = shlex.split(os.environ.get("CXX") or "g++")
    if not compiler or shutil.which(compiler[0]) is None:
        from mfusion_backend.errors import UserError  # it loads Dynamo; an artifact must not

        raise UserError(
            f"Ascend C kernels need a C++ compiler to run on the host model, and "
            f"{shlex.join(compiler)} was not found. Install g++, or name a compiler in CXX."
        )
    includes = [f"-I{_SOURCES / 'model' / 'include'}", f"-I{_SOURCES / 'support'}"]
    paths = [str(source.absolute()), "-o", str(library.absolute())]
    return [*compiler, *_flags(), *includes, "-x", "c++", *paths, "-lgcc"]


def version() -> str:
    """A digest of all that shapes a compiled kernel besides its source."""
    return hashlib.sha256(_headers_digest() + shlex.join(_flags()).encode()).hexdigest()


def address(symbol: str) -> int:
    """The address of a function in run.h."""
    return ctypes.cast(_library()[symbol], ctypes.c_void_p).value or 0


@contextmanager
def counting() -> Iterator[list[Counters]]:
    """Yields a list that gains an entry for each launch that this thread completes meanwhile."""
    launches: list[Counters] = []
    names = [field.name for field in fields(CoreCounters)]

    def record(rows: "ctypes._Pointer[ctypes.c_int64]", blocks: int) -> None:
        table = [rows[block * len(names) : (block + 1) * len(names)] for block in range(blocks)]
        *sums, peaks = zip(*table, strict=True)
        totals = dict(zip(names, [*map(sum, sums), max(peaks)], strict=True))
        launches.append(Counters(**totals, cores=tuple(CoreCounters(*row) for row in table)))
        if outer:
            outer(rows, blocks)

    observer = _Observer(record)
    observe = ctypes.CFUNCTYPE(_Observer, _Observer)(address("mfusion_model_observe"))
    outer = observe(observer)
    try:
        yield launches
    finally:
        observe(outer)


def _flags() -> list[str]:
    return [*_FLAGS, *shlex.split(os.environ.get("CXXFLAGS", ""))]


@cache
def _headers_digest() -> bytes:
    headers = [*_SOURCES.glob("model/include/**/*.h"), *_SOURCES.glob("support/*.h")]
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in sorted(headers))).digest()


@cache
def _library() -> ctypes.CDLL:
    # Kernel libraries leave the model's symbols undefined, so they name no installed path.
    return ctypes.CDLL(str(_LIBRARY), mode=ctypes.RTLD_GLOBAL)
