"""Blocks of every width are transposed in registers, in both directions."""

import pytest
import torch

from tests.support import EXACT, check, compile_with_report, whole_numbers

LENGTHS = [2, 3, 5, 7, 9, 13, 17, 21, 44]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8, torch.float64])
@pytest.mark.parametrize("gap", [0, 3])
def test_short_rows_become_columns_and_back(dtype, gap):
    def both_ways(tall, wide):
        return [(x.t() + 1).contiguous() for x in (*tall, *wide)]

    tall = [whole_numbers(333, n + gap, dtype=dtype)[:, :n] for n in LENGTHS]
    wide = [whole_numbers(n, 333 + gap, dtype=dtype)[:, :333] for n in LENGTHS]
    report = check(both_ways, tall, wide, **EXACT)
    assert sum("transpose" in kernel.tile_program for kernel in report.kernels) > len(LENGTHS)


def test_a_length_that_varies_may_fall_below_a_block():
    def turned(x):
        return (x.t() * 2).contiguous()

    compiled, report = compile_with_report(turned)
    for rows in (200, 17, 5, 2):
        x = whole_numbers(7, rows)
        torch._dynamo.mark_dynamic(x, 1)
        assert torch.equal(compiled(x), turned(x))
    (kernel,) = report.kernels
    assert "transpose" in kernel.tile_program and not report.fallbacks
