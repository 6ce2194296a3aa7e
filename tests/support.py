"""Compares compiled functions with eager. A fallback would pass too, so kernels are counted."""

import ctypes
import mmap
import re
import uuid

import torch
from torch.utils._pytree import tree_leaves

from mfusion_backend import graph_cache
from mfusion_backend.options import Options
from mfusion_backend.tools.explain import Recorder
from tests import machines

EXACT = {"rtol": 0, "atol": 0}


# A part of each key of the graph cache, also in scripts and ranks that load no conftest.py.
cache_namespace = ""
graph_cache.describe_installation = lambda: cache_namespace


def renew_cache_namespace():
    global cache_namespace
    cache_namespace = uuid.uuid4().hex


def compile_with_report(function, *, dynamic=None, fullgraph=True, **options):
    """Compiles as `backend="mfusion"` does, with the caches on. Calls fill in the report."""
    parsed = Options(**machines.current.options | options)
    recorder = Recorder(parsed, uses_cache=True, asks_vendor=parsed.soc is not None)

    def compile_graph(module, inputs):
        renew_cache_namespace()  # a hit would add nothing to the report
        return recorder(module, inputs)

    compiled = torch.compile(function, backend=compile_graph, fullgraph=fullgraph, dynamic=dynamic)
    return compiled, recorder.report


def twin(x):
    """A copy with the same strides, and memory of its own."""
    if not isinstance(x, torch.Tensor):
        return x
    storage = x.untyped_storage().clone()
    copy = x.new_empty(0).detach().set_(storage, x.storage_offset(), x.shape, x.stride())
    return copy.requires_grad_(x.requires_grad)


def fenced(x, *, at_end):
    """A twin whose first or last byte touches a page that may not be read."""
    page, length = mmap.PAGESIZE, x.untyped_storage().nbytes()
    room = -(-length // page) * page
    memory = torch.frombuffer(mmap.mmap(-1, room + 2 * page), dtype=torch.uint8)
    for start in (0, page + room):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + start), page, 0) == 0
    inside = memory[page + (room - length) * at_end :][:length].view(x.dtype)
    inside.copy_(x.new_empty(0).set_(x.untyped_storage()))
    return inside.as_strided(x.shape, x.stride(), inside.storage_offset() + x.storage_offset())


def layout(x):
    return [
        stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1 and x.numel()
    ]


def assert_same(compiled, function, *args, **tolerance):
    """Results, their strides, the inputs afterwards and the random generator all agree."""
    outcomes = []
    for run in (compiled, function):
        copies = [twin(x) for x in args]
        torch.manual_seed(1)
        outcomes.append((run(*copies), copies, torch.rand(4)))
    torch.testing.assert_close(*outcomes, equal_nan=True, **tolerance)
    ours, theirs = ([x for x in tree_leaves(o[0]) if torch.is_tensor(x)] for o in outcomes)
    assert list(map(layout, ours)) == list(map(layout, theirs))


def check(function, *args, kernels=None, dynamic=None, options=None, **tolerance):
    """Returns the report. `kernels` is as for `assert_compiled`."""
    compiled, report = compile_with_report(function, dynamic=dynamic, **(options or {}))
    assert_same(compiled, function, *args, **tolerance)
    assert_compiled(report, kernels)
    if machines.current.name == "cpu" and not options:  # again, as a later process would
        torch.compiler.reset()
        cached = torch.compile(function, backend="mfusion", fullgraph=True, dynamic=dynamic)
        assert_same(cached, function, *args, **tolerance)
    return report


def generated(function, *args, kernels=1, **settings):
    """Also checks that no product went to the library."""
    report = check(function, *args, kernels=kernels, **settings or EXACT)
    assert not report.library_calls
    return report


def assert_no_fallbacks(report):
    """A chip may decline an op, for a reason that names the chip or the scatter's size."""
    for fallback in report.fallbacks:
        assert re.match("Ascend|it scatters|it shares memory between", fallback.reason), report


def assert_compiled(report, kernels=None):
    """`kernels` is the number of launches; None accepts any but zero, whatever a chip declines."""
    assert_no_fallbacks(report)
    assert not (report.fallbacks and machines.current.name == "cpu"), report
    # On a device, each further phase of a kernel is a launch with a numbered name.
    count = sum(not re.search(r"_\d+$", kernel.name) for kernel in report.kernels)
    assert count == kernels if kernels is not None else count, report


def whole_numbers(*shape, dtype=torch.float32):
    """Sums of these are exact in any order."""
    return torch.randint(-8, 9, shape).to(dtype)
