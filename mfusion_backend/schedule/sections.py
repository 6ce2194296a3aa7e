"""Builds a section of the tile program: gives drafts their on-chip buffers and statements."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import torch

from mfusion_backend.ir import sizes
from mfusion_backend.ir.primitives import identity
from mfusion_backend.ir.sizes import Size
from mfusion_backend.schedule.algebra import Algebra, Rewrite
from mfusion_backend.schedule.block_model import BlockModel
from mfusion_backend.schedule.blocks import choose_blocks
from mfusion_backend.schedule.dots import Shape, is_dot
from mfusion_backend.schedule.drafts import Drafter
from mfusion_backend.schedule.fetching import with_fetches
from mfusion_backend.schedule.inline import MAX_UNROLLED
from mfusion_backend.schedule.kernel import Reduction, Section, Split, Stage, Store
from mfusion_backend.schedule.matrices import matrices_of
from mfusion_backend.schedule.matrix_blocks import MatrixModel
from mfusion_backend.schedule.nodes import Axis, Buffer, Index, Node, walk
from mfusion_backend.schedule.packing import Packer
from mfusion_backend.schedule.padding import build_repair, lower_product
from mfusion_backend.schedule.phases import Nest
from mfusion_backend.schedule.streaming import stream_keys, with_rescaling
from mfusion_backend.schedule.target import Target
from mfusion_backend.schedule.tiling import choose_tiles
from mfusion_backend.schedule.vector_axis import Draft

_MANY_LOOPS = 6


def build_sections(nest: Nest, algebra: Algebra, target: Target) -> list[Section]:
    """The nest's section, or several of which the sizes of each call enable one."""
    if target.blocks is None and (streamed := stream_keys(nest, algebra)):
        (section,) = build_sections(streamed.nest, algebra, target)
        return [with_rescaling(section, streamed, algebra)]
    drafter = Drafter(nest, algebra, target)

    def build(tiles: dict[Axis, Size]) -> Section:
        return _SectionBuilder(nest, drafter, tiles, algebra, target).build()

    if target.blocks is None:
        return [with_fetches(build(choose_tiles(nest, drafter, algebra, target)), algebra)]
    trial = build(dict.fromkeys(nest.outer, 1))
    if target.blocks.matrix_unit and any(map(matrices_of, trial.stages)):
        matrices = MatrixModel(trial, target, algebra.hint)
        if solved := matrices.solve():
            section = build({axis: solved[axis] for axis in nest.outer})
            return [matrices.applied_to(section, {a: solved[a] for a in nest.order if a in solved})]
    # Triton-Ascend searches for minutes if the buffers of many loops only just fit.
    is_crowded = sum(bool(stage.reductions) for stage in trial.stages) > _MANY_LOOPS
    model = BlockModel(trial, target.crowded() if is_crowded else target, algebra.hint)
    sections = []
    for variant in choose_blocks(model):
        tiles: dict[Axis, Size] = {axis: variant.blocks[axis] for axis in nest.outer}
        if target.blocks.is_tiled_at_run_time:  # tile buffers are indexed as if one tile held all
            section = replace(build({axis: axis.extent for axis in nest.outer}), tiles=tiles)
        else:
            section = build(tiles)
        blocks = {axis: variant.blocks[axis] for axis in nest.order if axis in variant.blocks}
        split = Split(variant.run[0], Axis(variant.run[1]), ()) if variant.run else section.split
        sections.append(
            replace(
                section, split=split, blocks=blocks, whole=variant.whole, enabled=variant.enabled
            )
        )
    return sections


def build_tiled_section(
    nest: Nest, tiles: dict[Axis, Size], algebra: Algebra, target: Target
) -> Section:
    """A CPU's section with the given tile sizes."""
    return _SectionBuilder(nest, Drafter(nest, algebra, target), tiles, algebra, target).build()


def _marking_final(axis: Axis, backwards: list[Stage]) -> Iterator[Stage]:
    """Final are the stages that lack `axis`, and on which none that has it depends."""
    needed: set[Buffer] = set()
    for stage in backwards:
        if axis in stage.axes or any(x.buffer in needed for x in stage.statements):
            needed.update(buffer for buffer, _, _ in stage.accesses() if buffer.space == "tile")
            yield stage
        else:
            yield replace(stage, is_final=True)


