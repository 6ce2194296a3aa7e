"""The vendors' compilers accept each solved tiling as it is, with no overflow or scalar loop."""

import inspect
import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import mfusion_backend
from benchmarks.cases import Case, Settings
from benchmarks.fused import KERNELS
from benchmarks.models import MODELS
from benchmarks.workloads import kernel_workload
from mfusion_backend import fuse
from mfusion_backend.runtime.triton import offline
from mfusion_backend.runtime.triton.errors import has_triton
from tests.codegen.triton.offline_checks import CHIPS, codes_for, faults, graphs_for
from tests.codegen.triton.product_programs import (
    PRODUCTS,
    attention,
    before_a_region,
    dequantized,
    program,
    quantized_inputs,
)
from tests.codegen.triton.shaped_programs import ONCE_SCALAR, WINDOWS
from tests.properties.programs import random_program

pytestmark = pytest.mark.skipif(not has_triton("npu"), reason="needs triton-ascend")


def on_chips(names, cases):
    """By default each case gets one chip, in turn. `-m exhaustive` runs the rest of the matrix."""
    parameters = []
    for number, case in enumerate(cases):
        values = case if isinstance(case, tuple) else (case,)
        for turn, (label, chip) in enumerate(CHIPS.items()):
            marks = () if turn == number % len(CHIPS) else pytest.mark.exhaustive
            title = "-".join(map(str, [*values, label]))
            parameters.append(pytest.param(*values, chip, marks=marks, id=title))
    return pytest.mark.parametrize(f"{names}, chip", parameters)


every_chip = pytest.mark.parametrize("chip", CHIPS.values(), ids=CHIPS)


def assert_no_faults(chip, codes):
    found = faults(chip, codes)
    assert not found, "\n".join(found)


@on_chips("name", KERNELS)
@torch.no_grad()
def test_benchmark_kernels(name, chip):
    codes = []
    for size, dtype in [("medium", "fp32"), ("medium", "bf16"), ("small", "bf16")]:
        workload = kernel_workload(Case(name, size, dtype, "static"), Settings("mfusion"))
        codes += codes_for(chip, workload.function, *workload.inputs)
    assert_no_faults(chip, codes)


@pytest.mark.exhaustive
@every_chip
@pytest.mark.parametrize("name", KERNELS)
@torch.no_grad()
def test_benchmark_kernels_with_dynamic_shapes(name, chip):
    workload = kernel_workload(Case(name, "medium", "bf16", "dynamic"), Settings("mfusion"))
    assert_no_faults(chip, codes_for(chip, workload.function, *workload.inputs, dynamic=True))


def rows_and_columns(x, weight):
    normal = F.layer_norm(x, x.shape[-1:], weight)
    return normal, x.softmax(-1), x.sum(0), F.silu(x) * weight, x.t().contiguous(), x.argmax(1)


AWKWARD = [(300, 1), (5000, 5), (700, 333), (3, 1_500_000), (70_000, 24)]


@on_chips("rows, length, dynamic", [(*s, dynamic) for dynamic in (False, True) for s in AWKWARD])
def test_awkward_sizes(rows, length, dynamic, chip):
    args = torch.randn(rows, length), torch.randn(length)
    assert_no_faults(chip, codes_for(chip, rows_and_columns, *args, dynamic=dynamic))


@on_chips("rows, length", [(1, 3000), (9, 70_000), (900, 70)])
def test_integer_scans(rows, length, chip):
    def counts(x):
        return (x > 0).cumsum(1), x.cumsum(1, dtype=torch.int32)

    assert_no_faults(chip, codes_for(chip, counts, torch.ones(rows, length, dtype=torch.int32)))


@on_chips("length", [4096, 5120, 6000, 7168, 8192])
def test_rows_that_only_just_fit(length, chip):
    codes = []
    for name in ("add_rms_norm", "rms_norm_backward", "add_layer_norm", "log_softmax"):
        function = KERNELS[name].function
        parameters = inspect.signature(function).parameters
        shapes = [(length,) if p in ("weight", "bias") else (200, length) for p in parameters]
        codes += codes_for(chip, function, *map(torch.ones, shapes))
    assert_no_faults(chip, codes)


@pytest.mark.parametrize("soc", ["Ascend910B4", "Ascend950PR_9589"])
def test_a_row_that_only_just_fits_is_read_once(soc):
    x, weight = torch.empty(4000, 4096, device="meta"), torch.empty(4096, device="meta")
    options = {"kernel_generator": "triton", "soc": soc}
    function = KERNELS["add_rms_norm"].function
    (kernel,) = mfusion_backend.explain(function, x, x.clone(), weight, options=options).kernels
    assert kernel.verdict.accepted
    assert kernel.bytes_moved < 1.05 * 4 * x.nbytes


@on_chips("name", WINDOWS)
def test_overlapping_loads(name, chip):
    function, shape = WINDOWS[name]
    inputs = [torch.ones(shape), torch.ones(40 * shape[0], *shape[1:], dtype=torch.bfloat16)]
    assert_no_faults(chip, [code for x in inputs for code in codes_for(chip, function, x)])


