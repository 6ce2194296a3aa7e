"""Times the launcher's own work for each NPU launch, on the tests' recording runtime.

That runtime queues a task and runs nothing, so this says nothing of torch_npu, CANN or a device.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SHORT, LONG = 100, 1100  # launches in a plan; the difference leaves out a call's fixed cost
_CALLS = 30


def seconds_for(launches: int) -> float:
    import torch
    import torch_npu

    from tests.runtime.device_plans import add, chain
    from tests.runtime.npu.scenarios import FIRST, linked

    runner = linked(chain(add(64), 64, launches), kernel="idle")
    inputs = [torch.ones(64).to(FIRST) for _ in range(2)]
    samples = []
    for _ in range(_CALLS):
        start = time.perf_counter()
        runner(*inputs)
        samples.append(time.perf_counter() - start)
        torch_npu.launches()
    return statistics.median(samples)


def main() -> int:
    if "--recording" in sys.argv:
        each = (seconds_for(LONG) - seconds_for(SHORT)) / (LONG - SHORT)
        print(f"{each * 1e6:.2f} us a launch")
        return 0
    from tests.runtime.npu.test_recorded_npu import recording_environment

    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "benchmarks.npu_launch", "--recording"]
        return subprocess.run(command, env=recording_environment(Path(folder))).returncode


if __name__ == "__main__":
    sys.exit(main())
