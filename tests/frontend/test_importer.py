import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from mfusion_backend.frontend.capture import capture
from mfusion_backend.ir.graph import ObjectType, SizeType


def shares_memory(a, b):
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


def test_capture_reports_mutated_inputs():
    captured = []

    def backend(module, inputs):
        captured.append(capture(module, inputs, lambda aten, _: lambda args: aten(*args)))
        return captured[0].function

    torch.compile(lambda x, y: x.add_(y) * 2, backend=backend)(torch.ones(2), torch.ones(2))
    assert [info.mutates_data for info in captured[0].metadata.input_info] == [True, False]


def test_origins_name_the_op_and_the_users_line(reference):
    layer = torch.nn.LayerNorm(4).requires_grad_(False)

    def function(x):
        return layer(x).sinc()

    reference.check(function, torch.randn(3, 4))
    origins = {op.origin for op in reference.graphs[0].ops}
    assert {origin.aten for origin in origins} == {"aten.native_layer_norm", "aten.sinc"}
    assert {origin.location.code for origin in origins} == {"return layer(x).sinc()"}


def test_views_of_a_value_share_one_materialize(reference):
    def function(x, w):
        y = x.exp()
        return torch.addbmm(w, y[None], y[None]), y.t()[2:], y.split(2)[1], y

    _, *views, base = reference.check(function, torch.randn(4, 4), torch.randn(4))
    assert all(shares_memory(view, base) for view in views)
    assert len(reference.ops("materialize")) == 1
    assert [op.attrs["reason"] for op in reference.ops("call")] == [None]


def test_no_ops_and_constants_give_fresh_tensors(reference):
    def function(x):
        return x.clone(), x * 1, torch.cat([x]), x.to(copy=True), torch.tensor([1.0, 2.0])[1:]

    x, compiled = torch.randn(4), reference.compile(function)
    results = [x, *compiled(x), *compiled(x)]
    assert len({y.untyped_storage().data_ptr() for y in results}) == len(results)


def test_a_view_as_another_dtype_shares_memory(reference):
    def function(x):
        y = x + 1
        return y, y.view(torch.int32)[1:], y.view(torch.int16)

    base, *views = reference.check(function, torch.randn(4))
    assert all(shares_memory(view, base) for view in views)


def test_updates_come_after_every_read(reference):
    def function(x, y, z):
        old = x.clone()
        x.copy_(y)
        y.copy_(old)
        z[1:] += z[:-1].clone()
        return old * 2, z[0]

    reference.check(function, torch.randn(4), torch.randn(4), torch.randn(3, 5).t())
    assert [op.name for op in reference.graphs[0].ops[-3:]] == ["update"] * 3
    assert all(op.operands[0].strides == op.operands[1].strides for op in reference.ops("update"))


def test_an_update_may_convert_and_broadcast(reference):
    reference.check(lambda x, y: x.copy_(y) + 1, torch.randn(3, 4), torch.arange(4))
    assert not reference.fallbacks


def test_batch_norm_updates_its_buffers_in_training(reference):
    layers = [torch.nn.BatchNorm2d(3) for _ in range(2)]
    x = torch.randn(4, 3, 5, 5)
    reference.compile(layers[0])(x).square().sum().backward()
    layers[1](x).square().sum().backward()
    torch.testing.assert_close(layers[0].state_dict(), layers[1].state_dict())
    torch.testing.assert_close(layers[0].weight.grad, layers[1].weight.grad)
    assert not reference.fallbacks


@pytest.mark.parametrize(
    ("function", "op", "reason"),
    [
        (lambda x: x.exp().sort()[0] + 1, "aten.sort", "no lowering"),
        (lambda x: torch.fft.fft(x).abs() + 1, "aten.abs", "complex64"),
        (lambda x: x.to(torch.float8_e4m3fn).float() + 1, "aten._to_copy", "float8"),
        (lambda x: (x.to("meta").sin().shape, x.to("meta").sin().dim(), x + 1), None, None),
        (lambda x: x[x > 0].sin().sum() + 1, "aten.sin", "size is known only as it runs"),
    ],
)
def test_fallbacks_give_a_reason(reference, function, op, reason):
    reference.check(function, torch.randn(8))
    assert reason in reference.fallbacks[op] if op else not reference.fallbacks
    assert reference.ops("add")


def test_tensors_on_another_device_are_objects(reference):
    reference.compile(lambda x: x.sin())(torch.empty(3, device="meta"))
    assert reference.graphs[0].inputs[0].type == ObjectType()
    assert reference.fallbacks == {"aten.sin": "it takes a tensor on meta"}


def test_an_object_input_can_be_mutated(reference):
    reference.check(lambda z, x: z.mul_(2).real + x, torch.randn(3) * 1j + 1, torch.randn(3))


def test_numbers_read_from_data_keep_their_asserts(reference):
    def function(x, count):
        n = count.item()
        torch._check(n >= 1)
        torch._check(n <= 4)
        return x[:n].sum() + x * x[0].item()

    reference.check(function, torch.randn(6), torch.tensor(3))
    with pytest.raises(RuntimeError):
        reference.compile(function)(torch.randn(6), torch.tensor(5))


@torch.library.custom_op("mfusion_frontend_tests::double_", mutates_args=["x"])
def double_(x: torch.Tensor) -> None:
    x.mul_(2)


def test_a_mutable_custom_op(reference):
    def function(x):
        y = x + 1
        double_(y)
        double_(x)
        return y + x

    reference.check(function, torch.randn(4))


