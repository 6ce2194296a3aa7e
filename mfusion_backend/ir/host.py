"""Which values the host can compute without reading a device's memory."""

from mfusion_backend.ir.graph import Op, TensorType, Value
from mfusion_backend.ir.primitives import ELEMENTWISE

_SCALAR_OPS = ELEMENTWISE | {"scalar", "index", "reshape"}


def is_on_host(x: Value) -> bool:
    return isinstance(x.type, TensorType) and x.type.on_host


class HostValues:
    """Host scalars, sizes, constants, and rank-0 results of those. Add the ops in their order."""

    def __init__(self) -> None:
        self._computed: set[Value] = set()

    def __contains__(self, x: Value) -> bool:
        return x in self._computed or is_on_host(x)

    def add(self, op: Op) -> bool:
        """Whether the host can compute `op`."""
        if op.name in _SCALAR_OPS and not op.result.rank and all(x in self for x in op.operands):
            self._computed.add(op.result)
            return True
        return False
