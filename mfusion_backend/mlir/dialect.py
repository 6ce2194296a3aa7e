"""Parses the Torch dialect with torch-mlir, and reads its types, constants and op names."""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from mfusion_backend.ir.targets import find_target
from mfusion_backend.ir.tokens import ParseError
from mfusion_backend.mlir.limits import check_limits
from mfusion_backend.torch_internals import OpOverload, schema_of

try:
    from torch_mlir import ir
    from torch_mlir.dialects.torch import register_dialect
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "reading Torch-dialect MLIR needs the torch-mlir package: "
        "pip install 'mfusion-backend[mlir]'",
        name=error.name,
    ) from error

__all__ = ["ir"]

# torch-mlir has no annotations to check against.
type Operation = Any  # its hash covers its operands, so one that is a key must not change
type Value = Any

BIND = "torch.bind_symbolic_shape"
LIST = "torch.prim.ListConstruct"
LITERAL = "torch.vtensor.literal"
OUTLINED = "mfusion.outlined"
SYMBOL = "torch.symbolic_int"

_ELEMENTS = {
    "i1": torch.bool,
    "ui8": torch.uint8,
    "bf16": torch.bfloat16,
    **{f"si{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"f{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"complex<f{bits}>": getattr(torch, f"complex{2 * bits}") for bits in (32, 64)},
}
# The dialect gives these as the integers of PyTorch's C++ enums.
ENUMS: dict[str, dict[int, Any]] = {
    "ScalarType": {
        **dict(enumerate((torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64))),
        **dict(enumerate((torch.float16, torch.float32, torch.float64), 5)),
        **{9: torch.complex64, 10: torch.complex128, 11: torch.bool, 15: torch.bfloat16},
    },
    "Layout": {0: torch.strided},
    "MemoryFormat": {
        **dict(enumerate((torch.contiguous_format, torch.preserve_format))),
        **{2: torch.channels_last, 3: torch.channels_last_3d},
    },
}
_VALUE_TENSOR = re.compile(r"!torch\.vtensor(?:<(?:\*|\[([\d?,]*)\]),(.+)>)?")
_IMMUTABLE = re.compile(
    r"!torch\.(optional<)?(vtensor(<.*>)?|int|float|bool|number|none|str|Device)(?(1)>)"
)
_READERS = (LIST, "torch.prim.ListUnpack", "func.return")
_RENAMED = {
    # A value tensor has no strides, so the dialect may view what PyTorch would have to copy.
    "aten.view": "aten.reshape",
    "aten._unsafe_view": "aten.reshape",
    "aten.index.Tensor_hacked_twin": "aten.index.Tensor",
    "aten.index_put.hacked_twin": "aten.index_put",
}


def parse(text: str) -> Any:
    """A verified module. Raises `ParseError`."""
    text = text.removeprefix("\ufeff")
    check_limits(text)
    context = ir.Context()
    context.enable_multithreading(False)
    context.allow_unregistered_dialects = True
    register_dialect(context)
    try:
        return ir.Module.parse(text, context)
    except ir.MLIRError as error:
        first = error.error_diagnostics[0]
        file, line, column = place_of(first.location)
        problem = first.message.splitlines()[0].strip()[:500]
        raise ParseError(line, column, problem + (f" (in {file})" if file else "")) from None


def place_of(location: Any) -> tuple[str, int, int]:
    """Its file, line and column. The file is empty unless the text gave a location of its own."""
    found = re.search(r'"((?:[^"\\]|\\.)*)":(\d+):(\d+)', str(location))
    file, line, column = found.groups() if found else ("-", 1, 1)
    return "" if file == "-" else file, int(line), int(column)


def functions(module: Operation) -> Iterator[Operation]:
    for op in operations(module):
        if op.name == "builtin.module":
            yield from functions(op)
        elif op.name == "func.func":
            yield op


def name_of(function: Operation) -> str:
    return str(function.attributes["sym_name"].value)


def is_private(function: Operation) -> bool:
    attributes = function.attributes
    return "sym_visibility" in attributes and attributes["sym_visibility"].value == "private"


def is_straight(function: Operation) -> bool:
    """Whether it has a body, and that body has no branches."""
    return len(function.regions[0].blocks) == 1 and operations(function)[-1].name == "func.return"


def operations(parent: Operation) -> list[Operation]:
    return [op.operation for op in parent.regions[0].blocks[0]]


def arguments(function: Operation) -> list[Value]:
    return list(function.regions[0].blocks[0].arguments)


def maker(value: Value) -> Operation | None:
    owner = value.owner
    return None if isinstance(owner, ir.Block) else owner.operation


def users(value: Value) -> list[Operation]:
    return [use.owner.operation for use in value.uses]


def needs(op: Operation) -> list[Value]:
    """Its operands, and the values from outside that its regions use."""
    found, own = list(op.operands), set()
    for block in (block for region in op.regions for block in region):
        own.update(block.arguments)
        for inner in block:
            own.update(inner.results)
            found += needs(inner)
    return [x for x in found if x not in own]


def bindings(function: Operation) -> dict[Value, Operation]:
    return {op.operands[0]: op for op in operations(function) if op.name == BIND}


def bound_sizes(binding: Operation) -> list[Any]:
    """An affine expression for each axis. Its symbols are the binding's further operands."""
    return list(binding.attributes["shape_expressions"].value.results)


@dataclass(frozen=True)
class Declared:
    """The type of a value tensor. None stands for what it leaves open."""

    dtype: torch.dtype | None
    shape: tuple[int | None, ...] | None


def declared(value: Value) -> Declared | None:
    """None for all but a value tensor with a dense layout and a known or open dtype."""
    return _declared(str(value.type))


@functools.lru_cache(maxsize=1024)
def _declared(type: str) -> Declared | None:
    found = _VALUE_TENSOR.fullmatch(type)
    if found is None or found[2] not in (None, "unk", *_ELEMENTS):
        return None
    extents = (None if n == "?" else int(n) for n in (found[1] or "").split(",") if n)
    return Declared(_ELEMENTS.get(found[2]), None if found[1] is None else tuple(extents))


def is_constant(op: Operation) -> bool:
    return bool(op.name.startswith("torch.constant."))


def constant_of(op: Operation) -> Any:
    if op.name == "torch.constant.none":
        return None
    # Types name no device, so every tensor is taken to be on the one that kernels run on.
    is_device = op.name == "torch.constant.device"
    return torch.device("cpu") if is_device else op.attributes["value"].value


def integer_of(value: Value) -> int | None:
    op = maker(value)
    return constant_of(op) if op is not None and op.name == "torch.constant.int" else None


def insert_integer(number: int, before: Operation) -> Value:
    attributes = {"value": ir.IntegerAttr.get(ir.IntegerType.get_signless(64), number)}
    return insert(
        "torch.constant.int", [], [ir.Type.parse("!torch.int")], before, attributes
    ).result


def insert(
    name: str,
    operands: list[Value],
    types: list[Any],
    before: Operation,
    attributes: dict[str, Any] | None = None,
) -> Operation:
    place = ir.InsertionPoint(before)
    op = ir.Operation.create(name, types, operands, attributes, loc=before.location, ip=place)
    return op.operation


def torch_name(op: Operation) -> str:
    """Such as "aten.add.Tensor", also for an op that torch-mlir wraps because it lacks it."""
    name = op.attributes["name"].value if op.name == "torch.operator" else op.name
    return str(name.removeprefix("torch."))


def operator_of(op: Operation) -> OpOverload | None:
    """PyTorch's operator, unless there is none or it changes an operand."""
    found = _operator(torch_name(op)) if op.name.startswith("torch.") else None
    fits = found is not None and len(schema_of(found).arguments) == len(op.operands)
    return found if fits and not len(op.regions) else None


def _operator(name: str) -> OpOverload | None:
    name = _RENAMED.get(name, name)
    found = find_target(name if name.count(".") > 1 else f"{name}.default")
    return found if isinstance(found, OpOverload) and not schema_of(found).is_mutable else None


def changing(function: Operation) -> set[Value]:
    """The values that an op may update in place: all but numbers, value tensors and some lists."""
    found = {x for x in arguments(function) if not _IMMUTABLE.fullmatch(str(x.type))}
    for op in operations(function):
        # A custom operator gets a copy of a list.
        is_custom = op.name == "torch.operator" and not torch_name(op).startswith(("aten", "prim"))
        only_reads = op.name in _READERS or is_custom or operator_of(op) is not None
        for x in op.results if only_reads else (*needs(op), *op.results):
            type = str(x.type)
            is_own_list = only_reads and _IMMUTABLE.fullmatch(re.sub(r"list<(.*)>", r"\1", type))
            if not is_own_list and not _IMMUTABLE.fullmatch(type):
                found.add(x)
    return found
