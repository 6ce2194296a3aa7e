"""Padding and its gradients."""

from collections.abc import Iterator, Sequence
from functools import partial

from mfusion_backend.frontend.array import Array, Operand, cat, with_size
from mfusion_backend.frontend.lowerings.table import Site, lowers
from mfusion_backend.ir import sizes
from mfusion_backend.ir.sizes import Size


def _sides(x: Array, amounts: Sequence[Size]) -> Iterator[tuple[int, Size, Size]]:
    """ATen lists the amounts in pairs, from the last axis backwards."""
    for pair in range(len(amounts) // 2):
        yield x.rank - 1 - pair, amounts[2 * pair], amounts[2 * pair + 1]


@lowers("constant_pad_nd")
def constant_pad(site: Site, x: Array, amounts: Sequence[Size], value: Operand = 0) -> Array:
    fill = site.checked(value)
    for axis, before, after in _sides(x, amounts):
        left, right = sizes.maximum(before, 0), sizes.maximum(after, 0)
        # A negative amount crops.
        x = x.pad(axis, left, right, fill).slice(axis, sizes.sub(left, before), site.shape[axis])
    return x


def _pad_from_edges(reflect: bool, site: Site, x: Array, amounts: Sequence[Size]) -> Array:
    for axis, before, after in _sides(x, amounts):
        size, left, right = x.shape[axis], sizes.maximum(before, 0), sizes.maximum(after, 0)
        if reflect:
            first, last = x.slice(axis, left, left, -1), x.slice(axis, size - 2, right, -1)
        else:
            first = x.slice(axis, 0, 1).expand(with_size(x.shape, axis, left))
            last = x.slice(axis, size - 1, 1).expand(with_size(x.shape, axis, right))
        x = cat([first, x, last], axis).slice(axis, sizes.sub(left, before), site.shape[axis])
    return x


def _fold_edges(reflect: bool, site: Site, grad: Array, x: Array, amounts: Sequence[Size]) -> Array:
    """Adds the gradient of each border to the elements that it copied."""
    grad = grad.widen()
    for axis, before, after in _sides(x, amounts):
        size, cropped = x.shape[axis], [sizes.maximum(-amount, 0) for amount in (before, after)]
        grad = grad.pad(axis, cropped[0], cropped[1], 0)
        before, after = sizes.maximum(before, 0), sizes.maximum(after, 0)
        total = grad.slice(axis, before, size)
        for start, length, is_left in ((0, before, True), (before + size, after, False)):
            if length == 0:
                continue
            if reflect:
                border = grad.slice(axis, start + length - 1, length, -1)
                margins = 1, sizes.simplify(size - length - 1)
            else:
                border = grad.slice(axis, start, length).sum([axis], keep=True)
                margins = 0, sizes.sub(size, 1)
            near, far = margins if is_left else margins[::-1]
            total = total + border.pad(axis, near, far, 0)
        grad = total
    return grad


for _kind, _reflect in (("reflection", True), ("replication", False)):
    _names = [f"{_kind}_pad{rank}d" for rank in (1, 2, 3)]
    lowers(*_names)(partial(_pad_from_edges, _reflect))
    lowers(*(f"{name}_backward" for name in _names))(partial(_fold_edges, _reflect))
