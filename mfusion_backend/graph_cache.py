"""Whole compiled graphs in the cache on disk, found by all that their compiling depends on.

An ATen graph and the global state lead to a linked program. If that program is all that a call
runs, then Dynamo's graph and the ATen ops that its calls dispatch to lead to the same entry, which
skips AOTAutograd too.
"""

import contextlib
import functools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols

from mfusion_backend._launcher import Runner
from mfusion_backend.codegen.cpu.isa import host_isa
from mfusion_backend.frontend import regions
from mfusion_backend.frontend.dispatch_trace import trace_dispatched_ops
from mfusion_backend.global_state import get_global_state
from mfusion_backend.installation import describe_installation
from mfusion_backend.options import Options
from mfusion_backend.runtime import cache, jit
from mfusion_backend.saving import programs
from mfusion_backend.saving.archive import ArtifactError
from mfusion_backend.torch_internals import (
    FakeTensor,
    TracingContext,
    backed_hint,
    functorch_config,
    unset_fake_temporarily,
)
from mfusion_backend.torch_version import IS_TESTED_TORCH

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_LITERALS = {bool, int, float, complex, str, type(None), type(...)}
_LITERALS |= {torch.dtype, torch.device, torch.layout, torch.memory_format}
# A function that is defined elsewhere may have effects, and so is not called once more for the key.
_FIXED_MODULES = re.compile(
    r"_?operator|builtins|math|torch(\._C.*|\.(nn\.)?functional|\._tensor|\._functorch\.predispatch)?"
)
_FIXED_NAMESPACES = ("aten", "prims")
_LARGEST_CONSTANT = 1 << 16  # elements


class _Unnameable(Exception):
    """Text cannot tell this graph from all others."""


@dataclass(frozen=True)
class Entry:
    key: str

    @unset_fake_temporarily()
    def load(self) -> Runner | None:
        if (data := cache.find(self.key)) is not None:
            with contextlib.suppress(ArtifactError):
                runner, _ = programs.loads(data)
                jit.release_compiler()  # loading pages in as much of LLVM as compiling does
                return runner
        return None

    @unset_fake_temporarily()
    def store(self, runner: Runner) -> None:
        with contextlib.suppress(ArtifactError):  # it calls something that has no name
            cache.keep(self.key, programs.dumps(runner))


@dataclass(frozen=True)
class Shortcut:
    key: str

    def load(self) -> Runner | None:
        target = cache.find(self.key)
        return None if target is None else Entry(target.decode()).load()

    def lead_to(self, entry: Entry) -> None:
        cache.keep(self.key, entry.key.encode())


def entry_for(module: fx.GraphModule, role: str, options: Options) -> Entry | None:
    """None for a graph that cannot be cached, such as one with a tensor off the CPU."""
    with contextlib.suppress(_Unnameable):
        return Entry(_key(_Describer(module).lines(), role, options))
    return None


def shortcut_for(
    module: fx.GraphModule, inputs: Sequence[Any], options: Options
) -> Shortcut | None:
    """Not with symbolic sizes, on which AOTAutograd adds guards, nor where it has to warn."""
    context = TracingContext.try_get()
    if not IS_TESTED_TORCH or context is None:
        return None
    if context.fakify_first_call or regions.is_cut(module):
        return None
    # A call that raises when it is run for the key is left for AOTAutograd to report.
    with contextlib.suppress(Exception):
        describer = _Describer(module)
        lines = [*describer.lines(), *(repr(describer.value(x)) for x in inputs)]
        examples = (node.meta.get("example_value") for node in module.graph.nodes)
        fake_mode = next((x.fake_mode for x in examples if isinstance(x, FakeTensor)), None)
        may_need_gradient = torch.is_grad_enabled() and any(
            isinstance(x, torch.Tensor) and x.requires_grad for x in inputs
        )
        if describer.symbols or fake_mode is None or may_need_gradient:
            return None
        lines.append(repr((torch.is_grad_enabled(), functorch_config.save_config_portable())))
        lines += trace_dispatched_ops(module, fake_mode, describer.describe_operand)
        return Shortcut(_key(lines, "dynamo", options))
    return None


def _key(lines: Iterable[str], role: str, options: Options) -> str:
    machine = jit.toolchain_version(), host_isa(), os.cpu_count()
    settings = repr((machine, get_global_state(), role, options))
    return cache.digest([describe_installation(), settings, *lines])


class _Describer:
    def __init__(self, module: fx.GraphModule) -> None:
        self._module = module
        self._shape_env: Any = None
        self.symbols: set[Any] = set()

    def lines(self) -> Iterator[str]:
        for node in self._module.graph.nodes:
            meta = node.meta
            example = meta.get("val", meta.get("example_value"))
            values = fx.node.map_aggregate((node.args, node.kwargs, example), self.value)
            notes = [(key, x) for key, x in meta.items() if key.startswith(("custom", "mfusion"))]
            origin = meta.get("stack_trace"), str(meta.get("original_aten"))
            yield repr((node.name, node.op, self._target(node), values, notes, origin))
        if shapes := self._shape_env:  # what is known of the sizes lets the compiler simplify
            for symbol in sorted(self.symbols, key=str):
                is_backed = symbol in shapes.var_to_range and not shapes.is_unbacked_symint(symbol)
                if not (is_backed and symbol.is_integer):  # a jagged axis has no range
                    raise _Unnameable
                yield f"{symbol} {shapes.var_to_range[symbol]} {backed_hint(shapes, symbol)}"
            yield from (str(guard.expr) for guard in shapes.guards)

    def _target(self, node: fx.Node) -> object:
        target: Any = node.target
        if node.op == "get_attr":
            return self._constant(functools.reduce(getattr, target.split("."), self._module))
        if node.op == "call_module":
            raise _Unnameable
        if isinstance(target, str):
            return target
        home = getattr(target, "__module__", None) or ""
        if home.startswith("torch._ops."):
            if home.removeprefix("torch._ops.") not in _FIXED_NAMESPACES:
                raise _Unnameable
            return str(target)
        if not _FIXED_MODULES.fullmatch(home) or not hasattr(target, "__qualname__"):
            raise _Unnameable
        return home, target.__qualname__, target.__name__

    @unset_fake_temporarily()
    def _constant(self, tensor: Any) -> object:
        if type(tensor) is not torch.Tensor or tensor.numel() > _LARGEST_CONSTANT:
            raise _Unnameable
        form = self.value(tensor)
        return form, tensor.contiguous().flatten().view(torch.uint8).numpy().tobytes()

    def describe_operand(self, item: Any) -> Any:
        """A real tensor is a constant of the program, so its elements count too."""
        return self._constant(item) if type(item) is torch.Tensor else self.value(item)

    def value(self, item: Any) -> Any:
        if isinstance(item, _SYMBOLIC):
            self._shape_env = item.node.shape_env
            self.symbols |= free_symbols(item)
            return ("size", str(item.node.expr))
        if isinstance(item, torch.Tensor):
            if not item.is_cpu or item.layout != torch.strided or item.is_nested:
                raise _Unnameable
            sizes = [self.value(n) for n in (*item.shape, *item.stride(), item.storage_offset())]
            flags = item.requires_grad, item.is_neg(), item.is_conj()
            return type(item).__name__, item.dtype, sizes, flags
        if isinstance(item, fx.Node):
            return ("node", item.name)
        if type(item) not in _LITERALS:
            raise _Unnameable
        return item
