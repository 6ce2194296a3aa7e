"""What the interpreter's worker is sent, and what it answers."""

from dataclasses import dataclass

from mfusion_backend.runtime.triton.modules import Definition


@dataclass(frozen=True)
class Region:
    """A stretch of memory that holds one buffer, or several that overlap."""

    size: int
    contents: bytes | None  # a workspace has none


@dataclass(frozen=True)
class Buffer:
    region: int
    offset: int  # in bytes, as is `size`
    size: int


@dataclass(frozen=True)
class Run:
    definition: Definition
    arguments: tuple[int | float, ...]  # a pointer is given as its buffer's position
    grid: int


@dataclass(frozen=True)
class Change:
    """New contents for a region. `selected` has a nonzero byte for each one that counts."""

    region: int
    contents: bytes
    selected: bytes


@dataclass(frozen=True)
class Outcome:
    changes: tuple[Change, ...] = ()
    failed_assertion: str | None = None  # the message of a `tl.device_assert`
    error: str | None = None  # any other fault of the kernel
