import subprocess

import pytest
import torch
from torch import nn

from mfusion_backend import explain
from mfusion_backend.options import Options
from mfusion_backend.runtime.ascendc.precompiled import Folder, default_folder
from mfusion_backend.schedule.plan import HostScalar
from mfusion_backend.tools.cli import main
from mfusion_backend.tools.precompile import Collector
from mfusion_backend.tools.stock import STOCK
from tests.runtime.ascendc.stand_ins import COPYING, install_bisheng

OPTIONS = {"kernel_generator": "ascendc"}
MODELS = """
import torch

def meta(*shape, **rest):
    return torch.empty(shape, device="meta", **rest)

def one():
    return lambda x: x.tanh() + 1, (meta(100),)

def two():
    yield one()
    yield lambda *, x: x.exp() * 2, {"x": meta(100)}
    yield lambda x: x.tanh() + 1, (meta(300),)

def trained():
    return lambda x: x.tanh() + 1, (meta(100, requires_grad=True),)

def library_only():
    return lambda x: x @ x, (meta(8, 8),)

def no_inputs():
    return torch.nn.Tanh()
"""


@pytest.fixture
def precompile(tmp_path, monkeypatch):
    (tmp_path / "models.py").write_text(MODELS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # and so restores what the command adds
    monkeypatch.setenv("MFUSION_CACHE_DIR", str(tmp_path / "cache"))
    return lambda *arguments: main(["precompile", "--soc", "Ascend910B4", *arguments])


def binaries(folder):
    return sorted(path.read_text() for path in folder.binaries.glob("*.so"))


def test_equal_kernels_are_built_once_into_the_cache(precompile, tmp_path, monkeypatch, capsys):
    runs = install_bisheng(monkeypatch, tmp_path / "bin", COPYING)
    assert (precompile("models.py:one"), runs()) == (0, 1)
    assert (precompile("models.py:two"), runs()) == (0, 2)
    output = capsys.readouterr()
    assert "2 kernels are in" in output.out and "export" not in output.out
    assert "building: 100%" in output.err
    assert len(binaries(default_folder())) == 2


def test_without_cann_it_leaves_a_script(precompile, tmp_path, monkeypatch, capsys):
    folder = Folder(tmp_path / "out")
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "")
        assert precompile("models.py:one", "--output", "out") == 3
        assert f"set_env.sh. Then run\n  sh {folder.script}" in capsys.readouterr().err
    runs = install_bisheng(monkeypatch, tmp_path / "bin", COPYING)
    subprocess.run(["sh", folder.script], check=True)
    assert (precompile("models.py:one", "--output", "out"), runs()) == (0, 1)
    assert f"export MFUSION_PRECOMPILED={folder.path}" in capsys.readouterr().out


def test_a_failed_build_does_not_stop_the_others(precompile, tmp_path, monkeypatch, capsys):
    action = f'if grep -q fused_tanh "$source"; then echo no tanh; exit 1; fi; {COPYING}'
    install_bisheng(monkeypatch, tmp_path / "bin", action)
    assert precompile("models.py:two") == 1
    assert "kernel fused_tanh_add:\nno tanh" in capsys.readouterr().err
    assert len(binaries(default_folder())) == 1


def test_an_input_that_needs_a_gradient_adds_the_backward(precompile, tmp_path, monkeypatch):
    install_bisheng(monkeypatch, tmp_path / "bin", COPYING)
    assert precompile("models.py:trained") == 0
    assert any("tanh_backward" in source for source in binaries(default_folder()))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.py:one"], "does not start with a file"),
        (["models.py"], "write it as model.py:function"),
        (["models.py:absent"], "has no function 'absent'"),
        (["models.py:no_inputs"], "must return (model, inputs)"),
        (["models.py:library_only"], "no op that a kernel would compute"),
        (["--soc", "Ascend950PR_9589"], "use kernel_generator='triton'"),
        (["--soc", "910"], "soc='910' is not valid"),
        (["--options", '{"precision": "high"}'], "precision='high' is not valid"),
        (["--output", "models.py"], "File exists"),
    ],
)
def test_bad_input_is_explained(precompile, capsys, arguments, message):
    assert precompile(*arguments) == 1
    assert message in capsys.readouterr().err


def meta(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


@pytest.mark.parametrize("name", STOCK)
def test_each_stock_op_is_one_kernel_and_explain_needs_no_compiler(name, monkeypatch):
    monkeypatch.setenv("PATH", "")
    for spelling in STOCK[name]:
        *_, inputs = spelling.examples(torch.bfloat16)
        report = explain(spelling.function, *inputs, options=OPTIONS)
        assert len(report.kernels) == 1 and not report.fallbacks and not report.library_calls


def test_the_stock_library_serves_other_sizes_and_epsilons():
    collector = Collector(Options(**OPTIONS))
    collector.add_stock(STOCK["rms_norm"][:1], [torch.bfloat16])
    for shape in [(1, 896), (300, 5120), (3, 77, 1000)]:
        norm = nn.RMSNorm(shape[-1], eps=1e-5, dtype=torch.bfloat16, device="meta")
        with torch.no_grad():
            kernels = explain(norm, meta(*shape), options=OPTIONS).kernels
        assert kernels and all(kernel.key in collector.codes for kernel in kernels)


def test_a_dynamic_epsilon_is_passed_from_the_host():
    collector, llama = Collector(Options(**OPTIONS)), STOCK["rms_norm"][1].function
    collector.add_model([(llama, [meta(30, 96), meta(96)])], dynamic=True, training=False)
    (code,) = collector.codes.values()
    assert code.buffers_passed_as(HostScalar)
