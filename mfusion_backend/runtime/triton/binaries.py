"""Compiles Triton kernels in this process, and loads them on a device."""

import contextlib
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from mfusion_backend.codegen.chips import Chip
from mfusion_backend.errors import InvalidIR
from mfusion_backend.runtime.device import indexed, using
from mfusion_backend.runtime.device_kernel import Argument, Binary
from mfusion_backend.runtime.triton import abi
from mfusion_backend.runtime.triton.errors import DoesNotFit, is_overflow, require_triton
from mfusion_backend.runtime.triton.modules import Definition, ast_source
from mfusion_backend.schedule.plan import HostScalar, Program, TritonCode

__all__ = ["Binary", "build", "build_all"]

_MOST_THREADS = 8  # beyond that they wait for the GIL, under which Triton's front end runs

# What became of each definition on each device. Triton keeps the cache on disk.
_outcomes: dict[tuple[str, Chip, torch.device], abi.Loaded | DoesNotFit] = {}
_lock = threading.Lock()  # also guards Triton's settings, which belong to the whole process


def build(code: TritonCode, chip: Chip, device: torch.device, *, uses_cache: bool) -> Binary:
    """Raises `DoesNotFit` if a program needs more on-chip memory than there is."""
    (outcome,) = build_all([code], chip, device, uses_cache=uses_cache)
    if isinstance(outcome, DoesNotFit):
        raise outcome
    return outcome


def build_all(
    codes: Sequence[TritonCode], chip: Chip, device: torch.device, *, uses_cache: bool
) -> list[Binary | DoesNotFit]:
    """Compiles on several threads. A later `build` that `uses_cache` finds the work done."""
    require_triton(chip.backend)
    device = indexed(device)

    def key(program: Program) -> tuple[str, Chip, torch.device]:
        return repr(Definition.of(program)), chip, device

    def binary(code: TritonCode) -> Binary | DoesNotFit:
        phases = []
        for program in code.programs:
            outcome = _outcomes[key(program)]
            if isinstance(outcome, DoesNotFit):
                return DoesNotFit(*outcome.args)  # a raised one would keep its frames alive here
            phases.append(outcome(program, _arguments(program, code)))
        return Binary(tuple(phases))

    with _lock:
        programs = {key(program): program for code in codes for program in code.programs}
        missing = {k: p for k, p in programs.items() if not uses_cache or k not in _outcomes}
        compiled = _compile_all(list(missing.values()), chip, device, uses_cache=uses_cache)
        for missing_key, kernel in zip(missing, compiled, strict=True):
            _outcomes[missing_key] = _load(kernel, chip, device)
        return [binary(code) for code in codes]


def _compile_all(
    programs: Sequence[Program], chip: Chip, device: torch.device, *, uses_cache: bool
) -> list[Any]:
    """A `CompiledKernel` or a `DoesNotFit` for each program."""
    import triton
    from triton.backends.compiler import GPUTarget

    target = GPUTarget(chip.backend, chip.arch, 32 if chip.backend == "cuda" else 0)

    def compile_one(program: Program, source: Any) -> Any:
        # Ascend's compiler asks the current device for its cores.
        with using(device) if chip.backend == "npu" else contextlib.nullcontext():
            try:
                return triton.compile(source, target=target, options=dict(program.options))
            except Exception as error:
                if is_overflow(error):
                    return DoesNotFit(f"kernel {program.name} does not fit {chip.arch}: {error}")
                error.add_note(f"while compiling kernel {program.name}")
                raise

    sources = [ast_source(program, chip.backend) for program in programs]
    threads = min(len(programs), len(os.sched_getaffinity(0)), _MOST_THREADS)
    with contextlib.nullcontext() if uses_cache else _always_compiling():
        if threads <= 1:
            return list(map(compile_one, programs, sources))
        with ThreadPoolExecutor(threads, thread_name_prefix="mfusion-triton") as pool:
            return list(pool.map(compile_one, programs, sources))


@contextlib.contextmanager
def _always_compiling() -> Iterator[None]:
    from triton import knobs

    with knobs.compilation.scope():
        knobs.compilation.always_compile = True
        yield


def _load(compiled: Any, chip: Chip, device: torch.device) -> abi.Loaded | DoesNotFit:
    if isinstance(compiled, DoesNotFit):
        return compiled
    if chip.backend == "npu":
        from triton.backends.ascend.utils import is_cann_version_at_least

        # On an older CANN, triton-ascend registers kernels with the runtime beneath ACL.
        return abi.load_on_ascend(compiled, device, has_acl_handles=is_cann_version_at_least(9, 1))
    try:
        return abi.load_on_cuda(compiled, device)
    except DoesNotFit as error:
        return DoesNotFit(*error.args)


def _arguments(program: Program, code: TritonCode) -> tuple[Argument, ...]:
    types = [type for name, type in program.signature.items() if name not in program.constants]
    if len(types) != len(program.arguments):
        raise InvalidIR(f"the arguments of kernel {program.name} do not match its signature")
    return tuple(
        Argument(value, type, code.buffers[value.position][0])
        if isinstance(value, HostScalar)
        else Argument(value, type)
        for value, type in zip(program.arguments, types, strict=True)
    )
