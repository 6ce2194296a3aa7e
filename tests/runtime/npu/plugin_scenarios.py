"""Users' kernels on a recorded NPU. test_recorded_npu.py runs these."""

import struct

import torch
import torch_npu

from mfusion_backend import plugins
from mfusion_backend.backend import Compiler
from mfusion_backend.options import Options
from mfusion_backend.runtime.ascendc import loading
from mfusion_backend.runtime.triton import binaries
from mfusion_backend.toolchains import auto
from tests.plugins.examples import axpy
from tests.runtime.npu.ascendc_scenarios import bisheng_runs, chip, shared_cache  # noqa: F401
from tests.runtime.npu.scenarios import SYNC_ADDRESS, binary_of, download, state, upload  # noqa: F401


def function(x, y, scale):
    return x * scale + y


def compiled(*listed, **options):
    return torch.compile(
        function, backend=Compiler(Options(plugins=listed, **options)), dynamic=True
    )


def test_ascend_c_from_a_source_and_from_a_binary(chip, bisheng_runs, monkeypatch, tmp_path):  # noqa: F811
    monkeypatch.setattr(auto, "has_triton", lambda backend: False)
    x, y = torch.randn(2, 3000).unbind()
    chip.noted["in_ascendc"] = chip.noted["prebuilt"] = [12_000] * 3, 2
    result = compiled(axpy.pattern_in_ascendc)(upload(x), upload(y), 0.5)
    assert [launch.was_queued for launch in torch_npu.launches()] == [True]
    torch.testing.assert_close(download(result), function(x, y, 0.5))

    ((_, binary),) = loading._libraries.values()
    (tmp_path / "axpy.so").write_bytes(binary)

    @plugins.kernel(axpy.axpy)
    def prebuilt(x, y, scale, out):
        return plugins.ascendc(tmp_path / "axpy.so", out.numel(), scale)

    result = compiled(prebuilt)(upload(x), upload(y), 0.25)
    torch.testing.assert_close(download(result), function(x, y, 0.25))
    assert bisheng_runs() == 1


def test_a_triton_kernel_is_launched_with_its_arguments(monkeypatch):
    def build(code, _, device, uses_cache):
        return binary_of(code, device, kernel="idle")

    monkeypatch.setattr(binaries, "build", build)
    monkeypatch.setattr(binaries, "build_all", lambda *args, **kwargs: [])
    monkeypatch.setattr("mfusion_backend.backend.require_triton", lambda backend: None)
    x, y = upload(torch.ones(3000)), upload(torch.ones(3000))
    out = compiled(axpy.pattern_in_triton, kernel_generator="triton")(x, y, 0.5)
    (launch,) = torch_npu.launches()
    pointers = SYNC_ADDRESS, 0, 0, x.data_ptr(), y.data_ptr(), out.data_ptr()
    assert launch.arguments == struct.pack("6Qif3iQ", *pointers, 3000, 0.5, 3, 1, 1, 0)
    assert (launch.name, launch.blocks, launch.was_queued) == ("axpy", 3, True)
