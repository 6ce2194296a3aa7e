"""Compiles to a cubin with no GPU, using the tools in Triton's wheel."""

import re
import subprocess
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from mfusion_backend.runtime.triton.modules import Definition, ast_source
from mfusion_backend.runtime.triton.worker.compiling import describe, private_cache

_WARP_SIZE = 32
# KiB of shared memory for one block, by compute capability. Triton checks this only on loading.
_SHARED_KIB = {70: 96, 75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227}
_USUAL_SHARED_KIB = 99


def handle(definition: Definition, capability: int, multiprocessors: int) -> dict[str, Any]:
    """The fields of a `Verdict`."""
    target = GPUTarget("cuda", capability, _WARP_SIZE)
    with private_cache() as folder:
        try:
            kernel = triton.compile(ast_source(definition), target, dict(definition.options))
        except (triton.TritonError, SyntaxError, RuntimeError) as failure:
            return {"error": describe(failure)}
        limit = _SHARED_KIB.get(capability, _USUAL_SHARED_KIB) << 10
        if (shared := kernel.metadata.shared) > limit:
            return {"error": str(triton.OutOfResources(shared, limit, "shared memory"))}
        cubin = folder / "kernel.cubin"
        cubin.write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        usage = {name: int(count) for name, count in re.findall(r"\b(REG|STACK):(\d+)", report)}
        return {"registers": usage["REG"], "spilled_bytes": usage["STACK"], "ir": kernel.asm["ptx"]}
