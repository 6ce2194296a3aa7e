"""Measures how deeply guards and divisions nest when ops are inlined into their readers.

A nested cat multiplies the pieces that a loop is cut into, and a nested reshape adds divisions to
every index below it. `stores.py` and `cluster.py` keep both bounded in each kernel.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from mfusion_backend.ir import sizes
from mfusion_backend.ir.graph import Graph, Op, Value
from mfusion_backend.ir.sizes import Bindings, Shape
from mfusion_backend.passes.refusals import Refusal
from mfusion_backend.schedule.expansion import expands_beyond
from mfusion_backend.schedule.inline import reshape_runs

MAX_NESTED_CATS = 6
MAX_NESTED_RESHAPES = 12
MAX_NESTED_DIVISIONS = 3
_MAX_FLATTENED_CHAIN = 24  # flattening a chain of n cats gives its readers n * n / 2 parts in all
# Pairs of a value and an index that inlining may visit. Each cut of a loop rewrites all of them, so
# fewer are allowed under more than `_MAX_CHEAP_CATS` nested cats.
_MAX_ELEMENTS = 4000
_MAX_GUARDED_ELEMENTS = 600
_MAX_CHEAP_CATS = 3
_MAX_VIEWS = 4  # between a cat and its reader


class Nesting(NamedTuple):
    """The greatest count of each kind of op on any path to a value."""

    cats: int = 0
    reshapes: int = 0
    divisions: int = 0  # reshapes that need a division even if their operand is dense

    @property
    def is_too_deep(self) -> bool:
        return (
            self.cats > MAX_NESTED_CATS
            or self.reshapes > MAX_NESTED_RESHAPES
            or self.divisions > MAX_NESTED_DIVISIONS
        )


FLAT = Nesting()


def compute_nesting(op: Op, operands: Iterable[Nesting]) -> Nesting:
    """The nesting of `op`'s result, given that of its `operands`."""
    result = FLAT
    for nesting in operands:
        if nesting is not FLAT:
            result = nesting if result is FLAT else Nesting(*map(max, result, nesting))
    if op.name == "cat":
        return result._replace(cats=result.cats + 1)
    if op.name == "reshape":
        divides = needs_division(op.result.shape, op.operands[0].shape)
        return Nesting(result.cats, result.reshapes + 1, result.divisions + divides)
    return result


def check_growth(body: Graph, max_elements: int = _MAX_ELEMENTS) -> Refusal | None:
    """Refuses a kernel's `body` that would take long to schedule for its number of ops.

    May raise `Unschedulable`, as scheduling `body` would.
    """
    nestings = dict.fromkeys(body.inputs, FLAT)
    for op in body.ops:
        nestings[op.result] = compute_nesting(op, map(nestings.__getitem__, op.operands))
    deepest = Nesting(*map(max, zip(FLAT, *(nestings[x] for x in body.outputs), strict=True)))
    if deepest.is_too_deep:
        return Refusal("nesting")
    limit = max_elements if deepest.cats <= _MAX_CHEAP_CATS else _MAX_GUARDED_ELEMENTS
    limit = max(limit, 2 * len(body.ops))
    return Refusal("expansion", limit=limit) if expands_beyond(body, limit) else None


def needs_division(first: Shape, second: Shape) -> bool:
    """Whether the axes of a reshape cross, rather than only split and merge."""
    return any(
        sum(n != 1 for n in first[ours]) > 1 and sum(n != 1 for n in second[theirs]) > 1
        for ours, theirs in reshape_runs(first, second)
    )


def find_accumulating_cats(graph: Graph) -> set[Op]:
    """The cats of each long chain `x = cat([x, f(x)])` in which `f` reads all of `x`."""
    predecessors: dict[Op, Op] = {}  # the cat that each cat extends
    widely_read: set[Op] = set()
    for op in graph.ops:
        if op.name == "index":
            continue  # its own readers count
        for x in op.operands:
            if (cat := _find_source_cat(x)) is None:
                continue
            if op.name == "cat" and op.attrs["axis"] == cat.attrs["axis"]:
                predecessors[op] = cat
            elif _spans_parts(x, cat, graph.hints):
                widely_read.add(cat)
    lengths: dict[Op, int] = defaultdict(int)
    for cat, predecessor in predecessors.items():
        lengths[cat] = lengths[predecessor] + (predecessor in widely_read)
    for cat, predecessor in reversed(predecessors.items()):
        lengths[predecessor] = max(lengths[predecessor], lengths[cat])
    return {cat for cat in widely_read if lengths[cat] > _MAX_FLATTENED_CHAIN}


def _find_source_cat(x: Value) -> Op | None:
    """The cat that `x` is the result of, or a view of."""
    for _ in range(_MAX_VIEWS):
        if x.op is None or x.op.name != "index":
            break
        (x,) = x.op.operands
    return x.op if x.op and x.op.name == "cat" else None


def _spans_parts(view: Value, cat: Op, hints: Bindings) -> bool:
    """Whether `view` has more elements than the smallest part of `cat` that is not empty."""
    counts = (count_elements(part.shape, hints) for part in cat.operands)
    return count_elements(view.shape, hints) > min(filter(None, counts), default=0)


def count_elements(shape: Shape, hints: Bindings) -> int:
    return math.prod([sizes.evaluate(size, hints) for size in shape])
