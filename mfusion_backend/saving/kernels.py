"""Each generator's kernels: their binaries, and their records without this process's addresses.

What only one kind of kernel needs is imported where that kind is saved or loaded.
"""

import ctypes
import functools
import tempfile
from pathlib import Path
from typing import Any

import torch

from mfusion_backend.runtime import ascend, cuda, jit
from mfusion_backend.runtime.linked import LinkedKernel, Record, Route
from mfusion_backend.saving.archive import ArtifactError
from mfusion_backend.saving.values import Decoder, Encoder, exception_name

Fields = dict[str, Any]
_ASCENDC_ENTRY_POINTS = ("mfusion_tiling_bytes", "mfusion_tile", "mfusion_launch")
_MODEL_ENTRY_POINTS = ("mfusion_model_run", "mfusion_model_error")


def describe_kernel(kernel: LinkedKernel, encoder: Encoder) -> Fields:
    if isinstance(kernel.loaded, jit.Library):
        return _describe_cpu(kernel, encoder)
    from mfusion_backend.runtime.ascendc.kernel import AscendCKernel
    from mfusion_backend.runtime.device_kernel import Binary
    from mfusion_backend.runtime.triton.interpreter import Callbacks

    describers = {
        AscendCKernel: _describe_ascendc,
        Binary: _describe_triton,
        Callbacks: _describe_interpreted,
    }
    if type(kernel.loaded) not in describers:
        raise ArtifactError(f"kernel {kernel.record[0]} runs as Python code, and cannot be saved")
    return describers[type(kernel.loaded)](kernel, encoder)


def load_kernel(fields: Fields, decoder: Decoder, device: torch.device | None) -> LinkedKernel:
    loaders = {
        "cpu": _load_cpu,
        "ascendc": _load_ascendc,
        "triton": _load_triton,
        "interpreted": _load_interpreted,
    }
    return loaders[fields["kind"]](fields, decoder, device)


# The CPU generator


def _describe_cpu(kernel: LinkedKernel, encoder: Encoder) -> Fields:
    encoder.needs.add_host_code(is_generated=True)
    code = encoder.archive.add_code(kernel.loaded.data)
    return {"kind": "cpu", "code": code, **_describe_routines(kernel)}


def _describe_routines(kernel: LinkedKernel) -> Fields:
    name, phases, sizes, scratch, failures = kernel.record
    named = [
        [(symbol, *routine[1:]) for symbol, routine in zip(symbols, routines, strict=True)]
        for symbols, (routines,) in zip(kernel.parts, phases, strict=True)
    ]
    fields = {"name": name, "phases": named, "sizes": sizes, "scratch": scratch}
    return {**fields, "failures": _describe_failures(failures)}


def _describe_failures(failures: Any) -> list[Any]:
    return [({"exception": exception_name(kind)}, message) for kind, message in failures]


def _load_cpu(fields: Fields, decoder: Decoder, device: torch.device | None) -> LinkedKernel:
    library = jit.load_object(decoder.archive.code(fields["code"]))
    return _link_routines(fields, library, decoder.decode(fields["failures"]))


def _link_routines(fields: Fields, library: Any, failures: Record) -> LinkedKernel:
    phases = tuple(
        (tuple((library.address(symbol), tasks, work) for symbol, tasks, work in phase),)
        for phase in fields["phases"]
    )
    record = (fields["name"], phases, tuple(fields["sizes"]), fields["scratch"], failures)
    return LinkedKernel(record, library, ())


# Ascend C


def _describe_ascendc(kernel: LinkedKernel, encoder: Encoder) -> Fields:
    from mfusion_backend.runtime.ascendc import model

    encoder.needs.add_host_code(is_generated=False)
    name, arguments, *_, cores, destination = kernel.record
    fields = {"kind": "ascendc", "name": name, "arguments": arguments, "cores": cores}
    fields["code"] = encoder.archive.add_code(kernel.loaded.binary)
    if destination[0] == "host_model":
        *_, spans, inputs, failures = destination
        fields["host_model"] = {
            "version": model.version(),
            "source": kernel.loaded.code.source,
            "spans": spans,
            "inputs": inputs,
            "failures": _describe_failures(failures),
        }
    return fields


