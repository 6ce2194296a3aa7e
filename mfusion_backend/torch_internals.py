"""Every private PyTorch name that mfusion uses, so that a new release is checked in one place.

A name is resolved when it is first imported from here, so a saved artifact runs without Dynamo.
`compatibility/checks.py` lists the behaviours that mfusion relies on.
"""

import contextlib
import importlib
import inspect
import logging
import pkgutil
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import sym_sqrt as sym_sqrt

from mfusion_backend import public_equivalents
from mfusion_backend.torch_version import IS_TESTED_TORCH, make_placeholder

if TYPE_CHECKING:
    import torch._functorch.config
    import torch._inductor.config
    import torch.utils._pytree
    from torch._decomp import get_decompositions as get_decompositions
    from torch._dispatch.python import enable_python_dispatcher as enable_python_dispatcher
    from torch._dynamo.backends.common import aot_autograd as aot_autograd
    from torch._dynamo.comptime import ComptimeContext as ComptimeContext
    from torch._dynamo.comptime import comptime as comptime
    from torch._dynamo.exc import ShortenTraceback as ShortenTraceback
    from torch._dynamo.exc import SkipFrame as SkipFrame
    from torch._dynamo.source import ConstantSource as ConstantSource
    from torch._dynamo.utils import get_compilation_metrics as get_compilation_metrics
    from torch._dynamo.utils import graph_break_reasons as graph_break_reasons
    from torch._dynamo.variables import ConstantVariable as ConstantVariable
    from torch._dynamo.variables.ctx_manager import (
        ContextWrappingVariable as ContextWrappingVariable,
    )
    from torch._functorch.partitioners import (
        min_cut_rematerialization_partition as min_cut_rematerialization_partition,
    )
    from torch._guards import TracingContext as TracingContext
    from torch._guards import tracing as tracing
    from torch._inductor.custom_graph_pass import CustomGraphPass as CustomGraphPass
    from torch._ops import HigherOrderOperator as HigherOrderOperator
    from torch._ops import OpOverload as OpOverload
    from torch._subclasses.fake_tensor import (
        DataDependentOutputException as DataDependentOutputException,
    )
    from torch._subclasses.fake_tensor import (
        DynamicOutputShapeException as DynamicOutputShapeException,
    )
    from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
    from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
    from torch._subclasses.fake_tensor import unset_fake_temporarily as unset_fake_temporarily
    from torch._subclasses.functional_tensor import FunctionalTensor as FunctionalTensor
    from torch._subclasses.functional_tensor import FunctionalTensorMode as FunctionalTensorMode
    from torch._subclasses.functional_tensor import dispatch_functionalize as dispatch_functionalize
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
    from torch.utils._sympy.value_ranges import ValueRanges as ValueRanges

    functorch_config = torch._functorch.config
    inductor_config = torch._inductor.config
    pytree = torch.utils._pytree
    DisableAutocast = torch._C._DisableAutocast
    RecordFunction = torch._C._profiler._RecordFunctionFast

    def are_transforms_active() -> bool: ...
    def is_copy_on_write(tensor: torch.Tensor, /) -> bool: ...
    def lazy_clone(tensor: torch.Tensor, /) -> torch.Tensor: ...


