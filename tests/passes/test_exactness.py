"""The passes keep every bit of every result, on random graphs."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mfusion_backend.ir.evaluate import evaluate
from mfusion_backend.ir.text import print_graph, raw_bytes
from mfusion_backend.ir.verify import verify
from mfusion_backend.passes.canonicalize import canonicalize
from mfusion_backend.passes.cleanup import merge_duplicates, remove_dead
from mfusion_backend.passes.fold import fold_constants
from tests.ir.random_graphs import random_graph, random_inputs

PIPELINES = {
    "fold": [fold_constants],
    "canonicalize": [canonicalize],
    "cleanup": [merge_duplicates, remove_dead],
    "all twice": [fold_constants, canonicalize, merge_duplicates] * 2,
}


def observe(graph, seed):
    inputs = random_inputs(graph, seed)
    tensors = [*evaluate(graph, inputs), *inputs]
    storages = [x.untyped_storage().data_ptr() for x in tensors if x.numel()]
    assert len(set(storages)) == len(storages), "every output of these graphs is a fresh tensor"
    # The sign and the payload of a NaN are not part of the contract.
    plain = [torch.where(x != x, torch.nan, x) if x.is_floating_point() else x for x in tensors]
    return [(x.dtype, x.shape, x.stride()) for x in tensors], list(map(raw_bytes, plain))


def check_exact(passes, seed):
    graph = random_graph(seed)
    before, expected = print_graph(graph), observe(graph, seed)
    rewritten = graph
    for apply in passes:
        rewritten = apply(rewritten)
        verify(rewritten)
    assert observe(rewritten, seed) == expected, f"{before}\n{print_graph(rewritten)}"
    assert print_graph(graph) == before, "a pass changed its input"


@pytest.mark.parametrize("name", PIPELINES)
@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(seed=st.integers(0, 2**32))
def test_results_keep_their_bits(name, seed):
    check_exact(PIPELINES[name], seed)
