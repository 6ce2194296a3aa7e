"""Where the launcher keeps buffers, and for how long."""

import gc
import mmap
import random
import sys
import weakref
from pathlib import Path
from typing import Any

import pytest
import torch

from mfusion_backend import _launcher
from mfusion_backend.ir.graph import ObjectType, SizeType
from mfusion_backend.runtime.launcher import link
from mfusion_backend.schedule.plan import Call, Code, Launch, Plan, Slot, View
from tests.runtime.launcher.plans import (
    LONG,
    M,
    N,
    add,
    code,
    dense,
    library,
    linked,
    probe,
    quadrupler,
    slots,
    twice,
)

aten = torch.ops.aten


def test_an_output_takes_over_a_library_result() -> None:
    (x, r), z, addresses = slots(2, 6), Slot(dense(2, 3)), []

    def fresh(x: torch.Tensor) -> torch.Tensor:
        result = x.clone()
        addresses.append(result.data_ptr())
        return result

    steps = [Call(fresh, (x,), {}, (r,), is_library=True), twice(r, z, may_overwrite=((0, 0),))]
    (result,) = linked([x], steps, [z])(torch.ones(6))
    assert [result.data_ptr()] == addresses and result.tolist() == [[2] * 3] * 2
    assert result._base is None


def test_workspaces_are_aligned_and_staggered() -> None:
    out = Slot(dense(1, dtype=torch.int64))
    x, t, z = slots(3, 1 << 14)
    seen: list[int] = []
    note = Call(lambda t: seen.append(t.data_ptr()), (t,), {}, (), is_library=True)
    launch = Launch(code("workspace", 1, workspaces=(1 << 16,)), (), (out,))
    runner = linked([x], [twice(x, t), note, launch, twice(t, z)], [out])
    address = runner(torch.ones(1 << 14))[0].item()
    assert address % 64 == seen[0] % 64 == 0 and (address - seen[0]) % 4096 != 0


def test_offsets_hold_when_sizes_differ_from_the_hints() -> None:
    (x, a, c, y), (w, b, d, z) = slots(4, N), slots(4, M)
    steps = [twice(x, a), twice(w, b), twice(a, c), twice(b, d), twice(c, y), twice(d, z)]
    runner = linked([x, w], steps, [y, z], hints={N: 1000, M: 10})
    for n, m in [(1000, 10), (10, 5000), (1, 1), (7000, 7000)]:
        first, second = torch.randn(n), torch.randn(m)
        results = runner(first, second)
        assert torch.equal(results[0], 8 * first) and torch.equal(results[1], 8 * second)


def test_the_arena_is_shared_and_returned() -> None:
    gc.collect()
    before, size = _launcher.idle_arena_bytes(), 1 << 20
    first, second = quadrupler(size), quadrupler(size)
    first(torch.ones(size))
    held = _launcher.idle_arena_bytes()
    second(torch.ones(size))
    assert _launcher.idle_arena_bytes() == held >= 4 * size
    del first
    assert _launcher.idle_arena_bytes() == held
    del second
    assert _launcher.idle_arena_bytes() <= before


