"""Reads the text form that `text.py` prints. It never runs or imports what the text names."""

import base64
from collections.abc import Callable
from typing import Any

import sympy
import torch

from mfusion_backend.errors import InvalidIR
from mfusion_backend.ir import reference, sizes, syntax
from mfusion_backend.ir.graph import (
    DTYPES,
    Failure,
    Graph,
    Location,
    Op,
    Origin,
    Region,
    TensorType,
    Type,
    Value,
)
from mfusion_backend.ir.literals import LiteralReader
from mfusion_backend.ir.primitives import PRIMITIVES
from mfusion_backend.ir.text import print_size
from mfusion_backend.ir.tokens import ParseError, Token
from mfusion_backend.ir.verify import BrokenRule, verify, verify_types

__all__ = ["MAX_CONSTANT_BYTES", "File", "ParseError", "parse_graph", "parse_graphs"]

MAX_CONSTANT_BYTES = 64 * 2**20  # of all constants together, gaps between elements included

_FROM_TYPE: dict[str, Callable[[TensorType], Any]] = {
    "dtype": lambda type: type.dtype,
    "shape": lambda type: type.shape,
    "strides": lambda type: type.strides or (),
    "on_host": lambda type: type.on_host,
    "size": lambda type: sizes.product(type.shape),
}

_ATTRIBUTE_TYPES: dict[str, Any] = {
    "axes": tuple,
    "axis": int,
    "barrier": bool,
    "combine": str | None,
    "effects": bool,
    "failure": Failure,
    "implicit": bool,
    "offset": int | sympy.Expr,
    "reason": str | None,
    "skips_padding": bool,
    "stored": torch.dtype,
    "unpack": bool,
}


def parse_graph(text: str) -> Graph:
    """Raises `ParseError`, with a line and a column, for bad syntax or a broken type rule."""
    parser = _Parser(text)
    graph = parser.definition()
    parser.take("end", "the end of the text")
    return graph


class File:
    """The one or more graphs of a text. These are also verified, with the same kind of error."""

    def __init__(self, text: str) -> None:
        parser = _Parser(text)
        self.graphs: list[Graph] = []
        self._places = parser.places
        while not self.graphs or parser.next.kind != "end":
            self.graphs.append(parser.definition())
            try:
                verify(self.graphs[-1])
            except BrokenRule as broken:
                subject = (
                    broken.subject.origin if isinstance(broken.subject, Op) else broken.subject
                )
                parser.fail(broken.problem, parser.places[id(subject)])

    def place_of(self, origin: Origin) -> Token | None:
        """Passes keep an op's origin, so this also serves the ops that they make from it."""
        return self._places.get(id(origin))


def parse_graphs(text: str) -> list[Graph]:
    return File(text).graphs