# For each feature, the private names that it cannot work without.
REQUIRED_NAMES = {
    "torch.compile backend": {
        "get_decompositions": "torch._decomp:get_decompositions",
        "aot_autograd": "torch._dynamo.backends.common:aot_autograd",
        "ShortenTraceback": "torch._dynamo.exc:ShortenTraceback",
        "TracingContext": "torch._guards:TracingContext",
        "HigherOrderOperator": "torch._ops:HigherOrderOperator",
        "OpOverload": "torch._ops:OpOverload",
        "FakeTensor": "torch._subclasses.fake_tensor:FakeTensor",
        "unset_fake_temporarily": "torch._subclasses.fake_tensor:unset_fake_temporarily",
        "functorch_config": "torch._functorch.config",
        "inductor_config": "torch._inductor.config",
        "pytree": "torch.utils._pytree",
    },
    "training support": {
        "min_cut_rematerialization_partition": (
            "torch._functorch.partitioners:min_cut_rematerialization_partition"
        ),
    },
    "launcher": {
        "DisableAutocast": "torch._C:_DisableAutocast",
        "RecordFunction": "torch._C:_profiler._RecordFunctionFast",
        "is_zero_tensor": "torch:Tensor._is_zerotensor",
    },
    "fuse module": {
        "ComptimeContext": "torch._dynamo.comptime:ComptimeContext",
        "comptime": "torch._dynamo.comptime:comptime",
        "SkipFrame": "torch._dynamo.exc:SkipFrame",
        "ConstantVariable": "torch._dynamo.variables:ConstantVariable",
        "ContextWrappingVariable": "torch._dynamo.variables.ctx_manager:ContextWrappingVariable",
    },
    "explain": {
        "get_compilation_metrics": "torch._dynamo.utils:get_compilation_metrics",
        "graph_break_reasons": "torch._dynamo.utils:graph_break_reasons",
    },
    "freeze option": {
        "is_copy_on_write": "torch._C:_is_cow_tensor",
        "lazy_clone": "torch:_lazy_clone",
    },
    "typed compile and MLIR import": {
        "ConstantSource": "torch._dynamo.source:ConstantSource",
        "tracing": "torch._guards:tracing",
        "are_transforms_active": "torch._C:_are_functorch_transforms_active",
        "DataDependentOutputException": (
            "torch._subclasses.fake_tensor:DataDependentOutputException"
        ),
        "DynamicOutputShapeException": "torch._subclasses.fake_tensor:DynamicOutputShapeException",
        "FakeTensorMode": "torch._subclasses.fake_tensor:FakeTensorMode",
        "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
        "ValueRanges": "torch.utils._sympy.value_ranges:ValueRanges",
    },
    "plugin support": {
        "enable_python_dispatcher": "torch._dispatch.python:enable_python_dispatcher",
        "FunctionalTensor": "torch._subclasses.functional_tensor:FunctionalTensor",
        "FunctionalTensorMode": "torch._subclasses.functional_tensor:FunctionalTensorMode",
        "dispatch_functionalize": "torch._subclasses.functional_tensor:dispatch_functionalize",
    },
    "inductor_options": {
        "CustomGraphPass": "torch._inductor.custom_graph_pass:CustomGraphPass",
    },
}
_DEFINITIONS = {
    name: (path, feature)
    for feature, paths in REQUIRED_NAMES.items()
    for name, path in paths.items()
}


def __getattr__(name: str) -> Any:
    if name not in _DEFINITIONS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _resolve_name(name)


def _resolve_name(name: str) -> Any:
    """Returns the object, or a placeholder that raises `UnsupportedTorchError` when it is used."""
    if name not in globals():
        path, feature = _DEFINITIONS[name]
        try:
            globals()[name] = pkgutil.resolve_name(path)
        except (ImportError, AttributeError):
            globals()[name] = make_placeholder(path.replace(":", "."), feature)
    return globals()[name]


def _select_fast_path(path: str, public_equivalent: Callable[..., Any]) -> Any:
    """The function at `path` skips checks and Python frames, so only a tested torch's is used."""
    return pkgutil.resolve_name(path) if IS_TESTED_TORCH else public_equivalent


# For the launcher, which looks up most of these by name from csrc/torch_api.cpp.
EXTENSION_PATH = torch._C.__file__
PROFILER_FLAG = "_is_profiler_enabled"
profiler_state = {PROFILER_FLAG: False}  # without the flag, the profiler shows no kernel names
if hasattr(torch.autograd.profiler, PROFILER_FLAG):
    profiler_state = vars(torch.autograd.profiler)
