"""The launcher on a recorded NPU. test_recorded_npu.py provides `torch_npu` and runs these."""

import ctypes
import dataclasses
import gc
import struct
import subprocess
import types
from pathlib import Path

import pytest
import torch
import torch_npu

from mfusion_backend.backend import Compiler
from mfusion_backend.codegen.chips import Chip
from mfusion_backend.codegen.cpu.isa import host_isa
from mfusion_backend.errors import InvalidIR
from mfusion_backend.ir.graph import SizeType, TensorType
from mfusion_backend.options import Options
from mfusion_backend.runtime import ascend, jit
from mfusion_backend.runtime.device_kernel import Argument, Binary, Phase, Route
from mfusion_backend.runtime.launcher import link
from mfusion_backend.runtime.triton import abi, autotune, binaries, interpreter
from mfusion_backend.runtime.triton.devices import chip_of
from mfusion_backend.runtime.triton.errors import TritonMissing, has_triton
from mfusion_backend.schedule.plan import (
    Call,
    Code,
    HostScalar,
    Launch,
    Plan,
    Pointer,
    Program,
    Routine,
    Slot,
    TritonCode,
    View,
)
from tests.runtime.device_plans import N, add, add_twice, chain, dense, host_scalar, keeping

FIRST, SECOND = torch.device("npu", 0), torch.device("npu", 1)
SYNC_ADDRESS = 0xFFFF_0000_5000
needs_vendor = pytest.mark.skipif(not has_triton("npu"), reason="needs triton-ascend")


@dataclasses.dataclass(frozen=True)
class Spec:
    """triton-ascend's `LaunchSpec` of a vector kernel on an Ascend 910B."""

    flags: int = 1 | 4 | 8
    workspace_size: int = 0
    ordered_locks: int = 0
    unordered_locks: int = 0
    lock_init_value: int = 0
    participant_factor: int = 1
    physical_blocks: int = 40
    coalesce_factor: int = 1
    coalesce_axis: int = -1
    task_type: int = 1
    mix_ratio: int = 0
    shared_mem_dynamic_size: int = 0
    grid_contract_version: int = 0
    batch_axis: int = -1
    batch_factor: int = 1
    profile_scratch_size: int = 0


PLAIN = Spec()


@pytest.fixture(autouse=True)
def state():
    torch_npu.launches()
    torch_npu.state = torch_npu.State()
    return torch_npu.state


def binary_of(code, device=FIRST, *, kernel="add", spec=PLAIN, native=None, has_acl_handles=True):
    function = ctypes.cast(torch_npu.runtime[f"kernel_{kernel}"], ctypes.c_void_p).value
    run = types.SimpleNamespace(launch_spec=spec, launch=native)
    compiled = types.SimpleNamespace(run=run, function=function, packed_metadata={"hash": "0"})
    loaded = abi.load_on_ascend(compiled, device, has_acl_handles=has_acl_handles)
    return Binary(tuple(loaded(p, binaries._arguments(p, code)) for p in code.programs))


def linked(plan, device=FIRST, **how):
    return link(plan, lambda code: binary_of(code, device, **how), device=device)


def upload(values, device=FIRST):
    with torch_npu.device(device.index):
        tensor = torch_npu._C._empty_strided_npu(values.shape, values.stride(), values.dtype)
    torch_npu.runtime.drain()
    torch_npu.on_host(tensor).copy_(values)
    return tensor


def download(tensor):
    torch_npu.runtime.drain()
    return torch_npu.on_host(tensor).clone()


def ramp(n, device=FIRST):
    return upload(torch.arange(float(n)), device)


@pytest.mark.parametrize(
    ("flags", "hidden", "blocks"), [(1 | 8, (SYNC_ADDRESS, 0, 0), 40), (4, (0, 0), 98)]
)
def test_hidden_arguments_and_grid_folding(flags, hidden, blocks):
    x, y = ramp(100_000), ramp(100_000)
    (out,) = linked(chain(add(N), N), kernel="idle", spec=Spec(flags))(x, y)
    (launch,) = torch_npu.launches()
    pointers = (*hidden, x.data_ptr(), y.data_ptr(), out.data_ptr())
    assert launch.arguments == struct.pack(f"{len(pointers)}Q4iQ", *pointers, 100_000, 98, 1, 1, 0)
    assert (launch.name, launch.blocks, launch.was_queued) == ("add", blocks, True)


