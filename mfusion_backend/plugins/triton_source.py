"""Turns a user's Triton kernel into a standalone module, as workers and saved artifacts need."""

import ast
import inspect
import textwrap
import tokenize
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

_PREAMBLE = ("import triton", "import triton.language as tl")


@dataclass(frozen=True)
class TritonFunction:
    name: str
    source: str  # of the module
    signature: inspect.Signature  # a constant is annotated "constexpr"


def from_file(path: Path, name: str) -> TritonFunction:
    """Triton is not imported for this."""
    with tokenize.open(path) as file:
        source = file.read()
    return _described(name, source, str(path))


def from_object(kernel: Any) -> TritonFunction:
    """The kernel, with the functions, modules and constants that it refers to."""
    if not _is_jit(kernel):
        raise TypeError(
            f"{kernel!r} is neither a plain @triton.jit function, without autotune or heuristics, "
            'nor a "file.py:function"'
        )
    parts: dict[str, str] = {}
    _gather(kernel.fn.__name__, kernel, parts, {})
    source = "\n".join(dict.fromkeys([*_PREAMBLE, *parts.values()])) + "\n"
    return _described(kernel.fn.__name__, source, kernel.fn.__code__.co_filename)


def _is_jit(value: Any) -> bool:
    return type(value).__name__ in ("JITFunction", "InterpretedFunction")


def _gather(name: str, value: Any, parts: dict[str, str], seen: dict[str, Any]) -> None:
    """Adds what defines `name` to `parts`, after all that it needs."""
    if name in seen:
        if seen[name] is not value:
            raise ValueError(f"`{name}` means two things in the kernel's files; rename one")
        return
    seen[name] = value
    function = value.fn if _is_jit(value) else value
    home = getattr(function, "__module__", None) or ""
    if isinstance(value, ModuleType):
        parts[name] = f"import {value.__name__}" + f" as {name}" * (name != value.__name__)
    elif home.startswith("triton.") and hasattr(function, "__name__"):
        parts[name] = f"from {home} import {function.__name__} as {name}"
    elif _is_jit(value):
        (tree,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
        assert isinstance(tree, ast.FunctionDef)
        tree.name, tree.decorator_list = name, []
        scope = function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)
        own = {*function.__code__.co_varnames, name}
        for used in (x.id for x in ast.walk(tree) if isinstance(x, ast.Name)):
            if used in scope and used not in own:
                _gather(used, scope[used], parts, seen)
        parts[name] = f"\n\n@triton.jit\n{ast.unparse(tree)}\n"
    else:
        parts[name] = f"{name} = {_constant(name, value)}"


def _constant(name: str, value: Any) -> str:
    if type(value).__name__ == "constexpr":
        return f"tl.constexpr({_constant(name, value.value)})"
    if type(value).__name__ == "dtype" and type(value).__module__.startswith("triton."):
        return f"tl.dtype({value.name!r})"
    if isinstance(value, float):
        return f"float({str(value)!r})"
    if isinstance(value, int | str | None):
        return repr(value)
    raise TypeError(f"the kernel refers to `{name}`, a {type(value).__name__}; pass it instead")


def _described(name: str, source: str, file: str) -> TritonFunction:
    functions = {x.name: x for x in ast.parse(source, file).body if isinstance(x, ast.FunctionDef)}
    if name not in functions:
        raise ValueError(
            f"{file} has no function `{name}`; it has {', '.join(functions) or 'none'}"
        )
    if list(map(ast.unparse, functions[name].decorator_list)) not in (["triton.jit"], ["jit"]):
        raise ValueError(f"`{name}` must be decorated with a plain @triton.jit, and nothing else")
    return TritonFunction(name, source, inspect.Signature(list(_parameters(functions[name].args))))


def _parameters(arguments: ast.arguments) -> Iterator[inspect.Parameter]:
    empty = inspect.Parameter.empty
    defaults = dict(zip(reversed(arguments.args), reversed(arguments.defaults), strict=False))
    for argument in arguments.args:
        is_constant = argument.annotation and "constexpr" in ast.unparse(argument.annotation)
        yield inspect.Parameter(
            argument.arg,
            inspect.Parameter.POSITIONAL_OR_KEYWORD,
            default=ast.literal_eval(defaults[argument]) if argument in defaults else empty,
            annotation="constexpr" if is_constant else empty,
        )
