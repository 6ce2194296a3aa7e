"""The devices that the generators target."""

import re
from dataclasses import dataclass
from typing import Literal

from mfusion_backend.errors import OptionError

DEFAULT_SOC = "Ascend910B4"

# The vector cores and the usable KiB of unified buffer in the vendor compiler's own table.
_SOCS = (
    (r"Ascend910B(3|4|4-1)|Ascend910_93(62|63|72)", 40, 192),
    (r"Ascend910B(1|2|2C)|Ascend910_93(81|82|91|92)", 48, 192),
    (r"Ascend950PR_9589", 64, 248),
    (r"Ascend950PR_9599", 72, 248),
)


@dataclass(frozen=True)
class Chip:
    backend: Literal["npu", "cuda"]  # also PyTorch's device type
    arch: str | int  # as Triton's `GPUTarget` takes it: the SoC, or the compute capability
    cores: int  # vector cores, or multiprocessors
    on_chip_bytes: int  # for one program: the unified buffer, or the registers

    @property
    def is_910(self) -> bool:
        return str(self.arch).startswith("Ascend910")


def ascend_chip(soc: str) -> Chip:
    for pattern, cores, kibibytes in _SOCS:
        if isinstance(soc, str) and re.fullmatch(pattern, soc):
            return Chip("npu", soc, cores, kibibytes << 10)
    examples = "'Ascend910B4', 'Ascend910_9391', 'Ascend950PR_9589'"
    raise OptionError(f"soc={soc!r} is not valid; use one such as {examples}")


def cuda_chip(capability: int, multiprocessors: int) -> Chip:
    return Chip("cuda", capability, multiprocessors, 256 << 10)
