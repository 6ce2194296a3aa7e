"""What the element layer compiles to on each instruction set."""

import re

import pytest
import torch

from mfusion_backend.codegen.cpu.isa import AVX2, AVX512, NEON, SSE2, describe
from mfusion_backend.ir.graph import DTYPES, HALF_TYPES
from mfusion_backend.ir.pointwise import POINTWISE
from tests.codegen.vector_harness import assembly

F32 = torch.float32
TARGETS = {"sse2": SSE2, "avx2": AVX2, "avx512": AVX512, "neon": NEON}
RUNTIME_HELPER = re.compile(r"\b__[a-z]\w+")


def vector_instructions(text):
    """The mnemonics in an x86 kernel's loop, but for moves."""
    loop = text[text.index("Loop Header") :] if "Loop Header" in text else text.split(".LBB0_")[2]
    names = re.findall(r"^\t(v\w+)", loop, re.MULTILINE)
    return [name for name in names if not re.match("vmov|vp?broadcast|vzeroupper", name)]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("target", ["avx512", "neon"])
def test_everything_compiles(target, dtype):
    isa = TARGETS[target]

    def body(vectors, mask, *xs):
        rows = {name: row for name, row in POINTWISE.items() if dtype in row.dtypes}
        results = [vectors.apply("where", mask, *xs[:2])]
        results += [vectors.apply(n, *xs[: row.arity]) for n, row in rows.items() if n != "where"]
        return results + [vectors.cast(xs[0], other) for other in DTYPES]

    text = assembly(body, [torch.bool, dtype, dtype, dtype], isa.vector_bytes // 4, isa)
    assert ("zmm" if isa.is_x86 else ".4s") in text
    assert not RUNTIME_HELPER.search(text)


@pytest.mark.parametrize("lanes", [1, 3, 33])
@pytest.mark.parametrize("target", TARGETS)
def test_half_types_need_no_runtime_helper(target, lanes):
    def body(vectors, double, *halves):
        return [vectors.cast(double, d) for d in HALF_TYPES] + [
            vectors.cast(x, F32) for x in halves
        ]

    text = assembly(body, [torch.float64, *HALF_TYPES], lanes, TARGETS[target])
    assert not RUNTIME_HELPER.search(text)


def test_intel_processors_use_whole_registers():
    features = dict.fromkeys(AVX512.features.replace("+", "").split(","), True)
    isa = describe(AVX512.triple, "skylake-avx512", features)
    text = assembly(lambda v, a: v.apply("exp", a), [F32], 32, isa)
    assert text.count("vscalefps") == 2
    assert "ymm" not in text

    capped = describe(AVX512.triple, "skylake-avx512", features, capability="avx2")
    text = assembly(lambda v, a: v.apply("exp", a), [F32], 32, capped)
    assert capped.vector_bytes == 32
    assert not re.search(r"zmm|%k\d", text)


def test_old_processors_get_narrow_vectors():
    isa = describe(SSE2.triple, "sandybridge", {"avx": True, "avx2": False, "fma": False})
    assert (isa.vector_bytes, isa.has_fma, isa.has_f16c) == (16, False, False)


@pytest.mark.parametrize("lanes", [16, 32])
def test_wide_masks_are_not_packed(lanes):
    def body(v, a, b, c):
        between = v.apply("and", v.apply("lt", a, b), v.apply("not", v.apply("lt", a, c)))
        return v.apply("where", v.apply("or", between, v.apply("eq", b, c)), a, v.apply("neg", b))

    assert "vpack" not in assembly(body, [F32] * 3, lanes, AVX2)


@pytest.mark.parametrize(
    ("name", "limit"), {"exp": 18, "tanh": 17, "erf": 27, "log": 24, "sin": 27}.items()
)
def test_instructions_per_register(name, limit):
    text = assembly(lambda v, a: v.apply(name, a), [F32], 16, AVX2)
    assert 10 <= len(vector_instructions(text)) / 2 <= limit


def test_rounding_to_bf16_and_storing():
    text = assembly(lambda v, a: v.cast(a, torch.bfloat16, quiet_payload=True), [F32], 16, AVX2)
    assert len(vector_instructions(text)) == 12  # for each register four and a shift; two to pack


@pytest.mark.parametrize("name", ["div", "rem"])
def test_int32_division_stays_in_vectors(name):
    variable = assembly(lambda v, a, b: v.apply(name, a, b), [torch.int32] * 2, 8, AVX2)
    assert "idiv" not in variable

    def by_seven(v, a):
        return v.apply(name, a, v.constant(7, a.dtype, a.lanes))

    assert "div" not in assembly(by_seven, [torch.int32], 8, AVX2)


def test_fast_arithmetic_contracts():
    def body(v, a, b):
        return v.apply("add", v.apply("mul", a, b), v.constant(1, F32, 8))

    assert "vfmadd" in assembly(body, [F32] * 2, 8, AVX2, fast=True)
    assert "vfmadd" not in assembly(body, [F32] * 2, 8, AVX2)
