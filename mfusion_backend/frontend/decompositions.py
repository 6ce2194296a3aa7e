"""The rare ops that PyTorch decomposes for us. Tracing a decomposition is slow, and it rounds after
each step, so an op that models often use has a lowering instead.

None of these draws random numbers, multiplies matrices or adds a guard.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from mfusion_backend.torch_internals import get_decompositions

_NAMES = (
    *("binary_cross_entropy_backward", "soft_margin_loss"),
    *("soft_margin_loss_backward", "huber_loss_backward", "smooth_l1_loss_backward"),
    *("logit_backward", "glu_backward", "_prelu_kernel_backward", "log_sigmoid_backward"),
    *("heaviside", "sinc", "special_entr", "special_xlog1py", "logaddexp2", "nansum"),
    *("diag_embed", "diagonal_backward", "trace", "rot90", "linalg_cross", "count_nonzero"),
    *("addr", "block_diag", "renorm", "_weight_norm_interface"),
    *("_unsafe_masked_index", "_unsafe_masked_index_put_accumulate"),
)


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    return dict(get_decompositions([getattr(torch.ops.aten, name) for name in _NAMES]))
