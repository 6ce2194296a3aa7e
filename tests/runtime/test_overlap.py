"""Detecting arguments that share memory with a mutated one."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mfusion_backend._launcher import CallGuard, overlaps

MEMORY = torch.zeros(24)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 4), st.booleans()), max_size=6))
def test_agrees_with_sets_of_elements(parts: list[tuple[int, int, bool]]) -> None:
    tensors = tuple(MEMORY[start : start + length] for start, length, _ in parts)
    elements = [set(range(start, start + length)) for start, length, _ in parts]
    mutated = tuple(position for position, part in enumerate(parts) if part[2])
    expected = any(elements[i] & elements[j] for i in mutated for j in range(len(parts)) if i != j)
    assert overlaps(tensors, mutated) == expected


def test_ranges_are_in_bytes_and_follow_strides() -> None:
    column = MEMORY.view(4, 6)[:, 0]
    last_byte = 18 * 4 + 3
    assert overlaps((column, MEMORY.view(torch.uint8)[last_byte:]), (0,))
    assert not overlaps((column, MEMORY.view(torch.uint8)[last_byte + 1 :]), (0,))
    assert overlaps((MEMORY[3], MEMORY[3].expand(100)), (0,))


def test_what_cannot_be_read_is_skipped() -> None:
    others = (3, None, torch.ones(2, device="meta"), torch.ones(2).to_sparse())
    assert not overlaps((MEMORY, *others), (0, 1, 3))


def test_many_arguments() -> None:
    tensors = torch.zeros(500).unbind()
    assert not overlaps(tensors, tuple(range(500)))
    assert overlaps((*tensors, tensors[250]), (250,))


@pytest.mark.parametrize("position", [-1, 1])
def test_a_position_out_of_range(position: int) -> None:
    with pytest.raises(IndexError):
        overlaps((MEMORY,), (position,))


def test_the_guard_chooses_on_each_call() -> None:
    state = {"level": -1}
    guard = CallGuard(
        lambda a, b: "compiled", lambda a, b, **rest: ("eager", rest), state, "level", (1,), None
    )
    assert guard(MEMORY[:4], MEMORY[4:]) == "compiled"
    assert guard(MEMORY[:5], MEMORY[4:], key=1) == ("eager", {"key": 1})
    state["level"] = 0
    assert guard(MEMORY[:4], MEMORY[4:]) == ("eager", {})
