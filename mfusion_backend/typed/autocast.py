"""Finds the ops that autocast leaves alone. A trace of only those needs no guard on autocast."""

import functools

import torch

from mfusion_backend.torch_internals import OpOverload

_QUERIES = frozenset({"__get__", "dim", "numel", "size"})
_NORMALIZATIONS = frozenset({"layer_norm", "log_softmax", "softmax"})


@functools.cache
def is_affected_by_cpu_autocast(function_name: str) -> bool:
    """`function_name` is that of a function in `torch`, or of a method of `Tensor`."""
    if function_name in _QUERIES:
        return False
    packet = getattr(torch.ops.aten, function_name, None)
    if packet is None or not hasattr(packet, "overloads"):
        return True
    overloads = [getattr(packet, name) for name in packet.overloads()]
    # Any other op may be composed of ones that autocast changes.
    is_simple = function_name in _NORMALIZATIONS or any(
        torch.Tag.pointwise in x.tags for x in overloads
    )
    return not is_simple or any(map(_has_autocast_kernel, overloads))


def _has_autocast_kernel(op: OpOverload) -> bool:
    try:
        return bool(op.has_kernel_for_dispatch_key(torch.DispatchKey.AutocastCPU))
    except RuntimeError:  # an overload that only TorchScript has
        return False
