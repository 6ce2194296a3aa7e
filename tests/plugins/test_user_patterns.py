"""Replacements differ from their patterns on purpose, so that values show which one ran."""

import pytest
import torch
import torch.nn.functional as F

from mfusion_backend import fuse, plugins
from mfusion_backend.errors import PluginError
from tests.plugins.compiling import compiled


def marked(function, **settings):
    """A pattern whose replacement adds 100 to each result."""
    pattern = plugins.pattern(function, **settings)

    @pattern.replacement
    def shifted(*args):
        result = function(*args)
        return tuple(x + 100 for x in result) if isinstance(result, tuple) else result + 100

    return pattern


def swish(x):
    return x * torch.sigmoid(x)


def rms(x, weight, eps: float):
    y = x.float()
    return weight * (y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


def dense(x, weight, bias):
    return F.linear(x, weight, bias).relu()


def test_it_matches_any_rank_order_of_factors_and_strides():
    def function(x, y):
        return torch.sigmoid(x) * x, swish(y.t()), torch.sigmoid(x) * (x + 0)

    fast, outcomes = compiled(function, marked(swish))
    x, y = torch.randn(2, 3, 4), torch.randn(5, 6)
    first, second, third = function(x, y)
    torch.testing.assert_close(fast(x, y), (first + 100, second + 100, third), check_stride=True)
    assert [x.applied for x in outcomes] == [True, True]


@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.float32, True), (torch.bfloat16, False)])
def test_a_float_parameter_takes_any_value(dtype, dynamic):
    fast, _ = compiled(lambda x, w, eps: rms(x, w, eps), marked(rms), dynamic=dynamic)
    x, weight = torch.randn(2, 3, 16, dtype=dtype), torch.randn(16, dtype=dtype)
    torch.testing.assert_close(fast(x, weight, 0.5), rms(x, weight, 0.5) + 100)


@pytest.mark.parametrize("shape", [(4, 8), (2, 3, 8)])
def test_products_match_however_they_are_spelt(shape):
    fast, _ = compiled(dense, marked(dense), dynamic=True)
    inputs = torch.randn(shape), torch.randn(5, 8), torch.randn(5)
    torch.testing.assert_close(fast(*inputs), dense(*inputs) + 100)


def test_constants_axes_and_sizes_must_be_equal():
    def function(x):
        return x.sum(1) / x.shape[1], x.sum(0) / x.shape[1], (x + 1).sum(1) / 4

    fast, _ = compiled(function, marked(lambda x: x.sum(-1) / x.shape[-1]), dynamic=True)
    for x in (torch.randn(3, 4), torch.randn(3, 5)):
        first, *others = function(x)
        torch.testing.assert_close(fast(x), (first + 100, *others))


def test_an_inner_value_that_is_used_elsewhere_prevents_it():
    def function(x):
        gate = torch.sigmoid(x)
        return x * gate, gate + 1

    fast, outcomes = compiled(function, marked(swish))
    torch.testing.assert_close(fast(x := torch.randn(9)), function(x))
    assert outcomes[0].reason == "the inner result of aten.sigmoid is also read by aten.add"


def test_an_inner_value_that_is_updated_prevents_it():
    def function(x):
        gate = torch.sigmoid(x)
        gate[0] = 5
        return x * gate

    torch.testing.assert_close(
        compiled(function, marked(swish))[0](x := torch.randn(9)), function(x)
    )


def test_several_results_with_a_reader_in_between():
    def pair(x, y, weight):
        total = x + y
        return total.tanh() * weight, total

    def function(x, y, w):
        total = x + y
        early = total * 2
        return total.tanh() * w.cos(), early

    fast, _ = compiled(function, marked(pair))
    first, second = function(*(inputs := torch.randn(3, 7).unbind()))
    torch.testing.assert_close(fast(*inputs), (first + 100, second + 200))


def test_gradients_are_those_of_the_original():
    fast, outcomes = compiled(lambda x, w, b: swish(dense(x, w, b)), marked(swish))
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((4, 8), (5, 8), (5,))]
    ours, theirs = fast(*inputs), swish(dense(*inputs)) + 100
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), inputs) for y in (ours, theirs)))
    assert [x.applied for x in outcomes] == [True]


def test_regions_and_barriers_hold():
    def function(x):
        gate = torch.sigmoid(x)
        with fuse.by_register(strict=True):
            crossing, inside = x * gate, swish(x + 1)
        y = x + 2
        return crossing, inside, y * fuse.barrier(torch.sigmoid(y))

    first, second, third = function(x := torch.randn(9))
    torch.testing.assert_close(
        compiled(function, marked(swish))[0](x), (first, second + 100, third)
    )


def test_a_replacement_that_returns_its_argument_gives_a_fresh_tensor():
    twice = plugins.pattern(lambda x: x.neg().neg())
    twice.replacement(lambda x: x if x.is_floating_point() else None)
    fast, outcomes = compiled(lambda x, n: (twice(x), twice(n)), twice)
    inputs = torch.randn(4), torch.arange(4)
    torch.testing.assert_close(results := fast(*inputs), inputs)
    assert results[0].data_ptr() != inputs[0].data_ptr()
    assert [x.reason for x in outcomes] == ["its replacement returned None", None]


