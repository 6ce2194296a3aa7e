"""What a runner was made of, so that it can be saved. Loading needs this, so it imports little."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from mfusion_backend._launcher import Runner

type Record = tuple[Any, ...]


class Program(NamedTuple):
    """As csrc/program.cpp reads it. Saved artifacts hold these: see `saving.archive.VERSION`."""

    inputs: int
    cells: int
    sizes: Record
    narrow_sizes: tuple[int, ...]
    wide_runner: Callable[[], Runner]
    device: Record | None
    arena_bytes: int
    steps: tuple[Record, ...]
    outputs: Record


@dataclass(frozen=True)
class Route:
    """How a loaded function is launched: the fields that csrc/<kind>_kernel.cpp reads."""

    kind: str
    fields: tuple[Any, ...]
    origin: Any = None  # what another process would load it from


@dataclass(frozen=True)
class LinkedKernel:
    record: Record  # as it stands in the steps, with this process's addresses
    loaded: Any
    parts: Sequence[Any]  # a CPU kernel's symbols by phase, or a Triton kernel's programs


@dataclass(frozen=True)
class Linked:
    program: Program
    kernels: Sequence[LinkedKernel]
    operators: Mapping[int, Any]  # by the id of the builtin that the steps call in its place


def refuse_wide_sizes() -> Runner:
    raise OverflowError("a size needs 64 bits, but the graph was compiled for 32")