def _load_ascendc(fields: Fields, decoder: Decoder, device: torch.device | None) -> LinkedKernel:
    binary = decoder.archive.code(fields["code"])
    if device is None:
        binary, destination = _on_host_model(fields, binary, decoder)
    else:
        destination = ("npu", ascend.last_error(), ascend.task_queue())
    try:
        library = _shared_library(binary, device)
    except OSError as error:
        raise ArtifactError(
            f"kernel {fields['name']} of {decoder.archive.name} could not be loaded: {error}. If "
            "another release of CANN built it, compile and save it again with this one"
        ) from None
    entry_points = (ascend.address_in(library, symbol) for symbol in _ASCENDC_ENTRY_POINTS)
    arguments = decoder.decode(fields["arguments"])
    record = (fields["name"], arguments, *entry_points, fields["cores"], destination)
    return LinkedKernel(record, library, ())


def _on_host_model(fields: Fields, binary: bytes, decoder: Decoder) -> tuple[bytes, Record]:
    from mfusion_backend.runtime.ascendc import model

    saved = fields["host_model"]
    # A binary shares its structures with one model. A user's own comes without its source.
    if saved["version"] != model.version() and saved["source"]:
        from mfusion_backend.runtime.ascendc.compilers import build_for_model
        from mfusion_backend.schedule.plan import AscendCode

        binary = build_for_model(AscendCode(fields["name"], saved["source"], "", (), (), (), ()))
    entry_points = map(model.address, _MODEL_ENTRY_POINTS)
    checks = decoder.decode([saved["spans"], saved["inputs"], saved["failures"]])
    return binary, ("host_model", *entry_points, *checks)


@functools.cache
def _shared_library(binary: bytes, device: torch.device | None) -> ctypes.CDLL:
    return ascend.load_library(binary, device)


# Triton


def _describe_definition(program: Any) -> Fields:
    names = ("name", "source", "signature", "constants", "options", "aligned")
    return {name: getattr(program, name) for name in names}


def _describe_triton(kernel: LinkedKernel, encoder: Encoder) -> Fields:
    phases = []
    for record, phase, program in zip(
        kernel.record, kernel.loaded.phases, kernel.parts, strict=True
    ):
        fields = dict(zip(("route", "name", "arguments", "blocks"), record, strict=False))
        if fields["route"] == "cuda":
            cubin, fields["symbol"], fields["threads"], fields["shared_bytes"] = phase.route.origin
            fields["code"] = encoder.archive.add_code(cubin)
        else:
            fields |= _describe_compiled(phase.route.origin, encoder)
            fields["definition"] = encoder.encode(_describe_definition(program))
        phases.append(fields)
    return {"kind": "triton", "phases": phases}


def _describe_compiled(compiled: Any, encoder: Encoder) -> Fields:
    """Of the files that Triton keeps for a kernel, its binary and its metadata."""
    files = {name: Path(path).read_bytes() for name, path in compiled.metadata_group.items()}
    kept = {n: data for n, data in files.items() if n.endswith(".json") or data == compiled.kernel}
    entries = {name: encoder.archive.add_code(data) for name, data in kept.items()}
    return {"files": entries, "hash": compiled.hash}


def _load_triton(fields: Fields, decoder: Decoder, device: torch.device | None) -> LinkedKernel:
    assert device is not None
    records = []
    for phase in fields["phases"]:
        if phase["route"] == "cuda":
            cubin = decoder.archive.code(phase["code"])
            block = {name: phase[name] for name in ("threads", "shared_bytes")}
            route = cuda.load(cubin, phase["symbol"], device.index, **block)
        else:
            route = _ascend_route(phase, decoder, device)
        arguments = decoder.decode(phase["arguments"])
        records.append((route.kind, phase["name"], arguments, phase["blocks"], *route.fields))
    return LinkedKernel(tuple(records), None, ())


