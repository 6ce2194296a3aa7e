"""Fills the blanks of a row of the table, from the values that a program has so far.

It looks at those values, and guards an operand only where eager's own result would be undefined
or would depend on the order of evaluation.
"""

import math
from functools import cached_property

import torch

from tests.properties import layers, operations
from tests.properties.errors import Unsuitable, require

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)
HALVES = (torch.bfloat16, torch.float16)
LARGEST_TERM = 9  # 200,000 products of two such whole numbers have an exact sum in fp32
LONG_VIEW_CHAIN = 10  # views


def _broadcast(x, y):
    return all(m == n or 1 in (m, n) for m, n in zip(x.shape[::-1], y.shape[::-1], strict=False))


def _overlaps_itself(x):
    reach = 0
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * max(size - 1, 0)
    return False


def share_memory(x, y):
    return x.untyped_storage() is y.untyped_storage()


class Operands:
    """`values` maps each name to its tensor in each call. A blank is drawn when first read."""

    def __init__(self, rng, values, back, dtypes, max_element_count, parameter_prefix=""):
        self.rng, self._values, self._dtypes = rng, values, dtypes
        self.max_element_count = max_element_count
        self._parameter_prefix = parameter_prefix
        self.parameters = {}  # the name of a further input: its shape in each call, and its dtype
        self.features = set()  # the kinds of expression that were drawn
        self.a = list(values)[-1 - back % len(values)]
        self._x = values[self.a][0]
        self._rank = self._x.dim()
        self.shapes = [tuple(x.shape) for x in values[self.a]]
        self.real_dtype = self._x.dtype if self._x.is_floating_point() else torch.float32

    def add_parameter(self, shapes, dtype):
        """Returns the name of a new input of small whole numbers, with `shapes` in the calls."""
        name = f"{self._parameter_prefix}{len(self.parameters)}"
        self.parameters[name] = ([tuple(shape) for shape in shapes], dtype)
        return name

    def __getitem__(self, blank):
        return getattr(self, blank)

    def _partner(self, suits):
        mine = self._values[self.a]
        return self.rng.choice([n for n, v in self._values.items() if all(map(suits, mine, v))])

    def _always(self, name, holds):
        return all(holds(x) for x in self._values[name])

    def _dtype(self, name):
        return self._values[name][0].dtype

    def _cast(self, text, have, want):
        return text if have == want else f"{text}.to({want})"

    def _small(self, name, finite=False):
        """Small whole numbers, and unless `finite`, any NaN and infinities."""

        def is_small(x):
            x = x.double() if finite else x.double().nan_to_num(0, 0, 0)
            return ((x.abs() <= LARGEST_TERM) & (x == x.round())).all()

        if self._always(name, is_small):
            return name
        if not self._dtype(name).is_floating_point:
            return f"({name} % {LARGEST_TERM})"
        name += ".nan_to_num()" if finite else ""
        return f"{name}.clamp(-{LARGEST_TERM}, {LARGEST_TERM}).round()"

    def _factor(self, name, finite=False):
        return self._cast(self._small(name, finite), self._dtype(name), self.real_dtype)

    def _planes(self, name):
        """Finite, as libraries differ on whether padding times infinity is NaN."""
        require(self._rank >= 2)
        batched = {2: "[None, None]", 3: "[None]"}.get(self._rank, ".flatten(0, -4)")
        return self._factor(name, finite=True) + batched

    # Tensors

    b = cached_property(lambda self: self._partner(_broadcast))
    c = cached_property(lambda self: self._partner(_broadcast))
    same = cached_property(lambda self: self._partner(lambda x, y: x.shape == y.shape))
    factor = property(lambda self: self._factor(self.a))
    other_factor = property(lambda self: self._factor(self.same))
    finite = property(lambda self: self._factor(self.a, finite=True))
    image = property(lambda self: self._planes(self.a))
    keys = property(lambda self: self.image + ".float()" * (self._x.dtype in HALVES))
    filters = property(lambda self: self._planes(self.same))

    @property
    def real(self):
        return self.a if self._x.is_floating_point() else f"{self.a}.float()"

    @property
    def like(self):
        return self.same if self._dtype(self.same) == self._x.dtype else f"{self.a}.flip(0)"

    @property
    def small(self):
        return self._small(self.a) if self._x.is_floating_point() else self.a

    @property
    def addend(self):
        """Eager rounds some partial sums of half types."""
        return self.small + (".float()" if self._x.dtype in HALVES else "")

    @property
    def dividend(self):
        """The most negative integer is avoided, as dividing it by -1 can kill the process."""
        if self._x.dtype in (torch.int32, torch.int64):
            least = torch.iinfo(self._x.dtype).min
            if not self._always(self.a, lambda x: (x != least).all()):
                return f"({self.a} | 1)"
        return self.small

    @property
    def divisor(self):
        if self._dtype(self.b).is_floating_point:
            require(self._x.is_floating_point())
            return self._small(self.b)
        if self._x.is_floating_point():
            return self._small(self.b)
        return self.b if self._always(self.b, torch.all) else f"({self.b} | 1)"

    @property
    def picks(self):
        """Indices along `axis`."""
        is_real = self._dtype(self.same).is_floating_point
        source = self._small(self.same, finite=True) if is_real else self.same
        return f"({source}.long() % {self.a}.size({self.axis}))"

    @property
    def few_picks(self):
        return f"{self.picks}.flatten()[:{self.count}]"

    @property
    def target(self):
        require(not any(map(_overlaps_itself, self._values[self.a])))
        return self.a

    @property
    def source(self):
        """What an update may read."""
        require(self._x.is_floating_point() or not self._dtype(self.b).is_floating_point)
        is_shared = any(map(share_memory, self._values[self.a], self._values[self.b]))
        return f"{self.b}.clone()" if is_shared else self.b

    @property
    def sliding(self):
        """A convolution's bias, stride and padding."""
        return f"None, {self.step}, {self.rng.randint(0, 2)}"

    @property
    def unsigned(self):
        """Follows an op that may give either zero."""
        return " + 0" if any(v[0].is_floating_point() for v in self._values.values()) else ""

    # Whole expressions

    convolution = property(lambda self: layers.write_convolution(self, self._draw_spatial_rank()))
    fused_attention = property(lambda self: layers.write_attention(self, is_fused=True))
    unfused_attention = property(lambda self: layers.write_attention(self, is_fused=False))

    def _draw_spatial_rank(self):
        return self.rng.choice((1, 1, 2, 2, 3))

    @property
    def transposed_convolution(self):
        return layers.write_convolution(self, self._draw_spatial_rank(), is_transposed=True)

    @property
    def epilogue(self):
        if text := self.rng.choice(layers.CONVOLUTION_EPILOGUES):
            self.features.add("convolution with epilogue")
        return text

    @property
    def view_chain(self):
        """Up to 30 views in a row. One that eager refuses at any of the sizes is left out."""
        text, values, view_count = self.a, self._values[self.a], 0
        for _ in range(self.rng.randint(6, 30)):
            operands = Operands(self.rng, {"x": values}, 0, self._dtypes, self.max_element_count)
            try:
                view = self.rng.choice(operations.VIEWS).format_map(operands)
                viewed = [eval(view, {"x": x}) for x in values]
            except (Unsuitable, RuntimeError, IndexError, ValueError):
                continue
            if all(x.dim() <= 6 and x.numel() <= 2 * self.max_element_count for x in viewed):
                text, values, view_count = text + view.removeprefix("x"), viewed, view_count + 1
        if view_count >= LONG_VIEW_CHAIN:
            self.features.add("long view chain")
        return text

    # Numbers

    axis = cached_property(lambda self: self.rng.randrange(self._rank or 1))
    other_axis = cached_property(lambda self: self.rng.randrange(self._rank or 1))
    order = cached_property(lambda self: self.rng.sample(range(self._rank), self._rank))
    new_axis = cached_property(lambda self: self.rng.randint(0, self._rank))
    slice_text = property(lambda self: self.rng.choice(("1:", ":-1", "::2")))
    before = property(lambda self: ":, " * self.axis)
    keep = cached_property(lambda self: self.rng.random() < 0.6)
    step = cached_property(lambda self: self.rng.choice((1, 1, 2, 2, 3, 5)))
    shift = cached_property(lambda self: self.rng.randint(-3, 3))
    window = cached_property(lambda self: self.rng.randint(1, 4))
    count = cached_property(lambda self: self.rng.randint(1, 40))
    whole = cached_property(lambda self: self.rng.choice((0, 1, 3, -2)))
    repeats = cached_property(lambda self: [self.rng.choice((1, 1, 2)) for _ in self._x.shape])

    @cached_property
    def scalar(self):
        whole = ("0", "1", "-1", "2", "3", "100")
        return self.rng.choice((*whole, "0.0", "-0.0", "1.0", "0.5", "-1.1", "1e-3", "torch.inf"))

    @cached_property
    def dtype(self):
        """A cast of a float that the integer type cannot hold is undefined."""
        dtype = self.rng.choice(self._dtypes)
        if self._x.is_floating_point() and dtype in INTEGERS[:-1]:
            least = -100 if dtype.is_signed else 0
            require(self._always(self.a, lambda x: ((x >= least) & (x <= 100)).all()))
        return dtype

    @cached_property
    def axes(self):
        return sorted(self.order[: self.rng.randint(1, self._rank or 1)])

    @cached_property
    def start(self):
        require(self._rank)
        return self.rng.randrange(min(x.size(self.axis) for x in self._values[self.a]) or 1)

    @cached_property
    def pads(self):
        return [self.rng.choice((0, 1, 1, 2, 3, -1)) for _ in range(self.rng.choice((2, 4)))]

    @cached_property
    def pad_mode(self):
        """Eager crops before it wraps, and leaves unwritten what it then has too little for."""
        mode = self.rng.choice(("reflect", "replicate", "circular"))
        if mode == "circular":
            for x in self._values[self.a]:
                for size, *ends in zip(
                    x.shape[::-1], self.pads[::2], self.pads[1::2], strict=False
                ):
                    require(size + sum(min(end, 0) for end in ends) >= max(ends))
        return mode

    @property
    def expanded(self):
        return [-1] * self.axis + [self.step] + [-1] * (self._rank - self.axis)

    @cached_property
    def shape(self):
        count, shape = math.gcd(*(x.numel() for x in self._values[self.a])), []
        for _ in range(self.rng.randint(0, 3)):
            shape.append(self.rng.choice([n for n in range(1, 200) if count % n == 0]))
            count //= shape[-1]
        shape.insert(self.rng.randint(0, len(shape)), -1)
        return shape
