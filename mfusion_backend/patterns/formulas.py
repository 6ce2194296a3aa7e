"""The named patterns. Of those that end at one op, the last here wins."""

import inspect
import math
from collections.abc import Callable

from mfusion_backend.patterns.expressions import Expression
from mfusion_backend.patterns.terms import (
    ANYTHING,
    ZERO,
    Term,
    apply,
    derived_from,
    half,
    interleaved,
    joined,
    mean,
    moved,
    scalar,
    total,
    variable,
    vector,
)

PATTERNS: dict[str, Term] = {}


def pattern(formula: Callable[..., Term]) -> Callable[..., Term]:
    PATTERNS[formula.__name__] = formula(*map(variable, inspect.signature(formula).parameters))
    return formula


def exp(x: Term) -> Term:
    return apply("exp", x)


def silu(x: Term) -> Term:
    return x / (1 + exp(-x))


def _is_convolution(x: Expression) -> bool:
    return x.op is not None and x.op.origin.aten == "aten.convolution"


def matmul(a: Term = ANYTHING, b: Term = ANYTHING) -> Term:
    return moved(apply("contract", a, b).such_that(lambda x: not _is_convolution(x)))


def conv() -> Term:
    return moved(apply("contract", ANYTHING, ANYTHING).such_that(_is_convolution))


@pattern
def matmul_bias(bias: Term) -> Term:
    return matmul() + vector(bias)


@pattern
def conv_bias(bias: Term) -> Term:
    return conv() + vector(bias)


@pattern
def conv_batch_norm(bias: Term, center: Term, variance: Term, eps: Term, weight: Term) -> Term:
    x, rstd = conv() | conv_bias(bias), (vector(variance) + scalar(eps)) ** -0.5
    as_written = (x - center) * rstd | (x - center) * rstd * weight
    return (x * rstd | x * rstd * weight) + vector(ANYTHING) | as_written


@pattern
def gelu(x: Term) -> Term:
    return 0.5 * x * (1 + apply("erf", x / math.sqrt(2)))


@pattern
def gelu_tanh(x: Term) -> Term:
    scale, cubic = math.sqrt(2 / math.pi), 0.044715
    inner = scale * (x + cubic * x**3) | scale * x * (1 + cubic * x**2)
    return 0.5 * x * (1 + apply("tanh", inner))


@pattern
def swiglu(gate: Term, up: Term) -> Term:
    return silu(gate) * up


@pattern
def rope(x: Term, cos: Term, sin: Term, a: Term, b: Term) -> Term:
    rotated = joined(-half("x", 1), half("x", 0))
    return x * cos + rotated * sin | joined(a * cos - b * sin, b * cos + a * sin)


@pattern
def rope_interleaved(x: Term, cos: Term, sin: Term, a: Term, b: Term) -> Term:
    return x * cos + interleaved(-b, a) * sin | interleaved(a * cos - b * sin, b * cos + a * sin)


@pattern
def mean_variance(x: Term) -> Term:
    squares = total((x - mean(x)) ** 2)
    return squares | mean(x**2) - mean(x) ** 2


@pattern
def rms_norm(x: Term, weight: Term, eps: Term) -> Term:
    normalized = x * (mean(x**2) + scalar(eps)) ** -0.5
    return normalized * vector(weight) | normalized


@pattern
def add_rms_norm(x: Term, weight: Term, eps: Term) -> Term:
    def is_sum(y: Expression) -> bool:
        return y.name == "add" and all(set(z.axes) == set(y.axes) for z in y.operands)

    return rms_norm(x.such_that(is_sum), weight, eps)


@pattern
def layer_norm(x: Term, weight: Term, eps: Term) -> Term:
    two_pass = mean((x - mean(x)) ** 2)
    corrected = two_pass - apply("minimum", ANYTHING, two_pass)  # as `aten.var` is lowered
    variance = two_pass | corrected | mean(x**2) - mean(x) ** 2
    normalized = (x - mean(x)) * (variance + scalar(eps)) ** -0.5
    return normalized * vector(weight) | normalized


@pattern
def softmax(x: Term) -> Term:
    return exp(x) / total(exp(x))


@pattern
def safe_softmax(x: Term) -> Term:
    """Gives zeros for a row that is all masked."""
    return apply("where", derived_from(apply("reduce", ANYTHING)), ZERO, softmax(x))


@pattern
def attention(value: Term) -> Term:
    scores = derived_from(matmul())
    weights = exp(scores) / total(ANYTHING)
    normalized_first = matmul(moved(weights | apply("where", ANYTHING, ZERO, weights)), value)
    return normalized_first | matmul(moved(exp(scores)), value) / derived_from(total(exp(ANYTHING)))
