"""What happens when the compiler itself fails: the ops at fault run in PyTorch, with one warning.

A stage that works on one group names its ops (`errors.blaming`). Their FX nodes are set aside, and
the graph is compiled again. Nodes are found by op, source line and region, so one more attempt
serves all equal layers. After a failure that names no ops, the whole graph runs in PyTorch.
"""

import warnings
from collections.abc import Callable, Sequence

from torch import fx

from mfusion_backend.errors import (
    SET_ASIDE,
    FusionError,
    GeneratorWarning,
    GroupFailure,
    blaming,
    is_internal,
)
from mfusion_backend.frontend import regions
from mfusion_backend.frontend.origins import origin_of
from mfusion_backend.ir.builder import Builder
from mfusion_backend.ir.graph import Graph, ObjectType, Operand, Origin, Value
from mfusion_backend.schedule.inline import Unschedulable
from mfusion_backend.schedule.plan import Code
from mfusion_backend.schedule.planner import Job, origins_in
from mfusion_backend.schedule.scheduler import Scheduled, Scheduler
from mfusion_backend.toolchains import Built

MAX_ATTEMPTS = 8
_PREFIX = "mfusion could not compile"  # what users' warning filters match
_WHOLE_GRAPH = "the whole graph"
_NAMED_OPS = 6
_QUOTED_CHARACTERS = 1000  # of an error, which may hold a compiler's whole log


def recovering[T](
    module: fx.GraphModule, attempt: Callable[[], T], give_up: Callable[[str], T]
) -> T:
    """`attempt` compiles `module`; `give_up` takes a reason, and leaves all of it to PyTorch."""
    culprits: list[Origin] = []
    cause: BaseException | None = None
    for _ in range(MAX_ATTEMPTS):
        try:
            result = attempt()
        except Exception as error:
            if not is_internal(error):
                raise
            origins = error.origins if isinstance(error, GroupFailure) else []
            cause = _cause(error)
            _refuse_strict_regions(origins, cause)
            if not (found := _set_aside(module, origins, _reason(cause))):
                break
            culprits += found
        else:
            if cause is not None:
                _warn(_describe(culprits), cause)
            return result
    assert cause is not None
    _refuse_strict_regions(list(map(origin_of, module.graph.nodes)), cause)
    _warn(_WHOLE_GRAPH, cause)
    return give_up(_reason(cause))


def leave_to_inductor(origins: Sequence[Origin], error: Exception) -> None:
    _refuse_strict_regions(origins, _cause(error))
    _warn(_describe(origins), _cause(error))


def _cause(error: Exception) -> BaseException:
    return (error.__cause__ if isinstance(error, GroupFailure) else None) or error


def as_one_call(module: fx.GraphModule, reason: str) -> Graph:
    inputs = [Value(ObjectType()) for _ in module.graph.find_nodes(op="placeholder")]
    returned = module.graph.output_node().args[0]
    unpack = isinstance(returned, list | tuple)
    types = (ObjectType(),) * (len(returned) if isinstance(returned, list | tuple) else 1)
    builder = Builder()
    builder.origin = Origin(_WHOLE_GRAPH)
    attrs = {"args": tuple(map(Operand, range(len(inputs)))), "kwargs": {}, "types": types}
    call = builder.op(
        "call", *inputs, target=module, **attrs, unpack=unpack, reason=reason, effects=True
    )
    return Graph(inputs, builder.ops, list(call.results))


class BlamingScheduler(Scheduler):
    def __call__(self, group: Graph) -> Scheduled:
        with blaming(origins_in(group)):
            try:
                return super().__call__(group)
            except Unschedulable as error:
                refusal = error  # an answer, which fusion's trials expect
        raise refusal


def build_jobs(
    build: Callable[[Sequence[Job]], list[Built]], launches: Sequence[tuple[Graph, Job]]
) -> dict[Job, Built]:
    """Builds all at once. If that fails, builds each alone, to blame all groups that fail."""

    def build_and_link(jobs: Sequence[Job]) -> dict[Job, Built]:
        return dict(zip(jobs, map(_with_symbols_linked, build(jobs)), strict=True))

    jobs = list(dict.fromkeys(job for _, job in launches))
    built: dict[Job, Built] = {}
    errors: list[Exception] = []
    for batch in (jobs, *([job] for job in jobs if len(jobs) > 1)):
        try:
            built |= build_and_link(batch)
        except Exception as error:
            if not is_internal(error):
                raise
            errors.append(error)
        if len(built) == len(jobs):
            return built
    failed = (group for group, job in launches if job not in built)
    raise GroupFailure(origin for group in failed for origin in origins_in(group)) from errors[-1]


def _with_symbols_linked(built: Built) -> Built:
    """A CPU kernel is linked on first use, which is when a missing function shows."""
    for phase in built.runnable.phases if isinstance(built.runnable, Code) else ():
        for routine in phase:
            built.library.address(routine.symbol)
    return built


def _set_aside(module: fx.GraphModule, origins: Sequence[Origin], reason: str) -> list[Origin]:
    """Returns the origin of each node that it marks. Views need no kernel, and stay."""
    blamed, found = set(origins), []
    broken_regions = {origin.region for origin in origins} - {None}
    for node in module.graph.nodes:
        origin = origin_of(node)
        is_work = node.op == "call_function" and not getattr(node.target, "is_view", False)
        if is_work and origin in blamed and SET_ASIDE not in node.meta:
            node.meta[SET_ASIDE] = reason
            found.append(origin)
        if origin.region in broken_regions:  # or its split would be a second warning
            regions.leave_region(node)
    return found


def _refuse_strict_regions(origins: Sequence[Origin], cause: BaseException) -> None:
    for origin in origins:
        if (region := origin.region) and region.strict and not region.backward:
            raise FusionError(
                f'region "{region.name}" cannot be one kernel\n'
                f"  {_PREFIX} {_describe([origin])}\n  {_quote(cause)}"
            ) from cause


def _describe(origins: Sequence[Origin]) -> str:
    names = list(dict.fromkeys(origin.aten for origin in origins))
    listed = ", ".join(names[:_NAMED_OPS]) + (" and more" if len(names) > _NAMED_OPS else "")
    location = next(filter(None, (origin.location for origin in origins)), None)
    return f"{listed} at {location}" if location else listed


def _quote(cause: BaseException) -> str:
    return f"{type(cause).__name__}: {str(cause)[:_QUOTED_CHARACTERS]}"


def _reason(cause: BaseException) -> str:
    return f"mfusion failed on it ({_quote(cause).splitlines()[0]})"


def _warn(subject: str, cause: BaseException) -> None:
    warning = GeneratorWarning(
        f"{_PREFIX} {subject}, so PyTorch runs it: results are right, but may come slower.\n"
        f"  {_quote(cause)}\n"
        "This is a bug. To report it, run again with MFUSION_SAVE_IR=1 and "
        f'PYTHONWARNINGS="error:{_PREFIX}", and send mfusion\'s maintainers the traceback, '
        "the new files in graphs/ and the output of `python -m torch.utils.collect_env`."
    )
    warning.__cause__ = cause  # for the traceback, where a filter raises the warning
    warnings.warn(warning, stacklevel=1)
