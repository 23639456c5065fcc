"""Pooling. Backends see MaxPool and SumPool, with the fields of a `Window`; padding takes no part in either."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opdock.definitions.checks import common_dtype, require
from opdock.definitions.creation import full, iota
from opdock.definitions.movement import gather
from opdock.definitions.ordering import matches
from opdock.definitions.pointwise import widen
from opdock.definitions.primitives import abs_, cast, pow_, sqrt, where
from opdock.definitions.reductions import reduce_max, reduce_mean, reduce_min, reduce_sum
from opdock.definitions.views import transpose, with_shape
from opdock.definitions.windows import Window
from opdock.ir import dims
from opdock.ir.dims import Dim
from opdock.ir.dtypes import FLOATS, INT64, NUMBERS, extremes
from opdock.ir.graph import Value
from opdock.ir.operator import define, emit


def with_partial_windows(window: Window, x: Value) -> Window:
    """ONNX's `ceil_mode`, as more padding at the end. A window that would start in the padding is dropped."""
    after = []
    for axis, (room, step) in enumerate(zip(window.slack(x.shape), window.strides, strict=True)):
        last = dims.minimum(dims.ceil_divide(room, step), (x.shape[2 + axis] + window.pads[axis] - 1) // step)
        after.append(dims.maximum(window.pads[window.rank + axis] + last * step - room, 0))
    return replace(window, pads=(*window.pads[: window.rank], *after))


def _emit_pool(x: Value, window: Window) -> Value:
    return emit([x], x.dtype, (*x.shape[:2], *window.positions(x.shape)), **vars(window))


@define("MaxPool", "X -> Y, Indices?")
def max_pool(
    x: Value,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[Dim] | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    storage_order: int = 0,
    output_count: int = 1,
) -> Value | tuple[Value, Value]:
    common_dtype(x, among=NUMBERS)
    window = Window.over(x, kernel_shape, strides, dilations, pads, auto_pad)
    window = with_partial_windows(window, x) if ceil_mode else window
    y = _emit_pool(x, window)
    return y if output_count == 1 else (y, _indices_of(y, x, window, column_major=bool(storage_order)))


def _indices_of(y: Value, x: Value, window: Window, *, column_major: bool) -> Value:
    """Where in the flattened input each window's first maximum lies."""
    spatial, taps = x.shape[2:], range(-window.rank, 0)
    area = dims.product(spatial)
    places = window.unfold(with_shape(iota(length=area), 1, 1, *spatial), np.iinfo(INT64).max)
    found = matches(window.unfold(x), with_shape(y, *y.shape, *[1] * window.rank))
    place = reduce_min(where(found, places, np.iinfo(INT64).max), axes=taps, keepdims=0)
    if column_major:
        place = gather(with_shape(transpose(with_shape(iota(length=area), *spatial[::-1])), area), place)
    return place + with_shape(iota(length=x.shape[0] * x.shape[1]), *x.shape[:2], *[1] * window.rank) * area


@max_pool.decomposes
def _(x: Value, **geometry: Any) -> Value:
    window = Window(**geometry)
    return reduce_max(window.unfold(x, extremes(x.dtype)[0]), axes=range(-window.rank, 0), keepdims=0)


@define("SumPool", "X -> Y")
def sum_pool(
    x: Value, *, kernel_shape: Sequence[int], strides: Sequence[int], dilations: Sequence[int], pads: Sequence[Dim]
) -> Value:
    common_dtype(x, among=NUMBERS)
    return _emit_pool(x, Window.over(x, kernel_shape, strides, dilations, pads))


@sum_pool.decomposes
def _(x: Value, **geometry: Any) -> Value:
    window = Window(**geometry)
    return reduce_sum(window.unfold(x), axes=range(-window.rank, 0), keepdims=0)


@define("AveragePool", "X -> Y")
def average_pool(
    x: Value,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[Dim] | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
) -> Value:
    common_dtype(x, among=FLOATS)
    stated = Window.over(x, kernel_shape, strides, dilations, pads, auto_pad)
    window = with_partial_windows(stated, x) if ceil_mode else stated
    total = sum_pool(widen(x), **vars(window))
    counted, uncounted = full((1, 1, *x.shape[2:]), 1, total.dtype), window.pads
    if count_include_pad:
        # What `ceil_mode` adds does not count in PyTorch, whose models must run. It has no dilated windows, and for
        # those ONNX's own test says that it does count.
        undilated = max(window.dilations) == 1
        included = replace(window, pads=tuple(map(dims.minimum, stated.pads, window.pads))) if undilated else window
        counted = included.padded(counted, 1)
        uncounted = tuple(whole - part for whole, part in zip(window.pads, included.pads, strict=True))
    if all(amount == 0 for amount in uncounted):
        return cast(total / dims.product(window.kernel_shape), to=x.dtype)
    return cast(total / sum_pool(counted, **vars(replace(window, pads=uncounted))), to=x.dtype)


def lp_norm(x: Value, p: float, summed: Callable[[Value], Value]) -> Value:
    """In the widened type. `summed` adds up the powers that belong together."""
    common_dtype(x, among=FLOATS)
    require(p > 0, f"p must be positive, not {p}")
    total = summed(pow_(widen(x) if p == 2 else abs_(widen(x)), p))
    return sqrt(total) if p == 2 else pow_(total, 1 / p)


@define("LpPool", "X -> Y")
def lp_pool(
    x: Value,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[Dim] | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    p: int = 2,
) -> Value:
    window = Window.over(x, kernel_shape, strides, dilations, pads, auto_pad)
    geometry = vars(with_partial_windows(window, x) if ceil_mode else window)
    return cast(lp_norm(x, p, lambda powers: sum_pool(powers, **geometry)), to=x.dtype)


@define("GlobalLpPool", "X -> Y")
def global_lp_pool(x: Value, *, p: int = 2) -> Value:
    norm = lp_norm(x, p, lambda powers: reduce_sum(powers, axes=range(2, x.rank), noop_with_empty_axes=1))
    return cast(norm, to=x.dtype)


@define("GlobalAveragePool", "X -> Y")
def global_average_pool(x: Value) -> Value:
    return reduce_mean(x, axes=range(2, x.rank), noop_with_empty_axes=1)


@define("GlobalMaxPool", "X -> Y")
def global_max_pool(x: Value) -> Value:
    return reduce_max(x, axes=range(2, x.rank), noop_with_empty_axes=1)
