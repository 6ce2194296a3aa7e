"""The benchmark harness, without the slow part: no test here compiles with Inductor."""

import itertools
import json

import pytest
import torch

from benchmarks import awkward, checking, report, timing, training
from benchmarks.__main__ import main
from benchmarks.cases import DTYPES, Case, Result, Settings
from benchmarks.fused import KERNELS
from benchmarks.plot import plot
from benchmarks.workloads import KERNEL_BYTES, kernel_workload


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_moves_the_stated_bytes_and_passes_its_own_check(name):
    for dtype, seed in (("fp32", None), ("bf16", 1)):
        workload = kernel_workload(Case(name, "medium", dtype, "static"), Settings("", seed=seed))
        result = workload.run_once(workload.function)
        assert 0.6 < workload.bytes_moved(result) / KERNEL_BYTES["medium"] < 1.6
        checking.check_kernel(workload.run_once(workload.function), result, DTYPES[dtype], "")


@pytest.mark.parametrize("wrong", [0.99, torch.nan])
def test_one_wrong_element_fails_the_check(wrong):
    found = torch.ones(2**19)
    found[-1] = wrong
    with pytest.raises(checking.Mismatch, match="output 0 is off by"):
        checking.check_kernel(found, torch.ones(2**19), torch.float32, "mfusion")


def test_no_contender_always_runs_first():
    log = []
    calls = {name: lambda name=name: log.append(name) for name in "abc"}
    assert timing.time_in_turns(calls, "cpu", seconds=0, min_rounds=6).keys() == calls.keys()
    assert len({pair for pair in itertools.pairwise(log) if pair[0] != pair[1]}) == 6


def test_reports(tmp_path):
    results = [
        Result(Case(name, size, "fp32", "static"), "time", "s", values, failures, bytes_moved=8)
        for name, size, values, failures in [
            ("a", "medium", {"inductor": 8.0, "mfusion": 1.0}, {}),
            ("b", "large", {"inductor": 2.0, "mfusion": 1.0}, {}),
            ("c", "large", {"inductor": 2.0}, {"mfusion": "Mismatch"}),
        ]
    ]
    (summary,) = json.loads(report.as_json(results, Settings("mfusion")))["summary"]
    assert summary["geometric mean"] == pytest.approx(4)
    assert summary["worst case"] == "b large fp32 static"
    assert "mfusion on c large fp32 static" in report.markdown(results, Settings("mfusion"))
    plot(results, "mfusion", tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_throughput_is_reported_as_a_share_of_the_peak():
    result = Result(Case("a", "medium", "fp32", "static"), "time", "s", {"mfusion": 0.5})
    result.flops = 50 * 10**9
    assert "100 (25%)" in report.markdown([result], Settings("mfusion", peak_gflops=400))


def test_errors_are_measured_against_fp64(tmp_path):
    arguments = ["errors", "--name", "gpt2_decode", "--tiny", "--quick", "--freeze"]
    assert main([*arguments, "--output", str(tmp_path)]) == 0
    (result,) = json.loads(next(tmp_path.glob("*.json")).read_text())["results"]
    assert 0 < result["values"]["mfusion"] < 2 * result["values"]["eager"] < 1e-5


def test_filters(capsys):
    assert main(["kernels", "--name", "rope", "rms_norm", "--quick", "--list"]) == 0
    names = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert names == ["rope_half", "rope_interleaved", "rms_norm"]
    with pytest.raises(SystemExit):
        main(["kernels", "--name", "nothing"])
    assert "no case matches 'nothing'" in capsys.readouterr().err


def test_a_wrong_gradient_fails_the_training_check():
    case = Case("minilm", "small", "fp32", "static")
    check = training.StepCheck(training.training_of(case, Settings("", tiny=True)))
    assert check.has_dropout
    check(check.eager, "mfusion")
    with pytest.raises(checking.Mismatch, match="from fp64"):
        check(lambda: [1.01 * x for x in check.eager()], "mfusion")


def test_each_awkward_case_passes_its_own_check_and_keeps_its_layout():
    names = awkward.case_names(3, crossed=False)
    assert {name.split("/")[0] for name in names} >= awkward.OPS.keys()
    for name in names:
        case = Case(name, "small", "fp32", "static")
        workload = awkward.awkward_workload(case, Settings("", seed=3))
        results = [workload.run_once(workload.function) for _ in range(2)]
        checking.check_kernel(*results, torch.float32, "")
        if name.endswith("expanded"):
            assert workload.inputs[1].stride(1) == 0
