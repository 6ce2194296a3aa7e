"""What `sizes` claims for all values of the symbols holds for each value tried."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from mfusion_backend.ir import sizes

A, B, SIGNED = sizes.symbol("s0"), sizes.symbol("s1"), sizes.symbol("n", positive=False)
POINTS = [
    {A: a, B: b, SIGNED: n}
    for a, b, n in itertools.product([1, 2, 3, 4, 7, 60], [1, 2, 5, 61], [-9, -1, 0, 1, 8])
]


def extend(inner):
    operations = st.sampled_from([sizes.add, sizes.sub, sizes.mul, sizes.maximum, sizes.minimum])
    divisions = st.sampled_from([sizes.floor_div, sizes.ceil_div])
    divisors = st.sampled_from([2, 3, 4, B])
    applied = st.tuples(operations, inner, inner) | st.tuples(divisions, inner, divisors)
    return applied.map(lambda call: call[0](*call[1:]))


SIZES = st.recursive(st.sampled_from([A, A, B, SIGNED]) | st.integers(-3, 5), extend, max_leaves=5)
SEEDED = settings(max_examples=200, derandomize=True, deadline=None, database=None)


def values(size):
    return [sizes.evaluate(size, point) for point in POINTS]


@SEEDED
@given(SIZES, SIZES)
def test_at_most_is_sound(a, b):
    # The tightest false claim is the one most likely to slip through.
    excess = max(x - y for x, y in zip(values(a), values(b), strict=True))
    assert not sizes.at_most(a, sizes.add(b, excess - 1))


@SEEDED
@given(SIZES, SIZES, SIZES)
def test_exact_div_is_sound(a, b, c):
    for top in (a, sizes.mul(a, b), sizes.add(sizes.mul(a, b), c)):
        quotient = sizes.exact_div(top, b)
        assert quotient is None or values(sizes.mul(quotient, b)) == values(top)


def test_at_most_proves_everyday_facts():
    half = sizes.floor_div(A, 2)
    assert sizes.at_most(1, A)
    assert sizes.at_most(A, sizes.mul(A, B))
    assert sizes.at_most(0, half)
    assert sizes.at_most(sizes.mul(2, half), A)
    assert sizes.at_most(sizes.minimum(A, B), A)
    assert not sizes.at_most(0, SIGNED)
