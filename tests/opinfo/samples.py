"""PyTorch's OpInfo samples, numbered so that any process makes the same ones."""

import functools
import random
from dataclasses import dataclass

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_utils import set_rng_seed
from torch.utils._pytree import tree_map_only

from tests.support import twin

OPS = {op.full_name: op for op in op_db}
MODES = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "int64": torch.int64,
    "bool": torch.bool,
    "gradients": torch.float32,
}


@dataclass(frozen=True)
class Batch:
    """Samples of one op that are compiled as one graph."""

    op: str
    mode: str
    numbers: tuple[int, ...]

    def singles(self):
        return [Batch(self.op, self.mode, (number,)) for number in self.numbers]


@functools.lru_cache(maxsize=1)
def samples_of(name, mode):
    op, dtype, is_backward = OPS[name], MODES[mode], mode == "gradients"
    dtypes = op.supported_backward_dtypes("cpu") if is_backward else op.supported_dtypes("cpu")
    if dtype not in dtypes or (is_backward and not op.supports_autograd):
        return []
    set_rng_seed(0)
    # `op.sample_inputs` gives the same, but first searches the stack for a test, which is slow.
    return list(op.sample_inputs_func(op, "cpu", dtype, is_backward))


def shuffled_numbers(name, mode):
    """Neighbouring samples differ in one setting, so a prefix of this order covers more."""
    count = len(samples_of(name, mode))
    return random.Random(f"{name} {mode}").sample(range(count), count)


def arguments(sample, *, widened=False):
    """A fresh copy. A tensor that is passed twice stays one tensor."""

    @functools.cache
    def copy(x):
        if widened and x.is_floating_point():
            return x.detach().double().requires_grad_(x.requires_grad)
        if x.layout != torch.strided or x.is_conj() or x.is_neg():
            return x.detach().clone().requires_grad_(x.requires_grad)
        return twin(x)

    call = tree_map_only(torch.Tensor, copy, ((sample.input, *sample.args), sample.kwargs))
    if widened:
        return tree_map_only(
            torch.dtype, lambda x: torch.double if x.is_floating_point else x, call
        )
    return call
