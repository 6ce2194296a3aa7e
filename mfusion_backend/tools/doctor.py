"""`mfusion doctor`: runs a small kernel through each generator, and says what is missing.

The trials run in another process, so that a crash or a torch that cannot be imported is a finding.
"""

import multiprocessing
import os
import platform
import tempfile
import textwrap
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack
from importlib.metadata import distributions
from typing import Literal

from mfusion_backend.runtime.triton.distribution import describe_repair

Status = Literal["works", "lacks", "fails"]

TRIALS = (
    ("torch", "as mfusion needs it"),
    ("cpu", "on this processor"),
    ("triton", "in the interpreter"),
    ("triton", "compiled for Ascend"),
    ("triton", "on an NPU"),
    ("triton", "on a GPU"),
    ("ascendc", "on the host model"),
    ("ascendc", "compiled for Ascend"),
    ("ascendc", "on an NPU"),
)
_PACKAGES = ("mfusion-backend", "torch", "llvmlite", "triton", "triton-ascend", "torch-npu")
_QUOTED_LINES = 12  # of an error, which may hold a compiler's whole log


def run() -> int:
    """The exit status is 1 if a generator fails although it has what it needs."""
    found = [(name, x.version) for name in _PACKAGES for x in [*distributions(name=name)][:1]]
    print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    print(", ".join(f"{name} {version}" for name, version in found), end="\n\n")
    if repair := describe_repair():
        print(repair, end="\n\n")
    statuses = []
    with tempfile.TemporaryDirectory(prefix="mfusion-doctor-") as cache, ExitStack() as workers:
        worker = workers.enter_context(_new_worker())
        for generator, place in TRIALS:
            print(f"{generator:<8} {place:<20} ", end="", flush=True)
            try:
                status, notes = worker.submit(_try, generator, place, cache).result()
            except BrokenProcessPool:
                status, notes = "fails", ["its process crashed; PYTHONFAULTHANDLER=1 shows where"]
                worker = workers.enter_context(_new_worker())
            print(status, textwrap.indent("\n".join(notes), " " * 11), sep="\n" * bool(notes))
            statuses.append(status)
    return int("fails" in statuses)


def _new_worker() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _try(generator: str, place: str, cache: str) -> tuple[Status, list[str]]:
    os.environ["MFUSION_CACHE_DIR"] = cache  # a binary from earlier would hide a broken compiler
    if generator == "triton" and describe_repair():
        return "fails", ["triton-ascend needs the repair above"]
    try:
        from mfusion_backend.compatibility import find_unsupported_features
        from mfusion_backend.tools import trials
    except Exception as error:
        return "fails", [*_quote(error), _how_to_repair(error)]
    try:
        if generator == "torch":
            failures = find_unsupported_features()
            return "fails" if failures else "works", failures
        if missing := trials.missing_for(generator, place):
            return "lacks", missing
        trials.run(generator, place)
    except Exception as error:
        return "fails", _quote(error)
    return "works", []


def _quote(error: Exception) -> list[str]:
    return f"{type(error).__name__}: {error}".splitlines()[:_QUOTED_LINES]


def _how_to_repair(error: Exception) -> str:
    if describe_repair():
        return "triton-ascend needs the repair above"
    if "torch_npu" in str(error):
        return "torch-npu needs CANN: source its set_env.sh, or pip uninstall torch-npu"
    return "mfusion or a package that it needs cannot be imported: reinstall it with pip"
