"""Moves each group of a function into a function of its own."""

import itertools
from collections.abc import Mapping, Sequence

from mfusion_backend.mlir import dialect
from mfusion_backend.mlir.dialect import Operation, Value, ir
from mfusion_backend.mlir.groups import Group, Step


def outline(function: Operation, steps: Sequence[Step], fusion_type: str) -> None:
    old, bindings = dialect.operations(function), dialect.bindings(function)
    symbols = ir.SymbolTable(function.parent)
    names = (f"{dialect.name_of(function)}_fused_{number}" for number in itertools.count())
    free = (name for name in names if name not in symbols)
    callees = {
        step: _define(step, next(free), fusion_type, function, bindings)
        for step in steps
        if isinstance(step, Group)
    }
    body = _Body(function.regions[0].blocks[0], bindings)
    body.values = {x: x for x in dialect.arguments(function)}
    body.bind(dialect.arguments(function))
    for step in steps:
        if isinstance(step, Group):
            body.call(callees[step], step)
        elif step.name != dialect.SYMBOL:
            body.copy(step)
    for op in reversed(old):
        op.erase()


def _define(
    group: Group,
    name: str,
    fusion_type: str,
    caller: Operation,
    bindings: Mapping[Value, Operation],
) -> str:
    taken, given = ([x.type for x in values] for values in (group.inputs, group.outputs))
    attributes = {
        "sym_name": ir.StringAttr.get(name),
        "sym_visibility": ir.StringAttr.get("private"),
        "function_type": ir.TypeAttr.get(ir.FunctionType.get(taken, given)),
        "mfusion.fusion_type": ir.StringAttr.get(fusion_type),
        dialect.OUTLINED: ir.UnitAttr.get(),
    }
    with group.ops[-1].location:
        place = ir.InsertionPoint(caller)
        function = ir.Operation.create("func.func", attributes=attributes, regions=1, ip=place)
        block = function.regions[0].blocks.append(*taken)
        # A binding may only use symbols that an argument's sizes give a value to.
        known = {y for x in group.inputs if x in bindings for y in _symbols(bindings[x])}
        values = (*group.inputs, *(x for op in group.ops for x in op.results))
        own = {x: bindings[x] for x in values if x in bindings}
        body = _Body(block, {x: op for x, op in own.items() if known.issuperset(_symbols(op))})
        body.values = dict(zip(group.inputs, block.arguments, strict=True))
        body.bind(group.inputs)
        for op in group.ops:
            body.copy(op)
        results = [body.values[x] for x in group.outputs]
        ir.Operation.create("func.return", operands=results, ip=body.end)
    return name


def _symbols(binding: Operation) -> list[Value]:
    return list(binding.operands)[1:]


class _Body:
    """Fills a block with copies of ops."""

    def __init__(self, block: ir.Block, bindings: Mapping[Value, Operation]) -> None:
        ops = list(block)  # old ones, which are erased later
        self.end = ir.InsertionPoint(ops[0]) if ops else ir.InsertionPoint(block)
        self.bindings = bindings
        self.values: dict[Value, Value] = {}
        self.symbols: dict[Value, Value] = {}

    def value(self, old: Value) -> Value:
        return self.values[old] if old in self.values else self.symbol(old)

    def copy(self, op: Operation) -> None:
        operands = {x: self.value(x) for x in dialect.needs(op)}
        new = op.clone(self.end).operation
        _replace_operands(new, operands)
        self.define(op.results, new.results)

    def call(self, callee: str, group: Group) -> None:
        call = ir.Operation.create(
            "func.call",
            [x.type for x in group.outputs],
            [self.value(x) for x in group.inputs],
            {"callee": ir.FlatSymbolRefAttr.get(callee)},
            loc=group.ops[-1].location,
            ip=self.end,
        )
        self.define(group.outputs, call.results)

    def define(self, old: Sequence[Value], new: Sequence[Value]) -> None:
        self.values.update(zip(old, new, strict=True))
        self.bind(old)

    def bind(self, values: Sequence[Value]) -> None:
        for x in values:
            if x in self.bindings:
                binding = self.bindings[x]
                symbols = {y: self.symbol(y) for y in _symbols(binding)}
                _replace_operands(binding.clone(self.end), {x: self.values[x], **symbols})

    def symbol(self, old: Value) -> Value:
        """It is copied on first use, even if it is an argument too: a binding needs its op."""
        if old not in self.symbols:
            self.symbols[old] = old.owner.clone(self.end).result
        return self.symbols[old]


def _replace_operands(op: Operation, values: Mapping[Value, Value]) -> None:
    for position, x in enumerate(list(op.operands)):
        if x in values:
            op.operands[position] = values[x]
    for inner in (inner for region in op.regions for block in region for inner in block):
        _replace_operands(inner, values)
