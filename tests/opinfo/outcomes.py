"""What a call did, and whether that is what eager did."""

from dataclasses import dataclass, field

import torch
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves

from tests.support import layout

ERROR_FACTOR = 4  # times eager's own error against fp64
# Relative and absolute: one unit in the last place of a half type, and else `assert_close`'s own.
ROUNDING = {
    torch.bfloat16: (2**-7, 0),
    torch.float16: (2**-10, 0),
    torch.float32: (1.3e-6, 1e-5),
    torch.float64: (1e-7, 1e-7),
}


@dataclass
class Outcome:
    results: list
    structure: TreeSpec  # of the results
    inputs: list  # after the call
    gradients: list = field(default_factory=list)


def outcomes_of(function, calls, samples, *, is_backward):
    """Runs `function` on all of `calls` at once, and then one backward pass for them all."""
    torch.manual_seed(0)
    results = function(calls)
    outcomes = [Outcome(*tree_flatten(y), _tensors(x)) for x, y in zip(calls, results, strict=True)]
    if is_backward:
        pairs = zip(samples, results, strict=True)
        roots = [root for sample, y in pairs for root in _roots(sample, y)]
        if roots:
            torch.autograd.backward(*zip(*roots, strict=True))
        for outcome in outcomes:
            leaves = [x for x in outcome.inputs if x.requires_grad]
            outcome.gradients = [torch.zeros_like(x) if x.grad is None else x.grad for x in leaves]
    return outcomes


def _tensors(tree):
    return [x for x in tree_leaves(tree) if torch.is_tensor(x)]


def _roots(sample, result):
    """Each differentiable result, with a gradient that is the same in every dtype."""
    generator = torch.Generator().manual_seed(0)
    for y in _tensors(sample.output_process_fn_grad(result)):
        if y.requires_grad:
            y = y.to_dense()
            yield y, torch.randn(y.shape, generator=generator).to(y.dtype)


def difference(got, want, exact, *, has_values=True):
    """The first way in which `got` is not `want`, or None. `exact()` is the outcome in fp64."""
    for part in ("results", "inputs", "gradients"):
        ours, eagers = getattr(got, part), getattr(want, part)
        if len(ours) != len(eagers):
            return f"{len(ours)} {part}, not {len(eagers)}"
        for n, (x, y) in enumerate(zip(ours, eagers, strict=True)):
            if type(x) is not type(y):
                return f"{part}[{n}] is a {type(x).__name__}, not a {type(y).__name__}"
            if not torch.is_tensor(y):
                if x != y and (x == x or y == y):
                    return f"{part}[{n}] is {x}, not {y}"
            elif _form(x) != _form(y):
                return f"{part}[{n}] has form {_form(x)}, not {_form(y)}"
            elif has_values and (error := _error(x, y, exact, part, n)):
                return f"{part}[{n}] {error}"
    if _sharing(got) != _sharing(want):
        return f"shares memory as {_sharing(got)}, not {_sharing(want)}"
    return None


def _form(x):
    strides = layout(x) if x.layout == torch.strided else x.layout
    return x.dtype, tuple(x.shape), strides, x.requires_grad


def _sharing(outcome):
    """For each input and result, the first of them that has the same memory."""
    tensors = [x for x in _tensors([outcome.inputs, outcome.results]) if x.layout == torch.strided]
    memory = [x.untyped_storage().data_ptr() for x in tensors if x.numel()]
    return [memory.index(address) for address in memory]


def _values(x):
    x = x.detach().to_dense().resolve_conj()
    return torch.view_as_real(x) if x.is_complex() else x


def _is_near(x, y, margin):
    return ((x - y).abs() <= margin) & y.isfinite() | (x == y) | (x.isnan() & y.isnan())


def _error(x, y, exact, part, position):
    """Floats may differ from eager's by their last roundings. Beyond that, they must be about as
    near to the result in fp64 as eager's are."""
    x, y = _values(x), _values(y)
    if torch.equal(x, y):
        return None
    if not y.is_floating_point():
        return f"differs in {(x != y).sum()} of {y.numel()} elements"
    relative, absolute = ROUNDING[y.dtype]
    x, y = x.double(), y.double()
    is_near = _is_near(x, y, relative * y.abs() + absolute)
    if is_near.all():
        return None
    truth = y if exact() is None else _values(getattr(exact(), part)[position]).double()
    eagers_error, scale = (t.abs().nan_to_num(0, 0, 0).max() for t in (y - truth, truth))
    is_near |= _is_near(x, truth, ERROR_FACTOR * eagers_error + relative * scale)
    if is_near.all():
        return None
    worst = (x - truth).abs().nan_to_num(torch.inf).where(~is_near, -1).argmax()
    ours, eagers, true = (t.flatten()[worst].item() for t in (x, y, truth))
    return f"has {ours:.9g} where eager has {eagers:.9g} and fp64 has {true:.9g}"
