"""Upsampling without antialiasing, forward and backward.

The source index of an output element is computed as in ATen's `UpSample.h`, `UpSampleKernel.cpp`
and `UpSample.cuh`. Their kernels differ from each other where an index is within rounding error of
an integer, and where a fractional scale keeps or doubles a size.
"""

import functools
import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from mfusion_backend.frontend import numbers
from mfusion_backend.frontend.array import Array, iota, with_size
from mfusion_backend.frontend.eager import run_in_eager
from mfusion_backend.frontend.interpolation import OP_NAMES
from mfusion_backend.frontend.lowerings.indexing import scatter
from mfusion_backend.frontend.lowerings.table import Site, Unsupported, lowers
from mfusion_backend.frontend.lowerings.views import repeat_axes
from mfusion_backend.ir import sizes
from mfusion_backend.ir.graph import HALF_TYPES, IN_RANGE
from mfusion_backend.ir.primitives import compute_type
from mfusion_backend.ir.sizes import Shape, Size

type Condition = bool | Array  # an Array if it depends on dynamic sizes
type Tap = tuple[Array, Array]  # for each output index: a source index and its weight

_CUBIC_COEFFICIENT = -0.75
_MAX_SMALL_OUTPUT_SIZE = 128  # height plus width, in ATen's `_use_vectorized_kernel_cond_2d`
_MAX_EXACT_OUTPUT_SIZE = 1 << 21  # above it, an fp32 source index may round to the next integer


def _compare_sizes(site: Site, comparison: str, a: Size, b: Size) -> Condition:
    if isinstance(difference := sizes.sub(a, b), int):
        return bool(getattr(operator, comparison)(difference, 0))
    return site.convert(a, torch.int64).apply(comparison, b)


def _select(condition: Condition, if_true: Array, if_false: Array) -> Array:
    if isinstance(condition, bool):
        return if_true if condition else if_false
    return condition.where(if_true, if_false)


def _negate(condition: Condition) -> Condition:
    return not condition if isinstance(condition, bool) else ~condition


def _conjoin(conditions: Sequence[Condition]) -> Condition:
    if any(condition is False for condition in conditions):
        return False
    dynamic = [condition for condition in conditions if isinstance(condition, Array)]
    return functools.reduce(operator.and_, dynamic) if dynamic else True


@dataclass(frozen=True)
class _Axis:
    """A spatial axis, with the sizes that it has in the forward op."""

    site: Site
    position: int
    input_size: Size
    output_size: Size
    scale: float | None
    align_corners: bool

    def make_output_indices(self, dtype: torch.dtype = torch.int64) -> Array:
        return iota(self.site.builder, self.output_size).to(dtype)

    def compute_step(self, dtype: torch.dtype) -> Array:
        """Return the distance between two output elements, in input elements."""
        convert = partial(self.site.convert, dtype=dtype)
        if self.align_corners:
            gap_count = sizes.maximum(sizes.sub(self.output_size, 1), 1)
            return convert(sizes.sub(self.input_size, 1)) / convert(gap_count)
        if self.scale:
            return convert(1 / self.scale)
        return convert(self.input_size) / convert(self.output_size)

    def compute_coordinates(self, dtype: torch.dtype, uses_fma: Condition) -> Array:
        """ATen's `area_pixel_compute_source_index`, without its clamp."""
        indices, step = self.make_output_indices(dtype), self.compute_step(dtype)
        if self.align_corners:
            return indices * step
        centers = indices + 0.5
        return _select(uses_fma, centers.apply("fma", step, -0.5), centers * step - 0.5)

    def to_source_indices(self, coordinates: Array) -> Array:
        """`coordinates` are not negative. ATen calls `floorf`, on fp64 too."""
        indices = coordinates.to(torch.float32).to(torch.int64)
        return indices.apply("minimum", sizes.sub(self.input_size, 1))

    def has_factor(self, factor: int) -> Condition:
        """Whether a fractional `scale` gives `factor` times the input size. ATen then ignores the
        scale in some kernels. For other scales, its general formula gives the same indices."""
        if not self.scale or not factor < self.scale < factor + 1:
            return False
        return _compare_sizes(self.site, "eq", self.output_size, sizes.mul(self.input_size, factor))

    def is_unchanged(self) -> Condition:
        return self.output_size == self.input_size or self.has_factor(1)

    def find_repeat_count(self) -> int | None:
        """Return `n` if every nearest kernel reads the input at `output_index // n`."""
        factor = sizes.exact_div(self.output_size, self.input_size)
        if not isinstance(factor, int) or factor < 1 or self.scale not in (None, factor):
            return None
        if isinstance(self.output_size, int) and self.output_size > _MAX_EXACT_OUTPUT_SIZE:
            return factor if factor.bit_count() == 1 and self.output_size < 1 << 23 else None
        # With a larger negative error, as for 41, `n * (1 / n)` rounds to less than 1.
        error = Fraction(numbers.convert(1 / factor, torch.float32)) * factor - 1
        return factor if error >= -(2.0**-25) else None


