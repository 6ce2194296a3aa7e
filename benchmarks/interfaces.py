"""Times what the other suites leave out: a call's own cost, a region, `generate`, and importing.

`python -m benchmarks.typed` times typed functions and saved artifacts.
"""

import copy
import functools
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from benchmarks import report, timing
from benchmarks.checking import check_kernel
from benchmarks.models import MODELS
from benchmarks.workloads import with_own_code
from mfusion_backend import fuse

BACKENDS = ("inductor", "mfusion")
PROMPT, NEW_TOKENS = 32, 32
_IMPORTS = 3

Times = Mapping[str, float]


def _remembering(module: fx.GraphModule, inputs: list[Tensor]) -> Callable[..., Any]:
    """Computes nothing after its first call, which leaves Dynamo's own cost."""
    results = module(*inputs)
    return lambda *_: results


def _time_function(function: Callable[..., Any], *inputs: Tensor, **others: Any) -> Times:
    calls = {"eager": functools.partial(function, *inputs)}
    for name, backend in ({name: name for name in BACKENDS} | others).items():
        compiled = torch.compile(with_own_code(function), backend=backend)
        check_kernel(compiled(*inputs), function(*inputs), torch.float32, name)
        calls[name] = functools.partial(compiled, *inputs)
    return timing.time_in_turns(calls, "cpu", seconds=1, min_rounds=9)


def time_a_few_rows() -> Times:
    def scaled(x: Tensor, y: Tensor) -> Tensor:
        return (x * y + 1).relu()

    return _time_function(scaled, torch.randn(4, 256), torch.randn(4, 256), dynamo=_remembering)


def time_a_region() -> Times:
    def waves(x: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
        y = x @ w
        with fuse.by_register():
            return y.sin(), y.cos()[256:]

    return _time_function(waves, torch.randn(1024, 256), torch.randn(256, 256) / 16)


def time_generate(name: str) -> Times:
    """With the default cache, which grows, so the second token compiles a dynamic graph."""
    eager = MODELS[name].build()
    prompt = MODELS[name].inputs(eager, batch=1, length=PROMPT)["input_ids"]
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    calls = {}
    for contender in ("eager", *BACKENDS):
        model = copy.copy(eager)  # with the same weights
        if contender != "eager":
            model.forward = torch.compile(model.forward, backend=contender)
        settings = {"attention_mask": torch.ones_like(prompt), "do_sample": False, **lengths}
        calls[contender] = functools.partial(model.generate, prompt, pad_token_id=0, **settings)
        if not torch.equal(calls[contender](), calls["eager"]()):
            raise SystemExit(f"{contender} generates other tokens than eager")
    return timing.time_in_turns(calls, "cpu", seconds=3, min_rounds=3)


def time_importing(before: str, module: str) -> float:
    script = f"import time, {before}; start = time.perf_counter(); import {module}"
    command = [sys.executable, "-c", f"{script}; print(time.perf_counter() - start)"]
    return statistics.median(float(subprocess.check_output(command)) for _ in range(_IMPORTS))


def _measurements() -> Iterator[tuple[str, Times]]:
    yield "three ops on 4 x 256", time_a_few_rows()
    yield "a matmul and a region", time_a_region()
    for name in ("gpt2", "llama"):
        yield f"{name}: generate {NEW_TOKENS} tokens after {PROMPT}", time_generate(name)
    yield "import the package, after torch", {"mfusion": time_importing("torch", "mfusion_backend")}
    backends = {"inductor": "torch._inductor.compile_fx", "mfusion": "mfusion_backend.backend"}
    times = {name: time_importing("torch._dynamo", module) for name, module in backends.items()}
    yield "import the backend, after Dynamo", times


@torch.no_grad()
def main() -> None:
    contenders = ("eager", "dynamo", *BACKENDS)
    rows = [
        [what, *(report.format_seconds(times[x]) if x in times else "" for x in contenders)]
        for what, times in _measurements()
    ]
    print(report.table(["", *contenders], rows))


if __name__ == "__main__":
    main()
