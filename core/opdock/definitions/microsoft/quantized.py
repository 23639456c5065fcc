"""The 8-bit operators that ONNX Runtime's quantiser uses beyond ONNX's own."""

from collections.abc import Callable
from typing import Any

from opdock.definitions.checks import require
from opdock.definitions.legacy import on_flattened
from opdock.definitions.microsoft.layers import biased
from opdock.definitions.movement import concat
from opdock.definitions.normalization import softmax
from opdock.definitions.pointwise import leaky_relu, sigmoid
from opdock.definitions.pooling import average_pool, global_average_pool
from opdock.definitions.primitives import add, cast, mul
from opdock.definitions.quantization import dequantize_linear, dynamic_quantize_linear, matmul_integer, quantize_linear
from opdock.definitions.views import move_axis, transpose
from opdock.ir.graph import Value, constant
from opdock.ir.operator import define


@define("com.microsoft.QuantizeLinear", "x, y_scale, y_zero_point? -> y")
def quantize(x: Value, scale: Value, zero: Value | None = None, *, axis: int = 1) -> Value:
    return quantize_linear(x, scale, zero, axis=axis)


@define("com.microsoft.DequantizeLinear", "x, x_scale, x_zero_point? -> y")
def dequantize(x: Value, scale: Value, zero: Value | None = None, *, axis: int = 1) -> Value:
    return dequantize_linear(x, scale, zero, axis=axis)


@define("com.microsoft.MatMulIntegerToFloat", "A, B, a_scale, b_scale, a_zero_point?, b_zero_point?, bias? -> Y")
def matmul_integer_to_float(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    return biased(cast(matmul_integer(a, b, a_zero, b_zero), to=a_scale.dtype) * (a_scale * b_scale), bias)


@define("com.microsoft.DynamicQuantizeMatMul", "A, B, b_scale, b_zero_point?, bias? -> Y")
def dynamic_quantize_matmul(
    a: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None
) -> Value:
    stored, a_scale, a_zero = dynamic_quantize_linear(a)
    return matmul_integer_to_float(stored, b, a_scale, b_scale, a_zero, b_zero, bias)


@define("com.microsoft.QGemm", "A, a_scale, a_zero_point, B, b_scale, b_zero_point, C?, y_scale?, y_zero_point? -> Y")
def qgemm(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    bias: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,  # noqa: N803 - ONNX Runtime's names
    transB: int = 0,  # noqa: N803
) -> Value:
    total = biased(matmul_integer(transpose(a) if transA else a, transpose(b) if transB else b, a_zero, b_zero), bias)
    y = cast(total, to=a_scale.dtype) * (a_scale * b_scale * alpha)
    return y if y_scale is None else quantize_linear(y, y_scale, y_zero)


def _on_real_values(name: str, inputs: str, function: Callable[..., Value]) -> None:
    """Defines an operator whose inputs each come with a scale and a zero point, and then those of its output."""
    slots = ", ".join(f"{slot}, {slot}_scale, {slot}_zero_point?" for slot in inputs)

    @define(f"com.microsoft.QLinear{name}", f"{slots}, Y_scale, Y_zero_point? -> Y")
    def operator(*operands: Value | None, **attributes: Any) -> Value:
        real = [dequantize_linear(*operands[start : start + 3]) for start in range(0, 3 * len(inputs), 3)]
        scale, zero, *_ = *operands[3 * len(inputs) :], None
        assert operands[0] is not None
        return quantize_linear(function(*real, **attributes), scale, zero or constant(0, operands[0].dtype))


def _in_either_layout(pool: Callable[..., Value]) -> Callable[..., Value]:
    def pooled(x: Value, *, channels_last: int = 0, **window: Any) -> Value:
        return move_axis(pool(move_axis(x, -1, 1), **window), 1, -1) if channels_last else pool(x, **window)

    return pooled


def _softmax(x: Value, *, opset: int, axis: int = -1) -> Value:
    return softmax(x, axis=axis) if opset >= 13 else on_flattened(x, op="Softmax", axis=axis)


_on_real_values("Add", "AB", add)
_on_real_values("Mul", "AB", mul)
_on_real_values("Sigmoid", "X", sigmoid)
_on_real_values("LeakyRelu", "X", leaky_relu)
_on_real_values("Softmax", "X", _softmax)
_on_real_values("AveragePool", "X", _in_either_layout(average_pool))
_on_real_values("GlobalAveragePool", "X", _in_either_layout(global_average_pool))


@define("com.microsoft.QLinearConcat", "Y_scale, Y_zero_point, inputs* -> Y")
def qlinear_concat(scale: Value, zero: Value, *inputs: Value, axis: int) -> Value:
    require(len(inputs) % 3 == 0, "each input needs a scale and a zero point")
    real = (dequantize_linear(*inputs[start : start + 3]) for start in range(0, len(inputs), 3))
    return concat(*(quantize_linear(part, scale, zero) for part in real), axis=axis)
