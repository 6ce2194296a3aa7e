"""The backward graphs of single ops: their values, and the kernels that they become."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from mfusion_backend import fuse
from tests.support import assert_compiled, assert_same, compile_with_report


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def with_gradients(function):
    def run(*args):
        result = function(*args)
        tangent = torch.arange(result.numel()).cos().reshape(result.shape).to(result.dtype)
        wanted = [x for x in args if torch.is_tensor(x) and x.requires_grad]
        return result, torch.autograd.grad(result, wanted, tangent)

    return run


def check_backward(function, *args, kernels=None, may_call=False, dynamic=None, tolerance=1e-4):
    """Returns the kernels of the backward graph, of which there must be `kernels`."""
    compiled, report = compile_with_report(function, dynamic=dynamic)
    forward = []

    def counted(*args):
        result = compiled(*args)
        forward.append(len(report.kernels))
        return result

    runs = map(with_gradients, (counted, function))
    assert_same(*runs, *args, rtol=tolerance, atol=tolerance)
    assert_compiled(report)
    backward = report.kernels[0 if dynamic else forward[0] :]  # dynamic ones compile together
    assert may_call or not any("backward" in name for name in report.library_calls), report
    assert len(backward) == kernels if kernels is not None else backward, report
    return backward


CONVOLUTIONS = {
    "3x3": ((2, 5, 9, 11), (7, 5, 3, 3), {"padding": 1}),
    "1x1": ((2, 8, 5, 6), (12, 8, 1, 1), {}),
    "1x1 strided": ((2, 8, 7, 6), (12, 8, 1, 1), {"stride": 2}),
    "strided, with rows left over": ((2, 4, 10, 9), (6, 4, 3, 3), {"stride": 2, "padding": (0, 1)}),
    "dilated": ((1, 4, 12, 9), (6, 4, 3, 2), {"dilation": (2, 3), "padding": (5, 0)}),
    "dilated and strided": ((2, 3, 13, 9), (4, 3, 3, 2), {"dilation": 2, "stride": (3, 1)}),
    "patches": ((2, 3, 8, 8), (10, 3, 4, 4), {"stride": 4}),
    "grouped": ((2, 6, 7, 7), (8, 3, 3, 3), {"groups": 2, "padding": 1}),
    "depthwise": ((2, 16, 7, 8), (16, 1, 3, 3), {"groups": 16, "padding": 1}),
    "depthwise strided": ((2, 16, 9, 8), (16, 1, 3, 3), {"groups": 16, "stride": 2}),
    "depthwise 5x5": ((2, 4, 7, 8), (4, 1, 5, 5), {"groups": 4, "padding": 2}),
    "two filters a channel": ((2, 4, 7, 8), (8, 1, 3, 3), {"groups": 4, "stride": 2}),
    "1d": ((3, 4, 20), (5, 4, 5), {"padding": 2}),
    "3d": ((1, 3, 5, 6, 7), (4, 3, 2, 3, 3), {"stride": (1, 2, 1), "padding": 1}),
}


def convolution_case(name, dtype=torch.float32):
    x, weight, settings = CONVOLUTIONS[name]
    convolve = getattr(F, f"conv{len(x) - 2}d")
    operands = (leaf(*shape, dtype=dtype) for shape in (x, weight, weight[:1]))
    return lambda x, weight, bias: convolve(x, weight, bias, **settings), *operands


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution(name):
    check_backward(*convolution_case(name))


@pytest.mark.parametrize(
    "name",
    [
        "3x3",
        *(
            pytest.param(x, marks=pytest.mark.exhaustive)
            for x in ("patches", "depthwise strided", "strided, with rows left over")
        ),
    ],
)
def test_convolution_on_each_generator(name, machine):
    check_backward(*convolution_case(name))


@pytest.mark.parametrize("name", ["3x3", "strided, with rows left over"])
def test_convolution_of_any_image_size(name):
    shape, (filters, channels, *taps), settings = CONVOLUTIONS[name]
    layer = torch.nn.Conv2d(channels, filters, taps, **settings)
    check_backward(lambda x: layer(x), leaf(*shape), dynamic=True)


def test_convolution_with_channels_last():
    function, *images, bias = convolution_case("3x3")
    images = (x.detach().to(memory_format=torch.channels_last).requires_grad_() for x in images)
    check_backward(function, *images, bias)


ATTENTIONS = {
    "plain": (4, 20, lambda: {}),
    "causal": (4, 12, lambda: {"is_causal": True, "scale": 0.3}),
    "shared keys": (2, 20, lambda: {"enable_gqa": True}),
    "a row all masked": (4, 20, lambda: {"attn_mask": torch.ones(12, 20).tril(-1).bool()}),
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention(name):
    heads, keys, settings = ATTENTIONS[name]

    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, **settings())

    check_backward(attend, leaf(2, 4, 12, 16), *(leaf(2, heads, keys, 16) for _ in "kv"))


def test_attention_on_each_generator(machine):
    if machine.is_device:
        pytest.skip("a device's attention is its vendor's op")

    def attend(q, k, v):
        with fuse.by_register():
            return F.scaled_dot_product_attention(q, k, v, is_causal=True).sin()

    args = (leaf(1, 2, length, 16) for length in (40, 300, 300))
    check_backward(attend, *args, may_call=machine.name == "host_model")


def saved_bytes(function, *args):
    """What the compiled forward graph keeps for its backward, other than its inputs."""
    inputs, saved = {x.data_ptr() for x in args}, {}

    def note(x):
        saved[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        compile_with_report(function)[0](*args)
    return sum(size for address, size in saved.items() if address not in inputs)


NORMS = {
    "layer": lambda x, w, b: F.layer_norm(x, x.shape[-1:], w, b),
    "rms": lambda x, w, b: F.rms_norm(x, x.shape[-1:], w) + b,
    "batch": lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True).relu(),
    "group": lambda x, w, b: F.silu(F.group_norm(x, 4, w, b)),
    "softmax": lambda x, w, b: (x * w + b).softmax(-1),
}


@pytest.mark.parametrize("name", NORMS)
def test_a_norms_backward_is_fused(name):
    kernels = 2 if name == "group" else 1  # its parameters' sums run across the groups
    check_backward(NORMS[name], leaf(6, 24, 24), leaf(24), leaf(24), kernels=kernels)


@pytest.mark.parametrize("name", ["layer", "rms", "batch"])
def test_a_norm_saves_only_statistics_even_for_a_product(name):
    def normed_product(x, w, b, matrix):
        return F.gelu(NORMS[name](x, w, b)) @ matrix

    args = leaf(6, 24, 24), leaf(24), leaf(24), leaf(24, 8)
    check_backward(normed_product, *args)
    assert saved_bytes(normed_product, *args) <= 2 * 6 * 24 * 4


@pytest.mark.parametrize("settings", [{}, {"ignore_index": 3, "reduction": "none"}])
def test_cross_entropy_stores_no_softmax(settings):
    def loss(logits, labels):
        return F.cross_entropy(logits, labels, **settings)

    args = leaf(32, 100), torch.randint(8, (32,))
    check_backward(loss, *args, kernels=1)
    assert saved_bytes(loss, *args) <= 4


def test_dropout_draws_eagers_numbers_and_saves_only_its_mask():
    def dropped_product(x, matrix):
        return F.dropout(x.sin(), 0.3) @ matrix

    args = leaf(16, 40), leaf(40, 8)
    check_backward(dropped_product, *args)
    assert saved_bytes(dropped_product, *args) == 16 * 40


def test_no_other_draw_is_repeated():
    check_backward(
        lambda x: x * torch.bernoulli(x.detach().sigmoid()) * torch.rand_like(x), leaf(99)
    )


@pytest.mark.parametrize("padding", [None, 2])
def test_a_tied_table_gets_one_gradient(padding):
    def tied(table, tokens):
        return F.linear(F.embedding(tokens, table, padding).tanh(), table)

    kernels = check_backward(tied, leaf(50, 16), torch.randint(6, (4, 7)))
    assert not any("aten.embedding_dense_backward" in kernel.ops for kernel in kernels)


def test_a_regions_backward_is_one_kernel(machine):
    def gated(x, gate, weight):
        with fuse.by_register(name="gated"):
            return F.layer_norm(F.silu(gate) * x, (48,), weight).softmax(-1)

    (kernel,) = check_backward(gated, leaf(10, 48), leaf(10, 48), leaf(48), kernels=1)
    assert kernel.region == "gated"


def test_a_regions_products_join_its_backward():
    def layer(x, weight):
        with fuse.by_register():
            return (x @ weight).tanh()

    check_backward(layer, leaf(12, 16), leaf(16, 20), kernels=1)


def test_autocast():
    def mixed(x, weight, images, filters):
        with torch.autocast("cpu", torch.bfloat16):
            features = F.conv2d(images, filters, padding=1).relu().mean((2, 3))
            return F.layer_norm(F.gelu(F.linear(x, weight)) + features, (8,)).softmax(-1)

    args = leaf(4, 16), leaf(8, 16), leaf(4, 3, 6, 6), leaf(8, 3, 3, 3)
    check_backward(mixed, *args, may_call=True, tolerance=2e-2)  # where bf16 has matrix units


@pytest.mark.parametrize("rate", [0.0, 0.25])
def test_checkpointing_saves_nothing_inside(rate):
    def block(x, up, down):
        return F.dropout(F.gelu(F.layer_norm(x, (16,)) @ up), rate) @ down

    def checkpointed(*args):
        return checkpoint(block, *args, use_reentrant=False)

    args = leaf(64, 16), leaf(16, 256), leaf(256, 16)
    check_backward(checkpointed, *args, tolerance=1e-3)
    assert saved_bytes(checkpointed, *args) < 64 * 256 < saved_bytes(block, *args)


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(context, x, limit):
        context.save_for_backward(x, limit)
        return x.round() * limit

    @staticmethod
    def backward(context, grad):
        x, limit = context.saved_tensors
        return grad * (x.abs() < limit), (grad * 0.5).sum(0)


def test_a_custom_function_fuses_with_its_neighbours():
    check_backward(
        lambda x, limit: StraightThrough.apply(2 * x, limit).sin(), leaf(9, 20), leaf(20), kernels=1
    )


def test_a_graph_is_used_twice_and_its_gradients_accumulate():
    def layer(x, weight):
        return F.gelu(F.layer_norm(x @ weight, (12,))).log_softmax(-1)

    def twice_then_again(function):
        def run(x, weight):
            result = function(x, weight)
            result.sum().backward(retain_graph=True)
            result[0].square().sum().backward()
            function(x + 1, weight).mean().backward()
            return x.grad, weight.grad

        return run

    compiled, report = compile_with_report(layer)
    runs = map(twice_then_again, (compiled, layer))
    assert_same(*runs, leaf(5, 8), leaf(8, 12), rtol=1e-4, atol=1e-4)
    assert_compiled(report)


def test_nothing_is_recomputed_from_an_input_that_the_forward_updates():
    def scaled(x, state):
        result = F.gelu(x * (state + 1)) * state[:4].sin().sum() * state.clone()
        state.mul_(2)
        return result

    check_backward(scaled, leaf(3, 20), torch.randn(20))


def test_an_input_that_needs_a_gradient_is_updated():
    def doubling(x):
        result = F.gelu(x + 1) * x.clone().sin()
        x.mul_(2)
        return result

    def on_a_copy(function):
        return with_gradients(lambda x: function(x * 1))

    compiled, report = compile_with_report(doubling)
    assert_same(on_a_copy(compiled), on_a_copy(doubling), leaf(3, 20))
    assert_compiled(report)


def test_a_batch_norm_with_running_statistics_saves_no_result():
    def normed_product(x, weight, mean, variance, matrix):
        return F.batch_norm(x, mean, variance, weight, training=True).relu() @ matrix

    args = leaf(40, 24), leaf(24), torch.zeros(24), torch.ones(24), leaf(24, 8)
    check_backward(normed_product, *args)
    assert saved_bytes(normed_product, *args) == 2 * 24 * 4
