"""Turns a function of the Torch dialect into an ATen graph, by running it on fake tensors.

An op's operands follow the schema of the PyTorch operator of the same name, so there is no table
of ops. One that cannot be run this way becomes a call whose results have their declared types.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from mfusion_backend.backend import MAX_GRAPH_NODES
from mfusion_backend.errors import SET_ASIDE, GraphTooLarge
from mfusion_backend.frontend import calls
from mfusion_backend.frontend.lowerings import find_lowering
from mfusion_backend.frontend.origins import origin_of
from mfusion_backend.ir.graph import Location
from mfusion_backend.ir.symbols import leaves
from mfusion_backend.ir.targets import foreign
from mfusion_backend.mlir import dialect, literals
from mfusion_backend.mlir.assumptions import SizeDependent
from mfusion_backend.mlir.dialect import Operation, Value
from mfusion_backend.mlir.examples import Examples, Unknown
from mfusion_backend.mlir.recording import Recorder, Untraceable
from mfusion_backend.torch_internals import (
    OpOverload,
    enable_python_dispatcher,
    quiet_fake_tensors,
    schema_of,
    sym_sqrt,
)

aten = torch.ops.aten
MAX_CALL_DEPTH = 32
_NUMBER = int | float | torch.SymInt | torch.SymFloat | torch.SymBool


def _integer(x: Any) -> Any:
    if isinstance(x, torch.SymFloat | torch.SymBool):
        raise Untraceable("it rounds a number that is known only as it runs")
    return x if isinstance(x, torch.SymInt) else int(x)


# By the op's name without its overload. They apply where no operand is a tensor.
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{f"aten.{x}": getattr(operator, x) for x in ("add", "sub", "mul", "neg", "floordiv")},
    **{f"aten.{x}": getattr(operator, x) for x in ("eq", "ne", "lt", "le", "gt", "ge")},
    "aten.div": operator.truediv,
    "aten.remainder": operator.mod,
    "aten.sqrt": sym_sqrt,
    "aten.Int": _integer,
    "aten.Float": torch.sym_float,
    "aten.__not__": torch.sym_not,
    "prim.min": torch.sym_min,
    "prim.max": torch.sym_max,
}
# These have no operator that a graph can hold, or another one has the lowering.
_IN_PYTHON: dict[str, Callable[..., Any]] = {
    "prim.ListConstruct": lambda *items: list(items),
    "prim.ListUnpack": tuple,
    "derefine": lambda x: x,
    "tensor_static_info_cast": lambda x: x,
    "aten.__getitem__.t": operator.getitem,
    "aten.len.t": len,
    "aten.size": lambda x: list(x.shape),
    "aten.size.int": torch.Tensor.size,
    "aten.sym_size.int": torch.Tensor.size,
    "aten._shape_as_tensor": lambda x: _tensor_of(list(x.shape), torch.int64),
    "aten.numel": torch.Tensor.numel,
    "aten.dim": torch.Tensor.dim,
    "prims.squeeze": aten.squeeze.dims,
    "prims.collapse": aten.flatten.using_ints,
    "prims.split_dim": lambda x, axis, outer: x.unflatten(axis, (outer, -1)),
    "prims.view_of": lambda x: x,
    "prims.sqrt": aten.sqrt.default,
}
_ASSERT = "torch.runtime.assert"
_FROM_NUMBER = ("prim.NumToTensor.Scalar", "aten.tensor", "aten.tensor.int", "aten.tensor.float")


@dataclass
class Program:
    module: fx.GraphModule
    ops: dict[Location | None, Operation] = field(default_factory=dict)  # by their nodes' origin
    fixed: list[Operation] = field(default_factory=list)  # they may have effects
    weights: set[Operation] = field(default_factory=set)  # literals that became inputs
    computing: set[Operation] = field(default_factory=set)  # not views, lists or numbers


def read_function(
    function: Operation,
    file: str,
    *,
    callees: Mapping[str, Operation] | None = None,
    weight_bytes: int = 0,
) -> Program:
    """Calls of `callees` are inlined. Literals past `weight_bytes` become further inputs."""
    reader = _Reader(file, callees or {}, weight_bytes)
    recorder, bindings = reader.recorder, dialect.bindings(function)
    # In inference mode composites would arrive whole.
    with quiet_fake_tensors(), torch.inference_mode(False), torch.autocast("cpu", enabled=False):
        inputs = [reader.input(x, bindings.get(x)) for x in dialect.arguments(function)]
        outputs = reader.run(function, inputs)
    recorder.graph.output(tuple(map(reader.single, outputs)))
    return reader.program


class _Reader:
    def __init__(self, file: str, callees: Mapping[str, Operation], weight_bytes: int) -> None:
        self.file = file
        self.callees = callees
        self.weight_bytes = weight_bytes
        self.examples = Examples()
        self.recorder = Recorder()
        self.program = Program(self.recorder.module)
        self.callers: list[Operation] = []
        self.changing: set[Value] = set()
        self.count = 0
        self.places: dict[tuple[str, int], int] = {}

    def input(self, value: Value, binding: Operation | None = None) -> Any:
        is_integer = str(value.type) == "!torch.int"
        example = self.examples.integer() if is_integer else self.examples.of(value, binding)
        self.recorder.add("placeholder", f"input{len(self.recorder.nodes)}", example)
        return example

    def single(self, example: Any) -> Any:
        """A list is returned as one object."""
        if isinstance(example, list):
            node = self.recorder.call(operator.add, (example, []), {}, Unknown())
            node.meta[SET_ASIDE] = "it builds a list"
            return node
        return self.recorder.refer(example)

    def run(self, function: Operation, inputs: Sequence[Any]) -> list[Any]:
        values = dict(zip(dialect.arguments(function), inputs, strict=True))
        bindings = dialect.bindings(function)
        *ops, end = dialect.operations(function)
        self.count += len(ops) + 1
        if self.count > MAX_GRAPH_NODES:
            raise GraphTooLarge(f"a function has more than {MAX_GRAPH_NODES:,} ops; split it")
        self.callers.append(function)
        self.changing |= dialect.changing(function)
        for op in ops:
            if op.name != dialect.BIND:
                results = self.step(op, [values[x] for x in dialect.needs(op)], bindings)
                values.update(zip(op.results, results, strict=True))
        self.callers.pop()
        return [values[x] for x in end.operands]

    def step(
        self, op: Operation, operands: list[Any], bindings: Mapping[Value, Operation]
    ) -> Sequence[Any]:
        if dialect.is_constant(op):
            return [dialect.constant_of(op)]
        if op.name == dialect.SYMBOL:
            return [self.examples.symbol(op)]
        callee = self.callees.get(op.attributes["callee"].value) if op.name == "func.call" else None
        if callee and callee not in self.callers and len(self.callers) < MAX_CALL_DEPTH:
            return self.run(callee, operands)
        recorder, start = self.recorder, len(self.recorder.nodes)
        recorder.meta = {"stack_trace": self.stack_trace(op)}
        try:
            results = self.literal(op) if op.name == dialect.LITERAL else self.trace(op, operands)
        except Exception as error:  # PyTorch raises many kinds for operands that it does not take
            recorder.undo(start)
            results = [self.examples.of(x, bindings.get(x)) for x in op.results]
            self.set_aside(op, operands, results, error)
        self.note(op, recorder.nodes[start:])
        return results

    def stack_trace(self, op: Operation) -> str:
        """Differs for each op, so that an origin in the IR leads back to its op."""
        file, line, _ = dialect.place_of(op.location)
        place = " ".join((file or self.file).split()), line
        count = self.places[place] = self.places.get(place, 0) + 1
        number = f" ({count})" if count > 1 else ""
        return f'File "{place[0]}", line {line}, in _\n{"".join(op.name.split())}{number}'

    def note(self, op: Operation, nodes: Sequence[fx.Node]) -> None:
        if nodes:
            self.program.ops[origin_of(nodes[0]).location] = op
        called = [node for node in nodes if node.op == "call_function"]
        for node in filter(calls.has_effects, called):  # such as a dropout, which stays whole
            node.meta.setdefault(SET_ASIDE, "it has side effects")
        if op.name == _ASSERT or any(SET_ASIDE in node.meta for node in called):
            self.program.fixed.append(op)
        if any(map(_computes, called)):
            self.program.computing.add(op)

    def literal(self, op: Operation) -> list[Any]:
        type = dialect.declared(op.result)
        if type is None or type.dtype is None or type.shape is None:
            raise Untraceable("no kernel takes its type")
        shape = tuple(n or 0 for n in type.shape)
        if (number := literals.repeated_number(op)) is not None:
            with self.examples.mode, self.recorder:
                return [torch.full(shape, number, dtype=type.dtype, device="cpu")]
        size = math.prod(shape) * type.dtype.itemsize
        data = literals.data_of(op, type.dtype, shape) if size < self.weight_bytes else None
        if data is None:
            self.program.weights.add(op)
            return [self.input(op.result)]
        self.weight_bytes -= size
        name, example = f"weight{len(self.recorder.nodes)}", self.examples.of(op.result, None)
        self.recorder.module.register_buffer(name, data)
        self.recorder.add("get_attr", name, example).meta["original_aten"] = "literal"
        return [example]

    def trace(self, op: Operation, operands: list[Any]) -> Sequence[Any]:
        name = dialect.torch_name(op)
        is_list = op.name == dialect.LIST
        if not is_list and any(isinstance(x, Unknown) for x in leaves(operands)):
            raise Untraceable("it takes a value that is known only as it runs")
        if len(op.regions) or not self.changing.isdisjoint(op.results):
            raise Untraceable("it has a body, or gives a value that may change")
        with self.examples.mode, enable_python_dispatcher(), self.recorder:
            result = self.compute(op, name, operands)
        results = list(result) if isinstance(result, tuple) else [result][: len(op.results)]
        for value, example in zip(op.results, results, strict=True):
            _expect_declared(value, example)
        return results

    def compute(self, op: Operation, name: str, operands: list[Any]) -> Any:
        has_tensor = any(isinstance(x, torch.Tensor) for x in leaves(operands))
        if name in _IN_PYTHON:
            return _IN_PYTHON[name](*operands)
        if name in _FROM_NUMBER and (type := dialect.declared(op.result)):
            return _tensor_of(operands[0], type.dtype)
        if op.name == _ASSERT:
            if operands[0] is not True:
                arguments = (operands[0], op.attributes["message"].value)
                self.recorder.call(aten._assert_scalar.default, arguments, {}, None)
            return None
        function = _ARITHMETIC.get(".".join(name.split(".")[:2]))
        if function and all(isinstance(x, _NUMBER) for x in operands):
            return self.arithmetic(function, operands)
        target = dialect.operator_of(op)
        if target is None:
            raise Untraceable("PyTorch has no such operator")
        # Any other would really run, since fake tensors take only what reaches the dispatcher.
        gives_tensors = all("Tensor" in str(x.type) for x in schema_of(target).returns)
        if not (len(op.results) and gives_tensors and (has_tensor or find_lowering(target))):
            raise Untraceable("it has no lowering")
        if target is aten.slice.Tensor:
            _expect_unclamped(*operands[:4])
        args, kwargs = _arguments(target, operands)
        return target(*args, **kwargs)

    def arithmetic(self, function: Callable[..., Any], operands: list[Any]) -> Any:
        result = function(*operands)
        if isinstance(result, torch.SymBool) and statically_known_true(result):
            return True
        if isinstance(result, torch.SymFloat | torch.SymBool) and result is not operands[0]:
            self.recorder.call(function, operands, {}, result)
        return result

    def set_aside(
        self, op: Operation, operands: list[Any], results: list[Any], error: Exception
    ) -> None:
        target, name = dialect.operator_of(op), dialect.torch_name(op)
        example = results[0] if len(results) == 1 else results or None
        # The choice between kernels and the library needs sound shapes for each op that it knows.
        values = zip((*dialect.needs(op), *op.results), (*operands, *results), strict=True)
        is_odd = any(isinstance(x, Unknown) and "tensor" in str(y.type) for y, x in values)
        is_odd |= calls.is_library_call(target) and not calls.is_random(target)
        if op.name == dialect.LIST:
            node = self.recorder.call(operator.add, (operands, []), {}, example)
        elif target is not None and not is_odd and _has_known_enums(target, operands):
            node = self.recorder.call(target, *_arguments(target, operands), example)
        else:
            node = self.recorder.call(foreign, (name, *operands), {}, example)
            node.meta["original_aten"] = name
        first_line = str(error).partition("\n")[0][:200]
        is_ours = isinstance(error, Untraceable | SizeDependent)
        node.meta[SET_ASIDE] = first_line if is_ours else f"PyTorch cannot trace it ({first_line})"


def _tensor_of(data: Any, dtype: torch.dtype | None) -> torch.Tensor:
    """`torch.tensor` and `torch.scalar_tensor` would replace a symbolic size by its hint."""
    if isinstance(data, list):
        return torch.stack([_tensor_of(item, dtype) for item in data])
    return torch.full((), data, dtype=dtype, device="cpu")


def _computes(node: fx.Node) -> bool:
    gives_tensor = any(isinstance(x, torch.Tensor) for x in leaves(node.meta["val"]))
    is_view = not isinstance(node.target, OpOverload) or node.target.is_view
    return gives_tensor and not is_view


def _enum(argument: Any) -> dict[int, Any] | None:
    return dialect.ENUMS.get(str(argument.real_type).removeprefix("Optional[").removesuffix("]"))


def _has_known_enums(target: OpOverload, operands: Sequence[Any]) -> bool:
    pairs = zip(map(_enum, schema_of(target).arguments), operands, strict=True)
    return all(x is None or (type(x) is int and x in enum) for enum, x in pairs if enum)


def _arguments(target: OpOverload, operands: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
    if not _has_known_enums(target, operands):
        raise Untraceable("it takes a dtype or a layout that kernels lack")
    args, kwargs = [], {}
    for argument, x in zip(schema_of(target).arguments, operands, strict=True):
        if x is not None and (enum := _enum(argument)):
            x = enum[x]
        if argument.kwarg_only:
            kwargs[argument.name] = x
        else:
            args.append(x)
    return args, kwargs


def _expect_unclamped(x: torch.Tensor, axis: int, *ends: Any) -> None:
    """Tracing would otherwise take the typical size's side of the question for every size."""
    size = x.shape[axis]
    for end in ends if isinstance(size, torch.SymInt) or torch.SymInt in map(type, ends) else ():
        is_open = end is None or statically_known_true(end >= 2**63 - 1)
        if not is_open and not statically_known_true((-size <= end) & (end <= size)):
            raise Untraceable("its bounds may lie outside a dynamic axis")


def _expect_declared(value: Value, example: Any) -> None:
    type = dialect.declared(value)
    if type is None:
        if isinstance(example, torch.Tensor) and str(value.type).startswith("!torch.vtensor"):
            raise Untraceable("no kernel takes its type")
        return
    shape = example.shape if type.shape is None else type.shape
    fits = type.dtype in (None, example.dtype) and len(shape) == example.dim()
    if not fits or any(n is not None and n != m for n, m in zip(shape, example.shape, strict=True)):
        raise Untraceable("its declared type is not the one that PyTorch gives it")