def mixed_arguments():
    """Scalars of every width, in an order that needs padding."""
    types = {"a": "i1", "out": "*fp32", "b": "i8", "c": "i64", "d": "fp32", "e": "bf16"}
    dtypes = (torch.bool, torch.int8, torch.float64, torch.bfloat16)
    arguments = (HostScalar(0), Pointer(4), HostScalar(1), 1 << 40, HostScalar(2), HostScalar(3))
    program = Program("mixed", "", types, {}, {}, arguments, 3)
    code = TritonCode("mixed", (program,), tuple((d, 1) for d in (*dtypes, torch.float32)), (), ())
    scalars, out = [host_scalar(dtype) for dtype in dtypes], Slot(dense(1))
    values = [torch.tensor(v, dtype=d) for v, d in zip((True, 5, 0.1, -2.0), dtypes, strict=True)]
    return Plan(scalars, [Launch(code, tuple(scalars), (out,))], [out]), values


def test_scalars_are_aligned_and_captured_by_value():
    plan, values = mixed_arguments()
    (out,) = linked(plan, kernel="idle")(*values)
    for value in values:
        value.zero_()
    expected = (SYNC_ADDRESS, 0, 0, 1, out.data_ptr(), 5, 1 << 40, 0.1, 0xC000, 3, 1, 1, 0)
    assert torch_npu.launches()[0].arguments == struct.pack("3QiQbqfH3iQ", *expected)


VENDOR_PACKER = """
#include <cstdio>
#include "launcher_args.h"
int main() {
  triton::ascend::LaunchSpec spec;
  spec.flags = TRITON_NPU_FFTS;
  const TritonNpuArgTypeV1 types[] = {%s};
  const triton::ascend::ArgLayout layout(spec, types, std::size(types));
  for (const auto& argument : layout.args) std::printf("%%zu ", argument.offset);
  std::printf("%%zu %%zu %%zu", layout.ffts, layout.grid, layout.total);
}
"""


@needs_vendor
def test_the_layout_is_the_vendors(tmp_path):
    from triton.backends.ascend import launcher

    assert dataclasses.asdict(launcher.LaunchSpec(*dataclasses.astuple(PLAIN))) == vars(PLAIN)
    assert (launcher.FFTS, launcher.TASKQUEUE, launcher.AUTO_MAP, launcher.GRID_WARNING) == (
        1,
        4,
        8,
        16,
    )
    plan, values = mixed_arguments()
    kinds = launcher.argument_types(
        dict(enumerate(plan.steps[0].code.programs[0].signature.values()))
    )
    source, packer = tmp_path / "packer.cpp", tmp_path / "packer"
    source.write_text(VENDOR_PACKER % ", ".join(f"{{{kind}, 0}}" for kind, _ in kinds))
    headers = Path(launcher.__file__).with_name("launcher_src")
    subprocess.run(["g++", "-std=c++17", "-I", headers, source, "-o", packer], check=True)
    *offsets, total = map(int, subprocess.check_output([packer]).split())

    (out,) = linked(plan, kernel="idle")(*values)
    expected = bytearray(total)
    fields = (1, out.data_ptr(), 5, 1 << 40, 0.1, 0xC000, SYNC_ADDRESS)
    for format, offset, field in zip("iQbqfHQ", offsets[:-1], fields, strict=True):
        struct.pack_into(format, expected, offset, field)
    struct.pack_into("3i", expected, offsets[-1], 3, 1, 1)
    assert torch_npu.launches()[0].arguments == expected


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("value", [-0.0, 1e-7, -0.3, 65504.0, float("inf")])
def test_half_scalars_widen_exactly(dtype, value):
    scalar = torch.tensor(value, dtype=dtype)
    linked(keeping(dtype, "fp32"), kernel="idle")(scalar)
    assert torch_npu.launches()[0].arguments[32:36] == struct.pack("f", scalar.item())


def test_a_scalar_is_not_narrowed_to_a_half_or_an_integer():
    for type in ("bf16", "i32"):
        with pytest.raises(InvalidIR, match=f"cannot be passed as {type}"):
            linked(keeping(torch.float32, type))


