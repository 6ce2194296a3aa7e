"""Text that an exporter seldom writes, and text that is wrong."""

import re
import sys

import pytest
import torch

import mfusion_backend
from mfusion_backend.ir.parse import ParseError
from mfusion_backend.mlir import fuse_and_optimize, limits, modules
from tests.mlir.exporting import functions, graph_of, run


def function(arguments, body, result, name="main"):
    """`[2,3]f32` is short for a value tensor's type."""
    text = f"func.func @{name}({arguments}) -> {result} {{\n{body}\nreturn %result : {result}\n}}\n"
    return re.sub(r"(\[[\d?,]*\])(\w+)", r"!torch.vtensor<\1,\2>", text)


EXP = function("%x: [4]f32", "%result = torch.aten.exp %x : [4]f32 -> [4]f32", "[4]f32")


@pytest.mark.parametrize(
    "text",
    [
        EXP.replace("\n", "\r\n"),
        "\ufeff" + EXP,
        "// a (title\n\n" + EXP.replace("\n", ' // "[\n\n'),
    ],
    ids=["crlf", "bom", "comments"],
)
def test_untidy_text_reads_like_clean_text(text):
    assert fuse_and_optimize(text) == fuse_and_optimize(EXP)


@pytest.mark.parametrize(
    ("data", "dtype", "expected"),
    [
        ("dense<[1.5, 0xFF80]>", "bf16", [1.5, -torch.inf]),
        ("dense<[1.5, 0x7C00]>", "f16", [1.5, torch.inf]),
        ("dense<-0.25>", "bf16", [-0.25, -0.25]),
        ('dense<"0x0000803F00000040">', "f32", [1, 2]),
        ("dense<[true, false]>", "i1", [True, False]),
        ("dense<200>", "ui8", [200, 200]),
        ("dense<[-3, 9007199254740993]>", "si64", [-3, 2**53 + 1]),
        ("dense_resource<weight>", "bf16", [1, 2]),
    ],
)
def test_literals(data, dtype, expected):
    body = f"%result = torch.vtensor.literal({data} : tensor<2x{dtype}>) : [2]{dtype}"
    resources = '{-# dialect_resources: { builtin: { weight: "0x02000000803F0040" } } #-}'
    text = function("", body, f"[2]{dtype}") + resources
    assert [x.tolist() for x in run(text) + run(fuse_and_optimize(text))] == [expected] * 2


def test_a_weight_that_is_left_out_or_too_large_becomes_an_input(monkeypatch):
    body = """%a = torch.vtensor.literal(dense_resource<__elided__> : tensor<2xf32>) : [2]f32
        %b = torch.vtensor.literal(dense<[1.0, 2.0]> : tensor<2xf32>) : [2]f32
        %result = torch.aten.mul.Tensor %a, %b : [2]f32, [2]f32 -> [2]f32"""
    text = function("", body, "[2]f32")
    assert run(text, torch.tensor([3.0, 4.0]))[0].tolist() == [3, 8]
    monkeypatch.setattr(modules, "MAX_WEIGHT_BYTES", 4)
    assert len(graph_of(text).inputs) == 2


def test_a_size_as_an_argument_and_a_view_of_a_transpose():
    body = """%zero = torch.constant.int 0
        %one = torch.constant.int 1
        %two = torch.constant.int 2
        %count = torch.aten.mul.int %n, %two : !torch.int, !torch.int -> !torch.int
        %shape = torch.prim.ListConstruct %count : (!torch.int) -> !torch.list<int>
        %t = torch.aten.transpose.int %x, %zero, %one : [?,2]f32, !torch.int, !torch.int -> [2,?]f32
        %flat = torch.aten.view %t, %shape : [2,?]f32, !torch.list<int> -> [?]f32
        %result = torch.aten.mul.Scalar %flat, %n : [?]f32, !torch.int -> [?]f32"""
    fused = fuse_and_optimize(function("%n: !torch.int, %x: [?,2]f32", body, "[?]f32"))
    assert functions(fused)["main"] == ["main_fused_0"]
    x = torch.randn(3, 2)
    assert torch.equal(run(fused, 3, x)[0], x.t().flatten() * 3)


@pytest.mark.parametrize("size", [5, 200])
def test_a_slice_of_a_dynamic_axis_is_clamped_at_every_size(size):
    body = """%zero = torch.constant.int 0
        %one = torch.constant.int 1
        %end = torch.constant.int 50
        %result = torch.aten.slice.Tensor %x, %zero, %zero, %end, %one
            : [?]f32, !torch.int, !torch.int, !torch.int, !torch.int -> [?]f32"""
    x = torch.randn(size)
    assert torch.equal(run(function("%x: [?]f32", body, "[?]f32"), x)[0], x[:50])


