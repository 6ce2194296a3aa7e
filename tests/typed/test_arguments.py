"""Declarations, and the launcher's checks of a call."""

from typing import Literal

import pytest
import torch

import mfusion_backend
from mfusion_backend import ArgumentError, OptionError
from mfusion_backend import typing as mt
from tests.typed.programs import N, Pair, T, assert_native, kernels_of, python_calls


def gated(x: mt.Tensor([N, 8], T), /, y: mt.Tensor([N, mt.DimVar(8)], T), *, bias: mt.Tensor([8])):
    return (x * y).relu() + bias


@pytest.fixture(scope="module")
def fast():
    return mfusion_backend.compile(gated)


@pytest.mark.parametrize("dtype", T.dtypes)
@pytest.mark.parametrize("rows", [0, 1, 2, 67])
def test_every_size_and_dtype_runs_without_python(fast, rows, dtype):
    x, y, bias = *torch.randn(2, rows, 8, dtype=dtype), torch.randn(8)
    with python_calls() as names:
        result = fast(x, bias=bias, y=y)
    assert not names
    torch.testing.assert_close(result, gated(x, y, bias=bias), rtol=0, atol=0)
    assert rows == 0 or len(kernels_of(fast, x, y, bias=bias)) == 1


def test_any_strides(fast):
    negated = torch.randn(1, dtype=torch.complex64).conj().imag
    for x in (torch.randn(8, 3).t(), torch.randn(3, 20)[:, 1:17:2], negated.expand(3, 8)):
        y, bias = torch.randn(8).expand(3, 8), torch.randn(16)[8:]
        torch.testing.assert_close(fast(x, y, bias=bias), gated(x, y, bias=bias))


class Subclass(torch.Tensor):
    pass


GOOD = torch.ones(3, 8)


@pytest.mark.parametrize(
    ("y", "came"),
    [
        (torch.ones(4, 8), "Tensor([4, 8], float32): N is 4 here, but 3 in argument 'x'"),
        (torch.ones(3, 9), "Tensor([3, 9], float32): axis 1 has another size"),
        (torch.ones(8), "Tensor([8], float32): the number of axes differs"),
        (GOOD.double(), "Tensor([3, 8], float64): the dtype differs"),
        (GOOD.bfloat16(), "Tensor([3, 8], bfloat16): argument 'x' made T torch.float32"),
        (GOOD.to("meta"), "Tensor([3, 8], float32, device=meta): it must be a plain"),
        (GOOD.to_sparse(), "Tensor([3, 8], float32, torch.sparse_coo): it must be a plain"),
        (GOOD.as_subclass(Subclass), "Subclass([3, 8], float32): it must be a plain"),
        ([1.0], "list [1.0]"),
    ],
)
def test_a_mismatch_names_the_argument_the_declaration_and_what_came(fast, y, came):
    with pytest.raises(ArgumentError) as raised:
        fast(GOOD, y, bias=GOOD[0])
    declared = "gated() argument 'y' is declared Tensor([N, 8], T: float32 | bfloat16), but got "
    assert str(raised.value).startswith(declared + came)


@pytest.mark.parametrize(
    ("count", "keywords", "message"),
    [
        (3, "", "takes 2 positional arguments, but 3 were given"),
        (2, "", r"is missing argument 'bias': Tensor\(\[8\], float32\)"),
        (2, "y", "got argument 'y' twice"),
        (0, "x", "takes argument 'x' by position only"),
        (2, "z", r"has no argument 'z'; it takes \(x, y, bias\)"),
    ],
)
def test_a_wrong_call(fast, count, keywords, message):
    with pytest.raises(TypeError, match=message):
        fast(*[GOOD] * count, **dict.fromkeys(keywords, GOOD))


def test_numbers():
    def f(x: mt.Tensor([4], "int64"), scale: float, shift: int = 3):
        return x * scale + shift, x * shift

    fast, x = mfusion_backend.compile(f), torch.arange(4)
    for arguments in [(0.1,), (-2.5, 0), (1.0, 1), (3.0, -7), (0.0, 1 << 40)]:
        assert_native(fast, f, x, *arguments)
    assert len(kernels_of(fast, x, 0.5)) == 1
    with pytest.raises(ArgumentError, match=r"'shift' is declared int, but got float 1\.5"):
        fast(x, 1.0, 1.5)


def test_constants_options_and_containers():
    def f(
        pair: tuple[Pair, dict(n=mt.DimVar("n", min=2, max=9))],  # noqa: C408
        how: Literal["sum", "amax"],
        mask: Pair | None = None,
        axis=0,
    ):
        x = pair[0] if mask is None else pair[0] * mask
        return getattr(x, how)(axis) * pair[1]["n"]

    fast, x = mfusion_backend.compile(f), torch.randn(2, 4)
    for arguments in [((x, {"n": 3}), "sum"), ([x, {"n": 9}], "amax", x, 0)]:
        torch.testing.assert_close(fast(*arguments), f(*arguments))
    with pytest.raises(ArgumentError, match=r"'pair\[1\]\['n'\]'.*n is 10 here.*at most 9"):
        fast((x, {"n": 10}), "sum")
    with pytest.raises(ArgumentError, match=r"declared 'sum' \| 'amax', but got str 'mean'"):
        fast((x, {"n": 3}), "mean")
    with pytest.raises(ArgumentError, match="'axis' is declared 0, but got bool False"):
        fast((x, {"n": 3}), "sum", axis=False)


def test_a_decorator_with_string_annotations():
    width = 4

    @mfusion_backend.compile(options={"precision": "fast"})
    def f(x: "mt.Tensor([2, width])", negate: "bool" = False):
        """Its own words."""
        return -x if negate else x + 1

    assert (f.__name__, f.__doc__) == ("f", "Its own words.")
    assert_native(f, f.__wrapped__, torch.randn(2, 4), True)


def unannotated(x): ...
def vague(x: torch.Tensor): ...
def misspelled(x: "mt.Tensor([Q])"): ...  # noqa: F821
def clashing(x: mt.Tensor([N]), y: mt.Tensor([mt.DimVar("N", max=4)])): ...


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: mfusion_backend.compile(unannotated), r"'x' of unannotated\(\) has no annotation"),
        (lambda: mfusion_backend.compile(vague), "annotated Tensor, which does not say"),
        (lambda: mfusion_backend.compile(misspelled), "name 'Q' is not defined"),
        (lambda: mfusion_backend.compile(clashing), "two sizes named N"),
        (lambda: mfusion_backend.compile(torch.nn.ReLU), "an instance of nn.Module"),
        (lambda: mfusion_backend.compile(gated, options={"fuse": 1}), "no option 'fuse'"),
        (lambda: mt.Tensor(["N", 4]), 'or a DimVar\\("N"\\), not'),
        (lambda: mt.Tensor([4], "fp32"), "'fp32' is not a dtype"),
        (lambda: mfusion_backend.compile(gated, GOOD), "takes no example inputs"),
        (lambda: mfusion_backend.compile(torch.nn.ReLU()), "compile a function that calls the"),
        (lambda: mt.Tensor[N, 4], "called, not indexed"),
        (lambda: mt.Tensor([2 * N]), "its own DimVar"),
        (lambda: mt.DTypeVar("float32", "float16"), "takes a name and dtypes"),
        (lambda: mt.DTypeVar("T"), "takes a name and dtypes"),
        (lambda: mt.DimVar("N", min=4, max=2), "min <= typical <= max"),
    ],
)
def test_a_mistaken_declaration(mistake, message):
    with pytest.raises((TypeError, ValueError, OptionError), match=message):
        mistake()
