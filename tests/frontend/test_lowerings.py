import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import mfusion_backend
from mfusion_backend.backend import Compiler
from mfusion_backend.options import Options
from tests.frontend.op_table import FAMILIES
from tests.support import assert_compiled, compile_with_report

SPECIAL = [0.0, -0.0, 0.1, -0.5, 1.0, -1.0, 1.5, 2.5, -3.0, 7.3, -41.0, 1e-3, 300.0]
SPECIAL += [math.inf, -math.inf, math.nan]
TOLERANCE = {torch.bfloat16: 2e-2, torch.float16: 2e-3, torch.float32: 1e-5, torch.float64: 1e-12}


def operands(shape, dtype):
    if shape is not None:
        return [(torch.randn(shape) * 2).to(dtype) for _ in range(2)]
    if dtype.is_floating_point:
        values = torch.tensor(SPECIAL, dtype=dtype)
    else:
        values = torch.tensor([0, 1, -1, 2, -3, 7, 100, 127, -127, 2**40 + 1]).to(dtype)
    return [grid.contiguous() for grid in torch.meshgrid(values, values, indexing="ij")]


def batched(family):
    def function(a, b):
        return [[op(a, b) for op in ops.values()] for ops in (family.exact, family.close)]

    return function


def compare(family, got, want):
    faults = []
    for ops, mine, eager in zip((family.exact, family.close), got, want, strict=True):
        for name, *results in zip(ops, mine, eager, strict=True):
            for number, (x, y) in enumerate(zip(*map(tree_leaves, results), strict=True)):
                tolerance = 0 if ops is family.exact else TOLERANCE.get(y.dtype, 0)
                try:
                    torch.testing.assert_close(x, y, rtol=tolerance, atol=tolerance, equal_nan=True)
                    if not tolerance and y.is_floating_point():
                        assert torch.equal(x.signbit() & (x == 0), y.signbit() & (y == 0)), "sign"
                except AssertionError as error:
                    faults.append(f"{name} {number}: {' '.join(str(error).split())}")
    assert not faults, "\n".join(faults)


def check_family(family, inputs):
    function, results = batched(family), []
    report = mfusion_backend.explain(lambda a, b: results.extend(function(a, b)), *inputs)
    compare(family, results, function(*inputs))
    assert report.kernels and not report.fallbacks and not report.library_calls


def compile_without_calls(function, **options):
    """`explain` reports on one forward pass; this checks backward and dynamic graphs too."""

    def expect_no_calls(compiled):
        assert not [op.origin.aten for op in compiled.graph.ops if op.name == "call"]

    backend = Compiler(Options(), expect_no_calls)
    return torch.compile(function, backend=backend, fullgraph=True, **options)


@pytest.mark.parametrize(
    ("name", "dtype"), [(n, dtype) for n, f in FAMILIES.items() for dtype in f.dtypes], ids=str
)
def test_results(name, dtype):
    check_family(FAMILIES[name], operands(FAMILIES[name].shape, dtype))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["searches", "vectors", "bags", "sampling", "antialiasing"])
def test_results_on_each_machine(name, machine):
    function, inputs = batched(FAMILIES[name]), operands(FAMILIES[name].shape, torch.float32)
    compiled, report = compile_with_report(function)
    compare(FAMILIES[name], compiled(*inputs), function(*inputs))
    assert_compiled(report)


@pytest.mark.parametrize("name", [name for name, f in FAMILIES.items() if f.dynamic])
def test_dynamic_shapes(name):
    family = FAMILIES[name]
    function = batched(family)
    compiled = compile_without_calls(function, dynamic=True)
    first = family.shape or (3, 17)
    for shape in (first, (first[0] + 2, *first[1:])):
        inputs = operands(shape, family.dtypes[0])
        compare(family, compiled(*inputs), function(*inputs))


