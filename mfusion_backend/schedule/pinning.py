"""A second variant of a CPU's kernel, for as long as its short rows keep their first length.

Such rows are quick only if their length is known: see `lanes.py`. It is rarely what varies, but
`dynamic=True` makes a symbol of every size. Both variants are compiled at once.
"""

from dataclasses import replace
from typing import Any

import sympy

from mfusion_backend.ir import sizes
from mfusion_backend.ir.graph import Coordinate, Graph, Op, TensorType, Value, map_leaves
from mfusion_backend.ir.sizes import Bindings, Size
from mfusion_backend.schedule.inline import MAX_UNROLLED
from mfusion_backend.schedule.kernel import Kernel, Section
from mfusion_backend.schedule.lanes import LONGEST_ROW

_SHORT = 16
_FEWEST_ELEMENTS = 1 << 16  # with fewer, a call's own cost hides the difference


def short_sizes(group: Graph) -> Bindings:
    """The symbols that are worth pinning, with their typical values."""

    def hint(size: Size) -> int:
        return sizes.evaluate(size, group.hints)

    tensors = [x.tensor for x in (*group.inputs, *group.outputs)]
    large = [x for x in tensors if hint(sizes.product(x.shape)) >= _FEWEST_ELEMENTS]
    found: list[Size] = []
    for tensor in large:
        axes = [*zip(tensor.shape, tensor.strides or (), strict=True)]
        rows = [n for n, step in axes if 0 < hint(step) * hint(n) <= LONGEST_ROW and hint(n) > 1]
        if rows and all(hint(n) < _SHORT for n, step in axes if step == 1):
            found += [n for n in rows if hint(n) < _SHORT]
            found += [step for _, step in axes if hint(step) < _SHORT]  # of a slice's rows
    for op in group.ops if large else ():
        if op.name == "reduce":
            count = sizes.product(op.operands[0].shape[axis] for axis in op.attrs["axes"])
            found += [count] * (hint(count) <= MAX_UNROLLED)
    symbols = {s for size in found if not isinstance(size, int) for s in size.free_symbols}
    return {s: group.hints[s] for s in sorted(symbols, key=str)}


def pinned(group: Graph, values: Bindings) -> Graph:
    def leaf(item: Any) -> Any:
        if isinstance(item, Coordinate):
            return Coordinate(*map_leaves((item.terms, item.offset), leaf))
        return sizes.substitute(item, values) if isinstance(item, sympy.Expr) else item

    def type_of(x: Value) -> TensorType:
        shape, strides = map_leaves((x.shape, x.tensor.strides), leaf)
        return replace(x.tensor, shape=shape, strides=strides)

    twins = {x: Value(type_of(x)) for x in group.inputs}
    ops = []
    for op in group.ops:
        operands, attrs = [twins[x] for x in op.operands], map_leaves(dict(op.attrs), leaf)
        ops.append(Op(op.name, operands, attrs, [type_of(op.result)], op.origin))
        twins[op.result] = ops[-1].result
    inputs, outputs = ([twins[x] for x in side] for side in (group.inputs, group.outputs))
    return Graph(inputs, ops, outputs, group.hints)


def either(special: Kernel, general: Kernel, values: Bindings) -> Kernel:
    """Both have the same inputs and outputs. `special` runs if the symbols have these values."""
    gaps = (sizes.Max(symbol - value, value - symbol) for symbol, value in values.items())
    differs = sizes.Min(sum(gaps), 1)
    count = max(len(special.phases), len(general.phases))
    phases: list[tuple[Section, ...]] = [()] * count
    for kernel, enabled in ((special, 1 - differs), (general, differs)):
        # They end together, so that neither seems to read an input that the other has overwritten.
        for number, phase in enumerate(kernel.phases, count - len(kernel.phases)):
            phases[number] += tuple(replace(section, enabled=enabled) for section in phase)
    workspaces = (*special.workspaces, *general.workspaces)
    return replace(general, workspaces=workspaces, phases=tuple(phases))
