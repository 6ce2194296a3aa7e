import numpy as np
import pytest
import torch

from mfusion_backend import plugins
from mfusion_backend.errors import PluginError
from tests.plugins.compiling import assert_same_gradients, compiled
from tests.support import check


def gated_reference(x, bias=None, scale=1.0):
    gate, up = (x if bias is None else x + bias).chunk(2, -1)
    return gate.sigmoid() * up * scale


def halved(x, bias, scale):
    return x.new_empty(*x.shape[:-1], x.shape[-1] // 2)


gated = plugins.facade(gated_reference, shape=halved)


@plugins.facade(shape=lambda n: (torch.empty(n), torch.empty(n, 2, dtype=torch.int64)))
def ramps(n: int):
    return torch.arange(n).float(), torch.arange(2 * n).view(2, n).t()


@plugins.facade(shape=lambda x: x, backward=lambda grad, x: grad * x.cos())
def numpy_sine(x):
    return torch.from_numpy(np.sin(x.detach().numpy()))


def test_its_reference_fuses_with_its_neighbours_and_needs_no_listing():
    check(
        lambda x, b: gated(x.sin(), b, scale=2.0) + 1, torch.randn(3, 8), torch.randn(8), kernels=1
    )


def test_sizes_that_agree_only_by_a_guard():
    check(lambda x: gated(x.t()).t() + 1, torch.randn(8, 3), kernels=1, dynamic=True)
    check(lambda x: gated(x)[1:], torch.randn(3, 8), kernels=1, dynamic=True)


def test_zero_inputs_and_symbolic_sizes():
    def function(x):
        first, second = ramps(x.shape[0])
        return x + first, second

    fast, outcomes = compiled(function, dynamic=True)
    for n in (3, 5):
        torch.testing.assert_close(fast(x := torch.randn(n)), function(x), check_stride=True)
    assert [x.applied for x in outcomes] == [True]
    assert ramps(3)[1].is_contiguous()  # as the shape rule says


@pytest.mark.parametrize("has_bias", [False, True])
def test_gradients_follow_the_reference(has_bias):
    inputs = [torch.randn(shape, requires_grad=True) for shape in [(3, 8), 8][: 1 + has_bias]]
    for run in (gated, compiled(lambda *args: gated(*args), dynamic=True)[0]):
        assert_same_gradients(run, gated_reference, *inputs)


def test_constants_in_a_reference_and_no_autocast():
    mixed = plugins.facade(lambda x: x @ x * torch.tensor([1.0, 2.0, 3.0]))
    x = torch.randn(3, 3)
    expected = mixed.function(x)
    with torch.autocast("cpu"):
        torch.testing.assert_close(mixed(x), expected)
        torch.testing.assert_close(compiled(lambda x: mixed(x))[0](x), expected)


def test_a_backward_of_facade_ops_is_compiled_too():
    slope = plugins.facade(lambda grad, x: grad * x.cos())
    sine = plugins.facade(lambda x: x.sin(), backward=lambda grad, x: slope(grad, x))
    fast, outcomes = compiled(lambda x: sine(x))
    assert_same_gradients(fast, torch.sin, torch.randn(5, requires_grad=True))
    assert [x.location for x in outcomes] == [str(sine.location), str(slope.location)]


def test_lists_of_tensors():
    @plugins.facade
    def total(terms: list[torch.Tensor], sizes: list[int]):
        return sum(term.sin() for term in terms).view(sizes)

    def function(x, y):
        return total([x, y, x], [2, 3])

    inputs = torch.randn(6, requires_grad=True), torch.randn(6)
    assert_same_gradients(compiled(function)[0], function, *inputs)


def test_a_reference_that_cannot_be_traced_runs_in_python():
    fast, outcomes = compiled(lambda x: numpy_sine(x * 2))
    for run in (fast, lambda x: numpy_sine(x * 2)):
        assert_same_gradients(run, lambda x: (x * 2).sin(), torch.randn(5, requires_grad=True))
    assert "runs in Python" in outcomes[0].reason


def test_a_replacement_may_call_it():
    pattern = plugins.pattern(lambda x: x.sin())
    pattern.replacement(lambda x: numpy_sine(x))
    fast, outcomes = compiled(torch.sin, pattern)
    torch.testing.assert_close(fast(x := torch.randn(5)), x.sin())
    assert [x.kind for x in outcomes] == ["pattern", "facade op"]


def test_a_shape_rule_that_disagrees_is_named():
    wrong = plugins.facade(lambda x: x.sum(0), shape=lambda x: x)
    for run in (wrong, compiled(lambda x: wrong(x))[0]):
        with pytest.raises(PluginError, match=r"float32\[3\], but its shape rule gives float32\[2"):
            run(torch.randn(2, 3))


def test_a_fault_in_the_reference_is_named():
    wrong = plugins.facade(lambda x: x.sigmod(), shape=lambda x: x)
    with pytest.raises(PluginError, match=r"(?s)AttributeError.*test_facades.py:\d+  wrong ="):
        compiled(lambda x: wrong(x))[0](torch.randn(3))


def test_a_weight_that_is_no_argument_would_lose_its_gradient():
    weight = torch.randn(3, requires_grad=True)
    wrong = plugins.facade(lambda x: x * weight)
    with pytest.raises(Exception, match="reads `weight`"):
        compiled(lambda x: wrong(x))[0](torch.randn(3))


@pytest.mark.filterwarnings("ignore:Error detected in")
def test_a_missing_backward_is_asked_for():
    opaque = plugins.facade(lambda x: torch.from_numpy(x.detach().numpy() * 2), shape=lambda x: x)
    with pytest.raises(PluginError, match=r"facade\(backward=...\)"):
        compiled(lambda x: opaque(x))[0](torch.randn(3, requires_grad=True))
