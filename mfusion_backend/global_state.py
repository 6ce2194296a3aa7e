"""The process-wide settings that compiling an ATen graph depends on.

The compiler reads them through `get_global_state` alone, which a test enforces. So the cache's key,
which holds the whole of it, cannot miss one.
"""

import sys
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class GlobalState:
    default_dtype: torch.dtype
    thread_count: int
    allows_tf32_matmul: bool
    uses_onednn: bool
    # These two change the results of the ops that constant folding evaluates.
    flushes_denormals: bool
    cpu_autocast_dtype: torch.dtype | None


def get_global_state() -> GlobalState:
    has_autocast = torch.is_autocast_enabled("cpu")
    return GlobalState(
        default_dtype=torch.get_default_dtype(),
        thread_count=torch.get_num_threads(),
        allows_tf32_matmul=torch.backends.cuda.matmul.fp32_precision == "tf32",
        uses_onednn=bool(torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled),
        flushes_denormals=sys.float_info.min / 2 == 0,
        cpu_autocast_dtype=torch.get_autocast_dtype("cpu") if has_autocast else None,
    )
