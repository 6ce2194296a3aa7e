"""The accuracy mode: it finds faults that are put into a generator, and nothing else."""

import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from mfusion_backend import fuse, plugins
from mfusion_backend.accuracy import checker
from mfusion_backend.codegen.cpu.vectors import Vectors
from mfusion_backend.errors import AccuracyError
from mfusion_backend.schedule.algebra import Algebra
from tests.plugins.examples import axpy
from tests.support import assert_compiled, compile_with_report

randn = torch.randn


@pytest.fixture(autouse=True)
def private_scripts(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@pytest.fixture
def mistake(monkeypatch):
    """Makes every generator emit one op in the stead of another."""
    apply = Algebra.apply

    def inject(meant, emitted):
        def mistaken(self, name, *args):
            return apply(self, emitted if name == meant else name, *args)

        monkeypatch.setattr(Algebra, "apply", mistaken)

    yield inject


def run_checked(function, *args, dynamic=None, **options):
    compiled, report = compile_with_report(
        function, dynamic=dynamic, check_accuracy=True, **options
    )
    result = compiled(*args)
    if getattr(result, "requires_grad", False):
        result.backward(torch.randn_like(result))
    return report


def fault_of(function, *args, **settings):
    with pytest.raises(AccuracyError) as caught:
        run_checked(function, *args, **settings)
    message = str(caught.value)
    return message, Path(message.rpartition(": ")[2])


def exit_status(script):
    with pytest.raises(SystemExit) as exit:
        runpy.run_path(str(script))
    return exit.value.code


def three_kernels(x):
    y = fuse.barrier(x * 2)
    z = fuse.barrier(y.sin() + 1)
    return z.sin()


def test_the_first_wrong_kernel_is_named_and_reproduced(machine, mistake, capsys):
    mistake("sin", "cos")
    x = torch.zeros(4, 8)
    message, script = fault_of(three_kernels, x)
    line = three_kernels.__code__.co_firstlineno + 2
    assert message.splitlines()[:5] == [
        "kernel fused_sin_add, number 2 of its inference graph, differs from the reference",
        "  ops: aten.sin, aten.add",
        f"  {__file__}:{line}  z = fuse.barrier(y.sin() + 1)",
        "  output 0, float32[4, 8], is wrong in 32 of 32 elements, by up to 1",
        "  the first is at [0, 0]: 2, where the reference has 1"
        " (rounding explains 0.999999881 to 1.00000012)",
    ]
    assert exit_status(script) == 1
    assert "is wrong in 32 of 32 elements" in capsys.readouterr().err
    mistake("sin", "sin")
    assert exit_status(script) == 0


def test_a_fault_in_the_cpu_generator_is_found_in_the_backward_graph(monkeypatch):
    apply = Vectors.apply
    monkeypatch.setattr(
        Vectors, "apply", lambda self, name, *xs: apply(self, name.replace("sub", "add"), *xs)
    )
    message, _ = fault_of(lambda x: x.sigmoid(), randn(9, requires_grad=True))
    assert "backward graph" in message


def test_the_script_keeps_text_as_text_and_needs_nothing_else(mistake, tmp_path):
    name = "\"\"\"'''\n{0}\\\r\x00\u2028 raise SystemExit(7) #"

    def step(x, state, scale):
        with fuse.by_register(name=name):
            state.copy_((x.t() * scale).exp() + state)
            return torch.arange(x.shape[0]) + x[:, 0]

    mistake("exp", "exp2")
    args = randn(5, 7).bfloat16(), randn(7, 5).bfloat16(), torch.tensor(2.0)
    _, script = fault_of(step, *args, dynamic=True)
    assert exit_status(script) == 1
    assert " update " in script.read_text()
    assert script.parent.stat().st_mode & 0o077 == 0
    moved = script.parent.rename(tmp_path / "moved") / script.name
    run = subprocess.run([sys.executable, moved], capture_output=True, text=True)
    assert (run.returncode, run.stdout) == (0, "The kernel agrees with the reference.\n"), (
        run.stderr
    )


def test_a_fault_is_reported_even_if_no_script_can_be_written(mistake, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    mistake("sin", "cos")
    assert "No script was written" in fault_of(torch.sin, randn(3))[0]


def attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def with_nan(*shape):
    x = randn(shape)
    x.view(-1)[:3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    return x


FAULTS = {
    "deep sum": ("abs", "neg", lambda x: x.abs().sum(), lambda: [randn(100_000)]),
    "bf16": (
        "tanh",
        "erf",
        lambda x: (x.tanh() * x).softmax(-1),
        lambda: [randn(4, 64).bfloat16()],
    ),
    "attention": ("exp", "exp2", attention, lambda: randn(3, 1, 2, 80, 16).unbind()),
    "epilogue": ("erf", "tanh", lambda x, w: F.gelu(x @ w), lambda: randn(2, 64, 64).unbind()),
    "integers": ("xor", "or", lambda x: x ^ 5, lambda: [torch.arange(9)]),
    "NaN": ("log1p", "tanh", lambda x: x.log1p(), lambda: [torch.tensor([0.0, -2.0])]),
    "one ulp": ("ceil", "floor", lambda x: (x / 2).ceil() + 2**23, lambda: [torch.ones(3)]),
}


@pytest.mark.parametrize("case", FAULTS)
def test_faults_are_found(case, mistake):
    meant, emitted, function, make = FAULTS[case]
    mistake(meant, emitted)
    assert "differs from the reference" in fault_of(function, *make())[0]


def update(x, state):
    state.mul_(0.9).add_(x.tanh())
    return state.sum()


def leaves(*shapes, dtype=torch.float32):
    return [randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


RIGHT = {
    "deep sum": (lambda x: (x.sum(), (x - x.mean()).sum()), lambda: [torch.full((300_000,), 0.1)]),
    "bf16": (
        lambda x, w: F.layer_norm(F.gelu(x) * 3, (256,), w).softmax(-1),
        lambda: leaves((64, 256), (256,), dtype=torch.bfloat16),
    ),
    "NaN": (lambda x: (x.softmax(-1), x.exp().amax(0), x.log()), lambda: [with_nan(6, 40)]),
    "update": (update, lambda: [randn(8, 33), randn(8, 33)]),
    "empty": (lambda x, y: (x.sum(0) + y.exp(), x.exp()), lambda: [randn(0, 5), randn(5)]),
    "jumps": (
        lambda x: ((x.exp().log() > x).sum(), (x.exp().log() - x).sign(), x.tanh().argmax(-1)),
        lambda: [randn(16, 100) * 8],
    ),
}
RIGHT_ON_THE_CPU = {
    "attention": (attention, lambda: leaves(*[(1, 2, 130, 16)] * 3)),
    "deep product": (torch.mm, lambda: [torch.full((8, 20_000), 0.1), torch.ones(20_000, 16)]),
    "convolution": (
        lambda x, w: F.conv2d(x, w).relu(),
        lambda: leaves((2, 8, 9, 9), (16, 8, 3, 3)),
    ),
    "scans": (lambda x: (x.cumsum(0), (1 + x / 99).cumprod(0), x.prod()), lambda: [randn(999)]),
    "embedding": (F.embedding, lambda: [torch.randint(3, (500,)), *leaves((3, 16))]),
    "cancellation": (lambda x: 1 / (x.sin() ** 2 + x.cos() ** 2 - 1), lambda: [randn(999)]),
    "roots": (lambda x: (x.sqrt(), x.sqrt() ** 2 - x), lambda: [torch.rand(999)]),
    "lookup": (lambda x: x[(x.exp().log() * 9).long() % 99], lambda: [torch.arange(99) / 9]),
}


@pytest.fixture
def verdicts(monkeypatch):
    found, find = [], checker.find_difference
    monkeypatch.setattr(
        checker, "find_difference", lambda *xs: found.append(find(*xs)) or found[-1]
    )
    return found


@pytest.mark.parametrize("case", RIGHT)
def test_right_kernels_raise_no_alarm(case, machine, verdicts):
    function, make = RIGHT[case]
    assert_compiled(run_checked(function, *make()))
    assert set(verdicts) == {None}


@pytest.mark.parametrize("precision", ["eager", "fast"])
@pytest.mark.parametrize("case", RIGHT_ON_THE_CPU)
def test_right_cpu_kernels_raise_no_alarm(case, precision, verdicts):
    function, make = RIGHT_ON_THE_CPU[case]
    report = run_checked(function, *make(), precision=precision)
    assert verdicts == [None] * len(report.kernels) != []


def test_checking_changes_no_result_and_no_error():
    x, states = randn(8, 33), torch.ones(2, 8, 33)
    results = [
        compile_with_report(update, check_accuracy=checks)[0](x, state)
        for checks, state in zip((False, True), states, strict=True)
    ]
    assert torch.equal(*results) and torch.equal(*states)
    with pytest.raises(IndexError):
        run_checked(lambda x, index: x[index], randn(3), torch.tensor([3]))


@pytest.mark.parametrize("scale", [3.0, 3.01])
def test_a_plugins_kernel_is_checked_against_the_code_that_it_replaces(scale):
    @plugins.kernel("triple")
    def own(x, y, out):
        return axpy.in_ascendc(x, y, scale, out)

    def function(x, y):
        with fuse.by_register("triple"):
            return x + x + x + y

    x = randn(5, 9)
    settings = {"dynamic": True, "plugins": own, "kernel_generator": "ascendc"}
    if scale == 3:
        (kernel,) = run_checked(function, x, x * -3, **settings).kernels  # all of it cancels
        assert kernel.kind == "plugin"
    else:
        assert "it is a plugin's kernel" in fault_of(function, x, randn(5, 9), **settings)[0]
