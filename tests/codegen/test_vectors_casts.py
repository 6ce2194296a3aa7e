"""Casts, bitcasts and the forms in memory, against eager."""

import pytest
import torch

from mfusion_backend.codegen.cpu.isa import SSE2
from mfusion_backend.ir.graph import DTYPES, HALF_TYPES
from tests.codegen.vector_harness import assert_same, random_bits, run, runnable, special_values


def every_value(dtype):
    return torch.arange(2**16).to(torch.int16).view(dtype)


def check_casts(source, lanes, isa=None):
    x = torch.cat([special_values(source), random_bits(source, 2000)])
    results = run(lambda v, a: [v.cast(a, dtype) for dtype in DTYPES], x, lanes=lanes, isa=isa)
    for dtype, actual in zip(DTYPES, results, strict=True):
        kept = torch.ones(len(x), dtype=torch.bool)
        if source.is_floating_point and dtype in (torch.uint32, torch.uint64):
            # Beyond this range, eager's result depends on the position or on its instruction set.
            kept = (x.double() > -1) & (x.double() < 256.0**dtype.itemsize)
        assert_same(actual[kept], x.to(dtype)[kept], dtype)


@pytest.mark.parametrize("lanes", [1, 5, 8, 16, 32])
@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_casts_match_eager(source, lanes):
    check_casts(source, lanes)


@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_casts_without_avx(source):
    check_casts(source, 4, runnable(SSE2))


@pytest.mark.parametrize("old_host", [False, True])
@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
def test_every_half_value_and_every_tie(dtype, old_host):
    isa = runnable(SSE2) if old_host else None
    halves = every_value(dtype)
    widened, copied = run(lambda v, a: (v.cast(a, torch.float32), a), halves, isa=isa)
    assert_same(widened, halves.float())
    assert_same(copied, halves)

    ties = ((widened[:-1].double() + widened[1:].double()) / 2).float().view(torch.int32)
    overflow = torch.tensor([65520.0]).view(torch.int32)
    x = torch.cat([torch.cat([ties, overflow]) + step for step in (-1, 0, 1)]).view(torch.float32)

    def body(vectors, a):
        rounded = vectors.cast(a, dtype)
        return rounded, vectors.cast(rounded, torch.float32)

    stored, held = run(body, x, lanes=16, isa=isa)
    assert_same(stored, x.to(dtype))
    assert_same(held, x.to(dtype).float())


def test_bf16_rounding_keeps_every_nan():
    x = torch.tensor([0x7F800001, 0x7FFFFFFF, -1, 0x7FFF8000], dtype=torch.int32)
    assert run(lambda v, a: v.cast(a, torch.bfloat16), x.view(torch.float32))[0].isnan().all()


def test_quiet_payload_serves_arithmetic_on_any_bf16():
    x = every_value(torch.bfloat16)

    def body(vectors, a):
        wide = vectors.cast(a, torch.float32)
        return vectors.cast(vectors.apply("mul", wide, wide), torch.bfloat16, quiet_payload=True)

    assert_same(run(body, x, lanes=16)[0], x * x)


@pytest.mark.parametrize("source", DTYPES[1:], ids=str)
def test_bitcasts(source):
    targets = [dtype for dtype in DTYPES[1:] if dtype.itemsize == source.itemsize]
    x = random_bits(source, 2000)
    if source.itemsize == 2:
        x = x[~x.view(torch.float16).isnan()]  # widening an fp16 may make its NaN quiet
    results = run(lambda v, a: [v.bitcast(a, dtype) for dtype in targets], x)
    for actual in results:
        assert torch.equal(actual.view(torch.uint8), x.view(torch.uint8))


def test_any_byte_but_zero_is_true():
    flags = torch.arange(256).to(torch.uint8).view(torch.bool)
    assert run(lambda v, a: v.cast(a, torch.int32), flags)[0].tolist() == [0] + [1] * 255
