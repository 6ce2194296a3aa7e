import os
import re
import subprocess
import sys

import pytest

from mfusion_backend.runtime.triton import distribution
from mfusion_backend.runtime.triton.errors import TritonMissing, has_triton, require_triton
from mfusion_backend.tools.cli import main


def test_the_demo_fuses_and_matches_eager(capsys):
    assert main(["demo"]) == 0
    output = capsys.readouterr().out
    assert output.count("Matches eager") == output.count("Fallbacks: 0") == 2
    assert "region 'capped_softmax'" in output and output.count("Speed-up") == 2
    lines = output.splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) <= 80


def test_an_unknown_command_names_the_known_ones(capsys):
    with pytest.raises(SystemExit):
        main(["dance"])
    assert "demo" in capsys.readouterr().err


def doctor(capsys):
    """Its exit status, and what it says of each trial."""
    status = main(["doctor"])
    rows = re.findall(
        r"^(\w+) +(.+?) +(works|lacks|fails)\n((?: .*\n)*)", capsys.readouterr().out, re.M
    )
    return status, {
        (generator, place): (verdict, notes) for generator, place, verdict, notes in rows
    }


def test_the_doctor_says_what_works_what_is_missing_and_what_is_broken(
    capsys, monkeypatch, tmp_path
):
    bisheng = tmp_path / "bisheng"
    bisheng.write_text("#!/bin/sh\necho no licence\nexit 1\n")
    bisheng.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("CXX", "no-such-compiler")
    status, rows = doctor(capsys)
    assert (status, len(rows)) == (1, 9)
    assert rows["torch", "as mfusion needs it"] == rows["cpu", "on this processor"] == ("works", "")
    assert rows["triton", "in the interpreter"][0] == ("works" if has_triton("npu") else "lacks")
    verdict, notes = rows["ascendc", "on the host model"]
    assert verdict == "lacks" and "install g++" in notes
    verdict, notes = rows["ascendc", "compiled for Ascend"]
    assert verdict == "fails" and "no licence" in notes


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ("raise RuntimeError('Failed to load the backend extension: torch_npu')", "needs CANN"),
        ("import os; os._exit(1)", "crashed"),
    ],
)
def test_the_doctor_outlives_a_broken_torch(capsys, monkeypatch, tmp_path, source, advice):
    (tmp_path / "torch.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    status, rows = doctor(capsys)
    assert (status, len(rows)) == (1, 9)
    assert all(verdict == "fails" and advice in notes for verdict, notes in rows.values())


def test_a_closed_pipe_prints_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    program = "import sys; from mfusion_backend.tools.cli import main; sys.exit(main(['doctor']))"
    process = subprocess.run([sys.executable, "-c", program], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (process.returncode, process.stderr) == (141, b"")


@pytest.mark.parametrize("library", [b"ascend", b"another build", None])
def test_overwritten_triton_ascend_is_recognised(library, monkeypatch, tmp_path, request):
    metadata = tmp_path / "triton_ascend-3.6.1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(
        "Name: triton-ascend\nVersion: 3.6.1\nRequires-Dist: triton==3.6.0\n"
    )
    (metadata / "RECORD").write_text("triton/_C/libtriton.so,sha256=unused,6\n")
    if library:
        (tmp_path / "triton/_C").mkdir(parents=True)
        (tmp_path / "triton/_C/libtriton.so").write_bytes(library)
    monkeypatch.syspath_prepend(tmp_path)
    distribution.find_overwritten_requirements.cache_clear()
    request.addfinalizer(distribution.find_overwritten_requirements.cache_clear)
    if library == b"ascend":
        assert distribution.describe_repair() is None
        return
    with pytest.raises(TritonMissing, match=r"no-deps triton==3.6.0\n.*triton-ascend==3.6.1"):
        require_triton("npu")
