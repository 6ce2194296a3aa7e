"""Loop bodies whose index expressions nest when Dynamo unrolls the loop, for `benchmarks.growth`.

Each takes the previous result `x`, a fixed tensor `w` of the first `x`'s shape, and the step's
index.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

SHAPE = (12, 20)

Step = Callable[[Tensor, Tensor, int], Tensor]
STEPS: dict[str, Step] = {}


def register_step(step: Step) -> Step:
    STEPS[step.__name__] = step
    return step


@register_step
def reshape_and_transpose(x: Tensor, w: Tensor, index: int) -> Tensor:
    rows, columns = w.shape
    return x.reshape(columns, rows).T.reshape(columns, rows).T + 1


@register_step
def permute_without_arithmetic(x: Tensor, w: Tensor, index: int) -> Tensor:
    return x.T.reshape(w.shape)


@register_step
def append_column(x: Tensor, w: Tensor, index: int) -> Tensor:
    return torch.cat([x, x[:, -1:] * 0.5 + x.mean(1, keepdim=True) * 0.25], 1)


@register_step
def append_scaled_column(x: Tensor, w: Tensor, index: int) -> Tensor:
    return torch.cat([x * 0.99, w[:, :1]], 1)


@register_step
def shift_window(x: Tensor, w: Tensor, index: int) -> Tensor:
    return torch.cat([x[:, 1:], (x[:, :1] + x[:, -1:]) * 0.5], 1)


@register_step
def assign_column(x: Tensor, w: Tensor, index: int) -> Tensor:
    x = x.clone()
    x[:, index % 20] = x[:, (index - 1) % 20] * 0.5 + w[:, index % 20]
    return x


@register_step
def assign_block(x: Tensor, w: Tensor, index: int) -> Tensor:
    x = x.clone()
    x[index % 9 : index % 9 + 3, index % 7 : index % 7 + 5] *= 0.9
    return x


@register_step
def assign_element(x: Tensor, w: Tensor, index: int) -> Tensor:
    row, column = divmod(index % 209, 19)
    x = x.clone()
    x[row + 1, column + 1] = x[row, column + 1].maximum(x[row + 1, column]) + w[row, column]
    return x


@register_step
def assign_row_from_all(x: Tensor, w: Tensor, index: int) -> Tensor:
    x = x.clone()
    x[index % 12] = (x * w).mean(0)
    return x


@register_step
def assign_strided(x: Tensor, w: Tensor, index: int) -> Tensor:
    x = x.clone()
    x[:, index % 2 :: 2] += x[:, 1 - index % 2 :: 2] * 0.01
    return x


@register_step
def update_diagonal(x: Tensor, w: Tensor, index: int) -> Tensor:
    return x.diagonal_scatter(x.diagonal(index % 5) * 0.9, index % 5)


@register_step
def put_rows(x: Tensor, w: Tensor, index: int) -> Tensor:
    rows = torch.arange(3) * 3 + (w[:3, 0] > 0)
    return x.index_put((rows,), x[rows + 1] * 0.5)


@register_step
def pad_constant(x: Tensor, w: Tensor, index: int) -> Tensor:
    return F.pad(x, (1, 1, 1, 1), value=0.5) * 0.9


@register_step
def pad_reflect(x: Tensor, w: Tensor, index: int) -> Tensor:
    return F.pad(x[None], (2, 1, 1, 2), mode="reflect")[0, :-3, 3:] * 0.9


@register_step
def pad_circular(x: Tensor, w: Tensor, index: int) -> Tensor:
    return F.pad(x[None], (1, 1, 1, 1), mode="circular")[0, 2:, 2:] * 0.9


@register_step
def roll_both_axes(x: Tensor, w: Tensor, index: int) -> Tensor:
    return x.roll((1, 3), (0, 1)) + w


@register_step
def roll_stencil(x: Tensor, w: Tensor, index: int) -> Tensor:
    return (x.roll(1, 0) + x.roll(-1, 0) + x.roll(1, 1) + x.roll(-1, 1)) * 0.25


@register_step
def padded_stencil(x: Tensor, w: Tensor, index: int) -> Tensor:
    x = F.pad(x, (1, 1, 1, 1))
    return (x[2:, 1:-1] + x[:-2, 1:-1] + x[1:-1, 2:] + x[1:-1, :-2]) * 0.25


@register_step
def flip_diamond(x: Tensor, w: Tensor, index: int) -> Tensor:
    return (x.flip(index % 2) + x) * 0.5


@register_step
def reshape_diamond(x: Tensor, w: Tensor, index: int) -> Tensor:
    return (x.T.reshape(w.shape) + x) * 0.5


@register_step
def gather_columns(x: Tensor, w: Tensor, index: int) -> Tensor:
    return x.gather(1, (w.abs() * 7).long().clamp(max=19)) + 1


@register_step
def gather_diamond(x: Tensor, w: Tensor, index: int) -> Tensor:
    return x.gather(1, (x > 0).long()) - w


@register_step
def stack_halves(x: Tensor, w: Tensor, index: int) -> Tensor:
    left, right = x.chunk(2, 1)
    return torch.stack([left + right, left - right], 2).flatten(1) * 0.7


@register_step
def where_shifted(x: Tensor, w: Tensor, index: int) -> Tensor:
    return torch.where(w > 0, x.roll(1, 1), x)


@register_step
def max_pool(x: Tensor, w: Tensor, index: int) -> Tensor:
    return F.max_pool2d(x[None], 3, 1, 1)[0] - w


@register_step
def average_pool(x: Tensor, w: Tensor, index: int) -> Tensor:
    return F.avg_pool2d(x[None], 3, 1, 1)[0]


@register_step
def shuffle_pixels(x: Tensor, w: Tensor, index: int) -> Tensor:
    return F.pixel_shuffle(x.reshape(4, 3, -1), 2).reshape(w.shape) + 1


@register_step
def repeat_and_slice(x: Tensor, w: Tensor, index: int) -> Tensor:
    return x.repeat(1, 2)[:, 3 : 3 + w.shape[1]] + 1


@register_step
def cumulative_sum(x: Tensor, w: Tensor, index: int) -> Tensor:
    return x.cumsum(index % 2) * 0.05 + w


@register_step
def normalize_alternately(x: Tensor, w: Tensor, index: int) -> Tensor:
    return x - x.logsumexp(index % 2, keepdim=True)


@register_step
def recurrent_cell(x: Tensor, w: Tensor, index: int) -> Tensor:
    gate, update = (x @ w.T @ w * 0.02 + w[index % 12]).chunk(2, 1)
    return torch.cat([gate.sigmoid() * x[:, :10], update.tanh()], 1)
