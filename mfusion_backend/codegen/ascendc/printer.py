"""Prints a program as the body of a device function, with its queues and its barriers."""

import re
from collections.abc import Iterable

from mfusion_backend.codegen.ascendc.batches import Batch, Block
from mfusion_backend.codegen.ascendc.parameters import TYPES
from mfusion_backend.codegen.ascendc.places import Place, Places
from mfusion_backend.codegen.ascendc.program import Instruction

_TYPES_OF_VIEWS = {view: type for type, view in TYPES.values()}


def indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" if line else "" for line in lines]


def needed(type: str, variables: dict[str, str], lines: list[str]) -> list[str]:
    """`lines`, after declarations of those `variables` that they use."""
    text, declarations = "\n".join(lines), []
    for name, value in reversed(variables.items()):
        if re.search(rf"\b{name}\b", text):
            declarations.append(f"const {type} {name} = {value};")
            text += f"\n{value}"
    return [*reversed(declarations), *lines]


class Printer:
    def __init__(self, root: Block) -> None:
        self._places = places = Places(root)
        # In the order of `Tiles::offset`, with the region of the unified buffer that each is in.
        self.regions = [
            *(("in", group) for group in places.inputs.values() if group),
            *(("out", group) for group in places.outputs.values() if group),
            *[("scratch", places.scratch)] * bool(places.scratch),
        ]
        every = (place for _, group in self.regions for place in group)
        self._numbers = {place: number for number, place in enumerate(every)}
        self._read: set[Place] = set()  # by vector instructions since the last barrier
        self._written: set[Place] = set()
        self._batches = 0
        body = self._block(root)
        self.lines = [*self._preamble(), "", *body]

    def _preamble(self) -> list[str]:
        regions, lines = {region for region, _ in self.regions}, ["TPipe pipe;"]
        for region in ("in", "out"):
            if region in regions:
                lines.append(f"TQue<TPosition::VEC{region.upper()}, 1> {region}Queue;")
                lines.append(f"pipe.InitBuffer({region}Queue, 2, tiles.share.{region}Bytes);")
        if "scratch" in regions:
            lines.append("TBuf<TPosition::VECCALC> scratchBuffer;")
            lines.append("pipe.InitBuffer(scratchBuffer, tiles.share.scratchBytes);")
            lines.append("const auto scratch = scratchBuffer.Get<uint8_t>();")
        return lines + self._views("scratch", self._places.scratch)

    def _views(self, buffer: str, places: list[Place]) -> list[str]:
        return [
            f"const auto {place.name}_{view} = {buffer}[tiles.offset[{self._numbers[place]}]]"
            f".ReinterpretCast<{_TYPES_OF_VIEWS[view]}>();"
            for place in places
            for view in place.views
        ]

    def _barrier(self) -> list[str]:
        is_needed = bool(self._read or self._written)
        self._read, self._written = set(), set()
        return ["PipeBarrier<PIPE_V>();"] * is_needed

    def _block(self, block: Block) -> list[str]:
        scope, lines = block.scope, []
        own, inner = (block.items[:-1], block.items[-1:]) if scope.condition else (block.items, [])
        for item in own:
            lines += self._item(item)
        lines += self._barrier()
        if scope.condition and lines:
            lines = [f"if ({scope.condition}) {{", *indented(lines), "}"]
        for item in inner:
            lines += self._item(item)
        dims = {
            name: x for dim, length in scope.dims for name, x in dim.declarations(length).items()
        }
        lines = needed("int64_t", scope.integers, needed("int32_t", dims, lines))
        return [f"{scope.header} {{", *indented(lines), "}"] if scope.header else lines

    def _item(self, item: Batch | Block) -> list[str]:
        return (
            [*self._barrier(), *self._block(item)] if isinstance(item, Block) else self._batch(item)
        )

    def _batch(self, batch: Batch) -> list[str]:
        loads = [line for load in batch.loads for line in self._text(load)]
        computes = [line for x in batch.computes for line in self._compute(x)]
        stores = []
        for store in batch.stores:
            stores += self._text(store)
        if any(store.is_ordered for store in batch.stores):
            stores += ["Await<HardEvent::MTE3_MTE2>();", "PipeBarrier<PIPE_MTE3>();"]
        arriving, leaving = f"arriving{self._batches}", f"leaving{self._batches}"
        self._batches += 1
        lines = []
        if loads:
            lines.append(f"auto {arriving} = inQueue.AllocTensor<uint8_t>();")
            lines += [*self._views(arriving, self._places.inputs[batch]), *loads]
            lines += [f"inQueue.EnQue({arriving});", f"{arriving} = inQueue.DeQue<uint8_t>();"]
        if stores:
            lines.append(f"auto {leaving} = outQueue.AllocTensor<uint8_t>();")
            lines += self._views(leaving, self._places.outputs[batch])
        lines += computes
        if loads:
            lines.append(f"inQueue.FreeTensor({arriving});")
        if stores:
            lines += [f"outQueue.EnQue({leaving});", f"{leaving} = outQueue.DeQue<uint8_t>();"]
            lines += [*stores, f"outQueue.FreeTensor({leaving});"]
        return lines

    def _compute(self, instruction: Instruction) -> list[str]:
        read = [self._places[x] for x in instruction.operands]
        made = (instruction.result, instruction.scratch)
        written = [self._places[x] for x in made if x] + read[: instruction.updates]
        if instruction.is_copy and written == read[-1:]:
            return []
        is_hazard = self._written.intersection(read + written) or self._read.intersection(written)
        barrier = self._barrier() if is_hazard else []
        self._read.update(read)
        self._written.update(written)
        return [*barrier, *self._text(instruction)]

    def _text(self, instruction: Instruction) -> list[str]:
        def view(match: re.Match[str]) -> str:
            made = {"out": instruction.result, "tmp": instruction.scratch}
            tile = made.get(match[1]) or instruction.operands[int(match[1])]
            place, name = self._places[tile], match[2] or TYPES[tile.dtype][1]
            place.views[name] = None
            return f"{place.name}_{name}"

        return re.sub(r"\$(out|tmp|\d+)(?::(\w+))?", view, instruction.text).split("\n")
