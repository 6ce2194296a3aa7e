"""Ascend C on a recorded NPU, whose cores are the host model. test_recorded_npu.py runs these."""

import ctypes
import gc
import types
from pathlib import Path

import pytest
import torch
import torch_npu

from mfusion_backend import OptionError, fuse
from mfusion_backend.backend import Compiler
from mfusion_backend.codegen.chips import ascend_chip
from mfusion_backend.errors import UserError
from mfusion_backend.ir import sizes
from mfusion_backend.options import Options
from mfusion_backend.runtime import ascend
from mfusion_backend.runtime.ascendc import compilers, loading, model, precompiled
from mfusion_backend.runtime.launcher import link
from mfusion_backend.runtime.triton.devices import chip_of
from mfusion_backend.schedule.plan import AscendCode
from mfusion_backend.toolchains import Built, auto
from mfusion_backend.toolchains.triton import TritonToolchain
from mfusion_backend.tools.cli import main
from tests.runtime.ascendc.probe import plan_of, probe, read
from tests.runtime.ascendc.stand_ins import COPYING, compiling_with, install_bisheng
from tests.runtime.npu.scenarios import FIRST, SECOND, download, state, upload  # noqa: F401

POINTER, COUNT = ctypes.c_void_p, ctypes.c_int32
LAUNCH = ctypes.CFUNCTYPE(None, *[POINTER] * 4)
CHIP = ctypes.CFUNCTYPE(COUNT, ctypes.c_char_p, LAUNCH, *[POINTER] * 3)
ONE = torch.tensor(1.0)

ctypes.CDLL(torch_npu.runtime._name, ctypes.RTLD_GLOBAL)  # bisheng would link kernels to it
model.address("mfusion_model_run")


@pytest.fixture(autouse=True, scope="module")
def shared_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MFUSION_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def bisheng_runs(monkeypatch, tmp_path):
    monkeypatch.setattr(loading, "_libraries", {})
    torch.compiler.reset()
    action = compiling_with(Path(__file__).with_name("launch_shim.cpp"))
    return install_bisheng(monkeypatch, tmp_path / "bin", action)


@pytest.fixture(autouse=True)
def chip():
    """Runs the kernels that `compiled` noted on the host model, and the probe as it is."""
    chip = types.SimpleNamespace(status=0, noted={})
    parameters = (LAUNCH, *[POINTER] * 3, COUNT, COUNT, POINTER, COUNT)
    run_model = ctypes.CFUNCTYPE(COUNT, *parameters)(model.address("mfusion_model_run"))

    @CHIP
    def run(name, launch, tiling, buffers, workspace):
        if name.decode() not in chip.noted:
            launch(tiling, buffers, workspace, None)
            return chip.status
        spans, inputs = chip.noted[name.decode()]
        table = (ctypes.c_int64 * len(spans))(*spans)
        return run_model(launch, tiling, buffers, table, inputs, len(spans) - inputs, workspace, 36)

    torch_npu.runtime.set_chip(run)
    yield chip
    torch_npu.runtime.drain()


def compiled(function, chip, dynamic=None, **options):
    def note(graph):
        for group, built, _ in graph.launches:
            if isinstance(code := built.code, AscendCode):
                spans = [sizes.evaluate(n, group.hints) * x.itemsize for x, n in code.buffers]
                chip.noted[code.name] = spans, len(built.kernel.inputs)

    return torch.compile(function, backend=Compiler(Options(**options), note), dynamic=dynamic)


def linked(device=FIRST):
    (kernel,) = loading.load_all([code := probe()], chip_of(device), device)
    return link(plan_of(code), lambda _: kernel, device=device)


def test_queued_launches_keep_their_order_tiling_and_stream(state):  # noqa: F811
    x, scalar, runner, reports = upload(torch.tensor([0])), ONE.clone(), linked(), []
    for size in (3, 4, 5):
        x.copy_(torch.tensor([10 * size]))
        reports += runner(x, scalar, size)
        scalar.zero_()
        state.streams[0] += 1
    del runner
    gc.collect()
    launches = [(x.name, x.was_queued, x.stream) for x in torch_npu.launches()]
    assert launches == [("probe", True, stream) for stream in (0x100, 0x101, 0x102)]
    seen = [(x["size"], x["scalar"], x["first"]) for x in map(read, map(download, reports))]
    assert seen == [(3, 0x3F80_0000, 30), (4, 0, 40), (5, 0, 50)]


def test_the_workspace_is_aligned_and_reused(state):  # noqa: F811
    x, runner = upload(torch.tensor([0])), linked()
    first, second = (read(download(*runner(x, ONE, 80)))["workspace"] for _ in range(2))
    assert first == second != 0 and first % 512 == 0
    assert state.live_bytes == 8  # that of `x`


def test_no_work_is_not_queued():
    linked()(upload(torch.tensor([0])), ONE, 0)
    assert not torch_npu.launches()


