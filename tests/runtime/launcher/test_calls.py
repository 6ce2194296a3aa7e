"""The launcher's calls to PyTorch."""

import sys
from typing import Any

import pytest
import torch

from mfusion_backend.ir.graph import ObjectType, TensorType
from mfusion_backend.schedule.plan import Call, Slot, View
from tests.runtime.launcher.plans import N, dense, linked, slots, twice

aten = torch.ops.aten


def test_templates() -> None:
    x, thing, result = Slot(dense(N)), Slot(ObjectType()), Slot(ObjectType())
    args = ([x, (N + 1, "a")], View(x, dense(1), 1), {"n": N})
    call = Call(lambda *args, **kwargs: (args, kwargs), args, {"key": thing}, (result,))
    given, token = torch.arange(3.0), object()
    (((items, view, mapping), kwargs),) = linked([x, thing], [call], [result])(given, token)
    assert items[0] is given and items[1] == (4, "a") and mapping == {"n": 3}
    assert view._base is given and view.tolist() == [1] and kwargs == {"key": token}


def test_unpack() -> None:
    (a, z), nothing = slots(2, 2), Slot(ObjectType())
    items = [torch.ones(2), None]
    call = Call(lambda: items, (), {}, (a, nothing), unpack=True)
    runner = linked([], [call, twice(a, z)], [z, nothing])
    assert runner()[0].tolist() == [2, 2] and runner()[1] is None
    items.pop()
    with pytest.raises(RuntimeError, match="returned 1 values"):
        runner()


def test_results_are_held_to_the_plan() -> None:
    (x, r, z), given = slots(3, 3, 3), torch.randn(3, 3)
    transpose = Call(aten.t_copy.default, (x,), {}, (r,), is_library=True)
    strided = Call(lambda x: x.t().clone(), (x,), {}, (r,), is_library=True)
    for call in (transpose, strided):
        (result,) = linked([x], [call, twice(r, z, may_overwrite=((0, 0),))], [z])(given)
        assert torch.equal(result, 2 * given.t()) and result.is_contiguous()
    with pytest.raises(RuntimeError, match=r"result of aten.sum.* has shape \[\]"):
        linked([x], [Call(aten.sum.default, (x,), {}, (r,)), twice(r, z)], [z])(given)


def test_an_unknown_call_may_move_its_operand() -> None:
    x, t, z = slots(3, 4)
    move = Call(lambda t: t.set_(torch.full((4,), 5.0)), (t,), {}, ())
    assert linked([x], [twice(x, t), move, twice(t, z)], [z])(torch.ones(4))[0][0] == 10


def test_an_unknown_call_may_keep_its_operand() -> None:
    (x, t, z), kept = slots(3, 4), []
    steps = [twice(x, t), Call(kept.append, (t,), {}, ()), twice(t, z, may_overwrite=((0, 0),))]
    runner = linked([x], steps, [z])
    runner(torch.ones(4))
    runner(torch.zeros(4))
    assert [tensor[0] for tensor in kept] == [2, 0]


@pytest.mark.parametrize(
    "mode", [torch.enable_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_matmuls_through_the_arena(mode: Any) -> None:
    (x, t, u, v, z), w = slots(5, N, 8), Slot(dense(8, 8))
    transposed = View(w, TensorType(torch.float32, (8, 8), (1, 8)))
    steps = [
        twice(x, t),
        Call(aten.addmm.default, (x, t, transposed), {"alpha": 3}, (u,), is_library=True),
        Call(aten.mm.default, (u, w), {}, (v,), is_library=True),
        Call(aten.sin.default, (v,), {}, (z,), is_library=True),
    ]
    runner = linked([x, w], steps, [z])
    a, b = torch.randn(5, 8), torch.nn.Parameter(torch.randn(8, 8))
    expected = (torch.addmm(a, 2 * a, b.t(), alpha=3) @ b).sin()
    with mode():
        before = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
        (result,) = runner(a, b)
        assert (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")) == before
    assert torch.equal(result, expected) and not result.requires_grad
    assert torch.equal(runner(a, b)[0], expected)


def test_an_error_restores_the_modes() -> None:
    runner = linked([], [Call(int, ("?",), {}, ())], [])
    with torch.autocast("cpu"):
        with pytest.raises(ValueError, match="invalid literal"):
            runner()
        assert torch.is_grad_enabled() and torch.is_autocast_enabled("cpu")


def test_no_python_frame_runs() -> None:
    x, r, z = slots(3, 4)
    call = Call(aten.sin.default, (x,), {}, (r,), is_library=True)
    runner, given = linked([x], [call, twice(r, z)], [View(z, dense(2))]), torch.ones(4)
    events: list[str] = []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    runner(given)
    sys.setprofile(None)
    assert "call" not in events
