"""Long-lived processes that use Triton on behalf of this one.

The interpreter must be chosen before Triton is imported, and an Ascend compile changes Triton for
good, so each kind of work has processes of its own. They run `worker/main.py`.
"""

import atexit
import contextlib
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import Any, Literal

from mfusion_backend.runtime.triton.errors import WorkerError, require_triton

type Kind = Literal["interpreter", "npu", "cuda"]

_SCRIPT = Path(__file__).with_name("worker") / "main.py"
_TITLES = {
    "interpreter": "Triton's interpreter",
    "npu": "Triton's Ascend compiler",
    "cuda": "Triton's CUDA compiler",
}
_MOST_WORKERS = 8  # each holds some hundreds of megabytes
_POLL_SECONDS = 0.5
_MOST_COMPILE_SECONDS = 120  # one is usual, but the vendor's compiler can search for many minutes
_LOG_TAIL_BYTES = 16_000  # from Python 3.14, the C stack of a crash alone takes about 4,000
# These would take a worker's files out of its own folder.
_CACHE_VARIABLES = ("TRITON_CACHE_MANAGER", "TRITON_REMOTE_CACHE_BACKEND")


def capacity() -> int:
    """How many requests run at once."""
    affinity = getattr(os, "sched_getaffinity", None)
    return min(len(affinity(0)) if affinity else os.cpu_count() or 1, _MOST_WORKERS)


def ask(kind: Kind, *arguments: Any) -> Any:
    """What `handle(*arguments)` returns in a worker of that kind."""
    return _pool.ask(kind, arguments)


def stop_workers() -> None:
    """Ends all workers. A later request starts a fresh one."""
    _pool.stop()


class _Worker:
    def __init__(self, kind: Kind) -> None:
        require_triton(None if kind == "interpreter" else kind)
        self._title = _TITLES[kind]
        self._is_compiler = kind != "interpreter"
        self._folder = Path(tempfile.mkdtemp(prefix="mfusion-triton-"))
        # Replies have a socket of their own, as Triton and its compilers print freely.
        self._connection, far_end = Pipe()
        arguments = map(str, (kind, far_end.fileno(), os.getpid(), self._folder))
        try:
            with far_end, open(self._folder / "log", "ab") as log:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", str(_SCRIPT), *arguments],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=[far_end.fileno()],
                    cwd=self._folder,
                    env=_environment(kind, self._folder),
                    start_new_session=True,  # Ctrl-C is for this process to handle
                )
        except BaseException:
            shutil.rmtree(self._folder, ignore_errors=True)
            raise

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, arguments: tuple[Any, ...]) -> Any:
        request = pickle.dumps(arguments, pickle.HIGHEST_PROTOCOL)
        deadline = time.monotonic() + _MOST_COMPILE_SECONDS
        try:
            self._connection.send_bytes(request)
            # A fork may hold the far end open, so the end of the stream may never come.
            while not self._connection.poll(_POLL_SECONDS):
                if not self.is_alive:
                    raise EOFError
                if self._is_compiler and time.monotonic() > deadline:
                    raise WorkerError(f"{self._title} gave no answer in {_MOST_COMPILE_SECONDS} s")
            succeeded, reply = self._connection.recv()
        except (EOFError, ConnectionError):
            raise WorkerError(self._account_of_death()) from None
        if not succeeded:
            raise WorkerError(f"{self._title} failed:\n{reply}")
        return reply

    def kill(self) -> None:
        if self.is_alive:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)  # with any compiler that it started
        self._process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _account_of_death(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_POLL_SECONDS)
        status, log = self._process.returncode or 0, b""
        with contextlib.suppress(OSError):
            log = (self._folder / "log").read_bytes()[-_LOG_TAIL_BYTES:]
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return f"the process of {self._title} died ({cause})\n{log.decode(errors='replace')}"


def _environment(kind: Kind, folder: Path) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name not in _CACHE_VARIABLES}
    return inherited | {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "OPENBLAS_NUM_THREADS": "1",
        "TMPDIR": str(folder),
        "TRITON_HOME": str(folder),
        "TRITON_CACHE_DIR": str(folder / "cache"),
        "TRITON_DUMP_DIR": str(folder / "dump"),
        "TRITON_INTERPRET": "1" if kind == "interpreter" else "0",
    }


class _Pool:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._turns = threading.Semaphore(capacity())
        self._workers: set[_Worker] = set()
        self._idle: dict[Kind, list[_Worker]] = defaultdict(list)

    def ask(self, kind: Kind, arguments: tuple[Any, ...]) -> Any:
        with self._turns:
            worker = self._take(kind)
            try:
                reply = worker.ask(arguments)
            except BaseException:
                # It may be half-way through a request, or have left Triton in any state.
                with self._lock:
                    self._discard(worker)
                raise
            with self._lock:
                self._idle[kind].append(worker)
            return reply

    def stop(self) -> None:
        with self._lock:
            self._idle.clear()
            for worker in list(self._workers):
                self._discard(worker)

    def _take(self, kind: Kind) -> _Worker:
        with self._lock:
            while self._idle[kind]:
                worker = self._idle[kind].pop()
                if worker.is_alive:
                    return worker
                self._discard(worker)
            worker = _Worker(kind)
            self._workers.add(worker)
            return worker

    def _discard(self, worker: _Worker) -> None:
        self._workers.discard(worker)
        worker.kill()


def _leave_workers_to_parent() -> None:
    global _pool
    _inherited.append(_pool)  # kept, as a dropped `Popen` warns that its process still runs
    _pool = _Pool()


_pool = _Pool()
_inherited: list[_Pool] = []
atexit.register(stop_workers)
os.register_at_fork(after_in_child=_leave_workers_to_parent)
