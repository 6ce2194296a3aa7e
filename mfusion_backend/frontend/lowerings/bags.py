"""`embedding_bag`: looks up rows, and combines each run of them."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from mfusion_backend.frontend.array import Array, Operand, iota
from mfusion_backend.frontend.lowerings.indexing import look_up, scatter
from mfusion_backend.frontend.lowerings.table import Site, Unsupported, lowers
from mfusion_backend.ir import sizes
from mfusion_backend.ir.graph import IN_RANGE, Failure
from mfusion_backend.ir.primitives import identity
from mfusion_backend.ir.sizes import Size

_SUM, _MEAN, _MAX = range(3)
_OWN_STATE = "each device's library has its own form for what the gradient needs"
_BAD_INDEX = Failure(RuntimeError, "embedding_bag: an index is out of range")
_BAD_OFFSET = Failure(RuntimeError, "embedding_bag: offsets must run from 0 to the input's length")


@dataclass(frozen=True)
class _Bags:
    count: Size
    owners: Array  # the bag of each index
    length: Size | None  # of every bag, if they are known to be equal

    def combine(self, how: str, values: Array) -> Array:
        """`values` has a row for each index, and the result one for each bag."""
        width = values.shape[1]
        if self.length is not None:
            return values.reshape((self.count, self.length, width)).reduce(how, [1])
        start = values.scalar(identity(how, values.dtype)).expand((self.count, width))
        return scatter(start, values, [self.owners.place(values.shape, [0])], (None, 1), how)

    def share(self, values: Array) -> Array:
        """Gives each index the row of its bag."""
        return look_up(values, self.owners, IN_RANGE)


def _bags(site: Site, offsets: Array, count: Size, total: Size) -> _Bags:
    maker: Any = site.node.args[2]
    if maker.target is torch.ops.aten.arange.start_step and maker.args[0] == 0:  # a 2-D input
        step = maker.args[2] if len(maker.args) > 2 else 1
        length = site.symbols.size(step if isinstance(step, int) else step.meta["val"])
        if sizes.mul(count, length) == total:
            return _Bags(count, iota(site.builder, total) / length, length)
    starts = offsets.to(torch.int64)
    starts = starts.require((iota(site.builder, count) > 0) | starts.eq(0), _BAD_OFFSET)
    marks = starts.scalar(0).expand((sizes.add(total, 1),))
    marks = scatter(marks, starts.scalar(1), [starts], (None,), "add", _BAD_OFFSET)
    return _Bags(count, marks.slice(0, 0, total).emit("scan", combine="add", axis=0) - 1, None)


def _first_maxima(bags: _Bags, rows: Array, counts: Array) -> Array:
    """Their positions among the indices. A NaN wins only if it leads its bag."""
    total = rows.shape[0]
    position = counts.where(iota(rows.builder, total).unsqueeze(1), total)
    leads = position.eq(bags.share(bags.combine("minimum", position)))
    ranks = (counts & rows.eq(rows)).where(rows, leads.where(math.inf, rows.scalar(-math.inf)))
    is_peak = ranks.eq(bags.share(bags.combine("maximum", ranks)))
    return bags.combine("minimum", is_peak.where(position, total))


@lowers("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    site: Site,
    table: Array,
    indices: Array,
    offsets: Array,
    by_frequency: bool = False,
    mode: int = _SUM,
    is_sparse: bool = False,
    weights: Array | None = None,
    has_last_offset: bool = False,
    padding: Operand = -1,
) -> tuple[Array, ...]:
    """The results, the bag of each index, the bags' sizes, and the rows that hold the maxima."""
    if indices.rank != 1 or 0 in (*indices.shape, *site.shape):
        raise Unsupported("it is empty, or its indices are not flat")
    if has_last_offset:
        raise Unsupported("the library's paths disagree on the indices after its last offset")
    if not site.on_cpu and any(item.args[1] != 0 and item.users for item in site.node.users):
        raise Unsupported(_OWN_STATE)
    indices, (total,) = indices.to(torch.int64), indices.shape
    bags = _bags(site, offsets, site.shape[0], total)
    rows = look_up(table, indices, _BAD_INDEX).widen()
    counts = indices.ne(padding).unsqueeze(1)
    lengths = bags.combine("add", counts.to(torch.int64))
    winners = site.convert(0, torch.int64)
    if mode == _MAX:
        place = _first_maxima(bags, rows, counts).apply("minimum", sizes.sub(total, 1))
        winners = indices.emit("gather", place, axes=(None,), failure=IN_RANGE)
        result = table.emit("gather", winners, axes=(None, 1), failure=_BAD_INDEX)
        result, winners = (lengths > 0).where(result, 0), (lengths > 0).where(winners, 0)
    else:
        rows = rows if weights is None else rows * weights.unsqueeze(1)
        result = bags.combine("add", rows if padding == -1 else counts.where(rows, 0))
        result = result / lengths.apply("maximum", 1) if mode == _MEAN else result
    # The CPU saves no owners where it needs none.
    owners = bags.owners if site.types[1].shape != (0,) else indices.scalar(0)
    return result, owners, lengths.reshape((bags.count,)), winners


@lowers("_embedding_bag_backward")
def embedding_bag_backward(
    site: Site,
    grad: Array,
    indices: Array,
    offsets: Array,
    owners: Array,
    lengths: Array,
    winners: Array,
    rows: Size,
    by_frequency: bool,
    mode: int,
    is_sparse: bool,
    weights: Array | None,
    padding: Operand = -1,
) -> Array:
    if by_frequency or offsets.shape != grad.shape[:1] or 0 in (*indices.shape, *grad.shape):
        raise Unsupported("it is empty, scales by frequency, or has a last offset")
    if not site.on_cpu:
        raise Unsupported(_OWN_STATE)
    grad, indices = grad.widen(), indices.to(torch.int64)
    zeros, is_filled = grad.scalar(0).expand(site.shape), lengths.unsqueeze(1) > 0
    if mode == _MAX:
        winners = is_filled.where(winners.to(torch.int64), 0)
        return scatter(zeros, is_filled.where(grad, 0), [winners], (None, 1), "add", _BAD_INDEX)
    if mode == _MEAN:
        grad = grad / lengths.unsqueeze(1).apply("maximum", 1)
    # The forward may have saved no owners.
    shares = _bags(site, offsets, grad.shape[0], indices.shape[0]).share(grad)
    shares = shares if weights is None else shares * weights.unsqueeze(1)
    shares = shares if padding == -1 else indices.ne(padding).unsqueeze(1).where(shares, 0)
    return scatter(zeros, shares, [indices.place(shares.shape, [0])], (None, 1), "add", _BAD_INDEX)
