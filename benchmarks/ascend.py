"""What the Triton generator makes of each workload for an Ascend SoC. It needs no NPU.

Launches and traffic come from the schedule; the verdict and UB use from the vendor's compiler.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch._inductor import metrics

import mfusion_backend
from benchmarks.cases import Case, Settings
from benchmarks.tables import tabulate
from benchmarks.workloads import Workload, kernel_workload
from mfusion_backend.runtime.triton.errors import require_triton


@dataclass(frozen=True)
class Row:
    case: str
    launches: int
    inductor_loop_nests: int
    traffic_over_minimum: float
    most_ub_kib: float
    busiest_core: float  # over an equal share, in the launch that moves the most
    notes: str


def inductor_loop_nests(workload: Workload, case: Case) -> int:
    metrics.reset()
    workload.run_once(workload.compiled("inductor", case))
    return metrics.generated_kernel_count


def on_meta(workload: Workload) -> Workload:
    inputs = (
        torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
        for x in workload.inputs
    )
    return replace(workload, inputs=tuple(inputs))


@torch.no_grad()
def measure(case: Case, soc: str) -> Row:
    workload = kernel_workload(case, Settings("mfusion"))
    shapes = on_meta(workload)
    options = {"kernel_generator": "triton", "soc": soc}
    report = mfusion_backend.explain(shapes.function, *shapes.inputs, options=options)
    kernels = report.kernels
    verdicts = [kernel.verdict for kernel in kernels if kernel.verdict]
    notes = [f"{fallback.op} falls back" for fallback in report.fallbacks]
    notes += ["rejected"] * any(not verdict.accepted for verdict in verdicts)
    notes += ["scalar loops"] * any(verdict.scalar_loops for verdict in verdicts)
    least = shapes.bytes_moved(shapes.function(*shapes.inputs)) + shapes.reread_bytes
    return Row(
        str(case),
        len(kernels),
        inductor_loop_nests(workload, case),
        round(sum(kernel.bytes_moved for kernel in kernels) / least, 3),
        round(max(verdict.ub_bytes or 0 for verdict in verdicts) / 1024, 1),
        round(max(kernels, key=lambda kernel: kernel.bytes_moved).balance, 2),
        ", ".join(notes),
    )


def main(argv: Sequence[str] | None = None) -> None:
    require_triton("npu")
    tabulate("ascend", __doc__, measure, argv)


if __name__ == "__main__":
    main()
