"""The `Machine` on tiles: picks each instruction's form for its scalars and its broadcasts."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import torch

from mfusion_backend.codegen.ascendc.machine import F32, I32, INSTRUCTIONS, MASK
from mfusion_backend.codegen.ascendc.program import (
    LANES,
    Dim,
    Instruction,
    Program,
    Scope,
    Shape,
    Tile,
    copying,
    count,
    product,
    strides,
    total,
)

_WITH_SCALAR = ("Add", "Mul", "Max", "Min")
_MIRRORED = {"LT": "GT", "LE": "GE", "EQ": "EQ"}
_WORD_BYTES = 4
TURNED_ROWS = 16  # that one repeat of a transposition takes


def looped(dims: Sequence[tuple[str, str]], statement: str) -> str:
    """`statement` inside a loop for each counter and its end."""
    for counter, end in reversed(dims):
        body = statement.replace("\n", "\n  ")
        statement = f"for (int32_t {counter} = 0; {counter} < {end}; ++{counter}) {{\n  {body}\n}}"
    return statement


def on_scalar_unit(statement: str) -> str:
    """For a statement that reads the unified buffer."""
    return f"Await<HardEvent::V_S>();\n{statement}\nAwait<HardEvent::S_V>();"


def _spell(value: bool | int | float, dtype: torch.dtype) -> str:
    if dtype != F32:
        return "INT32_MIN" if value == -(2**31) else str(int(value))
    if math.isnan(value):
        return '__builtin_nanf("")'
    return "-" * (value < 0) + "__builtin_inff()" if math.isinf(value) else f"{np.float32(value)}f"


def _whole_repeats(shape: Shape) -> str:
    return f"({count(shape)} + 63) / 64"


class Vectors:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.order: list[Dim] = []  # of the axes in the shape of every value
        self._scalars: dict[tuple[str, torch.dtype], Tile] = {}

    def shape_of(self, dims: Iterable[Dim]) -> Shape:
        present = set(dims)
        return tuple(dim for dim in self.order if dim in present)

    def scalar(self, text: str, dtype: torch.dtype, number: float | None = None) -> Tile:
        return self._scalars.setdefault((text, dtype), Tile(dtype, text=text, number=number))

    def integer(self, expression: str) -> Tile:
        if expression.lstrip("-").isdigit():
            return self.constant(int(expression), I32)
        return self.scalar(f"int32_t({expression})", I32)

    def constant(self, value: bool | int | float, dtype: torch.dtype) -> Tile:
        if dtype == F32:
            value = torch.tensor(value, dtype=F32, device="cpu").item()
        return self.scalar(_spell(value, dtype), dtype, value)

    def instruction(
        self, text: str, dtype: torch.dtype, shape: Shape, *operands: Tile, is_in_place: bool = True
    ) -> Tile:
        result: Tile = self.program.add(
            Instruction(text, Tile(dtype, shape), operands, is_in_place=is_in_place)
        )
        return result

    def emit(self, name: str, dtype: torch.dtype, *operands: Tile) -> Tile:
        assert (*(x.dtype for x in operands), dtype) in INSTRUCTIONS[name], (name, operands)
        widest = max((x.shape for x in operands), key=len)
        dims = {dim for x in operands for dim in x.shape}
        return self.emit_as(
            widest if len(dims) == len(widest) else self.shape_of(dims), name, dtype, *operands
        )

    def emit_as(self, shape: Shape, name: str, dtype: torch.dtype, *operands: Tile) -> Tile:
        if name == "Reinterpret":
            return self._reinterpret(operands[0], dtype)
        if name == "Select":
            return self._select(shape, *operands)
        if name in _MIRRORED:
            return self._compare(shape, name, *operands)
        if dtype == MASK or name == "Not":
            return self._bitwise(shape, name, *operands)
        if len(operands) == 2 and not name.startswith("Shift"):
            return self._binary(shape, name, *operands)
        x, n = self.expand(operands[0], shape), count(shape)
        if name.startswith("CAST"):
            text = f"Cast($out, $0, RoundMode::{name}, {n});"
        elif name in ("ShiftLeft", "ShiftRightLogical"):  # the signed ShiftLeft keeps the sign bit
            text = f"{name.removesuffix('Logical')}($out:u32, $0:u32, {operands[1].text}u, {n});"
        else:
            text = f"{name}($out, $0, {''.join(f'{y.text}, ' for y in operands[1:])}{n});"
        return self.instruction(text, dtype, shape, x)

    def _reinterpret(self, x: Tile, dtype: torch.dtype) -> Tile:
        if x.number is not None:
            number = torch.tensor(x.number, dtype=x.dtype, device="cpu").view(dtype).item()
            if not math.isnan(number):  # a literal would lose its payload
                return self.constant(number, dtype)
        return self.program.alias(self.expand(x, x.shape), dtype)

    def _select(self, shape: Shape, mask: Tile, a: Tile, b: Tile) -> Tile:
        def is_scalar(x: Tile) -> bool:  # integers pass for floats, and only 0 is safe as one
            return x.text is not None and (x.dtype == F32 or x.number == 0)

        if is_scalar(a) and b.text is None:
            mask, a, b = self.emit("Not", MASK, mask), b, a
        operands = [self.expand(mask, shape), self.expand(a, shape)]
        if is_scalar(b):
            last = f"{b.text if b.dtype == F32 else '0.0f'}, SELMODE::VSEL_TENSOR_SCALAR_MODE"
        else:
            operands.append(self.expand(b, shape))
            last = "$2:f32, SELMODE::VSEL_TENSOR_TENSOR_MODE"
        text = f"Select($out:f32, $0, $1:f32, {last}, {count(shape)});"
        return self.instruction(text, a.dtype, shape, *operands)

    def _compare(self, shape: Shape, mode: str, a: Tile, b: Tile) -> Tile:
        if a.text is not None and b.text is None:
            mode, a, b = _MIRRORED[mode], b, a
        rest = f"CMPMODE::{mode}, {_whole_repeats(shape)} * 64);"
        if b.text is not None:
            text = f"CompareScalar($out, $0, {b.text}, {rest}"
            return self.instruction(text, MASK, shape, self.expand(a, shape))
        operands = self.expand(a, shape), self.expand(b, shape)
        return self.instruction(f"Compare($out, $0, $1, {rest}", MASK, shape, *operands)

    def _bitwise(self, shape: Shape, name: str, *operands: Tile) -> Tile:
        dtype = operands[0].dtype
        halves = f"{_whole_repeats(shape)} * 4" if dtype == MASK else product(2, count(shape))
        sources = "".join(f"${n}:u16, " for n in range(len(operands)))
        text = f"{name}($out:u16, {sources}{halves});"
        return self.instruction(text, dtype, shape, *(self.expand(x, shape) for x in operands))

    def _binary(self, shape: Shape, name: str, a: Tile, b: Tile) -> Tile:
        dtype = a.dtype
        if a.text is not None and b.text is None and name in _WITH_SCALAR:
            a, b = b, a
        if name == "Sub" and b.text is not None and b.number != -(2**31):
            if b.number is not None:
                name, b = "Add", self.constant(-b.number, dtype)
            elif dtype == F32:
                name, b = "Add", self.scalar(f"-{b.text}", dtype)
        if name in _WITH_SCALAR and b.text is not None:
            text = f"{name}s($out, $0, {b.text}, {count(shape)});"
            return self.instruction(text, dtype, shape, self.expand(a, shape))
        if shape and any(x.shape != shape for x in (a, b)):
            return self._rowwise(f"Rowwise<Op::k{name}>", shape, a, b)
        if name in ("And", "Or"):
            return self._bitwise(shape, name, a, b)
        text = f"{name}($out, $0, $1, {count(shape)});"
        return self.instruction(text, dtype, shape, self.expand(a, shape), self.expand(b, shape))

    def _in_blocks(self, x: Tile) -> Tile:
        """For an operand that lacks the last dimension: a block stands for each of its rows."""
        if x.text is not None:
            text, result = f"Duplicate($out, {x.text}, {LANES});", Tile(x.dtype, form="block")
        else:
            text, result = f"Spread($out, $0, {count(x.shape)});", Tile(x.dtype, x.shape, "spread")
        spread: Tile = self.program.add(Instruction(text, result, () if x.text else (x,)))
        return spread

    def _rowwise(self, function: str, shape: Shape, *operands: Tile) -> Tile:
        tiles = [x if shape[-1] in x.shape else self._in_blocks(x) for x in operands]
        # Two dimensions are one if each operand has neither, or both with no padding between.
        runs = [[shape[0]]]
        for outer, inner in itertools.pairwise(shape):
            is_one = all(
                (outer in x.shape) == (inner in x.shape)
                and (x.form == "plain" or x.shape[-1:] != (inner,))
                for x in tiles
            )
            runs[-1:] = [[*runs[-1], inner]] if is_one else [runs[-1], [inner]]
        *outer_runs, columns = runs
        rows = outer_runs.pop() if outer_runs else []
        counters = {f"k{n}": run for n, run in enumerate(outer_runs)}

        def rows_of(name: str, x: Tile) -> str:
            scale, own = (1 if x.form == "plain" else LANES), strides(x.shape)
            start = total(*(product(k, own.get(r[-1], 0), scale) for k, r in counters.items()))
            pitch = product(own.get(rows[-1], 0), scale) if rows else 0
            data = name if start == "0" else f"{name}[{start}]"
            return f"{'Dense' if x.form == 'plain' else 'Repeated'}({data}, {pitch})"

        def length(run: Sequence[Dim]) -> str:
            return product(*(dim.size for dim in run))

        places = [rows_of("$out", Tile(F32, shape))]
        places += [rows_of(f"${n}", x) for n, x in enumerate(tiles)]
        call = f"{function}({', '.join(places)}, {length(rows)}, {count(tuple(columns))});"
        text = looped([(k, length(run)) for k, run in counters.items()], call)
        return self.instruction(text, operands[0].dtype, shape, *tiles)

    def expand(self, x: Tile, shape: Shape) -> Tile:
        """A tile of this very shape."""
        if x.text is None and x.shape == shape:
            return x
        if x.dtype == MASK:
            flags = self.constant(x.number, F32) if x.number is not None else self.flags(x)
            return self._compare(shape, "EQ", self.expand(flags, shape), self.constant(1, F32))
        if x.text is not None:
            return self.instruction(f"Duplicate($out, {x.text}, {count(shape)});", x.dtype, shape)
        return self._rowwise("CopyRows", shape, x)

    def variable(self, start: Tile, shape: Shape) -> Tile:
        """A tile that `Program.assign` may change."""
        tile = Tile(start.dtype, shape)
        fill = Instruction(f"Duplicate($out, {start.text}, {count(shape)});", tile, ())
        self.program.add(
            fill if start.text else copying(tile, self.expand(start, shape)), is_pinned=True
        )
        return tile

    def flags(self, mask: Tile) -> Tile:
        return self.emit("Select", F32, mask, self.constant(1, F32), self.constant(0, F32))

    def _lanes(self, dim: Dim) -> Tile:
        text = "Await<HardEvent::V_S>();\nCreateVecIndex($out, 0, 64);"
        first = self.instruction(text, I32, (self.program.derived_dim("64"),))
        text = f"Iota($out, $0, {dim.pitch});"
        return self.instruction(text, I32, (dim,), first, is_in_place=False)

    def iota(self, dim: Dim) -> Tile:
        """The padding repeats the last position, so that it too is safe to gather by."""
        return self.emit("Min", I32, self._lanes(dim), self.integer(f"{dim.size} - 1"))

    def without_padding(self, x: Tile) -> Tile:
        """With 0 in the padding."""
        is_inside = self.emit("EQ", MASK, self._lanes(x.shape[-1]), self.iota(x.shape[-1]))
        return self.emit("Select", x.dtype, is_inside, x, self.constant(0, x.dtype))

    def bytes_along(self, positions: Tile, stride: str) -> Tile:
        return self.emit("Mul", I32, positions, self.integer(product(stride, _WORD_BYTES)))

    def offsets(self, shape: Shape, steps: Mapping[Dim, str], *others: Tile) -> Tile:
        """For `gather`: these steps, in elements, along some dimensions, plus `others` in bytes."""
        terms = [*(self.bytes_along(self.iota(dim), step) for dim, step in steps.items()), *others]
        terms.sort(key=lambda term: max(map(shape.index, term.shape), default=-1))
        result = terms[0] if terms else self.constant(0, I32)
        for term in terms[1:]:
            dims = tuple(dim for dim in shape if dim in (*result.shape, *term.shape))
            result = self.emit_as(dims, "Add", I32, result, term)
        return self.expand(result, shape)

    def gather(self, source: Tile, offsets: Tile, start: str = "0") -> Tile:
        base = product(f"({start})" if " " in start else start, _WORD_BYTES)
        text = f"Shuffle($out, $0, $1:u32, {base}, {count(offsets.shape)});"
        return self.instruction(
            text, source.dtype, offsets.shape, source, offsets, is_in_place=False
        )

    def transpose(self, x: Tile, shape: Shape) -> Tile:
        """`shape` has the same dimensions, with another one last."""
        rows, columns, own, theirs = shape[-1], x.shape[-1], strides(shape), strides(x.shape)
        rows.alignment = max(rows.alignment, TURNED_ROWS)
        counters = {f"k{n}": dim for n, dim in enumerate(shape[:-1]) if dim is not columns}

        def plane(name: str, steps: Mapping[Dim, str], across: Dim) -> str:
            start = total(*(product(k, steps[dim]) for k, dim in counters.items()))
            return f"Dense({name}[{start}], {steps[across]})"

        planes = f"{plane('$out', own, columns)}, $tmp, {plane('$0', theirs, rows)}"
        call = f"Turn({planes}, {rows.size}, {columns.size});"
        text = looped([(k, dim.size) for k, dim in counters.items()], call)
        spare = Tile(x.dtype, (self.program.derived_dim(str(TURNED_ROWS * LANES)),))
        result: Tile = self.program.add(
            Instruction(text, Tile(x.dtype, shape), (x,), scratch=spare)
        )
        return result

    def reduce(self, name: str, x: Tile, dim: Dim) -> Tile:
        """Only floats reduce along the last dimension; the rest are left with one block of it."""
        position = x.shape.index(dim)
        before, after = x.shape[:position], x.shape[position + 1 :]
        rows, shape = product(*(d.size for d in before)), (*before, *after)
        sizes: tuple[str, ...]
        if after:
            length = product(dim.size, count(after))
            call, sizes = "Fold", (rows, length, length, count(after))
        elif x.dtype == F32 and name != "Mul":
            last = (before[-1].size, before[-1].pitch) if before else ("1", "0")
            groups = product(*(d.size for d in before[:-1]))
            call, sizes = "ReduceRows", (groups, *last, dim.size, dim.pitch)
        else:
            shape = (*before, self.program.derived_dim(f"{dim.size} < 8 ? {dim.size} : 8"))
            call, sizes = "Fold", (rows, dim.size, dim.pitch, shape[-1].pitch)
        return self._with_scratch(f"{call}<Op::k{name}>", x, shape, *sizes)

    def scan_blocks(self, name: str, x: Tile, dim: Dim) -> Tile:
        """Along the last dimension, each element must already combine the block up to it."""
        position = x.shape.index(dim)
        rows = product(*(d.size for d in x.shape[:position]))
        sizes = rows, count(x.shape[position:]), count(x.shape[position + 1 :])
        return self._with_scratch(f"ScanFrom<Op::k{name}>", x, x.shape, *sizes)

    def _with_scratch(self, function: str, x: Tile, shape: Shape, *sizes: str) -> Tile:
        text = f"{function}($out, $tmp, $0, {', '.join(sizes)});"
        result: Tile = self.program.add(
            Instruction(text, Tile(x.dtype, shape), (x,), scratch=Tile(x.dtype, x.shape))
        )
        return result

    def any(self, mask: Tile) -> Tile:
        """1 or 0, in a tile with no dimensions."""
        found = self.expand(self.flags(mask), mask.shape)
        while found.shape:
            found = self.reduce("Max", found, found.shape[0])
        return found

    def patch(self, result: Tile, rare: Tile, compute: Callable[[], Tile]) -> Tile:
        program, shape = self.program, self.shape_of((*result.shape, *rare.shape))
        patched, flag = self.variable(result, shape), program.fresh("isRare")
        test = on_scalar_unit(f"const bool {flag} = $0.GetValue(0) != 0;")
        program.add(Instruction(test, None, (self.any(rare),)), is_pinned=True)
        with program.inside(Scope(f"if ({flag})", is_loop=False)):
            mended = self.emit("Select", result.dtype, rare, compute(), program.read(patched))
            program.assign(patched, mended)
        return program.read(patched)
