from expecttest import assert_expected_inline

from mfusion_backend.passes.precision import keep_fp32
from tests.passes.snippets import after


def test_an_implicit_rounding_is_skipped_through_views():
    before = """
        %1 = cast %0 implicit : bf16[4]
        %2 = reshape %1 : bf16[2, 2]
        %3 = index %2 [i1, i0] : bf16[2, 2]
        %4 = cast %3 : f32[2, 2]
        return %4"""
    result = after(keep_fp32, "%0: f32[4]{1}", before)
    assert_expected_inline(
        result,
        """\
%1 = reshape %0 : f32[2, 2]
%2 = index %1 [i1, i0] : f32[2, 2]
return %2""",
    )


def test_other_readers_still_see_the_rounded_value():
    before = """
        %1 = cast %0 implicit : f16[4]
        %2 = cast %1 : f32[4]
        %3 = exp %2 : f32[4]
        return %1, %3"""
    result = after(keep_fp32, "%0: f32[4]{1}", before)
    assert_expected_inline(
        result,
        """\
%1 = cast %0 implicit : f16[4]
%2 = exp %0 : f32[4]
return %1, %2""",
    )


def test_the_users_own_cast_and_a_barrier_still_round():
    before = """
        %1 = cast %0 : bf16[4]
        %2 = cast %1 : f32[4]
        %3 = cast %2 implicit : bf16[4]
        %4 = materialize %3 barrier : bf16[4]{1}
        %5 = cast %4 : f32[4]
        return %5"""
    result = after(keep_fp32, "%0: f32[4]{1}", before)
    assert_expected_inline(
        result,
        """\
%1 = cast %0 : bf16[4]
%2 = cast %1 : f32[4]
%3 = cast %2 implicit : bf16[4]
%4 = materialize %3 barrier : bf16[4]{1}
%5 = cast %4 : f32[4]
return %5""",
    )
