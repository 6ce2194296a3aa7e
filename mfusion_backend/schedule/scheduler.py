"""From a fused group to its tile program."""

import itertools
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, replace

from mfusion_backend.ir import sizes
from mfusion_backend.ir.graph import Graph, Value
from mfusion_backend.ir.sizes import Bindings
from mfusion_backend.schedule.affine import SPANNED_ROWS, make_affine
from mfusion_backend.schedule.algebra import Algebra
from mfusion_backend.schedule.align import align, merge_axes
from mfusion_backend.schedule.attention_backward import tile_backward
from mfusion_backend.schedule.cost import Cost, kernel_cost
from mfusion_backend.schedule.cube import CubePhaser, suits_the_cube
from mfusion_backend.schedule.divisions import without_divisions
from mfusion_backend.schedule.inline import Unschedulable, inline
from mfusion_backend.schedule.kernel import Kernel, Section
from mfusion_backend.schedule.nodes import Buffer, Write
from mfusion_backend.schedule.padding import mark_padded_products
from mfusion_backend.schedule.phases import Phaser, side_by_side
from mfusion_backend.schedule.pinning import either, pinned, short_sizes
from mfusion_backend.schedule.scores import (
    ATTENTION_BACKWARD,
    ATTENTION_FORWARD,
    check_scores_are_tiled,
    find_score_sums,
    has_many_queries,
)
from mfusion_backend.schedule.sections import build_sections
from mfusion_backend.schedule.target import Target

_SMALL_PHASE = 8  # times fewer points than the first has
_AXES_TRIED = 3  # for a region to be split along


def schedule(group: Graph, target: Target) -> Kernel:
    """Raises `Unschedulable` if the group cannot be one kernel."""
    kernel = _choose_kernel(group, target)
    for matmul in [] if _has_region(group) else find_score_sums(group, ATTENTION_FORWARD):
        check_scores_are_tiled(kernel, group, matmul)
    return kernel


def _choose_kernel(group: Graph, target: Target) -> Kernel:
    if not target.blocks:
        kernel = _for_vectors(group, target)
        if values := short_sizes(group):
            with suppress(Unschedulable):  # short sums are written out, which may take too much
                return either(_for_vectors(pinned(group, values), target, kernel), kernel, values)
        return kernel
    kernel = _schedule(group, target, 0)
    if kernel.uses_cubes or not _has_region(group) or _is_one_launch(kernel, group.hints):
        return kernel
    kernels = [_schedule(group, target, None)]
    if target.blocks.is_persistent:
        kernels += filter(None, (_split_region(group, target, n) for n in range(_AXES_TRIED)))
    return min(kernels, key=lambda kernel: kernel_cost(kernel, target, group.hints).nanoseconds)


def _for_vectors(group: Graph, target: Target, variant_of: Kernel | None = None) -> Kernel:
    """Guards within short rows are cut after all if the vectors do not come to span those."""
    kernel = _schedule(group, target, 0, variant_of, spans_rows=True)
    stages = (stage for section in kernel.sections() for stage in section.stages)
    nodes = (node for x in stages if not (x.spread or x.dot) for node in x.nodes)
    guarded = (axis for node in nodes if node.op == "negative" for axis in node.axes)
    if any(isinstance(axis.extent, int) and axis.extent in SPANNED_ROWS for axis in guarded):
        return _schedule(group, target, 0, variant_of)
    return kernel


def _split_region(group: Graph, target: Target, choice: int) -> Kernel | None:
    """Along one axis, into the most parts that a small launch can combine."""
    parts, before = target.parts, None
    while parts > 1:
        kernel = _schedule(group, replace(target, parts=parts), choice)
        if _is_one_launch(kernel, group.hints):
            return kernel
        # Fewer parts remove no phase. They only shrink one whose work is to combine them.
        later = _phase_points(kernel, group.hints)[1:]
        if len(later) > 1 or later == before:
            break
        parts, before = parts // 2, later
    return None


def _has_region(group: Graph) -> bool:
    return any(op.origin.region for op in group.ops if op.operands)


def _phase_points(kernel: Kernel, hints: Bindings) -> list[int]:
    def points(phase: tuple[Section, ...]) -> int:
        nests = (stage.axes for section in phase for stage in section.stages)
        return max(sizes.evaluate(sizes.product(a.extent for a in axes), hints) for axes in nests)

    return list(map(points, kernel.phases))


def _is_one_launch(kernel: Kernel, hints: Bindings) -> bool:
    """On a device each phase is a launch. A region may add only a small one, to combine parts."""
    counts = _phase_points(kernel, hints)
    return len(counts) < 2 or (len(counts) == 2 and counts[1] * _SMALL_PHASE <= counts[0])


