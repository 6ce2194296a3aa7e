"""Takes a window's loads out of its patch, on chip."""

from collections.abc import Mapping

from mfusion_backend.codegen.triton.function import Function
from mfusion_backend.codegen.triton.tiles import Tile
from mfusion_backend.schedule.nodes import Axis, Node
from mfusion_backend.schedule.windows import Window

_ROW_BYTES = 32


def patch_shape(window: Window, blocks: Mapping[Axis, int]) -> dict[Axis, int]:
    """Its rows are aligned, and it has no dimension of one element."""
    lengths = window.lengths(blocks)
    row, multiple = window.sides[-1].axis, _ROW_BYTES // window.buffer.dtype.itemsize
    lengths[row] = -(-lengths[row] // multiple) * multiple
    return {axis: length for axis, length in lengths.items() if length > 1}


def take(
    function: Function, window: Window, patch: str, load: Node, blocks: Mapping[Axis, int]
) -> Tile:
    shape, row = patch_shape(window, blocks), window.sides[-1]
    shifts = zip(window.sides, dict(window.shifts)[load], strict=True)
    cuts = [(shift, blocks[s.axis], s.stride) for s, shift in shifts if s.axis in shape]
    # To slice a row anywhere but at its start, the 910 would pad each element to 32 bytes.
    if function.context.chip.is_910 and (row.halo or row.stride > 1):
        start, count, stride = cuts[-1]
        rows = _sliced(patch, [*cuts[:-1], (0, shape[row.axis], 1)], shape)
        places = f"{start} + {stride} * tl.arange(0, {count})"
        if len(cuts) > 1:
            places = f"({places})[{'None, ' * (len(cuts) - 1)}:]"
            places = f"tl.broadcast_to({places}, {tuple(cut[1] for cut in cuts)})"
        taken = f"tl.gather({rows}, {places}, {len(cuts) - 1})"
    else:
        taken = _sliced(patch, cuts, shape)
    axes = tuple(axis for axis in shape if blocks[axis] > 1)
    if len(axes) < len(shape):
        taken = f"tl.reshape({taken}, {function.arithmetic.shape(axes)})"
    return Tile(function.lines.assign(taken), load.dtype, axes)


def _sliced(patch: str, cuts: list[tuple[int, int, int]], shape: dict[Axis, int]) -> str:
    """Each cut is a start, a count and a stride."""
    starts, counts, strides = zip(*cuts, strict=True)
    if counts == tuple(shape.values()):
        return patch
    return f"extension.extract_slice({patch}, {starts}, {counts}, {strides})"
