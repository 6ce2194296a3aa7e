"""Reads a contraction as a batch of products of strided matrices."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from mfusion_backend.ir import sizes
from mfusion_backend.ir.graph import HALF_TYPES
from mfusion_backend.schedule.algebra import Algebra
from mfusion_backend.schedule.dots import own_axes
from mfusion_backend.schedule.nodes import Axis, Buffer, Index, Node, Write, in_order, walk

_SHORT = 8  # an axis with fewer elements is no use to copy along
_FEWEST_LINES = 16  # of a factor that is read where it lies, if gathering would give it more

Run = tuple[Axis, ...]  # walked as one axis; the outermost comes first


class Matrices(NamedTuple):
    batch: tuple[Axis, ...]
    rows: Run
    columns: Run
    depth: Run
    left: Node  # a load that is dense along the rows or the depth
    right: Node


def walks_as_one(indices: Sequence[Index], run: Run) -> bool:
    return all(
        index.step(outer) == sizes.mul(index.step(inner), inner.extent)
        for index in indices
        for outer, inner in itertools.pairwise(run)
    )


def merging(*runs: Run) -> dict[Axis, Index]:
    """For a `Rewrite` that makes one axis of each run."""
    merged = {axis: Index() for run in runs for axis in run}
    return merged | {run[-1]: Index.of(Axis(sizes.product(a.extent for a in run))) for run in runs}


def factor_type(product: Node) -> torch.dtype | None:
    """The narrowest that holds both factors, if a cube can multiply it."""
    narrow = (*HALF_TYPES, torch.int8)
    for dtype in (*narrow, torch.float32):
        is_of_kind = product.dtype == (torch.int32 if dtype == torch.int8 else torch.float32)
        if is_of_kind and all(_holds(dtype, factor) for factor in product.args[0].args):
            return dtype
    return None


def _holds(dtype: torch.dtype, node: Node) -> bool:
    if node.op == "where" and node.dtype != dtype:  # as padding is
        return all(_holds(dtype, x) for x in node.args[1:])
    is_zero = node.op == "const" and node.attr == 0
    return is_zero or dtype in (node.dtype, _unwidened(node, dtype).dtype)


def _unwidened(node: Node, dtype: torch.dtype) -> Node:
    return node.args[0] if node.op == "cast" and node.args[0].dtype == dtype else node


def as_matrices(
    product: Node, writes: Sequence[Write], algebra: Algebra, gathers: list[Write]
) -> Matrices:
    """Its columns lie along the rows of `writes`. Adds to `gathers` what must be stored first."""
    dtype = factor_type(product)
    assert dtype is not None
    factors = [_unwidened(factor, dtype) for factor in product.args[0].args]
    stores = [write.index for write in writes]

    def by_stride(axes: Iterable[Axis], indices: Sequence[Index]) -> Run:
        steps = {a: abs(algebra.hint(n)) for x in reversed(indices) for a, n in x.axis_terms()}
        return tuple(sorted(in_order(axes), key=lambda axis: -steps.get(axis, 0)))

    def is_matrix(factor: Node, lines: Run, depth: Run) -> bool:
        if factor.op != "load" or factor.inputs or factor.dtype != dtype:
            return False
        is_dense = 1 in (factor.address.step(run[-1]) for run in (lines, depth))
        return is_dense and all(walks_as_one([factor.address], run) for run in (lines, depth))

    def runs_of(factor: Node, own: frozenset[Axis]) -> list[Run]:
        """That the stores allow, longest first."""
        axes = by_stride(own, [*(x for x in stores if x.axes() >= own), *_addresses(factor)])
        return [axes[n:] for n in range(len(axes)) if walks_as_one(stores, axes[n:])]

    runs = [runs_of(*pair) for pair in zip(factors, own_axes(product), strict=True)]

    def in_place(depth: Run) -> list[Run | None]:
        return [
            next((x for x in own if is_matrix(factor, x, depth) and is_long(x, own[0])), None)
            for factor, own in zip(factors, runs, strict=True)
        ]

    def is_long(run: Run, longest: Run) -> bool:
        return run == longest or algebra.points(run) >= _FEWEST_LINES

    depths = (by_stride(product.bound, _addresses(factor)) for factor in factors)
    depth = min(depths, key=lambda order: in_place(order).count(None))
    sides = [
        (lines, factor)
        if lines
        else (own[0], _gather(factor, dtype, own[0], depth, algebra, gathers))
        for factor, own, lines in zip(factors, runs, in_place(depth), strict=True)
    ]
    if any(index.step(sides[0][0][-1]) == 1 for index in stores[:1]):
        sides.reverse()
    (rows, left), (columns, right) = sides
    return Matrices(in_order(product.axes - {*rows, *columns}), rows, columns, depth, left, right)


def _addresses(factor: Node) -> list[Index]:
    loads = (node for node in walk([factor]) if node.op == "load")
    return sorted((load.address for load in loads), key=lambda index: -len(index.axes()))


def _gather(
    factor: Node, dtype: torch.dtype, lines: Run, depth: Run, algebra: Algebra, gathers: list[Write]
) -> Node:
    """Loads a copy that is dense where the factor's own loads are. For a convolution, patches."""

    def awkwardness(run: Run) -> tuple[bool, int]:
        step = next(filter(None, (x.step(run[-1]) for x in _addresses(factor))), 1 << 62)
        return algebra.hint(run[-1].extent) < _SHORT, abs(algebra.hint(step))

    inner, outer = sorted((lines, depth), key=awkwardness)
    axes = (*in_order(factor.axes - {*lines, *depth}), *outer, *inner)
    index, value = Index.dense(axes), algebra.cast(factor, dtype)
    write = next((x for x in gathers if (x.value, x.index) == (value, index)), None)
    if write is None:
        buffer = Buffer("workspace", dtype, sizes.product(axis.extent for axis in axes))
        gathers.append(write := Write(buffer, index, value, axes))
    return algebra.node("load", dtype, attr=write.buffer, index=index)