def _make_axes(
    site: Site, mode: str, input_shape: Shape, output_shape: Shape, settings: Sequence[Any]
) -> list[_Axis]:
    """`settings` are `align_corners`, unless the mode is a nearest one, and then the scales."""
    align_corners, *scales = (False, *settings) if mode.startswith("nearest") else settings
    if any(isinstance(scale, Array) for scale in scales):
        raise Unsupported("its scale is known only as it runs")
    scales = [scale if scale and scale > 0 else None for scale in scales]
    return [
        _Axis(site, axis, input_shape[axis], output_shape[axis], scale, align_corners)
        for axis, scale in itertools.zip_longest(range(2, len(input_shape)), scales)
    ]


def _uses_channels_last_kernel(site: Site, is_backward: bool = False) -> Condition:
    """ATen's choice between its two kernels for the CPU."""
    layout = site.operand_type(0)
    shape, rank = layout.shape, len(layout.shape)
    if rank == 3:
        return False
    order = [0, *range(2, rank), 1]
    dense = dict(zip(order, sizes.dense_strides(tuple(shape[a] for a in order)), strict=True))
    strides = layout.strides or ()
    is_dense = all(shape[axis] == 1 or strides[axis] == dense[axis] for axis in order)
    if is_backward:
        return is_dense
    has_few_channels = _compare_sizes(site, "le", shape[1], 3) if is_dense else True
    is_large: Condition = True
    if rank == 4:
        is_large = _compare_sizes(site, "lt", _MAX_SMALL_OUTPUT_SIZE, sizes.add(*site.shape[2:]))
    return _negate(_conjoin([has_few_channels, is_large]))


@functools.cache
def _probe_linear_fma(mode: str, rank: int, is_channels_last: bool, is_backward: bool) -> bool:
    """Whether a CPU kernel computes coordinates with an FMA, which is the C++ compiler's choice.

    With a factor of 3, output 1 has the coordinate `1.5 * (1 / 3) - 0.5`. Only an FMA gives it a
    value above 0, and so gives input 1 a weight.
    """

    def measure_weight() -> float:
        shape = (1, *[1] * (rank - 1), _MAX_SMALL_OUTPUT_SIZE, 4)
        x = torch.zeros(shape).movedim(-1, 1)
        x = x if is_channels_last else x.contiguous()
        x[..., 1] = 1
        y = F.interpolate(x.requires_grad_(), (*x.shape[2:-1], 3 * x.shape[-1]), mode=mode)
        if not is_backward:
            return y[..., 1].max().item()
        grad = torch.zeros_like(y)
        grad[..., 1] = 1
        return torch.autograd.grad(y, x, grad)[0][..., 1].max().item()

    return run_in_eager(measure_weight) > 0


@functools.cache
def _probe_nearest_fma() -> bool:
    """The same for the generic kernel of `nearest-exact`. See `_round_up_to_one`."""
    return run_in_eager(
        lambda: bool(F.interpolate(torch.tensor([[[0.0, 1]]]), 41, mode="nearest-exact")[0, 0, 20])
    )


