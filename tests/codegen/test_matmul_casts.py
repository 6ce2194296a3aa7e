"""A matmul accumulates in its own dtype, whichever dtype its operands were cast from."""

import pytest
import torch

from mfusion_backend import fuse
from tests.support import EXACT, check, whole_numbers


@pytest.mark.parametrize(
    "source_dtype, matmul_dtype",
    [
        (torch.int8, torch.float32),
        (torch.float16, torch.int32),
        (torch.bfloat16, torch.float32),
    ],
)
def test_a_matmul_of_two_casts(machine, source_dtype, matmul_dtype):
    if machine.is_device and not matmul_dtype.is_floating_point:
        pytest.skip("eager has no such matmul on a device")

    def program(a, b):
        with fuse.by_register():
            return a.to(matmul_dtype) @ b.to(matmul_dtype) + 1

    a, b = ((whole_numbers(*shape) / 2).to(source_dtype) for shape in ((20, 24), (24, 17)))
    check(program, a, b, kernels=1, **EXACT)
