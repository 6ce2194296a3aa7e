"""A plan: everything that one call of a compiled graph does, in order. Plain data."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from mfusion_backend.ir.graph import Failure, Location, TensorType, Type
from mfusion_backend.ir.sizes import Bindings, Size


@dataclass(eq=False)
class Slot:
    """Holds one value during a call. Slots compare by identity."""

    type: Type  # a TensorType here always has strides


@dataclass(frozen=True, eq=False)
class View:
    """A tensor over a slot's memory; `offset` counts elements from the slot's first."""

    base: Slot
    type: TensorType
    offset: Size = 0


@dataclass(frozen=True)
class Routine:
    """One function of a CPU kernel, with the signature

        int32_t (void* const* buffers, const int64_t* sizes, void* scratch,
                 int64_t first_task, int64_t end_task)

    Tasks are independent. It returns 0, or 1 plus the position of an entry in `Code.failures`.
    """

    symbol: str
    tasks: Size
    work: Size  # estimated nanoseconds on one core, for all tasks together


@dataclass(frozen=True)
class Code:
    """A generated kernel, as the launcher sees it."""

    name: str
    source: str
    phases: tuple[tuple[Routine, ...], ...]  # a phase ends on all threads before the next starts
    sizes: tuple[Size, ...]  # evaluated for each call
    workspaces: tuple[Size, ...]  # bytes of each temporary buffer shared by the threads
    scratch: Size  # bytes private to each thread
    failures: tuple[Failure, ...]


@dataclass(frozen=True)
class Pointer:
    """An argument that is the address of the launch's buffer at `position`."""

    position: int


@dataclass(frozen=True)
class HostScalar:
    """An argument that is the one element of the buffer at `position`, which is on the host."""

    position: int


@dataclass(frozen=True)
class Program:
    """One launch of a Triton kernel."""

    name: str  # of the kernel's function in `source`
    source: str  # a standalone module
    signature: dict[str, str]  # these three are as `triton.compile` takes them
    constants: dict[str, int]
    options: dict[str, Any]
    arguments: tuple[Pointer | HostScalar | Size, ...]  # for `signature` less the constants
    grid: Size  # may be zero
    aligned: tuple[str, ...] = ()  # names of the arguments that are multiples of 16


def format_assertion_message(failure: Failure) -> str:
    """The `tl.device_assert` message that identifies `failure`: two types may share a message."""
    return f"{failure.exception.__name__}: {failure.message}"


@dataclass(frozen=True, eq=False)
class TritonCode:
    """A generated Triton kernel: a program for each phase, launched in order."""

    name: str
    programs: tuple[Program, ...]
    buffers: tuple[tuple[torch.dtype, Size], ...]  # the elements of each, workspaces included
    workspaces: tuple[Size, ...]  # bytes
    failures: tuple[Failure, ...]  # each has a `tl.device_assert`; see `format_assertion_message`
    written_at: Location | None = None  # where a plugin launches it, if it is the user's own

    def buffers_passed_as(self, kind: type[Pointer | HostScalar]) -> set[int]:
        arguments = (argument for program in self.programs for argument in program.arguments)
        return {argument.position for argument in arguments if isinstance(argument, kind)}

    def aligned_buffers(self) -> set[int]:
        """The positions of the buffers that must start at a multiple of 16 bytes."""
        positions = set()
        for program in self.programs:
            names = (name for name in program.signature if name not in program.constants)
            for name, argument in zip(names, program.arguments, strict=True):
                if isinstance(argument, Pointer) and name in program.aligned:
                    positions.add(argument.position)
        return positions


@dataclass(frozen=True, eq=False)
class AscendCode:
    """A generated Ascend C kernel, with the functions of csrc/ascendc/support/abi.h."""

    name: str
    source: str  # a standalone file
    # A digest of the source without its names and comments. Sizes are not in the source, so one
    # binary serves all kernels with this key.
    key: str
    phases: tuple[str, ...]  # the name of each one's launch
    arguments: tuple[HostScalar | Size, ...]  # a host scalar is passed as its bytes, zero-extended
    buffers: tuple[tuple[torch.dtype, Size], ...]  # the elements of each input and output
    failures: tuple[Failure, ...]  # `MFUSION_FAIL(n)` raises the one at position n
    binary: bytes | None = field(default=None, repr=False)  # the user's own, in place of `source`

    @property
    def workspaces(self) -> tuple[Size, ...]:
        """None to plan: only the tiling function knows their size."""
        return ()

    def buffers_passed_as(self, kind: type[Pointer | HostScalar]) -> set[int]:
        scalars = {x.position for x in self.arguments if isinstance(x, HostScalar)}
        return scalars if kind is HostScalar else set(range(len(self.buffers))) - scalars


type AnyCode = Code | TritonCode | AscendCode


@dataclass(frozen=True, eq=False)
class UserKernel:
    """The target of a call that stands for a kernel of the user's. Python runs its reference."""

    code: TritonCode | AscendCode
    runnable: AnyCode  # as the launcher takes it
    library: Any  # what was loaded for `runnable`
    inputs: int  # how many of the call's arguments are buffers; the reference alone needs the rest
    trailing: int  # see `Launch.trailing`
    reference: Callable[..., Any]

    @property
    def __name__(self) -> str:
        return self.code.name

    def __call__(self, *arguments: Any) -> Any:
        return self.reference(*arguments)


@dataclass(eq=False)
class Launch:
    """Runs a kernel on the buffers `inputs + outputs + workspaces`, in that order."""

    code: AnyCode
    inputs: tuple[Slot | View, ...]
    outputs: tuple[Slot, ...]  # fresh memory, unless listed in `in_place`
    # (output, input) positions where the output must use the memory of that input: an update.
    in_place: tuple[tuple[int, int], ...] = ()
    # (output, input) positions where the kernel stays right if they start at the same address.
    may_overwrite: tuple[tuple[int, int], ...] = ()
    reference: Call | None = None  # for a user's kernel: what gives the same outputs in PyTorch
    # How many of the last inputs come after the outputs. To a user's kernel they are plain numbers,
    # and must not move its buffers.
    trailing: int = 0

    @property
    def buffers(self) -> tuple[Slot | View, ...]:
        leading = len(self.inputs) - self.trailing
        return *self.inputs[:leading], *self.outputs, *self.inputs[leading:]


@dataclass(eq=False)
class Call:
    """Calls PyTorch. `args` and `kwargs` nest slots, views, symbolic sizes and constants."""

    target: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: tuple[Slot, ...]
    unpack: bool = False  # the target returns a sequence, with an item for each result
    # A library call neither keeps nor aliases its operands, and its results are fresh. Nothing is
    # known about any other.
    is_library: bool = False


@dataclass
class Plan:
    inputs: list[Slot]
    steps: list[Launch | Call]
    outputs: list[Any]  # slots, views, symbolic sizes and constants
    constants: dict[Slot, torch.Tensor] = field(default_factory=dict)
    hints: Bindings = field(default_factory=dict)
    # Its kernels index with 32 bits, so it must not run if one of these sizes needs more.
    narrow_sizes: tuple[Size, ...] = ()
    # What it saves piles up until the backward runs, whose part of the arena is idle meanwhile.
    precedes_backward: bool = False
