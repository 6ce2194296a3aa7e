import re

import pytest

from mfusion_backend.errors import InvalidIR
from mfusion_backend.ir.parse import parse_graph
from mfusion_backend.ir.verify import verify


def graph(body):
    return parse_graph(f"graph(%0: f32[4]{{1}}) {{\n{body}\n}}")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("%1 = neg %0 : f32[4]\nreturn %1", "output 0 is not in memory"),
        (
            "%1 = constant [1] : f32[1]{1}\n%2 = view %1 offset=0 : f32[]{}\nreturn %0, %2",
            "output 1 is a constant",
        ),
        (
            '%1 = index %0 [2*i0] : f32[3] @ "aten.slice" at("m.py", 7, "")\nreturn',
            "op 0 (index, aten.slice, m.py:7): reads 0 to 4 along axis 0, of size 4",
        ),
        ("%1 = index %0 [-i0] : f32[2]\nreturn", "reads -1 to 0"),
        ("%1 = iota : i64[s0]\nreturn", "op 0 (iota): no input gives a value to s0"),
        ("return s1 + 1", "no input gives a value to s1"),
        ("%1 = scalar 300 : u8[]\nreturn", "torch.uint8 cannot hold 300"),
        ("%1 = call %0 aten.neg.default($1) : f32[4]{1}\nreturn", "has no operand 1"),
        (
            "%1 = materialize %0 : f32[4]{1}\n%2 = view %1 offset=1 : f32[4]{1}\nreturn",
            "op 1 (view): leaves its base",
        ),
        (
            "fused %0 body(%1: f32[4]{1}) {\n%2 = iota : i64[s0]\nreturn\n}\nreturn",
            "op 0 (fused): op 0 (iota)",
        ),
    ],
)
def test_broken_rules(body, message):
    with pytest.raises(InvalidIR, match=re.escape(message)):
        verify(graph(body))


def test_a_use_before_its_definition():
    broken = graph("%1 = neg %0 : f32[4]\n%2 = exp %1 : f32[4]\nreturn")
    broken.ops.reverse()
    with pytest.raises(InvalidIR, match=r"op 0 \(exp\): operand 0 is used before it is defined"):
        verify(broken)


def test_a_stale_result_type():
    broken = graph("%1 = cast %0 : i8[4]\n%2 = neg %0 : f32[4]\nreturn")
    broken.ops[1] = broken.ops[1].with_operands(broken.ops[0].results)
    with pytest.raises(
        InvalidIR, match=re.escape("has the types f32[4], but its rule gives i8[4]")
    ):
        verify(broken)
