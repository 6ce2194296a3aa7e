"""Finishes arithmetic on host scalars on the host, so that kernels take just its results by value.

Eager does such arithmetic on the CPU too. It is often in fp64, which a device may lack.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch

from mfusion_backend.ir.builder import Builder
from mfusion_backend.ir.graph import Graph, Op, Value
from mfusion_backend.ir.host import HostValues, is_on_host
from mfusion_backend.passes.rewriting import rewrite_with_originals


def split_host_scalars(graph: Graph) -> Graph:
    """Afterwards no computed value, scalar constants aside, is shared by the host and the device.

    The host's ops belong to no region, and each has one reader, so that no later pass has a reason
    to store one in the device's memory.
    """
    host_ops = _host_ops(graph)
    readers = Counter(x for op in graph.ops for x in op.operands)
    read_by_device = {x for op in graph.ops if op not in host_ops for x in op.operands}

    def move(builder: Builder, op: Op, original: Op) -> Sequence[Value] | None:
        if original not in host_ops:
            return None
        builder.origin = replace(op.origin, region=None)
        result = builder(op.name, *op.operands, **op.attrs)
        crosses = original.result in read_by_device
        if result.is_computed and (crosses or readers[original.result] > 1):
            result = builder("materialize", result, strides=(), barrier=crosses, on_host=True)
        return [result]

    return rewrite_with_originals(graph, move) if host_ops else graph


def _host_ops(graph: Graph) -> set[Op]:
    """Scalar ops that depend on a host scalar or on fp64, host stores, and all that those need."""
    computable = HostValues()
    found: set[Op] = set()
    for op in graph.ops:
        if computable.add(op) and op.operands:
            values = (*op.operands, op.result)
            if any(is_on_host(x) or x.dtype == torch.float64 or x.op in found for x in values):
                found.add(op)
        elif op.name == "materialize" and is_on_host(op.result):
            found.add(op)
    for op in reversed(graph.ops):
        if op in found:
            found.update(x.op for x in op.operands if x.is_computed and x.op and x.op.operands)
    return found
