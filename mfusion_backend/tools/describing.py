"""Turns a compiled graph into the entries of a report."""

import functools
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import fx

from mfusion_backend.backend import Compiled
from mfusion_backend.frontend.origins import origin_of
from mfusion_backend.ir import sizes
from mfusion_backend.ir.graph import Graph, Op, Origin, TensorType, Value
from mfusion_backend.ir.kinds import kind_of
from mfusion_backend.ir.text import print_type
from mfusion_backend.passes.canonicalize import canonicalize
from mfusion_backend.passes.cleanup import merge_duplicates, remove_dead
from mfusion_backend.passes.fold import fold_constants
from mfusion_backend.passes.waits import is_collective
from mfusion_backend.patterns.matching import Match, find_patterns
from mfusion_backend.probes import work_in
from mfusion_backend.schedule.cost import kernel_cost
from mfusion_backend.schedule.kernel import Kernel
from mfusion_backend.schedule.plan import AscendCode, Code, UserKernel
from mfusion_backend.schedule.scheduler import is_on_host
from mfusion_backend.schedule.target import Target
from mfusion_backend.schedule.text import print_kernel
from mfusion_backend.toolchains import Built
from mfusion_backend.tools.reasons import reasons_in
from mfusion_backend.tools.report import Fallback, KernelReport, Report, Step, StepKind, Unfused
from mfusion_backend.tools.savings import eager_cost, is_launch
from mfusion_backend.torch_internals import OpOverload


@dataclass(frozen=True)
class Described:
    """An op of a compiled graph that runs as a step."""

    op: Op
    kind: StepKind
    name: str
    origins: list[Origin]
    kernels: list[KernelReport] = field(default_factory=list)


def add_launches(
    report: Report, compiled: Compiled, seconds: Mapping[int, float]
) -> list[Described]:
    """`seconds` is by the id of a group or of a user's kernel."""
    steps = list(_describe(compiled, seconds))
    for step in steps:
        report.kernels += step.kernels
        if step.kind == "fallback":
            report.fallbacks.append(
                Fallback(step.name, step.op.attrs["reason"], _location(step.op))
            )
        elif step.kind == "library call":
            report.library_calls.append(step.name)
    report.plugins += compiled.plugins
    return steps


def add_steps(
    report: Report,
    compiled: Compiled,
    described: list[Described],
    graph_number: int,
    *,
    auto_fuse: bool,
) -> None:
    """Adds the graph's steps, the reasons between them, and what it costs in eager."""
    in_eager = eager_cost(compiled.module, is_backward=compiled.role == "backward")
    report.eager_launches += in_eager[0]
    report.eager_bytes += in_eager[1]
    steps: dict[Op, Step] = {}
    for x in described:
        is_whole = x.op.attrs.get("target") is compiled.module
        launches, moved = in_eager if is_whole else _cost(x, compiled.graph)
        report.launches += launches
        steps[x.op] = Step(
            len(report.steps) + len(steps),
            graph_number,
            x.kind,
            x.name,
            ops=[origin.aten for origin in x.origins],
            lines=list(dict.fromkeys(filter(None, (origin.location for origin in x.origins)))),
            region=_region(x.origins),
            inputs=list(map(_type, x.op.operands)),
            outputs=list(map(_type, x.op.results)),
            least_bytes=moved,
            kernels=x.kernels,
        )
    report.steps += steps.values()
    between = reasons_in(compiled, auto_fuse=auto_fuse)
    for op, step in steps.items():
        for producer in dict.fromkeys(x for x in map(_maker, op.operands) if x in steps):
            report.unfused.append(Unfused(steps[producer], step, *between(producer, op)))


def _cost(step: Described, graph: Graph) -> tuple[int, int]:
    """Its launches and its bytes, counted as eager's are."""
    op, moved = step.op, _bytes(step.op, graph)
    if step.kernels:  # it may read only part of a tensor
        return len(step.kernels), min(moved, sum(kernel.bytes_moved for kernel in step.kernels))
    target = op.attrs.get("target")
    gives_tensor = any(isinstance(x.type, TensorType) for x in op.results)
    is_work = is_launch(target) or (gives_tensor and not isinstance(target, OpOverload))
    return (1, moved) if is_work else (0, 0)


