"""Pooling: pad, view the windows with an index map, and reduce over them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from mfusion_backend.frontend.array import Array, Operand, iota, kept_shape, positions, with_size
from mfusion_backend.frontend.lowerings.indexing import INDEX_ERROR, scatter
from mfusion_backend.frontend.lowerings.reductions import position_dtype
from mfusion_backend.frontend.lowerings.table import Site, Unsupported, lowers
from mfusion_backend.frontend.lowerings.views import repeat_axes, spread
from mfusion_backend.ir import sizes
from mfusion_backend.ir.graph import Coordinate, Failure
from mfusion_backend.ir.primitives import identity
from mfusion_backend.ir.sizes import Shape, Size

_Sizes = Sequence[Size]


@dataclass(frozen=True)
class Window:
    """How a window slides along one axis, from `size` elements to `count` results."""

    axis: int
    size: Size
    count: Size
    length: Size
    stride: Size
    padding: Size = 0
    dilation: Size = 1

    @property
    def overhang(self) -> Size:
        """How far the last window reaches beyond the end."""
        reach = (self.count - 1) * self.stride + (self.length - 1) * self.dilation + 1
        return sizes.maximum(sizes.simplify(reach - self.padding - self.size), 0)


def windows_of(
    rank: int, source: Shape, result: Shape, length: _Sizes, stride: _Sizes, *more: _Sizes
) -> list[Window]:
    """A setting with one entry applies to every axis. `more` is the padding and the dilation."""
    settings = [list(s) * (rank // len(s)) for s in (length, stride or length, *more)]
    axes = range(len(source) - rank, len(source))
    return [Window(a, source[a], result[a], *s) for a, *s in zip(axes, *settings, strict=True)]


def slide(windows: Sequence[Window], x: Array, fill: Operand) -> Array:
    """`x` with each window's elements along new last axes."""
    shape, changes = x.shape, {}
    for inner, w in enumerate(windows, x.rank):
        x = x.pad(w.axis, w.padding, w.overhang, fill)
        shape = (*with_size(shape, w.axis, w.count), w.length)
        changes[w.axis] = Coordinate(((w.axis, w.stride), (inner, w.dilation)))
    return x.remap(shape, changes)


def _max_pool(
    rank: int, site: Site, x: Array, slid_of: Callable[[Array, Operand], Array]
) -> tuple[Array, Array]:
    """The maxima, and where in its plane each is: the first of equal ones, but the last NaN."""
    x = x.widen()
    slid = slid_of(x, identity("maximum", x.dtype))
    inner = range(x.rank, slid.rank)
    peak = slid.reduce("maximum", inner, keep=True)
    area = sizes.product(x.shape[-rank:])
    plane = iota(site.builder, area).to(position_dtype(area))
    places = slid_of(plane.reshape(kept_shape(x.shape, range(x.rank - rank))), area)
    # NaNs get negative keys that fall as the position rises, so one minimum serves both rules.
    keys = slid.ne(slid).where(~places, slid.eq(peak).where(places, area))
    best = keys.reduce("minimum", inner)
    return peak.reshape(site.shape), (best < 0).where(~best, best)


def _max_pool_with_indices(
    rank: int,
    site: Site,
    x: Array,
    length: _Sizes,
    stride: _Sizes = (),
    padding: _Sizes = (0,),
    dilation: _Sizes = (1,),
    ceil_mode: bool = False,
) -> tuple[Array, Array]:
    windows = windows_of(rank, x.shape, site.shape, length, stride, padding, dilation)
    return _max_pool(rank, site, x, partial(slide, windows))


def _max_pool_backward(rank: int, site: Site, grad: Array, x: Array, *args: Any) -> Array:
    batch, places = x.shape[:-rank], args[-1]
    zeros = site.convert(0).expand((*batch, sizes.product(x.shape[-rank:])))
    return scatter(zeros, grad, [places], (*range(len(batch)), None), "add").reshape(x.shape)


def _max_unpool(rank: int, site: Site, x: Array, places: Array, *_: Any) -> Array:
    batch = x.shape[:-rank]
    zeros = site.convert(0).expand((*batch, sizes.product(site.shape[-rank:])))
    axes, failure = (*range(len(batch)), None), Failure(RuntimeError, "Found an invalid max index")
    return scatter(zeros, x, [places], axes, None, failure).reshape(site.shape)


