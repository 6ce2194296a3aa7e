"""Which ops go to PyTorch's library on purpose, and which have side effects."""

import functools
import re
from typing import Any

import torch

from mfusion_backend.frontend.origins import op_name
from mfusion_backend.torch_internals import HigherOrderOperator, OpOverload, schema_of

_LIBRARY = re.compile(
    r"""aten\.(
        mm | addmm | bmm | baddbmm | addbmm | mv | addmv | _int_mm | _addmm_activation
        | _?convolution(_backward)? | _scaled_dot_product_\w+
        | _(flash|efficient|cudnn)_attention_\w+
        | (cudnn|miopen)_(batch_norm|convolution)\w* | batch_norm_backward
        | _batch_norm_(no_update|with_update_functional)
    )
    | run_(and_save|with)_rng_state
    | npu\.npu_(fusion|prompt_flash|incre_flash|fused_infer)_attention\w*
    | npu\.npu_((add_)?rms_norm|swiglu|rotary_mul)""",
    re.VERBOSE,
)
# These update running statistics or draw for a dropout, though their schemas do not say so.
_HIDDEN_EFFECTS = re.compile(r"aten\.(cudnn|miopen)_batch_norm|npu\.npu_fusion_attention(_v\d)?")
WHY_CALLED = "mfusion_why_called"  # in the `meta` of a node that no kernel took
OWN_KERNEL = "mfusion_own_kernel"  # in the `meta` of a node that calls a kernel of the user's
_ASSERTS = ("aten._assert_async", "aten._assert_scalar", "aten._linalg_check_errors")
# Their schemas promise fresh tensors, but these give views or a tensor with no memory.
UNMARKED_VIEWS = ("aten._unsafe_view", "aten.unsafe_split", "aten.unsafe_split_with_sizes")
_NOT_FRESH = (*UNMARKED_VIEWS, "aten._efficientzerotensor")

# Torch 2.11 deletes this check as dead code, so a singular matrix would raise no error.
torch.fx.node.has_side_effect(torch.ops.aten._linalg_check_errors.default)


def is_view(target: Any) -> bool:
    return isinstance(target, OpOverload) and (target.is_view or op_name(target) in UNMARKED_VIEWS)


def gives_fresh_tensors(target: Any) -> bool:
    """Whether a call may count as a library call, whose results the launcher takes for its own."""
    if not isinstance(target, OpOverload) or op_name(target) in _NOT_FRESH:
        return False
    return all(result.alias_info is None for result in schema_of(target).returns)


def is_random(target: Any) -> bool:
    return isinstance(target, OpOverload) and torch.Tag.nondeterministic_seeded in target.tags


@functools.lru_cache(maxsize=1024)
def is_library_call(target: Any) -> bool:
    return is_random(target) or _LIBRARY.fullmatch(op_name(target)) is not None


def has_effects(node: torch.fx.Node) -> bool:
    target = node.target
    if isinstance(target, HigherOrderOperator):  # its body may hold anything
        return True
    if not isinstance(target, OpOverload):
        return node.is_impure()
    if _HIDDEN_EFFECTS.fullmatch(op_name(target)):
        return True
    schema = schema_of(target)
    if is_random(target):
        return bool(_dropout_probability(node, schema) != 0)
    is_collective = "c10d" in target.namespace
    return schema.is_mutable or not schema.returns or is_collective or op_name(target) in _ASSERTS


def _dropout_probability(node: torch.fx.Node, schema: Any) -> Any:
    """Attention is tagged as random, but draws only for its dropout. None for other ops."""
    for position, argument in enumerate(schema.arguments):
        if argument.name == "dropout_p":
            if position < len(node.args):
                return node.args[position]
            return node.kwargs.get(argument.name, argument.default_value)
    return None
