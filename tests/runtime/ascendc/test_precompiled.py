import subprocess

import pytest

from mfusion_backend.runtime import cache
from mfusion_backend.runtime.ascendc import precompiled
from mfusion_backend.runtime.ascendc.precompiled import VARIABLE, Folder
from tests.runtime.ascendc.probe import probe
from tests.runtime.ascendc.stand_ins import COPYING, install_bisheng

CODE, OTHER = probe(), probe(key="other")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    folder = Folder(tmp_path / "it's $(a) folder")
    monkeypatch.setenv("MFUSION_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv(VARIABLE, str(folder.path))
    return folder


def test_the_script_builds_what_is_missing_and_its_results_are_found(folder, tmp_path, monkeypatch):
    folder.write_sources([CODE, OTHER])
    refusal = subprocess.run(["sh", folder.script], capture_output=True, text=True)
    assert refusal.returncode == 1 and "bisheng is not on the PATH" in refusal.stderr

    runs = install_bisheng(monkeypatch, tmp_path / "bin", COPYING)
    folder.write_binary(OTHER, b"built before")
    subprocess.run(["sh", folder.script], check=True)
    assert runs() == 1
    assert precompiled.find(CODE) == CODE.source.encode()
    assert precompiled.find(OTHER) == b"built before"


def test_the_script_fails_with_the_compiler(folder, tmp_path, monkeypatch):
    folder.write_sources([CODE])
    install_bisheng(monkeypatch, tmp_path / "bin", f"{COPYING}; exit 1")
    assert subprocess.run(["sh", folder.script]).returncode != 0
    assert precompiled.find(CODE) is None


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda library: library.write_bytes(b"bin"), "damaged"),
        (lambda library: library.chmod(0o666), "any user can replace it"),
        (lambda library: library.parent.chmod(0o777), "any user can replace it"),
    ],
)
def test_a_binary_in_doubt_is_passed_over(folder, spoil, reason):
    folder.write_binary(CODE, b"binary")
    precompiled.default_folder().write_binary(CODE, b"spare")
    assert precompiled.find(CODE) == b"binary"
    spoil(*folder.binaries.glob("*.so"))
    with pytest.warns(UserWarning, match=reason):
        assert precompiled.find(CODE) == b"spare"


def test_a_named_folder_with_no_binaries_is_reported(folder):
    with pytest.warns(UserWarning, match=f"has no dav-2201-.*{VARIABLE}"):
        assert precompiled.find(CODE) is None


def test_the_cache_evicts_no_precompiled_kernel(folder, monkeypatch):
    monkeypatch.delenv(VARIABLE)
    precompiled.default_folder().write_binary(CODE, b"binary")
    monkeypatch.setattr(cache, "MAX_BYTES", 0)
    monkeypatch.setattr(cache, "SHARDS", 1)
    for name in "abc":
        cache.cached([name], lambda: b"filler")
    assert precompiled.find(CODE) == b"binary"
