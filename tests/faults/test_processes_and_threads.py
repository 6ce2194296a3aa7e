"""Threads, forks and interrupts around a compiled function."""

import itertools
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

import mfusion_backend
from mfusion_backend.runtime import jit
from tests.faults.children import forks, start, status
from tests.support import EXACT, assert_compiled, check, compile_with_report, whole_numbers

PACKAGE = str(Path(mfusion_backend.__file__).parent) + os.sep


def in_eight_threads(function):
    together = threading.Barrier(8)

    def run(number):
        together.wait(timeout=60)
        function(number)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(run, range(8)))


def centred(x):
    y = x - x.amax(0)
    return y.abs() + y.sum(1, keepdim=True)


def test_eight_threads_from_the_first_call_on(machine):
    compiled, report = compile_with_report(centred, dynamic=True)
    inputs = [whole_numbers(20 + number, 37) for number in range(8)]

    def call(number):
        for _ in range(2 if machine.name == "interpreter" else 10):
            assert torch.equal(compiled(inputs[number]), centred(inputs[number]))

    in_eight_threads(call)
    assert_compiled(report)


def test_eight_threads_train_through_one_function():
    def loss(x, w):
        return (F.gelu(x @ w) @ w).softmax(1).square().sum()

    compiled, report = compile_with_report(loss)
    w, inputs = (torch.randn(96, 96) / 10).requires_grad_(), torch.randn(8, 300, 96).unbind()

    def call(number):
        x = inputs[number].clone()
        expected = torch.autograd.grad(loss(x, w), w)
        for _ in range(3):
            torch.testing.assert_close(torch.autograd.grad(compiled(x, w), w), expected)

    in_eight_threads(call)
    assert any("aten.gelu_backward" in kernel.ops for kernel in report.kernels)


@forks
def test_data_loader_workers_call_and_compile(machine):
    if machine.is_device:
        pytest.skip("a forked process cannot use its parent's device")
    compiled, report = compile_with_report(centred, dynamic=False)
    rows = 2000 if machine.name == "cpu" else 20  # enough to start OpenMP's threads
    old, new = whole_numbers(rows, 64), whole_numbers(7, 9)
    samples = [old, old + 1, new, old - 1]
    compiled(old)
    loader = DataLoader(
        samples,
        batch_size=None,
        collate_fn=compiled,
        num_workers=2,
        multiprocessing_context="fork",
        timeout=300,
    )
    torch.testing.assert_close(list(loader), list(map(centred, samples)), **EXACT)
    assert torch.equal(compiled(old), centred(old))
    assert_compiled(report)


@forks
def test_a_fork_while_another_thread_is_in_llvm():
    entered, forking = threading.Event(), threading.Event()

    def stay_in_llvm():
        with jit._LOCK:
            entered.set()
            forking.wait(timeout=1)

    thread = threading.Thread(target=stay_in_llvm)
    thread.start()
    entered.wait()
    child = start(check, torch.neg, torch.ones(3))
    forking.set()
    thread.join()
    assert status(child) == 0


def calls_until_interrupted(function, limit):
    """Sends SIGINT when mfusion's own code makes its call number `limit`."""
    calls = 0

    def watch(frame, event, _):
        nonlocal calls
        if frame.f_code.co_filename.startswith(PACKAGE) and frame.f_code.co_name[0] != "<":
            calls += 1
            if calls == limit:
                signal.raise_signal(signal.SIGINT)

    handler, tracer = signal.signal(signal.SIGINT, signal.default_int_handler), sys.gettrace()
    sys.settrace(watch)
    try:
        function()
    finally:
        sys.settrace(tracer)
        signal.signal(signal.SIGINT, handler)
    return calls


def test_ctrl_c_at_any_stage_of_a_compile(machine, tmp_path, monkeypatch):
    x = whole_numbers(9, 37)

    def compile_and_call():
        monkeypatch.setenv("MFUSION_CACHE_DIR", str(tmp_path / str(next(folders))))
        torch.compiler.reset()
        return compiled(x)

    folders = itertools.count()
    compiled = torch.compile(centred, backend="mfusion", options=machine.options)
    compile_and_call()
    total = calls_until_interrupted(compile_and_call, None)
    for share in (0.0001, 0.02, 0.5, 0.99) if machine.name == "cpu" else (0.95,):
        with pytest.raises(KeyboardInterrupt):
            calls_until_interrupted(compile_and_call, max(1, int(share * total)))
        assert torch.is_grad_enabled() and type(torch.ones(1)) is torch.Tensor
        assert torch.equal(compiled(x), centred(x))
    assert not list(tmp_path.rglob("*.draft"))
