"""Builds a `State` from a snapshot: the held tensors, and the records for csrc/guard.cpp."""

import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from types import CellType
from typing import Any

import torch
from torch import Tensor, nn

from mfusion_backend.runtime.linked import Record
from mfusion_backend.torch_internals import is_any_autocast_enabled, tensor_tables
from mfusion_backend.typed.reads import ReadSet
from mfusion_backend.typed.snapshot import ABSENT, Snapshot, Table
from mfusion_backend.typed.state import Entry, GuardRecords, State

_ANY_VALUE = object()


def capture_state(reads: ReadSet, roots: Mapping[str, Any], device_types: Iterable[str]) -> State:
    snapshot = Snapshot(reads, roots)
    entries = list(_find_held_entries(snapshot))
    # The dispatcher looks these up on each call, so they may be replaced by similar tensors.
    replaceable = {
        (id(entry.table), entry.key)
        for entry in entries
        if snapshot.reference_counts[id(entry.value)] == 1
        and not getattr(snapshot.tables.get(id(vars(entry.value))), "read_keys", None)
    }
    settings = [(getter, getter()) for getter in _get_setting_getters(reads, device_types)]
    contents = snapshot.contents.values()
    records = GuardRecords(
        _ANY_VALUE,
        ABSENT,
        dicts=tuple(_describe_table(x, replaceable) for x in snapshot.tables.values()),
        instances=tuple(snapshot.instances),
        functions=tuple((x, x.__code__, x.__defaults__) for x in snapshot.functions.values()),
        lists=tuple((x.source, x.value) for x in contents if type(x.source) is list),
        cells=tuple((x.source, x.value) for x in contents if type(x.source) is CellType),
        getters=(
            *((getter, value, "equality") for getter, value in settings),
            *(
                (x.getter, x.value, x.comparison)
                for x in contents
                if type(x.source) not in (list, CellType)
            ),
        ),
    )
    return State(entries, records, (tuple(snapshot.tokens), tuple(x for _, x in settings)))


def _get_setting_getters(
    reads: ReadSet, device_types: Iterable[str]
) -> Iterator[Callable[[], Any]]:
    yield from reads.setting_getters
    uses_autocast = is_any_autocast_enabled in reads.setting_getters and is_any_autocast_enabled()
    for device_type in sorted({"cpu", *device_types}) if uses_autocast else ():
        yield functools.partial(torch.is_autocast_enabled, device_type)
        yield functools.partial(torch.get_autocast_dtype, device_type)


def _find_held_entries(snapshot: Snapshot) -> Iterator[Entry]:
    held = {path: snapshot.holdable.get(path) for path in snapshot.reads.held_paths}
    visited_modules: set[nn.Module] = set()
    for path, root in held.items():
        for name, module in (
            root.named_modules(visited_modules, path) if isinstance(root, nn.Module) else ()
        ):
            for table in tensor_tables(module):
                for key, value in table.items():
                    if isinstance(value, Tensor):
                        yield Entry(table, key, f"{name}.{key}".removeprefix("."), module)
    tensors = {path: x for path, x in held.items() if isinstance(x, Tensor)}
    locations = {
        id(table.entries.get(key)): (table.source, key)
        for table in (snapshot.tables.values() if tensors else ())
        if isinstance(table.source, dict)
        for key in table.read_keys
    }
    for path, tensor in tensors.items():
        yield Entry(*locations.get(id(tensor), ({path: tensor}, path)), path)


def _describe_table(table: Table, replaceable: Collection[Hashable]) -> Record:
    is_plain_dict = table.owner is table.source and isinstance(table.source, dict)
    # A new attribute may shadow one of the class, so the list of attributes is guarded too.
    is_complete = table.are_all_keys_read if is_plain_dict else not table.is_library_module
    keys = tuple(table.entries if is_complete else table.read_keys)
    values = (
        table.entries.get(key, ABSENT)
        if key in table.read_keys and (id(table.source), key) not in replaceable
        else _ANY_VALUE
        for key in keys
    )
    return table.source, is_complete, keys, tuple(values)