empty_strided_cpu = _select_fast_path(
    "torch._C:_dynamo.guards._empty_strided_cpu", public_equivalents.make_allocator("cpu")
)
increment_version = _select_fast_path(
    "torch._C:_increment_version", torch.autograd.graph.increment_version
)
is_any_autocast_enabled = _select_fast_path(
    "torch._C:_is_any_autocast_enabled", public_equivalents.is_any_autocast_enabled
)
reinterpret_tensor = _select_fast_path(
    "torch._C:_dynamo.guards._reinterpret_tensor", public_equivalents.reinterpret_tensor
)
set_grad_enabled = _select_fast_path("torch._C:_set_grad_enabled", torch.set_grad_enabled)

FAKE_TENSOR_LOG = logging.getLogger(_resolve_name("FakeTensor").__module__)
TRACED_TENSORS = (_resolve_name("FakeTensor"), _resolve_name("FunctionalTensor"))


def cuda_builtins() -> tuple[Any, ...]:
    """These allocate, enter a device, leave it, and find its current stream."""
    torch.cuda.init()
    exchange_device = public_equivalents.exchange_cuda_device
    return (
        _select_fast_path(
            "torch._C:_dynamo.guards._empty_strided_cuda", public_equivalents.make_allocator("cuda")
        ),
        _select_fast_path("torch._C:_cuda_exchangeDevice", exchange_device),
        _select_fast_path("torch._C:_cuda_maybeExchangeDevice", exchange_device),
        _select_fast_path("torch._C:_cuda_getCurrentRawStream", public_equivalents.get_cuda_stream),
    )


def npu_builtins(*, drains_queue: bool) -> tuple[Any, ...]:
    """The same from torch_npu, and then one that finds a tensor's storage format."""
    torch.get_device_module("npu").init()
    core = importlib.import_module("torch_npu")._C
    allocate = public_equivalents.make_allocator("npu")
    stream = core._npu_getCurrentRawStream
    if not drains_queue:
        stream = getattr(core, "_npu_getCurrentRawStreamNoWait", stream)
    switch = core._npu_maybeExchangeDevice  # its `ExchangeDevice` forgets the previous device
    format_of = builtin_of(torch.ops.npu.get_npu_format.default)
    return getattr(core, "_empty_strided_npu", allocate), switch, switch, stream, format_of


def builtin_of(op: "OpOverload") -> Any:
    """What `op` calls, without a Python frame in between."""
    return op._op if IS_TESTED_TORCH else op


def is_weight(placeholder: torch.fx.Node) -> bool:
    """Whether an input of Dynamo's graph is a parameter, or another tensor that a module holds."""
    return bool(placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def updated_inputs(joint: torch.fx.Graph) -> list[torch.fx.Node]:
    """Those that a joint graph overwrites, or whose new values it returns to AOTAutograd."""
    from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput

    copies = joint.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    results = joint.output_node().meta.get("desc", ())
    returned = [x.mutated_input for x in results if isinstance(x, InputMutationAOTOutput)]
    others = (x for x in joint.find_nodes(op="placeholder") if x.meta.get("desc") in returned)
    return [*(copy.all_input_nodes[0] for copy in copies), *others]


@contextlib.contextmanager
def marked_as_compiling() -> Iterator[None]:
    """Makes `torch.compiler.is_compiling()` true, as `torch.export` does while it traces."""
    compiler: Any = torch.compiler
    if hasattr(compiler, "_compile_session_context"):
        with compiler._compile_session_context():
            yield
        return
    before, compiler._is_compiling_flag = compiler._is_compiling_flag, True
    try:
        yield
    finally:
        compiler._is_compiling_flag = before


def mark_as_parameter(tensor: torch.Tensor) -> None:
    """Makes `isinstance(tensor, nn.Parameter)` true for an instance of a subclass of Tensor."""
    vars(tensor)["_is_param"] = True


def mark_as_weight(placeholder: torch.fx.Node) -> None:
    placeholder.meta["tensor_dict"] = {"_dynamo_static_input_type": "guarded"}


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether functionalization or `torch.func` made it. Its Python type does not show that."""
    return torch._is_functional_tensor(tensor) or is_transformed(tensor)


def get_running_autograd_node() -> Any:
    """None outside a backward pass."""
    return torch._C._current_autograd_node()


def is_forward_ad_enabled() -> bool:
    return torch._C._is_fwd_grad_enabled()


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether a transform of `torch.func`, such as `vmap`, made it."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def is_batched(value: Any) -> bool:
    """Whether `value` is a gradient of `is_grads_batched=True`."""
    return isinstance(value, torch.Tensor) and torch._C._functorch.is_legacy_batchedtensor(value)


def is_only_user_of_storage(tensor: torch.Tensor) -> bool:
    """The storage's Python object holds a reference too, and so does the base of a view."""
    use_count = torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)
    return use_count == 2 + (tensor._base is not None)


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """What a view is a view of."""
    return tensor._base


