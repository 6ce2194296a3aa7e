"""No kernel spans the wait for a collective. Work that the program does before the wait overlaps
with the communication, and would stop doing so if it moved into a later kernel."""

from collections.abc import Iterator

from mfusion_backend.ir.graph import Graph, Op, Value


def is_collective(op: Op) -> bool:
    """Waits count too."""
    return op.name == "call" and "c10d" in getattr(op.attrs["target"], "namespace", "")


def is_wait(op: Op) -> bool:
    return is_collective(op) and "::wait_tensor" in op.attrs["target"].name()


def crossing_waits(graph: Graph) -> Iterator[Value]:
    """The computed values that are read after a later wait."""
    waits, waits_before = 0, {}
    for op in graph.ops:
        waits += is_wait(op)
        waits_before[op] = waits
        yield from (x for x in op.operands if x.is_computed and x.op and waits_before[x.op] < waits)
