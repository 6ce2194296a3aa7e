"""The `torch.compile` backend: wires the stages of the compiler together."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import fx

from mfusion_backend._launcher import Runner
from mfusion_backend.accuracy.checker import Checker
from mfusion_backend.codegen.chips import DEFAULT_SOC, ascend_chip
from mfusion_backend.collector import collector_paused
from mfusion_backend.compatibility import require_feature
from mfusion_backend.errors import SET_ASIDE, GraphTooLarge, OptionError
from mfusion_backend.frontend.capture import Boxed, Captured, GraphCompiler, Role, capture
from mfusion_backend.frontend.entry import (
    can_skip_wrapper,
    guard_backward,
    guard_call,
    guard_captured,
)
from mfusion_backend.frontend.freezing import Folded, FrozenRunner, freeze, mark_untrackable_weights
from mfusion_backend.frontend.regions import region_of
from mfusion_backend.frontend.windows import updates_windows_with_gaps
from mfusion_backend.graph_cache import entry_for, shortcut_for
from mfusion_backend.ir.graph import Graph
from mfusion_backend.options import Options
from mfusion_backend.passes.canonicalize import canonicalize
from mfusion_backend.passes.checks import check_unread_elements
from mfusion_backend.passes.cleanup import merge_duplicates, remove_dead
from mfusion_backend.passes.cluster import cluster
from mfusion_backend.passes.dump import Dumper
from mfusion_backend.passes.fold import fold_constants
from mfusion_backend.passes.precision import keep_fp32
from mfusion_backend.passes.refusals import Refusals
from mfusion_backend.passes.rewriting import Pass
from mfusion_backend.passes.stores import insert_stores
from mfusion_backend.patterns.recompose import recompose
from mfusion_backend.plugins import loading
from mfusion_backend.plugins.applying import apply_plugins, marking_regions
from mfusion_backend.plugins.base import Outcome
from mfusion_backend.plugins.building import Machine
from mfusion_backend.probes import Probe, attach
from mfusion_backend.recovery import BlamingScheduler, as_one_call, build_jobs, recovering
from mfusion_backend.runtime import jit
from mfusion_backend.runtime.launcher import link
from mfusion_backend.runtime.triton.devices import chip_of
from mfusion_backend.runtime.triton.errors import has_triton, require_triton
from mfusion_backend.schedule.plan import AscendCode, Code, UserKernel
from mfusion_backend.schedule.planner import Job, Planner
from mfusion_backend.schedule.scheduler import Scheduler, is_on_host
from mfusion_backend.schedule.target import Target
from mfusion_backend.schedule.text import print_kernel
from mfusion_backend.toolchains import Built, Toolchain
from mfusion_backend.toolchains.cpu import CpuToolchain
from mfusion_backend.toolchains.triton import TritonToolchain
from mfusion_backend.torch_internals import unset_fake_temporarily

_ACCELERATORS = ("npu", "cuda")
_OUTCOMES = "mfusion_outcomes"  # in the `meta` of an ATen module
_MAY_HAVE_WARNED = "mfusion_may_have_warned"  # there too; the cache would lose the warning
MAX_GRAPH_NODES = 200_000
_MOST_NODES_UNCOLLECTED = 4000


def mfusion(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """What `backend="mfusion"` calls for each graph that Dynamo captures."""
    if mode is not None:
        raise OptionError(f"mode={mode!r} belongs to Inductor; mfusion takes `options` alone")
    return Compiler(Options.parse(options))(module, example_inputs)


@dataclass(frozen=True)
class Compiled:
    imported: Graph
    graph: Graph  # after fusion
    launches: list[tuple[Graph, Built, Target]]  # a group each
    role: Role
    module: fx.GraphModule  # of ATen ops
    refusals: Refusals | None = None

    @property
    def user_kernels(self) -> list[UserKernel]:
        """A launch each. They are not among `launches`."""
        targets = (op.attrs["target"] for op in self.graph.ops if op.name == "call")
        return [target for target in targets if isinstance(target, UserKernel)]

    @property
    def plugins(self) -> list[Outcome]:
        return list(self.module.meta.get(_OUTCOMES, ()))

    def may_have_warned(self) -> bool:
        """Of an op that was set aside, or of a region that is not one kernel."""
        kernels = ({op.origin.region for op in g.ops if op.operands} for g, _, _ in self.launches)
        split = [region for region, n in Counter(chain(*kernels)).items() if n > 1]
        split += (op.origin.region for op in self.graph.ops if op.name == "call")
        is_split = any(region and not region.backward for region in split)
        return is_split or any(SET_ASIDE in node.meta for node in self.module.graph.nodes)


class Compiler:
    def __init__(
        self,
        options: Options,
        observer: Callable[[Compiled], None] | None = None,
        probes: Sequence[Probe] = (),
        *,
        uses_cache: bool | None = None,
        asks_vendor: bool = False,
    ) -> None:
        """An `observer` sees each graph that is compiled, so `uses_cache` defaults to False with
        one. With `asks_vendor`, Triton kernels for CPU tensors are also compiled for the chip."""
        self._options = options
        self._observer = observer
        self._probes = list(probes)
        self._uses_cache = observer is None if uses_cache is None else uses_cache
        self._asks_vendor = asks_vendor
        if options.check_accuracy:
            self._probes.append(Checker(options))
        self._plugins = loading.load(options.plugins)
        self._host = CpuToolchain(fast=options.precision == "fast")

    def __call__(self, module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        _refuse_if_too_large(module)
        self._require_torch_features(module)
        if updates_windows_with_gaps(module):
            return module.forward
        is_modest = len(module.graph.nodes) <= _MOST_NODES_UNCOLLECTED
        with collector_paused() if is_modest else nullcontext():
            return self._compile_dynamo_graph(module, example_inputs)

    def _require_torch_features(self, module: fx.GraphModule) -> None:
        require_feature("torch.compile backend")
        if any(map(region_of, module.graph.nodes)):
            require_feature("fuse module")
        if self._options.freeze:
            require_feature("freeze option")

    def _compile_dynamo_graph(
        self, module: fx.GraphModule, inputs: Sequence[Any]
    ) -> Callable[..., Any]:
        options, is_cached = self._options, self._caches_graphs()
        shortcut = shortcut_for(module, inputs, options) if is_cached else None
        if shortcut and (known := shortcut.load()):
            return guard_call(known, module.forward)
        if options.freeze:
            mark_untrackable_weights(module, inputs)
        inference = entry = None

        def compile_graph(aten_module: fx.GraphModule, role: Role) -> Boxed:
            nonlocal inference, entry
            if role == "forward":
                require_feature("training support")
            entry = entry_for(aten_module, role, options) if is_cached else None
            runner: Any = entry and entry.load()
            if runner is None:
                runner = self.compile_graph(module, aten_module, role)
                if entry and not aten_module.meta[_MAY_HAVE_WARNED]:
                    entry.store(runner)
            inference = runner if role == "inference" else None
            boxed: Boxed = runner.boxed
            return guard_backward(boxed, aten_module) if role == "backward" else boxed

        captured = self.capture(module, inputs, compile_graph)
        if inference is None or not can_skip_wrapper(module, inputs, captured.metadata):
            return guard_captured(module, inputs, captured, is_frozen=options.freeze)
        if shortcut and entry:
            shortcut.lead_to(entry)
        return guard_call(inference, module.forward)

    def _caches_graphs(self) -> bool:
        options = self._options
        is_watched = not self._uses_cache or self._probes or Dumper.from_environment("").enabled
        is_plain = not options.freeze and options.plugins is None
        return is_plain and not is_watched and options.kernel_generator in ("auto", "cpu")

    def capture(
        self, module: fx.GraphModule, example_inputs: Sequence[Any], compile_graph: GraphCompiler
    ) -> Captured:
        options = self._options
        with marking_regions(module, self._plugins):
            return capture(
                module,
                example_inputs,
                compile_graph,
                auto_fuse=options.auto_fuse,
                is_device_preview=options.kernel_generator in ("triton", "ascendc"),
            )

    def compile_graph(
        self, traced: fx.GraphModule, aten_module: fx.GraphModule, role: Role
    ) -> Runner | FrozenRunner:
        """`traced` is the graph that `aten_module` was captured from."""
        _refuse_if_too_large(aten_module)
        toolchain = self.toolchain(main_device(aten_module))
        self._apply_plugins(aten_module, role, toolchain)
        folded = self._freeze(traced, aten_module, role, toolchain)
        if toolchain.device.type == "npu" and not self._options.auto_fuse:
            recompose(aten_module, "npu")
        compiled = self._compile(aten_module, role, toolchain)
        return compiled if folded is None else FrozenRunner(compiled, folded)

    def survey(self, module: fx.GraphModule, example_inputs: Sequence[Any]) -> None:
        """Shows the observer what a call would compile, and links no kernel."""

        def show_graph(aten_module: fx.GraphModule, role: Role) -> Boxed:
            toolchain = self.toolchain(main_device(aten_module), runs=False)
            self._apply_plugins(aten_module, role, toolchain, runs=False)
            self._freeze(module, aten_module, role, toolchain)
            return self._compile(aten_module, role, toolchain, runs=False).boxed

        self.capture(module, example_inputs, show_graph)

    def toolchain(self, device: torch.device, *, runs: bool = True) -> Toolchain:
        """Ascend C's generator is imported late, so that other users do not wait for it."""
        options = self._options
        generator, fast = options.kernel_generator, options.precision == "fast"
        if generator == "cpu" or (generator == "auto" and device.type == "cpu"):
            return self._host
        chip = ascend_chip(options.soc or DEFAULT_SOC) if device.type == "cpu" else chip_of(device)
        if generator == "ascendc":
            from mfusion_backend.toolchains.ascendc import AscendCToolchain

            return AscendCToolchain(chip, device, runs)
        if generator == "auto" and device.type == "npu":
            from mfusion_backend.toolchains.auto import npu_toolchain

            return npu_toolchain(chip, device, fast=fast)
        if device.type != "cpu":
            require_triton(chip.backend)
            return TritonToolchain(chip, device, fast)
        return TritonToolchain(chip, device, fast, self._asks_vendor and has_triton("npu"))

    def _apply_plugins(
        self, module: fx.GraphModule, role: Role, toolchain: Toolchain, *, runs: bool = True
    ) -> None:
        chip = getattr(toolchain, "chip", None)
        machine = Machine(self._options.kernel_generator, toolchain.device, chip, runs)
        module.meta[_OUTCOMES] = apply_plugins(module, self._plugins, role, machine)

    def _freeze(
        self, traced: fx.GraphModule, module: fx.GraphModule, role: Role, toolchain: Toolchain
    ) -> Folded | None:
        if not self._options.freeze or role != "inference":
            return None
        return freeze(module, traced, packs=toolchain is self._host)

    def scheduler(self, toolchain: Toolchain) -> Scheduler:
        return BlamingScheduler(toolchain.target, self._host.target)

    def stages(
        self, toolchain: Toolchain, scheduler: Scheduler, refusals: Refusals | None = None
    ) -> Sequence[tuple[str, Sequence[Pass]]]:
        precision = (keep_fp32,) if self._options.precision == "fast" else ()
        fuse = functools.partial(
            cluster, scheduler=scheduler, auto_fuse=self._options.auto_fuse, refusals=refusals
        )
        return (
            ("fold", (remove_dead, check_unread_elements, fold_constants)),
            ("simplify", (*precision, canonicalize, merge_duplicates, remove_dead)),
            ("legalize", toolchain.legalization()),
            ("fuse", (insert_stores, fuse)),
        )

    def fuse(
        self,
        module: fx.GraphModule,
        dumper: Dumper,
        toolchain: Toolchain,
        refusals: Refusals | None = None,
    ) -> tuple[Graph, Graph, Scheduler]:
        scheduler = self.scheduler(toolchain)
        imported = toolchain.import_graph(module, regions_only=not self._options.auto_fuse)
        return (
            imported,
            dumper.run(imported, self.stages(toolchain, scheduler, refusals)),
            scheduler,
        )

    def build(self, planner: Planner, dumper: Dumper, toolchain: Toolchain) -> dict[Job, Built]:
        built: dict[Job, Built] = {}
        uses_cache = self._uses_cache and not dumper.enabled
        for builder, on_host in ((toolchain, False), (self._host, True)):
            launches = [(g, job) for g, job in planner.launches if is_on_host(g) == on_host]
            built |= build_jobs(functools.partial(builder.build, uses_cache=uses_cache), launches)
        for result in built.values() if dumper.enabled else ():
            for listing in listings(result):
                dumper.text(*listing)
        return built

    def compile_ir(self, imported: Graph, toolchain: Toolchain) -> Runner:
        """With no ATen graph to fall back on, a failure of the compiler is raised."""
        dumper, scheduler = Dumper.from_environment("region"), self.scheduler(toolchain)
        planner = Planner(dumper.run(imported, self.stages(toolchain, scheduler)), scheduler)
        built = self.build(planner, dumper, toolchain)
        widen = functools.partial(self.compile_ir, imported, toolchain.widened())
        runner = _link(planner, built, toolchain.device, widen, self._probes, "inference")
        jit.release_compiler()
        return runner

    @unset_fake_temporarily()  # constant folding and tuning compute real values
    def _compile(
        self, module: fx.GraphModule, role: Role, toolchain: Toolchain, *, runs: bool = True
    ) -> Runner:
        """Unless it `runs`, no kernel is linked, and the runner calls PyTorch."""

        def attempt() -> tuple[Runner, Compiled]:
            dumper = Dumper.from_environment(role)
            refusals = None if self._uses_cache else Refusals()
            imported, graph, scheduler = self.fuse(module, dumper, toolchain, refusals)
            planner = Planner(graph, scheduler)
            built = self.build(planner, dumper, toolchain)
            launches = [(group, built[job], built[job].target) for group, job in planner.launches]
            widen = functools.partial(self._compile, module, role, toolchain.widened())
            runner = (
                _link(planner, built, toolchain.device, widen, self._probes, role)
                if runs
                else give_up("")[0]
            )
            return runner, Compiled(imported, graph, launches, role, module, refusals)

        def give_up(reason: str) -> tuple[Runner, Compiled]:
            graph, host = as_one_call(module, reason), self._host
            planner = Planner(graph, Scheduler(host.target, host.target))
            return _link(planner, {}, host.device, None, (), role), Compiled(
                graph, graph, [], role, module
            )

        runner, compiled = recovering(module, attempt, give_up)
        module.meta[_MAY_HAVE_WARNED] = compiled.may_have_warned()
        if self._observer is not None:
            self._observer(compiled)
        jit.release_compiler()
        return runner


