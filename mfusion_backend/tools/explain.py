"""`explain`: compiles a function, and reports what became of its ops."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import fx

from mfusion_backend.backend import Compiled, Compiler
from mfusion_backend.errors import OptionError, UserError
from mfusion_backend.frontend.windows import updates_windows_with_gaps
from mfusion_backend.options import Options
from mfusion_backend.probes import Probe
from mfusion_backend.tools.describing import add_launches, add_steps
from mfusion_backend.tools.gradients import with_backward
from mfusion_backend.tools.graph_breaks import record_graph_breaks
from mfusion_backend.tools.report import Fallback, Report
from mfusion_backend.tools.timing import Timer
from mfusion_backend.torch_internals import TracingContext, compile_apart, functorch_config
from mfusion_backend.typed.function import TypedFunction


@dataclass(frozen=True)
class _ExplainOptions(Options):
    time_kernels: Literal[False, True] = False


def explain(
    function: Callable[..., Any],
    /,
    *args: Any,
    options: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> Report:
    """Compiles `function` for these arguments, calls it once, and reports what became of its ops.

    `options` are those of `torch.compile`, and `time_kernels`. With `meta` tensors and a named
    `kernel_generator`, nothing is computed.
    """
    if isinstance(function, TypedFunction):
        if not hasattr(function, "function"):
            raise UserError("a loaded artifact has no graph to explain; pass the original function")
        function = function.function
    study = _Study(_ExplainOptions.parse(options))
    with study.hooks, record_graph_breaks(study.report):
        compile_apart(function, study)(*args, **kwargs)
    study.report.name = getattr(function, "__name__", type(function).__name__)
    return study.finish()


class Recorder:
    """The backend, with a report of the launches of all that it compiles."""

    def __init__(self, options: Options, probes: Sequence[Probe] = (), **settings: bool) -> None:
        """`settings` are keywords of `Compiler`."""
        self.report = Report()
        self._options = options
        self._pending: list[Compiled] | None = None  # a list while Dynamo's graph is compiled
        self.compiler = Compiler(options, self._observe, probes, **settings)

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        entry, graphs = self._compile(module, inputs)
        for compiled in graphs:
            add_launches(self.report, compiled, {})
        return entry

    def _observe(self, compiled: Compiled) -> None:
        if self._pending is None:  # a backward graph, on its first run
            add_launches(self.report, compiled, {})
        else:
            self._pending.append(compiled)

    def _compile(
        self, module: fx.GraphModule, inputs: Sequence[Any]
    ) -> tuple[Callable[..., Any], list[Compiled]]:
        graphs: list[Compiled] = []
        self._pending = graphs
        try:
            if any(map(_is_meta, inputs)):
                self._check_for_meta()
                self.compiler.survey(*off_meta(module, inputs))
                return module.forward, graphs
            entry = self.compiler(module, inputs)
        finally:
            self._pending = None
        if entry != module.forward:
            return entry, graphs
        reason = "an input that it updates overlaps another input"  # so nothing compiled will run
        if updates_windows_with_gaps(module):
            reason = "it updates the windows of an unfold that leaves gaps"
        self.report.fallbacks.append(Fallback("the whole graph", reason, "its inputs"))
        return entry, []

    def _check_for_meta(self) -> None:
        if self._options.kernel_generator == "auto":
            raise OptionError("meta tensors have no device to go by; name a kernel_generator")
        for name in ("time_kernels", "check_accuracy"):
            if getattr(self._options, name, False):
                raise OptionError(f"{name}=True runs the kernels; give real tensors, not meta ones")


class _Study(Recorder):
    """The backend of one `explain`. It reports after the call, when the times are known."""

    def __init__(self, options: _ExplainOptions) -> None:
        self._timer = Timer()
        super().__init__(options, [self._timer] if options.time_kernels else [], asks_vendor=True)
        self._runs_backward = options.time_kernels or options.check_accuracy
        self._called: dict[int, Compiled] = {}  # by id: what the function itself runs
        self._backward: list[Compiled] = []
        self.hooks = ExitStack()

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        with functorch_config.patch(force_non_lazy_backward_lowering=True):
            entry, graphs = self._compile(module, inputs)
        self._called |= {id(x): x for x in graphs if x.role != "backward"}
        backward = next((x for x in graphs if x.role == "backward"), None)
        if backward is None:
            return entry
        self._backward.insert(0, backward)
        if any(map(_is_meta, inputs)):
            return entry
        entry = with_backward(entry, module) if self._runs_backward else entry
        return functools.partial(self._run, entry, backward)

    def _run(self, entry: Callable[..., Any], backward: Compiled, *inputs: Any) -> Any:
        """Notes whether the function itself goes on to run `backward`."""

        def note_run(_: Any) -> None:
            self._called.setdefault(id(backward), backward)

        results = entry(*inputs)
        for node in filter(None, {getattr(x, "grad_fn", None) for x in results}):
            self.hooks.enter_context(node.register_prehook(note_run))
        return results

    def finish(self) -> Report:
        report = self.report
        self._describe(report, list(self._called.values()))
        if self._backward:
            report.backward = Report(name=report.name)
            self._describe(report.backward, self._backward)
        return report

    def _describe(self, report: Report, graphs: list[Compiled]) -> None:
        report.is_checked = self._options.check_accuracy
        for number, compiled in enumerate(graphs):
            described = add_launches(report, compiled, self._timer.seconds)
            add_steps(report, compiled, described, number, auto_fuse=self._options.auto_fuse)


def off_meta(module: fx.GraphModule, inputs: Sequence[Any]) -> tuple[fx.GraphModule, list[Any]]:
    """Fake CPU tensors stand in for meta ones, on which attention would be traced decomposed."""
    device = torch.device("cpu")

    def moved(item: Any) -> Any:
        if isinstance(item, torch.device) and item.type == "meta":
            return device
        if _is_meta(item):
            stand_in = torch.empty_strided(
                item.shape, item.stride(), dtype=item.dtype, device=device
            )
            return stand_in.requires_grad_(item.requires_grad)
        return item

    twin = fx.GraphModule(module, copy.deepcopy(module.graph))
    for node in twin.graph.nodes:
        node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), moved)
    twin.recompile()
    fake_mode = TracingContext.get().fake_mode
    assert fake_mode is not None
    with fake_mode:
        placeholders = module.graph.find_nodes(op="placeholder")
        return twin, [
            moved(node.meta["example_value"]) if _is_meta(x) else x  # with its symbolic sizes
            for node, x in zip(placeholders, inputs, strict=True)
        ]


def _is_meta(item: Any) -> bool:
    return isinstance(item, torch.Tensor) and item.is_meta
