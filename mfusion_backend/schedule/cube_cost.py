"""What a section's cube cores move, and about how long they take."""

from mfusion_backend.ir import sizes
from mfusion_backend.ir.sizes import Bindings
from mfusion_backend.schedule.kernel import CUBE_TILE, Cube
from mfusion_backend.schedule.target import Target

# Multiplications, for one core at about 1.6 GHz, by the bytes of a factor's elements.
_PER_NS = {1: 12800, 2: 6400, 4: 1600}


def cube_cost(cube: Cube, target: Target, hints: Bindings) -> tuple[int, float]:
    """Bytes and nanoseconds."""
    batch = sizes.evaluate(sizes.product(axis.extent for axis in cube.batch), hints)
    rows, columns = (sizes.evaluate(axis.extent, hints) for axis in (cube.rows, cube.columns))
    lines = rows * -(-columns // CUBE_TILE) + columns * -(-rows // CUBE_TILE)
    moved, computing = 0, 0.0
    for product in cube.products:
        depth, itemsize = sizes.evaluate(product.depth.extent, hints), product.left.dtype.itemsize
        moved += batch * (lines * depth * itemsize + rows * columns * product.buffer.dtype.itemsize)
        computing += batch * rows * columns * depth / _PER_NS[itemsize]
    return moved, max(computing * 2, moved / target.bytes_per_ns) / target.cores
