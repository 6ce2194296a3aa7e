"""The life of worker processes, steered by the top level of the modules that they load."""

import os
import select
import signal
import tempfile

import pytest
import torch

from mfusion_backend.codegen.chips import ascend_chip
from mfusion_backend.runtime.triton import workers
from mfusion_backend.runtime.triton.errors import WorkerError
from mfusion_backend.runtime.triton.offline import check
from tests.runtime.triton.programs import needs_ascend, needs_triton, program, run

pytestmark = needs_triton


def worker_id(prelude=""):
    body = "tl.store(out, PID)"
    return run(
        body, torch.tensor(0), prelude=f"import os, sys\nPID = os.getpid()\n{prelude}"
    ).item()


def test_a_worker_is_reused_and_does_without_torch():
    assert worker_id() == worker_id("assert 'torch' not in sys.modules") != os.getpid()


def test_a_crash_is_explained_and_the_next_call_works():
    with pytest.raises(WorkerError, match=r"(?s)died \(Abort.*last words"):
        worker_id("print('last words', flush=True)\nos.abort()")
    assert worker_id()


def test_ctrl_c_ends_the_busy_worker():
    busy = worker_id()
    with pytest.raises(KeyboardInterrupt):
        worker_id(f"import signal\nos.kill({os.getpid()}, signal.SIGINT)\nsignal.pause()")
    with pytest.raises(ProcessLookupError):
        os.kill(busy, 0)
    assert worker_id() != busy


def test_a_fork_has_workers_of_its_own():
    before = worker_id()
    if (child := os.fork()) == 0:
        status = 1
        try:
            status = int(worker_id() == before)
            workers.stop_workers()
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert worker_id() == before


def test_a_busy_worker_ends_with_a_killed_parent(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    prelude = f"import os, signal\nheld = open({str(pipe)!r}, 'w')\n"
    prelude += "os.kill(os.getppid(), signal.SIGKILL)\nsignal.pause()"
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    if (parent := os.fork()) == 0:
        try:
            tempfile.tempdir = str(tmp_path)
            worker_id(prelude)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(parent, 0)[1]) == -signal.SIGKILL
    assert select.select([reader], [], [], 60)[0]  # the pipe closes when the worker is gone
    os.close(reader)
    assert not list(tmp_path.glob("mfusion-*"))


@needs_ascend
def test_a_compile_that_hangs_is_ended_with_the_compiler_that_it_started(tmp_path, monkeypatch):
    chip, fill = ascend_chip("Ascend910B4"), ("tl.store(out + i, 1.0)", {"out": "*fp32"})
    assert check(program(*fill), chip).accepted  # a worker is ready
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    prelude = (
        f"import subprocess\nsubprocess.run(['sleep', '600'], stdout=open({str(pipe)!r}, 'w'))"
    )
    with monkeypatch.context() as patch, pytest.raises(WorkerError, match="no answer in 1 s"):
        patch.setattr(workers, "_MOST_COMPILE_SECONDS", 1)
        check(program(*fill, prelude=prelude), chip, uses_cache=True)
    assert select.select([reader], [], [], 60)[0]  # the pipe closes when both are gone
    os.close(reader)
    assert check(program(*fill), chip).accepted


@needs_ascend
def test_a_check_leaves_no_files(tmp_path, monkeypatch):
    workers.stop_workers()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    for name in ("HOME", "TRITON_HOME", "TRITON_CACHE_DIR", "TRITON_DUMP_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    fill = program("tl.store(out + i, 1.0)", {"out": "*fp32"})
    assert check(fill, ascend_chip("Ascend910B4")).accepted
    workers.stop_workers()
    assert not list(tmp_path.iterdir())