def _gather(x: Array, indices: Sequence[Array], shape: Shape) -> Array:
    """`indices` has a vector for each spatial axis."""
    expanded = [index.place(shape, [axis]) for axis, index in enumerate(indices, 2)]
    return x.emit("gather", *expanded, axes=(0, 1, *[None] * len(indices)), failure=IN_RANGE)


# Nearest modes


def _compute_nearest_indices(axis: _Axis, is_exact: bool) -> Array:
    """ATen's `nearest_neighbor_compute_source_index`, and its exact variant."""
    indices = axis.make_output_indices(torch.float32)
    centers = indices + 0.5 if is_exact else indices
    return axis.to_source_indices(centers * axis.compute_step(torch.float32))


def _compute_channels_last_indices(axis: _Axis, is_exact: bool) -> Array:
    """ATen's `nearest_idx` and `nearest_exact_idx`, which the CPU's backward also uses."""
    indices = _compute_nearest_indices(axis, is_exact)
    for factor in () if is_exact else (1, 2):
        indices = _select(axis.has_factor(factor), axis.make_output_indices() / factor, indices)
    return indices


def _compute_generic_indices(axis: _Axis, is_exact: bool, dtype: torch.dtype) -> Array:
    """ATen's `HelperInterpNearest` and `HelperInterpNearestExact`."""
    indices, step = axis.make_output_indices(dtype), axis.compute_step(dtype)
    if not is_exact:
        return axis.to_source_indices(indices * step)
    coordinates = (indices + 0.5) * step
    if dtype == torch.float32 and _probe_nearest_fma():
        coordinates = _round_up_to_one(coordinates, indices + 0.5, step)
    return axis.to_source_indices(coordinates)


def _round_up_to_one(coordinates: Array, centers: Array, step: Array) -> Array:
    """Give `coordinates` the integer parts of `fma(centers, step, -0.5) + 0.5`.

    That rounds twice, which matters only for a product between `1 - 3 * 2**-26` and 1. An NPU has
    no FMA, so the one product that is near 1 is computed exactly, by Dekker's method.
    """

    def split(x: Array) -> tuple[Array, Array]:
        scaled = x * (2**12 + 1)
        high = scaled - (scaled - x)
        return high, x - high

    center = (1 / step).apply("floor") + 0.5
    (a, b), (c, d) = split(center), split(step)
    excess = a * c - 1 + a * d + b * c + b * d
    rounds_up = centers.eq(center) & (excess > -3 * 2.0**-26)
    return coordinates.apply("maximum", rounds_up.to(coordinates.dtype))


def _upsample_nearest(site: Site, x: Array, axes: Sequence[_Axis], is_exact: bool) -> Array:
    repeat_counts = [axis.find_repeat_count() or 0 for axis in axes]
    if all(repeat_counts):
        return repeat_axes(x, [1, 1, *repeat_counts], inner=True)
    dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
    indices = []
    for axis in axes:
        if site.on_cpu:
            index = _compute_channels_last_indices(axis, is_exact)
            # Without a special case, the two kernels' formulas are the same.
            if is_exact or dtype == torch.float64 or axis.has_factor(1) or axis.has_factor(2):
                generic = _compute_generic_indices(axis, is_exact, dtype)
                index = _select(_uses_channels_last_kernel(site), index, generic)
        else:
            index = _compute_nearest_indices(axis, is_exact)
            if len(axes) == 2:
                index = _select(axis.has_factor(1), axis.make_output_indices(), index)
        indices.append(index)
    return _gather(x, indices, site.shape)


