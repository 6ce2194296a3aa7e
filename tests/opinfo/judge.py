"""Compiles a batch of samples as one graph, and gives a verdict on each."""

import functools
import warnings
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import torch

from mfusion_backend.backend import Compiler
from mfusion_backend.errors import GeneratorWarning
from mfusion_backend.options import Options
from tests.opinfo.outcomes import difference, outcomes_of
from tests.opinfo.programs import as_function, run_without_dynamo, sample_at
from tests.opinfo.samples import OPS, arguments, samples_of

PASSES = ("generated", "no kernel", "library", "fallback", "graph break")
EXCUSES = ("eager fails", "aot_eager fails")
FAULTS = ("wrong", "error", "crash")

_UNINITIALIZED = ("empty", "new_empty", "resize_")  # their results' values are unspecified


@dataclass(frozen=True)
class Verdict:
    op: str
    mode: str
    number: int
    kind: str
    detail: str = ""


class Trial:
    def __init__(self, batch):
        self.batch = batch
        self.samples = [samples_of(batch.op, batch.mode)[number] for number in batch.numbers]
        self.function = as_function(OPS[batch.op].op, len(self.samples))
        self.calls = defaultdict(set)  # for each sample: an op's name, and whether it fell back
        self.launches = set()  # the samples that have ops in kernels

    def run(self, function, *, widened=False):
        calls = [arguments(sample, widened=widened) for sample in self.samples]
        is_backward = self.batch.mode == "gradients"
        return outcomes_of(function, calls, self.samples, is_backward=is_backward)

    @functools.cached_property
    def eager(self):
        return self.run(self.function)

    @functools.cached_property
    def exact(self):
        try:
            return self.run(self.function, widened=True)
        except Exception:  # a few samples have no fp64 form
            singles = self.batch.singles() if len(self.samples) > 1 else ()
            return [Trial(single).exact[0] for single in singles] or [None]

    def compile(self, backend, *, fullgraph=False):
        torch.compiler.reset()
        return torch.compile(self.function, backend=backend, fullgraph=fullgraph, dynamic=False)

    def graph(self, backend):
        structures = [outcome.structure for outcome in self.eager]
        return functools.partial(run_without_dynamo, backend, OPS[self.batch.op].op, structures)

    def differences(self, compiled):
        has_values = not self.batch.op.startswith(_UNINITIALIZED)
        return [
            difference(got, self.eager[n], lambda n=n: self.exact[n], has_values=has_values)
            for n, got in enumerate(self.run(compiled))
        ]

    def observe(self, compiled):
        for op in compiled.graph.ops:
            if op.name == "call":
                for n in self._owners(op):
                    self.calls[n].add((op.origin.aten, bool(op.attrs.get("reason"))))
        for group, _, _ in compiled.launches:
            self.launches.update(n for op in group.ops for n in self._owners(op))

    def _owners(self, op):
        n = sample_at(op.origin.location)
        return range(len(self.samples)) if n is None else [n]

    def verdict(self, n, kind, detail=""):
        return Verdict(self.batch.op, self.batch.mode, self.batch.numbers[n], kind, detail[:300])

    def passed(self, n):
        if fallbacks := sorted(name for name, is_fallback in self.calls[n] if is_fallback):
            return self.verdict(n, "fallback", " ".join(fallbacks))
        if self.calls[n]:
            return self.verdict(n, "library", " ".join(sorted(name for name, _ in self.calls[n])))
        return self.verdict(n, "generated" if n in self.launches else "no kernel")


@contextmanager
def judging():
    # OpInfo reseeds before each random op, which would break the graph. Here a batch is seeded.
    unseeded = mock.patch(
        "torch.testing._internal.common_methods_invocations.wrapper_set_seed", _without_seeding
    )
    with unseeded, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", GeneratorWarning)
        yield


def _without_seeding(op, *args, **kwargs):
    return op(*args, **kwargs)


@judging()
def judge(batch, generator="cpu", uses_dynamo=True):
    """A sample that does not pass beside the others is judged alone, and always with Dynamo."""
    trial, options = Trial(batch), Options(kernel_generator=generator)
    compiler = Compiler(options, trial.observe)
    try:
        trial.eager  # noqa: B018
        function = trial.compile(compiler, fullgraph=True) if uses_dynamo else trial.graph(compiler)
        differences = trial.differences(function)
    except Exception:
        return [_judge_alone(Trial(single), options) for single in batch.singles()]
    return [
        _judge_alone(Trial(single), options, differs) if differs else trial.passed(n)
        for n, (single, differs) in enumerate(zip(batch.singles(), differences, strict=True))
    ]


def _judge_alone(trial, options, in_batch=None):
    """`in_batch` is how the sample differed from eager beside others."""
    try:
        trial.eager  # noqa: B018
    except Exception as error:
        return trial.verdict(0, "eager fails", _describe(error))
    compiler, is_whole = Compiler(options, trial.observe), False

    def backend(module, inputs):
        nonlocal is_whole
        is_whole = is_whole or _is_whole(module)
        return compiler(module, inputs)

    kind, detail = _attempt(trial, backend)
    if detail is None and in_batch is not None:
        kind, detail = "wrong", f"beside other samples, {in_batch}"
    if detail is None:
        return trial.passed(0) if is_whole else trial.verdict(0, "graph break")
    return blame(trial, kind, detail)


def _is_whole(module):
    """Whether a graph of Dynamo's is all of the function."""
    ending = module.compile_subgraph_reason
    return not ending.graph_break and ending.user_stack[0].name == "run"


@judging()
def blame(trial, kind, detail):
    _, excuse = _attempt(trial, "aot_eager")
    return trial.verdict(0, "aot_eager fails", excuse) if excuse else trial.verdict(0, kind, detail)


def _attempt(trial, backend):
    try:
        return "wrong", trial.differences(trial.compile(backend))[0]
    except Exception as error:
        return "error", _describe(error)


def _describe(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())}"
