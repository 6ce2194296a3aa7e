"""Makes a kernel that updates an input fail before it has changed anything, as eager's ops do."""

from dataclasses import replace

from mfusion_backend.schedule.kernel import Kernel, Section, Stage
from mfusion_backend.schedule.nodes import Node


def with_dry_run(kernel: Kernel) -> Kernel:
    """Runs the phases that can fail once more beforehand, with no stores to the outputs."""
    last = max(
        (
            number
            for number, phase in enumerate(kernel.phases)
            if any(_checks(stage) for section in phase for stage in section.stages)
        ),
        default=-1,
    )
    rehearsed = (tuple(filter(_matters, map(_dry, phase))) for phase in kernel.phases[: last + 1])
    return replace(kernel, phases=(*filter(None, rehearsed), *kernel.phases))


def _checks(stage: Stage) -> tuple[Node, ...]:
    """All but those of a scatter's own indices: eager, too, writes up to the first bad one."""
    own = {node for store in stage.stores for node in store.index.nodes()}
    return tuple(x for x in stage.nodes if x.op in ("checked", "require") and x not in own)


def _dry(section: Section) -> Section:
    stages = (
        replace(
            stage,
            stores=tuple(store for store in stage.stores if store.buffer.space != "output"),
            checks=_checks(stage),
        )
        for stage in section.stages
    )
    return replace(section, stages=tuple(x for x in stages if x.statements or x.checks))


def _matters(section: Section) -> bool:
    return any(
        stage.checks or any(s.buffer.space == "workspace" for s in stage.statements)
        for stage in section.stages
    )
