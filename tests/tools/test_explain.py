import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

from mfusion_backend import OptionError, explain, fuse
from mfusion_backend.runtime.triton.errors import has_triton
from tests.plugins.examples import axpy
from tests.support import compile_with_report

randn = torch.randn


def mixed(x, w, *, scale=1.0):
    with fuse.by_register(name="gate"):
        h = F.silu(x) * scale
    return torch.addbmm(h, h[None], w[None]).sort().values + 1


def test_the_report_has_kernels_calls_and_fallbacks():
    report = explain(mixed, randn(8, 32), randn(32, 32), scale=2.0)
    gate, last = report.kernels
    assert (gate.ops, gate.region, gate.bytes_moved) == (["aten.silu", "aten.mul"], "gate", 2048)
    assert f"@{gate.name}" in gate.source
    assert last.region is None
    assert report.library_calls == ["aten.addbmm"]
    (fallback,) = report.fallbacks
    assert fallback.location.endswith(f"test_explain.py:{mixed.__code__.co_firstlineno + 3}")
    assert_expected_inline(
        str(report).replace(fallback.location, "HERE"),
        """\
Kernel launches: 2, moving 4.0 KiB
    1 x fused_silu_mul  2.0 KiB  elementwise  region 'gate': silu, mul
    1 x fused_add       2.0 KiB  elementwise  add
Library calls: 1
    1 x aten.addbmm
Fallbacks: 1
    1 x aten.sort at HERE: it has no lowering
Neighbours that did not fuse: 3
    1 x fused_silu_mul -> aten.addbmm
          aten.addbmm is a call to PyTorch's library, as it has no lowering
    1 x aten.addbmm -> aten.sort
    1 x aten.sort -> fused_add
          aten.sort runs in PyTorch, as it has no lowering
Against eager: 4 launches for 5, and 15.0 KiB of tensors for 17.0 KiB""",
    )


def test_meta_tensors_compile_without_running():
    def attend(q, norm):
        mask = torch.ones(q.shape[-1], device=q.device)
        return F.scaled_dot_product_attention(norm(q), q, q) * mask

    with torch.device("meta"):
        q, norm = randn(1 << 12, 64, 1 << 12, 64), torch.nn.LayerNorm(64)
    report = explain(attend, q, norm, options={"kernel_generator": "cpu"})
    assert "aten._scaled_dot_product_flash_attention_for_cpu" in report.kernels[-1].ops
    assert report.kernels[0].bytes_moved >= 2 * q.nbytes
    assert not report.fallbacks and not report.library_calls


def test_meta_tensors_need_a_named_generator():
    with pytest.raises(OptionError, match="name a kernel_generator"):
        explain(torch.sin, randn(3, device="meta"))


def test_every_graph_around_a_break_is_reported():
    def broken(x):
        y = x.sin()
        return y.cos() if y.sum().item() < 1e9 else y

    ops = [op for kernel in explain(broken, randn(9)).kernels for op in kernel.ops]
    assert ops == ["aten.sin", "aten.sum", "aten.cos"]


def test_explain_leaves_the_cache_and_later_compiles_alone(monkeypatch, tmp_path):
    monkeypatch.setenv("MFUSION_CACHE_DIR", str(tmp_path))

    def function(x):
        return x.exp()

    for size in range(2, 14):
        assert explain(function, randn(size)).kernels[0].bytes_moved == 8 * size
    assert not list(tmp_path.iterdir())
    compiled, report = compile_with_report(function)
    compiled(randn(5))
    assert len(report.kernels) == 1


def test_a_graph_break_is_reported_with_its_line():
    def broken(x):
        y = x.sin()
        torch._dynamo.graph_break()
        return y.cos()

    report = explain(broken, randn(9))
    (cut,) = report.graph_breaks
    assert cut.location == f"{__file__}:{broken.__code__.co_firstlineno + 2}"
    assert [step.graph for step in report.steps] == [0, 1]


def test_savings_count_what_eager_reads_and_writes():
    x = randn(64, 32, requires_grad=True)
    report = explain(lambda x, b: (x.t() + b).sin().cos(), x, randn(64))
    assert (report.eager_launches, report.eager_bytes) == (3, 6 * x.nbytes + 256)
    assert (report.launches, report.least_bytes) == (1, 2 * x.nbytes + 256)
    assert report.backward.eager_launches == 5  # sin, neg, mul, cos and mul; none is recomputed


