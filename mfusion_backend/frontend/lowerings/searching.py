"""Ops that look for values among others."""

import torch

from mfusion_backend.frontend.array import Array, Operand, as_array, iota
from mfusion_backend.frontend.lowerings.pointwise import common_dtype
from mfusion_backend.frontend.lowerings.table import Site, Unsupported, lowers
from mfusion_backend.ir import sizes
from mfusion_backend.ir.graph import IN_RANGE, Failure

_MAX_CANDIDATES = 256  # for `isin`; with more, the library's sort beats comparing every pair
_BAD_SORTER = Failure(RuntimeError, "torch.searchsorted(): sorter index out of range")
_BAD_REPEATS = Failure(RuntimeError, "repeats are negative, or do not add up to output_size")


def _bisect(rows: Array, values: Array, goes_right: bool) -> Array:
    """Takes the steps that eager takes, so that NaNs and unsorted rows give its results too."""
    length, axes = rows.shape[-1], (*range(rows.rank - 1), None)
    if not isinstance(length, int):
        raise Unsupported("the number of steps in its search is known only as it runs")
    dtype = torch.int32 if length < 2**30 else torch.int64
    start, end = (as_array(rows.builder, n, dtype).expand(values.shape) for n in (0, length))
    for _ in range(length.bit_length()):
        middle = (start + end).apply("shr", 1)
        place = middle.apply("minimum", length - 1).to(torch.int64)
        probe = rows.emit("gather", place, axes=axes, failure=IN_RANGE)
        stays = (probe > values if goes_right else probe >= values) | start.eq(end)
        start, end = stays.where(start, middle + 1), stays.where(middle, end)
    return start


@lowers("searchsorted")
def searchsorted(
    site: Site,
    rows: Array,
    values: Operand,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Array | None = None,
) -> Array:
    if right and side == "left":
        raise Unsupported("its sides contradict each other")
    dtype = common_dtype(rows, values)
    if sorter is not None:
        rows = rows.emit("gather", sorter, axes=(*range(rows.rank - 1), None), failure=_BAD_SORTER)
    return _bisect(site.promote(rows, dtype), site.promote(values, dtype), right or side == "right")


lowers("bucketize")(lambda site, x, bounds, **options: searchsorted(site, bounds, x, **options))


@lowers("repeat_interleave.Tensor")
def repeated_positions(site: Site, repeats: Array, *, output_size: Operand = None) -> Array:
    if 0 in (*repeats.shape, *site.shape):
        raise Unsupported("it is empty")
    repeats = repeats.to(torch.int64)
    is_valid = (repeats.reduce("minimum", [0]) >= 0) & repeats.sum([0]).eq(site.shape[0])
    ends = repeats.emit("scan", combine="add", axis=0)
    return _bisect(ends, iota(site.builder, site.shape[0]), True).require(is_valid, _BAD_REPEATS)


@lowers("isin")
def isin(
    site: Site, x: Operand, among: Operand, *, assume_unique: bool = False, invert: bool = False
) -> Array:
    dtype = common_dtype(x, among)
    x, among = site.promote(x, dtype), site.promote(among, dtype)
    count = among.count(range(among.rank))
    if sizes.evaluate(count, site.symbols.hints) > _MAX_CANDIDATES:
        raise Unsupported(f"it searches among more than {_MAX_CANDIDATES} values")
    found: Array = x.unsqueeze(x.rank).eq(among.reshape((count,))).reduce("maximum", [x.rank])
    return ~found if invert else found
