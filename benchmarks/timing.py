"""Times several functions in turns, so that drift in the machine's speed affects them alike."""

import gc
import math
import statistics
import time
from collections.abc import Callable, Mapping

import torch

_TURN_SECONDS = 0.004
_MAX_ROUNDS = 40


def settle_allocator() -> None:
    """Puts malloc in the state of a process that has run for a while.

    glibc maps a large block afresh, page faults and all, until it has seen one as large being
    freed (up to 32 MiB). Otherwise a case's time would depend on the cases before it.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8)


def plain_copy(bytes_moved: int, device: str) -> Callable[[], object]:
    """Reads half of the bytes and writes the other half, into memory that is already mapped."""
    source = torch.ones(max(1, bytes_moved // 8), device=device)
    target = torch.zeros_like(source)
    return lambda: target.copy_(source)


def time_in_turns(
    calls: Mapping[str, Callable[[], object]], device: str, *, seconds: float, min_rounds: int
) -> dict[str, float]:
    """The median seconds of each call, which includes freeing its results."""
    names = list(calls)
    wait = torch.get_device_module(device).synchronize

    def seconds_each(call: Callable[[], object], repeats: int) -> float:
        wait()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        wait()
        return (time.perf_counter() - start) / repeats

    repeats = {name: math.ceil(_TURN_SECONDS / seconds_each(calls[name], 1)) for name in names}
    samples: dict[str, list[float]] = {name: [] for name in names}
    deadline = time.perf_counter() + seconds
    gc.disable()
    try:
        for round in range(_MAX_ROUNDS):
            if round >= min_rounds and time.perf_counter() > deadline:
                break
            # No contender always runs first, or always after the same rival.
            order = names[round % len(names) :] + names[: round % len(names)]
            for name in order if round % 2 else reversed(order):
                if repeats[name] > 1:
                    calls[name]()  # a short call is timed on the caches that it leaves itself
                samples[name].append(seconds_each(calls[name], repeats[name]))
                repeats[name] = math.ceil(_TURN_SECONDS / samples[name][-1])
    finally:
        gc.enable()
    return {name: statistics.median(times) for name, times in samples.items()}
