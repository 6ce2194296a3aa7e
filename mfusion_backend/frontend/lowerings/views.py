"""Ops that only move elements: views, their copying twins and their inverses."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from mfusion_backend.frontend.array import Array, Operand, cat, positions, with_size
from mfusion_backend.frontend.lowerings.table import Site, Unsupported, lowers
from mfusion_backend.ir import sizes
from mfusion_backend.ir.builder import follow
from mfusion_backend.ir.graph import Coordinate
from mfusion_backend.ir.sizes import Size


def _view[F: Callable[..., Any]](*names: str) -> Callable[[F], F]:
    """A view, and its twin that copies."""
    return lowers(*names, *(f"{name}_copy" for name in names))


def wrap(position: Size, size: Size) -> Size:
    """A position that counts from the end if it is negative."""
    if sizes.at_most(0, position):
        return position
    if sizes.at_most(position, -1):
        return sizes.add(position, size)
    is_negative = sizes.minimum(sizes.maximum(sizes.sub(0, position), 0), 1)
    return sizes.add(position, sizes.mul(is_negative, size))


def _slice_start(start: Size | None, size: Size, length: Size) -> Size:
    """Clamps `start` to the axis, unless the slice's `length` shows that it lies inside."""
    if start is None:
        return 0
    start = wrap(start, size)
    if sizes.add(start, length) == size:
        return start
    start = sizes.maximum(start, 0)
    return start if sizes.at_most(1, length) else sizes.minimum(start, size)


@lowers("alias", "detach", "detach_copy", "lift_fresh", "prims.view_of")
@_view("expand")
def unchanged(site: Site, x: Array, *_: Any, **__: Any) -> Array:
    return x


@lowers("_unsafe_view", "_reshape_copy")
@_view("view", "squeeze", "unsqueeze")
def reshape(site: Site, x: Array, *_: Any) -> Array:
    return x.reshape(site.shape)


@lowers("resize", "resize_as")
def resize(site: Site, x: Array, *_: Any, memory_format: Any = None) -> Array:
    is_flat = site.operand_type(0).strides == sizes.dense_strides(x.shape)
    old, new = sizes.product(x.shape), sizes.product(site.shape)
    is_plain = memory_format in (None, torch.contiguous_format)
    if not (is_flat and is_plain and sizes.at_most(new, old)):
        raise Unsupported("it grows a tensor, or depends on its layout")
    return x.reshape((old,)).slice(0, 0, new).reshape(site.shape)


@lowers("view.dtype", "view_copy.dtype")
def view_as_dtype(site: Site, x: Array, dtype: torch.dtype) -> Array:
    if dtype.itemsize != x.dtype.itemsize or torch.bool in (dtype, x.dtype):
        raise Unsupported(f"it reads the bytes of {x.dtype} as {dtype}")
    return x.emit("bitcast", dtype=dtype)


@lowers("prims.broadcast_in_dim")
def broadcast_in_dim(site: Site, x: Array, shape: Any, axes: Sequence[int]) -> Array:
    return x.place(site.shape, axes)


@_view("permute")
def permute(site: Site, x: Array, dims: Sequence[int]) -> Array:
    return x.permute([x.axis(dim) for dim in dims])


@_view("t", "transpose")
def transpose(site: Site, x: Array, first: int = 0, second: int = -1) -> Array:
    swap = {x.axis(first): x.axis(second), x.axis(second): x.axis(first)}
    return x.permute([swap.get(axis, axis) for axis in range(x.rank)])


@_view("slice")
def slice_(
    site: Site, x: Array, dim: int = 0, start: Size = None, end: Size = None, step: Size = 1
) -> Array:
    axis, length = x.axis(dim), site.shape[dim]
    if start is None or not sizes.at_most(0, start):  # past the end, a slice reads nothing
        start = _slice_start(start, x.shape[axis], length)
    return x.slice(axis, start, length, step)


@lowers("narrow_copy")
def narrow_copy(site: Site, x: Array, dim: int, start: Size, length: Size) -> Array:
    return slice_(site, x, dim, start)


