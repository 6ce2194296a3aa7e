"""Programs that need a special form on the NPU, for the interpreter and the compiler alike."""

import torch
import torch.nn.functional as F

from tests.support import whole_numbers


def five_points(x):
    return x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:] - x[1:-1, 1:-1]


def pool(x):
    return F.max_pool2d(x, 3, 2, 1)


def centred_differences(x):
    steps = x[:, 1:] - x[:, :-1]
    return steps - steps.amax(1, keepdim=True)


# Each is a function and the shape of its argument.
WINDOWS = {
    "pool": (pool, (2, 3, 75, 112)),
    "pool, channels last": (lambda x: pool(x.permute(0, 3, 1, 2)), (2, 21, 20, 40)),
    "dilated pool": (lambda x: F.max_pool2d(x, 2, 1, dilation=3), (3, 30, 50)),
    "stencil": (five_points, (150, 701)),
    "taps over rows": (lambda x: x[:, 2:] + 2 * x[:, 1:-1] - x[:, :-2], (2, 90, 304)),
    "taps over slices of rows": (lambda x: x[2:, :200] + x[1:-1, :200] - x[:-2, :200], (90, 400)),
    "differences": (lambda x: x.diff(), (50_001,)),
    "differences under a reduction": (centred_differences, (70, 333)),
    "long rows of differences": (centred_differences, (2, 30_000)),
}


def crossing(x):
    return x.t().reshape(x.shape).t().contiguous()


def int64(*shape):
    return torch.randint(-(2**63), 2**63 - 1, shape)


# Each is a function and a way to make its argument.
ONCE_SCALAR = {
    "crossing axes": (crossing, lambda: whole_numbers(40, 60)),
    "crossing axes twice": (lambda x: crossing(crossing(x) + x.t()), lambda: whole_numbers(12, 30)),
    "a slice of repeats": (
        lambda x: x.repeat_interleave(3, 1)[:, 1:-1] + 1,
        lambda: whole_numbers(5, 70),
    ),
    "every other int64": (lambda x: x[:, ::2] ^ 1, lambda: int64(4, 128)),
    "pairs of int64": (
        lambda x: torch.stack([x[1::2], x[::2] ^ x[1::2]], 1),
        lambda: int64(128),
    ),
    "int64 by constants": (
        lambda x: (x % 5, x // -7, x.fmod(2**15), x.div(2**15 - 1, rounding_mode="trunc")),
        lambda: torch.cat([int64(60), torch.tensor([-(2**63), 2**63 - 1, -1, 0, 35, -(2**32)])]),
    ),
    "int8 remainders": (lambda x: x % 5, lambda: torch.arange(-128, 128).to(torch.int8)),
    "a scan of a cat": (lambda x: torch.cat([x[:1], x]).cumsum(0), lambda: whole_numbers(70)),
    "a scan of a column": (lambda x: x[:, 1].cumsum(0), lambda: whole_numbers(70, 3)),
}
