import itertools
import operator

import pytest
import torch

from mfusion_backend.errors import InvalidIR
from mfusion_backend.ir import reference
from mfusion_backend.ir.evaluate import evaluate
from mfusion_backend.ir.graph import UNSIGNED_TYPES, Failure
from mfusion_backend.ir.parse import parse_graph
from mfusion_backend.ir.verify import verify

FAILURE = Failure(IndexError, "out of range")


def run(text, *inputs):
    graph = parse_graph(text)
    verify(graph)
    return evaluate(graph, inputs)


def test_symbols_are_bound_from_inputs_and_from_results_of_calls():
    text = """graph(%0: f32[2*s0 + 1]{s1}, %1: size(n?)) {
        %2 = call %0 aten.nonzero.default($0) reason="data-dependent" : i64[u0?, 1]{1, 1}
        return s0, s1, n?, u0?
    }"""
    assert run(text, torch.arange(21.0)[::3], -5) == [3, 3, -5, 6]


@pytest.mark.parametrize("x", [torch.ones(5), torch.ones(4).int(), torch.ones(8)[::2], 4])
def test_an_input_of_another_type_is_refused(x):
    with pytest.raises(ValueError, match="input 0 is"):
        run("graph(%0: f32[4]{1}) {\nreturn\n}", x)


def test_views_see_an_update_and_computed_values_do_not():
    text = """graph(%0: f32[4]{1}, %1: f32[4]{1}) {
        %2 = view %0 offset=1 : f32[2]{2}
        %3 = index %0 [i0] : f32[4]
        update %0, %1
        %4 = materialize %3 : f32[4]{3}
        return %2, %4
    }"""
    x = torch.zeros(6)[2:]
    view, snapshot = run(text, x, torch.arange(4.0))
    assert (view.tolist(), view.data_ptr()) == ([1, 3], x[1:].data_ptr())
    assert (snapshot.tolist(), snapshot.stride()) == ([0] * 4, (3,))


def test_fused_bodies_and_calls_with_several_results():
    text = """graph(%0: f32[s0]{1}) {
        %1 = fused %0 : f32[s0 - 1]{1} body(%2: f32[s0]{1}) {
            %3 = index %2 [-i0 + i1 + s0 - 2] : f32[s0 - 1, 2]
            %4 = reduce %3 axes=(1,) combine="add" : f32[s0 - 1]
            %5 = materialize %4 : f32[s0 - 1]{1}
            return %5
        }
        %6, %7 = call %1 aten.max.dim($0, 0) unpack : f32[]{}, i64[]{}
        return %1, %6, %7
    }"""
    assert [x.tolist() for x in run(text, torch.tensor([1.0, 8, 2, 4]))] == [[6, 10, 9], 10, 1]


def test_a_symbolic_index_map_is_checked_at_run_time():
    with pytest.raises(InvalidIR, match="reads 0 to 3 along an axis of size 2"):
        run("graph(%0: f32[s0]{1}) {\n%1 = index %0 [i0] : f32[4]\nreturn\n}", torch.ones(2))


@pytest.mark.parametrize("index", [-1, 3])
def test_an_index_out_of_range_raises(index):
    with pytest.raises(IndexError, match="out of range"):
        reference.gather(torch.ones(3), torch.tensor([index]), axes=(None,), failure=FAILURE)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8, torch.uint64])
@pytest.mark.parametrize(
    ("combine", "expected"),
    [(None, [3, 2, 5]), ("add", [9, 2, 7]), ("mul", [24, 2, 10]), ("maximum", [4, 2, 5])],
)
def test_scatter_writes_in_order(dtype, combine, expected):
    base, values = torch.tensor([[2, 2, 2], [4, 5, 3]], dtype=dtype)
    attrs = {"axes": (None,), "combine": combine, "failure": FAILURE}
    assert reference.scatter(base, values, torch.tensor([0, 2, 0]), **attrs).tolist() == expected
    assert base.tolist() == [2, 2, 2]


@pytest.mark.parametrize("dtype", UNSIGNED_TYPES)
def test_unsigned_arithmetic_matches_python(dtype):
    modulus = torch.iinfo(dtype).max + 1
    pairs = list(itertools.product([1, 3, modulus // 2, modulus - 1], repeat=2))
    a, b = torch.tensor(pairs, dtype=dtype).t()
    functions = {"sub": operator.sub, "mul": operator.mul, "div": operator.floordiv}
    functions |= {"rem": operator.mod, "lt": operator.lt, "maximum": max}
    for name, function in functions.items():
        expected = [function(*pair) % modulus for pair in pairs]
        assert reference.pointwise(name, a, b).tolist() == expected, name
    assert reference.reduce(b, combine="maximum", axes=(0,)).item() == modulus - 1
    assert reference.reduce(b[:0], combine="minimum", axes=(0,)).item() == modulus - 1
    sums = [total % modulus for total in itertools.accumulate(b.tolist())]
    assert reference.scan(b, combine="add", axis=0).tolist() == sums
