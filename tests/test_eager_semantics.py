"""What a caller can observe of a compiled function, beyond its values being close."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import (
    EXACT,
    assert_compiled,
    assert_same,
    check,
    compile_with_report,
    whole_numbers,
)

NAN, INF = float("nan"), float("inf")
randn = torch.randn
pytestmark = pytest.mark.usefixtures("machine")


def all_pairs(values, dtype=torch.float32):
    column = torch.tensor(values, dtype=dtype)
    return column.repeat_interleave(len(values)), column.repeat(len(values))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_rounds_after_each_op(dtype):
    def function(a, b):
        return ((a * b - a) / (b * b + 1) + 300) - 300, (a * 1.7).float() + b.float()

    check(function, randn(7, 83).to(dtype), randn(7, 83).to(dtype), kernels=1, **EXACT)


def test_fast_precision_keeps_fp32_between_ops():
    x = torch.rand(100).bfloat16()
    compiled, report = compile_with_report(lambda x: (x + 512) * 2 - 1024, precision="fast")
    torch.testing.assert_close(compiled(x), x * 2, rtol=0, atol=2e-3)
    assert len(report.kernels) == 1


def test_a_nan_with_any_payload_stays_nan_in_bf16():
    x = torch.tensor([0x7FFFFFFF, -1, 0x7F800001] * 11, dtype=torch.int32).view(torch.float32)
    check(lambda x: ((x * 2).bfloat16() + 1, x.bfloat16(), x.view(3, 11).sum(1).bfloat16()), x)


def test_an_explicit_narrowing_overflows_and_underflows():
    x = torch.tensor([1e-9, 7e4, -7e4, 1.0001, 65519.0, 65520.0]).repeat(5)
    check(lambda x: x.half().float() - x.bfloat16().double(), x, kernels=1, **EXACT)


def test_nan_and_infinities_in_selections():
    def function(a, b):
        grid = a.view(6, 6)
        return a.minimum(b), a.fmin(b), a.clamp(b, b + 1), grid.amax(0), grid.t().amin(0), a.max()

    check(function, *all_pairs([NAN, -INF, -1.0, 0.5, 2.0, INF]), **EXACT)


def test_signed_zeros():
    def function(a, b):
        zeros = a + b, a - b, a * b, 0 - a, a + 0, a.view(3, 3).sum(1), (a - 0.25).ceil()
        return [zero.signbit() for zero in zeros]

    check(function, *all_pairs([0.0, -0.0, 0.0]), **EXACT)


@pytest.mark.parametrize("columns", [5, 40, 3000])
def test_masked_rows_of_a_softmax(columns):
    mask = torch.arange(columns) < torch.tensor([[0], [columns], [columns - 1], [2]])
    check(
        lambda x, m: (x * 1e30).masked_fill(m, -INF).softmax(1), randn(4, columns), mask, kernels=1
    )


@pytest.mark.parametrize("shape", [(6, 5), (6, 100), (2, 200_000)])
def test_arg_reductions_take_the_first_tie_or_nan(shape):
    x = whole_numbers(*shape)
    x[1, [2, -1]] = NAN
    check(lambda x: (x.argmax(1), x.argmin(0), x.min(1), x[0].argmax()), x, **EXACT)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int32, torch.int64])
def test_integer_division_and_wrapping(dtype, machine):
    limits = torch.iinfo(dtype)

    def function(a, b):
        return a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), (a * b + a) // 3, a // -4

    args = all_pairs([limits.min + 1, -7, -1, 1, 2, 9, limits.max], dtype)
    # In 32-bit words, all this is more than one kernel for the NPU's Triton compiler may hold.
    is_long = dtype == torch.int64 and machine.options["kernel_generator"] == "triton"
    check(function, *args, kernels=None if is_long else 1)


def test_bytes_wrap_before_they_widen():
    a, b = all_pairs([0, 1, 100, 200, 255], torch.uint8)
    check(lambda a, b: ((a + b).int(), (a - b).float(), (a * b) >> 1, (a + b).sum()), a, b)


def test_scalars_promote_only_by_kind():
    def function(half, small, wide):
        return half * wide, small * 2, small + 0.5, small * wide, (small > 0) + 1, small / small

    args = randn(20).bfloat16(), torch.arange(1, 21, dtype=torch.int8), torch.tensor(0.5).double()
    check(function, *args, **EXACT)


@pytest.mark.parametrize(
    ("function", "good", "bad", "error"),
    [
        (lambda x, i: x.long() // i, 3, 0, RuntimeError),
        (lambda x, i: (x.long() % i).sum(), 3, 0, RuntimeError),
        (lambda x, i: F.embedding(i, x.view(-1, 1)) + 1, 36, 37, IndexError),
        (lambda x, i: F.embedding(i, x.view(-1, 1)) + 1, 0, -1, IndexError),
        (lambda x, i: x[i] + 1, -37, -38, IndexError),
        (lambda x, i: x[:1].expand(37)[i] + 1, 36, 37, IndexError),
        (lambda x, i: x.gather(0, i) + 1, 36, 1 << 40, RuntimeError),
        (lambda x, i: x.index_put((i,), x, accumulate=True), -37, 37, IndexError),
    ],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_bad_operand_raises_eagers_error_and_the_next_call_works(
    function, good, bad, error, dynamic, machine
):
    if machine.is_device:
        pytest.skip("a failed assert ends the process's use of a device")
    compiled, report = compile_with_report(function, dynamic=dynamic)
    x, operand = whole_numbers(37), torch.full((37,), good)
    for position in (0, 36):
        spoiled = operand.clone()
        spoiled[position] = bad
        for run in (function, compiled):
            with pytest.raises(error):
                run(x, spoiled)
        assert_same(compiled, function, x, operand, **EXACT)
    assert_compiled(report)


def test_variance_of_values_far_from_zero():
    x = randn(3, 200_001) + 5000
    compiled, report = compile_with_report(lambda x: (x.var(1), x.std(), x.var(0)))
    exact = x.double().var(1), x.double().std(), x.double().var(0)
    torch.testing.assert_close(compiled(x), exact, rtol=1e-4, atol=1e-4, check_dtype=False)
    assert report.kernels


def test_empty_and_zero_dimensional_tensors():
    def function(empty, scalar):
        joined = torch.cat([empty, scalar.expand(2, 4)])
        return empty * 2, empty.sum(0), empty.mean(), empty.softmax(1), joined, scalar.exp().sum()

    check(function, randn(0, 4), torch.tensor(1.5))


LAYOUTS = {
    "channels last": lambda: randn(3, 20, 9, 10).contiguous(memory_format=torch.channels_last),
    "reversed": lambda: randn(10, 9, 20, 3).permute(3, 2, 1, 0),
    "sliced": lambda: randn(3, 21, 9, 31)[:, 1:, :, 1::3],
    "expanded": lambda: randn(1, 20, 1, 10).expand(3, 20, 9, 10),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_input_layout_gives_eagers_strides(layout):
    x = LAYOUTS[layout]()
    check(lambda x, b: (x * b, x.softmax(1), x.amax((0, 2)), x.clone()), x, randn(20, 1, 1))


def test_views_share_memory_and_no_ops_do_not():
    def function(x):
        y = x + 1
        return x[1:], y, y.t(), x * 1, x.clone(), x + 1

    compiled, report = compile_with_report(function)
    x = randn(4, 5)
    storages = [t.untyped_storage().data_ptr() for t in (x, *compiled(x))]
    assert [storages.index(storage) for storage in storages] == [0, 0, 2, 2, 4, 5, 6]
    assert report.kernels


def test_outputs_can_be_resized():
    compiled, report = compile_with_report(lambda x, w: (x @ w).relu())
    assert compiled(randn(4, 4), randn(4, 4)).resize_(1000).fill_(1).sum() == 1000
    assert len(report.kernels) == 1


def test_a_returned_constant_is_fresh_on_every_call():
    def function(x):
        return torch.arange(6) * 3, torch.ones(2), torch.tensor([4.0, 5.0]), x + 1

    compiled, report = compile_with_report(function)
    for result in compiled(randn(2)):
        result.fill_(-1)
    assert_same(compiled, function, randn(2), **EXACT)
    assert report.kernels


def test_duplicate_indices_accumulate(machine):
    point_count = 5000 if machine.name == "cpu" else 250  # a chip declines a longer scatter

    def function(x, index, values):
        return x.index_add(0, index, values), x.t().scatter_add(1, index.expand(40, -1), values.t())

    index, values = torch.randint(7, (point_count,)), whole_numbers(point_count, 40)
    check(function, whole_numbers(7, 40), index, values, **EXACT)


def test_padding_is_not_fed_to_the_producer():
    check(lambda x: F.pad(x.exp() + 1, (2, 1, 1, 0)).flip(0).roll(3, 1)[:, ::2] * 2, randn(5, 21))


def test_random_draws_follow_eagers_stream():
    def function(x):
        torch.randn(3)
        return F.dropout(x.exp(), 0.3) + torch.rand(x.shape) * torch.rand(x.shape)

    check(function, randn(6, 30))


def test_scans_widen_as_eager_does():
    def function(flags, small):
        return flags.cumsum(0), small.cumsum(1), small.cumsum(1, dtype=torch.int8), small.cumprod(1)

    check(function, randn(50, 3) > 0, torch.randint(90, 127, (3, 50), dtype=torch.int8), **EXACT)


def test_gradients():
    def function(x, w, ids):
        h = F.layer_norm(F.gelu(x) + w[ids], (48,), w[0], w[1])
        return F.cross_entropy(h * h.sigmoid(), ids)

    args = randn(20, 48, requires_grad=True), randn(30, 48, requires_grad=True)
    ids = torch.randint(30, (20,))
    compiled, report = compile_with_report(function)
    ours, theirs = (torch.autograd.grad(f(*args, ids), args) for f in (compiled, function))
    torch.testing.assert_close(ours, theirs)
    assert_compiled(report)


def test_autocast_follows_each_call():
    def function(x, w):
        return (x @ w).relu() + x

    compiled, report = compile_with_report(function)
    for is_enabled in (False, True, False):
        with torch.autocast(torch.get_default_device().type, torch.bfloat16, enabled=is_enabled):
            assert_same(compiled, function, whole_numbers(16, 16), whole_numbers(16, 16), **EXACT)
    assert report.kernels


def test_a_changed_parameter_takes_effect():
    norm, x = torch.nn.LayerNorm(32).requires_grad_(False), randn(4, 32)
    compiled, report = compile_with_report(norm)
    compiled(x)
    norm.weight.mul_(3)
    torch.testing.assert_close(compiled(x), norm(x))
    assert len(report.kernels) == 1


def update_then_read(a, b):
    a.add_(1)
    return b * 2


@pytest.mark.parametrize("starts", [(50, 10, 50, 0), (10, 50, 20)], ids=["later", "first"])
def test_inputs_that_overlap_on_some_calls(starts):
    compiled, report = compile_with_report(update_then_read)
    for start in starts:
        ours, theirs = torch.arange(100.0), torch.arange(100.0)
        result = compiled(ours[:40], ours[start : start + 40])
        assert torch.equal(result, update_then_read(theirs[:40], theirs[start : start + 40]))
        assert torch.equal(ours, theirs)
    assert report.kernels if starts[0] == 50 else "overlaps" in report.fallbacks[0].reason


def test_a_scan_carries_its_total_along_a_long_row():
    check(lambda x: x.cumsum(1), whole_numbers(3, 70_001), kernels=1, **EXACT)
