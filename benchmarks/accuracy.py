"""The `errors` suite: how far a model's output is from that of the same weights in fp64."""

import torch

from benchmarks.cases import Case, Result, Settings
from benchmarks.checking import overall_error
from benchmarks.workloads import model_workload


@torch.no_grad()
def measure_errors(case: Case, settings: Settings) -> list[Result]:
    torch.compiler.reset()
    reference = model_workload(case, settings, in_fp64=True)
    exact = reference.run_once(reference.function)[0]
    workload, result = model_workload(case, settings), Result(case, "error", "relative")
    for contender in ("eager", settings.backend):
        found = workload.run_once(workload.compiled(contender, case))[0]
        result.values[contender] = overall_error(found, exact)
    return [result]
