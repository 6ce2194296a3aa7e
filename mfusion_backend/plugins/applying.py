"""Applies plugins to an ATen graph: passes, kernels of regions, patterns, and then facade ops.

Autograd has already run, so no pattern or kernel can change which gradient is computed. A user's
kernel becomes a call of a `UserKernel`, of which the planner makes a launch.
"""

import contextlib
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from mfusion_backend.errors import PluginError
from mfusion_backend.frontend import calls, editing, regions
from mfusion_backend.frontend.capture import Role
from mfusion_backend.frontend.forms import example_of
from mfusion_backend.frontend.named_regions import BOUNDARY, Marks, is_whole_program
from mfusion_backend.frontend.origins import op_name, origin_of
from mfusion_backend.plugins import splicing
from mfusion_backend.plugins.base import Outcome, Plugin, is_dense
from mfusion_backend.plugins.binding import Binder, Site
from mfusion_backend.plugins.building import Machine
from mfusion_backend.plugins.facades import Facade, facade_of
from mfusion_backend.plugins.kinds import GraphPass, Kernel, Pattern
from mfusion_backend.plugins.loading import kernels_of
from mfusion_backend.plugins.matching import Match, Matcher
from mfusion_backend.plugins.passes import run_pass
from mfusion_backend.torch_internals import (
    FakeTensor,
    pytree,
    quiet_fake_tensors,
    unset_fake_temporarily,
)

MAX_NESTING = 64  # of facade ops in each other's references


@contextlib.contextmanager
def marking_regions(module: fx.GraphModule, plugins: list[Plugin]) -> Iterator[None]:
    """Around the capture of `module`."""
    bound = {x.subject: x for x in plugins if isinstance(x, Kernel) and isinstance(x.subject, str)}
    marks = Marks(bound)
    with marks.marking(module):
        for name in marks.cut:
            raise bound[name].error(
                f'is bound to region "{name}", in which Dynamo breaks the graph',
                "Move the line that breaks it out of the region.",
            )
        yield
    for name, kernel in bound.items():
        if name not in marks.marked and not kernel.optional and is_whole_program(module):
            others = ", ".join(f'"{x}"' for x in sorted(marks.seen))
            raise kernel.error(
                f'is bound to region "{name}", which never occurs'
                + (f"; the program has {others}" if others else ""),
                "Use the name of an outermost fuse.by_register (in typed compile, of a decorated "
                "function). If only some programs have it, add optional=True.",
            )


@unset_fake_temporarily()
def apply_plugins(
    module: fx.GraphModule, plugins: list[Plugin], role: Role, machine: Machine
) -> list[Outcome]:
    """Facade ops act even if `plugins` does not list them."""
    nodes = module.graph.nodes
    if not plugins and not any(map(facade_of, nodes)):
        return []
    examples = (x for node in nodes for x in pytree.tree_leaves(example_of(node)))
    if (example := next((x for x in examples if isinstance(x, FakeTensor)), None)) is None:
        return []
    applier = _Applier(module, plugins, role, example.fake_mode, Binder(machine, example.fake_mode))
    outcomes = list(applier.run())
    module.recompile()
    return outcomes


def _outcome(plugin: Plugin, subject: str, reason: str | None = None) -> Outcome:
    return Outcome(plugin.kind, plugin.name, str(plugin.location), subject, reason)


def _at(subject: object, node: fx.Node) -> str:
    location = origin_of(node).location
    return f"{subject} at {location}" if location else str(subject)


