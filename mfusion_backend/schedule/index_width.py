"""When a device's kernel can index with 32 bits."""

from collections.abc import Collection

from mfusion_backend.ir import sizes
from mfusion_backend.ir.sizes import Bindings, Size
from mfusion_backend.schedule.kernel import Kernel, Stage
from mfusion_backend.schedule.matrices import matrices_of
from mfusion_backend.schedule.nodes import Axis

SIZE_LIMIT = 1 << 28  # below this, sums of a few sizes fit int32 too
_INDEX_MARGIN = 1 << 20  # a block's positions run past the end of its axis


def index_ranges(kernel: Kernel) -> list[Size]:
    """Sizes that must be below 2^31 for 32-bit indices to do."""
    buffers = (*kernel.inputs, *kernel.outputs, *kernel.workspaces)
    stages = (stage for section in kernel.sections() for stage in section.stages)
    nests = (axes for stage in stages for axes in _indexed_together(stage))
    loops = (sizes.product(axis.extent for axis in axes) for axes in nests)
    return [sizes.add(size, _INDEX_MARGIN) for size in {*(b.size for b in buffers), *loops}]


def _indexed_together(stage: Stage) -> list[Collection[Axis]]:
    """No index spans the rows, the columns and the depth of a matrix product."""
    if (product := matrices_of(stage)) is None:
        return [stage.axes]
    return [*(factor.axes for factor in product.factors), set(stage.axes) - product.depth]


def needs_wide_indices(kernel: Kernel) -> bool:
    """Whether a static size is too large."""
    return any(isinstance(size, int) and size >= 2**31 for size in index_ranges(kernel))


def narrow_sizes(kernel: Kernel, hints: Bindings) -> list[Size]:
    """What each call must check: see `Plan.narrow_sizes`."""
    varying: list[Size] = [size for size in index_ranges(kernel) if not isinstance(size, int)]
    for symbol in hints:  # an integer argument may be negative
        varying += [sign * symbol * (2**31 // SIZE_LIMIT) for sign in (1, -1)]
    return varying
