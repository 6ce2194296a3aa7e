import subprocess
import sys
import warnings

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from mfusion_backend import fuse
from mfusion_backend.errors import FusionError, FusionWarning


def region_of(reference, primitive):
    (op,) = reference.ops(primitive)
    return op.origin.region


def test_only_ops_inside_are_tagged(reference):
    def function(x):
        y = x.exp()
        with fuse.by_register(name='any "text"\n', strict=True):
            y = y.sin().cos()
        return y.tanh()

    reference.check(function, torch.randn(5))
    region = region_of(reference, "sin")
    assert (region.name, region.strict, region.backward) == ('any "text"\n', True, False)
    assert region_of(reference, "cos") == region
    assert region_of(reference, "exp") is region_of(reference, "tanh") is None


def test_each_entry_is_a_distinct_region(reference):
    @fuse.by_register
    def decorated(x):
        return x.sin()

    def function(x):
        reused = fuse.by_register("same")
        for _ in range(2):
            with fuse.by_register("same"):
                x = x.sin()
            with reused:
                x = x.sin()
        return decorated(decorated(x))

    reference.check(function, torch.randn(5))
    regions = [op.origin.region for op in reference.ops("sin")]
    assert len(set(regions)) == 6
    assert [region.name for region in regions] == ["same"] * 4 + ["decorated"] * 2


def test_nested_regions_belong_to_the_outermost(reference):
    def function(x):
        @fuse.by_register
        def bare(y):
            return y.exp()

        @fuse.by_register(name="called")
        def named(y):
            return y.tanh()

        with fuse.by_register("outer"):
            with fuse.by_register("inner", strict=True):
                x = bare(x.sin())
            x = x.cos()
        return named(x)

    reference.check(function, torch.randn(5))
    (region,) = {region_of(reference, name) for name in ("sin", "exp", "cos")}
    assert (region.name, region.strict) == ("outer", False)
    assert region_of(reference, "tanh").name == "called"


def test_an_unnamed_block_is_named_after_its_line(reference):
    def function(x):
        with fuse.by_register():
            return x.sin()

    reference.check(function, torch.randn(5))
    line = function.__code__.co_firstlineno + 1
    assert region_of(reference, "sin").name == f"test_regions.py:{line}"


def test_a_decorated_method_keeps_its_name_and_self(reference):
    class Scale(torch.nn.Module):
        @fuse.by_register(strict=True)
        def forward(self, x, *, factor=2):
            return x.sin() * factor

    reference.check(Scale(), torch.randn(5))
    assert region_of(reference, "sin").name == Scale.forward.__name__ == "forward"


def test_decorated_functions_do_not_share_a_recompile_limit(reference):
    for name in "abcdefghij":
        reference.compile(fuse.by_register(name)(lambda x: x.sin()))(torch.ones(2))
    assert len(reference.graphs) == 10


def test_backward_ops_get_a_lenient_region(reference):
    def function(x):
        with fuse.by_register("gate", strict=True):
            y = x * 2
            return y.sin() * y.exp()

    reference.compile(function)(torch.randn(5, requires_grad=True)).sum().backward()
    assert reference.roles == ["forward", "backward"]
    (region,) = {op.origin.region for op in reference.graphs[1].ops}
    assert (region.name, region.strict, region.backward) == ("gate", False, True)


def test_a_region_reaches_into_a_checkpoint(reference):
    def function(x):
        with fuse.by_register("saved"):
            return checkpoint(lambda y: fuse.barrier(y.sin()).exp(), x, use_reentrant=False)

    reference.compile(function)(torch.randn(5, requires_grad=True))
    assert region_of(reference, "sin").name == "saved"
    assert any(op.attrs.get("barrier") for op in reference.ops("materialize"))


def broken(x, strict=False):
    x = x.exp()
    with fuse.by_register("cut", strict):
        x = x.sin()
        torch._dynamo.graph_break()
        x = x.cos()
    return x.tanh()


def test_a_graph_break_splits_a_region_with_one_warning(reference):
    with pytest.warns(FusionWarning, match=r"(?s)cut.*test_regions.py.*graph_break") as caught:
        reference.check(broken, torch.randn(5), fullgraph=False)
    assert len(caught) == 1 and len(reference.graphs) == 2
    assert region_of(reference, "sin").name == region_of(reference, "cos").name == "cut"
    assert region_of(reference, "exp") is region_of(reference, "tanh") is None


def test_a_branch_on_data_splits_a_region(reference):
    def function(x):
        with fuse.by_register("cut"):
            return x.sin() if x.sum() > 0 else x.cos()

    with pytest.warns(FusionWarning):
        reference.check(function, torch.ones(5), fullgraph=False)
    assert region_of(reference, "sin").name == "cut"