@pytest.mark.parametrize("name", ONCE_SCALAR)
def test_forms_that_avoid_a_scalar_loop(name):
    (function, make), chip = ONCE_SCALAR[name], CHIPS["910B"]
    assert_no_faults(chip, codes_for(chip, function, make()))


def check_training(chip, model, length, **settings):
    module = model.build(**settings).train()
    inputs = model.inputs(module, length=length)
    forward, backward = graphs_for(chip, lambda: model.run(module, inputs)[0])
    assert forward and backward
    assert_no_faults(chip, forward + backward)


@on_chips("name", MODELS)
def test_models_forward_and_backward(name, chip):
    check_training(chip, MODELS[name], length=16, tiny=True)


@pytest.mark.exhaustive
@every_chip
@pytest.mark.parametrize("name", MODELS)
def test_models_at_full_width_in_bf16(name, chip):
    model = MODELS[name]
    one_layer = model.config | {key: 1 for key in model.tiny_config if "layer" in key}
    check_training(chip, replace(model, config=one_layer), length=128, dtype=torch.bfloat16)


@on_chips("seed", range(60))
def test_random_programs(seed, chip):
    function, args = random_program(seed)
    if not (codes := codes_for(chip, function, *args)):
        pytest.skip("the chip leaves each of its ops to PyTorch")
    assert_no_faults(chip, codes)


@on_chips("side", [56])
def test_a_factor_that_is_strided_along_both_sides_of_its_block(side, chip):
    def downsample(x, w):
        return F.conv2d(x.permute(0, 3, 1, 2), w, stride=2).relu()

    args = (torch.ones(s, dtype=torch.bfloat16) for s in [(2, side, side, 96), (192, 96, 2, 2)])
    assert_no_faults(chip, codes_for(chip, downsample, *args))


@pytest.mark.parametrize(
    "epilogue",
    [
        lambda y, z: y * z[:, 1::2],
        lambda y, z: y * z[:, ::2] + z[:, 1::2],
        lambda y, z: torch.stack([y.relu(), y * y], -1),
    ],
)
@pytest.mark.parametrize("side", [64, pytest.param(1024, marks=pytest.mark.exhaustive)])
def test_an_epilogue_that_moves_every_second_element(epilogue, side):
    def product(x, z):
        with fuse.by_register():
            return epilogue(x @ x, z)

    codes = codes_for(CHIPS["910B"], product, torch.ones(side, side), torch.ones(side, 2 * side))
    assert "tl.dot" in codes[0].programs[0].source
    assert_no_faults(CHIPS["910B"], codes)


def test_a_mask_that_is_not_a_bound_would_be_dropped():
    (code,) = codes_for(CHIPS["910B"], lambda x: F.pad(x, (1, 2)).cumsum(1), torch.ones(200, 300))
    (bounded,) = code.programs
    negated = replace(bounded, source=re.sub(r"(\w+) >= (\w+)", r"~(\1 < \2)", bounded.source))
    verdicts = offline.check_all([bounded, negated], CHIPS["910B"])
    assert [verdict.drops_masks for verdict in verdicts] == [False, True]


def test_a_window_whose_place_and_tap_are_both_summed_over():
    def filter_gradient(x, gradient):
        return torch.nn.grad.conv2d_weight(x, (16, 1, 7, 7), gradient, padding=3, groups=16)

    x = torch.ones(2, 16, 8, 8)
    codes = codes_for(CHIPS["910B"], filter_gradient, x, x.to(memory_format=torch.channels_last))
    assert_no_faults(CHIPS["910B"], codes)


@on_chips("name", ["before_a_region", "convolution", "long_attention", "linear_gelu"])
def test_the_main_products(name, chip):
    function, args = program(name, torch.bfloat16)
    assert_no_faults(chip, codes_for(chip, function, *args))


@pytest.mark.exhaustive
@on_chips(
    "name, dtype, dynamic",
    [(x, *form) for x in PRODUCTS for form in [(torch.float32, False), (torch.bfloat16, True)]],
)
def test_every_product(name, dtype, dynamic, chip):
    function, args = program(name, dtype)
    if dynamic and name == "causal_attention":  # the library keeps it if its sizes vary
        dynamic = False
    assert_no_faults(chip, codes_for(chip, function, *args, dynamic=dynamic))


@pytest.mark.exhaustive
@on_chips("length, width", [(197, 64), (1024, 128)])
def test_products_of_full_blocks(length, width, chip):
    heads = [torch.ones(24, length, width, dtype=torch.bfloat16) for _ in range(3)]
    codes = codes_for(chip, attention, *heads)
    codes += codes_for(chip, before_a_region, heads[0].flatten(0, 1), heads[1][0].T)
    codes += codes_for(chip, dequantized, *quantized_inputs(length, 512, width))
    assert_no_faults(chip, codes)
