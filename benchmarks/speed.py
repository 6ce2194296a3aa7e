"""The `kernels`, `awkward` and `models` suites: time per call, all contenders in this process."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from benchmarks import checking, timing
from benchmarks.awkward import awkward_workload
from benchmarks.cases import BASELINES, DTYPES, Case, Result, Settings
from benchmarks.workloads import Workload, kernel_workload, model_workload

Check = Callable[[Any, Any, torch.dtype, str], None]


def time_kernel(case: Case, settings: Settings) -> list[Result]:
    return _time_beside_a_copy(kernel_workload(case, settings), case, settings)


def time_awkward(case: Case, settings: Settings) -> list[Result]:
    return _time_beside_a_copy(awkward_workload(case, settings), case, settings)


@torch.no_grad()
def _time_beside_a_copy(workload: Workload, case: Case, settings: Settings) -> list[Result]:
    result = Result(case, "time", "s")
    calls, bytes_moved = _checked_calls(workload, result, settings, workload.check)
    calls["copy"], result.bytes_moved = timing.plain_copy(bytes_moved, settings.device), bytes_moved
    seconds, rounds = (0.1, 3) if settings.quick else (0.4, 15)
    result.values = timing.time_in_turns(calls, settings.device, seconds=seconds, min_rounds=rounds)
    return [result]


@torch.no_grad()
def time_model(case: Case, settings: Settings) -> list[Result]:
    workload = model_workload(case, settings)
    result = Result(case, "time", "s", flops=workload.flops())
    calls, _ = _checked_calls(workload, result, settings, checking.check_model)
    seconds, rounds = (1, 3) if settings.quick else (5, 7)
    result.values = timing.time_in_turns(calls, settings.device, seconds=seconds, min_rounds=rounds)
    return [result]


def _checked_calls(
    workload: Workload, result: Result, settings: Settings, check: Check
) -> tuple[dict[str, Callable[[], object]], int]:
    """A call for each contender that gives eager's results, and the bytes that one moves."""
    torch.compiler.reset()
    timing.settle_allocator()
    result.inputs = [list(x.shape) for x in workload.inputs]
    expected = workload.run_once(workload.function)
    calls: dict[str, Callable[[], object]] = {}
    for contender in (*BASELINES, settings.backend):
        try:
            function = workload.compiled(contender, result.case)
            if contender != "eager":
                check(workload.run_once(function), expected, DTYPES[result.case.dtype], contender)
            calls[contender] = functools.partial(function, *workload.inputs)
        except Exception as error:  # one broken case should not cost the rest of a long run
            result.failures[contender] = f"{type(error).__name__}: {error}"
    return calls, workload.bytes_moved(expected)
