"""One kernel in each language, for a pattern, a facade op and a region."""

import torch

from mfusion_backend import plugins


def in_triton(x, y, scale, out):
    if x.dtype == y.dtype == torch.float32 and x.shape == y.shape:
        count = out.numel()
        grid = plugins.cdiv(count, 1024)
        return plugins.triton("_triton_kernels.py:axpy", grid, x, y, out, count, scale)
    return None


def in_ascendc(x, y, scale, out):
    if x.dtype == y.dtype == torch.float32 and x.shape == y.shape:
        return plugins.ascendc("axpy.asc", out.numel(), scale)
    return None


@plugins.pattern
def axpy(x, y, scale: float):
    return x * scale + y


@plugins.facade
def axpy_op(x, y, scale: float = 2.0):
    return x * scale + y


pattern_in_triton = plugins.kernel(axpy)(in_triton)
pattern_in_ascendc = plugins.kernel(axpy)(in_ascendc)
op_in_triton = plugins.kernel(axpy_op)(in_triton)
op_in_ascendc = plugins.kernel(axpy_op)(in_ascendc)


@plugins.kernel("triple", optional=True)
def region_in_triton(x, y, out):
    return in_triton(x, y, 3.0, out)


@plugins.kernel("triple", optional=True)
def region_in_ascendc(x, y, out):
    return in_ascendc(x, y, 3.0, out)