def test_cond(reference):
    def function(x):
        return torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), (x * 2,)) + 1

    for sign in (1, -1):
        reference.check(function, torch.rand(4) * sign)
    assert reference.fallbacks == {"cond": "it is a higher-order op"}


def test_a_print_runs(reference, capfd):
    def function(x):
        torch.ops.aten._print("effect")
        return x + 1

    reference.compile(function)(torch.ones(2))
    assert capfd.readouterr().out == "effect\n"


def test_checkpointing_replays_a_draw(reference):
    def function(x):
        return checkpoint(lambda y: F.dropout(y.sin(), 0.5) * y, x, use_reentrant=False)

    gradients = []
    for run in (function, reference.compile(function)):
        torch.manual_seed(0)
        x = torch.randn(20, requires_grad=True)
        gradients.append(torch.autograd.grad(run(x).sum(), x))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("p", [0.1, 0.35, 1.0])
def test_dropout_is_eagers_bit_for_bit(reference, dtype, p):
    def function(x):
        return F.dropout(x + 1, p), F.dropout(x.permute(2, 0, 1), p), F.dropout1d(x, p)

    outcomes = []
    for run in (function, reference.compile(function)):
        torch.manual_seed(0)
        x = torch.randn(3, 5, 8, dtype=dtype, requires_grad=True)
        results = run(x)
        outcomes.append((results, torch.autograd.grad(results[0], x, x), torch.get_rng_state()))
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)
    assert not reference.fallbacks


def test_draws_do_not_store_their_operand(reference):
    def function(x):
        y = x.t().exp()
        torch.rand(3)
        return y + torch.rand_like(y) + torch.randn_like(y) + torch.empty_like(y).uniform_(2, 3)

    reference.check(function, torch.randn(5, 7))
    assert len(reference.ops("materialize")) == 1
    assert sum(bool(op.attrs.get("effects")) for op in reference.ops("call")) == 4


def test_attention_that_is_left_to_the_library_is_one_pure_call(reference, monkeypatch):
    monkeypatch.setattr("mfusion_backend.frontend.importer.find_lowering", lambda target: None)

    def function(q):
        return F.scaled_dot_product_attention(q, q, q, scale=1 / math.sqrt(q.shape[-2]))

    reference.check(function, torch.randn(2, 3, 5, 8), dynamic=True)
    (call,) = (op for op in reference.ops("call") if "attention" in str(op.attrs["target"]))
    assert not call.attrs["effects"] and not call.is_fallback


def test_one_graph_serves_every_size(reference):
    def function(x, n):
        rows, columns = x.shape
        half = x[:, : columns // 2].roll(1, 1) / math.sqrt(columns)
        return F.pad(half, (1, rows % 3 + 1)).softmax(-1), x.flatten() * n, rows + n

    compiled = reference.compile(function, dynamic=True)
    for shape, n in (((5, 8), 3), ((7, 13), -4), ((6, 40), 9)):
        x = torch.randn(shape)
        torch.testing.assert_close(compiled(x, n), function(x, n))
    (graph,) = reference.graphs
    assert sorted(graph.hints.values()) == [3, 5, 8]
    assert sum(isinstance(x.type, SizeType) for x in graph.inputs) == 3
    assert not reference.ops("call")


def test_a_size_that_a_guard_pins_to_one_broadcasts(reference):
    def function(x, y):
        return x[: x.shape[0] // 3] + y

    reference.check(function, torch.randn(5), torch.randn(7), dynamic=True)


def test_a_fractional_scale_keeps_sizes_symbolic(reference):
    compiled = reference.compile(lambda x: F.interpolate(x, scale_factor=1.5) + 1, dynamic=True)
    for length in (6, 9):
        x = torch.randn(2, 3, length)
        torch.testing.assert_close(compiled(x), F.interpolate(x, scale_factor=1.5) + 1)
    assert not reference.ops("call")


def test_a_backward_may_retain_its_graph_on_a_later_call(reference):
    compiled = reference.compile(lambda x: (x @ x).sin())
    for retain in (False, True):
        compiled(torch.randn(3, 3, requires_grad=True)).sum().backward(retain_graph=retain)


def test_composite_ops_fuse_in_inference_mode(reference):
    def function(x):
        y = F.batch_norm(F.layer_norm(x, (4,)), x[0, :, 0, 0], x[0, :, 0, 1].abs())
        y = F.interpolate(F.max_pool2d(y, 2), scale_factor=2, mode="bilinear")
        return F.dropout(F.adaptive_avg_pool2d(y, 2), 0.5).softmax(-1)

    with torch.inference_mode():
        reference.check(function, torch.randn(2, 3, 4, 4))
    assert not reference.fallbacks


def test_sizes_that_are_equal_by_a_guard(reference):
    def function(x, y):
        return x.flatten() + y[1:], torch.cat([x.view(1, -1), y[None, 1:]])

    reference.check(function, torch.randn(3, 4), torch.randn(13), dynamic=True)
    assert not reference.ops("call")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_float_arguments_fuse_and_round_as_in_eager(reference, dtype):
    def function(x, eps):
        return x + eps, x * eps, x / eps, x - eps * 2

    x, compiled = torch.randn(50, dtype=dtype), reference.compile(function, dynamic=True)
    for eps in (0.1, 0.37):
        torch.testing.assert_close(compiled(x, eps), function(x, eps), rtol=0, atol=0)
    assert len(reference.graphs) == 1 and not reference.ops("call")
