"""The tile program, which every generator prints. Plain data.

A kernel is a sequence of phases, and a phase a set of independent sections. A section cuts its
outer axes into tiles that the cores share out. For each tile it runs its stages in order, and a
stage is one perfect loop nest over the tile's part of the outer axes and all of its other axes.
Stages hand values on through on-chip `tile` buffers, and phases through `workspace` buffers.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from mfusion_backend.ir import sizes
from mfusion_backend.ir.sizes import Size
from mfusion_backend.schedule.lanes import Spread
from mfusion_backend.schedule.nodes import Axis, Buffer, Index, Node, walk

UNROLLED = 4  # terms of a `Dot`'s sum in each step of its loop
CUBE_TILE = 128  # the most rows and columns; kCubeTile in csrc/ascendc/support/grid.h


@dataclass(frozen=True)
class Store:
    """`buffer[index] = value`. A scatter may `combine` with what is there, a point at a time."""

    buffer: Buffer
    index: Index
    value: Node
    combine: str | None = None


@dataclass(frozen=True)
class Reduction:
    """Combines `value` over the stage's `sequential` axes into `buffer[index]`.

    The buffer's dtype may be wider than the value's; short runs may be combined in the narrower.
    """

    buffer: Buffer
    index: Index
    value: Node
    combine: str
    accumulates: bool  # adds to what the buffer holds, rather than overwriting it


@dataclass(frozen=True)
class Dot:
    """How a CPU runs a stage whose one reduction sums a `product`. Outer axes come first.

    For each block of the depth it packs one factor, with its columns side by side. It then takes
    the other's rows a few at a time, and broadcasts their elements against vectors of columns.
    """

    batch: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    columns: tuple[Axis, ...]
    leading: tuple[Axis, ...]  # summed over too, but a point at a time
    depth: tuple[Axis, ...]
    block: Size  # of the first axis of the depth
    run: int  # products that are summed in registers; a multiple of `UNROLLED`
    rows_each: int  # in registers; the results have room for a multiple of this
    vectors: int  # in registers, for each row
    pack_columns: tuple["Stage", ...]
    packed: Buffer
    pitch: Size  # of `packed`, for each point of the depth
    # If each register tile's columns are packed apart: the axis at which packing is told the first
    # of them, and its step in `packed`.
    panel: tuple[Axis, Size] | None
    pack_rows: tuple["Stage", ...]  # none if the rows are read where they lie
    row_source: Node  # a load
    column_source: Node | None  # a load, if the columns are read where they lie and not packed
    fetches_rows: bool  # the next few, ahead of their use
    column_origin: Node | None  # the load that packing copies, if it is worth fetching ahead
    efficiency: float  # the share of the multiplications that are not on padding


@dataclass(frozen=True)
class Repair:
    """Once a `Dot`'s results are complete, `check` runs, and `recompute` if `checksum` is NaN."""

    check: "Stage"
    checksum: Node  # a load of what `check` stores
    recompute: "Stage"


@dataclass(frozen=True, eq=False)
class Stage:
    axes: tuple[Axis, ...]  # outermost first; the last one lies along the vector lanes
    stores: tuple[Store, ...]  # at each point, all loads come before all stores
    reductions: tuple[Reduction, ...] = ()
    sequential: frozenset[Axis] = frozenset()  # the axes that it reduces or scans
    # A scatter's points may store to one place along these axes, and so go one at a time.
    colliding: frozenset[Axis] = frozenset()
    # A plain copy that reads along one of its last two axes and writes along the other.
    is_transpose: bool = False
    checks: tuple[Node, ...] = ()  # evaluated although no statement needs them
    dot: Dot | None = None
    repair: Repair | None = None  # see padding.py
    spread: Spread | None = None  # if a CPU's vectors span its last axes
    # Asked into the cache at each point. They may lie outside their buffers, and are never read.
    fetches: tuple[tuple[Buffer, Index], ...] = ()
    is_final: bool = False  # with a split, it runs once, after the task's last tile

    @property
    def statements(self) -> tuple[Store | Reduction, ...]:
        return (*self.stores, *self.reductions)

    @cached_property
    def nodes(self) -> list[Node]:
        """Each after its inputs."""
        roots = (x for s in self.statements for x in (s.value, *s.index.nodes()))
        return list(walk((*roots, *self.checks)))

    def accesses(self) -> list[tuple[Buffer, Index, bool]]:
        """Each load and then each store, with whether it is a store."""
        loads = [(node.attr, node.address, False) for node in self.nodes if node.op == "load"]
        return [*loads, *((s.buffer, s.index, True) for s in self.statements)]


