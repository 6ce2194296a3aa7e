"""Whole compiles on a cache that is damaged, full, read-only or shared."""

import multiprocessing
import os
import resource
import signal

import pytest
import torch

from mfusion_backend import fuse
from mfusion_backend.runtime import cache, jit
from mfusion_backend.runtime.ascendc import compilers, loading
from tests.faults.children import forks, start, status

pytestmark = forks
KERNELS = 2
GRAPH_ENTRIES = 2  # the linked program, and the key of Dynamo's graph that leads to it
NOBODY = 65534


def model(x):
    return fuse.barrier(x * 2 + 1).abs().sum(1)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MFUSION_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def builds_in_a_compile(monkeypatch):
    """Compiles `model` as a new process would, checks its result, and counts the kernels built."""
    builds = []
    for owner, name in ((jit, "compile_object"), (compilers, "build_for_model")):
        build = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, run=build: builds.append(1) or run(*args))

    def count(generator="cpu"):
        torch.compiler.reset()
        monkeypatch.setattr(loading, "_libraries", {})
        builds.clear()
        x = torch.arange(-20.0, 20).view(5, 8)
        compiled = torch.compile(model, backend="mfusion", options={"kernel_generator": generator})
        assert torch.equal(compiled(x), model(x))
        return len(builds)

    return count


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("generator", ["cpu", "ascendc"])
def test_truncated_and_corrupt_entries_are_built_again(builds_in_a_compile, folder, generator):
    assert builds_in_a_compile(generator) == KERNELS
    first, *others = files_in(folder)
    os.truncate(first, first.stat().st_size // 2)
    for path in others:
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 1
        path.write_bytes(data)
    assert [builds_in_a_compile(generator) for _ in range(2)] == [KERNELS, 0]


def test_an_entry_under_another_name_is_not_run(builds_in_a_compile, folder):
    builds_in_a_compile()
    paths = files_in(folder)
    contents = [path.read_bytes() for path in paths]
    for index, path in enumerate(paths):
        path.write_bytes(contents[index - 1])
    assert builds_in_a_compile() == KERNELS


def test_a_read_only_cache_serves_what_it_holds(builds_in_a_compile, folder):
    builds_in_a_compile()
    kernels = [path for path in files_in(folder) if path.read_bytes()[32:36] == b"\x7fELF"]
    for path in set(files_in(folder)) - {kernels[0]}:
        path.unlink()
    is_root = os.geteuid() == 0  # whom no permission stops
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o500)
        os.chown(path, NOBODY if is_root else -1, -1)

    def compile_twice():
        os.chdir(folder)
        os.environ["MFUSION_CACHE_DIR"] = "."
        if is_root:
            cache.find, cache.keep = as_nobody(cache.find), as_nobody(cache.keep)
        assert [builds_in_a_compile() for _ in range(2)] == [1, 1]

    assert status(start(compile_twice)) == 0


def as_nobody(function):
    def run(*args):
        os.seteuid(NOBODY)
        try:
            return function(*args)
        finally:
            os.seteuid(0)

    return run


@pytest.mark.parametrize("is_killed", [False, True], ids=["full", "killed"])
def test_a_write_that_stops_half_way(builds_in_a_compile, folder, is_killed):
    def compile_with_little_room():
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL if is_killed else signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (60, 60))
        assert builds_in_a_compile() == KERNELS

    builds_in_a_compile()  # so that the child imports nothing, and writes no bytecode
    for path in files_in(folder):
        path.unlink()
    assert status(start(compile_with_little_room)) == (-signal.SIGXFSZ if is_killed else 0)
    assert [path.stat().st_size for path in files_in(folder)] == [60] * is_killed
    assert [builds_in_a_compile() for _ in range(2)] == [KERNELS, 0]


def test_eight_processes_compile_one_model(builds_in_a_compile, folder, monkeypatch):
    together = multiprocessing.get_context("fork").Barrier(8)

    def build_in_step(*args, build=jit.compile_object):
        together.wait(timeout=200)  # all have missed, and all will write
        return build(*args)

    with monkeypatch.context() as patch:
        patch.setenv("MFUSION_CACHE_DIR", str(folder.with_name("warm-up")))
        builds_in_a_compile()
    with monkeypatch.context() as patch:
        patch.setattr(jit, "compile_object", build_in_step)
        children = [start(builds_in_a_compile) for _ in range(8)]
    assert list(map(status, children)) == [0] * 8
    assert len(files_in(folder)) == KERNELS + GRAPH_ENTRIES and builds_in_a_compile() == 0


def test_the_cache_stays_within_its_bound(folder, monkeypatch):
    monkeypatch.setattr(cache, "SHARDS", 2)
    monkeypatch.setattr(cache, "MAX_BYTES", 40_000)
    for number, size in enumerate([1] * 30 + [9000] * 6 + [50_000]):
        assert cache.cached([str(number)], bytes(size).upper) == bytes(size)
        sizes = [path.stat().st_size for path in files_in(folder)]
        assert 0 < sum(max(size, 4096) for size in sizes) <= cache.MAX_BYTES
