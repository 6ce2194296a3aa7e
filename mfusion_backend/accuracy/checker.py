"""The probe that runs the reference on each launch's inputs."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mfusion_backend.accuracy.bounds import Leeway, bounds_of
from mfusion_backend.accuracy.differences import find_difference
from mfusion_backend.accuracy.script import write_script
from mfusion_backend.accuracy.tolerance import tolerated
from mfusion_backend.errors import AccuracyError, AccuracyWarning
from mfusion_backend.ir import reference, sizes
from mfusion_backend.ir.evaluate import evaluate
from mfusion_backend.ir.graph import Graph, SizeType, Value
from mfusion_backend.ir.sizes import Bindings
from mfusion_backend.options import Options
from mfusion_backend.probes import Site, work_in
from mfusion_backend.schedule.plan import Code, UserKernel
from mfusion_backend.torch_internals import pytree

Check = Callable[[Sequence[Tensor]], None]


class Checker:
    def __init__(self, options: Options, *, writes_script: bool = True) -> None:
        self._options = options
        self._writes_script = writes_script

    def __call__(self, site: Site, bindings: Bindings, inputs: Sequence[Any]) -> Check:
        if isinstance(group := site.work, UserKernel):
            return _check_of_user_kernel(site, group, inputs[len(site.launch.inputs) :])
        pairs = zip(inputs, group.inputs, strict=True)
        copies = [_copy(tensor, value, bindings) for tensor, value in pairs]  # it may write on them
        addresses = [x.data_ptr() for x in inputs]

        def check(outputs: Sequence[Tensor]) -> None:
            with torch.device("cpu"):
                expected = _evaluate(site, group, bindings, copies)
                bounds = functools.partial(bounds_of, group, copies, bindings, self._leeway(site))
                difference = expected and find_difference(outputs, expected, bounds)
            if not difference:
                return
            message = _message(site, _origin_of_group(group), difference)
            if self._writes_script:
                overwritten = [
                    (position, source)
                    for position, source in (*site.launch.in_place, *site.launch.may_overwrite)
                    if outputs[position].data_ptr() == addresses[source]
                ]
                try:
                    path = write_script(site, group, self._options, bindings, copies, overwritten)
                    message += f"\nThis script reproduces it by itself: {path}"
                except OSError as error:
                    message += f"\nNo script was written ({error}). TMPDIR says where it goes."
            raise AccuracyError(message)

        return check

    def _leeway(self, site: Site) -> Leeway:
        is_fast = self._options.precision == "fast"
        asks_tf32 = is_fast or torch.backends.cuda.matmul.fp32_precision == "tf32"
        on_device = not isinstance(site.generated, Code)
        return Leeway(is_fast, on_device, may_use_tf32=asks_tf32 and site.device.type == "cuda")


def _copy(tensor: Tensor, value: Value, bindings: Bindings) -> Tensor:
    strides = [sizes.evaluate(stride, bindings) for stride in value.strides]
    return reference.materialize(tensor.detach(), strides=strides, on_host=True)


def _evaluate(
    site: Site, group: Graph, bindings: Bindings, inputs: list[Tensor]
) -> list[Tensor] | None:
    symbols = [Value(SizeType(symbol)) for symbol in bindings]
    sized = Graph([*symbols, *group.inputs], group.ops, group.outputs)
    failures = tuple({x.attrs["failure"].exception for x in group.ops if "failure" in x.attrs})
    try:
        return evaluate(sized, [*bindings.values(), *inputs])
    except failures as error:  # it may be in an element that this kernel does not need
        message = f"kernel {site.generated.name} was not checked: the reference raised {error!r}"
        warnings.warn(message, AccuracyWarning, stacklevel=1)
        return None


def _check_of_user_kernel(site: Site, kernel: UserKernel, arguments: Sequence[Any]) -> Check:
    copies = [x.clone() if isinstance(x, Tensor) else x for x in arguments]

    def compute(*values: Any) -> list[Tensor]:
        return [x.cpu() for x in pytree.tree_leaves(kernel(*values))]

    def check(outputs: Sequence[Tensor]) -> None:
        expected = compute(*copies)
        bounds = functools.partial(tolerated, compute, copies, expected)
        if difference := find_difference(outputs, expected, bounds):
            origin = "it is a plugin's kernel, and the reference is the code that it replaces"
            raise AccuracyError(_message(site, [origin], difference))

    return check


def _origin_of_group(group: Graph) -> list[str]:
    origins = work_in(group)
    places = dict.fromkeys(filter(None, (origin.location for origin in origins)))
    regions = dict.fromkeys(origin.region.name for origin in origins if origin.region)
    return [
        f"ops: {', '.join(dict.fromkeys(origin.aten for origin in origins))}",
        *(f"region: {name!r}" for name in regions),
        *(f"{place}  {place.code}" for place in places),
    ]


def _message(site: Site, origin: list[str], difference: list[str]) -> str:
    heading = f"kernel {site.generated.name}, number {site.number} of its {site.role} graph"
    return "\n  ".join([f"{heading}, differs from the reference", *origin, *difference])
