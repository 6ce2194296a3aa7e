"""Attention in generated CPU kernels."""

import math
import re

import pytest
import torch
import torch.nn.functional as F

from mfusion_backend import explain
from tests.support import assert_same, check, compile_with_report, generated

randn = torch.randn
CLOSE = {"rtol": 1e-5, "atol": 1e-5}
pytestmark = pytest.mark.usefixtures("without_matrix_units")


def by_hand(q, k, v, bias):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.tanh(q @ k.transpose(-1, -2) / 20) * 20 + bias
    return (scores.softmax(-1) @ v).transpose(1, 2).contiguous()


def by_name(q, k, v, bias):
    return F.scaled_dot_product_attention(q, k, v, bias, enable_gqa=True)


@pytest.mark.parametrize("queries, keys", [(1, 210), (75, 210), (75, 1100)])
@pytest.mark.parametrize("attend", [by_hand, by_name])
def test_attention_is_one_kernel_and_a_masked_row_gives_what_eager_gives(attend, queries, keys):
    bias = randn(2, 1, queries, keys).masked_fill(randn(keys) > 0, -math.inf)
    bias[1, 0, -1] = -math.inf
    bias[0, 0, 0, : keys * 3 // 4] = -math.inf
    bias[1, 0, 0] += torch.arange(keys) / 8  # the maximum grows in every tile
    args = randn(2, 4, queries, 24), randn(2, 2, keys, 24), randn(2, 2, keys, 24), bias
    (kernel,) = generated(attend, *args, **CLOSE).kernels
    assert ("finally" in kernel.tile_program) == (keys > 512)


def test_causal_attention_and_its_gradients():
    def function(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True).sin()

    args = [randn(1, 2, length, 16, requires_grad=True) for length in (50, 60, 60)]
    compiled, report = compile_with_report(function)
    ours, theirs = (torch.autograd.grad(f(*args).sum(), args) for f in (compiled, function))
    torch.testing.assert_close(ours, theirs, **CLOSE)
    assert all("backward" in name for name in report.library_calls)


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.2)


@pytest.mark.parametrize("dynamic", [False, True])
def test_causal_attention_skips_the_keys_that_are_masked(dynamic):
    compiled, report = compile_with_report(lambda *args: causal(*args), dynamic=dynamic)
    for queries, keys in [(333, 700), (601, 270), (5, 9)][: 1 + 2 * dynamic]:
        assert_same(compiled, causal, *(randn(2, 3, n, 24) for n in (queries, keys, keys)), **CLOSE)
    assert ", up to " in report.kernels[0].tile_program and not report.library_calls


def test_a_nan_or_an_infinite_score_spoils_its_own_row_alone():
    bias = torch.zeros(9, 900)
    bias[2, 800], bias[4, 10], bias[6, 500] = math.nan, math.nan, math.inf
    generated(by_hand, randn(1, 1, 9, 8), randn(1, 1, 900, 8), randn(1, 1, 900, 8), bias, **CLOSE)


def test_queries_may_be_updated_while_keys_are_streamed():
    def function(q, k, v):
        q.copy_(q.sin())
        return (q @ k.mT).softmax(-1) @ v

    generated(function, randn(20, 16), randn(900, 16), randn(900, 16), kernels=None, **CLOSE)


@pytest.mark.parametrize("attend", [by_hand, by_name])
def test_the_scores_on_chip_do_not_grow_with_the_keys(attend):
    def buffer_sizes(length):
        q = torch.empty(1, 4, length, 64, device="meta")
        report = explain(attend, q, q, q, q[0, 0, :, :1].t(), options={"kernel_generator": "cpu"})
        lines = report.kernels[0].tile_program.splitlines()
        declared = (line for line in lines if ": float" in line and "put" not in line)
        return sum(int(line.rpartition("[")[2][:-1]) for line in declared)

    assert buffer_sizes(1 << 16) < 1.2 * buffer_sizes(1 << 12)


def test_a_bias_that_is_gathered_for_each_head_takes_no_vectors_across_heads():
    def windows(q, table, places):
        bias = table[places].permute(2, 0, 1)
        return (q @ q.mT + bias).softmax(-1) @ q

    args = torch.randn(8, 12, 49, 32) / 3, torch.randn(169, 12), torch.randint(169, (49, 49))
    program = generated(windows, *args, rtol=1e-4, atol=1e-5).kernels[0].tile_program
    single = re.findall(r"(i\d+) < \d+ by 1\b", program)
    assert single and not set(re.findall(r"for \(.*?(i\d+)(?: < \d+)?\):", program)) & set(single)


@pytest.mark.parametrize("dynamic", [False, True])
def test_large_values_do_not_overflow_the_online_softmax(machine, dynamic):
    def attend(q, k, v):
        return (q @ k.mT).softmax(-1) @ v

    args = torch.zeros(1, 16, 16), randn(1, 1100, 16), torch.full((1, 1100, 16), 3e38)
    report = check(attend, *args, dynamic=dynamic, rtol=1e-4, atol=0)
    assert not report.library_calls or machine.options["kernel_generator"] == "ascendc"