def test_a_graph_break_in_a_strict_region_raises(reference):
    with pytest.raises(FusionError, match='region "cut"'):
        reference.compile(broken, fullgraph=False)(torch.randn(5), strict=True)
    reference.check(lambda x: x.tan(), torch.randn(5))
    assert region_of(reference, "tan") is None


def test_a_decorated_function_stays_a_region_across_a_graph_break(reference):
    def body(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos()

    decorated = fuse.by_register(body)
    with pytest.warns(FusionWarning, match="graph_break") as caught:
        reference.check(lambda x: decorated(x.exp()).tanh(), torch.randn(5), fullgraph=False)
    assert len(caught) == 1
    assert region_of(reference, "sin").name == region_of(reference, "cos").name == "body"
    assert region_of(reference, "exp") is region_of(reference, "tanh") is None
    torch.compiler.reset()
    with pytest.raises(FusionError):
        reference.compile(fuse.by_register(body, strict=True), fullgraph=False)(torch.randn(5))


def test_a_name_may_be_formatted(reference):
    def function(x):
        with fuse.by_register(f"rank {x.dim()}"):
            x = x.sin()
        with fuse.by_register(f"rows {x.shape[0]}"):
            return x.cos()

    reference.check(function, torch.randn(5), dynamic=True)
    assert region_of(reference, "sin").name == "rank 1" and region_of(reference, "cos")


def test_a_frame_that_runs_in_eager_may_use_regions(reference):
    @fuse.by_register
    def decorated(x):
        x = x.tan()
        torch._dynamo.graph_break()
        return x.abs()

    def function(x):
        for _ in range(2):  # Dynamo gives up a frame with a graph break in a loop
            with fuse.by_register():
                x = fuse.barrier(x.sin())
                torch._dynamo.graph_break()
        return decorated(x)

    with warnings.catch_warnings(action="ignore", category=FusionWarning):
        reference.check(function, torch.randn(5), fullgraph=False)
    assert reference.ops("tan") and reference.ops("abs")


def test_an_exception_leaves_the_region(reference):
    def function(x):
        try:
            with fuse.by_register():
                raise KeyError
        except KeyError:
            return x.sin()

    reference.check(function, torch.randn(5))
    assert region_of(reference, "sin") is None


def test_other_backends_see_the_same_graph_once():
    graphs = []

    def backend(module, inputs):
        graphs.append([node.target for node in module.graph.nodes if node.op == "call_method"])
        assert len(module.graph.nodes) == 4
        return module

    def function(x):
        with fuse.by_register(strict=True):
            return fuse.barrier(x.sin()).cos()

    compiled = torch.compile(function, backend=backend, fullgraph=True)
    for _ in range(3):
        x = torch.randn(5)
        assert torch.equal(compiled(x), function(x))
    assert graphs == [["sin", "cos"]]
    with warnings.catch_warnings(action="error", category=FusionWarning):
        torch.compile(broken, backend="eager")(x, strict=True)


def test_all_consumers_read_the_barrier(reference):
    def function(x):
        y = fuse.barrier(x.exp())
        return y.sin(), y.cos(), y

    reference.check(function, torch.randn(5))
    (barrier,) = (op for op in reference.ops("materialize") if op.attrs.get("barrier"))
    assert reference.ops("sin")[0].operands == reference.ops("cos")[0].operands == barrier.results
    assert reference.graphs[0].outputs[2] is barrier.result


def test_a_barrier_is_its_operand_to_mutation(reference):
    def function(x):
        y = x.exp()
        y.mul_(2)
        z = fuse.barrier(y)
        before = z.sin()
        z.add_(1)
        fuse.barrier(x).neg_()
        return before, y, fuse.barrier(y[::2]).cos()

    reference.check(function, torch.randn(5))
    assert reference.ops("sin")[0].operands[0].op.attrs["barrier"]
    assert reference.ops("cos")[0].operands[0].op.attrs["barrier"]


def test_a_barrier_passes_gradients(reference):
    x = torch.randn(5, requires_grad=True)
    reference.compile(lambda x: fuse.barrier(x.exp()) * 2)(x).sum().backward()
    torch.testing.assert_close(x.grad, x.exp() * 2)
    assert fuse.barrier(x) is x


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: fuse.by_register(3), "name must be a string"),
        (lambda: fuse.by_register(strict="yes"), "strict must be True or False"),
        (lambda: fuse.by_register()(3), "decorates a function"),
        (lambda: fuse.by_register(torch.nn.ReLU()), "decorates a function"),
        (lambda: fuse.barrier([torch.ones(1)]), "takes a tensor"),
    ],
)
def test_bad_arguments(misuse, message):
    with pytest.raises(TypeError, match=message):
        misuse()


def test_eager_use_does_not_load_dynamo():
    program = """
import sys
from mfusion_backend import fuse
with fuse.by_register():
    assert "torch._dynamo" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
