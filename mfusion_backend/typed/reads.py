"""The names that the traces of a typed function can have read, derived from the executed code."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any

from mfusion_backend.typed.bytecode import Subscripts, add_usage, is_user_module, summarize_code

# `nn.Module.__getattr__` reads these dicts for any attribute name.
MODULE_TABLES = ("_parameters", "_buffers", "_modules")


@dataclass
class Namespace:
    """The globals of one Python module."""

    variables: dict[str, Any]
    usages: dict[str, Subscripts] = field(default_factory=dict)


@dataclass
class ReadSet:
    """An upper bound: an attribute counts as read on every object if executed code names it."""

    codes: dict[tuple[CodeType, int], None] = field(default_factory=dict)  # with its globals' id
    attributes: dict[str, Subscripts] = field(default_factory=lambda: dict.fromkeys(MODULE_TABLES))
    namespaces: dict[int, Namespace] = field(default_factory=dict)
    imports: dict[str, None] = field(default_factory=dict)
    # Attributes of these types, or of their subclasses, were accessed by a computed name.
    reflected_types: set[type] = field(default_factory=set)
    setting_getters: dict[Callable[[], Any], None] = field(default_factory=dict)
    held_paths: dict[str, None] = field(default_factory=dict)  # of modules and tensors
    # These were called through an object that no snapshot looks into, such as a dispatch table.
    hidden_closures: list[FunctionType] = field(default_factory=list)
    # Dynamo inlines the branches of `torch.cond`, so their code is traced without being executed.
    includes_unexecuted_code: bool = False

    def copy(self) -> "ReadSet":
        return ReadSet(
            dict(self.codes),
            dict(self.attributes),
            {key: Namespace(x.variables, dict(x.usages)) for key, x in self.namespaces.items()},
            dict(self.imports),
            set(self.reflected_types),
            dict(self.setting_getters),
            dict(self.held_paths),
            list(self.hidden_closures),
            self.includes_unexecuted_code,
        )

    def count_items(self) -> int:
        """A read set only grows, so it equals a copy that has the same count."""
        parts = (self.codes, self.reflected_types, self.setting_getters, self.held_paths)
        return sum(map(len, parts)) + len(self.hidden_closures) + self.includes_unexecuted_code

    def has_code(self, code: CodeType, variables: dict[str, Any]) -> bool:
        return (code, id(variables)) in self.codes

    def add_code(self, code: CodeType, variables: dict[str, Any]) -> list[str]:
        """Add `code` with the globals `variables`, and return the names whose usage grew."""
        if self.has_code(code, variables):
            return []
        self.codes[code, id(variables)] = None
        summary = summarize_code(code)
        namespace = self.namespaces.setdefault(id(variables), Namespace(variables))
        names = [
            name
            for usages, added in (
                (self.attributes, summary.attributes),
                (namespace.usages, summary.globals),
            )
            for name, subscripts in added.items()
            if add_usage(usages, name, subscripts)
        ]
        for name in sorted(summary.imports):
            self.imports[name] = None
            if package := variables.get("__package__"):  # the import may be relative
                for level in range(1, package.count(".") + 2):
                    self.imports[importlib.util.resolve_name("." * level + name, package)] = None
        if "globals" in summary.globals and is_user_module(variables.get("__name__")):
            reflected_names = [x for x in summary.attributes if x in variables]
            namespace.usages.update(dict.fromkeys(reflected_names))
        for nested_code in code.co_consts:
            if isinstance(nested_code, CodeType):
                names += self.add_code(nested_code, variables)
        return names
