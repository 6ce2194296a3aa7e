"""A second compile of a graph loads its program, and nothing else ever does."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from mfusion_backend import FusionWarning, backend, fuse
from mfusion_backend.runtime import jit
from tests.support import assert_same, twin


@pytest.fixture
def work(monkeypatch, tmp_path):
    """Lists the stages that ran."""
    monkeypatch.setenv("MFUSION_CACHE_DIR", str(tmp_path / "cache"))
    done = []

    def note(name):
        original = getattr(backend.Compiler, name)
        noting = lambda *args, **kwargs: done.append(name) or original(*args, **kwargs)  # noqa: E731
        monkeypatch.setattr(backend.Compiler, name, noting)

    note("capture")
    note("compile_graph")
    return done


def stages(work, function, *args, **settings):
    torch.compiler.reset()
    work.clear()
    compiled = torch.compile(function, backend="mfusion", **settings)
    assert_same(compiled, function, *args)
    done = list(work)
    with torch.profiler.profile() as profile:  # a report would turn the cache off
        compiled(*map(twin, args))
    assert any(event.name.startswith("fused_") for event in profile.events())
    return done


COLD = ["capture", "compile_graph"]


def block(x, w):
    with fuse.by_register():
        y = (x * torch.tensor([1.0, 2, 3, 4])).sin()
    return F.layer_norm(y @ w, (4,)).sort()[0]


def test_plain_inference_skips_all_tracing(work):
    for expected in (COLD, []):
        assert stages(work, block, torch.randn(8, 4), torch.randn(4, 4)) == expected


def test_dynamic_sizes_skip_the_compiler_and_keep_their_guards(work):
    def tail(x):
        return x[:6].exp() + 1

    assert stages(work, tail, torch.randn(9, 4), dynamic=True) == COLD
    assert stages(work, tail, torch.randn(9, 4), dynamic=True) == ["capture"]
    compiled = torch.compile(tail, backend="mfusion", dynamic=True)
    for rows in (20, 3):
        assert_same(compiled, tail, torch.randn(rows, 4))


def test_training_loads_both_graphs(work):
    x, w = torch.randn(8, 4), torch.randn(4, 4, requires_grad=True)
    for expected in ([*COLD, "compile_graph"], ["capture"]):
        torch.compiler.reset()
        work.clear()
        losses = [f(x, w).square().sum() for f in (torch.compile(block, backend="mfusion"), block)]
        torch.testing.assert_close(*(torch.autograd.grad(loss, w) for loss in losses))
        assert work == expected


def test_an_update_of_an_input_keeps_its_wrapper(work):
    def bump(x, y):
        return x.add_(y).sin()

    for expected in (COLD, ["capture"]):
        assert stages(work, bump, torch.randn(5), torch.randn(5)) == expected


def test_whatever_changes_a_graph_is_a_miss(work):
    def scaled(by, table=(1.0, 2.0)):
        return lambda x: (x * by).relu() + torch.tensor(table)

    x = torch.randn(2, 2)
    for function, argument, settings in [
        (scaled(2), x, {}),
        (scaled(2.0), x, {}),
        (scaled(0.0), x, {}),
        (scaled(-0.0), x, {}),
        (scaled(2, (1.0, 3.0)), x, {}),
        (scaled(2), x.t(), {}),
        (scaled(2), x.double(), {}),
        (scaled(2), x, {"options": {"precision": "fast"}}),
    ]:
        assert stages(work, function, argument, **settings) == COLD


def test_the_choice_of_attention_is_a_miss(work):
    def attend(q):
        return F.scaled_dot_product_attention(q, q, q)

    assert stages(work, attend, torch.randn(1, 2, 8, 4)) == COLD
    with sdpa_kernel(SDPBackend.MATH):
        assert stages(work, attend, torch.randn(1, 2, 8, 4)) == COLD


def test_a_patch_inside_an_opaque_function_is_a_miss(work, monkeypatch):
    attention = torch.nn.MultiheadAttention(16, 2).requires_grad_(False)
    original, x = F.scaled_dot_product_attention, torch.randn(8, 16)

    def attend(x):
        return attention(x, x, x, need_weights=False)[0]

    assert [stages(work, attend, x) for _ in range(2)] == [COLD, []]
    monkeypatch.setattr(F, original.__name__, lambda *a, **k: original(*a, **k, scale=2.0))
    assert [stages(work, attend, x) for _ in range(2)] == [COLD, []]


def test_a_patch_that_changes_only_a_constant_is_a_miss(work, monkeypatch):
    softmax = torch.Tensor.softmax
    for offsets in ([1.0, 2.0], [2.0, 1.0]):

        def add_offsets(x, *args, offsets=offsets, **kwargs):
            return softmax(x + torch.tensor(offsets), *args, **kwargs)

        monkeypatch.setattr(torch.Tensor, "softmax", add_offsets)
        assert stages(work, lambda x: F.softmin(x, -1), torch.randn(3, 2)) == COLD


def test_a_flag_that_only_pytorchs_operators_read_is_a_miss(work, request):
    def attend(q):
        return F.scaled_dot_product_attention(q, q, q[..., :8])

    allow_half_sums = torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp
    request.addfinalizer(lambda: allow_half_sums(False))
    for is_allowed in (True, False):
        allow_half_sums(is_allowed)
        assert stages(work, attend, torch.ones(2, 8, 16).half()) == COLD


def test_flushing_denormals_is_a_miss(work, request):
    request.addfinalizer(lambda: torch.set_flush_denormal(False))
    for flushes in (True, False):
        torch.set_flush_denormal(flushes)
        assert stages(work, lambda x: x.clamp(min=1e-40).log(), torch.zeros(4)) == COLD


def test_a_function_whose_body_dynamo_does_not_see_is_traced_again(work):
    factor = [2.0]

    @torch.compiler.allow_in_graph
    def hidden(x):
        return x * factor[0]

    for factor[0] in (2.0, 3.0):
        assert stages(work, lambda x: hidden(x).sin(), torch.randn(4)) == COLD


def test_a_split_region_warns_every_time(work):
    def ordered(x):
        with fuse.by_register():
            return x.sin().sort()[0].cos()

    for _ in range(2):
        with pytest.warns(FusionWarning):
            assert stages(work, ordered, torch.randn(8)) == COLD


def test_a_hit_gives_back_the_pages_of_llvm(work, monkeypatch):
    args = torch.randn(8, 4), torch.randn(4, 4)
    stages(work, block, *args)
    monkeypatch.setattr(jit, "release_compiler", lambda: work.append("release"))
    assert stages(work, block, *args) == ["release"]


def test_a_damaged_entry_is_a_miss(work, tmp_path):
    args = torch.randn(8, 4), torch.randn(4, 4)
    stages(work, block, *args)
    for path in (tmp_path / "cache").glob("*/*"):
        path.write_bytes(path.read_bytes()[:-9])
    assert stages(work, block, *args) == COLD
