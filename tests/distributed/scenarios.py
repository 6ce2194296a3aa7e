"""Each of the two ranks that test_two_processes.py starts runs all of these, in this order."""

import copy
import datetime
import functools
import itertools
import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from mfusion_backend import backend
from mfusion_backend.schedule.plan import Launch
from tests.support import EXACT, assert_same, compile_with_report, whole_numbers
from tests.training_models import SmallGPT, train

RANK, STEPS = int(os.environ["RANK"]), 200
exhaustive = functools.partial(pytest.param, marks=pytest.mark.exhaustive)


@pytest.fixture(scope="module", autouse=True)
def mesh():
    store = dist.FileStore(os.environ["STORE"], 2)
    timeout = datetime.timedelta(minutes=5)
    dist.init_process_group("gloo", store=store, rank=RANK, world_size=2, timeout=timeout)
    yield init_device_mesh("cpu", (2,))
    dist.destroy_process_group()


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.manual_seed(0)
    yield
    torch.compiler.reset()


@pytest.fixture
def plans(monkeypatch):
    """All that the backend links. A report would turn the kernel cache off."""

    def link(plan, *args, original=backend.link, **kwargs):
        linked.append(plan)
        return original(plan, *args, **kwargs)

    linked = []
    monkeypatch.setattr(backend, "link", link)
    monkeypatch.setattr(backend.Compiler, "_caches_graphs", lambda self: False)  # a hit links none
    return linked


def launched(op, plans):
    steps = (step for plan in plans for step in plan.steps)
    return any(isinstance(step, Launch) and op in step.code.name for step in steps)


def own(*shape):
    """Different on each rank."""
    return whole_numbers(2, *shape)[RANK].clone()


def summed(x):
    return funcol.wait_tensor(funcol.all_reduce(x, "sum", dist.group.WORLD))


def gathered(x):
    """Without the wait, which the wrappers in `funcol` add at once when they are traced."""
    return torch.ops._c10d_functional.all_gather_into_tensor(x, 2, dist.group.WORLD.group_name)


def collectives_of(function, *args):
    with torch.profiler.profile() as profile:
        function(*(x.clone() for x in args))
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    return [event.name for event in events if event.name.startswith("c10d::")]


def test_collectives_keep_their_order():
    def function(x, y):
        world = dist.group.WORLD
        used_last = funcol.all_to_all_single(x * 2, None, None, world)
        funcol.wait_tensor(funcol.broadcast(y + 1, 0, world))  # unused
        dist.all_reduce(y.mul_(3))
        used_first = gathered(x - 1)
        return (funcol.wait_tensor(used_first) * 2 + y[0]).sum(0) + used_last

    compiled, report = compile_with_report(function)
    args = own(4, 9), own(4, 9)
    assert_same(compiled, function, *args, **EXACT)
    order = collectives_of(function, *args)
    assert collectives_of(compiled, *args) == order and len(set(order)) == 4
    assert report.kernels and not report.fallbacks


def test_nothing_fuses_across_a_wait():
    def function(x, y):
        pending = gathered(y * 2)
        overlapped, sibling = x.abs().t(), x.neg()
        total = funcol.wait_tensor(pending)
        return overlapped + total[9:], sibling, x.sign()

    compiled, report = compile_with_report(function)
    assert_same(compiled, function, own(9, 9), own(9, 9), **EXACT)
    before, after = {"aten.mul", "aten.abs", "aten.neg"}, {"aten.add", "aten.sign"}
    assert {op for kernel in report.kernels for op in kernel.ops} >= before | after
    assert all(before.isdisjoint(k.ops) or after.isdisjoint(k.ops) for k in report.kernels), report


def test_an_operand_is_not_overwritten_while_it_is_sent():
    def function(x):
        sent = x + 1
        pending = gathered(sent)
        meanwhile = (sent * 2).cumsum(0)
        x.zero_()
        return funcol.wait_tensor(pending) + 1, meanwhile

    compiled, report = compile_with_report(function)
    assert_same(compiled, function, own(200_000), **EXACT)
    assert report.kernels


def test_a_result_that_is_still_on_its_way():
    def function(x):
        return (x + 1).abs()

    compiled, report = compile_with_report(function)
    x = own(200_000)
    for _ in range(2):
        pending = funcol.all_reduce(x, "sum", dist.group.WORLD)
        assert torch.equal(compiled(pending), function(summed(x)))
    assert report.kernels


