"""Runs the scenarios in a process of their own, on a recording runtime."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from mfusion_backend.errors import UserError
from mfusion_backend.runtime import ascend

HERE = Path(__file__).parent


def recording_environment(folder):
    """For a process in which `torch_npu` is the stand-in, which this builds in `folder`."""
    package = folder / "torch_npu"
    (package / "lib").mkdir(parents=True)
    shutil.copy(HERE / "recorded_torch_npu.py", package / "__init__.py")
    # With that soname, the one library also answers for ACL.
    flags = ["-std=c++17", "-shared", "-fPIC", "-pthread", "-Wl,-soname,libascendcl.so"]
    library = package / "lib" / "libtorch_npu.so"
    subprocess.run(["g++", *flags, HERE / "recording_runtime.cpp", "-o", library], check=True)

    paths = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": paths, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}


def test_scenarios(tmp_path):
    environment = recording_environment(tmp_path)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--noconftest"]
    run = subprocess.run(
        [*command, *HERE.glob("*scenarios.py")], env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr


@pytest.mark.skipif(bool(importlib.util.find_spec("torch_npu")), reason="torch-npu is installed")
def test_a_missing_torch_npu_says_what_to_install():
    with pytest.raises(UserError, match="pip install torch-npu"):
        ascend.require_torch_npu()
