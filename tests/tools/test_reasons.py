"""Why neighbours did not fuse."""

import re

import pytest
import torch

from mfusion_backend import FusionWarning, explain, fuse
from mfusion_backend.passes import cluster, refusals

randn = torch.randn


def reasons(function, *args, **options):
    report = explain(function, *args, options=options)
    return [(x.producer.number, x.consumer.number, x.cause, x.reason) for x in report.unfused]


def here(function, line):
    return f"test_reasons.py:{function.__code__.co_firstlineno + line}"


def test_a_barrier():
    def function(x):
        return fuse.barrier(x.sin()).cos()

    reason = f"fuse.barrier follows aten.sin at {here(function, 1)}"
    assert reasons(function, randn(9)) == [(0, 1, "barrier", reason)]


def test_a_path_through_a_fallback():
    def function(x):
        y = x.exp()
        return y + y.sort().values

    into, around, out = sorted(reasons(function, randn(9)))
    assert into[2:] == out[2:] == ("fallback", "aten.sort runs in PyTorch, as it has no lowering")
    assert around[:3] == (0, 2, "path")
    assert f"aten.sort at {here(function, 2)}" in around[3]


@pytest.mark.parametrize("auto_fuse", [True, False])
def test_two_regions(auto_fuse):
    def function(x):
        with fuse.by_register(name="a"):
            y = x.sin()
        with fuse.by_register(name="b"):
            return y.cos()

    ((*_, cause, reason),) = reasons(function, randn(9), auto_fuse=auto_fuse)
    assert cause == "regions" and '"a" and "b"' in reason


def test_a_region_that_was_split():
    def function(x, index):
        with fuse.by_register():
            return x.index_add(0, index, x).sin()

    with pytest.warns(FusionWarning, match="must finish writing"):
        ((*_, cause, reason),) = reasons(function, randn(9), torch.arange(9))
    assert cause == "schedule" and "must finish writing before its result is read" in reason


def test_library_calls():
    x = randn(32, 32, dtype=torch.float64)
    assert "random numbers" in reasons(lambda x: torch.rand_like(x) + x, x)[0][3]
    assert "not tuned for fp64" in reasons(lambda x: (x @ x).sin(), x)[0][3]
    assert "auto_fuse=False" in reasons(lambda x: x.cos().sin(), x, auto_fuse=False)[0][3]


def test_a_factor_of_a_product():
    ((*_, cause, reason),) = reasons(lambda x: x.exp() @ x, randn(32, 32))
    assert cause == "schedule" and "factor" in reason


def test_a_limit():
    def function(x):
        for _ in range(5):
            x = x.softmax(-1) * 3
        return x

    found = reasons(function, randn(8, 64))
    assert found and all(cause == "limit" for *_, cause, _ in found)
    assert re.fullmatch(r"one kernel would chain \d+ reductions, and the limit is 8", found[0][3])


def test_the_costs_are_those_that_decided(monkeypatch):
    decided, trial = [], cluster._trial
    monkeypatch.setattr(cluster, "_trial", lambda *xs: decided.append(trial(*xs)) or decided[-1])
    ((*_, cause, reason),) = reasons(lambda x, y: x.exp().erf() * y, randn(512), randn(512, 512))
    together, *apart = decided[-1].costs
    ratio = together.nanoseconds / sum(cost.nanoseconds for cost in apart)
    assert cause == "cost" and ratio >= 1
    assert f"{ratio:.2f} times as long as the two" in reason


def test_an_update_that_is_copied_in():
    def function(x):
        x.copy_(x.flip(0) + 1)

    assert [cause for *_, cause, _ in reasons(function, randn(99))] == ["update"]


def test_a_wait(tmp_path):
    collectives = torch.ops._c10d_functional

    def function(x):
        pending = collectives.all_reduce(x, "sum", "0")
        y = x.exp()
        return y + collectives.wait_tensor(pending)

    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        found = reasons(function, randn(9))
    finally:
        torch.distributed.destroy_process_group()
    assert [cause for *_, cause, _ in found] == ["wait"] * 3
    assert any("lies between them" in reason for *_, reason in found)


def test_an_ordinary_compile_notes_nothing(monkeypatch):
    monkeypatch.delattr(refusals.Refusals, "note")
    compiled = torch.compile(lambda x: fuse.barrier(x + 1) * 2, backend="mfusion")
    assert compiled(torch.ones(3)).tolist() == [4, 4, 4]