def test_a_trim_spares_live_buffers() -> None:
    size = 10 << 20
    (x, small, z), (wide, huge) = slots(3, size // 8), slots(2, size)
    steps = [
        twice(x, small),
        Launch(code("", 0), (), (wide,)),
        Launch(code("", 0), (), (huge,)),
        twice(small, z),
    ]
    runner = linked([x], steps, [z, huge])
    assert runner(torch.ones(size // 8))[0].min() == 4


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_forward_graph_gives_back_the_pages_that_the_backward_touched() -> None:
    def through_the_arena(size, **fields):
        x, y = slots(2, size)
        return linked([x], [twice(x, y)], [], **fields), torch.ones(size)

    def resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    backward, large = through_the_arena(16 << 20)
    forward, small = through_the_arena(1024, precedes_backward=True)
    backward(large)
    before = resident_bytes()
    forward(small)
    assert before - resident_bytes() > large.nbytes // 2


def test_failed_allocations() -> None:
    n, t = Slot(SizeType(N)), Slot(dense(N))
    for outputs in ([], [t]):
        runner = linked([n], [Launch(code("", 0), (), (t,))], outputs)
        with pytest.raises(RuntimeError, match="allocate"):
            runner(1 << 58)
        runner(4)
    with pytest.raises(MemoryError):
        probe("scratch", 2, LONG, scratch=1 << 60)()


def test_nothing_leaks() -> None:
    (x, t, r, z), thing, token = slots(4, N), Slot(ObjectType()), object()
    steps = [
        twice(x, t),
        Call(aten.sin.default, (t,), {}, (r,), is_library=True),
        Call(lambda view, items: 1 / items[0], (View(x, dense(1)), [thing, token]), {}, ()),
        add(r, x, z),
    ]
    runner = linked([x, thing], steps, [z, View(z, dense(1)), N, token])
    good, strided, wrong = torch.ones(300), torch.ones(600)[::2], torch.ones(300).double()

    def counts_after_calls() -> list[int]:
        for _ in range(200):
            runner(good, 1)
            runner.boxed([strided, 1])
            for arguments in ([good, 0], [wrong, 1]):
                with pytest.raises((ZeroDivisionError, RuntimeError)):
                    runner.boxed(arguments)
        gc.collect()
        watched = (good, strided, wrong, token, runner, torch.float32)
        return [sys.getallocatedblocks(), *map(sys.getrefcount, watched)]

    counts_after_calls()
    first, second = counts_after_calls(), counts_after_calls()
    assert second[0] - first[0] < 100 and second[1:] == first[1:]


def test_a_runner_owns_its_libraries_and_can_be_collected() -> None:
    class Loaded:
        address = staticmethod(library().address)

    loaded: weakref.WeakSet[Any] = weakref.WeakSet()

    def load(_: Code) -> Any:
        loaded.add(fresh := Loaded())
        return fresh

    (x, t, z), shared = slots(3, 4), code("twice", 4)
    runner = link(Plan([x], [Launch(shared, (x,), (t,)), Launch(shared, (t,), (z,))], [z]), load)
    gc.collect()
    assert len(loaded) == 1
    next(iter(loaded)).cycle = runner
    del runner
    gc.collect()
    assert not loaded


@pytest.mark.parametrize("seed", range(40))
def test_random_plans(seed: int) -> None:
    """Mixes all kinds of step, and follows each on tensors that share no memory."""
    rng, x = random.Random(seed), Slot(dense(N, N))
    given = torch.randint(-3, 4, (rng.randrange(1, 9),) * 2).float()
    expected, steps = {x: given.clone()}, []
    for _ in range(14):
        (a, b), out = rng.choices(list(expected)[-4:], k=2), Slot(x.type)
        left, right = (rng.choice([slot, slot, View(slot, x.type)]) for slot in (a, b))
        is_library = rng.random() < 0.8
        kind = rng.choice(["add", "add", "twice", "update", "mm", "sign"])
        if kind == "add":
            steps.append(add(left, right, out, may_overwrite=((0, 0), (0, 1))))
            expected[out] = expected[a] + expected[b]
        elif kind == "twice":
            steps.append(twice(left, out, may_overwrite=((0, 0),)))
            expected[out] = 2 * expected[a]
        elif kind == "update":
            steps.append(twice(left, out, in_place=((0, 0),)))
            expected[out] = expected[a].mul_(2)
        elif kind == "mm":
            steps.append(Call(aten.mm.default, (left, right), {}, (out,), is_library=is_library))
            expected[out] = expected[a] @ expected[b]
        else:
            target = rng.choice([aten.sign.default, lambda t: t.sign().t().contiguous().t()])
            steps.append(Call(target, (left,), {}, (out,), is_library=is_library))
            expected[out] = expected[a].sign()
    returned = [out, *rng.sample(list(expected), 2)]
    results = linked([x], steps, returned)(given)
    torch.testing.assert_close([given, *results], [expected[slot] for slot in (x, *returned)])
