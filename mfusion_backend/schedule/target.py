"""What the scheduler knows about a machine."""

from dataclasses import dataclass, replace

import torch

CACHE_LINE = 64  # bytes


@dataclass(frozen=True)
class MatrixUnit:
    """For a generator that multiplies a block by a block, and leaves the rest to its compiler."""

    count: int  # on the chip
    dtypes: tuple[torch.dtype, ...]  # of the factors
    result_bytes: int  # room for a section's accumulators
    factor_bytes: int  # for one block of each of its factors
    vector_bytes: int  # for the rest of its work
    byte_products_per_ns: float  # for one unit; factors twice as wide take four times as long


@dataclass(frozen=True)
class Blocks:
    """For a machine whose instructions take whole blocks."""

    powers_of_two: bool
    alignment: int  # bytes that a block's last axis is padded to
    burst: int  # a copy of fewer contiguous bytes takes as long as this many
    step_bytes: int  # what could be moved in the time that it takes to start on a block
    programs: int  # that run at once
    is_persistent: bool  # a program loops over tiles, and keeps what they share
    io_copies: int  # buffers for each load and store: 2 where the next tile's are filled ahead
    drops_io_copies: bool = False  # its compiler keeps only one where they do not all fit
    needs_box_guards: bool = False  # see guards.py
    # The kernel's own tiling function solves the sizes, and the scheduler's serve its cost model.
    is_tiled_at_run_time: bool = False
    matrix_unit: MatrixUnit | None = None  # with one, the sum of a dot keeps its `product`


@dataclass(frozen=True)
class Target:
    cores: int
    vector_bytes: int
    tile_bytes: int  # what one tile's operands should add up to
    on_chip_bytes: int  # a tile up to this size is not fetched again by its later stages
    sum_type: torch.dtype  # in which long fp32 sums are accumulated
    strip: int  # the fewest columns that a core should take from each row
    parts: int  # that a long reduction is split into
    # The cost model's rates. Only their ratios matter.
    launch_ns: float
    phase_ns: float  # for each phase after the first
    bytes_per_ns: float  # for one core
    vector_ops_per_ns: float  # for one core
    fusion_bias: float = 1  # one launch is chosen over two if it takes less than this times as long
    most_nodes: int = 1200  # in a tile program that automatic fusion makes
    registers: int = 16  # vector registers
    has_cubes: bool = False  # cores of their own multiply matrices: see cube.py
    packs_groups: bool = False  # small groups share a launch, although they share no tensor
    blocks: Blocks | None = None  # None where the generator steps through a tile a vector at a time

    @property
    def lanes(self) -> int:
        """fp32 elements in a vector."""
        return self.vector_bytes // 4

    def crowded(self) -> "Target":
        """With a wider margin, if a vendor's compiler lays out the on-chip memory."""
        blocks = self.blocks
        if not blocks or blocks.io_copies == 1 or blocks.is_tiled_at_run_time:
            return self
        return replace(self, tile_bytes=self.tile_bytes * 3 // 4)

    def accumulator(self, combine: str, dtype: torch.dtype) -> torch.dtype:
        return self.sum_type if (combine, dtype) == ("add", torch.float32) else dtype
