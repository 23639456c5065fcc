"""Operators that find extremes. Of equal elements the first wins, and NaN ranks above everything."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opdock.definitions.checks import checked_axis, common_dtype, require, single
from opdock.definitions.creation import iota
from opdock.definitions.movement import gather_elements
from opdock.definitions.pointwise import is_nan, not_
from opdock.definitions.primitives import cast, equal, in_float32, where
from opdock.definitions.reductions import reduce_max, reduce_min, reduce_sum
from opdock.definitions.scattering import MOST_COMPARED_PAIRS
from opdock.definitions.views import along_axis, move_axis, with_shape
from opdock.ir import dims
from opdock.ir.dims import Dim
from opdock.ir.dtypes import FLOATS, INT32, INT64, NUMBERS, STANDARD, Array
from opdock.ir.graph import Value
from opdock.ir.operator import Operator, define, emit


def _ramp(x: Value, axis: int) -> Value:
    """The indices along an axis, in the narrowest type that halves the traffic of comparing them."""
    narrow = dims.assume_at_most(x.shape[axis], np.iinfo(INT32).max)
    return along_axis(cast(iota(length=x.shape[axis]), to=INT32 if narrow else INT64), axis, x.rank)


def matches(x: Value, extreme: Value) -> Value:
    """Where `x` has the result of a ReduceMax or ReduceMin, which is NaN if there is any."""
    return equal(x, extreme) | is_nan(x) if x.dtype in FLOATS else equal(x, extreme)


def _arg_extreme(name: str, reduce: Callable[..., Value]) -> Operator[Value]:
    @define(name, "data -> reduced")
    def arg_extreme(x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
        common_dtype(x, among=STANDARD)
        axis = checked_axis(axis, x.rank)
        require(x.shape[axis] != 0, f"axis {axis} of {x} has no elements to choose from")
        found, ramp = matches(x, reduce(x, axes=axis)), _ramp(x, axis)
        choose, never = (reduce_max, 0) if select_last_index else (reduce_min, np.iinfo(ramp.dtype).max)
        return cast(choose(where(found, ramp, never), axes=axis, keepdims=keepdims), to=INT64)

    return arg_extreme


arg_max = _arg_extreme("ArgMax", reduce_max)
arg_min = _arg_extreme("ArgMin", reduce_min)


@define("Hardmax", "input -> output")
def hardmax(x: Value, *, axis: int = -1) -> Value:
    axis = checked_axis(axis, x.rank)
    if 0 in x.shape:
        return x
    return cast(equal(arg_max(x, axis=axis), along_axis(iota(length=x.shape[axis]), axis, x.rank)), to=x.dtype)


@define("TopIndices", "X -> Indices")
def top_indices(x: Value, *, k: Dim, largest: bool) -> Value:
    """The first `k` indices of a stable sort along the last axis."""
    return emit([x], INT64, (*x.shape[:-1], k), k=k, largest=largest)


@top_indices.computes
@in_float32
def _(x: Array, *, k: int, largest: bool) -> Any:
    if largest:
        return x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., : -k - 1 : -1]
    return np.argsort(x, kind="stable")[..., :k]


@top_indices.decomposes
def _(x: Value, *, k: Dim, largest: bool) -> Value | None:
    """An element's place is the number of those that go before it."""
    if k == 1 and (largest or x.dtype not in FLOATS):
        return (arg_max if largest else arg_min)(x, axis=-1)
    size = x.shape[-1]
    if not dims.assume_at_most(x.size * size, MOST_COMPARED_PAIRS):
        return None
    own, other = with_shape(x, *x.shape, 1), with_shape(x, *x.shape[:-1], 1, size)
    low, high = (own, other) if largest else (other, own)
    ahead, level = low < high, equal(own, other)
    if x.dtype in FLOATS:
        ahead, level = ahead | (is_nan(high) & not_(is_nan(low))), level | (is_nan(own) & is_nan(other))
    ahead |= level & (_ramp(other, x.rank) < _ramp(own, x.rank - 1))
    places = reduce_sum(cast(ahead, to=INT32), axes=-1)
    chosen = where(equal(places, cast(iota(length=k), to=INT32)), _ramp(own, x.rank - 1), 0)
    return cast(reduce_max(chosen, axes=-2, keepdims=0), to=INT64)


@define("TopK", "X, K! -> Values, Indices")
def top_k(x: Value, *, K: Dim, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Value, Value]:  # noqa: A002, N803
    common_dtype(x, among=NUMBERS)
    k, axis = single(K, "K"), checked_axis(axis, x.rank)
    require(dims.assume_at_most(0, k) and dims.assume_at_most(k, x.shape[axis]), f"K is {k}, which does not fit {x}")
    indices = move_axis(top_indices(move_axis(x, axis, -1), k=k, largest=bool(largest)), -1, axis)
    return gather_elements(x, indices, axis=axis), indices
