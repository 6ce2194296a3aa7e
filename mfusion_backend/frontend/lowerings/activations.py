"""Activation functions and their gradients. Each rounds once, at its result."""

import math

from mfusion_backend.frontend.array import Array, Operand
from mfusion_backend.frontend.lowerings.pointwise import clamp
from mfusion_backend.frontend.lowerings.table import Site, formula, lowers

_GELU_SCALE = math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715


@formula("sigmoid")
def sigmoid(x: Array) -> Array:
    return 1 / (1 + (-x).exp())


def _softplus(x: Array) -> Array:
    return x.exp().apply("log1p")


formula("relu")(lambda x: (x < 0).where(0, x))
formula("silu")(lambda x: x / (1 + (-x).exp()))
formula("mish")(lambda x: x * _softplus(x).apply("tanh"))
formula("hardsigmoid")(lambda x: (x + 3).clamp(0, 6) / 6)
formula("hardswish")(lambda x: x * (x + 3).clamp(0, 6) / 6)
formula("leaky_relu")(lambda x, slope=0.01: (x > 0).where(x, x * slope))
formula("_prelu_kernel")(lambda x, weight: (x > 0).where(x, x * weight))
formula("threshold")(lambda x, threshold, value: (x <= threshold).where(value, x))

formula("sigmoid_backward")(lambda grad, y: grad * (1 - y) * y)
formula("tanh_backward")(lambda grad, y: grad * (-y).apply("fma", y, 1))
formula("threshold_backward")(lambda grad, x, threshold: (x <= threshold).where(0, grad))
formula("hardtanh_backward")(lambda grad, x, low, high: ((x <= low) | (x >= high)).where(0, grad))
formula("hardsigmoid_backward")(lambda grad, x: ((x > -3) & (x < 3)).where(grad * (1 / 6), 0))
formula("leaky_relu_backward")(lambda grad, x, slope, _: (x > 0).where(grad, grad * slope))


@lowers("hardtanh")
def hardtanh(site: Site, x: Array, low: Operand = -1, high: Operand = 1) -> Array:
    return clamp(site, x, low, high)


@lowers("hardshrink")
def hardshrink(site: Site, x: Array, limit: Operand = 0.5) -> Array:
    return shrink_backward(site, x, x, limit)


@lowers("softshrink")
def softshrink(site: Site, x: Array, limit: Operand = 0.5) -> Array:
    x, bound = site.promote(x), site.promote(limit)
    return (x > bound).where(x - bound, (x < -bound).where(x + bound, x * 0))


@lowers("hardshrink_backward", "softshrink_backward")
def shrink_backward(site: Site, grad: Array, x: Array, limit: Operand) -> Array:
    return (abs(site.promote(x)) <= site.promote(limit)).where(0, grad)


def _gelu_tanh(x: Array) -> Array:
    return (_GELU_SCALE * (x * x * x).apply("fma", _GELU_CUBIC, x)).apply("tanh")


@formula("gelu")
def gelu(x: Array, *, approximate: str = "none") -> Array:
    step = _gelu_tanh(x) if approximate == "tanh" else (x * math.sqrt(0.5)).apply("erf")
    return x * 0.5 * (1 + step)


@formula("gelu_backward")
def gelu_backward(grad: Array, x: Array, *, approximate: str = "none") -> Array:
    if approximate == "tanh":
        step = _gelu_tanh(x)
        inner_slope = _GELU_SCALE * (1 + 3 * _GELU_CUBIC * (x * x))
        return grad * (0.5 * (1 + step) + 0.5 * x * (1 - step * step) * inner_slope)
    cumulative = 0.5 * (1 + (x * math.sqrt(0.5)).apply("erf"))
    density = (x * x * -0.5).exp() * (1 / math.sqrt(2 * math.pi))
    return grad * x.apply("fma", density, cumulative)


@formula("silu_backward")
def silu_backward(grad: Array, x: Array) -> Array:
    gate = sigmoid(x)
    return grad * gate * x.apply("fma", 1 - gate, 1)


@formula("mish_backward")
def mish_backward(grad: Array, x: Array) -> Array:
    gate = _softplus(x).apply("tanh")
    return grad * (gate + x * sigmoid(x) * (1 - gate * gate))


@formula("hardswish_backward")
def hardswish_backward(grad: Array, x: Array) -> Array:
    return (x <= -3).where(0, (x < 3).where(grad * (x / 3 + 0.5), grad))


@formula("elu")
def elu(x: Array, alpha: Operand = 1, scale: Operand = 1, input_scale: Operand = 1) -> Array:
    return (x < 0).where((x * input_scale).apply("expm1") * (x.scalar(alpha) * scale), x * scale)


@formula("celu")
def celu(x: Array, alpha: Operand = 1.0) -> Array:
    return elu(x, alpha, 1, 1 / alpha)


@formula("elu_backward")
def elu_backward(
    grad: Array, alpha: Operand, scale: Operand, input_scale: Operand, is_result: bool, x: Array
) -> Array:
    depth = x.scalar(alpha) * scale
    slope = x + depth if is_result else depth * (x * input_scale).exp()
    return (x <= 0).where(grad * input_scale * slope, grad * scale)


@formula("softplus")
def softplus(x: Array, beta: Operand = 1, threshold: Operand = 20) -> Array:
    scaled: Array = x * beta
    return (scaled > x.scalar(threshold)).where(x, _softplus(scaled) / beta)


@formula("softplus_backward")
def softplus_backward(grad: Array, x: Array, beta: Operand, threshold: Operand) -> Array:
    scaled: Array = x * beta
    growth = scaled.exp()
    return (scaled > x.scalar(threshold)).where(grad, grad * growth / (growth + 1))


def log_sigmoid(x: Array) -> tuple[Array, Array]:
    decay = (-abs(x)).exp()
    return x.apply("minimum", 0) - decay.apply("log1p"), decay


@lowers("log_sigmoid_forward")
def log_sigmoid_forward(site: Site, x: Array) -> tuple[Array, Array]:
    """CUDA saves an empty tensor for the backward."""
    y, decay = log_sigmoid(site.promote(x))
    return y, y.scalar(0) if 0 in site.types[1].shape else decay


@lowers("glu")
def glu(site: Site, x: Array, dim: int = -1) -> Array:
    axis = x.axis(dim)
    half = site.shape[axis]
    return x.slice(axis, 0, half).widen() * sigmoid(x.slice(axis, half, half).widen())
