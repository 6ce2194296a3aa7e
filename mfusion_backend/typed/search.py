"""Finds the calls that no trace covers yet, so that they can be compiled ahead of time.

Guards compare sizes with constants and with each other. So each size is tried at small values, its
typical one, its bounds, and next to the constants in the guards so far.
"""

import itertools
from collections.abc import Iterator, Sequence

from mfusion_backend.typed.conditions import constants_in
from mfusion_backend.typed.signature import LARGEST, NONE, Signature, Size
from mfusion_backend.typed.variant import Domain, Point

MAX_POINTS = 4096  # that one search tries
MAX_CONSTANTS = 16  # each trace of `split` brings a new one, without end
MAX_ENUMERATED = 64  # in a range with no more values, all are tried
_SMALL = 12  # below it, slices and chunks shrink to 0 or 1, in ways that no constant shows
_HUGE = 1 << 31  # tracing guards against overflow, far beyond any real size


def all_choices(signature: Signature) -> Iterator[tuple[int, ...]]:
    counts = [1] * len(signature.choices)
    for x in signature.present([0] * len(counts)):
        if x.kind != "integer" and x.variable != NONE:
            counts[x.variable] = 2 if x.kind == "optional" else len(x.objects)
    for choices in itertools.product(*map(range, counts)):
        made = {x.variable for x in signature.present(choices) if x.kind != "integer"}
        if all(n in made for n, choice in enumerate(choices) if choice):
            yield choices


def typical_sizes(signature: Signature, choices: Sequence[int]) -> tuple[int, ...]:
    in_use = signature.sizes_in_use(choices)
    return tuple(x.typical if n in in_use else 0 for n, x in enumerate(signature.sizes))


def uncovered(signature: Signature, start: Point, domains: Sequence[Domain]) -> Point | None:
    """The point that differs from `start` in the fewest sizes, and that is in none of `domains`."""
    key = start.choices, start.differentiable
    own = [x for x in domains if (x.choices, x.differentiable) == key]
    constants = list(itertools.islice(dict.fromkeys(_constants(own)), MAX_CONSTANTS))
    in_use = sorted(signature.sizes_in_use(start.choices))
    values = {n: _values(signature.sizes[n], constants) for n in in_use}
    points = (start._replace(sizes=sizes) for sizes in _varied(start.sizes, values))
    tried = itertools.islice(points, MAX_POINTS)
    return next((point for point in tried if not any(x.covers(point) for x in own)), None)


def _constants(domains: Sequence[Domain]) -> Iterator[int]:
    for domain in domains:
        yield from map(abs, (*domain.least, *domain.most))
        yield from (abs(x) for condition in domain.conditions for x in constants_in(condition))


def _values(size: Size, constants: Sequence[int]) -> list[int]:
    """Those near the typical one first, as a trace is tuned for the point that it was made at."""
    near = {x + step for x in (size.typical, *constants) for step in (-1, 0, 1)}
    if size.most - size.least < MAX_ENUMERATED:
        near.update(range(size.least, size.most + 1))
    near |= set(range(_SMALL)) | ({-x for x in near} if size.least == -LARGEST else set())
    valid = (x for x in near - {size.typical} if size.least <= x <= size.most and abs(x) < _HUGE)
    return sorted(valid, key=lambda x: (x not in (0, 1), abs(x - size.typical)))


def _varied(start: tuple[int, ...], values: dict[int, list[int]]) -> Iterator[tuple[int, ...]]:
    trivial = {n: [x for x in listed if x in (0, 1)] for n, listed in values.items()}
    for table in (trivial, values):  # with many sizes, the limit comes before the second's end
        for count in range(len(table) + 1):
            for positions in itertools.combinations(table, count):
                for picked in itertools.product(*(table[n] for n in positions)):
                    changes = dict(zip(positions, picked, strict=True))
                    yield tuple(changes.get(n, size) for n, size in enumerate(start))
