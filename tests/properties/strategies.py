"""Hypothesis strategies for programs. In each choice, the simplest case comes first."""

import itertools
import math

import torch
from hypothesis import strategies as st

from tests.properties import operations
from tests.properties.operands import FLOATS, INTEGERS
from tests.properties.programs import (
    ALIASES,
    BACKS,
    LARGEST,
    LAYOUTS,
    SIZES,
    Input,
    Program,
    Recipe,
    Step,
    fitted,
)

PLAIN = (
    operations.POINTWISE,
    operations.MOVES,
    operations.REDUCTIONS,
    operations.ARITHMETIC,
    operations.INDEXING,
    operations.MOVES,
    operations.INEXACT,
)
# A theme makes one feature common. The others still appear in it, now and then.
THEMES = (
    "values",
    "updates",
    "products",
    "dynamic",
    "gradients",
    "convolutions",
    "attention",
    "views",
    "unit_axes",
)
THEME_TABLES = {
    "updates": (operations.UPDATES,) * 3,
    "products": (operations.PRODUCTS,) * 2,
    "convolutions": (operations.CONVOLUTIONS,) * 3 + (operations.INEXACT_CONVOLUTIONS,),
    "attention": (operations.ATTENTION,) * 3,
    "views": (operations.VIEW_CHAINS,) * 3,
    "unit_axes": (operations.UNIT_AXES,) * 2 + (operations.CONVOLUTIONS,),
}
SIMULATED_LARGEST = {"interpreter": 2_000, "host_model": 50_000}
ROWS_A_TABLE = 50  # short tables are repeated, so that each is about as likely
LONGEST = 16  # steps
seeds = st.integers(0, 999)


def one_in(count):
    return st.sampled_from([False] * (count - 1) + [True])


@st.composite
def far_calls(draw, shape, largest, dynamic):
    """Calls in which one axis goes from a few elements to as many as fit, or the reverse."""
    axis = draw(st.integers(0, len(shape) - 1))
    other_sizes = fitted([size or 2 for size in shape[:axis] + shape[axis + 1 :]], largest // 150)
    long_size = largest // math.prod(other_sizes) - draw(st.integers(0, 20))
    short_size = draw(st.integers(2, 6))
    first, far = draw(st.permutations((short_size, long_size)))
    # With `dynamic=None`, the second size is the first that a dynamic kernel sees.
    sizes = (first, far, first + 1) if dynamic else (first, first + 1, far)
    return [(*other_sizes[:axis], size, *other_sizes[axis:]) for size in sizes]


@st.composite
def calls(draw, least_rank, dynamic, largest, has_unit_axes):
    rank = draw(st.sampled_from([n for n in (1, 2, 2, 2, 3, 3, 3, 4, 4, 0) if n >= least_rank]))
    sizes = st.sampled_from(SIZES * 2 + (0,))
    shape = [draw(sizes) for _ in range(rank)]
    axes = st.integers(0, max(rank - 1, 0))
    for axis in draw(st.sets(axes, min_size=1, max_size=2)) if has_unit_axes else ():
        shape[axis] = 1
    if rank and dynamic is not False and draw(st.booleans()):
        return draw(far_calls(shape, largest, dynamic))
    if rank and draw(one_in(5)):  # several tiles, threads and split reductions
        shape[draw(axes)] *= max(largest // (math.prod(shape) or largest), 1)
    shapes = [fitted(shape, largest)]
    for _ in range(2 if rank and dynamic is not False else 0):
        shape = list(shapes[0])
        for axis in draw(st.sets(axes, min_size=1)):
            shape[axis] = draw(sizes | st.integers(2, 3000))
        shapes.append(fitted(shape, largest))
    return shapes


@st.composite
def inputs(draw, gradients, aliases_often, has_unit_axes):
    dtypes = st.sampled_from((torch.float32,) * 3 + FLOATS + (torch.bfloat16, *INTEGERS))
    kinds = st.sampled_from(("whole", "special", "real"))
    if gradients:
        dtypes = st.sampled_from((torch.float32,) * 3 + (torch.float64,))
        kinds = st.sampled_from(("whole", "real"))
    usual = draw(dtypes)
    return [
        Input(
            dtype=draw(dtypes) if n and draw(one_in(3)) else usual,
            kind=draw(kinds),
            layouts=frozenset(layout for layout in LAYOUTS if draw(one_in(4))),
            broadcasts=n > 0 and draw(st.booleans()),
            alias=draw(st.sampled_from(ALIASES))
            if n and draw(one_in(4 if aliases_often else 10))
            else None,
            seed=draw(seeds) + n,
            has_random_unit_strides=has_unit_axes and not draw(one_in(4)),
        )
        for n in range(draw(st.integers(1, 3)))
    ]


def _step(tables, regions):
    """It makes only three choices, as Hypothesis cannot delete a list's item that makes many."""
    rows = [row for table in tables for row in table * (ROWS_A_TABLE // len(table))]
    manners = list(itertools.product(regions, [False] * 4 + [True], BACKS))
    return st.builds(
        lambda row, seed, manner: Step(row, seed, *manner),
        st.sampled_from(rows),
        seeds,
        st.sampled_from(manners),
    )


@st.composite
def programs(draw, theme, machine, longest=LONGEST):
    odds = {"dynamic": 4, "gradients": 6}
    themes = [name for name in THEMES[1:] if name == theme or draw(one_in(odds.get(name, 10)))]
    tables = PLAIN + tuple(table for name in themes for table in THEME_TABLES.get(name, ()))
    regions = draw(st.sampled_from(([False], [True], [False, True])))
    if theme in ("convolutions", "attention", "views"):  # each step is itself a long expression
        longest = max(longest // 2, 2)
    min_step_count = draw(st.integers(1, 2 * longest // 3))
    steps = draw(st.lists(_step(tables, regions), min_size=min_step_count, max_size=longest))
    settings = {}
    if "dynamic" in themes:
        settings["dynamic"] = draw(st.sampled_from((True, None)))
    if machine.name == "interpreter" and draw(one_in(4)):
        settings["soc"] = "Ascend950PR_9589"
    if machine.name == "cpu" and draw(st.booleans()):
        settings["threads"] = 3
    largest = SIMULATED_LARGEST.get(machine.name, LARGEST)
    has_unit_axes, gradients = "unit_axes" in themes, "gradients" in themes
    min_rank = 2 * bool({"products", "convolutions", "attention", "unit_axes"} & {*themes})
    shapes = draw(calls(min_rank, settings.get("dynamic", False), largest, has_unit_axes))
    arguments = draw(inputs(gradients, "updates" in themes, has_unit_axes))
    return Program(Recipe(shapes, arguments, steps, gradients, settings, largest))
