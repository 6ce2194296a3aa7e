"""The user's own patterns, graph passes, facade ops and kernels. See docs/plugins.md.

Nothing here registers anything: a plugin acts only in a compile whose `plugins` option lists it.
"""

from mfusion_backend.plugins.facades import facade
from mfusion_backend.plugins.kinds import graph_pass, kernel, pattern
from mfusion_backend.plugins.launches import ascendc, cdiv, triton

__all__ = ["ascendc", "cdiv", "facade", "graph_pass", "kernel", "pattern", "triton"]
