"""Which ops a device's generator leaves to PyTorch, and the reason that the user is given."""

import functools
from collections.abc import Callable, Sequence

import torch

from mfusion_backend.codegen.chips import Chip
from mfusion_backend.ir import sizes
from mfusion_backend.ir.graph import Op

MAX_SCATTERED_POINTS = 256
_WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)

Rule = Callable[[Op], str | None]
Declines = Callable[[Sequence[Op]], str | None]


def has_scalar_integers(chip: Chip) -> bool:
    """Whether int64 arithmetic, and a few int32 ops, compile to a loop over single elements."""
    return chip.is_910


def declined_by(chip: Chip) -> Declines:
    """By Triton. What is slow is kept in regions."""

    def products(op: Op) -> str | None:
        is_product = op.name in ("reduce", "scan") and op.attrs["combine"] == "mul"
        if is_product and has_scalar_integers(chip):
            return f"{chip.arch} has no vector code for a product along an axis"
        return None

    return declining(chip, "Triton", products)


def describe_unsupported(chip: Chip, language: str, op: Op) -> str | None:
    """Returns why no kernel in `language` can compute `op` on `chip`, or None if one can."""
    for x in (*op.operands, *op.results):
        lacks_conversions = x.dtype in _WIDE_UNSIGNED and has_scalar_integers(chip)
        if lacks_conversions or (x.dtype == torch.float64 and chip.backend == "npu"):
            return f"{chip.arch} does not compute in {x.dtype}"
    if op.name == "pow" and not op.result.dtype.is_floating_point:
        return f"{language} has no power of integers"
    return None


def declining(chip: Chip, language: str, also_slow: Rule) -> Declines:
    """For `import_graph`: the rules that hold in each `language`, and one that is its own."""

    def slow(op: Op) -> str | None:
        if op.origin.region is not None:
            return None
        if op.name == "scatter" and not sizes.at_most(_points(op), MAX_SCATTERED_POINTS):
            return (
                f"it scatters more than {MAX_SCATTERED_POINTS} points that may collide, "
                "which a kernel would take one at a time"
            )
        return also_slow(op)

    def declines(ops: Sequence[Op]) -> str | None:
        rules = functools.partial(describe_unsupported, chip, language), slow
        return next(filter(None, (rule(op) for rule in rules for op in ops)), None)

    return declines


def _points(scatter: Op) -> sizes.Size:
    """Along the axes that the indices drive. Writes that differ along another axis never meet."""
    shape = scatter.operands[1].shape
    return sizes.product(n for axis, n in enumerate(shape) if axis not in scatter.attrs["axes"])
