"""Whether a kernel may write an output over one of its inputs."""

from dataclasses import replace

from mfusion_backend.schedule.kernel import Kernel, Section, Store
from mfusion_backend.schedule.nodes import Buffer


def may_overwrite(kernel: Kernel, output: Buffer, source: Buffer) -> bool:
    """True if no element of `source` is read after `output` has been written over it.

    An output's stores never meet. So it is enough that a load has a store with the very same
    index in its own section, no earlier than itself, or else that it comes in an earlier phase.
    """
    if output.dtype.itemsize != source.dtype.itemsize:
        return False
    has_begun = False
    for phase in kernel.phases:
        stages = [stage for section in phase for stage in section.stages]
        has_begun |= any(store.buffer is output for stage in stages for store in stage.stores)
        for section in phase if has_begun else ():
            yet_to_store = set()
            for stage in reversed(section.stages):
                yet_to_store |= {
                    s.index for s in stage.stores if s.buffer is output and not s.index.nodes()
                }
                repeats = section.split and section.split.axis not in stage.axes
                repeats = section.outer_split or (repeats and not stage.is_final)
                if repeats and any(s.buffer is output for s in stage.stores):
                    return False
                loads = (n for n in stage.nodes if n.op == "load" and n.attr is source)
                runs_later = any(x.buffer in section.recomputed for x in stage.reductions)
                if any(runs_later or load.index not in yet_to_store for load in loads):
                    return False
    return True


def without_self_copies(kernel: Kernel, output: Buffer, source: Buffer) -> Kernel:
    """Drops the stores that change nothing when `output` is `source`: all but the new rows of a
    key-value cache, for example."""

    def is_self_copy(store: Store) -> bool:
        value = store.value
        is_copy = value.op == "load" and value.attr is source and not (value.args or store.combine)
        return is_copy and store.buffer is output and value.index == store.index

    def prune(section: Section) -> Section:
        stages = (
            replace(stage, stores=tuple(s for s in stage.stores if not is_self_copy(s)))
            for stage in section.stages
        )
        return replace(section, stages=tuple(stage for stage in stages if stage.statements))

    phases = (tuple(s for s in map(prune, phase) if s.stages) for phase in kernel.phases)
    return replace(kernel, phases=tuple(phase for phase in phases if phase))
