"""Operators that make tensors from sizes alone."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opdock.definitions.checks import common_dtype, require
from opdock.definitions.pointwise import widen
from opdock.definitions.primitives import cast
from opdock.definitions.views import broadcast_to, with_shape
from opdock.ir import dims
from opdock.ir.dims import Dim, Shape
from opdock.ir.dtypes import FLOAT32, INT64, INTEGERS, NUMBERS, Array, DType
from opdock.ir.graph import Value, constant
from opdock.ir.operator import contents, define, emit

# Operators that depend on sizes alone. The core computes them on the host when it binds sizes.
SUPPLIED: set[str] = {"Iota"}


@define("Shape", "data -> shape")
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return constant(x.shape[start:end], INT64)


@define("Size", "data -> size")
def size_of(x: Value) -> Value:
    return constant(x.size, INT64)


def full(shape: Shape, number: Any, dtype: DType) -> Value:
    return broadcast_to(constant(number, dtype), shape)


@define("ConstantOfShape", "input! -> output")
def constant_of_shape(*, input: Shape, value: Array | None = None) -> Value:  # noqa: A002 - ONNX's name
    return full(input, 0, FLOAT32) if value is None else full(input, np.reshape(value, ()), np.asarray(value).dtype)


@define("Iota", "-> output")
def iota(*, length: Dim) -> Value:
    """The int64 numbers from 0 up to `length`. The core supplies them, as it does sizes."""
    return emit([], INT64, (length,), length=length)


@iota.computes
def _(*, length: int) -> Array:
    return np.arange(length, dtype=INT64)


def table(name: str) -> Callable[[Callable[..., Array]], Callable[..., Value]]:
    """Turns a NumPy function of sizes and plain numbers into `function(dtype, shape, *arguments) -> Value`."""

    def register(function: Callable[..., Array]) -> Callable[..., Value]:
        @define(name, "-> output")
        def operator(*, dtype: DType, shape: Shape, arguments: tuple[Any, ...]) -> Value:
            return emit([], dtype, shape, dtype=dtype, shape=shape, arguments=arguments)

        operator.computes(lambda dtype, shape, arguments: function(*arguments).astype(dtype).reshape(shape))
        SUPPLIED.add(name)
        return lambda dtype, shape, *arguments: operator(dtype=dtype, shape=shape, arguments=arguments)

    return register


@define("Range", "start, limit, delta -> output")
def range_(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    dtype = common_dtype(start, limit, delta, among=NUMBERS)
    first, last, step = (np.ravel(np.array(contents(value), object)).item() for value in (start, limit, delta))
    require(step, "delta is 0")
    if dtype in INTEGERS:
        span = last - first if step > 0 else first - last
        length = dims.ceil_divide(span, abs(int(step))) if dims.assume_at_most(1, span) else 0
    else:
        length = max(math.ceil((last - first) / step), 0)
    start, delta = widen(with_shape(start)), widen(with_shape(delta))
    return cast(cast(iota(length=length), to=start.dtype) * delta + start, to=dtype)
