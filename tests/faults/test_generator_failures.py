"""A failure inside the compiler costs speed, and one warning."""

import subprocess
import sys
import warnings
from dataclasses import replace

import pytest
import torch

from mfusion_backend import FusionError, GeneratorWarning, backend, fuse, recovery
from mfusion_backend.errors import UserError
from mfusion_backend.frontend import importer
from mfusion_backend.schedule import planner, scheduler
from mfusion_backend.toolchains import ascendc, cpu, triton
from tests.support import assert_same, compile_with_report

TOOLCHAINS = (cpu.CpuToolchain, triton.TritonToolchain, ascendc.AscendCToolchain)


def has_tanh(group):
    return any(op.origin.aten.startswith("aten.tanh") for op in group.ops)


@pytest.fixture
def spoil(monkeypatch):
    """Makes a function raise `error` for the arguments that `condition` accepts."""

    def spoil(owner, name, condition, error=ZeroDivisionError):
        original = getattr(owner, name)

        def spoiled(*args, **kwargs):
            if condition(*args):
                raise error("a planted fault")
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, spoiled)

    return spoil


@pytest.fixture
def spoil_builds(spoil):
    def spoil_builds(error=ZeroDivisionError):
        for toolchain in TOOLCHAINS:
            spoil(toolchain, "build", lambda _, jobs: any(has_tanh(j.group) for j in jobs), error)

    return spoil_builds


def two_groups(x):
    y = fuse.barrier((x + 1).tanh())
    return (y * y).sum(1)


def check_warned(function, *args, warned=1, **settings):
    """Returns the report and the first warning's text."""
    compiled, report = compile_with_report(function, **settings)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_same(compiled, function, *args)
    ours = [w for w in caught if w.category.__module__.startswith("mfusion")]
    assert [w.category for w in ours] == [GeneratorWarning] * warned
    return report, str(ours[0].message)


def fallbacks(report):
    return [fallback.op for fallback in report.fallbacks]


def test_a_group_that_cannot_be_built_runs_in_pytorch(machine, spoil_builds):
    spoil_builds()
    report, message = check_warned(two_groups, torch.randn(5, 9))
    assert fallbacks(report) == ["aten.add", "aten.tanh"]
    assert [kernel.ops for kernel in report.kernels] == [["aten.mul", "aten.sum"]]
    assert "a planted fault" in report.fallbacks[0].reason
    for part in ("aten.tanh", __file__, "ZeroDivisionError: a planted fault", "To report it"):
        assert part in message


@pytest.mark.parametrize(
    ("owner", "name", "condition", "expected"),
    [
        (importer, "find_lowering", lambda op: op is torch.ops.aten.tanh.default, ["tanh"]),
        (scheduler, "schedule", lambda group, _: has_tanh(group), ["add", "tanh"]),
        (planner, "_name", has_tanh, ["add", "tanh"]),
    ],
    ids=["lowering", "scheduling", "planning"],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_each_stage_blames_its_group(spoil, owner, name, condition, expected, dynamic):
    spoil(owner, name, condition)
    report, _ = check_warned(two_groups, torch.randn(5, 9), dynamic=dynamic)
    assert fallbacks(report) == [f"aten.{op}" for op in expected]
    assert report.kernels[-1].ops == ["aten.mul", "aten.sum"]


@pytest.mark.parametrize(
    "source",
    [
        "not LLVM at all",
        "declare i32 @nowhere()\ndefine i32 @{}() {{\n%x = call i32 @nowhere()\nret i32 %x }}",
    ],
    ids=["invalid", "unlinkable"],
)
def test_code_that_llvm_refuses(monkeypatch, source):
    def generate(name, *rest, original=cpu.generate):
        code = original(name, *rest)
        spoiled = replace(code, source=source.format(code.phases[0][0].symbol))
        return spoiled if "tanh" in name else code

    monkeypatch.setattr(cpu, "generate", generate)
    report, _ = check_warned(two_groups, torch.randn(5, 9))
    assert fallbacks(report) == ["aten.add", "aten.tanh"] and len(report.kernels) == 1


def test_equal_layers_take_one_more_attempt(spoil):
    def layers(x):
        for _ in range(2 * recovery.MAX_ATTEMPTS):
            x = fuse.barrier(fuse.barrier(x.tanh()).cos())
        return x

    spoil(scheduler, "schedule", lambda group, _: has_tanh(group))
    report, _ = check_warned(layers, torch.randn(9))
    assert len(report.fallbacks) == len(report.kernels) == 2 * recovery.MAX_ATTEMPTS


def updates_and_views(x, y):
    x.mul_(y.tanh())
    return x[1:], (x @ y.t()).t(), torch.rand(3) + 1, 7


def test_updates_views_and_draws_in_a_failed_group(spoil_builds):
    spoil_builds()
    report, _ = check_warned(updates_and_views, torch.randn(4, 9), torch.randn(4, 9))
    assert "aten.tanh" in fallbacks(report) and report.kernels


@pytest.mark.parametrize("function", [updates_and_views, lambda x, y: (x * y).sum(1)])
def test_a_failure_that_names_no_group_leaves_the_graph_to_pytorch(spoil, function):
    spoil(backend, "canonicalize", lambda graph: True, RecursionError)
    report, message = check_warned(function, torch.randn(4, 9), torch.randn(4, 9), dynamic=True)
    assert fallbacks(report) == ["the whole graph"] and not report.kernels
    assert "the whole graph" in message


@pytest.mark.parametrize("whole", [False, True])
def test_forward_and_backward_each_warn_once(spoil, spoil_builds, whole):
    spoil(backend, "canonicalize", lambda graph: whole)
    spoil_builds()
    x = torch.randn(5, 9, requires_grad=True)
    with pytest.warns(GeneratorWarning) as caught:
        ours = torch.autograd.grad(torch.compile(two_groups, backend="mfusion")(x).sum(), x)
    torch.testing.assert_close(ours, torch.autograd.grad(two_groups(x).sum(), x))
    assert sum(w.category is GeneratorWarning for w in caught) == 2


def in_region(x, strict):
    with fuse.by_register(name="mine", strict=strict):
        return x.tanh().softmax(1)


def test_a_region_warns_once(spoil_builds):
    spoil_builds()
    report, _ = check_warned(in_region, torch.randn(5, 9), False)
    assert fallbacks(report) == ["aten.tanh", "aten._softmax"]


@pytest.mark.parametrize("whole", [False, True])
def test_a_strict_region_raises(spoil, spoil_builds, whole):
    spoil(backend, "canonicalize", lambda graph: whole)
    spoil_builds()
    with pytest.raises(FusionError, match=r'(?s)region "mine".*a planted fault'):
        torch.compile(in_region, backend="mfusion")(torch.randn(5, 9), True)


@pytest.mark.parametrize("error", [UserError, KeyboardInterrupt, MemoryError])
def test_what_is_not_mfusions_fault_is_raised(spoil_builds, error):
    spoil_builds(error)
    with pytest.raises(BaseException, match="a planted fault") as caught:
        torch.compile(two_groups, backend="mfusion")(torch.randn(5, 9))
    assert isinstance(getattr(caught.value, "inner_exception", caught.value), error)


def test_the_tests_turn_the_warning_into_an_error(spoil_builds):
    spoil_builds()
    with pytest.raises(Exception, match="GeneratorWarning") as caught:
        torch.compile(two_groups, backend="mfusion")(torch.randn(5, 9))
    warning = caught.value.inner_exception
    assert isinstance(warning.__cause__, ZeroDivisionError)
    script = f"import warnings; warnings.warn({str(warning)!r})"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 1
