"""Runs the scenarios in two gloo processes on loopback, which share one kernel cache."""

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch.distributed as dist

SCENARIOS = Path(__file__).with_name("scenarios.py")


@pytest.mark.skipif(not dist.is_available(), reason="PyTorch was built without torch.distributed")
@pytest.mark.parametrize(
    "chosen", ["not exhaustive", pytest.param("exhaustive", marks=pytest.mark.exhaustive)]
)
def test_scenarios(chosen, tmp_path):
    command = [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", "--noconftest"]
    shared = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "MFUSION_CACHE_DIR": str(tmp_path / "cache"),
        "OMP_NUM_THREADS": "1",
        "STORE": str(tmp_path / "store"),
    }
    logs, ranks = [tmp_path / f"rank{rank}.log" for rank in range(2)], []
    with ExitStack() as stack:
        for rank, log in enumerate(logs):
            process = subprocess.Popen(
                [*command, "-m", chosen, SCENARIOS],
                env=shared | {"RANK": str(rank)},
                stdout=stack.enter_context(log.open("w")),
                stderr=subprocess.STDOUT,
            )
            ranks.append(stack.enter_context(process))
            stack.callback(process.kill)
        statuses = [process.wait() for process in ranks]
    assert statuses == [0, 0], "\n".join(log.read_text() for log in logs)
    assert any(path.is_file() for path in (tmp_path / "cache").rglob("*"))
