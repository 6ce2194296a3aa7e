"""One trace of a typed function, with all that must hold for it to be right."""

import enum
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from mfusion_backend.runtime.linked import Record
from mfusion_backend.torch_internals import are_transforms_active


class Point(NamedTuple):
    """All that picks a call's variant."""

    choices: tuple[int, ...]
    sizes: tuple[int, ...]
    differentiable: tuple[int, ...]  # the inputs that need a gradient
    grad_enabled: bool = False
    requiring_grad: tuple[int, ...] = ()  # the inputs with `requires_grad`, in either grad mode
    aliases: tuple[tuple[int, int], ...] = ()  # an argument, and the last input that is the same


class Domain(NamedTuple):
    choices: tuple[int, ...]
    least: tuple[int, ...]
    most: tuple[int, ...]
    conditions: tuple[Record, ...]  # expressions of the sizes, as in csrc/expression.h
    differentiable: tuple[int, ...]
    # The trace read the following properties of its call, unless they have their defaults.
    grad_enabled: bool | None = None
    requires_grad: tuple[tuple[int, bool], ...] = ()  # an input, and its flag
    aliases: tuple[tuple[int, int], ...] | None = None

    def covers(self, point: Point) -> bool:
        """As `Variant::covers` in csrc/dispatcher.cpp."""
        bounds = zip(self.least, point.sizes, self.most, strict=True)
        return (
            point.choices == self.choices
            and all(least <= size <= most for least, size, most in bounds)
            and bool(point.differentiable) == bool(self.differentiable)
            and set(point.differentiable) <= set(self.differentiable)
            and self.grad_enabled in (None, point.grad_enabled)
            and all(flag == (x in point.requiring_grad) for x, flag in self.requires_grad)
            and self.aliases in (None, point.aliases)
            and all(_evaluate(condition, point.sizes) for condition in self.conditions)
        )


class ContainerProperty(enum.IntFlag):
    """As `Binding::ContainerProperty` in csrc/signature.h."""

    TYPE = 1
    KEY_ORDER = 2


@dataclass
class Variant:
    domain: Domain
    updated: tuple[int, ...]  # inputs
    laid_out: tuple[int, ...]  # tensors that must be contiguous, and floats that must not be ints
    outputs: Record  # an expression whose cells are the inputs, and then the results of `body`
    body: Callable[..., Sequence[Any]] | None  # None until a saved one is linked
    container_properties: int = 0  # those that must be as declared
    zero_offset_inputs: tuple[int, ...] = ()  # their storage offset must be 0
    # Like `laid_out`, but only the order of random draws or a promoted dtype depends on these.
    # An artifact cannot run in eager, so it does not check them.
    preferably_laid_out: tuple[int, ...] = ()
    point: Point | None = None  # at which it was traced; None in an artifact

    def for_launcher(self, argument_count: int) -> Record:
        """`argument_count` counts the inputs that precede the held tensors."""
        domain = self.domain
        conditions = domain.conditions
        if domain.grad_enabled is not None:
            condition: Record = ("apply", torch.is_grad_enabled, (), ())
            negated = ("apply", operator.not_, (condition,), ())
            conditions += (condition if domain.grad_enabled else negated,)
        # Under a transform, the result of a library call would be a wrapper without memory.
        if _may_call_library(self.body):
            conditions += (
                ("apply", operator.not_, (("apply", are_transforms_active, (), ()),), ()),
            )
        aliases = dict(domain.aliases or ())
        return (
            domain.choices,
            domain.least,
            domain.most,
            conditions,
            domain.differentiable,
            tuple(index for index, flag in domain.requires_grad if flag),
            tuple(index for index, flag in domain.requires_grad if not flag),
            ()
            if domain.aliases is None
            else tuple(aliases.get(x, x) for x in range(argument_count)),
            self.updated,
            self.laid_out + self.preferably_laid_out,
            self.outputs,
            self.body,
            self.container_properties,
            self.zero_offset_inputs,
        )


class Refusal(NamedTuple):
    """Calls for which the function raises, such as a maximum over no rows."""

    domain: Domain
    error: Exception


def _may_call_library(body: Any) -> bool:
    return not hasattr(body, "linked") or any(x[0] == "call" for x in body.linked.program.steps)


def _evaluate(expression: Record, sizes: Sequence[int]) -> Any:
    kind, first, *rest = expression
    if kind == "apply":
        return first(*(_evaluate(operand, sizes) for operand in rest[0]))
    return sizes[first] if kind == "size" else first
