"""Hands patterns that no kernel will fuse to torch_npu's fused ops, within their documented limits.

Patterns are found in the IR, where spelling does not matter, and replaced in the ATen graph.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from mfusion_backend.frontend import calls, regions
from mfusion_backend.frontend.importer import import_values
from mfusion_backend.ir.graph import HALF_TYPES, Value
from mfusion_backend.patterns.expressions import Expression, expression, is_half
from mfusion_backend.patterns.formulas import PATTERNS
from mfusion_backend.patterns.terms import Fit

aten = torch.ops.aten
_DTYPES = (*HALF_TYPES, torch.float32)
_MAX_NODES = 32  # between a pattern's result and its operands
_ROPE_LAYOUTS = ((0, 1, 2), (0, 2, 1), (1, 2, 0))  # the axes of batch, heads and sequence


def recompose(module: fx.GraphModule, device_type: str) -> None:
    values = import_values(module, device_type)
    for node in reversed(list(values)):
        is_fresh = node.target is operator.getitem or calls.gives_fresh_tensors(node.target)
        if not (node.users and is_fresh and values[node].dtype in _DTYPES) or regions.region_of(
            node
        ):
            continue
        site = _Site(node, values)
        fits = ((rule, fit) for name, rule in _RULES.items() for fit in site.fits(name))
        if result := next(filter(None, (rule(site, fit) for rule, fit in fits)), None):
            node.replace_all_uses_with(result)
            _erase_unused(node)
    module.recompile()


def _erase_unused(node: fx.Node) -> None:
    if node.op == "call_function" and not node.users and not calls.has_effects(node):
        operands = node.all_input_nodes
        node.graph.erase_node(node)
        for operand in sorted(operands):  # an earlier one is still in use by a later one
            _erase_unused(operand)


class _Site:
    """A node that may be the result of a pattern."""

    def __init__(self, node: fx.Node, values: dict[fx.Node, Value]) -> None:
        self.node, self.values = node, values
        self.value = values[node]
        self.example: Tensor = node.meta["val"]

    def fits(self, name: str) -> Iterator[Fit]:
        for fit in PATTERNS[name].fit(expression(self.value), Fit()):
            if all(op.origin.region is None and op.result.dtype in _DTYPES for op in fit.ops):
                yield fit

    def find(self, holds: Callable[[Value, Expression], bool]) -> fx.Node | None:
        """The nearest earlier node in the result's dtype that `holds` accepts."""
        nodes = self.node.all_input_nodes
        for node in nodes:  # it grows
            value = self.values.get(node)
            if value and value.dtype == self.value.dtype and holds(value, expression(value)):
                return node
            if len(nodes) < _MAX_NODES:
                nodes += [x for x in node.all_input_nodes if x not in nodes]
        return None

    def operand(self, wanted: Expression, shape: Any = None) -> fx.Node | None:
        return self.find(lambda value, x: x == wanted and shape in (None, value.shape))

    def call(self, before: fx.Node, target: Any, *args: Any, example: Any) -> fx.Node:
        with before.graph.inserting_before(before):
            node = before.graph.call_function(target, args)
        node.meta = {"val": example, "stack_trace": self.node.meta.get("stack_trace")}
        return node


def _is_dense(value: Value, example: Tensor) -> bool:
    """As the vendor's results are."""
    expected: Any = 1
    for size, stride in zip(example.shape[::-1], example.stride()[::-1], strict=True):
        if not statically_known_true((size == 1) | (stride == expected)):
            return False
        expected = expected * size
    return 0 not in value.shape