def is_recomputed(node: torch.fx.Node) -> bool:
    """Whether a node of a backward graph is a copy of one of the forward graph."""
    return node.meta.get("partitioner_tag") == "is_forward"


def traced_value(size: int | torch.SymInt) -> int:
    """Adds no guard. A size that depends on data gives 0."""
    return size if isinstance(size, int) else int(size.node.hint or 0)


def version_of(tensor: torch.Tensor) -> int:
    """Counts the tensor's updates in place, unless it was made in inference mode."""
    return 0 if tensor.is_inference() else tensor._version


def tensor_tables(module: torch.nn.Module) -> tuple[dict[str, Any], ...]:
    """The dicts in which a module itself may hold a tensor."""
    return module._parameters, module._buffers, vars(module)


def forward_ad_level() -> tuple[dict[str, Any], str]:
    """A dict, and the key of its entry that is -1 outside `dual_level`."""
    return vars(torch.autograd.forward_ad), "_current_level"


def schema_of(op: "OpOverload") -> Any:
    return op._schema


def translator_of(context: "ComptimeContext") -> Any:
    """Dynamo's interpreter of the frame that called `comptime`."""
    return context._i_will_not_complain_if_bc_breaks_InstructionTranslator()


def evaluate_without_guard(shape_env: Any, expression: Any) -> Any:
    """Returns the value of `expression` if the symbols' ranges decide it, and else None."""
    return shape_env._maybe_evaluate_static(expression)


def backed_hint(shape_env: Any, symbol: Any) -> int:
    """The value that `symbol` had while tracing. Newer releases renamed the table."""
    name = "backed_var_to_val" if hasattr(shape_env, "backed_var_to_val") else "var_to_val"
    return int(getattr(shape_env, name)[symbol])


def compile_apart(function: Any, backend: Any) -> Any:
    """Compiles without using up the recompiles of the user's own `torch.compile` of `function`."""
    can_isolate = "isolate_recompiles" in inspect.signature(torch.compile).parameters
    isolation: dict[str, Any] = {"isolate_recompiles": True} if can_isolate else {}

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    call.__code__ = call.__code__.replace()  # Dynamo counts recompiles for each code object
    return torch.compile(call, backend=backend, dynamic=False, **isolation)


def variable_of(local: Any) -> Any:
    """Dynamo's own variable behind a local of `comptime`."""
    return local._i_will_not_complain_if_bc_breaks_VariableTracker()


@contextlib.contextmanager
def quiet_fake_tensors() -> Iterator[None]:
    """An op that fails on fake tensors logs its error as well as raising it."""
    FAKE_TENSOR_LOG.addFilter(silence := lambda record: False)
    try:
        yield
    finally:
        FAKE_TENSOR_LOG.removeFilter(silence)
