"""Where slots live and when they are freed."""

import itertools
import random
from typing import Any

import pytest
import torch

from mfusion_backend.ir import sizes
from mfusion_backend.ir.graph import TensorType
from mfusion_backend.ir.sizes import Size
from mfusion_backend.schedule.memory import Buffer, Home, MemoryPlan, plan_memory
from mfusion_backend.schedule.plan import Call, Code, Launch, Plan, Slot, View

aten = torch.ops.aten
N, M = sizes.symbol("n"), sizes.symbol("m")
MEGA = 1 << 20


def dense(*shape: Size, dtype: torch.dtype = torch.float32) -> TensorType:
    return TensorType(dtype, shape, sizes.dense_strides(shape))


def slots(count: int, *shape: Size) -> list[Slot]:
    return [Slot(dense(*shape)) for _ in range(count)]


def kernel(
    inputs: list[Any], *outputs: Slot, workspaces: tuple[Size, ...] = (), **rest: Any
) -> Any:
    return Launch(Code("kernel", "", (), (), workspaces, 0, ()), tuple(inputs), outputs, **rest)


def overwriting(inputs: list[Any], *outputs: Slot, **rest: Any) -> Any:
    pairs = tuple(itertools.product(range(len(outputs)), range(len(inputs))))
    return kernel(inputs, *outputs, may_overwrite=pairs, **rest)


def library(target: Any, inputs: list[Any], *results: Slot) -> Call:
    return Call(target, tuple(inputs), {}, results, is_library=True)


def unknown(inputs: list[Any], *results: Slot) -> Call:
    return Call(print, (), {"nested": [inputs]}, results)


def shares(plan: Plan, a: Slot, b: Slot) -> bool:
    buffers = plan_memory(plan).buffers
    return buffers[a] is buffers[b]


def arena_ends(memory: MemoryPlan, bindings: Any) -> dict[Buffer, int]:
    ends: dict[Buffer, int] = {}
    for buffer in memory.arena:
        start = max((ends[other] for other in buffer.below), default=0)
        ends[buffer] = start + sizes.evaluate(buffer.bytes, bindings)
    return ends


def test_homes_and_lifetimes() -> None:
    x, inner, result, seen, viewed, foreign, unused = slots(7, 4)
    steps = [
        kernel([x], inner, unused),
        library(aten.sin.default, [inner], result),
        kernel([result], seen, viewed),
        unknown([seen], foreign),
    ]
    buffers = plan_memory(Plan([x], steps, [View(viewed, dense(2))])).buffers
    assert {slot: (b.home, b.first, b.last) for slot, b in buffers.items()} == {
        x: (Home.FOREIGN, -1, 0),
        inner: (Home.ARENA, 0, 1),
        unused: (Home.ARENA, 0, 0),
        result: (Home.LIBRARY, 1, 2),
        seen: (Home.HEAP, 2, 3),
        viewed: (Home.HEAP, 2, 4),
        foreign: (Home.FOREIGN, 3, 3),
    }


def test_an_update_is_its_input() -> None:
    (x, t, whole), part = slots(3, 8), Slot(dense(2))
    steps = [
        kernel([x], t),
        kernel([t], whole, in_place=((0, 0),)),
        kernel([View(whole, dense(2), 3)], part, in_place=((0, 0),)),
    ]
    memory = plan_memory(Plan([x], steps, [part]))
    inner: Any = memory.resolve(View(part, dense(1), 1))
    assert memory.resolve(whole) is t and (inner.base, inner.offset) == (t, 4)
    assert memory.buffers[t].home is Home.HEAP


@pytest.mark.parametrize(
    ("type", "is_returned", "home"),
    [
        (dense(4, 4), False, Home.ARENA),
        (dense(4, 4), True, Home.LIBRARY),
        (dense(4, MEGA), True, Home.HEAP),
        (TensorType(torch.float32, (4, 4), (1, 4)), False, Home.LIBRARY),
    ],
)
def test_matmul_results(type: TensorType, is_returned: bool, home: Home) -> None:
    x, y, product = Slot(dense(4, 4)), Slot(type), Slot(type)
    plan = Plan([x, y], [library(aten.mm.default, [x, y], product)], [product] * is_returned)
    assert plan_memory(plan).buffers[product].home is home


