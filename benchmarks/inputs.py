"""Makes a kernel's inputs, at the widths of real models or jittered around them."""

import math
from random import Random

import torch
from torch import Tensor

_POOL_SIZE = 1_000_003  # a prime, so that the rows of a large tensor differ


class Inputs:
    def __init__(
        self, rows: int, dtype: torch.dtype, jitter: str | None, device: str = "cpu"
    ) -> None:
        """A row is a token, or a line of an image. Equal `jitter` gives equal widths."""
        self.rows = rows
        self.dtype = dtype
        self.device = device  # where the inputs will be moved to
        self.unread_bytes = 0
        self.reread_bytes = 0
        self._jitter = None if jitter is None else Random(jitter)
        self._generator = torch.Generator().manual_seed(0)

    def size(self, usual: int, multiple: int = 1) -> int:
        if self._jitter is None:
            return usual
        return multiple * max(1, round(usual * self._jitter.uniform(0.7, 1.3) / multiple))

    def batched(self, usual_length: int) -> tuple[int, int]:
        """The rows as a batch size and a length."""
        batch = math.ceil(self.rows / self.size(usual_length))
        return batch, self.rows // batch

    def normal(self, *shape: int) -> Tensor:
        # Drawing every element of a large tensor would take longer than timing its kernel.
        count = math.prod(shape)
        pool = torch.randn(min(count, _POOL_SIZE), generator=self._generator).to(self.dtype)
        result = torch.empty(shape, dtype=self.dtype)
        for part in result.view(-1).split(_POOL_SIZE):
            part.copy_(pool[: len(part)])
        return result

    def positive(self, *shape: int) -> Tensor:
        return self.normal(*shape).abs_().add_(0.5)

    def integers(self, end: int, *shape: int) -> Tensor:
        return torch.randint(end, shape, generator=self._generator)

    def table(self, entries: int, width: int) -> Tensor:
        """An embedding table, of which a call reads an entry for each row."""
        self.unread_bytes += max(0, entries - self.rows) * width * self.dtype.itemsize
        self.reread_bytes += max(0, self.rows - entries) * width * self.dtype.itemsize
        return self.normal(entries, width)