def _divisor(site: Site, windows: Sequence[Window], count_padding: bool) -> Operand:
    """The number of elements that each window averages."""
    divisor: Operand = 1
    for w in windows:
        margin = w.padding if count_padding else 0
        length: Operand = w.length
        if margin != w.padding or not sizes.at_most(w.overhang, margin):
            shape = (w.count, *[1] * (windows[-1].axis - w.axis))
            start = positions(site.builder, shape, 0) * w.stride - w.padding
            end = (start + w.length).apply("minimum", sizes.add(w.size, margin))
            length = end - start.apply("maximum", -margin)
        divisor = length * divisor if isinstance(length, Array) else divisor * length
    return divisor


def _average(x: Array, windows: Sequence[Window], divisor: Operand) -> Array:
    slid = slide(windows, x.widen(), 0)
    return slid.sum(range(x.rank, slid.rank)) / slid.scalar(divisor)


def _avg_pool(
    rank: int,
    site: Site,
    x: Array,
    length: _Sizes,
    stride: _Sizes = (),
    padding: _Sizes = (0,),
    ceil_mode: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
) -> Array:
    windows = windows_of(rank, x.shape, site.shape, length, stride, padding)
    return _average(x, windows, divisor or _divisor(site, windows, count_padding))


def _avg_pool_backward(rank: int, site: Site, grad: Array, x: Array, *args: Any) -> Array:
    length, stride, padding, _, count_padding, divisor = args
    windows = windows_of(rank, x.shape, grad.shape, length, stride, padding)
    grad = grad.widen() / (divisor or _divisor(site, windows, count_padding))
    for w in windows:
        grad = overlap_add(grad.unsqueeze(w.axis + 1), w)
    return grad


def overlap_add(x: Array, w: Window) -> Array:
    """The inverse of sliding. Axis `w.axis` of `x` counts windows, and the next runs within one."""
    if not isinstance(w.length, int) or not isinstance(w.stride, int):
        raise Unsupported("its window's size is known only as it runs")
    axis, inner = w.axis, w.axis + 1
    x = x.expand(with_size(x.shape, inner, w.length))
    # Pieces one stride long never overlap, so each set of them is a reshape away from its place.
    pieces = []
    for start in range(0, w.length, w.stride):
        width = min(w.stride, w.length - start)
        piece = x.slice(inner, start, width).pad(inner, 0, w.stride - width, 0)
        covered = sizes.mul(w.count, w.stride)
        piece = piece.reshape((*x.shape[:axis], covered, *x.shape[inner + 1 :]))
        missing = sizes.maximum(sizes.simplify(w.padding + w.size - start - covered), 0)
        pieces.append(piece.pad(axis, start, missing, 0).slice(axis, w.padding, w.size))
    return sum(pieces[1:], pieces[0])


@lowers("unfold_backward")
def unfold_backward(site: Site, grad: Array, shape: Any, dim: int, length: int, step: int) -> Array:
    if grad.dtype == torch.bool:  # an update of an unfolded mask is written back with this op
        grad = grad.to(torch.int32)
    if not site.shape or 0 in grad.shape:
        return grad.widen().sum(range(grad.rank))
    axis, last = dim % len(site.shape), grad.rank - 1
    window = Window(axis, site.shape[axis], grad.shape[axis], length, step)
    order = [*range(axis + 1), last, *range(axis + 1, last)]
    return overlap_add(grad.widen().permute(order), window)


@lowers("im2col")
def im2col(
    site: Site, x: Array, length: _Sizes, dilation: _Sizes, padding: _Sizes, stride: _Sizes
) -> Array:
    settings = zip(x.shape[-2:], length, dilation, padding, stride, strict=True)
    counts = [_window_count(*setting) for setting in settings]
    windows = windows_of(2, x.shape, (*x.shape[:-2], *counts), length, stride, padding, dilation)
    rows = x.rank - 2
    order = [*range(rows), rows + 2, rows + 3, rows, rows + 1]
    return slide(windows, x, 0).permute(order).reshape(site.shape)


@lowers("col2im")
def col2im(site: Site, x: Array, size: _Sizes, *settings: _Sizes) -> Array:
    length, dilation, padding, stride = settings
    counts = [_window_count(*setting) for setting in zip(site.shape[-2:], *settings, strict=True)]
    outer, rows = site.shape[:-2], len(site.shape) - 2
    x = x.widen().reshape((*outer, *length, *counts))
    x = x.permute([*range(rows), rows + 2, rows, rows + 3, rows + 1])
    for w in windows_of(2, site.shape, (*outer, *counts), length, stride, padding, dilation):
        reach = sizes.simplify((w.length - 1) * w.dilation + 1)
        x = spread(x, w.axis + 1, w.dilation, 0).slice(w.axis + 1, 0, reach)
        x = overlap_add(x, replace(w, length=reach))
    return x