@pytest.mark.parametrize("name", [name for name, f in FAMILIES.items() if f.differentiable])
def test_gradients(name):
    """Each op gets its own copy of the inputs, so that a fault names its op."""
    family = FAMILIES[name]
    ops = [*family.exact.items(), *family.close.items()]
    values = operands(family.shape, torch.float32)

    def function(inputs):
        return [op(a, b) for (_, op), (a, b) in zip(ops, inputs, strict=True)]

    gradients = []
    for run in (compile_without_calls(function), function):
        inputs = [[x.clone().requires_grad_() for x in values] for _ in ops]
        results = [y for y in tree_leaves(run(inputs)) if y.requires_grad]
        seeds = [torch.arange(y.numel()).view(y.shape).cos() for y in results]
        torch.autograd.backward(results, seeds)
        pairs = [[torch.zeros_like(x) if x.grad is None else x.grad for x in p] for p in inputs]
        gradients.append({name: pair for (name, _), pair in zip(ops, pairs, strict=True)})
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("shape", [(), (0, 3)], ids=["0-d", "empty"])
@pytest.mark.parametrize("name", ["arithmetic", "integers"])
def test_degenerate_shapes(name, shape):
    check_family(FAMILIES[name], operands(shape, FAMILIES[name].dtypes[0]))


def test_norm_gradients_with_fp32_parameters_and_a_half_input(reference):
    def function(x, weights):
        return (
            F.layer_norm(x, (16,), weights[0])
            + F.batch_norm(x, None, None, weights[1], training=True)
            + F.group_norm(x, 4, weights[2])
        )

    x, seed = (torch.randn(8, 16, 16) + 20).bfloat16(), torch.randn(8, 16, 16).bfloat16()
    weights = torch.randn(3, 16, requires_grad=True)
    got = torch.autograd.grad(reference.compile(function)(x, weights), weights, seed)
    want = torch.autograd.grad(function(x.float(), weights), weights, seed.float())
    torch.testing.assert_close(got, want, rtol=0, atol=0.1)


def test_max_pool_finds_the_first_tie_and_the_last_nan(reference):
    x = torch.randint(0, 2, (1, 3, 6, 6)).float()
    x[0, 1], x[0, 2, :2, :3] = -math.inf, math.nan
    reference.check(lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True), x)


def test_whole_factor_upsampling_needs_no_gather(reference):
    reference.check(lambda x: F.interpolate(x, scale_factor=(2, 3)), torch.randn(1, 2, 3, 4))
    assert not reference.ops("gather")


@pytest.mark.parametrize("how", [lambda x: {"scale_factor": 2}, lambda x: {"size": 3 * x.size(2)}])
def test_nor_does_it_where_sizes_vary(reference, how):
    def upsample(x):
        return F.interpolate(x, **how(x), mode="nearest-exact")

    compiled = reference.compile(upsample, dynamic=True)
    for x in (torch.randn(2, 3, 4), torch.randn(3, 2, 7)):
        assert torch.equal(compiled(x), upsample(x))
    assert not reference.ops("gather")


def test_a_variance_is_accurate_far_from_zero(reference):
    x = (1e7 + torch.randint(0, 2, (4, 64))).float()
    x[1], x[2, 0] = 0.1, math.inf
    reference.check(lambda x: (x.var(1), x.std(1, correction=0)), x)


INDEXED = {
    "embedding": lambda x, i: F.embedding(i, x),
    "index": lambda x, i: x[i],
    "index_put": lambda x, i: x.index_put((i,), x[0]),
    "index_select rows": lambda x, i: x.index_select(0, i),
    "index_select columns": lambda x, i: x.index_select(1, i),
    "index_select flat": lambda x, i: x[0].index_select(0, i),
    "index_add": lambda x, i: x.index_add(0, i, x[:1]),
    "index_add flat": lambda x, i: x[0].index_add(0, i, x[0, :1]),
    "index_copy": lambda x, i: x.index_copy(0, i, x[:1]),
    "gather": lambda x, i: x.gather(0, i[None]),
    "scatter": lambda x, i: x.scatter(0, i[None], 1.0),
    "take": lambda x, i: x[0].take(i),
    "embedding_bag": lambda x, i: F.embedding_bag(i[None], x),
    "max_unpool": lambda x, i: F.max_unpool2d(x[None, :1, :1], i[None, None], 2),
    "nll_loss": lambda x, i: F.nll_loss(x[:1], i),
    "division": lambda x, i: 7 // (i - 4),
}


@pytest.mark.parametrize("name", INDEXED)
def test_errors_have_eagers_type(name):
    def outcome(function, position):
        try:
            return function(x, torch.tensor([position])).tolist()
        except (IndexError, RuntimeError) as error:
            return type(error)

    x, compiled = torch.randn(4, 4), compile_without_calls(INDEXED[name])
    for position in (4, -1, -5, 3):
        assert outcome(compiled, position) == outcome(INDEXED[name], position)