@_view("select")
def select(site: Site, x: Array, dim: int, position: Size) -> Array:
    return x.select(x.axis(dim), wrap(position, x.shape[dim]))


@lowers("unsafe_split", "unsafe_split_with_sizes")
@_view("split", "split_with_sizes")
def split(site: Site, x: Array, lengths: Any, dim: int = 0) -> list[Array]:
    axis, start, parts = x.axis(dim), 0, []
    for type in site.types:
        parts.append(x.slice(axis, start, type.shape[axis]))
        start = sizes.add(start, type.shape[axis])
    return parts


@_view("unbind")
def unbind(site: Site, x: Array, dim: int = 0) -> list[Array]:
    return [x.select(x.axis(dim), position) for position in range(len(site.types))]


@_view("diagonal")
def diagonal(site: Site, x: Array, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Array:
    along = ((x.rank - 2, 1),)
    starts = {x.axis(dim1): max(-offset, 0), x.axis(dim2): max(offset, 0)}
    others = iter(range(x.rank))
    map = [
        Coordinate(along, starts[axis]) if axis in starts else follow(next(others))
        for axis in range(x.rank)
    ]
    return x.index(site.shape, map)


@_view("unfold")
def unfold(site: Site, x: Array, dim: int, size: int, step: int) -> Array:
    axis = x.axis(dim)
    return x.remap(site.shape, {axis: Coordinate(((axis, step), (x.rank, 1)))})


@lowers("flip", "prims.rev")
def flip(site: Site, x: Array, dims: Sequence[int]) -> Array:
    axes = [x.axis(dim) for dim in dims] if x.rank and 0 not in x.shape else []
    return x.remap(x.shape, {a: Coordinate(((a, -1),), sizes.sub(x.shape[a], 1)) for a in axes})


@lowers("cat")
def concatenate(site: Site, parts: Sequence[Array], dim: int = 0) -> Array:
    # For old programs' sake, an empty 1-d tensor joins tensors of any rank.
    parts = [site.convert(x) for x in parts if x.shape != (0,)]
    return cat(parts, dim % len(site.shape)) if parts else site.convert(0)


@lowers("stack")
def stack(site: Site, parts: Sequence[Array], dim: int = 0) -> Array:
    axis = dim % len(site.shape)
    return cat([site.convert(x).unsqueeze(axis) for x in parts], axis)


@lowers("roll")
def roll(site: Site, x: Array, shifts: Sequence[Size], dims: Sequence[int] = ()) -> Array:
    if 0 in x.shape:
        return x
    if not dims:
        return roll(site, x.reshape([sizes.product(x.shape)]), shifts, [0]).reshape(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        axis, size = x.axis(dim), x.shape[dim]
        if sizes.at_most(shift, 0) and sizes.at_most(-shift, size):
            shift = sizes.add(shift, size)
        elif not (sizes.at_most(0, shift) and sizes.at_most(shift, size)):
            shift = sizes.sub(shift, sizes.mul(sizes.floor_div(shift, size), size))
        rest = sizes.sub(size, shift)
        x = cat([x.slice(axis, rest, shift), x.slice(axis, 0, rest)], axis).expand(x.shape)
    return x


def repeat_axes(x: Array, counts: Sequence[Size], inner: bool) -> Array:
    """Repeats each element (`inner`) or each whole axis, `counts[axis]` times."""
    shape: list[Size] = []
    axes = []
    for size, count in zip(x.shape, counts, strict=True):
        axes.append(len(shape) + (count != 1 and not inner))
        shape += [size] if count == 1 else [size, count] if inner else [count, size]
    return x.place(shape, axes).reshape(list(map(sizes.mul, x.shape, counts)))


@lowers("repeat")
def repeat(site: Site, x: Array, counts: Sequence[Size]) -> Array:
    return repeat_axes(x.reshape((1,) * (len(counts) - x.rank) + x.shape), counts, inner=False)


def _regroup(site: Site, x: Array, inner: Sequence[Size], order: Sequence[int]) -> Array:
    """Splits the last three axes into `inner`, and permutes those."""
    batch = x.rank - 3
    x = x.reshape((*x.shape[:batch], *inner))
    return x.permute([*range(batch), *(batch + axis for axis in order)]).reshape(site.shape)


@lowers("pixel_shuffle")
def pixel_shuffle(site: Site, x: Array, factor: int) -> Array:
    return _regroup(site, x, (site.shape[-3], factor, factor, *x.shape[-2:]), (0, 3, 1, 4, 2))


@lowers("pixel_unshuffle")
def pixel_unshuffle(site: Site, x: Array, factor: int) -> Array:
    height, width = site.shape[-2:]
    return _regroup(site, x, (x.shape[-3], height, factor, width, factor), (0, 2, 4, 1, 3))


@lowers("channel_shuffle")
def channel_shuffle(site: Site, x: Array, groups: Size) -> Array:
    batch, channels, *rest = x.shape
    grouped = x.reshape((batch, groups, sizes.floor_div(channels, groups), *rest))
    return transpose(site, grouped, 1, 2).reshape(site.shape)


def spread(x: Array, axis: int, step: Size, fill: Operand) -> Array:
    """Puts `step - 1` fillers after each element along `axis`."""
    if step == 1:
        return x
    spaced = x.unsqueeze(axis + 1).pad(axis + 1, 0, sizes.sub(step, 1), fill)
    return spaced.reshape(with_size(x.shape, axis, sizes.mul(x.shape[axis], step)))


@lowers("slice_scatter")
def slice_scatter(
    site: Site,
    x: Array,
    part: Array,
    dim: int = 0,
    start: Size = None,
    end: Size = None,
    step: Size = 1,
) -> Array:
    axis, part = x.axis(dim), part.to(x.dtype)
    size, count = x.shape[axis], part.shape[axis]
    if count == 0:
        return x
    start, length = _slice_start(start, size, count), count
    if step != 1:
        length = sizes.maximum(sizes.simplify((count - 1) * step + 1), 0)
        part = spread(part, axis, step, 0).slice(axis, 0, length)
        is_written = positions(site.builder, part.shape, axis).apply("rem", step).eq(0)
        part = is_written.where(part, x.slice(axis, start, length))
    end = sizes.add(start, length)
    return cat([x.slice(axis, 0, start), part, x.slice(axis, end, sizes.sub(size, end))], axis)


@lowers("select_scatter")
def select_scatter(site: Site, x: Array, part: Array, dim: int, position: Size) -> Array:
    axis = x.axis(dim)
    part = part.unsqueeze(axis).expand(with_size(x.shape, axis, 1))
    return slice_scatter(site, x, part, axis, position)


@lowers("slice_backward")
def slice_backward(site: Site, grad: Array, shape: Any, *where: Size) -> Array:
    return slice_scatter(site, site.convert(0).expand(site.shape), grad, *where)


@lowers("select_backward")
def select_backward(site: Site, grad: Array, shape: Any, dim: int, position: Size) -> Array:
    return select_scatter(site, site.convert(0).expand(site.shape), grad, dim, position)


@lowers("diagonal_scatter")
def diagonal_scatter(
    site: Site, x: Array, part: Array, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Array:
    if 0 in part.shape:
        return x
    rows, columns = x.axis(dim1), x.axis(dim2)
    along = rows if offset >= 0 else columns
    part = part.to(x.dtype).pad(part.rank - 1, 0, sizes.sub(x.shape[along], part.shape[-1]), 0)
    others = [axis for axis in range(x.rank) if axis not in (rows, columns)]
    distance = positions(site.builder, x.shape, columns) - positions(site.builder, x.shape, rows)
    return distance.eq(offset).where(part.place(x.shape, [*others, along]), x)


def _above_diagonal(x: Array) -> Array:
    return positions(x.builder, x.shape[-2:], 1) - positions(x.builder, x.shape[-2:], 0)


lowers("tril")(lambda site, x, diagonal=0: (_above_diagonal(x) <= diagonal).where(x, 0))
lowers("triu")(lambda site, x, diagonal=0: (_above_diagonal(x) >= diagonal).where(x, 0))
