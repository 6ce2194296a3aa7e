"""Turns a recipe, which is plain data that shrinks well, into the text of a program."""

import itertools
import linecache
import math
import re
import warnings
from dataclasses import dataclass, field
from random import Random

import torch

from tests.properties import operations
from tests.properties.errors import Unsuitable
from tests.properties.operands import FLOATS, INTEGERS, Operands
from tests.properties.oracle import observe

SIZES = (2, 1, 3, 4, 5, 6, 7, 8, 12, 16, 17, 24, 31, 33, 64, 70, 130, 257)
LAYOUTS = ("transposed", "sliced", "offset", "expanded")
ALIASES = ("{}", "{}[1:]", "{}[..., :1]", "{}.transpose(0, -1)", "{}.detach()", "{}[0]")
BACKS = (0, 0, 0, 0, 1, 1, 2, 3, 5)
LARGEST = 200_000  # elements of an input; other values may have twice as many
FAR_SIZE_RATIO = 20  # between the sizes of one axis in two calls
INEXACT_ROWS = operations.INEXACT + operations.INEXACT_CONVOLUTIONS + operations.ATTENTION
MOVING_ROWS = operations.MOVES + operations.VIEW_CHAINS + operations.UNIT_AXES
ATTEMPTS = 6  # at finding operands that suit a row
HEADER = """\
import torch
import torch.nn.functional as F

from mfusion_backend import fuse
from tests.properties.oracle import compare, numbers, randomize_unit_strides
"""


@dataclass(frozen=True)
class Input:
    dtype: torch.dtype
    kind: str = "whole"  # see `numbers`
    layouts: frozenset = frozenset()
    broadcasts: bool = False
    alias: str | None = None  # makes it a view of the input before it
    seed: int = 0
    has_random_unit_strides: bool = False


@dataclass(frozen=True)
class Step:
    row: str
    seed: int = 0
    in_region: bool = False
    is_returned: bool = False  # even if another step reads it
    back: int = 0  # how many values lie between its first operand and itself


@dataclass(frozen=True)
class Recipe:
    calls: list[tuple[int, ...]]  # the sizes of each
    inputs: list[Input]
    steps: list[Step]
    gradients: bool = False
    settings: dict = field(default_factory=dict)  # keywords of `compare`
    largest: int = LARGEST


def fitted(shape, largest):
    shape = list(shape)
    while math.prod(size or 1 for size in shape) > largest:
        shape[shape.index(max(shape))] //= 2
    return tuple(shape)


def run(text):
    """Returns the names that it defines. Tracebacks and reports can quote its lines."""
    name = "<random program>"
    linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
    names = {"__name__": "random_program"}
    exec(compile(text, name, "exec"), names)
    return names


def _tuple(items):
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


def _input_text(spec, sizes):
    rng = Random(spec.seed)
    if spec.broadcasts:
        sizes = [rng.choice((n, n, "1")) for n in sizes[rng.randint(0, len(sizes)) :]]
    stored, slices = [], []
    for size in sizes:
        start = rng.choice((0, 1, 3)) if "offset" in spec.layouts else 0
        step = rng.choice((1, 2, 3)) if "sliced" in spec.layouts else 1
        if "expanded" in spec.layouts and rng.random() < 0.5:
            size = "1"
        stored.append(f"{step} * " * (step > 1) + size + f" + {start}" * (start > 0))
        slices.append(f"{start or ''}:" + f":{step}" * (step > 1))
    order = list(range(len(sizes)))
    if "transposed" in spec.layouts:
        rng.shuffle(order)
    shape = _tuple([stored[axis] for axis in order])
    text = f'numbers({shape}, {spec.dtype}, "{spec.kind}", {spec.seed})'
    if order != sorted(order):
        text += f".permute({[order.index(axis) for axis in sorted(order)]})"
    if set(slices) - {":"}:
        text += f"[{', '.join(slices)}]"
    if sizes and "expanded" in spec.layouts:
        text += f".expand({', '.join(sizes)})"
    if spec.has_random_unit_strides:
        text = f"randomize_unit_strides({text}, {spec.seed})"
    return text


