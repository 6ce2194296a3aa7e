"""A section as vector instructions on tiles, before the tiles have places in the unified buffer.

A tile is dense over the current lengths of its dimensions, with the last padded to a pitch that is
the same for every dtype. So an instruction on tiles of one shape is flat, padding included.

Each instruction goes to the outermost open scope that defines all that it uses. That hoists
whatever does not change in a loop.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

BLOCK_BYTES = 32
LANES = 8  # of 32 bits in a block


@dataclass(eq=False)
class Dim:
    number: int
    length: str  # in C++. An axis has its block here: the most that it can be.
    alignment: int = LANES

    @property
    def size(self) -> str:
        return f"n{self.number}"

    @property
    def pitch(self) -> str:
        return f"p{self.number}"

    def declarations(self, length: str) -> dict[str, str]:
        pitch = f"({self.size} + {self.alignment - 1}) / {self.alignment} * {self.alignment}"
        return {self.size: length, self.pitch: pitch}


Shape = tuple[Dim, ...]


def product(*factors: str | int) -> str:
    texts = [str(factor) for factor in factors]
    return "0" if "0" in texts else " * ".join(text for text in texts if text != "1") or "1"


def total(*terms: str | int) -> str:
    return " + ".join(str(t) for t in terms if str(t) != "0").replace("+ -", "- ") or "0"


def count(shape: Shape) -> str:
    """The elements of a tile, with its padding."""
    return product(*(dim.size for dim in shape[:-1]), shape[-1].pitch) if shape else str(LANES)


def strides(shape: Shape) -> dict[Dim, str]:
    return {dim: count(shape[n:]) if shape[n:] else "1" for n, dim in enumerate(shape, 1)}


@dataclass(eq=False)
class Tile:
    """Or a scalar, which has `text` and takes no room."""

    dtype: torch.dtype
    shape: Shape = ()
    # Each element of a spread tile fills a block. A block is one such element alone.
    form: Literal["plain", "spread", "block"] = "plain"
    text: str | None = None
    number: bool | int | float | None = None
    alias_of: Tile | None = None
    depth: int = 0

    @property
    def root(self) -> Tile:
        return self.alias_of or self


@dataclass(eq=False)
class Instruction:
    """In `text`, `$out`, `$tmp` and `$0` name the tiles, and `$0:i16` one as another type."""

    text: str
    result: Tile | None
    operands: tuple[Tile, ...]
    unit: Literal["vector", "load", "store"] = "vector"
    is_in_place: bool = False  # the result may take the place of an operand like it
    scratch: Tile | None = None  # may take the place of the first operand
    is_copy: bool = False
    updates: bool = False  # writes its first operand
    is_ordered: bool = False  # a load that must see earlier stores, or a store that it must see


@dataclass(eq=False)
class Scope:
    header: str  # empty for a level of the walk over tiles, other than the first
    is_loop: bool = True
    condition: str = ""  # for its own instructions; what they made lasts until it holds again
    dims: list[tuple[Dim, str]] = field(default_factory=list)
    integers: dict[str, str] = field(default_factory=dict)
    items: list[Instruction | Scope] = field(default_factory=list)


def bit_copy(to: str, source: str, like: Tile) -> str:
    """`to` and `source` name tiles, with `{}` where the type goes."""
    elements = count(like.shape)
    if like.dtype.itemsize == 1:  # a sum would mix the last of a row with its padding
        to, source = to.format(":u16"), source.format(":u16")
        return f"Or({to}, {source}, {source}, {elements} / 2);"
    view, zero = (":i32", "0") if like.dtype.itemsize == 4 else (":i16", "int16_t(0)")
    return f"Adds({to.format(view)}, {source.format(view)}, {zero}, {elements});"


def copying(result: Tile | None, *operands: Tile) -> Instruction:
    """Copies the bits of the last operand to `result`, or else to the first operand."""
    text = bit_copy("$out{}" if result else "$0{}", f"${len(operands) - 1}{{}}", operands[-1])
    return Instruction(text, result, operands, is_in_place=True, is_copy=True, updates=not result)


class Program:
    def __init__(self) -> None:
        self.root = Scope("", is_loop=False)
        self.dims: list[Dim] = []
        self._scopes = [self.root]
        self._known: list[dict[Any, Tile | None]] = [{}]
        self._assignments: list[list[Instruction]] = [[]]
        self._depths: dict[str, int] = {}  # of the C++ variables in the open scopes
        self._floor = 0
        self._names = 0

    @property
    def depth(self) -> int:
        return len(self._scopes) - 1

    def fresh(self, prefix: str) -> str:
        self._names += 1
        return f"{prefix}{self._names - 1}"

    @contextmanager
    def inside(self, scope: Scope, *variables: str) -> Iterator[None]:
        """`variables` are those that its header defines. Nothing leaves a branch."""
        floor = self._floor
        self._scopes.append(scope)
        self._known.append({})
        self._assignments.append([])
        self._depths |= dict.fromkeys((*variables, *scope.integers), self.depth)
        self._floor = floor if scope.is_loop else self.depth
        yield
        scope.items += self._assignments.pop()
        self._depths = {name: n for name, n in self._depths.items() if n < self.depth}
        self._floor = floor
        self._known.pop()
        self._scopes.pop()
        self._scopes[-1].items.append(scope)

    def name(self, value: str, prefix: str) -> str:
        """Of an integer that is the same throughout the current scope."""
        self._scopes[-1].integers[name := self.fresh(prefix)] = value
        self._depths[name] = self.depth
        return name

    def new_dim(self, length: str) -> Dim:
        self.dims.append(Dim(len(self.dims), length))
        return self.dims[-1]

    def define(self, dim: Dim, length: str, depth: int | None = None) -> None:
        depth = self.depth if depth is None else depth
        self._scopes[depth].dims.append((dim, length))
        self._depths |= dict.fromkeys((dim.size, dim.pitch), depth)

    def derived_dim(self, length: str) -> Dim:
        """`length` may use only numbers and other dimensions, and must not fall as they grow."""
        dim = next((d for d in self.dims if d.length == length), None) or self.new_dim(length)
        if dim.size not in self._depths:
            self.define(dim, length, self._depth_of(length))
        return dim

    def _depth_of(self, text: str, tiles: Iterable[Tile] = ()) -> int:
        names = (self._depths.get(name, 0) for name in re.findall(r"(?<![.\w])[a-z]+\d+", text))
        return max([0, *names, *(tile.depth for tile in tiles)])

    def add(self, instruction: Instruction, *, is_pinned: bool = False) -> Any:
        """Returns the result, which may be that of an equal instruction."""
        result, depth = instruction.result, self.depth
        if not is_pinned:
            kind = result and (result.dtype, result.shape, result.form)
            key = instruction.text, instruction.operands, kind
            if known := next((table for table in self._known if key in table), None):
                return known[key]
            depth = max(self._depth_of(instruction.text, instruction.operands), self._floor)
            self._known[depth][key] = result
        if result is not None:
            result.depth = depth
        self._scopes[depth].items.append(instruction)
        return result

    def alias(self, tile: Tile, dtype: torch.dtype) -> Tile:
        twin = Tile(dtype, tile.shape, tile.form, alias_of=tile.root, depth=tile.depth)
        known = self._known[tile.depth].setdefault((tile, dtype), twin)
        return tile if dtype == tile.dtype else known or twin

    def read(self, variable: Tile) -> Tile:
        return Tile(variable.dtype, variable.shape, alias_of=variable, depth=self.depth)

    def assign(self, variable: Tile, value: Tile) -> None:
        """Takes effect at the end of the current scope."""
        self._assignments[-1].append(copying(None, variable, value))
