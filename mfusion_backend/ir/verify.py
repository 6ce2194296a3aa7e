"""Checks that a graph keeps the rules of the IR."""

from collections.abc import Iterable, Iterator, Set
from contextlib import contextmanager
from typing import Any

import sympy
import torch

from mfusion_backend.errors import InvalidIR
from mfusion_backend.ir import reference, sizes
from mfusion_backend.ir.graph import DTYPES, Graph, Op, Operand, TensorType, Value
from mfusion_backend.ir.host import HostValues, is_on_host
from mfusion_backend.ir.primitives import LAUNCH_LEVEL, PRIMITIVES
from mfusion_backend.ir.symbols import determined_symbol, is_static, leaves, symbolic_sizes
from mfusion_backend.ir.text import print_type


class BrokenRule(InvalidIR):
    """`subject` is the innermost op at fault, or else a graph's list of inputs or outputs."""

    def __init__(self, message: str, problem: str, subject: object) -> None:
        super().__init__(message)
        self.problem = problem
        self.subject = subject


@contextmanager
def _about(subject: Op | list[Any], position: int = 0) -> Iterator[None]:
    try:
        yield
    except InvalidIR as error:
        message = problem = str(error)
        if isinstance(subject, Op):
            message, problem = (
                f"{_describe(position, subject)}: {error}",
                f"{subject.name}: {error}",
            )
        if isinstance(error, BrokenRule):
            raise BrokenRule(message, error.problem, error.subject) from None
        raise BrokenRule(message, problem, subject) from None


def verify(graph: Graph) -> None:
    """Raises `InvalidIR`, naming the first op that breaks a rule."""
    _verify_graph(graph, frozenset())


def _verify_graph(graph: Graph, outer_symbols: Set[sympy.Symbol]) -> None:
    defined = set(graph.inputs)
    bound = set(outer_symbols)
    host = HostValues()
    with _about(graph.inputs):
        _verify_inputs(graph.inputs, bound)
    for position, op in enumerate(graph.ops):
        with _about(op, position):
            _verify_op(op, defined, bound)
            _check_host(op, host)
        defined.update(op.results)
    with _about(graph.outputs):
        _verify_outputs(graph.outputs, defined, bound)


def _verify_inputs(inputs: list[Value], bound: set[sympy.Symbol]) -> None:
    _expect(len(set(inputs)) == len(inputs), "an input is listed twice")
    for position, x in enumerate(inputs):
        _expect(x.op is None, f"input {position} is the result of an op")
        _expect(not x.is_computed, f"input {position} is not in memory")
        _expect(not (is_on_host(x) and x.rank), f"input {position} is on the host, but has axes")
    _bind(inputs, bound)
    _expect_bound([x.type for x in inputs], bound)


def _verify_outputs(outputs: list[Any], defined: Set[Value], bound: Set[sympy.Symbol]) -> None:
    for position, output in enumerate(outputs):
        if isinstance(output, Value):
            _expect(output in defined, f"output {position} is not defined")
            _expect(not output.is_computed, f"output {position} is not in memory")
            _expect(not _is_stored_constant(output), f"output {position} is a constant")
    _expect_bound(outputs, bound)


def _verify_op(op: Op, defined: Set[Value], bound: set[sympy.Symbol]) -> None:
    for position, x in enumerate(op.operands):
        _expect(x in defined, f"operand {position} is used before it is defined")
        if op.name not in ("call", "fused"):
            _expect(isinstance(x.type, TensorType), f"operand {position} is not a tensor")
    _expect(not any(x in defined for x in op.results), "the op is listed twice")
    verify_types(op)
    for x in (*op.operands, *op.results) if op.name not in ("call", "view", "constant") else ():
        if isinstance(x.type, TensorType):
            _expect(x.dtype in DTYPES, f"only calls take {x.dtype}")
    if op.name == "fused":
        _verify_graph(op.attrs["body"], bound)
        _check_kernel(op.attrs["body"])
    if op.name == "call":
        _bind(op.results, bound)
    _expect_bound([op.attrs, [x.type for x in op.results]], bound)
    if op.name in _CHECKS:
        _CHECKS[op.name](op)


