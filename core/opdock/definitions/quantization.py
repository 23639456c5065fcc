"""Quantisation, and products of quantised tensors. Backends see MatMulInteger and ConvInteger with exact sums."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opdock.definitions.checks import checked_axis, common_dtype, replaced, require
from opdock.definitions.convolution import checked_convolution, convolve_by_product, with_bias
from opdock.definitions.creation import full, iota
from opdock.definitions.movement import gather
from opdock.definitions.pointwise import clip, widen
from opdock.definitions.primitives import cast, emit_pointwise, equal, maximum, minimum, round_, where
from opdock.definitions.products import as_matrices
from opdock.definitions.reductions import reduce_max, reduce_min
from opdock.definitions.views import along_axis, conform, with_shape
from opdock.definitions.windows import Window
from opdock.ir import dims
from opdock.ir.dims import Dim
from opdock.ir.dtypes import (
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT8,
    INT32,
    INTEGERS,
    NARROW_FLOATS,
    NARROW_INTEGERS,
    UINT8,
    Array,
    DType,
    extremes,
    widened,
)
from opdock.ir.graph import Value, constant
from opdock.ir.operator import define, emit

BYTES = (INT8, UINT8)


def _spread(parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or zero point, shaped to broadcast over `x`."""
    if parameter.size == 1:
        return with_shape(parameter)
    if block_size:
        axis = checked_axis(axis, x.rank)
        blocks = dims.ceil_divide(x.shape[axis], block_size)
        parameter = conform(parameter, replaced(x.shape, axis, blocks), broadcasting=True)
        parameter = gather(parameter, iota(length=x.shape[axis]) / block_size, axis=axis)
    elif parameter.rank == 1:
        parameter = along_axis(parameter, checked_axis(axis, x.rank), x.rank)
    return conform(parameter, x.shape, broadcasting=True)


@define("QuantizeLinear", "x, y_scale, y_zero_point? -> y")
def quantize_linear(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
    saturate: int = 1,
    precision: DType | None = None,
) -> Value:
    """A node has all three inputs, and they broadcast. It divides in the scale's type, and gives integers."""
    require(zero is None or output_dtype in (None, zero.dtype), "output_dtype contradicts the zero point's type")
    scale = cast(scale, to=(scale.dtype if scale.dtype in FLOATS else FLOAT32) if precision is None else precision)
    zero = constant(0, UINT8 if output_dtype is None else output_dtype) if zero is None else zero
    parameters = [_spread(parameter, x, axis, block_size) for parameter in (scale, zero)]
    if zero.dtype in NARROW_FLOATS:
        steps, offset = _steps(x, parameters[0]), cast(parameters[1], to=widened(scale.dtype))
        return cast(where(equal(offset, 0), steps, steps + offset), to=zero.dtype, saturate=saturate)  # keeps -0
    return emit_pointwise([x, *parameters], common_dtype(zero, among=INTEGERS | NARROW_INTEGERS), axis=-1)


def _steps(x: Value, scale: Value) -> Value:
    return widen(cast(x, to=scale.dtype) / scale)


@quantize_linear.decomposes
def _(x: Value, scale: Value, zero: Value, *, axis: int) -> Value:
    steps = round_(_steps(x, scale)) + cast(zero, to=widened(scale.dtype))
    return cast(clip(steps, *extremes(zero.dtype)) if zero.dtype in NARROW_INTEGERS else steps, to=zero.dtype)


@define("DequantizeLinear", "x, x_scale, x_zero_point? -> y", folds=False)
def dequantize_linear(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
) -> Value:
    """A node has all three inputs, and they broadcast."""
    zero = constant(0, x.dtype) if zero is None else zero
    common_dtype(x, zero)
    scale = cast(
        scale, to=(scale.dtype if scale.dtype in FLOATS else FLOAT32) if output_dtype is None else output_dtype
    )
    parameters = [_spread(parameter, x, axis, block_size) for parameter in (scale, zero)]
    return emit_pointwise([x, *parameters], common_dtype(scale, among=FLOATS), axis=-1)


@dequantize_linear.decomposes
def _(x: Value, scale: Value, zero: Value, *, axis: int) -> Value:
    wide = widened(scale.dtype)
    return cast((cast(x, to=wide) - cast(zero, to=wide)) * cast(scale, to=wide), to=scale.dtype)