def _describe(compiled: Compiled, seconds: Mapping[int, float]) -> Iterator[Described]:
    canonical = merge_duplicates(canonicalize(fold_constants(remove_dead(compiled.imported))))
    matches, launches = find_patterns(canonical), deque(compiled.launches)
    bodies = {id(op.attrs["body"].ops) for op in compiled.graph.ops if op.name == "fused"}

    def is_copied_in(update: Op) -> bool:
        """Then it has a launch of its own. Otherwise a kernel has done it in place."""
        ops = launches[0][0].ops if launches else None
        return ops is not None and id(ops) not in bodies and ops[0].origin is update.origin

    for op in compiled.graph.ops:
        if op.name == "fused" or (op.name == "update" and is_copied_in(op)):
            group, built, target = launches.popleft()
            if is_on_host(group):
                yield Described(op, "host kernel", built.code.name, work_in(group))
                continue
            kernels = list(_launches(group, built, target, _patterns(group, matches)))
            kernels[:1] = [replace(x, seconds=seconds.get(id(group))) for x in kernels[:1]]
            yield Described(op, "kernel", built.code.name, work_in(group), kernels)
        elif op.name == "call" and isinstance(own := op.attrs["target"], UserKernel):
            yield _describe_user_kernel(op, own, _bytes(op, compiled.graph), seconds.get(id(own)))
        elif op.name == "call":
            kind: StepKind = "fallback" if _is_fallback(op) else "library call"
            yield Described(op, kind, op.origin.aten, [op.origin])


def _describe_user_kernel(op: Op, own: UserKernel, moved: int, seconds: float | None) -> Described:
    assert isinstance(own.reference, fx.GraphModule)
    nodes = (x for x in own.reference.graph.nodes if isinstance(x.target, OpOverload))
    origins, code = list(map(origin_of, nodes)), own.code
    source = code.source if isinstance(code, AscendCode) else code.programs[0].source
    ops = [origin.aten for origin in origins]
    kernel = KernelReport(code.name, ops, source, _region(origins), moved, "plugin", 1.0, "")
    return Described(op, "kernel", code.name, origins, [replace(kernel, seconds=seconds)])


def _maker(x: Value) -> Any:
    while x.op is not None and x.op.name == "view":
        x = x.op.operands[0]
    return x.op


def _is_fallback(op: Op) -> bool:
    return op.is_fallback and not is_collective(op)


def _region(origins: Sequence[Origin]) -> str | None:
    return next((origin.region.name for origin in origins if origin.region), None)


def _type(x: Value) -> str:
    return print_type(replace(x.type, strides=None) if isinstance(x.type, TensorType) else x.type)


def _bytes(op: Op, graph: Graph) -> int:
    """Of its operands and its results."""
    hints = defaultdict(int, graph.hints)  # a size that depends on data has none
    total = 0
    for x in (*op.operands, *op.results):
        if isinstance(x.type, TensorType):
            counts = sizes.product(x.shape), sizes.span(x.shape, x.strides)
            total += max(min(sizes.evaluate(n, hints) for n in counts), 0) * x.dtype.itemsize
    return total


def _patterns(group: Graph, matches: list[Match]) -> list[str]:
    """Those whose result and matrix products the group computes. Passes keep an op's origin."""

    def mark(op: Op) -> tuple[int, bool]:
        return id(op.origin), op.name == "contract"

    marks = set(map(mark, group.ops))
    return [
        match.name
        for match in matches
        if mark(match.root) in marks
        and all(mark(op) in marks for op in match.fit.ops if op.name == "contract")
    ]


def _launches(
    group: Graph, built: Built, target: Target, patterns: list[str]
) -> Iterator[KernelReport]:
    origins = work_in(group)
    kernel, code = built.kernel, built.code
    describe = functools.partial(
        KernelReport,
        ops=[origin.aten for origin in origins],
        patterns=patterns,
        region=_region(origins),
        kind=str(kind_of(group.ops, group.outputs)),
    )

    def schedule(kernel: Kernel) -> dict[str, Any]:
        cost = kernel_cost(kernel, target, group.hints)
        return {
            "bytes_moved": cost.bytes_moved,
            "balance": cost.balance,
            "tile_program": print_kernel(kernel),
        }

    if isinstance(code, Code):
        yield describe(name=code.name, source=code.source, **schedule(kernel))
        return
    if isinstance(code, AscendCode):
        launches = [kernel.phases] if kernel.uses_cubes else [(x,) for x in kernel.phases]
        for phases, name in zip(launches, code.phases, strict=True):
            alone = replace(kernel, phases=phases)
            yield describe(name=name, source=code.source, key=code.key, **schedule(alone))
        return
    verdicts = built.verdicts or [None] * len(code.programs)
    for phase, program, verdict in zip(kernel.phases, code.programs, verdicts, strict=True):
        yield describe(
            name=program.name,
            source=program.source,
            signature=program.signature,
            constants=program.constants,
            options=program.options,
            grid=sizes.evaluate(program.grid, group.hints),
            verdict=verdict,
            **schedule(replace(kernel, phases=(phase,))),
        )


def _location(op: Op) -> str:
    return str(op.origin.location or "an unknown line")
