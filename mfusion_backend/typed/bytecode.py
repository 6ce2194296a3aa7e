"""Extracts from a code object the names that it can read or write."""

import dis
import functools
import re
import sys
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

# The constant subscripts that are applied to a value, or None if it is used in any other way.
Subscripts = frozenset[Hashable] | None

_LIBRARIES = sys.stdlib_module_names | {
    "mfusion_backend",
    "mpmath",
    "networkx",
    "numpy",
    "sympy",
    "torch",
    "torchgen",
    "tqdm",
    "typing_extensions",
}
_TORCH_MODEL_PACKAGES = ("torch.nn.", "torch.ao.", "torch.distributions.")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_CONSTANT_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT")
_NON_TENSOR_ATTRIBUTES = ("__class__", "device", "dtype", "layout")
_IDENTIFIER = re.compile(r"\w+")


def is_user_module(module_name: Any) -> bool:
    """Return whether `module_name` is outside the standard library and the tracing machinery."""
    return str(module_name).partition(".")[0] not in _LIBRARIES


def is_model_module(module_name: Any) -> bool:
    """Return whether the state that code in the module `module_name` reads must be guarded."""
    return is_user_module(module_name) or str(module_name).startswith(_TORCH_MODEL_PACKAGES)


def get_variable_subscripts(code: CodeType, name: str) -> Subscripts:
    """Return the usage of the parameter or closure cell `name` in `code`."""
    is_captured = any(name in getattr(x, "co_freevars", ()) for x in code.co_consts)
    return None if is_captured else summarize_code(code).variables.get(name)


def add_usage(usages: dict[str, Subscripts], name: str, subscripts: Subscripts) -> bool:
    """Merge `subscripts` into `usages[name]`, and return whether that entry changed."""
    is_new = name not in usages
    previous = usages.get(name, frozenset())
    usages[name] = None if previous is None or subscripts is None else previous | subscripts
    return is_new or usages[name] != previous


@dataclass
class CodeSummary:
    instructions: list[dis.Instruction]
    attributes: dict[str, Subscripts] = field(default_factory=dict)
    globals: dict[str, Subscripts] = field(default_factory=dict)
    variables: dict[str, Subscripts] = field(default_factory=dict)  # locals and closure cells
    assigned_attributes: set[str] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)
    matches_classes: bool = False
    reads_foreign_dict: bool = False  # it loads the `__dict__` of an object other than `self`

    def get_instructions_before(self, offset: int) -> Sequence[dis.Instruction]:
        return [x for x in self.instructions if x.offset < offset]

    def has_constant_attribute_name(self, offset: int) -> bool:
        """Return whether the `getattr` or `hasattr` call at `offset` has a literal name."""
        *before, call = self.get_instructions_before(offset + 1)
        if call.argval == 3:  # skip a default that takes one instruction
            default = before.pop()
            is_load = default.opname.startswith(("LOAD_FAST", "LOAD_GLOBAL", *_CONSTANT_LOADS))
            if not is_load or default.opname.count("LOAD") > 1 or default.is_jump_target:
                return False
        return before[-1].opname == "LOAD_CONST" and not call.is_jump_target

    def is_compared_with_tensor_type(self, offset: int) -> bool:
        """Return whether the `type` call at `offset` is followed by the name of a tensor class."""
        following = [x for x in self.instructions if x.offset > offset][:3]
        return any(x.argval in ("Tensor", "Parameter") for x in following)

    def iterate_identity_operands(self, namespace: Mapping[str, Any]) -> Iterator[Any]:
        """Yield the right operand of each `is`, or `...` if it is computed at run time.

        `namespace` has the globals and the free variables.
        """
        for index, instruction in enumerate(self.instructions):
            if instruction.opname == "IS_OP":
                yield _resolve_operand(self.instructions[:index], namespace)


def _resolve_operand(instructions: list[dis.Instruction], namespace: Mapping[str, Any]) -> Any:
    if instructions[-1].argval in _NON_TENSOR_ATTRIBUTES:
        return None
    attribute_names = []
    while instructions[-1].opname == "LOAD_ATTR":
        attribute_names.append(instructions.pop().argval)
    last = instructions[-1]
    is_type_call = last.opname == "CALL" and last.argval == 1 and instructions[-3].argval == "type"
    if last.opname in _CONSTANT_LOADS or is_type_call:
        return None
    if last.opname not in ("LOAD_GLOBAL", "LOAD_DEREF"):
        return ...
    value = namespace.get(last.argval, ... if last.opname == "LOAD_DEREF" else None)
    for name in reversed(attribute_names):
        value = getattr(value, "__dict__", {}).get(name, ...)
    return value


@functools.lru_cache(maxsize=4096)
def summarize_code(code: CodeType) -> CodeSummary:
    instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    summary = CodeSummary(instructions)
    for index, instruction in enumerate(instructions):
        opname, name = instruction.opname, instruction.argval
        subscripts = _get_subscripts(instructions[index + 1 : index + 3])
        if opname in _ATTRIBUTE_LOADS:
            add_usage(summary.attributes, name, subscripts)
            if name == "__dict__" and not instructions[index - 1].argrepr.endswith("self"):
                summary.reads_foreign_dict = True
        elif opname in ("STORE_ATTR", "DELETE_ATTR"):
            add_usage(summary.attributes, name, frozenset())
            summary.assigned_attributes.add(name)
        elif opname.endswith(("_GLOBAL", "_GLOBALS")) or opname == "LOAD_NAME":
            add_usage(summary.globals, name, subscripts)
        elif "LOAD_FAST" in opname or opname.endswith("_DEREF"):
            *leading_names, last_name = name if isinstance(name, tuple) else (name,)
            summary.variables.update(dict.fromkeys(leading_names))
            add_usage(summary.variables, last_name, subscripts)
        elif opname == "IMPORT_NAME":
            summary.imports.add(name)
        elif opname == "MATCH_CLASS":
            summary.matches_classes = True
        elif opname == "LOAD_CONST":
            for text in name if isinstance(name, tuple) else (name,):
                summary.attributes.update(dict.fromkeys(_find_attribute_names(text)))
    if "__dict__" in summary.attributes:
        summary.assigned_attributes.update(x for x in code.co_consts if isinstance(x, str))
    return summary


def _find_attribute_names(constant: Any) -> Iterator[str]:
    """Yield the names in a string that `getattr`, `attrgetter` or `str.format` may look up."""
    if isinstance(constant, str) and (" " not in constant or "{" in constant):
        yield from _IDENTIFIER.findall(constant)


def _get_subscripts(following: Sequence[dis.Instruction]) -> Subscripts:
    match following:
        case [key, operation] if key.opname in _CONSTANT_LOADS[:2] and not operation.is_jump_target:
            is_subscript = operation.opname == "BINARY_SUBSCR" or operation.argrepr == "[]"
            return frozenset([key.argval]) if is_subscript else None
    return None
