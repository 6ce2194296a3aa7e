"""Dot products and distances. Memory bounds their speed, so they are ordinary reductions."""

import torch

from mfusion_backend.frontend.array import Array, Operand, broadcast_shape, iota
from mfusion_backend.frontend.lowerings.indexing import look_up
from mfusion_backend.frontend.lowerings.reductions import vector_norm
from mfusion_backend.frontend.lowerings.table import Site, Unsupported, lowers
from mfusion_backend.ir import sizes
from mfusion_backend.ir.graph import IN_RANGE


@lowers("dot", "vdot")
def dot(site: Site, a: Array, b: Array) -> Array:
    if a.dtype != b.dtype or a.dtype == torch.bool:
        raise Unsupported(f"it multiplies {a.dtype} by {b.dtype}")
    return (a.widen() * b.widen()).sum([a.rank - 1])


@lowers("addmv")
def addmv(
    site: Site, bias: Array, matrix: Array, vector: Array, *, beta: Operand = 1, alpha: Operand = 1
) -> Array:
    if not all(isinstance(x, int | float) for x in (alpha, beta)) or alpha == 0:
        raise Unsupported("its factors decide which operands are read")
    if bias.dtype != matrix.dtype:
        raise Unsupported("its operands differ in dtype")
    product = dot(site, matrix, vector) * site.promote(alpha)
    return product + bias.widen() * site.promote(beta) if beta != 0 else product


@lowers("_cdist_forward")
def distances(site: Site, a: Array, b: Array, order: Operand, mode: int | None) -> Array:
    a, b = a.unsqueeze(a.rank - 1), b.unsqueeze(b.rank - 2)
    if 0 in broadcast_shape([a.shape, b.shape]):
        return site.convert(0)
    return vector_norm(site, site.promote(a) - site.promote(b), order, -1)


def _triangle(row: Array) -> Array:
    return (row * (row + 1)).apply("shr", 1)


@lowers("_pdist_forward")
def distances_within(site: Site, x: Array, order: Operand = 2) -> Array:
    """Counted from the end, the pairs of rows fill a triangle."""
    if 0 in (*x.shape, *site.shape):
        return site.convert(0)
    pair = -iota(site.builder, site.shape[0]) + sizes.sub(site.shape[0], 1)
    row = ((pair.to(torch.float32) * 2).apply("sqrt") - 0.5).to(torch.int64)  # or one off
    row = row - (_triangle(row) > pair) + (_triangle(row + 1) <= pair)
    first, second = (
        -row + sizes.sub(x.shape[0], 2),
        _triangle(row) - pair + sizes.sub(x.shape[0], 1),
    )
    a, b = (site.promote(look_up(x, index, IN_RANGE)) for index in (first, second))
    return vector_norm(site, a - b, order, -1)
