"""The passes that Inductor is given.

A region is only a tag on nodes, and Inductor's cache keys leave tags out. So the first pass, which
sees Dynamo's graph before any cache is asked, notes the tags, and the last has them in its `uuid`.
"""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from torch import fx

from mfusion_backend.codegen.cpu.isa import host_isa
from mfusion_backend.errors import OptionError
from mfusion_backend.frontend import regions
from mfusion_backend.inductor import repairs
from mfusion_backend.inductor.outlining import outline_regions
from mfusion_backend.options import Options
from mfusion_backend.plugins.facades import facade_of
from mfusion_backend.torch_internals import CustomGraphPass, TracingContext, inductor_config

_OPTIONS = ("kernel_generator", "soc", "precision", "check_accuracy")
_TAGS: WeakKeyDictionary[Any, str | None] = WeakKeyDictionary()  # a digest for each trace


def inductor_options(**options: Any) -> dict[str, Any]:
    """For `torch.compile(model, options=...)`: mfusion compiles the regions, and Inductor the rest.

    The keywords are mfusion's options. Inductor's own may be added to the result.
    """
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise OptionError(
            f"inductor_options takes {', '.join(_OPTIONS)}, but not {unknown[0]!r}. Add Inductor's "
            'own options to its result; for the others of mfusion, use backend="mfusion"'
        )
    Options.parse(options)
    passes = {
        "pre_grad_custom_pass": _Pass(_note_regions),
        "joint_custom_pre_pass": _Pass(repairs.remember_tags),
        "joint_custom_post_pass": _Pass(repairs.restore_tags),
        "post_grad_custom_pre_pass": _CompileRegions(json.dumps(options, sort_keys=True)),
    }
    can_be_late = hasattr(inductor_config, "pre_grad_pass_timing")
    return {**passes, "pre_grad_pass_timing": "early"} if can_be_late else passes


def _note_regions(graph: fx.Graph) -> None:
    module = graph.owning_module
    assert module is not None
    regions.follow_graph_breaks(module)
    if (context := TracingContext.try_get()) is not None:
        bodies = (x.graph for x in module.modules() if isinstance(x, fx.GraphModule))
        nodes = [node for body in bodies for node in body.nodes]
        earlier = _TAGS.get(context, "")  # under DDP, one trace makes several graphs
        # A facade op's reference is compiled in, and may depend on any Python code.
        is_known = earlier is not None and not any(map(facade_of, nodes))
        tags = repr((earlier, list(map(regions.region_of, nodes))))
        _TAGS[context] = _digest(tags.encode()) if is_known else None


@dataclasses.dataclass(frozen=True)
class _Pass(CustomGraphPass):
    function: Callable[[fx.Graph], None]

    def __call__(self, graph: fx.Graph) -> None:
        self.function(graph)

    def uuid(self) -> str:
        return _sources_digest()


@dataclasses.dataclass(frozen=True)
class _CompileRegions(CustomGraphPass):
    options: str  # as JSON

    def __call__(self, graph: fx.Graph) -> None:
        with repairs.with_views(graph):
            outline_regions(graph, self.options)

    def uuid(self) -> str | None:
        """None turns the caches off."""
        context = TracingContext.try_get()
        if context is None or _TAGS.get(context) is None:
            return None
        return _digest(repr((_sources_digest(), host_isa(), self.options, _TAGS[context])).encode())


@functools.cache
def _sources_digest() -> str:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return _digest(b"\0".join(file.read_bytes() for file in files))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
