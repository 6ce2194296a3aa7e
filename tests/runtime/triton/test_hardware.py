"""Building, launching and tuning on a real accelerator."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from mfusion_backend.ir.graph import Failure, TensorType
from mfusion_backend.runtime.launcher import link
from mfusion_backend.runtime.triton import autotune
from mfusion_backend.runtime.triton.binaries import Binary, build, build_all
from mfusion_backend.runtime.triton.devices import chip_of
from mfusion_backend.runtime.triton.errors import DoesNotFit
from mfusion_backend.schedule.plan import Call, Launch, Plan, Slot, View
from tests.machines import require_device
from tests.runtime.device_plans import N, add, add_twice, chain, dense, keeping, squaring


@pytest.fixture(
    params=[pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("cuda", "npu")]
)
def device(request):
    return require_device(request.param)


def linked(plan, device):
    chip = chip_of(device)
    return link(plan, lambda code: build(code, chip, device, uses_cache=True), device=device)


def numbers(count, device):
    return torch.randint(-8, 9, (count,)).float().to(device)


@pytest.mark.parametrize("n", [1, 333, 1 << 22])
@pytest.mark.parametrize("is_static", [False, True])
def test_phases_workspaces_and_intermediates(device, n, is_static):
    size = n if is_static else N
    x, y = numbers(n, device), numbers(n, device)
    (result,) = linked(chain(add_twice(size), size, length=4), device)(x, y)
    assert torch.equal(result, x + 8 * y)


def test_an_empty_grid_is_skipped(device):
    empty = torch.empty(0, device=device)
    assert linked(chain(add(0), 0), device)(empty, empty)[0].shape == (0,)


def test_nothing_is_held_between_calls(device):
    backend, x = torch.get_device_module(device), numbers(4096, device)
    runner = linked(chain(add_twice(4096), 4096, length=4), device)
    before = backend.memory_allocated(device)
    runner(x, x)
    assert backend.memory_allocated(device) == before


def test_launches_keep_their_order_among_library_calls(device):
    x, a, b, c = (Slot(dense(N)) for _ in range(4))
    code, negate = add(N), Call(torch.ops.aten.neg.default, (a,), {}, (b,), is_library=True)
    steps = [Launch(code, (x, x), (a,)), negate, Launch(code, (b, x), (c,))]
    runner, start = linked(Plan([x], steps, [c]), device), numbers(1 << 20, device)
    value = start
    for _ in range(100):
        value = runner(value + 1)[0]
    assert torch.equal(value, start)


def test_misaligned_inputs_are_read_updated_and_viewed(device):
    x, y, updated = (Slot(dense(1024)) for _ in range(3))
    code = add(1024, aligned=("x", "y", "out", "n"))
    step = Launch(code, (x, y), (updated,), in_place=((0, 0),))
    runner = linked(Plan([x, y], [step], [View(updated, dense(4), 8)]), device)
    base, other = numbers(1025, device), numbers(1027, device)[3:]
    expected = torch.cat([base[:1], base[1:] + other])
    (view,) = runner(base[1:], other)
    assert torch.equal(base, expected)
    assert view.data_ptr() == base[9:].data_ptr()


def test_a_misaligned_input_may_be_expanded(device):
    x, out = Slot(TensorType(torch.float32, (3, 1024), (0, 1))), Slot(dense(1024))
    code = add(1024, aligned=("x", "y", "out", "n"))
    row = numbers(1025, device)[1:]
    (result,) = linked(Plan([x], [Launch(code, (x, x), (out,))], [out]), device)(row.expand(3, -1))
    assert torch.equal(result, 2 * row)


@pytest.mark.parametrize(
    ("dtype", "type", "value"),
    [
        (torch.float64, "fp32", 1e-5),
        (torch.float64, "fp64", -2.5),
        (torch.bfloat16, "fp32", -3.5),
        (torch.bfloat16, "bf16", -3.5),
        (torch.float16, "fp16", 0.1),
        (torch.int64, "i64", -(1 << 40)),
        (torch.int64, "i32", -7),
        (torch.int8, "i8", -7),
        (torch.bool, "i1", True),
    ],
)
def test_host_scalars(device, dtype, type, value):
    if type == "fp64" and device.type == "npu":
        pytest.skip("the NPU has no fp64")
    scalar = torch.tensor(value, dtype=dtype)
    assert linked(keeping(dtype, type), device)(scalar)[0].item() == scalar.float().item()


def test_a_tensor_on_the_host_is_refused(device):
    with pytest.raises(RuntimeError, match=f"input 1 has device cpu, .* for {device}"):
        linked(chain(add(N), N), device)(numbers(8, device), torch.ones(8))


def test_a_side_stream(device):
    backend, runner = torch.get_device_module(device), linked(chain(add(N), N), device)
    with backend.stream(backend.Stream(device)):
        x = torch.zeros(1 << 24, device=device)
        for _ in range(50):
            x = runner(x.add_(1), torch.ones_like(x))[0]
        assert x.eq(100).all()


def test_a_new_thread(device):
    runner, x = linked(chain(add(N), N), device), numbers(64, device)
    runner(x, x)  # leaves a block in the cache, so that the thread need not touch the driver
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(runner, x, x).result()[0], 2 * x)


def test_a_second_device(device):
    backend, second = torch.get_device_module(device), torch.device(device.type, 1)
    if backend.device_count() < 2:
        pytest.skip("needs two devices")
    x = numbers(64, second)
    assert torch.equal(linked(chain(add(N), N), second)(x, x)[0], 2 * x)
    assert backend.current_device() == 0


def test_graph_capture(device):
    backend, x = torch.get_device_module(device), numbers(4096, device)
    runner = linked(chain(add_twice(4096), 4096, length=3), device)
    graph = getattr(backend, f"{device.type.upper()}Graph")()
    with backend.graph(graph):
        (result,) = runner(x, x)
    x.fill_(2)
    graph.replay()
    assert result.eq(14).all()


def test_a_kernel_with_much_on_chip_memory(device):
    block = 128  # over 48 KB of shared memory on a GPU; the cube cores of an NPU
    x = numbers(block * block, device).view(block, block).sign()
    assert torch.equal(linked(squaring(block), device)(x)[0], x @ x)


def test_a_kernel_that_does_not_fit(device):
    chip = chip_of(device)
    too_large = add(N, options={"num_warps": 64}) if device.type == "cuda" else add(N, 1 << 17)
    fitting, refused = build_all([add(N), too_large], chip, device, uses_cache=False)
    assert isinstance(fitting, Binary) and isinstance(refused, DoesNotFit)
    with pytest.raises(DoesNotFit, match="kernel add"):
        build(too_large, chip, device, uses_cache=True)
    candidates = [too_large, add(N)]
    assert autotune.fastest(candidates, {N: 4096}, chip, device) is candidates[1]


def test_tuning_is_stored_and_leaves_no_trace(device, monkeypatch):
    backend, chip, hints = torch.get_device_module(device), chip_of(device), {N: 1 << 18}
    candidates = [add(N, block) for block in (8, 1024, 2048)]
    generator, allocated = backend.get_rng_state(device), backend.memory_allocated(device)
    chosen = autotune.fastest(candidates, hints, chip, device)
    assert torch.equal(backend.get_rng_state(device), generator)
    assert backend.memory_allocated(device) == allocated
    monkeypatch.setattr(autotune, "_measure", None)
    assert autotune.fastest(candidates, hints, chip, device) is chosen


def test_tuning_is_skipped_where_it_could_fail(device):
    chip, candidates = chip_of(device), [add(N, 8), add(N)]
    assert autotune.fastest(candidates, {N: 1 << 40}, chip, device) is candidates[0]
    assert autotune.fastest(candidates, {}, chip, device) is candidates[0]
    checking = [replace(code, failures=(Failure(IndexError, "bad"),)) for code in candidates]
    assert autotune.fastest(checking, {N: 1 << 18}, chip, device) is checking[0]
