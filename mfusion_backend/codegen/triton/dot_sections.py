"""Prints a section whose products run on the matrix unit, attention's online softmax included."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from mfusion_backend.codegen.triton.dots import add_product
from mfusion_backend.codegen.triton.elements import Scope
from mfusion_backend.codegen.triton.function import Function
from mfusion_backend.codegen.triton.sections import SectionWriter
from mfusion_backend.codegen.triton.tiles import Tile
from mfusion_backend.ir.sizes import Size
from mfusion_backend.schedule.kernel import Section, Stage, Store
from mfusion_backend.schedule.matrices import matrices_of
from mfusion_backend.schedule.nodes import Buffer, Node, walk
from mfusion_backend.schedule.online import Follower, find_online


class DotSectionWriter(SectionWriter):
    def __init__(
        self, function: Function, section: Section, programs: Size, is_persistent: bool
    ) -> None:
        super().__init__(function, section, programs, is_persistent)
        self._products = {x: found for x in section.stages if (found := matrices_of(x))}
        self._recomputed = {
            x.result: stage for stage, x in self._products.items() if x.result in section.recomputed
        }
        self._online = find_online(section, self._looped(tuple(section.blocks)))

    def _must_spill(self, buffer: Buffer) -> bool:
        return buffer not in self._section.recomputed and super()._must_spill(buffer)

    def _nodes(self, stage: Stage, scope: Scope, *, before_stages: bool) -> Iterator[Node]:
        """Computes the block of a product that a node is about to read."""
        product = self._products.get(stage)
        for node in walk(product.factors) if product else stage.nodes:
            source = self._recomputed.get(node.attr) if node.op == "load" else None
            if source and node not in scope.values and not before_stages:
                if scope.loops.keys() >= node.axes:
                    with self._depth_anew(source, scope) as own:
                        self._write_product(source, own)
                elif scope.loops.keys().isdisjoint(self._looped(source.sequential)):
                    self._compute(source, scope)
            yield node

    @contextmanager
    def _depth_anew(self, stage: Stage, scope: Scope) -> Iterator[Scope]:
        """A reader may be looping over the product's depth itself, as over a head's width. The
        product's own loop then takes another name."""
        taken = [a for a in self._looped(stage.axes) if a in stage.sequential and a in scope.loops]
        if not taken:
            yield scope
            return
        names = dict(self._names)
        for axis in taken:
            self._names[axis] = self._lines.fresh("i")
            self._function.constants[self._math.block_name(axis)] = self._section.blocks[axis]
        yield Scope(
            {axis: loop for axis, loop in scope.loops.items() if axis not in taken},
            {node: x for node, x in scope.values.items() if node.axes.isdisjoint(taken)},
            dict(scope.valid),
        )
        self._names.update(names)

    def _write_stages(self, scope: Scope) -> None:
        unfinished: dict[Stage, tuple[Follower, Tile, Tile]] = {}
        for stage in self._section.stages:
            if stage in self._online:
                peak, totals = self._write_online(stage, scope)
                unfinished |= {x.stage: (x, total, peak) for x, total in totals.items()}
            elif stage in unfinished:
                self._finish(*unfinished[stage], scope)
            elif stage not in self._products:
                self._write_stage(stage, scope)
            elif stage not in self._recomputed.values():
                self._write_product(stage, scope)

    def _hand_on(self, stage: Stage, result: Tile, scope: Scope) -> None:
        (reduction,) = stage.reductions
        self._put(Store(reduction.buffer, reduction.index, reduction.value), result, scope)
        if reduction.buffer in self._elements.spills:
            self._barrier()

    def _start(self, stage: Stage) -> Tile:
        return self._accumulator(stage.reductions[0], frozenset(stage.axes) - stage.sequential)

    def _write_product(self, stage: Stage, scope: Scope) -> None:
        """Inside a reader's loops, only the block that they have reached."""
        looped = [axis for axis in self._looped(stage.axes) if axis not in scope.loops]
        along = [axis for axis in looped if axis in stage.sequential]
        self._compute(stage, scope)
        with self._loops(stage, [axis for axis in looped if axis not in along], scope) as row:
            total = self._start(stage)
            with self._loops(stage, along, row) as point:
                add_product(self._function, self._products[stage], total, point)
            self._hand_on(stage, total, row)

    def _write_online(self, stage: Stage, scope: Scope) -> tuple[Tile, dict[Follower, Tile]]:
        """The maximum of each row, and its followers' sums relative to that."""
        math, lines, (maximum,) = self._math, self._lines, stage.reductions
        self._compute(stage, scope)
        peak, totals = self._start(stage), {x: self._start(x.stage) for x in self._online[stage]}
        with self._loops(stage, list(stage.sequential), scope) as point:
            scores = self._neutral_outside("maximum", maximum.value, stage, point)
            higher = math.apply("maximum", peak, math.reduce("maximum", scores, stage.sequential))
            shift = self._finite(higher)
            decay, weights = (self._relative(x, shift) for x in (peak, scores))
            lines.add(f"{peak.text} = {higher.text}")
            for follower, total in totals.items():
                self._accumulate("mul", total, decay)
                if follower.other is None:
                    self._accumulate("add", total, math.reduce("add", weights, stage.sequential))
                    continue
                product = self._products[follower.stage]
                other = Store(product.result, maximum.index, product.factors[1])
                self._compute(replace(follower.stage, stores=(other,), reductions=()), point)
                factor = weights
                if follower.needs_headroom:
                    one = math.constant(1.0, weights.dtype)
                    reciprocal = math.apply("div", one, self._count_terms(stage, weights.dtype))
                    factor = math.apply("mul", weights, reciprocal)
                point.values[product.factors[0]] = factor
                add_product(self._function, product, total, point)
        self._hand_on(stage, peak, scope)
        return peak, totals

    def _count_terms(self, stage: Stage, dtype: torch.dtype) -> Tile:
        (axis,) = stage.sequential
        if isinstance(axis.extent, int):
            return self._math.constant(float(axis.extent), dtype)
        return self._math.cast(
            Tile(self._function.size(axis.extent, torch.int64), torch.int64), dtype
        )

    def _finite(self, peak: Tile) -> Tile:
        """A row may begin with blocks that are all masked."""
        template = 'tl.where({0} == float("-inf"), 0.0, {0})'
        return self._math.format(template, peak.dtype, peak)

    def _relative(self, value: Tile, shift: Tile) -> Tile:
        return self._math.apply("exp", self._math.apply("sub", value, shift))

    def _finish(self, follower: Follower, total: Tile, peak: Tile, scope: Scope) -> None:
        """The factor is 1, except that a fully masked row becomes NaN where eager's does."""
        self._compute(follower.stage, scope)
        factor = self._relative(self._finite(peak), scope.values[follower.shift])
        if follower.scaling:
            operation, operand = follower.scaling
            factor = self._math.apply(operation, factor, scope.values[operand])
        total = self._math.apply("mul", total, factor)
        if follower.needs_headroom:
            total = self._math.apply("mul", total, self._count_terms(follower.stage, total.dtype))
        self._hand_on(follower.stage, total, scope)
