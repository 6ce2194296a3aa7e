"""Evaluates nodes as tiles, and turns their indices into accesses to main memory."""

import functools
import math
from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from mfusion_backend.codegen.ascendc.access import Access, Step, words_in
from mfusion_backend.codegen.ascendc.arithmetic import Arithmetic, Number
from mfusion_backend.codegen.ascendc.machine import F32, I32
from mfusion_backend.codegen.ascendc.parameters import Parameters
from mfusion_backend.codegen.ascendc.program import Dim, Instruction, product, total
from mfusion_backend.codegen.ascendc.transfers import Transfers
from mfusion_backend.codegen.ascendc.vectors import Vectors, on_scalar_unit
from mfusion_backend.ir import sizes
from mfusion_backend.ir.graph import HALF_TYPES, Failure
from mfusion_backend.ir.sizes import Size
from mfusion_backend.schedule.kernel import Stage, Store
from mfusion_backend.schedule.nodes import Axis, Buffer, Index, Node

_STRUCTURAL = (0, 0.5, 1, 2, math.inf)  # any other number, such as an epsilon, comes at run time


@dataclass(frozen=True)
class Position:
    """An axis inside its loop."""

    start: str
    dim: Dim | None  # None where it takes one point at a time


class Elements:
    def __init__(self, vectors: Vectors, parameters: Parameters) -> None:
        self._vectors = vectors
        self._parameters = parameters
        self._index_type = torch.int64 if parameters.is_wide else I32
        self.arithmetic = Arithmetic(vectors)
        self.transfers = Transfers(vectors, self.arithmetic, parameters)
        self.positions: dict[Axis, Position] = {}
        self.values: ChainMap[Node, Number] = ChainMap()
        self.held: dict[Buffer, Number] = {}  # the tile buffers that are plain values
        self.ordered: set[Buffer] = set()  # in main memory, and read back by this core
        self.handed: dict[Buffer, str] = {}  # a cube's sums, and where those of this tile start
        self.used: dict[Buffer, None] = {}  # of main memory

    def evaluate(self, node: Node, stage: Stage) -> Number:
        arithmetic, args = self.arithmetic, [self.values[arg] for arg in node.args]
        match node.op:
            case "const" if node.dtype == F32 and math.isfinite(node.attr):
                return self._real(node.attr)
            case "const":
                return arithmetic.constant(node.attr, node.dtype)
            case "position" if not node.address.terms:  # any integer argument, of any magnitude
                text = self._parameters.size(node.address.offset, "size")
                return arithmetic.cast(self._integer(text, torch.int64), node.dtype)
            case "position":
                return arithmetic.cast(self._index(node.address), node.dtype)
            case "negative":
                return arithmetic.apply("lt", self._index(node.address), self._size(0))
            case "quotient":
                return arithmetic.cast(self._quotient(node), torch.int64)
            case "load" if node.attr in self.held:
                return self.held[node.attr]
            case "load" if node.attr in self._parameters.on_host:
                return self._host_scalar(node.attr)
            case "load":
                return self._load(node, stage, *args)
            case "checked":
                return self._checked(*node.attr, *args)
            case "require":
                self._require(args[1], node.attr)
                return args[0]
            case "after":
                return args[0]
            case "cast":
                return arithmetic.cast(args[0], node.dtype)
            case "bitcast":
                return arithmetic.bitcast(args[0], node.dtype)
        return arithmetic.apply(node.op, *args)

    def _real(self, value: float) -> Number:
        if abs(value) in _STRUCTURAL:
            return self.arithmetic.constant(value, F32)
        scalar = self._vectors.scalar(self._parameters.real(value), F32)
        return self.arithmetic.from_words([scalar], F32)

    def _integer(self, text: str, dtype: torch.dtype) -> Number:
        if text.lstrip("-").isdigit():
            return self.arithmetic.constant(int(text), dtype)
        words = (text, f"({text}) >> 32")[: dtype.itemsize // 4]
        return self.arithmetic.from_words(list(map(self._vectors.integer, words)), dtype)

    def _size(self, size: Size, role: str = "size", owner: object = None) -> Number:
        return self._integer(self._parameters.size(size, role, owner), self._index_type)

    def _host_scalar(self, buffer: Buffer) -> Number:
        vectors, text, dtype = self._vectors, self._parameters.host_scalar(buffer), buffer.dtype
        if dtype == torch.int64:
            return self._integer(text, dtype)
        if dtype in HALF_TYPES:
            raw = vectors.emit("Reinterpret", dtype, vectors.scalar(text, torch.int16))
            word = self.arithmetic.widen(raw, dtype)
        else:
            word = vectors.scalar(text, F32 if dtype in (F32, torch.bool) else I32)
        return self.arithmetic.from_words([word], dtype)

    def _index(self, index: Index) -> Number:
        arithmetic, parameters = self.arithmetic, self._parameters
        starts, terms = [parameters.size(index.offset, "offset")], []
        for atom, step in index.terms:
            if isinstance(atom, Axis):
                position = self.positions[atom]
                starts.append(product(position.start, parameters.step(step, atom)))
                if position.dim is None:
                    continue
                term = arithmetic.from_words([self._vectors.iota(position.dim)], I32)
            else:
                term = self.values[atom]
            term = arithmetic.cast(term, self._index_type)
            scale = self._size(step, "step", atom)
            terms.append(term if step == 1 else arithmetic.apply("mul", term, scale))
        if (start := total(*starts)) != "0" or not terms:
            terms.insert(0, self._integer(start, self._index_type))
        return functools.reduce(functools.partial(arithmetic.apply, "add"), terms)

    def _quotient(self, node: Node) -> Number:
        apply, dividend, divisor = self.arithmetic.apply, self._index(node.address), node.attr
        if isinstance(divisor, int):  # a known divisor takes fewer instructions
            below = self.arithmetic.constant(divisor, self._index_type)
        else:
            below = self._size(divisor)
        lowered = apply("sub", apply("add", dividend, self._size(1)), below)
        is_negative = apply("lt", dividend, self._size(0))
        return apply("div", apply("where", is_negative, lowered, dividend), below)

    def _checked(self, bound: Size, failure: Failure, value: Number, *guards: Number) -> Number:
        """An index out of range is reported, and replaced so that no memory outside is touched."""
        arithmetic, apply = self.arithmetic, self.arithmetic.apply
        zero, limit = (arithmetic.cast(self._size(n, "bound"), value.dtype) for n in (0, bound))
        valid = apply("and", apply("le", zero, value), apply("lt", value, limit))
        excuses = (apply("not", guard) for guard in guards)
        self._require(functools.reduce(functools.partial(apply, "or"), excuses, valid), failure)
        index = apply("where", valid, arithmetic.cast(value, self._index_type), self._size(0))
        return arithmetic.cast(index, torch.int64)

    def _require(self, condition: Number, failure: Failure) -> None:
        failed = self._vectors.any(self.arithmetic.mask(self.arithmetic.apply("not", condition)))
        number = self._parameters.failure(failure)
        text = on_scalar_unit(f"if ($0.GetValue(0) != 0) MFUSION_FAIL({number});")
        self._vectors.program.add(Instruction(text, None, (failed,)))

    def _access(self, buffer: Buffer, index: Index) -> Access:
        parameters, words = self._parameters, words_in(buffer.dtype)
        self.used[buffer] = None
        offset, span = sizes.mul(index.offset, words), sizes.mul(buffer.size, words)
        access = Access(parameters.name_of(buffer), buffer.dtype, offset, [], {}, span)
        access.is_ordered = buffer in self.ordered
        access.is_updated = access.is_ordered or buffer in parameters.updated
        for atom, size in index.terms:
            size = sizes.mul(size, words)
            step = parameters.step(size, atom)
            if isinstance(atom, Node):
                value = self.arithmetic.cast(self.values[atom], self._index_type)
                access.lookups.append((tuple(self.arithmetic.words(value)), step))
                continue
            position = self.positions[atom]
            access.terms.append(product(position.start, step))
            if position.dim is not None:
                access.steps[position.dim] = Step(size, step, parameters.hint(atom.extent))
        if buffer in self.handed:
            access.terms = [self.handed[buffer]]
        return access

    def _load(self, node: Node, stage: Stage, *guards: Number) -> Number:
        arithmetic, buffer = self.arithmetic, node.attr
        access, near = self._access(buffer, node.address), []
        if guards:
            (access.guard,) = arithmetic.words(guards[0])
        if not access.is_updated:
            loads = (n for n in stage.nodes if n.op == "load" and n.attr is buffer)
            gaps = _gaps(node.address, [n.address for n in loads if guards or not n.args])
            near = [gap * words_in(buffer.dtype) for gap in gaps]
        value = arithmetic.from_words(self.transfers.load(access, near), buffer.dtype)
        if guards:
            return arithmetic.apply("where", *guards, value, arithmetic.constant(0, buffer.dtype))
        return value

    def put(self, buffer: Buffer, index: Index, value: Number, combine: str | None = None) -> None:
        arithmetic, access = self.arithmetic, self._access(buffer, index)
        if combine is not None:
            old = arithmetic.from_words(self.transfers.load(access), buffer.dtype)
            if buffer.dtype == torch.bool:
                combine = "or" if combine in ("add", "maximum") else "and"
            wide = (arithmetic.cast(x, F32) if x.dtype in HALF_TYPES else x for x in (old, value))
            value = arithmetic.cast(arithmetic.apply(combine, *wide), buffer.dtype)
        self.transfers.store(access, arithmetic.words(value))

    def store_all(self, stores: Sequence[Store]) -> None:
        """Stores that fill each other's gaps go as one."""
        left = {(store.buffer, store.index): store for store in stores}
        for store in sorted(stores, key=lambda store: self._parameters.hint(store.index.offset)):
            if (store.buffer, store.index) not in left:
                continue
            first, buffer, access = (
                store.index,
                store.buffer,
                self._access(store.buffer, store.index),
            )
            words = self.transfers.stride_of(access)
            places = [(buffer, first.shifted(n)) for n in range(words // words_in(buffer.dtype))]
            if len(places) > 1 and store.combine is None and all(x in left for x in places):
                values = (self.values[left.pop(place).value] for place in places)
                tiles = [word for x in values for word in self.arithmetic.words(x)]
                self.transfers.store(access, tiles)
            else:
                del left[buffer, first]
                self.put(buffer, first, self.values[store.value], store.combine)


def _gaps(index: Index, others: Sequence[Index]) -> list[int]:
    gaps = (sizes.sub(x.offset, index.offset) for x in others if x.terms == index.terms)
    return [gap for gap in gaps if isinstance(gap, int)]
