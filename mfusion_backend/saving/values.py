"""The values in a program, as JSON. A tuple is an array; `{kind: fields}` is any other object."""

import builtins
import math
import struct
from collections.abc import Callable, Mapping
from typing import Any

import torch

from mfusion_backend.saving import functions
from mfusion_backend.saving.archive import ArtifactError, Reader, Writer
from mfusion_backend.saving.targets import Needs, check_needs
from mfusion_backend.saving.tensors import read_tensors, write_tensors
from mfusion_backend.torch_internals import HigherOrderOperator, OpOverload, builtin_of

_PLAIN = (int, str, bool, type(None))
_ENUMERATIONS = (torch.dtype, torch.layout, torch.memory_format)


def exception_name(kind: type[BaseException]) -> str:
    """Of its nearest built-in base."""
    return next(base.__name__ for base in kind.__mro__ if base.__module__ == "builtins")


class Encoder:
    def __init__(self, archive: Writer) -> None:
        self.archive = archive
        self.needs = Needs()
        self._tensors: dict[int, tuple[int, torch.Tensor]] = {}

    def finish(self, contents: dict[str, Any]) -> None:
        tensors = write_tensors([x for _, x in self._tensors.values()], self.archive, self.encode)
        self.archive.add_manifest({"needs": self.needs.describe(), "tensors": tensors, **contents})

    def encode(self, value: Any, known: Mapping[int, Any] = {}) -> Any:
        """`known` has the encodings of some objects, by their id."""

        def each(items: Any) -> list[Any]:
            return [x if type(x) in _PLAIN else one(x) for x in items]

        def one(x: Any) -> Any:
            if id(x) in known:
                return known[id(x)]
            if isinstance(x, tuple):
                return each(x)
            if isinstance(x, list):
                return {"list": each(x)}
            if isinstance(x, dict):
                return {"dict": each(x.items())}
            if isinstance(x, slice):
                return {"slice": each((x.start, x.stop, x.step))}
            if isinstance(x, complex):
                return {"complex": each((x.real, x.imag))}
            return self._leaf(x)

        return one(value)

    def operator(self, op: OpOverload | HigherOrderOperator) -> str:
        self.needs.operators.add(name := functions.operator_name(op))
        return name

    def _leaf(self, x: Any) -> Any:
        if type(x) in _PLAIN:
            return x
        if isinstance(x, float):
            return x if math.isfinite(x) else {"float_bits": struct.pack(">d", x).hex()}
        if x is Ellipsis:
            return {"ellipsis": None}
        if isinstance(x, _ENUMERATIONS):
            return {"torch": str(x).removeprefix("torch.")}
        if isinstance(x, torch.device):
            self.needs.add_device(x)
            return {"device": str(x)}
        if isinstance(x, torch.Tensor):
            return {"tensor": self._tensor(x)}
        if isinstance(x, OpOverload | HigherOrderOperator):
            return {"operator": self.operator(x)}
        if isinstance(x, type) and issubclass(x, Exception):
            return {"exception": exception_name(x)}
        if name := functions.name_of(x):
            return {"function": name}
        if isinstance(x, torch.fx.GraphModule):
            raise ArtifactError(
                "this function cannot be saved: PyTorch runs a part of it as Python code, as it "
                "does for torch.cond and torch.while_loop. Compile each branch or body by itself"
            )
        raise ArtifactError(
            f"this function cannot be saved: it uses the Python object {x!r}. An artifact holds "
            "tensors, numbers, strings and calls of the operators in torch.ops"
        )

    def _tensor(self, tensor: torch.Tensor) -> int:
        # The tensor is kept, so its id stays its own.
        return self._tensors.setdefault(id(tensor), (len(self._tensors), tensor))[0]


class Decoder:
    def __init__(self, archive: Reader, device: torch.device | None = None) -> None:
        """`device` stands for the saved device of its type."""
        self.archive = archive
        self._device = device
        self._kinds: dict[str, Callable[[Any], Any]] = {
            "list": lambda items: list(self.decode(items)),
            "dict": lambda items: dict(self.decode(items)),
            "slice": lambda items: slice(*self.decode(items)),
            "complex": lambda items: complex(*self.decode(items)),
            "float_bits": lambda digits: struct.unpack(">d", bytes.fromhex(digits))[0],
            "ellipsis": lambda _: Ellipsis,
            "torch": _enumerator,
            "device": self.device,
            "tensor": lambda number: self.tensors[number],
            "operator": functions.find_operator,
            "builtin": lambda name: builtin_of(functions.find_operator(name)),
            "exception": _exception,
            "function": functions.find_function,
        }
        check_needs(archive.manifest["needs"], archive.name, self.device)
        self.tensors = read_tensors(archive, self.decode)

    def decode(self, value: Any, further: Mapping[str, Callable[[Any], Any]] = {}) -> Any:
        """`further` has the functions that build some more kinds of object."""
        kinds = {**self._kinds, **further} if further else self._kinds

        def one(x: Any) -> Any:
            if type(x) is list:
                return tuple([item if type(item) in _PLAIN else one(item) for item in x])
            if type(x) is dict:
                ((kind, fields),) = x.items()
                return kinds[kind](fields)
            return x

        return one(value)

    def device(self, name: str) -> torch.device:
        is_moved = self._device is not None and self._device.type == name.partition(":")[0]
        return self._device if self._device and is_moved else torch.device(name)


def _enumerator(name: str) -> Any:
    if not isinstance(value := vars(torch)[name], _ENUMERATIONS):
        raise ValueError(f"torch.{name} is no dtype, layout or memory format")
    return value


def _exception(name: str) -> type[Exception]:
    if not issubclass(kind := vars(builtins)[name], Exception):
        raise ValueError(f"{name} is no exception")
    return kind  # type: ignore[no-any-return]
