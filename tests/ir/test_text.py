"""The printer and the parser."""

import re
import struct
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mfusion_backend.ir import sizes
from mfusion_backend.ir.builder import Builder
from mfusion_backend.ir.evaluate import evaluate
from mfusion_backend.ir.graph import DTYPES, Graph, Location, ObjectType, Origin, Region
from mfusion_backend.ir.parse import ParseError, parse_graph, parse_graphs
from mfusion_backend.ir.syntax import DEFAULTS
from mfusion_backend.ir.text import print_graph, raw_bytes
from tests.ir.random_graphs import random_graph

SEEDED = settings(max_examples=100, derandomize=True, deadline=None, database=None)
SAMPLE = (Path(__file__).parent / "sample_v1.mfir").read_text()

EVERYTHING = """\
graph(%0: f32[s0, 4]{4, 1}, %1: size(n?), %2: object) hints(n?=-3, s0=8) {
  %3 = index %0 [-i1 + s0 - 1, 2*i0 + 1] : f32[2, s0]  @ "aten.flip" at("a b.py", 3, "y # \\"")
  %4 = index %0 [(s0 - 1)*i0, 0] : f32[2]  @ "" region(1, "r", strict, backward)
  %5 = scalar -0.0 : f32[]
  %6 = constant [1.5, nan, -inf, 0.1] : f32[2, 2]{1, 2}
  %7 = scalar floordiv(s0 + 1, 2) - 2*n?*s0**2 : i64[]
  %8 = cast %4 implicit : bf16[2]
  %9 = materialize %8 barrier : bf16[2]{1}
  %10, %11 = call %9 aten.sort.stable($0, stable=True) reason="x" unpack : bf16[2]{1}, i64[2]{1}
  %12 = gather %4, %11 axes=(None,) failure=IndexError("no") : f32[2]
  %13 = fused %0 : f32[s0, 4]{4, 1} body(%14: f32[s0, 4]{4, 1}) {
    %15 = exp %14 : f32[s0, 4]
    %16 = materialize %15 : f32[s0, 4]{4, 1}
    return %16
  }
  update %0, %13
  %17 = view %0 offset=1 : f32[s0]{4}
  %18 = call %2 operator.getitem($0, (slice(None, s0, 2), ..., [1e-05])) effects : object
  return %17, s0 + 1, None, (torch.float16,), device("cpu"), {"a": complex(1.0, -nan)}
}
"""


def test_every_construct_round_trips():
    assert print_graph(parse_graph(EVERYTHING)) == EVERYTHING
    assert "@" not in print_graph(parse_graph(EVERYTHING), origins=False)


@pytest.mark.parametrize(
    "text",
    [
        EVERYTHING.replace("\n", "\r\n"),
        "\ufeff" + EVERYTHING,
        EVERYTHING.rstrip(),
        "\n# a title\n" + EVERYTHING.replace("\n", "  # note\n\n\t\n"),
        EVERYTHING.replace("\n  ", "\n\t").replace("%", "%v"),
    ],
    ids=["crlf", "bom", "no last newline", "comments", "tabs and names"],
)
def test_untidy_text_reads_like_clean_text(text):
    assert print_graph(parse_graph(text)) == EVERYTHING


@SEEDED
@given(st.integers(0, 2**32))
def test_random_graphs_round_trip(seed):
    graph = random_graph(seed)
    parsed = parse_graph(print_graph(graph))
    assert print_graph(parsed) == print_graph(graph)
    for op, copy in zip(graph.ops, parsed.ops, strict=True):
        assert (op.origin, [x.type for x in op.results]) == (
            copy.origin,
            [x.type for x in copy.results],
        )
        if op.name not in ("scalar", "constant"):  # NaN does not equal itself
            assert {**DEFAULTS.get(op.name, {}), **op.attrs} == copy.attrs


@SEEDED
@given(st.sampled_from(DTYPES[1:]), st.binary(min_size=16, max_size=16), st.sampled_from([1, 300]))
def test_constants_keep_their_bits(dtype, content, repeats):
    emit = Builder()
    emit("constant", data=torch.frombuffer(bytearray(content * repeats), dtype=dtype))
    emit("scalar", value=struct.unpack("d", content[:8])[0], dtype=torch.float64)
    constant, scalar = parse_graph(print_graph(Graph([], emit.ops, []))).ops
    assert raw_bytes(constant.attrs["data"]) == content * repeats
    assert struct.pack("d", scalar.attrs["value"]) == content[:8]