def test_a_tensor_made_of_sizes():
    body = """%zero = torch.constant.int 0
        %none = torch.constant.none
        %false = torch.constant.bool false
        %n = torch.aten.size.int %x, %zero : [?]f32, !torch.int -> !torch.int
        %list = torch.prim.ListConstruct %n, %zero : (!torch.int, !torch.int) -> !torch.list<int>
        %result = torch.aten.tensor %list, %none, %none, %false
            : !torch.list<int>, !torch.none, !torch.none, !torch.bool -> [2]si64"""
    fused = fuse_and_optimize(function("%x: [?]f32", body, "[2]si64"))
    assert functions(fused)["main_fused_0"] == ["tensor"]
    assert run(fused, torch.ones(7))[0].tolist() == [7, 0]


def test_updates_in_place_keep_their_order():
    body = """%cell = torch.copy.to_tensor %x : !torch.tensor<[4],f32>
        %before = torch.copy.to_vtensor %cell : [4]f32
        %a = torch.aten.sin %x : [4]f32 -> [4]f32
        torch.overwrite.tensor.contents %a overwrites %cell : [4]f32, !torch.tensor<[4],f32>
        %after = torch.copy.to_vtensor %cell : [4]f32
        %result = torch.aten.mul.Tensor %before, %after : [4]f32, [4]f32 -> [4]f32"""
    fused = fuse_and_optimize(function("%x: [4]f32", body, "[4]f32")).partition("func @main(")[2]
    order = ["to_tensor", "to_vtensor", "fused_0", "overwrite.", "to_vtensor", "fused_1"]
    assert re.findall(r"to_v?tensor|fused_\d|overwrite\.", fused) == order


def test_a_list_that_is_changed_is_not_taken_for_a_constant():
    body = """%four = torch.constant.int 4
        %shape = torch.prim.ListConstruct %four : (!torch.int) -> !torch.list<int>
        %same = torch.aten.append.t %shape, %four : !torch.list<int>, !torch.int -> !torch.list<int>
        %square = torch.aten.view %x, %shape : [16]f32, !torch.list<int> -> [4,4]f32
        %result = torch.aten.exp %square : [4,4]f32 -> [4,4]f32"""
    fused = fuse_and_optimize(function("%x: [16]f32", body, "[4,4]f32"))
    assert functions(fused) == {"main_fused_0": ["exp"], "main": ["append", "view", "main_fused_0"]}


def test_two_reads_of_a_dict_that_changes_stay_two():
    dict, read = "!torch.dict<str, vtensor<[4],f32>>", "torch.aten.__getitem__.Dict_str %d, %key"
    body = f"""%key = torch.constant.str "k"
        %a = {read} : DICT, !torch.str -> [4]f32
        torch.aten._set_item.str %d, %key, %x : DICT, !torch.str, [4]f32
        %b = {read} : DICT, !torch.str -> [4]f32
        %result = torch.aten.mul.Tensor %a, %b : [4]f32, [4]f32 -> [4]f32"""
    text = function("%d: DICT, %x: [4]f32", body, "[4]f32").replace("DICT", dict)
    expected = ["__getitem__", "_set_item", "__getitem__", "main_fused_0"]
    assert functions(fuse_and_optimize(text))["main"] == expected


def test_calls_and_names_that_are_taken():
    body = """%y = call @main_fused_0(%x) : ([4]f32) -> [4]f32
        %result = torch.aten.neg %y : [4]f32 -> [4]f32"""
    text = EXP.replace("@main", "private @main_fused_0") + function("%x: [4]f32", body, "[4]f32")
    fused = fuse_and_optimize(text + "func.func private @declared()")
    assert functions(fused)["main"] == ["main_fused_0", "main_fused_1"]
    x = torch.randn(4)
    assert torch.equal(run(fused, x)[0], -x.exp())


@pytest.mark.parametrize("type", ["!torch.vtensor", "!torch.vtensor<*,f32>", "[4]f8E5M2", "[4]unk"])
def test_ops_on_types_that_kernels_lack_stay(type):
    text = function(f"%x: {type}", f"%result = torch.aten.exp %x : {type} -> {type}", type)
    assert functions(fuse_and_optimize(text)) == {"main": ["exp"]}


