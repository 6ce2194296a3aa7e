"""Reductions and scans that call their combiner on whole tiles, not once for each element."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mfusion_backend.runtime.triton.worker.tensors import to_array, to_tensor

type Arrays = list[NDArray[Any]]


def reduce(
    tiles: Sequence[Any], axis: int | None, combine: Callable[..., Any], keep_dims: bool
) -> list[Any]:
    """Combines neighbours in a tree, as a device does."""
    arrays = [to_array(tile) for tile in tiles]
    axes = tuple(range(arrays[0].ndim)) if axis is None else (axis,)
    arrays = [a.ravel() if axis is None else np.moveaxis(a, axis, 0) for a in arrays]
    while (length := len(arrays[0])) > 1:
        even = length - length % 2
        left, right = ([a[first:even:2] for a in arrays] for first in (0, 1))
        pairs = _combine(combine, tiles, left, right)
        arrays = [np.concatenate([p, a[even:]]) for p, a in zip(pairs, arrays, strict=True)]
    return _tensors([np.expand_dims(a[0], axes) if keep_dims else a[0] for a in arrays], tiles)


def scan(tiles: Sequence[Any], axis: int, combine: Callable[..., Any], reverse: bool) -> list[Any]:
    """Each round doubles the stretch that an element has combined."""
    direction = -1 if reverse else 1
    arrays = [np.moveaxis(to_array(tile), axis, 0)[::direction] for tile in tiles]
    done = 1
    while done < len(arrays[0]):
        # Rolling keeps the shape, which upstream Triton wants a power of two.
        joined = _combine(combine, tiles, [np.roll(a, done, 0) for a in arrays], arrays)
        arrays = [np.concatenate([a[:done], j[done:]]) for a, j in zip(arrays, joined, strict=True)]
        done *= 2
    return _tensors([np.moveaxis(a[::direction], 0, axis) for a in arrays], tiles)


def _combine(
    combine: Callable[..., Any], tiles: Sequence[Any], left: Arrays, right: Arrays
) -> Arrays:
    results = combine(*_tensors(left, tiles), *_tensors(right, tiles))
    return [to_array(result) for result in (results if isinstance(results, tuple) else [results])]


def _tensors(arrays: Arrays, tiles: Sequence[Any]) -> list[Any]:
    return [to_tensor(array, tile.dtype) for array, tile in zip(arrays, tiles, strict=True)]
