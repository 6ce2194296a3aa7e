"""The container: a ZIP file of JSON documents, machine code and tensors, each with a checksum.

manifest.json     the format's version, what the file needs of a machine, and what it holds
programs/N.json   a linked program each
code/N            object code, a shared library or a device's binary
tensors/N         the little-endian bytes of a tensor, or of several that share memory
"""

import contextlib
import ctypes
import json
import os
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from io import BufferedIOBase
from typing import IO, Any

import torch

FORMAT = "mfusion artifact"
# Files hold the launcher's records as they are. So a change to the fields of a record, or to the
# way that a kernel is called, needs a new version here and a translation where the old one is read.
VERSION = 2
MAX_ENTRY_BYTES = 1 << 30  # of all but tensors, which are not compressed and so cannot swell

_MANIFEST = "manifest.json"
_LOCAL_HEADER = struct.Struct("<26xHH")  # it ends with the lengths of two fields that follow it
_LEAST_SHARED_BYTES = 1 << 18  # a smaller checksum takes less than handing it to a thread
_MALFORMED = (LookupError, TypeError, ValueError, RecursionError)
# What `zipfile` raises, depending on which byte is wrong.
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    struct.error,
    EOFError,
    OSError,
    RuntimeError,
    *_MALFORMED,
)


class ArtifactError(Exception):
    """A compiled function cannot be saved, or a file cannot be loaded here."""


class Writer:
    def __init__(self, file: IO[bytes]) -> None:
        self._zip = zipfile.ZipFile(file, "w")
        self._code: dict[bytes, str] = {}

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, *exception: object) -> None:
        self._zip.close()

    def add_manifest(self, contents: dict[str, Any]) -> None:
        self._add_json(_MANIFEST, {**contents, "format": FORMAT, "version": VERSION})

    def add_program(self, document: Any) -> str:
        return self._add_json(f"programs/{len(self._zip.filelist)}.json", document)

    def add_code(self, data: bytes) -> str:
        if data not in self._code:
            self._code[data] = self._add(f"code/{len(self._zip.filelist)}", data)
        return self._code[data]

    def add_tensor(self, flat: torch.Tensor) -> str:
        entry = zipfile.ZipInfo(f"tensors/{len(self._zip.filelist)}")
        self._zip.writestr(entry, _memory_of(flat))
        return entry.filename

    def copy_programs(self, source: "Reader") -> None:
        """With their code, and under the same names."""
        for name in source.names():
            if name.startswith(("programs/", "code/")):
                self._add(name, source.code(name))

    def _add_json(self, name: str, document: Any) -> str:
        return self._add(name, json.dumps(document, separators=(",", ":")).encode())

    def _add(self, name: str, data: bytes) -> str:
        # A bare `ZipInfo` has a fixed date, so equal programs give equal files.
        self._zip.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
        return name


class Reader:
    """Reads and checks every entry at once, so the file may then be replaced or removed."""

    def __init__(self, file: BufferedIOBase, name: str) -> None:
        self.name = name
        is_zip = b"PK".startswith(file.read(2))
        if not is_zip:
            raise self._foreign()
        with self.blaming_the_file(_DAMAGE), zipfile.ZipFile(file) as archive:
            if _MANIFEST not in archive.namelist():
                raise self._foreign()
            self.manifest = json.loads(_read(archive, archive.getinfo(_MANIFEST)))
            self._check_version()
            tensors = [x for x in archive.infolist() if x.filename.startswith("tensors/")]
            others = [x for x in archive.infolist() if not x.filename.startswith("tensors/")]
            self._entries = {x.filename: _read(archive, x) for x in others}
            self._tensors = _read_tensors(file, tensors)

    def names(self) -> list[str]:
        return list(self._entries)

    def document(self, name: str) -> Any:
        return json.loads(self._entries[name])

    def code(self, name: str) -> bytes:
        return self._entries[name]

    def take_tensor(self, name: str) -> torch.Tensor:
        """Its bytes. They are given up, so that a device's tensor leaves no copy on the host."""
        return self._tensors.pop(name)

    @contextlib.contextmanager
    def blaming_the_file(self, errors: tuple[type[Exception], ...] = _MALFORMED) -> Iterator[None]:
        try:
            yield
        except errors as error:
            raise ArtifactError(
                f"{self.name} is truncated or damaged ({type(error).__name__}: {error}). "
                "Copy it again, or save it again"
            ) from error

    def _foreign(self) -> ArtifactError:
        return ArtifactError(
            f"{self.name} is not an mfusion artifact. To make one, call `save` on what "
            "`mfusion_backend.compile` returns; it also takes the result of `torch.export.load`"
        )

    def _check_version(self) -> None:
        manifest = self.manifest
        if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
            raise self._foreign()
        if type(version := manifest["version"]) is not int or version < 1:
            raise ValueError(f"the version is {version!r}")
        if version > VERSION:
            raise ArtifactError(
                f"{self.name} has format version {version}, and this mfusion reads up to "
                f"version {VERSION}. Upgrade mfusion to load it"
            )


def _read(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> bytes:
    if entry.file_size > MAX_ENTRY_BYTES:
        raise ValueError(f"{entry.filename} has more than {MAX_ENTRY_BYTES:,} bytes")
    return archive.read(entry)


def _read_tensors(
    file: BufferedIOBase, entries: Sequence[zipfile.ZipInfo]
) -> dict[str, torch.Tensor]:
    """`zipfile` would copy each byte twice, and wait for its checksum."""

    def check(entry: zipfile.ZipInfo, memory: memoryview) -> None:
        if zlib.crc32(memory) != entry.CRC:
            raise ValueError(f"{entry.filename} has the wrong checksum")

    if sum(entry.file_size for entry in entries) > file.seek(0, os.SEEK_END):
        raise ValueError("its tensors are larger than the file")
    tensors, checks = {}, []
    with ThreadPoolExecutor(torch.get_num_threads(), "mfusion-load") as pool:
        for entry in entries:
            file.seek(entry.header_offset)
            file.seek(sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))), os.SEEK_CUR)
            tensors[entry.filename] = torch.empty(entry.file_size, dtype=torch.uint8, device="cpu")
            file.readinto(memory := _memory_of(tensors[entry.filename]))
            if entry.file_size < _LEAST_SHARED_BYTES:
                check(entry, memory)
            else:
                checks.append(pool.submit(check, entry, memory))
    for done in checks:
        done.result()
    return tensors


def _memory_of(flat: torch.Tensor) -> memoryview:
    """Valid while the tensor lives. `numpy` would forbid resizing its storage from then on."""
    return memoryview((ctypes.c_char * flat.nbytes).from_address(flat.data_ptr())).cast("B")
