"""Offers a part of a graph to a user's kernel, and puts the kernel in its place."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from mfusion_backend.errors import PluginError
from mfusion_backend.frontend import calls, editing, regions
from mfusion_backend.frontend.forms import example_of
from mfusion_backend.frontend.symbols import Symbols
from mfusion_backend.ir.graph import TensorType
from mfusion_backend.plugins import building, splicing
from mfusion_backend.plugins.base import describe, has_same_strides
from mfusion_backend.plugins.building import Buffers, Machine
from mfusion_backend.plugins.kinds import Kernel
from mfusion_backend.plugins.launches import AscendLaunch, TritonLaunch
from mfusion_backend.schedule.plan import AscendCode, TritonCode, UserKernel
from mfusion_backend.torch_internals import pytree


@dataclass(frozen=True)
class Site:
    """A part of a graph that may be replaced."""

    arguments: Sequence[Any]  # nodes and constants, as the user's function takes them
    results: list[fx.Node]  # what the rest of the graph reads
    before: fx.Node  # it follows all arguments, and precedes all readers
    body: list[fx.Node]
    computed: list[fx.Node]  # the nodes of `body` that give the results
    is_number: Sequence[bool] = ()  # for each argument, whether the user declared it a float

    @property
    def tensors(self) -> list[fx.Node]:
        return [x for x in pytree.tree_leaves(tuple(self.arguments)) if editing.is_tensor(x)]


@dataclass(frozen=True)
class _Bound:
    kernel: Kernel
    launch: TritonLaunch | AscendLaunch
    buffers: Buffers
    reference: fx.GraphModule


class Binder:
    def __init__(self, machine: Machine, fake_mode: Any) -> None:
        self._machine = machine
        self._fake_mode = fake_mode
        self._bound: dict[fx.Node, _Bound] = {}

    def _symbols(self) -> Symbols:
        chip = self._machine.chip
        return Symbols(self._machine.device.type, None if chip is None else chip.backend)

    def bind(self, kernel: Kernel, site: Site) -> str | None:
        """Returns the reason if the kernel does not take the site."""
        symbols = self._symbols()
        if reason := self._obstacle(kernel, site, symbols):
            return reason
        declared = [x for x, flag in zip(site.arguments, site.is_number, strict=False) if flag]
        with splicing.without_data(self._fake_mode):
            given, inputs, numbers = [], [], []
            for node in site.tensors:
                x = example_of(node)
                if node in declared or _is_on_host(x, symbols):
                    dtype = torch.float32 if node in declared else x.dtype  # as for a literal
                    numbers.append((node, tensor := x.new_empty((), dtype=dtype)))
                else:
                    tensor = x.detach() if kernel.strided else x.new_empty(x.shape)
                    inputs.append((node, tensor))
                given.append(tensor)
            results = [x.new_empty(x.shape) for x in editing.examples_in(site.results)]
            if (launch := _ask(kernel, site, given, results)) is None:
                return f"it returned None for {describe(given) or 'no tensors'}"
            if reason := self._machine.refusal(launch.language):
                return reason
            call, reference = _replace(site, [*inputs, *numbers], results)
        buffers = Buffers([x for _, x in inputs], results, [x for _, x in numbers], symbols)
        self._bound[call] = _Bound(kernel, launch, buffers, reference)
        self._code(self._bound[call])  # for the guards that its constants add
        return None

    def _obstacle(self, kernel: Kernel, site: Site, symbols: Symbols) -> str | None:
        if self._machine.chip is None:
            return "the cpu generator runs neither Triton nor Ascend C"
        if not isinstance(kernel.subject, str) and regions.region_of(site.results[-1]):
            return "it lies in a region, which is one generated kernel"
        for example in editing.examples_in([*site.tensors, *site.results]):
            if not isinstance(symbols.type_of(example), TensorType):
                return f"kernels cannot use {symbols.obstacle(example)}"
        is_hosts = any(_is_on_host(x, symbols) for x in editing.examples_in(site.results))
        return "a result is on the host" if is_hosts else None

    def build(self) -> None:
        """Comes last, because a later plugin's guard may yet turn a symbolic size into a number."""
        for call, bound in self._bound.items():
            code, numbers = self._code(bound), len(bound.buffers.numbers)
            with _blamed(bound):
                runnable, library = building.load(code, self._machine)
            inputs = len(bound.buffers.inputs) + numbers
            call.target = UserKernel(code, runnable, library, inputs, numbers, bound.reference)
            call.meta[calls.OWN_KERNEL] = True

    def _code(self, bound: _Bound) -> TritonCode | AscendCode:
        buffers = replace(bound.buffers, symbols=self._symbols())
        with _blamed(bound):
            if isinstance(bound.launch, TritonLaunch):
                return building.triton_code(bound.launch, buffers)
            return building.ascend_code(bound.kernel.name, bound.launch, buffers)


