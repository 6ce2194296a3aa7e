"""About how many instructions it takes to compute a vector, and on a CPU to load or store one."""

from mfusion_backend.ir.graph import HALF_TYPES
from mfusion_backend.ir.pointwise import POINTWISE
from mfusion_backend.schedule.algebra import Algebra
from mfusion_backend.schedule.nodes import EXACT, Axis, Index, Node, Write
from mfusion_backend.schedule.phases import Nest
from mfusion_backend.schedule.target import Target

MAX_SHUFFLED_STEP = 4  # up to this stride, shuffling whole vectors beats transposing
_SHUFFLED = range(2, MAX_SHUFFLED_STEP + 1)
_WIDE_BLOCK = 8  # a narrower block is transposed only if its length is known


def instruction_count(node: Node) -> int:
    if node.op in POINTWISE:
        return POINTWISE[node.op].cost
    if node.op == "cast":
        source = node.args[0]
        if source.dtype in HALF_TYPES:  # free in a register, where it is held as fp32
            return 2 if source.op == "load" else 0
        return 5 if node.dtype in HALF_TYPES and node.attr is not EXACT else 1
    return {"const": 0, "bitcast": 0, "after": 0, "quotient": 100, "checked": 4}.get(node.op, 1)


class Prices:
    def __init__(self, nest: Nest, algebra: Algebra, target: Target) -> None:
        self._nest = nest
        self._algebra = algebra
        self._target = target

    def of_load(self, load: Node, vector: Axis) -> float:
        across = None if load.args else self.axis_across(load.address, vector)
        step = load.address.step(vector)
        if load.address.is_affine_in(vector) and step in _SHUFFLED:
            return int(1 + step)
        return self._price(load.address, vector, across)

    def of_store(self, write: Write, vector: Axis) -> float:
        index, step = write.index, write.index.step(vector)
        across = self.axis_across(index, vector, is_store=True)
        is_interleaved = across is None or across.extent == step  # with its neighbours
        if index.is_affine_in(vector) and step in _SHUFFLED and is_interleaved:
            return int(1 + step)
        return self._price(index, vector, across if write.value.axes >= index.axes() else None)

    def _price(self, index: Index, vector: Axis, across: Axis | None) -> float:
        """About the instructions that move one vector, transposed if it is dense `across`."""
        if not index.is_affine_in(vector):
            return 2 * self._target.lanes
        step = index.step(vector)
        if step in (0, 1):
            return int(step)
        if step == -1:
            return 2
        if across is None:
            return 2 * self._target.lanes
        width = max(self._algebra.hint(across.extent), 1)
        blocks = min(width.bit_count(), 2)  # each moves a piece of every row by itself
        return 6 if width >= _WIDE_BLOCK else 4 + 1.5 * self._target.lanes * blocks / width

    def axis_across(self, index: Index, vector: Axis, *, is_store: bool = False) -> Axis | None:
        """The axis along which an access is dense, if transposing blocks of it pays."""
        step, shuffled = index.step(vector), 1 if is_store else MAX_SHUFFLED_STEP
        if index.nodes() or (isinstance(step, int) and -1 <= step <= shuffled):
            return None
        dense = next((axis for axis, step in index.axis_terms() if step == 1), None)
        if dense is None or dense not in self._nest.order:  # packing takes one point of some axes
            return None
        short, long = sorted((dense.extent, vector.extent), key=self._algebra.hint)
        is_thin = isinstance(short, int) and self._algebra.hint(long) >= self._target.lanes
        if self._algebra.hint(short) < _WIDE_BLOCK and not is_thin:
            return None
        return dense if self.fits(index.axes(), 4 * self._target.lanes) else None

    def fits(self, axes: frozenset[Axis], bytes_per_point: int) -> bool:
        inner = self._algebra.points(axes - frozenset(self._nest.outer))
        return inner * bytes_per_point <= self._target.on_chip_bytes
