"""Gives eager's axis order to the results that depend on the stride of an axis of size 1.

Such a stride addresses nothing, and tracing often gives it another value than eager. But a later
convolution, pad or broadcast reads it to choose between row-major and channels last. So the nodes
of a Dynamo graph that may be affected are run once in eager, on zeros with eager's strides.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from mfusion_backend.frontend.eager import run_in_eager
from mfusion_backend.ir.sizes import dense_strides, span
from mfusion_backend.torch_internals import OpOverload, TorchDispatchMode, is_wrapper, traced_value

_MAX_ELEMENT_COUNT = 1 << 22  # of each tensor of a node that is run, which bounds time and memory
_TRUSTED_MODULES = ("torch", "_operator")


@dataclass(frozen=True)
class _TensorSpec:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool

    @property
    def element_count(self) -> int:
        return max(int(span(self.shape, self.strides)), torch.Size(self.shape).numel())

    @property
    def has_ambiguous_stride(self) -> bool:
        """Whether it has an axis of size 1, other than a batch axis that is also the outermost."""
        if self.shape[:1] == (1,) and self.strides[0] != self.element_count:
            return True
        return 1 in self.shape[1:]

    @property
    def axis_order(self) -> tuple[int, ...]:
        """The axes longer than 1, from the largest stride to the smallest."""
        long_axes = (axis for axis, size in enumerate(self.shape) if size > 1)
        return tuple(sorted(long_axes, key=lambda axis: -self.strides[axis]))


class _PureOperatorsOnly(TorchDispatchMode):
    """Refuses what would be observable: random draws, collectives and custom operators."""

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func.namespace != "aten" or torch.Tag.nondeterministic_seeded in func.tags:
            raise RuntimeError(f"{func} may not run during a compile")
        return func(*args, **kwargs or {})


def restore_axis_orders(module: fx.GraphModule) -> None:
    """Insert a call of `_apply_axis_order` after each node whose layout may differ from eager's."""
    graph = module.graph
    examples = [node.meta.get("example_value") for node in graph.nodes]
    if not any(_has_unit_axis(x) for x in examples):
        return
    traced = dict(zip(graph.nodes, map(_describe, examples), strict=True))
    specs = [x for x in traced.values() if isinstance(x, _TensorSpec)]
    if all(x.strides == dense_strides(x.shape) for x in specs):
        return
    orders = run_in_eager(lambda: _find_axis_orders(traced))
    for node, order in orders.items():
        users = list(node.users)
        with graph.inserting_after(node):
            ordered = graph.call_function(_apply_axis_order, (node, order))
        ordered.meta.update(node.meta)
        for user in users:
            user.replace_input_with(node, ordered)
    if orders:
        module.recompile()


def _apply_axis_order(x: Tensor, order: tuple[int, ...]) -> Tensor:
    """Return `x`, or a copy if its axes in `order` do not have decreasing strides."""
    strides = [traced_value(x.stride(axis)) for axis in order]
    if strides == sorted(strides, reverse=True):
        return x
    permutation = [*(axis for axis in range(x.dim()) if axis not in order), *order]
    inverse = [permutation.index(axis) for axis in range(x.dim())]
    return x.permute(permutation).contiguous().permute(inverse).clone()


def _has_unit_axis(x: Any) -> bool:
    return isinstance(x, Tensor) and any(type(size) is int and size == 1 for size in x.shape)


def _describe(x: Any) -> _TensorSpec | int | None:
    """Return None for a value that has no stand-in."""
    if isinstance(x, torch.SymInt):
        return traced_value(x) or None
    if not isinstance(x, Tensor) or not x.is_cpu or x.layout != torch.strided or x.is_nested:
        return None
    if is_wrapper(x) or hasattr(x, "__tensor_flatten__"):
        return None
    shape, strides = (tuple(map(traced_value, sizes)) for sizes in (x.shape, x.stride()))
    spec = _TensorSpec(shape, strides, x.dtype, x.requires_grad)
    return spec if all(shape) and spec.element_count <= _MAX_ELEMENT_COUNT else None


def _find_axis_orders(traced: Mapping[fx.Node, Any]) -> dict[fx.Node, tuple[int, ...]]:
    """Return eager's order for each fresh result that the trace may order differently."""
    actual = dict(traced)
    diverged: set[fx.Node] = set()  # their strides in the final trace may not be eager's
    orders = {}
    outcomes: dict[Hashable, tuple[_TensorSpec, bool] | None] = {}
    for node, expected in traced.items():
        operands = [actual[x] for x in node.all_input_nodes]
        if not isinstance(expected, _TensorSpec) or None in operands or not _is_trusted(node):
            continue
        specs = [x for x in (expected, *operands) if isinstance(x, _TensorSpec)]
        # A 1 x 1 weight is common, and cannot diverge as a graph input.
        is_convolution = getattr(node.target, "__name__", "").startswith("conv")
        has_exact_weight = is_convolution and all(
            x.op == "placeholder" for x in node.all_input_nodes[1:]
        )
        is_ambiguous = any(x.has_ambiguous_stride for x in specs[: 2 if has_exact_weight else None])
        reads_diverged = not diverged.isdisjoint(node.all_input_nodes)
        is_row_major = all(x.strides == dense_strides(x.shape) for x in specs)
        if not reads_diverged and (is_row_major or not is_ambiguous):
            continue
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), actual.__getitem__)
        key = node.target, repr((args, kwargs))
        if key not in outcomes:
            outcomes[key] = _run_on_zeros(node.target, args, kwargs)
        if (outcome := outcomes[key]) is None:
            continue
        spec, is_fresh = outcome
        if (spec.shape, spec.dtype) != (expected.shape, expected.dtype):  # as under autocast
            continue
        actual[node] = spec
        if spec.strides != expected.strides or (reads_diverged and 1 in spec.shape):
            diverged.add(node)
        may_differ = reads_diverged or spec.axis_order != expected.axis_order
        if is_fresh and may_differ and len(spec.axis_order) > 1:
            orders[node] = spec.axis_order
    return orders


def _is_trusted(node: fx.Node) -> bool:
    """Whether its effects all go through the dispatcher, unlike those of a user's function."""
    package = (getattr(node.target, "__module__", None) or "").partition(".")[0]
    return node.op == "call_method" or (node.op == "call_function" and package in _TRUSTED_MODULES)


def _run_on_zeros(target: Any, args: Any, kwargs: Any) -> tuple[_TensorSpec, bool] | None:
    """Return the result's spec and whether it has its own memory, or None if the call fails."""
    storages = []

    def make_zeros(x: Any) -> Any:
        if not isinstance(x, _TensorSpec):
            return x
        zeros = torch.zeros(int(span(x.shape, x.strides)), dtype=x.dtype)
        storages.append(zeros.untyped_storage())
        return zeros.as_strided(x.shape, x.strides).requires_grad_(x.requires_grad)

    try:
        args, kwargs = fx.node.map_aggregate((args, kwargs), make_zeros)
        if isinstance(target, str):
            target, args = getattr(args[0], target), args[1:]
        with _PureOperatorsOnly():
            result = target(*args, **kwargs)
    except Exception:  # zeros are not valid for every op, as for an integer division
        return None
    if not isinstance(spec := _describe(result), _TensorSpec):
        return None
    return spec, all(result.untyped_storage() is not storage for storage in storages)
