import torch
from expecttest import assert_expected_inline

from mfusion_backend.ir.builder import Builder, follow
from mfusion_backend.ir.graph import Graph
from mfusion_backend.passes.fold import MAX_STORED_BYTES, fold_constants
from tests.passes.snippets import after


def test_single_op():
    before = """
        %0 = scalar 2.0 : f32[]
        %1 = sqrt %0 : f32[]
        return %1"""
    result = after(fold_constants, "", before)
    assert_expected_inline(
        result,
        """\
%0 = scalar 1.4142135381698608 : f32[]
return %0""",
    )


def test_transpose_and_chain():
    before = """
        %0 = constant [1, 2, 3, 4, 5, 6] : f32[2, 3]{3, 1}
        %1 = index %0 [i1, i0] : f32[3, 2]
        %2 = neg %1 : f32[3, 2]
        %3 = reduce %2 axes=(1,) combine="add" : f32[3]
        return %1, %3"""
    result = after(fold_constants, "", before)
    assert_expected_inline(
        result,
        """\
%0 = constant [1.0, 4.0, 2.0, 5.0, 3.0, 6.0] : f32[3, 2]{2, 1}
%1 = constant [-5.0, -7.0, -9.0] : f32[3]{1}
return %0, %1""",
    )


def test_uniform_results_become_broadcast_scalars_at_any_shape():
    before = """
        %1 = scalar 0.0 : f32[]
        %2 = index %1 [] : f32[s0, 1000000]
        %3 = exp %2 : f32[s0, 1000000]
        %4 = constant [1, 2] : i8[2]{1}
        %5 = sub %4, %4 : i8[2]
        return %3, %5"""
    result = after(fold_constants, "%0: f32[s0, 4]{4, 1}", before)
    assert_expected_inline(
        result,
        """\
%1 = scalar 1.0 : f32[]
%2 = index %1 [] : f32[s0, 1000000]
%3 = scalar 0 : i8[]
%4 = index %3 [] : i8[2]
return %2, %4""",
    )


def test_zeros_of_both_signs_are_not_uniform():
    before = """
        %0 = constant [0.0, -0.0] : f32[2]{1}
        %1 = neg %0 : f32[2]
        return %1"""
    result = after(fold_constants, "", before)
    assert_expected_inline(
        result,
        """\
%0 = constant [-0.0, 0.0] : f32[2]{1}
return %0""",
    )


def test_exactly_the_constant_part_folds():
    before = """
        %1 = iota : i64[4]
        %2 = cast %1 : f32[4]
        %3 = mul %2, %2 : f32[4]
        %4 = add %0, %3 : f32[4]
        %5 = mul %4, %2 : f32[4]
        return %5"""
    result = after(fold_constants, "%0: f32[4]{1}", before)
    assert_expected_inline(
        result,
        """\
%1 = constant [0.0, 1.0, 2.0, 3.0] : f32[4]{1}
%2 = constant [0.0, 1.0, 4.0, 9.0] : f32[4]{1}
%3 = add %0, %2 : f32[4]
%4 = mul %3, %1 : f32[4]
return %4""",
    )


def test_shape_arithmetic():
    before = """
        %1 = scalar s0 : i64[]
        %2 = scalar 4 : i64[]
        %3 = mul %1, %2 : i64[]
        %4 = add %3, %1 : i64[]
        %5 = div %4, %2 : i64[]
        %6 = lt %1, %3 : bool[]
        %7 = lt %1, %2 : bool[]
        return %5, %6, %7"""
    result = after(fold_constants, "%0: f32[s0, 4]{4, 1}", before)
    assert_expected_inline(
        result,
        """\
%1 = scalar s0 : i64[]
%2 = scalar 4 : i64[]
%3 = scalar floordiv(5*s0, 4) : i64[]
%4 = scalar True : bool[]
%5 = lt %1, %2 : bool[]
return %3, %4, %5""",
    )


def test_size_arithmetic_that_may_wrap_or_truncate_stays():
    before = """
        %1 = scalar s0 - 3 : i64[]
        %2 = scalar 6364136223846793005 : i64[]
        %3 = mul %1, %2 : i64[]
        %4 = scalar 2 : i64[]
        %5 = div %1, %4 : i64[]
        return %3, %5"""
    result = after(fold_constants, "%0: f32[s0, 4]{4, 1}", before)
    assert_expected_inline(
        result,
        """\
%1 = scalar s0 - 3 : i64[]
%2 = scalar 6364136223846793005 : i64[]
%3 = mul %1, %2 : i64[]
%4 = scalar 2 : i64[]
%5 = div %1, %4 : i64[]
return %3, %5""",
    )


def test_a_large_expression_stays_but_its_sum_folds():
    before = """
        %0 = iota : i64[100000]
        %1 = cast %0 : f64[100000]
        %2 = reduce %1 axes=(0,) combine="add" : f64[]
        return %1, %2"""
    result = after(fold_constants, "", before)
    assert_expected_inline(
        result,
        """\
%0 = iota : i64[100000]
%1 = cast %0 : f64[100000]
%2 = scalar 4999950000.0 : f64[]
return %1, %2""",
    )


