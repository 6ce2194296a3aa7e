"""Runs triton-ascend's compiler with no NPU and no CANN.

The wheel's compiler goes down to LLVM IR. CANN's last step is a stand-in, so nothing runnable
comes out, and nothing is kept.
"""

import functools
import os
import platform
import re
import tempfile
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from mfusion_backend.runtime.triton.modules import Definition, ast_source
from mfusion_backend.runtime.triton.worker.compiling import describe, private_cache

_CANN_VERSION = "9.3.0"  # the one that the wheel is made for
_SIMT_STACK_BYTES = 1152

# Leaves a placeholder at `-o`, except for the host library, which Triton would try to load.
_STAND_IN = """#!/bin/sh
while [ $# -gt 1 ]; do
    case "$1 $2" in "-o "*.so) ;; "-o "*) echo stand-in > "$2" ;; esac
    shift
done
"""

# The groups are a loop's indentation, its body, and the attributes after it.
_LOOP = re.compile(r"^( +)[^\n]*?scf\.for (?=(.*?)^\1\}([^\n]*))", re.MULTILINE | re.DOTALL)
_ELEMENT_STORE = re.compile(r"memref\.store .*address_space")
_MASKED_LOAD = re.compile(r"(v\d+) = tl\.load\(.*other=")
_SELECTED_BLOCK = re.compile(r"%(v\d+)\w* = arith\.select .*tensor<")
_CHOICE_OF_SLOT = re.compile(r"\.select .*(address_space<(ub|cbuf)>|ptr<[26]>)")


def handle(definition: Definition, soc: str, vector_cores: int) -> dict[str, Any]:
    """The fields of a `Verdict`."""
    _install_stand_ins()
    cube_cores = vector_cores // 2
    # What the compiler would otherwise ask a device for.
    context = (soc, cube_cores, (False, cube_cores, vector_cores), _SIMT_STACK_BYTES)
    # `debug` keeps the late IR on disk, and would also add a check to each integer operation.
    options = definition.options | {
        "block_compile_context": context,
        "debug": True,
        "sanitize_overflow": False,
    }
    with private_cache() as folder:
        try:
            source = ast_source(definition, "npu")
            kernel = triton.compile(source, target=GPUTarget("npu", soc, 0), options=options)
        except (triton.TritonError, SyntaxError) as failure:
            return {"error": describe(failure)}
        hivm = "".join(path.read_text() for path in folder.glob("dump/*/*/module.hivm.opt.mlir"))
        return {
            "ub_bytes": getattr(kernel.metadata, "required_ub_bits", 0) // 8,
            "scalar_loops": _has_scalar_loop(kernel.asm.get("ttadapter", ""), hivm),
            "drops_masks": _drops_a_mask(definition.source, kernel.asm.get("ttadapter", "")),
            "simt": "simt" in kernel.metadata.parallel_mode,
            "multibuffered": bool(_CHOICE_OF_SLOT.search(hivm)),
            "ir": hivm,
        }


@functools.cache
def _install_stand_ins() -> None:
    home = tempfile.mkdtemp()  # inside the worker's own folder
    toolkit = Path(home, f"{platform.machine()}-linux")
    toolkit.mkdir()
    (toolkit / "ascend_toolkit_install.info").write_text(f"version={_CANN_VERSION}\n")
    for tool in ("bisheng", "ld.lld"):
        (toolkit / tool).write_text(_STAND_IN)
        (toolkit / tool).chmod(0o700)
    path = os.pathsep.join([str(toolkit), *os.get_exec_path()])
    os.environ.update(ASCEND_HOME_PATH=home, ENABLE_PRINT_UB_BITS="1", PATH=path)


def _drops_a_mask(source: str, adapter: str) -> bool:
    """Such a load is followed by a select, which keeps the name of the load's variable."""
    masked = set(_MASKED_LOAD.findall(source))
    return not masked.isdisjoint(_SELECTED_BLOCK.findall(adapter))


def _has_scalar_loop(adapter: str, hivm: str) -> bool:
    # Irregular addresses: a marked loop that moves one element a step. Whole rows are fine.
    if any("ExtractedLoad" in m[3] and "sizes: [1]" in m[2] for m in _LOOP.finditer(adapter)):
        return True
    # Arithmetic with no vector form: a loop that fills a buffer and calls no vector routine.
    return any(_ELEMENT_STORE.search(m[2]) and "call @" not in m[2] for m in _LOOP.finditer(hivm))