def _rms_norm(site: _Site, fit: Fit) -> fx.Node | None:
    shape, example, eps = site.value.shape, site.example, fit.variables["eps"]
    (reduction,) = (op for op in fit.ops if op.name == "reduce")
    summed = reduction.operands[0]
    is_constant = eps.name == "number" and isinstance(eps.number, float)
    if "weight" not in fit.variables or not is_constant or not 2 <= len(shape) <= 8:
        return None
    if (summed.shape, reduction.attrs["axes"]) != (shape, (len(shape) - 1,)):
        return None
    x = site.operand(fit.variables["x"], shape)
    weight = site.operand(fit.variables["weight"], shape[-1:])
    if x is None or weight is None or not _is_dense(site.value, example):
        return None
    rstd = example.new_empty((*example.shape[:-1], 1), dtype=torch.float32)
    if not (_is_plain_sum(site, x) and weight < x):
        op, results = torch.ops.npu.npu_rms_norm.default, (example, rstd)
        call = site.call(site.node, op, x, weight, eps.number, example=results)
        return site.call(site.node, operator.getitem, call, 0, example=example)
    op, total = torch.ops.npu.npu_add_rms_norm.default, x.meta["val"]
    call = site.call(x, op, *x.args, weight, eps.number, example=(example, rstd, total))
    result = site.call(x, operator.getitem, call, 0, example=example)
    item = site.call(x, operator.getitem, call, 2, example=total)
    site.values[item] = site.values[x]
    x.replace_all_uses_with(item)
    _erase_unused(x)
    return result


def _is_plain_sum(site: _Site, node: fx.Node) -> bool:
    if node.target is not aten.add.Tensor or node.kwargs or regions.region_of(node):
        return False
    terms = [site.values.get(x) if isinstance(x, fx.Node) else None for x in node.args]
    is_alike = all(x and (x.dtype, x.shape) == (site.value.dtype, site.value.shape) for x in terms)
    return is_alike and _is_dense(site.value, node.meta["val"])


def _swiglu(site: _Site, fit: Fit) -> fx.Node | None:
    """The vendor's op takes the gate and the other factor as the halves of one tensor."""
    gate, up, shape = fit.variables["gate"], fit.variables["up"], site.value.shape
    if not 1 <= len(shape) <= 8 or not _is_dense(site.value, site.example):
        return None
    doubled = (*shape[:-1], 2 * shape[-1])
    both = site.find(lambda v, x: v.shape == doubled and is_half(gate, x, 0) and is_half(up, x, 1))
    op = torch.ops.npu.npu_swiglu.default
    return both and site.call(site.node, op, both, -1, example=site.example)


def _rope(site: _Site, fit: Fit) -> fx.Node | None:
    shape, example = site.value.shape, site.example
    if (
        "x" not in fit.variables
        or len(shape) != 4
        or not all(type(n) is int for n in example.stride())
    ):
        return None
    x = site.operand(fit.variables["x"], shape)
    cos, sin = (site.operand(fit.variables[name]) for name in ("cos", "sin"))
    if x is None or cos is None or sin is None or site.values[cos].shape != site.values[sin].shape:
        return None
    table = (1,) * (4 - site.values[cos].rank) + site.values[cos].shape
    # Heads are usually a transposed view. In the order of memory, the result is dense.
    order = [*sorted(range(3), key=lambda axis: -example.stride()[axis]), 3]
    dense = example.permute(order)
    if not _is_dense(site.value, dense) or not _rope_takes(
        [shape[axis] for axis in order], [table[axis] for axis in order]
    ):
        return None

    def permuted(node: fx.Node, axes: list[int]) -> fx.Node:
        while node.meta["val"].dim() < 4:
            node = site.call(
                site.node, aten.unsqueeze.default, node, 0, example=node.meta["val"][None]
            )
        return site.call(
            site.node, aten.permute.default, node, axes, example=node.meta["val"].permute(axes)
        )

    operands = (permuted(node, order) for node in (x, cos, sin))
    result = site.call(site.node, torch.ops.npu.npu_rotary_mul.default, *operands, example=dense)
    return permuted(result, [order.index(axis) for axis in range(4)])


def _rope_takes(shape: list[Any], table: list[Any]) -> bool:
    def is_below(size: Any, limit: int) -> bool:
        return isinstance(size, int) and size < limit

    return (
        is_below(shape[3], 896)
        and table[3] == shape[3]
        and any(
            is_below(shape[batch], 1000)
            and is_below(shape[heads], 1000)
            and table[sequence] == shape[sequence]
            and (table[heads] == 1 or table == shape)
            for batch, heads, sequence in _ROPE_LAYOUTS
        )
    )


_RULES = {"rms_norm": _rms_norm, "swiglu": _swiglu, "rope": _rope}
