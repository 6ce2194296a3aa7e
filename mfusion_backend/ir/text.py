"""Prints a graph in the text form that `parse.py` reads back. `docs/ir.md` describes it."""

import base64
import json
import math
import struct
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import sympy
import torch

from mfusion_backend.ir import syntax, targets
from mfusion_backend.ir.graph import (
    Coordinate,
    Failure,
    Graph,
    Op,
    Operand,
    Origin,
    SizeType,
    TensorType,
    Type,
    Value,
)
from mfusion_backend.ir.sizes import Size

_MAX_LISTED_ELEMENTS = 256  # a larger constant prints as base64
_FUNCTION_NAMES = {function: name for name, function in syntax.SIZE_FUNCTIONS.items()}
_PRINTED_APART = ("map", "value", "data", "target", "args", "kwargs", "body")


def print_graph(graph: Graph, *, origins: bool = True, max_elements: int | None = None) -> str:
    """The graph as text. A constant with more than `max_elements` prints as `...`."""

    def printed(graph: Graph, keyword: str) -> str:
        opening = f"{keyword} {json.dumps(graph.name)}" if graph.name else keyword
        return "\n".join(_Printer(origins, max_elements).graph(graph, opening, "")) + "\n"

    bodies = (op.attrs["body"] for op in graph.ops if op.name == "fused")
    kernels = {body.name: body for body in bodies if body.name}
    return "\n".join([*(printed(x, "kernel") for x in kernels.values()), printed(graph, "graph")])


class _Printer:
    def __init__(self, origins: bool, max_elements: int | None) -> None:
        self.origins = origins
        self.max_elements = max_elements
        self.names: dict[Value, str] = {}
        self.count = 0

    def define(self, x: Value) -> str:
        self.names[x] = f"%{self.count}"
        self.count += 1
        return self.names[x]

    def use(self, x: Any) -> str:
        # Broken graphs print too: that is when the text is needed most.
        return self.names.get(x, "%undefined") if isinstance(x, Value) else _literal(x)

    def graph(self, graph: Graph, opening: str, indent: str) -> Iterator[str]:
        inputs = ", ".join(f"{self.define(x)}: {print_type(x.type)}" for x in graph.inputs)
        hints = sorted(f"{print_size(symbol)}={hint}" for symbol, hint in graph.hints.items())
        yield f"{opening}({inputs}){f' hints({_commas(hints)})' if hints else ''} {{"
        for op in graph.ops:
            yield from self.op(op, indent + "  ")
        yield f"{indent}  return {_commas(map(self.use, graph.outputs))}".rstrip()
        yield indent + "}"

    def op(self, op: Op, indent: str) -> Iterator[str]:
        words = [op.name, _commas(map(self.use, op.operands)), self.payload(op), *_attributes(op)]
        if op.results:
            words.insert(0, _commas(map(self.define, op.results)) + " =")
            words.append(": " + _commas(print_type(x.type) for x in op.results))
        line = indent + " ".join(filter(None, words))
        if self.origins and op.origin != Origin():
            line += "  @ " + _origin(op.origin)
        if op.name != "fused":
            yield line
            return
        if name := op.attrs["body"].name:
            yield f"{line} body {json.dumps(name)}"
            return
        # Nested graphs may share Value objects with the outer one, so they get their own scope.
        outer, self.names = self.names, {}
        yield from self.graph(op.attrs["body"], line + " body", indent)
        self.names = outer

    def payload(self, op: Op) -> str:
        match op.name:
            case "index":
                return f"[{_commas(map(_coordinate, op.attrs['map']))}]"
            case "scalar":
                return _literal(op.attrs["value"])
            case "constant":
                data = op.attrs["data"]
                is_elided = self.max_elements is not None and data.numel() > self.max_elements
                return "..." if is_elided else _data(data)
            case "call":
                keywords = (f"{key}={_literal(x)}" for key, x in op.attrs["kwargs"].items())
                arguments = _commas([*map(_literal, op.attrs["args"]), *keywords])
                return f"{_target(op.attrs['target'])}({arguments})"
        return ""


def _commas(items: Iterable[str]) -> str:
    return ", ".join(items)


def _attributes(op: Op) -> Iterator[str]:
    defaults = syntax.DEFAULTS.get(op.name, {})
    for key, value in sorted(op.attrs.items()):
        if key in _PRINTED_APART or key in syntax.IMPLIED_BY_TYPE.get(op.name, ()):
            continue
        if key not in defaults or value != defaults[key]:
            yield key if value is True else f"{key}={_literal(value)}"


def _origin(origin: Origin) -> str:
    words = [json.dumps(origin.aten)]
    if location := origin.location:
        words.append(f"at{_literal((location.file, location.line, location.code))}")
    if region := origin.region:
        flags = ", strict" * region.strict + ", backward" * region.backward
        words.append(f"region({region.number}, {json.dumps(region.name)}{flags})")
    return " ".join(words)


