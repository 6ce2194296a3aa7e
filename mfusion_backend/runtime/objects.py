"""Compiles a batch of LLVM modules on several cores.

llvmlite lets one thread into LLVM at a time, so the others are processes, which run this file.
They only save time: whatever one does not deliver is compiled here.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Iterable
from queue import PriorityQueue

from mfusion_backend.codegen.cpu.isa import Isa
from mfusion_backend.runtime import jit

_MOST_HELPERS = 7
_CHARACTERS_FOR_A_HELPER = 200_000  # take about as long to compile as a helper takes to start
_END = (1, "")  # after all sources, which come longest first


def compile_objects(sources: Iterable[str], isa: Isa, cores: int) -> dict[str, bytes]:
    """`sources` may still be in the making while the first are compiled."""
    waiting: PriorityQueue[tuple[int, str]] = PriorityQueue()
    results: dict[str, bytes | None] = {}
    helpers: list[_Helper] = []
    characters = 0
    try:
        for source in (source for source in sources if source not in results):
            results[source] = None
            waiting.put((-len(source), source))
            characters += len(source)
            wanted = min(characters // _CHARACTERS_FOR_A_HELPER, cores - 1, _MOST_HELPERS)
            if len(helpers) < min(wanted, len(results) - 1):
                with contextlib.suppress(OSError):
                    helpers.append(_Helper(isa, waiting, results))
        for _ in range(len(helpers) + 1):
            waiting.put(_END)
        for _, source in iter(waiting.get, _END):
            results[source] = jit.compile_object(source, isa)
        for helper in helpers:
            helper.finish()
    finally:
        for helper in helpers:
            helper.kill()
    return {source: data or jit.compile_object(source, isa) for source, data in results.items()}


class _Helper:
    def __init__(
        self, isa: Isa, waiting: PriorityQueue[tuple[int, str]], results: dict[str, bytes | None]
    ) -> None:
        self._waiting = waiting
        self._is_working = threading.Event()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            start_new_session=True,  # Ctrl-C is for this process to handle
        )
        self._feeder = threading.Thread(target=self._feed, args=(isa, results), daemon=True)
        self._feeder.start()

    def _feed(self, isa: Isa, results: dict[str, bytes | None]) -> None:
        requests, replies = self._process.stdin, self._process.stdout
        assert requests and replies
        with contextlib.suppress(Exception), requests, replies:  # a stray print reads as anything
            pickle.load(replies)  # it takes no source before it is ready
            self._is_working.set()
            for _, source in iter(self._waiting.get, _END):
                pickle.dump((source, isa), requests)
                requests.flush()
                results[source] = pickle.load(replies)

    def finish(self) -> None:
        if self._is_working.is_set():
            self._feeder.join()

    def kill(self) -> None:
        self._waiting.put(_END)
        self._process.kill()
        self._process.wait()


def _serve() -> None:
    reply = b""
    while True:
        pickle.dump(reply, sys.stdout.buffer)
        sys.stdout.flush()
        reply = jit.compile_object(*pickle.load(sys.stdin.buffer))


if __name__ == "__main__":
    _serve()