def test_a_host_kernel_feeds_a_device_kernel():
    source = """define i32 @negate(ptr %buffers, ptr %s, ptr %t, i64 %first, i64 %end) {
      %from = load ptr, ptr %buffers
      %second = getelementptr ptr, ptr %buffers, i64 1
      %to = load ptr, ptr %second
      %x = load double, ptr %from
      %y = fneg double %x
      store double %y, ptr %to
      ret i32 0
    }"""
    library = jit.load_object(jit.compile_object(source, host_isa()))
    negate = Code("negate", source, ((Routine("negate", 1, 1),),), (), (64,), 0, ())
    plan, given = keeping(torch.float64, "fp32"), host_scalar(torch.float64)
    plan.steps.insert(0, Launch(negate, (given,), (plan.inputs[0],)))
    plan.outputs.append(plan.inputs[0])
    plan.inputs = [given]

    def load(code):
        return library if code is negate else binary_of(code, kernel="idle")

    out, negated = link(plan, load, device=FIRST)(torch.tensor(1.5, dtype=torch.float64))
    assert (out.device, negated.device.type, negated.item()) == (FIRST, "cpu", -1.5)
    assert torch_npu.launches()[0].arguments[32:36] == struct.pack("f", -1.5)


def test_neither_side_is_given_the_others_memory():
    plan = keeping(torch.float32, "fp32")
    plan.inputs[0].type = dense()
    with pytest.raises(InvalidIR, match="device's buffer on the host"):
        linked(plan)
    plan = chain(add(1), 1)
    plan.inputs[1].type = host_scalar(torch.float32).type
    with pytest.raises(InvalidIR, match="host's buffer on the device"):
        linked(plan)


def test_launches_keep_their_order_among_eager_ops():
    x, y, runner = ramp(8), ramp(8), linked(chain(add(N), N))
    x.copy_(torch.ones(8))
    (first,) = runner(x, y)
    x.copy_(first)
    (second,) = runner(x, y)
    assert torch.equal(download(second), 1 + 2 * torch.arange(8.0))


def test_without_the_queues_symbol_launches_wait_for_it(monkeypatch):
    monkeypatch.setattr(ascend, "_ENQUEUE", "absent")
    test_launches_keep_their_order_among_eager_ops()
    assert [launch.was_queued for launch in torch_npu.launches()] == [False, False]
    with pytest.raises(RuntimeError, match="kernel add could not be launched: ACL error 507035"):
        linked(chain(add(N), N), kernel="refused")(ramp(8), ramp(8))


def test_a_launch_keeps_the_stream_that_was_current(state):
    x, runner = ramp(8), linked(chain(add(N), N))
    runner(x, x)
    state.streams[0] = 0x700
    runner(x, x)
    assert [launch.stream for launch in torch_npu.launches()] == [0x100, 0x700]


@pytest.mark.parametrize("size", [N, 100], ids=["separate", "pooled"])
def test_queued_launches_outlive_their_runner_and_tensors(size):
    runner, y = linked(chain(add_twice(size), size, length=3)), ramp(100)
    values = [ramp(100)]
    for _ in range(5):
        values = list(runner.boxed([values.pop(), y]))
    del runner
    gc.collect()
    assert len(torch_npu.launches()) == 30
    assert torch.equal(download(values[0]), 31 * torch.arange(100.0))


def test_small_intermediates_share_one_allocation(state):
    x, runner = ramp(100), linked(chain(add_twice(100), 100, length=6))
    state.allocations.clear()
    runner(x, x)
    assert state.allocations == [3 * 512, 400]
    assert state.live_bytes == 400  # that of `x`


def test_large_intermediates_are_freed_early(state):
    n = 1 << 19
    x = ramp(n)
    linked(chain(add(n), n, length=6))(x, x)
    assert state.peak_bytes == 3 * 4 * n


def test_a_library_call_sees_a_tensor_of_its_own():
    x, doubled, size = Slot(dense(8)), Slot(dense(8)), Slot(SizeType(N))
    measure = Call(lambda t: t.untyped_storage().nbytes(), (doubled,), {}, (size,), is_library=True)
    plan = Plan([x], [Launch(add(8), (x, x), (doubled,)), measure], [size])
    assert linked(plan)(ramp(8)) == (32,)


def test_an_empty_grid_is_skipped():
    x = ramp(8)
    linked(chain(add(8, grid=0), 8))(x, x)
    assert not torch_npu.launches()


def test_a_second_device(state):
    x, runner = ramp(8, SECOND), linked(chain(add(N), N), SECOND)
    (out,) = runner(x, x)
    assert (out.device, state.device) == (SECOND, 0)
    assert torch_npu.launches()[0].stream == 0x200
    with pytest.raises(RuntimeError, match=r"input 1 has device npu:0, but .* for npu:1"):
        runner(x, ramp(8))
    assert state.device == 0


def test_tensors_on_the_wrong_side_are_refused():
    with pytest.raises(RuntimeError, match=r"input 0 has device cpu, but .* for npu:0"):
        linked(chain(add(N), N))(torch.ones(8), ramp(8))
    with pytest.raises(RuntimeError, match=r"input 0 has device npu:0, but .* for cpu"):
        linked(keeping(torch.float32, "fp32"))(upload(torch.tensor(1.0)))


