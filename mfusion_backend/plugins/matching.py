"""Finds a user's pattern in an ATen graph.

Which ATen ops a function gives depends on the ranks and dtypes of its arguments. So the pattern is
first traced on made-up tensors, and that *sketch* is compared loosely, with no regard for views,
casts and constants. This suggests nodes for each parameter. The pattern is then traced on those
nodes' own shapes and dtypes, and that trace must equal the graph exactly.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from mfusion_backend.errors import PluginError
from mfusion_backend.frontend import editing, regions
from mfusion_backend.frontend.forms import example_of, source_of
from mfusion_backend.frontend.origins import op_name
from mfusion_backend.plugins.kinds import Pattern
from mfusion_backend.plugins.splicing import results_of, trace
from mfusion_backend.torch_internals import (
    FakeTensorMode,
    OpOverload,
    quiet_fake_tensors,
    schema_of,
)

MAX_TRIALS = 512  # of arguments for the sketch, and of bindings at one node
_GUESSES = (
    *((torch.float32, rank) for rank in (2, 1, 4, 3)),
    *((torch.bool, 2), (torch.int64, 2), (torch.int64, 1)),
)
_GUESSED_SIZE = 8
_FIRST_NUMBER = 0.0123456789  # it and its multiples stand for parameters in the sketch
_ALIASES = ("aten.detach", "aten.alias")
_COPIES = (*_ALIASES, "aten._to_copy", "aten.clone", "prims.convert_element_type")
_PRODUCTS = ("aten.mm", "aten.bmm", "aten.mv", "aten.dot")
_COMMUTING = ("aten.add", "aten.mul", "aten.maximum", "aten.minimum")
_AXES = ("dim", "dims", "dim0", "dim1")

Suggestions = dict[int, list[Any]]  # nodes or floats, by the position of their parameter


@dataclass(frozen=True)
class Match:
    arguments: tuple[Any, ...]  # nodes and floats
    results: list[fx.Node]


class Matcher:
    def __init__(self, pattern: Pattern, fake_mode: Any) -> None:
        self._pattern = pattern
        self._fake_mode = fake_mode
        self._plain_mode = FakeTensorMode()  # its sizes are plain, so a wrong guess adds no guard
        self._traces: dict[str, fx.GraphModule | None] = {}
        with pattern.blamed("If it needs certain shapes or dtypes, give pattern(example=(...))."):
            arguments = _sample(pattern)
            sketch = trace(pattern, list(map(self._plain, arguments)), self._plain_mode)
        tensors = [n for n, is_number in enumerate(pattern.is_number) if not is_number]
        self._positions: dict[Any, int] = {
            **dict(zip(sketch.graph.find_nodes(op="placeholder"), tensors, strict=True)),
            **{x: n for n, x in enumerate(arguments) if pattern.is_number[n]},
        }
        self._last = self._checked_root(sketch)
        self._suggest = functools.cache(self._suggest_anew)

    def _checked_root(self, sketch: fx.GraphModule) -> fx.Node:
        pattern, results = self._pattern, results_of(sketch)
        if not results or any(_core(x).op == "placeholder" for x in results):
            raise pattern.error("computes nothing", "Return more than views and casts.")
        body = editing.between((), [max(results)])
        if not set(body).issuperset(results):
            raise pattern.error(
                "has results that are independent of each other",
                "One result must be computed from all others. Or bind a kernel to a region.",
            )
        leaves: list[Any] = []
        fx.node.map_aggregate([(node.args, node.kwargs) for node in body], leaves.append)
        for stand_in, position in self._positions.items():
            if stand_in not in leaves:
                raise pattern.error(
                    f"gives `{pattern.parameters[position]}` to no op as it is",
                    "Remove the parameter, or pass it to an op unchanged.",
                )
        return max(results)

    def match(self, node: fx.Node) -> Match | None:
        """With `node` as the last of its results."""
        if not editing.is_tensor(node) or op_name(node.target) in _ALIASES:
            return None
        found = self._suggest(_core(self._last), _core(node))
        if found is None or len(found) != len(self._pattern.parameters):
            return None
        choices = itertools.product(*(found[position] for position in sorted(found)))
        for arguments in itertools.islice(choices, MAX_TRIALS):
            results = self._confirm(arguments, node, is_plain=True)
            if results and any(map(_is_symbolic, editing.between(arguments, results))):
                results = self._confirm(arguments, node, is_plain=False)
            if results:
                return Match(arguments, results)
        return None

    def forget(self) -> None:
        """To be called when the graph has changed."""
        self._suggest.cache_clear()

    def _suggest_anew(self, ours: Any, theirs: Any) -> Suggestions | None:
        (name, wanted), (other_name, given) = _term(ours), _term(theirs)
        if name != other_name:
            return None
        orders = [given, [*given[1::-1], *given[2:]]] if name in _COMMUTING else [given]
        options = [self._suggest_all(wanted, order, name == _PRODUCTS[0]) for order in orders]
        merged: Suggestions | None = None
        for option in (option for option in options if option is not None):
            old: Suggestions = merged or {}
            merged = old | {
                n: list(dict.fromkeys([*old.get(n, ()), *x])) for n, x in option.items()
            }
        return merged

    def _suggest_all(self, wanted: Any, given: Any, is_product: bool) -> Suggestions | None:
        found: Suggestions = {}
        for ours, theirs in zip(wanted, given, strict=False):
            if (more := self._suggest_operand(ours, theirs, is_product)) is None:
                return None
            for position, items in more.items():
                found[position] = [x for x in found.get(position, items) if x in items]
        return found if all(found.values()) else None

    def _suggest_operand(self, ours: Any, theirs: Any, is_product: bool) -> Suggestions | None:
        if isinstance(ours, list) and isinstance(theirs, list):
            return self._suggest_all(ours, theirs, False)
        if isinstance(ours, float) and ours in self._positions:
            # With dynamic shapes, Dynamo may turn a float into a tensor.
            is_scalar = editing.is_tensor(theirs) and example_of(theirs).dim() == 0
            fits = is_scalar or type(theirs) in (int, float)
            return {self._positions[ours]: [theirs]} if fits else None
        if not _is_computed(ours):
            return {}
        if not _is_computed(theirs):
            return None
        if (core := _core(ours)) not in self._positions:
            return self._suggest(core, _core(theirs))
        # Only products and the pattern's own views bring views between it and an argument.
        has_views = is_product or any(op_name(x.target) not in _COPIES for x in _chain(ours)[:-1])
        chain = [x for x in _chain(theirs, has_views) if editing.is_tensor(x)]
        return {self._positions[core]: list(dict.fromkeys(map(_unaliased, chain)))}

    def _plain(self, item: Any) -> Any:
        if not isinstance(item, Tensor):
            return item
        shape, strides = ([_typical(n) for n in sizes] for sizes in (item.shape, item.stride()))
        with self._plain_mode:
            return torch.empty_strided(shape, strides, dtype=item.dtype, device=item.device)

    def _confirm(self, arguments: Sequence[Any], node: fx.Node, is_plain: bool) -> list[fx.Node]:
        examples = editing.examples_in(tuple(arguments))
        key = repr([is_plain, *(_layout(x) if isinstance(x, Tensor) else x for x in examples)])
        if key not in self._traces:
            self._traces[key] = self._trace(examples, is_plain)
        if (traced := self._traces[key]) is None or not (ours := results_of(traced)):
            return []
        inputs = traced.graph.find_nodes(op="placeholder")
        bound = dict(zip(inputs, filter(editing.is_tensor, arguments), strict=True))
        comparison = _Comparison(bound, is_plain)
        if not comparison.equal(max(ours), node):
            return []
        results = [comparison.twins.get(_unaliased(x)) for x in ours]
        return [x for x in results if x is not None] if all(results) else []

    def _trace(self, examples: Sequence[Any], is_plain: bool) -> fx.GraphModule | None:
        try:
            with quiet_fake_tensors():
                if is_plain:
                    return trace(self._pattern, list(map(self._plain, examples)), self._plain_mode)
                return trace(self._pattern, examples, self._fake_mode)
        except PluginError:
            raise
        except Exception:  # it ran on the sample, so these arguments are not what it takes
            return None


class _Comparison:
    """Of a trace with the graph. With `is_plain`, symbolic sizes count as their typical values."""

    def __init__(self, bound: dict[fx.Node, fx.Node], is_plain: bool) -> None:
        self._bound = bound
        self._is_plain = is_plain
        self._equal_nodes = functools.cache(self._compare_nodes)
        self.twins: dict[fx.Node, fx.Node] = {}

    def equal(self, ours: Any, theirs: Any) -> bool:
        if isinstance(ours, list | tuple) and isinstance(theirs, list | tuple):
            return len(ours) == len(theirs) and all(map(self.equal, ours, theirs))
        if _is_computed(ours) or _is_computed(theirs):
            are_both = _is_computed(ours) and _is_computed(theirs)
            return are_both and self._equal_nodes(_unaliased(ours), _unaliased(theirs))
        ours, theirs = editing.examples_in((ours, theirs))
        if self._is_plain:
            theirs = _typical(theirs)
        if isinstance(ours, float) and isinstance(theirs, float):
            return repr(ours) == repr(theirs)  # NaN equals itself, and -0.0 does not equal 0.0
        return statically_known_true(ours == theirs)

    def _compare_nodes(self, ours: fx.Node, theirs: fx.Node) -> bool:
        if ours in self._bound:
            return self._bound[ours] is theirs
        if ours.op == theirs.op == "get_attr":
            a, b = (getattr(x.graph.owning_module, str(x.target)) for x in (ours, theirs))
            return bool(a.dtype == b.dtype and a.tolist() == b.tolist())
        if ours.target != theirs.target or theirs.op != "call_function":
            return False
        if editing.is_tensor(ours) and example_of(ours).dtype != example_of(theirs).dtype:
            return False
        wanted, given = _arguments(ours), _arguments(theirs)
        commutes = op_name(ours.target) in _COMMUTING and given[2:] in ([], [1])
        is_equal = self.equal(wanted, given) or (
            commutes and self.equal(wanted, [*given[1::-1], *given[2:]])
        )
        if is_equal:
            self.twins[ours] = theirs
        return is_equal


def _sample(pattern: Pattern) -> list[Any]:
    """Arguments on which it runs. If there are none, raises the error of the likeliest."""
    errors = []
    for guess in [pattern.example] if pattern.example else _guesses(len(pattern.parameters)):
        arguments = [
            _FIRST_NUMBER * (n + 1) if pattern.is_number[n] else x for n, x in enumerate(guess)
        ]
        try:
            with torch.random.fork_rng(devices=()):
                pattern.function(*(x.clone() if isinstance(x, Tensor) else x for x in arguments))
            return arguments
        except Exception as error:
            errors.append(error)
    raise errors[0]


def _guesses(count: int) -> Iterator[list[Tensor]]:
    """First with all arguments alike, and then with ever more of them unlike the first guess."""
    tensors = [torch.ones([_GUESSED_SIZE] * rank, dtype=t, device="cpu") for t, rank in _GUESSES]
    varied = (
        [dict(zip(positions, others, strict=True)).get(n, tensors[0]) for n in range(count)]
        for changes in range(1, count + 1)
        for positions in itertools.combinations(range(count), changes)
        for others in itertools.product(tensors[1:], repeat=changes)
    )
    return itertools.islice(itertools.chain(([x] * count for x in tensors), varied), MAX_TRIALS)


@dataclass(frozen=True)
class _Product:
    """The product inside an `addmm`, which other ranks spell as two ops."""

    node: fx.Node


def _is_computed(item: Any) -> bool:
    return isinstance(item, _Product) or (isinstance(item, fx.Node) and not editing.is_number(item))


def _term(item: fx.Node | _Product) -> tuple[str, list[Any]]:
    if isinstance(item, _Product):
        return _PRODUCTS[0], list(item.node.args[1:3])
    name = op_name(item.target) if item.op == "call_function" else item.op
    if name == "aten.addmm":
        return "aten.add", [_Product(item), item.args[0]]
    return _PRODUCTS[0] if name in _PRODUCTS else name, _arguments(item)


def _chain(item: Any, through_views: bool = True) -> list[Any]:
    """It, and what it is a cast, a copy or a view of."""
    chain = [item]
    while isinstance(item, fx.Node) and not regions.is_barrier(item):
        if not (op_name(item.target) in _COPIES or (through_views and editing.is_view(item))):
            break
        chain.append(item := source_of(item))
    return chain


def _core(item: Any) -> Any:
    return _chain(item)[-1]


def _unaliased(node: fx.Node) -> fx.Node:
    while op_name(node.target) in _ALIASES and not regions.is_barrier(node):
        node = source_of(node)
    return node


def _arguments(node: fx.Node) -> list[Any]:
    """All of them, with defaults filled in and axes counted from the front."""
    if not isinstance(node.target, OpOverload):
        return list(node.args)
    tensors = filter(editing.is_tensor, (node, *node.all_input_nodes[:1]))
    rank = max((example_of(x).dim() for x in tensors), default=1) or 1
    found = []
    for position, parameter in enumerate(schema_of(node.target).arguments):
        default = node.kwargs.get(parameter.name, parameter.default_value)
        value: Any = node.args[position] if position < len(node.args) else default
        if parameter.name in _AXES:
            value = fx.node.map_aggregate(value, lambda x: x % rank if type(x) is int else x)
        found.append(value)
    return found


def _typical(size: Any) -> Any:
    """NaN for a size that depends on data, which equals no other."""
    if not isinstance(size, torch.SymInt | torch.SymFloat):
        return size
    return math.nan if size.node.hint is None else size.node.hint


def _layout(x: Tensor) -> tuple[Any, ...]:
    return x.dtype, x.device, x.shape, x.stride()


def _is_symbolic(node: fx.Node) -> bool:
    examples = (example_of(x) for x in node.all_input_nodes)
    sizes = (n for x in examples for n in (x.shape if isinstance(x, Tensor) else [x]))
    return any(isinstance(n, torch.SymInt | torch.SymFloat) for n in sizes)
