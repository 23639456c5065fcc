"""Reductions. Nodes keep their reduced axes, with size 1. The 16-bit floats accumulate in float32."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from opdock.definitions.checks import checked_axes, common_dtype
from opdock.definitions.creation import full
from opdock.definitions.pointwise import widen
from opdock.definitions.primitives import abs_, cast, exp, in_float32, log, sqrt, where
from opdock.definitions.views import with_shape
from opdock.ir import dims
from opdock.ir.dtypes import FLOAT64, FLOATS, INT64, NUMBERS, STANDARD, Array, DType, extremes
from opdock.ir.graph import Value
from opdock.ir.operator import Operator, define, emit


def _chosen(x: Value, axes: Sequence[int] | int, noop_with_empty_axes: int) -> tuple[int, ...]:
    return checked_axes(axes, x.rank) or (() if noop_with_empty_axes else tuple(range(x.rank)))


def _without(x: Value, axes: tuple[int, ...]) -> Value:
    return with_shape(x, *(size for axis, size in enumerate(x.shape) if axis not in axes))


def _reduction(name: str, among: Collection[DType], of_nothing: Callable[[DType], Any]) -> Operator[Value]:
    @define(name, "data, axes?! -> reduced")
    def reduction(
        x: Value, *, axes: Sequence[int] | int = (), keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Value:
        common_dtype(x, among=among)
        chosen = _chosen(x, axes, noop_with_empty_axes)
        kept = tuple(1 if axis in chosen else size for axis, size in enumerate(x.shape))
        if 0 in x.shape:
            x = full(kept, of_nothing(x.dtype), x.dtype)
        elif long_axes := tuple(sorted(axis for axis in chosen if x.shape[axis] != 1)):
            x = emit([x], x.dtype, kept, axes=long_axes)
        return x if keepdims else _without(x, chosen)

    return reduction


def _by(function: np.ufunc) -> Callable[..., Any]:
    def compute(x: Array, *, axes: tuple[int, ...]) -> Any:
        return function.reduce(x, axes, x.dtype, keepdims=True)

    return in_float32(compute)


reduce_sum = _reduction("ReduceSum", NUMBERS, lambda _: 0)
reduce_prod = _reduction("ReduceProd", NUMBERS, lambda _: 1)
reduce_mean = _reduction("ReduceMean", NUMBERS, lambda dtype: np.nan if dtype in FLOATS else 0)
# A NaN anywhere gives NaN.
reduce_max = _reduction("ReduceMax", STANDARD, lambda dtype: extremes(dtype)[0])
reduce_min = _reduction("ReduceMin", STANDARD, lambda dtype: extremes(dtype)[1])

reduce_sum.computes_sizes(reduce_sum.computes(_by(np.add)))
reduce_prod.computes_sizes(reduce_prod.computes(_by(np.multiply)))
reduce_max.computes(_by(np.maximum))
reduce_min.computes(_by(np.minimum))


@reduce_mean.decomposes
def _(x: Value, *, axes: tuple[int, ...]) -> Value:
    wide = widen(x) if x.dtype in FLOATS or x.dtype.itemsize == 8 else cast(x, to=INT64)
    return cast(reduce_sum(wide, axes=axes) / dims.product(x.shape[axis] for axis in axes), to=x.dtype)


def _in_floats(name: str) -> Callable[[Callable[[Value, tuple[int, ...]], Value]], Operator[Value]]:
    """Defines a reduction by a formula on wide floats, which keeps the axes that it is given."""

    def register(function: Callable[[Value, tuple[int, ...]], Value]) -> Operator[Value]:
        @define(name, "data, axes?! -> reduced")
        def reduction(
            x: Value, *, axes: Sequence[int] | int = (), keepdims: int = 1, noop_with_empty_axes: int = 0
        ) -> Value:
            dtype, chosen = common_dtype(x, among=NUMBERS), _chosen(x, axes, noop_with_empty_axes)
            y = cast(function(widen(x) if dtype in FLOATS else cast(x, to=FLOAT64), chosen), to=dtype)
            return y if keepdims else _without(y, chosen)

        return reduction

    return register


# ONNX's own expansions of these two would round float64 to float32, and overflow.
@_in_floats("ReduceL2")
def reduce_l2(x: Value, axes: tuple[int, ...]) -> Value:
    return sqrt(reduce_sum(x * x, axes=axes)) if axes else abs_(x)


@_in_floats("ReduceLogSumExp")
def reduce_log_sum_exp(x: Value, axes: tuple[int, ...]) -> Value:
    if not axes:
        return x
    highest = reduce_max(x, axes=axes)
    shift = where(abs_(highest) < np.inf, highest, 0)
    return log(reduce_sum(exp(x - shift), axes=axes)) + shift