def test_a_failed_launch_is_raised_by_the_next():
    x = ramp(8)
    linked(chain(add(N, name="culprit"), N), kernel="refused")(x, x)
    torch_npu.runtime.drain()
    with pytest.raises(RuntimeError, match=r"kernel add could not .* culprit failed with 507035"):
        linked(chain(add(N), N))(x, x)


def test_a_size_is_never_truncated():
    plan = chain(add(8, arguments=(Pointer(0), Pointer(1), Pointer(2), N)), 8)
    plan.inputs.append(Slot(SizeType(N)))
    with pytest.raises(OverflowError, match="kernel add takes 32-bit sizes"):
        linked(plan)(ramp(8), ramp(8), 1 << 31)


def test_a_misaligned_input_is_updated_and_keeps_its_views():
    x, y, updated = (Slot(dense(8)) for _ in range(3))
    step = Launch(add(8), (x, y), (updated,), in_place=((0, 0),))
    base, other = ramp(9), ramp(8)
    plan = Plan([x, y], [step], [View(updated, dense(2), 4)])
    (view,) = linked(plan)(base.as_strided((8,), (1,), 1), other)
    (launch,) = torch_npu.launches()
    assert all(pointer % 16 == 0 for pointer in struct.unpack_from("3Q", launch.arguments, 24))
    assert download(base).tolist() == [0, 1, 3, 5, 7, 9, 11, 13, 15]
    assert view.data_ptr() == base.data_ptr() + 20


def test_a_misaligned_input_may_be_expanded():
    x, out = Slot(TensorType(torch.float32, (3, 8), (0, 1))), Slot(dense(8))
    plan = Plan([x], [Launch(add(8), (x, x), (out,))], [out])
    (result,) = linked(plan)(ramp(9).as_strided((3, 8), (0, 1), 1))
    assert torch.equal(download(result), 2 * torch.arange(1.0, 9))


def test_an_input_in_a_blocked_format_is_copied(state):
    x, y = ramp(8), ramp(8)
    state.formats[x.data_ptr()] = 29  # FRACTAL_NZ
    linked(chain(add(N), N))(x, y)
    read_x, read_y = struct.unpack_from("2Q", torch_npu.launches()[0].arguments, 24)
    assert read_x != x.data_ptr() and read_y == y.data_ptr()


@pytest.mark.parametrize(
    "how",
    [
        {"spec": Spec(workspace_size=1024)},
        {"spec": Spec(ordered_locks=1)},
        {"spec": Spec(coalesce_factor=4, coalesce_axis=0)},
        {"spec": Spec(flags=1 << 20)},
        {"has_acl_handles": False},
    ],
)
def test_other_kernels_go_through_the_vendors_launcher(how):
    calls, x = [], ramp(2000)
    (out,) = linked(chain(add(N), N), native=lambda *args: calls.append(args), **how)(x, x)
    ((*grid, stream, _, metadata),) = (call[:6] for call in calls)
    assert (grid, stream, metadata) == ([2, 1, 1], 0x100, {"hash": "0"})
    assert calls[0][6:] == (None, None, None, x.data_ptr(), x.data_ptr(), out.data_ptr(), 2000, 0)
    assert not torch_npu.launches()


def test_the_vendors_launcher_gets_numbers_and_its_errors_name_the_kernel():
    def refuse(*args):
        raise ValueError(f"refused {args[11:]}")

    plan, values = mixed_arguments()
    with pytest.raises(RuntimeError, match=rf"kernel mixed .* refused \(5, {1 << 40}, 0.1, -2.0\)"):
        linked(plan, native=refuse, has_acl_handles=False)(*values)


