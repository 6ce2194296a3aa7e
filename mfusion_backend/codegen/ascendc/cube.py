"""The C++ of a section with matrix products: see support/cube.h and support/grid.h."""

import torch

from mfusion_backend.codegen.ascendc.parameters import TYPES, Parameters
from mfusion_backend.codegen.ascendc.printer import indented
from mfusion_backend.codegen.ascendc.program import product, total
from mfusion_backend.codegen.ascendc.variants import SectionCode
from mfusion_backend.schedule.kernel import Cube, Matmul, Section
from mfusion_backend.schedule.nodes import Axis, Buffer, Index, Node

_NARROWING = {torch.float16: "F322F16", torch.bfloat16: "F322BF16"}


class _Epilogue(SectionCode):
    """Its tiles cut one tile of the cube's, which two vector cores share."""

    @property
    def axes(self) -> list[Axis]:
        return self._axes.all

    def declaration(self) -> str:
        return f"Handed{super().declaration()}"

    def dispatch(self) -> list[str]:
        (variant,) = self.variants
        return [f"{variant.name}({', '.join([*variant.addresses, 't'])});"]

    def _extent(self, axis: Axis) -> str:
        return f"t.{self.name}.grid.block[{self.axes.index(axis)}]"

    def tiling(self, blocks: str) -> list[str]:
        pair = "int32_t cores = 2, nextCore = 0, busy = 0;"
        return ["{", *indented([pair, *super().tiling("busy")]), "}"]


class CubeCode:
    def __init__(self, number: int, section: Section, parameters: Parameters) -> None:
        assert section.cube is not None
        self._cube: Cube = section.cube
        self._parameters = parameters
        self._name = f"Cube{number}"
        self._used: dict[Buffer, None] = {}
        rest = section.vector_part()
        self.slots = [x.buffer for x in self._cube.products if rest]
        self.epilogue = _Epilogue(number, rest, parameters, self.slots) if rest else None
        self._grid = f"section{number}.grid" if self.epilogue else f"grid{number}"
        own = [*self._cube.batch, self._cube.rows, self._cube.columns]
        self._axes = self.epilogue.axes if self.epilogue else own
        self._body = self._tile()

    @property
    def addresses(self) -> list[str]:
        return list(dict.fromkeys(map(self._base, self._used)))

    def _base(self, buffer: Buffer) -> str:
        is_own = buffer in self._parameters.tensors
        return f"{self._parameters.name_of(buffer)}Address" if is_own else "workspace"

    def declarations(self) -> list[str]:
        slots = [f"int64_t {self._parameters.name_of(x)}Offset;" for x in self.slots]
        return slots or [f"Grid<{len(self._axes)}> {self._grid};"]

    def dispatch(self) -> list[str]:
        return [f"{self._name}({', '.join([*self.addresses, 't'])});"]

    def tiling(self, blocks: str) -> list[str]:
        grid, extents = f"t.{self._grid}", (self._parameters.argument(a.extent) for a in self._axes)
        rows, columns = map(self._axes.index, (self._cube.rows, self._cube.columns))
        slots = map(self._parameters.name_of, self.slots)
        return [
            *(f"t.{name}Offset = Reserve(t.head, SlotBytes(cores));" for name in slots),
            *(f"{grid}.extent[{n}] = {extent};" for n, extent in enumerate(extents)),
            f"SolveGrid({grid}, {rows}, {columns}, cores, {blocks});",
        ]

    def device_function(self) -> list[str]:
        lines = []
        for buffer in self._used:
            name, base = self._parameters.name_of(buffer), self._base(buffer)
            address = f"{base} + t.{name}Offset" if base == "workspace" else base
            lines.append(f"const auto {name} = InMemory<{TYPES[buffer.dtype][0]}>({address});")
        walk = f"GridWalk<{len(self._axes)}> walk(t.{self._grid}, GetBlockIdx())"
        lines += ["Cube cube;", f"for ({walk}; walk.More(); walk.Next()) {{"]
        lines += [*indented(self._body), "}"]
        arguments = ", ".join([*(f"GM_ADDR {name}" for name in self.addresses), "const Tiling& t"])
        return [f"__aicore__ inline void {self._name}({arguments}) {{", *indented(lines), "}"]

    def _size(self, axis: Axis) -> str:
        return f"walk.Size({self._axes.index(axis)})"

    def _place(self, buffer: Buffer, index: Index) -> str:
        """The tensor, and where the tile starts in it."""
        parameters, self._used[buffer] = self._parameters, None
        terms = (
            product(f"walk.Start({n})", parameters.step(index.step(axis), axis))
            for n, axis in enumerate(self._axes)
        )
        start = total(*terms, parameters.size(index.offset, "offset"))
        return f"{parameters.name_of(buffer)}, {start}"

    def _factor(self, load: Node, lines: Axis, depth: Axis) -> str:
        is_turned = load.address.step(depth) != 1
        across = depth if is_turned else lines
        pitch = self._parameters.step(load.address.step(across), across)
        type = f"Factor<{TYPES[load.dtype][0]}, {str(is_turned).lower()}>"
        return f"{type}{{{self._place(load.attr, load.address)}, {pitch}, {self._size(lines)}}}"

    def _tile(self) -> list[str]:
        lines: list[str] = []
        for matmul in self._cube.products:
            is_first = self.epilogue is not None and not lines
            lines += [*self._multiply(matmul), *["walk.AwaitSlot();"] * is_first, self._put(matmul)]
        return lines + ["walk.HandOver();"] * (self.epilogue is not None)

    def _multiply(self, matmul: Matmul) -> list[str]:
        cube, bias, depth = self._cube, matmul.bias, matmul.depth
        starts = [self._place(x.attr, x.address) for x in [bias] if x]
        return [
            *(f"cube.StartFrom({start}, {self._size(cube.columns)});" for start in starts),
            f"cube.Multiply<{_sum_type(matmul)}, {str(bool(bias)).lower()}>(",
            f"    {self._factor(matmul.left, cube.rows, depth)},",
            f"    {self._factor(matmul.right, cube.columns, depth)},",
            f"    {self._parameters.size(depth.extent, 'size', depth)});",
        ]

    def _put(self, matmul: Matmul) -> str:
        cube, buffer = self._cube, matmul.buffer
        if self.epilogue:
            self._used[buffer] = None
            place = f"{self._parameters.name_of(buffer)}, walk.Slot(), kCubeTile"
        else:
            pitch = self._parameters.step(matmul.index.step(cube.rows), cube.rows)
            place = f"{self._place(buffer, matmul.index)}, {pitch}"
        narrowing = f"QuantMode_t::{_NARROWING.get(buffer.dtype, 'NoQuant')}"
        rest = self._size(cube.rows), self._size(cube.columns), narrowing
        relu = str(matmul.has_relu).lower()
        return f"cube.Put<{_sum_type(matmul)}>({', '.join([place, *rest, relu])});"


def _sum_type(matmul: Matmul) -> str:
    return "int32_t" if matmul.left.dtype == torch.int8 else "float"
