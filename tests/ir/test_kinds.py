"""Every example of the table of kinds in docs/ir.md."""

import pytest

from mfusion_backend.ir.kinds import Kind, kind_of
from mfusion_backend.ir.parse import parse_graph

INPUTS = """%x: f32[s0, 8]{8, 1}, %y: f32[s0, 8]{8, 1}, %rows: f32[s0]{1}, %bias: f32[8]{1}, \
%w: f32[8, 6]{6, 1}, %one: f32[]{}, %square: f32[8, 8]{8, 1}, %ids: i64[5, 8]{1, 0}, \
%hx: bf16[s0, 8]{8, 1}, %hw: bf16[8, 6]{6, 1}, \
%image: f32[3, 10, 10]{100, 10, 1}, %filter: f32[4, 3, 3, 3]{27, 9, 3, 1}"""

MATMUL = """%a = index %x [i0, i2] : f32[s0, 6, 8]
    %b = index %w [i2, i1] : f32[s0, 6, 8]
    %p = mul %a, %b : f32[s0, 6, 8]
    %m = reduce %p axes=(2,) combine="add" : f32[s0, 6]"""

CASES = {
    Kind.ELEMENTWISE: {
        "add": "%out = add %x, %y : f32[s0, 8]",
        "bias add": """%b = index %bias [i1] : f32[s0, 8]
            %out = add %x, %b : f32[s0, 8]""",
        "0-d op": "%out = exp %one : f32[]",
        "0-d operand": "%out = mul %x, %one : f32[s0, 8]",
        "unit axes": "%out = reshape %x : f32[s0, 1, 8]",
        "transposes that cancel": """%t = index %x [i1, i0] : f32[8, s0]
            %e = exp %t : f32[8, s0]
            %out = index %e [i1, i0] : f32[s0, 8]""",
        "copy": "%out = materialize %x : f32[s0, 8]{8, 1}",
    },
    Kind.BROADCAST: {
        "outer sum": """%a = index %rows [i0] : f32[s0, 8]
            %b = index %bias [i1] : f32[s0, 8]
            %out = add %a, %b : f32[s0, 8]""",
        "expand": "%out = index %bias [i1] : f32[s0, 8]",
        "expand in memory": "%out = view %bias offset=0 : f32[s0, 8]{0, 1}",
    },
    Kind.INJECTIVE: {
        "transpose": "%out = index %square [i1, i0] : f32[8, 8]",
        "transpose in memory": "%out = view %square offset=0 : f32[8, 8]{1, 8}",
        "reshape": "%out = reshape %x : f32[2*s0, 4]",
        "slice": "%out = index %x [i0, i1] : f32[s0, 4]",
        "flip": "%out = index %bias [-i0 + 7] : f32[8]",
        "cat": "%out = cat %x, %y axis=1 : f32[s0, 16]",
        "embedding": '%out = gather %x, %ids axes=(None, 1) failure=IndexError("") : f32[5, 8]',
        "sum with own transpose": """%t = index %square [i1, i0] : f32[8, 8]
            %out = add %square, %t : f32[8, 8]""",
    },
    Kind.REDUCE: {
        "sum": '%out = reduce %x axes=(1,) combine="add" : f32[s0]',
        "sum with sum of squares": """%out = reduce %x axes=(1,) combine="add" : f32[s0]
            %p = mul %x, %x : f32[s0, 8]
            %out2 = reduce %p axes=(1,) combine="add" : f32[s0]""",
        "weighted sum": """%b = index %bias [i1] : f32[s0, 8]
            %p = mul %x, %b : f32[s0, 8]
            %out = reduce %p axes=(1,) combine="add" : f32[s0]""",
        "mean": """%s = reduce %x axes=(0,) combine="add" : f32[8]
            %out = div %s, %one : f32[8]""",
        "max of sums": """%s = reduce %x axes=(1,) combine="add" : f32[s0]
            %out = reduce %s axes=(0,) combine="maximum" : f32[]""",
    },
    Kind.OUT_FUSABLE: {
        "matmul": MATMUL.replace("%m", "%out"),
        "matmul with epilogue": MATMUL + "\n%out = tanh %m : f32[s0, 6]",
        "matmul with casts": """%a = index %hx [i0, i2] : bf16[s0, 6, 8]
            %b = index %hw [i2, i1] : bf16[s0, 6, 8]
            %wide_a = cast %a : f32[s0, 6, 8]
            %wide_b = cast %b : f32[s0, 6, 8]
            %p = mul %wide_a, %wide_b : f32[s0, 6, 8]
            %m = reduce %p axes=(2,) combine="add" : f32[s0, 6]
            %out = cast %m implicit : bf16[s0, 6]""",
        "conv": """%a = index %image [i3, i1 + i4, i2 + i5] : f32[4, 8, 8, 3, 3, 3]
            %b = index %filter [i0, i3, i4, i5] : f32[4, 8, 8, 3, 3, 3]
            %p = mul %a, %b : f32[4, 8, 8, 3, 3, 3]
            %out = reduce %p axes=(3, 4, 5) combine="add" : f32[4, 8, 8]""",
        "max-pool": """%a = index %image [i0, 2*i1 + i3, 2*i2 + i4] : f32[3, 5, 5, 2, 2]
            %out = reduce %a axes=(3, 4) combine="maximum" : f32[3, 5, 5]""",
        "padded max-pool": """%padded = cat %bias, %bias axis=0 : f32[16]
            %a = index %padded [i0 + i1] : f32[14, 3]
            %out = reduce %a axes=(1,) combine="maximum" : f32[14]""",
        "softmax": """%top = reduce %x axes=(1,) combine="maximum" : f32[s0]
            %tops = index %top [i0] : f32[s0, 8]
            %shifted = sub %x, %tops : f32[s0, 8]
            %e = exp %shifted : f32[s0, 8]
            %sum = reduce %e axes=(1,) combine="add" : f32[s0]
            %sums = index %sum [i0] : f32[s0, 8]
            %out = div %e, %sums : f32[s0, 8]""",
    },
    Kind.OPAQUE: {
        "cumsum": '%out = scan %x axis=1 combine="add" : f32[s0, 8]',
        "external call": "%out = call %x aten.lgamma.default($0) : f32[s0, 8]{8, 1}",
    },
}


def kind_of_text(body: str) -> Kind:
    results = "%out, %out2" if "%out2" in body else "%out"
    graph = parse_graph(f"graph({INPUTS}) {{\n{body}\nreturn {results}\n}}")
    return kind_of(graph.ops, graph.outputs)


@pytest.mark.parametrize(
    ("body", "kind"),
    [pytest.param(body, kind, id=name) for kind in CASES for name, body in CASES[kind].items()],
)
def test_kind(body, kind):
    assert kind_of_text(body) is kind


def test_a_fused_op_has_the_kind_of_its_body():
    body = """%out = fused %bias : f32[]{} body(%0: f32[8]{1}) {
        %1 = reduce %0 axes=(0,) combine="add" : f32[]
        %2 = materialize %1 : f32[]{}
        return %2
    }"""
    assert kind_of_text(body) is Kind.REDUCE


def test_kinds_are_ordered_and_print_as_in_the_table():
    names = ["elementwise", "broadcast", "injective", "reduce", "out-fusable", "opaque"]
    assert [f"{kind}" for kind in sorted(CASES)] == names
