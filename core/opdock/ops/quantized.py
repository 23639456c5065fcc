"""Quantised operators, where `real = (stored - zero_point) * scale`."""

from typing import Any, TypeAlias, Unpack

import numpy as np

from opdock.errors import InputError
from opdock.ir.dtypes import FLOAT32, UINT8, DType
from opdock.ir.spec import Quantization
from opdock.ops.forms import Ints, Operand, Options, WindowOptions, one
from opdock.runtime.attributes import as_array, as_dtype
from opdock.runtime.eager import as_tensor
from opdock.runtime.tensor import Tensor

Parameter: TypeAlias = Operand | list[Any] | tuple[Any, ...]


def _typed(parameter: Parameter | None, dtype: DType, beside: Operand) -> Any:
    """A scale or zero point. Plain numbers take `dtype`, not the type of the operand that they stand beside."""
    if parameter is None or isinstance(parameter, Tensor | np.ndarray):
        return parameter
    if isinstance(beside, Tensor):
        return as_tensor(parameter, dtype, beside.layout.place)
    return as_array(parameter, dtype)


def _zero_of(x: Operand, zero_point: Parameter | None) -> Any:
    return _typed(zero_point, getattr(x, "dtype", UINT8), x)


def _output_zero(zero_point: Parameter, x: Operand) -> Any:
    return _typed(zero_point, getattr(zero_point, "dtype", getattr(x, "dtype", UINT8)), x)


def _labelled(result: Tensor, scale: Parameter, zero_point: Parameter | None, axis: int | None = None) -> Tensor:
    """Parameters that are known without reading a tensor become the result's `quantization`."""
    if not isinstance(scale, Tensor) and not isinstance(zero_point, Tensor):
        numbers = [np.asarray(0 if given is None else given) for given in (scale, zero_point)]
        if all(array.size == 1 for array in numbers):
            result.quantization = Quantization(numbers[0].item(), numbers[1].item())
        elif axis is not None:
            result.quantization = Quantization(*(array.squeeze().tolist() for array in numbers), axis=axis)  # type: ignore[misc]
    return result


def quantize_linear(
    x: Operand,
    scale: Parameter,
    zero_point: Parameter | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: Any = None,
    **options: Unpack[Options],
) -> Tensor:
    """round(x / scale) + zero_point, with ties to even, saturated to `output_dtype`, the zero point's type or uint8.

    The parameters are one number each, or one for each index or block along `axis`.
    """
    dtype = getattr(zero_point, "dtype", UINT8) if output_dtype is None else as_dtype(output_dtype)
    inputs = x, _typed(scale, FLOAT32, x), _typed(zero_point, dtype, x)
    result = one("QuantizeLinear", inputs, options, axis=axis, block_size=block_size, output_dtype=dtype)
    return _labelled(result, scale, zero_point, None if block_size else axis)


def dequantize_linear(
    x: Operand,
    scale: Parameter | None = None,
    zero_point: Parameter | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: Any = None,
    **options: Unpack[Options],
) -> Tensor:
    """(x - zero_point) * scale. Without a scale, the parameters are those of `x.quantization`."""
    if scale is None:
        if not isinstance(x, Tensor) or x.quantization is None or zero_point is not None:
            raise InputError("dequantize_linear needs a scale, or a tensor that has a quantization and no parameters")
        scale, zero_point, axis = x.quantization.scale, x.quantization.zero_point, x.quantization.axis or 0
    inputs = x, _typed(scale, FLOAT32, x), _zero_of(x, zero_point)
    return one("DequantizeLinear", inputs, options, axis=axis, block_size=block_size, output_dtype=output_dtype)


def matmul_integer(
    a: Operand,
    b: Operand,
    a_zero_point: Parameter | None = None,
    b_zero_point: Parameter | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """(a - a_zero_point) @ (b - b_zero_point), from 8-bit integers, exactly in int32."""
    return one("MatMulInteger", (a, b, _zero_of(a, a_zero_point), _zero_of(b, b_zero_point)), options)


def _quantized(x: Operand, scale: Parameter, zero_point: Parameter) -> tuple[Any, ...]:
    return x, _typed(scale, FLOAT32, x), _zero_of(x, zero_point)


def qlinear_matmul(
    a: Operand,
    a_scale: Parameter,
    a_zero_point: Parameter,
    b: Operand,
    b_scale: Parameter,
    b_zero_point: Parameter,
    y_scale: Parameter,
    y_zero_point: Parameter,
    **options: Unpack[Options],
) -> Tensor:
    """The product of quantised matrices, quantised again to the type of `y_zero_point`, or else of `a`."""
    operands = *_quantized(a, a_scale, a_zero_point), *_quantized(b, b_scale, b_zero_point)
    result = one("QLinearMatMul", (*operands, _typed(y_scale, FLOAT32, a), _output_zero(y_zero_point, a)), options)
    return _labelled(result, y_scale, y_zero_point)


def qlinear_conv(
    x: Operand,
    x_scale: Parameter,
    x_zero_point: Parameter,
    w: Operand,
    w_scale: Parameter,
    w_zero_point: Parameter,
    y_scale: Parameter,
    y_zero_point: Parameter,
    bias: Operand | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints = None,
    **options: Unpack[WindowOptions],
) -> Tensor:
    """`conv` on quantised tensors. The weights' parameters may be per output channel, and `bias` is int32."""
    operands = *_quantized(x, x_scale, x_zero_point), *_quantized(w, w_scale, w_zero_point)
    inputs = *operands, _typed(y_scale, FLOAT32, x), _output_zero(y_zero_point, x), bias
    result = one("QLinearConv", inputs, options, group=group, kernel_shape=kernel_shape)
    return _labelled(result, y_scale, y_zero_point)
