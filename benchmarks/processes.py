"""Compile time and peak memory: each measurement runs `worker.py` in a fresh process."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

from benchmarks.cases import BASELINES, Case, Result, Settings

_CACHE_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "MFUSION_CACHE_DIR")


def time_compile(case: Case, settings: Settings) -> list[Result]:
    """The first call of a model: with empty caches, and again with what that left in them."""
    results = [Result(case, "cold compile", "s"), Result(case, "warm compile", "s")]
    for contender in ("inductor", settings.backend):
        with tempfile.TemporaryDirectory(prefix="mfusion-benchmark-") as folder:
            caches = {name: str(Path(folder, name.lower())) for name in _CACHE_VARIABLES}
            for result in results:
                _measure("compile", contender, settings, {"seconds": result}, caches)
    return results


def measure_memory(case: Case, settings: Settings) -> list[Result]:
    results = {
        "steady": Result(case, "peak RSS of calls", "bytes"),
        "process": Result(case, "peak RSS of process", "bytes"),
    }
    for contender in (*BASELINES, settings.backend):
        # Only the last run counts. The one before fills the caches, so that all are equally warm.
        for _ in range(1 if contender == "eager" else 2):
            _measure("memory", contender, settings, results, {})
    return list(results.values())


def measure_step_memory(case: Case, settings: Settings) -> list[Result]:
    """For a case whose step has been checked and timed, which also filled the caches."""
    result = Result(case, "peak memory of a step", "bytes")
    for contender in (*BASELINES, settings.backend):
        _measure("step", contender, settings, {"steady": result}, {})
    return [result]


def _measure(
    task: str,
    contender: str,
    settings: Settings,
    results: dict[str, Result],
    environment: dict[str, str],
) -> None:
    """Puts each figure that the worker prints into the result of that name."""
    case = next(iter(results.values())).case
    request = json.dumps([task, contender, asdict(case), asdict(settings)])
    worker = subprocess.run(
        [sys.executable, "-m", "benchmarks.worker", request],
        cwd=Path(__file__).parent.parent,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    for name, result in results.items():
        if worker.returncode == 0:
            result.values[contender] = json.loads(worker.stdout.splitlines()[-1])[name]
        else:
            result.failures[contender] = f"exit status {worker.returncode}\n{worker.stderr[-2000:]}"