@SEEDED
@given(st.text() | st.sampled_from(["i0", "inf", "max", '")\n}']))
def test_any_name_stays_text(name):
    emit = Builder()
    emit.origin = Origin(name, Location(name, 1, name), Region(0, name))
    emit("iota", size=sizes.symbol(name))
    (op,) = parse_graph(print_graph(Graph([], emit.ops, []))).ops
    assert (op.origin, op.attrs) == (emit.origin, emit.ops[0].attrs)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("%1 = frob %0 : f32[4]", "line 2, column 6: unknown op 'frob'"),
        ("%1 = neg %7 : f32[4]", "line 2, column 10: %7 is not defined"),
        ("%0 = neg %0 : f32[4]", "line 2, column 1: %0 is defined twice"),
        (
            "%1 = neg %0 : f32[5]",
            "line 2, column 6: neg: has the types f32[5], but its rule gives f32[4]",
        ),
        ("%1 = neg %0 : f32[4", "line 2, column 20: expected ']', found the end of the line"),
        ("%1 = neg %0 : float[4]", "unknown type 'float'"),
        ("%1 = reduce %0 : f32[]", "wrong operands or attributes"),
        ("%1 = cat %0 axis=0.5 : f32[4]", "axis cannot be 0.5"),
        ("%1 = index %0 [i0*i0] : f32[2]", "axes are not multiplied"),
        ("%1 = constant [1] : f32[2]{1}", "its data has length 1, but its type needs 2"),
        ("%1 = constant [1.5] : i8[1]{1}", "its data does not fit its type"),
        ("%1 = constant ... : f32[2]{1}", "left out when the graph was printed"),
        ("%1 = constant [1, 2] : f32[2]{99999999999}", "the constants take more than"),
        ("%1 = call json.loads() : object", "neither a loaded operator nor a function"),
        ("%1 = call torch.hub.load() : object", "neither a loaded operator nor a function"),
        ("%1 = call aten.add.overloads() : object", "neither a loaded operator nor a function"),
        ("%1 = iota : i64[" + "(" * 99 + "]", "nested more than 32 deep"),
        ("%1 = iota : i64[" + "9" * 99 + "]", "more than 40 digits"),
        ("%1 = iota : i64[s0**99]", "an exponent is between 1 and 16"),
        ("%1 = iota : i64[" + "*".join(f"(s{n} + 1)" for n in range(20)) + "]", "than 256 terms"),
        ("%1 = iota : i64[s0**16*s0]", "multiplies more than 16 symbols"),
        ("%1 = iota : i64[max(max(2, 3)**16, 1)**16]", "multiplies more than 16 symbols"),
        (f"%1 = index %0 [0] : f32[{2**32}, {2**31}]", "counted in 63 bits"),
        ("%1 = constant [1] : qint8[1]{1}", "cannot hold torch.qint8"),
        ('fused %0 body "k"', 'no kernel "k" comes before this graph'),
        ("%1 = fused : object body() {\nreturn 1\n}", "a kernel returns only tensors"),
        ('%1 = neg %0 : f32[4] @ "aten', "a string is not closed"),
    ],
)
def test_errors_say_what_and_where(line, message):
    with pytest.raises(ParseError, match=re.escape(message)):
        parse_graph(f"graph(%0: f32[4]{{1}}) {{\n{line}\nreturn\n}}")


@pytest.mark.parametrize(
    "name",
    [
        *("torch.load", "torch.save", "torch.compile", "torch.from_file", "torch.set_num_threads"),
        *("operator.call", "operator.attrgetter", "operator.__getitem__", "os.system"),
        *("aten.from_file.default", "aten.save", "debugprims.load_tensor.default", "prim.Print"),
        *("higher_order.flat_apply", "load_library.__call__", "aten.add.__class__", "aten.name"),
    ],
)
def test_text_cannot_call_what_opens_files_or_runs_python(name):
    for call in (f"{name}()", f"higher_order.with_effects(None, {name})"):
        with pytest.raises(ParseError, match="neither a loaded operator nor a function"):
            parse_graph(f"graph() {{\n%0 = call {call} : object\nreturn\n}}")


@pytest.mark.parametrize(
    "name",
    ["aten.mm.default", "aten.mm", "torch.mm", "torch.sym_max", "math.sqrt", "mfusion.copy_into"],
)
def test_targets_that_text_may_call(name):
    text = f"graph() {{\n  %0 = call {name}() : object\n  return\n}}\n"
    assert print_graph(parse_graph(text)) == text


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("hints(s0=8)", "hints(s0=0)", "line 2, column 63: s0 cannot be 0"),
        (
            "scalar floordiv(s0 + 1, 2) + n?",
            "scalar -0.0",
            "line 17, column 10: scalar: torch.int64",
        ),
        (
            "%9 = scalar floordiv(s0",
            "%9 = scalar floordiv(s7",
            "line 17, column 10: scalar: no input",
        ),
        ("bf16", "float8_e5m2", "line 13, column 8: fused: only calls take torch.float8_e5m2"),
        (
            "  return %6",
            "  update %0, %6\n  return %6",
            "line 8, column 3: update: cannot be inside",
        ),
        ("return %14, %16", "return %15", "line 43, column 3: output 0 is not in memory"),
        ("graph ", 'kernel "k"() {\nreturn\n}\ngraph ', "does not launch this kernel"),
    ],
)
def test_a_broken_rule_has_a_line_and_a_column(old, new, message):
    with pytest.raises(ParseError, match=re.escape(message)):
        parse_graphs(SAMPLE.replace(old, new))


def test_the_first_stored_sample_still_reads_and_computes():
    launches, primitives = parse_graphs(SAMPLE)
    x = torch.arange(12.0).reshape(3, 4).bfloat16()
    ordered, total, size, nothing = evaluate(launches, [x, 5])
    assert (ordered.tolist(), total.item(), size, nothing) == ([18, 10, 2], 21, 4, None)
    assert x[1].tolist() == [4, 10, -3, 0]
    numbers, bits = evaluate(primitives, [torch.arange(6.0).reshape(2, 3), torch.tensor([2, 1])])
    assert numbers.tolist() == [3, 1, 1, 24, 7]
    assert torch.equal(bits, numbers.view(torch.int32))


def test_a_file_cut_short_is_a_parse_error():
    for end in range(0, len(EVERYTHING) - 2, 7):
        with pytest.raises(ParseError):
            parse_graph(EVERYTHING[:end])


def test_a_python_function_prints_but_does_not_parse():
    emit = Builder()
    emit("call", target=re.compile, args=(), kwargs={}, types=(ObjectType(),))
    text = print_graph(Graph([], emit.ops, []))
    assert 'call opaque("compile")()' in text
    with pytest.raises(ParseError, match="has no text form"):
        parse_graph(text)
