"""Records the Python objects that are reachable from a function through the names in a ReadSet."""

import argparse
import builtins
import collections
import contextvars
import enum
import functools
import logging
import os
import queue
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import torch
from torch import Tensor, nn

from mfusion_backend.collector import collector_paused
from mfusion_backend.typed.bytecode import (
    Subscripts,
    get_variable_subscripts,
    is_model_module,
    is_user_module,
)
from mfusion_backend.typed.function import TypedFunction
from mfusion_backend.typed.reads import MODULE_TABLES, ReadSet
from mfusion_backend.typed.state import is_plain_tensor

ABSENT = object()  # the value of a missing key, an unset slot or an empty cell
PLAIN_TYPES = frozenset(
    {bool, int, float, complex, str, bytes, type(None), range, slice, torch.dtype, torch.device}
)
_IMMUTABLE_TYPE_FLAG = 1 << 8
_DELEGATES: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


class Identity:
    """Compares an object by identity, and keeps it alive so that its id is not reused."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __hash__(self) -> int:
        return id(self._value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other._value is self._value


@dataclass
class Table:
    """A dict, or the attributes of an instance, a class or a Python module."""

    owner: Any  # the dict itself, unless it holds attributes
    source: Any  # a dict or a class
    prefix: str  # of its entries' paths
    entries: dict[Any, Any]  # a copy of all entries, from the first visit
    read_keys: dict[Any, None] = field(default_factory=dict)
    are_all_keys_read: bool = False
    is_globals: bool = False

    @property
    def is_library_module(self) -> bool:
        return self.is_globals and not is_user_module(self.entries.get("__name__"))

    @property
    def is_module_table(self) -> bool:
        """Whether it holds the parameters, the buffers or the children of an `nn.Module`."""
        return self.prefix.rpartition(".")[2] in MODULE_TABLES

    def get_current_entries(self) -> Mapping[Any, Any]:
        return self.source if type(self.source) is dict else _copy_entries(self.source)

    def format_path(self, key: Any) -> str:
        if self.is_module_table:
            return f"{self.prefix.rpartition('.')[0]}.{key}".removeprefix(".")
        if self.owner is self.source and isinstance(self.source, dict) and not self.is_globals:
            return f"{self.prefix}[{key!r}]"
        return f"{self.prefix}.{key}".removeprefix(".")


@dataclass
class Contents:
    """The value of a mutable object that is not a dict."""

    source: Any
    path: str
    getter: Callable[[], Any]
    value: Any
    comparison: str  # identity, items or equality, as in csrc/guard.h
    setter: Callable[[Any], None] | None = None


class Snapshot:
    """Grows with `reads`, so it records each value before the code that names it has run."""

    def __init__(self, reads: ReadSet, roots: Mapping[str, Any]) -> None:
        self.reads = reads
        self.tables: dict[int, Table] = {}
        self.contents: dict[Hashable, Contents] = {}
        self.instances: list[tuple[Any, type, dict[str, Any] | None]] = []
        self.functions: dict[int, FunctionType] = {}
        self.holdable: dict[str, Tensor | nn.Module] = {}  # by a unique path
        self.tokens: list[Hashable] = []  # equal for states that are traced identically
        self.reference_counts: collections.Counter[int] = collections.Counter()  # by id
        self._ordinals: dict[int, tuple[int, Any]] = {}
        self._visited: set[Hashable] = set()
        self._queue: collections.deque[tuple[Any, str, Subscripts]] = collections.deque()
        self._tables_by_key: dict[str, list[Table]] = collections.defaultdict(list)
        self._unexecuted: dict[Hashable, list[tuple[FunctionType, str]]] = {}
        self._queue.extend((root, path, None) for path, root in roots.items())
        self._read_names: list[str] = []
        with collector_paused():
            self.extend(())

    def is_reachable(self, value: Any) -> bool:
        return id(value) in self._ordinals

    def has_function(self, code: CodeType) -> bool:
        return any(x.__code__ is code for x in self.functions.values())

    def extend(self, names: Iterable[str]) -> None:
        """Follow the growth of `reads`, in which the usage of `names` changed."""
        self._read_names += names
        is_growing = True
        while is_growing:
            self._drain_queue()
            self._visit_namespaces()
            for key in [x for x in self._unexecuted if x in self.reads.codes]:
                for function, path in self._unexecuted.pop(key):
                    self._visit_function(function, path)
            names, self._read_names = self._read_names, []
            for name in names:
                for table in self._tables_by_key.get(name, ()):
                    self._read_attribute(table, name)
            is_growing = bool(self._queue or self._read_names)

    def revisit_attributes(self) -> None:
        """Follow the growth of `reads.reflected_types` and `reads.includes_unexecuted_code`."""
        for table in list(self.tables.values()):
            if table.owner is not table.source or isinstance(table.source, type):
                self._read_attributes(table)
        if self.reads.includes_unexecuted_code:
            for function, path in [x for xs in self._unexecuted.values() for x in xs]:
                self._visit_function(function, path)
        self.extend(())

    def _drain_queue(self) -> None:
        while self._queue:
            self._visit(*self._queue.popleft())

    def _visit_namespaces(self) -> None:
        for namespace in list(self.reads.namespaces.values()):
            variables = namespace.variables
            table = self._get_table(variables, variables, "", is_globals=True)
            for name, subscripts in namespace.usages.items():
                self._read_entry(table, name, subscripts)
                if name not in table.entries:
                    fallback = self._get_table(vars(builtins), vars(builtins), "", is_globals=True)
                    self._read_entry(fallback, name, None)
        for name in self.reads.imports:
            for imported in (name, name.partition(".")[0]):
                if (
                    imported in sys.modules
                    and (id(sys.modules[imported]), None) not in self._visited
                ):
                    self._queue.append((sys.modules[imported], imported, None))
        for function in self.reads.hidden_closures:
            if not self.is_reachable(function):
                self._queue.append((function, function.__name__, None))
        reads_environment = not {"environ", "getenv"}.isdisjoint(self.reads.attributes)
        if reads_environment and not self.is_reachable(os.environ):
            self._queue.append((os.environ, "os.environ", None))

    def _visit(self, value: Any, path: str, subscripts: Subscripts) -> None:
        kind = type(value)
        if kind in PLAIN_TYPES:
            self.tokens.append(repr(value))
            return
        if kind in (tuple, frozenset):
            self._visit_items(value, path, kind)
            return
        ordinal, _ = self._ordinals.setdefault(id(value), (len(self._ordinals), value))
        self.tokens.append(ordinal)
        self.reference_counts[id(value)] += 1
        subscripts = subscripts if kind is dict else None
        if (id(value), subscripts) in self._visited:
            return
        self._visited.add((id(value), subscripts))
        if issubclass(kind, Tensor | nn.Module):
            is_taken = path in self.holdable
            self.holdable[f"{path}#{len(self.holdable)}" if is_taken else path] = value
        if issubclass(kind, Tensor):
            self._visit_tensor(value, path)
        elif kind is dict:
            self._visit_dict(value, path, subscripts)
        elif issubclass(kind, type):
            self._visit_class(value)
        elif issubclass(kind, ModuleType):
            self.tokens.append(Identity(value))
            table = self._get_table(value, vars(value), path, is_globals=True)
            table.owner = value
            self._add_attributes(table)
        elif kind is FunctionType:
            self._visit_function(value, path)
        elif issubclass(kind, TypedFunction):
            self.tokens.append(Identity(value))
            self._queue.append((getattr(value, "function", None), path, None))
        elif issubclass(kind, logging.Logger | logging.LoggerAdapter):
            self.tokens.append(Identity(value))  # logging is not replayed, so its state is ignored
        else:
            self._visit_contents(value, path)
            self._visit_instance(value, path)

    def _visit_items(self, items: Iterable[Any], path: str, kind: type) -> None:
        items = tuple(items)
        self.tokens.append((kind, len(items)))
        self._queue.extend((item, f"{path}[{index}]", None) for index, item in enumerate(items))

    def _visit_tensor(self, tensor: Tensor, path: str) -> None:
        self.tokens.append(type(tensor) if is_plain_tensor(tensor) else Identity(tensor))
        self._add_attributes(self._get_table(tensor, vars(tensor), path))

    def _visit_dict(self, source: dict[Any, Any], path: str, subscripts: Subscripts) -> None:
        table = self._get_table(source, source, path)
        if subscripts is None:
            table.are_all_keys_read = True
            self.tokens.append((type(source), len(table.entries)))
        for key in table.entries if subscripts is None else sorted(subscripts, key=repr):
            self._read_entry(table, key, None)

    def _visit_class(self, kind: type) -> None:
        self.tokens.append(Identity(kind))
        if not kind.__flags__ & _IMMUTABLE_TYPE_FLAG and is_model_module(kind.__module__):
            self._add_attributes(self._get_table(kind, kind, kind.__name__))
            self._queue.extend((base, "", None) for base in kind.__bases__)

    def _visit_function(self, function: FunctionType, path: str) -> None:
        code, variables = function.__code__, function.__globals__
        self.tokens.append((Identity(code), Identity(variables)))
        is_model_code = is_model_module(variables.get("__name__"))
        if self.reads.includes_unexecuted_code and is_model_code:
            self._read_names += self.reads.add_code(code, variables)
        if is_model_code and not self.reads.has_code(code, variables):
            self._unexecuted.setdefault((code, id(variables)), []).append((function, path))
            return
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            value = _read_cell(cell)
            if is_model_code:
                subscripts = get_variable_subscripts(code, name)
                getter, setter = (functools.partial(x, cell) for x in (_read_cell, _write_cell))
                self.contents.setdefault(
                    id(cell), Contents(cell, name, getter, value, "identity", setter)
                )
                self._queue.append((value, name, subscripts))
            elif callable(value):  # a library's decorator
                self._queue.append((value, path, None))
        if is_model_code:
            self.functions[id(function)] = function
            defaults = (function.__defaults__, function.__kwdefaults__)
            self._queue.extend((x, f"{function.__name__}.__defaults__", None) for x in defaults)
            if is_user_module(variables.get("__name__")):
                self._add_attributes(self._get_table(function, vars(function), function.__name__))

    def _visit_contents(self, value: Any, path: str) -> None:
        """Visit what a built-in type stores outside the instance's attributes."""
        kind = type(value)
        if issubclass(kind, dict):
            self._visit_dict(value, path, None)
            if issubclass(kind, collections.OrderedDict) and dict.__len__(value) > 1:
                # `move_to_end` does not write to the underlying dict.
                getter = functools.partial(tuple, value)
                if kind.__iter__ is collections.OrderedDict.__iter__:
                    self._add_contents(value, path, getter, "items")
        elif issubclass(kind, tuple):
            self._visit_items(value, path, kind)
        elif issubclass(kind, list | set | collections.deque):
            setter = functools.partial(_replace_items, value)
            self._add_contents(value, path, functools.partial(tuple, value), "items", setter)
        elif kind is MappingProxyType:
            self._add_contents(value, path, lambda: (*value, *value.values()), "items")
        elif issubclass(kind, weakref.ref):
            self._add_contents(value, path, value, "identity")
        elif kind is contextvars.ContextVar:
            self._add_contents(value, path, functools.partial(value.get, ABSENT), "identity")
        elif hasattr(kind, "__next__") and hasattr(kind, "__length_hint__"):
            self._add_contents(value, path, value.__length_hint__, "equality")
        elif hasattr(kind, "tobytes") and hasattr(kind, "__setitem__"):  # an array
            self._add_contents(value, path, value.tobytes, "equality")
        elif kind is bytearray:
            self._add_contents(value, path, functools.partial(bytes, value), "equality")
        elif kind is BuiltinMethodType and not isinstance(value.__self__, ModuleType):
            self._queue.append((value.__self__, path, None))
        for base, names in _DELEGATES.items():
            if issubclass(kind, base):
                self._queue.extend((getattr(value, name), path, None) for name in names)

    def _visit_instance(self, instance: Any, path: str) -> None:
        kind = type(instance)
        if kind in (list, set, collections.OrderedDict, collections.deque, *_DELEGATES):
            self.tokens.append(Identity(kind))
            return
        is_structural = kind is SimpleNamespace or (
            is_model_module(kind.__module__)
            and not issubclass(kind, enum.Enum)
            and all(x is object or is_model_module(x.__module__) for x in kind.__mro__)
        )
        self.tokens.append(None if is_structural else Identity(instance))
        self._queue.append((kind, "", None))
        attributes = None
        if issubclass(kind, threading.local):
            getter = functools.partial(getattr, instance, "__dict__")
            self._add_contents(instance, path, getter, "identity")
        elif kind.__dictoffset__:
            try:
                attributes = object.__getattribute__(instance, "__dict__")
            except AttributeError:
                return
            self._add_attributes(self._get_table(instance, attributes, path))
        is_model_object = is_model_module(kind.__module__)
        if attributes is not None or is_model_object:
            self.instances.append((instance, kind, attributes))
        for base in kind.__mro__ if is_model_object else ():
            for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
                if isinstance(slot, MemberDescriptorType):
                    getter = functools.partial(getattr, instance, name, ABSENT)
                    setter = functools.partial(_write_slot, slot, instance)
                    self._add_contents(instance, f"{path}.{name}", getter, "identity", setter)

    def _add_contents(
        self,
        source: Any,
        path: str,
        getter: Callable[[], Any],
        comparison: str,
        setter: Callable[[Any], None] | None = None,
    ) -> None:
        value = getter()
        if comparison == "identity" and getter() is not value:
            return  # it creates an object on each call, as `weakref.WeakMethod` does
        self.contents[id(source), path] = Contents(source, path, getter, value, comparison, setter)
        if comparison == "equality":
            self.tokens.append(value)
        else:
            self._queue.append((value, path, None))

    def _get_table(self, owner: Any, source: Any, prefix: str, is_globals: bool = False) -> Table:
        if id(source) not in self.tables:
            entries = _copy_entries(source)
            self.tables[id(source)] = Table(owner, source, prefix, entries, is_globals=is_globals)
        return self.tables[id(source)]

    def _add_attributes(self, table: Table) -> None:
        if (id(table), "attributes") not in self._visited:
            self._visited.add((id(table), "attributes"))
            for name in table.entries:
                self._tables_by_key[name].append(table)
            self._read_attributes(table)

    def _read_attributes(self, table: Table) -> None:
        owner, is_reflected = table.owner, self._is_reflected(table)
        table.are_all_keys_read |= is_reflected
        for name, value in table.entries.items():
            is_special = str(name).startswith("__") and str(name).endswith("__")
            if is_special and isinstance(owner, type):
                # An operator calls it without naming it.
                if type(value) is FunctionType and not name.startswith("__annotate"):
                    self._read_entry(table, name, None)
            elif is_reflected and not is_special:
                self._read_entry(table, name, None)
            elif name in self.reads.attributes:
                self._read_attribute(table, name)
            elif isinstance(owner, nn.Module) and (str(name).isdigit() or torch.is_tensor(value)):
                self._read_entry(table, name, None)

    def _is_reflected(self, table: Table) -> bool:
        """Return whether any attribute in `table` may be read without executed code naming it."""
        owner, reflected_types = table.owner, self.reads.reflected_types
        if table.is_globals:
            return ModuleType in reflected_types and is_user_module(table.entries.get("__name__"))
        if isinstance(owner, type):
            return any(issubclass(x, owner) for x in reflected_types)
        if isinstance(owner, Mapping | Sequence | queue.Queue) and any(
            base.__module__ in ("collections", "os", "queue") for base in type(owner).__mro__
        ):
            return True  # its methods are not monitored
        is_data = isinstance(owner, SimpleNamespace | argparse.Namespace)
        is_candidate = is_data or is_model_module(type(owner).__module__)
        return is_candidate and not reflected_types.isdisjoint(type(owner).__mro__)

    def _read_attribute(self, table: Table, name: str) -> None:
        if name not in self.reads.attributes or name in ("__dict__", "__builtins__"):
            return
        value = table.entries[name]
        if (
            not table.is_library_module
            or isinstance(value, ModuleType)
            or _is_model_callable(value)
        ):
            self._read_entry(table, name, self.reads.attributes[name])
        elif callable(value) and name not in table.read_keys:
            table.read_keys[name] = None  # only a replacement of it matters
            self.tokens.append(Identity(value))

    def _read_entry(self, table: Table, key: Any, subscripts: Subscripts) -> None:
        if (id(table), key, subscripts) in self._visited:
            return
        self._visited.add((id(table), key, subscripts))
        table.read_keys[key] = None
        path = table.format_path(key)
        self.tokens.append((path if type(key) in PLAIN_TYPES else None,))
        if type(key) not in PLAIN_TYPES:
            self._queue.append((key, path, None))
        self._queue.append((table.entries.get(key, ABSENT), path, subscripts))


def _is_model_callable(value: Any) -> bool:
    definition = value if isinstance(value, type | FunctionType) else type(value)
    return callable(value) and is_model_module(definition.__module__)


def _copy_entries(source: Any) -> dict[Any, Any]:
    """Calls no method that a subclass of dict overrides."""
    return dict(vars(source) if isinstance(source, type) else dict.items(source))


def _read_cell(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


def _write_cell(cell: CellType, value: Any) -> None:
    if value is ABSENT:
        del cell.cell_contents
    else:
        cell.cell_contents = value


def _write_slot(slot: MemberDescriptorType, instance: Any, value: Any) -> None:
    if value is ABSENT:
        slot.__delete__(instance)
    else:
        slot.__set__(instance, value)


def _replace_items(container: Any, items: Iterable[Any]) -> None:
    container.clear()
    (container.update if isinstance(container, set) else container.extend)(items)
