"""Which products a CPU with matrix units leaves to PyTorch's library."""

import pytest
import torch
import torch.nn.functional as F

from mfusion_backend import fuse
from mfusion_backend.codegen.cpu import isa
from mfusion_backend.toolchains import cpu, library
from tests.support import EXACT, check, whole_numbers


@pytest.fixture(autouse=True)
def with_matrix_units(monkeypatch, tmp_path):
    host = isa.host_isa()
    monkeypatch.setenv("MFUSION_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cpu, "host_isa", lambda: host)
    monkeypatch.setattr(isa.Isa, "has", lambda self, feature: feature == "amx-bf16")


def signs(*shape):
    return whole_numbers(*shape, dtype=torch.bfloat16).sign()


@pytest.mark.parametrize("seconds, calls", [((3.0, 1.0), ["aten.mm"]), ((1.1, 1.0), [])])
def test_the_library_keeps_a_product_if_it_was_clearly_quicker(seconds, calls, monkeypatch):
    def function(a, b):
        with fuse.by_register():
            inside = b @ a
        return a @ b, inside

    unmeasured = [seconds]
    monkeypatch.setattr(library, "_sample_seconds", lambda *args: unmeasured.pop())
    for _ in range(2):  # the second compile finds the verdict in the cache
        torch.compiler.reset()
        assert check(function, signs(40, 50), signs(50, 40), **EXACT).library_calls == calls


def test_products_that_memory_bounds_are_generated_regardless(monkeypatch):
    def function(token, weight, image, taps, colours):
        return F.linear(token, weight), F.conv2d(image, taps, groups=8), colours @ colours.T

    monkeypatch.setattr(library, "_sample_seconds", lambda *args: (9.0, 1.0))
    args = signs(2, 40), signs(30, 40), signs(2, 8, 9, 9), signs(8, 1, 3, 3), signs(50, 3)
    assert not check(function, *args, kernels=3, **EXACT).library_calls


def test_the_library_keeps_few_channels_if_they_come_last(monkeypatch):
    monkeypatch.setattr(library, "_sample_seconds", lambda *args: (9.0, 1.0))
    image = signs(2, 3, 9, 9).contiguous(memory_format=torch.channels_last)
    report = check(lambda x, w: F.conv2d(x, w).relu(), image, signs(8, 3, 3, 3), **EXACT)
    assert report.library_calls == ["aten.convolution"]


def test_a_verdict_can_be_measured_in_the_middle_of_a_compile():
    report = check(lambda a, b: (a @ b).relu(), signs(20, 50), signs(50, 20), kernels=1, **EXACT)
    assert report.library_calls in ([], ["aten.mm"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.int8])
def test_the_sample_that_is_timed_is_the_librarys_product(dtype):
    rows, columns, depth = library._SAMPLE
    x, weight = (whole_numbers(n, depth, dtype=dtype) for n in (rows, columns))
    (product,) = library._generated_sample(cpu.CpuToolchain(fast=False), dtype)(x, weight)
    assert torch.equal(product.float(), x.float() @ weight.float().t())
