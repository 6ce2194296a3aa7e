"""The memory of an interpreted launch. It checks each access, and notes what is stored."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mfusion_backend.runtime.triton.worker.messages import Buffer, Change, Region

POISON = 0xFF  # NaN in every float type, and -1 in the signed integers
_LEAST_MARGIN = 1 << 16


class OutOfBounds(Exception):
    """A load or store reaches outside the launch's buffers."""


class _Copy:
    """A region, between margins that keep a stray address from landing in another one."""

    def __init__(self, region: Region, is_shared: bool) -> None:
        margin = max(region.size, _LEAST_MARGIN)
        self.bytes = np.empty(region.size + 2 * margin, np.uint8)[margin:-margin]
        self.start: int = self.bytes.base.ctypes.data + margin  # type: ignore[union-attr]
        self.bytes[:] = POISON if region.contents is None else np.frombuffer(region.contents, "B")
        self.is_workspace = region.contents is None
        # An update in place is given its memory twice, as an input and as an output. So a buffer
        # that is alone in its region, and is stored to before any load, is a fresh output.
        self.may_be_fresh = not is_shared
        self.stored: NDArray[np.bool_] | None = None

    def note_store(self, addresses: NDArray[Any], width: int) -> None:
        if self.stored is None:
            self.stored = np.full(self.bytes.size, self.may_be_fresh)
            if self.may_be_fresh:
                self.bytes[:] = POISON  # so that an element which the kernel misses shows
        if not self.may_be_fresh:
            offsets = addresses.astype(np.int64) - self.start
            self.stored[offsets[:, None] + np.arange(width)] = True


class Memory:
    def __init__(self, regions: Sequence[Region], buffers: Sequence[Buffer]) -> None:
        users = Counter(buffer.region for buffer in buffers)
        self._copies = [_Copy(region, users[index] > 1) for index, region in enumerate(regions)]
        self._buffers = buffers
        self.addresses = [self._copies[b.region].start + b.offset for b in buffers]

    def load(self, addresses: NDArray[Any], width: int) -> None:
        copy = self._find("load", addresses, width)
        if copy.stored is None:
            copy.may_be_fresh = False

    def store(self, addresses: NDArray[Any], width: int) -> None:
        self._find("store", addresses, width).note_store(addresses, width)

    def changes(self) -> tuple[Change, ...]:
        return tuple(
            Change(index, copy.bytes.tobytes(), copy.stored.tobytes())
            for index, copy in enumerate(self._copies)
            if copy.stored is not None and not copy.is_workspace
        )

    def _find(self, access: str, addresses: NDArray[Any], width: int) -> _Copy:
        low, high = int(addresses.min()), int(addresses.max()) + width
        excess = []
        for start, buffer in zip(self.addresses, self._buffers, strict=True):
            excess.append(max(start - low, high - start - buffer.size))
            if excess[-1] <= 0:
                return self._copies[buffer.region]
        nearest = excess.index(min(excess))
        start, size = self.addresses[nearest], self._buffers[nearest].size
        raise OutOfBounds(
            f"a {access} reaches bytes {low - start} to {high - start} of buffer {nearest}, "
            f"which has {size}"
        )
