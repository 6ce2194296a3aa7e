"""From a function's annotations to its signature."""

import inspect
import traceback
import types
import typing
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch

from mfusion_backend.runtime.device import available
from mfusion_backend.typed.signature import (
    LARGEST,
    NONE,
    Declaration,
    Parameter,
    Signature,
    Size,
)
from mfusion_backend.typing import DimVar, DTypeVar, Tensor

MAX_NESTING = 32
TYPICAL_SIZE = 64
_TYPICAL_INTEGER = 2
_EXAMPLE = 'mt.Tensor([mt.DimVar("N"), 256], "float32")'
_PASSING = {
    inspect.Parameter.POSITIONAL_ONLY: "positional",
    inspect.Parameter.POSITIONAL_OR_KEYWORD: "either",
    inspect.Parameter.KEYWORD_ONLY: "keyword",
}


@dataclass(frozen=True, repr=False)
class Derived(DimVar):
    """`factor * name + offset`, as `torch.export` may declare a size."""

    factor: int = 1
    offset: int = 0

    def __repr__(self) -> str:
        product = f"{self.factor}*{self.name}".removeprefix("1*")
        return f"{product}{self.offset:+}".removesuffix("+0")


@dataclass(frozen=True)
class OneOf:
    values: tuple[Any, ...]


def signature_of(function: Callable[..., Any], name: str, device: str | torch.device) -> Signature:
    builder = SignatureBuilder(name, device)
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind not in _PASSING:
            continue  # `*args` and `**kwargs` stay empty
        annotation = parameter.annotation
        default = () if parameter.default is parameter.empty else (parameter.default,)
        for _ in range(2):  # `from __future__ import annotations` quotes a quoted one again
            if isinstance(annotation, str):
                annotation = _evaluate(annotation, function, builder.subject(parameter.name))
        if annotation is parameter.empty and not default:
            is_method = parameter.name == "self"
            advice = "Compile the module, not its method" if is_method else f"Use {_EXAMPLE}"
            raise TypeError(f"{builder.subject(parameter.name)} has no annotation. {advice}")
        builder.add(parameter.name, _PASSING[parameter.kind], annotation, default)
    if not builder.parameters and inspect.signature(function).parameters:
        raise TypeError(f"{name}() takes only *args or **kwargs. Name and annotate its arguments")
    return builder.signature()


def _evaluate(text: str, function: Any, subject: str) -> Any:
    inner = inspect.unwrap(getattr(function, "func", function))
    inner = inner if inspect.isroutine(inner) else type(inner).__call__
    outer = getattr(inner, "__globals__", {})
    names: dict[str, Any] = {}
    for frame, _ in traceback.walk_stack(None):  # those that define it may still be running
        scope = f"{frame.f_code.co_qualname}.<locals>."
        if frame.f_globals is outer and inner.__qualname__.startswith(scope):
            names = {**frame.f_locals, **names}
    for kind in type(function.__self__).__mro__[::-1] if inspect.ismethod(function) else ():
        names |= {k: v for k, v in vars(kind).items() if isinstance(v, DimVar | DTypeVar | Tensor)}
    try:
        return eval(text, outer, names)
    except NameError as error:
        raise TypeError(
            f"{subject} has the annotation {text!r}, but {error}. Define that name at the top "
            "of the function's module"
        ) from None


