import pytest
import torch
import torch.nn.functional as F

from mfusion_backend import fuse
from tests.support import check, whole_numbers

randn = torch.randn
pytestmark = pytest.mark.usefixtures("machine")


def rms_by_pow(x, w):
    return w * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


def rms_by_division(x, w):
    return x / ((x * x).sum(-1, keepdim=True) / x.shape[-1] + 1e-6).sqrt() * w


def layer_norm_by_hand(x, w):
    return (
        (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True, correction=0) + 1e-5).sqrt() * w
    )


NORMS = [
    rms_by_pow,
    rms_by_division,
    layer_norm_by_hand,
    lambda x, w: F.rms_norm(x, w.shape, w),
    lambda x, w: F.layer_norm(x, w.shape, w, w),
    lambda x, w: F.normalize(x, dim=-1) * w,
]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("norm", NORMS)
def test_residual_add_and_norm_are_one_kernel_that_reads_each_row_once(norm, dynamic, machine):
    def block(x, residual, w):
        total = x + residual
        return total, norm(total, w)

    x = randn(4, 50, 256)
    report = check(block, x, torch.randn_like(x), randn(256), kernels=1, dynamic=dynamic)
    # Each of a chip's many cores reads the weight, which is not small beside so few rows.
    most = {"cpu": 4.05, "cuda": 5}.get(machine.name, 4.5)
    assert 4 * x.nbytes <= report.kernels[0].bytes_moved <= most * x.nbytes


def rope_by_halves(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * torch.cat([cos, cos], -1) + torch.cat([-second, first], -1) * torch.cat(
        [sin, sin], -1
    )


def rope_by_products(x, cos, sin):
    first, second = x[..., :32], x[..., 32:]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def rope_interleaved(x, cos, sin):
    even, odd = x[..., 0::2], x[..., 1::2]
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)


def rope_every_two(x, cos, sin):
    rotated = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    return x * cos.repeat_interleave(2, -1) + rotated * sin.repeat_interleave(2, -1)


def rope_by_assignment(x, cos, sin):
    out = torch.empty_like(x)
    out[..., 0::2] = x[..., 0::2] * cos - x[..., 1::2] * sin
    out[..., 1::2] = x[..., 1::2] * cos + x[..., 0::2] * sin
    return out


@pytest.mark.parametrize(
    "rope", [rope_by_halves, rope_by_products, rope_interleaved, rope_every_two, rope_by_assignment]
)
def test_rope_is_one_kernel_with_affine_indices(rope):
    def both(q, k, cos, sin):
        return rope(q, cos, sin), rope(k, cos, sin)

    q, k = randn(2, 8, 40, 64), randn(2, 2, 40, 64)
    (kernel,) = check(both, q, k, randn(40, 32), randn(40, 32), kernels=1).kernels
    assert "//" not in kernel.tile_program
    assert "< 0" not in kernel.tile_program


def test_rope_that_computes_its_own_table_is_one_kernel():
    def rope(x, positions, frequencies):
        angles = positions[:, None] * frequencies
        return rope_by_halves(x, angles.cos(), angles.sin())

    check(rope, randn(2, 16, 100, 64), torch.arange(100.0), torch.rand(32), kernels=1)


ONE_KERNEL = {
    "swiglu": (lambda g, u: F.silu(g) * u, (64, 300), (64, 300)),
    "swiglu of halves": (lambda x: F.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1], (64, 300)),
    "filled softmax": (
        lambda x, m: (x / 8).masked_fill(m > 1, -1e9).softmax(-1),
        (4, 50, 50),
        (50, 50),
    ),
    "added mask": (lambda x, m: (x * 0.125 + m).softmax(-1), (2, 4, 50, 50), (2, 1, 1, 50)),
    "causal softmax": (
        lambda x: torch.where(torch.ones(50, 50, dtype=torch.bool).tril(), x, -torch.inf).softmax(
            -1
        ),
        (4, 50, 50),
    ),
    "softmax by hand": (
        lambda x: (e := (x - x.amax(-1, keepdim=True)).exp()) / e.sum(-1, keepdim=True),
        (300, 200),
    ),
    "softmax of columns": (lambda x: x.softmax(1), (8, 60, 200)),
    "outer sum": (lambda a, b: (a[:, None] + b).tanh(), (100,), (70,)),
    "transposes": (lambda a, b: (a.t() + b).t().contiguous(), (100, 70), (70, 100)),
    "cat and pad": (
        lambda a, b: F.pad(torch.cat([a.exp(), b], 1), (1, 2))[:, 2:] * 2,
        (9, 40),
        (9, 7),
    ),
    "scan": (lambda x: (x * 2).cumsum(1) + x, (30, 100)),
    "normalised scan": (lambda x: (c := x.exp().cumsum(1)) / c[:, -1:], (30, 100)),
    "siblings": (lambda x: (x.sum(1), x.amax(1), x.sin()), (200, 300)),
    "different shapes": (lambda x: (x.sin(), x[50:].cos(), x.mean()), (200, 30)),
    "reduction of a reduction": (lambda x: x.logsumexp(1).mean(), (64, 100)),
    "group norm": (lambda x: F.silu(F.group_norm(x, 4)), (2, 16, 9, 9)),
    "pool": (lambda x: F.max_pool2d(x.relu(), 3, 2, 1) * 2, (2, 8, 30, 30)),
    "split heads": (lambda x: (x + 1).view(2, 20, 4, 16).transpose(1, 2).contiguous(), (40, 64)),
}


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_is_one_kernel(name):
    function, *shapes = ONE_KERNEL[name]
    check(function, *map(randn, shapes), kernels=1, rtol=1e-4, atol=1e-4)


