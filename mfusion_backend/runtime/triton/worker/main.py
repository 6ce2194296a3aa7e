"""A worker's script: `main.py KIND SOCKET PARENT FOLDER` answers requests until its parent ends."""

import faulthandler
import importlib
import importlib.machinery
import importlib.util
import os
import shutil
import signal
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

_HANDLERS = {"interpreter": "interpret", "npu": "ascend", "cuda": "cuda"}
_WATCH_SECONDS = 0.2


def main() -> None:
    kind, socket, parent, folder = sys.argv[1:]
    faulthandler.enable()
    threading.Thread(target=_watch, args=(int(parent), folder), daemon=True).start()
    _enter_package()
    _serve(Connection(int(socket)), f"mfusion_backend.runtime.triton.worker.{_HANDLERS[kind]}")
    _leave(folder)


def _enter_package() -> None:
    """Makes mfusion's modules importable without running its `__init__`, which imports torch."""
    spec = importlib.machinery.ModuleSpec("mfusion_backend", None, is_package=True)
    spec.submodule_search_locations = [str(Path(__file__).parents[3])]
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)


def _serve(connection: Connection, handler: str) -> None:
    while True:
        try:
            arguments = connection.recv()
        except (EOFError, OSError):
            return
        os.ftruncate(sys.stderr.fileno(), 0)  # the log is there to explain a crash in this request
        try:
            reply = True, importlib.import_module(handler).handle(*arguments)
        except Exception:
            reply = False, traceback.format_exc()
        try:
            connection.send(reply)
        except OSError:
            return
        del arguments, reply  # they hold copies of the launch's tensors while the worker is idle


def _watch(parent: int, folder: str) -> None:
    """A busy worker does not read its socket, so it would not see the parent go."""
    while os.getppid() == parent:
        time.sleep(_WATCH_SECONDS)
    _leave(folder)


def _leave(folder: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(os.getpid(), signal.SIGKILL)  # the group holds this process and its compilers alone


if __name__ == "__main__":
    main()
