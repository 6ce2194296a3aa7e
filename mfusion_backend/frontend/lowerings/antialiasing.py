"""Antialiased upsampling."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from mfusion_backend.frontend.array import Array, iota, with_size
from mfusion_backend.frontend.lowerings.sampling import cubic_kernel
from mfusion_backend.frontend.lowerings.table import Site, Unsupported, lowers
from mfusion_backend.ir.graph import IN_RANGE


def _resample(
    x: Array, axis: int, count: int, scale: float, reach: int, kernel: Callable[[Array], Array]
) -> Array:
    """`kernel` is zero from `reach` on. It is stretched where the result is the shorter."""
    stretch = max(scale, 1)
    support = reach * stretch
    center = ((iota(x.builder, count).to(x.dtype) + 0.5) * scale).unsqueeze(1)
    first = (center - support + 0.5).to(torch.int64).apply("maximum", 0)
    end = (center + support + 0.5).to(torch.int64).apply("minimum", x.shape[axis])
    places = first + iota(x.builder, 2 * math.ceil(support) + 1)
    weights = (places < end).where(kernel(abs(places.to(x.dtype) - center + 0.5) / stretch), 0)
    total = weights.sum([1], keep=True)
    weights = weights / total.eq(0).where(1, total)

    shape, axes = (*with_size(x.shape, axis, count), places.shape[1]), (axis, x.rank)
    taken = x.emit(
        "gather",
        places.apply("minimum", x.shape[axis] - 1).place(shape, axes),
        axes=tuple(None if a == axis else a for a in range(x.rank)),
        failure=IN_RANGE,
    )
    terms = (places < end).place(shape, axes).where(taken, 0) * weights.place(shape, axes)
    return terms.sum([x.rank])


def _antialiased(
    reach: int,
    kernel: Callable[[Array], Array],
    site: Site,
    x: Array,
    shape: Any,
    aligns_corners: bool,
    *factors: float | None,
) -> Array:
    extents = (*x.shape[2:], *site.shape[2:], *(factor for factor in factors if factor))
    if not all(isinstance(n, int | float) for n in extents):
        raise Unsupported("the width of its filter is known only as it runs")
    if not x.dtype.is_floating_point or aligns_corners:
        raise Unsupported("it filters integers, or aligns corners")
    x = x.widen()
    for axis, factor in reversed(list(zip((2, 3), (*factors, None, None), strict=False))):
        size, count = x.shape[axis], site.shape[axis]
        if size != count:
            x = _resample(x, axis, count, 1 / factor if factor else size / count, reach, kernel)
    return x


lowers("_upsample_bilinear2d_aa.default")(
    partial(_antialiased, 1, lambda x: (1 - x).apply("maximum", 0))
)
lowers("_upsample_bicubic2d_aa.default")(
    partial(_antialiased, 2, lambda x: (x < 2).where(cubic_kernel(x, x < 1, -0.5)[0], 0))
)
