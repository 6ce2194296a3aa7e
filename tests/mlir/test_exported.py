"""Modules that torch-mlir exports compute what eager does, once their groups are outlined."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.export import Dim
from torch_mlir import compiler_utils, fx, passmanager

from mfusion_backend.mlir import dialect, fuse_and_optimize
from mfusion_backend.torch_internals import FakeTensorMode
from tests.mlir.exporting import Calling, export, functions, fused_like_eager, graph_of, run

FORMS = pytest.mark.parametrize("form", ["raw", "torch"])


@pytest.fixture(scope="module")
def block():
    layers = nn.Linear(1024, 512, bias=False), nn.LayerNorm(512), nn.GELU()
    module, x = nn.Sequential(*layers).eval(), torch.randn(256, 1024)
    return export(module, x), module, x


@pytest.mark.parametrize("generator", ["dvm", "akg", "bisheng", "triton", "ascendc"])
def test_an_npu_leaves_a_large_product_to_its_library(block, generator):
    fused = fuse_and_optimize(block[0], generator)
    assert functions(fused)["main"] == ["permute", "mm", "main_fused_0"]
    assert {"sum", "rsqrt", "gelu"} <= set(functions(fused)["main_fused_0"])
    assert f'mfusion.fusion_type = "{generator}"' in fused
    assert "f64" in block[0] and "f64>" not in fused


def test_the_cpu_fuses_the_product_too(block):
    assert "mm" in functions(fuse_and_optimize(block[0], "cpu"))["main_fused_0"]


def test_fusing_again_changes_nothing(block):
    fused = fuse_and_optimize(block[0])
    assert functions(fuse_and_optimize(fused)) == functions(fused)


def test_the_callers_modes_make_no_difference():
    layer, x = nn.Linear(8, 8), torch.randn(2, 4, 8)
    text = str(fx.export_and_import(layer, x, decomposition_table={}))
    expected = fuse_and_optimize(text, "cpu")
    assert functions(expected)["main_fused_0"] == ["linear"]
    for mode in (torch.inference_mode(), torch.autocast("cpu"), FakeTensorMode()):
        with mode:
            assert fuse_and_optimize(text, "cpu") == expected


def test_torch_mlir_lowers_the_result(block):
    module = dialect.parse(fuse_and_optimize(block[0]))
    with module.context:
        passmanager.PassManager.parse("builtin.module(inline)").run(module.operation)
    lowered = compiler_utils.lower_mlir_module(
        False, compiler_utils.OutputType.LINALG_ON_TENSORS, module
    )
    assert "linalg.matmul" in str(lowered) and "torch.aten" not in str(lowered)


@FORMS
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_each_spelling_of_a_variance_leaves_fp64(form, dtype):
    def moments(x):
        return x.var(1), x.std(0, keepdim=True), x.var(), x[:2].var(0), torch.var_mean(x, 1)

    module, x = Calling(moments), (torch.randn(6, 16) + 100).to(dtype)
    fused = fused_like_eager(export(module, x, form=form), module, x)
    assert "f64>" not in fused
    assert all(name.startswith("main_fused") for name in functions(fused)["main"])


def test_a_variance_in_fp32_is_accurate_far_from_zero():
    module = Calling(lambda x: x.var(1))
    x = (1e7 + torch.randint(0, 2, (2, 64))).float()
    text = export(module, x)
    assert "f64>" not in fused_like_eager(text, module, x, rtol=1e-4, atol=0)


def test_a_deviation_from_something_other_than_the_mean_stays_in_fp64():
    def function(x):
        wide = x.double()
        deviation = wide - wide.sum(1, keepdim=True) / 3
        return (deviation * deviation).sum(1).float()

    module, x = Calling(function), torch.randn(4, 8)
    assert "f64>" in fused_like_eager(export(module, x), module, x)


def test_other_fp64_stays_in_the_caller():
    module, x = Calling(lambda x: (x.sin().double().var(1), x.cos())), torch.randn(4, 8)
    fused = functions(fused_like_eager(export(module, x), module, x, atol=1e-6, rtol=0))
    assert fused["main"].count("sum") == 2 and "sin" not in fused["main"]


@FORMS
@pytest.mark.parametrize("names_sizes", [True, False])
def test_dynamic_sizes(form, names_sizes):
    def function(norm, x, y):
        rows = norm(x + y)
        return rows.reshape(2 * x.shape[0], 4).softmax(-1), rows.var(0), x.mean(0) * x.shape[0]

    module, rows = Calling(function, nn.LayerNorm(8)), {0: Dim("rows", min=3)}
    inputs = torch.randn(2, 5, 8).unbind()
    text = export(module, *inputs, form=form, dynamic=(rows, rows), names_sizes=names_sizes)
    fused = fused_like_eager(text, module, *torch.randn(2, 13, 8).unbind())
    assert "f64>" not in fused and ("bind_symbolic_shape" in fused) == names_sizes
    assert not {"sum", "var", "exp", "rsqrt", "to"} & set(functions(fused)["main"])


@FORMS
def test_ops_with_several_results(form):
    def function(x):
        values, order = (x * 2).sort()
        first, second = values.exp().split(4, 1)
        return first + second, order + 1, x.sin().max(1)

    module, x = Calling(function), torch.randn(4, 8)
    fused = functions(fused_like_eager(export(module, x, form=form), module, x))
    assert [name for name in fused["main"] if "fused" not in name] == ["sort"]


def test_a_draw_stays_in_the_caller_and_in_order():
    module = Calling(lambda x: F.dropout(x.exp(), 0.5) + torch.rand_like(x) - torch.rand_like(x))
    x = torch.randn(64)
    text = export(module, x, form="raw")
    results = []
    for version in (text, fused := fuse_and_optimize(text)):
        torch.manual_seed(1)
        results.append(run(version, x))
    torch.testing.assert_close(*results)
    assert functions(fused)["main"].count("rand_like") == 2


def test_an_op_that_reads_only_a_shape_makes_no_cycle():
    def function(x):
        y = x.exp()
        return y, x.sin() + torch.ones_like(y.sort()[0])

    module, x = Calling(function), torch.randn(4, 8)
    fused = functions(fused_like_eager(export(module, x, form="raw"), module, x))
    assert fused["main"] == ["main_fused_0", "sort", "main_fused_1"]


def small_model(name):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 50}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    if name == "resnet":
        config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[16], depths=[1])
        return transformers.ResNetModel(config), torch.randn(2, 3, 16, 16)
    if name == "bert":
        model = transformers.BertModel(transformers.BertConfig(**sizes))
    else:
        model = transformers.LlamaModel(transformers.LlamaConfig(**sizes, use_cache=False))
    for layer in model.modules():  # torch-mlir takes only the buffers of a state dict
        layer._non_persistent_buffers_set.clear()
    return model, torch.randint(50, (2, 8))


@pytest.mark.parametrize(
    ("name", "form"), [("llama", "raw"), ("bert", "torch"), ("resnet", "torch")]
)
def test_whole_models(name, form):
    model, x = small_model(name)
    module = Calling(lambda model, x: model(x)[0], model).eval()
    text = export(module, x, form=form)
    assert not any(op.is_fallback for op in graph_of(text).ops)
    fused = functions(fused_like_eager(text, module, x, atol=1e-4, rtol=1e-4))
    assert not {"exp", "_softmax", "rsqrt", "relu", "gelu", "sigmoid", "sum"} & set(fused["main"])
    assert len(fused) - 1 <= 8
