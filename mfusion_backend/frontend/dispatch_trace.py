"""Records the ATen ops that the calls in Dynamo's graph dispatch to, without a full trace.

Dynamo does not look inside a function such as `F.multi_head_attention_forward`. What it dispatches
to depends on any Python code that it calls and on any global flag that PyTorch's C++ reads, so only
running it shows that. Equal calls run once, so a model's layers cost as much as one.
"""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, fx

from mfusion_backend.frontend.corrections import get_corrected_target
from mfusion_backend.frontend.decompositions import decompositions
from mfusion_backend.torch_internals import (
    OpOverload,
    TorchDispatchMode,
    enable_python_dispatcher,
    is_transformed,
    pytree,
)

type Describe = Callable[[Any], Hashable]


class UnrepeatableCall(Exception):
    """A call cannot run again on the example values that Dynamo left in the graph."""


class _OpRecorder(TorchDispatchMode):
    def __init__(self, describe: Describe) -> None:
        super().__init__()
        self.records: list[object] = []
        self._describe = describe
        self._tensor_indices: dict[int, tuple[int, Tensor]] = {}  # keeps each `id` in use

    def describe_values(self, values: Any) -> object:
        """Numbers the tensors in `values` in order of appearance, which records the data flow."""

        def describe_value(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return self._describe(value)
            indices = self._tensor_indices
            index, _ = indices.setdefault(id(value), (len(indices), value))
            return index, self._describe(value), self._describe(getattr(value, "constant", None))

        return fx.node.map_aggregate(values, describe_value)

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "prim":  # a query, such as of the device
            return op(*args, **kwargs)
        is_known = op.namespace in ("aten", "prims") or op is torch.ops.mfusion.upsample.default
        if torch.Tag.inplace_view in op.tags or not is_known:
            raise UnrepeatableCall(op)
        if decomposition := decompositions().get(op):
            with self:
                if (result := decomposition(*args, **kwargs)) is not NotImplemented:
                    return result
        result = op(*args, **kwargs)
        self.records.append((str(op), self.describe_values((args, kwargs, result))))
        return result


def trace_dispatched_ops(
    module: fx.GraphModule, fake_mode: Any, describe: Describe
) -> Iterator[str]:
    """Yields the text of each distinct call's ATen ops. `describe` gives a value's metadata."""
    # Before any call runs: a transform of `torch.func` is entered and left by separate calls.
    for node in module.graph.nodes:
        if isinstance(x := node.meta.get("example_value"), Tensor) and is_transformed(x):
            raise UnrepeatableCall(node)
    seen: set[str] = set()
    for node in module.graph.nodes:
        if not node.op.startswith("call_"):
            continue
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), _get_example)
        recorder = _OpRecorder(describe)
        signature = repr((node.target, recorder.describe_values((args, kwargs))))
        if signature in seen:
            continue
        seen.add(signature)
        with fake_mode, enable_python_dispatcher(), recorder:
            if isinstance(target := get_corrected_target(node), str):
                result = getattr(args[0], target)(*args[1:], **kwargs)
            else:
                result = target(*args, **kwargs)
        if not any(map(torch.is_tensor, pytree.tree_leaves((args, kwargs, result)))):
            seen.clear()  # the call sets a mode, under which equal calls may differ
        yield repr((recorder.records, recorder.describe_values(result)))


def _get_example(node: fx.Node) -> Any:
    if "example_value" not in node.meta:
        raise UnrepeatableCall(node)
    return node.meta["example_value"]
