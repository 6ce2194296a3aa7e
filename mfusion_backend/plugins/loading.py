"""Finds the plugins that the `plugins` option names."""

import hashlib
import importlib.machinery
import importlib.util
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from mfusion_backend.errors import PluginError
from mfusion_backend.plugins.base import Plugin, located, mistake, raised_at
from mfusion_backend.plugins.kinds import Kernel, Pattern
from mfusion_backend.torch_internals import unset_fake_temporarily

_HOW = "@plugins.pattern, @plugins.graph_pass, @plugins.facade or @plugins.kernel"
_lock = threading.RLock()


def load(given: Any) -> list[Plugin]:
    """In the order given, and within a folder by file name. A kernel brings its pattern."""
    found: list[Plugin] = []
    for plugin in _plugins(given):
        subject = plugin.subject if isinstance(plugin, Kernel) else None
        for one in (subject, plugin):
            if isinstance(one, Plugin) and not any(map(one.is_same, found)):
                found.append(one)
    for plugin in found:
        if isinstance(plugin, Pattern) and not (plugin.replacements or kernels_of(plugin, found)):
            raise plugin.error(
                "has neither a replacement nor a kernel",
                f"Add @{plugin.name}.replacement, or list a @plugins.kernel({plugin.name}).",
            )
    return found


def kernels_of(subject: Plugin | str, plugins: list[Plugin]) -> list[Kernel]:
    return [x for x in plugins if isinstance(x, Kernel) and x.takes(subject)]


def _plugins(given: Any) -> Iterator[Plugin]:
    if isinstance(given, Plugin):
        yield given
    elif isinstance(given, list | tuple):
        for item in given:
            yield from _plugins(item)
    elif isinstance(given, str | os.PathLike | ModuleType):
        modules = [given] if isinstance(given, ModuleType) else _modules(os.fspath(given))
        found = [x for module in modules for x in vars(module).values() if isinstance(x, Plugin)]
        if not found:
            raise PluginError(f"{given} holds no plugin. Mark a function at its top with {_HOW}")
        yield from found
    elif given is not None:
        raise PluginError(
            f"plugins={given!r} is not valid. Give a folder, a .py file, a module, a function "
            f"marked with {_HOW}, or a list of these"
        )


def _modules(name: str) -> list[ModuleType]:
    path = Path(name).expanduser().resolve()
    is_folder = path.is_dir()
    if not name or not (is_folder or (path.is_file() and path.suffix == ".py")):
        problem = "is no .py file" if path.is_file() else "does not exist"
        raise PluginError(
            f"plugins={name!r}: {path} {problem}. Give a folder or a .py file; "
            "a relative path starts at the working directory"
        )
    files = sorted(path.glob("[!.]*.py")) if is_folder else [path]
    try:
        sources = {file: file.read_bytes() for file in files}
    except OSError as error:
        raise PluginError(f"plugins={name!r}: {error}. Make it a file that can be read") from None
    with _lock:
        package = _package(path if is_folder else path.parent, sources)
        return [_module(package, file) for file in files if not file.name.startswith("_")]


def _package(folder: Path, sources: dict[Path, bytes]) -> str:
    """A private one, within which files import each other. An edit makes a new one."""
    name = f"mfusion_plugins_{hashlib.sha256(repr(sources).encode()).hexdigest()[:16]}"
    if name not in sys.modules:
        spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [str(folder)]
        sys.modules[name] = importlib.util.module_from_spec(spec)
        importlib.invalidate_caches()
    return name


@unset_fake_temporarily()
def _module(package: str, file: Path) -> ModuleType:
    """Compiled from its source: cached bytecode misses an edit within the same second."""
    name = f"{package}.{file.stem}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))
        except BaseException as error:
            del sys.modules[name]
            if not isinstance(error, Exception):
                raise
            advice = "Correct that line."
            if isinstance(error, ImportError):
                advice += " A file of the same folder is imported with `from . import NAME`."
            place = raised_at(error, located(str(file), 1))
            problem = f"plugin file {file.name} raised {type(error).__name__}: {error}"
            raise mistake(problem, advice, place) from error
    return sys.modules[name]
