"""The benchmark kernels, two models and the op table, against eager."""

import pytest
import torch

from benchmarks.ascendc import run_checked
from benchmarks.cases import DTYPES, Case, Settings
from benchmarks.fused import KERNELS
from benchmarks.models import MODELS
from benchmarks.workloads import kernel_workload
from mfusion_backend.options import Options
from mfusion_backend.tools.explain import Recorder
from tests.frontend.op_table import FAMILIES
from tests.frontend.test_lowerings import batched, compare, operands
from tests.support import assert_compiled, compile_with_report
from tests.test_models import LIBRARY, NO_WORK, aten_calls, distance, first_output

pytestmark = pytest.mark.usefixtures("ascendc")


def case(*values, is_quick):
    return pytest.param(*values, marks=() if is_quick else pytest.mark.exhaustive)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        case(name, dtype, is_quick=row % len(DTYPES) == column)
        for row, name in enumerate(KERNELS)
        for column, dtype in enumerate(DTYPES)
    ],
)
@torch.no_grad()
def test_a_benchmark_kernel(name, dtype):
    small, recorder = Case(name, "small", dtype, "static"), Recorder(Options("ascendc"))
    settings = Settings("mfusion", device=torch.get_default_device().type)
    with torch.device("cpu"):
        workload = kernel_workload(small, settings)
    run_checked(workload, small, recorder)
    assert recorder.report.kernels and not recorder.report.fallbacks


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        case(name, dtype, is_quick=dtype == quick)
        for name, quick in (("llama", "bf16"), ("minilm", "fp32"))
        for dtype in DTYPES
    ],
)
@torch.no_grad()
def test_a_model_leaves_only_matmul_and_attention_to_the_library(name, dtype, ascendc):
    model, device = MODELS[name], torch.get_default_device()
    with torch.device("cpu"):
        module, wide = model.build(tiny=True, dtype=DTYPES[dtype]), model.build(tiny=True)
        inputs = model.inputs(module)
        exact = first_output(model, wide)(inputs)
    inputs = {key: x.to(device) if torch.is_tensor(x) else x for key, x in inputs.items()}
    compiled, report = compile_with_report(first_output(model, module.to(device)))
    found, expected = compiled(inputs).cpu(), first_output(model, module)(inputs).cpu()
    assert distance(found, expected) <= max(1e-5, 1.5 * distance(expected, exact))
    assert report.kernels and not report.fallbacks
    if not ascendc.is_device:  # whose attention has other names
        assert aten_calls(compiled, inputs) <= {*LIBRARY, *NO_WORK}


def _table():
    for name, family in FAMILIES.items():
        halves = (torch.float16,) * (torch.bfloat16 in family.dtypes)
        for dtype in dict.fromkeys((*family.dtypes, *halves)):
            if dtype != torch.float64:
                yield name, dtype


@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "dtype"), list(_table()), ids=str)
def test_the_op_table(name, dtype):
    family = FAMILIES[name]
    function, inputs = batched(family), operands(family.shape, dtype)
    if name == "pooling":  # of two zeros the vector unit takes the positive, and eager the first
        inputs = [x.where(x.round() != 0, 1) for x in inputs]
    compiled, report = compile_with_report(function)
    compare(family, compiled(*inputs), function(*inputs))
    assert report.kernels
    assert_compiled(report)
