"""The ops that the lowering tests compare with eager, by family.

Each takes two tensors of one shape and dtype. A family compiles as one function, since every
`torch.compile` has a fixed cost.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F

Op = Callable[[torch.Tensor, torch.Tensor], Any]
FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
COMMON_FLOATS = FLOATS[:2]
INTEGERS = (torch.int64, torch.int8, torch.uint8)


@dataclass(frozen=True)
class Family:
    dtypes: tuple[torch.dtype, ...]
    exact: dict[str, Op] = field(default_factory=dict)  # bit for bit, but for the sign of a NaN
    close: dict[str, Op] = field(default_factory=dict)
    shape: tuple[int, ...] | None = None  # None: every pair of special values, or any other shape
    differentiable: bool = False
    dynamic: bool = True  # False where symbolic sizes take long to compile


def unary(*names: str, namespace: Any = torch) -> dict[str, Op]:
    return {name: lambda a, b, op=getattr(namespace, name): op(a) for name in names}  # noqa: B008


def binary(*names: str) -> dict[str, Op]:
    return {name: getattr(torch, name) for name in names}


def ramp(x: torch.Tensor, axis: int, count: int = 5) -> torch.Tensor:
    """Valid positions along an axis of `x`, some of them repeated."""
    return torch.arange(count) * 2 % x.shape[axis]


def classes(x: torch.Tensor) -> torch.Tensor:
    return ramp(x, 1, x.shape[0])


def written(x: torch.Tensor, key: Any, value: Any) -> torch.Tensor:
    x = x.clone()
    x[key] = value
    return x


def batch_norm(a: torch.Tensor, b: torch.Tensor, training: bool) -> Any:
    weight, bias = b[0, :, 0, 0], b[0, :, 0, 1]
    mean, variance = b[1, :, 0, 0].detach().clone(), b[1, :, 0, 1].detach().abs() + 0.5
    return F.batch_norm(a, mean, variance, weight, bias, training), mean, variance


FAMILIES = {
    "arithmetic": Family(
        FLOATS,
        exact={
            **binary("add", "sub", "mul", "div", "copysign", "eq", "ne", "lt", "le", "gt", "ge"),
            **unary("neg", "abs", "sign", "reciprocal", "floor", "ceil", "trunc", "round"),
            **unary("isnan", "isinf", "isposinf", "isfinite", "logical_not", "nan_to_num", "relu"),
            "scalars": lambda a, b: (a + 0.1, 0.1 - a, a * 0.1, a / 0.3, a > 0.1, a == 0.1),
            "0-d operands": lambda a, b: (a * torch.tensor(0.1), a + torch.tensor(0.1)),
            "powers": lambda a, b: (a**0, a**1, a**2, a**-1),
            "clamp": lambda a, b: (a.clamp(-1, 2.1), a.clamp_min(0), a.clamp_max(0.1)),
            "where": lambda a, b: (torch.where(a > b, a, 0.1), a.masked_fill(b < 0, -math.inf)),
            "casts": lambda a, b: (a.half().float(), a.bfloat16(), a.double(), a.bool()),
        },
        close={
            **binary("maximum", "minimum", "fmax", "fmin"),
            "alpha": lambda a, b: (torch.add(a, b, alpha=0.3), torch.rsub(a, b, alpha=2)),
            "powers": lambda a, b: (a**3, a**-2, a**0.5, a**-0.5, a**1.7, 2**a, a**b),
            "lerp": lambda a, b: (torch.lerp(a, b, 0.2), torch.lerp(a, b, 0.9)),
            "addcmul": lambda a, b: (torch.addcmul(a, a, b, value=0.3), torch.addcdiv(a, a, b)),
            "clamp": lambda a, b: a.clamp(b, b + 1),
        },
    ),
    "division": Family(
        FLOATS,
        exact={
            "floor": lambda a, b: (a // b, a // 0.3),
            "trunc": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
            "remainder": lambda a, b: (a % b, a % -0.3, torch.fmod(a, b)),
        },
    ),
    "functions": Family(
        COMMON_FLOATS,
        close={
            **unary("sqrt", "rsqrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p"),
            **unary("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "erf"),
            **unary("asinh", "acosh", "atanh", "erfc", "frac", "logit", "deg2rad"),
            **binary("atan2", "hypot", "logaddexp", "xlogy"),
        },
    ),
    "activations": Family(
        COMMON_FLOATS,
        close={
            **unary("relu", "sigmoid", "tanh", "silu", "gelu", "mish", "elu", "selu", namespace=F),
            **unary("celu", "leaky_relu", "softplus", "logsigmoid", "hardtanh", namespace=F),
            **unary("hardswish", "hardsigmoid", "hardshrink", "softshrink", namespace=F),
            "gelu tanh": lambda a, b: F.gelu(a, approximate="tanh"),
            "glu": lambda a, b: F.glu(torch.cat([a, b], 1), 1),
        },
        shape=(5, 19),
        differentiable=True,
    ),
    "integers": Family(
        INTEGERS,
        exact={
            **binary("add", "sub", "mul", "maximum", "lt", "bitwise_and", "bitwise_xor"),
            **unary("neg", "abs", "sign", "bitwise_not", "floor", "relu", "signbit"),
            "division": lambda a, b: (a // (b | 3), a % (b | 1), a // 4, a % 7),
            "shifts": lambda a, b: (a << 3, a >> (b & 7)),
            "powers": lambda a, b: (a**2, a**3, a**5),
            "promotion": lambda a, b: (a * 0.5, a / 3, a + 300, a < 0.5, a + torch.tensor(3)),
            "alpha": lambda a, b: torch.sub(a, b, alpha=3),
            "totals": lambda a, b: (a.sum(), a.prod(), a.cumsum(-1), a.any(), a.all()),
        },
    ),
    "bools": Family(
        (torch.bool,),
        exact={
            **binary("add", "mul", "maximum", "lt", "logical_and", "logical_or", "logical_xor"),
            "others": lambda a, b: (~a, a + 1, a * 0.5, a.sum(), a.cumsum(-1), a.all()),
        },
    ),
    "views": Family(
        COMMON_FLOATS,
        exact={
            "reshape": lambda a, b: (a.flatten(1) * 2, a.transpose(0, 2).reshape(-1), a[None] * 2),
            "slice": lambda a, b: (a[1:, ::2, -3:] * 2, a[-1, 1] * 2, a[:, 9:] * 2),
            "split": lambda a, b: [x * 2 for x in (*a.split([1, a.shape[1] - 1], 1), a[0])],
            "windows": lambda a, b: (a.unfold(2, 3, 2) * 2, a.diagonal(1, 0, 2) * 2),
            "join": lambda a, b: (torch.cat([a, b[:, 1:]], 1), torch.stack([a, b], -1)),
            "move": lambda a, b: (a.flip(0, 2), a.roll((1, -2), (0, 2)), a.roll(3)),
            "repeat": lambda a, b: (a.repeat(2, 1, 1, 2), a.repeat_interleave(2, 1)),
            "write": lambda a, b: (written(a, 1, b[0]), written(a, (..., slice(1, None, 2)), 3)),
            "triangles": lambda a, b: (a.tril(), a.triu(2)),
            "strided": lambda a, b: (a * 2).as_strided((3, 3), (2, 1), 1) * 2,
            "pad": lambda a, b: (F.pad(a, (2, -1, 0, 1), value=7), F.pad(a, (1, 2), "circular")),
            "edges": lambda a, b: [F.pad(a, (2, 1, 1, -1), m) for m in ("reflect", "replicate")],
        },
        shape=(3, 4, 7),
        differentiable=True,
    ),
    "creation": Family(
        COMMON_FLOATS,
        exact={
            "filled": lambda a, b: (torch.zeros_like(a), a.new_ones(3), torch.full_like(a, 0.1)),
            "ramps": lambda a, b: (torch.arange(a.shape[1]), torch.arange(9, 2, -2, dtype=a.dtype)),
            "eye": lambda a, b: torch.eye(a.shape[0], dtype=a.dtype),
            "sizes": lambda a, b: (a / math.sqrt(a.shape[1]), a * a.shape[0], a + 1 / a.shape[1]),
            "bits": lambda a, b: a.float().view(torch.int32) + 1,
        },
        close={"fractions": lambda a, b: (torch.arange(0, 2, 0.3), torch.linspace(-1, 2, 9))},
        shape=(3, 7),
    ),
    "reductions": Family(
        COMMON_FLOATS,
        exact={
            "extremes": lambda a, b: (a.amax(1), a.amin((0, 2), True), a.max(), a.aminmax(dim=0)),
            "positions": lambda a, b: (a.round().argmax(2), a.argmin(), a.max(1, True)[1]),
            "running": lambda a, b: (a.detach().round().cummax(2)[1], a.cummin(0)[0]),
        },
        close={
            "sums": lambda a, b: (a.sum(), a.sum((0, 2)), a.mean(-1, True), a.logsumexp(1)),
            "spread": lambda a, b: (a.var(2), a.std((0, 1), correction=0), torch.var_mean(a)),
            "norms": lambda a, b: [torch.linalg.vector_norm(a, p, 2) for p in (1, 2, 3, math.inf)],
            "scans": lambda a, b: (a.cumsum(2), a.detach().cumprod(0), a.detach().prod(0)),
        },
        shape=(3, 4, 19),
        differentiable=True,
    ),
    "norms": Family(
        COMMON_FLOATS,
        close={
            "softmax": lambda a, b: (a.softmax(-1), a.softmax(1), a.log_softmax(-1)),
            "layer": lambda a, b: F.layer_norm(a, a.shape[-1:], b[0, 0, 0], b[0, 0, 1]),
            "plain layer": lambda a, b: F.layer_norm(a, a.shape[-2:]),
            "rms": lambda a, b: F.rms_norm(a, a.shape[-1:], b[0, 0, 0]),
            "group": lambda a, b: F.group_norm(a, 2, b[0, :, 0, 0], b[0, :, 0, 1]),
            "batch": lambda a, b: (batch_norm(a, b, True), batch_norm(a, b, False)),
            "instance": lambda a, b: F.instance_norm(a),
        },
        shape=(3, 4, 5, 9),
        differentiable=True,
    ),
    "losses": Family(
        COMMON_FLOATS,
        close={
            "cross entropy": lambda a, b: [
                F.cross_entropy(a, classes(a), weight, ignore_index=2, reduction=reduction)
                for weight, reduction in ((None, "mean"), (b[0].detach().abs(), "none"))
            ],
            "distances": lambda a, b: [f(a, b) for f in (F.mse_loss, F.huber_loss, F.l1_loss)],
            "binary": lambda a, b: F.binary_cross_entropy_with_logits(a, b.detach().sigmoid()),
        },
        shape=(6, 11),
        differentiable=True,
    ),
    "indexing": Family(
        COMMON_FLOATS,
        exact={
            "embedding": lambda a, b: F.embedding(ramp(a, 1), a[0], padding_idx=0),
            "select": lambda a, b: (a.index_select(1, ramp(a, 1)), a.take(ramp(a, 0) - 1)),
            "gather": lambda a, b: a.gather(2, b.argmax(2, keepdim=True)),
            "advanced": lambda a, b: (a[:, ramp(a, 1) - 1], a[ramp(a, 0), :, ramp(a, 2)[:, None]]),
            "put": lambda a, b: (written(a, torch.arange(2) - 1, b[:2]), written(a, b > 0, 3)),
            "scatter": lambda a, b: a.scatter(2, b.argmax(2, keepdim=True), b[..., :1]),
            "copy": lambda a, b: a.index_copy(1, torch.arange(2), b[:, :2]),
        },
        close={
            "add": lambda a, b: a.index_add(2, ramp(a, 1), b[..., :5], alpha=2),
            "reduce": lambda a, b: [
                a.detach().scatter_reduce(1, (b > 0).long(), b.detach(), how, include_self=False)
                for how in ("sum", "prod", "mean", "amax")
            ],
        },
        shape=(3, 4, 7),
        differentiable=True,
    ),
    "pooling": Family(
        COMMON_FLOATS,
        exact={
            "max": lambda a, b: F.max_pool2d(a.round(), 3, 2, 1, return_indices=True),
            "dilated": lambda a, b: F.max_pool2d(a, (2, 3), 2, dilation=2, ceil_mode=True),
            "nearest": lambda a, b: [F.interpolate(a, scale_factor=2), F.interpolate(a, (5, 4))],
            "unfold": lambda a, b: F.unfold(a, (2, 3), dilation=2, padding=1, stride=(1, 2)),
            "shuffle": lambda a, b: F.pixel_shuffle(a, 2),
        },
        close={
            "average": lambda a, b: (F.avg_pool2d(a, 2), F.avg_pool2d(a, 3, 2, 1, True, False)),
            "bilinear": lambda a, b: F.interpolate(a, scale_factor=2, mode="bilinear"),
        },
        shape=(2, 4, 8, 9),
        differentiable=True,
    ),
    "searches": Family(
        COMMON_FLOATS,
        exact={
            "searchsorted": lambda a, b: [
                torch.searchsorted(a.t(), b, right=right) for right in (False, True)
            ],
            "bucketize": lambda a, b: torch.bucketize(a, b[0, :5], out_int32=True),
            "isin": lambda a, b: (torch.isin(a, b[0, 3:]), torch.isin(a, 1.0, invert=True)),
            "repeats": lambda a, b: a[:4].repeat_interleave(torch.arange(4), 0, output_size=6),
        },
        close={"logcumsumexp": lambda a, b: ((b * 9).logcumsumexp(1), a.flatten().logcumsumexp(0))},
        dynamic=False,
    ),
    "vectors": Family(
        COMMON_FLOATS[:1],
        close={
            "dot": lambda a, b: (a[0].dot(b[1]), torch.addmv(a[:, 0], a, b[0], alpha=2, beta=0.5)),
            "distances": lambda a, b: (torch.cdist(a, b, 1), F.pdist(a), F.pdist(a, 3)),
            "windows": lambda a, b: (torch.hann_window(a.shape[0]), torch.hamming_window(5, False)),
        },
        shape=(6, 19),
    ),
    "bags": Family(
        COMMON_FLOATS[:1],
        close={
            "ragged": lambda a, b: [
                F.embedding_bag(
                    ramp(a, 0, 9), a, torch.arange(4) // 2 * 5, mode=mode, padding_idx=2
                )
                for mode in ("sum", "mean", "max")
            ],
            "even": lambda a, b: [
                F.embedding_bag(ramp(a, 0, 12).view(3, 4), a, mode=mode) for mode in ("sum", "max")
            ],
        },
        shape=(6, 19),
        differentiable=True,
    ),
    "sampling": Family(
        COMMON_FLOATS[:1],
        close={
            "grid": lambda a, b: [
                F.grid_sample(a, b[..., :2], *settings)
                for settings in (("bilinear", "zeros", False), ("bicubic", "reflection", True))
            ],
            "ties": lambda a, b: F.grid_sample(
                a, (b[..., :2] * 5).round() / 10, "nearest", "border", False
            ),
        },
        shape=(2, 3, 4, 5),
        differentiable=True,
        dynamic=False,
    ),
    "antialiasing": Family(
        COMMON_FLOATS[:1],
        close={
            mode: lambda a, b, mode=mode: [
                F.interpolate(a, **how, mode=mode, antialias=True)
                for how in ({"size": (4, 25)}, {"scale_factor": 0.3}, {"size": (11, 7)})
            ]
            for mode in ("bilinear", "bicubic")
        },
        shape=(2, 3, 11, 19),
        dynamic=False,
    ),
    "adaptive pooling": Family(
        FLOATS[:1],
        exact={"max": lambda a, b: [F.adaptive_max_pool2d(a, size) for size in ((4, 3), 5)]},
        close={"average": lambda a, b: [F.adaptive_avg_pool2d(a, n) for n in (1, (4, 3), 5)]},
        shape=(2, 4, 8, 9),
        differentiable=True,
        dynamic=False,
    ),
}
