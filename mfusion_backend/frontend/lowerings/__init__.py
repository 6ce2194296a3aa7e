"""ATen ops as IR, a module for each family. Importing a module adds its rows to the table."""

from mfusion_backend.frontend.lowerings import (  # noqa: F401
    activations,
    antialiasing,
    arithmetic,
    bags,
    contractions,
    creation,
    gradients,
    indexing,
    losses,
    norms,
    padding,
    pointwise,
    pooling,
    random,
    reductions,
    sampling,
    searching,
    upsampling,
    vectors,
    views,
)
from mfusion_backend.frontend.lowerings.table import Site, Unsupported, find_lowering

__all__ = ["Site", "Unsupported", "find_lowering"]
