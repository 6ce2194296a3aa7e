"""Whole kernels for each instruction set."""

import pytest
import torch
import torch.nn.functional as F

from mfusion_backend import explain
from mfusion_backend.codegen.cpu import generator, isa
from mfusion_backend.runtime import jit
from mfusion_backend.toolchains import cpu
from tests.support import EXACT, assert_same, compile_with_report, whole_numbers


def every_loop_form(x, index):
    wide = x.float()
    return (
        (x + x.flip(1)).relu(),
        torch.stack([x[:, ::2], -x[:, ::2]], -1),
        wide.sum(1) + x.amax(1),
        wide.sum(0),
        wide.cumsum(1) + wide.cumsum(0),
        x.t().contiguous(),
        x[:, index] * 2,
        F.pad(x, (1, 1))[:, index] + 1,
        x[:, ::7] + 1,
        x > 0,
    )


def arguments(rows, columns, dtype):
    return whole_numbers(rows, columns, dtype=dtype), torch.randint(columns, (columns + 1,))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8, torch.float64])
@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
def test_each_vector_width_is_right_on_both_sides_of_a_tail(monkeypatch, dtype, vector_bytes):
    """The host runs the loops of any width: LLVM splits vectors that are too wide for it."""
    host = isa.host_isa()

    class Widened(isa.Isa):
        has_avx512 = host.has_avx512 and vector_bytes == 64

    widened = Widened(host.triple, host.cpu, host.features, vector_bytes)
    monkeypatch.setattr(cpu, "host_isa", lambda: widened)
    compiled, report = compile_with_report(every_loop_form, dynamic=True)
    for shape in [(37, 150), (16, 64), (17, 65), (63, 15), (2, 31)]:
        assert_same(compiled, every_loop_form, *arguments(*shape, dtype), **EXACT)
    assert report.kernels
    assert not report.fallbacks


@pytest.mark.parametrize("columns", [2, 7, 16, 31, 33, 100, 1025, 4099])
def test_static_tails(columns):
    compiled, report = compile_with_report(every_loop_form)
    assert_same(compiled, every_loop_form, *arguments(19, columns, torch.float16), **EXACT)
    assert report.kernels
    assert not report.fallbacks


@pytest.mark.parametrize(
    ("target", "register"), [(isa.AVX512, "zmm"), (isa.AVX2, "ymm"), (isa.NEON, ".4s")]
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_kernels_compile_to_vector_code(monkeypatch, target, register, dynamic):
    sources = []

    def generate(name, kernel, _, hints, host, fast):
        tiling = generator.cpu_target(target)
        sources.append(generator.generate(name, kernel, tiling, hints, target, fast).source)
        return generator.generate(name, kernel, tiling, hints, host, fast)

    monkeypatch.setattr(cpu, "generate", generate)

    def function(x, index):
        return every_loop_form(x, index), F.gelu(x).softmax(1)

    compile_with_report(function, dynamic=dynamic)[0](*arguments(37, 150, torch.bfloat16))
    assert register in "".join(jit.assembly(source, target) for source in sources)


def test_generated_code_is_the_same_every_time():
    args = arguments(37, 150, torch.float32)
    first, second = ([k.source for k in explain(every_loop_form, *args).kernels] for _ in range(2))
    assert first == second != []
