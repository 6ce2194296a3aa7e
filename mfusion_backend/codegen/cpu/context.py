"""What the routines of one kernel share, and the place in its loops that code is written for."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from mfusion_backend.codegen.cpu.function import Function
from mfusion_backend.codegen.cpu.isa import Isa
from mfusion_backend.codegen.cpu.vectors import Vec, Vectors
from mfusion_backend.ir.graph import Failure
from mfusion_backend.ir.sizes import Size
from mfusion_backend.schedule.nodes import Axis, Buffer, Node

type Integer = int | str  # an i64: known now, or the name of an LLVM value

_FOLDS = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "udiv": lambda a, b: a // b,
    "urem": lambda a, b: a % b,
}


@dataclass
class Module:
    isa: Isa
    fast: bool
    buffers: dict[Buffer, int]  # each one's position among the launch's arguments
    sizes: dict[Size, int] = field(default_factory=dict)
    failures: dict[Failure, int] = field(default_factory=dict)
    declarations: dict[str, str] = field(default_factory=dict)
    # Buffers that may hold a NaN with low bits set, which rounding to bf16 must take care of.
    foreign: set[Buffer] = field(default_factory=set)


class Routine:
    """One LLVM function, with the launcher's calling convention."""

    def __init__(self, symbol: str, module: Module, scratch_offsets: dict[Buffer, Size]) -> None:
        parameters = "ptr %buffers, ptr %sizes, ptr %scratch, i64 %first_task, i64 %end_task"
        header = f"define i32 @{symbol}({parameters}) {module.isa.function_attributes}"
        self.module = module
        self.function = Function(header, module.declarations)
        self.vectors = Vectors(self.function, module.isa, module.fast)
        self.native_lanes = module.isa.vector_bytes // 4
        self._scratch_offsets = scratch_offsets

    def size(self, size: Size) -> Integer:
        if isinstance(size, int):
            return size
        position = self.module.sizes.setdefault(size, len(self.module.sizes))
        return self._argument("i64", "%sizes", position)

    def pointer(self, buffer: Buffer) -> str:
        if buffer not in self._scratch_offsets:
            return self._argument("ptr", "%buffers", self.module.buffers[buffer])
        offset = self.size(self._scratch_offsets[buffer])
        return self.function.on_entry(f"getelementptr i8, ptr %scratch, i64 {offset}")

    def _argument(self, type: str, array: str, position: int) -> str:
        address = self.function.on_entry(f"getelementptr {type}, ptr {array}, i64 {position}")
        return self.function.on_entry(f"load {type}, ptr {address}")

    def integer(self, op: str, a: Integer, b: Integer) -> Integer:
        if isinstance(a, int) and isinstance(b, int):
            return int(_FOLDS[op](a, b))
        if (op, b) in (("add", 0), ("sub", 0), ("mul", 1), ("udiv", 1)):
            return a
        if (op, a) in (("add", 0), ("mul", 1)):
            return b
        if op == "mul" and 0 in (a, b):
            return 0
        return self.function.value(f"{op} i64 {a}, {b}")

    def least(self, a: Integer, b: Integer) -> Integer:
        if isinstance(a, int) and isinstance(b, int):
            return min(a, b)
        return self.function.call("i64", "llvm.smin.i64", ("i64", str(a)), ("i64", str(b)))

    def most(self, a: Integer, b: Integer) -> Integer:
        if isinstance(a, int) and isinstance(b, int):
            return max(a, b)
        return self.function.call("i64", "llvm.smax.i64", ("i64", str(a)), ("i64", str(b)))

    def is_less(self, a: Integer, b: Integer) -> str:
        return self.function.value(f"icmp slt i64 {a}, {b}")

    def fail_if_any(self, lanes: Vec, failure: Failure) -> None:
        code = 1 + self.module.failures.setdefault(failure, len(self.module.failures))
        with self.function.when(self.vectors.any(lanes), rarely=True):
            self.function.do(f"ret i32 {code}")
            self.function.begin(self.function.fresh("unreached"))


@dataclass(frozen=True)
class Point:
    """Where the enclosing loops stand, and the values that are already known there."""

    starts: dict[Axis, Integer]  # of the current tile, for the outer axes
    positions: dict[Axis, Integer] = field(default_factory=dict)  # from the start of the tile
    # Where a product's current block starts in the tile. Positions then count from there.
    blocks: dict[Axis, Integer] = field(default_factory=dict)
    values: dict[Node, Vec] = field(default_factory=dict)
    vector: Axis | None = None  # once inside the vector loop
    # In its place, for a vector of several rows: how far each lane is from the first, by axis.
    spread: dict[Axis, tuple[int, ...]] = field(default_factory=dict)
    lanes: int = 1
    mask: Vec | None = None  # the lanes that exist, where a tail's length is known only at run time

    def varies(self, node: Node) -> bool:
        """Whether it may differ between lanes."""
        return self.vector in node.axes or not node.axes.isdisjoint(self.spread)

    def at(self, axis: Axis, position: Integer) -> Point:
        return replace(self, positions={**self.positions, axis: position}, values=dict(self.values))