def _window_count(size: Size, length: Size, dilation: Size, padding: Size, stride: Size) -> Size:
    room = sizes.simplify(size + 2 * padding - (length - 1) * dilation - 1)
    return sizes.add(sizes.floor_div(room, stride), 1)


def _even_windows(rank: int, source: Shape, result: Shape) -> list[Window] | None:
    """Adaptive pooling's windows, if they all have one length."""
    lengths = list(map(sizes.exact_div, source[-rank:], result[-rank:]))
    return None if None in lengths else windows_of(rank, source, result, lengths, lengths)


def _ranges(x: Array, axis: int, count: Size, fill: Operand) -> Array:
    """For each of `count` results, the elements of `axis` that cover the same fraction of the whole
    as it does. They run along a new last axis, which `fill` evens out."""
    size = x.shape[axis]
    longest = sizes.add(sizes.ceil_div(size, count), 1)
    start, end = _covering_range(x, count, size)
    places = start.unsqueeze(1) + iota(x.builder, longest)
    shape, axes = (*with_size(x.shape, axis, count), longest), (axis, x.rank)
    taken = x.emit(
        "gather",
        places.apply("minimum", sizes.sub(size, 1)).place(shape, axes),
        axes=tuple(None if a == axis else a for a in range(x.rank)),
        failure=INDEX_ERROR,
    )
    return (places < end.unsqueeze(1)).place(shape, axes).where(taken, fill)


def _covering_range(x: Array, count: Size, size: Size) -> tuple[Array, Array]:
    scaled = iota(x.builder, count) * size
    return scaled / count, (scaled + sizes.simplify(size + count - 1)) / count


def _adaptive_average(rank: int, is_backward: bool, site: Site, x: Array, _: Any) -> Array:
    """An element lies in a window just if the window lies in the element's own covering range,
    so the gradient is the same sum of ranges, with the division done first."""
    if 0 in x.shape or 0 in site.shape:
        return site.convert(0)
    large, small = (site.shape, x.shape) if is_backward else (x.shape, site.shape)
    x = x.widen()
    if windows := _even_windows(rank, large, small):
        lengths = [w.length for w in windows]
        if is_backward:
            return repeat_axes(x / sizes.product(lengths), [1] * (x.rank - rank) + lengths, True)
        return _average(x, windows, sizes.product(lengths))
    axes = range(x.rank - rank, x.rank)
    area = site.convert(1, torch.int64)
    for axis in axes:
        start, end = _covering_range(x, small[axis], large[axis])
        area = area.unsqueeze(area.rank) * (end - start)
    x = x / area if is_backward else x
    for axis in axes:
        x = _ranges(x, axis, site.shape[axis], 0).sum([x.rank])
    return x if is_backward else x / area


def _adaptive_max(rank: int, site: Site, x: Array, _: Any) -> tuple[Array, Array]:
    if 0 in site.shape:
        return site.convert(0), site.convert(0, torch.int64)
    if windows := _even_windows(rank, x.shape, site.shape):
        return _max_pool(rank, site, x, partial(slide, windows))

    def uneven_windows(values: Array, fill: Operand) -> Array:
        for axis in range(x.rank - rank, x.rank):
            values = _ranges(values, axis, site.shape[axis], fill)
        return values

    return _max_pool(rank, site, x, uneven_windows)


for _rank in (2, 3):
    lowers(f"max_pool{_rank}d_with_indices")(partial(_max_pool_with_indices, _rank))
    lowers(f"max_pool{_rank}d_with_indices_backward", f"adaptive_max_pool{_rank}d_backward")(
        partial(_max_pool_backward, _rank)
    )
    lowers(f"max_unpool{_rank}d")(partial(_max_unpool, _rank))
    lowers(f"avg_pool{_rank}d")(partial(_avg_pool, _rank))
    lowers(f"avg_pool{_rank}d_backward")(partial(_avg_pool_backward, _rank))
    lowers(f"_adaptive_avg_pool{_rank}d")(partial(_adaptive_average, _rank, False))
    lowers(f"_adaptive_avg_pool{_rank}d_backward")(partial(_adaptive_average, _rank, True))
    lowers(f"adaptive_max_pool{_rank}d")(partial(_adaptive_max, _rank))
