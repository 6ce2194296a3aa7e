"""`mfusion precompile`: builds Ascend C kernels ahead of time, with no NPU."""

import functools
import runpy
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx
from tqdm import tqdm

from mfusion_backend.backend import Compiled, Compiler
from mfusion_backend.errors import UserError
from mfusion_backend.ir.graph import map_leaves
from mfusion_backend.options import Options
from mfusion_backend.runtime.ascendc import compilers
from mfusion_backend.runtime.ascendc.precompiled import VARIABLE, Folder, searched_folders
from mfusion_backend.schedule.plan import AscendCode
from mfusion_backend.tools.explain import off_meta
from mfusion_backend.tools.stock import Spelling
from mfusion_backend.torch_internals import functorch_config

BUILT, FAILED, ONLY_SOURCES = 0, 1, 3  # exit statuses; argparse takes 2

Example = tuple[Callable[..., Any], Sequence[Any] | dict[str, Any]]


class Collector:
    """A backend that notes the kernels of each graph, and leaves the running to eager."""

    def __init__(self, options: Options) -> None:
        self.codes: dict[str, AscendCode] = {}  # by key
        self._compiler = Compiler(options, self._note)

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        with functorch_config.patch(force_non_lazy_backward_lowering=True):
            self._compiler.survey(*off_meta(module, inputs))
        return module.forward

    def add_stock(self, spellings: Sequence[Spelling], dtypes: Sequence[torch.dtype]) -> None:
        cases = [(spelling, dtype) for spelling in spellings for dtype in dtypes]
        for spelling, dtype in tqdm(cases, "generating", unit="op"):
            for dynamic in (False, True):
                torch.compiler.reset()  # or the examples would reach the limit on recompiles
                compiled = torch.compile(
                    spelling.function, backend=self, dynamic=dynamic, fullgraph=True
                )
                for inputs in spelling.examples(dtype):
                    compiled(*inputs)

    def add_model(self, examples: Sequence[Example], *, dynamic: bool, training: bool) -> None:
        for model, inputs in tqdm(examples, "generating", unit="example"):
            compiled = torch.compile(model, backend=self, dynamic=dynamic or None)
            args, kwargs = ((), inputs) if isinstance(inputs, dict) else (inputs, {})
            leaves: list[Any] = []
            map_leaves(inputs, leaves.append)
            needs_grad = any(getattr(x, "requires_grad", False) for x in leaves)
            for has_grad in (False, True) if training or needs_grad else (False,):
                with torch.set_grad_enabled(has_grad):
                    compiled(*args, **kwargs)

    def _note(self, compiled: Compiled) -> None:
        generated = [built.code for _, built, _ in compiled.launches]
        for code in (*generated, *(kernel.code for kernel in compiled.user_kernels)):
            if isinstance(code, AscendCode) and code.binary is None:
                self.codes.setdefault(code.key, code)


def load_examples(reference: str) -> list[Example]:
    """Calls `FILE:FUNCTION`, which returns an example or yields several."""
    file, _, name = reference.rpartition(":")
    if not Path(file).is_file():
        raise UserError(f"{reference!r} does not start with a file; write it as model.py:function")
    sys.path.insert(0, str(Path(file).absolute().parent))  # as Python does for a script
    function = runpy.run_path(file).get(name)
    if not callable(function):
        raise UserError(f"{file} has no function {name!r}")
    result = function()
    examples = list(result) if isinstance(result, Iterator | list) else [result]
    for example in examples:
        match example:
            case (model, tuple() | list() | dict()) if callable(model):
                continue
        raise UserError(
            f"{reference} must return (model, inputs) or yield such pairs, where inputs is a tuple "
            "of arguments or a dict of keywords"
        )
    return examples


def build(codes: Sequence[AscendCode], folder: Folder, jobs: int | None) -> int:
    """Returns the exit status."""
    folder.write_sources(codes)
    missing = [code for code in codes if folder.read_binary(code) is None]
    if missing and not compilers.has_bisheng():
        print(
            f"Wrote the sources of {len(codes)} kernels, but cannot build them: bisheng is not on "
            f"the PATH.\nHere or on another machine, {compilers.GET_BISHENG}. Then run\n"
            f"  sh {shlex.quote(str(folder.script))}",
            file=sys.stderr,
        )
        return ONLY_SOURCES
    with compilers.thread_pool(jobs) as pool:
        outcomes = pool.map(functools.partial(_build_one, folder), missing)
        errors = list(filter(None, tqdm(outcomes, "building", len(missing), unit="kernel")))
    if errors:
        print(*errors, f"{len(errors)} of {len(codes)} kernels failed.", sep="\n", file=sys.stderr)
        return FAILED
    print(f"{len(codes)} kernels are in {folder.path}, of which {len(missing)} are new.")
    if not any(folder.path.samefile(searched.path) for searched in searched_folders()):
        print(f"To use them: export {VARIABLE}={shlex.quote(str(folder.path))}")
    return BUILT


def _build_one(folder: Folder, code: AscendCode) -> compilers.BuildError | None:
    try:
        folder.write_binary(code, compilers.build_for_npu(code))
    except compilers.BuildError as error:
        return error
    return None
