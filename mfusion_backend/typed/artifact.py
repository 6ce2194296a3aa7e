"""Saves a typed function to a file, and loads one. docs/artifacts.md describes the format."""

import collections
import os
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mfusion_backend._launcher import overlaps
from mfusion_backend.collector import collector_paused
from mfusion_backend.files import replacing
from mfusion_backend.runtime.device import available
from mfusion_backend.saving.archive import ArtifactError, Reader, Writer
from mfusion_backend.saving.programs import add_program, read_program
from mfusion_backend.saving.tensors import write_tensors
from mfusion_backend.saving.values import Decoder, Encoder
from mfusion_backend.torch_internals import pytree
from mfusion_backend.typed.containers import Container
from mfusion_backend.typed.errors import ArgumentError
from mfusion_backend.typed.function import Call, TypedFunction
from mfusion_backend.typed.signature import Signature
from mfusion_backend.typed.state import Entry, State
from mfusion_backend.typed.training import Training
from mfusion_backend.typed.variant import Domain, Point, Refusal, Variant

FilePath = str | os.PathLike[str]
_UNSUPPORTED_ACTIONS = {
    "traced": "be traced, or run under a torch.func transform",
    "tangents": "run under forward-mode autograd",
    "gradients": "compute gradients, as it was compiled without train=True",
}
_VERSION_2_FIELDS = ("container_properties", "zero_offset_inputs")


def save(
    path: FilePath,
    signature: Signature,
    train: bool,
    state: State,
    variants: Sequence[Variant],
    refusals: Sequence[Refusal],
    held: Sequence[Tensor],
) -> None:
    """`held` has the tensors that `variants` take in place of those of `state`."""
    with replacing(Path(path)) as file, Writer(file) as archive:
        encoder = Encoder(archive)
        weights = [
            (entry.name, x, train and x.requires_grad)
            for entry, x in zip(state.held, held, strict=True)
        ]
        views = [
            (x.name, x.value)
            for x, given in zip(state.held, held, strict=True)
            if x.value is not given
        ]
        errors = [(x.domain, type(x.error), str(x.error)) for x in refusals]
        function = {
            "signature": encoder.encode(signature),
            "train": train,
            "weights": encoder.encode(tuple(weights)),
            "views": encoder.encode(tuple(views)),
            "variants": [_describe(x, signature, held, encoder) for x in variants],
            "refusals": encoder.encode(tuple(errors)),
        }
        encoder.finish({"function": function})


def load(path: FilePath, *, device: str | torch.device | None = None) -> TypedFunction:
    """Loads what `save` wrote. The file holds machine code: trust it as you would a library.

    `device` stands in for the accelerator that the function was compiled for.
    """
    target = None if device is None else available(device)
    with open(os.fspath(path), "rb") as file, torch.inference_mode(False), collector_paused():
        archive = Reader(file, os.fspath(path))
        with archive.blaming_the_file():
            function = LoadedFunction(Decoder(archive, target))
    kinds = {x.type for x in function._signature.devices}
    if target is not None and target.type not in kinds:
        raise ArtifactError(
            f"{archive.name} was compiled for {' and '.join(sorted(kinds))}, and cannot run on "
            f"{target}. Compile and save it again for that device"
        )
    return function