class _Parser(LiteralReader):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.scope: dict[str, Value] = {}
        self.constant_bytes = 0
        self.kernels: dict[str, Graph] = {}
        self.unlaunched: dict[str, Token] = {}
        self.places: dict[int, Token] = {}  # by the id of an origin, the inputs or the outputs

    def definition(self) -> Graph:
        """A graph, after the kernels that it launches by name."""
        self.kernels = {}
        while self.accept("kernel"):
            start, name = self.next, self.string()
            if not name or name in self.kernels:
                self.fail("each kernel needs a name of its own", start)
            self.kernels[name], self.unlaunched[name] = self.graph(name), start
            self.end_line()
        self.expect("graph")
        graph = self.graph(self.string() if self.next.kind == "string" else "")
        self.end_line()
        for start in self.unlaunched.values():
            self.fail("the graph that follows does not launch this kernel", start)
        return graph

    def body(self) -> Graph:
        if self.next.kind != "string":
            return self.graph()
        start, name = self.next, self.string()
        if name not in self.kernels:
            self.fail(f"no kernel {start.text[:40]} comes before this graph", start)
        if self.unlaunched.pop(name, None) is None:  # or a short text could stand for a huge graph
            self.fail(f"the kernel {start.text[:40]} is launched twice", start)
        return self.kernels[name]

    def graph(self, name: str = "") -> Graph:
        outer, self.scope = self.scope, {}
        start, inputs = self.next, self.enclosed("()", self.input)
        hints = dict(self.enclosed("()", self.hint)) if self.accept("hints") else {}
        ops = []
        with self.nested():
            self.expect("{")
            self.end_line()
            while self.next.text != "return":
                ops.append(self.op())
                self.end_line()
            end = self.advance()
            outputs = [] if self.next.kind == "newline" else self.separated(self.output)
            self.end_line()
            self.expect("}")
        self.scope = outer
        self.places |= {id(inputs): start, id(outputs): end}
        return Graph(inputs, ops, outputs, hints, name)

    def input(self) -> Value:
        name = self.value_name()
        self.expect(":")
        return self.define(name, Value(self.type()))

    def hint(self) -> tuple[sympy.Symbol, int]:
        symbol = self.symbol()
        self.expect("=")
        start, hint = self.next, self.integer()
        if (symbol.is_positive and hint < 1) or abs(hint) >= 2**63:
            self.fail(f"{print_size(symbol)} cannot be {hint}", start)
        return symbol, hint

    def output(self) -> Any:
        return self.use() if self.next.kind == "value" else self.literal()

    def value_name(self) -> Token:
        return self.take("value", "a value such as %0")

    def define(self, name: Token, value: Value) -> Value:
        if name.text in self.scope:
            self.fail(f"{name.text} is defined twice", name)
        self.scope[name.text] = value
        return value

    def use(self) -> Value:
        name = self.value_name()
        if name.text not in self.scope:
            self.fail(f"{name.text} is not defined", name)
        return self.scope[name.text]

    def op(self) -> Op:
        results = self.separated(self.value_name) if self.next.kind == "value" else []
        if results:
            self.expect("=")
        name = self.take("name", "an op or 'return'")
        if name.text not in PRIMITIVES:
            self.fail(f"unknown op {name}", name)
        operands = self.separated(self.use) if self.next.kind == "value" else []
        attrs = {**syntax.DEFAULTS.get(name.text, {}), **self.payload(name), **self.attributes()}
        types = self.separated(self.type) if self.accept(":") else []
        if len(types) != len(results):
            self.fail(f"expected {len(results)} result types, found {len(types)}")
        origin = self.origin() if self.accept("@") else Origin()
        if name.text == "fused":
            self.expect("body")
            attrs["body"] = self.body()
        try:
            op = Op(name.text, operands, _with_implied(name.text, attrs, types), types, origin)
            if name.text == "constant":
                op.attrs = {**op.attrs, "data": self.tensor(attrs["data"], _tensor_type(types))}
            verify_types(op)
        except InvalidIR as problem:
            self.fail(f"{name.text}: {problem}", name)
        for result, value in zip(results, op.results, strict=True):
            self.define(result, value)
        self.places[id(origin)] = name
        return op

    def payload(self, name: Token) -> dict[str, Any]:
        match name.text:
            case "index":
                return {"map": tuple(self.enclosed("[]", self.coordinate))}
            case "scalar":
                return {"value": self.number()}
            case "constant":
                return {"data": self.elements()}
            case "call":
                target, arguments = self.target(), self.enclosed("()", self.argument)
                args = tuple(x for key, x in arguments if key is None)
                kwargs = {key: x for key, x in arguments if key is not None}
                return {"target": target, "args": args, "kwargs": kwargs}
        return {}

    def number(self) -> Any:
        start, value = self.next, self.literal()
        if not isinstance(value, int | float | sympy.Expr):
            self.fail(f"expected a number, found {start}", start)
        return value

    def argument(self) -> tuple[str | None, Any]:
        if self.after_next.text != "=":
            return None, self.literal()
        key = self.take("name", "a keyword").text
        self.expect("=")
        return key, self.literal()

    def attributes(self) -> dict[str, Any]:
        attrs = {}
        while self.next.kind == "name" and self.next.text != "body":
            key = self.advance()
            if key.text not in _ATTRIBUTE_TYPES:
                self.fail(f"unknown attribute {key}", key)
            if key.text in attrs:
                self.fail(f"{key.text} is given twice", key)
            value = attrs[key.text] = self.literal() if self.accept("=") else True
            expected = _ATTRIBUTE_TYPES[key.text]
            if not isinstance(value, expected) or (
                isinstance(value, bool) and expected is not bool
            ):
                self.fail(f"{key.text} cannot be {value!r}", key)
            if key.text == "axes" and not all(a is None or type(a) is int for a in value):
                self.fail("axes holds something other than integers and None", key)
        return attrs

    def origin(self) -> Origin:
        aten = self.string()
        location = self.parenthesized(self.location) if self.accept("at") else None
        region = self.parenthesized(self.region) if self.accept("region") else None
        return Origin(aten, location, region)

    def location(self) -> Location:
        file = self.string()
        self.expect(",")
        line = self.integer()
        self.expect(",")
        return Location(file, line, self.string())

    def region(self) -> Region:
        number = self.integer()
        self.expect(",")
        name = self.string()
        strict = backward = False
        while self.accept(","):
            if self.accept("backward"):
                backward = True
            else:
                self.expect("strict")
                strict = True
        return Region(number, name, strict, backward)

    def elements(self) -> list[Any] | bytes:
        start = self.next
        if start.text == "...":
            self.fail("the data of this constant was left out when the graph was printed")
        if not self.accept("base64"):
            return self.enclosed("[]", self.number)
        encoded = self.parenthesized(self.string)
        try:
            return base64.b64decode(encoded, validate=True)
        except ValueError:
            self.fail("bad base64", start)

    def tensor(self, elements: list[Any] | bytes, type: TensorType) -> torch.Tensor:
        dtype, shape, strides = type.dtype, type.shape, type.strides
        if strides is None or not all(isinstance(n, int) and n < 2**63 for n in shape + strides):
            raise InvalidIR("needs a static shape and static strides")
        if dtype not in DTYPES and not dtype.is_complex:
            raise InvalidIR(f"cannot hold {dtype}")
        self.constant_bytes += sizes.span(shape, strides) * dtype.itemsize
        if self.constant_bytes > MAX_CONSTANT_BYTES:
            raise InvalidIR(f"the constants take more than {MAX_CONSTANT_BYTES} bytes")
        expected = sizes.product(shape) * (dtype.itemsize if isinstance(elements, bytes) else 1)
        if len(elements) != expected:
            raise InvalidIR(f"its data has length {len(elements)}, but its type needs {expected}")
        try:
            if isinstance(elements, bytes) and elements:
                flat = torch.frombuffer(bytearray(elements), dtype=dtype)
            else:
                flat = torch.tensor(list(elements), dtype=dtype)
                if not dtype.is_floating_point and flat.tolist() != list(elements):
                    raise ValueError("an element would change")
            return reference.materialize(flat.view(shape), strides=strides)
        except (RuntimeError, TypeError, ValueError, OverflowError) as error:
            raise InvalidIR(f"its data does not fit its type: {error}") from None


def _tensor_type(types: list[Type]) -> TensorType:
    if len(types) != 1 or not isinstance(types[0], TensorType):
        raise InvalidIR("has one result, a tensor")
    return types[0]


def _with_implied(name: str, attrs: dict[str, Any], types: list[Type]) -> dict[str, Any]:
    return attrs | {
        key: tuple(types) if key == "types" else _FROM_TYPE[key](_tensor_type(types))
        for key in syntax.IMPLIED_BY_TYPE.get(name, ())
    }
