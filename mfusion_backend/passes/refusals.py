"""Why clustering kept two groups apart. `tools/reasons.py` puts this into words."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from mfusion_backend.ir.graph import Op
from mfusion_backend.passes.units import Unit, Units
from mfusion_backend.schedule.cost import Cost

Rule = Literal[
    "regions",  # each is in a region of its own
    "host",  # one runs on the host, and the other on the device
    "packed",  # one is a pack of an optimizer's updates
    "factor",  # the producer computes a factor of the consumer's product
    "obstacle",  # see `Units.obstacle`
    "unschedulable",
    "too_large",  # unschedulable, as inlining passes its limit
    "most_ops",
    "most_loops",
    "most_nodes",
    "nesting",  # see `nesting.py`
    "expansion",  # see `schedule/expansion.py`
    "distance",
    "hampered",  # a product could no longer be tiled freely
    "cost",
    "switched_off",
    "untried",
]


class Refusal(NamedTuple):
    rule: Rule
    op: Op | None = None  # that is in the way
    found: float = 0  # the figure that broke the rule, and the most that it allows
    limit: float = 0
    costs: Sequence[Cost] = ()  # of the two together, and then of each
    detail: str = ""  # the scheduler's own words
    is_stale: bool = False  # one of the groups has grown since


class Refusals:
    """Notes the trials that fail, and afterwards answers for the kernels that were made."""

    def __init__(self) -> None:
        self._trials: list[tuple[Sequence[Unit], Refusal]] = []
        self._latest: dict[frozenset[Unit], Refusal] = {}
        self._units: dict[Op, Unit] = {}

    def note(self, parts: Sequence[Unit], refusal: Refusal) -> None:
        self._trials.append((parts, refusal))

    def close(
        self, units: Units, outlined: dict[Op, Unit], judge: Callable[[Unit, Unit], Refusal | None]
    ) -> None:
        """`judge` applies clustering's rules to a producer and a consumer, and merges nothing."""
        self._units, self._judge = outlined, judge
        for parts, refusal in self._trials:
            grown = frozenset(units.maker[part.ops[0].result] for part in parts)
            self._latest[grown] = refusal._replace(is_stale=grown != set(parts))

    def between(self, producer: Op, consumer: Op) -> Refusal:
        """For two `fused` ops of the clustered graph."""
        parts = self._units[producer], self._units[consumer]
        noted = self._latest.get(frozenset(parts))
        # Between the parts of one region, it was `fuse_regions` that decided.
        if parts[0].region is not None and parts[0].region == parts[1].region:
            noted = None
        if noted is not None and not noted.is_stale:
            return noted
        return self._judge(*parts) or noted or Refusal("untried")
