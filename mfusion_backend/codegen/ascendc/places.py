"""Plans the unified buffer: tiles that are not live together share a place."""

from dataclasses import dataclass, field

import torch

from mfusion_backend.codegen.ascendc.batches import Batch, Block
from mfusion_backend.codegen.ascendc.program import LANES, Instruction, Shape, Tile, count, product


@dataclass(eq=False)
class Place:
    name: str
    shape: Shape
    form: str
    bits: int  # for each element
    busy_until: float = -1
    views: dict[str, None] = field(default_factory=dict)

    @property
    def reservation(self) -> str:
        """A call on the `Arena` of support/tiling.h."""
        if self.form == "plain":
            return f"Put({count(self.shape)}, {self.bits})"
        return f"PutBytes({product(count(self.shape) if self.form == 'spread' else 1, 4 * LANES)})"


def _bits(tile: Tile) -> int:
    return 1 if tile.dtype == torch.bool else 8 * tile.dtype.itemsize


def _covers(large: Shape, small: Shape) -> bool:
    return large[-1:] == small[-1:] and set(large).issuperset(small)


@dataclass
class _Life:
    start: float
    end: float
    blocks: tuple[Block, ...]  # that its instruction is in


class Places:
    def __init__(self, root: Block) -> None:
        self.scratch: list[Place] = []
        self.inputs: dict[Batch, list[Place]] = {}
        self.outputs: dict[Batch, list[Place]] = {}
        self._places: dict[Tile, Place] = {}
        self._lives: dict[Tile, _Life] = {}
        self._times: dict[Instruction, int] = {}
        self._measure(root, ())
        self._counts = {"in": 0, "out": 0}
        for tile, life in self._lives.items():
            if life.start % 1:  # it lasts for a whole loop, from before its instruction
                self._take(tile, self._new_scratch(tile))
        for batch in root.batches():
            self._plan(batch)

    def __getitem__(self, tile: Tile) -> Place:
        return self._places[tile.root]

    def _measure(self, block: Block, around: tuple[Block, ...]) -> set[Tile]:
        """Returns the tiles that `block` uses."""
        path, used = (*around, block), set()
        for item in block.items:
            if isinstance(item, Block):
                inner = self._measure(item, path)
                for life in (self._lives[x] for x in inner):
                    if item not in life.blocks:  # every round needs it
                        life.end = len(self._times) - 0.5
                        life.start -= 0.5 * (
                            life.blocks[-1] is block and bool(block.scope.condition)
                        )
                used |= inner
                continue
            for instruction in item.instructions:
                time = self._times[instruction] = len(self._times)
                for x in instruction.operands:
                    self._lives[x.root].end = time
                    used.add(x.root)
                for made in filter(None, (instruction.result, instruction.scratch)):
                    self._lives[made] = _Life(time, time, path)
        return used

    def _new_scratch(self, tile: Tile) -> Place:
        self.scratch.append(Place(f"tmp{len(self.scratch)}", tile.shape, tile.form, _bits(tile)))
        return self.scratch[-1]

    def _queued(self, tile: Tile, queue: str) -> Place:
        place = Place(f"{queue}{self._counts[queue]}", tile.shape, tile.form, _bits(tile))
        self._counts[queue] += 1
        self._take(tile, place)
        return place

    def _take(self, tile: Tile, place: Place) -> None:
        life = self._lives[tile]
        place.bits = max(place.bits, _bits(tile))
        place.busy_until = float("inf") if life.start % 1 else life.end
        self._places[tile] = place

    def _plan(self, batch: Batch) -> None:
        inputs = [self._queued(load.result, "in") for load in batch.loads if load.result]
        values = dict.fromkeys(store.operands[-1].root for store in batch.stores)
        self.inputs[batch], self.outputs[batch] = inputs, [self._queued(x, "out") for x in values]
        last = max((self._times[instruction] for instruction in batch.computes), default=0)
        for instruction in batch.computes:
            reusable = {
                instruction.scratch: instruction.operands[:1],
                instruction.result: instruction.operands if instruction.is_in_place else (),
            }
            for tile, operands in reusable.items():
                if tile is not None and tile not in self._places:
                    queued = inputs if self._lives[tile].end <= last else []
                    self._take(tile, self._find(tile, operands, queued))

    def _find(self, tile: Tile, operands: tuple[Tile, ...], queued: list[Place]) -> Place:
        """The buffer of the input queue is free for use too, until the batch ends."""
        now, bits = self._lives[tile].start, _bits(tile)
        is_brief = self._lives[tile].end <= now + 2  # so it may borrow a larger place
        alike = [
            place
            for place in (*queued, *self.scratch)
            if (place.form, place.bits == 1) == (tile.form, bits == 1)
            and (place.shape == tile.shape or (is_brief and _covers(place.shape, tile.shape)))
            and (place.bits >= bits or (place not in queued and place.shape == tile.shape))
        ]
        like = (x for x in operands if (x.shape, x.form, _bits(x)) == (tile.shape, tile.form, bits))
        dying = [self[x] for x in like if self[x].busy_until == now]
        free = [place for place in alike if place.busy_until < now or place in dying]
        free.sort(key=lambda p: (p not in dying, len(p.shape), p.bits < bits, p.bits))
        return free[0] if free else self._new_scratch(tile)
