"""What a printed program imports: its inputs' values, and the comparison with eager."""

import re
import warnings
from contextlib import contextmanager
from random import Random

import torch

from mfusion_backend import FusionWarning, GeneratorWarning
from tests.properties.operands import share_memory
from tests.support import assert_no_fallbacks, compile_with_report, layout

LEFT_TO_EAGER = "overlaps another input|does not fit torch.uint8|an unfold that leaves gaps"
TOLERANCE = 1e-4
GRADIENT_SCALE = 0.7310586  # makes whole numbers round


class TorchRaises(Exception):
    """PyTorch's own tracing raises an error for the program, with no compiler."""


class CompiledCallError(Exception):
    """The compiled program raised the `__cause__`, as opposed to returning a wrong result."""


def numbers(shape, dtype, kind, seed):
    """`kind` is "whole" (small), "real" (any digits) or "special" (whole, with extremes)."""
    with torch.device("cpu"):
        generator = torch.Generator().manual_seed(seed)
        x = torch.randint(-4, 5, shape, generator=generator)
        if dtype == torch.bool:
            x = x > 0
        elif kind == "real" and dtype.is_floating_point:
            x = (3 * torch.randn(shape, generator=generator, dtype=torch.float64)).to(dtype)
        elif kind == "real":
            x = torch.randint(-(2**62), 2**62, shape, generator=generator).to(dtype)
        elif kind == "special":
            extremes = torch.tensor(_extremes(dtype), dtype=dtype)
            # Rare enough that some long rows have none.
            odds = len(extremes) * (2 if seed % 2 else max(2, x.numel() // 16))
            picks = torch.randint(odds, shape, generator=generator)
            x = torch.where(picks < len(extremes), extremes[picks % len(extremes)], x.to(dtype))
    return x.to(torch.get_default_device(), dtype)


def randomize_unit_strides(x, seed):
    """A view of the same elements, with an arbitrary stride for each axis of size 1."""
    rng, choices = Random(seed), (0, 1, 1, 7, x.numel(), *x.stride())
    strides = [rng.choice(choices) if n == 1 else x.stride(i) for i, n in enumerate(x.shape)]
    return x.as_strided(x.shape, strides, x.storage_offset())


def _extremes(dtype):
    if dtype.is_floating_point:
        info = torch.finfo(dtype)
        return [torch.nan, torch.inf, -torch.inf, -0.0, -0.0, info.max, info.min, info.tiny]
    info = torch.iinfo(dtype)
    return [info.min, info.max, info.min + 1, info.max - 1, info.max // 2 + 1]


def observe(function, args, gradient_scale=1):
    """The outputs, then the inputs as the call left them; and the gradients of the inputs."""
    outputs = function(*args)
    roots = [y for y in outputs if y.requires_grad]
    leaves = [x for x in args if x.requires_grad and x.is_leaf]
    gradients = ()
    if roots and leaves:
        seeds = [numbers(y.shape, y.dtype, "whole", n) for n, y in enumerate(roots)]
        seeds = [seed * gradient_scale for seed in seeds]
        gradients = torch.autograd.grad(roots, leaves, seeds, materialize_grads=True)
    return [*outputs, *args], gradients


def _whole_storage(x):
    return x.new_empty(0).set_(x.untyped_storage())


def _assert_identical(ours, theirs, what):
    torch.testing.assert_close(
        ours, theirs, rtol=0, atol=0, equal_nan=True, msg=lambda text: f"{what}: {text}"
    )
    zeros = theirs == 0
    assert ours[zeros].signbit().equal(theirs[zeros].signbit()), f"{what}: a zero's sign differs"


def _assert_near(ours, theirs, what, scale=1.0):
    tolerance = max(2 * torch.finfo(theirs.dtype).eps, TOLERANCE)
    torch.testing.assert_close(
        ours,
        theirs,
        rtol=tolerance,
        atol=tolerance * scale,
        equal_nan=True,
        msg=lambda text: f"{what}: {text}",
    )


def _aliases(tensors):
    filled = [x for x in tensors if x.numel()]
    return [[n for n, y in enumerate(filled) if share_memory(x, y)] for x in filled]


def assert_agrees(compiled, program, inputs, calls, inexact):
    """Returns whether the program has anything to compute."""
    computes = False
    for sizes in calls:
        args = inputs(*sizes)
        try:
            ours, our_gradients = observe(compiled, inputs(*sizes))
        except Exception as error:
            raise CompiledCallError(f"at {sizes}") from error
        theirs, gradients = observe(program, args)
        count = len(theirs) - len(args)
        for n, (x, y) in enumerate(zip(ours, theirs, strict=True)):
            what = f"output {n} at {sizes}" if n < count else f"input {n - count} at {sizes}"
            (_assert_near if n in inexact else _assert_identical)(x, y, what)
            assert layout(x) == layout(y), f"{what}: strides {x.stride()}, not {y.stride()}"
            assert x.requires_grad == y.requires_grad, f"{what}: requires_grad differs"
            if n >= count:
                _assert_identical(_whole_storage(x), _whole_storage(y), f"memory around {what}")
            elif y.numel() and not any(share_memory(y, arg) for arg in args):
                # A chip's report omits what the host computes from scalars.
                computes |= y.dim() > 0 or all(arg.dim() for arg in args)
        assert _aliases(ours) == _aliases(theirs), f"aliasing differs at {sizes}"
        if gradients:
            _, scaled_gradients = observe(program, inputs(*sizes), GRADIENT_SCALE)
            triples = zip(our_gradients, gradients, scaled_gradients, strict=True)
            for n, triple in enumerate(triples):
                _assert_gradient_near(*triple, f"gradient {n} at {sizes}", is_exact=not inexact)
    return computes


def _assert_gradient_near(actual, expected, scaled, what, *, is_exact):
    """Compares one input's gradient on its own scale, however large the other gradients are.

    `scaled` is eager's gradient for seeds times `GRADIENT_SCALE`. A gradient is linear in the
    seeds, so the difference measures eager's own rounding error where large terms cancel.
    """
    # Where a derivative is infinite, equal formulas differ on which entries are NaN.
    if not expected.numel() or not (expected.isfinite() & scaled.isfinite()).all():
        return
    rounding_error = (scaled / GRADIENT_SCALE - expected).abs().max().item()
    min_scale = 0.01 if is_exact else 1.0
    scale = max(expected.abs().max().item(), min_scale, 32 * rounding_error / TOLERANCE)
    _assert_near(actual, expected, what, scale)


@contextmanager
def _threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def compare(program, inputs, calls, *, inexact=(), dynamic=False, threads=None, **options):
    """Calls the compiled `program` on `inputs(*sizes)` for each of `calls`. Returns the report.

    Values, signs of zeros, strides, aliasing, updates and gradients must be eager's. The outputs
    whose positions are in `inexact` may differ by rounding.
    """
    with warnings.catch_warnings(), _threads(threads):
        warnings.filterwarnings("ignore", "region ", FusionWarning)
        warnings.simplefilter("error", GeneratorWarning)
        torch.compiler.reset()
        compiled, report = compile_with_report(program, dynamic=dynamic, **options)
        try:
            computes = assert_agrees(compiled, program, inputs, calls, inexact)
        except CompiledCallError:  # a wrong result is never excused
            _check_torch_traces(program, inputs, calls, dynamic)
            raise
    if not any(re.search(LEFT_TO_EAGER, fallback.reason) for fallback in report.fallbacks):
        assert_no_fallbacks(report)
        assert report.kernels or report.library_calls or report.fallbacks or not computes, report
    return report


def _check_torch_traces(program, inputs, calls, dynamic):
    torch.compiler.reset()
    traced = torch.compile(program, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    try:
        for sizes in calls:
            observe(traced, inputs(*sizes))
    except Exception as error:
        raise TorchRaises from error