class LoadedFunction(TypedFunction):
    def __init__(self, decoder: Decoder) -> None:
        saved = decoder.archive.manifest["function"]
        self._decoder = decoder
        self._lock = threading.Lock()
        self._bodies = [fields["body"] for fields in saved["variants"]]
        weights = {
            name: x.requires_grad_(is_trained)
            for name, x, is_trained in decoder.decode(saved["weights"])
        }
        self._views = dict(decoder.decode(saved.get("views", [])))
        signature = Signature.from_record(decoder.decode(saved["signature"]))
        super().__init__(signature, saved["train"], State([Entry(weights, x, x) for x in weights]))
        self._variants = [self._read(fields) for fields in saved["variants"]]
        self._refusals = [
            Refusal(Domain(*domain), kind(message))
            for domain, kind, message in decoder.decode(saved["refusals"])
        ]
        self._link(0)  # the others wait for a call that needs them

    def save(self, path: FilePath) -> None:
        with replacing(Path(path)) as file, Writer(file) as archive:
            encoder = Encoder(archive)
            archive.copy_programs(self._decoder.archive)
            manifest = self._decoder.archive.manifest
            tensors = write_tensors(self._decoder.tensors, archive, encoder.encode)
            for fields, saved in zip(tensors, manifest["tensors"], strict=True):
                fields["device"] = saved["device"]  # as its programs have it
            archive.add_manifest({**manifest, "tensors": tensors})

    def state_dict(self) -> dict[str, Tensor]:
        if any("folded" in body for body in self._bodies):
            raise ArtifactError("it was saved with freeze=True, so its weights cannot be changed")
        return super().state_dict() | self._views

    def _read(self, fields: dict[str, Any]) -> Variant:
        decode = self._decoder.decode
        further = {"named_tuple": _named_tuple, "container": self._container}
        updated, laid_out = decode([fields["updated"], fields["laid_out"]])
        outputs = decode(fields["outputs"], further)
        domain = Domain(*decode(fields["domain"]))
        checks = {name: decode(fields[name]) for name in _VERSION_2_FIELDS if name in fields}
        return Variant(domain, updated, laid_out, outputs, None, **checks)

    def _container(self, fields: list[Any]) -> Container:
        name, context = self._decoder.decode(fields)
        if (kind := _container_types().get(name)) is None:
            raise ArtifactError(
                f"{self._decoder.archive.name} returns a {name}. Import that class before loading"
            )
        return Container(kind, context)

    def _link(self, number: int) -> None:
        with self._lock, self._decoder.archive.blaming_the_file():
            if self._variants[number].body is None:
                self._variants[number].body = _read_body(self._bodies[number], self._decoder)
            self._install()

    def _follow_state(self) -> None:
        raise ArgumentError(
            f"a weight of {self._signature.name}() has another dtype, device, shape or strides "
            "than were saved. Update weights in place, as with `copy_`"
        )

    def _add_variant(self, point: Point) -> bool:
        for number, variant in enumerate(self._variants):
            if variant.domain.covers(point):
                self._link(number)
                return True
        return False

    def _run_eagerly(self, call: Call, obstacle: str) -> Any:
        """There is no Python function to run, so this says why the call has no answer."""
        name = f"{self._signature.name}() of {self._decoder.archive.name}"
        if obstacle == "error":
            raise self._why_no_variant(call.point)
        if obstacle == "memory":
            raise self._why_not_this_memory(call, name)
        if obstacle == "container":
            raise ArgumentError(
                f"{name} reads the type or the key order of a container argument, and one differs "
                "from its declaration. Pass the declared type, with keys in the declared order"
            )
        raise ArgumentError(
            f"{name} cannot {_UNSUPPORTED_ACTIONS[obstacle]}. Use the original function for that"
        )

    def _why_no_variant(self, point: Point) -> Exception:
        call = self._signature.describe_call(point.choices, point.sizes)
        if refusal := next((x for x in self._refusals if x.domain.covers(point)), None):
            return type(refusal.error)(f"{call} fails: {refusal.error}")
        domains = (x.domain for x in self._variants if x.domain.choices == point.choices)
        compiled = {position for domain in domains for position in domain.differentiable}
        if missing := [n for n in point.differentiable if n not in compiled]:
            call += f" with a gradient for {self._name_of(missing[0], point.choices)}"
        domains_read = [x.domain for x in self._variants]
        if point.aliases and any(x.aliases is not None for x in domains_read):
            names = (self._name_of(index, point.choices) for index in point.aliases[0])
            call += f" with the same tensor for {' and '.join(names)}"
        if any(x.requires_grad or x.grad_enabled is not None for x in domains_read):
            call += " in this grad mode and with these `requires_grad` flags"
        return ArgumentError(
            f"{self._decoder.archive.name} has no kernels for {call}. Make one such call of the "
            "function that `compile` returned, and then save it again"
        )

    def _why_not_this_memory(self, call: Call, name: str) -> Exception:
        choices = call.point.choices
        variant = next(x for x in self._variants if x.body and x.domain.covers(call.point))
        for position in variant.zero_offset_inputs:
            if call.inputs[position].storage_offset():
                return ArgumentError(
                    f"{name} calls `as_strided` with an offset on "
                    f"{self._name_of(position, choices)}, whose `storage_offset()` must be 0. "
                    "Pass a `.clone()`"
                )
        leaves = self._signature.leaves(choices)
        for position in variant.laid_out:
            if leaves[position].kind == "float":
                continue
            if not call.inputs[position].is_contiguous() or call.inputs[position].is_neg():
                return ArgumentError(
                    f"{name} returns a view of {self._name_of(position, choices)} or depends on "
                    "its strides, and was compiled for contiguous ones. Pass `.contiguous()`"
                )
        floats = [x for x in variant.laid_out if leaves[x].kind == "float"]
        if floats and not overlaps(tuple(call.inputs), variant.updated):
            names = " and ".join(self._name_of(position, choices) for position in floats)
            return ArgumentError(f"{name} reads the type of {names}. Pass a float, not an int")
        updated = " and ".join(self._name_of(position, choices) for position in variant.updated)
        return ArgumentError(
            f"{name} updates {updated}, which must not share memory with another tensor that it "
            "takes or holds. Pass a `.clone()`"
        )


