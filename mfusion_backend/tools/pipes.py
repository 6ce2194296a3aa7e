"""Ends a command quietly when the reader of its output exits, as under `| head`."""

import os
import signal
import sys
from collections.abc import Callable


def run_until_pipe_closes(command: Callable[[], int]) -> int:
    """Returns the exit status of `command`, or that of SIGPIPE if standard output was closed."""
    try:
        status = command()
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit
        return 128 + signal.SIGPIPE
    return status
