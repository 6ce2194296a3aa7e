"""How the launcher reads tensors and sizes."""

import weakref
from typing import Any

import pytest
import torch

from mfusion_backend.errors import InvalidIR
from mfusion_backend.ir import sizes
from mfusion_backend.ir.graph import SizeType, TensorType
from mfusion_backend.runtime.launcher import link
from mfusion_backend.schedule.plan import Call, Launch, Plan, Slot, View
from tests.runtime.launcher.plans import (
    M,
    N,
    add,
    adder,
    code,
    dense,
    library,
    linked,
    slots,
    twice,
)


@pytest.mark.parametrize("shape", [(), (0, 3), (1,), (5, 7), (1_500_003,)])
def test_shapes(shape: tuple[int, ...]) -> None:
    x, y = torch.randn(shape), torch.randn(shape)
    (z,) = adder(*shape)(x, y)
    assert torch.equal(z, x + y)


def test_kinds_of_tensor() -> None:
    with torch.inference_mode():
        frozen = torch.ones(4)
    parameter = torch.nn.Parameter(torch.ones(4))
    for x in (frozen, parameter, parameter * 1, torch.ones(9)[5:]):
        (z,) = adder(4)(x, x)
        assert z.tolist() == [2] * 4 and not z.requires_grad and not z.is_inference()


@pytest.mark.parametrize(
    "x",
    [
        torch.randn(3, 2).t(),
        torch.randn(3).expand(2, 3),
        torch.randn(2, 3)._neg_view(),
        torch._efficientzerotensor((2, 3)),
        torch.randn(3, 2, requires_grad=True).t(),
    ],
    ids=["transposed", "expanded", "negated", "zero", "requires_grad"],
)
def test_other_layouts_are_copied(x: torch.Tensor) -> None:
    y = torch.randn(2, 3)
    assert torch.equal(adder(2, 3).boxed([x, y])[0], x + y)


def test_strides_of_unit_axes_do_not_matter() -> None:
    x = Slot(dense(1, 3))
    given = torch.randn(9).as_strided((1, 3), (7, 1))
    assert linked([x], [], [View(x, dense(3))])(given)[0].data_ptr() == given.data_ptr()


@pytest.mark.parametrize(
    ("y", "error", "message"),
    [
        (torch.ones(3), RuntimeError, r"input 1 has shape \[3\], .* compiled for \[4\]"),
        (torch.ones(4, 1), RuntimeError, "has shape"),
        (torch.ones(4).int(), RuntimeError, "has dtype torch.int32, .* torch.float32"),
        (torch.ones(4, device="meta"), RuntimeError, "device meta"),
        (torch.ones(4).to_sparse(), RuntimeError, "layout torch.sparse_coo"),
        (None, TypeError, "input 1 must be a tensor, not NoneType"),
    ],
)
def test_mismatch(y: Any, error: type[Exception], message: str) -> None:
    with pytest.raises(error, match=message):
        adder(4)(torch.ones(4), y)


def test_freed_storage() -> None:
    x = torch.ones(4)
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="has no memory"):
        adder(4)(x, x)


def test_a_broadcast_layout_cannot_hold_a_copy() -> None:
    x, z = Slot(TensorType(torch.float32, (4,), (0,))), Slot(dense(1))
    with pytest.raises(RuntimeError, match="has strides"):
        linked([x], [twice(x, z)], [z])(torch.randn(4))


def test_wrong_call() -> None:
    with pytest.raises(TypeError, match="takes 2 inputs, but was given 1"):
        adder(4)(torch.ones(4))
    with pytest.raises(TypeError, match="no keyword"):
        adder(4)(x=1)
    with pytest.raises(TypeError, match="a list"):
        adder(4).boxed((1, 2))


def test_boxed_inputs_are_freed_after_their_last_use() -> None:
    x, y, unused, t, z = slots(5, 4)
    inputs = [torch.ones(4) for _ in range(3)]
    references = [weakref.ref(tensor) for tensor in inputs]
    alive = []
    look = Call(lambda: alive.append([r() is not None for r in references]), (), {}, ())
    steps = [look, twice(x, t), look, add(t, y, z), look]
    assert linked([x, y, unused], steps, [z]).boxed(inputs)[0].tolist() == [3] * 4
    assert inputs == []
    assert alive == [[True, True, False], [False, True, False], [False, False, False]]


def test_one_runner_serves_all_sizes() -> None:
    runner = adder(N, M)
    for shape in [(2, 3), (1, 1), (300, 50)]:
        x = torch.randn(shape)
        assert torch.equal(runner(x, x)[0], x + x)


def test_arithmetic() -> None:
    k = sizes.symbol("k", positive=False)
    formulas = (N**2 * k - 3, sizes.floor_div(k, N), sizes.maximum(N, k), sizes.minimum(N, k))
    out = Slot(dense(4, dtype=torch.int64))
    launch = Launch(code("size", 4, sizes=formulas), (), (out,))
    runner = linked([Slot(SizeType(N)), Slot(SizeType(k))], [launch], [out, *formulas])
    for values in [(3, 7), (3, -7), (5, 0)]:
        seen, *returned = runner(*values)
        bindings = dict(zip((N, k), values, strict=True))
        assert seen.tolist() == returned == [sizes.evaluate(f, bindings) for f in formulas]


def test_symbols_are_solved_for() -> None:
    k = sizes.symbol("k")
    x, y = Slot(dense(N * M + N)), Slot(TensorType(torch.float32, (2 * N + 1,), (k,)))
    assert linked([x, y], [], [N, M, k])(torch.ones(15), torch.ones(14)[::2]) == (3, 4, 2)


def test_a_size_that_cannot_be_solved_is_known_as_a_whole() -> None:
    x = torch.randn(6)
    assert torch.equal(adder(N * M)(x, x)[0], x + x)
    with pytest.raises(InvalidIR, match="size n cannot be computed"):
        linked([Slot(dense(N * M))], [], [N])


def test_bad_values() -> None:
    runner = linked([Slot(SizeType(N))], [], [N**3, sizes.floor_div(7, N - 1)])
    for value, error in [(0, RuntimeError), (1, ZeroDivisionError), (1 << 40, RuntimeError)]:
        with pytest.raises(error, match="a size"):
            runner(value)
    with pytest.raises(TypeError, match="must be an integer"):
        runner(2.0)
    with pytest.raises(RuntimeError, match="input 1 has shape"):
        adder(N)(torch.ones(3), torch.ones(2))
    with pytest.raises(RuntimeError, match="0 dimensions"):
        adder(N)(torch.ones(()), torch.ones(2))


@pytest.mark.parametrize("is_boxed", [False, True])
def test_sizes_beyond_32_bits_go_to_the_other_runner(is_boxed: bool) -> None:
    def plan(result: str, **rest: Any) -> Plan:
        return Plan([Slot(SizeType(N))], [], [result, N], **rest)

    def otherwise() -> Any:
        made.append(link(plan("wide"), lambda _: library()))
        return made[-1]

    made: list[Any] = []
    narrow = plan("narrow", narrow_sizes=(7, sizes.mul(N, 2)))
    runner = link(narrow, lambda _: library(), otherwise=otherwise)
    run = (lambda n: runner.boxed([n])) if is_boxed else runner
    assert run(2**30 - 1) == ("narrow", 2**30 - 1) and not made
    assert [run(2**30), run(2**40), run(5)] == [("wide", 2**30), ("wide", 2**40), ("narrow", 5)]
    assert len(made) == 1
    with pytest.raises(OverflowError, match="needs 64 bits"):
        link(narrow, lambda _: library())(2**30)