class SignatureBuilder:
    def __init__(self, name: str, device: str | torch.device) -> None:
        self._name = name
        self._device = device
        self.parameters: list[Parameter] = []
        self._sizes: dict[Hashable, Size] = {}  # an `int` is apart from a DimVar of its name
        self._choices: dict[str, tuple[Any, ...]] = {}
        self._devices: list[torch.device] = []

    def signature(self) -> Signature:
        parts = (self.parameters, self._sizes.values(), self._choices, self._devices)
        parameters, sizes, choices, devices = map(tuple, parts)
        return Signature(self._name, parameters, sizes, choices, devices)  # type: ignore[arg-type]

    def subject(self, label: str) -> str:
        return f"argument {label!r} of {self._name}()"

    def add(self, name: str, passing: str, annotation: Any, default: tuple[Any, ...] = ()) -> None:
        if default and not _is_declarable(annotation):
            annotation = OneOf(default)  # such as `mask: Optional[torch.Tensor] = None`
        elif default == (None,) and not _options(annotation):
            annotation = _Optional(annotation)
        elif default and annotation is int and type(default[0]) is int:
            self._sizes[int, name] = Size(name, -LARGEST, LARGEST, default[0])
        self.parameters.append(Parameter(name, passing, self._declare(annotation, name), default))

    def _declare(self, annotation: Any, label: str, depth: int = 0) -> Declaration:
        if depth > MAX_NESTING:
            raise TypeError(f"{self.subject(label)} nests deeper than {MAX_NESTING} levels")
        if isinstance(annotation, Tensor):
            return self._tensor(annotation, label)
        if annotation is float:
            return Declaration("float", label, "float")
        if annotation is int:
            self._sizes.setdefault((int, label), Size(label, -LARGEST, LARGEST, _TYPICAL_INTEGER))
            return Declaration("integer", label, "int", list(self._sizes).index((int, label)))
        if isinstance(annotation, DimVar) and isinstance(annotation.name, str):
            return Declaration("integer", label, f"int {annotation}", self._size(annotation))
        if (values := _constants(annotation)) is not None:
            text = " | ".join(map(repr, values))
            return Declaration("constant", label, text, self._choice(label, values), values)
        if (inner := _options(annotation)) is not None:
            choice = self._choice(f"{label}?", (False, True))
            item = self._declare(inner, label, depth + 1)
            return Declaration("optional", label, f"{item.text} | None", choice, (), (item,))
        if (parts := _parts(annotation)) is None:
            shown = getattr(annotation, "__name__", annotation)
            raise TypeError(
                f"{self.subject(label)} is annotated {shown}, which does not say what to compile "
                f"for. Use {_EXAMPLE}, int, float, bool, Literal[...], or a tuple of these"
            )
        items = tuple(self._declare(x, f"{label}[{key!r}]", depth + 1) for key, x in parts.items())
        if isinstance(annotation, dict):
            text = ", ".join(f"{key!r}: {x.text}" for key, x in zip(parts, items, strict=True))
            return Declaration("mapping", label, f"{{{text}}}", NONE, tuple(parts), items)
        kind = "list" if isinstance(annotation, list) else "tuple"
        text = f"{kind}[{', '.join(x.text for x in items)}]"
        return Declaration("sequence", label, text, NONE, (kind,), items)

    def _tensor(self, tensor: Tensor, label: str) -> Declaration:
        device = available(tensor.device or self._device)
        if device not in self._devices:
            self._devices.append(device)
        dtype = tensor.dtype
        dtypes = dtype.dtypes if isinstance(dtype, DTypeVar) else (dtype,)
        choice = self._choice(dtype.name, dtypes) if isinstance(dtype, DTypeVar) else NONE
        axes = tuple(
            (self._size(x), getattr(x, "factor", 1), getattr(x, "offset", 0))
            if isinstance(x, DimVar)
            else (NONE, 0, x)
            for x in tensor.shape
        )
        text, place = repr(Tensor(tensor.shape, dtype, device=device)), self._devices.index(device)
        return Declaration(
            "tensor", label, text, choice, dtypes, (), place, axes, tensor.requires_grad
        )

    def _size(self, variable: DimVar) -> int:
        name, most = str(variable.name), LARGEST if variable.max is None else variable.max
        typical = TYPICAL_SIZE if variable.typical is None else variable.typical
        size = Size(name, variable.min, most, min(max(typical, variable.min), most))
        if self._sizes.setdefault(name, size)[:3] != size[:3]:
            raise TypeError(f"{self._name}() has two sizes named {name} with different ranges")
        return list(self._sizes).index(name)

    def _choice(self, name: str, values: tuple[Any, ...]) -> int:
        if self._choices.setdefault(name, values) is not values and self._choices[name] != values:
            raise TypeError(f"{self._name}() has two DTypeVars named {name} with different dtypes")
        return list(self._choices).index(name)


@dataclass(frozen=True)
class _Optional:
    inner: Any


def _options(annotation: Any) -> Any:
    """What an optional argument is when it is not None."""
    if isinstance(annotation, _Optional):
        return annotation.inner
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        others = [x for x in typing.get_args(annotation) if x is not type(None)]
        return others[0] if len(others) == 1 else None
    return None


def _constants(annotation: Any) -> tuple[Any, ...] | None:
    if annotation is bool:
        return False, True
    if annotation is None or annotation is type(None):
        return (None,)
    if isinstance(annotation, DimVar):
        return (annotation.name,)
    if typing.get_origin(annotation) is typing.Literal:
        return typing.get_args(annotation)
    return annotation.values if isinstance(annotation, OneOf) else None


def _parts(annotation: Any) -> dict[Any, Any] | None:
    if typing.get_origin(annotation) is tuple and ... not in typing.get_args(annotation):
        annotation = typing.get_args(annotation)
    if isinstance(annotation, tuple | list):
        return dict(enumerate(annotation))
    return annotation if isinstance(annotation, dict) else None


def _is_declarable(annotation: Any) -> bool:
    annotation = _options(annotation) or annotation
    if (parts := _parts(annotation)) is not None:
        return all(map(_is_declarable, parts.values()))
    is_simple = isinstance(annotation, Tensor | DimVar) or annotation in (int, float)
    return is_simple or _constants(annotation) is not None
