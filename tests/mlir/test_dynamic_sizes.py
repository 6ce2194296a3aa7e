"""The graph of a function with dynamic sizes holds at every size, and not at the hint alone."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from mfusion_backend.ir.text import print_graph
from mfusion_backend.mlir import fuse_and_optimize
from tests.mlir.exporting import Calling, export, functions, graph_of, run
from tests.mlir.test_text import function

PREFIX = """%zero = torch.constant.int 0
    %one = torch.constant.int 1
    %hint = torch.constant.int 96
    %false = torch.constant.bool false
    %none = torch.constant.none
    %n = torch.aten.size.int %x, %zero : [?]f32, !torch.int -> !torch.int
"""
SIZE_AS_TENSOR = {
    "shape_as_tensor": ("torch.aten._shape_as_tensor %x : [?]f32", "[1]si64"),
    "num_to_tensor": ("torch.prim.NumToTensor.Scalar %n : !torch.int", "[]si64"),
    "tensor_int": (
        "torch.aten.tensor.int %n, %none, %none, %false"
        " : !torch.int, !torch.none, !torch.none, !torch.bool",
        "[]si64",
    ),
    "scalar_tensor": (
        "torch.aten.scalar_tensor %n, %none, %none, %none, %none"
        " : !torch.int, !torch.none, !torch.none, !torch.none, !torch.none",
        "[]f32",
    ),
}


@pytest.mark.parametrize("name", SIZE_AS_TENSOR)
def test_a_size_that_becomes_a_tensor_stays_dynamic(name):
    op, type = SIZE_AS_TENSOR[name]
    body = f"""{PREFIX}%count = {op} -> {type}
        %result = torch.aten.div.Tensor %x, %count : [?]f32, {type} -> [?]f32"""
    text = function("%x: [?]f32", body, "[?]f32")
    fused = fuse_and_optimize(text)
    assert "div" in functions(fused)["main_fused_0"]
    for x in (torch.randn(5), torch.randn(200)):
        assert run(text, x)[0].equal(x / len(x)) and run(fused, x)[0].equal(x / len(x))


def test_a_static_size_that_equals_the_hint_does_not_fix_a_dynamic_size():
    body = "%result = torch.aten.mul.Tensor %x, %y : [?]f32, [96]f32 -> [96]f32"
    graph = graph_of(function("%x: [?]f32, %y: [96]f32", body, "[96]f32"))
    assert not isinstance(graph.inputs[0].shape[0], int)
    assert "it depends on the value of" in print_graph(graph)


def test_an_op_that_branches_on_a_size_is_traced_for_no_branch():
    body = f"""{PREFIX}%shifts = torch.prim.ListConstruct %hint : (!torch.int) -> !torch.list<int>
        %axes = torch.prim.ListConstruct %zero : (!torch.int) -> !torch.list<int>
        %result = torch.aten.roll %x, %shifts, %axes
            : [?]f32, !torch.list<int>, !torch.list<int> -> [?]f32"""
    text = function("%x: [?]f32", body, "[?]f32")
    for x in (torch.randn(5), torch.randn(96), torch.randn(200)):
        assert run(text, x)[0].equal(x.roll(96, 0))


FUNCTIONS = {
    "convolution": lambda x: F.conv2d(x, x.new_ones(4, 3, 3, 3), stride=2, padding=1).relu(),
    "max_pool": lambda x: F.max_pool2d(x.exp(), 3, 2),
    "pad": lambda x: F.pad(x, (1, 1, 2, 2)).exp(),
    "cat": lambda x: torch.cat([x, x.sin()], 2).flatten(2).softmax(-1),
    "matmul": lambda x: (x @ x.mT).tril().sum(-1),
    "upsample": lambda x: F.interpolate(x, scale_factor=2).exp(),
    "norm": lambda x: F.group_norm(x, 3) + x.mean((2, 3), keepdim=True),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_common_ops_on_a_dynamic_axis_are_lowered(name):
    module = Calling(FUNCTIONS[name])
    example, dynamic = torch.randn(2, 3, 12, 8), ({2: Dim.AUTO},)
    text = export(module, example, form="raw", dynamic=dynamic, names_sizes=False)
    assert "it depends on the value of" not in print_graph(graph_of(text))
    for height in (9, 200):
        x = torch.randn(2, 3, height, 8)
        torch.testing.assert_close(run(text, x)[0], module(x), rtol=1e-4, atol=1e-4)
