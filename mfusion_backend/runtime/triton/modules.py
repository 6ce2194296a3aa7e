"""Imports generated Triton source. Workers use this too, so it does not import torch."""

from __future__ import annotations

import functools
import hashlib
import linecache
import sys
import types
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mfusion_backend.schedule.plan import Program

MODULE_PREFIX = "mfusion_kernel_"


@dataclass(frozen=True)
class Definition:
    """The part of a `Program` that a compiler reads. Unpickling it needs no torch or sympy."""

    name: str
    source: str
    signature: dict[str, str]
    constants: dict[str, int]
    options: dict[str, Any]
    aligned: tuple[str, ...]

    @staticmethod
    def of(program: Program) -> Definition:
        return Definition(
            program.name,
            program.source,
            program.signature,
            program.constants,
            program.options,
            program.aligned,
        )


@functools.cache
def load_module(source: str) -> types.ModuleType:
    """Runs `source` as a module of its own. Nothing is written to disk."""
    name = f"{MODULE_PREFIX}{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    module = types.ModuleType(name)
    module.__file__ = filename = f"{name}.py"
    # Triton reads source through `inspect`. An entry without a time is never found stale.
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    exec(compile(source, filename, "exec", dont_inherit=True), vars(module))
    sys.modules[name] = module
    return module


def load_kernel(program: Program | Definition) -> Any:
    """The program's `triton.JITFunction`."""
    return getattr(load_module(program.source), program.name)


def ast_source(program: Program | Definition, backend: str = "cuda") -> Any:
    """What `triton.compile` takes. Only CUDA is told which arguments are aligned."""
    from triton.compiler import ASTSource

    kernel = load_kernel(program)
    aligned = program.aligned if backend == "cuda" else ()
    attrs = {(kernel.arg_names.index(name),): [["tt.divisibility", 16]] for name in aligned}
    return ASTSource(kernel, dict(program.signature), dict(program.constants), attrs)
