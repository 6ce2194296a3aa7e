import pytest
from expecttest import assert_expected_inline

from mfusion_backend.passes.canonicalize import canonicalize
from tests.passes.snippets import after


@pytest.mark.parametrize(
    ("dtype", "op", "number", "is_neutral"),
    [
        ("f32", "mul %0, %1", "1.0", True),
        ("f32", "mul %1, %0", "1.0", True),
        ("f32", "div %0, %1", "1.0", True),
        ("f32", "div %1, %0", "1.0", False),
        ("f32", "sub %0, %1", "0.0", True),
        ("f32", "sub %0, %1", "-0.0", False),
        ("f32", "add %0, %1", "-0.0", True),
        ("f32", "add %0, %1", "0.0", False),
        ("f32", "mul %0, %1", "0.0", False),
        ("i32", "add %1, %0", "0", True),
        ("i32", "sub %1, %0", "0", False),
        ("i32", "and %0, %1", "1", False),
        ("u8", "and %0, %1", "255", True),
        ("bool", "and %0, %1", "True", True),
        ("bool", "or %1, %0", "False", True),
    ],
)
def test_neutral_operands(dtype, op, number, is_neutral):
    before = f"%1 = scalar {number} : {dtype}[]\n%2 = {op} : {dtype}[4]\nreturn %2"
    assert after(canonicalize, f"%0: {dtype}[4]{{1}}", before) == (
        "return %0" if is_neutral else before
    )


@pytest.mark.parametrize(
    ("dtype", "detour", "is_lossless"),
    [
        ("bf16", "f32", True),
        ("f32", "f64", True),
        ("bool", "bf16", True),
        ("i8", "u8", True),
        ("u8", "bf16", True),
        ("i32", "f64", True),
        ("f32", "bf16", False),
        ("bf16", "f16", False),
        ("i16", "f16", False),
        ("i32", "f32", False),
        ("i64", "i32", False),
        ("u8", "bool", False),
        ("f32", "i64", False),
    ],
)
def test_cast_round_trips(dtype, detour, is_lossless):
    before = f"%1 = cast %0 implicit : {detour}[4]\n%2 = cast %1 : {dtype}[4]\nreturn %2"
    assert after(canonicalize, f"%0: {dtype}[4]{{1}}", before) == (
        "return %0" if is_lossless else before
    )


def test_division_becomes_multiplication_only_when_exact():
    before = """
        %1 = scalar -8.0 : f32[]
        %2 = div %0, %1 : f32[4]
        %3 = scalar 3.0 : f32[]
        %4 = div %2, %3 : f32[4]
        %5 = scalar 1.401298464324817e-45 : f32[]
        %6 = div %4, %5 : f32[4]
        return %6"""
    result = after(canonicalize, "%0: f32[4]{1}", before)
    assert_expected_inline(
        result,
        """\
%1 = scalar -0.125 : f32[]
%2 = mul %0, %1 : f32[4]
%3 = scalar 3.0 : f32[]
%4 = div %2, %3 : f32[4]
%5 = scalar 1.401298464324817e-45 : f32[]
%6 = div %4, %5 : f32[4]
return %6""",
    )


def test_logic_with_constants():
    before = """
        %2 = scalar True : bool[]
        %3 = or %1, %2 : bool[4]
        %4 = neg %0 : f32[4]
        %5 = neg %4 : f32[4]
        %6 = where %3, %5, %4 : f32[4]
        %7 = not %1 : bool[4]
        %8 = not %7 : bool[4]
        return %6, %8"""
    result = after(canonicalize, "%0: f32[4]{1}, %1: bool[4]{1}", before)
    assert_expected_inline(result, """return %0, %1""")


def test_index_maps_compose():
    before = """
        %1 = index %0 [i1, i0] : f32[4, s0]
        %2 = index %1 [2*i0 + 1, -i1 + s0 - 1] : f32[2, s0]
        %3 = index %1 [i1, i0] : f32[s0, 4]
        return %2, %3"""
    result = after(canonicalize, "%0: f32[s0, 4]{4, 1}", before)
    assert_expected_inline(
        result,
        """\
%1 = index %0 [-i1 + s0 - 1, 2*i0 + 1] : f32[2, s0]
return %1, %0""",
    )


