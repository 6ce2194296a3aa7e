"""The cache of compiled kernels on disk. Any fault in it costs time, never a result."""

import contextlib
import hashlib
import math
import os
import stat
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import platformdirs

MAX_BYTES = 1 << 30
# Keys spread evenly over the shards, so a write bounds the cache by listing its own shard alone.
SHARDS = 256
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_BLOCK_BYTES = 4096  # the least that a file takes of most disks


def cache_folder() -> Path:
    chosen = os.environ.get("MFUSION_CACHE_DIR")
    return Path(os.path.expanduser(chosen)) if chosen else platformdirs.user_cache_path("mfusion")


def cached(key_parts: Sequence[str], build: Callable[[], bytes]) -> bytes:
    """What `build` returned for the same `key_parts` before, or else what it returns now."""
    key = digest(key_parts)
    if (data := find(key)) is None:
        keep(key, data := build())
    return data


def find(key: str) -> bytes | None:
    """`key` is a `digest`."""
    with contextlib.suppress(OSError), _shard(key) as shard:
        return _read(shard, key)
    return None


def keep(key: str, data: bytes) -> None:
    if (size := _on_disk(len(data) + _CHECKSUM_BYTES)) <= MAX_BYTES // SHARDS:
        with contextlib.suppress(OSError), _shard(key) as shard:
            _evict(shard, room_for=size)
            _write(shard, key, data)


def lasting_folder(name: str) -> Path:
    """A folder in the cache that nothing evicts. Raises `OSError` if it cannot be trusted."""
    with _private_folder(name):
        return cache_folder() / name


def digest(parts: Sequence[str]) -> str:
    hashed = hashlib.sha256()
    for part in parts:
        encoded = part.encode(errors="surrogatepass")
        hashed.update(b"%d:" % len(encoded) + encoded)
    return hashed.hexdigest()


def _on_disk(size: int) -> int:
    return max(1, math.ceil(size / _BLOCK_BYTES)) * _BLOCK_BYTES


def _checksum(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()


def _shard(key: str) -> contextlib.AbstractContextManager[int]:
    return _private_folder(f"kernels-{int(key, 16) % SHARDS:02x}")


@contextlib.contextmanager
def _private_folder(name: str) -> Iterator[int]:
    """Yields a descriptor, so that the folder that was checked is the one that is used."""
    root = cache_folder()
    with contextlib.ExitStack() as stack:
        for folder in (root, root / name):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, descriptor)
            status = os.fstat(descriptor)
            if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
                warnings.warn(
                    f"mfusion is not caching kernels: other users can write to {folder}. "
                    "Run `chmod 700` on it, or set MFUSION_CACHE_DIR to a folder of your own.",
                    stacklevel=1,
                )
                raise PermissionError(folder)
        yield descriptor


def _read(shard: int, key: str) -> bytes | None:
    with open(os.open(key, os.O_RDONLY, dir_fd=shard), "rb") as file:
        checksum, data = file.read(_CHECKSUM_BYTES), file.read(MAX_BYTES // SHARDS)
    if checksum != _checksum(key, data):
        return None
    with contextlib.suppress(OSError):
        os.utime(key, dir_fd=shard)  # An entry in use is the last to be evicted.
    return data


def _write(shard: int, key: str, data: bytes) -> None:
    draft = f"{uuid.uuid4().hex}.draft"
    try:
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=shard)
        with open(descriptor, "wb") as file:
            file.write(_checksum(key, data) + data)
        os.replace(draft, key, src_dir_fd=shard, dst_dir_fd=shard)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft, dir_fd=shard)


def _evict(shard: int, room_for: int) -> None:
    """Removes the oldest files, among them in time the drafts of killed processes."""
    files = []
    for name in os.listdir(shard):
        with contextlib.suppress(FileNotFoundError):
            status = os.stat(name, dir_fd=shard)
            files.append((status.st_mtime_ns, _on_disk(status.st_size), name))
    total = room_for
    for _, size, name in sorted(files, reverse=True):
        total += size
        if total > MAX_BYTES // SHARDS:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(name, dir_fd=shard)
