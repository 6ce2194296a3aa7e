import triton
import triton.language as tl

ONE = tl.constexpr(1.0)


@triton.jit
def scaled(x, scale):
    return x * scale * ONE


@triton.jit
def axpy(x, y, out, count, scale, BLOCK: tl.constexpr = 1024):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < count
    total = scaled(tl.load(x + offsets, inside), scale) + tl.load(y + offsets, inside)
    tl.store(out + offsets, total, inside)
