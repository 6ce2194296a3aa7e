"""Asks a chip's real compiler about a program, with no device.

Acceptance proves that the ops and dtypes lower and that the tiles fit on the chip. It says nothing
of results, speed or launching.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from mfusion_backend.codegen.chips import Chip
from mfusion_backend.runtime import cache
from mfusion_backend.runtime.triton import workers
from mfusion_backend.runtime.triton.errors import is_overflow, require_triton
from mfusion_backend.runtime.triton.modules import Definition
from mfusion_backend.schedule.plan import Program


@dataclass(frozen=True)
class Verdict:
    """A rejection fills in `error` alone, and each backend leaves out the other's fields."""

    error: str = ""
    # Ascend
    ub_bytes: int | None = None
    scalar_loops: bool | None = None  # some loop handles one element at a time
    drops_masks: bool | None = None  # some load reads its whole block, whatever its mask says
    simt: bool | None = None  # on the 950, part of the kernel runs as SIMT threads
    multibuffered: bool | None = None  # some buffer alternates between slots
    # CUDA, for each thread
    registers: int | None = None
    spilled_bytes: int | None = None  # its stack, which a few math routines use too

    ir: str = field(default="", repr=False)  # on request: HIVM IR, or PTX

    @property
    def accepted(self) -> bool:
        return not self.error

    @property
    def does_not_fit(self) -> bool:
        return is_overflow(self.error)


class _Unsure(Exception):
    """Keeps a rejection out of the cache, as its cause may be a full disk or a killed compiler."""


def check(
    program: Program, chip: Chip, *, uses_cache: bool = False, keeps_ir: bool = False
) -> Verdict:
    require_triton(chip.backend)
    definition = Definition.of(program)

    def build() -> bytes:
        fields = workers.ask(chip.backend, definition, chip.arch, chip.cores)
        if "error" in fields and not is_overflow(fields["error"]):
            raise _Unsure(fields["error"])
        return json.dumps(fields if keeps_ir else fields | {"ir": ""}).encode()

    try:
        if uses_cache and not keeps_ir:
            data = cache.cached(
                ("verdict", _checker_version(), repr(chip), repr(definition)), build
            )
        else:
            data = build()
    except _Unsure as rejection:
        return Verdict(error=str(rejection))
    return Verdict(**json.loads(data))


def check_all(
    programs: Iterable[Program], chip: Chip, *, uses_cache: bool = False, keeps_ir: bool = False
) -> list[Verdict]:
    """A verdict for each program, in order. Programs that differ only in arguments share one."""
    keyed = [(repr(Definition.of(program)), program) for program in programs]
    distinct = dict(keyed)
    check_one = functools.partial(check, chip=chip, uses_cache=uses_cache, keeps_ir=keeps_ir)
    with ThreadPoolExecutor(workers.capacity()) as threads:
        verdicts = dict(zip(distinct, threads.map(check_one, distinct.values()), strict=True))
    return [verdicts[key] for key, _ in keyed]


@functools.cache
def _checker_version() -> str:
    """Changes with Triton, and with the code that reads its output."""
    digest = hashlib.sha256()
    for distribution in ("triton", "triton-ascend", "pytorch-triton"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            digest.update(f"{distribution} {importlib.metadata.version(distribution)}".encode())
    for name in ("modules", "worker/compiling", "worker/ascend", "worker/cuda"):
        digest.update((Path(__file__).parent / f"{name}.py").read_bytes())
    return digest.hexdigest()
