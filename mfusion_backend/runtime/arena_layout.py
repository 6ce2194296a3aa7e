"""The addresses of the buffers in a plan's arena, as entries in its table of sizes."""

from collections.abc import Iterable, Sequence

from mfusion_backend.runtime.size_program import Entry, SizeProgram
from mfusion_backend.schedule.memory import Buffer

ALIGNMENT = 64
# A load waits for an earlier store whose address is equal modulo 4096. Gaps in the golden ratio to
# 4096 keep any few stacked buffers apart.
STAGGER = 25 * ALIGNMENT
LEAST_STAGGERED = 16 << 10
DEVICE_ALIGNMENT = 512  # as from PyTorch's allocators, and what an NPU copies fastest


class ArenaLayout:
    def __init__(self, buffers: Sequence[Buffer], sizes: SizeProgram) -> None:
        """Each of `buffers` comes after all that are below it."""
        self._sizes = sizes
        self.starts: dict[Buffer, Entry] = {}
        self.ends: dict[Buffer, Entry] = {}
        for buffer in buffers:
            self._place(buffer)
        self.top = self._top_of(buffers)

    def _place(self, buffer: Buffer) -> None:
        apply, entry = self._sizes.apply, self._sizes.entry
        size = apply("max", entry(buffer.bytes), entry(0))
        line = DEVICE_ALIGNMENT if buffer.on_device else ALIGNMENT
        lines = apply("floor_div", apply("add", size, entry(line - 1)), entry(line))
        start = self._top_of(buffer.below)
        is_small = isinstance(buffer.bytes, int) and buffer.bytes < LEAST_STAGGERED
        if not is_small and not buffer.on_device:
            start = apply("add", start, entry(STAGGER))
        self.starts[buffer] = start
        self.ends[buffer] = apply("add", start, apply("mul", lines, entry(line)))

    def _top_of(self, buffers: Iterable[Buffer]) -> Entry:
        ends = sorted({self.ends[buffer] for buffer in buffers})
        return self._sizes.fold("max", ends) if ends else self._sizes.entry(0)