def verify_types(op: Op) -> None:
    """Checks one op's arity, attributes and result types against its primitive."""
    _expect(op.name in PRIMITIVES, "no such primitive")
    primitive, count = PRIMITIVES[op.name], len(op.operands)
    _expect(primitive.arity in (None, count), f"takes {primitive.arity} operands, not {count}")
    try:
        inferred = primitive.infer(*op.operands, **op.attrs)
    except (TypeError, AssertionError) as error:
        raise InvalidIR(f"wrong operands or attributes: {error}") from None
    expected = inferred if isinstance(inferred, tuple) else (inferred,)
    found = tuple(x.type for x in op.results)
    if found != expected:
        has, gives = (", ".join(map(print_type, types)) or "none" for types in (found, expected))
        raise InvalidIR(f"has the types {has}, but its rule gives {gives}")


def _check_kernel(body: Graph) -> None:
    for position, op in enumerate(body.ops):
        with _about(op, position):
            _expect(op.name not in LAUNCH_LEVEL, "cannot be inside a kernel")
    with _about(body.outputs):
        is_stored = (x.op is not None and x.op.name == "materialize" for x in body.outputs)
        _expect(bool(body.outputs) and all(is_stored), "a kernel returns what it materializes")
        _expect(len(set(body.outputs)) == len(body.outputs), "a kernel returns a value twice")
    with _about(body.inputs):
        _expect(all(isinstance(x.type, TensorType) for x in body.inputs), "a kernel takes tensors")


def _check_host(op: Op, host: HostValues) -> None:
    host.add(op)
    for x in filter(is_on_host, op.results):
        _expect(not x.rank and not x.is_computed, "a host scalar is 0-d and in memory")
        if op.name == "materialize":
            _expect(op.operands[0] in host, "the host cannot compute its operand")


def _check_index(op: Op) -> None:
    shape = op.result.shape
    for axis, (coordinate, extent) in enumerate(
        zip(op.attrs["map"], op.operands[0].shape, strict=True)
    ):
        axes = [a for a, _ in coordinate.terms]
        _expect(axes == sorted(set(axes)), f"the terms of coordinate {axis} are not sorted")
        if 0 not in shape and is_static([coordinate, extent, [shape[a] for a in axes]]):
            least, greatest = reference.coordinate_range(coordinate, shape)
            problem = f"reads {least} to {greatest} along axis {axis}, of size {extent}"
            _expect(least >= 0 and greatest < extent, problem)


def _check_view(op: Op) -> None:
    base, view, offset = op.operands[0], op.result, op.attrs["offset"]
    # An input or a call's result may be a window on a larger storage; a fresh tensor is not.
    is_fresh = base.op is not None and base.op.name in ("materialize", "constant", "fused")
    if is_fresh and 0 not in view.shape and is_static([base.type, view.type, offset]):
        end = offset + sizes.span(view.shape, view.strides)
        _expect(offset >= 0 and end <= sizes.span(base.shape, base.strides), "leaves its base")


def _check_scalar(op: Op) -> None:
    value, dtype = op.attrs["value"], op.result.dtype
    if isinstance(value, int | float) and not dtype.is_floating_point:
        limits = None if dtype == torch.bool else torch.iinfo(dtype)
        least, greatest = (limits.min, limits.max) if limits else (0, 1)
        _expect(
            least <= value <= greatest and isinstance(value, int), f"{dtype} cannot hold {value}"
        )


def _check_call(op: Op) -> None:
    for leaf in leaves([op.attrs["args"], op.attrs["kwargs"]]):
        if isinstance(leaf, Operand):
            _expect(0 <= leaf.position < len(op.operands), f"has no operand {leaf.position}")


_CHECKS = {"index": _check_index, "view": _check_view, "scalar": _check_scalar, "call": _check_call}


def _is_stored_constant(x: Value) -> bool:
    while x.op is not None and x.op.name == "view":
        x = x.op.operands[0]
    return x.op is not None and x.op.name == "constant"


def _bind(values: Iterable[Value], bound: set[sympy.Symbol]) -> None:
    known = symbolic_sizes([x.type for x in values])
    while found := {determined_symbol(size, bound) for size in known} - {None}:
        bound.update(found)


def _expect_bound(tree: Any, bound: Set[sympy.Symbol]) -> None:
    for size in symbolic_sizes(tree):
        if unbound := size.free_symbols - bound:
            raise InvalidIR(f"no input gives a value to {', '.join(sorted(map(str, unbound)))}")


def _describe(position: int, op: Op) -> str:
    details = [op.name, op.origin.aten, str(op.origin.location or "")]
    return f"op {position} ({', '.join(filter(None, details))})"


def _expect(condition: bool, problem: str) -> None:
    if not condition:
        raise InvalidIR(problem)
