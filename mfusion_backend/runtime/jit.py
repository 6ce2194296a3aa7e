"""Turns LLVM IR into object code, and loads object code into this process."""

import ctypes
import itertools
import mmap
import os
import re
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from mfusion_backend.codegen.cpu.isa import Isa

# A target machine keeps state while it emits, and all threads share one.
_LOCK = threading.RLock()
# A child must not inherit LLVM in the middle of another thread's work.
os.register_at_fork(
    before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_LOCK.release
)

# An engine costs 160 kB, and keeps 10 kB for each library that it has ever loaded. So libraries
# share one, which is replaced now and then and goes with the last of them.
_LIBRARIES_PER_ENGINE = 64
_LOADS = itertools.count()


def toolchain_version() -> str:
    return f"llvmlite {llvmlite.__version__}, LLVM {'.'.join(map(str, llvm.llvm_version_info))}"


def compile_object(source: str, isa: Isa) -> bytes:
    with _optimized(source, isa) as module:
        return bytes(_target_machine(isa).emit_object(module))


def assembly(source: str, isa: Isa) -> str:
    with _optimized(source, isa) as module:
        return str(_target_machine(isa).emit_assembly(module))


class Library:
    """Loaded code. Its addresses are valid for as long as this object lives."""

    def __init__(self, engine: Any, name: str, tracker: Any, data: bytes) -> None:
        self.data = data  # the object code, for `saving`
        self._engine = engine
        self._name = name
        self._trackers = [tracker]
        self._addresses: dict[str, int] = {}
        # At exit another thread may still be running the code.
        weakref.finalize(self, _unload, engine, self._trackers).atexit = False

    def address(self, symbol: str) -> int:
        """Links on first use; raises `RuntimeError` for a symbol that nothing defines."""
        with _LOCK:
            if symbol not in self._addresses:
                self._trackers.append(self._engine.lookup(self._name, symbol))
                self._addresses[symbol] = self._trackers[-1][symbol]
            return self._addresses[symbol]


def load_object(data: bytes) -> Library:
    with _LOCK:
        generation, number = divmod(next(_LOADS), _LIBRARIES_PER_ENGINE)
        engine, name = _engine(generation), f"library{number}"
        builder = llvm.JITLibraryBuilder().add_object_img(data).add_current_process()
        return Library(engine, name, builder.link(engine, name), data)


def release_compiler() -> None:
    """Gives back the 50 MB of LLVM's code that compiling paged in. It is paged in again on use."""
    if sys.platform != "linux":
        return
    maps = Path("/proc/self/maps").read_text(errors="replace")
    spans = re.findall(r"^(\w+)-(\w+) r-[-x]p .*/libllvmlite\.so$", maps, re.MULTILINE)
    for first, end in spans[:-1]:  # the last read-only segment holds the loader's relocations
        start = int(first, 16)
        length = ctypes.c_size_t(int(end, 16) - start)
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), length, mmap.MADV_DONTNEED)


def _unload(engine: Any, trackers: list[Any]) -> None:
    """Takes `engine` to keep it alive until its trackers are closed."""
    for tracker in reversed(trackers):
        tracker.close()


@lru_cache(maxsize=1)
def _engine(generation: int) -> Any:
    _initialize()
    # JITLink places an object's sections together, as the small code model needs.
    return llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)


@cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


@cache
def _target_machine(isa: Isa) -> Any:
    _initialize()
    # The small code model lets an instruction take a constant straight from memory.
    return llvm.Target.from_triple(isa.triple).create_target_machine(
        cpu=isa.cpu, features=isa.features, opt=2, reloc="pic", codemodel="small"
    )


@cache
def _passes() -> Any:
    """Few are needed, because the generator hoists, unrolls and shares values itself."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    return passes


@contextmanager
def _optimized(source: str, isa: Isa) -> Iterator[Any]:
    # A context keeps every type and constant that it has seen, so each module gets its own.
    with _LOCK, llvm.create_context() as context:
        machine = _target_machine(isa)
        header = f'target triple = "{isa.triple}" target datalayout = "{machine.target_data}" '
        with llvm.parse_assembly(header + source, context) as module:
            module.verify()
            # A pass builder cannot be used twice.
            tuning = llvm.create_pipeline_tuning_options(speed_level=0)
            _passes().run(module, llvm.create_pass_builder(machine, tuning))
            yield module
