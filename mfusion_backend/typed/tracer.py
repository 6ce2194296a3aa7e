"""Traces a typed function for one point, and compiles that into a variant.

AOTAutograd is given a graph of one node, which runs the function itself on fake tensors. So any
Python code can be traced, and every choice that it makes from a size is a guard.
"""

import contextlib
import logging
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn
from torch.fx.passes.runtime_assert import insert_deferred_runtime_asserts

from mfusion_backend.backend import Compiler
from mfusion_backend.composed import view_at, view_like
from mfusion_backend.errors import UserError
from mfusion_backend.frontend.capture import Boxed, Role
from mfusion_backend.runtime.expressions import apply, constant
from mfusion_backend.runtime.linked import Record
from mfusion_backend.torch_internals import (
    FAKE_TENSOR_LOG,
    DisableAutocast,
    FakeTensorMode,
    TracingContext,
    functorch_config,
    is_any_autocast_enabled,
    mark_as_parameter,
    mark_as_weight,
    marked_as_compiling,
    tracing,
)
from mfusion_backend.typed.assumptions import Assumptions
from mfusion_backend.typed.conditions import SymbolicSizes, Untranslatable
from mfusion_backend.typed.effects import Change, EffectLog
from mfusion_backend.typed.errors import TraceError
from mfusion_backend.typed.monitoring import monitor_execution
from mfusion_backend.typed.observer import Observer
from mfusion_backend.typed.outputs import Outputs
from mfusion_backend.typed.reads import ReadSet
from mfusion_backend.typed.shared_storage import HeldInputs
from mfusion_backend.typed.signature import NONE, Declaration, Signature
from mfusion_backend.typed.state import State
from mfusion_backend.typed.training import Training
from mfusion_backend.typed.variant import ContainerProperty, Domain, Point, Refusal, Variant
from mfusion_backend.typed.watcher import DATA_DEPENDENT_ERRORS, Watcher, users_line_in

_SETTINGS = {
    "force_non_lazy_backward_lowering": True,
    "unlift_effect_tokens": True,
    "backward_pass_autocast": "off",
}


class _Raised(BaseException):
    """Carries the function's error past FX's interpreter, which would add to its message."""


@dataclass(frozen=True)
class Source:
    function: Callable[..., Any]
    signature: Signature
    compiler: Compiler
    names_lines: bool = True  # an exported program's nodes have theirs already
    reads_key_order: bool = False  # it may iterate over a dict argument


