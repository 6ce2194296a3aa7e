"""The decorators that make patterns, graph passes and kernels."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from mfusion_backend.errors import PluginError
from mfusion_backend.plugins.base import Plugin
from mfusion_backend.plugins.facades import Facade

Function = Callable[..., Any]


class Pattern(Plugin):
    kind = "pattern"

    def __init__(self, function: Function, example: Sequence[Any] | None = None) -> None:
        super().__init__(function)
        parameters = inspect.signature(function).parameters.values()
        for parameter in parameters:
            is_positional = parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
            if not is_positional or parameter.annotation in (int, bool, "int", "bool"):
                raise self.error(
                    f"has the parameter `{parameter}`",
                    "A pattern takes tensors and floats, by position. Write other constants in it.",
                )
        self.parameters = [parameter.name for parameter in parameters]
        self.is_number = [
            parameter.annotation in (float, "float") or isinstance(parameter.default, float)
            for parameter in parameters
        ]
        if example is not None and (
            not isinstance(example, list | tuple) or len(example) != len(parameters)
        ):
            raise self.error(
                "has an example that does not fit", "Give a tuple with an item for each parameter."
            )
        self.example = example
        self.replacements: list[Plugin] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def replacement(self, function: Function) -> Function:
        """Decorates what to compute instead. It takes the pattern's arguments, and returns the
        same results, or None to leave this match alone."""
        replacement = Plugin(function, "replacement")
        replacement.require_parameters(len(self.parameters), f"Give it the parameters of {self}.")
        self.replacements.append(replacement)
        return function


class GraphPass(Plugin):
    kind = "graph pass"

    def __init__(self, function: Function, backward: bool = False) -> None:
        super().__init__(function)
        self.require_parameters(1, "Give it one parameter, the torch.fx.Graph.")
        self.backward = backward


class Kernel(Plugin):
    kind = "kernel"

    def __init__(
        self, function: Function, subject: Pattern | Facade | str, strided: bool, optional: bool
    ) -> None:
        super().__init__(function)
        self.subject = subject
        self.strided = strided
        self.optional = optional

    def is_same(self, other: Plugin) -> bool:
        return isinstance(other, Kernel) and super().is_same(other) and self.takes(other.subject)

    def takes(self, subject: Plugin | str) -> bool:
        if isinstance(self.subject, str) or isinstance(subject, str):
            return self.subject == subject
        return self.subject.is_same(subject)


def pattern(function: Function | None = None, *, example: Sequence[Any] | None = None) -> Any:
    """Decorates a PyTorch function, to be found wherever a program computes the same ops.

    `example` holds arguments for it, if it runs only on particular shapes or dtypes.
    """
    make = functools.partial(Pattern, example=example)
    return make if function is None else make(function)


def graph_pass(function: Function | None = None, *, backward: bool = False) -> Any:
    """Decorates a function that edits a `torch.fx.Graph` of ATen ops in place.

    It sees inference and forward graphs, and with `backward` those of gradients too.
    """
    make = functools.partial(GraphPass, backward=backward)
    return make if function is None else make(function)


def kernel(
    subject: Pattern | Facade | str, *, strided: bool = False, optional: bool = False
) -> Callable[[Function], Kernel]:
    """Binds a kernel to a pattern, a facade op or the name of a region.

    The decorated function takes the arguments and then the results, as tensors without data. It
    returns `plugins.triton(...)` or `plugins.ascendc(...)`, or None to decline. All tensors are
    contiguous, except that with `strided` the arguments come as they lie. A region that is not
    `optional` must occur in the program.
    """
    if not isinstance(subject, Pattern | Facade | str):
        raise PluginError(
            "plugins.kernel(...) takes a pattern, a facade op or the name of a region, "
            f'not {subject!r}. Write, for example, @plugins.kernel("gate")'
        )
    return functools.partial(Kernel, subject=subject, strided=strided, optional=optional)
