"""Writes one kernel and its inputs to a folder, with a script that calls `replay.reproduce`."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from mfusion_backend.ir.builder import Builder
from mfusion_backend.ir.graph import Graph, SizeType, Value
from mfusion_backend.ir.sizes import Bindings
from mfusion_backend.ir.text import print_graph, raw_bytes
from mfusion_backend.options import Options
from mfusion_backend.probes import Site
from mfusion_backend.schedule.plan import AscendCode, Code, TritonCode

_GENERATORS = {Code: "cpu", TritonCode: "triton", AscendCode: "ascendc"}
# Each field is filled with Python literals alone, so the user's text cannot become code.
_SCRIPT = '''\
"""Generates one kernel, and runs it beside the reference. The exit status is 1 if they differ."""

import sys
from pathlib import Path

from mfusion_backend.accuracy.replay import reproduce

IR = (
{lines}
)
INPUTS = Path(__file__).with_name("inputs.npz")
OPTIONS = {options!r}

sys.exit(reproduce(IR, INPUTS, OPTIONS, device={device!r}))
'''


def write_script(
    site: Site,
    group: Graph,
    options: Options,
    bindings: Bindings,
    inputs: Sequence[Tensor],
    overwritten: Sequence[tuple[int, int]],
) -> Path:
    """`overwritten` has the positions of each output and the input whose memory it took."""
    text = print_graph(_alone(group, bindings, overwritten))
    generator = _GENERATORS[type(site.generated)]
    script = _SCRIPT.format(
        lines="\n".join(f"    {line!r}" for line in text.splitlines(keepends=True)),
        options={"kernel_generator": generator, "soc": options.soc, "precision": options.precision},
        device="cpu" if generator == "cpu" else site.device.type,
    )
    arrays: list[Any] = [np.frombuffer(raw_bytes(x), np.uint8) for x in inputs]  # NumPy has no bf16
    folder = Path(tempfile.mkdtemp(prefix="mfusion-fault-"))  # private: it holds the user's data
    np.savez(folder / "inputs.npz", *arrays, sizes=np.array([*bindings.values()], np.int64))
    path = folder / "reproduce.py"
    path.write_text(script, encoding="utf-8")
    return path


def _alone(group: Graph, bindings: Bindings, overwritten: Sequence[tuple[int, int]]) -> Graph:
    """A graph of this one launch, which takes its sizes first."""
    hints = {symbol: hint for symbol, hint in group.hints.items() if symbol in bindings}
    builder, inputs = Builder(), [Value(x.type) for x in group.inputs]
    results = builder.op("fused", *inputs, body=replace(group, hints=hints)).results
    pairs = ((results[output], inputs[source]) for output, source in overwritten)
    updated = {new: old for new, old in pairs if (new.dtype, new.shape) == (old.dtype, old.shape)}
    for new, old in updated.items():
        builder.op("update", old, new)
    symbols = [Value(SizeType(symbol)) for symbol in bindings]
    return Graph([*symbols, *inputs], builder.ops, [x for x in results if x not in updated], hints)
