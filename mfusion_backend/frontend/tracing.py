"""What `fuse.by_register` and `fuse.barrier` do while Dynamo traces them.

They add no node to the graph, only the tags of `regions.py`. `comptime` runs a function of ours
at trace time, with access to the locals of the frame being traced. Typed compile and `torch.export`
trace a function by running it, and use the two `annotated_` functions instead.
"""

import itertools
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.fx import traceback

from mfusion_backend.frontend import regions
from mfusion_backend.torch_internals import (
    ComptimeContext,
    ConstantVariable,
    ContextWrappingVariable,
    SkipFrame,
    comptime,
    translator_of,
)

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_ENTRY_POINTS = ("by_register", "barrier", "resume")
_NUMBERS: WeakKeyDictionary[Any, Iterator[int]] = WeakKeyDictionary()  # from 0 in each trace
_RUN_NUMBERS = itertools.count()
_NOT_THE_USERS = (_PACKAGE, os.path.dirname(torch.__file__) + os.sep)


class RegionVariable(ContextWrappingVariable):
    """A region as Dynamo sees it. At a graph break Dynamo leaves such a context, and enters it
    again in the next graph by calling `fn_name` on `target_values`. For a context manager written
    in Python it would give up the whole frame instead."""

    def __init__(self, target_values: tuple[str, bool], **kwargs: Any) -> None:
        super().__init__(target_values=target_values, **kwargs)
        self.open_entries: list[ExitStack | None] = []  # None for one nested in another region

    def module_name(self) -> str:
        return __name__

    def fn_name(self) -> str:
        return resume.__name__

    def enter(self, tx: Any) -> Any:
        entry = None
        if regions.REGION not in traceback.get_current_meta().get("custom", {}):
            number = next(_NUMBERS.setdefault(tx.output.tracing_context, itertools.count()))
            entry = ExitStack()
            entry.enter_context(traceback.annotate({regions.REGION: (number, *self.target_values)}))
            entry.enter_context(traceback.preserve_node_meta())
            tx.output.add_cleanup_hook(entry.close)  # in case the trace fails inside the region
        self.open_entries.append(entry)
        return ConstantVariable.create(None)

    def exit(self, tx: Any, *args: Any) -> Any:
        if entry := self.open_entries.pop():
            entry.close()
            ending = getattr(tx.output, "compile_subgraph_reason", None)
            if ending and ending.graph_break:
                self._note_graph_break(tx)
        return ConstantVariable.create(None)

    def _note_graph_break(self, tx: Any) -> None:
        for node in reversed(tx.output.graph.nodes):
            if regions.region_of(node):
                node.meta[regions.GRAPH_BREAK] = self.target_values
                return


def _translator(context: ComptimeContext) -> Any:
    """Where the user's frame runs in eager, Dynamo tries to compile each function that it calls,
    those of `fuse` included. They have nothing to tag then, and must run as they are."""
    tx = translator_of(context)
    root = tx.output.root_tx.f_code
    if root.co_filename.startswith(_PACKAGE) and root.co_qualname in _ENTRY_POINTS:
        raise SkipFrame(f"{root.co_name} was called from eager code")
    return tx


def _make_region(context: ComptimeContext) -> None:
    tx = user = _translator(context)
    given, strict = context.get_local("name"), context.get_local("strict").as_python_constant()
    # Making a constant of a name that holds a symbolic size would add a guard.
    name = given.as_python_constant() if given.is_python_constant() else None
    while user.f_code.co_filename.startswith(_PACKAGE) and user.parent is not None:
        user = user.parent
    if name is None:
        name = f"{os.path.basename(user.f_code.co_filename)}:{user.lineno}"
    tx.symbolic_locals["variable"] = RegionVariable((name, strict))


def region(name: str | None, strict: bool) -> Any:
    variable = None
    comptime(_make_region)
    return variable


def resume(name: str, strict: bool) -> Any:
    """Dynamo calls this twice for a graph break: around the call that it could not trace, and in
    the trace of what follows."""
    if torch.compiler.is_dynamo_compiling():
        return region(name, strict)
    return regions.Interrupted(name, strict)


def _mark_barrier(context: ComptimeContext) -> None:
    _translator(context)
    proxy: Any = context.get_local("x").as_proxy()
    node = proxy.node
    last = next(iter(reversed(node.graph.nodes)))
    node.meta[regions.BARRIER_AFTER] = [*node.meta.get(regions.BARRIER_AFTER, []), last.name]


def barrier(x: torch.Tensor) -> None:
    comptime(_mark_barrier)


def is_users(file: str) -> bool:
    return not file.startswith(_NOT_THE_USERS)


def users_frame() -> FrameType:
    """The innermost frame above the caller's that is neither mfusion's nor PyTorch's."""
    frame = sys._getframe(1)
    while frame.f_back is not None and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


@contextmanager
def _annotated(tags: dict[str, Any]) -> Iterator[None]:
    is_kept = traceback.has_preserved_node_meta()  # `torch.export` leaves that to its caller
    with nullcontext() if is_kept else traceback.preserve_node_meta(), traceback.annotate(tags):
        yield


def annotated_region(name: str | None, strict: bool) -> AbstractContextManager[None]:
    if regions.REGION in traceback.get_current_meta().get("custom", {}):
        return nullcontext()
    if name is None:
        frame = users_frame()
        name = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
    return _annotated({regions.REGION: (next(_RUN_NUMBERS), name, strict)})


def annotated_barrier(x: torch.Tensor) -> torch.Tensor:
    with _annotated({regions.BARRIER: True}):
        alias: torch.Tensor = torch.ops.aten.alias.default(x)
    return alias
