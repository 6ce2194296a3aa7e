"""What is measured, and what comes out."""

from dataclasses import dataclass, field

import torch

SIZES = ("small", "medium", "large")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
BASELINES = ("eager", "inductor")
OWN_DRAWS = "inductor, own draws"  # as by default; in training, "inductor" draws eager's numbers


@dataclass(frozen=True)
class Case:
    name: str
    size: str
    dtype: str
    shapes: str  # "static" or "dynamic"

    def __str__(self) -> str:
        return f"{self.name} {self.size} {self.dtype} {self.shapes}"


@dataclass(frozen=True)
class Settings:
    backend: str  # the one that is compared with the baselines
    quick: bool = False
    seed: int | None = None  # jitters the shapes
    pretrained: bool = False
    tiny: bool = False
    threads: int | None = None
    device: str = "cpu"
    freeze: bool = False  # for Inductor too
    no_dropout: bool = False
    peak_gflops: float | None = None  # of all threads in fp32


@dataclass
class Result:
    case: Case
    metric: str  # lower is better for every metric
    unit: str  # "s", "bytes" or "relative"
    values: dict[str, float] = field(default_factory=dict)  # by contender
    failures: dict[str, str] = field(default_factory=dict)
    inputs: list[list[int]] = field(default_factory=list)  # their shapes
    bytes_moved: int | None = None
    flops: int | None = None  # in matmul, convolution and attention

    def gain(self, backend: str, over: str) -> float | None:
        """How many times better `backend` is than the contender `over`."""
        if not (self.values.get(backend) and self.values.get(over)):
            return None
        return self.values[over] / self.values[backend]
