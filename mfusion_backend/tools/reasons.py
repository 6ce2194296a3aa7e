"""Says in the user's terms why two neighbours did not fuse. `docs/explain.md` lists the causes."""

import os
from collections.abc import Callable
from typing import Literal

from mfusion_backend.backend import Compiled
from mfusion_backend.frontend import calls
from mfusion_backend.frontend.origins import origin_of
from mfusion_backend.ir.graph import Op
from mfusion_backend.passes.refusals import Refusal
from mfusion_backend.passes.waits import is_collective, is_wait
from mfusion_backend.schedule.plan import UserKernel
from mfusion_backend.tools.figures import in_bytes, in_seconds

Cause = Literal[
    "cost",
    "barrier",
    "path",
    "limit",
    "regions",
    "wait",
    "schedule",
    "update",
    "host",
    "auto_fuse",
    "library call",
    "fallback",
    "plugin",
    "order",
]
Reason = tuple[Cause, str]

_LIMITS = {
    "most_ops": "one kernel would have {found:,} primitives, and the limit is {limit:,}",
    "most_loops": "one kernel would chain {found} reductions, and the limit is {limit}",
    "most_nodes": "one kernel's code would have {found:,} operations, and the limit is {limit:,}",
    "nesting": "one kernel would nest more cats or reshapes than the limit",
    "expansion": "one kernel would pass the limit of {limit:,} operations once its ops are inlined",
    "distance": "they are {found:,} steps apart, and fusion looks at most {limit:,} steps back",
}
_PLAIN: dict[str, Reason] = {
    "host": ("host", "one computes a scalar on the host, and the other runs on the device"),
    "packed": ("update", "an optimizer's updates share a kernel that takes nothing else"),
    "factor": (
        "schedule",
        "the first computes a factor of the second's matrix product, and each tile of the product "
        "would compute it again",
    ),
    "hampered": (
        "schedule",
        "in one kernel, the matrix product could not be cut into the tiles that make it fast",
    ),
    "switched_off": ("auto_fuse", "auto_fuse=False fuses only within a region"),
    "untried": ("order", "fusion had finished with both before they became neighbours"),
}


def reasons_in(compiled: Compiled, *, auto_fuse: bool) -> Callable[[Op, Op], Reason]:
    """The result takes a producer and its consumer among the ops of `compiled.graph`."""
    nodes = (node for node in compiled.module.graph.nodes if calls.WHY_CALLED in node.meta)
    why_called = {origin_of(node): node.meta[calls.WHY_CALLED] for node in nodes}

    def of_call(op: Op) -> Reason:
        name = op.origin.aten
        if isinstance(own := op.attrs["target"], UserKernel):
            return "plugin", f"{own.code.name} is a plugin's kernel, which is launched as it is"
        if is_wait(op):
            return "wait", f"{_named(op)} waits for a collective, and no kernel spans a wait"
        if is_collective(op):
            return "library call", f"{name} is a collective, which PyTorch runs"
        if op.is_fallback:
            return "fallback", f"{name} runs in PyTorch, as {op.attrs['reason']}"
        is_draw = calls.is_random(op.attrs["target"]) or op.origin not in why_called
        if is_draw and op.attrs.get("effects"):
            why = "its random numbers must be eager's"
        elif not auto_fuse and op.origin.region is None:
            why = "auto_fuse=False compiles regions alone"
        else:
            why = why_called.get(op.origin) or "it would gain too little from fusion"
        return "library call", f"{name} is a call to PyTorch's library, as {why}"

    def between(producer: Op, consumer: Op) -> Reason:
        if called := [op for op in (consumer, producer) if op.name == "call"]:
            return of_call(max(called, key=lambda op: (is_wait(op), op.is_fallback)))
        if consumer.name == "update":
            return "update", "the input's new value cannot be written in place, so it is copied in"
        assert compiled.refusals is not None
        refusal = compiled.refusals.between(producer, consumer)
        cause, words = _in_words(refusal, producer, consumer)
        return cause, f"{words} (judged before one of them grew)" if refusal.is_stale else words

    return between


def _in_words(refusal: Refusal, producer: Op, consumer: Op) -> Reason:
    rule, op = refusal.rule, refusal.op
    if rule in _PLAIN:
        return _PLAIN[rule]
    if rule in _LIMITS:
        return "limit", _LIMITS[rule].format(found=int(refusal.found), limit=int(refusal.limit))
    if rule == "regions":
        first, second = (x.origin.region and x.origin.region.name for x in (producer, consumer))
        return "regions", f'they are in two regions, "{first}" and "{second}", which stay apart'
    if rule == "cost":
        together, *apart = refusal.costs
        nanoseconds = sum(cost.nanoseconds for cost in apart)
        return "cost", (
            f"the cost model expects one kernel to take {together.nanoseconds / nanoseconds:.2f} "
            f"times as long as the two: {in_seconds(together.nanoseconds / 1e9)} against "
            f"{in_seconds(nanoseconds / 1e9)}, moving {in_bytes(together.bytes_moved)} against "
            f"{in_bytes(sum(cost.bytes_moved for cost in apart))}"
        )
    assert op is not None
    return ("schedule", f"{_named(op)} {refusal.detail}") if refusal.detail else _of_obstacle(op)


def _of_obstacle(op: Op) -> Reason:
    if op.attrs.get("barrier"):
        return "barrier", f"fuse.barrier follows {_named(op)}"
    if is_wait(op):
        return "wait", f"{_named(op)} lies between them, and no kernel spans a collective's wait"
    if op.name == "update":
        return "update", f"{_named(op)} updates an input between them"
    return "path", (
        f"the second also needs {_named(op)}, which is outside both and must run after the first"
    )


def _named(op: Op) -> str:
    place = op.origin.location
    where = f" at {os.path.basename(place.file)}:{place.line}" if place else ""
    return op.origin.aten + where
