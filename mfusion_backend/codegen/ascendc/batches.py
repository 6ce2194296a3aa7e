"""Drops unused instructions, and cuts the rest into batches: copy in, compute, copy out.

All loads of a batch share one buffer of the input queue, and all stores one of the output queue.
So two queues serve any number of operands, where the chip allows four of each kind.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from mfusion_backend.codegen.ascendc.program import Instruction, Scope, Tile, copying


@dataclass(eq=False)
class Batch:
    loads: list[Instruction] = field(default_factory=list)
    computes: list[Instruction] = field(default_factory=list)
    stores: list[Instruction] = field(default_factory=list)

    @property
    def instructions(self) -> list[Instruction]:
        return [*self.loads, *self.computes, *self.stores]

    def admits(self, load: Instruction) -> bool:
        """Whether `load` may move ahead of all that is here."""
        made = {instruction.result for instruction in self.instructions}
        is_blocked = load.is_ordered and any(store.is_ordered for store in self.stores)
        return not is_blocked and made.isdisjoint(x.root for x in load.operands)


@dataclass(eq=False)
class Block:
    scope: Scope
    items: list[Batch | Block]

    def batches(self) -> Iterator[Batch]:
        for item in self.items:
            yield from item.batches() if isinstance(item, Block) else [item]


def in_batches(root: Scope) -> Block:
    _prune(root, set())
    block = _cut(root)
    readers: dict[Tile, set[Batch]] = defaultdict(set)
    for batch in block.batches():
        for instruction in batch.instructions:
            for x in instruction.operands:
                readers[x.root].add(batch)
    for batch in block.batches():
        _free_queues(batch, {x for x, batches in readers.items() if batches == {batch}})
    return block


def _prune(scope: Scope, used: set[Tile]) -> None:
    kept = []
    for item in reversed(scope.items):
        if isinstance(item, Scope):
            _prune(item, used)
        elif item.result is None or item.result in used:
            used.update(x.root for x in item.operands)
        else:
            continue
        kept.append(item)
    scope.items = kept[::-1]


def _cut(scope: Scope) -> Block:
    items: list[Batch | Block] = []
    for item in scope.items:
        if isinstance(item, Scope):
            items.append(_cut(item))
            continue
        batch = items[-1] if items else None
        if not isinstance(batch, Batch) or (item.unit == "load" and not batch.admits(item)):
            items.append(batch := Batch())
        {"load": batch.loads, "vector": batch.computes, "store": batch.stores}[item.unit].append(
            item
        )
    return Block(scope, items)


def _free_queues(batch: Batch, local: set[Tile]) -> None:
    """A queue's buffer lasts for one batch, so what is needed elsewhere too is copied."""
    addresses = {x.root for store in batch.stores for x in store.operands[:-1]}
    for position, load in enumerate(batch.loads):
        assert load.result is not None
        if load.result not in local or load.result in addresses:
            batch.loads[position] = replace(load, result=(raw := replace(load.result)))
            batch.computes.insert(0, copying(load.result, raw))
    made = {instruction.result for instruction in batch.computes} & local
    for position, store in enumerate(batch.stores):
        *others, value = store.operands
        if value.root not in made or value.root in addresses:
            batch.computes.append(copying(copy := Tile(value.dtype, value.shape), value))
            batch.stores[position] = replace(store, operands=(*others, copy))
