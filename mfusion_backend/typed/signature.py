"""What a typed function takes, in the records that csrc/signature.cpp reads and artifacts hold."""

import reprlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from mfusion_backend.runtime.device import dlpack_place
from mfusion_backend.runtime.linked import Record
from mfusion_backend.typed.errors import ArgumentError

NONE = -1
LARGEST = 2**63 - 1


class Declaration(NamedTuple):
    kind: str  # tensor, integer, float, constant, optional, sequence or mapping
    label: str
    text: str
    variable: int = NONE  # the size that an integer is, or else a choice
    objects: tuple[Any, ...] = ()  # dtypes, constants, a mapping's keys, or a sequence's type name
    items: tuple["Declaration", ...] = ()
    device: int = 0
    axes: tuple[tuple[int, int, int], ...] = ()  # (size or NONE, factor, offset)
    is_differentiable: bool = False

    @classmethod
    def from_record(cls, record: Record) -> "Declaration":
        flat = cls(*record)
        return flat._replace(items=tuple(map(cls.from_record, flat.items)))

    def present(self, choices: Sequence[int]) -> Iterator["Declaration"]:
        """Itself and all within it, in order. An optional one that is None has nothing within."""
        yield self
        if self.kind != "optional" or not choices[self.variable]:
            for item in self.items:
                yield from item.present(choices)

    def chosen(self, choices: Sequence[int]) -> Any:
        return self.objects[0 if self.variable == NONE else choices[self.variable]]


class Parameter(NamedTuple):
    name: str
    passing: str  # positional, either or keyword
    declaration: Declaration
    default: tuple[Any, ...]  # empty if it has none


class Size(NamedTuple):
    name: str
    least: int
    most: int
    typical: int


class Signature(NamedTuple):
    """A call's *inputs* are its sizes, then its tensors and floats, then the held tensors.

    A *choice* picks one of a few dtypes or constants, or says whether an argument is None.
    """

    name: str
    parameters: tuple[Parameter, ...]
    sizes: tuple[Size, ...]
    choices: tuple[str, ...]
    devices: tuple[torch.device, ...]

    @classmethod
    def from_record(cls, record: Record) -> "Signature":
        name, listed, sizes, choices, devices = record
        parameters = (Parameter(a, b, Declaration.from_record(c), d) for a, b, c, d in listed)
        return cls(name, tuple(parameters), tuple(Size(*x) for x in sizes), choices, devices)

    def for_launcher(self) -> Record:
        places = tuple(map(dlpack_place, self.devices))
        return (*self[:-1], places, ArgumentError, describe_value)

    def present(self, choices: Sequence[int]) -> list[Declaration]:
        return [x for parameter in self.parameters for x in parameter.declaration.present(choices)]

    def leaves(self, choices: Sequence[int]) -> dict[int, Declaration]:
        """The tensors and floats, by their position among the inputs."""
        leaves = (x for x in self.present(choices) if x.kind in ("tensor", "float"))
        return dict(enumerate(leaves, len(self.sizes)))

    def sizes_in_use(self, choices: Sequence[int]) -> set[int]:
        present = self.present(choices)
        integers = {x.variable for x in present if x.kind == "integer"}
        return (integers | {axis[0] for x in present for axis in x.axes}) - {NONE}

    def describe_call(self, choices: Sequence[int], sizes: Sequence[int]) -> str:
        values = {self.sizes[n].name: str(sizes[n]) for n in sorted(self.sizes_in_use(choices))}
        for x in self.present(choices):
            if x.kind in ("tensor", "constant") and len(x.objects) > 1:
                values[self.choices[x.variable]] = repr(x.chosen(choices))
            elif x.kind == "optional" and choices[x.variable]:
                values[x.label] = "None"
        return f"{self.name}({', '.join(f'{name}={value}' for name, value in values.items())})"


def describe_value(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return f"{type(value).__name__} {reprlib.repr(value)}"
    name = "Tensor" if type(value) is torch.nn.Parameter else type(value).__name__
    shape = "nested" if value.is_nested else list(value.shape)
    layout = "" if value.layout == torch.strided else f", {value.layout}"
    device = "" if value.is_cpu else f", device={value.device}"
    return f"{name}({shape}, {str(value.dtype).removeprefix('torch.')}{layout}{device})"