def test_the_cuda_route_on_a_recording_driver():
    """The route does not depend on the device's type, so this device can stand in for a GPU."""
    pointer, contexts, seen, statuses = ctypes.c_void_p, [None], [], [0, 701]
    result, text = ctypes.POINTER(pointer), ctypes.create_string_buffer(b"too many resources")
    widths = (
        ctypes.c_int8,
        pointer,
        ctypes.c_int8,
        ctypes.c_int64,
        ctypes.c_float,
        ctypes.c_uint16,
        ctypes.c_uint64,
    )

    @ctypes.CFUNCTYPE(ctypes.c_int, pointer, *[ctypes.c_uint] * 7, pointer, result, pointer)
    def launch(*arguments):
        values = [width.from_address(arguments[9][n]).value for n, width in enumerate(widths)]
        seen.append((contexts[-1], arguments[:9], values))
        return statuses.pop(0)

    @ctypes.CFUNCTYPE(ctypes.c_int, result)
    def get_context(context):
        context[0] = contexts[-1]
        return 0

    @ctypes.CFUNCTYPE(ctypes.c_int, pointer)
    def set_context(context):
        contexts.append(context)
        return 0

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, result)
    def explain(status, message):
        message[0] = ctypes.addressof(text)
        return 0

    entries = (ctypes.cast(f, pointer).value for f in (launch, get_context, set_context, explain))
    route = Route("cuda", (*entries, 0xC0, 0xF0, 128, 65536))
    plan, values = mixed_arguments()
    code = plan.steps[0].code
    arguments = (*binaries._arguments(code.programs[0], code), Argument(0, "u64"))
    runner = link(plan, lambda _: Binary((Phase("mixed", route, arguments, 3),)), device=FIRST)
    (out,) = runner(*values)
    expected = [1, out.data_ptr(), 5, 1 << 40, ctypes.c_float(0.1).value, 0xC000, 0]
    assert seen == [(0xC0, (0xF0, 3, 1, 1, 128, 1, 1, 65536, 0x100), expected)]
    with pytest.raises(RuntimeError, match=r"kernel mixed .* CUDA error 701: too many resources"):
        runner(*values)
    assert contexts == [None, 0xC0]


def test_tuning_runs_a_kernel_on_scratch_at_the_hinted_sizes(state):
    code, length = add_twice(N), 300
    scratch = {(n, torch.float32): ramp(length + n) for n in range(4)}
    state.allocations.clear()
    autotune._bind(code, binary_of(code), scratch, {N: length}, FIRST)()
    assert not state.allocations
    assert torch.equal(download(scratch[2, torch.float32])[:length], 3 * torch.arange(300.0))


def test_the_chip_is_read_from_the_device():
    assert chip_of(torch.device("npu")) == Chip("npu", "Ascend910B3", 36, 192 << 10)
    assert chip_of(SECOND) == Chip("npu", "Ascend910_9399", 36, 192 << 10)


@pytest.mark.skipif(has_triton("npu"), reason="triton-ascend is installed")
def test_a_missing_triton_ascend_says_what_to_install():
    with pytest.raises(TritonMissing, match='pip install "triton-ascend'):
        Compiler(Options(kernel_generator="triton")).toolchain(FIRST)


@needs_vendor
@pytest.mark.parametrize("dynamic", [False, True])
def test_torch_compile_on_npu_tensors(monkeypatch, dynamic):
    """The interpreter stands in for the vendor's compiler and for the chip."""
    built = []

    def build(code, chip, device, uses_cache):
        built.append((chip, device))
        return binary_of(code, device, native=launch_in_interpreter(code), has_acl_handles=False)

    monkeypatch.setattr(binaries, "build", build)
    monkeypatch.setattr(binaries, "build_all", lambda *args, **kwargs: None)
    monkeypatch.setattr(autotune, "fastest", lambda candidates, *args: candidates[0])

    def function(x, scale):
        weights = torch.arange(24, device=x.device).sqrt()  # folded, and then stored on the device
        return (x * scale * weights).softmax(1)

    x, scale = torch.randn(5, 24), torch.tensor(0.3, dtype=torch.float64)
    result = torch.compile(function, backend="mfusion", dynamic=dynamic)(upload(x, SECOND), scale)
    assert result.device == SECOND
    torch.testing.assert_close(download(result), function(x, scale))
    assert [(chip.arch, chip.cores, device) for chip, device in built] == [
        ("Ascend910_9399", 36, SECOND)
    ]


def launch_in_interpreter(code):
    (program,) = code.programs

    def launch(blocks, _y, _z, stream, function, metadata, *rest):
        torch_npu.runtime.drain()
        values = dict(zip(program.arguments, rest[3:], strict=False))
        hosts, addresses = [], [0] * len(code.buffers)
        for argument, value in values.items():
            if isinstance(argument, HostScalar):
                hosts.append(torch.tensor(value, dtype=code.buffers[argument.position][0]))
                addresses[argument.position] = hosts[-1].data_ptr()
            elif isinstance(argument, Pointer):
                addresses[argument.position] = value
        spans = {span: span if isinstance(span, int) else 5 * 24 for _, span in code.buffers}
        interpreter._launch(code, addresses, spans | values | {program.grid: blocks})

    return launch
