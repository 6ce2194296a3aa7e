"""Gives eager's strides and dtypes to the results of the ops for which tracing predicts others.

Each `_restore_` function is a `Correction` of `corrections.py`: it takes a function and its
arguments, and returns the function's result with eager's strides.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from mfusion_backend.frontend.eager import run_in_eager
from mfusion_backend.ir.graph import TensorType
from mfusion_backend.ir.sizes import span
from mfusion_backend.torch_internals import traced_value

type Function = Callable[..., Any]

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_BATCH_NORMS_WITH_UPDATE = (
    torch.ops.aten._batch_norm_with_update_functional.default,
    torch.ops.aten._native_batch_norm_legit_functional.default,
)


def get_hints(sizes: Sequence[int | torch.SymInt]) -> list[int]:
    """Return the traced values, without adding a guard. A size that depends on data gives 2."""
    return [size if isinstance(size, int) else traced_value(size) or 2 for size in sizes]


def suggest_memory_format(x: Tensor) -> torch.memory_format:
    """Return ATen's `suggest_memory_format()` of `x`, without adding a guard."""
    if x.dim() not in _CHANNELS_LAST:
        return torch.contiguous_format
    shape, strides = get_hints(x.shape), get_hints(x.stride())
    min_stride = 1
    for axis in (1, *range(x.dim() - 1, 1, -1), 0):
        is_ambiguous = axis == 0 and min_stride == strides[1]
        if shape[axis] == 0 or strides[axis] < min_stride or is_ambiguous:
            return torch.contiguous_format
        min_stride = strides[axis] * shape[axis]
    return _CHANNELS_LAST[x.dim()]


def _get_axis_order(x: Tensor) -> list[int]:
    """Return the axes longer than 1, from the largest stride to the smallest."""
    shape, strides = get_hints(x.shape), get_hints(x.stride())
    return sorted((axis for axis in range(x.dim()) if shape[axis] > 1), key=lambda a: -strides[a])


def is_row_major(x: Tensor) -> bool:
    order = _get_axis_order(x)
    return order == sorted(order)


def _copy_layout(result: Tensor, template: Tensor) -> Tensor:
    if _get_axis_order(result) == _get_axis_order(template):
        return result
    return torch.empty_like(template, dtype=result.dtype).copy_(result)


