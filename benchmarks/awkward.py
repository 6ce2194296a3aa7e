"""Each family of ops, crossed with awkward shapes and layouts. Sizes and graphs come from a seed.

A case is named `op/shape/layout`.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from random import Random
from typing import Any

import sympy
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.cases import DTYPES, Case, Settings
from benchmarks.inputs import Inputs
from benchmarks.workloads import Workload

_ELEMENTS = {"small": (2**7, 2**11), "medium": (2**18, 2**22), "large": (2**24, 2**25)}
_DRAWS_OF_EACH_OP = 3
_GRAPHS = 6

Shape = tuple[int, ...]


def _prime(draw: Random, about: float) -> int:
    return int(sympy.nextprime(about * draw.uniform(0.6, 1.5)))


def _around(elements: int, *sides: int | None) -> Shape:
    """The side that is None takes the rest of the elements."""
    rest = max(elements // math.prod(side or 1 for side in sides), 2)
    return tuple(side or rest for side in sides)


_SHAPES: dict[str, dict[str, Callable[[Random, int], Shape]]] = {
    "matrix": {
        "short_rows": lambda draw, n: _around(n, None, draw.randint(3, 7)),
        "one_row": lambda draw, n: (1, n),
        "prime": lambda draw, n: (_prime(draw, n**0.5), _prime(draw, n**0.5)),
        "tall": lambda draw, n: _around(n, None, draw.randint(17, 70)),
        "few_rows": lambda draw, n: _around(n, draw.randint(3, 7), None),
    },
    "cube": {
        "short_rows": lambda draw, n: _around(n, None, _prime(draw, n**0.4), draw.randint(3, 7)),
        "prime": lambda draw, n: tuple(_prime(draw, n ** (1 / 3)) for _ in range(3)),
        "thin_middle": lambda draw, n: _around(n, None, draw.randint(3, 7), _prime(draw, n**0.4)),
    },
    "image": {
        "rgb": lambda draw, n: _around(n, 1, 3, None, _prime(draw, (n / 3) ** 0.5)),
        "small_planes": lambda draw, n: _around(n, None, 8 * draw.randint(8, 40), 7, 7),
        "prime": lambda draw, n: (2, *(_prime(draw, (n / 2) ** (1 / 3)) for _ in range(3))),
    },
    # Rows, depth and columns, for about 500 multiplications an element.
    "product": {
        "prime": lambda draw, n: tuple(_prime(draw, (500 * n) ** (1 / 3)) for _ in range(3)),
        "few_rows": lambda draw, n: (draw.randint(1, 7), *[_prime(draw, n**0.5)] * 2),
        "few_columns": lambda draw, n: (*[_prime(draw, n**0.5)] * 2, draw.randint(3, 7)),
        "shallow": lambda draw, n: (
            _prime(draw, n**0.5),
            draw.randint(3, 17),
            _prime(draw, n**0.5),
        ),
        "deep": lambda draw, n: _around(30 * n, draw.randint(17, 70), None, draw.randint(17, 70)),
    },
    # Heads, tokens and width.
    "heads": {
        "prime": lambda draw, n: _around(
            n // 4, None, _prime(draw, n**0.4), 8 * draw.randint(5, 12)
        ),
        "short": lambda draw, n: _around(n // 4, None, draw.randint(3, 17), 32),
    },
}
_LAYOUTS = {
    "matrix": ("dense", "transposed", "sliced", "expanded"),
    "cube": ("dense", "transposed", "sliced"),
    "image": ("dense", "channels_last"),
    "product": ("dense", "transposed"),
    "heads": ("dense",),
}


class Operands:
    def __init__(self, shape: Shape, layout: str, dtype: torch.dtype) -> None:
        self.shape, self._layout = shape, layout
        self.make = Inputs(1, dtype, None)
        self._count = itertools.count()

    def main(self, *shape: int) -> Tensor:
        """In the case's layout. Only an op's second operand is ever expanded."""
        shape, number = shape or self.shape, next(self._count)
        match self._layout:
            case "transposed":
                return self._normal(number, *shape[:-2], shape[-1], shape[-2]).mT
            case "sliced":
                return self._normal(number, *shape[:-1], shape[-1] + 3)[..., 1:-2]
            case "expanded" if number:
                return self._normal(number, shape[0], 1).expand(shape)
            case "channels_last":
                return self._normal(number, *shape).contiguous(memory_format=torch.channels_last)
        return self._normal(number, *shape)

    def _normal(self, number: int, *shape: int) -> Tensor:
        return self.make.normal(*shape).mul_(1 + number / 8)

    def along(self, axis: int) -> Tensor:
        return self.make.positive(self.shape[axis])

    def places(self, axis: int, *shape: int) -> Tensor:
        return self.make.integers(self.shape[axis], *shape)


@dataclass(frozen=True)
class Op:
    takes: str  # a key of `_SHAPES`
    function: Callable[..., Any]
    operands: Callable[[Operands], tuple[Tensor, ...]] = lambda make: (make.main(),)
    mutates: bool = False

    def layouts(self) -> Iterator[str]:
        return (x for x in _LAYOUTS[self.takes] if x != "expanded" or self.operands is _two)


def _two(make: Operands) -> tuple[Tensor, ...]:
    return make.main(), make.main()


def _scaled_along(axis: int, count: int = 2) -> Callable[[Operands], tuple[Tensor, ...]]:
    return lambda make: (make.main(), *(make.along(axis) for _ in range(count)))


def _factors(make: Operands) -> tuple[Tensor, ...]:
    rows, depth, columns = make.shape
    return make.make.normal(rows, depth), make.main(depth, columns) / depth**0.5, make.along(2)


def _filters(side: int, depthwise: bool = False) -> Callable[[Operands], tuple[Tensor, ...]]:
    def operands(make: Operands) -> tuple[Tensor, ...]:
        channels = make.shape[1]
        filters, depth = (channels, 1) if depthwise else (min(channels + 13, 72), channels)
        weight = make.make.normal(filters, depth, side, side) / (side * depth**0.5)
        return make.main(), weight, make.make.normal(filters)

    return operands


def _three(make: Operands) -> tuple[Tensor, ...]:
    return make.main(), make.main(), make.main()


def _momentum_step(parameter: Tensor, gradient: Tensor, momentum: Tensor) -> tuple[Tensor, ...]:
    momentum.mul_(0.9).add_(gradient)
    return parameter.add_(momentum, alpha=-1e-3), momentum


def _rmsprop_step(parameter: Tensor, gradient: Tensor, square: Tensor) -> tuple[Tensor, ...]:
    square.abs_().mul_(0.99).addcmul_(gradient, gradient, value=0.01)
    return parameter.addcdiv_(gradient, square.sqrt() + 1e-8, value=-1e-3), square


OPS = {
    # Pointwise
    "multiply_add": Op("matrix", lambda x, y: (x * y + 1).relu(), _two),
    "exp_log": Op("matrix", lambda x, y: x.exp() * (y.abs() + 1).log(), _two),
    "sin_tanh": Op("matrix", lambda x, y: x.sin() + y.tanh(), _two),
    "erf_pow": Op("matrix", lambda x, y: x.erf() * (y.abs() + 0.5) ** 1.7, _two),
    "select": Op("matrix", lambda x, y: torch.where(x > y, x, 0.1 * y).clamp(-1, 1), _two),
    "bias_mish": Op("matrix", lambda x, bias: F.mish(x + bias), _scaled_along(1, 1)),
    # Reductions
    "sum_first": Op("matrix", lambda x, y: (x * y).sum(0), _two),
    "sum_last": Op("matrix", lambda x, y: (x * y).sum(1), _two),
    "sum_middle": Op("cube", lambda x: x.square().sum(1)),
    "mean_all": Op("matrix", lambda x, y: (x - y).abs().mean(), _two),
    "max_ends": Op("cube", lambda x: x.amax((0, 2))),
    "variance_last": Op("matrix", lambda x: torch.var_mean(x, 1)),
    "logsumexp_middle": Op("cube", lambda x: x.logsumexp(1)),
    "argmax_last": Op("matrix", lambda x: x.argmax(1)),
    "argmin_first": Op("matrix", lambda x: tuple(x.min(0))),
    # Scans
    "cumsum_last": Op("matrix", lambda x: x.abs().cumsum(1)),
    "cumsum_first": Op("matrix", lambda x: x.abs().cumsum(0)),
    # Norms
    "softmax_last": Op("matrix", lambda x: x.softmax(1)),
    "softmax_middle": Op("cube", lambda x: x.softmax(1)),
    "layer_norm": Op("matrix", lambda x, w, b: F.layer_norm(x, w.shape, w, b), _scaled_along(1)),
    "rms_norm": Op("matrix", lambda x, w: F.rms_norm(x, w.shape, w), _scaled_along(1, 1)),
    "normalize": Op("image", lambda x: F.normalize(x, dim=1)),
    "batch_norm": Op(
        "image", lambda x, w, b: F.batch_norm(x, None, None, w, b, True).relu(), _scaled_along(1)
    ),
    "instance_norm": Op(
        "image", lambda x, w, b: F.instance_norm(x, None, None, w, b), _scaled_along(1)
    ),
    "group_norm": Op("image", lambda x, w, b: F.group_norm(x, 1, w, b), _scaled_along(1)),
    # Gathers and scatters
    "take_rows": Op(
        "matrix", lambda x, at: x[at] * 2, lambda m: (m.main(), m.places(0, m.shape[0]))
    ),
    "gather_last": Op(
        "matrix", lambda x, at: x.gather(1, at) + x, lambda m: (m.main(), m.places(1, *m.shape))
    ),
    "add_rows": Op(
        "matrix",
        lambda x, at: torch.zeros_like(x).index_add(0, at, x.abs()),
        lambda m: (m.main(), m.places(0, m.shape[0])),
    ),
    "scatter_add_last": Op(
        "matrix",
        lambda x, at: x.abs().scatter_add(1, at, x.square()),
        lambda m: (m.main(), m.places(1, *m.shape)),
    ),
    # Movement
    "pad": Op("matrix", lambda x: F.pad(x * 2, (1, 2, 1, 0))),
    "reflect": Op("image", lambda x: F.pad(x, (2, 2, 2, 2), mode="reflect")),
    "flip": Op("matrix", lambda x, y: x.flip(1) + y, _two),
    "roll": Op("matrix", lambda x: x.roll(2, 1) - x),
    "cat_last": Op("matrix", lambda x, y: torch.cat((x.relu(), y), 1), _two),
    "stack_last": Op("matrix", lambda x, y: torch.stack((x + y, x - y), -1), _two),
    "transpose": Op("matrix", lambda x: (x.t() * 2).contiguous()),
    "permute": Op("cube", lambda x: x.permute(2, 0, 1).contiguous() + 1),
    "triangle": Op("matrix", lambda x: x.tril(1) * 2),
    # Pooling and upsampling
    "max_pool": Op("image", lambda x: F.max_pool2d(x, 2)),
    "average_pool": Op("image", lambda x: F.avg_pool2d(x, 3, 1, 1)),
    "global_pool": Op("image", lambda x: x * F.adaptive_avg_pool2d(x, 1).sigmoid()),
    "nearest": Op("image", lambda x: F.interpolate(x, scale_factor=2).relu()),
    "bilinear": Op("image", lambda x: F.interpolate(x, scale_factor=2, mode="bilinear")),
    # Products
    "matmul": Op("product", lambda x, w, b: (x @ w + b).relu(), _factors),
    "convolution": Op("image", lambda x, w, b: F.conv2d(x, w, b, padding=1).relu(), _filters(3)),
    "pointwise_convolution": Op("image", lambda x, w, b: F.silu(F.conv2d(x, w, b)), _filters(1)),
    "depthwise": Op(
        "image",
        lambda x, w, b: F.conv2d(x, w, b, padding=1, groups=len(b)).relu(),
        _filters(3, depthwise=True),
    ),
    "attention": Op("heads", lambda q, k, v: (q @ k.mT / 8).softmax(-1) @ v, _three),
    # Optimizers
    "momentum": Op("matrix", _momentum_step, _three, mutates=True),
    "rmsprop": Op("matrix", _rmsprop_step, _three, mutates=True),
}

# Each keeps its operands' shape and scale, so that they chain in any order.
_STEPS: list[Callable[[Tensor, Tensor], Tensor]] = [
    lambda x, y: x + y,
    lambda x, y: x * y.sigmoid(),
    lambda x, y: F.gelu(x) - y,
    lambda x, y: torch.maximum(x, y.tanh()),
    lambda x, y: x - y.mean(1, keepdim=True),
    lambda x, y: x - y.mean(0),
    lambda x, y: x * (y.square().mean(1, keepdim=True) + 1).rsqrt(),
    lambda x, y: x + y.softmax(1),
    lambda x, y: x + y.flip(1),
    lambda x, y: torch.cat((x[:, 1:], y[:, :1]), 1),
    lambda x, y: x / (y.abs().amax(1, keepdim=True) + 1),
]


def _graph(draw: Random) -> Op:
    steps = [(draw.choice(_STEPS), draw.randrange(2 + n)) for n in range(draw.randint(3, 7))]

    def graph(x: Tensor, y: Tensor) -> Tensor:
        values = [y, x]
        for step, other in steps:
            values.append(step(values[-1], values[other]))
        return values[-1]

    return Op("matrix", graph, _two)


def _ops(seed: int) -> dict[str, Op]:
    return OPS | {f"graph{n}": _graph(Random(f"{seed} {n}")) for n in range(_GRAPHS)}


def case_names(seed: int | None, *, crossed: bool) -> list[str]:
    """Unless fully `crossed`, a few shapes for each op, each in a layout that the seed picks."""
    names = []
    for name, op in _ops(seed or 0).items():
        draw, shapes, layouts = Random(f"{seed} {name}"), list(_SHAPES[op.takes]), [*op.layouts()]
        pairs = list(itertools.product(shapes, layouts))
        if not crossed:
            for choices in (shapes, layouts):
                draw.shuffle(choices)
            pairs = list(zip(shapes[:_DRAWS_OF_EACH_OP], itertools.cycle(layouts)))
        names += [f"{name}/{shape}/{layout}" for shape, layout in pairs]
    return names


def awkward_workload(case: Case, settings: Settings) -> Workload:
    name, form, layout = case.name.split("/")
    op, draw = _ops(settings.seed or 0)[name], Random(f"{settings.seed} {case.name}")
    elements = round(2 ** draw.uniform(*map(math.log2, _ELEMENTS[case.size])))
    make = Operands(_SHAPES[op.takes][form](draw, elements), layout, DTYPES[case.dtype])
    return Workload(op.function, tuple(_moved(x, settings) for x in op.operands(make)), op.mutates)


def _moved(x: Tensor, settings: Settings) -> Tensor:
    """`Tensor.to` would make a sliced or expanded tensor dense."""
    storage = x.untyped_storage().to(device=torch.device(settings.device))
    place = x.storage_offset(), x.shape, x.stride()
    return x.new_empty(0, device=settings.device).set_(storage, *place)
