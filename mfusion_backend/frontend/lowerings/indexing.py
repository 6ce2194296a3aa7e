"""Gathers and scatters. Each raises what its ATen op raises for an index out of range."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from mfusion_backend.frontend.array import Array, Operand, broadcast_shape, with_size
from mfusion_backend.frontend.lowerings.table import Site, Unsupported, lowers
from mfusion_backend.ir import sizes
from mfusion_backend.ir.graph import Failure
from mfusion_backend.ir.sizes import Shape

Axes = tuple[int | None, ...]

INDEX_ERROR = Failure(IndexError, "index is out of bounds")
_RUNTIME_ERROR = Failure(RuntimeError, "index is out of bounds")
_NOT_IN_SELF = Failure(IndexError, "index out of range in self")
_COMBINERS = {
    **{"add": "add", "sum": "add", "mean": "add", "multiply": "mul", "prod": "mul"},
    **{"amax": "maximum", "amin": "minimum"},
}


def _at_least_1d(x: Array) -> Array:
    return x if x.rank else x.reshape((1,))


def _along(axis: int, rank: int) -> Axes:
    return tuple(None if a == axis else a for a in range(rank))


def _wrapped(index: Array, size: Operand) -> Array:
    index = index.to(torch.int64)
    return (index < 0).where(index + size, index)


def scatter(
    base: Array,
    values: Array,
    indices: Sequence[Array],
    axes: Axes,
    combine: str | None,
    failure: Failure = INDEX_ERROR,
) -> Array:
    if 0 in indices[0].shape:
        return base
    if combine is not None:
        base = base.widen()
    if base.dtype == torch.bool and combine in ("add", "mul"):
        combine = "maximum" if combine == "add" else "minimum"
    values = values.to(base.dtype).expand(indices[0].shape)
    return base.emit("scatter", values, *indices, axes=axes, combine=combine, failure=failure)


def _rows(index: Array, width: Operand) -> Array:
    return index.to(torch.int64).place((*index.shape, width), range(index.rank))


def look_up(table: Array, index: Array, failure: Failure) -> Array:
    """A row of a matrix for each element of `index`."""
    rows = _rows(index, table.shape[1])
    return table.emit("gather", rows, axes=(None, index.rank), failure=failure)


lowers("embedding")(lambda site, table, index, *_: look_up(table, index, _NOT_IN_SELF))


@lowers("embedding_dense_backward")
def embedding_backward(
    site: Site, grad: Array, index: Array, count: Operand, padding: Operand, by_frequency: bool
) -> Array:
    grad, index = grad.widen(), index.to(torch.int64)
    if by_frequency:
        uses = scatter(grad.scalar(0).expand((count,)), grad.scalar(1), [index], (None,), "add")
        uses = uses.emit("gather", index, axes=(None,), failure=INDEX_ERROR)
        grad = grad / uses.unsqueeze(index.rank)
    if padding != -1:
        grad = index.eq(padding).unsqueeze(index.rank).where(0, grad)
    zeros = grad.scalar(0).expand(site.shape)
    return scatter(zeros, grad, [_rows(index, site.shape[1])], (None, index.rank), "add")


@lowers("index_select")
def index_select(site: Site, x: Array, dim: int, index: Array) -> Array:
    # Eager's error depends on the path that it takes.
    is_sliced = x.rank > 1 and x.axis(dim) == 1
    failure = _RUNTIME_ERROR if is_sliced else _NOT_IN_SELF
    x, axis, index = _at_least_1d(x), x.axis(dim), _at_least_1d(index).to(torch.int64)
    index = index.place(with_size(x.shape, axis, index.shape[0]), [axis])
    return x.emit("gather", index, axes=_along(axis, x.rank), failure=failure).reshape(site.shape)


@lowers("gather")
def gather(site: Site, x: Array, dim: int, index: Array, **_: Any) -> Array:
    if 0 in site.shape:
        return site.convert(0)
    x, index = _at_least_1d(x), _at_least_1d(index).to(torch.int64)
    axes = _along(x.axis(dim), x.rank)
    return x.emit("gather", index, axes=axes, failure=_RUNTIME_ERROR).reshape(site.shape)


@lowers("take")
def take(site: Site, x: Array, index: Array) -> Array:
    count = x.count(range(x.rank))
    flat = x.reshape((count,))
    return flat.emit("gather", _wrapped(index, count), axes=(None,), failure=INDEX_ERROR)


@lowers("put")
def put(site: Site, x: Array, index: Array, values: Array, accumulate: bool = False) -> Array:
    count = x.count(range(x.rank))
    flat, index = x.reshape((count,)), _at_least_1d(_wrapped(index, count))
    combine = "add" if accumulate else None
    return scatter(flat, values.reshape(index.shape), [index], (None,), combine).reshape(x.shape)


@lowers("masked_scatter")
def masked_scatter(site: Site, x: Array, mask: Array, source: Array) -> Array:
    count, supply = sizes.product(site.shape), sizes.product(source.shape)
    if supply == 0:
        raise Unsupported("its source is empty")
    mask = mask.expand(site.shape).reshape((count,))
    turn = mask.to(torch.int64).emit("scan", combine="add", axis=0) - 1
    too_few = Failure(RuntimeError, "Number of elements of source < number of ones in mask")
    source = source.reshape((supply,))
    taken = source.emit("gather", mask.where(turn, 0), axes=(None,), failure=too_few)
    return mask.reshape(site.shape).where(taken.reshape(site.shape), x)


def _advanced(x: Array, indices: Sequence[Array | None]) -> tuple[list[Array], Axes]:
    """NumPy's rule: the indices broadcast together, and their axes replace the indexed ones if
    those are adjacent, or else come first."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
        raise Unsupported("it indexes with a mask")
    common = broadcast_shape(index.shape for index in given.values())
    first = min(given) if max(given) - min(given) < len(given) else 0
    others = [axis for axis in range(x.rank) if axis not in given]
    shape: Shape = tuple(x.shape[axis] for axis in others)
    shape = (*shape[:first], *common, *shape[first:])
    end = first + len(common)
    targets = iter([*range(first), *range(end, len(shape))])
    axes = tuple(None if axis in given else next(targets) for axis in range(x.rank))
    ready = (_wrapped(index, x.shape[axis]) for axis, index in given.items())
    return [index.place(shape, range(end - index.rank, end)) for index in ready], axes