def _upsample_nearest_backward(
    site: Site, grad: Array, axes: Sequence[_Axis], is_exact: bool
) -> Array:
    grad = grad.widen()
    repeat_counts = [axis.find_repeat_count() or 0 for axis in axes]
    if all(repeat_counts):
        blocks = itertools.chain(*zip(site.shape[2:], repeat_counts, strict=True))
        return grad.reshape((*site.shape[:2], *blocks)).sum(range(3, 2 + 2 * len(axes), 2))
    if not site.on_cpu:
        is_copy = len(axes) == 2 and _conjoin([axis.has_factor(1) for axis in axes])
        for axis in axes:
            grad = _sum_output_ranges(grad, axis, is_exact, is_copy)
        return grad
    indices = [
        _compute_channels_last_indices(axis, is_exact).place(grad.shape, [axis.position])
        for axis in axes
    ]
    zeros = grad.scalar(0).expand(site.shape)
    return scatter(zeros, grad, indices, (0, 1, *[None] * len(axes)), "add", IN_RANGE)


def _sum_output_ranges(grad: Array, axis: _Axis, is_exact: bool, is_copy: Condition) -> Array:
    """CUDA's backward inverts the scale, and sums a range of `grad` for each input element."""
    ratio = grad.scalar(axis.output_size).to(torch.float32) / axis.input_size
    ratio = ratio.scalar(axis.scale) if axis.scale else ratio
    ratio = _select(is_copy, ratio.scalar(1), ratio)
    input_indices = iota(grad.builder, axis.input_size)
    start, end = (
        (input_indices + offset)
        .to(torch.float32)
        .apply("fma", ratio, -0.5 if is_exact else 0)
        .apply("ceil")
        .to(torch.int64)
        .apply("minimum", axis.output_size)
        .unsqueeze(1)
        for offset in (0, 1)
    )
    max_length = sizes.add(sizes.floor_div(axis.output_size, axis.input_size), 2)
    indices = start + iota(grad.builder, max_length)
    shape = (*with_size(grad.shape, axis.position, axis.input_size), max_length)
    positions = (axis.position, grad.rank)
    values = grad.emit(
        "gather",
        indices.apply("minimum", sizes.sub(axis.output_size, 1)).place(shape, positions),
        axes=tuple(None if a == axis.position else a for a in range(grad.rank)),
        failure=IN_RANGE,
    )
    return (indices < end).place(shape, positions).where(values, 0).sum([grad.rank])


# Linear and cubic modes


def _compute_linear_taps(
    axis: _Axis, dtype: torch.dtype, is_copy: Condition, uses_fma: Condition = True
) -> list[Tap]:
    coordinates = axis.compute_coordinates(dtype, uses_fma).apply("maximum", 0)
    coordinates = _select(is_copy, axis.make_output_indices(dtype), coordinates)
    first = axis.to_source_indices(coordinates)
    second = (first + 1).apply("minimum", sizes.sub(axis.input_size, 1))
    fraction = (coordinates - first.to(dtype)).clamp(0, 1)
    return [(first, 1 - fraction), (_select(is_copy, first, second), fraction)]


def _compute_cubic_taps(axis: _Axis, dtype: torch.dtype, is_copy: Condition) -> list[Tap]:
    coordinates = axis.compute_coordinates(dtype, uses_fma=True)
    coordinates = _select(is_copy, axis.make_output_indices(dtype), coordinates)
    last = sizes.sub(axis.input_size, 1)
    base = coordinates.to(torch.float32).apply("floor").to(torch.int64).apply("minimum", last)
    fraction, a = (coordinates - base.to(dtype)).clamp(0, 1), _CUBIC_COEFFICIENT
    inner = [((a + 2) * t - (a + 3)) * t * t + 1 for t in (fraction, 1 - fraction)]
    outer = [((a * t - 5 * a) * t + 8 * a) * t - 4 * a for t in (fraction + 1, 1 - fraction + 1)]
    weights = (outer[0], *inner, outer[1])
    return [((base + offset).clamp(0, last), weight) for offset, weight in enumerate(weights, -1)]


