"""The kernel cache, in good and bad folders."""

import errno
import os
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import platformdirs
import pytest

from mfusion_backend.runtime import cache
from mfusion_backend.runtime.cache import cached


@pytest.fixture(autouse=True)
def folder(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    monkeypatch.setenv("MFUSION_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def files_in(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def is_cached(*key: str) -> bool:
    return cached(key, lambda: b"rebuilt") != b"rebuilt"


def test_an_entry_is_built_once_for_each_key() -> None:
    assert cached(["a", "b"], lambda: b"first") == b"first"
    assert cached(["a", "b"], lambda: b"second") == b"first"
    assert not is_cached("ab") and not is_cached("a", "b", "")


def test_the_default_folder(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.delenv("MFUSION_CACHE_DIR")
    assert cache.cache_folder() == platformdirs.user_cache_path("mfusion")


def test_everything_is_private(folder: Path) -> None:
    cached(["a"], lambda: b"code")
    for path in (folder, *folder.rglob("*")):
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)


@pytest.mark.parametrize("keep", [0, 10, -1, None])
def test_a_damaged_entry_is_rebuilt(folder: Path, keep: int | None) -> None:
    cached(["a"], lambda: b"code")
    (entry,) = files_in(folder)
    entry.write_bytes(entry.read_bytes()[:keep].replace(b"code", b"coda"))
    assert cached(["a"], lambda: b"again") == b"again"
    assert is_cached("a")


def test_a_folder_that_others_can_write_is_not_used(folder: Path) -> None:
    cached(["a"], lambda: b"code")
    folder.chmod(0o777)
    with pytest.warns(UserWarning, match="not caching"):
        assert not is_cached("a")


def test_a_folder_of_another_user_is_not_used(monkeypatch: pytest.MonkeyPatch) -> None:
    cached(["a"], lambda: b"code")
    stranger = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: stranger)
    with pytest.warns(UserWarning, match="not caching"):
        assert not is_cached("a")


def test_a_folder_that_cannot_be_made(folder: Path) -> None:
    folder.write_text("a file is in the way")
    assert cached(["a"], lambda: b"code") == b"code"


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC])
def test_a_failed_write_leaves_nothing_behind(
    folder: Path, monkeypatch: pytest.MonkeyPatch, code: int
) -> None:
    def refuse(*args: Any, **kwargs: Any) -> None:
        raise OSError(code, os.strerror(code))

    cached(["old"], lambda: b"code")
    monkeypatch.setattr(os, "replace", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    assert cached(["new"], lambda: b"code") == b"code"
    assert is_cached("old") and len(files_in(folder)) == 1


def test_an_error_of_the_build_gets_through() -> None:
    with pytest.raises(FileNotFoundError):
        cached(["a"], Path("/no/such/file").read_bytes)


def test_the_longest_unused_entry_is_evicted(folder: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(cache, "SHARDS", 1)
    monkeypatch.setattr(cache, "MAX_BYTES", 10_000)
    for key in "ab":
        cached([key], lambda: bytes(1000))
    for entry in files_in(folder):
        os.utime(entry, (0, 0))
    assert is_cached("a")
    cached(["c"], lambda: bytes(1000))
    assert is_cached("a") and is_cached("c") and not is_cached("b")


def test_concurrent_writers(folder: Path) -> None:
    data = os.urandom(100_000)
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: cached(["a"], lambda: data), range(32))) == {data}
    assert len(files_in(folder)) == 1
