"""Vector loads and stores at any index: dense, reversed, interleaved, strided or gathered."""

from collections.abc import Sequence

import torch

from mfusion_backend.codegen.cpu.context import Integer, Point
from mfusion_backend.codegen.cpu.emitter import SIGNED_OF_SIZE
from mfusion_backend.codegen.cpu.nearby import gather_nearby, suits_nearby
from mfusion_backend.codegen.cpu.positions import Positions
from mfusion_backend.codegen.cpu.vectors import Vec, memory_type
from mfusion_backend.ir.sizes import Size
from mfusion_backend.schedule.lanes import Offsets, windows
from mfusion_backend.schedule.nodes import Axis, Buffer, Index

_INTRINSIC_SUFFIXES = {"float": "f32", "double": "f64"}


class Memory(Positions):
    def address(self, buffer: Buffer, index: Index, point: Point) -> str:
        offset = self.first_lane(index, point, space=buffer.space)
        return self.advance(buffer, self._routine.pointer(buffer), offset)

    def advance(self, buffer: Buffer, address: str, elements: Integer) -> str:
        if elements == 0:
            return address
        type = memory_type(buffer.dtype)
        return self._function.value(f"getelementptr {type}, ptr {address}, i64 {elements}")

    def prefetch(self, buffer: Buffer, origin: str, offset: Integer) -> None:
        address = "ptr", self.advance(buffer, origin, offset)
        settings = (("i32", flag) for flag in "021")  # to read, into the second level, as data
        self._function.call("void", "llvm.prefetch.p0", address, *settings)

    def load(self, buffer: Buffer, index: Index, point: Point, lanes: int, mask: Vec | None) -> Vec:
        """Lanes outside `mask` touch no memory and give zero."""
        vectors, step = self._vectors, _step(index, point, lanes)
        longest = max(self._routine.native_lanes // 2, 4)  # beyond it, a vector gives one element
        is_shuffled = isinstance(step, int) and 1 < abs(step) <= longest
        if step is None or (mask is not None and step not in (1, -1) and not is_shuffled):
            return self._gather(buffer, index, point, lanes, mask)
        address = self.address(buffer, index, point)

        def dense(start: int, mask: Vec | None) -> Vec:
            raw = self.read(buffer, self.advance(buffer, address, start), lanes, mask)
            return vectors.from_memory(raw, buffer.dtype, lanes)

        if step == 1:
            return dense(0, mask)
        if step == -1:
            return self._reversed(dense(1 - lanes, mask and self._reversed(mask)))
        if is_shuffled:
            offsets = range(0, lanes * step, step)
            return self.pick(buffer, address, offsets, offsets, mask)
        return self._one_by_one(buffer, self._strided(buffer, address, step, lanes))

    def _one_by_one(self, buffer: Buffer, addresses: Sequence[str]) -> Vec:
        element, lanes, raw = memory_type(buffer.dtype), len(addresses), "poison"
        for lane, place in enumerate(addresses):
            item = self._function.value(f"load {element}, ptr {place}, align 1")
            raw = self._function.value(
                f"insertelement <{lanes} x {element}> {raw}, {element} {item}, i32 {lane}"
            )
        return self._vectors.from_memory(raw, buffer.dtype, lanes)

    def _gather(
        self, buffer: Buffer, index: Index, point: Point, lanes: int, mask: Vec | None
    ) -> Vec:
        def gather(offsets: Vec) -> Vec:
            if mask is None and self._routine.module.isa.gathers_slowly:
                each = (f"extractelement {offsets.typed}, i32 {n}" for n in range(offsets.lanes))
                places = list(map(self._function.value, each))
                base = self._routine.pointer(buffer)
                return self._one_by_one(buffer, [self.advance(buffer, base, n) for n in places])
            pointers = self._pointers(buffer, offsets)
            raw = self._masked("gather", buffer, offsets.lanes, pointers, mask)
            return self._vectors.from_memory(raw, buffer.dtype, offsets.lanes)

        offsets = self.each_lane(index, point, lanes, space=buffer.space)
        # Only an index along the dense axis can keep the lanes together.
        may_be_near = any(
            step == 1 and not isinstance(atom, Axis) and point.varies(atom)
            for atom, step in index.terms
        )
        if mask is None and may_be_near and suits_nearby(self._routine, buffer, lanes):
            return gather_nearby(self._routine, buffer, offsets, gather)
        return gather(offsets)

    def pick(
        self,
        buffer: Buffer,
        origin: str,
        wanted: Offsets,
        readable: Offsets,
        mask: Vec | None = None,
    ) -> Vec:
        """Reads whole vectors from among `readable`, and shuffles them a register at a time. With
        a `mask`, no two lanes may want one element."""
        shuffle, lanes = self._vectors.shuffle, len(wanted)
        dtype = SIGNED_OF_SIZE[buffer.dtype.itemsize] if buffer.dtype.itemsize < 4 else buffer.dtype
        side = self._routine.module.isa.vector_bytes // max(dtype.itemsize, 2)

        def gathered(first: int, count: int) -> Vec:
            part = wanted[first : first + count]
            if count > side and count % 2 == 0:
                low, high = (gathered(n, count // 2) for n in (first, first + count // 2))
                return shuffle(low, high, range(count))
            length, starts = windows(part, readable, side)
            result = self._vectors.constant(0, dtype, count)
            for start in starts:
                address = self.advance(buffer, origin, start)
                owners = {n: lane for lane, n in enumerate(part, first)}
                used = [owners.get(n, lanes) for n in range(start, start + length)]
                raw = self.read(buffer, address, length, mask and shuffle(mask, None, used))
                window = Vec(raw, dtype, length)
                places = [-1 if n is None or n >= start + length else n - start for n in part]
                moved = shuffle(window, None, [max(place, 0) for place in places])
                picks = (lane + count * (place >= 0) for lane, place in enumerate(places))
                result = shuffle(result, moved, list(picks))
            return result

        return self._vectors.from_memory(gathered(0, lanes).ref, buffer.dtype, lanes)

    def load_if(
        self, guard: Vec, buffer: Buffer, index: Index, point: Point, lanes: int, mask: Vec | None
    ) -> Vec:
        """For a guard of one lane. Reading zeros elsewhere is quicker than masking every lane off,
        and much quicker where the address is not mapped."""
        vectors, function = self._vectors, self._function
        if _step(index, point, lanes) != 1:
            guard = vectors.broadcast(guard, lanes)
            mask = vectors.apply("and", guard, mask) if mask else guard
            return self.load(buffer, index, point, lanes, mask)
        zeros = "@zeros = private constant [512 x i8] zeroinitializer, align 64"
        self._routine.module.declarations["zeros"] = zeros
        is_present = function.value(f"extractelement {guard.typed}, i32 0")
        address = self.address(buffer, index, point)
        source = function.value(f"select i1 {is_present}, ptr {address}, ptr @zeros")
        return vectors.from_memory(self.read(buffer, source, lanes, mask), buffer.dtype, lanes)

    def store(self, buffer: Buffer, index: Index, point: Point, value: Vec) -> None:
        lanes, mask = value.lanes, point.mask
        step = _step(index, point, lanes)
        if step is None or (mask is not None and step not in (1, -1)):
            offsets = self.each_lane(index, point, lanes, space=buffer.space)
            pointers = self._pointers(buffer, offsets)
            self._masked("scatter", buffer, lanes, pointers, mask, self._vectors.to_memory(value))
            return
        address = self.address(buffer, index, point)
        if step == -1:
            address = self.advance(buffer, address, 1 - lanes)
            value, mask = self._reversed(value), mask and self._reversed(mask)
        raw, element = self._vectors.to_memory(value), memory_type(buffer.dtype)
        if step in (1, -1):
            self.write(buffer, address, raw, lanes, mask)
            return
        for lane, place in enumerate(self._strided(buffer, address, step, lanes)):
            item = self._function.value(f"extractelement <{lanes} x {element}> {raw}, i32 {lane}")
            self._function.do(f"store {element} {item}, ptr {place}, align 1")

    def store_interleaved(
        self, buffer: Buffer, index: Index, point: Point, values: Sequence[Vec]
    ) -> None:
        """Stores values[k] at `index + k`, where the lanes of `index` are len(values) apart."""
        vectors, count, lanes = self._vectors, len(values), values[0].lanes
        address = self.address(buffer, index, point)
        for start in range(0, count * lanes, lanes):
            sources = [divmod(start + k, count) for k in range(lanes)]
            chunk = vectors.shuffle(values[0], None, [lane for lane, _ in sources])
            for number, value in enumerate(values[1:], 1):
                picks = [lanes + at if n == number else k for k, (at, n) in enumerate(sources)]
                chunk = vectors.shuffle(chunk, value, picks)
            mask = point.mask and vectors.shuffle(point.mask, None, [lane for lane, _ in sources])
            place = self.advance(buffer, address, start)
            self.write(buffer, place, vectors.to_memory(chunk), lanes, mask)

    def read(self, buffer: Buffer, address: str, lanes: int, mask: Vec | None = None) -> str:
        if mask is not None:
            return self._masked("load", buffer, lanes, address, mask)
        type = f"<{lanes} x {memory_type(buffer.dtype)}>"
        return self._function.value(f"load {type}, ptr {address}, align 1")

    def write(
        self, buffer: Buffer, address: str, raw: str, lanes: int, mask: Vec | None = None
    ) -> None:
        if mask is not None:
            self._masked("store", buffer, lanes, address, mask, raw)
        else:
            type = f"<{lanes} x {memory_type(buffer.dtype)}>"
            self._function.do(f"store {type} {raw}, ptr {address}, align 1")

    def _reversed(self, value: Vec) -> Vec:
        return self._vectors.shuffle(value, None, range(value.lanes - 1, -1, -1))

    def _strided(self, buffer: Buffer, address: str, step: Size, lanes: int) -> list[str]:
        stride = self._routine.size(step)
        offsets = (self._routine.integer("mul", lane, stride) for lane in range(lanes))
        return [self.advance(buffer, address, offset) for offset in offsets]

    def _pointers(self, buffer: Buffer, offsets: Vec) -> str:
        base, element = self._routine.pointer(buffer), memory_type(buffer.dtype)
        return self._function.value(
            f"getelementptr {element}, ptr {base}, {offsets.type} {offsets.ref}"
        )

    def _masked(
        self, kind: str, buffer: Buffer, lanes: int, where: str, mask: Vec | None, raw: str = ""
    ) -> str:
        """Calls `llvm.masked.<kind>`; `raw` is the vector to store, if any."""
        element, is_dense = memory_type(buffer.dtype), kind in ("load", "store")
        data = f"<{lanes} x {element}>"
        suffix = f"v{lanes}{_INTRINSIC_SUFFIXES.get(element, element)}"
        name = f"llvm.masked.{kind}.{suffix}.{'p0' if is_dense else f'v{lanes}p0'}"
        mask = mask or self._vectors.constant(True, torch.bool, lanes)
        place = ("ptr" if is_dense else f"<{lanes} x ptr>", where)
        args = (place, ("i32", str(buffer.dtype.itemsize)), (mask.type, mask.ref))
        if raw:
            return self._function.call("void", name, (data, raw), *args)
        return self._function.call(data, name, *args, (data, "zeroinitializer"))


def _step(index: Index, point: Point, lanes: int) -> Size | None:
    """The distance between lanes in memory, or None if data decides it."""
    if any(map(point.varies, index.nodes())) or (lanes > 1 and point.spread):
        return None
    return 1 if lanes == 1 or point.vector is None else index.step(point.vector)
