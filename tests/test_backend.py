import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from mfusion_backend import OptionError
from mfusion_backend.runtime import jit
from tests.support import assert_same, compile_with_report

randn = torch.randn


def test_the_backend_is_found_with_no_import_and_needs_no_compiler(tmp_path):
    script = (
        "import torch\n"
        "x = torch.randn(50)\n"
        "compiled = torch.compile(lambda x: x.sin() + 1, backend='mfusion')\n"
        "torch.testing.assert_close(compiled(x), x.sin() + 1)\n"
    )
    environment = {**os.environ, "PATH": "", "MFUSION_CACHE_DIR": str(tmp_path / "cache")}
    subprocess.run([sys.executable, "-c", script], env=environment, cwd=tmp_path, check=True)
    assert any(path.is_file() for path in (tmp_path / "cache").rglob("*"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"fuse": True}}, "no option 'fuse'.*'kernel_generator', 'soc', 'precision'"),
        ({"options": {"precision": "high"}}, "precision='high'.*'eager', 'fast'"),
        ({"options": {"kernel_generator": "gpu"}}, "'auto', 'cpu', 'triton', 'ascendc'"),
        ({"options": {"auto_fuse": 0}}, "auto_fuse=0.*True, False"),
        ({"options": {"soc": "910"}}, "soc='910'.*Ascend910B4"),
        ({"mode": "max-autotune"}, "mode='max-autotune'"),
    ],
)
def test_a_bad_option_lists_the_valid_ones(settings, message):
    with pytest.raises(OptionError, match=message):
        torch.compile(lambda x: x + 1, backend="mfusion", **settings)(randn(3))


def test_a_second_compile_loads_its_kernels_from_the_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("MFUSION_CACHE_DIR", str(tmp_path))
    builds, build = [], jit.compile_object
    monkeypatch.setattr(jit, "compile_object", lambda *args: builds.append(args) or build(*args))
    x = randn(10, 20)
    for precision, expected in [("eager", 1), ("eager", 1), ("fast", 2)]:
        torch.compiler.reset()
        compiled = torch.compile(
            lambda x: x.softmax(1), backend="mfusion", options={"precision": precision}
        )
        torch.testing.assert_close(compiled(x), x.softmax(1))
        assert len(builds) == expected


def test_identical_layers_compile_once(monkeypatch):
    builds, build = [], jit.compile_object
    monkeypatch.setattr(jit, "compile_object", lambda *args: builds.append(args) or build(*args))

    def layers(x, *weights):
        for w in weights:
            x = F.gelu(x @ w)
        return x

    compiled, report = compile_with_report(layers)
    assert_same(compiled, layers, randn(8, 16), *(randn(16, 16) / 4 for _ in range(10)))
    assert (len(report.kernels), len(builds)) == (10, 1)


def test_a_fallback_runs_between_kernels():
    def function(x):
        return (x * 2).sort(-1).values.exp()

    compiled, report = compile_with_report(function)
    assert_same(compiled, function, randn(5, 9))
    assert len(report.kernels) == 2
    assert [fallback.op for fallback in report.fallbacks] == ["aten.sort"]


def test_dynamic_shapes_add_no_guard():
    def block(x, past, w):
        keys = torch.cat([past, F.layer_norm(x, w.shape, w)], 1)
        heads = keys.unflatten(-1, (4, 8)).transpose(1, 2)
        return (heads @ heads.mT / x.shape[1]).softmax(-1), keys.flatten(0, 1).sum(0)

    compiled, report = compile_with_report(block, dynamic=True)
    assert_same(compiled, block, randn(3, 5, 32), randn(3, 7, 32), randn(32), rtol=1e-4, atol=1e-4)
    with torch.compiler.set_stance("fail_on_recompile"):
        for batch, new, old in [(2, 2, 2), (9, 64, 3), (2, 17, 300)]:
            args = randn(batch, new, 32), randn(batch, old, 32), randn(32)
            assert_same(compiled, block, *args, rtol=1e-4, atol=1e-3)
    assert report.kernels
    assert not report.fallbacks


def test_threads_share_one_compiled_function():
    def function(x, w):
        return (F.gelu(x @ w) @ w).softmax(1)

    compiled, report = compile_with_report(function)
    w, inputs = randn(128, 128) / 10, [randn(256, 128) for _ in range(32)]
    compiled(inputs[0], w)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: compiled(x, w), inputs))
    torch.testing.assert_close(results, [function(x, w) for x in inputs])
    assert len(report.kernels) == 3


def test_an_update_is_seen_by_autograd():
    compiled, report = compile_with_report(lambda x: x.add_(1))
    saved, leaf = randn(3), randn(3, requires_grad=True)
    loss = (leaf * saved).sum()
    compiled(saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    assert report.kernels


def test_dumps_hold_each_stage_and_the_generated_code(monkeypatch, tmp_path):
    monkeypatch.setenv("MFUSION_SAVE_IR", "1")
    monkeypatch.setenv("MFUSION_SAVE_IR_PATH", str(tmp_path))
    torch.compile(lambda x: x.sin(), backend="mfusion")(randn(9))
    names = [path.name.partition("_")[2] for path in sorted(tmp_path.glob("*/*"))]
    stages = [f"{stage}.mfir" for stage in ("input", "fold", "simplify", "legalize", "fuse")]
    assert names == [*stages, "fused_sin.tile", "fused_sin.ll"]


def test_ascendc_compiles_again_for_an_integer_beyond_32_bits():
    def function(x, n):
        return x + n

    compiled, report = compile_with_report(function, dynamic=True, kernel_generator="ascendc")
    for n, kernels in [(5, 1), (7, 1), (1 << 40, 2)]:
        assert_same(compiled, function, torch.arange(9), n)
        assert len(report.kernels) == kernels and not report.fallbacks
