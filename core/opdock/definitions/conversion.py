"""Conversions that are not arithmetic: to and from the narrow storage types, and of bits."""

import numpy as np

from opdock.definitions.checks import one_of, require
from opdock.ir.dtypes import (
    BYTE_FLOATS,
    EXPONENT,
    FLOAT32,
    FLOAT64,
    HALVES,
    INT8,
    NARROW,
    NARROW_INTEGERS,
    Array,
    DType,
    bit_width,
    limits,
)
from opdock.ir.graph import Value
from opdock.ir.operator import define, emit


@define("NarrowCast", "input -> output")
def narrow_cast(x: Value, *, to: DType, saturate: bool, round_mode: str) -> Value:
    """ONNX's Cast where either type is narrow."""
    one_of("round_mode", round_mode, "up", "down", "nearest")
    return emit([x], to, x.shape, to=to, saturate=saturate, round_mode=round_mode)


@narrow_cast.computes
def _(x: Array, *, to: DType, saturate: bool, round_mode: str) -> Array:
    if x.dtype in NARROW or x.dtype in HALVES:  # ml_dtypes has no casts between many of its own types
        x = x.astype(INT8 if x.dtype in NARROW_INTEGERS else FLOAT32)
    if to == EXPONENT:
        return _exponents(np.abs(x.astype(FLOAT64)), saturate, round_mode)
    if saturate and to in BYTE_FLOATS:
        highest = float(limits(to).max)
        x = np.clip(x.astype(FLOAT64), -highest, highest)
    return x.astype(to)


def _exponents(x: Array, saturate: bool, round_mode: str) -> Array:
    limited = np.clip(x, 2.0**-127, 2.0**127)
    fraction, exponent = np.frexp(limited)
    rounds_up = {"up": fraction > 0.5, "nearest": fraction >= 0.75, "down": False}[round_mode]
    codes = np.where(np.isnan(x) if saturate else limited != x, 255, exponent + 126 + rounds_up)
    return codes.astype(np.uint8).view(EXPONENT)


@define("BitCast", "input -> output")
def bit_cast(x: Value, *, to: DType) -> Value:
    require(bit_width(x.dtype) == bit_width(to), f"{x.dtype} and {to} differ in width")
    return x if x.dtype == to else emit([x], to, x.shape, to=to)


@bit_cast.computes
def _(x: Array, *, to: DType) -> Array:
    return x.view(np.uint8) != 0 if to == np.bool_ else x.view(to)
