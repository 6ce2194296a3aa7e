"""Runs AOTAutograd, which turns Dynamo's graph into functional ATen graphs."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from torch import fx

from mfusion_backend.frontend import regions
from mfusion_backend.frontend.corrections import install_corrections
from mfusion_backend.frontend.decompositions import decompositions
from mfusion_backend.frontend.foreach import expand_foreach
from mfusion_backend.frontend.interpolation import restore_upsampling_ops
from mfusion_backend.frontend.partition import partition
from mfusion_backend.frontend.restoring import restore_fused_ops
from mfusion_backend.frontend.second_order import guard_second_order
from mfusion_backend.frontend.statistics import widen_statistics
from mfusion_backend.frontend.unit_axes import restore_axis_orders
from mfusion_backend.torch_internals import (
    TracingContext,
    aot_autograd,
    functorch_config,
    inductor_config,
)

Role = Literal["inference", "forward", "backward"]
Boxed = Callable[[list[Any]], Sequence[Any]]  # takes one list of inputs, and may clear it
GraphCompiler = Callable[[fx.GraphModule, Role], Boxed]


@dataclass(frozen=True)
class Captured:
    function: Callable[..., Any]  # takes and returns what Dynamo's graph does
    metadata: Any  # AOTAutograd's `fw_metadata`: how inputs are mutated, and what outputs alias


def capture(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    compile_graph: GraphCompiler,
    *,
    auto_fuse: bool = True,
    is_device_preview: bool = False,
) -> Captured:
    """Compiles the forward or inference graph now, and a backward graph when it is first run.

    Without `auto_fuse`, ops are not rearranged in ways that pay only once they are fused. With
    `is_device_preview`, the CPU tensors stand for a device's, so the forward saves as on a device.
    """
    metadata = None

    def compiler(role: Role) -> Callable[[fx.GraphModule, Sequence[Any]], Boxed]:
        def compile_in_role(aten_module: fx.GraphModule, _: Sequence[Any]) -> Boxed:
            nonlocal metadata
            if role == "backward":
                regions.mark_backward(aten_module)
            elif context := TracingContext.try_get():
                metadata = context.fw_metadata
                # mfusion never overwrites a saved tensor, so `retain_graph` need not be refused.
                if metadata is not None:
                    metadata.bw_donated_idxs = []
            restore_upsampling_ops(aten_module)
            if role == "inference":  # `partition` does this for a joint graph
                widen_statistics(aten_module.graph)
            if auto_fuse:
                expand_foreach(aten_module)
            compiled = compile_graph(aten_module, role)
            return (guard_second_order if role == "backward" else _marked_as_boxed)(compiled)

        return compile_in_role

    regions.follow_graph_breaks(module)
    regions.insert_barriers(module)
    restore_fused_ops(module)
    restore_axis_orders(module)
    install_corrections(module)
    backend = aot_autograd(
        inference_compiler=compiler("inference"),
        fw_compiler=compiler("forward"),
        bw_compiler=compiler("backward"),
        partition_fn=functools.partial(
            partition, auto_fuse=auto_fuse, is_device_preview=is_device_preview
        ),
        decompositions=decompositions(),
        keep_inference_input_mutations=True,
    )
    # Without `fallback_random`, an unused draw is deleted and the generator falls behind eager's.
    # A gradient that is copied into an output's strides loses terms if that output overlaps itself.
    with (
        inductor_config.patch(fallback_random=True),
        functorch_config.patch(enable_autograd_cache=False, guess_tangent_strides_as_outputs=False),
    ):
        function = backend(module, example_inputs)
    return Captured(function, metadata)


def _marked_as_boxed(function: Boxed) -> Boxed:
    if getattr(function, "_boxed_call", False):
        return function

    def boxed(inputs: list[Any]) -> Sequence[Any]:
        return function(inputs)

    boxed._boxed_call = True  # type: ignore[attr-defined]
    return boxed
