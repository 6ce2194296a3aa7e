"""Whole training runs, with the model and the optimizer both compiled."""

import copy
import functools

import pytest
import torch

from tests.support import assert_compiled, compile_with_report
from tests.training_models import SmallGPT, SmallResNet, train

STEPS = 200
RUNS = {
    "gpt": (
        functools.partial(SmallGPT, dropout=0.1),
        functools.partial(torch.optim.AdamW, lr=3e-3, foreach=True),
    ),
    "resnet": (SmallResNet, functools.partial(torch.optim.SGD, lr=0.01, momentum=0.9)),
}


@pytest.mark.parametrize("name", RUNS)
def test_the_loss_follows_eagers(name):
    make_model, make_optimizer = RUNS[name]
    model = make_model()
    twin, batches = copy.deepcopy(model), [model.batch(seed) for seed in range(STEPS)]
    optimizer, twins = (make_optimizer(x.parameters()) for x in (model, twin))
    forward, report = compile_with_report(model)
    update, update_report = compile_with_report(optimizer.step, fullgraph=False)

    torch.manual_seed(1)
    found = train(forward, update, optimizer, batches)
    torch.manual_seed(1)
    expected = train(twin, twins.step, twins, batches)

    assert expected[-20:].mean() < expected[0] / 3
    torch.testing.assert_close(found[:10], expected[:10], rtol=1e-4, atol=0)
    # Later, a ReLU that flips in the last bit may send two runs apart, but not their averages.
    averages = (losses.view(-1, 20).mean(1) for losses in (found, expected))
    torch.testing.assert_close(*averages, rtol=0, atol=1e-3 if name == "gpt" else 0.02)
    assert_compiled(report)
    assert set(report.library_calls) <= {"aten.native_dropout"}
    assert_compiled(update_report)
    # The first step has a graph of its own, which also makes the optimizer's state.
    assert sum(kernel.ops != ["aten.clone"] for kernel in update_report.kernels) <= 3
    assert not any("aten.copy_" in kernel.ops for kernel in report.kernels)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", RUNS)
def test_one_compile_serves_every_batch_size(name):
    model = RUNS[name][0]()
    compiled, report = compile_with_report(model, dynamic=True)
    counts = set()
    for size in (5, 7, 11):
        gradients = []
        for forward in (compiled, model):
            torch.manual_seed(size)
            loss = forward(*model.batch(0, size))
            gradients.append(torch.autograd.grad(loss, list(model.parameters())))
        torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)
        counts.add(len(report.kernels))
    assert len(counts) == 1
    assert_compiled(report)
