"""Regions as mfusion kernels, inside a graph that Inductor compiles. See docs/inductor.md."""

from mfusion_backend.inductor.hooks import inductor_options

__all__ = ["inductor_options"]
