"""A hand-written library with the ABI of a generated kernel. It reports what it was given."""

from importlib.resources import files

import torch

from mfusion_backend.ir import sizes
from mfusion_backend.ir.graph import Failure, SizeType
from mfusion_backend.schedule.plan import AscendCode, HostScalar, Launch, Plan, Slot
from tests.runtime.device_plans import dense, host_scalar

N = sizes.symbol("n", positive=False)
FIELDS = ("size", "scalar", "cores", "tilings", "workspace", "first")
TOO_LARGE = 1 << 40

_ABI = (files("mfusion_backend.ascendc_sources") / "support" / "abi.h").read_text()
_SOURCE = """
struct Tiling : MfusionTiling {
  int64_t size, scalar, cores, tilings;
};

int64_t mfusion_tiling_bytes() { return sizeof(Tiling); }

bool mfusion_tile(const int64_t* arguments, int32_t cores, MfusionTiling* tiling) {
  static int64_t tilings = 0;
  const int64_t size = arguments[0];
  const MfusionTiling header = {size / 8 * 512, size > 0};
  *static_cast<Tiling*>(tiling) = {header, size, arguments[1], cores, ++tilings};
  return size < int64_t{1} << 40;
}

void mfusion_launch(const MfusionTiling* base, void* const* buffers, void* workspace, void*) {
  const Tiling& tiling = *static_cast<const Tiling*>(base);
  for (int64_t i = 0; i < tiling.workspace_bytes; ++i) static_cast<char*>(workspace)[i] = 1;
  const int64_t first = *static_cast<int64_t*>(buffers[0]);
  const int64_t report[] = {tiling.size, tiling.scalar, tiling.cores, tiling.tilings,
                            reinterpret_cast<int64_t>(workspace), first};
  for (int i = 0; i < 6; ++i) static_cast<int64_t*>(buffers[2])[i] = report[i];
}
"""


def probe(dtype=torch.float32, key="probe"):
    buffers = ((torch.int64, 1), (dtype, 1), (torch.int64, len(FIELDS)))
    source = _ABI.replace("#pragma once", "") + _SOURCE
    failures = (Failure(IndexError, "index out of range"),)
    return AscendCode("probe", source, key, ("probe",), (N, HostScalar(1)), buffers, failures)


def plan_of(code):
    """Takes a tensor of one int64, a host scalar and a size."""
    x, out = (Slot(dense(n, dtype=torch.int64)) for n in (1, len(FIELDS)))
    scalar = host_scalar(code.buffers[1][0])
    return Plan([x, scalar, Slot(SizeType(N))], [Launch(code, (x, scalar), (out,))], [out])


def read(report):
    return dict(zip(FIELDS, report.tolist(), strict=True))
