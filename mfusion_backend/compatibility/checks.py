"""The undocumented behaviours of torch that mfusion relies on, each with a program that needs it.

As a script, it prints the failed checks of each feature as JSON. A check's docstring is the
behaviour, and is quoted to the user when the check fails.
"""

import contextlib
import json
import os
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import DimDynamic
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import mfusion_backend
from mfusion_backend import compatibility, fuse
from mfusion_backend import typing as annotations
from mfusion_backend.backend import mfusion
from mfusion_backend.errors import GeneratorWarning
from mfusion_backend.mlir.assumptions import GuardlessShapeEnv, SizeDependent
from mfusion_backend.torch_internals import ConstantSource

type Check = Callable[[], None]
type Wrap = Callable[[Any], Any]

CHECKS: list[tuple[str, Check]] = []


def _needed_by(feature: str) -> Callable[[Check], Check]:
    def register(check: Check) -> Check:
        CHECKS.append((feature, check))
        return check

    return register


def _compare_with_eager(run: Callable[[Wrap], Any], **settings: Any) -> None:
    """`run` applies its argument to a function, calls the result, and returns what to compare."""
    outcomes = []
    wraps: list[Wrap] = [lambda f: torch.compile(f, backend=mfusion, **settings), lambda f: f]
    for wrap in wraps:
        torch.manual_seed(0)
        outcomes.append((run(wrap), torch.rand(2)))
    assert_close(*outcomes)


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise AssertionError(problem)


@_needed_by("torch.compile backend")
def check_example_values() -> None:
    """Traced nodes carry example values with symbolic sizes and strides."""

    def run(wrap: Wrap) -> Any:
        function = wrap(lambda x: (x.t()[1:] * 2).softmax(-1))
        return [function(torch.randn(row_count, 5)) for row_count in (3, 40)]

    _compare_with_eager(run, dynamic=True)


@_needed_by("torch.compile backend")
def check_unused_draws() -> None:
    """AOTAutograd keeps an unused random draw under `fallback_random`."""
    _compare_with_eager(lambda wrap: wrap(lambda x: (torch.rand(3), x + 1)[1])(torch.ones(3)))


@_needed_by("torch.compile backend")
def check_mutation_metadata() -> None:
    """The tracing context's `fw_metadata` lists the inputs that a graph updates."""

    def run(wrap: Wrap) -> Any:
        function, memory = wrap(lambda x, y: x.add_(1) * y), torch.arange(9.0)
        return function(torch.ones(8), torch.ones(8)), function(memory[1:], memory[:-1]), memory

    _compare_with_eager(run)


@_needed_by("torch.compile backend")
def check_dual_level() -> None:
    """`forward_ad._current_level` shows whether inputs may have tangents."""

    def run(wrap: Wrap) -> Any:
        function, x = wrap(lambda x: x.sin() * 2), torch.randn(4)
        function(x)
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x, torch.ones(4))
            return forward_ad.unpack_dual(function(dual) + dual).tangent

    _compare_with_eager(run)


@_needed_by("training support")
def check_saved_values() -> None:
    """The joint graph shows updated inputs, and the partitioner obeys a node's `recompute`."""

    def update_scale(x: Tensor, scale: Tensor) -> Tensor:
        result = (x * scale.exp()).sin()
        scale.add_(1)
        return result

    def run(wrap: Wrap) -> Any:
        x = torch.randn(8, requires_grad=True)
        return torch.autograd.grad(wrap(update_scale)(x, torch.randn(8)).sum(), x)

    _compare_with_eager(run)


@_needed_by("training support")
def check_recomputed_draws() -> None:
    """The partitioner replays a checkpointed random draw from the saved generator state."""

    def apply_dropout(x: Tensor) -> Any:
        return checkpoint(lambda y: functional.dropout(y, 0.5).sin(), x, use_reentrant=False)

    def run(wrap: Wrap) -> Any:
        x = torch.randn(64, requires_grad=True)
        return torch.autograd.grad(wrap(apply_dropout)(x).sum(), x)

    _compare_with_eager(run)


@_needed_by("fuse module")
def check_region_tags() -> None:
    """`comptime` can enter a context in Dynamo, and `meta["custom"]` reaches the ATen graph."""

    def apply_region(x: Tensor) -> Tensor:
        y = fuse.barrier(x.cos())
        with fuse.by_register(name="marked"):
            return y.exp().sum(-1)

    report = mfusion_backend.explain(apply_region, torch.ones(4, 8))
    regions = [kernel.region for kernel in report.kernels]
    _require(regions == [None, "marked"], f"the kernels' regions are {regions}")


@_needed_by("freeze option")
def check_write_tracking() -> None:
    """A write to a copy-on-write storage ends that state."""

    def run(wrap: Wrap) -> Any:
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval().requires_grad_(False)
        function, x = wrap(model), torch.randn(3, 4)
        before = function(x)
        next(model.parameters()).data.mul_(2)
        return before, function(x)

    _compare_with_eager(run, options={"freeze": True})


class _ScaledLinear(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear, self.scale = nn.Linear(4, 4), 2.0

    def forward(self, x: annotations.Tensor([annotations.DimVar("N"), 4])) -> Any:  # type: ignore[valid-type]
        return self.linear(x).relu() * self.scale


@_needed_by("typed compile")
def check_typed_trace() -> None:
    """A module runs on fake tensors, and keeps its parameters in dicts that can be guarded."""
    model, x = _ScaledLinear().requires_grad_(False), torch.randn(3, 4)
    function = mfusion_backend.compile(model)
    assert_close(function(x), model(x))
    model.linear.weight, model.scale = nn.Parameter(torch.randn(4, 4), requires_grad=False), 3.0
    assert_close(function(x), model(x))


@_needed_by("MLIR import")
def check_guard_interception() -> None:
    """Each guard on a symbolic size goes through `ShapeEnv.evaluate_expr`."""
    shape_env = GuardlessShapeEnv()
    symbol = shape_env.create_symbol(96, ConstantSource("size"), DimDynamic.DYNAMIC)
    size = shape_env.create_symintnode(symbol, hint=96)
    for specialize in (lambda: int(size), lambda: bool(size > 50)):
        with contextlib.suppress(SizeDependent):
            specialize()
            raise AssertionError("a dynamic size was replaced by its hint")


def run_checks() -> dict[str, list[str]]:
    """Returns the failures of each feature that has any."""
    failures = defaultdict(list)
    for feature, check in CHECKS:
        try:
            with warnings.catch_warnings(action="error", category=GeneratorWarning):
                check()
        except Exception as error:
            message = " ".join(str(error).split())[:200]
            behaviour = str(check.__doc__).removesuffix(".")
            failures[feature].append(f'"{behaviour}" failed ({type(error).__name__}: {message})')
    return failures


if __name__ == "__main__":
    compatibility.is_checking = True
    with tempfile.TemporaryDirectory(prefix="mfusion-checks-") as directory:
        os.environ["MFUSION_CACHE_DIR"] = directory
        print(json.dumps(run_checks()))