def _describe(
    variant: Variant, signature: Signature, held: Sequence[Tensor], encoder: Encoder
) -> dict[str, Any]:
    containers = {id(x): _describe_container(x, encoder) for x in _containers(variant.outputs)}
    arguments = len(signature.sizes) + len(signature.leaves(variant.domain.choices))
    if any(
        held[x - arguments].storage_offset() for x in variant.zero_offset_inputs if x >= arguments
    ):
        raise ArtifactError(
            "this function cannot be saved: it passes a `storage_offset` to `as_strided` for a "
            "held tensor that does not begin its storage. Clone that tensor"
        )
    return {
        "domain": encoder.encode(variant.domain),
        "updated": variant.updated,
        "laid_out": variant.laid_out,
        **{name: getattr(variant, name) for name in _VERSION_2_FIELDS},
        "outputs": encoder.encode(variant.outputs, containers),
        "body": _describe_body(variant.body, [*[None] * arguments, *held], encoder),
    }


def _describe_body(body: Any, inputs: Sequence[Any], encoder: Encoder) -> dict[str, Any]:
    from mfusion_backend.frontend.freezing import FrozenRunner

    if isinstance(body, Training):
        programs = {name: add_program(getattr(body, name), encoder) for name in body._fields[:2]}
        return {"training": {**body._asdict(), **programs}}
    if isinstance(body, FrozenRunner):
        folded = encoder.encode(tuple(body.folded(inputs)))
        return {"program": add_program(body.runner, encoder), "folded": folded}
    return {"program": add_program(body, encoder)}


def _read_body(fields: dict[str, Any], decoder: Decoder) -> Any:
    if "training" in fields:
        saved = {name: decoder.decode(value) for name, value in fields["training"].items()}
        programs = {name: read_program(saved[name], decoder) for name in ("forward", "backward")}
        saved.update(programs)
        return Training(**saved)
    runner = read_program(fields["program"], decoder)
    if "folded" not in fields:
        return runner
    folded = decoder.decode(fields["folded"])
    return lambda *inputs: runner(*inputs, *folded)


def _containers(expression: Any) -> Iterator[Container]:
    if isinstance(expression, Container):
        yield expression
    for part in expression if isinstance(expression, tuple) else ():
        yield from _containers(part)


def _describe_container(container: Container, encoder: Encoder) -> dict[str, Any]:
    kind, context = container.kind, container.context
    if kind is collections.namedtuple:
        return {"named_tuple": (context.__name__, context._fields)}
    name = next((name for name, known in _container_types().items() if known is kind), None)
    if name is None:
        raise ArtifactError(
            f"this function cannot be saved: it returns a {kind.__name__}, which was registered "
            "with PyTorch without a `serialized_type_name`. Give it one, or return a tuple or dict"
        )
    return {"container": encoder.encode((name, context))}


def _container_types() -> dict[str, type]:
    """Those that this process has registered under a name. Nothing is imported for a file."""
    registered = pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE
    named = {k: v for k, v in registered.items() if k != pytree.NO_SERIALIZED_TYPE_NAME_FOUND}
    results = (x for x in pytree.SUPPORTED_NODES if x.__module__ == "torch.return_types")
    return named | {f"{x.__module__}.{x.__name__}": x for x in results}


def _named_tuple(fields: list[Any]) -> Container:
    """A class of its own, with the saved name and fields."""
    return Container(collections.namedtuple, collections.namedtuple(*fields))
