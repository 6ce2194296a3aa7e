"""Reports where Dynamo ended a graph or skipped a function, which the backend may never see."""

from collections.abc import Iterator
from contextlib import contextmanager

from mfusion_backend import torch_internals
from mfusion_backend.tools.report import Fallback, GraphBreak, Report


@contextmanager
def record_graph_breaks(report: Report) -> Iterator[None]:
    """Adds the graph breaks and skipped functions of the compiles in the block to `report`."""
    first_index = len(torch_internals.graph_break_reasons)
    earlier_compiles = {id(x): x for x in torch_internals.get_compilation_metrics()}
    yield
    # Dynamo meets a break once more in each enclosing function.
    breaks: dict[str, GraphBreak] = {}
    for cause in torch_internals.graph_break_reasons[first_index:]:
        frames = [x for x in cause.user_stack if x.filename != torch_internals.__file__]
        locations = [f"{frame.filename}:{frame.lineno}" for frame in frames[-1:]]
        found = GraphBreak(_get_first_line(cause.reason), *locations)
        breaks.setdefault(found.location, found)
    report.graph_breaks += breaks.values()
    for metrics in torch_internals.get_compilation_metrics():
        if id(metrics) not in earlier_compiles and metrics.fail_reason:
            reason = f"Dynamo leaves it in eager: {_get_first_line(metrics.fail_reason)}"
            location = f"{metrics.co_filename}:{metrics.co_firstlineno}"
            report.fallbacks.append(Fallback(f"the function {metrics.co_name}", reason, location))


def _get_first_line(text: str) -> str:
    return text.strip().partition("\n")[0]
