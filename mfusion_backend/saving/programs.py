"""A linked program with its kernels, to and from an archive, or bytes of its own."""

import contextlib
import functools
import io
from collections.abc import Callable
from typing import Any

import torch

from mfusion_backend._launcher import Runner
from mfusion_backend.runtime import ascend
from mfusion_backend.runtime.device import describe_device, using
from mfusion_backend.runtime.linked import Program, refuse_wide_sizes
from mfusion_backend.saving.archive import ArtifactError, Reader, Writer
from mfusion_backend.saving.kernels import describe_kernel, load_kernel
from mfusion_backend.saving.values import Decoder, Encoder


def dumps(runner: Runner, extra: Any = None) -> bytes:
    """`extra` is any value that a program may hold. Raises `ArtifactError` for any other."""
    file = io.BytesIO()
    with Writer(file) as archive:
        encoder = Encoder(archive)
        encoder.finish({"program": add_program(runner, encoder), "extra": encoder.encode(extra)})
    return file.getvalue()


def loads(data: bytes, otherwise: Callable[[], Runner] | None = None) -> tuple[Runner, Any]:
    """The runner and the `extra` of `dumps`. `otherwise` is as for `runtime.launcher.link`."""
    archive = Reader(io.BytesIO(data), "the saved program")
    with archive.blaming_the_file():
        decoder = Decoder(archive)
        runner = read_program(archive.manifest["program"], decoder, otherwise)
        return runner, decoder.decode(archive.manifest["extra"])


def add_program(runner: Any, encoder: Encoder) -> str:
    """Returns the name of its entry."""
    if not hasattr(runner, "linked"):
        raise ArtifactError("only a runner that was linked in this process can be saved")
    program, kernels = runner.linked.program, runner.linked.kernels
    device = None if program.device is None else torch.device(program.device[0])
    known: dict[int, Any] = {id(x.record): {"kernel": n} for n, x in enumerate(kernels)}
    for identity, op in runner.linked.operators.items():
        known[identity] = {"builtin": encoder.operator(op)}
    names = ("inputs", "cells", "sizes", "narrow_sizes", "arena_bytes", "steps", "outputs")
    document = {name: encoder.encode(getattr(program, name), known) for name in names}
    document["device"] = encoder.encode(device)
    document["kernels"] = [describe_kernel(kernel, encoder) for kernel in kernels]
    if any(phase.get("route") == "ascend" for phase in _triton_phases(document)):
        # Such a launch takes this address of the process among its constant sizes.
        address, table = _sync_address(device), document["sizes"][0]
        table[:] = [{"sync_address": None} if x and x == address else x for x in table]
    return encoder.archive.add_program(document)


def read_program(
    entry: str, decoder: Decoder, otherwise: Callable[[], Runner] | None = None
) -> Runner:
    document = decoder.archive.document(entry)
    device = decoder.decode(document.pop("device"))
    kernels = tuple(load_kernel(fields, decoder, device) for fields in document.pop("kernels"))
    further = {
        "kernel": lambda number: kernels[number].record,
        "sync_address": lambda _: _sync_address(device),
    }
    program = Program(
        wide_runner=functools.cache(otherwise or refuse_wide_sizes),
        device=None if device is None else describe_device(device),
        **{name: decoder.decode(value, further) for name, value in document.items()},
    )
    return Runner(program, kernels)


def _triton_phases(document: dict[str, Any]) -> list[dict[str, Any]]:
    return [phase for x in document["kernels"] if x["kind"] == "triton" for phase in x["phases"]]


def _sync_address(device: Any) -> int | None:
    """None on a chip that has none, whose kernels do not take it."""
    with using(device), contextlib.suppress(RuntimeError):
        return ascend.sync_address()
    return None