def test_embeddings_and_their_norm_are_one_kernel():
    def embed(ids, words, positions):
        return F.layer_norm(F.embedding(ids, words) + positions[: ids.shape[1]], (96,))

    check(embed, torch.randint(500, (3, 40)), randn(500, 96), randn(64, 96), kernels=1)


def test_cross_entropy_stores_no_softmax():
    logits = randn(64, 2000)
    report = check(F.cross_entropy, logits, torch.randint(2000, (64,)))
    assert sum(kernel.bytes_moved for kernel in report.kernels) < 1.05 * logits.nbytes


def test_groups_joined_through_a_library_call_stay_apart():
    def function(x, w):
        h = x.sin()
        return torch.addbmm(w, h[None], w[None]).cos() + h

    report = check(function, randn(32, 32), randn(32, 32), kernels=2, rtol=1e-4, atol=1e-4)
    assert report.library_calls == ["aten.addbmm"]


def test_a_cheap_producer_is_recomputed_rather_than_stored():
    def function(x, w):
        scaled = x * 2
        return torch.addbmm(w, scaled.relu()[None], w[None]) + scaled

    x = whole_numbers(64, 64)
    report = check(function, x, whole_numbers(64, 64), kernels=2)
    assert all("aten.mul" in kernel.ops for kernel in report.kernels)
    assert sum(kernel.bytes_moved for kernel in report.kernels) == 5 * x.nbytes


def test_a_costly_producer_is_stored_rather_than_recomputed():
    def function(x, w):
        wave = x.sin().exp()
        return (wave.relu() @ w) + wave

    report = check(function, randn(64, 64), randn(64, 64), kernels=2, rtol=1e-4, atol=1e-4)
    assert sum("aten.sin" in kernel.ops for kernel in report.kernels) == 1


def test_nothing_fuses_across_a_barrier():
    def function(x):
        return fuse.barrier(x.sin()).cos() + x

    report = check(function, randn(100), kernels=2)
    assert [kernel.ops for kernel in report.kernels] == [["aten.sin"], ["aten.cos", "aten.add"]]


def test_random_draws_keep_their_order_when_groups_move():
    def function(x):
        early = x.sigmoid()
        first = torch.bernoulli(early)
        second = torch.rand(x.shape)
        return first, early + second

    check(function, randn(500))


def test_a_long_chain_is_cut_into_kernels_of_bounded_size():
    def chain(x):
        for step in range(400):
            x = (x + step).clamp(-9, 9)
        return x

    report = check(chain, whole_numbers(100))
    assert 1 < len(report.kernels) < 10


def test_repeated_shifts_do_not_multiply_the_code():
    def diffuse(x):
        for _ in range(12):
            x = (x + x.roll(1, 0) - x.roll(-1, 1)).clamp(-9, 9)
        return x

    report = check(diffuse, whole_numbers(40, 40))
    assert max(kernel.tile_program.count("\n") for kernel in report.kernels) < 1500


def test_a_long_chain_of_reductions_is_joined_from_shorter_ones():
    def function(x):
        for step in range(20):
            x = x + step - x.amax(-1, keepdim=True)
        return x

    check(function, torch.randn(8, 40), kernels=3)  # at most 8 reductions on a path
