"""What the scripts of `script.py` call. Users keep those, so `reproduce` keeps its signature."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mfusion_backend.accuracy.checker import Checker
from mfusion_backend.backend import Compiler
from mfusion_backend.errors import AccuracyError
from mfusion_backend.ir import reference, sizes
from mfusion_backend.ir.graph import Graph, SizeType
from mfusion_backend.ir.parse import parse_graph
from mfusion_backend.options import Options
from mfusion_backend.probes import attach
from mfusion_backend.runtime.launcher import link
from mfusion_backend.schedule.plan import Plan
from mfusion_backend.schedule.planner import Planner
from mfusion_backend.schedule.scheduler import Scheduler


def reproduce(text: str, inputs: Path, options: Mapping[str, Any], *, device: str) -> int:
    """Generates the graph's kernel anew and checks it. Returns the exit status."""
    graph, settings, place = parse_graph(text), Options.parse(options), torch.device(device)
    toolchain = Compiler(settings).toolchain(place)
    planner = Planner(graph, Scheduler(toolchain.target, toolchain.target))
    built = dict(zip(planner.jobs, toolchain.build(planner.jobs, uses_cache=False), strict=True))
    libraries = {id(result.runnable): result.library for result in built.values()}

    def link_plan(plan: Plan) -> Any:
        return link(plan, lambda code: libraries[id(code)], device=place)

    plan = planner.plan({job: result.runnable for job, result in built.items()}, place)
    launches = [(group, built[job]) for group, job in planner.launches]
    attach(plan, [Checker(settings, writes_script=False)], "reproduced", launches, place, link_plan)
    try:
        link_plan(plan)(*_load(graph, inputs, place))
    except AccuracyError as error:
        print(error, file=sys.stderr)
        return 1
    print("The kernel agrees with the reference.")
    return 0


def _load(graph: Graph, path: Path, device: torch.device) -> list[Any]:
    with np.load(path, allow_pickle=False) as arrays:
        symbols = [x.type.size for x in graph.inputs if isinstance(x.type, SizeType)]
        bindings = dict(zip(symbols, arrays["sizes"].tolist(), strict=True))
        tensors = []
        for position, x in enumerate(graph.inputs[len(symbols) :]):
            shape, strides = (
                [sizes.evaluate(n, bindings) for n in t] for t in (x.shape, x.strides)
            )
            dense = torch.empty(shape, dtype=x.dtype)
            dense.view(-1).view(torch.uint8).copy_(torch.from_numpy(arrays[f"arr_{position}"]))
            placed = dense if x.tensor.on_host else dense.to(device)
            tensors.append(reference.materialize(placed, strides=strides))
    return [*bindings.values(), *tensors]
