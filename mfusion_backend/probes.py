"""Lets Python see the real tensors of each launch, for timing and for the accuracy mode.

A probe becomes a call before the launch and one after it. Neither prolongs a tensor's life, so the
kernel runs in the memory that it has without them.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mfusion_backend.ir.graph import Graph, ObjectType, Origin
from mfusion_backend.ir.sizes import Bindings
from mfusion_backend.ir.symbols import symbolic_sizes
from mfusion_backend.schedule.plan import AnyCode, Call, Launch, Plan, Slot, UserKernel
from mfusion_backend.toolchains import Built

Link = Callable[[Plan], Callable[..., Any]]


@dataclass(frozen=True, eq=False)
class Site:
    """One launch of a plan."""

    launch: Launch
    work: Graph | UserKernel  # the group that it computes, unless the kernel is the user's
    generated: AnyCode  # the launch's own code may be a stand-in
    device: torch.device
    role: str  # of the graph
    number: int  # among the graph's kernels, from 1
    link: Link  # for another plan that launches this kernel


# It is given a launch's inputs, and after them the arguments of its `reference` if it has one. It
# may return a function that is then given the outputs. Tensors are lent for the call only.
Probe = Callable[[Site, Bindings, Sequence[Any]], Callable[[Sequence[Tensor]], None] | None]


def attach(
    plan: Plan,
    probes: Sequence[Probe],
    role: str,
    launches: Sequence[tuple[Graph, Built]],
    device: torch.device,
    link: Link,
) -> None:
    """`launches` has the group and the kernel of each of the plan's generated launches."""
    if not probes:
        return
    generated = ((group, built.code) for group, built in launches)
    numbers = itertools.count(1)
    steps: list[Launch | Call] = []
    for step in plan.steps:
        if isinstance(step, Call):
            steps.append(step)
            continue
        own = step.reference and step.reference.target
        work, code = (own, own.code) if isinstance(own, UserKernel) else next(generated)
        steps += _probed(Site(step, work, code, device, role, next(numbers), link), probes)
    plan.steps = steps


def work_in(group: Graph) -> list[Origin]:
    """One for each ATen op of the group, in order."""
    working = (op for op in group.ops if op.operands or op.name == "iota")
    return list({id(op.origin): op.origin for op in working}.values())


def _probed(site: Site, probes: Sequence[Probe]) -> Iterator[Launch | Call]:
    launch, pending = site.launch, Slot(ObjectType())
    arguments = (*launch.inputs, *(launch.reference.args if launch.reference else ()))
    ops = site.work.ops if isinstance(site.work, Graph) else []
    types = [x.type for x in (*launch.inputs, *launch.outputs, *(op.result for op in ops))]
    used = symbolic_sizes([types, arguments, [dict(op.attrs) for op in ops]])
    symbols = tuple(sorted({symbol for size in used for symbol in size.free_symbols}, key=str))

    def before(sizes: Sequence[int], values: Sequence[Any]) -> list[Any]:
        bindings = dict(zip(symbols, sizes, strict=True))
        return [probe(site, bindings, values) for probe in probes]

    def after(continuations: list[Any], outputs: Sequence[Tensor]) -> None:
        for continuation in filter(None, continuations):
            continuation(outputs)

    yield Call(before, (symbols, arguments), {}, (pending,), is_library=True)
    yield launch
    yield Call(after, (pending, launch.outputs), {}, (), is_library=True)
