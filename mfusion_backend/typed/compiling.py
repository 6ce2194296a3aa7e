"""`mfusion_backend.compile`."""

import functools
import inspect
import itertools
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from mfusion_backend.backend import Compiler
from mfusion_backend.compatibility import require_feature
from mfusion_backend.errors import OptionError
from mfusion_backend.frontend.write_tracking import is_tracked
from mfusion_backend.options import Options
from mfusion_backend.saving.archive import ArtifactError
from mfusion_backend.torch_internals import unset_fake_temporarily
from mfusion_backend.typed import artifact, search
from mfusion_backend.typed.annotations import signature_of
from mfusion_backend.typed.bytecode import get_variable_subscripts
from mfusion_backend.typed.errors import TraceError
from mfusion_backend.typed.exported import Exported
from mfusion_backend.typed.function import Call, TypedFunction
from mfusion_backend.typed.guards import capture_state
from mfusion_backend.typed.reads import ReadSet
from mfusion_backend.typed.shared_storage import HeldInputs, merge_overlapping_tensors
from mfusion_backend.typed.signature import Declaration, Signature
from mfusion_backend.typed.snapshot import Snapshot
from mfusion_backend.typed.state import State
from mfusion_backend.typed.tracer import Source, Tracer
from mfusion_backend.typed.variant import Domain, Point, Refusal, Variant
from mfusion_backend.typed.watcher import NotHeld

TRACES_AHEAD = 128  # any others wait for a call that needs them, or for `save`
MAX_TRACES = 1024
MAX_DISCOVERIES = 16  # traces that find tensors which the function reads from outside
_NEIGHBOURS = 3
_LEAST_SUSPECT = 8  # smaller constants come from slices and ranks, and soon come to an end

_TRACING = threading.RLock()  # PyTorch keeps the state of a trace for the whole process


def compile(
    function: Any = None,
    /,
    *examples: Any,
    options: Mapping[str, Any] | None = None,
    train: bool = False,
    plugins: Any = None,
    device: str | torch.device | None = None,
) -> Any:
    """Compiles an annotated function or module, or a `torch.export` program, for all its sizes.

    With `train`, gradients are compiled too. `device` is that of tensors that declare none; it
    defaults to that of a module's weights, or else to PyTorch's default. Also a decorator.
    """
    require_feature("typed compile")
    if examples:
        raise TypeError(
            "compile takes no example inputs. Annotate the function with mfusion_backend.typing, "
            "or compile torch.export.export(module, examples)"
        )
    if not isinstance(train, bool):
        raise OptionError(f"train must be True or False, not {train!r}")
    parsed = Options.parse(options)
    if plugins is not None:
        if parsed.plugins is not None:
            raise OptionError("plugins are given twice: as `plugins=`, and in `options`")
        parsed = Options.parse({**(options or {}), "plugins": plugins})

    def decorate(function: Any) -> TypedFunction:
        source, module = _source(function, Compiler(parsed), device)
        compiled = CompiledFunction(source, module, train, parsed)
        if not isinstance(function, nn.Module | torch.export.ExportedProgram):
            functools.update_wrapper(compiled, function, updated=())
        return compiled

    return decorate if function is None else decorate(function)


def _source(function: Any, compiler: Compiler, device: Any) -> tuple[Source, nn.Module | None]:
    if isinstance(function, torch.export.ExportedProgram):
        if device is not None:
            raise OptionError(
                "an exported program has its devices already. Export it on the other device, or "
                "move it with torch.export.passes.move_to_device_pass"
            )
        exported = Exported(function)
        return Source(exported, exported.signature, compiler, names_lines=False), exported.module
    if isinstance(function, TypedFunction):
        raise TypeError(f"{function!r} is compiled already")
    if isinstance(function, type) or inspect.isbuiltin(function) or not callable(function):
        raise TypeError(
            "compile takes a Python function, an instance of nn.Module or the result of "
            f"torch.export.export, not {function!r}"
        )
    owner = function if isinstance(function, nn.Module) else getattr(function, "__self__", None)
    module = owner if isinstance(owner, nn.Module) else None
    if device is None:
        weights = () if module is None else module.state_dict().values()
        devices = (x.device for x in weights if isinstance(x, Tensor) and not x.is_meta)
        device = next(devices, torch.get_default_device())
    annotated = function.forward if isinstance(function, nn.Module) else function
    name = getattr(function, "__name__", type(function).__name__)
    try:
        signature = signature_of(annotated, name, device)
    except TypeError as error:
        if function is not owner:
            raise
        raise TypeError(
            f"{error}. If `forward` is not yours to annotate, compile a function that calls the "
            "module, or torch.export.export(module, examples)"
        ) from None
    reads_key_order = _may_read_key_order(annotated, signature)
    return Source(function, signature, compiler, reads_key_order=reads_key_order), module


