import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from mfusion_backend.ir import tokens
from mfusion_backend.pipeline import Pipeline
from mfusion_backend.tools.opt.cli import PASSES, main
from mfusion_backend.tools.opt.running import passes_for

SOFTMAX = Path(__file__).parent / "cases/softmax.mfir"
RUN = "import sys; from mfusion_backend.tools.opt.cli import main; sys.exit(main())"


@pytest.fixture
def opt(capsys):
    def run(*words, status=0):
        try:
            assert main(list(map(str, words))) == status
        except SystemExit as refusal:
            assert refusal.code == status
        return capsys.readouterr()[bool(status)]

    return run


def test_help_lists_the_passes_without_importing_torch():
    code = f"import sys; sys.modules['torch'] = None; {RUN}"
    printed = subprocess.check_output([sys.executable, "-c", code, "--help"], text=True)
    assert all(f"--{name}" in printed for name in PASSES)
    ours = {name for name in PASSES if not re.fullmatch(r"mfuse-\w+-cluster", name)}
    assert ours == set(passes_for(Pipeline("cpu")))


def test_standard_input_reads_as_a_file_does(opt, monkeypatch, tmp_path):
    untidy = "\ufeff\n// a note\n" + SOFTMAX.read_text().replace("\n", " # é\r\n\r\n")
    (tmp_path / "in").write_bytes(untidy.encode())
    with (tmp_path / "in").open() as file:
        monkeypatch.setattr(sys, "stdin", file)
        assert opt("-", "--cluster") == opt(SOFTMAX, "--cluster")


def test_the_ways_to_name_passes(opt):
    expected = opt(SOFTMAX, "--cluster", "--inline-kernels")
    assert expected == opt(SOFTMAX, "--pass", "cluster", "inline-kernels")
    assert expected == opt("--pass", "cluster", "--pass", "inline-kernels", SOFTMAX)
    assert expected != opt(SOFTMAX, "--inline-kernels", "--cluster")


@pytest.mark.parametrize(
    ("flags", "word"),
    [
        (["--emit", "tile"], "maximum of"),
        (["--emit", "source"], "define "),
        (["--emit", "source", "--mfuse-dvm-cluster"], "__aicore__"),
        (["--emit=source", "--kernel-generator=triton", "--soc=Ascend950PR_9589"], "@triton.jit"),
    ],
)
def test_each_generators_source_also_from_a_clustered_file(opt, tmp_path, flags, word):
    opt(SOFTMAX, "--cluster", "--outline-mfuse-fused-subgraphs", "-o", tmp_path / "fused")
    for file in (SOFTMAX, tmp_path / "fused"):
        assert word in opt(file, *flags)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--pass", "cse"], "there is no pass 'cse'; the passes are"),
        (["--mfuse-dvm-cluster", "--kernel-generator", "cpu"], "select different generators"),
        (["--soc", "Ascend910B4"], "--soc needs an NPU's generator"),
        (["--emit", "mlir", "--cluster"], "takes no passes"),
    ],
)
def test_mistakes_on_the_command_line(opt, flags, message):
    assert message in opt(SOFTMAX, *flags, status=2)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", ":1:1: error: expected 'graph', found the end of the text"),
        (b"graph() {\n  # caf\xe9\n", ":2:8: error: this is not UTF-8 text"),
        (b"graph(%0: f32[" + b"(" * 999, ":1:45: error: nested more than 32 deep"),
        (b"#" * 2000, ":1:1: error: the text is longer than 1500 characters"),
    ],
    ids=["empty", "latin-1", "deep", "long"],
)
def test_a_bad_file_leaves_the_old_output(opt, tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(tokens, "MAX_CHARACTERS", 1500)
    file, output = tmp_path / "in", tmp_path / "out"
    file.write_bytes(content)
    output.write_text("old")
    assert opt(file, "-o", output, status=1) == f"{file}{message}\n"
    assert output.read_text() == "old"


def test_other_errors_name_their_cause(opt, tmp_path):
    assert "none: error: No such file" in opt(tmp_path / "none", status=1)
    assert "a/b: error: No such file" in opt(SOFTMAX, "-o", tmp_path / "a/b", status=1)
    assert "needs Torch-dialect MLIR" in opt(SOFTMAX, "--emit", "mlir", status=1)
    assert "soc='910' is not valid" in opt(SOFTMAX, "--mfuse-akg-cluster", "--soc=910", status=1)


def test_every_dump_of_a_compiled_model_reads_back(opt, tmp_path, monkeypatch):
    def block(x, weight):
        return (x @ weight).softmax(-1).sort()[0] * x.shape[0]

    monkeypatch.setenv("MFUSION_SAVE_IR", "1")
    monkeypatch.setenv("MFUSION_SAVE_IR_PATH", str(tmp_path))
    torch.compile(block, backend="mfusion", dynamic=True)(torch.randn(3, 8), torch.randn(8, 5))
    monkeypatch.delenv("MFUSION_SAVE_IR")
    first, *_, last = dumps = sorted(tmp_path.glob("*/*.mfir"))
    assert [opt(dump) for dump in dumps] == [dump.read_text() for dump in dumps]
    assert opt(first, "--pipeline") == last.read_text()
