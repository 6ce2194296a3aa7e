"""What the Ascend C kernels of each workload do, by the counters of the host model.

Results are checked against eager first. Where there is an NPU, the kernels are also timed on it.
"""

import functools
import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from benchmarks import timing
from benchmarks.cases import DTYPES, Case, Settings
from benchmarks.tables import tabulate
from benchmarks.workloads import Workload, kernel_workload
from mfusion_backend.codegen.chips import ascend_chip
from mfusion_backend.options import Options
from mfusion_backend.runtime.ascendc import model
from mfusion_backend.tools.explain import Recorder


@dataclass(frozen=True)
class Row:
    case: str
    launches: int
    traffic_over_minimum: float
    double_buffered: float  # the share of the traffic
    busiest_core: float  # its traffic over an equal share, in the launch that moves the most
    most_ub_kib: float
    repeats_per_kib: float  # of vector instructions, for each KiB of the least traffic
    scalar_reads: int
    npu_microseconds: float | None
    notes: str


def run_checked(workload: Workload, case: Case, recorder: Recorder) -> functools.partial[object]:
    torch.compiler.reset()
    compiled = torch.compile(workload.function, backend=recorder)
    found, expected = map(workload.run_once, (compiled, workload.function))
    workload.check(found, expected, DTYPES[case.dtype], "mfusion")
    return functools.partial(compiled, *workload.inputs)


def time_on_npu(case: Case) -> float | None:
    if not (importlib.util.find_spec("torch_npu") and importlib.import_module("torch_npu")):
        return None
    workload = kernel_workload(case, Settings("mfusion", device="npu"))
    call = run_checked(workload, case, Recorder(Options("ascendc")))
    seconds = timing.time_in_turns({"": call}, "npu", seconds=0.4, min_rounds=5)[""]
    return round(1e6 * seconds, 1)


@torch.no_grad()
def measure(case: Case, soc: str) -> Row:
    workload, recorder = (
        kernel_workload(case, Settings("mfusion")),
        Recorder(Options("ascendc", soc)),
    )
    with model.counting() as launches:
        run_checked(workload, case, recorder)
    least = workload.bytes_moved(workload.run_once(workload.function)) + workload.reread_bytes
    moved = sum(launch.bytes_moved for launch in launches)
    largest = max(launches, key=lambda launch: launch.bytes_moved)
    share = largest.bytes_moved / ascend_chip(soc).cores
    return Row(
        str(case),
        len(launches),
        round(moved / least, 3),
        round(sum(launch.double_buffered_bytes for launch in launches) / moved, 3),
        round(max(core.bytes_moved for core in largest.cores) / share, 2),
        round(max(launch.peak_ub_bytes for launch in launches) / 1024, 1),
        round(sum(launch.vector_repeats for launch in launches) / least * 1024, 1),
        sum(launch.scalar_ub_accesses + launch.scalar_gm_accesses for launch in launches),
        time_on_npu(case),
        ", ".join(f"{fallback.op} falls back" for fallback in recorder.report.fallbacks),
    )


def main(argv: Sequence[str] | None = None) -> None:
    tabulate("ascendc", __doc__, measure, argv)


if __name__ == "__main__":
    main()
