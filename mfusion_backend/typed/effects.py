"""Finds and reverts the changes that a trace makes to Python state.

A compiled call runs no Python code. So the only change that a function may make is an
initialization: the first run makes it, and a second run changes nothing more.
"""

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mfusion_backend.torch_internals import TRACED_TENSORS, pytree
from mfusion_backend.typed.bytecode import is_user_module
from mfusion_backend.typed.reads import ReadSet
from mfusion_backend.typed.snapshot import ABSENT, PLAIN_TYPES, Contents, Snapshot, Table

_TRACED_VALUES = (*TRACED_TENSORS, torch.SymInt, torch.SymFloat, torch.SymBool)
_MAX_COMPARISON_DEPTH = 8


class Change(NamedTuple):
    location: Hashable
    path: str
    owner: Any
    value: Any
    revert: Callable[[], None]
    is_framework_cache: bool = False  # such as the `weight` that `weight_norm` recomputes

    def describe(self) -> str:
        if isinstance(self.owner, nn.Module) or self.owner is None:
            return f"assigns to the module's attribute {self.path}"
        return f"modifies {self.path}"

    def holds_traced_value(self) -> bool:
        leaves = pytree.tree_leaves(self.value)
        attributes = pytree.tree_leaves([getattr(x, "__dict__", None) for x in leaves])
        return any(isinstance(x, _TRACED_VALUES) for x in (*leaves, *attributes))


class EffectLog:
    def __init__(self, reads: ReadSet, roots: Mapping[str, Any]) -> None:
        self._create_snapshot = functools.partial(Snapshot, reads, roots)
        self._snapshots = [self._create_snapshot()]
        self._run_count = 0
        self.initializations: list[Change] = []
        # The traced tensors that stand for held ones, by the id of the dict and the key.
        self.substitutes: dict[Hashable, Tensor] = {}
        self.assigned_attributes: set[str] = set()  # by user code
        self.assigned_types: set[type] = set()  # user code passed an instance to `setattr`

    def extend(self, names: Iterable[str]) -> None:
        for snapshot in self._snapshots:
            snapshot.extend(names)

    def revisit_attributes(self) -> None:
        for snapshot in self._snapshots:
            snapshot.revisit_attributes()

    def is_external(self, value: Any) -> bool:
        return self._snapshots[0].is_reachable(value)

    def has_function(self, code: CodeType) -> bool:
        return self._snapshots[0].has_function(code)

    def find_unsupported_change(self) -> Change | None:
        """Call this after each run of the function, and after its backward is traced."""
        changes = [
            change
            for change in self._find_changes(self._snapshots[-1], self.substitutes)
            if not change.is_framework_cache
        ]
        self._run_count += 1
        if self._run_count > 1 or not changes:
            return next(iter(changes), None)
        self.initializations = changes
        self._snapshots.append(self._create_snapshot())
        return next((x for x in changes if x.holds_traced_value()), None)

    def revert(self, *, keeps_initializations: bool) -> None:
        kept = {x.location for x in self.initializations if keeps_initializations}
        for snapshot in reversed(self._snapshots):
            for change in list(self._find_changes(snapshot, {})):
                if change.location not in kept:
                    change.revert()

    def _find_changes(
        self, snapshot: Snapshot, substitutes: Mapping[Hashable, Tensor]
    ) -> Iterator[Change]:
        location: Hashable
        for table in list(snapshot.tables.values()):
            entries = table.get_current_entries()
            for key in _get_assignable_keys(table, snapshot.reads):
                location = id(table.source), key
                value = entries.get(key, ABSENT)
                original = table.entries.get(key, ABSENT)
                if not _is_equivalent(value, substitutes.get(location, original)):
                    revert = functools.partial(_write_entry, table, key, original)
                    owner = None if table.is_module_table else table.owner
                    is_cache = self._is_framework_cache(table.owner, key, value)
                    yield Change(location, table.format_path(key), owner, value, revert, is_cache)
        for location, contents in list(snapshot.contents.items()):
            value = contents.getter()
            if not _is_equivalent(value, contents.value):
                revert = functools.partial(_restore_contents, contents)
                yield Change(location, contents.path, contents.source, value, revert)

    def _is_framework_cache(self, owner: Any, key: Any, value: Any) -> bool:
        return (
            not isinstance(owner, dict)
            and isinstance(value, Tensor | list)
            and key not in self.assigned_attributes
            and type(owner) not in self.assigned_types
        )


def _get_assignable_keys(table: Table, reads: ReadSet) -> Iterable[Any]:
    """Other threads may write the keys that no traced code names, so those are left alone."""
    # FX replaces some of PyTorch's functions and methods for the duration of a trace.
    is_class = isinstance(table.source, type)
    if table.is_library_module or (is_class and not is_user_module(table.source.__module__)):
        return ()
    if table.owner is table.source and isinstance(table.source, dict):
        all_keys = {**table.entries, **table.get_current_entries()}
        return list(all_keys if table.are_all_keys_read else table.read_keys)
    added_keys = (
        key
        for key in table.get_current_entries().keys() - table.entries.keys()
        if not str(key).startswith("__")
        if table.are_all_keys_read or key in reads.attributes or isinstance(table.owner, nn.Module)
    )
    return (*table.read_keys, *added_keys)


def _is_equivalent(actual: Any, expected: Any, depth: int = 0) -> bool:
    kind = type(actual)
    if actual is expected or kind is not type(expected) or depth == _MAX_COMPARISON_DEPTH:
        return actual is expected
    if kind in PLAIN_TYPES:
        return repr(actual) == repr(expected)
    if kind is dict:
        return _is_equivalent(list(actual.items()), list(expected.items()), depth + 1)
    if kind in (tuple, list, torch.Size) and len(actual) == len(expected):
        return all(_is_equivalent(x, y, depth + 1) for x, y in zip(actual, expected, strict=True))
    return False


def _write_entry(table: Table, key: Any, value: Any) -> None:
    if isinstance(table.source, type):
        delattr(table.source, key) if value is ABSENT else setattr(table.source, key, value)
    elif value is ABSENT:
        del table.source[key]
    else:
        table.source[key] = value


def _restore_contents(contents: Contents) -> None:
    if contents.setter is not None:
        contents.setter(contents.value)
