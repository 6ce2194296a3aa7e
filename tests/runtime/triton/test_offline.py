"""The vendors' compilers, with no device."""

from dataclasses import replace

import pytest

from mfusion_backend.codegen.chips import ascend_chip, cuda_chip
from mfusion_backend.runtime.triton import workers
from mfusion_backend.runtime.triton.offline import check, check_all
from tests.runtime.triton.programs import needs_ascend, needs_triton, program

A2, A5, H100 = ascend_chip("Ascend910B4"), ascend_chip("Ascend950PR_9589"), cuda_chip(90, 132)
INCREMENT = """
for start in range(tl.program_id(0) * BLOCK, n, tl.num_programs(0) * BLOCK):
    j = start + i
    tl.store(out + j, tl.load(x + {index}, j < n) + 1, j < n)
"""


def increment(block=1024, type="fp32", index="j"):
    signature = {"x": f"*{type}", "out": f"*{type}", "n": "i32"}
    return program(INCREMENT.format(index=index), signature, block=block)


@needs_ascend
@pytest.mark.parametrize("chip", [A2, A5], ids=lambda chip: chip.arch)
def test_ascend_verdicts(chip):
    programs = [increment(), increment(1 << 16), increment(index="j % n * 3 + j // n"), increment()]
    plain, huge, scattered, repeated = check_all(programs, chip)
    assert plain.accepted and plain.multibuffered and not plain.scalar_loops and not plain.simt
    assert 4096 <= plain.ub_bytes <= chip.on_chip_bytes
    assert not plain.ir and repeated is plain
    assert not huge.accepted and huge.does_not_fit
    assert scattered.simt if chip is A5 else scattered.scalar_loops


@needs_ascend
def test_ascend_does_not_change_the_cuda_compiler():
    verdict = check(increment(type="fp64"), A2)
    assert not verdict.accepted and not verdict.does_not_fit
    assert check(increment(type="fp64"), H100).accepted


@needs_ascend
def test_the_late_ir_comes_on_request():
    assert "func.func @kernel" in check(increment(), A2, uses_cache=True, keeps_ir=True).ir


@needs_triton
def test_cuda_uses_alignment_and_counts_registers():
    aligned = replace(increment(), aligned=("x", "out", "n"))
    plain, wide = check_all([increment(), aligned], H100, keeps_ir=True)
    assert plain.registers > 0 and plain.spilled_bytes == 0
    assert "ld.global.v4" in wide.ir and "ld.global.v4" not in plain.ir


@pytest.mark.parametrize(
    "chip", [pytest.param(A2, marks=needs_ascend), pytest.param(H100, marks=needs_triton)]
)
def test_a_mistake_is_a_rejection(chip):
    verdict = check(program("tl.store(out + i, missing)", {"out": "*fp32"}), chip)
    assert "missing is not defined" in verdict.error and not verdict.does_not_fit


@needs_triton
def test_verdicts_are_kept_on_request(monkeypatch):
    first = check(increment(), H100, uses_cache=True)
    monkeypatch.setattr(workers, "ask", lambda *arguments: {"error": "asked"})
    assert check(increment(), H100, uses_cache=True) == first
    assert check(increment(), H100).error == "asked"
    assert check(increment(512), H100, uses_cache=True).error == "asked"
    monkeypatch.undo()
    assert check(increment(512), H100, uses_cache=True).accepted