def print_type(type: Type) -> str:
    if isinstance(type, TensorType):
        strides = "" if type.strides is None else f"{{{_commas(map(print_size, type.strides))}}}"
        text = f"{syntax.dtype_name(type.dtype)}[{_commas(map(print_size, type.shape))}]{strides}"
        return f"host({text})" if type.on_host else text
    return f"size({print_size(type.size)})" if isinstance(type, SizeType) else "object"


def print_size(size: Size) -> str:
    if isinstance(size, int) or size.is_Number:
        return str(size)
    if size.is_Symbol:
        is_plain = syntax.PLAIN_SYMBOL.fullmatch(size.name)
        name = size.name if is_plain else "$" + json.dumps(size.name)
        return name if size.is_positive else name + "?"
    if size.is_Add:
        offset, terms = size.as_coeff_add()
        ordered = sorted(map(print_size, terms), key=lambda term: (term[0] == "-", term))
        return _sum([*ordered, str(offset)] if offset else ordered)
    if size.is_Mul:
        weight, factors = size.as_coeff_mul()
        return _scaled(int(weight), "*".join(sorted(map(_factor, factors))))
    if size.is_Pow:
        return f"{_factor(size.base)}**{size.exp}"
    name = _FUNCTION_NAMES.get(type(size), type(size).__name__)
    return f"{name}({_commas(map(print_size, size.args))})"


def _factor(size: Size) -> str:
    return f"({print_size(size)})" if isinstance(size, sympy.Add) else print_size(size)


def _scaled(step: Size, name: str) -> str:
    return name if step == 1 else f"-{name}" if step == -1 else f"{_factor(step)}*{name}"


def _sum(terms: list[str]) -> str:
    first, *rest = terms
    return first + "".join(f" - {t[1:]}" if t[0] == "-" else f" + {t}" for t in rest)


def _coordinate(coordinate: Coordinate) -> str:
    terms = [_scaled(step, f"i{axis}") for axis, step in coordinate.terms]
    if coordinate.offset != 0 or not terms:
        terms.append(print_size(coordinate.offset))
    return _sum(terms)


def _float(value: float) -> str:
    if not math.isnan(value):
        return repr(value)
    bits = struct.pack(">d", value)
    plain = {struct.pack(">d", math.nan): "nan", struct.pack(">d", -math.nan): "-nan"}
    return plain.get(bits, f'float_bits("{bits.hex()}")')


def _literal(value: Any) -> str:
    match value:
        case None | bool() | int():
            return str(value)
        case float():
            return _float(float(value))
        case complex():
            return f"complex({_float(value.real)}, {_float(value.imag)})"
        case str():
            return json.dumps(value)
        case sympy.Expr():
            return print_size(value)
        case Operand():
            return f"${value.position}"
        case list():
            return f"[{_commas(map(_literal, value))}]"
        case tuple():
            return f"({_commas(map(_literal, value))}{',' if len(value) == 1 else ''})"
        case dict():
            return f"{{{_commas(f'{_literal(k)}: {_literal(x)}' for k, x in value.items())}}}"
        case slice():
            return f"slice{_literal((value.start, value.stop, value.step))}"
        case Failure():
            return f"{value.exception.__name__}({json.dumps(value.message)})"
        case torch.device():
            return f"device({json.dumps(str(value))})"
        case torch.dtype() | torch.layout() | torch.memory_format():
            return str(value)
    return "..." if value is Ellipsis else _target(value)


def _target(target: Any) -> str:
    short = getattr(target, "__name__", type(target).__name__)
    return targets.target_name(target) or f"opaque({json.dumps(str(short))})"


def _data(data: torch.Tensor) -> str:
    if data.is_meta:
        return "..."
    flat = data.detach().cpu().resolve_conj().resolve_neg().flatten()
    if flat.numel() <= _MAX_LISTED_ELEMENTS and not flat.is_complex():
        numbers = flat.tolist()
        if flat.is_floating_point() and flat.dtype != torch.float64:
            numbers = [float(str(np.float32(number))) for number in numbers]  # the fewest digits
        # A list loses the payload of a NaN.
        if raw_bytes(torch.tensor(numbers, dtype=flat.dtype)) == raw_bytes(flat):
            return _literal(numbers)
    return f'base64("{base64.b64encode(raw_bytes(flat)).decode()}")'


def raw_bytes(data: torch.Tensor) -> bytes:
    """The elements in row-major order."""
    dense = torch.empty(data.numel(), dtype=data.dtype).copy_(data.detach().flatten())
    return dense.view(torch.uint8).numpy().tobytes()
