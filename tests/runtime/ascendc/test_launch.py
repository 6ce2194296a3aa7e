"""The launcher's part in running Ascend C, with the host model as the last step."""

import ctypes
import dataclasses

import pytest
import torch

from mfusion_backend.codegen.chips import ascend_chip
from mfusion_backend.runtime.ascendc import compilers, loading, model
from mfusion_backend.runtime.launcher import link
from tests.runtime.ascendc.probe import TOO_LARGE, plan_of, probe, read

CPU, X, ONE = torch.device("cpu"), torch.tensor([7]), torch.tensor(1.0)


def linked(code, soc="Ascend910B4"):
    (kernel,) = loading.load_all([code], ascend_chip(soc), CPU)
    return link(plan_of(code), lambda _: kernel, device=CPU)


@pytest.fixture
def statuses(monkeypatch):
    """Replaces the model with one that launches, and then returns the next of these, or 0."""
    pointer, count, queued = ctypes.c_void_p, ctypes.c_int32, []
    launch_type = ctypes.CFUNCTYPE(None, *[pointer] * 4)
    spans_type, text = ctypes.POINTER(ctypes.c_int64), ctypes.create_string_buffer(b"a race")

    @ctypes.CFUNCTYPE(count, launch_type, pointer, pointer, spans_type, count, count, pointer)
    def run(launch, tiling, buffers, spans, inputs, outputs, workspace):
        launch(tiling, buffers, workspace, None)
        if (inputs, outputs, spans[0], spans[2]) != (2, 1, 8, 48):
            return -1
        return queued.pop(0) if queued else 0

    error = ctypes.CFUNCTYPE(pointer)(lambda: ctypes.addressof(text))
    functions = {"mfusion_model_run": run, "mfusion_model_error": error}
    monkeypatch.setattr(model, "address", lambda name: ctypes.cast(functions[name], pointer).value)
    return queued


@pytest.mark.parametrize(
    ("dtype", "value", "bits"),
    [
        (torch.float32, -2.0, 0xC000_0000),
        (torch.bfloat16, -2.0, 0xC000),
        (torch.int8, -1, 0xFF),
        (torch.bool, True, 1),
        (torch.int64, -5, -5),
    ],
)
def test_tiling_gets_sizes_cores_and_the_bytes_of_scalars(statuses, dtype, value, bits):
    seen = read(*linked(probe(dtype), "Ascend910_9391")(X, torch.tensor(value, dtype=dtype), 3))
    assert [seen[name] for name in ("size", "scalar", "cores", "first")] == [3, bits, 48, 7]


def test_it_tiles_again_only_for_other_arguments(statuses):
    runner, calls = linked(probe()), [(ONE, 3), (ONE, 3), (ONE, 4), (-ONE, 4), (-ONE, 4)]
    counts = [read(*runner(X, *call))["tilings"] for call in calls]
    assert [count - counts[0] for count in counts] == [0, 0, 1, 2, 2]


def test_the_workspace_is_aligned_or_absent(statuses):
    runner = linked(probe())
    none, *some = (read(*runner(X, ONE, size))["workspace"] for size in (1, 8, 24, 800, 80_000))
    assert none == 0 and all(address and address % 512 == 0 for address in some)


def test_nothing_is_launched_for_no_work(statuses):
    statuses.append(-1)
    linked(probe())(X, ONE, 0)
    assert statuses == [-1]


def test_errors_are_eagers_or_name_the_kernel(statuses):
    runner = linked(probe())
    statuses += [1, -1]
    with pytest.raises(IndexError, match="index out of range"):
        runner(X, ONE, 3)
    with pytest.raises(RuntimeError, match="host model refused kernel probe: a race"):
        runner(X, ONE, 3)
    for _ in range(2):  # a failed tiling is not remembered
        with pytest.raises(RuntimeError, match=r"kernel probe .* smallest tile"):
            runner(X, ONE, TOO_LARGE)


def test_a_key_is_built_once_and_a_damaged_binary_again(statuses, monkeypatch, tmp_path):
    monkeypatch.setenv("MFUSION_CACHE_DIR", str(tmp_path))
    builds, build = [], compilers.build_for_model
    monkeypatch.setattr(compilers, "build_for_model", lambda x: builds.append(x) or build(x))

    def load_in_a_new_process():
        monkeypatch.setattr(loading, "_libraries", {})
        loading.load_all([probe(), probe()], ascend_chip("Ascend910B4"), CPU)
        assert read(*linked(probe())(X, ONE, 3))["tilings"] == 1
        return len(builds)

    assert [load_in_a_new_process(), load_in_a_new_process()] == [1, 1]
    (entry,) = tmp_path.glob("kernels-*/*")
    entry.write_bytes(entry.read_bytes()[:5000])
    assert load_in_a_new_process() == 2


def test_a_compilers_error_names_the_kernel(statuses):
    with pytest.raises(compilers.BuildError, match=r"(?s)build kernel probe:.*no such thing"):
        linked(dataclasses.replace(probe(key="broken"), source="#error no such thing"))