class Tracer:
    def __init__(
        self,
        source: Source,
        state: State,
        point: Point,
        reads: ReadSet,
        roots: Mapping[str, Any],
        held_inputs: HeldInputs | None = None,
    ) -> None:
        """The trace adds to `reads` what it reads of the state that is reachable from `roots`."""
        self._reads = reads
        self._source = source
        self._state = state
        self._point = point
        signature = source.signature
        self._leaves = signature.leaves(point.choices)
        self._first_held = len(signature.sizes) + len(self._leaves)
        self._count = self._first_held + len(state.held)
        self._real = [entry.value for entry in state.held]
        self._held_inputs = held_inputs or HeldInputs(self._real, {})
        self._held_layouts = [
            (x.dtype, x.device, x.shape, x.stride()) for x in self._held_inputs.tensors
        ]
        self.sizes = SymbolicSizes(signature.sizes, point, signature.sizes_in_use(point.choices))
        self._assumptions = Assumptions()
        self._watcher = Watcher(state, point, self._assumptions, names_lines=source.names_lines)
        self.effects = EffectLog(reads, roots)
        self._observer = Observer(reads, self.effects, self._assumptions, self._watcher)
        self._first_run: list[Any] | None = None  # its ops and constants
        self._graphs: dict[Role, fx.GraphModule] = {}
        self._outputs = Outputs(None)

    def trace(self) -> Variant | Refusal:
        """Raises `NotHeld` if the state lacks something that the function reads."""
        module = self._as_graph()
        try:
            metadata = self._capture_and_revert(module)
        except (TraceError, UserError, MemoryError, Warning):
            raise
        except DATA_DEPENDENT_ERRORS as error:
            raise self._needs_a_value(error) from None
        except Exception as error:
            error.add_note(f"while tracing {self._describe()}")
            return Refusal(self._get_domain(), error)
        self._refuse_new_shapes(metadata)
        updated = tuple(n for n, x in enumerate(metadata.input_info) if x.mutates_data)
        written = tuple(metadata.mutated_inp_runtime_indices)
        leaves, laid_out = self._results(metadata, updated, self._count + len(written))
        with DisableAutocast():
            body = self._compile(module, metadata, written)
        outputs = self._outputs.expression(leaves)
        assumptions, watcher = self._assumptions, self._watcher
        floats = {index for index, leaf in self._leaves.items() if leaf.kind == "float"}
        returns_float = any(isinstance(x, torch.SymFloat) for x in self._outputs.leaves)
        preferred = watcher.strides.random_order_arguments
        preferred |= floats if assumptions.promotes_by_float or returns_float else set()
        laid_out |= floats if assumptions.reads_float_type else set()
        return Variant(
            self._get_domain(),
            updated,
            tuple(sorted(laid_out)),
            outputs,
            body,
            ContainerProperty.TYPE.value * assumptions.reads_container_type
            + ContainerProperty.KEY_ORDER.value * self._source.reads_key_order,
            tuple(sorted(watcher.zero_offset_inputs)),
            tuple(sorted(preferred)),
            self._point,
        )

    def _get_domain(self) -> Domain:
        return self._assumptions.restrict_domain(self.sizes.domain(), self._point)

    def _describe(self) -> str:
        call = self._source.signature.describe_call(self._point.choices, self._point.sizes)
        return f"{call} and its gradients" if self._point.differentiable else call

    def _first_graph(self) -> fx.GraphModule:
        return self._graphs["forward" if "forward" in self._graphs else "inference"]

    # Tracing

    def _as_graph(self) -> fx.GraphModule:
        tracer = weakref.proxy(self)  # PyTorch's caches keep the function, but not the weights

        def typed_function(*inputs: Any) -> list[Any]:
            try:
                return tracer._run(inputs)  # type: ignore[no-any-return]
            except Exception as error:
                raise _Raised from error

        graph = fx.Graph()
        inputs = [graph.placeholder(f"input{n}") for n in range(self._count)]
        for placeholder in inputs[self._first_held :]:
            mark_as_weight(placeholder)
        graph.output(graph.call_function(typed_function, tuple(inputs)))
        return fx.GraphModule({}, graph)

    def _capture_and_revert(self, module: fx.GraphModule) -> Any:
        """Monitoring and substitution last through the backward, which may run user code too."""
        is_complete = False
        try:
            with monitor_execution(self._observer, sys._getframe()):
                metadata = self._capture(module)
            self._check_effects()
            is_complete = True
        except Exception as error:
            if self._assumptions.violation is not None:
                raise self._assumptions.violation from None
            if self.effects.initializations and not isinstance(error, TraceError):
                raise self.create_effect_error(self.effects.initializations[0]) from error
            raise
        finally:
            try:
                self.effects.revert(keeps_initializations=is_complete)
            finally:
                self._state.substitute_tensors(self._real)
            if self._watcher.reads_default_dtype:
                self._reads.setting_getters[torch.get_default_dtype] = None
            devices = (*self._source.signature.devices, *(x.device for x in self._real))
            if self._watcher.reads_autocast_state or any(x.type != "cpu" for x in devices):
                self._reads.setting_getters[is_any_autocast_enabled] = None
        return metadata

    def _capture(self, module: fx.GraphModule) -> Any:
        def keep(aten_module: fx.GraphModule, role: Role) -> Boxed:
            self._graphs[role] = aten_module
            return list

        mode = FakeTensorMode(shape_env=self.sizes.shape_env)
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(bool(self._point.differentiable)),
            marked_as_compiling(),  # libraries then leave out their checks of values
            _fake_errors_unlogged(),
            tracing(TracingContext(mode)),
            functorch_config.patch(_SETTINGS),
        ):
            with mode:
                examples = list(self._examples())
            try:
                return self._source.compiler.capture(module, examples, keep).metadata
            except _Raised as carrier:
                error: Any = carrier.__cause__
        raise error

    def _examples(self) -> Iterator[Any]:
        # AOTAutograd would make a new symbol of an `int`.
        yield from (None if isinstance(x, int) else x for x in self.sizes.values)
        choices, differentiable = self._point.choices, self._point.differentiable
        for position, leaf in self._leaves.items():
            if leaf.kind == "float":
                yield torch.empty((), dtype=torch.float64, device="cpu")
                continue
            shape = [b if n == NONE else a * self.sizes.values[n] + b for n, a, b in leaf.axes]
            device = self._source.signature.devices[leaf.device]
            x = torch.empty(shape, dtype=leaf.chosen(choices), device=device)
            # Not a leaf of autograd, which could not be updated in place.
            yield x.requires_grad_().clone() if position in differentiable else x
        for n, (dtype, device, size, strides) in enumerate(self._held_layouts, self._first_held):
            x = torch.empty_strided(size, strides, dtype=dtype, device=device)
            yield x.requires_grad_(n in differentiable)

    def _run(self, inputs: Sequence[Any]) -> list[Any]:
        signature = self._source.signature
        held = self._held_inputs.create_views(inputs[self._first_held :], self._real)
        traced = zip(self.sizes.values, inputs, strict=False)
        sizes = [size if isinstance(size, int) else given for size, given in traced]
        for real, stand_in in zip(self._real, held, strict=True):
            _copy_python_attributes(real, stand_in)
        self.effects.substitutes = self._state.substitute_tensors(held)
        arguments = {index: inputs[index] for index in self._leaves}
        arguments |= {index: inputs[last_index] for index, last_index in self._point.aliases}
        # Outside modules the function reads the real tensors, and may compare arguments with them.
        visible = {
            id(stand_in): real
            for entry, real, stand_in in zip(self._state.held, self._real, held, strict=True)
            if entry.module is None
        }
        leaves = (visible.get(id(x), x) for x in arguments.values())
        values = [(x, self._argument(x.declaration, sizes, leaves)) for x in signature.parameters]
        args = [value for x, value in values if x.passing != "keyword"]
        kwargs = {x.name: value for x, value in values if x.passing == "keyword"}
        containers = self._observer.argument_containers = list(
            _find_containers([*args, *kwargs.values()])
        )
        contents = [list(_get_items(x)) for x in containers]
        tensors = {n: x for n, x in arguments.items() if self._leaves[n].kind == "tensor"}
        stand_ins = dict(zip(map(id, self._real), held, strict=True))
        with torch.set_grad_enabled(self._point.grad_enabled):
            settings = _get_global_settings()
            with self._watcher.watching(
                tensors, dict(enumerate(held, self._first_held)), stand_ins
            ):
                self._observer.is_function_running = True
                tree = self._source.function(*args, **kwargs)
                self._observer.is_function_running = False
                self._outputs = Outputs(tree)
                results = [self._watcher.stand_in(x) for x in self._outputs.leaves]
            self._check_settings(settings)
        self._watcher.strides.record_outputs(results)
        for container, items in zip(containers, contents, strict=True):
            if list(map(id, _get_items(container))) != list(map(id, items)):
                raise TraceError(
                    f"{self._describe()} modifies a {type(container).__name__} argument, which a "
                    "compiled call would not. Modify a copy, and return it"
                )
        self._check_effects()
        self._check_repeatability()
        return results

    def _argument(self, declared: Declaration, sizes: Sequence[Any], leaves: Iterator[Any]) -> Any:
        choices = self._point.choices
        items = (self._argument(item, sizes, leaves) for item in declared.items)
        match declared.kind:
            case "tensor":
                return next(leaves)
            case "float":
                return next(leaves).item()
            case "integer":
                return sizes[declared.variable]
            case "constant":
                return declared.chosen(choices)
            case "optional":
                return None if choices[declared.variable] else next(items)
            case "mapping":
                return dict(zip(declared.objects, items, strict=True))
        return list(items) if declared.objects == ("list",) else tuple(items)

    # What cannot be compiled

    def _refuse_new_shapes(self, metadata: Any) -> None:
        if any(x.mutates_metadata for x in metadata.input_info):
            raise TraceError(
                f"{self._describe()} changes the shape or the strides of a tensor that it is "
                "given, as `unsqueeze_` and `resize_` do. Use the op that returns a view"
            )

    def _check_settings(self, expected: Mapping[str, Any]) -> None:
        if changed := [name for name, x in _get_global_settings().items() if x != expected[name]]:
            torch.set_default_dtype(expected["default dtype"])
            raise TraceError(
                f"{self._describe()} changes PyTorch's {changed[0]} for its caller, which a "
                "compiled call would not. Restore the setting before returning"
            )

    def _check_effects(self) -> None:
        if self._assumptions.violation is not None:
            raise self._assumptions.violation
        if self._watcher.data_dependent_error is not None:
            raise self._needs_a_value(self._watcher.data_dependent_error)
        if change := self.effects.find_unsupported_change():
            raise self.create_effect_error(change)

    def _check_repeatability(self) -> None:
        """Two runs differ if the function reads state that no guard covers, such as a clock."""
        constants = self._outputs.constants
        symbols = self._observer.formatted_symbols
        if any(isinstance(x, str) and symbol in x for x in constants for symbol in symbols):
            raise TraceError(
                f"{self._describe()} returns a string that is formatted from a symbolic number. "
                "Return the number"
            )
        run = [*self._watcher.op_log, *map(repr, constants)]
        self._first_run = run if self._first_run is None else self._first_run
        if run != self._first_run and self.effects.initializations:
            raise self.create_effect_error(self.effects.initializations[0])
        if run != self._first_run:
            raise TraceError(
                f"{self._describe()} ran different ops or constants in two runs with the same "
                "arguments, so it reads state that changes, such as a clock or an iterator. Pass "
                "that value as an argument"
            )

    def create_effect_error(self, change: Change) -> TraceError:
        return TraceError(
            f"{self._describe()} {change.describe()}, which a compiled call would not. Keep that "
            "state in a buffer, and update it in place with `copy_`"
        )

    def _needs_a_value(self, error: Exception) -> TraceError:
        return TraceError(
            f"{self._describe()} needs the value of a tensor or of a float argument in Python, "
            f"and there is none ahead of time\n{users_line_in(error)}"
            "Use torch.where, declare the argument as Literal[...], or use "
            'torch.compile(backend="mfusion"), which can break the graph'
        )

    # Results

    def _results(
        self, metadata: Any, updated: Sequence[int], first: int
    ) -> tuple[list[Record], set[int]]:
        """Each leaf's expression, and the arguments whose strides matter. `first` is a cell."""
        is_training = bool(self._point.differentiable)
        laid_out = set(self._watcher.strides.dependent_arguments)
        leaves: list[Record] = []
        for number, output in enumerate(metadata.output_info):
            kind, base = output.output_type.name, output.base_idx
            own: Record = ("object", first + number)
            is_tracked = constant(bool(output.requires_grad) or not is_training)
            if kind == "is_input":
                own = "object", base
            elif kind == "alias_of_input":
                laid_out.add(base)
                if base in updated:  # the graph returns a view of the new value
                    own = apply(view_at, [("object", base), is_tracked, *self._geometry(number)])
                elif is_training:
                    own = apply(view_like, [("object", base), is_tracked, own])
            elif kind.startswith("alias_of_intermediate"):
                base += first + (0 if kind.endswith("user_output") else len(metadata.output_info))
                own = apply(view_like, [("object", base), is_tracked, own])
            if own[0] == "apply":
                self._refuse_another_dtype(number, base)
            leaves.append(own)
        return leaves, laid_out & self._leaves.keys()

    def _refuse_another_dtype(self, number: int, cell: int) -> None:
        graph = self._first_graph().graph
        cells = [*graph.find_nodes(op="placeholder"), *graph.output_node().args[0]]  # type: ignore[misc]
        if cells[cell].meta["val"].dtype != self._outputs.leaves[number].dtype:
            raise TraceError(
                f"{self._describe()} returns a view with another dtype than its base, which "
                "cannot be compiled here. Return a `.clone()` of it"
            )

    def _geometry(self, number: int) -> list[Record]:
        x, translate = self._outputs.leaves[number], self.sizes.translate
        try:
            parts = [("tuple", tuple(map(translate, part))) for part in (x.shape, x.stride())]
            return [*parts, translate(x.storage_offset())]
        except Untranslatable:
            raise TraceError(
                f"{self._describe()} returns a view, whose size depends on data, of a tensor that "
                "it updates. Return a `.clone()` of it"
            ) from None

    # Compiling

    def _compile(self, module: fx.GraphModule, metadata: Any, written: Sequence[int]) -> Any:
        shape_env = self.sizes.shape_env

        def compile_graph(role: Role) -> Any:
            return self._source.compiler.compile_graph(module, self._graphs[role], role)

        if any(map(shape_env.is_unbacked_symint, filter(None, shape_env.deferred_runtime_asserts))):
            # What the trace assumed of a size that depends on data, as with `torch._check`.
            insert_deferred_runtime_asserts(self._first_graph(), shape_env, "typed", export=True)
            self._first_graph().recompile()
        if "inference" in self._graphs:
            assert not written
            return compile_graph("inference")
        forward, backward = self._graphs["forward"].graph, self._graphs["backward"].graph
        described = forward.output_node().meta["desc"]
        inputs = backward.find_nodes(op="placeholder")
        tangents = [x for x in inputs if x.name.startswith("tangents")]
        reached = _reached_outputs(backward, tangents)
        results = (described.index(x.meta["desc"].output) for x in tangents)
        count = len(forward.output_node().args[0]) - len(inputs) + len(tangents)  # type: ignore[arg-type]
        flow = tuple(zip(results, reached, strict=True))
        pairs = tuple((target, result) for result, target in enumerate(written))
        runners = compile_graph("forward"), compile_graph("backward")
        return Training(*runners, count, metadata.num_symints_saved_for_bw, flow, pairs)


