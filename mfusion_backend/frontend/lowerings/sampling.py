"""`grid_sample` and `affine_grid`."""

import functools
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from mfusion_backend.frontend.array import Array, as_array, cat, iota
from mfusion_backend.frontend.lowerings.creation import evenly_spaced
from mfusion_backend.frontend.lowerings.indexing import scatter
from mfusion_backend.frontend.lowerings.table import Site, Unsupported, lowers
from mfusion_backend.ir import sizes
from mfusion_backend.ir.graph import HALF_TYPES, IN_RANGE
from mfusion_backend.ir.sizes import Size

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


@dataclass(frozen=True)
class _Taps:
    """The pixels along one axis that each sample is mixed from. They run along a last axis."""

    positions: Array  # whole floats, perhaps outside the image
    weights: Array
    slopes: Array  # the derivatives of the weights by the grid's coordinate


@dataclass(frozen=True)
class _Ruler:
    """The coordinates along one axis of the image."""

    size: Array
    padding: int
    aligns_corners: bool

    @property
    def scale(self) -> Array:
        return (self.size - 1 if self.aligns_corners else self.size) * 0.5

    def in_pixels(self, x: Array) -> Array:
        """`x` is -1 at one edge and 1 at the other."""
        return (x + 1).apply("fma", self.scale, 0 if self.aligns_corners else -0.5)

    def clip(self, x: Array) -> Array:
        """Unlike `clamp`, takes a NaN to 0."""
        return (x > 0).where(x.apply("minimum", self.size - 1), 0)

    def pad(self, x: Array) -> tuple[Array, Array]:
        """Where `x` reads, and the derivative of that."""
        slope = x.scalar(1)
        if self.padding == _ZEROS:
            return x, slope
        if self.padding == _REFLECTION:
            edge, span = (0.0, self.size - 1) if self.aligns_corners else (-0.5, self.size)
            distance, period = abs(x - edge), span * 2
            phase = distance - (distance / period).apply("trunc") * period
            slope = (x < edge).ne(phase > period - phase).where(-slope, slope)
            x = phase.apply("minimum", period - phase) + edge
        return self.clip(x), ((x > 0) & (x < self.size - 1)).where(slope, 0)

    def taps(self, coordinate: Array, mode: int) -> _Taps:
        x = self.in_pixels(coordinate)
        if mode == _CUBIC:
            steps, low = iota(x.builder, 4).to(x.dtype) - 1, x.apply("floor")
            weights, slopes = cubic_kernel(abs(x - low - steps), steps.eq(0) | steps.eq(1), -0.75)
            slopes = (steps > 0).where(-slopes, slopes) * self.scale
            return _Taps(self.pad(low + steps)[0], weights, slopes)
        x, slope = self.pad(x)
        if mode == _NEAREST:
            return _Taps(x.apply("round"), x.scalar(1), x.scalar(0))
        is_high, low, slope = iota(x.builder, 2) > 0, x.apply("floor"), slope * self.scale
        weights = is_high.where(x - low, 1 - (x - low))
        return _Taps(low + is_high, weights, is_high.where(slope, -slope))


def cubic_kernel(x: Array, is_near: Array, sharpness: float) -> tuple[Array, Array]:
    """The weight of a pixel at the distance `x`, and its derivative."""
    cubic, square = sharpness + 2, sharpness + 3
    near = (cubic * x - square) * x * x + 1, (3 * cubic * x - 2 * square) * x
    far = (((x - 5) * x + 8) * x - 4) * sharpness, ((3 * x - 10) * x + 8) * sharpness
    return is_near.where(near[0], far[0]), is_near.where(near[1], far[1])


