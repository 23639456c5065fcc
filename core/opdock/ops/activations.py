"""Activations. The 16-bit floats compute in float32, and round once."""
# ruff: noqa: A002 - ONNX's names

from typing import Literal, Unpack

from opdock.ops.forms import Operand, Options, one, unary
from opdock.runtime.tensor import Tensor

relu = unary("Relu", "relu", "max(x, 0).")
sigmoid = unary("Sigmoid", "sigmoid", "1 / (1 + exp(-x)).")
tanh = unary("Tanh", "tanh", "The hyperbolic tangent.")
softplus = unary("Softplus", "softplus", "log(1 + exp(x)), without overflow.")
hard_swish = unary("HardSwish", "hard_swish", "x * clip(x / 6 + 1 / 2, 0, 1).")


def clip(x: Operand, min: Operand | None = None, max: Operand | None = None, **options: Unpack[Options]) -> Tensor:
    """x, but at least `min` and then at most `max`."""
    return one("Clip", (x, min, max), options)


def leaky_relu(x: Operand, *, alpha: float = 0.01, **options: Unpack[Options]) -> Tensor:
    """alpha * x where x is negative, and otherwise x."""
    return one("LeakyRelu", (x,), options, alpha=alpha)


def prelu(x: Operand, slope: Operand, **options: Unpack[Options]) -> Tensor:
    """slope * x where x is negative, and otherwise x. `slope` broadcasts."""
    return one("PRelu", (x, slope), options)


def elu(x: Operand, *, alpha: float = 1.0, **options: Unpack[Options]) -> Tensor:
    """alpha * (exp(x) - 1) where x is negative, and otherwise x."""
    return one("Elu", (x,), options, alpha=alpha)


def swish(x: Operand, *, alpha: float = 1.0, **options: Unpack[Options]) -> Tensor:
    """x * sigmoid(alpha * x)."""
    return one("Swish", (x,), options, alpha=alpha)


def gelu(x: Operand, *, approximate: Literal["none", "tanh"] = "none", **options: Unpack[Options]) -> Tensor:
    """x times the standard normal distribution function of x, or the approximation of that by tanh."""
    return one("Gelu", (x,), options, approximate=approximate)


def softmax(x: Operand, *, axis: int = -1, **options: Unpack[Options]) -> Tensor:
    """exp(x) over its sum along `axis`, without overflow."""
    return one("Softmax", (x,), options, axis=axis)


def log_softmax(x: Operand, *, axis: int = -1, **options: Unpack[Options]) -> Tensor:
    """The logarithm of `softmax`, without underflow."""
    return one("LogSoftmax", (x,), options, axis=axis)