@lowers("index.Tensor", "_unsafe_index")
def index(site: Site, x: Array, indices: Sequence[Array | None]) -> Array:
    placed, axes = _advanced(x, indices)
    return x.emit("gather", *placed, axes=axes, failure=INDEX_ERROR)


@lowers("index_put", "_unsafe_index_put")
def index_put(
    site: Site, x: Array, indices: Sequence[Array | None], values: Array, accumulate: bool = False
) -> Array:
    *skipped, mask = indices
    is_masked = mask is not None and mask.dtype == torch.bool and not any(skipped)
    if mask is not None and is_masked and values.count(range(values.rank)) == 1:
        mask = mask.reshape(mask.shape + (1,) * (x.rank - len(skipped) - mask.rank))
        value = values.reshape(()).to(x.dtype)
        if accumulate:
            value = x | value if x.dtype == torch.bool else (x.widen() + value).narrow(x.dtype)
        return mask.where(value, x)
    placed, axes = _advanced(x, indices)
    values = values.reshape(values.shape[max(values.rank - placed[0].rank, 0) :])
    return scatter(x, values.to(x.dtype), placed, axes, "add" if accumulate else None)


def _scatter_reduce(
    x: Array,
    axis: int,
    index: Array,
    values: Array,
    reduce: str | None,
    include_self: bool,
    failure: Failure,
) -> Array:
    shape, x, index = x.shape, _at_least_1d(x), index.to(torch.int64)
    combine = None if reduce is None else _COMBINERS[reduce]
    write = partial(scatter, indices=[index], axes=_along(axis, x.rank), failure=failure)
    if not include_self:
        # Any one of the new values is neutral for an extreme.
        neutral = {"add": x.scalar(0), "mul": x.scalar(1)}.get(str(combine), values)
        x = write(x, neutral, combine=None)
    result = write(x, values, combine=combine)
    if reduce == "mean":
        if not x.dtype.is_floating_point:
            raise Unsupported("it averages integers")
        result = result.widen()
        counts = write(result.scalar(include_self).expand(x.shape), x.scalar(1), combine="add")
        result = result / counts.apply("maximum", 1)
    return result.reshape(shape)


@lowers("scatter", "scatter_reduce")
def scatter_elements(
    site: Site,
    x: Array,
    dim: int,
    index: Array,
    source: Operand,
    reduce: str | None = None,
    include_self: bool = True,
) -> Array:
    if 0 in index.shape:
        return x
    index, values = _at_least_1d(index), site.checked(source)
    if values.rank:  # the source may be larger than the index
        values = values.remap(index.shape, {})
    return _scatter_reduce(x, x.axis(dim), index, values, reduce, include_self, _RUNTIME_ERROR)


lowers("scatter_add")(partial(scatter_elements, reduce="add"))


@lowers("index_copy", "index_reduce")
def scatter_slices(
    site: Site,
    x: Array,
    dim: int,
    index: Array,
    source: Array,
    reduce: str | None = None,
    include_self: bool = True,
    failure: Failure = INDEX_ERROR,
) -> Array:
    axis, source = x.axis(dim), _at_least_1d(source)
    index = _at_least_1d(index).place(source.shape, [axis])
    return _scatter_reduce(x, axis, index, source, reduce, include_self, failure)


@lowers("index_fill")
def index_fill(site: Site, x: Array, dim: int, index: Array, value: Operand) -> Array:
    """Unlike its siblings, it counts a negative index from the end."""
    x, axis = _at_least_1d(x), x.axis(dim)
    index = _wrapped(_at_least_1d(index), x.shape[axis])
    values = site.checked(value).expand(with_size(x.shape, axis, index.shape[0]))
    return scatter_slices(site, x, axis, index, values).reshape(site.shape)


@lowers("index_add")
def index_add(
    site: Site, x: Array, dim: int, index: Array, source: Array, *, alpha: Operand = 1
) -> Array:
    is_scaled = isinstance(alpha, Array) or alpha != 1
    if is_scaled:
        source = source.widen().apply("and" if x.dtype == torch.bool else "mul", alpha)
    # Eager hands some cases to `scatter_add`, and then raises its error.
    is_outer = x.rank > 1 and x.axis(dim) in (0, x.rank - 1)
    as_scatter = is_outer and index.dtype == torch.int64 and not is_scaled
    failure = _RUNTIME_ERROR if as_scatter else _NOT_IN_SELF
    return scatter_slices(site, x, dim, index, source, "add", failure=failure)
