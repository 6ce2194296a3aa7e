"""Times each kernel by itself, on the inputs that it gets in the real call."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from mfusion_backend.ir.graph import SizeType
from mfusion_backend.ir.sizes import Bindings
from mfusion_backend.probes import Site
from mfusion_backend.schedule.plan import Plan, Slot

_SAMPLES = 7
_SAMPLE_SECONDS = 500e-6  # a shorter kernel is repeated within a sample
_MOST_REPEATS = 100
_BUDGET_SECONDS = 0.05  # for one kernel, after which no further sample starts


class Timer:
    """A probe."""

    def __init__(self) -> None:
        self.seconds: dict[int, float] = {}  # by the id of each `Site.work`

    def __call__(self, site: Site, bindings: Bindings, inputs: Sequence[Tensor]) -> None:
        if id(site.work) in self.seconds:
            return
        run = site.link(_alone(site, bindings))
        inputs = inputs[: len(site.launch.inputs)]
        updated = {source for _, source in site.launch.in_place}
        synchronize = torch.get_device_module(site.device).synchronize

        def sample(repeats: int) -> float:
            tensors = [_twin(x) if n in updated else x for n, x in enumerate(inputs)]
            arguments = *bindings.values(), *tensors
            synchronize(site.device)
            start = time.perf_counter()
            for _ in range(repeats):
                run(*arguments)
            synchronize(site.device)
            return (time.perf_counter() - start) / repeats

        deadline = time.perf_counter() + _BUDGET_SECONDS
        warm_up = sample(1)
        # A repeated update would work on values that the program never has.
        repeats = 1 if updated else min(int(_SAMPLE_SECONDS / warm_up) + 1, _MOST_REPEATS)
        samples = [sample(repeats)]
        while len(samples) < _SAMPLES and time.perf_counter() < deadline:
            samples.append(sample(repeats))
        self.seconds[id(site.work)] = statistics.median(samples)


def _twin(x: Tensor) -> Tensor:
    return x.new_empty_strided(x.shape, x.stride()).copy_(x)


def _alone(site: Site, bindings: Bindings) -> Plan:
    """It returns nothing, so that its outputs lie in reused memory."""
    inputs = tuple(Slot(x.type) for x in site.launch.inputs)
    outputs = tuple(Slot(x.type) for x in site.launch.outputs)
    launch = replace(site.launch, inputs=inputs, outputs=outputs)
    symbols = (Slot(SizeType(symbol)) for symbol in bindings)
    return Plan([*symbols, *inputs], [launch], [], hints=bindings)