def _restore_memory_format(
    select_format: Callable[..., torch.memory_format | None],
    function: Function,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """`select_format` takes the op's arguments, and returns eager's format on the CPU or None."""
    result = function(*args, **kwargs)
    first, *others = result if isinstance(result, tuple) else (result,)
    memory_format = select_format(*args, **kwargs) if first.is_cpu else None
    if memory_format is None:
        return result
    first = first.contiguous(memory_format=memory_format)
    return (first, *others) if isinstance(result, tuple) else first


def _select_contiguous(*args: Any, **kwargs: Any) -> torch.memory_format:
    return torch.contiguous_format


def _select_as_input(input: Tensor, *args: Any, **kwargs: Any) -> torch.memory_format:
    return suggest_memory_format(input)


def _select_for_pad(
    input: Tensor, pad: Any, mode: str = "constant", value: Any = None
) -> torch.memory_format | None:
    return suggest_memory_format(input) if mode in ("reflect", "replicate") else None


def _select_for_roll(input: Tensor, shifts: Any, dims: Any = ()) -> torch.memory_format | None:
    """Without `dims`, eager rolls a flat copy. Otherwise it concatenates two slices, which keeps
    channels last unless one slice is empty."""
    shifts, dims = (x if isinstance(x, list | tuple) else [x] for x in (shifts, dims))
    if not dims or suggest_memory_format(input) == torch.contiguous_format:
        return None
    lengths = get_hints([input.shape[dim] for dim in dims])
    pairs = zip(shifts, lengths, strict=True)
    has_empty_slice = any(isinstance(shift, int) and shift % size == 0 for shift, size in pairs)
    return torch.contiguous_format if has_empty_slice else suggest_memory_format(input)


def _select_for_pow(*args: Any, **kwargs: Any) -> torch.memory_format | None:
    return torch.contiguous_format if args and not isinstance(args[0], Tensor) else None


def _select_for_rrelu(
    input: Tensor, *args: Any, inplace: bool = False, **kwargs: Any
) -> torch.memory_format | None:
    return None if inplace else torch.contiguous_format


def _select_for_max_pool1d(input: Tensor, *args: Any, **kwargs: Any) -> torch.memory_format | None:
    """With a gradient, eager calls `max_pool2d`, as tracing does."""
    return None if input.requires_grad and torch.is_grad_enabled() else torch.contiguous_format


def _select_for_class_loss(
    input: Tensor, target: Tensor, *args: Any, **kwargs: Any
) -> torch.memory_format | None:
    return None if target.is_floating_point() else torch.contiguous_format


def _restore_binary_layout(function: Function, *args: Any, **kwargs: Any) -> Any:
    """Eager's kernel orders the axes as a comparison does. Tracing composes several ops."""
    result = function(*args, **kwargs)
    operands = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
    if len(operands) != 2 or all(map(is_row_major, operands)):
        return result
    return _copy_layout(result, operands[0] == operands[1])


def _restore_ldexp_layout(function: Function, input: Tensor, other: Tensor) -> Any:
    """Eager multiplies by a contiguous tensor of powers of two."""
    return _copy_layout(function(input, other), input == other.contiguous())


def _restore_input_layout(function: Function, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    result = function(input, *args, **kwargs)
    return _copy_layout(result, torch.empty_like(input)) if result.dim() == input.dim() else result


def _restore_shuffle_layout(function: Function, input: Tensor, groups: Any) -> Any:
    """If the shuffle moves no channel, tracing returns a view of `input`, and eager a copy."""
    result = _restore_memory_format(_select_as_input, function, input, groups)
    is_identity = get_hints([groups])[0] in (1, get_hints(input.shape)[1])
    return result.clone() if is_identity else result


def _restore_scatter_layout(function: Function, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Torch 2.11 traces a result with the zero strides of an expanded `input`. Eager keeps the
    gaps between the elements of a sliced `input`, which tracing drops after an update in place."""
    is_expanded = any(isinstance(stride, int) and stride == 0 for stride in input.stride())
    result = function(input.clone() if is_expanded else input, *args, **kwargs)
    shape, strides = tuple(get_hints(input.shape)), tuple(get_hints(input.stride()))
    if is_expanded or span(shape, strides) <= torch.Size(shape).numel():
        return result
    return result.new_empty_strided(input.shape, input.stride()).copy_(result)


def _restore_indexing_layout(function: Function, x: Tensor, key: Any) -> Any:
    """Tracing lets the stride of an axis of size 1 order the others, so eager is run."""
    result = function(x, key)
    leaves: list[Any] = []
    fx.node.map_aggregate(key, leaves.append)
    indices = [leaf for leaf in leaves if isinstance(leaf, Tensor | torch.SymInt)]
    # With a 0-d index the result is a view.
    is_gather = indices and all(
        isinstance(index, Tensor) and index.dtype == torch.int64 and index.dim()
        for index in indices
    )
    if not is_gather or min(get_hints(x.shape), default=0) != 1:
        return result
    order = _find_order_in_eager(x, key)
    inverse = [order.index(axis) for axis in range(len(order))]
    return result.permute(order).contiguous().permute(inverse)


def _find_order_in_eager(x: Tensor, key: Any) -> list[int]:
    def get_type(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        return TensorType(leaf.dtype, tuple(get_hints(leaf.shape)), tuple(get_hints(leaf.stride())))

    def make_tensor(type: Any, allocate: Function = torch.zeros) -> Any:
        if not isinstance(type, TensorType):
            return type
        storage = allocate(span(type.shape, type.strides or ()), dtype=type.dtype)
        return storage.as_strided(type.shape, type.strides)

    x_type, key_types = get_type(x), fx.node.map_aggregate(key, get_type)
    strides = run_in_eager(
        lambda: make_tensor(x_type, torch.empty)[fx.node.map_aggregate(key_types, make_tensor)]
    ).stride()
    return sorted(range(len(strides)), key=strides.__getitem__, reverse=True)


_FORMAT_SELECTORS: dict[str, Callable[..., torch.memory_format | None]] = {
    **dict.fromkeys(
        ("log_sigmoid", "normal", "poisson", "isin", "one_hot", "__rpow__"), _select_contiguous
    ),
    **dict.fromkeys(("batch_norm", "native_batch_norm", "max_unpool2d"), _select_as_input),
    **dict.fromkeys(("nll_loss", "cross_entropy"), _select_for_class_loss),
    "max_pool1d": _select_for_max_pool1d,
    "pad": _select_for_pad,
    "pow": _select_for_pow,
    "roll": _select_for_roll,
    "rrelu": _select_for_rrelu,
}
_BINARY_OPS = (
    *("logical_and", "logical_or", "logical_xor", "logaddexp", "logaddexp2", "heaviside"),
    *("copysign", "xlogy", "special_xlogy", "special_xlog1py", "div", "divide", "floor_divide"),
    *("floordiv", "__floordiv__"),
)
LAYOUT_CORRECTIONS: dict[str, Function] = {
    **{name: partial(_restore_memory_format, select) for name, select in _FORMAT_SELECTORS.items()},
    **dict.fromkeys(_BINARY_OPS, _restore_binary_layout),
    **dict.fromkeys(("getitem", "__getitem__"), _restore_indexing_layout),
    **dict.fromkeys(("binary_cross_entropy", "index_fill"), _restore_input_layout),
    **dict.fromkeys(("channel_shuffle", "native_channel_shuffle"), _restore_shuffle_layout),
    **dict.fromkeys(
        ("slice_scatter", "select_scatter", "diagonal_scatter"), _restore_scatter_layout
    ),
    "ldexp": _restore_ldexp_layout,
}


def corrected_types(node: fx.Node, types: list[Any]) -> list[Any]:
    if node.target in _BATCH_NORMS_WITH_UPDATE:
        old: Any = node.args[3]  # the running statistics keep their dtype
        return [*types[:-2], *(_with_dtype(x, old.meta["val"].dtype) for x in types[-2:])]
    return types


def _with_dtype(type: Any, dtype: torch.dtype) -> Any:
    return replace(type, dtype=dtype) if isinstance(type, TensorType) else type
