"""Reads a stage that sums a `product` as a product of two blocks, for a matrix unit."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import torch

from mfusion_backend.ir.graph import HALF_TYPES
from mfusion_backend.ir.sizes import Size
from mfusion_backend.schedule.kernel import Section, Stage
from mfusion_backend.schedule.nodes import Axis, Buffer, Node
from mfusion_backend.schedule.online import find_online

MAX_RECOMPUTED_DEPTH = 512  # a deeper product costs more than a trip through main memory
# By a product's dtype, the narrower factors that a matrix unit accumulates in that dtype.
_NARROW_TYPES = {torch.float32: HALF_TYPES, torch.int32: (torch.int8,)}

Conditions = frozenset[tuple[Node, bool]]


@dataclass(frozen=True)
class Matrices:
    factors: tuple[Node, Node]  # in the narrowest type that holds both
    own: tuple[frozenset[Axis], frozenset[Axis]]  # for each, the result's axes that the other lacks
    depth: frozenset[Axis]
    result: Buffer

    @property
    def dtype(self) -> torch.dtype:
        return self.factors[0].dtype

    @property
    def groups(self) -> tuple[frozenset[Axis], ...]:
        """A block spans one axis of each, and a single point of any other axis."""
        return (*self.own, self.depth)


def matrices_of(stage: Stage) -> Matrices | None:
    if not stage.reductions or (product := stage.reductions[0].value).op != "product":
        return None
    a, b = map(_without_padding, product.args)
    narrow_types = _NARROW_TYPES.get(product.dtype, ())
    if a.op == b.op == "cast" and a.args[0].dtype == b.args[0].dtype in narrow_types:
        a, b = _without_padding(a.args[0]), _without_padding(b.args[0])
    own = a.axes - b.axes - stage.sequential, b.axes - a.axes - stage.sequential
    return Matrices((a, b), own, stage.sequential, stage.reductions[0].buffer)


def as_load(factor: Node) -> Node | None:
    """The load from main memory that it is, or widens. That is zero wherever it is masked."""
    node = factor.args[0] if factor.op == "cast" else factor
    return node if node.op == "load" and node.attr.space != "tile" else None


def _without_padding(factor: Node) -> Node:
    """Padding with zeros needs no select where the load's own guard says the same."""
    node, taken = factor, Conditions()
    while node.op == "where":
        condition, first, second = node.args
        if not (_is_zero(first) or _is_zero(second)):
            return factor
        taken |= _conjuncts(condition, holds=_is_zero(second))
        node = first if _is_zero(second) else second
    load = as_load(node)
    return node if load and load.args and taken <= _conjuncts(load.args[0], holds=True) else factor


def _is_zero(node: Node) -> bool:
    return node.op == "const" and node.attr == 0


def _conjuncts(condition: Node, *, holds: bool) -> Conditions:
    if condition.op == "not":
        return _conjuncts(condition.args[0], holds=not holds)
    if condition.op == "and" and holds:
        return Conditions().union(*(_conjuncts(x, holds=True) for x in condition.args))
    return Conditions([(condition, holds)])


def loads_of(buffer: Buffer, stage: Stage) -> Iterator[Node]:
    return (node for node in stage.nodes if node.op == "load" and node.attr is buffer)


def loop_nests(
    section: Section, looped: Collection[Axis], hint: Callable[[Size], int]
) -> tuple[dict[Stage, list[frozenset[Axis]]], frozenset[Buffer]]:
    """The axes of each nest that a stage runs in, and the products that run in their readers'.

    Such a product has an inner axis that takes several blocks, as attention's scores do. Each
    reader computes the block that it needs, and so the whole is never stored.
    """
    nests: dict[Stage, list[frozenset[Axis]]] = {}
    recomputed = set()
    followers = {x.stage for own in find_online(section, looped).values() for x in own}
    for stage in reversed(section.stages):
        axes = frozenset(stage.axes)
        nests[stage] = [axes]
        matrices = matrices_of(stage)
        if matrices is None or (axes - matrices.depth).isdisjoint(looped):
            continue
        loads = {x: found for x in nests if (found := list(loads_of(matrices.result, x)))}
        around = [nest for reader in loads.keys() - followers for nest in nests[reader]]
        written = stage.reductions[0].index
        if any(x.index != written or x.args for found in loads.values() for x in found):
            continue
        depth = math.prod(hint(axis.extent) for axis in matrices.depth)
        is_once = len(around) == 1 and (around[0] - axes).isdisjoint(looped)
        if is_once or depth <= MAX_RECOMPUTED_DEPTH:
            nests[stage] = [nest | axes for nest in around]
            recomputed.add(matrices.result)
    return nests, frozenset(recomputed)