class _Patches:
    """Its arrays have the axes of the result, and then the taps along each axis of the image."""

    def __init__(self, image: Array, grid: Array, mode: int, padding: int, aligns: bool) -> None:
        if mode == _NEAREST and image.dtype in HALF_TYPES:
            raise Unsupported("eager picks its pixels by coordinates that are rounded at each step")
        grid, rank = grid.widen(), image.rank - 2
        rulers = [_Ruler(grid.scalar(size), padding, aligns) for size in image.shape[2:]]
        # The grid lists the last axis first.
        taps = [r.taps(grid.slice(rank + 1, rank - 1 - n, 1), mode) for n, r in enumerate(rulers)]
        self.shape = (*image.shape[:2], *grid.shape[1:-1], *(x.positions.shape[-1] for x in taps))
        self.inner = range(image.rank, len(self.shape))
        self.axes = (0, 1, *[None] * rank)
        self._sample_shape = grid.shape[:-1]

        inside = [ruler.clip(x.positions) for ruler, x in zip(rulers, taps, strict=True)]
        self.indices = self._placed(x.to(torch.int64) for x in inside)
        self.weights = self._placed(x.weights for x in taps)
        self.slopes = self._placed(x.slopes for x in taps)
        self.is_inside = as_array(image.builder, True, torch.bool)
        if padding == _ZEROS:
            tests = self._placed(x.eq(y.positions) for x, y in zip(inside, taps, strict=True))
            self.is_inside = functools.reduce(operator.and_, tests)
        pixels = image.emit("gather", *self.indices, axes=self.axes, failure=IN_RANGE)
        self.pixels = self.is_inside.where(pixels.widen(), 0)

    def _placed(self, per_axis: Iterable[Array]) -> list[Array]:
        samples = (0, *range(2, self.inner[0]))
        return [
            x.expand((*self._sample_shape, self.shape[axis])).place(self.shape, (*samples, axis))
            for x, axis in zip(per_axis, self.inner, strict=True)
        ]


def _product(factors: Iterable[Array]) -> Array:
    return functools.reduce(operator.mul, factors)


@lowers("grid_sampler_2d", "grid_sampler_3d")
def grid_sample(site: Site, image: Array, grid: Array, *settings: Any) -> Array:
    patches = _Patches(image, grid, *settings)
    return (patches.pixels * _product(patches.weights)).sum(patches.inner)


@lowers("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def grid_sample_backward(
    site: Site, grad: Array, image: Array, grid: Array, *settings: Any
) -> tuple[Array | None, Array]:
    *how, (wants_image, _) = settings
    patches = _Patches(image, grid, *how)
    grad, weights = grad.widen().place(patches.shape, range(grad.rank)), patches.weights

    def along(axis: int) -> Array:
        slopes = _product([*weights[:axis], patches.slopes[axis], *weights[axis + 1 :]])
        total = (patches.pixels * slopes * grad).sum(patches.inner).sum([1])
        return total.unsqueeze(total.rank)

    to_grid = cat([along(axis) for axis in reversed(range(len(weights)))], grid.rank - 1)
    if not wants_image:
        return None, to_grid
    shares = patches.is_inside.where(grad * _product(weights), 0)
    zeros = grad.scalar(0).expand(image.shape)
    return scatter(zeros, shares, patches.indices, patches.axes, "add", IN_RANGE), to_grid


@lowers("affine_grid_generator")
def affine_grid(site: Site, theta: Array, shape: Any, aligns_corners: bool) -> Array:
    def coordinates(size: Size) -> Array:
        if size == 1:
            return site.promote(0).expand((1,))
        x = evenly_spaced(site, -1, 1, size).round_as(site.dtype)
        if aligns_corners:
            return x
        stretched: Array = (x * sizes.sub(size, 1)).round_as(site.dtype) / size
        return stretched.round_as(site.dtype)

    rank = len(site.shape) - 2
    *factors, total = (
        theta.widen().select(2, column).place(site.shape, (0, rank + 1))
        for column in range(rank + 1)
    )
    for axis, factor in zip(range(rank, 0, -1), factors, strict=True):
        total = factor.apply("fma", coordinates(site.shape[axis]).place(site.shape, [axis]), total)
    return total