@dataclass
class _Applier:
    module: fx.GraphModule
    plugins: list[Plugin]
    role: Role
    fake_mode: Any
    binder: Binder

    def run(self) -> Iterator[Outcome]:
        graph, is_backward = self.module.graph, self.role == "backward"
        for plugin in self.plugins:
            if isinstance(plugin, GraphPass) and (plugin.backward or not is_backward):
                is_changed = run_pass(plugin, self.module, self.fake_mode)
                reason = None if is_changed else "it changed nothing"
                yield _outcome(plugin, f"the {self.role} graph", reason)
        for node in graph.find_nodes(op="call_function", target=BOUNDARY):
            yield from self._region(node)
        for plugin in self.plugins:
            if isinstance(plugin, Pattern) and not is_backward:
                unmatched = [_outcome(plugin, f"the {self.role} graph", "nothing matches")]
                yield from list(self._pattern(plugin)) or unmatched
        for depth in range(MAX_NESTING + 1):
            pending = [x for x in graph.nodes if facade_of(x) and "is_opaque" not in x.meta]
            for node in pending:
                facade = facade_of(node)
                assert facade is not None
                if depth == MAX_NESTING:
                    raise facade.error(
                        f"is nested over {MAX_NESTING} deep",
                        "A reference must not call its own op.",
                    )
                yield from self._facade(facade, node)
            if not pending:
                break
        self.binder.build()

    def _offer(self, subject: Plugin | str, site: Site) -> list[Outcome]:
        """To each of the subject's kernels, until one takes it."""
        outcomes = []
        label = _at(f'region "{subject}"' if isinstance(subject, str) else subject, site.before)
        for kernel in kernels_of(subject, self.plugins):
            outcomes.append(_outcome(kernel, label, self.binder.bind(kernel, site)))
            if outcomes[-1].applied:
                break
        return outcomes

    def _region(self, boundary: fx.Node) -> Iterator[Outcome]:
        arguments: Any = boundary.args
        name, listed, results = arguments
        body = editing.between(listed, results)
        read = editing.operands_of(body)
        inputs = [node for node in listed if node in read]
        items = editing.items_of(boundary)
        outcomes = []
        if self.role != "backward":  # where it is recomputed, other values may have been saved
            _check_region(kernels_of(name, self.plugins)[0], body, listed, results)
            outcomes = self._offer(name, Site(inputs, items, boundary, body, results))
        is_taken = any(outcome.applied for outcome in outcomes)
        if not is_taken:
            with splicing.without_data(self.fake_mode):
                splicing.substitute(items, results, inputs, boundary)
        for node in body if is_taken else ():  # what stays of it serves the backward graph
            regions.leave_region(node)
        editing.erase_unused([*body, boundary, *items])
        yield from outcomes

    def _pattern(self, pattern: Pattern) -> Iterator[Outcome]:
        matcher, gone = Matcher(pattern, self.fake_mode), set()
        for node in list(reversed(self.module.graph.nodes)):
            if node.users and node not in gone and (match := matcher.match(node)):
                body = editing.between(match.arguments, match.results)
                outcomes = list(self._match(pattern, match, body))
                if any(outcome.applied for outcome in outcomes):
                    gone.update(body)
                    editing.erase_unused(body)
                    matcher.forget()
                yield from outcomes

    def _match(self, pattern: Pattern, match: Match, body: list[fx.Node]) -> Iterator[Outcome]:
        last = max(match.results)
        label = _at(op_name(last.target), last)
        reason = self._obstacle(match, body)
        before = None if reason else editing.make_room(editing.operands_of(body), match.results)
        if before is None:
            yield _outcome(pattern, label, reason or "an argument is computed from a result")
            return
        site = Site(match.arguments, match.results, before, body, match.results, pattern.is_number)
        outcomes = self._offer(pattern, site)
        yield from outcomes
        if any(outcome.applied for outcome in outcomes) or not pattern.replacements:
            return
        for replacement in pattern.replacements:
            with replacement.blamed():
                examples = editing.examples_in(match.arguments)
                traced = splicing.trace(replacement, examples, self.fake_mode)
            if splicing.results_of(traced):
                self._splice(replacement, traced, site, str(pattern))
                yield _outcome(pattern, label)
                return
        yield _outcome(pattern, label, "its replacement returned None")

    def _obstacle(self, match: Match, body: list[fx.Node]) -> str | None:
        inside = set(body)
        if len({regions.region_of(x) for x in body if not editing.is_view(x)}) > 1:
            return "it crosses the edge of a region"
        roots = set(map(editing.root_of, match.results))
        is_whole = all(is_dense(example_of(x)) for x in match.results)
        if len(roots) < len(match.results) or not (is_whole and inside.issuperset(roots)):
            return "a result is a view that shares memory or leaves gaps"
        for node in body:
            is_inner = node not in match.results and editing.root_of(node) in inside
            readers = (x for x in node.users if x not in inside and self._needs_values(x))
            if is_inner and (reader := next(readers, None)):
                use = "returned" if reader.op == "output" else f"read by {op_name(reader.target)}"
                return f"the inner result of {op_name(node.target)} is also {use}"
        return None

    def _needs_values(self, reader: fx.Node) -> bool:
        """What a forward graph saves for its backward goes on being computed beside the match."""
        if reader.op == "output":
            return self.role != "forward"
        if editing.is_view(reader) or reader.target is operator.getitem:
            return regions.is_barrier(reader) or any(map(self._needs_values, reader.users))
        return not op_name(reader.target).startswith(("aten.sym_", "aten._assert_tensor_metadata"))

    def _splice(self, plugin: Plugin, traced: fx.GraphModule, site: Site, whose: str) -> None:
        given = editing.examples_in(splicing.results_of(traced))
        plugin.require_alike(given, editing.examples_in(site.results), whose)
        results = splicing.inline(traced, site.arguments, site.before, site.results[-1])
        with splicing.without_data(self.fake_mode):
            splicing.substitute(site.results, results, site.tensors, site.before)

    def _facade(self, facade: Facade, node: fx.Node) -> Iterator[Outcome]:
        arguments, items = facade.arguments(*node.args, **node.kwargs), editing.items_of(node)
        site = Site(arguments, items, node, [node, *items], items)
        outcomes = self._offer(facade, site)
        yield from outcomes
        if not any(outcome.applied for outcome in outcomes):
            traced = self._trace_reference(facade, editing.examples_in(arguments))
            label = _at("its call", node)
            if isinstance(traced, str):
                node.meta["is_opaque"] = True
                yield _outcome(facade, label, f"its reference runs in Python, as {traced}")
                return
            self._splice(facade, traced, site, "its shape rule")
            yield _outcome(facade, label)
        editing.erase_unused(site.body)

    def _trace_reference(self, facade: Facade, examples: Sequence[Any]) -> fx.GraphModule | str:
        """Or why it cannot be traced. A fault in it then shows when it runs."""
        shape_env = self.fake_mode.shape_env
        unbacked = shape_env.ignore_fresh_unbacked_symbols if shape_env else contextlib.nullcontext
        try:
            with unbacked(), quiet_fake_tensors():
                traced = splicing.trace(facade, examples, self.fake_mode)
        except PluginError:
            raise
        except Exception as error:
            return f"tracing it raised {type(error).__name__}"
        values = (x for node in traced.graph.nodes for x in pytree.tree_leaves(example_of(node)))
        symbolic = (x for x in values if isinstance(x, Tensor | torch.SymInt | torch.SymFloat))
        return (
            "it reads its tensors' values" if any(map(free_unbacked_symbols, symbolic)) else traced
        )


def _check_region(
    kernel: Kernel, body: list[fx.Node], inputs: list[fx.Node], results: list[fx.Node]
) -> None:
    own = {regions.region_of(node) for node in results} - {None}
    roots = {node: editing.root_of(node) for node in results}
    problem = None
    if any(regions.region_of(editing.root_of(node)) in own for node in inputs):
        problem = "updates an input in place", "Move the update out of the region."
    elif any(editing.is_tensor(x) and x not in inputs for x in editing.operands_of(body)):
        problem = "reads a tensor that is not its argument", "Pass that tensor as an argument."
    elif len(set(roots.values())) < len(roots) or not set(body).issuperset(roots.values()):
        problem = "gives a view of an input or of another result", "Take the view outside it."
    elif effect := next((x for x in body if x.op != "get_attr" and calls.has_effects(x)), None):
        problem = f"has a side effect in {op_name(effect.target)}", "Move that op out of it."
    if problem:
        raise kernel.error(f'is bound to region "{kernel.subject}", which {problem[0]}', problem[1])