def _refuse_if_too_large(module: fx.GraphModule) -> None:
    if (nodes := len(module.graph.nodes)) > MAX_GRAPH_NODES:
        raise GraphTooLarge(
            f"the graph has {nodes:,} nodes, and mfusion takes at most {MAX_GRAPH_NODES:,}. "
            "Dynamo unrolls loops: compile the body of a long loop, or each layer, by itself"
        )


def _link(
    planner: Planner,
    built: Mapping[Job, Built],
    device: torch.device,
    widen: Callable[[], Runner] | None,
    probes: Sequence[Probe],
    role: Role,
) -> Runner:
    plan = planner.plan({job: result.runnable for job, result in built.items()}, device)
    plan.narrow_sizes = tuple({size for result in built.values() for size in result.narrow_sizes})
    plan.precedes_backward = role == "forward"
    kernels: list[Built | UserKernel] = [*built.values(), *planner.user_kernels]
    libraries = {id(kernel.runnable): kernel.library for kernel in kernels}
    # `widen` keeps the traced graph alive, so it is dropped where no call can need it.
    otherwise = widen if plan.narrow_sizes else None
    link_plan = functools.partial(link, load=lambda code: libraries[id(code)], device=device)
    launches = [(group, built[job]) for group, job in planner.launches]
    attach(plan, probes, role, launches, device, link_plan)
    return link_plan(plan, otherwise=otherwise)


def main_device(module: fx.GraphModule) -> torch.device:
    """Where most of the graph's ops run. Those elsewhere become fallbacks."""
    examples = (node.meta.get("val") for node in module.graph.nodes)
    devices = Counter(x.device for x in examples if isinstance(x, torch.Tensor))
    used = (device for device, _ in devices.most_common() if device.type in _ACCELERATORS)
    return next(used, torch.device("cpu"))


def listings(built: Built) -> Iterator[tuple[str, str, str]]:
    """The name, text and suffix of its tile program, and then of each source."""
    code = built.code
    yield code.name, print_kernel(built.kernel), ".tile"
    if isinstance(code, Code):
        yield code.name, code.source, ".ll"
    elif isinstance(code, AscendCode):
        yield code.name, code.source, ".asc"
    else:
        for program in code.programs:
            yield program.name, program.source, ".py"
