import itertools
import random
from dataclasses import dataclass

import pytest

from mfusion_backend.schedule.arena import pack


@dataclass(eq=False)
class Block:
    first: int
    last: int

    def meets(self, other):
        return self.first <= other.last and other.first <= self.last


def starts(supports, sizes):
    found = {}
    for block, below in supports.items():
        found[block] = max((found[other] + sizes[other] for other in below), default=0)
    return found


@pytest.mark.parametrize("seed", range(20))
def test_first_fit_that_holds_for_other_sizes(seed):
    rng = random.Random(seed)
    blocks = [Block(n := rng.randrange(33), n + rng.choice([0, 1, 2, 9, 31])) for _ in range(60)]
    typical, other = ({block: rng.randrange(1, 12) for block in blocks} for _ in range(2))
    expected = {}
    for block in sorted(blocks, key=lambda block: (-typical[block], block.first)):
        taken = {at + n for b, at in expected.items() if b.meets(block) for n in range(typical[b])}
        free = (at for at in itertools.count() if taken.isdisjoint(range(at, at + typical[block])))
        expected[block] = next(free)
    supports = pack(typical)
    assert starts(supports, typical) == expected
    start = starts(supports, other)
    for a, b in itertools.combinations(blocks, 2):
        assert not a.meets(b) or start[a] + other[a] <= start[b] or start[b] + other[b] <= start[a]


def test_nested_lives_rest_on_one_block_each():
    supports = pack({Block(n, 20_000 - n): 1 for n in range(10_000)})
    assert sum(map(len, supports.values())) == 9_999
