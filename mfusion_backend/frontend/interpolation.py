"""Keeps ATen's upsampling ops whole while AOTAutograd traces.

PyTorch's decompositions of these ops compute other source indices than eager's kernels, and run
before autograd, so a backend cannot turn them off. The custom op `mfusion::upsample` is traced in
their place. `restore_upsampling_ops` then replaces it with the ATen op that it names, which
`lowerings/upsampling.py` lowers.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from mfusion_backend.frontend.layouts import suggest_memory_format

type Function = Callable[..., Any]
type Sizes = Sequence[int | torch.SymInt]

# By `interpolate`'s mode and the number of spatial axes.
OP_NAMES = {
    **{("nearest", rank): f"upsample_nearest{rank}d" for rank in (1, 2, 3)},
    **{("nearest-exact", rank): f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3)},
    ("linear", 1): "upsample_linear1d",
    ("bilinear", 2): "upsample_bilinear2d",
    ("trilinear", 3): "upsample_trilinear3d",
    ("bicubic", 2): "upsample_bicubic2d",
}
_BACKWARD = "_backward"
_NAME = "mfusion::upsample"


def _bind_aten_op(
    x: Any,
    name: str,
    input_shape: Sizes,
    output_shape: Sizes,
    align_corners: bool | None,
    scales: Sequence[float] | None,
    is_channels_last: bool,
) -> tuple[Any, tuple[Any, ...]]:
    """Return the ATen op and its arguments. The shapes are those of the forward op."""
    shapes = [list(output_shape[2:])] + [list(input_shape)] * name.endswith(_BACKWARD)
    flags = [] if align_corners is None else [align_corners]
    return getattr(torch.ops.aten, name).default, (x, *shapes, *flags, *(scales or ()))


def _run_aten_op(*args: Any) -> Any:
    op, arguments = _bind_aten_op(*args)
    return op(*arguments)


def _make_fake_result(
    x: Tensor, name: str, input_shape: Sizes, output_shape: Sizes, *settings: Any
) -> Tensor:
    result = x.new_empty(input_shape if name.endswith(_BACKWARD) else output_shape)
    is_channels_last = settings[-1]
    if not is_channels_last:
        return result
    memory_format = torch.channels_last if x.dim() == 4 else torch.channels_last_3d
    return torch.empty_like(result, memory_format=memory_format)


def _save_settings(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.settings = inputs[1:-1]


def _compute_gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """The forward op and the backward op are each other's gradient."""
    name, *settings = ctx.settings
    adjoint = name.removesuffix(_BACKWARD) if name.endswith(_BACKWARD) else name + _BACKWARD
    result = torch.ops.mfusion.upsample(grad, adjoint, *settings, _is_channels_last(grad))
    return result, *[None] * (len(settings) + 2)


torch.library.define(
    _NAME,
    "(Tensor x, str name, SymInt[] input_shape, SymInt[] output_shape, bool? align_corners,"
    " float[]? scales, bool is_channels_last) -> Tensor",
)
torch.library.impl(_NAME, "CompositeExplicitAutograd", _run_aten_op)
torch.library.register_fake(_NAME, _make_fake_result)
torch.library.register_autograd(_NAME, _compute_gradient, setup_context=_save_settings)


def restore_upsampling_ops(module: fx.GraphModule) -> None:
    """Replace each `mfusion::upsample` with its ATen op, in subgraphs too."""
    target = torch.ops.mfusion.upsample.default
    for graph_module in module.modules():
        if not isinstance(graph_module, fx.GraphModule):
            continue
        nodes = graph_module.graph.find_nodes(op="call_function", target=target)
        for node in nodes:
            op, args = _bind_aten_op(*node.args)
            with node.graph.inserting_before(node):
                replacement = node.graph.call_function(op, args)
            replacement.meta = {**node.meta, "original_aten": op}
            node.replace_all_uses_with(replacement)
            node.graph.erase_node(node)
        if nodes:
            graph_module.recompile()


def _is_channels_last(x: Tensor) -> bool:
    return suggest_memory_format(x) != torch.contiguous_format


def _upsample(
    name: str,
    x: Tensor,
    decomposed: Tensor,
    output_size: Sizes,
    align_corners: bool | None,
    scales: Sequence[float | None] | None,
) -> Any:
    """`decomposed` is the function's own result. Tracing it has checked the arguments and applied
    autocast, and saves the tensors that `checkpoint` expects when it calls the function again."""
    if torch.autograd.forward_ad.unpack_dual(x).tangent is not None:
        return decomposed
    # Eager's choice of a layout for uint8 has more cases, which the decomposition follows.
    is_channels_last = _is_channels_last(decomposed if x.dtype == torch.uint8 else x)
    # ATen treats a scale of 0 as None.
    floats = scales and [float(scale or 0) for scale in scales]
    shapes = list(x.shape), [*x.shape[:2], *output_size]
    return torch.ops.mfusion.upsample(
        x.to(decomposed.dtype), name, *shapes, align_corners, floats or None, is_channels_last
    )


def _scale_sizes(x: Tensor, scales: Sequence[float]) -> Sizes:
    return [
        size * int(scale) if int(scale) == scale else torch.sym_int(size * scale)
        for size, scale in zip(x.shape[2:], scales, strict=True)
    ]


def _trace_interpolate(function: Function, x: Tensor, **settings: Any) -> Any:
    """`interpolate` passes its settings to `__torch_function__` by keyword."""
    decomposed = function(x, **settings)
    rank = x.dim() - 2
    name = OP_NAMES.get((settings["mode"], rank))
    size, scales = (
        value if value is None or isinstance(value, list | tuple) else [value] * rank
        for value in (settings["size"], settings["scale_factor"])
    )
    if name is None or settings["antialias"]:
        return decomposed
    size = [x.item() if isinstance(x, Tensor) else x for x in size or _scale_sizes(x, scales or ())]
    align_corners = None if "nearest" in name else bool(settings["align_corners"])
    scales = None if settings["recompute_scale_factor"] else scales
    return _upsample(name, x, decomposed, size, align_corners, scales)


def _trace_aten_op(name: str, function: Function, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """For an exported program. The `vec` overload takes its scales as one list."""
    decomposed = function(x, *args, **kwargs)
    if kwargs:
        return decomposed
    size, *scales = args
    align_corners = None if "nearest" in name else scales.pop(0)
    if scales and isinstance(scales[0], list | tuple):
        scales = list(scales[0])
    size = size or _scale_sizes(x, scales)
    return _upsample(name, x, decomposed, size, align_corners, scales if any(scales) else None)


INTERPOLATION_CORRECTIONS: dict[str, Function] = {
    "interpolate": _trace_interpolate,
    **{name: partial(_trace_aten_op, name) for name in OP_NAMES.values()},
}