def test_a_product_of_an_unranked_tensor_stays():
    body = """%y = torch.aten.mm %x, %x : !torch.vtensor, !torch.vtensor -> [4,4]f32
        %result = torch.aten.exp %y : [4,4]f32 -> [4,4]f32"""
    fused = fuse_and_optimize(function("%x: !torch.vtensor", body, "[4,4]f32"))
    assert functions(fused)["main"] == ["mm", "main_fused_0"]


def test_a_size_that_does_not_determine_its_symbol():
    body = """%n = torch.symbolic_int "n" {min_val = 4, max_val = 512} : !torch.int
        torch.bind_symbolic_shape %x, [%n], affine_map<()[s0] -> (s0 floordiv 2)> : [?]f32
        %result = torch.aten.exp %x : [?]f32 -> [?]f32"""
    x = torch.randn(7)
    assert torch.equal(
        run(fuse_and_optimize(function("%x: [?]f32", body, "[?]f32")), x)[0], x.exp()
    )


def test_a_type_other_than_pytorchs_is_believed():
    text = function("%x: [4]f16", "%result = torch.aten.exp %x : [4]f16 -> [4]f32", "[4]f32")
    assert functions(fuse_and_optimize(text)) == {"main": ["exp"]}


def test_reading_runs_no_op_for_real(tmp_path):
    body = f"""%path = torch.constant.str "{tmp_path}/saved"
        torch.operator "torch.aten.save"(%x, %path) : ([4]f32, !torch.str) -> ()
        %seed = torch.constant.int 123
        torch.operator "torch.aten.manual_seed"(%seed) : (!torch.int) -> ()
        %result = torch.aten.exp %x : [4]f32 -> [4]f32"""
    fused = fuse_and_optimize(function("%x: [4]f32", body, "[4]f32"))
    assert functions(fused)["main"] == ["save", "manual_seed", "main_fused_0"]
    assert not list(tmp_path.iterdir()) and torch.initial_seed() != 123


def aliases(count, definition):
    return "!t0 = i1\n" + "".join(f"!t{n + 1} = {definition.format(n)}\n" for n in range(count))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (EXP.replace("exp %x", "exp %y"), "line 2, column 26: use of undeclared SSA value"),
        (EXP[:-30], "line 3"),
        ("", "holds no function"),
        ("module {" * 100_000, "line 1, column 2056: nested more than 256 deep"),
        ("#a = " + "[" * 100_000, "nested more than 256 deep"),
        ("!a = !torch." + "list<" * 100_000, "nested more than 256 deep"),
        ("#a = " + "[affine_set<(d) : (d > = 0)>, " * 1000, "nested more than 256 deep"),
        ("#a = affine_map<(d) -> (" + "-" * 100_000 + "d)>", "more than 256 operators"),
        ("#a = affine_map<(d) -> (d" + " mod 2" * 100_000 + ")>", "more than 256 operators"),
        (aliases(1000, "tuple<!t{0}>"), "line 258, column 15: nested more than 256 deep"),
        (aliases(60, "tuple<!t{0}, !t{0}>"), "the aliases stand for too long a text"),
    ],
    ids=lambda text: text[:24],
)
def test_errors_say_what_and_where(text, message):
    with pytest.raises(ParseError, match=re.escape(message)):
        fuse_and_optimize(text)


def test_weights_do_not_count_as_code(monkeypatch):
    monkeypatch.setattr(limits, "MAX_CODE_CHARACTERS", 1000)
    limits.check_limits(f'"0x{"00" * 1000}"')
    with pytest.raises(ParseError, match="more than 1000 characters besides its weights"):
        fuse_and_optimize(EXP * 10)


def test_mistakes_in_the_call():
    with pytest.raises(mfusion_backend.OptionError, match="'tvm' is not valid; use one of 'cpu'"):
        fuse_and_optimize(EXP, "tvm")
    with pytest.raises(mfusion_backend.OptionError, match="use kernel_generator='triton'"):
        fuse_and_optimize(EXP, soc="Ascend950PR_9589")
    with pytest.raises(TypeError, match=re.escape("pass str(module)")):
        fuse_and_optimize(EXP.encode())


def test_without_torch_mlir_the_error_says_what_to_install(monkeypatch):
    for name in ("dialect", "modules"):
        monkeypatch.delitem(sys.modules, f"mfusion_backend.mlir.{name}")
        monkeypatch.delattr(mfusion_backend.mlir, name)
    monkeypatch.setitem(sys.modules, "torch_mlir", None)
    with pytest.raises(ImportError, match=re.escape("pip install 'mfusion-backend[mlir]'")):
        fuse_and_optimize(EXP)
