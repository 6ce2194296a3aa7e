"""A seeded slice of OpInfo, and the runner's own guarantees. `python -m tests.opinfo` runs all."""

import os
import random
from dataclasses import replace

import pytest
import torch

from tests.opinfo import judge as judging
from tests.opinfo.__main__ import verdicts_on
from tests.opinfo.judge import FAULTS, judge
from tests.opinfo.outcomes import Outcome, difference
from tests.opinfo.samples import MODES, OPS, Batch, shuffled_numbers

OPS_IN_A_SLICE = 24


@pytest.mark.parametrize("mode", MODES)
def test_a_slice(mode):
    verdicts = []
    for op in random.Random(mode).sample(sorted(OPS), OPS_IN_A_SLICE):
        if numbers := shuffled_numbers(op, mode)[:2]:
            verdicts += judge(Batch(op, mode, tuple(numbers)))
    assert not [verdict for verdict in verdicts if verdict.kind in FAULTS]
    kinds = [verdict.kind for verdict in verdicts if verdict.kind != "no kernel"]
    assert kinds.count("generated") >= len(kinds) / 3


def test_each_sample_of_a_batch_gets_its_own_verdict():
    """Only some of these samples ask for a renormalization, which runs in PyTorch."""
    op = "nn.functional.embedding"
    batch = Batch(op, "fp32", tuple(shuffled_numbers(op, "fp32")))
    verdicts = judge(batch, uses_dynamo=False)
    assert {verdict.kind for verdict in verdicts} == {"generated", "fallback"}
    assert verdicts == judge(batch)


def test_a_crash_costs_only_its_own_sample(monkeypatch):
    observe = judging.Trial.observe

    def crash_on_the_second(trial, compiled):
        if 1 in trial.batch.numbers:
            os._exit(1)
        observe(trial, compiled)

    monkeypatch.setattr(judging.Trial, "observe", crash_on_the_second)
    verdicts = verdicts_on([Batch("add", "fp32", (0, 1)), Batch("add", "fp32", (2,))], 2)
    kinds = {verdict.number: verdict.kind for verdict in verdicts}
    assert kinds == {0: "generated", 1: "crash", 2: "generated"}


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda x, y: y * 1.0001, "where eager has"),
        (lambda x, y: y.where(y != y.max(), torch.nan), "has nan"),
        (lambda x, y: y.double(), "form"),
        (lambda x, y: y.t().contiguous().t(), "form"),
        (lambda x, y: x, "shares memory"),
    ],
)
def test_the_comparison_notices(spoil, complaint):
    x = torch.randn(4, 4)
    want = Outcome([x.clone()], None, [x])
    exact = replace(want, results=[x.double()])
    assert difference(replace(want, results=[x.clone()]), want, lambda: exact) is None
    got = replace(want, results=[spoil(x, x.clone())])
    assert complaint in difference(got, want, lambda: exact)
