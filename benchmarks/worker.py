"""Takes one measurement that needs a process of its own, and prints it as a line of JSON."""

import ctypes
import gc
import json
import re
import sys
import time
from pathlib import Path

import torch

from benchmarks.cases import DTYPES, Case, Settings
from benchmarks.checking import check_model
from benchmarks.training import training_of
from benchmarks.workloads import model_workload

_STEADY_CALLS = 5
_STEADY_STEPS = 2


def time_first_call(contender: str, case: Case, settings: Settings) -> dict[str, float]:
    workload = model_workload(case, settings)
    expected = workload.function(*workload.inputs)
    # This pays for imports, for probing the instruction set and for precompiled headers.
    torch.compile(lambda x: (x + 1).sin(), backend=contender)(torch.ones(64))
    start = time.perf_counter()
    found = workload.compiled(contender, case)(*workload.inputs)
    seconds = time.perf_counter() - start
    check_model(found, expected, DTYPES[case.dtype], contender)
    return {"seconds": seconds}


def measure_peaks(contender: str, case: Case, settings: Settings) -> dict[str, float]:
    workload = model_workload(case, settings)
    function = workload.compiled(contender, case)
    function(*workload.inputs)
    until_compiled = _peak_bytes()
    _reset_peak()
    for _ in range(_STEADY_CALLS):
        function(*workload.inputs)
    steady = _peak_bytes()
    # Checked last, since eager's temporaries would count towards the peak.
    found, expected = function(*workload.inputs), workload.function(*workload.inputs)
    check_model(found, expected, DTYPES[case.dtype], contender)
    return {"steady": steady, "process": max(until_compiled, steady)}


def measure_step(contender: str, case: Case, settings: Settings) -> dict[str, float]:
    """On a device, what its allocator hands out."""
    step = training_of(case, settings).step(contender)
    step()
    on_cpu = settings.device == "cpu"
    (_reset_peak if on_cpu else torch.accelerator.reset_peak_memory_stats)()
    for _ in range(_STEADY_STEPS):
        step()
    return {"steady": _peak_bytes() if on_cpu else torch.accelerator.max_memory_allocated()}


def _peak_bytes() -> int:
    # Unlike getrusage, this does not start from the peak of the parent process.
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024


def _reset_peak() -> None:
    gc.collect()
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)  # what the compile freed is not memory that the calls need
    Path("/proc/self/clear_refs").write_text("5")


def main(request: str) -> None:
    task, contender, case, fields = json.loads(request)
    settings = Settings(**fields)
    if settings.threads:
        torch.set_num_threads(settings.threads)
    measure = {"compile": time_first_call, "memory": measure_peaks, "step": measure_step}[task]
    with torch.set_grad_enabled(task == "step"):
        print(json.dumps(measure(contender, Case(**case), settings)))


if __name__ == "__main__":
    main(sys.argv[1])
