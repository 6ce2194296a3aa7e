"""Whole models. Those built from configs need no download; `-m pretrained` runs the checkpoints."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.checking import gradient_error
from benchmarks.models import MODELS
from tests.support import assert_compiled, compile_with_report

LIBRARY = ("mm", "addmm", "bmm", "convolution", "_scaled_dot_product_flash_attention_for_cpu")
NO_WORK = ("as_strided", "empty", "empty_strided")


def first_output(model, module):
    return lambda inputs: model.run(module, inputs)[0]


def distance(found, expected):
    return ((found.double() - expected.double()).norm() / expected.double().norm()).item()


def aten_calls(function, *args):
    """Those that the profiler sees at the top, and not inside another."""
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        function(*args)
    events = [event for event in profiler.events() if event.name.startswith("aten::")]
    outermost = (e for e in events if not (e.cpu_parent and e.cpu_parent.name.startswith("aten::")))
    return {event.name.removeprefix("aten::") for event in outermost}


@torch.no_grad()
def check_inference(name, dtype, **build):
    model = MODELS[name]
    module, wide = model.build(dtype=dtype, **build), model.build(**build)
    inputs = model.inputs(module)
    compiled, report = compile_with_report(first_output(model, module))
    found, expected = compiled(inputs), first_output(model, module)(inputs)
    # A deep model amplifies the last bit of each sum, so bf16 is held to about the size of
    # two independent errors like eager's own.
    rounding = distance(expected, first_output(model, wide)(model.inputs(wide)))
    assert distance(found, expected) <= max(1e-5, 1.5 * rounding)
    assert_compiled(report)
    assert aten_calls(compiled, inputs) <= {*LIBRARY, *NO_WORK}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", MODELS)
def test_a_model_matches_eager_and_leaves_only_library_work(name, dtype):
    check_inference(name, dtype, tiny=True)


@pytest.mark.pretrained
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", MODELS)
def test_a_full_size_model(name, dtype):
    check_inference(name, dtype, pretrained=True)


@pytest.mark.parametrize("name", ["llama", "resnet50"])
def test_gradients_match_eager(name, machine):
    model = MODELS[name]
    with torch.device("cpu"):
        module = model.build(tiny=True).train()
        inputs = model.inputs(module)
    device = torch.get_default_device()
    module.to(device)
    inputs = {key: x.to(device) if torch.is_tensor(x) else x for key, x in inputs.items()}
    compiled, report = compile_with_report(first_output(model, module))
    gradients = [
        torch.autograd.grad(run(inputs).sin().sum(), list(module.parameters()))
        for run in (compiled, first_output(model, module))
    ]
    assert gradient_error(*gradients) < (1e-2 if machine.is_device else 1e-4)  # TF32 convolutions
    assert_compiled(report)
    assert len(report.kernels) > 10


@pytest.mark.parametrize(
    "build", ["tiny", pytest.param("pretrained", marks=pytest.mark.pretrained)]
)
def test_greedy_generation_gives_eagers_tokens(build):
    module = MODELS["gpt2"].build(**{build: True})
    prompt = torch.tensor([[15, 96, 11, 200, 42, 7]])
    settings = {"max_new_tokens": 24, "min_new_tokens": 24, "do_sample": False, "pad_token_id": 0}
    settings |= {"output_logits": True, "return_dict_in_generate": True}
    expected = module.generate(prompt, **settings)
    module.forward, report = compile_with_report(module.forward)
    found = module.generate(prompt, **settings)
    assert torch.equal(found.sequences, expected.sequences)
    torch.testing.assert_close(found.logits, expected.logits, rtol=1e-4, atol=1e-3)
    assert_compiled(report)
