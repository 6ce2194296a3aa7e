"""What Dynamo calls for a compiled graph: the least wrapping that keeps eager's behaviour."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from mfusion_backend._launcher import CallGuard, overlaps
from mfusion_backend.frontend.capture import Boxed, Captured
from mfusion_backend.frontend.write_tracking import is_tracked
from mfusion_backend.torch_internals import (
    TracingContext,
    forward_ad_level,
    is_any_autocast_enabled,
    is_batched,
)
from mfusion_backend.torch_version import IS_TESTED_TORCH

type Function = Callable[..., Any]


def can_skip_wrapper(module: fx.GraphModule, inputs: Sequence[Any], metadata: Any) -> bool:
    """Whether AOTAutograd's wrapper of an inference graph only passes its arguments through.

    An untested torch's wrapper may have duties that `metadata` shows in fields unknown here.
    """
    if not IS_TESTED_TORCH or metadata is None:
        return False
    tensors = (*metadata.subclass_inp_meta, *metadata.subclass_fw_graph_out_meta)
    ending = getattr(module, "compile_subgraph_reason", None)
    return not (
        _get_held_tensors(module)
        or len(metadata.input_info) != len(inputs)
        or any(info.mutates_data for info in metadata.input_info)
        or is_any_autocast_enabled()
        # Under DDP, Dynamo makes a first call with fake tensors, which the wrapper answers.
        or TracingContext.get().fakify_first_call
        or metadata.num_mutated_inp_runtime_indices
        or metadata.num_mutated_graph_handled_indices
        or metadata.num_outputs_aliased
        or metadata.num_intermediate_bases
        or metadata.tokens
        or metadata.is_rng_op_functionalized
        or metadata.grad_enabled_mutation is not None
        # It waits for collectives' results. Torch 2.14 has the second name.
        or any(getattr(metadata, name, None) for name in ("act_input_indices", "act_input_paths"))
        or any(type(tensor).__name__ != "PlainTensorMeta" for tensor in tensors)
        # It marks which sizes are dynamic, for the graph that follows a graph break.
        or (metadata.dynamic_outputs and (ending is None or ending.graph_break))
    )


def guard_call(
    compiled: Function, eager: Function, mutated: tuple[int, ...] = (), *, is_frozen: bool = False
) -> Function:
    """Returns a function that calls `eager` where Dynamo's guards pass but `compiled` is wrong.

    Kernels drop forward-mode tangents, and assume that the inputs at the indices `mutated` overlap
    no others. Taking the address of a frozen weight would count as a write, so the overlap test
    skips tracked tensors: one that shares a mutated input's storage is no longer tracked by then.
    """
    is_exempt = is_tracked if is_frozen else None
    return CallGuard(compiled, eager, *forward_ad_level(), mutated, is_exempt)


def guard_captured(
    module: fx.GraphModule, inputs: Sequence[Any], captured: Captured, *, is_frozen: bool
) -> Function:
    """Returns `captured.function` behind its guards, or `module.forward` if no call could pass."""
    infos = () if captured.metadata is None else captured.metadata.input_info
    mutated = tuple(index for index, info in enumerate(infos) if info.mutates_data)
    if not mutated:
        return guard_call(captured.function, module.forward)
    held = _get_held_tensors(module)
    was_regrouped = len(infos) != len(held) + len(inputs)
    if was_regrouped or overlaps((*held, *inputs), mutated):
        return module.forward  # the trace holds only for this one way of overlapping

    def skip_held(function: Function) -> Function:
        return (lambda *args: function(*args[len(held) :])) if held else function

    compiled, eager = skip_held(captured.function), skip_held(module.forward)
    guard = guard_call(compiled, eager, mutated, is_frozen=is_frozen)
    return functools.partial(guard, *held) if held else guard


def guard_backward(compiled: Boxed, module: fx.GraphModule) -> Boxed:
    """Returns a function that runs the ATen graph `module` for batched or dual gradients."""
    state, dual_level_key = forward_ad_level()
    placeholders = module.graph.find_nodes(op="placeholder")
    gradient_indices = [i for i, node in enumerate(placeholders) if node.name.startswith("tangent")]

    def run_backward(inputs: list[Any]) -> Sequence[Any]:
        if state[dual_level_key] >= 0 or any(is_batched(inputs[i]) for i in gradient_indices):
            return fx.Interpreter(module).boxed_run(inputs)  # type: ignore[no-any-return]
        return compiled(inputs)

    return run_backward


def _get_held_tensors(module: fx.GraphModule) -> list[Any]:
    """Dynamo makes attributes of an optimizer's tensors. AOTAutograd makes them first inputs."""
    kinds = (module.named_parameters, module.named_buffers)
    return [tensor for named in kinds for _, tensor in named(remove_duplicate=False)]