def test_reshapes():
    before = """
        %1 = reshape %0 : f32[4*s0]
        %2 = reshape %1 : f32[2, 2*s0]
        %3 = reshape %1 : f32[s0, 1, 4]
        %4 = reshape %3 : f32[s0, 4]
        return %2, %3, %4"""
    result = after(canonicalize, "%0: f32[s0, 4]{4, 1}", before)
    assert_expected_inline(
        result,
        """\
%1 = reshape %0 : f32[2, 2*s0]
%2 = index %0 [i0, i2] : f32[s0, 1, 4]
return %1, %2, %0""",
    )


def test_an_index_inside_one_part_of_a_cat_reads_that_part():
    before = """
        %2 = cat %0, %1 axis=0 : f32[s0 + 4]
        %3 = index %2 [i0 + s0 + 1] : f32[2]
        %4 = index %2 [i0] : f32[2]
        return %3, %4"""
    result = after(canonicalize, "%0: f32[s0]{1}, %1: f32[4]{1}", before)
    assert_expected_inline(
        result,
        """\
%2 = cat %0, %1 axis=0 : f32[s0 + 4]
%3 = index %1 [i0 + 1] : f32[2]
%4 = index %2 [i0] : f32[2]
return %3, %4""",
    )


def test_cats_flatten_and_rejoin_slices():
    before = """
        %2 = index %0 [0] : f32[1]
        %3 = index %0 [i0 + 1] : f32[3]
        %4 = cat %3, %1, %2 axis=0 : f32[4]
        %5 = cat %4, %3 axis=0 : f32[7]
        return %5"""
    result = after(canonicalize, "%0: f32[4]{1}, %1: f32[0]{1}", before)
    assert_expected_inline(
        result,
        """\
%2 = index %0 [i0 + 1] : f32[3]
%3 = cat %2, %0 axis=0 : f32[7]
return %3""",
    )


def test_trivial_reductions():
    before = """
        %2 = reduce %0 axes=(1,) combine="add" : f32[4]
        %3 = reduce %0 axes=() combine="maximum" : f32[4, 1]
        %4 = reduce %1 axes=(1,) combine="maximum" : i8[4]
        return %2, %3, %4"""
    result = after(canonicalize, "%0: f32[4, 1]{1, 1}, %1: i8[4, 0]{1, 1}", before)
    assert_expected_inline(
        result,
        """\
%2 = index %0 [i0, 0] : f32[4]
%3 = scalar 0.0 : f32[]
%4 = add %2, %3 : f32[4]
%5 = scalar -128 : i8[]
%6 = index %5 [] : i8[4]
return %4, %0, %6""",
    )


def test_pointwise_ops_move_before_a_broadcast():
    before = """
        %2 = index %1 [i1] : bf16[s0, 4]
        %3 = cast %2 : f32[s0, 4]
        %4 = scalar 1.0 : f32[]
        %5 = index %4 [] : f32[s0, 4]
        %6 = add %3, %5 : f32[s0, 4]
        %7 = mul %0, %6 : f32[s0, 4]
        return %7"""
    result = after(canonicalize, "%0: f32[s0, 4]{4, 1}, %1: bf16[4]{1}", before)
    assert_expected_inline(
        result,
        """\
%2 = cast %1 : f32[4]
%3 = scalar 1.0 : f32[]
%4 = add %2, %3 : f32[4]
%5 = index %4 [i1] : f32[s0, 4]
%6 = mul %0, %5 : f32[s0, 4]
return %6""",
    )


