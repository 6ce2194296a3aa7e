"""Tensors of over 2^31 elements. Most are never written in full, and so take little memory."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import assert_compiled, compile_with_report

HUGE = 2**31 + 4099
PLACES = [0, 2**31 - 1, 2**31, HUGE - 1]


@pytest.fixture(scope="module")
def marked():
    """Bytes of which only those at `PLACES` are set, to 1, 2, 3 and 4."""
    x = torch.empty(HUGE, dtype=torch.uint8)
    x[PLACES] = torch.arange(1, 5, dtype=torch.uint8)
    return x


# The interpreter's process gets a copy of all bytes.
@pytest.mark.parametrize(
    "machine",
    ["cpu", "host_model", pytest.param("interpreter", marks=pytest.mark.exhaustive)],
    indirect=True,
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_addresses_beyond_32_bits(marked, dynamic, machine):
    def function(x, i):
        return x[i] + 1, x[-1:] * 2, x[:: 2**30][::2] + 1

    compiled, report = compile_with_report(function, dynamic=dynamic)
    results = compiled(marked, torch.tensor(PLACES))
    assert [x.tolist() for x in results] == [[2, 3, 4, 5], [8], [2, 4]]
    assert_compiled(report)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_graph_that_has_seen_only_small_tensors(dynamic):
    """Counts and positions must not wrap, whatever sizes the graph was traced with."""

    def function(row, rows):
        x = row.expand(rows, -1)
        places = torch.arange(x.numel()).view(x.shape)
        return x.sum(), torch.where(x > 0, places, 0).amax()

    compiled, report = compile_with_report(function, dynamic=dynamic)
    row = torch.ones(2**16, dtype=torch.uint8)
    for rows in (3, 2**15 + 1):
        assert [x.item() for x in compiled(row, rows)] == [rows << 16, (rows << 16) - 1]
    assert_compiled(report)


def test_an_output_of_over_two_gigabytes():
    compiled, report = compile_with_report(lambda column, row: column + row)
    column, row = (torch.arange(n).byte() for n in (2**15 + 3, 2**16))
    result = compiled(column[:, None], row)
    for rows in (slice(2), slice(-5, None), slice(None, None, 4097)):
        assert torch.equal(result[rows], column[rows, None] + row)
    assert_compiled(report, 1)


FULL_PASSES = {
    "argmax": lambda x: x.argmax(),
    "flip": lambda x: x.flip(0) + 1,
    "cat": lambda x: torch.cat([x + 1, x[-9:]]),
    "pad": lambda x: F.pad(x, (5, 5), value=7),
    "transpose": lambda x: x[-(2**31 + 4096) :].view(-1, 4096).t().contiguous(),
    "columns": lambda x: x[-(2**31 + 4096) :].view(-1, 4096).amax(0),
    "rows": lambda x: x[-(2**31 + 4096) :].view(-1, 4096).amax(1),
    "scan": lambda x: x.cumsum(0, dtype=torch.uint8),
    "scatter": lambda x: x.index_put((torch.tensor(PLACES[2:]),), x[:2]),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("function", FULL_PASSES.values(), ids=FULL_PASSES)
@pytest.mark.parametrize("dynamic", [False, True])
def test_passes_over_all_elements(function, dynamic):
    x = torch.zeros(HUGE, dtype=torch.uint8)
    x[PLACES] = torch.arange(1, 5, dtype=torch.uint8)
    compiled, report = compile_with_report(function, dynamic=dynamic)
    assert torch.equal(compiled(x), function(x))
    assert report.kernels
