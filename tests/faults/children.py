"""Runs part of a test in a forked process, which need not import PyTorch again."""

import multiprocessing

import pytest
import torch

forks = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def start(function, *args):
    def run():
        torch.set_num_threads(1)  # as a DataLoader's worker does; eager would hang otherwise
        function(*args)

    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    return child


def status(child):
    """0 if its function returned, or minus the signal that ended it. None if it hung."""
    child.join(timeout=300)
    exitcode = child.exitcode
    child.kill()
    return exitcode