def test_a_gather_becomes_an_index_only_if_provably_in_range():
    before = """
        %1 = iota : i64[s0]
        %2 = scalar 0 : i64[]
        %3 = lt %1, %2 : bool[s0]
        %4 = scalar s0 : i64[]
        %5 = add %1, %4 : i64[s0]
        %6 = where %3, %5, %1 : i64[s0]
        %7 = index %6 [i0] : i64[s0, 2]
        %8 = gather %0, %7 axes=(None, 1) failure=IndexError("") : f32[s0, 2]
        %9 = gather %0, %7 axes=(0, None) failure=IndexError("") : f32[s0, 2]
        return %8, %9"""
    result = after(canonicalize, "%0: f32[s0, 4]{4, 1}", before)
    assert_expected_inline(
        result,
        """\
%1 = iota : i64[s0]
%2 = index %1 [i0] : i64[s0, 2]
%3 = index %0 [i0, i1] : f32[s0, 2]
%4 = gather %0, %2 axes=(0, None) failure=IndexError("") : f32[s0, 2]
return %3, %4""",
    )


def test_needless_copies_and_views_go():
    before = """
        %1 = materialize %0 : f32[1, 4]{4, 1}
        %2 = view %1 offset=0 : f32[1, 4]{4, 1}
        %3 = call %2 aten.sum.default($0) : f32[]{}
        %4 = view %3 offset=0 : f32[]{}
        %5 = neg %4 : f32[]
        return %5"""
    result = after(canonicalize, "%0: f32[1, 4]{9, 1}", before)
    assert_expected_inline(
        result,
        """\
%1 = call %0 aten.sum.default($0) : f32[]{}
%2 = neg %1 : f32[]
return %2""",
    )


def test_observable_copies_stay():
    before = """
        %2 = materialize %0 : f32[4]{1}
        %3 = view %2 offset=1 : f32[2]{1}
        %4 = materialize %0 barrier : f32[4]{1}
        %5 = materialize %0 : f32[4]{1}
        %6 = call %5 aten.lgamma.default($0) reason="no lowering" : f32[4]{1}
        %7 = materialize %1 : f32[4]{1}
        %8 = add %4, %7 : f32[4]
        update %1, %6
        return %3, %8"""
    result = after(canonicalize, "%0: f32[4]{1}, %1: f32[4]{1}", before)
    assert_expected_inline(
        result,
        """\
%2 = materialize %0 : f32[4]{1}
%3 = view %2 offset=1 : f32[2]{1}
%4 = materialize %0 barrier : f32[4]{1}
%5 = materialize %0 : f32[4]{1}
%6 = call %5 aten.lgamma.default($0) reason="no lowering" : f32[4]{1}
%7 = materialize %1 : f32[4]{1}
%8 = add %4, %7 : f32[4]
update %1, %6
return %3, %8""",
    )


def test_a_snapshot_is_not_replaced_by_memory_that_changes():
    before = """
        %2 = index %0 [-i0 + 3] : f32[4]
        update %0, %1
        %3 = index %2 [-i0 + 3] : f32[4]
        return %3"""
    result = after(canonicalize, "%0: f32[4]{1}, %1: f32[4]{1}", before)
    assert_expected_inline(
        result,
        """\
%2 = index %0 [-i0 + 3] : f32[4]
update %0, %1
%3 = index %2 [-i0 + 3] : f32[4]
return %3""",
    )


def test_rules_do_not_look_across_the_edge_of_a_region():
    before = """
        %1 = neg %0 : f32[4]
        %2 = neg %1 : f32[4]  @ "aten.neg" region(0, "r")
        %3 = index %2 [i1] : f32[2, 4]  @ "aten.expand" region(0, "r")
        %4 = exp %3 : f32[2, 4]
        return %4"""
    result = after(canonicalize, "%0: f32[4]{1}", before, origins=True)
    assert_expected_inline(
        result,
        """\
%1 = neg %0 : f32[4]
%2 = neg %1 : f32[4]  @ "aten.neg" region(0, "r")
%3 = index %2 [i1] : f32[2, 4]  @ "aten.expand" region(0, "r")
%4 = exp %3 : f32[2, 4]
return %4""",
    )