def curve(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    batches = (SmallGPT.batch(2 * step + RANK) for step in range(STEPS))
    return train(model, optimizer.step, optimizer, batches)


@pytest.fixture(scope="module")
def eager_curve():
    torch.manual_seed(0)
    losses = curve(DistributedDataParallel(SmallGPT(layers=1)))
    assert losses[-10:].mean() < losses[0] / 4
    return losses


def assert_follows(losses, expected):
    torch.testing.assert_close(losses[:20], expected[:20], rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(losses, expected, rtol=0, atol=1e-3)


def test_a_gpt_follows_eager_under_ddp(eager_curve, plans):
    model = DistributedDataParallel(SmallGPT(layers=1))
    assert_follows(curve(torch.compile(model, backend="mfusion")), eager_curve)
    assert launched("backward", plans)


def test_a_gpt_follows_eager_under_fsdp2(eager_curve, plans, mesh):
    model = SmallGPT(layers=1)
    for block in model.blocks:
        block.compile(backend="mfusion", fullgraph=True)
        fully_shard(block, mesh=mesh)
    assert_follows(curve(fully_shard(model, mesh=mesh)), eager_curve)
    assert launched("backward", plans)


@pytest.mark.exhaustive
def test_fsdp2_compiled_as_a_whole(mesh, plans):
    def sharded(model):
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh)
        return model

    model = SmallGPT(layers=2)
    twin, batch = sharded(copy.deepcopy(model)), SmallGPT.batch(RANK)
    for run in (torch.compile(sharded(model), backend="mfusion"), twin):
        for _ in range(2):
            run(*batch).backward()
    torch.testing.assert_close(gradients(model), gradients(twin))
    assert launched("backward", plans)


def gradients(model):
    return [x.grad.full_tensor() for x in model.parameters()]


class Stack(nn.Sequential):
    """Under DDP, Dynamo would skip a `forward` of PyTorch's own."""

    def forward(self, x):
        return super().forward(x)


@pytest.mark.parametrize("mode", ["eval", *map(exhaustive, ["training", "updating_statistics"])])
def test_ddp_with_several_buckets(mode, plans):
    """Dynamo cuts the graph where a bucket is full, and first calls each part with fake tensors."""
    layers = ((nn.Linear(512, 512), nn.BatchNorm1d(512), nn.Tanh()) for _ in range(3))
    model = Stack(*itertools.chain(*layers)).train(mode != "eval")
    model, twin = (DistributedDataParallel(copy.deepcopy(model), bucket_cap_mb=1) for _ in range(2))
    x, outcomes = own(16, 512), []
    for run, module in ((torch.compile(model, backend="mfusion"), model), (twin, twin)):
        with torch.set_grad_enabled(mode == "training"):
            result = run(x)
        if mode == "training":
            (result * x).mean().backward()
        outcomes.append((result, module.state_dict(), [p.grad for p in module.parameters()]))
    torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-5)
    assert sum(launched("tanh", [plan]) for plan in plans) >= 3


@pytest.mark.parametrize("sequence_parallel", [False, exhaustive(True)])
def test_tensor_parallelism(mesh, sequence_parallel, plans):
    model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16), nn.Tanh())
    inward = {"input_layouts": Shard(0)} if sequence_parallel else {}
    outward = {"output_layouts": Shard(0)} if sequence_parallel else {}
    plan = {"0": ColwiseParallel(**inward), "2": RowwiseParallel(**outward)}
    model, twin = (parallelize_module(copy.deepcopy(model), mesh, plan) for _ in range(2))
    x, outcomes = torch.randn(2, 6, 16)[RANK if sequence_parallel else 0], []
    for run in (torch.compile(model, backend="mfusion", fullgraph=True), twin):
        given = x.clone().requires_grad_()
        (result := run(given)).square().sum().backward()
        outcomes.append((result, given.grad, gradients(run)))
    torch.testing.assert_close(*outcomes)
    assert launched("backward", plans)


@pytest.mark.exhaustive
def test_dtensors_in_and_out(mesh):
    def function(x):
        return (x.exp() / x.exp().sum(0)).mul_(2)

    compiled, report = compile_with_report(function)
    x = torch.randn(7, 5)  # the ranks' shards differ in size
    result = compiled(distribute_tensor(x, mesh, [Shard(0)]))
    torch.testing.assert_close(result.full_tensor(), function(x))
    assert report.kernels and not report.fallbacks
