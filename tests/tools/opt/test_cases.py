"""Each `RUN:` line of a file in cases/ is a command line, and NAME.expected holds what all print.

To write those anew, run this with EXPECTTEST_ACCEPT=1, and read the diff.
"""

import os
import re
import shlex
from pathlib import Path

import pytest

from mfusion_backend.tools.opt.cli import PASSES, main

FOLDER = Path(__file__).parent / "cases"
CASES = sorted(path.name for path in FOLDER.iterdir() if path.suffix in (".mfir", ".mlir"))


def commands(name):
    return re.findall(r"^(?:#|//) RUN: (.*)", (FOLDER / name).read_text(), re.MULTILINE)


@pytest.mark.parametrize("name", CASES)
def test_case(name, capsys, monkeypatch, tmp_path):
    if name.endswith(".mlir"):
        pytest.importorskip("torch_mlir")
    monkeypatch.chdir(FOLDER)
    transcript = []
    for command in commands(name):
        status = main([name, *shlex.split(command)])
        printed, errors = capsys.readouterr()
        assert (status, bool(printed)) == ((1, False) if errors else (0, True))
        transcript.append(f"$ mfusion-opt {name} {command}\n{printed}{errors}")
        if printed and "--emit" not in command:  # what it prints reads back as it is
            (tmp_path / "again").write_text(printed)
            assert main([str(tmp_path / "again")]) == 0
            assert capsys.readouterr().out == printed
    expected = Path(name).with_suffix(".expected")
    if os.environ.get("EXPECTTEST_ACCEPT"):
        expected.write_text("\n".join(transcript))
    assert "\n".join(transcript) == expected.read_text()


def test_every_pass_has_a_case():
    words = {word for name in CASES for line in commands(name) for word in line.split()}
    assert {f"--{name}" for name in PASSES} - words == {"--mfuse-bisheng-cluster"}  # as akg's
