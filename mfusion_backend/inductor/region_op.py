"""The operator that stands for a region in Inductor's graph.

Its arguments hold the region's IR as text. So code that Inductor finds in its cache, in a process
where no pass has run, still has all that it takes to compile and launch the region.
"""

import functools
import json
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from mfusion_backend._launcher import Runner
from mfusion_backend.backend import Compiler
from mfusion_backend.ir.parse import parse_graph
from mfusion_backend.options import Options
from mfusion_backend.torch_internals import TracingContext

_MOST_RUNNERS = 4096
# For each trace, the results of its programs. Inductor asks for them again as it lowers the graph.
_EXAMPLES: WeakKeyDictionary[Any, dict[str, Sequence[Tensor]]] = WeakKeyDictionary()


@functools.lru_cache(maxsize=_MOST_RUNNERS)
def runner(program: str, options: str, device: torch.device) -> Runner:
    compiler = Compiler(Options.parse(json.loads(options)))
    return compiler.compile_ir(parse_graph(program), compiler.toolchain(device))


def note_results(program: str, examples: Sequence[Tensor]) -> None:
    _EXAMPLES.setdefault(TracingContext.get(), {})[program] = examples


def _run(tensors: list[Tensor], sizes: list[int], *key: Any) -> list[Tensor]:
    return list(runner(*key)(*tensors, *sizes))


def _predict(tensors: list[Tensor], sizes: list[int], program: str, *rest: Any) -> list[Tensor]:
    examples = _EXAMPLES[TracingContext.get()][program]
    return [
        torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device) for x in examples
    ]


_library = torch.library.Library("mfusion", "FRAGMENT")
_library.define(
    "region(Tensor[] tensors, SymInt[] sizes, str program, str options, Device device) -> Tensor[]",
    tags=(torch.Tag.needs_exact_strides,),
)
_library.impl("region", _run, "CompositeExplicitAutograd")
torch.library.register_fake("mfusion::region", _predict, lib=_library)
REGION = torch.ops.mfusion.region.default
