"""The launcher among threads, signals and forks."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import pytest
import torch

from mfusion_backend.ir.graph import Failure
from mfusion_backend.schedule.plan import Call, Launch
from tests.runtime.launcher.plans import LONG, N, code, linked, probe, quadrupler, slots


@pytest.fixture
def threads() -> Iterator[Callable[[int], None]]:
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_each_thread_gets_a_contiguous_range_of_a_short_kernel(threads: Any) -> None:
    threads(3)
    owners = probe("thread", 8, 100_000)()
    assert [owners.index(owner) for owner in owners] == [0, 0, 0, 3, 3, 3, 6, 6]


@pytest.mark.parametrize("tasks", [4, 13, 1000])
def test_threads_claim_every_task_of_a_long_kernel(threads: Any, tasks: int) -> None:
    threads(3)
    owners = probe("thread", tasks, LONG)()
    starters = [owners[n * (tasks // 3) + min(n, tasks % 3)] for n in range(3)]
    assert len(set(starters)) == 3 and set(owners) == set(starters)


def test_small_kernels_run_inline_with_the_gil(threads: Any) -> None:
    threads(2)
    assert set(probe("thread", 8, 100)()) == {threading.get_ident()}
    assert probe("has_gil", 1, 100)() == [1] and probe("has_gil", 1, LONG)() == [0]


@pytest.mark.parametrize("count", [1, 3])
def test_a_new_thread_honours_the_setting(threads: Any, count: int) -> None:
    threads(count)
    with ThreadPoolExecutor(1) as pool:
        assert len(set(pool.submit(probe("thread", 8, LONG)).result())) == count


def test_scratch_is_private_aligned_and_reused(threads: Any) -> None:
    threads(2)
    run = probe("scratch", 2, LONG, scratch=1000)
    first, second = addresses = run()
    assert abs(first - second) >= 1000 and first % 64 == second % 64 == 0
    assert run() == addresses


@pytest.mark.parametrize("work", [1, LONG])
def test_phases_and_failures(threads: Any, work: int) -> None:
    threads(3)
    x, y, updated = slots(3, N)
    failures = (Failure(ValueError, "unused"), Failure(IndexError, "index out of range"))
    kernel = code("reject_negative save reverse_saved", N, work, failures=failures)
    kernel = replace(kernel, workspaces=(4 * N,))
    runner = linked([x], [Launch(kernel, (x,), (y,))], [y])
    given = torch.rand(1001)
    assert torch.equal(runner(given)[0], given.flip(0))

    checked = code("reject_negative twice", N, work, failures=failures)
    runner = linked([x], [Launch(checked, (x,), (updated,), in_place=((0, 0),))], [])
    given = torch.tensor([1.0, 1.0, 1.0, -1.0])
    with pytest.raises(IndexError, match="index out of range"):
        runner(given)
    assert given.tolist() == [1, 1, 1, -1]
    runner(given.abs_())
    assert given.tolist() == [2] * 4


def test_routines_without_tasks_are_skipped() -> None:
    linked([], [Launch(code("interrupt", 0, LONG), (), ())], [])()


def test_an_interrupt_stops_the_plan() -> None:
    reached: list[int] = []
    steps = [Launch(code("interrupt", 1), (), ()), Call(reached.append, (1,), {}, ())]
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        linked([], steps, [])()
    signal.signal(signal.SIGINT, before)
    assert not reached


def test_concurrent_calls(threads: Any) -> None:
    threads(1)
    together = threading.Barrier(4)
    runner = quadrupler(N, lambda: together.wait(timeout=60))

    def is_right(seed: int) -> bool:
        given = torch.full((60_000 + seed,), float(seed))
        return all(torch.equal(runner(given)[0], 4 * given) for _ in range(10))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, range(4)))


def test_reentrant_calls() -> None:
    pending, results = [torch.full((4,), 2.0), torch.full((4,), 3.0)], []
    runner = quadrupler(4, lambda: pending and results.append(runner(pending.pop())[0][0]))
    assert runner(torch.ones(4))[0][0] == 4 and results == [8, 12]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_does_not_hang(threads: Any) -> None:
    threads(2)
    run = probe("thread", 2, LONG)
    run()
    if (child := os.fork()) == 0:
        signal.alarm(20)
        try:
            os._exit(0 if len(run()) == 2 else 1)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