def test_constant_tensors_must_be_equal():
    def weighted(x):
        return x * torch.tensor([1.0, 2.0])

    pattern = marked(weighted, example=(torch.ones(2),))
    fast, _ = compiled(lambda x: (weighted(x), x * torch.tensor([1.0, 3.0])), pattern)
    x = torch.randn(5, 2)
    torch.testing.assert_close(fast(x), (weighted(x) + 100, x * torch.tensor([1.0, 3.0])))


def test_plugins_do_not_leak_into_another_compile():
    x, options = torch.randn(4), {"plugins": marked(swish)}
    torch.testing.assert_close(
        torch.compile(swish, backend="mfusion", options=options)(x), swish(x) + 100
    )
    torch.testing.assert_close(torch.compile(swish, backend="mfusion")(x), swish(x))


OUTSIDE = torch.ones(4)


@pytest.mark.parametrize(
    ("replacement", "message"),
    [
        (lambda x: x.sum(), r'gives float32\[\], but pattern "swish" gives float32\[4\]'),
        (lambda x: x.double(), r"gives float64\[4\]"),
        (lambda x: (x, x), r"gives float32\[4\], float32\[4\]"),
        (lambda x: 1.0, "returns float"),
        (lambda x: x.sigmod(), "raised AttributeError"),
        (lambda x: x[1:].mul_(2), "updates an argument in place"),
        (lambda x: x * OUTSIDE, "reads a tensor from outside"),
        (lambda x: x * torch.rand_like(x), "draws random numbers"),
    ],
)
def test_a_wrong_replacement_is_named_with_its_line(replacement, message):
    (pattern := plugins.pattern(swish)).replacement(replacement)
    with pytest.raises(PluginError, match=message) as caught:
        compiled(swish, pattern)[0](torch.randn(4))
    assert f"{__file__}:{replacement.__code__.co_firstlineno}" in str(caught.value)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.t(), "computes nothing"),
        (lambda x, y: x.sin(), "gives `y` to no op"),
        (lambda x: (x.sin(), x.cos()), "independent of each other"),
        (lambda x: x.view(3, 5).sin(), r"give pattern\(example="),
    ],
)
def test_a_wrong_pattern_is_named(function, message):
    with pytest.raises(PluginError, match=message):
        compiled(swish, marked(function))[0](torch.randn(4))


def test_an_example_serves_a_pattern_of_particular_shapes():
    def function(x):
        return x.view(3, 5).sin()

    fast, _ = compiled(function, marked(function, example=(torch.ones(15),)))
    torch.testing.assert_close(fast(x := torch.randn(15)), function(x) + 100)


# Graph passes

aten = torch.ops.aten


def calls(graph, target):
    return graph.find_nodes(op="call_function", target=target)


def test_a_pass_may_write_any_pytorch_call():
    @plugins.graph_pass
    def rewrite(graph):
        for node in calls(graph, aten.sin.default):
            with graph.inserting_after(node):
                cosine = graph.call_function(torch.cos, node.args)
            with graph.inserting_after(cosine):
                node.replace_all_uses_with(graph.call_method("contiguous", (cosine,)))
            graph.erase_node(node)
        for node in calls(graph, aten.gelu.default):
            node.kwargs = {"approximate": "tanh"}
        for node in calls(graph, aten.exp.default):
            node.replace_all_uses_with(node.args[0])

    fast, outcomes = compiled(lambda x: (F.gelu(x.sin())[1:] * 2, x.exp()), rewrite, dynamic=True)
    x = torch.randn(5, 7).t()
    expected = F.gelu(x.cos(), approximate="tanh")[1:] * 2, x
    torch.testing.assert_close(results := fast(x), expected, check_stride=True)
    assert results[1].data_ptr() != x.data_ptr() and outcomes[0].applied


@pytest.mark.parametrize("backward", [False, True])
def test_a_pass_sees_the_backward_graph_if_it_asks(backward):
    fast, outcomes = compiled(swish, plugins.graph_pass(lambda graph: None, backward=backward))
    fast(torch.randn(4, requires_grad=True)).sum().backward()
    assert [x.subject for x in outcomes] == ["the forward graph", "the backward graph"][
        : 1 + backward
    ]


def retarget(target):
    def edit(graph):
        calls(graph, aten.sigmoid.default)[0].target = target

    return edit


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda graph: 1 / 0, "raised ZeroDivisionError"),
        (lambda graph: torch.fx.Graph(), "returns another graph"),
        (lambda graph: graph.output_node().prepend(graph.output_node().prev.prev), "broken"),
        (retarget(torch.Tensor.double), r"gives float64\[4\], but the graph before it gives"),
        (retarget(aten.mm.default), "Correct the arguments"),
    ],
)
def test_a_wrong_pass_is_named_with_its_line(function, message):
    with pytest.raises(PluginError, match=message) as caught:
        compiled(swish, plugins.graph_pass(function))[0](torch.randn(4))
    assert f"{__file__}:{function.__code__.co_firstlineno}" in str(caught.value)