def _schedule(
    group: Graph,
    target: Target,
    choice: int | None,
    variant_of: Kernel | None = None,
    *,
    spans_rows: bool = False,
) -> Kernel:
    algebra = Algebra(group.hints)
    inputs = {x: Buffer("input", x.dtype, sizes.span(x.shape, x.strides)) for x in group.inputs}
    outputs = {x: Buffer("output", x.dtype, sizes.span(x.shape, x.strides)) for x in group.outputs}
    if variant_of:
        inputs = dict(zip(group.inputs, variant_of.inputs, strict=True))
        outputs = dict(zip(group.outputs, variant_of.outputs, strict=True))
    is_backward = bool(find_score_sums(group, ATTENTION_BACKWARD))
    if is_backward and not target.blocks:
        return _schedule_attention_backward(group, inputs, outputs, algebra, target)
    if target.blocks and target.blocks.io_copies > 1:
        may_store = not _has_region(group)
        rounds = without_divisions(group, inputs | outputs, algebra, may_store=may_store)
    else:
        (writes,) = inline(group, inputs | outputs, algebra)
        if not target.blocks:
            writes = mark_padded_products(writes, group, inputs, algebra)
        affine = (make_affine(write, algebra, spans_rows=spans_rows) for write in writes)
        rounds = [list(itertools.chain(*affine))]
    stored = dict.fromkeys(write.buffer for pieces in rounds[:-1] for write in pieces)
    if any(map(has_many_queries, find_score_sums(group, ATTENTION_FORWARD))):
        choice = None  # a further phase would pass the scores on through a workspace
    phaser = Phaser(algebra, target, choice)
    cubes = CubePhaser(algebra, target, phaser)
    on_cubes = target.has_cubes and suits_the_cube([x for pieces in rounds for x in pieces])
    phases, products = [], []
    # A scatter lands on a finished copy of its base.
    for pieces, is_scatter in itertools.product(rounds, (False, True)):
        selected = [x for x in pieces if x.is_scatter == is_scatter]
        batches = [[x] for x in selected] if is_backward else [selected]
        nests = [nest for batch in batches for nest in align(batch, algebra)]
        if on_cubes:
            phases += side_by_side(*map(cubes.arrange, nests))
            continue
        products += [x and not target.has_cubes for nest in nests for x in phaser.products(nest)]
        for phase in side_by_side(*map(phaser.arrange, nests)):
            # Triton-Ascend makes the zeros that start each section's sums once, and keeps them.
            own = target.crowded() if sum(nest.split is not None for nest in phase) > 1 else target
            phases.append([x for nest in phase for x in build_sections(nest, algebra, own)])
    return Kernel(
        tuple(inputs.values()),
        tuple(outputs.values()),
        (*stored, *phaser.workspaces),
        tuple(map(tuple, phases)),
        (*products, *cubes.products),
    )


def _schedule_attention_backward(
    group: Graph,
    inputs: dict[Value, Buffer],
    outputs: dict[Value, Buffer],
    algebra: Algebra,
    target: Target,
) -> Kernel:
    (writes,) = inline(group, inputs | outputs, algebra)
    tiled = tile_backward(writes, algebra, target)
    if tiled is None:
        matmul = find_score_sums(group, ATTENTION_BACKWARD)[0]
        raise Unschedulable(matmul, "would store a whole matrix of attention scores")
    phaser = Phaser(algebra, target, None)

    def build_phase(writes: list[Write]) -> tuple[Section, ...]:
        nests = (phaser.arrange(merge_axes([write], algebra))[0][0] for write in writes)
        return tuple(x for nest in nests for x in build_sections(nest, algebra, target))

    phases = build_phase(tiled.initial_writes), (tiled.section,), build_phase(tiled.final_writes)
    return Kernel(
        tuple(inputs.values()),
        tuple(outputs.values()),
        tuple(tiled.workspaces),
        tuple(filter(None, phases)),
        tuple(True for stage in tiled.section.stages if stage.dot),
    )


@dataclass(frozen=True, eq=False)
class Scheduled:
    kernel: Kernel
    cost: Cost


class Scheduler:
    """Schedules each distinct group once: a model's layers repeat, and so do fusion's trials."""

    def __init__(self, target: Target, host: Target) -> None:
        self.target = target
        self._host = host
        self._known: dict[Hashable, Scheduled] = {}

    def target_of(self, group: Graph) -> Target:
        return self._host if is_on_host(group) else self.target

    def __call__(self, group: Graph) -> Scheduled:
        target = self.target_of(group)
        key = _structure(group), target.blocks and _has_region(group)
        if (known := self._known.get(key)) is None:
            kernel = schedule(group, target)
            known = self._known[key] = Scheduled(kernel, kernel_cost(kernel, target, group.hints))
        return known


def is_on_host(group: Graph) -> bool:
    """Whether the group computes host scalars for a graph that runs on a device."""
    return any(x.tensor.on_host for x in group.outputs)


def _structure(group: Graph) -> Hashable:
    numbers: dict[Value, int] = {x: n for n, x in enumerate(group.inputs)}
    rows = []
    for op in group.ops:
        # repr tells 0.0 from -0.0.
        given = (item for item in op.attrs.items() if item[1] is not False)  # as by default
        attrs = repr(op.attrs) if op.name == "scalar" else tuple(given)
        rows.append((op.name, attrs, *[numbers[x] for x in op.operands]))
        numbers[op.results[0]] = len(numbers)
    return (*[x.type for x in group.inputs], *rows, *[numbers[x] for x in group.outputs])