def _ascend_route(phase: Fields, decoder: Decoder, device: torch.device) -> Route:
    from mfusion_backend.runtime.triton import abi
    from mfusion_backend.schedule.plan import Program

    compiled = _compiled_kernel(phase, decoder)
    loaded = abi.load_on_ascend(compiled, device, has_acl_handles=_has_acl_handles(phase))
    route = loaded(Program(phase["name"], "", {}, {}, {}, (), 0), ()).route
    if route.kind != phase["route"]:  # the two take different arguments
        raise ArtifactError(
            f"{decoder.archive.name} was saved with a release of CANN or of triton-ascend that "
            "launches kernels in another way. Compile and save it again with these"
        )
    return route


def _has_acl_handles(phase: Fields) -> bool:
    from triton.backends.ascend.utils import is_cann_version_at_least

    return bool(phase["route"] == "ascend" and is_cann_version_at_least(9, 1))


def _compiled_kernel(phase: Fields, decoder: Decoder) -> Any:
    from mfusion_backend.runtime.triton.errors import require_triton
    from mfusion_backend.runtime.triton.modules import Definition, ast_source

    require_triton("npu")
    from triton.compiler import CompiledKernel

    source = ast_source(Definition(**decoder.decode(phase["definition"])), "npu")
    with tempfile.TemporaryDirectory(prefix="mfusion-") as folder:
        paths = {name: Path(folder, Path(name).name) for name in phase["files"]}
        for name, entry in phase["files"].items():
            paths[name].write_bytes(decoder.archive.code(entry))
        return CompiledKernel(source, {name: str(x) for name, x in paths.items()}, phase["hash"])


def _describe_interpreted(kernel: LinkedKernel, encoder: Encoder) -> Fields:
    """A size is saved as its position among those that the launcher passes."""
    from mfusion_backend.schedule.plan import HostScalar, Pointer

    code, position = kernel.loaded.code, kernel.loaded.sizes.index
    kinds = {Pointer: "pointer", HostScalar: "host_scalar"}

    def argument(x: Any) -> Any:
        return (kinds[type(x)], x.position) if type(x) in kinds else ("size", position(x))

    programs = tuple(
        (_describe_definition(x), tuple(map(argument, x.arguments)), position(x.grid))
        for x in code.programs
    )
    return {
        "kind": "interpreted",
        **_describe_routines(kernel),
        "programs": encoder.encode(programs),
        "buffers": encoder.encode(tuple((dtype, position(span)) for dtype, span in code.buffers)),
        "workspaces": len(code.workspaces),
        "failures": _describe_failures((x.exception, x.message) for x in code.failures),
    }


def _load_interpreted(
    fields: Fields, decoder: Decoder, device: torch.device | None
) -> LinkedKernel:
    from mfusion_backend.ir.graph import Failure
    from mfusion_backend.runtime.triton.interpreter import interpreted
    from mfusion_backend.schedule.plan import HostScalar, Pointer, Program, TritonCode

    kinds: dict[str, Any] = {"pointer": Pointer, "host_scalar": HostScalar, "size": int}
    programs = tuple(
        Program(**definition, arguments=tuple(kinds[kind](n) for kind, n in arguments), grid=grid)
        for definition, arguments, grid in decoder.decode(fields["programs"])
    )
    failures = tuple(Failure(*failure) for failure in decoder.decode(fields["failures"]))
    buffers, workspaces = decoder.decode(fields["buffers"]), (0,) * fields["workspaces"]
    code, library = interpreted(TritonCode(fields["name"], programs, buffers, workspaces, failures))
    return _link_routines(fields, library, tuple((x.exception, x.message) for x in code.failures))
