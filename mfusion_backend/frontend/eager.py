"""Runs PyTorch's eager kernels during a compile, to find out what they do in this build."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor


def run_in_eager[T](function: Callable[[], T]) -> T:
    """Call `function` on a new thread, where no tracing mode, autocast or default device is set."""
    with ThreadPoolExecutor(max_workers=1) as executor:
        return executor.submit(function).result()