class _SectionBuilder:
    def __init__(
        self,
        nest: Nest,
        drafter: Drafter,
        tiles: dict[Axis, Size],
        algebra: Algebra,
        target: Target,
        space: Literal["tile", "block"] = "tile",
    ) -> None:
        self._space = space
        self._nest = nest
        self._algebra = algebra
        self._target = target
        self._drafter = drafter
        self._tiles = tiles
        self._buffers: list[Buffer] = []
        self._places: dict[Node, tuple[Buffer, Index]] = {}
        self._setup: list[Stage] = []
        self._results: dict[Node, tuple[Buffer, Index]] = {}  # of products, as they are computed
        self._turns: dict[Node, Stage] = {}  # that transpose those for their readers

    def build(self) -> Section:
        # Backwards, so that a held value gets a buffer only once a reader has asked for it.
        stages = [
            stage for draft in reversed(self._drafter.drafts) for stage in self._stages(draft)
        ]
        split = None
        if self._nest.split:
            split = Split(*self._nest.split, tuple(self._setup))
            if not self._target.blocks:
                stages = list(_marking_final(split.axis, stages))
        return Section(self._tiles, tuple(reversed(stages)), tuple(self._buffers), split)

    def _is_carried(self, reduction: Node) -> bool:
        """From each of a task's tiles to the next."""
        return self._nest.split is not None and self._nest.split[0] in reduction.bound

    def _allocate(self, axes: tuple[Axis, ...], dtype: torch.dtype) -> tuple[Buffer, Index]:
        shape = tuple(self._tiles.get(axis, axis.extent) for axis in axes)
        self._buffers.append(Buffer(self._space, dtype, sizes.product(shape)))
        strides = sizes.dense_strides(shape)
        return self._buffers[-1], Index.sum(zip(map(Index.of, axes), strides, strict=True))

    def _place(self, node: Node) -> tuple[Buffer, Index]:
        if node not in self._places:
            draft = self._drafter.holder[node]
            if draft.dot:
                return self._places.setdefault(node, self._place_product(node, draft.dot))
            axes = tuple(a for a in draft.axes if a in node.axes or node.op == "scan")
            is_sum = node.op == "reduce" and not self._is_one_run(node)
            dtype = self._target.accumulator(node.attr[0], node.dtype) if is_sum else node.dtype
            self._places[node] = self._allocate(axes, dtype)
        return self._places[node]

    def _is_one_run(self, reduction: Node) -> bool:
        """Then its sum is finished in registers, and needs no wider accumulator."""
        (first, *others), is_fused = reduction.bound, reduction.args[0].op == "fma"
        return is_fused and not others and sizes.at_most(first.extent, MAX_UNROLLED)

    def _place_product(self, node: Node, shape: Shape) -> tuple[Buffer, Index]:
        """Its first reader may want other lanes than its columns, and gets a transposed copy."""
        results = self._results[node] = self._packer(shape).results(node.dtype)
        self._buffers.append(results[0])
        drafts = self._drafter.drafts
        later = drafts[drafts.index(self._drafter.holder[node]) + 1 :]
        reader = next(
            d for d in later if node in walk(d.roots, self._drafter.own_nodes(d).__contains__)
        )
        if reader.dot or not reader.axes or reader.axes[-1] not in shape.rows:
            return results
        others = (axis for axis in (*shape.batch, *shape.rows, *shape.columns))
        axes = (*(axis for axis in others if axis is not reader.axes[-1]), reader.axes[-1])
        place = self._allocate(axes, node.dtype)
        copy = Store(*place, self._algebra.load(*results))
        self._turns[node] = Stage(axes, (copy,), is_transpose=True)
        return place

    def _packer(self, shape: Shape) -> Packer:
        return Packer(shape, self._tiles, self._algebra, self._target, self._copying)

    def _copying(self, nest: Nest, tiles: dict[Axis, Size], buffer: Buffer) -> tuple[Stage, ...]:
        cut = [axis for axis, tile in tiles.items() if tile != axis.extent]
        drafter = Drafter(nest, self._algebra, self._target, cut)
        section = _SectionBuilder(
            nest, drafter, tiles, self._algebra, self._target, "block"
        ).build()
        self._buffers += [buffer, *section.buffers]
        return section.stages

    def _read(self, node: Node, rewrite: Rewrite) -> Node:
        buffer, index = self._place(node)
        if node.op != "scan":
            return self._algebra.cast(self._algebra.load(buffer, index), node.dtype)
        at = Rewrite(self._algebra, {node.bound[0]: rewrite.index(node.address)}).index(index)
        return self._algebra.load(buffer, at, *map(rewrite.node, node.args[1:]))

    def _fill(self, axes: tuple[Axis, ...], buffer: Buffer, index: Index, combine: str) -> Stage:
        start = self._algebra.const(identity(combine, buffer.dtype), buffer.dtype)
        return Stage(axes, (Store(buffer, index, start),))

    def _stages(self, draft: Draft) -> list[Stage]:
        """The draft's stage, and then those that must run before it to clear its accumulators."""
        algebra, holder = self._algebra, self._drafter.holder
        parallel = tuple(axis for axis in draft.axes if axis not in draft.sequential)
        is_by_column = not self._target.blocks and not draft.sequential.issuperset(draft.axes[-1:])
        earlier = set(self._drafter.drafts[: self._drafter.drafts.index(draft)])
        running: dict[Node, Node] = {}

        def replacement(node: Node) -> Node | None:
            return self._read(node, rewrite) if holder.get(node) in earlier else running.get(node)

        rewrite = Rewrite(algebra, nodes=replacement)
        if draft.dot:
            (node,) = draft.held
            body = rewrite.node(node.args[0])
            total = Reduction(*self._results[node], body, "add", self._is_carried(node))
            if total.accumulates:
                self._setup.append(self._fill(parallel, *self._results[node], "add"))
            dot = self._packer(draft.dot).dot(body)
            stage = Stage(draft.axes, (), (total,), draft.sequential, dot=dot)
            if repair := build_repair(stage, algebra):
                stage = replace(stage, repair=repair)
                self._buffers.append(repair.checksum.attr)
            return [*filter(None, [self._turns.get(node)]), stage]
        stores, reductions = [], []
        fills: list[Stage] = []
        for node in draft.held:
            if node.op == "reduce":
                combine, (buffer, index) = node.attr[0], self._place(node)
                body, blocks = rewrite.node(node.args[0]), self._target.blocks
                if not (blocks and blocks.matrix_unit and is_dot(node)):
                    body = lower_product(body, algebra)
                accumulates = is_by_column or self._is_carried(node)
                reductions.append(Reduction(buffer, index, body, combine, accumulates))
                if accumulates:
                    before = self._setup if self._is_carried(node) else fills
                    before.append(self._fill(parallel, buffer, index, combine))
                continue
            if node.op == "scan":
                combine, carry, at = node.attr[0], None, None
                if is_by_column:
                    carry, at = self._allocate(parallel, node.dtype)
                    fills.append(self._fill(parallel, carry, at, combine))
                body = rewrite.node(node.args[0])
                place = Index.sum((Index.of(axis), 1) for axis in draft.axes)
                running[node] = algebra.node(
                    "running", node.dtype, body, attr=(combine, carry, at), index=place
                )
            if node in self._places:
                stores.append(Store(*self._places[node], rewrite.node(node)))
        for write in draft.writes:
            index, value = rewrite.index(write.index), rewrite.node(write.value)
            if write.combine and not write.is_scatter:
                reductions.append(Reduction(write.buffer, index, value, write.combine, True))
                self._setup.append(self._fill(parallel, write.buffer, index, write.combine))
            else:
                stores.append(Store(write.buffer, index, value, write.combine))
        scatters = [write.index for write in draft.writes if write.is_scatter]
        colliding = frozenset(a for index in scatters for a in draft.axes if index.step(a) == 0)
        stage = Stage(
            draft.axes,
            tuple(stores),
            tuple(reductions),
            draft.sequential,
            colliding,
            draft.is_transpose,
            spread=draft.spread,
        )
        return [stage, *fills] if stage.statements else []