@pytest.mark.parametrize("options", [{}, {"time_kernels": True}, {"check_accuracy": True}])
def test_the_backward_graph_is_covered_and_leaves_no_trace(options):
    leaf, weight, hooked = randn(8, 16, requires_grad=True), randn(16, requires_grad=True), []
    weight.grad = torch.ones(16)
    weight.register_hook(hooked.append)
    x = leaf.exp()
    state = torch.get_rng_state()
    report = explain(lambda x: (x * weight).tanh(), x, options=options)
    assert [kernel.ops for kernel in report.kernels] == [["aten.mul", "aten.tanh"]]
    assert any("aten.tanh_backward" in kernel.ops for kernel in report.backward.kernels)
    for kernel in (*report.kernels, *report.backward.kernels):
        assert kernel.seconds > 0 if "time_kernels" in options else kernel.seconds is None
    assert leaf.grad is None and weight.grad.eq(1).all() and not hooked
    assert torch.equal(state, torch.get_rng_state())
    x.sum().backward()  # the caller's own graph is intact
    assert "Backward:\n  Kernel launches:" in str(report)
    with torch.no_grad():
        assert explain(torch.tanh, leaf).backward is None


@pytest.mark.parametrize("options", [{}, {"time_kernels": True}])
def test_a_backward_that_the_function_runs_is_among_its_kernels(options):
    x = randn(9, requires_grad=True)
    report = explain(lambda: x.sin().sum().backward(), options=options)
    assert [kernel.name for kernel in report.kernels[1:]] == ["fused_cos_mul"]
    assert report.kernels[1:] == report.backward.kernels
    torch.testing.assert_close(x.grad, x.cos())


def test_timing_repeats_no_update(machine):
    def step(count, x, *, time_kernels):
        count.add_(time_kernels)
        return x.exp()

    count = torch.zeros(8)
    options = machine.options | {"time_kernels": True}
    report = explain(step, count, randn(5), time_kernels=2, options=options)
    assert count.eq(2).all()
    assert report.seconds == sum(kernel.seconds for kernel in report.kernels) > 0


def test_mistaken_options_say_what_to_do():
    with pytest.raises(OptionError, match="time_kernels"):
        explain(torch.sin, randn(3), options={"time": True})
    options = {"kernel_generator": "cpu", "time_kernels": True}
    with pytest.raises(OptionError, match="give real tensors"):
        explain(torch.sin, randn(3, device="meta"), options=options)


def test_a_plugins_kernel_is_a_kernel_of_the_report():
    options = {"kernel_generator": "ascendc", "plugins": axpy, "time_kernels": True}
    report = explain(lambda x, y: (y + x * 0.5).sin(), randn(9), randn(9), options=options)
    own, generated = report.kernels
    assert (own.kind, own.ops, generated.ops) == ("plugin", ["aten.mul", "aten.add"], ["aten.sin"])
    assert own.seconds > 0 and own.source and not report.library_calls
    assert [x.cause for x in report.unfused] == ["plugin"]
    assert (report.launches, report.eager_launches) == (2, 3)
    applied = str(next(x for x in report.plugins if x.kind == "kernel" and x.applied))
    assert applied in str(report) and "applied to" in report._repr_html_()


def test_the_backward_of_an_update_in_place_is_timed():
    leaf = randn(9, requires_grad=True)
    x = leaf * 2
    report = explain(lambda x: x.sin_().exp(), x, options={"time_kernels": True})
    assert report.backward.seconds > 0 and leaf.grad is None
    x.sum().backward()
    torch.testing.assert_close((x, leaf.grad), ((leaf * 2).sin(), 2 * (leaf * 2).cos()))


def test_ops_that_pytorch_runs_save_nothing():
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        report = explain(lambda x: x.nonzero().sort().values, randn(9))
    assert report.launches == report.eager_launches == 2


def test_a_break_before_any_op_is_reported():
    lstm = torch.nn.LSTM(4, 4)

    def encode(x):
        return lstm(x)[0].relu()

    (cut,) = explain(encode, randn(3, 2, 4)).graph_breaks
    assert cut.location == f"{__file__}:{encode.__code__.co_firstlineno + 1}"
    assert explain(lstm, randn(3, 2, 4)).graph_breaks


def test_a_function_that_dynamo_skips_is_reported():
    def log_steps(x):
        for _ in range(2):
            x = x.sin()
            print(end="")
        return x

    report = explain(log_steps, randn(4))
    assert not report.kernels and len(report.graph_breaks) == 1
    assert [fallback.op for fallback in report.fallbacks] == ["the function log_steps"]


@pytest.mark.parametrize("generator", ["triton", "ascendc"])
def test_all_previews_show_one_plan(generator):
    def update_cache(cache, positions, x, weight):
        return cache.index_copy_(0, positions, x * 2), (x @ weight).relu()

    if generator == "triton" and not has_triton("npu"):
        pytest.skip("needs triton-ascend")
    plans = []
    for device, soc in (("meta", None), ("meta", "Ascend910B4"), ("cpu", None)):
        with torch.device(device):
            inputs = randn(320, 512), torch.arange(300), randn(300, 512), randn(512, 512)
        report = explain(update_cache, *inputs, options={"kernel_generator": generator, "soc": soc})
        fallbacks = [fallback.op for fallback in report.fallbacks]
        plans.append(([x.name for x in report.kernels], report.library_calls, fallbacks))
    assert plans[0][1:] == (["aten.mm"], ["aten.index_copy"]) and plans == [plans[0]] * 3