def _copy_python_attributes(real: torch.Tensor, stand_in: torch.Tensor) -> None:
    for name, value in vars(real).items():
        if not hasattr(stand_in, name):
            setattr(stand_in, name, value)
    if type(real) is nn.Parameter:
        mark_as_parameter(stand_in)


def _get_items(container: Any) -> Sequence[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else container


def _find_containers(values: Sequence[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, tuple | list | dict):
            yield value
            yield from _find_containers(_get_items(value))


def _get_global_settings() -> dict[str, Any]:
    return {
        "grad mode": torch.is_grad_enabled(),
        "default dtype": torch.get_default_dtype(),
        "autocast state": is_any_autocast_enabled(),
    }


@contextlib.contextmanager
def _fake_errors_unlogged() -> Iterator[None]:
    """PyTorch logs the error that it raises, but the search expects some sizes to fail."""

    def is_no_error(record: logging.LogRecord) -> bool:
        return record.exc_info is None

    FAKE_TENSOR_LOG.addFilter(is_no_error)
    try:
        yield
    finally:
        FAKE_TENSOR_LOG.removeFilter(is_no_error)


def _reached_outputs(graph: fx.Graph, sources: Sequence[fx.Node]) -> list[tuple[int, ...]]:
    """For each source, the positions of the outputs that depend on it."""
    masks = {node: 1 << number for number, node in enumerate(sources)}
    for node in graph.nodes:
        for operand in node.all_input_nodes:
            masks[node] = masks.get(node, 0) | masks.get(operand, 0)
    outputs: Any = graph.output_node().args[0]
    # A gradient that depends on no tangent is a tensor of zeros, and still has to be returned.
    found = {n: masks.get(x) or -1 for n, x in enumerate(outputs) if x is not None}
    return [tuple(n for n in found if found[n] >> bit & 1) for bit in range(len(sources))]
