"""What each primitive computes, on real tensors. Attributes arrive with their sizes evaluated.

A computed result never shares memory with an operand, so a later `update` cannot change it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mfusion_backend.errors import InvalidIR
from mfusion_backend.ir.graph import Coordinate, Failure
from mfusion_backend.ir.pointwise import POINTWISE

# PyTorch has few kernels for these types, so they borrow those of the signed type or of NumPy.
_SIGNED_TWIN = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}

_UNSIGNED_POINTWISE: dict[str, Callable[..., Any]] = {
    "neg": np.negative,
    "abs": np.absolute,
    "not": np.invert,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": lambda a, b: a // np.maximum(b, np.ones_like(b)),
    "rem": lambda a, b: a % np.maximum(b, np.ones_like(b)),
    "pow": np.power,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "where": np.where,
}


def _signed(x: Tensor) -> Tensor:
    return x.view(_SIGNED_TWIN[x.dtype]) if x.dtype in _SIGNED_TWIN else x


def _copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _combinable(x: Tensor, combine: str | None) -> Tensor:
    """`x` in a type that PyTorch combines to the same bits; `_restore` is the inverse."""
    if x.dtype not in _SIGNED_TWIN:
        return x
    signed = _signed(x)
    # Flipping the top bit maps unsigned order onto signed order.
    return signed ^ torch.iinfo(signed.dtype).min if combine in ("maximum", "minimum") else signed


def _restore(x: Tensor, combine: str | None, dtype: torch.dtype) -> Tensor:
    return _combinable(x.view(dtype), combine).view(dtype) if dtype in _SIGNED_TWIN else x


def pointwise(name: str, *operands: Tensor) -> Tensor:
    if operands[-1].dtype in _SIGNED_TWIN:
        with np.errstate(all="ignore"):
            result = _UNSIGNED_POINTWISE[name](*(x.numpy() for x in operands))
        return torch.from_numpy(np.asarray(result))
    # PyTorch's strided and contiguous loops may differ in the last bit.
    return POINTWISE[name].reference(*(x.contiguous() for x in operands))


def cast(x: Tensor, *, dtype: torch.dtype, implicit: bool = False) -> Tensor:
    return x.contiguous().to(dtype, copy=True)


def bitcast(x: Tensor, *, dtype: torch.dtype) -> Tensor:
    return _copy(x).view(dtype)


def require(x: Tensor, condition: Tensor, *, failure: Failure) -> Tensor:
    x, condition = torch.broadcast_tensors(x, condition)
    if not condition.all():
        raise failure.exception(failure.message)
    return _copy(x)


def scalar(*, value: bool | int | float, dtype: torch.dtype) -> Tensor:
    return torch.tensor(value, dtype=dtype)


def iota(*, size: int) -> Tensor:
    return torch.arange(size)


def coordinate_range(coordinate: Coordinate, shape: Sequence[int]) -> tuple[int, int]:
    """The least and the greatest value of a static coordinate over a shape that is not empty."""
    reaches = [step * (shape[axis] - 1) for axis, step in coordinate.terms]
    return (
        coordinate.offset + sum(min(reach, 0) for reach in reaches),
        coordinate.offset + sum(max(reach, 0) for reach in reaches),
    )


def index(x: Tensor, *, shape: Sequence[int], map: Sequence[Coordinate]) -> Tensor:
    if 0 in shape:
        return x.new_empty(shape)
    source = _signed(_copy(x))
    strides, offset = [0] * len(shape), 0
    for coordinate, extent, stride in zip(map, source.shape, source.stride(), strict=True):
        least, greatest = coordinate_range(coordinate, shape)
        if least < 0 or greatest >= extent:
            raise InvalidIR(f"index reads {least} to {greatest} along an axis of size {extent}")
        offset += coordinate.offset * stride
        for axis, step in coordinate.terms:
            strides[axis] += step * stride
    # A tensor has no negative strides: walk such axes forwards, then flip them.
    backwards = [axis for axis, stride in enumerate(strides) if stride < 0]
    offset += sum(strides[axis] * (shape[axis] - 1) for axis in backwards)
    result = source.as_strided(shape, [abs(stride) for stride in strides], offset)
    return (unbroadcast(result).flip(backwards).expand(shape) if backwards else result).view(
        x.dtype
    )


def unbroadcast(x: Tensor) -> Tensor:
    """One element along each axis whose stride is zero."""
    return x[tuple(slice(None) if stride else slice(1) for stride in x.stride())]


def reshape(x: Tensor, *, shape: Sequence[int]) -> Tensor:
    return _copy(x).view(shape)


def cat(*parts: Tensor, axis: int) -> Tensor:
    return torch.cat([_signed(part) for part in parts], axis).view(parts[0].dtype)


def _addresses(
    shape: Sequence[int], indices: Sequence[Tensor], axes: Sequence[int | None], failure: Failure
) -> Tensor:
    """The row-major position in `shape` of each element that a gather or a scatter touches."""
    addresses = indices[0].new_zeros(indices[0].shape)
    remaining = iter(indices)
    for extent, axis in zip(shape, axes, strict=True):
        if axis is None:
            position = next(remaining)
        else:
            along = [-1 if other == axis else 1 for other in range(addresses.dim())]
            position = torch.arange(addresses.shape[axis]).view(along).expand_as(addresses)
        if ((position < 0) | (position >= extent)).any():
            raise failure.exception(failure.message)
        addresses = addresses * extent + position
    return addresses


def gather(x: Tensor, *indices: Tensor, axes: Sequence[int | None], failure: Failure) -> Tensor:
    addresses = _addresses(x.shape, indices, axes, failure)
    return _signed(x).flatten()[addresses.flatten()].view(addresses.shape).view(x.dtype)


def scatter(
    base: Tensor,
    values: Tensor,
    *indices: Tensor,
    axes: Sequence[int | None],
    combine: str | None,
    failure: Failure,
) -> Tensor:
    addresses = _addresses(base.shape, indices, axes, failure).flatten()
    result = _copy(_combinable(base, combine)).flatten()
    written = _combinable(values, combine).flatten()
    # Along a single axis PyTorch scatters in order, which is what the primitive promises.
    if combine is None:
        result.scatter_(0, addresses, written)
    else:
        name = {"add": "sum", "mul": "prod", "maximum": "amax", "minimum": "amin"}[combine]
        result.scatter_reduce_(0, addresses, written, name)
    return _restore(result.view(base.shape), combine, base.dtype)


def _extreme(dtype: torch.dtype, *, greatest: bool) -> bool | int | float:
    if dtype == torch.bool:
        return greatest
    if dtype.is_floating_point:
        return torch.inf if greatest else -torch.inf
    return torch.iinfo(dtype).max if greatest else torch.iinfo(dtype).min


def contract(
    a: Tensor, b: Tensor, *, axes: Sequence[int], stored: torch.dtype, skips_padding: bool = False
) -> Tensor:
    """The factors are broadcast views, and all their products at once would not fit in memory."""
    wide = torch.float64 if a.is_floating_point() else torch.int64
    summed = [size if axis in axes else -1 for axis, size in enumerate(a.shape)]
    x, y = (unbroadcast(factor).to(wide).expand(summed) for factor in (a, b))
    every, kept = list(range(a.dim())), [axis for axis in range(a.dim()) if axis not in axes]
    result = torch.einsum(x, every, y, every, kept) + 0  # a sum starts from +0.0
    return _copy(result.expand([a.shape[axis] for axis in kept]).to(a.dtype))


def reduce(x: Tensor, *, combine: str, axes: Sequence[int]) -> Tensor:
    kept = [axis for axis in range(x.dim()) if axis not in axes]
    rows = _combinable(x, combine).permute([*kept, *axes]).unsqueeze(-1).flatten(len(kept))
    rows = rows.contiguous()
    if combine == "add":
        # Summing in fp64 makes the reference more accurate than any order that a kernel picks.
        wide = torch.float64 if rows.is_floating_point() else torch.int64
        result = rows.sum(-1, dtype=wide).to(rows.dtype)
    elif combine == "mul":
        result = rows.prod(-1).to(rows.dtype)
    elif rows.shape[-1] == 0:
        result = rows.new_full(rows.shape[:-1], _extreme(rows.dtype, greatest=combine == "minimum"))
    else:
        result = rows.amax(-1) if combine == "maximum" else rows.amin(-1)
    return _restore(result, combine, x.dtype)


def scan(x: Tensor, *, combine: str, axis: int) -> Tensor:
    rows = _combinable(x, combine).contiguous()
    if combine in ("add", "mul"):
        result = (rows.cumsum(axis) if combine == "add" else rows.cumprod(axis)).to(rows.dtype)
    else:
        result = (rows.cummax(axis) if combine == "maximum" else rows.cummin(axis)).values
    return _restore(result, combine, x.dtype)


def constant(*, data: Tensor, on_host: bool = False) -> Tensor:
    return data


def materialize(
    x: Tensor, *, strides: Sequence[int], barrier: bool = False, on_host: bool = False
) -> Tensor:
    device = "cpu" if on_host else x.device
    result = torch.empty_strided(x.shape, strides, dtype=x.dtype, device=device)
    # `copy_` refuses a target with a zero stride, where one element stands for them all.
    distinct = tuple(slice(None) if stride else slice(1) for stride in strides)
    result[distinct].copy_(x[distinct])
    return result


def view(base: Tensor, *, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    return base.as_strided(shape, strides, base.storage_offset() + offset)


def update(target: Tensor, source: Tensor) -> None:
    target.copy_(source.clone())  # the source may be a view of the target
