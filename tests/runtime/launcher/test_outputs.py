"""What the launcher returns."""

import pytest
import torch

from mfusion_backend.ir.graph import TensorType
from mfusion_backend.schedule.plan import Call, Slot, View
from tests.runtime.launcher.plans import N, add, dense, linked, slots, twice

aten = torch.ops.aten


def test_outputs_are_ordinary_tensors() -> None:
    x, z = (Slot(TensorType(torch.float32, (2, 3), (1, 2))) for _ in range(2))
    given = torch.randn(3, 2).t()
    same, first, second, nothing = linked([x], [twice(x, z)], [x, z, z, None])(given)
    assert same is given and first is second and nothing is None
    assert first.stride() == (1, 2) and first._base is None
    first.resize_(100)


def test_views_are_real() -> None:
    x, z = slots(2, 6)
    view = View(z, dense(2, 2), 1)
    runner = linked([x], [Call(abs, (1,), {}, ()), twice(x, z)], [z, view, view])
    base, part, again = runner(torch.arange(6.0))
    assert part is again and part._base is base and part.tolist() == [[2, 4], [6, 8]]
    part += torch.ones(2, requires_grad=True)
    assert base._version == 1 and base.requires_grad


def test_a_view_counts_from_its_input_and_has_no_history() -> None:
    x = Slot(dense(N))
    given = torch.arange(9.0, requires_grad=True)[3:]
    tail, alias = View(x, dense(2), N - 2), Slot(dense(2))
    for view in linked([x], [Call(aten.alias.default, (tail,), {}, (alias,))], [tail, alias])(
        given
    ):
        assert view.tolist() == [7, 8] and not view.requires_grad


def test_constants() -> None:
    x, c, z = slots(3, 2)
    runner = linked([x], [add(x, c, z)], [z, [1]], constants={c: torch.tensor([1.0, 2.0])})
    first, second = runner(torch.ones(2)), runner(torch.ones(2))
    assert second[0].tolist() == [2, 3] and first[1] == [1] and first[1] is not second[1]


@pytest.mark.parametrize("step", [1, 2])
def test_updates(step: int) -> None:
    x, whole, z = slots(3, 4)
    half = Slot(dense(2))
    steps = [
        twice(x, whole, in_place=((0, 0),)),
        twice(View(whole, dense(2), 2), half, in_place=((0, 0),)),
        twice(x, z),
    ]
    given = torch.ones(4 * step)[::step]
    updated, doubled = linked([x], steps, [whole, z])(given)
    assert updated is given and given.tolist() == [2, 2, 4, 4]
    assert doubled.tolist() == [4, 4, 8, 8]