def _is_on_host(example: Tensor, symbols: Symbols) -> bool:
    type = symbols.type_of(example)
    return isinstance(type, TensorType) and type.on_host


@contextlib.contextmanager
def _blamed(bound: _Bound) -> Iterator[None]:
    try:
        yield
    except (PluginError, MemoryError):
        raise
    except Exception as error:
        advice = "Correct this launch or its kernel, or return None to leave the work to mfusion."
        problem = f"cannot be launched: {error}"
        raise bound.kernel.error(problem, advice, bound.launch.location) from error


def _ask(
    kernel: Kernel, site: Site, tensors: list[Tensor], results: list[Tensor]
) -> TritonLaunch | AscendLaunch | None:
    leaves, layout = pytree.tree_flatten(tuple(site.arguments))
    rest = iter(tensors)
    given = [next(rest) if editing.is_tensor(x) else editing.examples_in(x) for x in leaves]
    arguments = layout.unflatten(given)
    listed = ", ".join(describe([x]) if isinstance(x, Tensor) else repr(x) for x in arguments)
    kernel.require_parameters(
        len(arguments) + len(results),
        f"It gets the arguments ({listed}), and then the results ({describe(results)}).",
    )
    with kernel.blamed("Correct that line. Its tensors have sizes and dtypes, but no data."):
        launch = kernel.function(*arguments, *results)
    if not isinstance(launch, TritonLaunch | AscendLaunch | None):
        raise kernel.error(
            f"returns a {type(launch).__name__}",
            "Return plugins.triton(...) or plugins.ascendc(...), or None to decline.",
        )
    return launch


def _replace(
    site: Site, operands: list[tuple[fx.Node, Tensor]], results: list[Tensor]
) -> tuple[fx.Node, fx.GraphModule]:
    """Returns the call, and what computes its results in PyTorch."""
    before, nodes = site.before, [node for node, _ in operands]
    sizes = [node for node in editing.operands_of(site.body) if node not in nodes]
    owner = before.graph.owning_module
    reference = editing.extract(owner, [*nodes, *sizes], site.body, site.computed)
    _accept_any_strides(reference)
    inputs = [_prepared(node, tensor, before) for node, tensor in operands]
    call = editing.add_call(before, before, _unbuilt, *inputs, *sizes, example=results)
    for node in editing.between([*nodes, *sizes], [call]):
        regions.leave_region(node)
    splicing.substitute(site.results, editing.items_of(call), (), before)
    return call, reference


def _prepared(node: fx.Node, wanted: Tensor, before: fx.Node) -> fx.Node:
    if example_of(node).dtype != wanted.dtype:
        cast = torch.ops.prims.convert_element_type.default
        return editing.add_call(before, node, cast, node, wanted.dtype, example=wanted)
    is_ready = has_same_strides(example_of(node), wanted)
    return node if is_ready else splicing.copied(node, wanted, before)


def _accept_any_strides(reference: fx.GraphModule) -> None:
    """Its inputs may lie otherwise than they did in the trace, where a view of them was free."""
    views = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)
    for node in reference.graph.nodes:
        if node.target in views:
            node.target = torch.ops.aten.reshape.default
    reference.recompile()


def _unbuilt(*arguments: Any) -> None:
    raise AssertionError("Binder.build gives each call its target")
