"""Typed functions and artifacts on a recorded NPU. test_recorded_npu.py runs these."""

import ctypes
import struct
import types

import pytest
import torch
import torch_npu

import mfusion_backend
from mfusion_backend import ArgumentError, ArtifactError
from mfusion_backend import typing as mt
from mfusion_backend.runtime import ascend
from mfusion_backend.runtime.device_kernel import Binary
from mfusion_backend.runtime.launcher import link
from mfusion_backend.runtime.triton import abi, binaries
from mfusion_backend.saving import kernels
from mfusion_backend.saving.programs import dumps, loads
from tests.runtime.device_plans import N, add, chain
from tests.runtime.npu.ascendc_scenarios import bisheng_runs, chip, shared_cache  # noqa: F401
from tests.runtime.npu.scenarios import (  # noqa: F401
    FIRST,
    PLAIN,
    SECOND,
    download,
    ramp,
    state,
    upload,
)


def test_a_typed_function_in_ascend_c(chip, tmp_path, monkeypatch):  # noqa: F811
    def f(x: mt.Tensor([mt.DimVar("N", min=2)])):
        return x * x + 1

    path, x = tmp_path / "f.mfusion", ramp(100)
    mfusion_backend.compile(f, options={"kernel_generator": "ascendc"}, device="npu").save(path)
    monkeypatch.setenv("PATH", "")  # no compiler
    loaded = mfusion_backend.load(path)
    chip.noted["fused_mul_add"] = [400, 400], 1
    assert torch.equal(download(loaded(x)), f(download(x)))
    with pytest.raises(ArgumentError, match=r"declared .*device=npu:0.*the device differs"):
        loaded(ramp(100, SECOND))

    monkeypatch.setattr(torch_npu, "device_count", lambda: 2, raising=False)
    with pytest.raises(ArtifactError, match=r"for Ascend910B3 .* but npu:1 is Ascend910_9399"):
        mfusion_backend.load(path, device="npu:1")
    with pytest.raises(ArtifactError, match="compiled for npu, and cannot run on cpu"):
        mfusion_backend.load(path, device="cpu")
    first = torch_npu.get_device_properties(0)
    monkeypatch.setattr(torch_npu, "get_device_properties", lambda index: first)
    result = mfusion_backend.load(path, device="npu:1")(ramp(100, SECOND))
    assert result.device == SECOND
    assert torch.equal(download(result), f(download(x)))


def test_a_triton_kernel_takes_the_loading_processs_addresses(tmp_path, monkeypatch):
    files = {"add.json": b"{}", "add.npubin": b"binary", "add.ttir": b"not needed"}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    compiled = types.SimpleNamespace(
        run=types.SimpleNamespace(launch_spec=PLAIN),
        function=ctypes.cast(torch_npu.runtime["kernel_idle"], ctypes.c_void_p).value,
        metadata_group={name: tmp_path / name for name in files},
        kernel=b"binary",
        hash="0",
    )
    code, phase = add(N), abi.load_on_ascend(compiled, FIRST, has_acl_handles=True)
    binary = Binary(tuple(phase(x, binaries._arguments(x, code)) for x in code.programs))
    data = dumps(link(chain(code, N), lambda _: binary, device=FIRST))

    def load_with_triton(phase, decoder):
        saved = {name: decoder.archive.code(entry) for name, entry in phase["files"].items()}
        assert saved == {"add.json": b"{}", "add.npubin": b"binary"}
        return compiled

    monkeypatch.setattr(kernels, "_compiled_kernel", load_with_triton)
    monkeypatch.setattr(kernels, "_has_acl_handles", lambda phase: True)
    monkeypatch.setattr(ascend, "sync_address", lambda: 0x7000)
    x, y = ramp(100_000), ramp(100_000)
    (out,) = loads(data)[0](x, y)
    pointers = (0x7000, 0, 0, x.data_ptr(), y.data_ptr(), out.data_ptr())
    assert torch_npu.launches()[0].arguments == struct.pack(
        "6Q4iQ", *pointers, 100_000, 98, 1, 1, 0
    )
