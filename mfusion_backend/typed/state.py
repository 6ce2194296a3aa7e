"""What a typed function reads besides its arguments: held tensors, and guarded Python state."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mfusion_backend.runtime.device import dlpack_place
from mfusion_backend.runtime.linked import Record
from mfusion_backend.torch_internals import forward_ad_level, is_wrapper
from mfusion_backend.typed.errors import TraceError
from mfusion_backend.typed.signature import describe_value


class Entry(NamedTuple):
    """A dict entry that holds a tensor."""

    table: dict[Any, Any]
    key: Any
    name: str
    module: nn.Module | None = None  # the owner of `table`

    @property
    def value(self) -> Any:
        return self.table.get(self.key)


class GuardRecords(NamedTuple):
    """The fields of `Guard` in csrc/guard.h."""

    any_value: object = None
    absent: object = None
    dicts: tuple[Record, ...] = ()
    instances: tuple[Record, ...] = ()
    functions: tuple[Record, ...] = ()
    lists: tuple[Record, ...] = ()
    cells: tuple[Record, ...] = ()
    getters: tuple[Record, ...] = ()


def is_plain_tensor(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and not is_wrapper(value)


class State:
    """The current state. Variants serve every state with an equal `key`."""

    def __init__(
        self, entries: Sequence[Entry], guard: GuardRecords | None = None, python_key: Hashable = ()
    ) -> None:
        self._guard = guard or GuardRecords()
        self.held: list[Entry] = []  # each is an input, looked up on every call
        self.entries: list[
            tuple[Entry, int]
        ] = []  # with its index in `held`; tied weights share it
        indices: dict[int, int] = {}
        for entry in entries:
            index = indices.setdefault(id(entry.value), len(self.held))
            self.entries.append((entry, index))
            if index == len(self.held):
                self.held.append(entry)
        self.layouts = [_layout(entry) for entry in self.held]
        self.key = tuple(self.layouts), tuple((x.name, n) for x, n in self.entries), python_key

    def for_launcher(self) -> tuple[Record, Record]:
        table, key = forward_ad_level()
        dicts = ((table, False, (key,), (-1,)), *self._guard.dicts)
        held = []
        for entry, layout in zip(self.held, self.layouts, strict=True):
            dtype, device, shape, strides = layout
            has_layout = functools.partial(_has_layout, layout)
            held.append(
                (entry.table, entry.key, dtype, dlpack_place(device), shape, strides, has_layout)
            )
        return self._guard._replace(dicts=dicts), tuple(held)

    def substitute_tensors(self, tensors: Sequence[Tensor]) -> dict[Hashable, Tensor]:
        """Write `tensors` into the modules, and return them by the id of the dict and the key."""
        substitutes: dict[Hashable, Tensor] = {}
        for entry, index in self.entries:
            if entry.module is not None:
                entry.table[entry.key] = substitutes[id(entry.table), entry.key] = tensors[index]
        return substitutes


def _has_layout(expected: tuple[Any, ...], x: Tensor) -> bool:
    return (x.dtype, x.device, x.shape, x.stride()) == expected


def _layout(entry: Entry) -> tuple[torch.dtype, torch.device, tuple[int, ...], tuple[int, ...]]:
    x = entry.value
    if isinstance(x, nn.UninitializedParameter | nn.UninitializedBuffer):
        raise TraceError(f"{entry.name} has no shape yet. Call the lazy module once first")
    is_dense = x.layout == torch.strided and not (x.is_nested or x.is_quantized or x.is_meta)
    if not (is_plain_tensor(x) and is_dense) or x.is_neg():
        raise TraceError(
            f"{entry.name} is {describe_value(x)}, but a typed function holds only plain, strided "
            'tensors in memory. Use torch.compile(backend="mfusion") for others'
        )
    return x.dtype, x.device, tuple(x.shape), x.stride()
