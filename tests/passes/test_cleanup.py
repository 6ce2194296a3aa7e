from expecttest import assert_expected_inline

from mfusion_backend.passes.cleanup import merge_duplicates, remove_dead
from tests.passes.snippets import after


def test_chains_of_duplicates_merge():
    before = """
        %1 = exp %0 : f32[4]
        %2 = exp %0 : f32[4]
        %3 = neg %1 : f32[4]
        %4 = neg %2 : f32[4]
        %5 = constant [1, nan] : f32[2]{1}
        %6 = constant [1, nan] : f32[2]{1}
        %7 = add %5, %6 : f32[2]
        return %3, %4, %7"""
    result = after(merge_duplicates, "%0: f32[4]{1}", before)
    assert_expected_inline(
        result,
        """\
%1 = exp %0 : f32[4]
%2 = neg %1 : f32[4]
%3 = constant [1.0, nan] : f32[2]{1}
%4 = add %3, %3 : f32[2]
return %2, %2, %4""",
    )


def test_numbers_that_only_compare_equal_stay_apart():
    before = """
        %1 = scalar 0.0 : f32[]
        %2 = scalar -0.0 : f32[]
        %3 = call %0 aten.add.Scalar($0, 1) : f32[4]{1}
        %4 = call %0 aten.add.Scalar($0, 1.0) : f32[4]{1}
        %5 = call %0 aten.add.Scalar($0, True) : f32[4]{1}
        %6 = call %0 aten.add.Scalar($0, 1) : f32[4]{1}
        return %6"""
    result = after(merge_duplicates, "%0: f32[4]{1}", before)
    assert_expected_inline(
        result,
        """\
%1 = scalar 0.0 : f32[]
%2 = scalar -0.0 : f32[]
%3 = call %0 aten.add.Scalar($0, 1) : f32[4]{1}
%4 = call %0 aten.add.Scalar($0, 1.0) : f32[4]{1}
%5 = call %0 aten.add.Scalar($0, True) : f32[4]{1}
return %3""",
    )


def test_only_ops_without_operands_merge_across_regions():
    before = """
        %1 = scalar 2.0 : f32[]  @ "" region(0, "r")
        %2 = mul %0, %1 : f32[4]  @ "" region(0, "r")
        %3 = scalar 2.0 : f32[]  @ "" region(1, "r")
        %4 = mul %0, %3 : f32[4]  @ "" region(1, "r")
        return %2, %4"""
    result = after(merge_duplicates, "%0: f32[4]{1}", before, origins=True)
    assert_expected_inline(
        result,
        """\
%1 = scalar 2.0 : f32[]  @ "" region(0, "r")
%2 = mul %0, %1 : f32[4]  @ "" region(0, "r")
%3 = mul %0, %1 : f32[4]  @ "" region(1, "r")
return %2, %3""",
    )


def test_draws_and_fallbacks_never_merge():
    before = """
        %1 = call %0 aten.rand_like.default($0) effects : f32[4]{1}
        %2 = call %0 aten.rand_like.default($0) effects : f32[4]{1}
        %3 = call %0 aten.lgamma.default($0) reason="no lowering" : f32[4]{1}
        %4 = call %0 aten.lgamma.default($0) reason="no lowering" : f32[4]{1}
        return"""
    result = after(merge_duplicates, "%0: f32[4]{1}", before)
    assert_expected_inline(
        result,
        """\
%1 = call %0 aten.rand_like.default($0) effects : f32[4]{1}
%2 = call %0 aten.rand_like.default($0) effects : f32[4]{1}
%3 = call %0 aten.lgamma.default($0) reason="no lowering" : f32[4]{1}
%4 = call %0 aten.lgamma.default($0) reason="no lowering" : f32[4]{1}
return""",
    )


def test_two_tensors_that_escape_stay_two():
    before = """
        %1 = materialize %0 : f32[4]{1}
        %2 = materialize %0 : f32[4]{1}
        %3 = materialize %0 : f32[4]{1}
        %4 = view %3 offset=0 : f32[2]{1}
        %5 = neg %1 : f32[4]
        return %2, %4, %5"""
    result = after(merge_duplicates, "%0: f32[4]{1}", before)
    assert_expected_inline(
        result,
        """\
%1 = materialize %0 : f32[4]{1}
%2 = materialize %0 : f32[4]{1}
%3 = view %2 offset=0 : f32[2]{1}
%4 = neg %1 : f32[4]
return %1, %3, %4""",
    )


def test_reads_on_both_sides_of_an_update_stay_apart():
    before = """
        %2 = view %0 offset=0 : f32[2]{1}
        %3 = neg %2 : f32[2]
        update %0, %1
        %4 = neg %2 : f32[2]
        return %3, %4"""
    result = after(merge_duplicates, "%0: f32[4]{1}, %1: f32[4]{1}", before)
    assert_expected_inline(
        result,
        """\
%2 = view %0 offset=0 : f32[2]{1}
%3 = neg %2 : f32[2]
update %0, %1
%4 = neg %2 : f32[2]
return %3, %4""",
    )


def test_dead_code_goes_but_effects_stay():
    before = """
        %1 = exp %0 : f32[4]
        %2 = call %0 aten.lgamma.default($0) reason="no lowering" : f32[4]{1}
        %3 = call %0 aten.rand_like.default($0) effects : f32[4]{1}
        %4 = neg %0 : f32[4]
        %5 = materialize %4 : f32[4]{1}
        update %0, %5
        return"""
    result = after(remove_dead, "%0: f32[4]{1}", before)
    assert_expected_inline(
        result,
        """\
%1 = call %0 aten.rand_like.default($0) effects : f32[4]{1}
%2 = neg %0 : f32[4]
%3 = materialize %2 : f32[4]{1}
update %0, %3
return""",
    )
