"""Finds the symbolic sizes in types, attributes and arguments."""

from collections.abc import Container, Iterator
from typing import Any

import sympy

from mfusion_backend.ir.graph import Coordinate, SizeType, TensorType


def leaves(tree: Any) -> Iterator[Any]:
    match tree:
        case list() | tuple():
            for item in tree:
                yield from leaves(item)
        case dict():
            yield from leaves(list(tree.values()))
        case TensorType():
            yield from (*tree.shape, *(tree.strides or ()))
        case SizeType():
            yield tree.size
        case Coordinate():
            yield from (*(step for _, step in tree.terms), tree.offset)
        case _:
            yield tree


def symbolic_sizes(tree: Any) -> list[sympy.Expr]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, sympy.Expr)]


def is_static(tree: Any) -> bool:
    return not symbolic_sizes(tree)


def determined_symbol(size: sympy.Expr, known: Container[sympy.Symbol]) -> sympy.Symbol | None:
    """The one unknown symbol of `size`, if `size` is linear in it and so determines it."""
    unknown = [symbol for symbol in size.free_symbols if symbol not in known]
    if len(unknown) != 1:
        return None
    (symbol,) = unknown
    is_linear = not any(part.has(symbol) for part in size.atoms(sympy.Pow, sympy.Function))
    return symbol if is_linear else None