def test_a_huge_expression_is_never_evaluated():
    before = """
        %0 = iota : i64[1000000000000]
        %1 = reduce %0 axes=(0,) combine="add" : i64[]
        %2 = index %0 [5] : i64[]
        return %1, %2"""
    result = after(fold_constants, "", before)
    assert_expected_inline(
        result,
        """\
%0 = iota : i64[1000000000000]
%1 = reduce %0 axes=(0,) combine="add" : i64[]
%2 = index %0 [5] : i64[]
return %1, %2""",
    )


def test_affine_arithmetic_on_an_iota_stays():
    before = """
        %0 = iota : i64[4]
        %1 = scalar 3 : i64[]
        %2 = mul %0, %1 : i64[4]
        %3 = sub %1, %2 : i64[4]
        %4 = mul %0, %0 : i64[4]
        return %3, %4"""
    result = after(fold_constants, "", before)
    assert_expected_inline(
        result,
        """\
%0 = iota : i64[4]
%1 = scalar 3 : i64[]
%2 = mul %0, %1 : i64[4]
%3 = sub %1, %2 : i64[4]
%4 = constant [0, 1, 4, 9] : i64[4]{1}
return %3, %4""",
    )


def test_a_returned_value_is_fresh_but_a_library_call_reads_the_constant():
    before = """
        %0 = constant [1, 2] : f32[2]{1}
        %1 = neg %0 : f32[2]
        %2 = materialize %1 : f32[2]{1}
        %3 = materialize %1 : f32[2]{1}
        %4 = call %3 aten.dot.default($0, $0) : f32[]{}
        return %2, %4"""
    result = after(fold_constants, "", before)
    assert_expected_inline(
        result,
        """\
%0 = constant [-1.0, -2.0] : f32[2]{1}
%1 = materialize %0 : f32[2]{1}
%2 = constant [-1.0, -2.0] : f32[2]{1}
%3 = call %2 aten.dot.default($0, $0) : f32[]{}
return %1, %3""",
    )


def test_nothing_folds_across_a_barrier():
    before = """
        %0 = scalar 1.0 : f32[]
        %1 = materialize %0 barrier : f32[]{}
        %2 = neg %1 : f32[]
        return %2"""
    result = after(fold_constants, "", before)
    assert_expected_inline(
        result,
        """\
%0 = scalar 1.0 : f32[]
%1 = materialize %0 barrier : f32[]{}
%2 = neg %1 : f32[]
return %2""",
    )


def test_errors_are_left_for_run_time():
    before = """
        %0 = constant [1, 0] : i64[2]{1}
        %1 = cast %0 : bool[2]
        %2 = require %0, %1 failure=RuntimeError("ZeroDivisionError") : i64[2]
        %3 = div %0, %2 : i64[2]
        %4 = constant [2] : i64[1]{1}
        %5 = gather %0, %4 axes=(None,) failure=IndexError("out of range") : i64[1]
        return %3, %5"""
    result = after(fold_constants, "", before)
    assert_expected_inline(
        result,
        """\
%0 = constant [1, 0] : i64[2]{1}
%1 = constant [True, False] : bool[2]{1}
%2 = require %0, %1 failure=RuntimeError("ZeroDivisionError") : i64[2]
%3 = div %0, %2 : i64[2]
%4 = constant [2] : i64[1]{1}
%5 = gather %0, %4 axes=(None,) failure=IndexError("out of range") : i64[1]
return %3, %5""",
    )


def transposed(data, *, keep_original):
    emit = Builder()
    weight = emit("constant", data=data)
    result = emit("index", weight, shape=tuple(data.shape[::-1]), map=(follow(1), follow(0)))
    outputs = [emit("neg", result)]
    if keep_original:
        outputs.append(emit("materialize", weight, strides=data.stride()))
    return fold_constants(Graph([], emit.ops, outputs)).ops


def test_a_large_constant_folds_only_if_that_stores_no_more():
    data = torch.randn(3, MAX_STORED_BYTES)
    (folded,) = transposed(data, keep_original=False)
    assert torch.equal(folded.attrs["data"], -data.t())
    names = [op.name for op in transposed(data, keep_original=True)]
    assert names == ["constant", "index", "neg", "materialize"]


def test_a_deep_expression_does_not_overflow_the_stack():
    emit = Builder()
    x, one = emit("iota", size=3), emit("scalar", value=1, dtype=torch.int64)
    for _ in range(3000):
        x = emit("add", x, one)
    total = emit("reduce", x, combine="add", axes=(0,))
    (folded,) = fold_constants(Graph([], emit.ops, [total])).ops
    assert folded.attrs["value"] == 9003


def test_a_huge_broadcast_view_of_a_constant_is_not_evaluated():
    body = f"""%0 = constant [2.0] : f32[1]{{1}}
        %1 = view %0 offset=0 : f32[{2**24}]{{0}}
        %2 = reduce %1 axes=(0,) combine="add" : f32[]
        return %2"""
    assert "reduce" in after(fold_constants, "", body)
