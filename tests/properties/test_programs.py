"""A seeded, quick sample. `python -m tests.properties` goes on for as long as asked."""

import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from hypothesis import Phase, find, given, seed, settings
from hypothesis.internal.conjecture import providers

from tests import machines
from tests.properties import operations
from tests.properties.oracle import assert_agrees, compare, numbers
from tests.properties.programs import Input, Program, Recipe, Step
from tests.properties.search import SETTINGS, Search
from tests.properties.strategies import LONGEST, SIMULATED_LARGEST, THEMES, programs


@pytest.fixture(autouse=True)
def same_sample_on_every_run(monkeypatch):
    """Hypothesis also draws numbers from the source of whichever modules have been imported."""
    monkeypatch.setattr(providers, "_get_local_constants", lambda: providers.GLOBAL_CONSTANTS)
    providers.CONSTANTS_CACHE.cache.clear()


@pytest.mark.parametrize("theme", THEMES)
def test_random_programs_equal_eager(theme, machine):
    search = Search(machine)
    count = 3 if machine.name in SIMULATED_LARGEST else 6
    longest = 5 if machine.name == "interpreter" else LONGEST  # a long one can take minutes
    # Shrinking compiles hundreds of programs, so it is left to the long run.
    search.property(theme, longest, max_examples=count, derandomize=True, phases=[Phase.generate])()
    assert search.counts["passed with kernels"] >= search.counts.total() / 3, search.counts


def test_every_row_suits_some_operands():
    tables = [rows for name, rows in vars(operations).items() if name.isupper()]
    inputs = [Input(torch.int32), Input(torch.float32)]
    for row in (row for rows in tables for row in rows):
        recipes = (Recipe([(4, 5, 6)], inputs, [Step(row, n)]) for n in range(5))
        assert any("v0 = " in Program(recipe).text() for recipe in recipes), row


EXPECTED_FEATURES = {
    "convolutions": (
        *(f"{rank}-d convolution" for rank in (1, 2, 3)),
        *(f"{kind} convolution" for kind in ("padded", "strided", "dilated", "transposed")),
        *(f"{kind} convolution" for kind in ("grouped", "depthwise")),
        "convolution with epilogue",
    ),
    "attention": (
        "SDPA",
        "hand-written attention",
        "attention with grouped heads",
        *(f"attention with {kind} mask" for kind in ("no", "causal", "boolean", "additive")),
    ),
    "views": ("long view chain",),
    "unit_axes": ("input with an odd unit stride",),
    "dynamic": ("calls with far sizes",),
}


@pytest.mark.parametrize("theme", EXPECTED_FEATURES)
def test_a_theme_draws_each_of_its_features_often(theme):
    seed_count, counts = 6, Counter()

    @settings(SETTINGS, phases=[Phase.generate])
    @given(programs(theme, machines.Machine("interpreter")))  # small tensors are quick
    def count_features(program):
        counts.update(program.features)

    for number in range(seed_count):
        seed(number)(count_features)()
    min_count = seed_count * SETTINGS.max_examples // 20
    rare = [name for name in EXPECTED_FEATURES[theme] if counts[name] < min_count]
    assert not rare, counts


def test_no_padding_is_drawn_that_eager_leaves_unwritten():
    (row,) = (row for row in operations.INDEXING if "{pad_mode}" in row)
    drawn = 0
    torch.use_deterministic_algorithms(True)  # fresh memory then holds NaN
    try:
        for n in range(300):
            shape = (2, 1 + n % 3, 1 + n % 2)
            program = Program(Recipe([shape], [Input(torch.float32)], [Step(row, n)]))
            if "circular" in program.text():
                function, args = program.instance()
                assert not function(*args)[0].isnan().any(), program
                drawn += 1
    finally:
        torch.use_deterministic_algorithms(False)
    assert drawn > 20


def test_a_failure_shrinks_to_a_short_script():
    def fails(program):
        return ".amax(" in program.text()

    phases = [Phase.generate, Phase.shrink]
    quick = settings(SETTINGS, derandomize=True, max_examples=500, phases=phases)
    text = find(programs("values", machines.current), fails, settings=quick).text()
    assert "v0 = " in text and "v1 = " not in text and "x1" not in text
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-"], input=text, text=True, cwd=root, check=True)


def update_beyond(x):
    x.as_strided((1,), (1,), 0).add_(1)
    return (x * 1,)


@pytest.mark.parametrize(
    "wrong, complaint",
    [
        (lambda x: (x.nan_to_num(0, torch.inf, -torch.inf),), "not equal"),
        (lambda x: (x + 0,), "zero's sign"),
        (lambda x: (x.t().contiguous().t(),), "strides"),
        (lambda x: (x,), "aliasing"),
        (lambda x: (x * 1, x.neg_())[:1], "input 0"),
        (update_beyond, "memory around"),
    ],
)
def test_the_comparison_notices(wrong, complaint):
    def inputs():
        x = numbers((9, 9), torch.float32, "special", 1)
        x[0] = 0
        return (x[1:],)

    with pytest.raises(AssertionError, match=complaint):
        assert_agrees(wrong, lambda x: (x * 1,), inputs, [()], inexact=())


def test_a_small_wrong_gradient_is_not_hidden_by_a_large_one():
    def inputs():
        return [numbers((9,), torch.float32, "whole", n).requires_grad_() for n in range(2)]

    def program(x, y):
        return (x * 1e6, y * 1e-4)

    def wrong_program(x, y):
        return (x * 1e6, y.detach() * 1e-4 + (y - y.detach()) * 2e-4)

    with pytest.raises(AssertionError, match="gradient 1"):
        assert_agrees(wrong_program, program, inputs, [()], inexact=())


def test_a_wrong_result_is_not_excused_by_the_same_fault_under_aot_eager():
    def program(x):
        return (x + torch.compiler.is_compiling(),)

    with pytest.raises(AssertionError, match="output 0"):
        compare(program, lambda: (torch.ones(3),), [()])