def _has_odd_unit_stride(x):
    dense_strides = torch.empty(x.shape, device="meta").stride()
    return any(
        n == 1 and a != b for n, a, b in zip(x.shape, x.stride(), dense_strides, strict=True)
    )


class Program:
    """A step that eager refuses at any of the sizes is left out."""

    def __init__(self, recipe):
        self._recipe = recipe
        self._sizes = [f"n{axis}" for axis in range(len(recipe.calls[0]))]
        self._arguments = [f"x{n}" for n in range(len(recipe.inputs))]
        self._lines = {}  # the name of a value: its expression and its step
        self._inexact = set()
        self._parameters = {}  # the name of an input that a step added: its expression
        self.features = set()  # the kinds of expression and of input that it has
        self._values = self._evaluate()
        for step in recipe.steps:
            self._add(step)
        if any(_has_odd_unit_stride(self._values[name][0]) for name in self._arguments):
            self.features.add("input with an odd unit stride")
        axis_sizes = zip(*recipe.calls, strict=True)
        if any(max(sizes) >= FAR_SIZE_RATIO * min(sizes) > 0 for sizes in axis_sizes):
            self.features.add("calls with far sizes")

    def __repr__(self):
        return self.text()

    def text(self, **options):
        """A script that compares the program with eager."""
        outputs = self._outputs()
        inexact = [n for n, name in enumerate(outputs) if name in self._inexact]
        keywords = ({"inexact": inexact} if inexact else {}) | self._recipe.settings | options
        listed = "".join(f", {key}={value!r}" for key, value in keywords.items())
        call = f"report = compare(program, inputs, {self._recipe.calls}{listed})"
        return f"{self._definitions(outputs)}\n\n{call}\n"

    def instance(self):
        """The function, and the arguments of its first call."""
        names = run(self._definitions(self._outputs()))
        return names["program"], names["inputs"](*self._recipe.calls[0])

    def _write_inputs(self):
        lines, has_axes = [f"def inputs({', '.join(self._sizes)}):"], False
        for n, spec in enumerate(self._recipe.inputs):
            if spec.alias and has_axes:
                text, has_axes = spec.alias.format(f"x{n - 1}"), False
            else:
                text = _input_text(spec, self._sizes)
                has_axes = self._sizes and not spec.broadcasts and all(map(all, self._recipe.calls))
                if self._recipe.gradients and spec.dtype.is_floating_point:
                    text += ".requires_grad_()"
            lines.append(f"    x{n} = {text}")
        lines += [f"    {name} = {text}" for name, text in self._parameters.items()]
        return "\n".join([*lines, f"    return {_tuple([*self._arguments, *self._parameters])}\n"])

    def _write_parameter(self, shapes, dtype, rng):
        order, seed = list(range(len(shapes[0]))), rng.randrange(1000)
        if (layout := rng.random()) < 0.15:
            rng.shuffle(order)
        elif layout < 0.3 and len(order) > 2:  # channels last
            order.append(order.pop(1))
        stored = [tuple(shape[axis] for axis in order) for shape in shapes]
        shape_text = str(stored[0])
        if len(set(stored)) > 1:
            shape_text = (
                f"{dict(zip(self._recipe.calls, stored, strict=True))}[{_tuple(self._sizes)}]"
            )
        text = f'numbers({shape_text}, {dtype}, "whole", {seed})'
        if order != sorted(order):
            text += f".permute({[order.index(axis) for axis in sorted(order)]})"
        return text + ".requires_grad_()" * (self._recipe.gradients and dtype.is_floating_point)

    def _outputs(self):
        read = set(re.findall(r"\bv\d+", " ".join(text for text, _ in self._lines.values())))
        return [
            name
            for name, (_, step) in self._lines.items()
            if step.is_returned or (name not in read and step.row not in operations.UPDATES)
        ]

    def _definitions(self, outputs):
        lines = [f"def program({', '.join([*self._arguments, *self._parameters])}):"]
        for in_region, group in itertools.groupby(self._lines.items(), lambda x: x[1][1].in_region):
            lines += ["    with fuse.by_register():"] * in_region
            lines += [f"{'    ' * (1 + in_region)}{name} = {text}" for name, (text, _) in group]
        lines.append(f"    return {_tuple(outputs)}\n")
        return "\n\n".join([HEADER, "\n".join(lines), self._write_inputs()])

    def _evaluate(self):
        """Each value in each call. It starts afresh, since a failed step may have left updates."""
        everything = [*self._arguments, *self._lines]
        names, calls = run(self._definitions(everything)), []
        for sizes in self._recipe.calls:
            with warnings.catch_warnings(action="ignore"):
                values, _ = observe(names["program"], names["inputs"](*sizes))
            calls.append([x.detach() for x in values[: len(everything)]])
        return dict(zip(everything, zip(*calls, strict=True), strict=True))

    def _add(self, step):
        rng, name = Random(f"{step.row}{step.seed}"), f"v{len(self._lines)}"
        is_inexact = step.row in INEXACT_ROWS
        hidden = () if step.row in MOVING_ROWS else self._inexact
        readable = {key: value for key, value in self._values.items() if key not in hidden}
        # Sums of gradients in half types depend too much on their order.
        dtypes = (torch.float32, torch.float64) if self._recipe.gradients else FLOATS
        for attempt in range(ATTEMPTS):
            back, max_count = step.back + attempt // 2, self._recipe.largest
            operands = Operands(rng, readable, back, dtypes + INTEGERS, max_count, f"w{name[1:]}_")
            try:
                self._lines[name] = (step.row.format_map(operands), step)
                if not self._fits(self._lines[name][0], operands.parameters):
                    raise Unsuitable
                for key, (shapes, dtype) in operands.parameters.items():
                    self._parameters[key] = self._write_parameter(shapes, dtype, rng)
                self._values = self._evaluate()
            except (Unsuitable, RuntimeError, IndexError, ValueError, TypeError):
                self._lines.pop(name, None)
                for key in operands.parameters:
                    self._parameters.pop(key, None)
                continue
            self.features |= operands.features
            if is_inexact or operands.a in self._inexact:
                self._inexact.add(name)
            return

    def _fits(self, expression, parameters):
        """Tried on meta tensors, which cost nothing however large a broadcast turns out."""
        names = run(HEADER)
        for call in range(len(self._recipe.calls)):
            values = {name: value[call].to("meta") for name, value in self._values.items()}
            for name, (shapes, dtype) in parameters.items():
                values[name] = torch.empty(shapes[call], dtype=dtype, device="meta")
            with torch.device("meta"), warnings.catch_warnings(action="ignore"):
                result = eval(expression, names | values)
            if result.numel() > 2 * self._recipe.largest or result.dim() > 6:
                return False
        return True


def random_program(seed, *, in_region=False, with_products=False):
    """A function of small whole numbers and its arguments, for tests that want fixed cases."""
    rng = Random(seed)
    dtype = rng.choice((torch.float32,) * 3 + (torch.bfloat16, torch.int32, torch.int8))
    shape = [rng.choice(SIZES) for _ in range(rng.randint(1 + with_products, 4))]
    if rng.random() < 0.2:  # large enough for several tiles, threads and split reductions
        shape[rng.randrange(len(shape))] *= max(LARGEST // 2 // math.prod(shape), 1)
    inputs = [
        Input(dtype, "whole", frozenset(rng.sample(LAYOUTS, n)), bool(n), seed=seed + n)
        for n in range(2)
    ]
    rows = operations.POINTWISE + operations.MOVES + operations.INDEXING + operations.REDUCTIONS
    rows += operations.PRODUCTS * 6 * with_products
    chosen = [*rng.choices(rows, k=rng.randint(2, 10)), "{a} + {b}"]
    steps = [Step(row, rng.randrange(1000), in_region, back=rng.choice(BACKS)) for row in chosen]
    return Program(Recipe([fitted(shape, LARGEST)], inputs, steps)).instance()
