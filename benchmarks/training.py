"""The `training` suite: a model's forward and backward step, and an optimizer's step."""

import copy
import functools
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import processes, timing
from benchmarks.cases import DTYPES, OWN_DRAWS, Case, Result, Settings
from benchmarks.checking import Mismatch, gradient_error
from benchmarks.workloads import scale_of, with_own_code

TEXT_SHAPES = {"small": (1, 32), "medium": (4, 128), "large": (8, 256)}  # batch and length
IMAGE_BATCHES = {"small": 2, "medium": 8, "large": 32}
OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adamw": functools.partial(torch.optim.AdamW, lr=1e-3),
    "sgd": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=1e-4),
}
OPTIMIZED_MODEL = "resnet50"  # 161 parameters
_TOLERANCE = 1e-4
_ERROR_ALLOWANCE = 4  # times eager's own error

Step = Callable[[], list[Tensor]]  # returns what is compared


def case_names() -> list[str]:
    from benchmarks.models import MODELS  # importing transformers takes seconds

    return [*(name for name, model in MODELS.items() if model.reads != "one token"), *OPTIMIZERS]


def _compiled(function: Callable[..., Any], contender: str, case: Case) -> Callable[..., Any]:
    if contender == "eager":
        return function
    # With this, Inductor draws eager's numbers, as mfusion does.
    options: Any = {"fallback_random": True} if contender == "inductor" else None
    backend = "inductor" if contender == OWN_DRAWS else contender
    dynamic = case.shapes == "dynamic"
    return torch.compile(with_own_code(function), backend=backend, dynamic=dynamic, options=options)


@dataclass
class ModelTraining:
    case: Case
    module: Any
    inputs: dict[str, Any]

    def loss(self) -> Callable[[], Tensor]:
        module, inputs = self.module, dict(self.inputs)
        target = inputs.pop("target", None)

        def compute() -> Tensor:
            first = module(**inputs)[0]
            return first if target is None else F.mse_loss(first, target)

        return compute

    def step(self, contender: str) -> Step:
        """Each step makes its gradients anew, as after `zero_grad()`, and leaves none behind."""
        loss, parameters = _compiled(self.loss(), contender, self.case), [*self.module.parameters()]

        def run() -> list[Tensor]:
            loss().backward()
            gradients = [x.grad for x in parameters if x.grad is not None]
            self.module.zero_grad()
            return gradients

        return run

    def in_fp64(self) -> "ModelTraining":
        inputs = {
            name: x.double() if isinstance(x, Tensor) and x.is_floating_point() else x
            for name, x in self.inputs.items()
        }
        return ModelTraining(self.case, copy.deepcopy(self.module).double(), inputs)


@dataclass
class OptimizerTraining:
    case: Case
    parameters: list[Tensor]

    def step(self, contender: str) -> Step:
        """Each contender has its own parameters and state."""
        parameters = [nn.Parameter(x.detach().clone()) for x in self.parameters]
        for x in parameters:
            x.grad = torch.arange(x.numel(), device=x.device).cos().view(x.shape).to(x.dtype)
        optimizer = OPTIMIZERS[self.case.name](parameters, foreach=True)
        optimizer.step()  # makes the state

        def update() -> None:
            optimizer.step()

        compiled = _compiled(update, contender, self.case)

        def run() -> list[Tensor]:
            compiled()
            return parameters

        return run

    def in_fp64(self) -> "OptimizerTraining":
        return OptimizerTraining(self.case, [x.double() for x in self.parameters])


Training = ModelTraining | OptimizerTraining


def training_of(case: Case, settings: Settings) -> Training:
    from benchmarks.models import MODELS

    model = MODELS[OPTIMIZED_MODEL if case.name in OPTIMIZERS else case.name]
    module = model.build(
        tiny=settings.tiny,
        pretrained=settings.pretrained,
        dtype=DTYPES[case.dtype],
        dropout=not settings.no_dropout,
    )
    module = module.to(settings.device).train()
    if case.name in OPTIMIZERS:
        return OptimizerTraining(case, list(module.parameters()))
    (batch, length), scale = TEXT_SHAPES[case.size], scale_of(case, settings)
    if model.reads == "images":
        batch = max(round(IMAGE_BATCHES[case.size] * scale), 2)
    length = min(round(length * scale), getattr(module.config, "max_position_embeddings", 512))
    inputs = model.labelled_inputs(module, batch=batch, length=length)
    moved = {k: x.to(settings.device) if isinstance(x, Tensor) else x for k, x in inputs.items()}
    return ModelTraining(case, module, moved)


def _seeded(step: Step) -> tuple[list[Tensor], Tensor]:
    """A step's results, and the next numbers that the generator gives."""
    torch.manual_seed(0)
    results = step()
    return results, torch.rand(4, device=results[0].device)


class StepCheck:
    """Raises `Mismatch` unless a step's results are as good as eager's."""

    def __init__(self, training: Training) -> None:
        self._training = training
        self.eager = training.step("eager")
        self._expected, next_draw = _seeded(self.eager)
        torch.manual_seed(0)
        self.has_dropout = not torch.equal(next_draw, torch.rand_like(next_draw))

    @functools.cached_property
    def _exact(self) -> list[Tensor]:
        return _seeded(self._training.in_fp64().step("eager"))[0]

    def __call__(self, step: Step, contender: str) -> None:
        found, _ = _seeded(step)
        error = gradient_error(found, self._expected)
        # With other masks, gradients can only be seen to be finite.
        if error <= _TOLERANCE or (contender == OWN_DRAWS and math.isfinite(error)):
            return
        # A deep model amplifies the last bit of every sum, in eager too.
        own, eagers = (gradient_error(x, self._exact) for x in (found, self._expected))
        if not own <= _ERROR_ALLOWANCE * eagers:
            raise Mismatch(f"off by {own:.2g} from fp64, where eager is off by {eagers:.2g}")


def _checked_steps(training: Training, result: Result, backend: str) -> dict[str, Step]:
    check = StepCheck(training)
    steps = {"eager": check.eager}
    for contender in ("inductor", *[OWN_DRAWS] * check.has_dropout, backend):
        try:
            step = training.step(contender)
            check(step, contender)
            steps[contender] = step
        except Exception as error:  # one broken case should not cost the rest of a long run
            result.failures[contender] = f"{type(error).__name__}: {error}"
    return steps


def time_step(case: Case, settings: Settings) -> list[Result]:
    torch.compiler.reset()
    timing.settle_allocator()
    result = Result(case, "optimizer step" if case.name in OPTIMIZERS else "training step", "s")
    steps = _checked_steps(training_of(case, settings), result, settings.backend)
    seconds, rounds = (1, 3) if settings.quick else (5, 5)
    result.values = timing.time_in_turns(steps, settings.device, seconds=seconds, min_rounds=rounds)
    return [result]


def measure_step(case: Case, settings: Settings) -> list[Result]:
    """The time, and then the peak memory, which is read from Linux's /proc on a CPU."""
    results = time_step(case, settings)
    has_peak = sys.platform == "linux" or settings.device != "cpu"
    if has_peak and not settings.quick and case.name not in OPTIMIZERS:
        results += processes.measure_step_memory(case, settings)
    return results
