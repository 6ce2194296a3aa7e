"""The expressions of csrc/expression.h, which build objects from a call's cells and sizes."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import sympy

from mfusion_backend.runtime.linked import Record
from mfusion_backend.runtime.size_program import Entry, SizeProgram
from mfusion_backend.schedule.plan import Slot, View


def template(
    tree: Any,
    sizes: SizeProgram,
    tensor: Callable[[Slot | View], Record],
    *,
    share_lists: bool = True,
) -> Record:
    if isinstance(tree, Slot | View):
        return tensor(tree)
    if isinstance(tree, sympy.Expr):
        return size(sizes.entry(tree), sizes)
    if isinstance(tree, dict):
        items = template(tuple(tree.items()), sizes, tensor, share_lists=share_lists)
        return apply(dict, [items])
    if not isinstance(tree, list | tuple):
        return constant(tree)
    parts = tuple(template(item, sizes, tensor, share_lists=share_lists) for item in tree)
    kind = list if isinstance(tree, list) else tuple
    if all(part[0] == "constant" for part in parts) and (share_lists or kind is tuple):
        return constant(kind(part[1] for part in parts))
    return kind.__name__, parts


def size(entry: Entry, sizes: SizeProgram) -> Record:
    value = sizes.constant(entry)
    return ("size", entry) if value is None else constant(value)


def constant(value: Any) -> Record:
    return "constant", value


def apply(
    function: Callable[..., Any], arguments: Sequence[Record], keywords: Iterable[str] = ()
) -> Record:
    return "apply", function, tuple(arguments), tuple(keywords)