@dataclass(frozen=True)
class Split:
    """The tiles of `axis` are dealt in equal shares to the points of `part`, one task each."""

    axis: Axis
    part: Axis
    setup: tuple[Stage, ...]  # run once by each task, before its tiles
    # A row needs `axis` only up to its own position on this other axis, plus this offset.
    reach: tuple[Axis, Size] | None = None


@dataclass(frozen=True)
class Matmul:
    """`buffer[index]` gets the sum of `left * right`, which are loads, over `depth`."""

    left: Node
    right: Node
    depth: Axis
    buffer: Buffer
    index: Index
    bias: Node | None = None  # a load along the columns
    has_relu: bool = False


# The sums go to an output, tile by tile to the vector cores, or all to a workspace.
CubeForm = Literal["output", "handed", "whole"]


@dataclass(frozen=True)
class Cube:
    """How an NPU's cube cores run the first stages of a section, one for each product."""

    form: CubeForm
    batch: tuple[Axis, ...]
    rows: Axis
    columns: Axis
    products: tuple[Matmul, ...]


@dataclass(frozen=True)
class Section:
    tiles: dict[Axis, Size]  # the outer axes, outermost first, and the tile size of each
    stages: tuple[Stage, ...]
    buffers: tuple[Buffer, ...]  # on chip
    split: Split | None = None
    # For a target with `blocks`: how much of each axis is on chip at a time, outermost first.
    blocks: dict[Axis, int] = field(default_factory=dict)
    whole: frozenset[Axis] = frozenset()  # the axes of which one block is sure to hold all
    enabled: Size = 1  # 0 for sizes that another variant of this section serves
    multiplies_blocks: bool = False  # its blocks suit the target's `matrix_unit`
    recomputed: frozenset[Buffer] = frozenset()  # products that each reader computes as it goes
    cube: Cube | None = None
    # On a CPU, a loop around that of `split`. Its tiles are assigned to its parts round-robin.
    outer_split: Split | None = None

    def vector_part(self) -> "Section | None":
        """What its cube, if it has one, leaves to do."""
        if self.cube is None:
            return self
        stages = self.stages[len(self.cube.products) :] if self.cube.form == "handed" else ()
        return replace(self, stages=stages, cube=None) if stages else None

    def tile_count(self, axis: Axis) -> Size:
        tile = self.tiles[axis]
        if isinstance(tile, int):
            return sizes.ceil_div(axis.extent, tile)
        return sizes.FloorDiv(axis.extent + tile - 1, tile)

    def task_counts(self) -> dict[Axis, Size]:
        """How many tasks lie along each outer axis."""
        counts = {axis: self.tile_count(axis) for axis in self.tiles}
        return counts | {x.axis: x.part.extent for x in (self.outer_split, self.split) if x}

    def shared_stages(self) -> list[Stage]:
        """Those that give every tile the same values, so that a core need run them only once."""
        shared = [
            stage
            for stage in self.stages
            if self.tiles.keys().isdisjoint(stage.axes)
            and all(statement.buffer.space == "tile" for statement in stage.statements)
        ]
        while True:  # they run first, so they may touch nothing that the other stages write
            others = (stage for stage in self.stages if stage not in shared)
            late = {statement.buffer for stage in others for statement in stage.statements}
            ready = [x for x in shared if late.isdisjoint(access[0] for access in x.accesses())]
            if len(ready) == len(shared):
                return shared
            shared = ready

    def must_spill(self, buffer: Buffer, looped: Collection[Axis]) -> bool:
        """A tile buffer stays a plain value only if it is read just as it was written, and none of
        its axes is among the inner ones that take several blocks."""
        ((writer, written),) = (
            (stage, s) for stage in self.stages for s in stage.statements if s.buffer is buffer
        )
        parallel = writer.axes if isinstance(written, Store) else written.index.axes()
        nodes = (node for stage in self.stages for node in stage.nodes)
        loads = (node for node in nodes if node.op == "load" and node.attr is buffer)
        return any(axis in looped for axis in parallel) or any(
            load.index != written.index or load.args for load in loads
        )

    def tasks(self) -> Size:
        return sizes.product([self.enabled, *self.task_counts().values()])


@dataclass(frozen=True, eq=False)
class Kernel:
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    workspaces: tuple[Buffer, ...]
    phases: tuple[tuple[Section, ...], ...]
    # For each sum of a contraction, whether tiles may cut every axis of its results. With
    # cubes, whether it runs on them.
    products: tuple[bool, ...] = ()

    @property
    def uses_cubes(self) -> bool:
        """Its phases are then one launch."""
        return any(section.cube for section in self.sections())

    def sections(self) -> Iterator[Section]:
        return (section for phase in self.phases for section in phase)
