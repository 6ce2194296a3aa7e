"""Where a test's kernels run. The `machine` fixture repeats a test on each that is present."""

import importlib
import importlib.util
from dataclasses import dataclass, field

import pytest
import torch

from mfusion_backend.runtime.triton.errors import has_triton


@dataclass
class Machine:
    name: str = "cpu"
    options: dict = field(default_factory=dict)

    @property
    def is_device(self):
        return self.name in ("cuda", "npu", "npu_ascendc")


current = Machine()
TRITON_MACHINES = [
    "interpreter",
    pytest.param("cuda", marks=pytest.mark.cuda),
    pytest.param("npu", marks=pytest.mark.npu),
]
MACHINES = [
    "cpu",
    "host_model",
    *TRITON_MACHINES,
    pytest.param("npu_ascendc", marks=pytest.mark.npu),
]
NAMES = [name if isinstance(name, str) else name.values[0] for name in MACHINES]
GENERATORS = dict.fromkeys(("interpreter", "npu"), "triton")
GENERATORS |= dict.fromkeys(("host_model", "npu_ascendc"), "ascendc")


def require_device(name):
    if name == "npu" and importlib.util.find_spec("torch_npu"):
        importlib.import_module("torch_npu")
    backend = getattr(torch, name, None)
    if backend is None or not backend.is_available():
        pytest.skip(f"needs a {name} device")
    return torch.device(name, 0)


def enter(name):
    """Yields the machine, with its device as the default for new tensors."""
    if name == "interpreter" and not has_triton("npu"):
        pytest.skip("needs triton-ascend")
    current.name, current.options = name, {"kernel_generator": GENERATORS.get(name, "auto")}
    try:
        if current.is_device:
            torch.set_default_device(require_device(name.removesuffix("_ascendc")))
            torch.backends.cudnn.conv.fp32_precision = "ieee"  # or eager is the inexact one
        yield current
    finally:
        torch.set_default_device(None)
        current.name, current.options = "cpu", {}