def test_a_failed_launch_names_its_kernel(chip, monkeypatch):
    x, runner, chip.status = upload(torch.tensor([0])), linked(), 507035
    runner(x, ONE, 3)
    torch_npu.runtime.drain()
    with pytest.raises(RuntimeError, match="probe failed with 507035"):
        runner(x, ONE, 3)
    monkeypatch.setattr(ascend, "_ENQUEUE", "absent")
    with pytest.raises(RuntimeError, match="kernel probe could not be launched: ACL error 507035"):
        linked()(x, ONE, 3)


def test_an_earlier_error_of_the_thread_is_not_the_kernels(monkeypatch):
    monkeypatch.setattr(ascend, "_ENQUEUE", "absent")
    torch_npu.runtime.set_last_error(107000)
    assert read(download(*linked()(upload(torch.tensor([9])), ONE, 3)))["first"] == 9


def test_a_second_device_loads_its_own_copy_and_needs_no_compiler(state, monkeypatch):  # noqa: F811
    linked()(upload(torch.tensor([0])), ONE, 3)
    monkeypatch.setenv("PATH", "")
    (report,) = linked(SECOND)(upload(torch.tensor([0]), SECOND), ONE, 3)
    assert [launch.stream for launch in torch_npu.launches()] == [0x100, 0x200]
    seen = read(download(report))
    assert (report.device, state.device, seen["tilings"], seen["cores"]) == (SECOND, 0, 1, 36)


def test_a_binary_that_cannot_be_loaded_is_named(monkeypatch, tmp_path):
    install_bisheng(monkeypatch, tmp_path / "other", COPYING)
    with pytest.raises(UserError, match="kernel probe could not be loaded"):
        loading.load_all([probe(key="unloadable")], chip_of(FIRST), FIRST)


def test_generated_kernels_run_through_the_queue(chip, bisheng_runs):
    def function(x, scale):
        return (x * scale).softmax(-1)

    x, scale = torch.randn(50, 70), torch.tensor(0.3)
    result = compiled(function, chip, kernel_generator="ascendc")(upload(x, SECOND), scale)
    assert [launch.was_queued for launch in torch_npu.launches()] == [True]
    torch.testing.assert_close(download(result), function(x, scale))
    assert bisheng_runs() == 1


def precompile_softmax(monkeypatch, folder):
    """On the CPU, where it is traced, softmax would round otherwise."""
    (folder / "net.py").write_text(
        "import torch\n"
        "def example():\n"
        "    return lambda x: x.softmax(-1), [torch.empty(512, 1024, device='meta')]\n"
    )
    arguments = [f"{folder}/net.py:example", "--soc", "Ascend910B4", "--output", str(folder)]
    assert main(["precompile", *arguments]) == 0
    monkeypatch.setenv(precompiled.VARIABLE, str(folder))


def test_a_graph_takes_precompiled_kernels_at_other_sizes(chip, monkeypatch, tmp_path):
    precompile_softmax(monkeypatch, tmp_path)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(auto, "has_triton", lambda backend: False)
    for shape, dynamic in [((100, 300), False), ((77, 130), True)]:
        torch.compiler.reset()
        x = torch.randn(shape)
        result = compiled(lambda x: x.softmax(1), chip, dynamic)(upload(x))
        torch.testing.assert_close(download(result), x.softmax(1))
    with pytest.raises(compilers.CompilerMissing, match=r"fused_tanh .*CANN.*triton-ascend"):
        compiled(lambda x: x.tanh(), chip)(upload(x))


def test_auto_prefers_precompiled_kernels_and_then_triton(monkeypatch, tmp_path):
    install_bisheng(monkeypatch, tmp_path / "other", COPYING)
    precompile_softmax(monkeypatch, tmp_path)
    launches = []

    def build_with_triton(self, jobs, uses_cache):
        return [Built(job.kernel, self.target, job.name, None, None) for job in jobs]

    def survey(module, inputs):
        Compiler(Options(), lambda graph: launches.extend(graph.launches)).survey(module, inputs)
        return lambda x: (x,)

    monkeypatch.setattr(auto, "has_triton", lambda backend: True)
    monkeypatch.setattr(auto, "require_triton", lambda backend: None)
    monkeypatch.setattr(TritonToolchain, "build", build_with_triton)
    monkeypatch.setattr("mfusion_backend.toolchains.ascendc.load_all", lambda codes, *_: codes)
    x = upload(torch.randn(300, 300))
    torch.compile(lambda x: fuse.barrier(x.softmax(-1)).tanh(), backend=survey)(x)
    first, second = (built.code for _, built, _ in launches)
    assert isinstance(first, AscendCode) and second == "fused_tanh"


def test_a_950_is_sent_to_triton(monkeypatch):
    monkeypatch.setattr(
        "mfusion_backend.backend.chip_of", lambda _: ascend_chip("Ascend950PR_9589")
    )
    with pytest.raises(OptionError, match="not Ascend950PR_9589; use kernel_generator='triton'"):
        Compiler(Options(kernel_generator="ascendc")).toolchain(FIRST)
