"""Loads what Triton compiled, and adds the hidden arguments that each backend's kernels take."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from mfusion_backend.errors import InvalidIR
from mfusion_backend.ir import sizes
from mfusion_backend.runtime import ascend, cuda
from mfusion_backend.runtime.device import using
from mfusion_backend.runtime.device_kernel import Argument, Phase, Route
from mfusion_backend.schedule.plan import Program

# A loaded function, which any program with the same definition can use with arguments of its own.
type Loaded = Callable[[Program, tuple[Argument, ...]], Phase]

_NULL = Argument(0, "u64")
_WARP = 32
_CUDA_EXTRAS = (
    "global_scratch_size",
    "profile_scratch_size",
    "launch_cooperative_grid",
    "launch_pdl",
)

# Flags in triton-ascend's `LaunchSpec`, and its other fields as they are for a plain kernel.
_SYNC_ADDRESS, _TASK_QUEUE, _FOLDS_GRID, _GRID_WARNING = 1, 4, 8, 16
_PLAIN_FLAGS = _SYNC_ADDRESS | _TASK_QUEUE | _FOLDS_GRID | _GRID_WARNING
_PLAIN_SPEC = {
    "workspace_size": 0,
    "ordered_locks": 0,
    "unordered_locks": 0,
    "participant_factor": 1,
    "coalesce_factor": 1,
    "coalesce_axis": -1,
    "shared_mem_dynamic_size": 0,
    "grid_contract_version": 0,
    "batch_axis": -1,
    "batch_factor": 1,
    "profile_scratch_size": 0,
}
_INCIDENTAL_FIELDS = ("flags", "physical_blocks", "lock_init_value", "task_type", "mix_ratio")


def load_on_cuda(compiled: Any, device: torch.device) -> Loaded:
    """Triton's own loader is passed over, because it runs a C compiler for each signature."""
    metadata = compiled.metadata
    if metadata.num_ctas != 1 or any(getattr(metadata, name, 0) for name in _CUDA_EXTRAS):
        raise InvalidIR(f"kernel {metadata.name} needs clusters, scratch or launch attributes")
    route = cuda.load(
        compiled.kernel,
        metadata.name,
        device.index,
        threads=_WARP * metadata.num_warps,
        shared_bytes=metadata.shared,
    )

    def phase(program: Program, arguments: tuple[Argument, ...]) -> Phase:
        global_scratch = profile_scratch = _NULL
        hidden = (global_scratch, profile_scratch)
        return Phase(program.name, route, (*arguments, *hidden), program.grid)

    return phase


def load_on_ascend(compiled: Any, device: torch.device, *, has_acl_handles: bool) -> Loaded:
    """A plain kernel is launched directly. One that needs a workspace, locks, a remapped grid or
    anything unknown goes through triton-ascend's native launcher, which joins the same queue."""
    with using(device):
        launcher = compiled.run  # loads the binary
        if not compiled.function:
            raise RuntimeError(f"kernel {compiled.name} could not be loaded on {device}")
        if has_acl_handles and _is_plain(launcher.launch_spec):
            return _direct(compiled, launcher.launch_spec)
    # Only its Python wrapper can allocate a profiler's scratch.
    native = launcher if launcher.launch_spec.profile_scratch_size else launcher.launch
    no_hooks = (None, None, None)
    fields = native, (compiled.function, compiled.packed_metadata, *no_hooks)
    route = Route("delegated", fields, origin=compiled)

    def phase(program: Program, arguments: tuple[Argument, ...]) -> Phase:
        remaining = iter(arguments)  # it wants a placeholder for each constant
        padded = (_NULL if n in program.constants else next(remaining) for n in program.signature)
        return Phase(program.name, route, tuple(padded), program.grid)

    return phase


def _is_plain(spec: Any) -> bool:
    fields = {k: v for k, v in dataclasses.asdict(spec).items() if k not in _INCIDENTAL_FIELDS}
    return fields == _PLAIN_SPEC and not spec.flags & ~_PLAIN_FLAGS


def _direct(compiled: Any, spec: Any) -> Loaded:
    route = dataclasses.replace(ascend.route_to(compiled.function), origin=compiled)
    sync = (Argument(ascend.sync_address(), "i64"),) if spec.flags & _SYNC_ADDRESS else ()
    locks = workspace = debug_channel = _NULL

    def phase(program: Program, arguments: tuple[Argument, ...]) -> Phase:
        grid = (Argument(extent, "i32") for extent in (program.grid, 1, 1))
        blocks = program.grid
        if spec.flags & _FOLDS_GRID:  # each core then loops over its share of `grid`
            blocks = sizes.minimum(blocks, spec.physical_blocks)
        packed = (*sync, locks, workspace, *arguments, *grid, debug_channel)
        return Phase(program.name, route, packed, blocks)

    return phase