def _compute_taps(
    site: Site, mode: str, axes: Sequence[_Axis], is_backward: bool
) -> list[list[Tap]]:
    """A linear mode on the CPU copies each axis whose size is unchanged. The other kernels copy
    only if all sizes are unchanged, and the CPU's bicubic forward never does."""
    dtype = compute_type(site.dtype)
    if site.on_cpu and mode != "bicubic":
        generic, channels_last = (
            _probe_linear_fma(mode, len(axes), flag, is_backward) for flag in (False, True)
        )
        uses_fma: Condition = generic
        if generic != channels_last:
            is_channels_last = _uses_channels_last_kernel(site, is_backward)
            uses_fma = is_channels_last if channels_last else _negate(is_channels_last)
        return [_compute_linear_taps(axis, dtype, axis.is_unchanged(), uses_fma) for axis in axes]
    can_copy = is_backward or not site.on_cpu
    is_copy = can_copy and _conjoin([axis.is_unchanged() for axis in axes])
    compute = _compute_cubic_taps if mode == "bicubic" else _compute_linear_taps
    return [compute(axis, dtype, is_copy) for axis in axes]


def _round_weights(site: Site, mode: str, taps: list[Tap]) -> list[Tap]:
    """The CPU's generic kernel stores its weights in the tensor's dtype."""
    rounded = [weight.round_as(site.dtype) for _, weight in taps]
    if mode != "bicubic":
        rounded[0] = (1 - rounded[1]).round_as(site.dtype)
    is_precise = mode != "bicubic" and _uses_channels_last_kernel(site)
    return [(i, _select(is_precise, old, new)) for (i, old), new in zip(taps, rounded, strict=True)]


def _interpolate(site: Site, x: Array, mode: str, axes: Sequence[_Axis]) -> Array:
    taps = _compute_taps(site, mode, axes, is_backward=False)
    if site.on_cpu and site.dtype in HALF_TYPES:
        taps = [_round_weights(site, mode, axis_taps) for axis_taps in taps]

    def blend_from(indices: list[Array]) -> Array:
        """Blend along the axes after those whose source `indices` are given."""
        if len(indices) == len(axes):
            return _gather(x, indices, site.shape).widen()
        terms = [
            blend_from([*indices, index]) * weight.place(site.shape, [2 + len(indices)])
            for index, weight in taps[len(indices)]
        ]
        return sum(terms[1:], terms[0])

    return blend_from([])


def _interpolate_backward(site: Site, grad: Array, mode: str, axes: Sequence[_Axis]) -> Array:
    grad = grad.widen()
    for axis, taps in zip(axes, _compute_taps(site, mode, axes, is_backward=True), strict=True):
        total = grad.scalar(0).expand(with_size(grad.shape, axis.position, axis.input_size))
        kept = tuple(None if a == axis.position else a for a in range(grad.rank))
        for index, weight in taps:
            indices, weights = (x.place(grad.shape, [axis.position]) for x in (index, weight))
            total = scatter(total, grad * weights, [indices], kept, "add", IN_RANGE)
        grad = total
    return grad


def _lower_forward(mode: str, site: Site, x: Array, output_size: Any, *settings: Any) -> Array:
    is_nearest = mode.startswith("nearest")
    if not x.dtype.is_floating_point and not (is_nearest and x.dtype == torch.uint8):
        raise Unsupported("it interpolates integers, which eager does in fixed point or refuses")
    axes = _make_axes(site, mode, x.shape, site.shape, settings)
    if is_nearest:
        return _upsample_nearest(site, x, axes, mode == "nearest-exact")
    return _interpolate(site, x, mode, axes)


def _lower_backward(
    mode: str, site: Site, grad: Array, output_size: Any, input_size: Any, *settings: Any
) -> Array:
    axes = _make_axes(site, mode, site.shape, grad.shape, settings)
    if mode.startswith("nearest"):
        return _upsample_nearest_backward(site, grad, axes, mode == "nearest-exact")
    return _interpolate_backward(site, grad, mode, axes)


for (_mode, _), _name in OP_NAMES.items():
    lowers(f"{_name}.default")(partial(_lower_forward, _mode))
    lowers(f"{_name}_backward.default")(partial(_lower_backward, _mode))