class TestOverwriting:
    def test_a_chain_that_ends_in_an_output_is_one_tensor(self) -> None:
        x, a, b, z = slots(4, N, N)
        steps = [library(aten.mm.default, [x, x], a), overwriting([a], b), overwriting([x, b], z)]
        buffer = plan_memory(Plan([x], steps, [z])).buffers[z]
        assert (buffer.home, buffer.slots, buffer.first) == (Home.HEAP, [a, b, z], 0)

    def test_only_our_own_memory_is_taken(self) -> None:
        x, c, seen, foreign, z = slots(5, 4)
        steps = [kernel([x], seen), unknown([seen], foreign), overwriting([x, c, seen, foreign], z)]
        plan = Plan([x], steps, [z], constants={c: torch.ones(4)})
        assert plan_memory(plan).buffers[z].slots == [z]

    def test_the_kernel_must_allow_it_and_be_the_only_reader(self) -> None:
        x, t, z, other = slots(4, 4)
        for steps in (
            [kernel([t], z)],
            [overwriting([t], z), kernel([t], other)],
            [overwriting([t, View(t, dense(2))], z)],
            [overwriting([View(t, dense(2), 1)], z)],
            [overwriting([t], other, z, in_place=((0, 0),))],
            [overwriting([t], other, z)],
        ):
            assert not shares(Plan([x], [kernel([x], t), *steps], []), t, z)

    @pytest.mark.parametrize(
        ("type", "inside", "returned"),
        [
            (dense(N, 2), True, True),
            (dense(N), True, False),
            (dense(N, 3), False, False),
            (dense(M), False, False),
            (dense(N, 2, dtype=torch.bfloat16), True, False),
            (dense(N, 2, dtype=torch.int32), True, False),
        ],
    )
    def test_the_size_must_fit(self, type: TensorType, inside: bool, returned: bool) -> None:
        (x, t), z = slots(2, 2, N), Slot(type)
        steps = [library(aten.sin.default, [x], t), overwriting([t], z)]
        assert shares(Plan([x], steps, []), t, z) == inside
        assert shares(Plan([x], steps, [z]), t, z) == returned

    def test_a_library_result_is_not_passed_on_as_another_dtype(self) -> None:
        (x, t), z = slots(2, 4), Slot(dense(4, dtype=torch.bfloat16))
        rest = [overwriting([t], z), library(aten.sin.default, [z])]
        assert shares(Plan([x], [kernel([x], t), *rest], []), t, z)
        assert not shares(Plan([x], [library(aten.sin.default, [x], t), *rest], []), t, z)


class TestArena:
    def test_a_chain_needs_room_for_two(self) -> None:
        chain = slots(50, N)
        steps = [kernel([a], b) for a, b in itertools.pairwise(chain)]
        memory = plan_memory(Plan(chain[:1], steps, []))
        assert max(arena_ends(memory, {N: 100}).values()) == 2 * 400

    @pytest.mark.parametrize("seed", range(10))
    def test_live_buffers_never_meet_at_any_size(self, seed: int) -> None:
        rng = random.Random(seed)
        extents = [1, 100, N, M, sizes.mul(N, M)]
        values, steps = slots(1, N, M), []
        for _ in range(40):
            inputs = rng.sample(values[-8:], min(2, len(values)))
            values.append(Slot(dense(rng.choice(extents))))
            workspaces = tuple(rng.sample(extents, rng.randrange(2)))
            steps.append(
                rng.choice([kernel, overwriting])(inputs, values[-1], workspaces=workspaces)
            )
        memory = plan_memory(Plan(values[:1], steps, values[-1:], hints={N: 50, M: 3}))
        for bindings in ({N: 50, M: 3}, {N: 1, M: 900}):
            ends = arena_ends(memory, bindings)
            for low, high in itertools.combinations(memory.arena, 2):
                if low.first <= high.last and high.first <= low.last:
                    assert ends[low] <= ends[high] - sizes.evaluate(high.bytes, bindings)

    def test_an_idle_arena_is_trimmed_before_a_huge_output(self) -> None:
        (x, hidden), (wide, logits) = slots(2, MEGA), slots(2, 20 * MEGA)
        steps = [kernel([x], wide), kernel([wide], hidden), kernel([hidden], logits)]
        memory = plan_memory(Plan([x], steps, [logits]))
        assert memory.trim and memory.trim.step == 2
        assert memory.trim.live == [memory.buffers[hidden]]
        assert plan_memory(Plan([x], [steps[0], kernel([wide], logits)], [logits])).trim is None


def test_a_device_pools_only_small_static_buffers_that_kernels_alone_see() -> None:
    x, small, seen, product, out = slots(5, 8, 8)
    large, dynamic = Slot(dense(MEGA)), Slot(dense(N))
    host = Slot(TensorType(torch.float32, (), (), on_host=True))
    steps = [
        kernel([x], small, seen, large, dynamic, host),
        library(aten.mm.default, [seen, seen], product),
        kernel([small, large, dynamic, host, product], out),
    ]
    memory = plan_memory(Plan([x], steps, [out]), has_device=True)
    assert memory.arena == [memory.buffers[small]]
    assert memory.buffers[product].home is Home.LIBRARY
    assert not memory.buffers[host].on_device


def test_a_device_overwrites_only_a_buffer_of_the_same_dtype_and_size() -> None:
    x, first, same = slots(3, 8)
    other = Slot(dense(8, dtype=torch.int32))
    steps = [kernel([x], first), overwriting([first], same), overwriting([same], other)]
    buffers = plan_memory(Plan([x], steps, []), has_device=True).buffers
    assert buffers[first] is buffers[same] is not buffers[other]
