import warnings

import pytest
import torch
import torch.nn.functional as F

from mfusion_backend import FusionError, FusionWarning, explain, fuse
from mfusion_backend.passes import regions
from tests.support import check, compile_with_report, whole_numbers

pytestmark = pytest.mark.filterwarnings("error::mfusion_backend.FusionWarning")
randn = torch.randn


def test_a_region_after_a_matmul_is_one_kernel_with_two_outputs(machine):
    def foo(x, w):
        y = x @ w
        with fuse.by_register(name="waves"):
            return y.sin(), y.cos()[256:]

    report = check(foo, whole_numbers(1024, 256), whole_numbers(256, 256) / 64, kernels=1)
    assert not report.library_calls
    assert report.kernels[0].region == "waves"
    assert report.kernels[0].tile_program.count("\noutput") == 2


AGAINST_THE_COST_MODEL = {
    "unrelated tensors": lambda x, y: (x.sin(), y.sum(0)),
    "rows and columns": lambda x, y: x - x.mean(0) - x.mean(1, keepdim=True),
    "a total": lambda x, y: x.abs() / x.abs().sum() + y.std(),
    "scans both ways": lambda x, y: x.cumsum(0).cumsum(1).flip(0) / 100,
    "a crossing reshape": lambda x, y: x.t().softmax(1).reshape(x.shape).t() * 2,
    "a gathered reduction": lambda x, y: x.sum(1)[y.abs().long()] * 2,
}


@pytest.mark.parametrize("name", AGAINST_THE_COST_MODEL)
def test_a_region_is_one_kernel_whatever_it_costs(name, machine):
    function = fuse.by_register(strict=True)(AGAINST_THE_COST_MODEL[name])
    # Each element of this one repeats its row's softmax, which would take the interpreter minutes.
    is_slow = (name, machine.name) == ("a crossing reshape", "interpreter")
    x = whole_numbers(50, 30) if is_slow else whole_numbers(500, 300)
    check(function, x, whole_numbers(70, 9), kernels=1)


def test_inner_values_stay_on_chip():
    @fuse.by_register
    def function(x):
        e = x.exp()
        return e / e.sum(1, keepdim=True) - e.amax(1, keepdim=True)

    x = randn(200, 300)
    (kernel,) = check(function, x, kernels=1).kernels
    assert kernel.bytes_moved == 2 * x.nbytes


def test_regions_side_by_side_stay_distinct_and_nested_ones_do_not():
    def function(x):
        with fuse.by_register(name="a"):
            x = x.sin()
            with fuse.by_register(name="inner"):
                x = x * 2
        with fuse.by_register(name="a"):
            x = x.cos()
        with fuse.by_register(name="b"):
            return x + 1

    report = check(function, randn(100), kernels=3)
    assert [kernel.region for kernel in report.kernels] == ["a", "a", "b"]


def outer_ops(x):
    x = x.exp() + 1
    with fuse.by_register(name="core"):
        x = x.sin() * 3
    return x.relu().view(-1, 10) - 2


def test_neighbours_join_a_region():
    assert check(outer_ops, randn(100), kernels=1).kernels[0].region == "core"


def test_without_auto_fuse_only_regions_are_fused():
    report = check(outer_ops, randn(100), kernels=1, options={"auto_fuse": False})
    assert report.kernels[0].ops == ["aten.sin", "aten.mul"]
    assert report.library_calls == ["aten.exp", "aten.add", "aten.relu", "aten.sub"]


def sorting(x, strict):
    with fuse.by_register(name="ranks", strict=strict):
        scores = x.sin() * 2
        order = scores.sort(-1).values
        return order.cos() + scores, x + 1


def test_a_split_region_warns_once_and_is_split_once():
    with pytest.warns(FusionWarning) as caught:
        report = explain(sorting, randn(5, 20), False)
    (warning,) = caught
    for part in ('"ranks"', "aten.sort", "test_fuse_regions.py:", "order = scores.sort(-1).values"):
        assert part in str(warning.message)
    assert [kernel.region for kernel in report.kernels] == ["ranks", "ranks"]


def test_a_strict_region_raises_fusion_error_itself():
    with pytest.raises(FusionError, match=r"aten\.sort"):
        torch.compile(sorting, backend="mfusion")(randn(5, 20), True)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda x: x.sin().addbmm(x[None], x[None]).cos(), r"aten\.addbmm runs in PyTorch's lib"),
        (lambda x: fuse.barrier(x.sin()).cos(), r"aten\.sin is followed by fuse\.barrier"),
        (lambda x: x.scatter(1, x.long() * 0, 1.0).sum(0), r"aten\.scatter must finish writing"),
    ],
)
def test_the_warning_gives_the_reason(body, reason):
    with pytest.warns(FusionWarning, match=reason):
        check(fuse.by_register(body), randn(20, 20), kernels=2, rtol=1e-4, atol=1e-4)


def test_a_region_past_the_size_limit_is_split(monkeypatch):
    monkeypatch.setattr(regions, "MAX_REGION_OPS", 300)

    @fuse.by_register
    def chain(x):
        for step in range(150):
            x = (x + step).clamp(-9, 9)
        return x

    with pytest.warns(FusionWarning, match="limit of 300"):
        assert len(check(chain, whole_numbers(50)).kernels) > 1


def test_a_name_is_only_text():
    name = '"} \n define @x() { ; ../%s'

    def function(x):
        with fuse.by_register(name=name):
            return x.sin()

    (kernel,) = check(function, randn(9), kernels=1).kernels
    assert kernel.region == name
    assert "define @x" not in kernel.source


def test_a_region_trains(machine):
    @fuse.by_register(strict=True)
    def gated(x, w):
        return F.rms_norm(x, w.shape, w) * F.silu(x)

    args = randn(30, 64, requires_grad=True), randn(64, requires_grad=True)
    compiled, report = compile_with_report(gated)
    with warnings.catch_warnings(action="error", category=FusionWarning):
        ours, theirs = (
            torch.autograd.grad(f(*args).square().sum(), args) for f in (compiled, gated)
        )
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    assert [kernel.region for kernel in report.kernels] == ["gated", "gated"]