@define("DynamicQuantizeLinear", "x -> y, y_scale, y_zero_point")
def dynamic_quantize_linear(x: Value) -> tuple[Value, Value, Value]:
    common_dtype(x, among=[FLOAT32])
    lowest, highest = minimum(reduce_min(x, keepdims=0), 0), maximum(reduce_max(x, keepdims=0), 0)
    scale = where(equal(highest, lowest), 1, (highest - lowest) / 255)
    zero = cast(round_(clip(-lowest / scale, *extremes(UINT8))), to=UINT8)
    return quantize_linear(x, scale, zero), scale, zero


def _zero_point(zero: Value | None, x: Value, axis: int) -> Value:
    common_dtype(x, *([] if zero is None else [zero]), among=BYTES)
    return constant(0, x.dtype) if zero is None else _spread(zero, x, axis)


def _centered(x: Value, zero: Value) -> Value:
    return cast(x, to=INT32) - cast(zero, to=INT32)


@define("MatMulInteger", "A, B, a_zero_point?, b_zero_point? -> Y")
def matmul_integer(a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Value:
    """A node is a MatMul's, with both zero points, each of which broadcasts over its matrix."""
    a, b, shape, declared = as_matrices(a, b)
    inputs = [a, b, _zero_point(a_zero, a, -2), _zero_point(b_zero, b, -1)]
    return with_shape(full(shape, 0, INT32) if a.shape[-1] == 0 else emit(inputs, INT32, shape), *declared)


@matmul_integer.computes
def _(a: Array, b: Array, a_zero: Array, b_zero: Array) -> Any:
    # float64 holds these sums exactly, and NumPy multiplies it far faster than integers.
    return ((a.astype(FLOAT64) - a_zero) @ (b.astype(FLOAT64) - b_zero)).astype(np.int64).astype(INT32)


@matmul_integer.decomposes
def _(a: Value, b: Value, a_zero: Value, b_zero: Value) -> Value:
    return _centered(a, a_zero) @ _centered(b, b_zero)


@define("ConvInteger", "x, w, x_zero_point?, w_zero_point? -> y")
def conv_integer(
    x: Value,
    w: Value,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[Dim] | None = None,
    auto_pad: str = "NOTSET",
) -> Value:
    """A node is a Conv's, with a scalar zero point for the input and one that broadcasts over the weights."""
    x, window, shape = checked_convolution(
        x, w, group, kernel_shape, strides=strides, dilations=dilations, pads=pads, auto_pad=auto_pad
    )
    require(x_zero is None or x_zero.size == 1, "x_zero_point must be a scalar")
    return emit([x, w, _zero_point(x_zero, x, 1), _zero_point(w_zero, w, 0)], INT32, shape, group=group, **vars(window))


@conv_integer.decomposes
def _(x: Value, w: Value, x_zero: Value, w_zero: Value, *, group: int, **geometry: Any) -> Value:
    return convolve_by_product(_centered(x, x_zero), _centered(w, w_zero), group, Window(**geometry))


def _requantize(total: Value, scale: Value, zero: Value) -> Value:
    return cast(round_(cast(total, to=FLOAT32) * scale) + cast(zero, to=FLOAT32), to=zero.dtype)


@define("QLinearMatMul", "a, a_scale, a_zero_point, b, b_scale, b_zero_point, y_scale, y_zero_point -> y")
def qlinear_matmul(
    a: Value, a_scale: Value, a_zero: Value, b: Value, b_scale: Value, b_zero: Value, y_scale: Value, y_zero: Value
) -> Value:
    total = matmul_integer(a, b, a_zero, b_zero)
    scales = _spread(a_scale, total, -2), _spread(b_scale, total, -1), _spread(y_scale, total, -2)
    left, right, result = (cast(scale, to=FLOAT32) for scale in scales)
    return _requantize(total, left * right / result, _spread(y_zero, total, -2))


@define("QLinearConv", "x, x_scale, x_zero_point, w, w_scale, w_zero_point, y_scale, y_zero_point, B? -> y")
def qlinear_conv(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[Dim] | None = None,
    auto_pad: str = "NOTSET",
) -> Value:
    window = Window.over(x, w.shape[2:], strides, dilations, pads, auto_pad)
    geometry = vars(window) | {"group": group, "kernel_shape": kernel_shape}
    total = with_bias(conv_integer(x, w, x_zero, w_zero, **geometry), bias)
    return _requantize(
        total, with_shape(x_scale) * _spread(w_scale, total, 1) / with_shape(y_scale), with_shape(y_zero)
    )
