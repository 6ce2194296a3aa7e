"""How kernels use the chip, by the counters of the host model."""

import pytest
import torch
import torch.nn.functional as F

from benchmarks.ascendc import measure
from benchmarks.cases import Case
from mfusion_backend.runtime.ascendc import compilers, model
from tests.support import check, whole_numbers

pytestmark = pytest.mark.usefixtures("host_model")
CORES = 40


def counted(function, *args, **settings):
    with model.counting() as launches:
        check(function, *args, **settings)
    return launches


@pytest.mark.parametrize(
    ("name", "dtype"), [("rms_norm", "bf16"), ("swiglu", "fp16"), ("masked_softmax", "fp32")]
)
def test_traffic_balance_and_double_buffering(name, dtype, monkeypatch):
    monkeypatch.setattr("benchmarks.workloads.KERNEL_BYTES", {"medium": 2**20, "large": 2**24})
    row = measure(Case(name, "large", dtype, "static"), "Ascend910B4")
    assert row.traffic_over_minimum <= 1.05 and row.busiest_core <= 1.1
    assert (row.launches, row.double_buffered, row.scalar_reads) == (1, 1, 0)


@pytest.mark.parametrize(
    ("length", "dtype", "reads"),
    [
        (4001, torch.float32, 1),
        (36001, torch.float32, 1),
        (72001, torch.bfloat16, 1),
        (50001, torch.float32, 2),
    ],
    ids=str,
)
def test_a_row_is_read_once_if_it_fits_and_else_in_passes(length, dtype, reads):
    x = whole_numbers(CORES, length, dtype=dtype)
    (launch,) = counted(lambda x: x - x.amax(1, True), x)
    assert launch.bytes_read == reads * x.nbytes


def test_rows_are_cached_within_a_split_reduction():
    x = whole_numbers(2 * CORES, 32000)
    parts, _ = counted(F.cross_entropy, x, torch.arange(len(x)))
    assert parts.bytes_read < 1.01 * x.nbytes


def test_a_long_reduction_is_split_across_cores():
    x = whole_numbers(400_000)
    parts, total = counted(torch.sum, x)
    assert len(parts.cores) == CORES and parts.bytes_read == x.nbytes
    assert len(total.cores) == 1


def test_static_sizes_share_one_binary(monkeypatch):
    def function(x):
        return F.rms_norm(x, x.shape[-1:]).cos()

    counted(function, torch.randn(80, 768), kernels=1)
    monkeypatch.delattr(compilers, "build_for_model")
    for shape in ((41, 37), (123, 3000), (40, 12001)):
        torch.compiler.reset()
        assert len(counted(function, torch.randn(shape), kernels=1)) == 1


def test_empty_tensors_launch_nothing():
    def function(x):
        return x[4:] * 2

    compiled = torch.compile(
        function, backend="mfusion", dynamic=True, options={"kernel_generator": "ascendc"}
    )
    for rows, launched in ((9, 1), (4, 0), (0, 0)):
        with model.counting() as launches:
            assert compiled(torch.ones(rows, 5)).shape == (max(rows - 4, 0), 5)
        assert len(launches) == launched


def test_small_independent_groups_share_a_launch_on_different_cores():
    inputs = whole_numbers(8), whole_numbers(12), whole_numbers(20)
    (launch,) = counted(lambda a, b, c: (a + 1, b * 2, c.abs()), *inputs)
    assert sorted(core.bytes_read for core in launch.cores) == [x.nbytes for x in inputs]


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x: F.pad(x, (2, 1)).cumsum(-1), id="pad"),
        pytest.param(lambda x: F.interpolate(x[None], scale_factor=1.5), id="upsample"),
        pytest.param(lambda x: x.gather(1, x.long().abs() * 30), id="gather"),
    ],
)
def test_the_scalar_unit_works_by_rows(function):
    x = whole_numbers(200, 300)
    (launch,) = counted(function, x)
    assert launch.scalar_ub_accesses + launch.copies < 10 * len(x)