def _may_read_key_order(function: Any, signature: Signature) -> bool:
    """Return False if every dict argument is only indexed with constants."""

    def has_mapping(declaration: Declaration) -> bool:
        return declaration.kind == "mapping" or any(map(has_mapping, declaration.items))

    code = getattr(function, "__code__", None)
    return any(
        code is None
        or get_variable_subscripts(code, parameter.name) is None
        or any(map(has_mapping, parameter.declaration.items))
        for parameter in signature.parameters
        if has_mapping(parameter.declaration)
    )


@dataclass(eq=False)
class _Specialization:
    """The traces for all states that have the key `state_key` under `reads`."""

    reads: ReadSet
    state_key: Hashable
    variants: list[Variant] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)


class CompiledFunction(TypedFunction):
    def __init__(
        self, source: Source, module: nn.Module | None, train: bool, options: Options
    ) -> None:
        self._source = source
        self._options = options
        self._is_write_tracked = is_tracked if options.freeze else None
        self._roots: dict[str, Any] = {"": module, "self": source.function}  # by path
        self._traces = self._discoveries = 0
        self._refusals: list[Refusal] = []
        self._current = _Specialization(ReadSet(held_paths={"": None}), None)
        self._specializations: list[_Specialization] = []
        self._initialized_locations: set[Hashable] = set()
        with _TRACING:
            super().__init__(source.signature, train, State([]))
            self._explore(TRACES_AHEAD)

    @property
    def function(self) -> Callable[..., Any]:
        """The one that was compiled."""
        return self._source.function

    def save(self, path: artifact.FilePath) -> None:
        if self._options.check_accuracy:
            raise ArtifactError(
                "check_accuracy=True runs Python beside each kernel. Compile without it to save"
            )
        with _TRACING:
            self._explore(MAX_TRACES)
            signature = self._signature
            updated_indices = (
                index - len(signature.sizes) - len(signature.leaves(variant.domain.choices))
                for variant in self._variants
                for index in variant.updated
            )
            held = merge_overlapping_tensors(self._state.held, updated_indices, self._train)
            variants = [self._retrace(x, held) if held.base_indices else x for x in self._variants]
            artifact.save(
                path, signature, self._train, self._state, variants, self._refusals, held.tensors
            )

    def _retrace(self, variant: Variant, held: HeldInputs) -> Variant:
        assert variant.point is not None
        reads = self._current.reads.copy()
        traced = Tracer(self._source, self._state, variant.point, reads, self._roots, held).trace()
        if isinstance(traced, Refusal):
            raise ArtifactError(
                "this function cannot be saved: it updates held tensors that share memory, and "
                "tracing them as views of one tensor failed. Clone one of them"
            ) from traced.error
        return traced

    def _install(self, wrap: Callable[[Any], Any] = torch.compiler.disable) -> None:
        super()._install(wrap)  # under torch.compile, Dynamo must not follow it into the compiler

    def _follow_state(self) -> None:
        with _TRACING:
            states: dict[int, State] = {}  # by the id of a read set
            for candidate in reversed(self._specializations):
                if id(candidate.reads) not in states:
                    states[id(candidate.reads)] = self._capture_state(candidate.reads)
                if (state := states[id(candidate.reads)]).key == candidate.state_key:
                    self._activate(candidate, state)
                    break
            else:
                reads = self._current.reads
                self._add_specialization(reads, states.get(id(reads)) or self._capture_state(reads))
            self._install()

    def _capture_state(self, reads: ReadSet) -> State:
        return capture_state(reads, self._roots, (x.type for x in self._signature.devices))

    def _activate(self, specialization: _Specialization, state: State) -> None:
        self._current, self._state = specialization, state
        self._variants, self._refusals = specialization.variants, specialization.refusals

    def _add_specialization(self, reads: ReadSet, state: State) -> None:
        self._specializations = [x for x in self._specializations if x.variants or x.refusals]
        self._specializations.append(_Specialization(reads, state.key))
        self._activate(self._specializations[-1], state)

    def _add_variant(self, point: Point) -> bool:
        with _TRACING:
            key = self._state.key
            self._follow_state()
            if self._state.key != key or any(x.domain.covers(point) for x in self._variants):
                return True  # another thread was first
            if any(x.domain.covers(point) for x in self._refusals):
                return False
            if all(x.aliases is None for x in self._get_domains()):
                point = point._replace(aliases=())  # that trace may serve distinct tensors too
            self._trace(point)
            self._install()
            return True

    def _run_eagerly(self, call: Call, obstacle: str) -> Any:
        """That gives eager's own error, or eager's result for memory that no trace describes."""
        return self._source.function(*call.args, **call.kwargs)

    def _hold(self, error: NotHeld, reads: ReadSet) -> None:
        self._discoveries += isinstance(error.found[0], Tensor)
        if self._discoveries > MAX_DISCOVERIES:
            raise TraceError(
                f"{self._signature.name}() reads a new tensor from outside on each run. "
                "Make it once, or pass it as an argument"
            )
        paths = {id(x): path for path, x in Snapshot(reads, self._roots).holdable.items()}
        for found in error.found:
            if (path := paths.get(id(found))) is None:  # only an opaque object refers to it
                self._roots[path := f"outside.{len(self._roots)}"] = found
            reads.held_paths[path] = None
        self._specializations.remove(self._current)
        self._add_specialization(reads, self._capture_state(reads))

    def _explore(self, limit: int) -> None:
        self._follow_state()
        explored = None
        while explored is not self._current:
            explored = self._current
            for point in self._missing():
                if self._traces >= limit:
                    break
                self._trace(point)
                if self._current is not explored:
                    break
        self._install()

    def _missing(self) -> Iterator[Point]:
        """The typical sizes of every dtype come first. The caller traces each before the next."""
        signature, starts = self._signature, []
        for choices in itertools.islice(search.all_choices(signature), MAX_TRACES):
            sizes = search.typical_sizes(signature, choices)
            weights = self._get_trainable_weights(choices) if self._train else ()
            start = Point(choices, sizes, (), requiring_grad=weights)
            yield from self._until_it_runs(start)
            starts.append(start)
            if self._train and (differentiable := self._differentiable(choices)):
                starts.append(Point(choices, sizes, differentiable, True, differentiable))
                yield from self._until_it_runs(starts[-1])
        for start in starts:
            yield from iter(functools.partial(self._uncovered, start), None)
            if not start.requiring_grad and any(
                x.grad_enabled is False for x in self._get_domains()
            ):
                with_grad_mode = start._replace(grad_enabled=True)
                yield from iter(functools.partial(self._uncovered, with_grad_mode), None)

    def _get_domains(self) -> list[Domain]:
        return [x.domain for x in self._variants] + [x.domain for x in self._refusals]

    def _uncovered(self, start: Point) -> Point | None:
        return search.uncovered(self._signature, start, self._get_domains())

    def _until_it_runs(self, start: Point) -> Iterator[Point]:
        """A function that runs only for sizes of 0 and 1 is at fault, and raises its error now."""
        wide = [
            n
            for n in self._signature.sizes_in_use(start.choices)
            if self._signature.sizes[n].least >= 0 and self._signature.sizes[n].most > 1
        ]
        while not any(
            all(x.domain.most[n] > 1 for n in wide)
            for x in self._variants
            if (x.domain.choices, x.domain.differentiable) == (start.choices, start.differentiable)
        ):
            point = self._uncovered(start)
            refusal = next((x for x in self._refusals if x.domain.covers(start)), None)
            if refusal and (point is None or self._traces >= TRACES_AHEAD):
                raise refusal.error
            if point is None:
                return
            yield point

    def _differentiable(self, choices: tuple[int, ...]) -> tuple[int, ...]:
        """An argument that is updated in place seldom requires a gradient, and so is left out."""
        leaves = self._signature.leaves(choices)
        updated = {n for x in self._variants if x.domain.choices == choices for n in x.updated}
        arguments = (
            n
            for n, x in leaves.items()
            if x.is_differentiable and n not in updated
            if x.chosen(choices).is_floating_point or x.chosen(choices).is_complex
        )
        return (*arguments, *self._get_trainable_weights(choices))

    def _get_trainable_weights(self, choices: tuple[int, ...]) -> tuple[int, ...]:
        first_index = len(self._signature.sizes) + len(self._signature.leaves(choices))
        held = enumerate(self._state.held, first_index)
        return tuple(index for index, entry in held if entry.value.requires_grad)

    @unset_fake_temporarily()
    def _trace(self, point: Point) -> None:
        if self._traces >= MAX_TRACES:
            raise TraceError(
                f"{self._signature.describe_call(point.choices, point.sizes)} would be trace "
                f"number {MAX_TRACES + 1}. The function depends on a size or on Python "
                "state in too many ways: fix the size, or keep the value in a tensor"
            )
        reads = self._current.reads.copy()
        tracer = Tracer(self._source, self._state, point, reads, self._roots)
        try:
            traced = tracer.trace()
        except NotHeld as error:
            return self._hold(error, reads)
        self._traces += 1
        if not self._update_state(reads, tracer):
            return
        if isinstance(traced, Refusal):
            self._refusals.append(traced)
        else:
            self._refuse_endless_constants(traced, tracer)
            self._variants.append(traced)

    def _update_state(self, reads: ReadSet, tracer: Tracer) -> bool:
        """Guard on `reads`, and return whether the trace's inputs are still the held tensors."""
        initializations = tracer.effects.initializations
        for change in initializations:
            if change.location in self._initialized_locations:
                tracer.effects.revert(keeps_initializations=False)
                raise tracer.create_effect_error(change)
        self._initialized_locations.update(x.location for x in initializations)
        has_grown = reads.count_items() != self._current.reads.count_items()
        if not has_grown and not initializations:
            return True
        state = self._capture_state(reads)
        has_same_inputs = [id(x.value) for x in state.held] == [
            id(x.value) for x in self._state.held
        ]
        if initializations or not has_same_inputs:
            self._specializations.remove(self._current)
            self._add_specialization(reads, state)
        else:
            self._current.reads, self._current.state_key, self._state = reads, state.key, state
        return has_same_inputs

    def _refuse_endless_constants(self, variant: Variant, tracer: Tracer) -> None:
        """Several neighbours that each needed a trace show that every value would."""
        domain = variant.domain
        others = [x.domain for x in self._variants if x.domain.choices == domain.choices]
        for n, size in enumerate(self._signature.sizes):
            value = domain.least[n]
            is_fixed = value == domain.most[n] and abs(value) >= _LEAST_SUSPECT
            fixed = {x.least[n] for x in others if x.least[n] == x.most[n]} - {value}
            is_endless = sum(abs(x - value) <= _NEIGHBOURS for x in fixed) >= _NEIGHBOURS
            if is_fixed and is_endless and size.most - size.least >= search.MAX_ENUMERATED:
                raise TraceError(
                    f"{self._signature.name}() needs {size.name} as a Python number, so each value "
                    f"would be compiled by itself\n{tracer.sizes.where_fixed(n)}"
                    "Write x.shape[0] for len(x), n ** 0.5 for math.sqrt(n), and tensor ops for a "
                    "loop. Or declare a fixed size, a Literal[...], or a DimVar whose `min` and "
                    f"`max` allow at most {search.MAX_ENUMERATED} values"
                )
