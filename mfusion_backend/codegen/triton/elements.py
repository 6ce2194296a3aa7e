"""Evaluates nodes as blocks, and moves blocks to and from memory."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import torch

from mfusion_backend.codegen.triton.function import Function
from mfusion_backend.codegen.triton.patches import patch_shape, take
from mfusion_backend.codegen.triton.tiles import Tile, constant
from mfusion_backend.ir import sizes
from mfusion_backend.ir.graph import Failure
from mfusion_backend.schedule.algebra import stays_inside
from mfusion_backend.schedule.block_model import pair_partner
from mfusion_backend.schedule.guards import bounded_axis, is_box
from mfusion_backend.schedule.kernel import Section, Stage
from mfusion_backend.schedule.nodes import Axis, Buffer, Index, Node
from mfusion_backend.schedule.plan import format_assertion_message
from mfusion_backend.schedule.windows import Window, find_windows

_UNIT = Axis(1)


@dataclass(frozen=True)
class Loop:
    """An axis inside its loop."""

    start: str
    position: Tile
    mask: Tile | None  # None where every block is full
    extent: str


@dataclass
class Scope:
    """The axes and the values that are defined at one depth of the function."""

    loops: dict[Axis, Loop] = field(default_factory=dict)
    values: dict[Node, Tile] = field(default_factory=dict)
    valid: dict[Node, Tile] = field(default_factory=dict)  # where a `checked` index is in range
    patches: dict[Window, str] = field(default_factory=dict)

    def nested(self) -> Scope:
        return Scope(dict(self.loops), dict(self.values), dict(self.valid), dict(self.patches))


@dataclass(frozen=True)
class Spill:
    """A tile buffer in main memory, where each program has a part of its own."""

    workspace: Buffer
    outer: frozenset[Axis]  # these count from the start of the tile


def _should_select_after_load(load: Node) -> bool:
    """Whether to load without the guard, at addresses that are all valid, and apply it afterwards.

    Under a mask that varies where its address does not, the NPU loads element by element.
    """
    index = load.address
    return load.axes != index.axes() and not index.nodes() and stays_inside(load.attr, index)


class Elements:
    def __init__(self, function: Function, section: Section) -> None:
        self._blocks = section.blocks
        self._is_npu = function.context.chip.backend == "npu"
        # The 910's compiler aborts on an on-chip interleave beside a product.
        self._may_interleave = not (function.context.chip.is_910 and section.multiplies_blocks)
        self._windows = {stage: find_windows(stage) for stage in section.stages if self._is_npu}
        self._function = function
        self._math = function.arithmetic
        self._index_type = function.context.index_type
        self.spills: dict[Buffer, Spill] = {}
        self.held: dict[Buffer, Tile] = {}  # the tile buffers that are plain values

    def evaluate(self, node: Node, stage: Stage, scope: Scope) -> Tile:
        math, args = self._math, [scope.values[arg] for arg in node.args]
        match node.op:
            case "const":
                return math.constant(node.attr, node.dtype)
            case "position" if not node.address.terms:  # any integer argument, of any magnitude
                size = self._function.size(node.address.offset, torch.int64)
                return math.cast(Tile(size, torch.int64), node.dtype)
            case "position":
                return math.cast(self._named(self._index(node.address, scope)), node.dtype)
            case "negative":
                return self._sign_test(node.address, scope)
            case "not" if args[0].axes and is_box(node, math.order):
                return self._sign_test(Index.sum([(node.args[0].address, -1)], -1), scope)
            case "quotient":
                dividend, divisor = (
                    self._named(self._index(node.address, scope)),
                    self._function.size(node.attr),
                )
                floor = f"tl.where({{0}} < 0, {{0}} + 1 - {divisor}, {{0}}) // {divisor}"
                return math.cast(math.format(floor, self._index_type, dividend), torch.int64)
            case "load" if node.attr in self.held:
                return self.held[node.attr]
            case "load" if window := self._windows.get(stage, {}).get(node):
                if window not in scope.patches:
                    scope.patches[window] = self._load_patch(window, scope)
                return take(self._function, window, scope.patches[window], node, self._blocks)
            case "load" if self._is_npu and _should_select_after_load(node):
                # Zero padding relies on a guarded load being zero where its guard is false.
                loaded = self.load(node.attr, node.address, scope)
                return math.apply("where", *args, loaded, math.constant(0, node.dtype))
            case "load" if self._is_npu and args and not is_box(node.args[0], math.order):
                return self.load(node.attr, node.address, scope, *args, clamps=True)
            case "load":
                return self._load_pair(node, stage, scope) or self.load(
                    node.attr, node.address, scope, *args
                )
            case "checked":
                return self._checked(node, scope, *args)
            case "require":
                self._assert(args[1], node.attr, scope)
                return args[0]
            case "after":
                return args[0]
            case "product":
                return math.apply("mul", *args)
            case "cast":
                return math.cast(args[0], node.dtype)
            case "bitcast":
                return math.bitcast(args[0], node.dtype)
        return math.apply(node.op, *args)

    def _sign_test(self, index: Index, scope: Scope) -> Tile:
        """Whether `index` is negative; as a bound on one axis, if it is one."""
        math = self._math
        if (axis := bounded_axis(index, math.order)) is None:
            return math.format("{0} < 0", torch.bool, self._named(self._index(index, scope)))
        rises = sizes.at_most(1, index.step(axis))
        if not rises:
            index = Index.sum([(index, -1)], -1)
        step = index.step(axis)
        bound = self._index(Index.sum([(index, -1), (Index.of(axis), step)]), scope).text
        if step != 1:
            divisor = self._function.size(step)
            bound = f"(tl.maximum({bound}, 0) + {divisor} - 1) // {divisor}"
        comparison = "<" if rises else ">="
        return math.format(f"{{0}} {comparison} {bound}", torch.bool, scope.loops[axis].position)

    def _named(self, tile: Tile) -> Tile:
        if tile.text.isidentifier():
            return tile
        if tile.text.lstrip("-").isdigit():
            return constant(int(tile.text), tile.dtype)
        return replace(tile, text=self._function.lines.assign(tile.text))

    def _index(self, index: Index, scope: Scope, within: frozenset[Axis] = frozenset()) -> Tile:
        """A sum, not yet in brackets. Axes in `within` count from the start of their block."""
        tiles = []
        for atom, _ in index.terms:
            if not isinstance(atom, Axis):
                tiles.append(self._math.cast(scope.values[atom], self._index_type))
            elif atom in within:
                loop = scope.loops[atom]
                tiles.append(
                    self._named(replace(loop.position, text=f"{loop.position.text} - {loop.start}"))
                )
            else:
                tiles.append(scope.loops[atom].position)
        axes, size = self._math.axes_of(*tiles), self._function.size
        terms = [
            (tile.axes, tile.over(axes) if step == 1 else f"{tile.over(axes)} * {size(step)}")
            for tile, (_, step) in zip(tiles, index.terms, strict=True)
        ]
        texts = [
            text for _, text in sorted(terms, key=lambda t: axes.index(t[0][-1]) if t[0] else -1)
        ]
        if index.offset != 0 or not texts:
            texts.append(size(index.offset))
        return Tile(" + ".join(texts).replace("+ -", "- "), self._index_type, axes)

    def masks(self, axes: frozenset[Axis] | tuple[Axis, ...], scope: Scope) -> list[Tile]:
        return [loop.mask for axis, loop in scope.loops.items() if axis in axes and loop.mask]

    def _place(
        self,
        buffer: Buffer,
        index: Index,
        scope: Scope,
        conditions: list[Tile],
        *others: Tile,
        clamps: bool = False,
    ) -> tuple[tuple[Axis, ...], str, str]:
        """The axes of a transfer, its pointers, and its mask as a further argument. If it
        `clamps`, the pointers are valid even where the mask is off."""
        function, spill = self._function, self.spills.get(buffer)
        offsets = self._index(index, scope, spill.outer if spill else frozenset())
        axes = self._math.axes_of(offsets, *conditions, *others)
        if offsets.axes != axes:
            offsets = self._math.broadcast(self._named(offsets), axes)
        conditions = [*self.masks(axes, scope), *conditions]
        for condition in conditions if clamps else ():
            template = "tl.where({0}, {1}, 0)"
            offsets = self._math.format(template, offsets.dtype, condition, self._named(offsets))
        # The 910 would move a dense row and pick from it: 8-byte elements in a scalar loop.
        picks_slowly = buffer.dtype.itemsize == 8 and function.context.chip.is_910
        if axes and index.step(axes[-1]) == 2 and (picks_slowly or not self._may_interleave):
            axes = (*axes, _UNIT)
            offsets = replace(offsets, text=self._named(offsets).over(axes))
        base = function.buffer(spill.workspace if spill else buffer)
        if spill:
            base += f" + tl.program_id(0).to(tl.int64) * {function.size(buffer.size)}"
        pointers = (
            base
            if offsets.text == "0"
            else f"{base} + ({offsets.text})"
            if " " in offsets.text
            else f"{base} + {offsets.text}"
        )
        mask = " & ".join(condition.over(axes) for condition in conditions)
        return axes, pointers, f", {mask}" if mask else ""

    def load(
        self, buffer: Buffer, index: Index, scope: Scope, *guards: Tile, clamps: bool = False
    ) -> Tile:
        stored = torch.int8 if buffer.dtype == torch.bool else buffer.dtype
        if buffer in self._function.context.on_host:
            return self._math.cast(Tile(self._function.buffer(buffer), stored), buffer.dtype)
        axes, pointers, mask = self._place(buffer, index, scope, list(guards), clamps=clamps)
        zero = ", other=0.0" if buffer.dtype.is_floating_point else ", other=0"
        text = f"tl.load({pointers}{mask}{zero * bool(mask)})"
        if _UNIT in axes:
            axes = axes[:-1]
            text = f"tl.reshape({text}, {self._math.shape(axes)})"
        return self._math.cast(Tile(self._function.lines.assign(text), stored, axes), buffer.dtype)

    def _load_patch(self, window: Window, scope: Scope) -> str:
        lines, shape = self._function.lines, patch_shape(window, self._blocks)
        inner = scope.nested()
        for side in (side for side in window.sides if side.axis in shape):
            axis, loop = side.axis, scope.loops[side.axis]
            steps = (
                f"tl.arange(0, {shape[axis]})" + ".to(tl.int64)" * self._function.context.is_wide
            )
            first = loop.start if loop.position.axes else loop.position.text
            start = "" if first == "0" else f"{first} * {side.stride} + "
            position = Tile(lines.assign(start + steps, "patch"), self._index_type, (axis,))
            limit = self._function.size(side.length(axis.extent))
            mask = None
            if loop.mask or shape[axis] != side.length(self._blocks[axis]):
                mask = Tile(lines.assign(f"{position.text} < {limit}"), torch.bool, (axis,))
            inner.loops[axis] = replace(loop, position=position, mask=mask)
        index = Index.sum(((Index.of(s.axis), s.pitch) for s in window.sides), window.offset)
        with self._math.ordered(list(shape)):
            return self.load(window.buffer, index, inner).text

    def store(self, buffer: Buffer, index: Index, value: Tile, scope: Scope) -> None:
        in_range = [scope.valid[node] for node in index.nodes() if node in scope.valid]
        axes, pointers, mask = self._place(buffer, index, scope, in_range, value)
        value = self._math.cast(value, torch.int8 if buffer.dtype == torch.bool else buffer.dtype)
        self._function.lines.add(f"tl.store({pointers}, {value.over(axes)}{mask})")

    def pair_axis(self, stage: Stage, buffer: Buffer, index: Index, scope: Scope) -> Axis | None:
        """The axis along which this transfer and its neighbour's alternate. Moved as one dense
        block and then split, they need no element-by-element copy."""
        blocked = self._math.axes_of(*(scope.loops[axis].position for axis in index.axes()))
        is_paired = (
            self._may_interleave
            and buffer.space != "tile"
            and not index.nodes()
            and pair_partner(stage, buffer, index, self._is_npu)
        )
        return blocked[-1] if is_paired and blocked and index.step(blocked[-1]) == 2 else None

    def _doubled(self, axis: Axis, index: Index, scope: Scope) -> tuple[Index, Scope]:
        lines, loop, block = self._function.lines, scope.loops[axis], self._math.block_name(axis)
        start = "" if loop.start == "0" else f"2 * {loop.start} + "
        steps = f"tl.arange(0, 2 * {block})" + ".to(tl.int64)" * (self._index_type == torch.int64)
        position = replace(loop.position, text=lines.assign(start + steps, "pair"))
        mask = loop.mask and self._math.format(f"{{0}} < 2 * {loop.extent}", torch.bool, position)
        inner = scope.nested()
        inner.loops[axis] = replace(loop, position=position, mask=mask)
        return Index.sum([(index, 1), (Index.of(axis), -1)]), inner

    def _load_pair(self, node: Node, stage: Stage, scope: Scope) -> Tile | None:
        buffer, index, math = node.attr, node.address, self._math
        if node.args or (axis := self.pair_axis(stage, buffer, index, scope)) is None:
            return None
        loads = {
            n.index: n for n in stage.nodes if n.op == "load" and n.attr is buffer and not n.args
        }
        firsts = [i for i in (index, index.shifted(-1)) if i in loads and i.shifted(1) in loads]
        if not firsts:
            return None
        first = firsts[0]
        both = self.load(buffer, *self._doubled(axis, first, scope))
        names = [self._function.lines.fresh("v") for _ in range(2)]
        shape = f"({', '.join(map(math.block_name, both.axes))}, 2)"
        self._function.lines.add(f"{', '.join(names)} = tl.split(tl.reshape({both.text}, {shape}))")
        for side, name in enumerate(names):
            scope.values.setdefault(loads[first.shifted(side)], replace(both, text=name))
        return scope.values[node]

    def store_pair(
        self, buffer: Buffer, index: Index, axis: Axis, values: list[Tile], scope: Scope
    ) -> None:
        math = self._math
        axes = math.axes_of(*(scope.loops[axis].position for axis in index.axes()))
        sides = ", ".join(math.broadcast(value, axes).text for value in values)
        shape = ", ".join([*map(math.block_name, axes[:-1]), f"2 * {math.block_name(axis)}"])
        joined = self._function.lines.assign(f"tl.reshape(tl.join({sides}), ({shape},))")
        dense, inner = self._doubled(axis, index, scope)
        self.store(buffer, dense, Tile(joined, buffer.dtype, axes), inner)

    def _checked(self, node: Node, scope: Scope, value: Tile, *guards: Tile) -> Tile:
        """An index out of range is reported, and replaced so that no memory outside is touched."""
        math, (bound, failure) = self._math, node.attr
        limit, index = self._function.size(bound), math.cast(value, self._index_type)
        index = Tile(index.text, index.dtype, index.axes)
        if value.narrow is not None or index.dtype == torch.int64:
            valid = math.format(f"({{0}} >= 0) & ({{0}} < {limit})", torch.bool, index)
        else:  # on the NPU, comparing int64 is a scalar loop, but testing its bits is not
            high = math.cast(math.apply("and", value, constant(-(2**31), torch.int64)), torch.bool)
            valid = math.format(f"~{{0}} & ({{1}} < {limit})", torch.bool, high, index)
        self._assert(valid, failure, scope, *guards)
        scope.valid[node] = valid
        return math.cast(
            math.format("tl.where({0}, {1}, 0)", index.dtype, valid, index), torch.int64
        )

    def _assert(self, condition: Tile, failure: Failure, scope: Scope, *guards: Tile) -> None:
        function = self._function
        function.has_checks = True
        function.context.failures[failure] = None
        axes = self._math.axes_of(condition, *guards)
        excuses = (f"~{tile.over(axes)}" for tile in (*self.masks(axes, scope), *guards))
        test = " | ".join([condition.over(axes), *excuses])
        function.lines.add(f"tl.device_assert({test}, {format_assertion_message(failure)!r})")
